"""mxnet.image: decoding and resizing. `interp` takes OpenCV's codes, as mxnet does."""

from __future__ import annotations

from typing import Any

import numpy as np

from darface_plugin._utils.imports import import_opencv
from darface_plugin.data.images import MAX_FILE_BYTES, decode_image
from darface_plugin.data.source import read_file

from .ndarray import NDArray

cv2 = import_opencv()


def _decode_pixels(data: bytes, name: str, flag: int, to_rgb: bool) -> NDArray:
    """Decode `data` to uint8 (H, W, C). `flag` 0 selects grayscale, and `name` is the subject of any error."""
    pixels: Any = decode_image(data, name, size=None)
    if not flag:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_GRAYSCALE | cv2.IMREAD_IGNORE_ORIENTATION)
    elif not to_rgb:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return np.atleast_3d(pixels).view(NDArray)


def imdecode(buf: Any, flag: int = 1, to_rgb: bool = True) -> NDArray:
    """Decode the encoded image `buf`."""
    return _decode_pixels(bytes(buf), "The image given to mxnet.image.imdecode", flag, to_rgb)


def imread(filename: str, flag: int = 1, to_rgb: bool = True) -> NDArray:
    """Read and decode an image file."""
    return _decode_pixels(read_file(filename, MAX_FILE_BYTES), str(filename), flag, to_rgb)


def imresize(src: NDArray, w: int, h: int, interp: int = cv2.INTER_LINEAR) -> NDArray:
    """Resize `src` to width `w` and height `h`."""
    resized = cv2.resize(src.asnumpy(), (w, h), interpolation=interp)
    return np.atleast_3d(resized).view(NDArray)


def resize_short(src: NDArray, size: int, interp: int = cv2.INTER_CUBIC) -> NDArray:
    """Resize `src` so that its shorter side is `size`, keeping the aspect ratio."""
    height, width = src.shape[:2]
    shorter_side = min(height, width)
    return imresize(src, size * width // shorter_side, size * height // shorter_side, interp)
