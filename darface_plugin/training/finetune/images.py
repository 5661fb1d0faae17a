"""Reading a bounded sample of unlabelled faces, and splitting it by identity, which is estimated from embeddings."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from darface_plugin.data import RecordIO, list_images, read_image
from darface_plugin.data.framing import check_aligned, estimate_sensor_side
from darface_plugin.data.images import read_face
from darface_plugin.data.loader import MAX_DAMAGED_SHARE, TOLERATED_DAMAGE_COUNT
from darface_plugin.data.recordio import contains_records
from darface_plugin.errors import DArFaceError, make_input_error
from darface_plugin.evaluation.layout import compute_digest
from darface_plugin.method.normalization import FACE_SIZE
from darface_plugin.models.preprocessing import CosineStatistics

logger = logging.getLogger("darface")

MIN_MEDIAN_SIDE = 72
SHARPNESS_SAMPLE_COUNT = 200

MIN_IMAGE_COUNT = 100
MIN_IDENTITY_COUNT = 20
MAX_TRAINING_COUNT = 10_000
MAX_HELD_OUT_COUNT = 500
HELD_OUT_FRACTION = 0.2
DUPLICATE_POSITION = 0.75
"""The position of the near-duplicate threshold between the mean genuine cosine, at 0, and a cosine of 1, at 1."""

_VARIETY_REMEDY = "Use sharp images of more people: a few thousand are best. Video frames of one person add little."


def read_image_sample(directory: str | os.PathLike[str], max_training_count: int, *, aligned: bool = False) -> Tensor:
    """Read a seeded random sample of the images in `directory`, without exact copies, as uint8 RGB (N, 112, 112, 3).

    The sample has room for `max_training_count` images and for the held-out ones. `aligned` skips the alignment check.
    """
    image_count, load_image = _open_images(directory)
    if not aligned:
        check_aligned(lambda index: load_image(index, None), image_count, str(directory))
    sample_count = min(image_count, max(max_training_count, MIN_IMAGE_COUNT) + MAX_HELD_OUT_COUNT)
    sample_indices = np.random.default_rng(0).choice(image_count, sample_count, replace=False)

    images, _ = read_distinct_images(lambda index: load_image(index, FACE_SIZE), sample_indices, directory)
    check_distinct_count(len(images), sample_count, directory)
    _check_sharpness(images[:SHARPNESS_SAMPLE_COUNT], directory)
    return images


def read_distinct_images(
    load_image: Callable[[int], np.ndarray], indices: np.ndarray, source: object
) -> tuple[Tensor, list[int]]:
    """Return the images at `indices` as uint8, and the indices that remain without copies and a few damaged files."""
    images = np.empty((len(indices), FACE_SIZE, FACE_SIZE, 3), np.uint8)
    indices_by_digest: dict[bytes, int] = {}
    decoding_errors = []
    for index in indices.tolist():
        try:
            image = load_image(index)
        except DArFaceError as error:
            decoding_errors.append(str(error))
            continue
        digest = compute_digest(image)
        if digest not in indices_by_digest:
            images[len(indices_by_digest)] = image
            indices_by_digest[digest] = index

    if len(decoding_errors) > max(TOLERATED_DAMAGE_COUNT, MAX_DAMAGED_SHARE * len(indices)):
        received = f"{len(decoding_errors):,} damaged of {len(indices):,}"
        raise make_input_error(str(source), "images that decode", received, decoding_errors[0])
    for message in decoding_errors:
        logger.warning("Skipped %s", message)
    return torch.from_numpy(images[: len(indices_by_digest)]), list(indices_by_digest.values())


def _check_sharpness(images: Tensor, source: object) -> None:
    """Reject blurry faces. Their embeddings would be the training targets, and the simulated figures would mislead."""
    median_side = np.median([estimate_sensor_side(image) for image in images.numpy()])
    if median_side < MIN_MEDIAN_SIDE:
        expected = f"sharp faces, with the detail of at least {MIN_MEDIAN_SIDE} px across the crop"
        remedy = "Pass camera frames as --footage, and sharp photos as FACES. They need not show the same people."
        raise make_input_error(str(source), expected, f"a median of about {median_side:.0f} px", remedy)


def _open_images(directory: str | os.PathLike[str]) -> tuple[int, Callable[[int, int | None], np.ndarray]]:
    """Return the image count, and a function that loads an image by index, at a size or with None at its own."""
    if contains_records(directory):
        records = RecordIO(directory)
        return len(records), lambda index, size: read_face(records, index, size)[0]
    paths = list_images(directory)
    return len(paths), lambda index, size: read_image(paths[index], size)


def split_by_identity(embeddings: Tensor, statistics: CosineStatistics, source: object) -> tuple[Tensor, Tensor]:
    """Return the training and the held-out indices, which have no near-duplicates and no identity in common.

    `embeddings` (N, D) have unit length, and are in random order. The cosine thresholds come from `statistics`, which
    describes the same model on the built-in faces. `source` names the images in errors.
    """
    midpoint = (statistics.genuine_mean + statistics.impostor_mean) / 2
    identity_threshold = max(midpoint, statistics.impostor_max)
    duplicate_threshold = statistics.genuine_mean + DUPLICATE_POSITION * (1 - statistics.genuine_mean)

    identities = []
    for members in cluster_embeddings(embeddings, identity_threshold):
        duplicate_groups = cluster_embeddings(embeddings[members], duplicate_threshold)
        identities.append([members[group[0]] for group in duplicate_groups])
    distinct_count = sum(len(members) for members in identities)
    check_distinct_count(distinct_count, len(embeddings), source)

    # The inverse Simpson index: a few stray images do not hide that most images show a few identities.
    effective_count = round(distinct_count**2 / sum(len(members) ** 2 for members in identities))
    if effective_count < MIN_IDENTITY_COUNT:
        received = f"{distinct_count:,} images of about {effective_count}, judged by their embeddings"
        raise make_input_error(str(source), f"at least {MIN_IDENTITY_COUNT} identities", received, _VARIETY_REMEDY)

    capacity = min(MAX_HELD_OUT_COUNT, int(HELD_OUT_FRACTION * distinct_count))
    capacity = max(capacity, min(len(members) for members in identities))
    training_indices: list[int] = []
    held_out_indices: list[int] = []
    for identity_index in torch.randperm(len(identities), generator=torch.Generator().manual_seed(0)).tolist():
        members = identities[identity_index]
        if len(held_out_indices) + len(members) <= capacity:
            held_out_indices += members
        else:
            training_indices += members
    return torch.tensor(sorted(training_indices)), torch.tensor(sorted(held_out_indices))


def check_distinct_count(distinct_count: int, image_count: int, source: object) -> None:
    """Raise a DArFaceError about `source` if too few of its `image_count` images are distinct."""
    if distinct_count < MIN_IMAGE_COUNT:
        received = f"{distinct_count} among {image_count:,} images"
        raise make_input_error(str(source), f"at least {MIN_IMAGE_COUNT} distinct faces", received, _VARIETY_REMEDY)


def cluster_embeddings(embeddings: Tensor, threshold: float) -> list[list[int]]:
    """Cluster unit `embeddings` in one pass, and return the indices of each cluster.

    Each one joins the cluster to whose members it has the highest mean cosine, if that reaches `threshold`. Unlike
    connected components, this does not merge two identities because of one false match.
    """
    centroids = torch.empty_like(embeddings)
    clusters: list[list[int]] = []
    for index, embedding in enumerate(embeddings):
        mean_cosines = centroids[: len(clusters)] @ embedding
        if clusters and mean_cosines.max() >= threshold:
            cluster_index = int(mean_cosines.argmax())
            clusters[cluster_index].append(index)
            centroids[cluster_index].lerp_(embedding, 1 / len(clusters[cluster_index]))
        else:
            centroids[len(clusters)] = embedding
            clusters.append([index])
    return clusters
