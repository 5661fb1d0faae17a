"""Reading unlabelled tracks from the user's cameras, and splitting them into training and held-out tracks."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from darface_plugin.data.folders import list_images
from darface_plugin.data.framing import check_aligned, estimate_sensor_side
from darface_plugin.data.images import read_image
from darface_plugin.errors import make_input_error
from darface_plugin.evaluation.acquisition import find_alignment_root
from darface_plugin.evaluation.track_set import MAX_FACE_COUNT, TrackKey, TrackSet
from darface_plugin.evaluation.tracks import MIN_GAP_SECONDS
from darface_plugin.models.metadata import FootageRecord, compute_face_hash
from darface_plugin.training.finetune.images import read_distinct_images

MIN_TRACK_COUNT = 20
MAX_FACES_PER_TRACK = 16
MAX_TRAINING_FACE_COUNT = 10_000
MAX_HELD_OUT_FACE_COUNT = 1_000
HELD_OUT_PERIOD = 5
"""One block of consecutive tracks in this many is held out."""
MAX_BLOCK_SIZE = 32
MIN_SIDE_RANGE = (14, 28)
MAX_SIDE_RANGE = (36, 64)


class Footage(NamedTuple):
    """Tracks from the user's cameras.

    Attributes:
        images: The training faces, as uint8 RGB (N, 112, 112, 3), ordered by track.
        track_sizes: The number of faces in each training track.
        held_out_tracks: The tracks that are not trained on.
        side: The range of CameraDamage's `side` that covers the resolution of the faces.
        record: The hashes of the training faces and their videos.
    """

    images: Tensor
    track_sizes: Tensor
    held_out_tracks: TrackSet
    side: tuple[float, float]
    record: FootageRecord

    def format_description(self) -> str:
        """Describe the split in one line."""
        return (
            f"Footage: {len(self.images):,} faces in {len(self.track_sizes):,} tracks for training, and "
            f"{len(self.held_out_tracks):,} faces in {len(self.held_out_tracks.keys):,} tracks held out."
        )


def read_footage(path: str | os.PathLike[str], *, aligned: bool = False) -> Footage:
    """Read an output directory of `darface align`, or any directory with one subdirectory per track."""
    tracks = _subsample_faces(list_tracks(Path(path)))
    face_counts = np.bincount(tracks.labels)
    track_count = int((face_counts > 1).sum())
    if track_count < MIN_TRACK_COUNT:
        expected = f"at least {MIN_TRACK_COUNT} tracks with two or more faces"
        remedy = "Run `darface align` on more video, or pass a directory with one subdirectory per track."
        raise make_input_error(str(path), expected, track_count, remedy)
    if not aligned:
        check_aligned(lambda index: read_image(tracks.paths[index], None), len(tracks), str(path))

    is_held_out = _choose_held_out_tracks(face_counts)
    held_out_tracks = tracks.select_tracks(is_held_out)
    candidates = np.random.default_rng(0).permutation(np.flatnonzero(~is_held_out))
    training_labels = candidates[face_counts[candidates].cumsum() <= MAX_TRAINING_FACE_COUNT]
    training_tracks = tracks.select_tracks(np.isin(np.arange(len(face_counts)), training_labels))

    for held_out_path in held_out_tracks.paths:  # A damaged file must fail now, not after the training.
        read_image(held_out_path)
    paths = training_tracks.paths
    face_order = np.argsort(training_tracks.labels, kind="stable")
    images, indices = read_distinct_images(lambda index: read_image(paths[index]), face_order, path)
    _, track_sizes = np.unique(training_tracks.labels[indices], return_counts=True)
    record = FootageRecord(
        video_hashes=frozenset(key.content_hash for key in training_tracks.keys if key.content_hash),
        face_hashes=frozenset(map(compute_face_hash, paths)),
    )
    return Footage(images, torch.from_numpy(track_sizes), held_out_tracks, choose_side_range(images), record)


def list_tracks(directory: Path) -> TrackSet:
    """List the tracks of the manifest. Without one, each directory that holds images is a track."""
    if find_alignment_root(directory):
        return TrackSet.from_folder(directory)
    paths = list_images(directory)
    if not 0 < len(paths) <= MAX_FACE_COUNT:
        remedy = "Pass an output directory of `darface align`, or a subdirectory of one."
        raise make_input_error(str(directory), f"1 to {MAX_FACE_COUNT:,} faces", f"{len(paths):,}", remedy)
    track_names, labels = np.unique([str(path.parent) for path in paths], return_inverse=True)
    return TrackSet(
        paths=paths,
        labels=labels,
        timestamps=np.arange(len(paths)) * MIN_GAP_SECONDS,  # The times are unknown, so every pair is genuine.
        widths=np.full(len(paths), np.nan),
        keys=[TrackKey("", track) for track in range(len(track_names))],
        concurrent_tracks=np.empty((0, 2), np.int64),
    )


def choose_side_range(images: Tensor) -> tuple[float, float]:
    """Return a range of `side` from the lower quartile of the uint8 `images` to 1.5 times their upper quartile."""
    lower_quartile, upper_quartile = np.percentile([estimate_sensor_side(image) for image in images.numpy()], [25, 75])
    return round(np.clip(lower_quartile, *MIN_SIDE_RANGE)), round(np.clip(1.5 * upper_quartile, *MAX_SIDE_RANGE))


def _subsample_faces(tracks: TrackSet) -> TrackSet:
    """Keep at most MAX_FACES_PER_TRACK evenly spaced faces of each track."""
    face_order = np.argsort(tracks.labels, kind="stable")
    selected_indices = []
    for indices in np.split(face_order, np.bincount(tracks.labels).cumsum()[:-1]):
        positions = np.linspace(0, len(indices) - 1, min(len(indices), MAX_FACES_PER_TRACK))
        selected_indices.append(indices[positions.round().astype(int)])
    return tracks.select_faces(np.concatenate(selected_indices))


def _choose_held_out_tracks(face_counts: np.ndarray) -> np.ndarray:
    """Return whether each track is held out.

    Tracks are numbered in order of time. Holding out whole blocks keeps together the tracks that share frames, which
    are the impostor pairs, and most parts of a split track, which would otherwise leak into training.
    """
    block_size = min(MAX_BLOCK_SIZE, len(face_counts) // HELD_OUT_PERIOD)
    block_indices = np.arange(len(face_counts)) // block_size
    is_held_out = block_indices % HELD_OUT_PERIOD == HELD_OUT_PERIOD // 2
    return is_held_out & ((face_counts * is_held_out).cumsum() <= MAX_HELD_OUT_FACE_COUNT)
