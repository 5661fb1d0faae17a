"""The face tracks that `darface align` wrote, read from its manifest."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darface_plugin.alignment.manifest import FAILURE_STATUSES, MANIFEST_NAME, ManifestRow, Status, read_manifest
from darface_plugin.errors import make_input_error
from darface_plugin.evaluation.acquisition import find_alignment_root
from darface_plugin.evaluation.layout import format_names

MAX_FACE_COUNT = 2_000_000


class TrackKey(NamedTuple):
    """Identifies a track independently of file names: its video's SHA-256, and its number in that video."""

    content_hash: str
    track: int


@dataclass(frozen=True)
class TrackSet:
    """Unlabelled faces, grouped into tracks.

    Attributes:
        paths: The aligned image of each face.
        labels: The track of each face, as an index into `keys`.
        timestamps: The time of each face in its video, in seconds.
        widths: The width of each face's detection box, in pixels of the video. NaN if it is unknown.
        keys: The key of each track.
        concurrent_tracks: The label pairs of the tracks that share a frame, with shape (P, 2).
        notes: Descriptions of the files that were excluded.
    """

    paths: Sequence[Path]
    labels: np.ndarray
    timestamps: np.ndarray
    widths: np.ndarray
    keys: Sequence[TrackKey]
    concurrent_tracks: np.ndarray
    notes: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.paths)

    @classmethod
    def from_folder(cls, path: str | os.PathLike[str]) -> TrackSet:
        """Read the tracks of a directory. Faces whose files were deleted, and copies of a video, are excluded.

        Args:
            path: An output directory of `darface align`, or a subdirectory of one.

        Returns:
            The set.

        Raises:
            DArFaceError: If there is no manifest or no track, or there are more than two million faces.
        """
        directory = Path(path).resolve()
        root = find_alignment_root(directory)
        if root is None or not (root / MANIFEST_NAME).is_file() or not directory.is_dir():
            expected = f"an output directory of `darface align`, with {MANIFEST_NAME}"
            received = "no manifest" if directory.is_dir() else "no such directory"
            raise make_input_error(str(path), expected, received, "Create it with: darface align VIDEOS TRACKS")
        rows = read_manifest(root)
        face_rows, paths, notes = _select_faces(rows, root, directory)
        if not face_rows:
            remedy = "Run `darface align` on video files. Photos have no tracks."
            raise make_input_error(str(path), "face tracks", "none", remedy)
        if len(face_rows) > MAX_FACE_COUNT:
            remedy = "Pass the subdirectory of one video."
            raise make_input_error(str(path), f"at most {MAX_FACE_COUNT:,} faces", f"{len(face_rows):,}", remedy)
        failed_files = [row.source_file for row in rows if row.status in FAILURE_STATUSES]
        if failed_files and directory == root:
            notes.append(f"darface align found no face, or a decoding error, in {format_names(failed_files)}.")

        keys = sorted({_get_track_key(row) for row in face_rows})
        labels_by_key = {key: label for label, key in enumerate(keys)}
        return cls(
            paths=paths,
            labels=np.array([labels_by_key[_get_track_key(row)] for row in face_rows]),
            timestamps=np.array([row.timestamp for row in face_rows], float),
            widths=np.array([row.box_width for row in face_rows], float),
            keys=keys,
            concurrent_tracks=_find_concurrent_tracks(rows, labels_by_key),
            notes=notes,
        )

    def select_tracks(self, is_selected: np.ndarray) -> TrackSet:
        """Take a subset of the tracks.

        Args:
            is_selected: One Boolean per entry of `keys`.

        Returns:
            The selected tracks, labelled from 0 in the same order.
        """
        new_labels = np.cumsum(is_selected) - 1
        faces = self.select_faces(np.flatnonzero(is_selected[self.labels]))
        concurrent_tracks = self.concurrent_tracks[is_selected[self.concurrent_tracks].all(1)]
        return replace(
            faces,
            labels=new_labels[faces.labels],
            keys=[self.keys[label] for label in np.flatnonzero(is_selected).tolist()],
            concurrent_tracks=new_labels[concurrent_tracks],
        )

    def select_faces(self, indices: np.ndarray) -> TrackSet:
        """Take a subset of the faces.

        Args:
            indices: The indices of the faces.

        Returns:
            Those faces, with unchanged labels and keys.
        """
        return replace(
            self,
            paths=[self.paths[index] for index in indices.tolist()],
            labels=self.labels[indices],
            timestamps=self.timestamps[indices],
            widths=self.widths[indices],
        )


def _get_track_key(row: ManifestRow) -> TrackKey:
    assert row.track is not None
    return TrackKey(row.content_hash, row.track)


def _select_faces(
    rows: Sequence[ManifestRow], root: Path, directory: Path
) -> tuple[list[ManifestRow], list[Path], list[str]]:
    """Return the rows and paths of the track faces below `directory`, and notes on the faces that are excluded."""
    face_rows = []
    paths = []
    deleted_files = []
    photo_face_count = 0
    sources_by_hash: dict[str, tuple[str, str]] = {}
    duplicate_sources = set()
    for row in rows:
        if row.status != Status.ALIGNED or row.output_file is None:
            continue
        path = root / row.output_file
        source = (row.source_directory, row.source_file)
        if not path.is_relative_to(directory):
            continue
        if row.track is None:
            photo_face_count += 1
        elif not path.exists():
            deleted_files.append(row.output_file)
        elif sources_by_hash.setdefault(row.content_hash, source) != source:
            duplicate_sources.add(row.source_file)
        else:
            face_rows.append(row)
            paths.append(path)

    notes = []
    if photo_face_count:
        notes.append(f"{photo_face_count:,} faces from photos have no track, and are excluded.")
    if deleted_files:
        notes.append(f"faces of the manifest whose files are missing are excluded: {format_names(deleted_files)}.")
    if duplicate_sources:
        notes.append(f"copies of another video are excluded: {format_names(sorted(duplicate_sources))}.")
    return face_rows, paths, notes


def _find_concurrent_tracks(rows: Sequence[ManifestRow], labels_by_key: dict[TrackKey, int]) -> np.ndarray:
    """Return the sorted label pairs of the tracks that have detections, written or not, in the same frame."""
    labels_by_frame: dict[tuple[str, int | None], set[int]] = {}
    for row in rows:
        if row.track is not None and _get_track_key(row) in labels_by_key:
            frame_labels = labels_by_frame.setdefault((row.content_hash, row.frame_index), set())
            frame_labels.add(labels_by_key[_get_track_key(row)])
    pairs: set[tuple[int, int]] = set()
    for frame_labels in labels_by_frame.values():
        pairs.update(combinations(sorted(frame_labels), 2))
    return np.array(sorted(pairs), np.int64).reshape(-1, 2)
