"""Face detection, tracking and five-point alignment. This module imports nothing heavy, for `darface --help`."""

from __future__ import annotations

from typing import NamedTuple

DEFAULT_FRAMES_PER_TRACK = 20


class AlignmentOptions(NamedTuple):
    """The options of one run.

    Attributes:
        all_faces: Write every face of a photo, not only the largest.
        keep_all: Write the centre square of a photo in which no face is found.
        frames_per_track: The maximum number of frames to write for each track of a video.
        detection_size: The longer side, in pixels, to which a frame is resized for the detector, and the limit of that
            side for a photo. None selects 640 for frames and 4096 for photos.
        aspect_ratio: The displayed width over height of all video frames. None uses what each file declares.
        prune: Delete the tracks of videos that are gone, and the images that were moved to `.replaced`.
    """

    all_faces: bool = False
    keep_all: bool = False
    frames_per_track: int = DEFAULT_FRAMES_PER_TRACK
    detection_size: int | None = None
    aspect_ratio: float | None = None
    prune: bool = False
