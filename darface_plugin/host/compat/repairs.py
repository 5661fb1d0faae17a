"""Substitutions that the host needs on current libraries, and on a machine with no GPU.

None changes the result of code that ran without it, except that the backups of `darface align` are not an identity.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from darface_plugin._utils.host_directory import import_from_host
from darface_plugin.data.folders import BACKUP_DIRECTORY

_LIBRARY_DIRECTORY_NAMES = {"site-packages", "darface_plugin"}

# The base class of all schedulers. The host subclasses _LRScheduler, which in torch 2 is a subclass of LRScheduler.
Scheduler = getattr(torch.optim.lr_scheduler, "LRScheduler", torch.optim.lr_scheduler._LRScheduler)


class Substitution(NamedTuple):
    """Redirects calls of `owner.name(...)` to `wrapper(original, ...)`. `owner` is a module or a class."""

    owner: Any
    name: str
    wrapper: Callable[..., Any]
    """A class replaces the original directly and does not receive it, since `isinstance` or annotations may name it."""
    callers: tuple[Path, ...] = ()
    """If not empty, only calls from code in these directories are redirected, excluding packages installed there."""

    def patch(self) -> contextlib.AbstractContextManager:
        """Return a `mock.patch` object that applies this substitution."""
        if isinstance(self.wrapper, type):
            return mock.patch.object(self.owner, self.name, self.wrapper)
        original = getattr(self.owner, self.name)

        @functools.wraps(original, updated=())
        def dispatch_call(*args: Any, **kwargs: Any) -> Any:
            if self.callers:
                caller_file = Path(sys._getframe(1).f_code.co_filename)
                is_in_callers = any(caller_file.is_relative_to(directory) for directory in self.callers)
                if not is_in_callers or _LIBRARY_DIRECTORY_NAMES.intersection(caller_file.parts):
                    return original(*args, **kwargs)
            return self.wrapper(original, *args, **kwargs)

        return mock.patch.object(self.owner, self.name, dispatch_call)


@contextlib.contextmanager
def apply_substitutions(substitutions: Iterable[Substitution]) -> Iterator[None]:
    """Apply `substitutions` in order, and undo them in reverse order when the block exits."""
    with contextlib.ExitStack() as stack:
        for substitution in substitutions:
            stack.enter_context(substitution.patch())
        yield


def iterate_repairs(host: Path) -> Iterator[Substitution]:
    """Yield the substitutions for the directory `host`.

    This is a generator so that the earlier ones are already active when the host's `backbones` is imported.
    """
    if "verbose" not in inspect.signature(Scheduler.__init__).parameters:
        yield Substitution(Scheduler, "__init__", _init_scheduler_without_verbose)
    if importlib.util.find_spec("scipy"):
        yield Substitution(importlib.import_module("scipy.interpolate"), "interp1d", _interpolate_with_duplicates)
    if importlib.util.find_spec("torchvision") and (host / "dataset.py").exists():
        yield Substitution(importlib.import_module("torchvision.datasets.folder"), "find_classes", _find_identities)
    yield Substitution(torch.onnx, "export", _export_with_dynamic_batch)
    yield Substitution(torch.distributed, "init_process_group", _init_single_rank_without_port)
    yield Substitution(threading, "excepthook", _exit_on_loader_exception)
    if not torch.cuda.is_available():
        yield from get_cuda_redirects()
    if (host / "backbones" / "__init__.py").exists():
        backbones = import_from_host(host, "backbones")
        if hasattr(backbones, "get_model"):
            yield Substitution(backbones, "get_model", _get_model_by_long_name)


def _init_scheduler_without_verbose(
    original: Callable, scheduler: Any, optimizer: Any, last_epoch: int = -1, verbose: bool = False
) -> None:
    """Discard `verbose`, which the host passes and torch 2.7 removed."""
    original(scheduler, optimizer, last_epoch)


def _interpolate_with_duplicates(original: Callable, x: Any, y: Any, *args: Any, **kwargs: Any) -> Any:
    """Replace kind="slinear", which rejects duplicates in `x`, with the equivalent "linear", which accepts them."""
    if kwargs.get("kind") == "slinear" and len(np.unique(x)) < len(x):
        kwargs["kind"] = "linear"
    return original(x, y, *args, **kwargs)


def _find_identities(original: Callable, directory: Any) -> tuple[list[str], dict[str, int]]:
    """List the classes of torchvision's ImageFolder without BACKUP_DIRECTORY, which would become class 0."""
    names = [name for name in original(directory)[0] if name != BACKUP_DIRECTORY]
    return names, {name: label for label, name in enumerate(names)}


def _export_with_dynamic_batch(original: Callable, *args: Any, **kwargs: Any) -> Any:
    """Declare the batch axis as dynamic. The host renames it after the export, when the graph has fixed it at 1."""
    if not kwargs.get("dynamo"):
        if "dynamo" in inspect.signature(original).parameters:
            kwargs["dynamo"] = False
        input_names = kwargs.get("input_names") or ()
        kwargs.setdefault("dynamic_axes", {name: {0: "batch"} for name in input_names})
    return original(*args, **kwargs)


def _init_single_rank_without_port(original: Callable, *args: Any, **kwargs: Any) -> None:
    """Use an in-memory store for a single rank. The host's fixed TCP port would allow only one run per machine."""
    if kwargs.get("world_size") == 1:
        init_method = kwargs.pop("init_method", None)
        if init_method:
            kwargs["store"] = torch.distributed.HashStore()
    original(*args, **kwargs)


def _exit_on_loader_exception(original: Callable, hook_arguments: threading.ExceptHookArgs) -> None:
    """Exit if the host's prefetch thread raises, since the training loop would block on its queue indefinitely."""
    original(hook_arguments)
    if type(hook_arguments.thread).__module__ == "dataset":
        print("darface: the loader in dataset.py failed with the error above.", file=sys.stderr, flush=True)
        logging.shutdown()
        os._exit(1)


def _get_model_by_long_name(original: Callable, name: str, *args: Any, **kwargs: Any) -> torch.nn.Module:
    """Accept "iresnet50", the default of eval_ijbc.py, for "r50", and likewise for other depths."""
    try:
        return original(name, *args, **kwargs)
    except ValueError:
        if not name.startswith("iresnet"):
            raise
        return original(name.replace("iresnet", "r"), *args, **kwargs)


class NullStream:
    """A no-op replacement for `torch.cuda.Stream`. CPU operations are synchronous."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def wait_stream(self, stream: NullStream) -> None:
        """Return immediately."""


def get_cuda_redirects() -> list[Substitution]:
    """Return the substitutions that replace CUDA devices, streams and NCCL with their CPU equivalents."""
    return [
        Substitution(torch.cuda, "set_device", lambda *args, **kwargs: None),
        Substitution(torch.cuda, "Stream", NullStream),
        Substitution(torch.cuda, "current_stream", NullStream),
        Substitution(torch.cuda, "stream", lambda *args, **kwargs: contextlib.nullcontext()),
        Substitution(torch.Tensor, "cuda", lambda original, tensor, *args, **kwargs: tensor),
        Substitution(torch.Tensor, "to", _convert_on_cpu),
        Substitution(torch, "tensor", _call_with_cpu_device),
        Substitution(torch, "load", _load_on_cpu),
        Substitution(torch.distributed, "init_process_group", _init_gloo_group),
        Substitution(torch.nn.parallel.DistributedDataParallel, "__init__", _init_ddp_without_devices),
    ]


def _replace_cuda_device(value: Any) -> Any:
    """Return "cpu" if `value` is a CUDA device or a device index, and otherwise `value` itself."""
    is_device_index = type(value) is int  # `isinstance` would also match the boolean `non_blocking`.
    is_cuda_device = isinstance(value, (str, torch.device)) and str(value).startswith("cuda")
    return "cpu" if is_device_index or is_cuda_device else value


def _call_with_cpu_device(original: Callable, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = _replace_cuda_device(kwargs["device"])
    return original(*args, **kwargs)


def _convert_on_cpu(original: Callable, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Wrap `Tensor.to`, which also accepts the device as a positional argument."""
    cpu_args = [_replace_cuda_device(argument) for argument in args]
    return _call_with_cpu_device(original, tensor, *cpu_args, **kwargs)


def _load_on_cpu(original: Callable, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Wrap `torch.load`, with the same parameter names."""
    return original(f, _replace_cuda_device(map_location) or "cpu", *args, **kwargs)


def _init_gloo_group(original: Callable, backend: str | None = None, *args: Any, **kwargs: Any) -> None:
    original("gloo", *args, **kwargs)


def _init_ddp_without_devices(original: Callable, *args: Any, **kwargs: Any) -> None:
    kwargs.update(device_ids=None, output_device=None)
    original(*args, **kwargs)
