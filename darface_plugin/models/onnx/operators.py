"""ONNX's operators in torch, as far as face models use them.

Each function takes the node's inputs by position, with None for an omitted one, and its attributes by their ONNX names.
The interpreter rejects an attribute that is not in the signature. Later opsets turn some attributes into inputs, so one
parameter may be either.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Optional, Union

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Integers = Union[Tensor, Sequence[int]]
Axes = Optional[Sequence[int]]
"""An attribute with one value per axis, or None for its default."""

_DTYPES_BY_ONNX_CODE = {1: torch.float32, 6: torch.int32, 7: torch.int64, 9: torch.bool, 11: torch.float64}


class Window:
    """The geometry of a sliding window. `pads` lists the start of every spatial axis, and then the end of each."""

    def __init__(self, kernel_shape: Sequence[int], strides: Axes, dilations: Axes, pads: Axes, auto_pad: str) -> None:
        rank = len(kernel_shape)
        if rank not in (1, 2):
            raise ValueError(f"a kernel_shape with {rank} axes is not supported")
        if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
            raise ValueError(f"auto_pad={auto_pad!r} is not supported")
        self.kernel_shape = kernel_shape
        self.strides = strides or [1] * rank
        self.dilations = dilations or [1] * rank
        self.pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
        self.auto_pad = auto_pad

    def get_span(self, axis: int) -> int:
        """Return the extent of the dilated kernel along a spatial axis."""
        return (self.kernel_shape[axis] - 1) * self.dilations[axis] + 1

    def compute_padding(self, input_shape: Sequence[int]) -> list[tuple[int, int]]:
        """Return the padding before and after each spatial axis of an input (N, C, ...)."""
        rank = len(self.kernel_shape)
        if not self.auto_pad.startswith("SAME"):
            return list(zip(self.pads[:rank], self.pads[rank:]))
        padding = []
        for axis, size in enumerate(input_shape[2:]):
            output_size = math.ceil(size / self.strides[axis])
            total = max(0, (output_size - 1) * self.strides[axis] + self.get_span(axis) - size)
            before = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
            padding.append((before, total - before))
        return padding

    def compute_ceil_padding(self, input_shape: Sequence[int]) -> list[tuple[int, int]]:
        """Return the further padding that completes the last window with `ceil_mode`."""
        ceil_padding = []
        for axis, (before, after) in enumerate(self.compute_padding(input_shape)):
            size = input_shape[2 + axis]
            padded_size = before + size + after
            last_start = math.ceil((padded_size - self.get_span(axis)) / self.strides[axis]) * self.strides[axis]
            starts_in_padding = last_start >= before + size  # Such a window is dropped.
            ceil_padding.append((0, 0 if starts_in_padding else last_start + self.get_span(axis) - padded_size))
        return ceil_padding


def pad_trailing_axes(x: Tensor, padding: Sequence[tuple[int, int]], value: float = 0.0) -> Tensor:
    """Pad the last axes of `x` with `value`. `padding` has the amount before and after each axis, in axis order."""
    amounts = [amount for axis_padding in reversed(padding) for amount in axis_padding]
    return F.pad(x, amounts, value=value) if any(amounts) else x


class Convolution(nn.Module):
    """Conv with constant weights. It wraps a standard layer, so that code which looks for nn.Conv2d applies to it."""

    def __init__(
        self,
        weight: nn.Parameter,
        bias: nn.Parameter | None = None,
        *,
        auto_pad: str = "NOTSET",
        dilations: Axes = None,
        group: int = 1,
        kernel_shape: Axes = None,
        pads: Axes = None,
        strides: Axes = None,
    ) -> None:
        super().__init__()
        self.window = Window(kernel_shape or weight.shape[2:], strides, dilations, pads, auto_pad)
        rank = weight.ndim - 2
        is_symmetric = self.window.pads[:rank] == self.window.pads[rank:]
        self.pads_separately = auto_pad.startswith("SAME") or not is_symmetric
        layer_class: Any = nn.Conv1d if rank == 1 else nn.Conv2d
        self.layer = layer_class(
            in_channels=weight.shape[1] * group,
            out_channels=weight.shape[0],
            kernel_size=tuple(weight.shape[2:]),
            stride=tuple(self.window.strides),
            padding=0 if self.pads_separately else tuple(self.window.pads[:rank]),
            dilation=tuple(self.window.dilations),
            groups=group,
            device="meta",
        )
        self.layer.weight = weight
        self.layer.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        if self.pads_separately:
            x = pad_trailing_axes(x, self.window.compute_padding(x.shape))
        return self.layer(x)


def apply_max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Axes = None,
    pads: Axes = None,
    storage_order: int = 0,
    strides: Axes = None,
) -> Tensor:
    """MaxPool. `storage_order` affects only the indices output, which is not supported."""
    window = Window(kernel_shape, strides, dilations, pads, auto_pad)
    padded = pad_trailing_axes(x, window.compute_padding(x.shape), -math.inf)
    if ceil_mode:
        padded = pad_trailing_axes(padded, window.compute_ceil_padding(x.shape), -math.inf)
    max_pool: Any = F.max_pool1d if len(kernel_shape) == 1 else F.max_pool2d
    return max_pool(padded, kernel_shape, window.strides, 0, window.dilations)


def apply_average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Axes = None,
    pads: Axes = None,
    strides: Axes = None,
) -> Tensor:
    """AveragePool, as the sum of each window divided by the number of elements that count in it."""
    window = Window(kernel_shape, strides, dilations, pads, auto_pad)

    def sum_windows(values: Tensor, padding_value: float) -> Tensor:
        values = pad_trailing_axes(values, window.compute_padding(x.shape), padding_value)
        if ceil_mode:
            values = pad_trailing_axes(values, window.compute_ceil_padding(x.shape))
        for axis in range(len(kernel_shape)):
            windows = values.unfold(2 + axis, window.get_span(axis), window.strides[axis])
            values = windows[..., :: window.dilations[axis]].sum(-1)
        return values

    element_counts = sum_windows(torch.ones_like(x[:1, :1]), padding_value=float(count_include_pad))
    return sum_windows(x, padding_value=0.0) / element_counts


def _to_list(values: Integers) -> list[int]:
    return values.tolist() if isinstance(values, Tensor) else list(values)


# Arithmetic


def _apply_div(dividend: Tensor, divisor: Tensor) -> Tensor:
    return torch.div(dividend, divisor, rounding_mode=None if dividend.is_floating_point() else "trunc")


def _apply_mod(dividend: Tensor, divisor: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(dividend, divisor) if fmod else torch.remainder(dividend, divisor)


def _apply_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    left = a.T if transA else a
    right = b.T if transB else b
    product = (left @ right) * alpha
    return product if c is None else product + c * beta


def _apply_cumsum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    dim = int(axis)
    sums = x.flip(dim).cumsum(dim, dtype=x.dtype).flip(dim) if reverse else x.cumsum(dim, dtype=x.dtype)
    return sums - x if exclusive else sums


def _make_reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a torch reduction that takes `dim` and `keepdim` as an ONNX Reduce operator."""

    def apply_reduction(
        x: Tensor, axes: Integers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        dims = [] if axes is None else _to_list(axes)
        if not dims and noop_with_empty_axes:
            return reduce(x[..., None], dim=[-1], keepdim=False)
        return reduce(x, dim=dims or list(range(x.ndim)), keepdim=bool(keepdims))

    return apply_reduction


# Activations


def _apply_clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    if not x.is_floating_point():
        return x if min is None and max is None else torch.clamp(x, min, max)  # type: ignore[arg-type]
    # hardtanh has a faster backward pass than clamp.
    return F.hardtanh(x, -math.inf if min is None else float(min), math.inf if max is None else float(max))


def _apply_dropout(
    x: Tensor, ratio: Tensor | float | None = None, training_mode: Tensor | None = None, *, seed: int = 0
) -> Tensor:
    if training_mode:
        raise ValueError("training_mode=1 is not supported")
    return x


def _apply_flattened_softmax(x: Tensor, *, axis: int = 1) -> Tensor:
    """Softmax before opset 13, which normalizes over `axis` and all later axes together."""
    return x.flatten(axis).softmax(-1).reshape(x.shape)


# Normalization


def _apply_batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode or not spatial:
        raise ValueError(f"training_mode={training_mode} with spatial={spatial} is not supported")
    return F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _apply_instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return F.instance_norm(x, weight=scale, bias=bias, eps=epsilon)


def _apply_layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    normalized_shape = x.shape[axis:]
    if bias is not None:
        bias = bias.expand(normalized_shape)
    return F.layer_norm(x, normalized_shape, scale.expand(normalized_shape), bias, epsilon)


# Shapes and indexing


def _apply_cast(x: Tensor, *, to: int, saturate: int = 1) -> Tensor:
    """Cast. `saturate` affects only float8 types, which are not supported."""
    if to not in _DTYPES_BY_ONNX_CODE:
        raise ValueError(f"to={to} is not supported")
    return x.to(_DTYPES_BY_ONNX_CODE[to])


def _apply_constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    return torch.zeros(shape.tolist()) if value is None else value.new_full(shape.tolist(), value.item())


def _apply_flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), -1)


def _apply_gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    leading_axes: tuple[slice | Tensor, ...] = (slice(None),) * (axis % x.ndim)
    return x[(*leading_axes, indices.long())]


def _apply_pad(
    x: Tensor,
    pads: Integers,
    value: Tensor | float | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    if mode != "constant":
        raise ValueError(f"mode={mode!r} is not supported")
    amounts = _to_list(pads)
    padded_axes = list(range(x.ndim)) if axes is None else axes.tolist()
    padding = [(0, 0)] * x.ndim
    for axis, before, after in zip(padded_axes, amounts, amounts[len(padded_axes) :]):
        padding[axis] = (before, after)
    return pad_trailing_axes(x, padding, 0.0 if value is None else float(value))


def _apply_reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape.tolist())]
    return x.reshape(sizes)


def _apply_slice(
    x: Tensor, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Tensor:
    start_list = _to_list(starts)
    axis_list = list(range(len(start_list))) if axes is None else _to_list(axes)
    step_list = [1] * len(start_list) if steps is None else _to_list(steps)
    for axis, start, end, step in zip(axis_list, start_list, _to_list(ends), step_list):
        indices = range(x.shape[axis])[start:end:step]
        if step > 0:
            leading_axes = (slice(None),) * (axis % x.ndim)
            x = x[(*leading_axes, slice(indices.start, indices.stop, step))]
        else:  # torch has no negative strides.
            x = x.index_select(axis, torch.tensor(indices, dtype=torch.int64, device=x.device))
    return x


def _apply_split(x: Tensor, split: Integers | None = None, *, axis: int = 0, num_outputs: int) -> Sequence[Tensor]:
    sizes = math.ceil(x.shape[axis] / num_outputs) if split is None else _to_list(split)
    return x.split(sizes, axis)


def _apply_squeeze(x: Tensor, axes: Integers | None = None) -> Tensor:
    """Squeeze. Without `axes`, an activation keeps its batch axis, so that any batch size gives the same rank."""
    if axes is None:
        first_axis = 1 if x.is_floating_point() and x.ndim > 1 else 0
        axes = range(first_axis, x.ndim)
    squeezed_axes = {axis % x.ndim for axis in _to_list(axes)}
    return x.reshape([size for axis, size in enumerate(x.shape) if size != 1 or axis not in squeezed_axes])


def _apply_transpose(x: Tensor, *, perm: Axes = None) -> Tensor:
    return x.permute(list(reversed(range(x.ndim)) if perm is None else perm))


def _apply_unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    axis_list = _to_list(axes)
    output_rank = x.ndim + len(axis_list)
    for axis in sorted(axis % output_rank for axis in axis_list):
        x = x.unsqueeze(axis)
    return x


OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": lambda x: x.abs(),
    "Add": lambda a, b: a + b,
    "AveragePool": apply_average_pool,
    "BatchNormalization": _apply_batch_norm,
    "Cast": _apply_cast,
    "Ceil": lambda x: x.ceil(),
    "Clip": _apply_clip,
    "Concat": lambda *tensors, axis: torch.cat(tensors, axis),
    "ConstantOfShape": _apply_constant_of_shape,
    "Cos": lambda x: x.cos(),
    "CumSum": _apply_cumsum,
    "Div": _apply_div,
    "Dropout": _apply_dropout,
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Equal": lambda a, b: a == b,
    "Erf": lambda x: x.erf(),
    "Exp": lambda x: x.exp(),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": _apply_flatten,
    "Floor": lambda x: x.floor(),
    "Gather": _apply_gather,
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "Gemm": _apply_gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": lambda x: F.hardswish(x),
    "Identity": lambda x: x,
    "InstanceNormalization": _apply_instance_norm,
    "LayerNormalization": _apply_layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "LpNormalization": lambda x, axis=-1, p=2: F.normalize(x, p, axis),
    "MatMul": lambda a, b: a @ b,
    "Max": lambda *tensors: functools.reduce(torch.maximum, tensors),
    "MaxPool": apply_max_pool,
    "Min": lambda *tensors: functools.reduce(torch.minimum, tensors),
    "Mod": _apply_mod,
    "Mul": lambda a, b: a * b,
    "Neg": lambda x: -x,
    "Not": lambda x: ~x,
    "PRelu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "Pad": _apply_pad,
    "Pow": lambda base, exponent: base.pow(exponent).to(base.dtype),
    "Range": lambda start, limit, delta: torch.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype),
    "Reciprocal": lambda x: x.reciprocal(),
    "ReduceL2": _make_reduction(torch.linalg.vector_norm),
    "ReduceMax": _make_reduction(torch.amax),
    "ReduceMean": _make_reduction(torch.mean),
    "ReduceSum": _make_reduction(torch.sum),
    "Relu": lambda x: x.relu(),
    "Reshape": _apply_reshape,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Sigmoid": lambda x: x.sigmoid(),
    "Sin": lambda x: x.sin(),
    "Slice": _apply_slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": lambda x: F.softplus(x),
    "Split": _apply_split,
    "Sqrt": lambda x: x.sqrt(),
    "Squeeze": _apply_squeeze,
    "Sub": lambda a, b: a - b,
    "Sum": lambda *tensors: functools.reduce(torch.add, tensors),
    "Tanh": lambda x: x.tanh(),
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
    "Transpose": _apply_transpose,
    "Unsqueeze": _apply_unsqueeze,
    "Where": lambda condition, a, b: torch.where(condition, a, b),
}


def get_operator(name: str, opset_version: int) -> Callable[..., Any]:
    """Return the implementation of an operator in the default domain, with its semantics at `opset_version`."""
    if name == "Softmax" and opset_version < 13:
        return _apply_flattened_softmax
    return OPERATORS[name]
