"""Seeded simulations of the coverage of every confidence interval. Run with -s to print the rates."""

from collections import defaultdict
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from darface_plugin.evaluation.folder import score_condition
from darface_plugin.evaluation.intervals import Jackknife, compute_margin_of_error, jackknife_mean
from darface_plugin.evaluation.lookup import score_gallery
from darface_plugin.evaluation.report import Report, Subject
from darface_plugin.evaluation.scores import identify_probes
from darface_plugin.evaluation.track_set import TrackSet
from darface_plugin.evaluation.tracks import score_tracks

TRIAL_COUNT = 200
EMBEDDING_SIZE = 16
MAX_MISS_RATE = 0.09
"""The nominal 5%, plus 2.6 standard errors of a rate over TRIAL_COUNT trials."""


def sample_embeddings(shared_rng, model_rng, labels, noise_scales):
    """Sample embeddings whose identity centres and image noise are partly shared by the two models."""

    def sample_normal(count, shared_weight):
        shared_part = shared_weight * shared_rng.normal(size=(count, EMBEDDING_SIZE))
        return shared_part + (1 - shared_weight**2) ** 0.5 * model_rng.normal(size=(count, EMBEDDING_SIZE))

    centres = sample_normal(labels.max() + 1, 0.9)
    return centres[labels] + np.reshape(noise_scales, (-1, 1)) * sample_normal(len(labels), 0.6)


def simulate_gallery(model, sample, noise, probes_per_identity=1):
    """100 enrolled identities, and 100 non-enrolled probes."""
    gallery_labels = np.arange(100)
    probe_labels = np.repeat(np.arange(100 + 100 // probes_per_identity), probes_per_identity)
    vectors = sample(np.concatenate([gallery_labels, probe_labels]), [0.5] * 100 + [noise] * len(probe_labels))
    gallery, probes = np.split(vectors, [100])
    return score_gallery(Subject(model, "gallery", "c"), probes, gallery, probe_labels, gallery_labels).report


def simulate_clustered_gallery(model, sample, noise):
    return simulate_gallery(model, sample, noise, probes_per_identity=4)


def simulate_folder(model, sample, noise):
    labels = np.repeat(np.arange(40), 4)
    vectors = sample(labels, noise)
    return score_condition(Subject(model, "folder", "clean"), vectors, vectors, labels)


def simulate_tinyface(model, sample, noise):
    labels = np.repeat(np.arange(60), 4)
    vectors = sample(labels, 1.3 * noise)
    ranks, average_precisions = identify_probes(vectors[::2], vectors[1::2], labels[::2], labels[1::2])
    report = Report()
    report.add_ranks(Subject(model, "tinyface", "aligned"), ranks, labels[::2])
    report.add_mean(Subject(model, "tinyface", "aligned"), "mAP", average_precisions, labels[::2])
    return report


def simulate_tracks(model, sample, noise):
    """40 tracks of 6 faces, each concurrent with up to 6 others."""
    labels = np.repeat(np.arange(40), 6)
    concurrent_tracks = np.array([pair for pair in combinations(range(40), 2) if pair[1] - pair[0] <= 3])
    timestamps = 0.3 * np.arange(len(labels))
    tracks = TrackSet(
        [Path()] * len(labels), labels, timestamps, np.full(len(labels), 20), range(40), concurrent_tracks
    )
    return score_tracks(sample(labels, noise), tracks, model=model)


def compare_models(simulate, seed, second_noise):
    """Return the rows of the second of two simulated models, with their differences from the first."""
    report = Report()
    for model_index, noise in enumerate([0.9, second_noise]):
        rngs = (np.random.default_rng([seed, 2]), np.random.default_rng([seed, model_index]))
        report.extend(simulate(f"m{model_index}", lambda *args, rngs=rngs: sample_embeddings(*rngs, *args), noise))
    report.add_differences()
    return [row for row in report.rows if row["model"] == "m1"]


RANK_METRICS = {"rank1", "rank5", "rank20"}
TAR_METRICS = {"tar@far=1e-1", "tar@far=1e-2"}
GALLERY_METRICS = {*RANK_METRICS, *TAR_METRICS, "mAP", "tar@far=1e-3", "tpir@fpir=1e-1"}


@pytest.mark.parametrize(
    ("simulate", "second_noise", "expected_metrics"),
    [
        (simulate_gallery, 0.9, GALLERY_METRICS),
        (simulate_clustered_gallery, 1.05, GALLERY_METRICS),
        (simulate_folder, 1.0, {*RANK_METRICS, *TAR_METRICS, "tar@far=1e-3"}),
        (simulate_tinyface, 1.0, {*RANK_METRICS, "mAP"}),
        (simulate_tracks, 1.0, TAR_METRICS),
    ],
    ids=["equal models", "clustered gallery", "folder", "tinyface", "tracks"],
)
def test_intervals_cover_the_true_difference(simulate, second_noise, expected_metrics):
    rows_by_metric = defaultdict(list)
    for seed in range(TRIAL_COUNT):
        for row in compare_models(simulate, seed, second_noise):
            rows_by_metric[row["metric"]].append(row)

    miss_rates = {}
    width_ratios = {}
    for metric, rows in rows_by_metric.items():
        differences = [row["difference"] for row in rows]
        true_difference = 0 if second_noise == 0.9 else np.mean(differences)
        intervals = np.array([row["interval"] for row in rows if "interval" in row])
        if len(intervals):
            lows, highs = intervals.T
            miss_rates[metric] = np.mean((true_difference < lows) | (true_difference > highs))
            width_ratios[metric] = np.mean(highs - lows) / (2 * 1.96 * np.std(differences))
            print(f"{metric}: missed {miss_rates[metric]:.1%} of {len(intervals)}, width {width_ratios[metric]:.2f}x")
    assert set(miss_rates) == expected_metrics
    assert max(miss_rates.values()) <= MAX_MISS_RATE
    assert np.median(list(width_ratios.values())) < 1.3  # Coverage does not come from intervals that are too wide.


def test_rates_with_few_false_accepts_have_no_interval():
    rows = {row["metric"]: row for row in compare_models(simulate_gallery, 0, 0.9)}
    for metric in ("tar@far=1e-4", "tpir@fpir=1e-2"):
        assert "difference" in rows[metric]
        assert "interval" not in rows[metric]


def test_whole_identities_are_resampled():
    outcomes = np.resize([1.0, -1.0], 100)
    baseline = Jackknife(np.zeros(100), 100, 100)
    for repeat_count in (1, 50):
        jackknife = jackknife_mean(outcomes.repeat(repeat_count), np.arange(100).repeat(repeat_count))
        assert compute_margin_of_error(baseline, jackknife) == pytest.approx(0.196, abs=0.005)


@pytest.mark.parametrize("identity_count", [5, 8, 40])
def test_interval_of_a_mean_equals_the_paired_t_interval(identity_count):
    first, second = np.random.default_rng(0).normal(size=(2, identity_count))
    labels = np.arange(identity_count).repeat(1000)
    margin = compute_margin_of_error(jackknife_mean(first[labels], labels), jackknife_mean(second[labels], labels))
    assert margin == pytest.approx(scipy.stats.t.ppf(0.975, identity_count - 1) * scipy.stats.sem(second - first), 1e-3)


@pytest.mark.parametrize("labels", [np.arange(4).repeat(100), np.concatenate([np.zeros(100, int), np.arange(20)])])
def test_few_effective_identities_have_no_interval(labels):
    assert jackknife_mean(np.ones(len(labels)), labels) is None
