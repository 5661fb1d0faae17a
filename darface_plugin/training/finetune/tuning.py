"""Training a network to give, for damaged views, its original embeddings of the clean images."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn

from darface_plugin._utils.experimental import is_experimental_gpu_enabled
from darface_plugin.speed.graphs import GraphedForward
from darface_plugin.training import loop
from darface_plugin.training.finetune.config import FinetuneConfig
from darface_plugin.training.finetune.footage import Footage
from darface_plugin.training.finetune.objective import Objective

MIN_WEIGHT_STD = 0.01


def freeze_slow_layers(network: nn.Module) -> None:
    """Freeze PReLU slopes and grouped convolutions, which have few weights but slow weight gradients."""
    for layer in network.modules():
        is_grouped_convolution = isinstance(layer, nn.Conv2d) and layer.groups > 1
        if isinstance(layer, nn.PReLU) or is_grouped_convolution:
            layer.requires_grad_(False)


class _MixedPrecisionNetwork(nn.Module):
    """Runs `network` in bfloat16, if the GPU has instructions for it."""

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.network = network
        self.dtype = torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else None

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast("cuda", self.dtype, enabled=self.dtype is not None, cache_enabled=False):
            return self.network(images)


def _make_gpu_network(network: nn.Module, device: torch.device) -> nn.Module:
    """Wrap `network` in mixed precision and CUDA graphs. Only the wrapper is in training mode."""
    wrapper = _MixedPrecisionNetwork(network, device)
    wrapper.forward = GraphedForward(wrapper)  # type: ignore[method-assign]
    return wrapper


def train_network(
    network: nn.Module,
    images: Tensor,
    anchors: Tensor,
    config: FinetuneConfig,
    blend: float,
    footage: Footage | None = None,
) -> None:
    """Train `network` in place and in eval mode, then keep the fraction `blend` of each weight's change.

    The uint8 `images` and their `anchors`, the target embeddings, are on the network's device.
    """
    network.eval()
    original = copy.deepcopy(network).requires_grad_(False)
    freeze_slow_layers(network)
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    original_weights = [weight.detach().clone() for weight in weights]
    # Folding BatchNorm into the convolutions gives each tensor its own scale, so each gets its own learning rate.
    parameter_groups = []
    for weight in weights:
        weight_std = max(MIN_WEIGHT_STD, float(weight.detach().std(unbiased=False)))
        parameter_groups.append({"params": [weight], "lr": config.lr * weight_std})
    uses_gpu_tuning = images.is_cuda and is_experimental_gpu_enabled() and torch.__version__ >= "2.1"
    optimizer = torch.optim.Adam(parameter_groups, fused=True if uses_gpu_tuning else None)
    embed = _make_gpu_network(network, images.device) if uses_gpu_tuning else network
    loop.minimize_loss(
        Objective(embed, original, anchors, config, footage),
        optimizer,
        images,
        steps=config.steps,
        batch_size=config.batch_size,
        mirror=False,
        title="Training",
    )
    optimizer.zero_grad()
    with torch.no_grad():
        for weight, original_weight in zip(weights, original_weights):
            weight.lerp_(original_weight, 1 - blend)
