"""Gallery lookup on embeddings: closed-set and open-set metrics, and the threshold to deploy."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from darface_plugin.evaluation.identification import GallerySearch
from darface_plugin.evaluation.intervals import compute_pair_shares, compute_probe_shares
from darface_plugin.evaluation.report import TPIR_AT_FPIR, PairIdentities, Report, Subject, get_resolved_fars
from darface_plugin.evaluation.scores import TIE_TOLERANCE, iterate_impostor_blocks
from darface_plugin.evaluation.verification import COSINE_GRID, Roc, compute_roc

TARGET_FPIR = 0.01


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
    intervals: bool = True,
) -> LookupResult:
    """Compute rank-k, mAP, TAR at FAR, TPIR at FPIR if there are non-mated probes, and the lookup threshold.

    Labels are integers from 0. `intervals` takes a second pass over the scores, for the intervals of the TARs.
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

    threshold = choose_lookup_threshold(search.best_impostor_scores, nonmated_scores)
    tpir = float(np.mean(identified_scores >= threshold.cosine))
    report.add_row(subject, "lookup_tpir", tpir, {"threshold": threshold.cosine, "fpir": 100 * threshold.fpir})
    report.add_note(_describe_threshold(subject, threshold, roc, search.best_impostor_scores))
    return LookupResult(report, search, threshold)


def choose_lookup_threshold(best_impostor_scores: np.ndarray, nonmated_scores: np.ndarray) -> LookupThreshold:
    """Choose the threshold whose expected FPIR on new probes is TARGET_FPIR, or the lowest FPIR that can be resolved.

    Every probe serves as a search for a non-enrolled identity, because its best impostor score is what it would get
    if its own identity were not in the gallery. A new score exceeds the k-th highest of n scores with probability
    k / (n + 1).

    Args:
        best_impostor_scores: The best impostor score of every probe.
        nonmated_scores: The subset for probes that are not enrolled. The threshold also meets the FPIR on these alone.

    Returns:
        The threshold, to 0.0001, and its expected FPIR.
    """
    search_count = len(best_impostor_scores)
    rank = max(1, math.floor(TARGET_FPIR * (search_count + 1)))
    fpir = rank / (search_count + 1)
    highest_rejected = np.sort(best_impostor_scores)[-rank]
    if len(nonmated_scores):
        allowed_count = math.floor(fpir * len(nonmated_scores))
        highest_rejected = max(highest_rejected, np.sort(nonmated_scores)[-allowed_count - 1])
    cosine = COSINE_GRID[np.searchsorted(COSINE_GRID, highest_rejected + TIE_TOLERANCE, "right")]
    return LookupThreshold(float(cosine), fpir)


def _describe_threshold(
    subject: Subject, threshold: LookupThreshold, roc: Roc, best_impostor_scores: np.ndarray
) -> str:
    """Return the recommendation, with the FPIR that the 1:1 threshold at the same nominal rate would have."""
    verification_fpir = np.mean(best_impostor_scores >= roc.get_threshold(TARGET_FPIR) - TIE_TOLERANCE)
    return (
        f"gallery: the recommended lookup threshold for {subject.model} is cos {threshold.cosine:.4f} (lookup_tpir). "
        f"Expect it to accept {threshold.fpir:.1%} of non-enrolled probes against this gallery. "
        f"The tar@far thresholds are for 1:1 verification: at a FAR of {TARGET_FPIR:.0%}, a lookup would accept "
        f"{verification_fpir:.0%}."
    )
