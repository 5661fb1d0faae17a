"""A plain training loop on one device, over images that are held in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from darface_plugin._utils.parallel import track_progress
from darface_plugin.data.images import to_model_input

WARM_UP_FRACTION = 0.1
MAX_GRADIENT_NORM = 5


def minimize_loss(
    compute_loss: Callable[[int, Tensor, Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    images: Tensor,
    *,
    steps: int,
    batch_size: int,
    mirror: bool,
    title: str,
    clipped: Sequence[Tensor] = (),
) -> None:
    """Minimize `compute_loss(step, batch, indices)`, with a linear warm-up and decay of the learning rate.

    `images` are uint8 (N, H, W, 3), on the training device. The gradient norm of the parameters `clipped` is limited.
    """

    def get_rate_factor(step: int) -> float:
        return min(1, step / (WARM_UP_FRACTION * steps)) * (1 - step / steps)

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, get_rate_factor)
    batches = _iter_batches(images, batch_size, mirror)
    for step, (batch, indices) in zip(track_progress(range(steps), title, steps, "step "), batches):
        with torch.autocast("cpu", torch.bfloat16, enabled=uses_bfloat16(images.device)):
            loss = compute_loss(step, batch, indices)
        optimizer.zero_grad()
        loss.backward()
        if clipped:
            torch.nn.utils.clip_grad_norm_(clipped, MAX_GRADIENT_NORM)
        optimizer.step()
        scheduler.step()


def uses_bfloat16(device: torch.device) -> bool:
    """Return whether `device` is a CPU with bfloat16 instructions. Older versions of torch cannot report that."""
    capabilities: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16"))


def _iter_batches(images: Tensor, batch_size: int, mirror: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield shuffled batches and their indices, indefinitely."""
    repeat_count = math.ceil(batch_size / len(images))
    while True:
        order = torch.cat([torch.randperm(len(images)) for _ in range(repeat_count)]).to(images.device)
        is_mirrored = (torch.rand(len(order), 1, 1, 1) < 0.5 * mirror).to(images.device)
        for start in range(0, len(order) - batch_size + 1, batch_size):
            indices = order[start : start + batch_size]
            batch = images.index_select(0, indices)
            batch = torch.where(is_mirrored[start : start + batch_size], batch.flip(2), batch)
            yield to_model_input(batch), indices
