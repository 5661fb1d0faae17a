"""Judges images without a detector: whether they are aligned faces, and the resolution at which they were captured."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import numpy as np

from darface_plugin._utils.imports import import_opencv
from darface_plugin.data.images import resize_face
from darface_plugin.data.source import sample_indices
from darface_plugin.data.template import TEMPLATE
from darface_plugin.errors import DArFaceError, make_input_error
from darface_plugin.method.normalization import FACE_SIZE

MAX_ASPECT_RATIO = 1.25
# Thresholds on the correlation of a set's mean image with a face pattern. Aligned sets reach 0.6 to 0.8, and so do
# frontal loose crops at their own scale.
FACE_CORRELATION = 0.6
NON_FACE_CORRELATION = 0.45

_ALIGNED_SCALES = (0.9, 1, 1.1)
_SCALES = (0.3, 0.37, 0.45, 0.55, 0.65, 0.8, *_ALIGNED_SCALES)
_MIN_MIRROR_CORRELATION = 0.65

_CROP_SIZE = 64
_CROP = np.s_[32 : 32 + _CROP_SIZE, 24 : 24 + _CROP_SIZE]  # Eyes, nose and mouth, without any padded border.
_FREQUENCIES = np.hypot(*np.mgrid[:_CROP_SIZE, :_CROP_SIZE])
# The median DCT frequency is about linear in CameraDamage's `side`. tests/data/test_sharpness.py checks this fit.
_FREQUENCY_AT_SIDE_0 = 1.83
_FREQUENCY_PER_SIDE = 0.134


def check_aligned(load: Callable[[int], np.ndarray], count: int, name: str, *, trust_face_size: bool = False) -> None:
    """Refuse a set of images if a sample gives evidence that they are not aligned faces.

    The mean of aligned faces is a face at the template's position. The mean of loose crops is a smaller face, and the
    mean of photos is no face.

    Args:
        load: Returns the image with a given index, at its original size.
        count: The number of images.
        name: The set's name in the error message.
        trust_face_size: Accept the set if all sampled images are 112 x 112.

    Raises:
        DArFaceError: If the images are not aligned.
    """
    shapes = []
    mean_image = np.zeros((FACE_SIZE, FACE_SIZE), np.float32)  # Not divided by the count: correlations ignore scale.
    for index in sample_indices(count):
        with contextlib.suppress(DArFaceError):  # A damaged image is reported where it is used.
            image = load(index)
            grey = resize_face(image).mean(2, dtype=np.float32)
            mean_image += (grey - grey.mean()) / (grey.std() + 1)
            shapes.append(image.shape[:2])
    if not shapes or (trust_face_size and set(shapes) == {(FACE_SIZE, FACE_SIZE)}):
        return
    received = _describe_misalignment(mean_image, shapes)
    if received:
        raise make_input_error(name, "aligned faces", received, "Create them with: darface align PHOTOS FACES")


def _describe_misalignment(mean_image: np.ndarray, shapes: list[tuple[int, ...]]) -> str | None:
    """Return what the images appear to be, or None if they may be aligned faces."""
    oblong_shapes = [shape for shape in shapes if max(shape) > MAX_ASPECT_RATIO * min(shape)]
    height, width = (oblong_shapes or shapes)[0]
    if 10 * len(oblong_shapes) > len(shapes):
        return f"images of other shapes, such as {width} x {height}"

    distinct_shapes = set(shapes)
    correlations = {scale: _correlate_with_pattern(mean_image, scale) for scale in _SCALES}
    aligned_correlation = max(correlations[scale] for scale in _ALIGNED_SCALES)
    if distinct_shapes == {(FACE_SIZE, FACE_SIZE)}:
        aligned_correlation += 0.1  # That size is itself evidence of alignment.
    if aligned_correlation >= NON_FACE_CORRELATION:
        return None

    best_scale = max(_SCALES, key=lambda scale: correlations[scale])
    if best_scale < 0.8 and correlations[best_scale] > FACE_CORRELATION and _is_symmetric(mean_image):
        return f"loose crops, with faces at about {best_scale:.0%} of the aligned size"
    longest_side = max(max(shape) for shape in distinct_shapes)
    if len(distinct_shapes) > 2 or longest_side > 256:
        return f"photos such as one of {width} x {height}, which have no face at the aligned position"
    return None


def _is_symmetric(mean_image: np.ndarray) -> bool:
    """Return whether the image resembles its mirror image, which rules out a chance match of the pattern."""
    centre = _filter_band_pass(mean_image, 1)[20:-20, 20:-20]
    return float((centre * centre[:, ::-1]).sum()) > _MIN_MIRROR_CORRELATION * float(np.square(centre).sum())


def _correlate_with_pattern(mean_image: np.ndarray, scale: float) -> float:
    """Return the best correlation with the face pattern: near the aligned position, or anywhere at a small `scale`."""
    cv2 = import_opencv()
    scores = cv2.matchTemplate(_filter_band_pass(mean_image, scale), _draw_face_pattern(scale), cv2.TM_CCOEFF_NORMED)
    if scale in _ALIGNED_SCALES:
        top = round(66 - 36 * scale)
        left = round(56 - 30 * scale)
        scores = scores[top - 8 : top + 9, left - 6 : left + 7]
    return float(scores.max())


@functools.cache
def _draw_face_pattern(scale: float) -> np.ndarray:
    """Draw dark eyes, brows, nostrils and mouth, for the region from (26, 30) to (86, 102) of an aligned face."""
    left_eye, right_eye, nose, *mouth_corners = TEMPLATE
    darkness = np.zeros((FACE_SIZE, FACE_SIZE))
    for eye in (left_eye, right_eye):
        darkness += _draw_gaussian(eye, std_x=7, std_y=4)
        darkness += 0.6 * _draw_gaussian(eye + np.array([0, -10]), std_x=9, std_y=4)
    darkness += 0.45 * _draw_gaussian(nose + np.array([0, 6]), std_x=8, std_y=3)
    darkness += 0.6 * _draw_gaussian(np.mean(mouth_corners, 0), std_x=14, std_y=4)
    pattern = _filter_band_pass(-darkness.astype(np.float32), 1)[30:102, 26:86]
    cv2 = import_opencv()
    return cv2.resize(pattern, None, fx=scale, fy=scale)


def _draw_gaussian(centre: np.ndarray, std_x: float, std_y: float) -> np.ndarray:
    y, x = np.mgrid[:FACE_SIZE, :FACE_SIZE]
    return np.exp(-(((x - centre[0]) / std_x) ** 2 + ((y - centre[1]) / std_y) ** 2) / 2)


def _filter_band_pass(image: np.ndarray, scale: float) -> np.ndarray:
    cv2 = import_opencv()
    return cv2.GaussianBlur(image, (0, 0), 2 * scale) - cv2.GaussianBlur(image, (0, 0), 8 * scale)


def estimate_sensor_side(image: np.ndarray) -> float:
    """Return the `side` at which CameraDamage is as blurry as a uint8 RGB face (112, 112, 3).

    It measures the median frequency of the image's gradient energy. The estimate for one image varies by a third or
    more, so use percentiles of a set. A sharp photo gives 100 or more.
    """
    coefficients = import_opencv().dct(image[_CROP].mean(2, dtype=np.float32))
    gradient_energy = np.square(coefficients * _FREQUENCIES)
    cumulative_energy = np.bincount(_FREQUENCIES.round().astype(int).ravel(), gradient_energy.ravel()).cumsum()
    median_frequency = np.interp(cumulative_energy[-1] / 2, cumulative_energy, np.arange(len(cumulative_energy)))
    return max(0.0, float(median_frequency - _FREQUENCY_AT_SIDE_0) / _FREQUENCY_PER_SIDE)
