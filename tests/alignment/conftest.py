import pytest

from darface_plugin.alignment import scrfd
from tests.alignment.fakes import FakeSession
from tests.support import run_darface


@pytest.fixture
def session(monkeypatch):
    """The fake session that every detector of the test uses."""
    fake_session = FakeSession()
    monkeypatch.setattr(scrfd, "open_session", lambda path: fake_session)
    return fake_session


@pytest.fixture
def run_align(session, tmp_path_factory):
    """A function that runs `darface align` with the fake detector, and returns its output."""
    detector_path = tmp_path_factory.mktemp("models") / "det_fake.onnx"
    detector_path.write_bytes(b"fake")
    return lambda *arguments: run_darface("align", "--detector", detector_path, *arguments)


@pytest.fixture
def align_video(run_align):
    """`run_align` with the frames at their own size, which is faster."""
    return lambda *arguments: run_align(*arguments, "--detection-size", 160)
