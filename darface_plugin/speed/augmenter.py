"""Runs `make_views` with the optimizations that the device and the backbone support."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from darface_plugin._utils.devices import is_experimental_gpu_enabled
from darface_plugin.errors import make_input_error
from darface_plugin.method.deformer import AdversarialDeformer
from darface_plugin.method.networks import NormalizedNetwork
from darface_plugin.method.views import HeadLoss, Views, make_views
from darface_plugin.speed import backbones
from darface_plugin.speed.cpu_layers import remove_cpu_layers
from darface_plugin.speed.graphs import GraphedForward, Replayer, StateTracker, call_eagerly


class Augmenter:
    """Builds each DArFace batch.

    With `tune`, it replays the search as CUDA graphs, and tunes the recognized networks until `restore_layers`.
    """

    def __init__(
        self,
        deformer: AdversarialDeformer,
        backbone: nn.Module,
        select_embeddings: Callable[[Any], Tensor],
        head_loss: HeadLoss,
    ) -> None:
        self._deformer = deformer
        self._head_loss = head_loss
        self._network = NormalizedNetwork(backbone, deformer.config.make_normalization(), select_embeddings)
        self._state = StateTracker(backbone, deformer)
        self._has_inspected_backbone = False
        self._tunable_networks: list[nn.Module] = []
        self._handles: list[RemovableHandle] = []
        self.replayer = Replayer()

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
        self.restore_layers()
        for network in self._tunable_networks:
            self._handles += backbones.register_tuning_hooks(network)
        config = self._deformer.config
        if config.tune and not images.is_cuda and skip_images and strength == 0:
            search = False  # Every view is discarded. Only on the CPU can the strength be read without a host sync.
        options = {"skip_images": skip_images, "measures_gain": measures_gain}
        make_batch = functools.partial(self._make_views, self._network if search else None, options)
        if measures_gain or not (config.tune and images.is_cuda):
            return make_batch(call_eagerly, images, labels, samples, strength)
        key = (self._state.get_cache_key(), config, search, skip_images)
        return Views(*self.replayer(make_batch, key, images, labels, samples, strength))

    def restore_layers(self) -> None:
        """Remove the tuning hooks, so that the backbone is unmodified between steps."""
        while self._handles:
            self._handles.pop().remove()

    def restore_backbone(self) -> None:
        """Undo all changes to the backbone."""
        self.restore_layers()
        for network in self._tunable_networks:
            remove_cpu_layers(network)  # They remain only if a forward pass has raised.
            if isinstance(network.forward, GraphedForward):
                del network.forward

    def _inspect_backbone(self, images: Tensor) -> None:
        backbone = self._network.network
        try:
            inspect.signature(backbone.forward).bind(images)
        except TypeError as error:
            if self._deformer.config.calls_network and self._deformer.config.ratios[1]:
                remedy = "The search passes only images. Give the other parameters defaults, or set search=False."
                raise make_input_error("backbone", "a forward that needs only images", error, remedy) from None
        if not self._deformer.config.tune:
            return
        self._tunable_networks = backbones.find_tunable_networks(backbone)
        if not images.is_cuda:
            backbones.retain_freed_memory()
        elif is_experimental_gpu_enabled():
            for network in self._tunable_networks:
                backbones.install_graphs(network)

    def _make_views(
        self, network: NormalizedNetwork | None, options: dict, call_outside_graph: Callable, *tensors: Tensor
    ) -> Views:
        def compute_direction(embeddings: Tensor, labels: Tensor) -> Tensor:
            return call_outside_graph(embeddings, self._head_loss.compute_direction, embeddings, labels)

        def compare_candidates(embeddings: Tensor, labels: Tensor) -> Tensor:
            return call_outside_graph(embeddings[..., 0], self._head_loss.compare_candidates, embeddings, labels)

        images, labels, samples, strength = tensors
        rgb_images = self._network.normalization.invert(images)
        head_loss = HeadLoss(compute_direction, compare_candidates)
        views = make_views(self._deformer, network, head_loss, rgb_images, labels, samples, strength, **options)
        return views._replace(images=self._network.prepare_input(views.images))
