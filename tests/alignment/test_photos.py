"""`darface align` on photos."""

import subprocess
import sys

import cv2
import numpy as np
import PIL.ExifTags
import PIL.Image
import pytest

from darface_plugin.alignment.manifest import read_manifest
from darface_plugin.data import list_images, read_image, write_image
from darface_plugin.errors import DArFaceError
from tests.alignment.fakes import list_image_names, make_face, make_photo, shows_face


@pytest.fixture
def photos(tmp_path):
    directory = tmp_path / "photos"
    images = {
        "a/crop.png": make_face(14),
        "a/crop.bmp": make_face(60),
        "a/x/large.jpg": make_photo(3000, 4000, 100, 300),
        "b/empty.jpg": make_photo(300, 400),
        "tiny.png": make_photo(1080, 1920, 14),
    }
    for name, image in images.items():
        write_image(directory / name, image)
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 6
    PIL.Image.fromarray(np.rot90(make_photo(900, 1200, 400))).save(directory / "b" / "exif.jpg", exif=exif)
    (directory / "b" / "broken.jpg").write_bytes(b"")
    return directory


def test_aligns_faces_of_any_size_and_lists_failures(run_align, session, photos, tmp_path):
    out = tmp_path / "faces"
    output = run_align(photos, out)
    assert "5 of 7 photos" in output and "Device: cpu" in output
    assert list_image_names(out) == ["a/crop.bmp.png", "a/crop.png.png", "a/x/large.png", "b/exif.png", "tiny.png"]
    assert all(shows_face(path) for path in list_images(out))
    failure_list = (out / "_no_face.txt").read_text()
    assert "b/empty.jpg\tno face found" in failure_list and "b/broken.jpg\texpected" in failure_list
    assert read_image(out / "_contact_sheet.jpg", None).shape == (116, 5 * 116, 3)

    session.call_count = 0
    assert "5 of 7 photos" in run_align(photos, out)
    assert session.call_count == 1  # The check of the detector's outputs.
    assert "5 of 7 photos" in run_align(photos, out, "--keep-all")
    assert "b/empty.png" in list_image_names(out)
    assert (out / "_no_face.txt").read_text() == failure_list


def test_lists_photos_with_several_faces_or_writes_all_faces(run_align, tmp_path):
    write_image(tmp_path / "in" / "group.png", make_photo(600, 1000, 60, 300, 10))
    write_image(tmp_path / "in" / "single.png", make_photo(300, 400, 100))
    out = tmp_path / "out"
    assert "Photos with several faces: 1." in run_align(tmp_path / "in", out)
    assert (out / "_multiple_faces.txt").read_text() == "group.png\t2\n"
    main_row, other_row, _ = read_manifest(out)
    assert (main_row.status, main_row.output_file) == ("aligned", "group.png")
    assert (other_row.status, other_row.output_file) == ("skipped", None)
    assert main_row.box == pytest.approx((190, 120, 490, 420), abs=8)

    run_align(tmp_path / "in", out, "--all-faces")
    assert list_image_names(out) == ["group_face01.png", "group_face02.png", "group_face03.png", "single_face01.png"]
    assert [row.box_width for row in read_manifest(out)] == pytest.approx([300, 60, 10, 100], abs=8)
    assert not (out / "_multiple_faces.txt").exists()


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_aligns_rotated_photo_upright(run_align, tmp_path, quarter_turns):
    photo = np.ascontiguousarray(np.rot90(make_photo(300, 400, 100), quarter_turns))
    write_image(tmp_path / "in" / "1.png", photo)
    run_align(tmp_path / "in", tmp_path / "out")
    assert shows_face(tmp_path / "out" / "1.png")
    left, top, width, height = cv2.boundingRect(photo[..., 1].copy())
    assert read_manifest(tmp_path / "out")[0].box == pytest.approx((left, top, left + width, top + height), abs=4)


def test_names_bit_depth_unsupported_formats_and_ignored_files(run_align, tmp_path):
    write_image(tmp_path / "in" / "good.png", make_face(60))
    cv2.imwrite(str(tmp_path / "in" / "sensor.png"), make_face(60).astype(np.uint16) * 4)
    (tmp_path / "in" / "phone.heic").touch()
    (tmp_path / "in" / "notes.txt").touch()
    output = run_align(tmp_path / "in", tmp_path / "out")
    assert "10-bit data in a 16-bit image" in output
    assert "'phone.heic': an unsupported image format" in output
    assert "Ignored files of other types: 1, such as 'notes.txt'" in output


def test_detection_size_limits_search_for_small_faces(run_align, tmp_path):
    write_image(tmp_path / "in" / "tiny.png", make_photo(1080, 1920, 14))
    with pytest.raises(DArFaceError, match="faces, received none"):
        run_align(tmp_path / "in", tmp_path / "out", "--detection-size", 640)


def test_gives_each_photo_its_own_output_name(run_align, tmp_path):
    greens = {"a.png": 160, "a.bmp": 190, "a.bmp.png": 220, "A.tif": 250}
    for name, green in greens.items():
        write_image(tmp_path / "in" / name, make_face(60, green))
    run_align(tmp_path / "in", tmp_path / "out")
    assert all(shows_face(tmp_path / "out" / f"{name}.png", green) for name, green in greens.items())


def test_imports_neither_torch_nor_insightface():
    code = "import sys, darface_plugin.alignment.pipeline; print({'torch', 'insightface'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize("has_driver", [False, True])
def test_explains_an_unused_gpu(run_align, tmp_path, monkeypatch, has_driver):
    monkeypatch.setattr("darface_plugin.alignment.pipeline.has_nvidia_driver", lambda: has_driver)
    write_image(tmp_path / "in" / "1.png", make_face(60))
    assert ("onnxruntime-gpu" in run_align(tmp_path / "in", tmp_path / "out")) == has_driver
