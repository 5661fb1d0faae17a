"""mxnet.ndarray: the operations that loaders apply to a decoded image, implemented with NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np


class NDArray(np.ndarray):
    """A NumPy array with mxnet's `asnumpy` method."""

    def asnumpy(self) -> np.ndarray:
        """Return a copy, as mxnet does. It is contiguous, because torch rejects the negative strides of a flip."""
        return np.array(self, order="C")


def array(source_array: Any, ctx: None = None, dtype: Any = None) -> NDArray:
    """Copy `source_array`. As in mxnet, the result is float32 unless `dtype` is given or the source is an NDArray."""
    if dtype is None and not isinstance(source_array, NDArray):
        dtype = np.float32
    return np.array(source_array, dtype).view(NDArray)


def zeros(shape: Any, ctx: None = None, dtype: Any = None) -> NDArray:
    return np.zeros(shape, dtype or np.float32).view(NDArray)


def ones(shape: Any, ctx: None = None, dtype: Any = None) -> NDArray:
    return np.ones(shape, dtype or np.float32).view(NDArray)


empty = zeros


def transpose(data: NDArray, axes: tuple[int, ...] | None = None) -> NDArray:
    return array(np.transpose(data, axes))


def flip(data: NDArray, axis: int) -> NDArray:
    return array(np.flip(data, axis))


def slice_axis(data: NDArray, axis: int, begin: int, end: int | None) -> NDArray:
    return array(data.swapaxes(0, axis)[begin:end].swapaxes(0, axis))
