"""Substitutions that the host needs on current libraries. None changes the result of code that ran without it."""

from __future__ import annotations

import importlib.util
import inspect
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from darface_plugin._utils.host_directory import import_from_host
from darface_plugin.host.compat.cpu import get_cuda_redirects
from darface_plugin.host.compat.substitution import Substitution

# The base class of all schedulers. The host subclasses _LRScheduler, which in torch 2 is a subclass of LRScheduler.
Scheduler = getattr(torch.optim.lr_scheduler, "LRScheduler", torch.optim.lr_scheduler._LRScheduler)


def iterate_repairs(host: Path) -> Iterator[Substitution]:
    """Yield the substitutions for the directory `host`.

    This is a generator so that the earlier ones are already active when the host's `backbones` is imported.
    """
    if "verbose" not in inspect.signature(Scheduler.__init__).parameters:
        yield Substitution(Scheduler, "__init__", _init_scheduler_without_verbose)
    if importlib.util.find_spec("scipy"):
        yield Substitution(importlib.import_module("scipy.interpolate"), "interp1d", _interpolate_with_duplicates)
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
