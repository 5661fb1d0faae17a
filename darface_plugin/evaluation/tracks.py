"""The tracks protocol: verification on video, with no identity labels.

Two faces of one track are a genuine pair. Faces of two tracks that share a frame are an impostor pair. All other pairs
are excluded, because a person may appear in several tracks.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darface_plugin.data.folders import list_images
from darface_plugin.data.images import read_image
from darface_plugin.errors import make_input_error
from darface_plugin.evaluation.embedding import embed_images, pool_embeddings
from darface_plugin.evaluation.intervals import compute_pair_shares
from darface_plugin.evaluation.report import TAR_AT_FAR, PairIdentities, Report, Subject, get_resolved_fars
from darface_plugin.evaluation.scores import (
    GALLERY_BLOCK_SIZE,
    MAX_GENUINE_PAIR_COUNT,
    ScoreBlock,
    compute_pair_scores,
    compute_roc,
    find_genuine_pairs,
    normalize_rows,
)
from darface_plugin.evaluation.track_set import TrackSet
from darface_plugin.models.loading import Embed, LoadedModel
from darface_plugin.models.metadata import FootageRecord, compute_face_hash

MIN_GAP_SECONDS = 0.5
"""Faces of one track that are closer in time than this are near-duplicates, and do not form a genuine pair."""
TIMESTAMP_TOLERANCE = 1e-3
MIN_RESOLUTION = 100
"""FARs down to 1 / MIN_RESOLUTION need only enough face pairs. A lower FAR needs as many pairs of tracks."""

ALL_SIZES = "all"
WIDTH_RANGES = {
    ALL_SIZES: (0, math.inf),
    "under 16px": (0, 16),
    "16-32px": (16, 32),
    "32-64px": (32, 64),
    "64px or more": (64, math.inf),
}
"""By condition, the half-open range of the width of a pair's smaller face."""


class _Samples(NamedTuple):
    """The embeddings to compare: one per face, or one per pooled half of a track."""

    vectors: np.ndarray
    labels: np.ndarray
    timestamps: np.ndarray
    widths: np.ndarray


def check_tracks(tracks: TrackSet) -> None:
    """Raise a DArFaceError if there is no genuine or no impostor pair, or there are over 50 million genuine pairs."""
    face_counts = np.bincount(tracks.labels)
    pair_count = int(face_counts @ (face_counts - 1)) // 2
    if pair_count > MAX_GENUINE_PAIR_COUNT:
        expected = f"at most {MAX_GENUINE_PAIR_COUNT:,} genuine pairs"
        raise make_input_error("Tracks", expected, f"{pair_count:,}", "Keep fewer frames per track, or fewer videos.")
    if not len(_find_distant_pairs(tracks.labels, tracks.timestamps)[0]):
        expected = f"a track with two faces at least {MIN_GAP_SECONDS} s apart"
        raise make_input_error("Tracks", expected, "only shorter tracks", "Use a longer video.")
    if not len(tracks.concurrent_tracks):
        remedy = "Only those are known to be different people. Use a video that shows several faces at once."
        raise make_input_error("Tracks", "two tracks that share a frame", "none", remedy)


def evaluate_tracks(
    embed: Embed, tracks: TrackSet, *, model: str, fuse: bool = False, intervals: bool = True, progress: bool = False
) -> Report:
    """Evaluate 1:1 verification on face tracks.

    Args:
        embed: The model.
        tracks: The result of `TrackSet.from_folder`.
        model: The model's name in the report.
        fuse: Pool the first and the second half of each track into one embedding each, and compare those.
        intervals: Prepare the intervals of `Report.add_differences`, which takes another pass over the scores.
        progress: Report progress on standard error.

    Returns:
        TAR at FAR with its threshold, for all pairs and by face width.

    Raises:
        DArFaceError: If there is no genuine pair or no impostor pair, or an image or embedding is invalid.
    """
    check_tracks(tracks)
    embeddings = embed_images(
        embed, lambda index: read_image(tracks.paths[index]), len(tracks), title=f"{model}, tracks", progress=progress
    )
    return score_tracks(embeddings.vectors, tracks, model=model, fuse=fuse, intervals=intervals)


def score_tracks(
    vectors: np.ndarray, tracks: TrackSet, *, model: str, fuse: bool = False, intervals: bool = True
) -> Report:
    """Compute the result of `evaluate_tracks` from the raw embeddings (N, D) of a set that passes `check_tracks`."""
    has_widths = not np.isnan(tracks.widths).any()
    samples = _Samples(vectors, tracks.labels, tracks.timestamps, np.nan_to_num(tracks.widths))
    if fuse:
        samples = _pool_track_halves(samples)
    earlier, later = _find_distant_pairs(samples.labels, samples.timestamps)
    genuine_scores = compute_pair_scores(samples.vectors, samples.vectors, earlier, later)
    genuine_widths = np.minimum(samples.widths[earlier], samples.widths[later])

    report = Report()
    summary = f"tracks: {len(tracks):,} faces in {len(tracks.keys):,} tracks"
    if has_widths:
        summary += f", with a median width of {np.median(tracks.widths):.0f} px"
        summary += ". A pair's size is the width of its smaller face"
    report.add_note(f"{summary}.")
    for note in tracks.notes:
        report.add_note(f"tracks: {note}")
    for size_name, (min_width, max_width) in WIDTH_RANGES.items():
        is_in_range = (genuine_widths >= min_width) & (genuine_widths < max_width)
        if not is_in_range.any() or not (has_widths or size_name == ALL_SIZES):
            continue
        subject = Subject(model, "tracks", f"{size_name}, fused" if fuse else size_name)
        scores = genuine_scores[is_in_range]
        iterate_blocks = partial(_iterate_impostor_blocks, samples, tracks.concurrent_tracks, min_width, max_width)
        roc = compute_roc(scores, (block.scores for block in iterate_blocks()))
        track_pair_count = _count_track_pairs(samples, tracks.concurrent_tracks, min_width, max_width)
        # The face pairs of two tracks are nearly one observation, so the track pairs limit the resolution.
        resolution = min(roc.impostor_count, max(track_pair_count, MIN_RESOLUTION))
        fars = get_resolved_fars(resolution) if resolution else {}
        report.add_note(
            f"tracks, {subject.condition}: {len(scores):,} genuine pairs, and {roc.impostor_count:,} impostor pairs "
            f"from {track_pair_count:,} pairs of tracks{'' if fars else ', which is too few for a TAR'}."
        )
        if fars:
            compute_shares = partial(compute_pair_shares, iterate_blocks(), samples.labels, samples.labels)
            identities = PairIdentities(samples.labels[earlier[is_in_range]], compute_shares)
            report.add_rates(subject, TAR_AT_FAR, fars, roc, scores, identities if intervals else None)
            report.add_roc_curve(subject, roc, 1 / resolution)
    report.add_note(
        "tracks: the faces of a track share lighting, pose and clothes, so these results rank models but overstate "
        "accuracy. Do not use their thresholds for gallery lookup."
    )
    return report


def _find_distant_pairs(labels: np.ndarray, timestamps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the earlier and the later index of each pair that has one label and is MIN_GAP_SECONDS or more apart."""
    earlier, later = find_genuine_pairs(labels, labels)
    is_distant = timestamps[later] - timestamps[earlier] >= MIN_GAP_SECONDS - TIMESTAMP_TOLERANCE
    return earlier[is_distant], later[is_distant]


def _group_by_track(labels: np.ndarray) -> dict[int, np.ndarray]:
    """Return the indices that have each label."""
    order = np.argsort(labels, kind="stable")
    unique_labels, starts = np.unique(labels[order], return_index=True)
    return dict(zip(unique_labels.tolist(), np.split(order, starts[1:])))


def _pool_track_halves(faces: _Samples) -> _Samples:
    """Return each track's pooled faces before and after a central gap of MIN_GAP_SECONDS, or one sample if shorter."""
    groups: list[np.ndarray] = []
    for indices in _group_by_track(faces.labels).values():
        timestamps = faces.timestamps[indices]
        offsets = timestamps - (timestamps.min() + timestamps.max()) / 2
        half_gap = (MIN_GAP_SECONDS - TIMESTAMP_TOLERANCE) / 2
        halves = [indices[offsets <= -half_gap], indices[offsets >= half_gap]]
        groups += halves if all(len(half) for half in halves) else [indices]
    group_indices = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    return _Samples(
        vectors=pool_embeddings(faces.vectors[np.concatenate(groups)], group_indices),
        labels=np.array([faces.labels[group[0]] for group in groups]),
        timestamps=np.array([faces.timestamps[group].mean() for group in groups]),
        widths=np.array([np.median(faces.widths[group]) for group in groups]),
    )


def _count_track_pairs(samples: _Samples, concurrent_tracks: np.ndarray, min_width: float, max_width: float) -> int:
    """Return the number of pairs of concurrent tracks that have a face pair in the width range."""
    has_wide_enough = np.bincount(samples.labels, samples.widths >= min_width) > 0
    has_in_range = np.bincount(samples.labels, (samples.widths >= min_width) & (samples.widths < max_width)) > 0
    has_pair = has_wide_enough[concurrent_tracks].all(1) & has_in_range[concurrent_tracks].any(1)
    return int(has_pair.sum())


def _iterate_impostor_blocks(
    samples: _Samples, concurrent_tracks: np.ndarray, min_width: float, max_width: float
) -> Iterator[ScoreBlock]:
    """Yield the scores of each track against the later tracks that are concurrent with it.

    A pair whose smaller face is outside the width range has the score -inf.
    """
    indices_by_track = _group_by_track(samples.labels)
    for track, pair_indices in _group_by_track(concurrent_tracks[:, 0]).items():
        first = indices_by_track[track]
        impostors = np.concatenate([indices_by_track[other] for other in concurrent_tracks[pair_indices, 1]])
        for start in range(0, len(impostors), GALLERY_BLOCK_SIZE):
            second = impostors[start : start + GALLERY_BLOCK_SIZE]
            pair_widths = np.minimum.outer(samples.widths[first], samples.widths[second])
            is_in_range = (pair_widths >= min_width) & (pair_widths < max_width)
            if is_in_range.any():
                scores = normalize_rows(samples.vectors[first]) @ normalize_rows(samples.vectors[second]).T
                yield ScoreBlock(first, second, np.where(is_in_range, scores, -np.inf))


def get_footage_records(models: Iterable[LoadedModel]) -> dict[Path, FootageRecord]:
    """Return the record of each model that was fine-tuned on footage, by the model's path."""
    records = {model.path: model.metadata.footage for model in models if model.metadata}
    return {path: record for path, record in records.items() if record.face_hashes}


def exclude_training_tracks(tracks: TrackSet, records: Mapping[Path, FootageRecord]) -> TrackSet:
    """Remove each track that any of the models was fine-tuned on, so that all models are scored on the same pairs.

    If a recorded video has no recorded face, it was aligned again with other settings, and all its tracks are removed.

    Returns:
        The remaining tracks, with a note on each model's.
    """
    if not records:
        return tracks
    face_hashes = [compute_face_hash(path) for path in tracks.paths]
    video_hashes = [key.content_hash for key in tracks.keys]
    is_excluded = np.zeros(len(tracks.keys), bool)
    notes = list(tracks.notes)
    for model_path, record in records.items():
        is_training_face = [face_hash in record.face_hashes for face_hash in face_hashes]
        is_training_track = np.bincount(tracks.labels, is_training_face) > 0
        matched_videos = {video_hashes[label] for label in np.flatnonzero(is_training_track)}
        realigned_videos = record.video_hashes - matched_videos
        is_training_track |= [video_hash in realigned_videos for video_hash in video_hashes]
        if is_training_track.any():
            notes.append(f"{is_training_track.sum():,} tracks are excluded, because {model_path} was trained on them.")
        is_excluded |= is_training_track
    if is_excluded.all():
        expected = "tracks that no model was fine-tuned on"
        raise make_input_error("--tracks", expected, "only training tracks", "Evaluate on another video.")
    return dataclasses.replace(tracks.select_tracks(~is_excluded), notes=notes)


def check_no_training_faces(directory: Path, records: Mapping[Path, FootageRecord]) -> None:
    """Raise a DArFaceError if `directory` holds a copy of a face that one of the models was fine-tuned on."""
    if not records:
        return
    face_hashes = {path: compute_face_hash(path) for path in list_images(directory)}
    for model_path, record in records.items():
        training_paths = [path for path, face_hash in face_hashes.items() if face_hash in record.face_hashes]
        if training_paths:
            expected = f"faces that {model_path} was not fine-tuned on"
            received = f"{len(training_paths):,} from its footage, such as {training_paths[0]}"
            raise make_input_error(str(directory), expected, received, "Label the tracks of another video.")
