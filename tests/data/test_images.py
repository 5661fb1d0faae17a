import io
import os
import struct

import cv2
import numpy as np
import PIL.ExifTags
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from darface_plugin.data import decode_image, read_image, to_model_input, write_image
from darface_plugin.data.images import to_model_array
from darface_plugin.errors import DArFaceError
from tests.data.sets import encode_image, make_image

JPEG = encode_image(make_image(0), ".jpg")


def encode_with_pillow(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("image_format", ["PNG", "BMP", "PPM", "TIFF", "WEBP"])
def test_decodes_lossless_formats_exactly(image_format):
    data = encode_with_pillow(PIL.Image.fromarray(make_image(0)), image_format, lossless=True)
    np.testing.assert_array_equal(decode_image(data, "face"), make_image(0))


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA"])
def test_converts_other_modes_to_rgb_as_pillow_does(mode):
    image = PIL.Image.fromarray(make_image(0)).convert(mode)
    np.testing.assert_array_equal(decode_image(encode_with_pillow(image, "PNG"), "face"), image.convert("RGB"))


def test_ignores_exif_progressive_coding_and_trailing_bytes():
    image = PIL.Image.fromarray(make_image(0))
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 6
    plain = encode_with_pillow(image, "JPEG")
    padded_marker = plain[:2] + b"\xff" + plain[2:]
    rotated = encode_with_pillow(image, "JPEG", exif=exif)
    progressive = encode_with_pillow(image, "JPEG", progressive=True)
    for data in (rotated, progressive, plain + b"\0", padded_marker):
        np.testing.assert_array_equal(decode_image(data, "face"), decode_image(plain, "face"))


@pytest.mark.parametrize("extension", [".png", ".tif", ".ppm"])
def test_decodes_full_range_16_bit_image(extension):
    data = encode_image(make_image(0).astype(np.uint16) * 257, extension)
    np.testing.assert_array_equal(decode_image(data, "face"), make_image(0))


@pytest.mark.parametrize("extension", [".png", ".tif", ".pgm"])
def test_decodes_full_range_16_bit_grey_image(extension):
    grey = make_image(0)[..., :1]
    data = encode_image(grey.astype(np.uint16) * 257, extension)
    np.testing.assert_array_equal(decode_image(data, "face"), grey.repeat(3, axis=2))


@pytest.mark.parametrize("extension", [".png", ".tif", ".ppm"])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14])
def test_reports_low_bit_depth_in_16_bit_image(extension, bit_depth):
    data = encode_image(make_image(0).astype(np.uint16) << (bit_depth - 8), extension)
    with pytest.raises(DArFaceError, match=f"face: .*received {bit_depth}-bit data in a 16-bit image"):
        decode_image(data, "face")


def test_rejects_floating_point_image():
    data = cv2.imencode(".tif", np.ones((8, 8, 3), np.float32))[1].tobytes()
    with pytest.raises(DArFaceError, match="face: expected"):
        decode_image(data, "face")


@pytest.mark.parametrize("height, width", [(224, 224), (56, 56), (224, 56)])
def test_resizes_other_sizes(height, width):
    data = encode_with_pillow(PIL.Image.fromarray(make_image(0)).resize((width, height), PIL.Image.NEAREST), "PNG")
    assert decode_image(data, "face", None).shape == (height, width, 3)
    np.testing.assert_array_equal(decode_image(data, "face")[14::28, 14::28], make_image(0)[14::28, 14::28])


@pytest.mark.parametrize("data", [b"", b"<html>", JPEG[:3], JPEG[:-300], encode_image(make_image(0))[:-200]], ids=len)
def test_reports_damaged_data_by_name(data):
    with pytest.raises(DArFaceError, match=r"anna/1\.jpg: expected a JPEG"):
        decode_image(data, "anna/1.jpg")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8193, 12_000, 30_000])
def test_rejects_oversized_image_from_header(side):
    start = JPEG.index(b"\xff\xc0") + 5
    for data in (JPEG[:start] + struct.pack(">HH", side, side) + JPEG[start + 4 :], b"P6 %d %d 255\n" % (side, side)):
        with pytest.raises(DArFaceError, match="at most 67,108,864 pixels"):
            decode_image(data, "face")


@given(st.sampled_from([b"", b"\xff\xd8", b"\xff\xd8\xff\xe0", b"\x89PNG\r\n\x1a\n"]), st.binary(max_size=60))
def test_rejects_random_bytes(start, noise):
    with pytest.raises(DArFaceError):
        decode_image(start + noise + b"\xff\xd9", "noise")


def test_writes_and_reads_non_ascii_path(tmp_path):
    path = tmp_path / "new directory" / "Zoë é.PNG"
    write_image(path, make_image(1))
    np.testing.assert_array_equal(PIL.Image.open(path), make_image(1))
    np.testing.assert_array_equal(read_image(path), make_image(1))


def test_reports_invalid_paths_and_arrays(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    for call, message in [
        (lambda: read_image(tmp_path / "none.jpg"), "No such file"),
        (lambda: read_image(tmp_path / "pipe.jpg"), "pipe"),
        (lambda: write_image(tmp_path / "sheet.txt", make_image(0)), "image extension"),
        (lambda: write_image(tmp_path / "pipe.jpg" / "a.png", make_image(0)), "writable"),
        (lambda: write_image(tmp_path / "a.png", make_image(0) / 255), "uint8"),
        (lambda: to_model_input(torch.zeros(1, 3, 8, 8, dtype=torch.uint8)), r"\(N, H, W, 3\)"),
    ]:
        with pytest.raises(DArFaceError, match=message):
            call()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_normalises_every_byte_as_torchvision_does(device):
    images = torch.arange(768).remainder(256).to(torch.uint8).reshape(2, 8, 16, 3)
    result = to_model_input(images.to(device))
    assert result.is_contiguous()
    assert torch.equal(result.cpu(), images.permute(0, 3, 1, 2).float().div(255).sub(0.5).div(0.5))
    assert np.array_equal(to_model_array(images.numpy()), result.cpu().numpy())
