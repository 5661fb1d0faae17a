"""The face tracks that `darface align` wrote, read from its manifest."""

from __future__ import annotations

import itertools
import os
import statistics
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darface_plugin.alignment.manifest import FAILURE_STATUSES, MANIFEST_NAME, Status, iterate_manifest
from darface_plugin.errors import make_input_error
from darface_plugin.evaluation.acquisition import find_alignment_root, locate_faces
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
        """Read the tracks of a directory. Deleted faces, and copies of a video, are excluded.

        A face that the user moved belongs to the track of the directory that it is in now.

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
        manifest = _TrackManifest(root, directory)
        faces, track_directories, notes = manifest.select_faces()
        if not faces:
            remedy = "Run `darface align` on video files. Photos have no tracks."
            raise make_input_error(str(path), "face tracks", "none", remedy)
        if len(faces) > MAX_FACE_COUNT:
            remedy = "Pass the subdirectory of one video."
            raise make_input_error(str(path), f"at most {MAX_FACE_COUNT:,} faces", f"{len(faces):,}", remedy)

        keys_by_directory = defaultdict(list)
        for face, track_directory in zip(faces, track_directories):
            keys_by_directory[track_directory].append(face.track.key)
        tracks = sorted((statistics.mode(keys), name) for name, keys in keys_by_directory.items())
        labels_by_directory = {name: label for label, (_, name) in enumerate(tracks)}
        labels = np.array([labels_by_directory[name] for name in track_directories])
        return cls(
            paths=[root / face.name for face in faces],
            labels=labels,
            timestamps=np.array([face.timestamp for face in faces], float),
            widths=np.array([face.width for face in faces], float),
            keys=[key for key, _ in tracks],
            concurrent_tracks=manifest.find_concurrent_tracks(faces, labels),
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


class _Video(NamedTuple):
    source_directory: str
    source_file: str
    content_hash: str


@dataclass(eq=False)
class _RecordedTrack:
    """A track as `darface align` wrote it. `frame_indices` has every detection, and `face_count` the written ones."""

    video: _Video
    key: TrackKey
    frame_indices: array[int]
    face_count: int = 0


class _Face(NamedTuple):
    name: str
    output_hash: str
    track: _RecordedTrack
    frame_index: int
    timestamp: float | None
    width: float | None


class _TrackManifest:
    """The tracks of the manifest in `root`, to be evaluated below `directory`. A skipped detection takes 4 bytes."""

    def __init__(self, root: Path, directory: Path) -> None:
        self._root = root
        self._directory = directory
        self._prefix = "".join(f"{part}/" for part in directory.relative_to(root).parts)
        self._faces: list[_Face] = []
        self._failed_files = []
        self._photo_face_count = 0
        tracks = {}
        for row, _ in iterate_manifest(root):
            if row is None:
                continue
            if row.status in FAILURE_STATUSES:
                self._failed_files.append(row.source_file)
            elif row.track is None or row.frame_index is None:
                self._photo_face_count += bool(row.output_file and row.output_file.startswith(self._prefix))
            else:
                video = _Video(row.source_directory, row.source_file, row.content_hash)
                if (video, row.track) not in tracks:
                    tracks[video, row.track] = _RecordedTrack(video, TrackKey(row.content_hash, row.track), array("I"))
                track = tracks[video, row.track]
                track.frame_indices.append(row.frame_index)
                if row.status == Status.ALIGNED and row.output_file:
                    track.face_count += 1
                    face = _Face(row.output_file, row.output_hash, track, row.frame_index, row.timestamp, row.box_width)
                    self._faces.append(face)

    def select_faces(self) -> tuple[list[_Face], list[str], list[str]]:
        """Return the existing faces with their current names, the directory of each, and notes on the others."""
        names = locate_faces(self._root, self._directory, [(face.name, face.output_hash) for face in self._faces])
        present_faces = [face._replace(name=name) for face, name in zip(self._faces, names) if name]
        corrected_faces = [face for face, name in zip(self._faces, names) if name != face.name]
        missing_names = [
            face.name for face, name in zip(self._faces, names) if not name and face.name.startswith(self._prefix)
        ]
        # Of several copies of a video, the one with the most corrections counts.
        correction_counts = Counter(face.track.video for face in corrected_faces)
        videos = dict.fromkeys(face.track.video for face in present_faces)
        videos_by_hash: dict[str, _Video] = {}
        for video in sorted(videos, key=lambda video: -correction_counts[video]):
            videos_by_hash.setdefault(video.content_hash, video)
        copies = videos.keys() - videos_by_hash.values()
        faces = [face for face in present_faces if face.track.video not in copies]

        notes = []
        if self._photo_face_count:
            notes.append(f"{self._photo_face_count:,} faces from photos have no track, and are excluded.")
        if missing_names:
            notes.append(f"faces of the manifest whose files are missing are excluded: {format_names(missing_names)}.")
        if moved_count := sum(name not in (None, face.name) for face, name in zip(self._faces, names)):
            notes.append(f"{moved_count:,} faces were moved. The faces of each directory count as one track.")
        if copies:
            copy_names = sorted({video.source_file for video in copies})
            notes.append(f"copies of another video are excluded: {format_names(copy_names)}.")
        if self._failed_files and not self._prefix:
            notes.append(f"darface align found no face, or a decoding error, in {format_names(self._failed_files)}.")
        return faces, [face.name.rpartition("/")[0] for face in faces], notes

    @staticmethod
    def find_concurrent_tracks(faces: list[_Face], labels: np.ndarray) -> np.ndarray:
        """Return the sorted label pairs of the tracks that have detections, written or not, in the same frame.

        If the user split a track or deleted a part of it, its unwritten detections may show anyone, and do not count.
        """
        detections_by_track = defaultdict(list)
        for face, label in zip(faces, labels.tolist()):
            detections_by_track[face.track].append((face.frame_index, label))
        detections_by_video = defaultdict(list)
        for track, detections in detections_by_track.items():
            track_labels = {label for _, label in detections}
            if len(track_labels) == 1 and len(detections) == track.face_count:
                detections = list(zip(track.frame_indices, itertools.repeat(*track_labels)))
            detections_by_video[track.video].append(np.array(detections, np.int32))
        pairs = [np.empty((0, 2), np.int64)]
        for parts in detections_by_video.values():
            video_detections = np.concatenate(parts)
            frame_indices, frame_labels = video_detections[np.lexsort(video_detections.T[::-1])].T
            for distance in itertools.count(1):
                indices = np.flatnonzero(frame_indices[:-distance] == frame_indices[distance:])
                if not len(indices):
                    break
                pairs.append(
                    np.unique(np.column_stack([frame_labels[indices], frame_labels[indices + distance]]), axis=0)
                )
        all_pairs = np.unique(np.concatenate(pairs), axis=0)
        return all_pairs[all_pairs[:, 0] != all_pairs[:, 1]]
