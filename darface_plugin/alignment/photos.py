"""Finds and aligns the faces of one photo."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from darface_plugin.alignment import AlignmentOptions, detection
from darface_plugin.alignment.scrfd import Face, Scrfd, suppress_duplicates
from darface_plugin.data.images import JPEG_SIGNATURE, decode_bgr, read_longer_side, resize_face
from darface_plugin.data.template import TEMPLATE, align_face

NO_FACE_MESSAGE = "no face found"
UNCERTAIN_ORIENTATION_MESSAGE = "no upright face found: the photo may be rotated"

_MIN_SCORE_TO_ROTATE = 0.65
_SEARCH_SIZE_TOLERANCE = 1.05  # A photo of 4000 px is decoded at 2000 px for a pass at 2048 px.
_MAX_UPSAMPLING = 1.25  # Of an aligned face that is taken from a reduced image.


class PhotoResult(NamedTuple):
    """The faces of one photo.

    Attributes:
        faces: The detections in pixels of the photo, largest first.
        images: The aligned BGR images of the first faces. With no face, the centre crop if `keep_all` is set.
        failure: Why there is no face, or "".
    """

    faces: list[Face]
    images: list[np.ndarray]
    failure: str = ""


class _Photo:
    """Decodes a photo at the lowest sufficient resolution.

    Decoding is most of the work for a large photo, and JPEG skips much of it at a half, a quarter or an eighth.
    """

    def __init__(self, data: bytes) -> None:
        self.longer_side = read_longer_side(data, "")
        self.quarter_turns = 0
        self._data = data
        self._images: dict[int, np.ndarray] = {}

    def decode(self, max_reduction: float) -> tuple[np.ndarray, int]:
        """Return the image, rotated by `quarter_turns`, and the divisor of its size: `max_reduction` at most, or 1."""
        supported_reductions = (1, 2, 4, 8) if self._data.startswith(JPEG_SIGNATURE) else (1,)
        reduction = max(value for value in supported_reductions if value <= max(1, max_reduction))
        if reduction not in self._images:
            self._images[reduction] = decode_bgr(self._data, "", exif=True, reduction=reduction)
        return detection.rotate_image(self._images[reduction], self.quarter_turns), reduction

    def decode_preview(self) -> tuple[np.ndarray, int]:
        """Return the result of `decode` for the standard detection size."""
        return self.decode(self.longer_side / detection.STANDARD_SIDE)


def align_photo(detector: Scrfd, data: bytes, options: AlignmentOptions) -> PhotoResult:
    """Align the largest face of the encoded photo `data`, or all faces. Raises DArFaceError if it does not decode."""
    photo = _Photo(data)
    faces = _detect_faces(detector, photo, options)
    quarter_turns = _estimate_orientation(detector, photo, faces)
    if quarter_turns is None:
        return _make_failure(photo, UNCERTAIN_ORIENTATION_MESSAGE, options)
    if quarter_turns:
        photo.quarter_turns = quarter_turns
        faces = _detect_faces(detector, photo, options)
    if not faces:
        return _make_failure(photo, NO_FACE_MESSAGE, options)

    selected_faces = faces if options.all_faces else faces[:1]
    image, reduction = photo.decode(min(_compute_max_reduction(face) for face in selected_faces))
    images = [align_face(image, face.rescale(1 / reduction).landmarks) for face in selected_faces]
    full_shape = (image.shape[0] * reduction, image.shape[1] * reduction)
    return PhotoResult([detection.undo_rotation(face, full_shape, quarter_turns) for face in faces], images)


def _detect_faces(detector: Scrfd, photo: _Photo, options: AlignmentOptions) -> list[Face]:
    """Return the faces in pixels of the full-size, rotated photo, largest first."""
    preview, reduction = photo.decode_preview()
    faces = [face.rescale(reduction) for face in detection.detect_in_photo(detector, preview)]
    # At twice the size, the detector finds faces of 12 px.
    search_side = min(2 * photo.longer_side, options.detection_size or detection.MAX_SEARCH_SIDE)
    if search_side > detection.STANDARD_SIDE and (options.all_faces or not faces):
        faces = suppress_duplicates(faces + _search_small_faces(detector, photo, search_side, faces))
    elif not faces and 2 * photo.longer_side <= detection.STANDARD_SIDE:
        # So small an image is probably a crop of a face, which makes a low score sufficient.
        faces = detection.run_until_found(detector, preview, detection.LOW_THRESHOLD_PASSES)
    return sorted(faces, key=lambda face: -face.area)


def _search_small_faces(detector: Scrfd, photo: _Photo, side: int, known_faces: list[Face]) -> list[Face]:
    """Return the faces that are detectable with `photo` resized to `side`, in pixels of the full-size photo."""
    max_reduction = _SEARCH_SIZE_TOLERANCE * photo.longer_side / side
    image, reduction = photo.decode(max_reduction / detection.PROPOSAL_SCALE)
    proposals = detection.propose_faces(detector, image, side, [face.rescale(1 / reduction) for face in known_faces])
    if not proposals:
        return []
    finer_image, finer_reduction = photo.decode(max_reduction)
    proposals = [face.rescale(reduction / finer_reduction) for face in proposals]
    faces = detection.confirm_proposals(detector, finer_image, side, proposals)
    return [face.rescale(finer_reduction) for face in faces]


def _estimate_orientation(detector: Scrfd, photo: _Photo, faces: list[Face]) -> int | None:
    """Return the counter-clockwise quarter turns that make `photo` upright, or None if that is uncertain."""
    if not faces:
        return detection.find_rotated_face(detector, photo.decode_preview()[0], _MIN_SCORE_TO_ROTATE)
    main_face = faces[0]
    if detection.is_clearly_upright(main_face):
        return 0
    image, reduction = photo.decode(_compute_max_reduction(main_face))
    patch = detection.extract_face_patch(image, main_face.rescale(1 / reduction))
    quarter_turns = detection.estimate_quarter_turns(detector, patch)
    if quarter_turns or main_face.score >= _MIN_SCORE_TO_ROTATE:
        return quarter_turns
    # A weak detection may be a false one, in a rotated photo whose real face was missed.
    min_score = max(_MIN_SCORE_TO_ROTATE, main_face.score + detection.MIN_SCORE_GAIN_TO_REJECT)
    return detection.find_rotated_face(detector, photo.decode_preview()[0], min_score) or quarter_turns


def _compute_max_reduction(face: Face) -> float:
    """Return the largest divisor of the photo's size that leaves enough resolution for the aligned `face`."""
    return float(_MAX_UPSAMPLING * face.landmarks.std(0).sum() / TEMPLATE.std(0).sum())


def _make_failure(photo: _Photo, message: str, options: AlignmentOptions) -> PhotoResult:
    if not options.keep_all:
        return PhotoResult([], [], message)
    photo.quarter_turns = 0
    image, _ = photo.decode_preview()
    height, width = image.shape[:2]
    side = min(height, width)
    top = (height - side) // 2
    left = (width - side) // 2
    return PhotoResult([], [resize_face(image[top : top + side, left : left + side])], message)
