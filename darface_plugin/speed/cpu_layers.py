"""Faster layers for training on the CPU, where torch's PReLU and BatchNorm take a quarter to half of a step."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from darface_plugin.speed import winograd

NON_CHANNEL_DIMS = (0, 2, 3)


def install_cpu_layers(backbone: nn.Module) -> list[nn.Module]:
    """Override `forward` on the supported layers of `backbone`, in place, and return those layers.

    Classes and the state dict are unchanged. `del layer.forward` undoes the override. A layer that already has one is
    skipped.
    """
    changed_layers = []
    for layer in backbone.modules():
        forward = _select_forward(layer)
        if forward and "forward" not in vars(layer):
            layer.forward = MethodType(forward, layer)  # type: ignore[method-assign]
            changed_layers.append(layer)
    return changed_layers


def _select_forward(layer: nn.Module) -> Callable | None:
    """Return the optimized `forward` for `layer`, if any. Subclasses are excluded, since they may override it."""
    if type(layer) is nn.PReLU:
        return _forward_prelu
    if type(layer) is nn.BatchNorm2d and layer.affine and layer.track_running_stats:
        return _forward_batch_norm
    if type(layer) is nn.Conv2d and layer.groups > 1 and max(layer.stride) > 1:
        return _forward_strided_depthwise
    if type(layer) is nn.Conv2d and winograd.is_supported_layer(layer):
        return _forward_winograd
    return None


def _forward_winograd(layer: nn.Conv2d, x: Tensor) -> Tensor:
    if not (_supports_custom_backward(x) and winograd.is_suitable_input(x)):
        return nn.Conv2d.forward(layer, x)
    output = winograd.convolve(x, layer.weight)
    return output if layer.bias is None else output.add_(_broadcast_channels(layer.bias))


def _forward_strided_depthwise(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """Run in float32 under bfloat16 autocast, where oneDNN's backward pass takes 20 times as long."""
    is_autocast = x.dtype == torch.bfloat16 and layer.weight.dtype != torch.bfloat16
    if not (x.requires_grad and is_autocast):
        return nn.Conv2d.forward(layer, x)
    with torch.autocast("cpu", enabled=False):
        return nn.Conv2d.forward(layer, x.float()).bfloat16()


def _forward_prelu(layer: nn.PReLU, x: Tensor) -> Tensor:
    if x.requires_grad and x.ndim == 4 and x.dtype == torch.bfloat16:
        return _PReLU.apply(x, layer.weight.bfloat16())
    if _supports_custom_backward(x):
        return _PReLU.apply(x, layer.weight)
    return nn.PReLU.forward(layer, x)


def _forward_batch_norm(layer: Any, x: Tensor) -> Tensor:
    if _supports_custom_backward(x):
        if layer.training and layer.momentum is not None:
            layer.num_batches_tracked.add_(1)
            return _TrainingBatchNorm.apply(x, layer.weight, layer.bias, layer)
        is_frozen = not (layer.training or layer.weight.requires_grad or layer.bias.requires_grad)
        if is_frozen:
            return _FrozenBatchNorm.apply(x, layer)
    return nn.BatchNorm2d.forward(layer, x)


# pickle stores a bound method by its name. With this name, an unpickled backbone has torch's standard layers.
_forward_prelu.__name__ = "forward"
_forward_batch_norm.__name__ = "forward"
_forward_strided_depthwise.__name__ = "forward"
_forward_winograd.__name__ = "forward"


def _supports_custom_backward(x: Tensor) -> bool:
    """Return whether `x` is a full-precision feature map that requires a gradient, outside of JIT tracing."""
    return x.requires_grad and x.ndim == 4 and x.dtype in (torch.float32, torch.float64) and not torch.jit.is_tracing()


def _broadcast_channels(values: Tensor) -> Tensor:
    """Reshape (C,) to (C, 1, 1), which broadcasts against (N, C, H, W)."""
    return values[:, None, None]


class _PReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(x, slope)
        return torch.prelu(x, slope)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        x, slope = ctx.saved_tensors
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
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        x, weight, mean, inverse_std = ctx.saved_tensors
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
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad_output * ctx.scale, None
