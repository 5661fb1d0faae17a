"""Turns a video into tracks of aligned faces, in memory that does not grow with its length.

Boxes are linked by their overlap, as in Bochinski et al., "High-Speed Tracking-by-Detection Without Using Image
Information", 2017. A track with two identities corrupts every measurement made with it, whereas a split track loses
only some pairs, so a track ends whenever its continuation is ambiguous. Roboflow's `trackers` 2.6 (ByteTrack, SORT)
requires Python 3.10 and NumPy 2, which would break the environments that run mxnet.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from darface_plugin._utils.imports import import_opencv
from darface_plugin._utils.parallel import map_in_threads
from darface_plugin.alignment import AlignmentOptions, detection
from darface_plugin.alignment.scrfd import Face, Scrfd, compute_iou
from darface_plugin.alignment.video import Frame
from darface_plugin.data.template import align_face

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

MIN_CHECKPOINT_FRAME_COUNT = 300
MAX_CHECKPOINT_FRAME_COUNT = 18_000  # All tracks end at each multiple of this, so that a busy video can resume too.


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


class TrackedFace(NamedTuple):
    """One detection of a track.

    Attributes:
        image: The aligned BGR face if it is to be written, otherwise None.
        is_rotated: Whether it is not written because its track shows a sideways or upside-down face.
    """

    track: int
    frame_index: int
    timestamp: float
    face: Face
    image: np.ndarray | None
    is_rotated: bool = False


class TrackBatch(NamedTuple):
    """The detections whose selection became final with one frame.

    Attributes:
        checkpoint_frame_index: If set, no track is active, and processing can resume at this frame.
    """

    faces: list[TrackedFace]
    checkpoint_frame_index: int | None = None


class _FrameSampler:
    """Selects up to `capacity` evenly spaced faces of a track of unknown length, and buffers at most twice as many."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._candidates: list[TrackedFace] = []
        self._stride = 1
        self._face_count = 0
        self._best_face: Face | None = None
        self._best_patch = np.empty(0)

    def add_face(self, tracked_face: TrackedFace, bgr: np.ndarray) -> list[TrackedFace]:
        """Add the next face of the track, from the frame `bgr`. Return the faces that can no longer be selected."""
        if self._best_face is None or tracked_face.face.score > self._best_face.score:
            self._best_face = tracked_face.face
            self._best_patch = detection.extract_face_patch(bgr, tracked_face.face)
        is_candidate = self._face_count % self._stride == 0
        self._face_count += 1
        rejected = []
        if is_candidate:
            self._candidates.append(tracked_face)
        else:
            rejected = [tracked_face]
        if len(self._candidates) == 2 * self._capacity:
            rejected = self._candidates[1::2]
            self._candidates = self._candidates[::2]
            self._stride *= 2
        return [face._replace(image=None) for face in rejected]

    def finish(self, detector: Scrfd) -> list[TrackedFace]:
        """Return the remaining faces. Only the selected ones keep their images, and none does if they are rotated."""
        assert self._best_face is not None
        is_upright = detection.is_clearly_upright(self._best_face)
        if not is_upright and detection.estimate_quarter_turns(detector, self._best_patch) != 0:
            return [face._replace(image=None, is_rotated=True) for face in self._candidates]
        interval = max(1, len(self._candidates) / self._capacity)
        selected_indices = {int((index + 0.5) * interval) for index in range(self._capacity)}
        return [
            face if index in selected_indices else face._replace(image=None)
            for index, face in enumerate(self._candidates)
        ]


def extract_tracks(
    detector: Scrfd, frames: Iterable[Frame], options: AlignmentOptions, first_track_number: int = 1
) -> Iterator[TrackBatch]:
    """Detect and track the faces of `frames`. Each detection is part of exactly one of the batches."""

    def detect_and_align(frame: Frame) -> tuple[Frame, list[Face], list[np.ndarray]]:
        faces = detection.detect_in_frame(detector, frame.bgr, options.detection_size or detection.STANDARD_SIDE)
        return frame, faces, [align_face(frame.bgr, face.landmarks) for face in faces]

    tracker = Tracker(first_track_number)
    samplers: dict[int, _FrameSampler] = {}
    frames_since_checkpoint = 0
    for frame, faces, images in map_in_threads(detect_and_align, frames):
        appearances = [compute_appearance(image) for image in images]
        numbers = tracker.update(frame.frame_index, frame.timestamp, faces, appearances)
        final_faces = []
        for number, face, image in zip(numbers, faces, images):
            sampler = samplers.setdefault(number, _FrameSampler(options.frames_per_track))
            tracked_face = TrackedFace(number, frame.frame_index, frame.timestamp, face, image)
            final_faces += sampler.add_face(tracked_face, frame.bgr)

        next_frame_index = frame.frame_index + 1
        if next_frame_index % MAX_CHECKPOINT_FRAME_COUNT == 0:
            tracker.end_all_tracks()
        for number in sorted(samplers.keys() - tracker.active_numbers):
            final_faces += samplers.pop(number).finish(detector)

        frames_since_checkpoint += 1
        if not samplers and frames_since_checkpoint >= MIN_CHECKPOINT_FRAME_COUNT:
            frames_since_checkpoint = 0
            yield TrackBatch(final_faces, next_frame_index)
        elif final_faces:
            yield TrackBatch(final_faces)
    for sampler in samplers.values():
        yield TrackBatch(sampler.finish(detector))
