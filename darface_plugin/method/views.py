"""Conversion of a loaded batch to a DArFace batch: quality augmentations, the split, the search and camera damage."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from darface_plugin.method.camera import CAMERA_LAYOUT, CameraDamage
from darface_plugin.method.deformer import AdversarialDeformer
from darface_plugin.method.networks import NormalizedNetwork
from darface_plugin.method.quality import QUALITY_LAYOUT, QualityAugment
from darface_plugin.method.sampling import count_columns, sample_uniform, split_samples
from darface_plugin.method.search import SearchObjective, SearchStep

SIZE_PREFIX = "size/"
_DAMAGE_LAYOUT = {"priority": 1, "threshold": 1, "camera": count_columns(CAMERA_LAYOUT)}
_FIRST_SEARCH_COLUMN_COUNT = 32  # One candidate and one step of the built-in deformations.


class HeadLoss(NamedTuple):
    """The head's loss, as two functions of embeddings and labels (N,). They may run collectives.

    Attributes:
        compute_direction: Maps embeddings (N, D) to the direction (N, D) in which each image's loss increases.
        compare_candidates: Maps embeddings (K, N, D) to their losses (K, N), up to a constant per image.
    """

    compute_direction: Callable[[Tensor, Tensor], Tensor]
    compare_candidates: Callable[[Tensor, Tensor], Tensor]


class Views(NamedTuple):
    """A batch, ordered clean, global, local."""

    images: Tensor
    labels: Tensor
    source_indices: Tensor
    """Each image's index in the loaded batch."""
    statistics: Tensor
    """The values of `list_statistic_names`, or none without views. One that was not measured is NaN."""
    is_unchanged: Tensor
    """Whether each image equals its source. Only the progress curriculum computes it: otherwise it is all False."""


def list_statistic_names(deformer: AdversarialDeformer) -> list[str]:
    """Return the names of `Views.statistics`. A parameter's size is its mean magnitude."""
    return ["random_share", "search_gain", *(SIZE_PREFIX + key for key in deformer.ranges)]


def sample_view_parameters(
    deformer: AdversarialDeformer, batch_size: int, generator: torch.Generator, device: torch.device
) -> Tensor:
    """Sample the table that `make_views` takes."""
    return torch.cat([sample_uniform(batch_size, group, generator, device) for group in _list_layouts(deformer)], dim=1)


def _list_layouts(deformer: AdversarialDeformer) -> list[dict[str, int]]:
    """Return one layout for each call of the generator. Adding one at the end leaves resumed runs unchanged."""
    return [
        {"quality": count_columns(QUALITY_LAYOUT), "split": 1, "search": _FIRST_SEARCH_COLUMN_COUNT},
        {"damage": count_columns(_DAMAGE_LAYOUT)},
        {"curriculum": 1},
        {"further_search": deformer.sample_column_count - _FIRST_SEARCH_COLUMN_COUNT},
    ]


def make_views(
    deformer: AdversarialDeformer,
    network: NormalizedNetwork | None,
    head_loss: HeadLoss,
    images: Tensor,
    labels: Tensor,
    samples: Tensor,
    strength: Tensor,
    *,
    skip_images: bool = False,
    measures_gain: bool = False,
) -> Views:
    """Build a DArFace batch, as a pure function with static shapes and no host sync.

    Args:
        deformer: Makes the views. Its config is the recipe.
        network: Maps images to embeddings. With None, the views are random.
        head_loss: The loss that the search increases.
        images: The loaded RGB images (N, 3, H, W) in [-1, 1]. They are not modified.
        labels: Their labels (N,).
        samples: The result of `sample_view_parameters`.
        strength: The curriculum's strength, a scalar from 0 to 1.
        skip_images: Whether each image stays as it was loaded with probability 1 - `strength`.
        measures_gain: As in SearchStep.
    """
    config = deformer.config
    layout = {name: width for group in _list_layouts(deformer) for name, width in group.items()}
    columns = split_samples(samples, layout)
    splitter = config.make_splitter()
    clean_count, global_count, local_count = splitter.sizes(len(images))
    camera = config.make_camera_damage()
    quality_augment = QualityAugment(config.quality_probability, config.quality_side)

    views = quality_augment.apply_samples(images, columns["quality"], strength)
    permutation = columns["split"][:, 0].argsort() if global_count else torch.arange(len(images), device=images.device)
    source_indices = splitter.select_sources(permutation)
    statistics = samples.new_zeros(0)
    if global_count:
        views = views.index_select(0, source_indices)
        view_indices = source_indices[clean_count:]
        view_labels = labels.index_select(0, view_indices)
        sources = views[clean_count:] if config.quality_on_views else images.index_select(0, view_indices)
        search_samples = torch.cat([columns["search"], columns["further_search"]], dim=1)[clean_count:]
        step = SearchStep(search_samples, strength, measures_gain)
        step.random_share = samples.new_zeros(()) if config.calls_network else None
        objective = _LabelledObjective(head_loss, view_labels)
        views[clean_count:], parameters = deformer.search(network, sources, objective, local=local_count, step=step)
        measured = [step.random_share, step.gain]
        measured += [parameters[key].abs().mean() if key in parameters else None for key in deformer.ranges]
        unmeasured = samples.new_full((), torch.nan)
        statistics = torch.stack([unmeasured if value is None else value.detach().float() for value in measured])
        _apply_camera_damage(
            camera, views[clean_count:], config.camera_views, columns["damage"][clean_count:], strength
        )
    if config.camera_clean:
        views = views.clone() if views is images else views
        _apply_camera_damage(
            camera, views[:clean_count], config.camera_clean, columns["damage"][:clean_count], strength
        )

    is_unchanged = torch.zeros_like(labels, dtype=torch.bool)
    if skip_images:
        # A pair of views is skipped together. Its local position then holds the image that the pair had displaced,
        # so at strength 0 the batch is a permutation of the loaded one.
        is_skipped = columns["curriculum"][:, 0].index_select(0, source_indices) >= strength
        source_indices = torch.where(is_skipped, permutation, source_indices)
        loaded = images.index_select(0, source_indices)
        views = torch.where(is_skipped[:, None, None, None], loaded, views)
        is_unchanged = (views == loaded).flatten(1).all(1)
    return Views(views, labels.index_select(0, source_indices), source_indices, statistics, is_unchanged)


class _LabelledObjective(SearchObjective):
    """The head's loss for the labels of one batch of views."""

    def __init__(self, head_loss: HeadLoss, labels: Tensor) -> None:
        super().__init__(self._compute_losses)
        self._head_loss = head_loss
        self._labels = labels

    def compute_direction(self, embeddings: Tensor) -> Tensor:
        return self._head_loss.compute_direction(embeddings, self._labels)

    def compare_candidates(self, embeddings: Tensor) -> Tensor:
        return self._head_loss.compare_candidates(embeddings, self._labels)

    def _compute_losses(self, embeddings: Tensor) -> Tensor:
        """Return each image's loss, with `compute_direction` as its gradient. An override of the search calls this."""
        constant = embeddings.detach().float()
        losses = self.compare_candidates(constant[None])[0]
        if not embeddings.requires_grad:
            return losses
        return losses + ((embeddings - constant) * self.compute_direction(constant)).sum(1)


def _apply_camera_damage(
    camera: CameraDamage, images: Tensor, fraction: float, samples: Tensor, strength: Tensor
) -> None:
    """Select a `fraction` of `images`, and damage each of those in place with probability `strength`."""
    priority = split_samples(samples, _DAMAGE_LAYOUT)["priority"][:, 0]
    indices = priority.argsort()[: round(fraction * len(images))]
    if len(indices) == 0:
        return
    selected = images.index_select(0, indices)
    columns = split_samples(samples.index_select(0, indices), _DAMAGE_LAYOUT)
    damaged = camera.apply_samples(selected, columns["camera"])
    is_damaged = columns["threshold"][..., None, None] < strength
    images.index_copy_(0, indices, torch.where(is_damaged, damaged, selected))
