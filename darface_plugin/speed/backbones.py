"""Applies the optimizations to the recognized networks in a backbone, one forward pass at a time."""

from __future__ import annotations

import copy
import ctypes
import functools
import logging
import platform
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from darface_plugin.method.networks import freeze_network
from darface_plugin.method.normalization import FACE_SIZE
from darface_plugin.speed.cpu_layers import install_cpu_layers, preserve_gradient_layout, remove_cpu_layers
from darface_plugin.speed.graphs import GraphedForward
from darface_plugin.speed.recognition import is_plain_call, is_recognized

# Parameters of mallopt, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def tune_backbone(backbone: nn.Module) -> nn.Module:
    """Optimize one of the host's published backbones in place, and return it. Call this before wrapping it in DDP."""
    backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if not torch.cuda.is_available():
        retain_freed_memory()
    if is_recognized(backbone):
        backbone.register_forward_pre_hook(_Hook(_restore_weight_layout))
        register_tuning_hooks(backbone)
        if torch.cuda.is_available():
            install_graphs(backbone)
    return backbone


def make_tuned_copy(network: nn.Module, device: torch.device) -> tuple[nn.Module, torch.memory_format]:
    """Return an optimized copy of any `network` on `device`, and the memory format for its input batches."""
    tuned = copy.deepcopy(network).to(device)
    recognized_networks = find_tunable_networks(tuned)
    for recognized in recognized_networks:
        recognized.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        register_tuning_hooks(recognized)
    if device.type == "cpu":
        retain_freed_memory()
    return tuned, torch.channels_last if tuned in recognized_networks else torch.contiguous_format


def find_tunable_networks(backbone: nn.Module) -> list[nn.Module]:
    """Return the recognized networks in `backbone`, itself included, that are neither compiled nor already tuned."""
    if hasattr(backbone, "_orig_mod") or getattr(backbone, "_compiled_call_impl", None):
        return []
    if not is_recognized(backbone):
        return list(dict.fromkeys(network for child in backbone.children() for network in find_tunable_networks(child)))
    is_tuned = any(isinstance(hook, _Hook) for hook in backbone._forward_hooks.values())
    return [backbone] if not is_tuned and _supports_channels_last(backbone) else []


def register_tuning_hooks(network: nn.Module) -> list[RemovableHandle]:
    """Give each plain call of `network` a channels-last input and the CPU layers, for as long as it is recognized."""
    return [network.register_forward_pre_hook(_Hook(_begin_call)), network.register_forward_hook(_Hook(_end_call))]


def install_graphs(network: nn.Module) -> None:
    """Compile the blocks of a recognized `network`, and replay its training passes as CUDA graphs."""
    if torch.__version__ >= "2.5":  # In earlier versions, equal blocks do not share compiled code.
        network.forward = GraphedForward(network, compiles_blocks=True)


def retain_freed_memory() -> None:
    """Make glibc keep freed memory for reuse, for the rest of the process. With another C library, do nothing.

    By default glibc unmaps each large block when it is freed, so every step page-faults all its activations in again.
    """
    library_name, _ = platform.libc_ver()
    if library_name == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


class _Hook:
    """Wraps `function`. An unpickled module gets a hook that does nothing and that loads without this package."""

    def __init__(self, function: Callable) -> None:
        self._function = function

    def __call__(self, *arguments: object) -> Tensor | None:
        return self._function(*arguments)

    def __deepcopy__(self, memo: dict) -> _Hook:
        return self

    def __reduce__(self) -> tuple:
        return functools.partial, (logging.getLogger("darface").log, logging.NOTSET, "")


def _begin_call(network: nn.Module, inputs: tuple) -> Tensor | None:
    if not (len(inputs) == 1 and is_plain_call(inputs[0]) and inputs[0].ndim == 4 and is_recognized(network)):
        return None
    if inputs[0].device.type == "cpu":
        install_cpu_layers(network)
    return preserve_gradient_layout(inputs[0]).contiguous(memory_format=torch.channels_last)


def _end_call(network: nn.Module, inputs: tuple, output: object) -> None:
    if inputs and is_plain_call(inputs[0]) and not inputs[0].is_cuda:
        remove_cpu_layers(network)


def _restore_weight_layout(network: nn.Module, inputs: tuple) -> None:
    """Undo the channels-last weights if a script has added its own code, in which `Tensor.view` could fail."""
    if inputs and is_plain_call(inputs[0]) and not torch.is_inference_mode_enabled() and not is_recognized(network):
        network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]


def _supports_channels_last(network: nn.Module) -> bool:
    """Return whether `network` accepts channels-last input, which `Tensor.view` rejects in a resized MobileFaceNet."""
    images = next(network.parameters()).new_zeros(2, 3, FACE_SIZE, FACE_SIZE)
    try:
        with torch.no_grad(), freeze_network(network):
            network.forward(images.contiguous(memory_format=torch.channels_last))
    except RuntimeError:
        return False
    return True
