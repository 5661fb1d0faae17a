"""Five-point alignment to the ArcFace template."""

from __future__ import annotations

import numpy as np

from darface_plugin._utils.imports import import_opencv
from darface_plugin.method.normalization import FACE_SIZE

_TEMPLATE_96_BY_112 = [
    (30.2946, 51.6963),
    (65.5318, 51.5014),
    (48.0252, 71.7366),
    (33.5493, 92.3655),
    (62.7299, 92.2041),
]
TEMPLATE = np.array(_TEMPLATE_96_BY_112, np.float32) + np.array([8, 0], np.float32)
"""The eyes, nose and mouth corners of a 112 x 112 face, as (x, y) in pixels."""


def align_face(image: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """Warp a face to the template.

    Args:
        image: An array of shape (H, W, 3).
        landmarks: The (x, y) of the eyes, nose and mouth corners in `image`, of shape (5, 2).

    Returns:
        The face, of shape (112, 112, 3). Pixels from outside `image` are black.
    """
    cv2 = import_opencv()
    return cv2.warpAffine(image, estimate_alignment(landmarks), (FACE_SIZE, FACE_SIZE))


def estimate_alignment(landmarks: np.ndarray) -> np.ndarray:
    """Return the (2, 3) least-squares similarity transform from `landmarks` to the template (Umeyama, 1991).

    Intermediate values are rounded to float32 where the host rounds them. A more exact matrix would change some pixels
    by one level, and the scores with them.
    """
    points = landmarks.astype(np.float32)
    centred_points = points - points.mean(0)
    covariance = (TEMPLATE - TEMPLATE.mean(0)).T @ centred_points / len(points)
    left_vectors, singular_values, right_vectors = np.linalg.svd(covariance)
    signs = np.array([1.0, np.sign(np.linalg.det(left_vectors @ right_vectors))])  # Excludes reflections.
    rotation = left_vectors * signs @ right_vectors
    scale = 1 / centred_points.var(0).sum() * (singular_values @ signs)
    translation = TEMPLATE.mean(0) - scale * (rotation @ points.mean(0))
    return np.column_stack([scale * rotation, translation])
