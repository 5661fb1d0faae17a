"""The tracks protocol."""

import shutil

import numpy as np
import pytest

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
    directory = sets.write_identities(tmp_path / "people", LABELS, IMAGES)
    assert find_acquisition_failures(directory) == []
    with pytest.raises(DArFaceError, match="no manifest"):
        TrackSet.from_folder(directory)


def test_directory_without_a_manifest_is_refused(tmp_path, frame_indices):
    (tmp_path / "_manifest.csv").unlink()
    with pytest.raises(DArFaceError, match=r"no manifest.*darface align"):
        TrackSet.from_folder(tmp_path)
