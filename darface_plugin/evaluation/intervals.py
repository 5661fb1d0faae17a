"""95% confidence intervals for the difference between two models, by a paired jackknife over identities.

Whole identities are resampled, because the comparisons of one identity succeed or fail together. Leaving an identity
out also removes its impostor pairs, which moves the threshold of a TAR or TPIR.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from darface_plugin.evaluation.scores import TIE_TOLERANCE, Roc, ScoreBlock

MIN_IDENTITY_COUNT = 5
"""An interval needs this many effective identities among the outcomes, and also among the false accepts."""
MIN_FALSE_ACCEPT_COUNT = 10
SLOPE_WINDOW = 2
"""The slope of the ROC at a FAR is measured from FAR / SLOPE_WINDOW to FAR * SLOPE_WINDOW."""


class Jackknife(NamedTuple):
    """How a metric depends on each identity."""

    changes: np.ndarray
    """For each label, the change in the metric, as a fraction, when that identity is left out."""
    effective_identity_count: float
    outcome_count: int


def jackknife_mean(outcomes: np.ndarray, labels: np.ndarray, label_count: int = 0) -> Jackknife | None:
    """Resample the mean of `outcomes`, whose identities are `labels` (integers from 0).

    The result covers at least `label_count` labels. It is None if there are too few identities.
    """
    outcome_counts = np.bincount(labels, minlength=label_count)
    effective_identity_count = _count_effective_identities(outcome_counts)
    if effective_identity_count < MIN_IDENTITY_COUNT:
        return None
    sums = np.bincount(labels, outcomes, minlength=label_count)
    remaining_means = (sums.sum() - sums) / (len(outcomes) - outcome_counts)
    return Jackknife(remaining_means - sums.sum() / len(outcomes), effective_identity_count, len(outcomes))


def jackknife_rate(
    is_accepted: np.ndarray,
    labels: np.ndarray,
    *,
    roc: Roc,
    far: float,
    false_accept_shares: np.ndarray,
    impostor_shares: np.ndarray,
) -> Jackknife | None:
    """Resample the true accept rate at `far`, including its threshold.

    Args:
        is_accepted: For each genuine pair, whether it reaches the threshold.
        labels: The identity of each genuine pair.
        roc: The ROC from which the threshold was taken.
        far: The false accept rate of the threshold.
        false_accept_shares: For each label, the fraction of the false accepts that involve it.
        impostor_shares: For each label, the fraction of the impostor pairs that involve it.

    Returns:
        The jackknife, or None if there are too few identities or false accepts.
    """
    at_fixed_threshold = jackknife_mean(is_accepted, labels, len(impostor_shares))
    if at_fixed_threshold is None or round(far * roc.impostor_count, 6) < MIN_FALSE_ACCEPT_COUNT:
        return None
    if _count_effective_identities(false_accept_shares) < MIN_IDENTITY_COUNT or false_accept_shares.max() >= 1:
        return None
    # Leaving out an identity changes the FAR at the old threshold. The threshold moves to restore `far`, and the TAR
    # follows the slope of the ROC.
    log_far_changes = np.log1p(-false_accept_shares) - np.log1p(-impostor_shares)
    tar_difference = roc.get_tar(far * SLOPE_WINDOW) - roc.get_tar(far / SLOPE_WINDOW)
    slope = tar_difference / (2 * math.log(SLOPE_WINDOW))
    return at_fixed_threshold._replace(changes=at_fixed_threshold.changes - slope * log_far_changes)


def compute_pair_shares(
    blocks: Iterable[ScoreBlock], probe_labels: np.ndarray, gallery_labels: np.ndarray, thresholds: Sequence[float]
) -> np.ndarray:
    """Return, for each threshold and label, the fraction of the accepted impostor pairs that involve that label."""
    label_count = max(probe_labels.max(), gallery_labels.max()) + 1
    counts = np.zeros((len(thresholds), label_count), np.int64)
    for block in blocks:
        for label_counts, threshold in zip(counts, thresholds):
            is_accepted = block.scores >= threshold - TIE_TOLERANCE
            np.add.at(label_counts, probe_labels[block.probe_indices], np.count_nonzero(is_accepted, axis=1))
            np.add.at(label_counts, gallery_labels[block.gallery_indices], np.count_nonzero(is_accepted, axis=0))
    pair_counts = counts.sum(1, keepdims=True) // 2  # Each pair is counted for two labels.
    return counts / np.maximum(pair_counts, 1)


def compute_probe_shares(
    scores: np.ndarray, labels: np.ndarray, label_count: int, thresholds: Sequence[float]
) -> np.ndarray:
    """Return, for each threshold and label, the fraction of the accepted `scores` that have that label."""
    accepted_labels = [labels[scores >= threshold - TIE_TOLERANCE] for threshold in thresholds]
    counts = np.array([np.bincount(accepted, minlength=label_count) for accepted in accepted_labels])
    return counts / np.maximum(counts.sum(1, keepdims=True), 1)


def compute_margin_of_error(first: Jackknife, second: Jackknife) -> float:
    """Return the half-width of the 95% interval of the difference between two metrics on the same identities."""
    identity_count = first.effective_identity_count
    variance = np.square(second.changes - first.changes).sum() * (identity_count - 1) / identity_count
    # One extra discordant outcome, so that two models that agree on a small set do not get an interval of width 0.
    variance += 1 / first.outcome_count**2
    return _compute_t_quantile(identity_count - 1) * math.sqrt(variance)


def _count_effective_identities(weights: np.ndarray) -> float:
    """Return Kish's effective sample size: the number of identities if `weights` are equal, and fewer otherwise."""
    square_sum = np.square(weights, dtype=np.float64).sum()
    return round(float(weights.sum()) ** 2 / square_sum, 6) if square_sum else 0.0


def _compute_t_quantile(degrees_of_freedom: float) -> float:
    """Return the 97.5% quantile of Student's t by its Cornish-Fisher series, within 0.001 from 4 degrees of freedom."""
    coefficients = (1.95996, 2.37227, 2.82250, 2.55585, 1.58953)
    return sum(coefficient / degrees_of_freedom**power for power, coefficient in enumerate(coefficients))
