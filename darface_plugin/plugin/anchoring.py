"""Continuing to train a trained backbone while keeping its embedding space."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from darface_plugin._utils import distributed
from darface_plugin.heads.adapter import HeadAdapter
from darface_plugin.heads.softmax import locate_labels
from darface_plugin.method.networks import freeze_network
from darface_plugin.plugin.batch_norm import find_batch_norms

MAX_IMPRINTED_NORM = 8.0
"""A centre stops accumulating unit embeddings at this norm, which takes about ten images."""
TRAINED_HEAD_Z_SCORE = 4.0
"""A head is trained if its centres' mean cosine to their images is this many standard deviations above chance."""


class Anchoring:
    """Computes the anchors with a frozen model, and initializes the centres of an untrained head from them.

    Attributes:
        is_head_trained: Whether the head was trained before this run, or None until the first batch shows it.
    """

    def __init__(self, anchor_model: nn.Module, stages: Sequence[nn.Module], adapter: HeadAdapter) -> None:
        self._anchor_model = anchor_model
        self._adapter = adapter
        self._stage_by_layer = {layer: stage for stage in stages for layer in find_batch_norms(stage)}
        self._frozen_layers: set[nn.Module] = set()
        self.is_head_trained: bool | None = None

    def freeze_batch_norms(self) -> None:
        """Keep the trained statistics. Call it in every step, because validation ends with `backbone.train()`."""
        layers = list(self._stage_by_layer)
        for layer in layers:
            if layer.training:
                layer.training = False
                self._frozen_layers.add(layer)
        if layers and getattr(layers[-1], "num_batches_tracked", None) is not None:
            layers[-1].num_batches_tracked += 1  # `count_trained_batches` reads it.

    def unfreeze_batch_norms(self) -> None:
        """Give each layer that `freeze_batch_norms` switched the current mode of its backbone."""
        for layer in self._frozen_layers:
            stage = self._stage_by_layer[layer]
            layer.training = stage is layer or stage.training
        self._frozen_layers.clear()

    @torch.no_grad()
    def run_anchor_model(self, images: Tensor) -> Any:
        """Return the frozen model's output for the loaded images."""
        with freeze_network(self._anchor_model.to(images.device)) as model:
            return model(images)

    @torch.no_grad()
    def imprint_centres(self, anchors: Tensor, labels: Tensor, has_valid_centres: bool | None) -> None:
        """Add each unit anchor to its class's centre while that is short, unless the head is trained.

        The centre thus approaches the mean of its class. All ranks must call this together.
        """
        centres = self._adapter.get_centres(anchors.shape[1])
        if centres is None or self.is_head_trained or has_valid_centres is False:
            return
        unit_anchors = distributed.all_gather(F.normalize(anchors.to(centres.dtype)).nan_to_num(0, 0, 0))
        labels = distributed.all_gather(labels)
        column, is_local = locate_labels(labels, self._adapter.class_start or 0, len(centres))
        batch_centres = centres[column.flatten()]
        if self.is_head_trained is None:
            cosine_sum = (F.normalize(batch_centres) * unit_anchors * is_local).sum()
            if self._adapter.class_start is not None:
                distributed.all_reduce_sum_(cosine_sum)
            chance_std = 1 / math.sqrt(centres.shape[1] * len(labels.unique()))
            self.is_head_trained = float(cosine_sum) / len(labels) > TRAINED_HEAD_Z_SCORE * chance_std
        if has_valid_centres and not self.is_head_trained:
            is_short = torch.linalg.vector_norm(batch_centres, dim=1, keepdim=True) < MAX_IMPRINTED_NORM
            centres.index_put_((column.flatten(),), unit_anchors * (is_local & is_short), accumulate=True)
