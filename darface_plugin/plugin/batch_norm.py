"""BatchNorm's buffers: the number of trained batches, and a guard against non-finite running statistics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


def count_trained_batches(state_dict: Mapping[str, Tensor], default: int = 0) -> int:
    """Return `num_batches_tracked` of the last BatchNorm in `state_dict`, or `default` if there is none."""
    counters = [value for key, value in state_dict.items() if key.endswith("num_batches_tracked")]
    return int(counters[-1]) if counters else default


def find_batch_norms(module: nn.Module) -> list[Any]:
    """Return the layers in `module` that have running statistics."""
    return [layer for layer in module.modules() if getattr(layer, "running_var", None) is not None]


class BatchNormGuard:
    """Keeps BatchNorm's running statistics finite.

    A gradient scaler skips a step that overflows in fp16, but the forward pass has already added infinity to the
    running statistics. Training does not use them, but the search and the saved model do.
    """

    def __init__(self, backbone: nn.Module) -> None:
        self._layers = find_batch_norms(backbone)
        self._finite_values: Tensor | None = None

    def repair_statistics(self) -> None:
        """Replace each non-finite statistic with its value at the previous call, in place and without a host sync."""
        # `.data` avoids a version bump: autograd has saved these buffers, but the backward pass does not read them.
        buffers = [buffer.data for layer in self._layers for buffer in (layer.running_mean, layer.running_var)]
        buffers = [buffer for buffer in buffers if buffer.device == buffers[0].device]
        if not buffers:
            return
        values = torch.cat(buffers)
        fallback = torch.ones_like(values) if self._finite_values is None else self._finite_values.to(values)
        self._finite_values = values.where(values.isfinite(), fallback)
        sources = self._finite_values.split([len(buffer) for buffer in buffers])
        if hasattr(torch, "_foreach_copy_"):  # New in torch 2.1.
            torch._foreach_copy_(buffers, list(sources))
        else:
            for buffer, source in zip(buffers, sources):
                buffer.copy_(source)
