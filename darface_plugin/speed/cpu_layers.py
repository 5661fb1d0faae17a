"""Faster layers for training on the CPU, where torch's PReLU and BatchNorm take a quarter to half of a step.

The backward passes work in place. Where one is itself differentiated or vectorized, it uses torch's operators instead.
"""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from darface_plugin.speed import winograd
from darface_plugin.speed.recognition import is_plain_backward

NON_CHANNEL_DIMS = (0, 2, 3)


def install_cpu_layers(network: nn.Module) -> None:
    """Override `forward` on the supported layers of a recognized `network`. Classes and weights are unchanged."""
    for layer in network.modules():
        if type(layer) in _FORWARDS:
            layer.forward = MethodType(_FORWARDS[type(layer)], layer)  # type: ignore[method-assign]


def remove_cpu_layers(network: nn.Module) -> None:
    """Undo `install_cpu_layers`."""
    for layer in network.modules():
        if getattr(layer.forward, "__func__", None) in _FORWARDS.values():
            del layer.forward


def preserve_gradient_layout(tensor: Tensor) -> Tensor:
    """Return an alias of a contiguous `tensor` whose backward pass makes the gradient contiguous, as `view` needs."""
    is_channels_first = tensor.is_contiguous() and not tensor.is_contiguous(memory_format=torch.channels_last)
    return tensor.flatten().view_as(tensor) if tensor.requires_grad and is_channels_first else tensor


def _forward_convolution(layer: nn.Conv2d, x: Tensor) -> Tensor:
    weight = preserve_gradient_layout(layer.weight)
    if _is_full_precision_map(x) and winograd.is_supported_layer(layer) and winograd.is_suitable_input(x):
        output = winograd.convolve(x, weight)
        return output if layer.bias is None else output.add_(_broadcast_channels(layer.bias))
    is_autocast = x.dtype == torch.bfloat16 and weight.dtype != torch.bfloat16
    if is_autocast and x.requires_grad and layer.groups > 1 and max(layer.stride) > 1:
        with torch.autocast("cpu", enabled=False):  # oneDNN's backward pass takes 20 times as long in bfloat16.
            return layer._conv_forward(x.float(), weight, layer.bias).bfloat16()
    return layer._conv_forward(x, weight, layer.bias)


def _forward_prelu(layer: nn.PReLU, x: Tensor) -> Tensor:
    if x.requires_grad and x.ndim == 4 and x.dtype == torch.bfloat16:
        return _PReLU.apply(x, layer.weight.bfloat16())
    if x.requires_grad and _is_full_precision_map(x):
        return _PReLU.apply(x, layer.weight)
    return nn.PReLU.forward(layer, x)


def _forward_batch_norm(layer: Any, x: Tensor) -> Tensor:
    if x.requires_grad and _is_full_precision_map(x) and layer.affine and layer.track_running_stats:
        if layer.training and layer.momentum is not None:
            layer.num_batches_tracked.add_(1)
            return _TrainingBatchNorm.apply(x, layer.weight, layer.bias, layer)
        is_frozen = not (layer.training or layer.weight.requires_grad or layer.bias.requires_grad)
        if is_frozen:
            return _FrozenBatchNorm.apply(x, layer)
    return nn.BatchNorm2d.forward(layer, x)


_FORWARDS: dict[type, Callable] = {
    nn.Conv2d: _forward_convolution,
    nn.PReLU: _forward_prelu,
    nn.BatchNorm2d: _forward_batch_norm,
}


def _is_full_precision_map(x: Tensor) -> bool:
    return x.ndim == 4 and x.dtype in (torch.float32, torch.float64)


def _broadcast_channels(values: Tensor) -> Tensor:
    """Reshape (C,) to (C, 1, 1), which broadcasts against (N, C, H, W)."""
    return values[:, None, None]


class _PReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(x, slope)
        return torch.prelu(x, slope)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        x, slope = ctx.saved_tensors
        if not is_plain_backward(grad_output):
            grad_slope = (grad_output * x.clamp(max=0)).sum(NON_CHANNEL_DIMS).sum_to_size(slope.shape)
            return torch.where(x > 0, grad_output, grad_output * _broadcast_channels(slope)), grad_slope
        grad_positive = torch.ops.aten.threshold_backward(grad_output, x, 0)  # Zero where x <= 0.
        if not ctx.needs_input_grad[1]:
            return grad_positive.lerp_(grad_output, _broadcast_channels(slope)), None
        grad_negative = grad_output - grad_positive
        grad_input = grad_positive.addcmul_(grad_negative, _broadcast_channels(slope))
        grad_slope = grad_negative.mul_(x).sum(NON_CHANNEL_DIMS).sum_to_size(slope.shape)
        return grad_input, grad_slope


class _TrainingBatchNorm(torch.autograd.Function):
    """BatchNorm with batch statistics. Its backward pass allocates one tensor of the input's size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, layer: Any) -> Tensor:
        output, mean, inverse_std = torch.native_batch_norm(
            x, weight, bias, layer.running_mean, layer.running_var, True, layer.momentum, layer.eps
        )
        ctx.save_for_backward(x, weight, mean, inverse_std)
        ctx.eps = layer.eps
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, mean, inverse_std = ctx.saved_tensors
        if not is_plain_backward(grad_output):
            gradients = torch.ops.aten.native_batch_norm_backward(
                grad_output, x, weight, None, None, mean, inverse_std, True, ctx.eps, [True] * 3
            )
            return (*gradients, None)
        count_per_channel = x.numel() // len(mean)
        scale = weight * inverse_std
        buffer = (x - _broadcast_channels(mean)).mul_(grad_output)
        grad_weight = buffer.sum(NON_CHANNEL_DIMS) * inverse_std
        grad_bias = grad_output.sum(NON_CHANNEL_DIMS)
        # grad_input = scale * (grad_output - its mean) + x_factor * (x - mean)
        #            = scale * grad_output + x_factor * x + offset
        x_factor = scale * grad_weight * inverse_std / -count_per_channel
        offset = scale * grad_bias / -count_per_channel - x_factor * mean
        torch.addcmul(_broadcast_channels(offset), x, _broadcast_channels(x_factor), out=buffer)
        grad_input = buffer.addcmul_(grad_output, _broadcast_channels(scale))
        return grad_input, grad_weight, grad_bias, None


class _FrozenBatchNorm(torch.autograd.Function):
    """BatchNorm in eval mode with frozen parameters, as in the search. It saves no activation for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any) -> Tensor:
        inverse_std = (layer.running_var + layer.eps).rsqrt()
        ctx.scale = _broadcast_channels(layer.weight * inverse_std)
        return nn.BatchNorm2d.forward(layer, x)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad_output * ctx.scale, None
