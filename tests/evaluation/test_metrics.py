"""Scores, ranks and ROCs against brute-force references."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from darface_plugin.evaluation import scores as score_blocks
from darface_plugin.evaluation.scores import compute_fold_accuracies, compute_pair_scores, compute_roc, identify_probes
from tests.evaluation.sets import compute_cosines, compute_tar_percent, compute_trapezoid_precision, sort_hits

TIED_SCORES = st.lists(st.integers(-5, 5), min_size=1, max_size=30).map(lambda values: np.array(values) / 5)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(score_blocks, "PROBE_BLOCK_SIZE", 7)
    monkeypatch.setattr(score_blocks, "GALLERY_BLOCK_SIZE", 11)


@pytest.mark.parametrize("pair_count", [1, 20, 5000])
def test_pair_scores_are_cosines(small_blocks, pair_count):
    rng = np.random.default_rng(0)
    left = rng.normal(size=(2000, 8))
    right = rng.normal(size=(40, 8))
    left_indices = rng.integers(2000, size=pair_count)
    right_indices = rng.integers(40, size=pair_count)
    expected = compute_cosines(left, right)[left_indices, right_indices]
    assert compute_pair_scores(left, right, left_indices, right_indices) == pytest.approx(expected, abs=1e-12)


def test_ranks_and_precision_match_a_full_sort(small_blocks):
    rng = np.random.default_rng(0)
    probes = rng.normal(size=(50, 4))
    gallery = rng.normal(size=(90, 4))
    probe_labels = rng.integers(25, size=50)
    gallery_labels = rng.integers(-1, 20, size=90)
    sorted_hits = sort_hits(compute_cosines(probes, gallery), probe_labels[:, None] == gallery_labels)

    ranks, average_precisions = identify_probes(probes, gallery, probe_labels, gallery_labels)

    assert 0 < len(ranks) < 50
    assert ranks.tolist() == [1 + hits.argmax() for hits in sorted_hits]
    assert average_precisions == pytest.approx([compute_trapezoid_precision(hits) for hits in sorted_hits])


def test_tie_ranks_the_mate_last(small_blocks):
    vectors = np.tile(np.random.default_rng(0).normal(size=513).astype(np.float32), (30, 1))
    ranks, _ = identify_probes(vectors, vectors, np.arange(30), np.arange(30))
    assert ranks.tolist() == [30] * 30


def test_identification_does_not_allocate_the_full_score_matrix():
    rng = np.random.default_rng(0)
    probes = rng.normal(size=(2000, 4))
    gallery = rng.normal(size=(40_000, 4))
    tracemalloc.start()
    try:
        identify_probes(probes, gallery, np.arange(2000), np.arange(40_000))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2000 * 40_000 * 8 / 10


@given(TIED_SCORES, TIED_SCORES, st.sampled_from([0.01, 0.1, 0.25, 0.5, 1]))
def test_tar_matches_a_search_over_thresholds(genuine_scores, impostor_scores, far):
    blocks = [impostor_scores[:3], np.append(impostor_scores[3:], -np.inf), np.array([-np.inf])]
    roc = compute_roc(genuine_scores, blocks)
    assert roc.impostor_count == len(impostor_scores)
    assert 100 * roc.get_tar(far) == pytest.approx(compute_tar_percent(genuine_scores, impostor_scores, far))


def test_nearest_corner_may_exceed_the_far():
    roc = compute_roc(np.array([0.9, 0.6]), [np.array([0.8, 0.7, *[0.0] * 8])])
    assert roc.get_tar(0.16) == 0.5
    assert roc.get_nearest_tar(0.16) == 1
    assert roc.get_nearest_tar(0.04) == 0.5


def test_fold_accuracy_uses_the_threshold_of_the_other_folds():
    rng = np.random.default_rng(0)
    is_genuine = rng.random(127) < 0.5
    scores = np.tanh(rng.normal(size=127) + is_genuine)
    is_correct = ((2 - 2 * scores) < np.arange(0, 4, 0.01)[:, None]) == is_genuine
    expected = []
    for fold in np.array_split(np.arange(127), 10):
        best_threshold_index = np.delete(is_correct, fold, axis=1).sum(1).argmax()
        expected.append(is_correct[best_threshold_index, fold].mean())
    assert compute_fold_accuracies(scores, is_genuine) == pytest.approx(expected)
