"""Links the faces of consecutive frames into tracks.

A track that holds two identities corrupts every measurement made with it, whereas a split track loses only some pairs.
The tracker therefore predicts no motion, and ends a track whenever its continuation is ambiguous.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from darface_plugin._utils.imports import import_opencv
from darface_plugin.alignment.faces import Face, compute_iou

cv2 = import_opencv()

MIN_LINK_IOU = 0.3
MIN_RIVAL_IOU_RATIO = 0.6  # A second candidate with this fraction of the best overlap makes a link ambiguous.
MAX_GAP_SECONDS = 0.21  # Across frames in which the face was not detected.
MAX_GAP_FRAME_COUNT = 6  # The same gap at 30 frames per second. After a clock jump, timestamps hardly advance.
MAX_FRAME_INTERVAL_SECONDS = 1.05  # Between consecutive frames.

# The appearance distance is 1 minus the correlation of two thumbnails. Its limit follows the track's running mean, so
# that a cut between two similar, motionless faces also ends a track.
MAX_APPEARANCE_DISTANCE = 0.4
MIN_APPEARANCE_LIMIT = 0.08
APPEARANCE_LIMIT_FACTOR = 8
_RUNNING_MEAN_WEIGHT = 0.25
_THUMBNAIL_SIDE = 14


def compute_appearance(aligned_bgr: np.ndarray) -> np.ndarray:
    """Return a zero-mean, unit-length thumbnail of an aligned face."""
    size = (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
    thumbnail = cv2.resize(aligned_bgr, size, interpolation=cv2.INTER_AREA).astype(np.float32)
    thumbnail -= thumbnail.mean((0, 1))
    return thumbnail.ravel() / max(float(np.linalg.norm(thumbnail)), 1e-6)


@dataclass
class _Track:
    """The latest detection of an active track."""

    number: int
    box: np.ndarray
    appearance: np.ndarray
    frame_index: int
    timestamp: float
    mean_distance: float = 0.02

    def is_expired(self, frame_index: int, timestamp: float) -> bool:
        frame_count = frame_index - self.frame_index
        max_seconds = MAX_FRAME_INTERVAL_SECONDS if frame_count == 1 else MAX_GAP_SECONDS
        return frame_count > MAX_GAP_FRAME_COUNT or abs(timestamp - self.timestamp) > max_seconds

    def compute_distance_limit(self, frame_index: int) -> float:
        expected_distance = self.mean_distance * (frame_index - self.frame_index)
        return min(MAX_APPEARANCE_DISTANCE, MIN_APPEARANCE_LIMIT + APPEARANCE_LIMIT_FACTOR * expected_distance)


class Tracker:
    """Assigns a track number to each face, one frame at a time. Its memory is that of the active tracks."""

    def __init__(self, first_track_number: int = 1) -> None:
        self._next_number = first_track_number
        self._tracks: list[_Track] = []

    @property
    def active_numbers(self) -> set[int]:
        """The numbers of the tracks that a later frame can continue."""
        return {track.number for track in self._tracks}

    def end_all_tracks(self) -> None:
        """Make every later face start a new track."""
        self._tracks = []

    def update(self, frame_index: int, timestamp: float, faces: list[Face], appearances: list[np.ndarray]) -> list[int]:
        """Return the track number of each of the `faces` of the next frame."""
        tracks = [track for track in self._tracks if not track.is_expired(frame_index, timestamp)]
        iou = compute_iou([track.box for track in tracks], [face.box for face in faces])
        # A track that overlaps a face is replaced by that face's entry, or ends.
        self._tracks = [track for track, overlaps in zip(tracks, iou) if not (overlaps > MIN_LINK_IOU).any()]
        numbers = []
        for face_index, (face, appearance) in enumerate(zip(faces, appearances)):
            entry = _Track(self._next_number, face.box, appearance, frame_index, timestamp)
            track_index = _find_unambiguous_match(iou, face_index)
            if track_index is None or not _continue_track(tracks[track_index], entry):
                self._next_number += 1
            self._tracks.append(entry)
            numbers.append(entry.number)
        return numbers


def _find_unambiguous_match(iou: np.ndarray, face_index: int) -> int | None:
    """Return the row of the (track, face) matrix `iou` that matches the face, if neither has another candidate."""
    overlaps = iou[:, face_index]
    if not (overlaps > MIN_LINK_IOU).any():
        return None
    track_index = int(overlaps.argmax())
    rival_iou = MIN_RIVAL_IOU_RATIO * overlaps[track_index]
    has_rival = (overlaps >= rival_iou).sum() > 1 or (iou[track_index] >= rival_iou).sum() > 1
    return None if has_rival else track_index


def _continue_track(track: _Track, entry: _Track) -> bool:
    """Give `entry` the number of `track` if their appearances are similar, and return whether they are."""
    distance = 1 - float(track.appearance @ entry.appearance)
    if distance > track.compute_distance_limit(entry.frame_index):
        return False
    entry.number = track.number
    entry.mean_distance = track.mean_distance + _RUNNING_MEAN_WEIGHT * (distance - track.mean_distance)
    return True
