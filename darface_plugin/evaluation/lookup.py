"""Gallery lookup on embeddings: closed-set and open-set metrics, and the threshold to deploy."""

from __future__ import annotations

import math
from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np

from darface_plugin._utils.validators import NumberValidator, Validator
from darface_plugin.evaluation.identification import GallerySearch
from darface_plugin.evaluation.intervals import compute_pair_shares, compute_probe_shares
from darface_plugin.evaluation.report import TPIR_AT_FPIR, PairIdentities, Report, Subject, get_resolved_fars
from darface_plugin.evaluation.scores import TIE_TOLERANCE, iterate_impostor_blocks
from darface_plugin.evaluation.verification import COSINE_GRID, Roc, compute_roc

DEFAULT_FPIR = 0.01
FPIR_VALIDATOR = Validator(
    "a fraction above 0 and below 1", lambda value: NumberValidator(0, 1).accepts(value) and 0 < value < 1
)


class LookupThreshold(NamedTuple):
    """The lowest cosine at which to accept a best match, and its expected false positive identification rate."""

    cosine: float
    fpir: float


class LookupResult(NamedTuple):
    """The metrics of a gallery lookup, with the per-probe matches and the threshold behind them."""

    report: Report
    search: GallerySearch
    threshold: LookupThreshold


def score_gallery(
    subject: Subject,
    probes: np.ndarray,
    gallery: np.ndarray,
    probe_labels: np.ndarray,
    gallery_labels: np.ndarray,
    *,
    fpir: float = DEFAULT_FPIR,
    intervals: bool = True,
) -> LookupResult:
    """Compute rank-k, mAP, TAR at FAR, TPIR at FPIR if there are non-mated probes, and the lookup threshold.

    Labels are integers from 0. `fpir` is the target of the lookup threshold. `intervals` takes a second pass over the
    scores, for the intervals of the TARs.
    """
    search = GallerySearch(probes, gallery, probe_labels, gallery_labels)
    roc = compute_roc(search.genuine_scores, search.scan_impostors())
    ranks = search.get_ranks()
    mated_labels = probe_labels[search.mated_probes]

    report = Report()
    report.add_ranks(subject, ranks, mated_labels)
    report.add_mean(subject, "mAP", search.compute_average_precisions(), mated_labels)
    blocks = iterate_impostor_blocks(probes, gallery, probe_labels, gallery_labels)
    compute_shares = partial(compute_pair_shares, blocks, probe_labels, gallery_labels)
    identities = PairIdentities(probe_labels[search.probe_indices], compute_shares)
    report.add_roc(subject, roc, search.genuine_scores, identities if intervals else None)

    # A mated probe whose best match is an impostor is not identified at any threshold.
    identified_scores = np.where(ranks == 1, search.genuine_scores[search.best_pairs], -np.inf)
    nonmated_scores = np.delete(search.best_impostor_scores, search.mated_probes)
    if len(nonmated_scores):
        nonmated_labels = np.delete(probe_labels, search.mated_probes)
        compute_shares = partial(compute_probe_shares, nonmated_scores, nonmated_labels, probe_labels.max() + 1)
        report.add_rates(
            subject,
            TPIR_AT_FPIR,
            get_resolved_fars(len(nonmated_scores)),
            compute_roc(identified_scores, [nonmated_scores]),
            identified_scores,
            PairIdentities(mated_labels, compute_shares),
        )
        report.add_resolution_note(subject, len(nonmated_scores), "non-enrolled probes", "an FPIR")

    threshold = choose_lookup_threshold(search, probe_labels, gallery_labels, fpir)
    tpir = float(np.mean(identified_scores >= threshold.cosine))
    report.add_row(subject, "lookup_tpir", tpir, {"threshold": threshold.cosine, "fpir": 100 * threshold.fpir})
    report.add_note(_describe_threshold(subject, threshold, fpir, roc, search.best_impostor_scores))
    return LookupResult(report, search, threshold)


def choose_lookup_threshold(
    search: GallerySearch, probe_labels: np.ndarray, gallery_labels: np.ndarray, target_fpir: float
) -> LookupThreshold:
    """Choose the lowest threshold whose cross-validated FPIR is at most `target_fpir`, or else the strictest one.

    A candidate threshold lies just above the k-th highest of the probes' best impostor scores. Its FPIR is not k / n:
    an enrolled probe has one identity fewer to match than a non-enrolled one, and the scores of one identity are
    correlated. So each identity in turn is removed from the probes and the gallery, and its probes are tested against
    the k-th highest remaining score.

    Returns:
        The threshold, to 0.0001, and its expected FPIR: `target_fpir`, or more if the probes are too few for that.
        The non-enrolled probes alone also meet `target_fpir`.
    """
    scores = search.best_impostor_scores
    ranks = _compute_held_out_ranks(scores, probe_labels, gallery_labels[search.best_impostor_indices])
    # With K identities in the sample, a new one is one of K + 1 exchangeable identities.
    identity_count = len(np.unique(probe_labels))
    fpirs = np.bincount(ranks).cumsum()[1:] / len(scores) * identity_count / (identity_count + 1)
    rank = max(1, int(np.searchsorted(fpirs, target_fpir * (1 + 1e-12), "right")))

    highest_rejected = np.sort(scores)[-rank]
    nonmated_scores = np.delete(scores, search.mated_probes)
    if len(nonmated_scores):
        allowed_count = math.floor(target_fpir * len(nonmated_scores))
        highest_rejected = max(highest_rejected, np.sort(nonmated_scores)[-allowed_count - 1])
    cosine = COSINE_GRID[np.searchsorted(COSINE_GRID, highest_rejected + TIE_TOLERANCE, "right")]
    return LookupThreshold(float(cosine), max(target_fpir, round(float(fpirs[0]), 12)))


def _compute_held_out_ranks(scores: np.ndarray, probe_labels: np.ndarray, match_labels: np.ndarray) -> np.ndarray:
    """Return the rank, from 1, of each score among those whose probe and match are both of other identities."""
    order = np.argsort(-scores, kind="stable")
    ranks = np.empty(len(scores), np.int64)
    higher_counts: Counter[int] = Counter()
    for position, labels in enumerate(zip(probe_labels[order].tolist(), match_labels[order].tolist())):
        ranks[order[position]] = 1 + position - higher_counts[labels[0]]
        higher_counts.update(labels)
    return ranks


def _describe_threshold(
    subject: Subject, threshold: LookupThreshold, target_fpir: float, roc: Roc, best_impostor_scores: np.ndarray
) -> str:
    """Return the recommendation, with the FPIR that the 1:1 threshold at the same nominal rate would have."""
    threshold_text = f"lookup threshold for {subject.model} is cos {threshold.cosine:.4f} (lookup_tpir)"
    fpir_text = f"Expect it to accept up to {100 * threshold.fpir:.3g}% of non-enrolled probes against this gallery"
    target_text = f"{100 * target_fpir:g}%"
    if threshold.fpir > target_fpir:
        return (
            f"gallery: these probes are too few for an FPIR of {target_text}. The strictest measurable "
            f"{threshold_text}. {fpir_text}. Add probes of non-enrolled people before you deploy it."
        )
    verification_fpir = np.mean(best_impostor_scores >= roc.get_threshold(target_fpir) - TIE_TOLERANCE)
    return (
        f"gallery: the recommended {threshold_text}. {fpir_text}. The tar@far thresholds are for 1:1 verification: "
        f"at a FAR of {target_text}, a lookup would accept {verification_fpir:.1%} or more."
    )
