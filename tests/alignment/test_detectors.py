"""The detector models that are supported, and how the default one is found."""

import io
import urllib.error
import zipfile
from pathlib import Path

import numpy as np
import pytest

from darface_plugin.alignment import scrfd
from darface_plugin.errors import DArFaceError
from tests.alignment.fakes import FakeSession, make_face


def open_fake_detector(monkeypatch, session):
    monkeypatch.setattr(scrfd, "open_session", lambda path: session)
    return scrfd.Scrfd(Path("detector.onnx"))


@pytest.mark.parametrize(
    "session",
    [
        FakeSession(),
        FakeSession(shape=("?", 3, "?", "?"), input_type="tensor(float16)"),
        FakeSession(shape=(1, 3, 160, 224)),
        FakeSession(shape=(4, 3, "?", "?")),
        FakeSession(shape=(4, 3, 320, 320), is_batch_major=False),
    ],
)
def test_finds_each_face_once_with_any_input_format(monkeypatch, session):
    rgb = np.zeros((300, 1400, 3), np.uint8)
    expected_boxes = [(left, left // 6, left + 40, left // 6 + 40) for left in range(10, 1350, 70)]
    for left, top, right, bottom in expected_boxes:
        rgb[top:bottom, left:right] = make_face(40)
    faces = open_fake_detector(monkeypatch, session).detect(rgb[..., ::-1].copy(), 0.5)
    np.testing.assert_allclose(sorted(face.box.tolist() for face in faces), np.array(expected_boxes) - 0.5, atol=0.1)
    assert all(face.score > 0.8 for face in faces)


@pytest.mark.parametrize(
    "session, message",
    [
        (FakeSession(output_count=6), "6 outputs"),
        (FakeSession(input_type="tensor(uint8)"), r"tensor\(uint8\)"),
        (FakeSession(shape=(1, 640, 640, 3)), r"\[1, 640, 640, 3\]"),
        (FakeSession(shape=(1, 3, 100, 100)), "fails on an input"),
        (FakeSession(output_count=15), "an output of shape"),
    ],
)
def test_rejects_unsupported_model_by_name(monkeypatch, session, message):
    with pytest.raises(DArFaceError, match=rf"detector\.onnx: expected an SCRFD detector.*{message}"):
        open_fake_detector(monkeypatch, session)


@pytest.fixture
def responses(tmp_path, monkeypatch):
    """The contents that the mocked downloads return. With none left, a download fails."""
    contents = []

    def open_url(url, timeout):
        if not contents:
            raise urllib.error.URLError("offline")
        return io.BytesIO(contents.pop())

    monkeypatch.setattr(scrfd, "MODELS_DIRECTORY", tmp_path)
    monkeypatch.setattr(scrfd.urllib.request, "urlopen", open_url)
    return contents


def make_archive(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, name)
    return buffer.getvalue()


def test_prefers_default_pack_and_finds_antelopev2(responses, tmp_path):
    for name in (
        "antelopev2/antelopev2/scrfd_10g_bnkps.onnx",
        "antelopev2/scrfd_10g_bnkps.onnx",
        "buffalo_l/det_10g.onnx",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
        assert scrfd.find_default_detector().name == Path(name).name


def test_downloads_whole_default_pack_once(responses, tmp_path):
    responses.append(make_archive("det_10g.onnx", "../w600k_r50.onnx"))
    assert scrfd.find_default_detector() == scrfd.find_default_detector() == tmp_path / "buffalo_l" / "det_10g.onnx"
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["buffalo_l", "det_10g.onnx", "w600k_r50.onnx"]


@pytest.mark.parametrize("contents", [[], [b"<html>"], [make_archive("det_10g.onnx")[:-30]], [make_archive("a.onnx")]])
def test_failed_download_leaves_nothing(responses, tmp_path, contents):
    responses += contents
    with pytest.raises(DArFaceError, match=r"a failed download.*--detector"):
        scrfd.find_default_detector()
    assert list(tmp_path.iterdir()) == []
