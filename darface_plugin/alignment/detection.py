"""Face detection at several scales and orientations, since one pass covers a limited range of both.

The detector often finds a face that is rotated by 90, 180 or 270 degrees, but with the landmarks of an upright one, so
the aligned image is unusable. It scores an upright face highest, so comparing the four rotations gives the orientation.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from darface_plugin._utils.imports import import_opencv
from darface_plugin.alignment.scrfd import DUPLICATE_IOU, Face, Scrfd, compute_iou, sort_by_score, suppress_duplicates

cv2 = import_opencv()

# The two input sizes and the threshold of insightface's FaceAnalysis.
COARSE_SIDE = 128
STANDARD_SIDE = 640
SCORE_THRESHOLD = 0.5

MAX_SEARCH_SIDE = 4096
MAX_CROP_SIDE = 160  # A smaller image is treated as a crop of one face.
MIN_COARSE_FACE_WIDTH = 32  # In the detector's input. A finer pass gives better landmarks for a narrower face.

PROPOSAL_SCALE = 0.5
PROPOSAL_THRESHOLD = 0.04
PROPOSAL_PATCH_SIDE = 160  # With less context, the detector misses some faces that a full pass finds.

PATCH_SIDE = 96
MAX_UPRIGHT_ROLL_DEGREES = 45

CONFIDENT_SCORE = 0.78  # Rotated faces score less in a whole image.
UPRIGHT_PATCH_SCORE = 0.6  # Rotated faces score less in a patch.
MIN_ROTATED_SCORE = 0.5
MIN_SCORE_GAIN_TO_ROTATE = 0.2
MIN_SCORE_GAIN_TO_REJECT = 0.1


class DetectionPass(NamedTuple):
    """One run of the detector on a whole image.

    Attributes:
        side: The longer side of the detector's input, in pixels.
        margin: The black border around the image, as a fraction of the image's longer side.
        threshold: The minimum score of a face.
    """

    side: int
    margin: float = 0
    threshold: float = SCORE_THRESHOLD


# The detector can miss a face that fills the image, unless there is a margin around it.
MARGIN_PASSES = [DetectionPass(side, margin=0.25) for side in (192, 96, 64)]
LOW_THRESHOLD_PASSES = [DetectionPass(side, margin=0.25, threshold=0.3) for side in (96, 192)]


def run_pass(detector: Scrfd, bgr: np.ndarray, detection_pass: DetectionPass) -> list[Face]:
    """Return the faces that one pass finds, in pixels of `bgr`."""
    longer_side = max(bgr.shape[:2])
    scale = detection_pass.side / (longer_side * (1 + 2 * detection_pass.margin))
    resized, exact_scale = resize_image(bgr, scale)
    margin = int(longer_side * scale * detection_pass.margin)
    if margin:
        resized = cv2.copyMakeBorder(resized, margin, margin, margin, margin, cv2.BORDER_CONSTANT)
    faces = detector.detect(resized, detection_pass.threshold)
    return [face.translate(-margin).rescale(1 / exact_scale) for face in faces]


def run_until_found(detector: Scrfd, bgr: np.ndarray, passes: list[DetectionPass]) -> list[Face]:
    """Return the faces of the first of `passes` that finds any."""
    for detection_pass in passes:
        if faces := run_pass(detector, bgr, detection_pass):
            return faces
    return []


def detect_in_frame(detector: Scrfd, bgr: np.ndarray, side: int) -> list[Face]:
    """Return the faces of a video frame, from a pass at `side` and the coarser passes that find larger faces."""
    scale = side / max(bgr.shape[:2])
    resized, exact_scale = resize_image(bgr, scale)
    faces = detector.detect(resized, SCORE_THRESHOLD)
    for coarser_side in (STANDARD_SIDE, COARSE_SIDE):
        if coarser_side < side:
            faces += run_pass(detector, resized, DetectionPass(coarser_side))
    return [face.rescale(1 / exact_scale) for face in suppress_duplicates(sort_by_score(faces))]


def detect_in_photo(detector: Scrfd, bgr: np.ndarray) -> list[Face]:
    """Return the faces of a photo or a crop, from insightface's two sizes and then from passes with a margin."""
    longer_side = max(bgr.shape[:2])
    faces = run_pass(detector, bgr, DetectionPass(COARSE_SIDE))
    if 2 * longer_side > COARSE_SIDE:
        min_width = MIN_COARSE_FACE_WIDTH * longer_side / COARSE_SIDE
        faces = [face for face in faces if face.size[0] > min_width]
        if not faces or longer_side > MAX_CROP_SIDE:
            finer_faces = run_pass(detector, bgr, DetectionPass(min(STANDARD_SIDE, 2 * longer_side)))
            faces = suppress_duplicates(faces + finer_faces)
    return faces or run_until_found(detector, bgr, MARGIN_PASSES)


def propose_faces(detector: Scrfd, bgr: np.ndarray, side: int, known_faces: list[Face]) -> list[Face]:
    """Return the locations, other than `known_faces`, at which a pass at `side` could find a face.

    They come from a pass at `PROPOSAL_SCALE` of that size with a low threshold, which takes a quarter of the time.
    """
    proposals = run_pass(detector, bgr, DetectionPass(round(side * PROPOSAL_SCALE), threshold=PROPOSAL_THRESHOLD))
    iou = compute_iou([face.box for face in proposals], [face.box for face in known_faces])
    return [face for face, overlaps in zip(proposals, iou) if not (overlaps > DUPLICATE_IOU).any()]


def confirm_proposals(detector: Scrfd, bgr: np.ndarray, side: int, proposals: list[Face]) -> list[Face]:
    """Return the faces that the detector finds at `proposals`, with `bgr` resized to `side`."""
    scale = side / max(bgr.shape[:2])
    full_pass_area = bgr.shape[0] * bgr.shape[1] * scale**2
    if len(proposals) * PROPOSAL_PATCH_SIDE**2 > full_pass_area:
        return run_pass(detector, bgr, DetectionPass(side))
    faces = []
    for proposal in proposals:
        patch_scale = min(scale, PROPOSAL_PATCH_SIDE / (2 * max(proposal.size.max(), 1)))
        patch, patch_to_image = extract_patch(bgr, proposal.centre, patch_scale, PROPOSAL_PATCH_SIDE)
        for face in detector.detect(patch, SCORE_THRESHOLD):
            # The border of the patch can cut a neighbouring face, which has a proposal of its own.
            if np.abs(face.centre - PROPOSAL_PATCH_SIDE / 2).max() < PROPOSAL_PATCH_SIDE / 6:
                faces.append(face.transform(patch_to_image))
    return sort_by_score(faces)


def extract_patch(bgr: np.ndarray, centre: np.ndarray, scale: float, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a square of `side` pixels around `centre`, resized by `scale`, and the (2, 3) matrix back to `bgr`."""
    origin = centre - (side - 1) / (2 * scale)
    patch_to_image = np.column_stack([np.eye(2) / scale, origin])
    # Sampling a large face at several times the size and averaging prevents aliasing.
    oversampling = min(4, math.ceil(0.5 / scale))
    sample_origin = centre - (side * oversampling - 1) / (2 * scale * oversampling)
    sample_to_image = np.column_stack([np.eye(2) / (scale * oversampling), sample_origin])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    samples = cv2.warpAffine(bgr, sample_to_image, (side * oversampling, side * oversampling), flags=flags)
    return cv2.resize(samples, (side, side), interpolation=cv2.INTER_AREA), patch_to_image


def resize_image(bgr: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Return `bgr` resized by about `scale`, and the exact (x, y) scale after rounding to whole pixels."""
    height, width = bgr.shape[:2]
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    exact_scale = np.divide(size, (width, height))
    # Linear interpolation aliases below a scale of 0.5, and area interpolation is fast only for exact halving.
    while scale < 0.5 and min(bgr.shape[:2]) > 1:
        bgr = cv2.resize(bgr, (bgr.shape[1] // 2, bgr.shape[0] // 2), interpolation=cv2.INTER_LINEAR)
        scale *= 2
    return cv2.resize(bgr, size, interpolation=cv2.INTER_LINEAR), exact_scale


def is_clearly_upright(face: Face) -> bool:
    """Return whether the detection is good enough to need no further check."""
    return face.score >= CONFIDENT_SCORE and _has_upright_landmarks(face)


def extract_face_patch(bgr: np.ndarray, face: Face) -> np.ndarray:
    """Return the input of `estimate_quarter_turns`: a square around `face`, of twice its size."""
    scale = PATCH_SIDE / (2 * max(face.size.max(), 1))
    return extract_patch(bgr, face.centre, scale, PATCH_SIDE)[0]


def estimate_quarter_turns(detector: Scrfd, patch: np.ndarray) -> int | None:
    """Return the number of counter-clockwise quarter turns that make the face in `patch` upright.

    The result is None if another orientation scores higher than the current one, but not conclusively.
    """
    current_score = _score_patch(detector, patch)
    if current_score >= UPRIGHT_PATCH_SCORE:
        return 0
    scores = {turns: _score_patch(detector, rotate_image(patch, turns)) for turns in (1, 2, 3)}
    best_turns = max(scores, key=lambda turns: scores[turns])
    gain = scores[best_turns] - current_score
    if scores[best_turns] >= MIN_ROTATED_SCORE and gain > MIN_SCORE_GAIN_TO_ROTATE:
        return best_turns
    return None if gain > MIN_SCORE_GAIN_TO_REJECT else 0


def find_rotated_face(detector: Scrfd, bgr: np.ndarray, min_score: float) -> int:
    """Return the quarter turns after which `bgr` has a large, upright face that scores above `min_score`, or 0."""
    preview, _ = resize_image(bgr, COARSE_SIDE / max(bgr.shape[:2]))
    best_turns = 0
    for turns in (1, 2, 3):
        for face in run_pass(detector, rotate_image(preview, turns), DetectionPass(COARSE_SIDE, margin=0.125)):
            if face.score > min_score and _has_upright_landmarks(face):
                best_turns = turns
                min_score = face.score
    return best_turns


def rotate_image(image: np.ndarray, quarter_turns: int) -> np.ndarray:
    """Rotate `image` counter-clockwise."""
    return np.ascontiguousarray(np.rot90(image, quarter_turns))


def undo_rotation(face: Face, rotated_shape: tuple[int, ...], quarter_turns: int) -> Face:
    """Map a `face` of an image that `rotate_image` returned to the original image."""
    height, width = rotated_shape[:2]
    for _ in range(quarter_turns):
        face = face.transform(np.array([[0, -1, height - 1], [1, 0, 0]]))
        height, width = width, height
    return face


def _score_patch(detector: Scrfd, patch: np.ndarray) -> float:
    """Return the score of an upright face that fills the centre of `patch`, or 0."""
    for face in detector.detect(patch, threshold=0.05):
        is_centred = np.abs(face.centre - PATCH_SIDE / 2).max() < PATCH_SIDE / 4
        if is_centred and face.size.max() > PATCH_SIDE / 4:
            return face.score if _has_upright_landmarks(face) else 0
    return 0


def _has_upright_landmarks(face: Face) -> bool:
    eyes_to_mouth = face.landmarks[3:].mean(0) - face.landmarks[:2].mean(0)
    return abs(np.degrees(np.arctan2(*eyes_to_mouth))) < MAX_UPRIGHT_ROLL_DEGREES
