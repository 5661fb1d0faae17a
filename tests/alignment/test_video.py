"""`darface align` on videos."""

import itertools
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

from darface_plugin.alignment import tracking
from darface_plugin.alignment.manifest import read_manifest
from darface_plugin.alignment.video import open_video
from darface_plugin.data import list_images
from darface_plugin.errors import DArFaceError
from tests.alignment.fakes import list_image_names, make_frame, read_tree, shows_face, write_video

ADA, BOB = 180, 255


def make_walking_frames(count):
    """Two faces that move in opposite directions."""
    return [make_frame((8 + index % 80, 8, ADA), (120 - index % 80, 56, BOB)) for index in range(count)]


def set_wide_pixels(stream):
    stream.codec_context.sample_aspect_ratio = Fraction(2)


def get_last_rows(out):
    return {row.source_file: row for row in read_manifest(out)}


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


@pytest.mark.parametrize(
    "degrees, flip", [(90, None), (180, None), (-90, None), (0, "hflip"), (0, "vflip"), (90, "hflip"), (90, "vflip")]
)
def test_applies_display_rotation_and_mirror(align_video, tmp_path, degrees, flip):
    if not hasattr(pytest.importorskip("av").VideoStream, "set_display_rotation"):
        pytest.skip("this PyAV cannot write a rotation")

    def set_display_matrix(stream):
        stream.set_display_rotation(degrees, hflip=flip == "hflip", vflip=flip == "vflip")

    flipped = np.flip(make_frame((8, 8, BOB)), {"hflip": 1, "vflip": 0, None: ()}[flip])
    write_video(
        tmp_path / "phone.mov", [np.rot90(flipped, -degrees // 90)] * 2, codec="png", configure=set_display_matrix
    )
    align_video(tmp_path / "phone.mov", tmp_path / "out")
    assert shows_face(tmp_path / "out" / "phone" / "track_0001" / "frame_000000.png")
    assert read_manifest(tmp_path / "out")[0].box == pytest.approx((8, 8, 40, 40), abs=1)


def test_applies_pixel_aspect_ratio(align_video, tmp_path):
    write_video(tmp_path / "cam.mov", [make_frame((8, 8, BOB))[:, ::2]] * 2, codec="png", configure=set_wide_pixels)
    align_video(tmp_path / "cam.mov", tmp_path / "out")
    assert read_manifest(tmp_path / "out")[0].box == pytest.approx((8, 8, 40, 40), abs=1)


@pytest.mark.parametrize("step", [1, -1])
def test_follows_pixel_aspect_ratio_that_changes_in_mid_stream(align_video, tmp_path, step):
    frames = [make_frame((8, 8, BOB))] * 10
    square = write_video(tmp_path / "square.h264", frames, codec="libx264")
    narrow_frames = [frame[:, ::2] for frame in frames]
    wide = write_video(tmp_path / "wide.h264", narrow_frames, codec="libx264", configure=set_wide_pixels)
    (tmp_path / "cam.h264").write_bytes(b"".join(path.read_bytes() for path in [square, wide][::step]))
    align_video(tmp_path / "cam.h264", tmp_path / "out")
    assert [row.box_width for row in read_manifest(tmp_path / "out")[:-1]] == pytest.approx([32] * 20, abs=1)


def test_aspect_ratio_option_stretches_only_frames_of_another_shape(align_video, tmp_path):
    frame = make_frame((8, 8, BOB))[:90]
    write_video(tmp_path / "in" / "full.mkv", [frame])
    write_video(tmp_path / "in" / "half.mkv", [frame[:, ::2]])
    assert align_video(tmp_path / "in", tmp_path / "out").count("pass --aspect-ratio 16:9") == 1
    assert "pass --aspect-ratio" not in align_video(tmp_path / "in", tmp_path / "out", "--aspect-ratio", "16:9")
    boxes = [row.box for row in read_manifest(tmp_path / "out") if row.box]
    assert boxes == [pytest.approx((8, 8, 40, 40), abs=1)] * 2


@pytest.mark.parametrize("text", ["wide", "16:0", "0", "nan", "1:9"])
def test_rejects_invalid_aspect_ratio(align_video, tmp_path, text):
    with pytest.raises(DArFaceError, match="--aspect-ratio: expected WIDTH:HEIGHT"):
        align_video(tmp_path / "in", tmp_path / "out", "--aspect-ratio", text)


@pytest.mark.parametrize("name, codec", [("cam.h264", "libx264"), ("cam.h265", "libx265")])
def test_times_raw_stream_at_its_stated_rate(align_video, tmp_path, name, codec):
    align_video(write_video(tmp_path / name, make_walking_frames(10), codec=codec, rate=10), tmp_path / "out")
    assert max(row.timestamp for row in read_manifest(tmp_path / "out")[:-1]) == pytest.approx(0.9)


@pytest.mark.parametrize("color_range", ["tv", "pc"])
def test_converts_ycgco_frames(tmp_path, color_range):
    av = pytest.importorskip("av")
    red, green, blue = 200, 140, 100
    black_level, scale = (16, 219 / 255) if color_range == "tv" else (0, 1)
    ycgco = np.array([red + 2 * green + blue, 2 * green - red - blue, 2 * red - 2 * blue]) / 4
    planes = np.tile((ycgco * scale + [black_level, 128, 128]).round().astype(np.uint8)[:, None, None], (1, 32, 32))
    with av.open(str(tmp_path / "cam.mp4"), "w") as container:
        parameters = f"colormatrix=YCgCo:qp=0:fullrange={'on' if color_range == 'pc' else 'off'}"
        stream = container.add_stream("libx264", options={"x264-params": parameters})
        stream.codec_context.width = stream.codec_context.height = 32
        stream.codec_context.pix_fmt = "yuv444p"
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv444p")) + stream.encode())
    with open_video(tmp_path / "cam.mp4") as video:
        assert next(video.iterate_frames()).bgr[9, 9].tolist() == pytest.approx([blue, green, red], abs=2)


def test_video_with_unusual_colour_matrix_does_not_stop_the_run(align_video, tmp_path):
    for name in ("ICtCp", "YCgCo", "bt709"):
        options = {"x264-params": f"colormatrix={name}"}
        write_video(tmp_path / "in" / f"{name}.mp4", make_walking_frames(3), codec="libx264", options=options)
    align_video(tmp_path / "in", tmp_path / "out")
    rows = get_last_rows(tmp_path / "out")
    assert rows["bt709.mp4"].status == "end_of_video" and rows["YCgCo.mp4"].status != "error"
    assert rows["ICtCp.mp4"].status == "end_of_video" or "colour matrix 14" in rows["ICtCp.mp4"].message


def test_wmv_with_longer_audio_is_intact(align_video, tmp_path):
    av = pytest.importorskip("av")
    with av.open(str(tmp_path / "cam.wmv"), "w") as container:
        video = container.add_stream("wmv2", rate=25)
        video.codec_context.height, video.codec_context.width = make_frame().shape[:2]
        audio = container.add_stream("wmav2", rate=44_100, layout="mono")
        audio.codec_context.bit_rate = 64_000
        for rgb in make_walking_frames(5):
            container.mux(video.encode(av.VideoFrame.from_ndarray(rgb, format="rgb24")))
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 3 * 44_100), np.float32), format="fltp", layout="mono")
        samples.sample_rate = 44_100
        samples.pts = 0
        container.mux(video.encode() + audio.encode(samples) + audio.encode())
    align_video(tmp_path / "cam.wmv", tmp_path / "out")
    assert read_manifest(tmp_path / "out")[-1].status == "end_of_video"


def test_reads_video_with_tag_that_is_not_utf8(align_video, tmp_path):
    path = tmp_path / "cam.avi"
    write_video(path, make_walking_frames(3), codec="mpeg4", configure=lambda s: s.metadata.update(title="cafe!"))
    assert b"cafe!" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"cafe!", b"caf\xe9!"))
    align_video(path, tmp_path / "out")
    assert read_manifest(tmp_path / "out")[-1].status == "end_of_video"


def test_tells_videos_that_are_being_written_from_damaged_ones(align_video, tmp_path):
    source = tmp_path / "in"
    mp4 = write_video(source / "recording.mp4", make_walking_frames(40), codec="libx264").read_bytes()
    mkv = write_video(source / "recording.mkv", make_walking_frames(40)).read_bytes()
    (source / "recording.mp4").write_bytes(mp4[: mp4.index(b"moov") - 4])
    (source / "recording.mkv").write_bytes(mkv[: len(mkv) // 2])
    damage_offset = mp4.index(b"moov") - 300
    (source / "damaged.mp4").write_bytes(mp4[:damage_offset] + b"\xff" * 40 + mp4[damage_offset + 40 :])
    output = align_video(source, tmp_path / "out")
    rows = get_last_rows(tmp_path / "out")
    assert "an MP4 without the index" in rows["recording.mp4"].message
    assert rows["damaged.mp4"].message.startswith("a damaged video")
    assert output.count("If it is still being written") == 2 and output.count("damaged video") == 1
    assert "Replace or remove" not in output

    (source / "recording.mp4").write_bytes(mp4)
    align_video(source, tmp_path / "out")
    assert get_last_rows(tmp_path / "out")["recording.mp4"].status == "end_of_video"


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
    monkeypatch.setattr(tracking, "MIN_CHECKPOINT_FRAME_COUNT", 10)
    monkeypatch.setattr(tracking, "MAX_CHECKPOINT_FRAME_COUNT", 1000 if has_pauses else 25)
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
