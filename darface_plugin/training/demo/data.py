"""The demo's training and test sets."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from darface_plugin.data import open_source
from darface_plugin.data.built_in import downsample_face, load_built_in_images, misalign_face
from darface_plugin.data.framing import check_aligned
from darface_plugin.data.images import read_face, to_model_input
from darface_plugin.data.template import TEMPLATE
from darface_plugin.errors import make_input_error
from darface_plugin.evaluation.folder import FaceSet
from darface_plugin.method.normalization import FACE_SIZE

CREDIT = "the ORL faces of AT&T Laboratories Cambridge"
TRAINING_IDENTITY_COUNT = 20
LANDMARK_NOISE_PIXELS = 5.0
MAX_IMAGE_COUNT = 100_000  # They are held decoded, in 3.8 GB.


class TrainingSet(NamedTuple):
    """Decoded images, uint8 RGB (N, 112, 112, 3), and their consecutive labels from 0."""

    images: Tensor
    labels: Tensor

    @classmethod
    def from_arrays(cls, images: np.ndarray, identities: ArrayLike) -> TrainingSet:
        _, labels = np.unique(identities, return_inverse=True)
        return cls(torch.from_numpy(images), torch.from_numpy(labels))

    @property
    def identity_count(self) -> int:
        return int(self.labels.max()) + 1


def load_built_in_faces() -> TrainingSet:
    """Return all 40 identities of the built-in faces."""
    return TrainingSet.from_arrays(*load_built_in_images())


def built_in_loader(steps: int, batch_size: int = 40) -> DataLoader:
    """Return `steps` random batches of the built-in faces, for the examples."""
    images, labels = load_built_in_faces()
    dataset = TensorDataset(to_model_input(images), labels)
    return DataLoader(dataset, batch_size, sampler=RandomSampler(dataset, num_samples=steps * batch_size))


def make_built_in_study() -> tuple[TrainingSet, FaceSet]:
    """Split the built-in identities into a training set and a test set, which is clean, at 16 px and misaligned."""
    images, labels = load_built_in_faces()
    is_training = labels < TRAINING_IDENTITY_COUNT
    clean = images[~is_training].numpy()
    generator = np.random.default_rng(0)
    downsampled = np.stack([downsample_face(image, 16) for image in clean])
    misaligned = np.stack([misalign_face(image, generator.normal(TEMPLATE, LANDMARK_NOISE_PIXELS)) for image in clean])
    conditions = {"clean": clean, "16px": downsampled, "misaligned": misaligned}
    test_set = FaceSet.from_arrays(labels[~is_training], conditions)
    return TrainingSet(images[is_training], labels[is_training]), test_set


def read_training_set(directory: Path) -> TrainingSet:
    """Decode a RecordIO set, or a directory with one subdirectory per identity."""
    source = open_source(directory)
    if len(source) > MAX_IMAGE_COUNT:
        remedy = "The demo holds all images in memory. Use a subset, or use `darface train`."
        raise make_input_error("--data", f"at most {MAX_IMAGE_COUNT:,} images", f"{len(source):,}", remedy)
    check_aligned(lambda index: read_face(source, index, None)[0], len(source), str(directory), trust_face_size=True)
    images = np.empty((len(source), FACE_SIZE, FACE_SIZE, 3), np.uint8)
    labels = np.empty(len(source), np.int64)
    for index in range(len(source)):
        images[index], labels[index] = read_face(source, index)
    identity_count = len(np.unique(labels))
    if identity_count < 2:
        remedy = "Pass a directory with one subdirectory per identity."
        raise make_input_error("--data", "two or more identities", identity_count, remedy)
    return TrainingSet.from_arrays(images, labels)
