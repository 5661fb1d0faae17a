"""The tracks protocol."""

import shutil
import tracemalloc

import numpy as np
import pytest

from darface_plugin.alignment.manifest import MANIFEST_NAME, ManifestRow, Status, encode_rows
from darface_plugin.errors import DArFaceError
from darface_plugin.evaluation.acquisition import find_acquisition_failures
from darface_plugin.evaluation.track_set import TrackSet
from darface_plugin.evaluation.tracks import evaluate_tracks
from tests.evaluation import sets

LABELS, IMAGES = sets.draw_faces(people=8, images_per_identity=6)
# Two groups of four concurrent tracks. Tracks 0 and 1 share only frames in which one of their faces was not written.
START_FRAMES = np.array([0, 1, 3, 6, 100, 100, 103, 106])
WIDTHS = np.resize([12, 14, 15, 20, 24, 31], len(LABELS))
IS_IMPOSTOR = (LABELS[:, None] < LABELS) & (LABELS[:, None] // 4 == LABELS // 4)


@pytest.fixture
def frame_indices(tmp_path):
    return sets.write_tracks(tmp_path, LABELS, IMAGES, START_FRAMES, WIDTHS)


def evaluate_directory(directory, fuse=False):
    return evaluate_tracks(sets.embed_cell_means, TrackSet.from_folder(directory), model="m", fuse=fuse)


def test_metrics_match_brute_force_for_each_face_size(tmp_path, frame_indices):
    report = evaluate_directory(tmp_path)

    vectors = sets.compute_reference_vectors(IMAGES)
    scores = sets.compute_cosines(vectors, vectors)
    is_genuine = (LABELS[:, None] == LABELS) & (frame_indices - frame_indices[:, None] >= sets.FRAME_RATE / 2)
    pair_widths = np.minimum.outer(WIDTHS, WIDTHS)
    expected = {}
    for condition, is_in_range in {"all": True, "under 16px": pair_widths < 16, "16-32px": pair_widths >= 16}.items():
        genuine_scores = scores[is_genuine & is_in_range]
        impostor_scores = scores[IS_IMPOSTOR & is_in_range]
        for far in ("1e-1", "1e-2"):
            expected[condition, f"tar@far={far}"] = sets.compute_tar_percent(
                genuine_scores, impostor_scores, float(far)
            )
    assert sets.get_figures(report) == pytest.approx(expected)
    assert np.mean(scores[IS_IMPOSTOR] >= report.rows[0]["threshold"]) == pytest.approx(0.1, abs=0.003)
    assert "80 genuine pairs, and 432 impostor pairs from 12 pairs of tracks" in report.notes[1]
    assert "overstate accuracy" in report.notes[-1]
    assert [curve.subject.condition for curve in report.curves] == ["all", "under 16px", "16-32px"]


def test_fuse_compares_the_pooled_halves_of_tracks(tmp_path, frame_indices):
    report = evaluate_directory(tmp_path, fuse=True)

    vectors = sets.compute_reference_vectors(IMAGES).reshape(8, 6, -1)
    # Faces are 0.3 s apart, so the two at the middle of each track fall into the gap.
    halves = np.stack([vectors[:, :2].sum(1), vectors[:, 4:].sum(1)], axis=1).reshape(16, -1)
    scores = sets.compute_cosines(halves, halves)
    impostor_scores = scores[IS_IMPOSTOR[::3, ::3]]
    expected = sets.compute_tar_percent(scores.diagonal(1)[::2], impostor_scores, 0.1)
    assert sets.get_figures(report)["all, fused", "tar@far=1e-1"] == pytest.approx(expected)
    assert np.count_nonzero(impostor_scores >= report.rows[0]["threshold"]) == 4


def test_far_is_limited_by_the_number_of_track_pairs(tmp_path):
    labels, images = sets.draw_faces(people=3, images_per_identity=20)
    sets.write_tracks(tmp_path, labels, images, [0, 0, 0], np.full(60, 40))
    report = evaluate_directory(tmp_path)
    assert "1,200 impostor pairs from 3 pairs of tracks" in report.notes[1]
    assert {row["metric"] for row in report.rows} == {"tar@far=1e-1", "tar@far=1e-2"}


def test_tracks_of_different_videos_are_never_impostors(tmp_path, frame_indices):
    expected = evaluate_directory(tmp_path).rows
    sets.write_tracks(tmp_path, LABELS, IMAGES, START_FRAMES, WIDTHS, "cam2", "b2")
    assert len(TrackSet.from_folder(tmp_path).concurrent_tracks) == 24
    assert evaluate_directory(tmp_path / "cam2").rows == expected


def test_copy_of_a_video_is_excluded(tmp_path, frame_indices):
    expected = evaluate_directory(tmp_path).rows
    sets.write_tracks(tmp_path, LABELS, IMAGES, START_FRAMES, WIDTHS, "copy")
    report = evaluate_directory(tmp_path)
    assert report.rows == expected
    assert "copy.mp4" in report.notes[1]


def test_deleted_track_is_named_and_equals_deselecting_it(tmp_path, frame_indices):
    subset = TrackSet.from_folder(tmp_path).select_tracks(np.arange(8) != 2)
    shutil.rmtree(tmp_path / "cam1" / "track_0003")
    report = evaluate_directory(tmp_path)
    assert report.rows == evaluate_tracks(sets.embed_cell_means, subset, model="m").rows
    assert "42 faces in 7 tracks" in report.notes[0]
    assert "cam1/track_0003" in report.notes[1]


def get_groups(tracks):
    """Return the set of the image contents of each track."""
    contents = np.array([path.read_bytes().hex() for path in tracks.paths], object)
    return {frozenset(contents[tracks.labels == label]) for label in range(len(tracks.keys))}


def read_directory_groups(root):
    return {frozenset(path.read_bytes().hex() for path in directory.iterdir()) for directory in root.glob("*/track_*")}


@pytest.mark.parametrize("new_name", ["cam1/ada", "entrance/ada/visit"])
def test_renamed_track_gives_the_same_result(tmp_path, frame_indices, new_name):
    expected = evaluate_directory(tmp_path).rows
    (tmp_path / new_name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "cam1" / "track_0003").rename(tmp_path / new_name)
    assert evaluate_directory(tmp_path).rows == expected
    assert len(TrackSet.from_folder(tmp_path / new_name)) == 6


def test_faces_swapped_under_the_same_name_belong_to_their_new_tracks(tmp_path, frame_indices):
    first, second = (tmp_path / "cam1" / f"track_000{track}" / "frame_000115.png" for track in (5, 6))
    first.rename(tmp_path / "temporary")
    second.rename(first)
    (tmp_path / "temporary").rename(second)
    tracks = TrackSet.from_folder(tmp_path)
    assert get_groups(tracks) == read_directory_groups(tmp_path)
    assert tracks.paths[29] == second and tracks.labels[29] == 5
    assert "2 faces were moved" in tracks.notes[0]


def test_merged_tracks_are_one_track_and_no_impostor_pair(tmp_path, frame_indices):
    for path in (tmp_path / "cam1" / "track_0002").iterdir():
        path.rename(tmp_path / "cam1" / "track_0001" / path.name)
    tracks = TrackSet.from_folder(tmp_path)
    assert np.bincount(tracks.labels).tolist() == [12] + [6] * 6
    assert tracks.concurrent_tracks[:3].tolist() == [[0, 1], [0, 2], [1, 2]] and len(tracks.concurrent_tracks) == 9


@pytest.mark.parametrize("is_deleted", [False, True])
def test_removed_part_of_a_track_gives_it_no_impostors(tmp_path, is_deleted):
    sets.write_tracks(tmp_path, LABELS[:12], IMAGES[:12], [0, 12], WIDTHS)
    (tmp_path / "cam1" / "other").mkdir()
    for path in sorted((tmp_path / "cam1" / "track_0001").iterdir())[3:]:
        path.rename(tmp_path / "cam1" / "other" / path.name)
    if is_deleted:
        shutil.rmtree(tmp_path / "cam1" / "other")
    tracks = TrackSet.from_folder(tmp_path)
    names = {label: path.parent.name for label, path in zip(tracks.labels, tracks.paths)}
    pairs = [[names[label] for label in pair] for pair in tracks.concurrent_tracks]
    assert pairs == ([] if is_deleted else [["other", "track_0002"]])


def test_edited_face_counts_and_copied_or_replaced_faces_do_not(tmp_path, frame_indices):
    expected_paths = TrackSet.from_folder(tmp_path).paths
    shutil.copytree(tmp_path / "cam1" / "track_0001", tmp_path / "cam1" / "copy")
    expected_paths[-1].write_bytes(expected_paths[-1].read_bytes() + b"edited")
    (tmp_path / ".replaced").mkdir()
    (tmp_path / "cam1" / "track_0002").rename(tmp_path / ".replaced" / "track_0002")
    assert TrackSet.from_folder(tmp_path).paths == expected_paths[:6] + expected_paths[12:]


def test_copy_of_a_video_does_not_restore_a_deleted_track(tmp_path, frame_indices):
    sets.write_tracks(tmp_path, LABELS, IMAGES, START_FRAMES, WIDTHS, "copy")
    shutil.rmtree(tmp_path / "copy" / "track_0003")
    assert len(TrackSet.from_folder(tmp_path)) == 42


def test_skipped_detections_take_little_memory(tmp_path, frame_indices):
    row_count = 10_000
    row = ManifestRow("/videos", "cam1.mp4", "a1", timestamp=0, track=1, box=(5, 5, 9, 9), status=Status.SKIPPED)
    with (tmp_path / MANIFEST_NAME).open("ab") as file:
        file.write(encode_rows(row._replace(frame_index=1000 + index) for index in range(row_count)))
    np.unique([[0]], axis=0)  # NumPy imports a module on the first call.
    tracemalloc.start()
    try:
        TrackSet.from_folder(tmp_path)
        peak_size = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_size < 250 * row_count  # A ManifestRow takes over 600 bytes.


def test_tracks_that_never_share_a_frame_are_refused(tmp_path):
    sets.write_tracks(tmp_path, LABELS, IMAGES, 100 * np.arange(8), WIDTHS)
    with pytest.raises(DArFaceError, match="two tracks that share a frame"):
        evaluate_directory(tmp_path)


def test_tracks_of_only_adjacent_frames_are_refused(tmp_path):
    sets.write_tracks(tmp_path, np.arange(8) // 2, IMAGES[:8], START_FRAMES, WIDTHS)
    with pytest.raises(DArFaceError, match=r"at least 0\.5 s apart"):
        evaluate_directory(tmp_path)


@pytest.mark.parametrize("is_foreign_file", [False, True])
def test_unrelated_manifest_in_a_parent_directory_is_ignored(tmp_path, frame_indices, is_foreign_file):
    if is_foreign_file:
        (tmp_path / "_manifest.csv").write_text("name,licence\n")
    directory = sets.write_identities(tmp_path / "people", LABELS, IMAGES // 2)
    assert find_acquisition_failures(directory) == []
    with pytest.raises(DArFaceError, match="no manifest"):
        TrackSet.from_folder(directory)


def test_directory_without_a_manifest_is_refused(tmp_path, frame_indices):
    (tmp_path / "_manifest.csv").unlink()
    with pytest.raises(DArFaceError, match=r"no manifest.*darface align"):
        TrackSet.from_folder(tmp_path)
