"""The faces that ship with the package. faces/README.md gives their source and licence.

They are decoded and degraded with Pillow, so that the demo and `load_model` work without OpenCV.
"""

from __future__ import annotations

import io
import re
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from darface_plugin.data.template import estimate_alignment
from darface_plugin.method.normalization import FACE_SIZE


def load_built_in_images(name_pattern: str = ".*") -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 RGB images (N, 112, 112, 3), padded from a width of 92, and their labels, numbered from 0.

    The regular expression `name_pattern` selects among the 398 files, from `s01/01.jpg` to `s40/10.jpg`.
    """
    with zipfile.ZipFile(Path(__file__).with_name("faces") / "orl.zip") as archive:
        names = [name for name in archive.namelist() if re.fullmatch(name_pattern, name)]
        images = np.stack([np.asarray(Image.open(io.BytesIO(archive.read(name))).convert("RGB")) for name in names])
    padding = (FACE_SIZE - images.shape[2]) // 2
    images = np.pad(images, [(0, 0), (0, 0), (padding, padding), (0, 0)], mode="edge")
    _, labels = np.unique([name.split("/")[0] for name in names], return_inverse=True)
    return images, labels


def downsample_face(image: np.ndarray, side: int) -> np.ndarray:
    """Shrink a uint8 face (112, 112, 3) to `side` pixels by area, and enlarge it again bilinearly."""
    downsampled = Image.fromarray(image).resize((side, side), Image.Resampling.BOX)
    return np.asarray(downsampled.resize((FACE_SIZE, FACE_SIZE), Image.Resampling.BILINEAR))


def misalign_face(image: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """Align a uint8 face (112, 112, 3) by inexact `landmarks` (5, 2), as `align_face` does to within a grey level."""
    output_to_input = np.linalg.inv(np.vstack([estimate_alignment(landmarks), [0, 0, 1]]))[:2]
    # Pillow's pixel centres are at half-integers. It blends the edge with black only if the image has a black border.
    border = 1
    output_to_input[:, 2] += border + 0.5 - 0.5 * output_to_input[:, :2].sum(1)
    padded = ImageOps.expand(Image.fromarray(image), border)
    coefficients = output_to_input.ravel().tolist()
    size = (FACE_SIZE, FACE_SIZE)
    return np.asarray(padded.transform(size, Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR))
