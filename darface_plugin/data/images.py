"""Conversions between image files, RGB arrays and the network's input."""

from __future__ import annotations

import io
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import PIL.Image
import PIL.ImageDraw

from darface_plugin._utils.files import atomic_write, make_writable_directory
from darface_plugin._utils.imports import import_opencv
from darface_plugin.data.source import PathLike, Source, read_file
from darface_plugin.errors import DArFaceError, make_input_error
from darface_plugin.method.normalization import FACE_SIZE

if TYPE_CHECKING:
    import torch


MAX_PIXELS = 8192 * 8192
MAX_FILE_BYTES = 2**29
JPEG_SIGNATURE = b"\xff\xd8"

_TILE_GAP = 4
_LINE_HEIGHT = 16
_CHARACTER_WIDTH = 6
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_SEGMENT = struct.Struct(">HHxHH")  # The marker, the length and, in a frame header, the height and width.
_JPEG_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2)
_JPEG_TABLE_MARKERS = frozenset((0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)))
_MIN_USED_BIT_COUNT = 15  # Of a 16-bit image. Sensors write 10, 12 or 14 bits into the low bits of such files.
_SAVE_OPTIONS_BY_EXTENSION: dict[str, dict[str, Any]] = {
    ".bmp": {"format": "BMP"},
    ".jpeg": {"format": "JPEG", "quality": 95},
    ".jpg": {"format": "JPEG", "quality": 95},
    ".png": {"format": "PNG", "compress_level": 1},
    ".ppm": {"format": "PPM"},
    ".tif": {"format": "TIFF"},
    ".tiff": {"format": "TIFF"},
    ".webp": {"format": "WEBP", "lossless": True},
}


def read_longer_side(data: bytes, name: str) -> int:
    """Return the larger of the height and the width in the header of the encoded image `data`.

    Raises DArFaceError, naming `name`, if the header is damaged or declares more than `MAX_PIXELS` pixels.
    """
    try:
        height, width = _parse_declared_size(data)
    except PIL.Image.DecompressionBombError:
        height = width = MAX_PIXELS
    except Exception:  # Pillow's parsers raise many exception types for a damaged header.
        raise _make_decoding_error(data, name) from None
    if height * width > MAX_PIXELS:
        raise make_input_error(name, f"at most {MAX_PIXELS:,} pixels", "a larger image", "Crop it to the face.")
    return max(height, width)


def decode_bgr(data: bytes, name: str, *, exif: bool = False, reduction: int = 1) -> np.ndarray:
    """Like `decode_image`, but return BGR with the height and width divided by `reduction`: 1, 2, 4 or 8."""
    read_longer_side(data, name)
    cv2 = import_opencv()
    flags = cv2.IMREAD_COLOR if reduction == 1 else getattr(cv2, f"IMREAD_REDUCED_COLOR_{reduction}")
    flags |= cv2.IMREAD_ANYDEPTH
    if not exif:
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        image = None
    if image is None:
        raise _make_decoding_error(data, name)
    return image if image.dtype == np.uint8 else _convert_to_8_bits(image, name)


def resize_face(image: np.ndarray, size: int = FACE_SIZE) -> np.ndarray:
    """Resize `image` (H, W, C) to a square without cropping: by area averaging to shrink, bicubically to enlarge.

    An image that has this `size` is returned itself.
    """
    if image.shape[:2] == (size, size):
        return image
    cv2 = import_opencv()
    interpolation = cv2.INTER_AREA if min(image.shape[:2]) > size else cv2.INTER_CUBIC
    return cv2.resize(image, (size, size), interpolation=interpolation)


def decode_image(data: bytes, name: str, size: int | None = FACE_SIZE, *, exif: bool = False) -> np.ndarray:
    """Decode an image to RGB. As in mxnet, a grey channel is repeated and an alpha channel is dropped.

    Args:
        data: The encoded image.
        name: The image's name in error messages.
        size: The side of the square result, or None to keep the image's size.
        exif: Apply the EXIF orientation.

    Returns:
        RGB uint8 of shape (H, W, 3).

    Raises:
        DArFaceError: If the image is damaged or too large, or its bit depth is ambiguous.
    """
    image = decode_bgr(data, name, exif=exif)
    if size is not None:
        image = resize_face(image, size)
    cv2 = import_opencv()
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=image)


def read_image(path: PathLike, size: int | None = FACE_SIZE) -> np.ndarray:
    """Read an image file, and apply its EXIF orientation.

    Args:
        path: The file.
        size: The side of the square result, or None to keep the image's size.

    Returns:
        RGB uint8 of shape (H, W, 3).

    Raises:
        DArFaceError: If the file is unreadable, damaged or too large, or its bit depth is ambiguous.
    """
    return decode_image(read_file(path, MAX_FILE_BYTES), str(path), size, exif=True)


def read_face(source: Source, index: int, size: int | None = FACE_SIZE) -> tuple[np.ndarray, int]:
    """Return the `decode_image` result and the label of item `index`. Raises DArFaceError if it is damaged."""
    data, label = source.read(index)
    return decode_image(data, source.name(index), size, exif=source.exif), label


def write_image(path: PathLike, rgb: np.ndarray, *, sync: bool = True) -> None:
    """Write an image atomically, and create its directory if necessary.

    Args:
        path: The file. Its extension selects the format: PNG, JPEG, BMP, PPM, TIFF or WebP.
        rgb: RGB uint8 of shape (H, W, 3).
        sync: Call fsync before the file replaces an existing one.

    Raises:
        DArFaceError: If `rgb` has another dtype or shape, the extension is unknown, or `path` is not writable.
    """
    path = Path(path)
    if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3:
        raise make_input_error("Image", "uint8 (H, W, 3)", f"{rgb.dtype} {rgb.shape}", "Convert it to RGB bytes.")
    save_options = _SAVE_OPTIONS_BY_EXTENSION.get(path.suffix.lower())
    if save_options is None:
        raise make_input_error(str(path), "an image extension", repr(path.suffix), "End the name in .png or .jpg.")
    buffer = io.BytesIO()
    try:
        PIL.Image.fromarray(rgb).save(buffer, **save_options)
    except (OSError, ValueError) as error:
        expected = "a format that holds this image"
        raise make_input_error(str(path), expected, repr(path.suffix), "End the name in .png.") from error
    if not path.parent.is_dir():
        make_writable_directory(path.parent)
    with atomic_write(path, sync=sync) as file:
        file.write(buffer.getvalue())


def to_model_input(images: torch.Tensor) -> torch.Tensor:
    """Normalise a batch of images, bit for bit as arcface_torch does.

    Args:
        images: RGB uint8 of shape (N, H, W, 3).

    Returns:
        Contiguous float32 of shape (N, 3, H, W) in [-1, 1], on the same device.

    Raises:
        DArFaceError: If `images` has another dtype or shape.
    """
    if str(images.dtype) != "torch.uint8" or images.ndim != 4 or images.shape[3] != 3:
        received = f"{images.dtype} {tuple(images.shape)}"
        raise make_input_error("Images", "uint8 (N, H, W, 3)", received, "Stack the arrays that read_image returns.")
    planes = images.permute(0, 3, 1, 2).contiguous().float()
    # CUDA divides by a Python number by multiplying with its reciprocal, which rounds differently.
    return planes.div_(planes.new_full((), 127.5)).sub_(1)


def to_model_array(images: np.ndarray) -> np.ndarray:
    """Compute `to_model_input` in NumPy, with the same result."""
    planes = images.transpose(0, 3, 1, 2).astype(np.float32, order="C")
    planes /= 127.5
    planes -= 1
    return planes


def _parse_declared_size(data: bytes) -> tuple[int, int]:
    """Return the height and width in the header. OpenCV cannot report them without decoding.

    Ordinary JPEG headers are parsed here, because Pillow would add half of the time that decoding a face takes.
    """
    if data.startswith(JPEG_SIGNATURE):
        position = len(JPEG_SIGNATURE)
        end_position = data.rfind(_JPEG_END_MARKER)
        while position < end_position:
            marker, length, height, width = _JPEG_SEGMENT.unpack_from(data, position)
            if marker in _JPEG_FRAME_MARKERS:
                return height, width
            if marker not in _JPEG_TABLE_MARKERS:
                break
            position += 2 + length
        else:
            raise ValueError("The JPEG has no end marker. Older OpenCV versions would fill in the missing rows.")
    with PIL.Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "PPM", "BMP", "TIFF", "WEBP")) as image:
        return image.height, image.width


def _convert_to_8_bits(image: np.ndarray, name: str) -> np.ndarray:
    """Keep the high byte of a 16-bit image. Data of a lower bit depth would become nearly black, and is refused."""
    expected = "a bit depth of 8, or of 16 with values up to 65,535"
    if image.dtype != np.uint16:
        raise make_input_error(name, expected, f"{image.dtype} values", "Convert it to 8 bits.")
    max_value = int(image.max())
    if 0 < max_value.bit_length() < _MIN_USED_BIT_COUNT:
        received = f"{max_value.bit_length()}-bit data in a 16-bit image (the largest value is {max_value:,})"
        raise make_input_error(name, expected, received, "Scale the values to the full range, or convert it to 8 bits.")
    return (image >> 8).astype(np.uint8)


def _make_decoding_error(data: bytes, name: str) -> DArFaceError:
    received = f"{len(data):,} bytes that do not decode"
    return make_input_error(name, "a JPEG, PNG, BMP, PPM, TIFF or WebP image", received, "Replace or remove it.")


def write_contact_sheet(
    path: PathLike,
    rows: Sequence[Sequence[np.ndarray]],
    *,
    title: str = "",
    row_names: Sequence[str] = (),
    captions: Sequence[Sequence[str]] = (),
) -> None:
    """Write a grid of uint8 RGB tiles of one size. `captions[row][column]` goes below a tile and may span lines."""
    tile_height, tile_width, _ = rows[0][0].shape if rows else (0, 0, 3)
    line_count = max((len(caption.splitlines()) for row in captions for caption in row), default=0)
    cell_height = tile_height + line_count * _LINE_HEIGHT + _TILE_GAP
    cell_width = tile_width + _TILE_GAP
    left = _CHARACTER_WIDTH * (max(map(len, row_names)) + 1) if row_names else 0
    top = _LINE_HEIGHT + 2 * _TILE_GAP if title else 0
    width = max(left + cell_width * max(map(len, rows), default=0), _CHARACTER_WIDTH * len(title))
    sheet = PIL.Image.new("RGB", (width, top + cell_height * len(rows)), "white")

    def draw_text(text: str, x: int, y: int) -> None:
        ascii_text = text.encode("ascii", "replace").decode()  # The default font lacks most other characters.
        PIL.ImageDraw.Draw(sheet).text((x + 2, y + 2), ascii_text, fill="black")

    draw_text(title, 0, 0)
    for row_index, tiles in enumerate(rows):
        y = top + row_index * cell_height
        if row_names:
            draw_text(row_names[row_index], 0, y + (tile_height - _LINE_HEIGHT) // 2)
        for column_index, tile in enumerate(tiles):
            sheet.paste(PIL.Image.fromarray(tile), (left + column_index * cell_width, y))
        for column_index, caption in enumerate(captions[row_index] if captions else ()):
            draw_text(caption, left + column_index * cell_width, y + tile_height)
    write_image(path, np.asarray(sheet))
