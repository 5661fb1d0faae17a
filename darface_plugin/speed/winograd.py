"""A 3 x 3 convolution by Winograd's algorithm F(4 x 4, 3 x 3), which cuDNN has but torch on the CPU lacks.

Each 4 x 4 tile of the output takes 36 multiplications instead of 144, per pair of channels (Lavin and Gray, 2016). The
input and the kernel are transformed, multiplied as 36 matrix products, and transformed back. The backward pass applies
the transposed matrices in reverse order. All steps are matrix products on one row of tiles, which stays in the cache.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_input, conv2d_weight

from darface_plugin.speed.recognition import is_plain_backward

KERNEL_SIDE = 3
OUTPUT_TILE_SIDE = 4
INPUT_TILE_SIDE = OUTPUT_TILE_SIDE + KERNEL_SIDE - 1
PRODUCT_COUNT = INPUT_TILE_SIDE**2
INTERPOLATION_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # They round less than the usual 0, 1, -1, 2 and -2.

# The transforms cost more than they save with few channels or images, or in wide images.
MIN_CHANNEL_COUNT = 128
MIN_BATCH_SIZE = 16
MIN_CHANNELS_PER_BATCH = 4096
IMAGE_SIDES = range(7, 33)
MAX_THREAD_COUNT = 8  # The transforms are limited by memory bandwidth, and are only measured on two cores.


def is_supported_layer(layer: nn.Conv2d) -> bool:
    """Return whether `layer` is a plain 3 x 3 convolution with enough channels."""
    geometry = (*layer.stride, *layer.padding, *layer.dilation, layer.groups)
    is_plain = tuple(layer.kernel_size) == (3, 3) and set(geometry) == {1} and layer.padding_mode == "zeros"
    return is_plain and min(layer.in_channels, layer.out_channels) >= MIN_CHANNEL_COUNT


def is_suitable_input(images: Tensor) -> bool:
    """Return whether `convolve` is faster than `conv2d` on `images`, and has its precision and memory format."""
    batch_size, channel_count, height, width = images.shape
    return (
        batch_size >= max(MIN_BATCH_SIZE, MIN_CHANNELS_PER_BATCH / channel_count)
        and height in IMAGE_SIDES
        and width in IMAGE_SIDES
        and images.device.type == "cpu"
        and images.is_contiguous(memory_format=torch.channels_last)
        and torch.get_num_threads() <= MAX_THREAD_COUNT
        and _has_full_precision_matmul()
    )


def _has_full_precision_matmul() -> bool:
    """Return whether float32 matrix products stay in float32. The transforms would amplify any coarser rounding."""
    if hasattr(torch.backends.mkldnn, "matmul"):  # torch 2.9 or later.
        is_exact = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")
        return is_exact and not torch.is_autocast_enabled("cpu")
    return torch.get_float32_matmul_precision() != "medium" and not torch.is_autocast_cpu_enabled()


def convolve(images: Tensor, weight: Tensor) -> Tensor:
    """Return `conv2d(images, weight, padding=1)` in the channels-last format, for a `weight` (K, C, 3, 3)."""
    return _Convolution.apply(images, weight)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor) -> Tensor:
        # The search needs no weight gradient, so it keeps no activation.
        ctx.save_for_backward(images if ctx.needs_input_grad[1] else None, weight)
        input_tiling, output_tiling = _make_tilings(*images.shape[2:], images.dtype)
        # Allocating results before temporaries lets the latter merge when freed, which limits heap fragmentation.
        output = _make_zero_images(images, len(weight))
        kernels = _transform_weight(weight)
        for index in range(len(input_tiling.row_slices)):
            output_tiling.add_tiles(output, index, input_tiling.extract_tiles(images, index) @ kernels)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        images, weight = ctx.saved_tensors
        if not (is_plain_backward(grad_output) and _has_full_precision_matmul()):
            input_shape = (len(grad_output), weight.shape[1], *grad_output.shape[2:])
            grad_input = conv2d_input(input_shape, weight, grad_output, padding=1)
            return grad_input, None if images is None else conv2d_weight(images, weight.shape, grad_output, padding=1)
        input_tiling, output_tiling = _make_tilings(*grad_output.shape[2:], grad_output.dtype)
        grad_input = _make_zero_images(grad_output, weight.shape[1])
        grad_weight = None if images is None else torch.empty_like(weight)
        kernels = _transform_weight(weight)
        grad_kernels = None if images is None else torch.zeros_like(kernels)
        for index in range(len(input_tiling.row_slices)):
            grad_products = output_tiling.extract_tiles(grad_output, index)
            input_tiling.add_tiles(grad_input, index, grad_products @ kernels.mT)
            if grad_kernels is not None:
                grad_kernels.mT.baddbmm_(grad_products.mT, input_tiling.extract_tiles(images, index))
        if grad_weight is not None and grad_kernels is not None:
            grad_weight.copy_(_untransform_gradient(grad_kernels))
        return grad_input, grad_weight


class _Tiling(NamedTuple):
    """A linear map from images to one row of T transformed tiles, (36, T * N, C), and its transpose."""

    row_slices: list[slice]  # The image rows of each row of tiles.
    row_matrices: list[Tensor]  # For each row of tiles, (6, its number of image rows).
    column_matrix: Tensor  # (6 * T, W)

    def extract_tiles(self, images: Tensor, index: int) -> Tensor:
        rows = self._view_rows(images, index)
        _, width, _, channel_count = rows.shape
        strips = self.row_matrices[index] @ rows.flatten(1)
        tiles = torch.bmm(self.column_matrix.expand(INPUT_TILE_SIDE, -1, -1), strips.view(INPUT_TILE_SIDE, width, -1))
        return tiles.view(PRODUCT_COUNT, -1, channel_count)

    def add_tiles(self, images: Tensor, index: int, tiles: Tensor) -> None:
        tiles = tiles.view(INPUT_TILE_SIDE, len(self.column_matrix), -1)
        strips = torch.bmm(self.column_matrix.T.expand(INPUT_TILE_SIDE, -1, -1), tiles)
        rows = self._view_rows(images, index)
        rows += (self.row_matrices[index].T @ strips.flatten(1)).view(rows.shape)

    def _view_rows(self, images: Tensor, index: int) -> Tensor:
        """Return the part of `images` (N, C, H, W) under one row of tiles, as (rows, W, N, C)."""
        return images.permute(2, 3, 0, 1)[self.row_slices[index]]


@functools.lru_cache(maxsize=32)
def _make_tilings(height: int, width: int, dtype: torch.dtype) -> tuple[_Tiling, _Tiling]:
    """Return the tilings of the input and of the output."""

    def make_tiling(transform: np.ndarray, padding: int) -> _Tiling:
        row_matrices = _place_tiles(transform, height, padding)
        starts = [index * OUTPUT_TILE_SIDE - padding for index in range(len(row_matrices))]
        row_slices = [slice(max(0, start), start + transform.shape[1]) for start in starts]
        column_matrix = _place_tiles(transform, width, padding).transpose(1, 0, 2).reshape(-1, width)
        return _Tiling(
            row_slices,
            [torch.tensor(matrix[:, rows], dtype=dtype) for matrix, rows in zip(row_matrices, row_slices)],
            torch.tensor(column_matrix, dtype=dtype),
        )

    input_transform = np.linalg.inv(_make_vandermonde(INPUT_TILE_SIDE)).T
    return make_tiling(input_transform, padding=1), make_tiling(_make_vandermonde(OUTPUT_TILE_SIDE), padding=0)


def _place_tiles(transform: np.ndarray, length: int, padding: int) -> np.ndarray:
    """Return (tiles, 6, `length`): `transform` at each tile's position, without the columns that fall on zeros."""
    tile_count = math.ceil(length / OUTPUT_TILE_SIDE)
    tile_side = transform.shape[1]
    selectors = [np.eye(tile_side, length, index * OUTPUT_TILE_SIDE - padding) for index in range(tile_count)]
    return transform @ np.stack(selectors)


def _make_vandermonde(coefficient_count: int) -> np.ndarray:
    """Return the matrix (6, `coefficient_count`) that evaluates a polynomial at the points and at infinity."""
    finite_rows = np.vander(INTERPOLATION_POINTS, coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


@functools.cache
def _make_kernel_transform(dtype: torch.dtype) -> Tensor:
    vandermonde = _make_vandermonde(KERNEL_SIDE)
    return torch.tensor(np.kron(vandermonde, vandermonde), dtype=dtype)


def _transform_weight(weight: Tensor) -> Tensor:
    """Map (K, C, 3, 3) to (36, C, K)."""
    output_count, input_count = weight.shape[:2]
    kernels = _make_kernel_transform(weight.dtype) @ weight.permute(2, 3, 0, 1).reshape(KERNEL_SIDE**2, -1)
    return kernels.view(PRODUCT_COUNT, output_count, input_count).mT


def _untransform_gradient(grad_kernels: Tensor) -> Tensor:
    """Apply the transpose of `_transform_weight`."""
    _, input_count, output_count = grad_kernels.shape
    gradient = _make_kernel_transform(grad_kernels.dtype).T @ grad_kernels.mT.flatten(1)
    return gradient.view(KERNEL_SIDE, KERNEL_SIDE, output_count, input_count).permute(2, 3, 0, 1)


def _make_zero_images(images: Tensor, channel_count: int) -> Tensor:
    """Return channels-last zeros of the size of `images`, with `channel_count` channels."""
    shape = (len(images), channel_count, *images.shape[2:])
    return torch.empty(shape, dtype=images.dtype, memory_format=torch.channels_last).zero_()
