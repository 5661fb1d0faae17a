"""`darface align` on videos."""

import itertools
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

from darface_plugin.alignment import tracks
from darface_plugin.alignment.manifest import read_manifest
from darface_plugin.data import list_images
from darface_plugin.errors import DArFaceError
from tests.alignment.fakes import list_image_names, make_frame, read_tree, shows_face, write_video

ADA, BOB = 180, 255


@pytest.fixture
def align_video(run_align):
    """`run_align` with the frames at their own size, which is faster."""
    return lambda *arguments: run_align(*arguments, "--detection-size", 160)


def make_walking_frames(count):
    """Two faces that move in opposite directions."""
    return [make_frame((8 + index % 80, 8, ADA), (120 - index % 80, 56, BOB)) for index in range(count)]


def test_writes_bounded_tracks_and_records_every_detection(run_align, tmp_path):
    video = write_video(tmp_path / "cam1.mkv", make_walking_frames(30))
    out = tmp_path / "tracks"
    assert "Found 60 faces in 1 of 1 videos, and kept 8 of them in 2 tracks" in run_align(
        video, out, "--frames-per-track", 4
    )
    *face_rows, last_row = read_manifest(out)
    assert last_row.status == "end_of_video"
    assert sorted((row.track, row.frame_index) for row in face_rows) == list(itertools.product((1, 2), range(30)))
    assert all(row.timestamp == pytest.approx(row.frame_index / 25) for row in face_rows)
    assert all(row.box_width == pytest.approx(32, abs=1) for row in face_rows)
    for track, green in ((1, ADA), (2, BOB)):
        frame_indices = [row.frame_index for row in face_rows if row.track == track and row.status == "aligned"]
        assert np.diff(frame_indices).min() >= 4 and frame_indices[-1] - frame_indices[0] >= 20
        paths = list_images(out / "cam1" / f"track_{track:04}")
        assert [path.name for path in paths] == [f"frame_{index:06}.png" for index in frame_indices]
        assert all(shows_face(path, green) for path in paths)


def test_uses_timestamps_and_ends_track_at_pause(align_video, tmp_path):
    write_video(tmp_path / "in" / "cam.mkv", make_walking_frames(4), milliseconds=[500, 540, 700, 60_500])
    align_video(tmp_path / "in", tmp_path / "out")
    rows = [row for row in read_manifest(tmp_path / "out") if row.box and row.box[1] < 20]
    assert [(row.track, row.timestamp) for row in rows] == [(1, 0), (1, 0.04), (1, 0.2), (3, 60)]


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_applies_display_rotation(align_video, tmp_path, degrees):
    if not hasattr(pytest.importorskip("av").VideoStream, "set_display_rotation"):
        pytest.skip("this PyAV cannot write a rotation")
    frames = [np.rot90(make_frame((8, 8, BOB)), -degrees // 90)] * 2
    write_video(tmp_path / "phone.mov", frames, codec="png", configure=lambda s: s.set_display_rotation(degrees))
    align_video(tmp_path / "phone.mov", tmp_path / "out")
    assert shows_face(tmp_path / "out" / "phone" / "track_0001" / "frame_000000.png")
    assert read_manifest(tmp_path / "out")[0].box == pytest.approx((8, 8, 40, 40), abs=1)


def test_applies_pixel_aspect_ratio(align_video, tmp_path):
    def set_wide_pixels(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    write_video(tmp_path / "cam.mov", [make_frame((8, 8, BOB))[:, ::2]] * 2, codec="png", configure=set_wide_pixels)
    align_video(tmp_path / "cam.mov", tmp_path / "out")
    assert read_manifest(tmp_path / "out")[0].box == pytest.approx((8, 8, 40, 40), abs=1)


def test_reports_sideways_video_without_rotation(align_video, tmp_path):
    write_video(tmp_path / "cam.mkv", [np.rot90(frame) for frame in make_walking_frames(3)])
    with pytest.raises(DArFaceError, match="received none"):
        align_video(tmp_path / "cam.mkv", tmp_path / "out")
    assert "sideways" in (tmp_path / "out" / "_no_face.txt").read_text()


@pytest.mark.parametrize(
    "name, codec",
    [
        ("cam.mp4", "mpeg4"),
        ("cam.mp4", "libx264"),
        ("cam.avi", "mpeg4"),
        ("cam.ts", "libx264"),
        ("cam.h264", "libx264"),
    ],
)
def test_reads_undamaged_containers_without_error(align_video, tmp_path, name, codec):
    align_video(write_video(tmp_path / name, make_walking_frames(20), codec=codec), tmp_path / "out")
    *face_rows, last_row = read_manifest(tmp_path / "out")
    assert (len(face_rows), last_row.status) == (40, "end_of_video")
    assert max(row.timestamp for row in face_rows) == pytest.approx(19 / 25)


def test_names_damaged_videos_and_finishes_others(align_video, tmp_path):
    source = tmp_path / "in"
    for name in ("truncated.mkv", "truncated.avi", "truncated.mp4"):
        path = write_video(source / name, make_walking_frames(80), codec="mpeg4")
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    (source / "empty.mp4").touch()
    write_video(source / "no_face.mkv", [make_frame()] * 2)
    write_video(source / "whole.mkv", make_walking_frames(3))
    (source / "playlist.mp4").write_text("ffconcat version 1.0\nfile whole.mkv\n")
    output = align_video(source, tmp_path / "out")
    last_statuses = {row.source_file: row.status for row in read_manifest(tmp_path / "out")}
    assert last_statuses.pop("whole.mkv") == "end_of_video"
    assert last_statuses.pop("no_face.mkv") == "no_face"
    assert list(last_statuses.values()) == ["error"] * 5
    assert all(repr(name) in output for name in last_statuses)
    directory_names = {name.split("/")[0] for name in list_image_names(tmp_path / "out")}
    assert directory_names == {"truncated.avi", "truncated.mkv", "whole"}


@pytest.mark.parametrize("has_pauses", [True, False])
def test_resumes_interrupted_video_from_checkpoint(align_video, session, tmp_path, monkeypatch, has_pauses):
    monkeypatch.setattr(tracks, "MIN_CHECKPOINT_FRAME_COUNT", 10)
    monkeypatch.setattr(tracks, "MAX_CHECKPOINT_FRAME_COUNT", 1000 if has_pauses else 25)
    frames = make_walking_frames(15) + [make_frame()] * 10 if has_pauses else make_walking_frames(25)
    video = write_video(tmp_path / "cam.mkv", frames * 8)
    align_video(video, tmp_path / "fresh", "--frames-per-track", 2)
    fresh_call_count = session.call_count

    session.call_count = 0
    session.max_call_count = fresh_call_count * 0.93
    with pytest.raises(AssertionError):  # The exit code of Ctrl-C.
        align_video(video, tmp_path / "out", "--frames-per-track", 2)
    assert {row.status for row in read_manifest(tmp_path / "out")} == {"aligned", "skipped"}
    session.call_count = 0
    align_video(video, tmp_path / "out", "--frames-per-track", 2)
    assert session.call_count < fresh_call_count / 2
    assert read_tree(tmp_path / "out") == read_tree(tmp_path / "fresh")


def test_replaced_video_leaves_no_old_tracks(align_video, tmp_path):
    align_video(write_video(tmp_path / "cam.mkv", make_walking_frames(3)), tmp_path / "out")
    align_video(write_video(tmp_path / "cam.mkv", [make_frame((8, 8, BOB))]), tmp_path / "out")
    assert list_image_names(tmp_path / "out") == ["cam/track_0001/frame_000000.png"]


def test_longer_video_takes_no_more_memory(align_video, tmp_path):
    peak_sizes = {}
    for frame_count in (2, 40, 400):  # The first run imports the modules.
        video = write_video(tmp_path / f"{frame_count}.mkv", [make_frame((8, 8, ADA), (90, 50, BOB))] * frame_count)
        tracemalloc.start()
        try:
            align_video(video, tmp_path / f"out{frame_count}", "--frames-per-track", 4)
            peak_sizes[frame_count] = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    frame_size = make_frame().nbytes
    assert peak_sizes[400] - peak_sizes[40] < 360 * frame_size / 4
