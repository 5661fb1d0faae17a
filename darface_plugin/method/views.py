"""Conversion of a loaded batch to a DArFace batch: quality augmentations, the split, the search and camera damage."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from darface_plugin.method.camera import CAMERA_LAYOUT, CameraDamage
from darface_plugin.method.config import DArFaceConfig
from darface_plugin.method.deformations import render_views
from darface_plugin.method.quality import QUALITY_LAYOUT, QualityAugment
from darface_plugin.method.sampling import count_columns, sample_uniform, split_samples
from darface_plugin.method.search import SEARCH_LAYOUT, search_parameters

Direction = Callable[[Tensor, Tensor], Tensor]
"""Maps embeddings (N, D) and labels (N,) to the direction (N, D) in which each image's loss increases."""

_DAMAGE_LAYOUT = {"priority": 1, "threshold": 1, "camera": count_columns(CAMERA_LAYOUT)}
# Each group is one call of the generator. Adding a group at the end leaves the samples of resumed runs unchanged.
_LAYOUT_GROUPS = (
    {"quality": count_columns(QUALITY_LAYOUT), "split": 1, "search": count_columns(SEARCH_LAYOUT)},
    {"damage": count_columns(_DAMAGE_LAYOUT)},
    {"curriculum": 1},
)
_LAYOUT = {name: width for group in _LAYOUT_GROUPS for name, width in group.items()}


class Views(NamedTuple):
    """A batch, ordered clean, global, local."""

    images: Tensor
    labels: Tensor
    source_indices: Tensor
    """Each image's index in the loaded batch."""
    random_share: Tensor
    """The fraction of the views whose search took a random direction."""
    is_unchanged: Tensor
    """Whether each image equals its source. Only the progress curriculum computes it: otherwise it is all False."""


def sample_view_parameters(batch_size: int, generator: torch.Generator, device: torch.device) -> Tensor:
    """Sample the table that `make_views` takes."""
    return torch.cat([sample_uniform(batch_size, group, generator, device) for group in _LAYOUT_GROUPS], dim=1)


def make_views(
    config: DArFaceConfig,
    network: nn.Module | None,
    compute_direction: Direction,
    images: Tensor,
    labels: Tensor,
    samples: Tensor,
    strength: Tensor,
    *,
    skip_images: bool = False,
) -> Views:
    """Build a DArFace batch, as a pure function with static shapes and no host sync.

    Args:
        config: The recipe.
        network: Maps images to embeddings. With None, the search's directions are random.
        compute_direction: The search direction.
        images: The loaded RGB images (N, 3, H, W) in [-1, 1]. They are not modified.
        labels: Their labels (N,).
        samples: The result of `sample_view_parameters`.
        strength: The curriculum's strength, a scalar from 0 to 1.
        skip_images: Whether each image stays as it was loaded with probability 1 - `strength`.
    """
    columns = split_samples(samples, _LAYOUT)
    splitter = config.make_splitter()
    clean_count, global_count, local_count = splitter.sizes(len(images))
    camera = config.make_camera_damage()
    quality_augment = QualityAugment(config.quality_probability, config.quality_side)

    views = quality_augment.apply_samples(images, columns["quality"], strength)
    permutation = columns["split"][:, 0].argsort() if global_count else torch.arange(len(images), device=images.device)
    source_indices = splitter.select_sources(permutation)
    random_share = samples.new_zeros(())
    if global_count:
        views = views.index_select(0, source_indices)
        view_indices = source_indices[clean_count:]
        view_labels = labels.index_select(0, view_indices)
        sources = views[clean_count:] if config.quality_on_views else images.index_select(0, view_indices)
        parameters, random_share = search_parameters(
            config,
            network,
            sources,
            lambda embeddings: compute_direction(embeddings, view_labels),
            local_count,
            columns["search"][clean_count:],
            strength,
        )
        views[clean_count:] = render_views(sources, parameters)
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
    return Views(views, labels.index_select(0, source_indices), source_indices, random_share, is_unchanged)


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
