"""Applies the speed optimizations to a whole backbone."""

from __future__ import annotations

import copy

import torch
from torch import nn

from darface_plugin.method.tensors import FACE_SIZE
from darface_plugin.speed.allocator import retain_freed_memory
from darface_plugin.speed.augmenter import supports_channels_last
from darface_plugin.speed.compiling import compile_blocks
from darface_plugin.speed.cpu_layers import install_cpu_layers
from darface_plugin.speed.step_graphs import GraphedForward, is_capturable


def tune_backbone(backbone: nn.Module) -> nn.Module:
    """Optimize one of the host's published backbones in place, and return it. Call this before wrapping it in DDP."""
    backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if not torch.cuda.is_available():
        retain_freed_memory()
        install_cpu_layers(backbone)
    elif is_capturable(backbone):
        compile_blocks(backbone)
        backbone.forward = GraphedForward(backbone)
    return backbone


def make_tuned_copy(network: nn.Module, device: torch.device) -> tuple[nn.Module, torch.memory_format]:
    """Return an optimized copy of any `network` on `device`, and the memory format for its input batches."""
    tuned = copy.deepcopy(network).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    probe_images = torch.zeros(2, 3, FACE_SIZE, FACE_SIZE, device=device)
    if not supports_channels_last(tuned, probe_images):
        return copy.deepcopy(network).to(device), torch.contiguous_format
    if device.type == "cpu":
        retain_freed_memory()
        install_cpu_layers(tuned)
    return tuned, torch.channels_last
