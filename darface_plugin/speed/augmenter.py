"""Runs `make_views` with the optimizations that the device and the backbone support."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from darface_plugin.errors import make_input_error
from darface_plugin.method.deformer import AdversarialDeformer
from darface_plugin.method.frozen import freeze_network
from darface_plugin.method.normalized_network import NormalizedNetwork
from darface_plugin.method.views import HeadLoss, Views, make_views
from darface_plugin.speed.allocator import retain_freed_memory
from darface_plugin.speed.attached_backbone import AttachedBackboneTuner
from darface_plugin.speed.cpu_layers import install_cpu_layers
from darface_plugin.speed.graphs import AddressTracker, Replayer


class Augmenter:
    """Builds each DArFace batch. With `config.tune`, the search and the batch are channels-last.

    On a GPU, the search is replayed as CUDA graphs, and the backbone may be compiled until `restore_backbone`. On
    the CPU, the backbone has faster layers until `restore_layers`.
    """

    def __init__(
        self,
        deformer: AdversarialDeformer,
        backbone: nn.Module,
        select_embeddings: Callable[[Any], Tensor],
        head_loss: HeadLoss,
    ) -> None:
        self._deformer = deformer
        self._config = config = deformer.config
        self._head_loss = head_loss
        self._network = NormalizedNetwork(backbone, config.make_normalization(), select_embeddings)
        self._addresses = AddressTracker(backbone)
        self._backbone_tuner = AttachedBackboneTuner(backbone)
        self._has_inspected_backbone = False
        self._uses_cpu_layers = False
        self._modified_layers: list[nn.Module] = []
        self._search = True
        self._skip_images = False
        self.replayer = Replayer(self._make_views, _call_eagerly)

    def __call__(
        self,
        images: Tensor,
        labels: Tensor,
        samples: Tensor,
        strength: Tensor,
        *,
        search: bool,
        skip_images: bool,
        measures_gain: bool = False,
    ) -> Views:
        """Take the arguments of `make_views`. Without `search`, the directions are random."""
        if not self._has_inspected_backbone:
            self._inspect_backbone(images)
            self._has_inspected_backbone = True
        self._search = search
        self._skip_images = skip_images
        if self._uses_cpu_layers:
            self._modified_layers += install_cpu_layers(self._network)
            # At strength 0 every view is discarded. Only on the CPU can that be read without a host sync.
            self._search = search and not (skip_images and strength == 0)
        uses_graphs = self._config.tune and images.is_cuda
        if uses_graphs:
            self._backbone_tuner.begin_step(images, self._network.layout or torch.contiguous_format)
        if measures_gain or not uses_graphs:
            return self._make_views(_call_eagerly, images, labels, samples, strength, measures_gain)
        key = (self._addresses.get_cache_key(), self._deformer.config, search, skip_images)
        return Views(*self.replayer(key, images, labels, samples, strength))

    def restore_layers(self) -> None:
        """Remove the faster CPU layers, so that the backbone is unmodified between steps."""
        while self._modified_layers:
            del self._modified_layers.pop().forward

    def restore_backbone(self) -> None:
        """Undo all changes to the backbone."""
        self.restore_layers()
        self._backbone_tuner.restore_backbone()

    def _inspect_backbone(self, images: Tensor) -> None:
        backbone = self._network.network
        self._uses_cpu_layers = self._config.tune and images.device.type == "cpu" and not _is_compiled(backbone)
        if self._uses_cpu_layers:
            retain_freed_memory()
        try:
            inspect.signature(backbone.forward).bind(images)
        except TypeError as error:
            if self._deformer.config.calls_network and self._config.ratios[1]:
                remedy = "The search passes only images. Give the other parameters defaults, or set search=False."
                raise make_input_error("backbone", "a forward that needs only images", error, remedy) from None
            return
        if self._config.tune and supports_channels_last(backbone, images):
            self._network.layout = torch.channels_last

    def _make_views(
        self,
        call_eagerly: Callable[..., Tensor],
        images: Tensor,
        labels: Tensor,
        samples: Tensor,
        strength: Tensor,
        measures_gain: bool = False,
    ) -> Views:
        def compute_direction(embeddings: Tensor, labels: Tensor) -> Tensor:
            return call_eagerly(embeddings, self._head_loss.compute_direction, embeddings, labels)

        def compare_candidates(embeddings: Tensor, labels: Tensor) -> Tensor:
            return call_eagerly(embeddings[..., 0], self._head_loss.compare_candidates, embeddings, labels)

        views = make_views(
            self._deformer,
            self._network if self._search else None,
            HeadLoss(compute_direction, compare_candidates),
            self._network.normalization.invert(images),
            labels,
            samples,
            strength,
            skip_images=self._skip_images,
            measures_gain=measures_gain,
        )
        return views._replace(images=self._network.prepare_input(views.images))


def _call_eagerly(template: Tensor, function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """Call `function` outside any CUDA graph. A capture allocates its result like `template`."""
    return function(*arguments)


def supports_channels_last(backbone: nn.Module, images: Tensor) -> bool:
    """Return whether `backbone` has convolutions and accepts channels-last input, which `Tensor.view` may reject."""
    if not any(isinstance(module, nn.Conv2d) for module in backbone.modules()):
        return False
    try:
        with torch.no_grad(), freeze_network(backbone):
            backbone(images[:2].contiguous(memory_format=torch.channels_last))
    except RuntimeError:
        return False
    return True


def _is_compiled(network: nn.Module) -> bool:
    modules = network.modules()
    return any(hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) for module in modules)
