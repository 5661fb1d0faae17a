"""Reading a bounded sample of unlabelled faces."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from darface_plugin.data import RecordIO, list_images, read_image
from darface_plugin.data.framing import check_aligned
from darface_plugin.data.images import FACE_SIZE, read_face
from darface_plugin.data.loader import MAX_DAMAGED_SHARE, TOLERATED_DAMAGE_COUNT
from darface_plugin.data.recordio import contains_records
from darface_plugin.data.sharpness import estimate_sensor_side
from darface_plugin.errors import DArFaceError, make_input_error
from darface_plugin.evaluation.deduplication import compute_digest
from darface_plugin.training.finetune.splitting import MAX_HELD_OUT_COUNT, MIN_IMAGE_COUNT, check_distinct_count

logger = logging.getLogger("darface")

MIN_MEDIAN_SIDE = 72
SHARPNESS_SAMPLE_COUNT = 200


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
