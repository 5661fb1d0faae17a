"""Random parameters, sampled separately from the code that applies them.

Every transform is a pure function of its images and of one table of samples from U[0, 1), with a row per image. One
table is one input of a CUDA graph, and gives the same result on every device. A `Layout` names its columns.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

Layout = Mapping[str, int]
"""The name and the column count of each parameter in a table, in column order."""


def count_columns(layout: Layout) -> int:
    """Return the width of a table with this `layout`."""
    return sum(layout.values())


def split_samples(samples: Tensor, layout: Layout) -> dict[str, Tensor]:
    """Return the columns (N, layout[name]) of `samples` by name."""
    return dict(zip(layout, samples.split(list(layout.values()), dim=1)))


def sample_uniform(batch_size: int, layout: Layout, generator: torch.Generator | None, device: torch.device) -> Tensor:
    """Sample a table on the generator's device, by default the CPU, and copy it to `device` without a host sync."""
    source_device = "cpu" if generator is None else generator.device
    samples = torch.rand(batch_size, count_columns(layout), generator=generator, device=source_device)
    if device.type == "cuda" and samples.device.type == "cpu":
        return samples.pin_memory().to(device, non_blocking=True)
    return samples.to(device)


def scale_uniform(samples: Tensor, low: float, high: float) -> Tensor:
    """Map U[0, 1) to U[low, high)."""
    return low + (high - low) * samples


def uniform_to_normal(samples: Tensor, mean: float, std: float) -> Tensor:
    """Map U[0, 1) to a normal distribution. The clamp keeps a sample of 0 finite."""
    centred = (2 * samples - 1).clamp(min=-1 + 2**-23)
    return mean + std * 2**0.5 * torch.erfinv(centred)
