"""Tracks outlive their video, and the user's corrections outlive a second run."""

import shutil
import zipfile
from pathlib import Path

import pytest

from darface_plugin.alignment import tracking
from darface_plugin.alignment.manifest import read_manifest
from darface_plugin.evaluation.track_set import TrackSet
from tests.alignment.fakes import (
    list_image_names,
    make_distinct_frames,
    make_frame,
    read_images,
    read_tree,
    write_video,
)

FRAME_COUNT = 4


@pytest.fixture
def source(tmp_path):
    return write_video(tmp_path / "videos" / "monday.mkv", make_distinct_frames(FRAME_COUNT)).parent


@pytest.fixture
def out(align_video, source, tmp_path):
    align_video(source, tmp_path / "tracks")
    return tmp_path / "tracks"


def list_tracks(out):
    return sorted({name.rpartition("/")[0] for name in list_image_names(out)})


@pytest.mark.parametrize(
    "name, new_tracks",
    [
        ("tuesday.mkv", ["tuesday/track_0001", "tuesday/track_0002"]),
        ("monday.mkv", ["monday/track_0003", "monday/track_0004"]),
        ("monday.avi", ["monday/track_0003", "monday/track_0004"]),
    ],
)
def test_tracks_outlive_their_video_until_prune(align_video, source, out, name, new_tracks):
    old_images = read_images(out)
    (source / "monday.mkv").unlink()
    write_video(source / name, make_distinct_frames(FRAME_COUNT, green=160))
    for _ in range(2):
        assert "kept although their file is gone: 8. --prune" in align_video(source, out)
        assert old_images.items() < read_images(out).items()
        assert list_tracks(out) == ["monday/track_0001", "monday/track_0002", *new_tracks]
    assert TrackSet.from_folder(out).concurrent_tracks.tolist() == [[0, 1], [2, 3]]
    assert "--prune deleted: 8" in align_video(source, out, "--prune")
    assert list_tracks(out) == new_tracks and not (out / ".replaced").exists()
    assert {row.source_file for row in read_manifest(out)} == {name}


def test_prune_keeps_tracks_of_unreadable_video_and_of_other_source(align_video, source, out, tmp_path):
    align_video(write_video(tmp_path / "other" / "cam.mkv", make_distinct_frames(2, green=150)), out)
    expected_images = read_images(out)
    shutil.rmtree(tmp_path / "other")
    (source / "monday.mkv").unlink()
    (source / "monday.mkv").symlink_to("unmounted.mkv")
    write_video(source / "empty.mkv", [make_frame()])
    align_video(source, out, "--prune")
    assert read_images(out) == expected_images


def test_renamed_video_has_its_tracks_once(align_video, source, out, tmp_path):
    (source / "monday.mkv").rename(source / "monday.1.mkv")
    write_video(source / "monday.mkv", make_distinct_frames(FRAME_COUNT, green=160))
    align_video(source, out)
    align_video(source, tmp_path / "fresh")
    assert read_tree(out) == read_tree(tmp_path / "fresh")


def test_changed_option_moves_aside_only_faces_that_it_does_not_rebuild(align_video, source, out):
    old_images = read_images(out)
    assert ".replaced: 4." in align_video(source, out, "--frames-per-track", 2)
    assert len(read_images(out)) == 4 and read_images(out) | read_images(out / ".replaced") == old_images


@pytest.mark.parametrize("change", ["none", "option", "prune", "rename", "move source"])
def test_deleted_track_and_moved_face_stay(align_video, source, out, change):
    (out / "monday" / "track_0001" / "frame_000003.png").rename(out / "monday" / "track_0002" / "moved.png")
    shutil.rmtree(out / "monday" / "track_0001")
    expected_images = read_images(out)
    if change == "rename":
        (source / "monday.mkv").rename(source / "renamed.mkv")
    if change == "move source":
        source = source.rename(source.with_name("archive"))
    options = {"option": ["--frames-per-track", 2], "prune": ["--prune"]}.get(change, [])
    for _ in range(2):
        output = align_video(source, out, *options)
        assert read_images(out) == expected_images
        assert "not written again: 4" in output and "is gone" not in output
    assert TrackSet.from_folder(out).labels.tolist() == [0] * 5


def test_video_that_has_grown_has_its_tracks_once(align_video, source, out, tmp_path):
    write_video(source / "monday.mkv", make_distinct_frames(2 * FRAME_COUNT))
    align_video(source, out)
    align_video(source, tmp_path / "fresh")
    assert read_tree(out) == read_tree(tmp_path / "fresh")


def test_corrected_video_that_has_grown_is_continued(align_video, source, out):
    shutil.rmtree(out / "monday" / "track_0002")
    write_video(source / "monday.mkv", make_distinct_frames(2 * FRAME_COUNT))
    for options in ((), ("--prune",)):
        align_video(source, out, *options)
        assert list_tracks(out) == ["monday/track_0001", "monday/track_0003", "monday/track_0004"]
        *face_rows, last_row = read_manifest(out)
        assert sorted(row.frame_index for row in face_rows) == sorted([*range(2 * FRAME_COUNT)] * 2)
        assert last_row.status == "end_of_video" and {row.content_hash for row in face_rows} == {last_row.content_hash}


@pytest.mark.parametrize("checkpoint_frame_count", [10, 300])
def test_track_deleted_from_interrupted_video_stays_deleted(
    align_video, session, tmp_path, monkeypatch, checkpoint_frame_count
):
    monkeypatch.setattr(tracking, "MIN_CHECKPOINT_FRAME_COUNT", checkpoint_frame_count)
    frames = make_distinct_frames(3) + [make_frame()] * 80 + make_distinct_frames(3, green=160)
    video = write_video(tmp_path / "cam.mkv", frames)
    session.max_call_count = 160
    with pytest.raises(AssertionError):  # The exit code of Ctrl-C.
        align_video(video, tmp_path / "out")
    shutil.rmtree(tmp_path / "out" / "cam" / "track_0001")
    session.max_call_count = 10_000
    align_video(video, tmp_path / "out")
    assert list_tracks(tmp_path / "out") == ["cam/track_0002", "cam/track_0003", "cam/track_0004"]


@pytest.mark.parametrize("is_source_moved", [False, True])
def test_takes_over_output_of_release_0_3_2(align_video, tmp_path, is_source_moved):
    """The archive holds a source, and what that release wrote for it with the fake detector."""
    pytest.importorskip("av")
    with zipfile.ZipFile(Path(__file__).with_name("output_0.3.2.zip")) as archive:
        archive.extractall(tmp_path)
    source = tmp_path / "source"
    out = tmp_path / "out"
    if not is_source_moved:
        manifest = (out / "_manifest.csv").read_bytes()
        (out / "_manifest.csv").write_bytes(manifest.replace(b"/source,", bytes(source.resolve()) + b","))
    (out / "ada" / "2.png").rename(out / "bob" / "2.png")
    shutil.rmtree(out / "tuesday" / "track_0002")
    old_images = read_images(out)
    old_rows = read_manifest(out)
    align_video(source, out, "--frames-per-track", 2)
    assert list_image_names(out) == list(old_images)
    assert set(old_images.values()) <= set(read_tree(out).values())  # Another OpenCV encodes other bytes.
    assert [row[1:10] for row in read_manifest(out)] == [row[1:10] for row in old_rows]
    assert len(TrackSet.from_folder(out)) == 6
