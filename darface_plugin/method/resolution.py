"""Downsampling followed by upsampling, with a different factor for each image of a batch.

The operation is linear and separable, so each image needs one (size, size) matrix per axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

INTERPOLATIONS = ("nearest", "linear", "area", "cubic", "lanczos")
TAP_COUNT = 8  # Lanczos has the widest kernel.


def reduce_resolution(images: Tensor, scale: Tensor) -> Tensor:
    """Downsample by area to `scale` (N,) times the side, and upsample linearly to the input size.

    The reduced side need not be an integer, so the result is differentiable in `scale`. At 1, an image with even
    sides is unchanged.
    """

    def make_matrix(size: int) -> Tensor:
        pitch = (1 / scale)[:, None, None]
        pixel_centres = torch.arange(size, dtype=images.dtype, device=images.device) - (size - 1) / 2
        half_size = (size + 1) // 2
        cell_centres = torch.arange(-half_size, half_size, dtype=images.dtype, device=images.device) + 0.5
        distance = (pixel_centres[:, None] - cell_centres * pitch).abs()
        downsample = ((pitch + 1) / 2 - distance).clamp(0, 1)
        upsample = (1 - distance / pitch).clamp(min=0)
        matrix = upsample @ downsample.transpose(1, 2)
        return matrix / matrix.sum(2, keepdim=True)

    return _apply_separable_filter(images, make_matrix)


def resize_round_trip(images: Tensor, scale: Tensor, down_mode: Tensor, up_mode: Tensor) -> Tensor:
    """Resize to floor(`scale` (N,) * size) and back, as cv2.resize does. The modes (N,) index INTERPOLATIONS."""

    def make_matrix(size: int) -> Tensor:
        reduced_size = (scale * size).floor().clamp(min=1)
        full_size = torch.full_like(reduced_size, size)
        downsample = _make_resize_matrix(full_size, reduced_size, down_mode, size)
        upsample = _make_resize_matrix(reduced_size, full_size, up_mode, size)
        return upsample @ downsample

    return _apply_separable_filter(images, make_matrix)


def _apply_separable_filter(images: Tensor, make_matrix: Callable[[int], Tensor]) -> Tensor:
    batch_size, channel_count, height, width = images.shape
    vertical = make_matrix(height)
    horizontal = vertical if width == height else make_matrix(width)
    filtered_rows = images.reshape(batch_size, channel_count * height, width) @ horizontal.transpose(1, 2)
    return vertical[:, None] @ filtered_rows.view(images.shape)


def _make_resize_matrix(source_size: Tensor, target_size: Tensor, mode: Tensor, size: int) -> Tensor:
    """Return matrices (N, size, size) whose top left (target_size, source_size) block resizes a line.

    Columns from `source_size` on are zero.
    """
    source_size = source_size[:, None, None]
    target_size = target_size[:, None, None]
    mode = mode[:, None, None]
    index = torch.arange(size, dtype=source_size.dtype, device=source_size.device)
    start = index[:, None] * source_size / target_size
    stop = (index[:, None] + 1) * source_size / target_size
    centre = (start + stop - 1) / 2
    taps = centre.floor() + (torch.arange(TAP_COUNT, device=source_size.device) - (TAP_COUNT // 2 - 1))
    distance = (taps - centre).abs()

    inner_cubic = (1.25 * distance - 2.25) * distance * distance + 1
    outer_cubic = -0.75 * (distance - 1) * (distance - 2).clamp(max=0).square()
    angle = (math.pi * distance).clamp(min=1e-6)
    kernels = {
        "nearest": (taps == start.floor()).to(distance.dtype),
        "linear": (1 - distance).clamp(min=0),
        "cubic": torch.where(distance < 1, inner_cubic, outer_cubic),
    }
    weights = angle.sin() * (angle / 4).sin() / angle.square()  # Lanczos.
    for name, kernel in kernels.items():
        weights = torch.where(mode == INTERPOLATIONS.index(name), kernel, weights)

    columns = taps.minimum(source_size - 1).clamp(min=0).long()
    matrix = weights.new_zeros(len(weights), size, size).scatter_add_(2, columns, weights)
    area = (stop.minimum(index + 1) - start.maximum(index)).clamp(min=0)
    matrix = torch.where(mode == INTERPOLATIONS.index("area"), area, matrix)
    return matrix / matrix.sum(2, keepdim=True).clamp(min=1e-6)
