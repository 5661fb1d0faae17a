"""Splitting a batch into clean images, global views and local views, as in DArFace's 75/15/10."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from darface_plugin.errors import make_input_error


@dataclass(frozen=True)
class BatchSplitter:
    """Divides a batch into clean images, global views and local views.

    Local view i has the same source image as global view i.

    Args:
        ratios: The clean, global and local fractions. They sum to 1, and the local one is at most the global one.

    Raises:
        DArFaceError: If `ratios` is invalid.

    Example:
        >>> BatchSplitter().sizes(128)
        (96, 19, 13)
    """

    ratios: Sequence[float] = (0.75, 0.15, 0.10)

    def __post_init__(self) -> None:
        ratios = self.ratios
        remedy = "Give the clean, global and local fractions, such as (0.75, 0.15, 0.10)."
        is_triple = isinstance(ratios, Sequence) and len(ratios) == 3
        if not is_triple or not all(isinstance(ratio, Real) and ratio >= 0 for ratio in ratios):
            raise make_input_error("ratios", "three numbers of 0 or more", repr(ratios), remedy)
        if not math.isclose(sum(ratios), 1, abs_tol=1e-6):
            raise make_input_error("ratios", "a sum of 1", f"{tuple(ratios)}, which sum to {sum(ratios):g}", remedy)
        if ratios[2] > ratios[1]:
            remedy = "Each local view is paired with a global view, so increase the global fraction."
            raise make_input_error("ratios", "no more local than global views", tuple(ratios), remedy)

    def sizes(self, batch_size: int) -> tuple[int, int, int]:
        """Compute the size of each group.

        Args:
            batch_size: The number of images.

        Returns:
            The numbers of clean images, global views and local views.

        Raises:
            DArFaceError: If a group with a positive ratio would be empty.
        """
        sizes = self._round_sizes(batch_size)
        if sizes is None:
            min_batch_size = math.ceil(2 / min(ratio for ratio in self.ratios if ratio > 0))
            while self._round_sizes(min_batch_size - 1):
                min_batch_size -= 1
            expected = f"at least {min_batch_size} images, so that no group is empty at ratios {tuple(self.ratios)}"
            remedy = "Increase batch_size, or drop an incomplete last batch."
            raise make_input_error("batch size", expected, batch_size, remedy)
        return sizes

    def __call__(self, batch_size: int, generator: torch.Generator | None = None) -> Tensor:
        """Sample a split.

        Args:
            batch_size: The number of images.
            generator: The source of randomness, by default torch's global generator.

        Returns:
            For each position of the new batch, ordered clean, global, local, the index of its source image.

        Raises:
            DArFaceError: If a group with a positive ratio would be empty.
        """
        device = "cpu" if generator is None else generator.device
        permutation = torch.rand(batch_size, generator=generator, device=device).argsort()
        return self.select_sources(permutation.cpu())

    def select_sources(self, permutation: Tensor) -> Tensor:
        """Split deterministically.

        Args:
            permutation: A permutation (N,) of the image indices.

        Returns:
            `permutation`, with the local views' entries replaced by those of their global views.
        """
        clean_count, global_count, local_count = self.sizes(len(permutation))
        local_sources = permutation[clean_count : clean_count + local_count]
        return torch.cat([permutation[: clean_count + global_count], local_sources])

    def _round_sizes(self, batch_size: int) -> tuple[int, int, int] | None:
        """Return None if a group with a positive ratio would be empty."""
        clean_ratio, global_ratio, local_ratio = self.ratios
        global_count = math.floor(global_ratio * batch_size + 0.5)
        local_count = math.floor(local_ratio * batch_size + 0.5)
        if clean_ratio == 0:
            local_count = min(local_count, batch_size - global_count)
        sizes = (batch_size - global_count - local_count, global_count, local_count)
        has_empty_group = any(size <= 0 < ratio for size, ratio in zip(sizes, self.ratios))
        return None if has_empty_group else sizes
