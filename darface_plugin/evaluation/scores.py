"""Cosine scores, and the 1:1 and 1:N metrics on them. The full probe-by-gallery matrix is never in memory.

A mate is a gallery entry with the probe's label. Ties count against the model: an impostor that ties with a threshold
is accepted, and one that ties with a mate ranks ahead of it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

TIE_TOLERANCE = 1e-12
"""Scores that differ by less than this are equal. Scores are float64, so that rounding cannot break a tie."""

PROBE_BLOCK_SIZE = 256
GALLERY_BLOCK_SIZE = 4096
MAX_GENUINE_PAIR_COUNT = 50_000_000

FOLD_COUNT = 10
DISTANCE_THRESHOLDS = np.arange(0, 4, 0.01)
"""The host's grid of squared distances between unit vectors."""
COSINE_GRID = np.arange(-10_000, 10_002) / 10_000

MAX_MATES_WITHOUT_SORTING = 4
"""With more mates per probe than this, sorting a probe's scores is cheaper than comparing them with each mate."""


class ScoreBlock(NamedTuple):
    """A part of the probe-by-gallery score matrix."""

    probe_indices: np.ndarray
    gallery_indices: np.ndarray
    scores: np.ndarray
    """Cosines of shape (len(probe_indices), len(gallery_indices)), with -inf for a pair that is excluded."""


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Return a float64 copy of `vectors` (N, D) whose rows have norm 1."""
    normalized = vectors.astype(np.float64)
    normalized /= np.sqrt(np.einsum("nd,nd->n", normalized, normalized))[:, None]
    return normalized


def compute_pair_scores(
    left: np.ndarray, right: np.ndarray, left_indices: np.ndarray, right_indices: np.ndarray
) -> np.ndarray:
    """Return the cosine of `left[left_indices[i]]` and `right[right_indices[i]]` for each i.

    A long pair list uses each vector many times. One matrix product per block of left vectors is therefore much faster
    than gathering two vectors per pair.
    """
    used_left, rows = _compact_indices(left_indices, len(left))
    # A stable argsort of 8-bit or 16-bit integers is a radix sort.
    block_dtype = np.min_scalar_type(len(used_left) // PROBE_BLOCK_SIZE)
    block_indices = (rows // PROBE_BLOCK_SIZE).astype(block_dtype)
    pairs_by_block = np.argsort(block_indices, kind="stable")
    block_ends = np.cumsum(np.bincount(block_indices))

    scores = np.empty(len(rows))
    for block_index, pair_indices in enumerate(np.split(pairs_by_block, block_ends[:-1])):
        first_row = block_index * PROBE_BLOCK_SIZE
        used_right, columns = _compact_indices(right_indices[pair_indices], len(right))
        left_block = normalize_rows(left[used_left[first_row : first_row + PROBE_BLOCK_SIZE]])
        cosines = left_block @ normalize_rows(right[used_right]).T
        scores[pair_indices] = cosines[rows[pair_indices] - first_row, columns]
    return scores


def find_genuine_pairs(probe_labels: np.ndarray, gallery_labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the probe indices and gallery indices of all pairs with equal labels, sorted by probe index."""
    gallery_order = np.argsort(gallery_labels, kind="stable")
    sorted_labels = gallery_labels[gallery_order]
    first_mates = np.searchsorted(sorted_labels, probe_labels, "left")
    mate_counts = np.searchsorted(sorted_labels, probe_labels, "right") - first_mates

    probe_indices = np.repeat(np.arange(len(probe_labels)), mate_counts)
    first_pairs = np.cumsum(mate_counts) - mate_counts
    mate_offsets = np.arange(len(probe_indices)) - first_pairs[probe_indices]
    return probe_indices, gallery_order[first_mates[probe_indices] + mate_offsets]


def score_other_images(
    probes: np.ndarray, image_indices: np.ndarray, gallery: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the probe index and cosine of each genuine pair, but for probe i's original, `image_indices[i]`."""
    probe_indices, mate_indices = find_genuine_pairs(labels[image_indices], labels)
    is_other_image = image_indices[probe_indices] != mate_indices
    probe_indices = probe_indices[is_other_image]
    return probe_indices, compute_pair_scores(probes, gallery, probe_indices, mate_indices[is_other_image])


def iterate_impostor_blocks(
    probes: np.ndarray, gallery: np.ndarray, probe_labels: np.ndarray, gallery_labels: np.ndarray
) -> Iterator[ScoreBlock]:
    """Yield the cosine of every probe with every gallery entry, with -inf where their labels are equal."""
    for gallery_indices in _split_range(len(gallery), GALLERY_BLOCK_SIZE):
        gallery_block = normalize_rows(gallery[gallery_indices])
        for probe_indices in _split_range(len(probes), PROBE_BLOCK_SIZE):
            scores = normalize_rows(probes[probe_indices]) @ gallery_block.T
            scores[probe_labels[probe_indices, None] == gallery_labels[gallery_indices]] = -np.inf
            yield ScoreBlock(probe_indices, gallery_indices, scores)


def _split_range(count: int, block_size: int) -> Iterator[np.ndarray]:
    """Yield the indices 0 to `count` - 1 in consecutive blocks."""
    for start in range(0, count, block_size):
        yield np.arange(start, min(start + block_size, count))


def _compact_indices(indices: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `np.unique(indices, return_inverse=True)` for indices below `size`, in linear time."""
    is_used = np.zeros(size, bool)
    is_used[indices] = True
    compact_indices = np.cumsum(is_used, dtype=np.int32) - 1
    return np.flatnonzero(is_used), compact_indices[indices]


class Roc(NamedTuple):
    """The false accept count and the true accept rate (TAR) at each threshold."""

    thresholds: np.ndarray
    """Every genuine score and COSINE_GRID, in descending order."""
    false_accept_counts: np.ndarray
    tars: np.ndarray
    impostor_count: int

    def get_tar(self, far: float) -> float:
        """Return the highest TAR whose false accept rate is at most `far`."""
        return float(self.tars[self._find_index(far)])

    def get_threshold(self, far: float) -> float:
        """Return the lowest threshold, to 0.0001, whose false accept rate is at most `far`."""
        return float(self.thresholds[self._find_index(far)])

    def get_nearest_tar(self, far: float) -> float:
        """Return the TAR at the ROC corner nearest to `far`, which may exceed `far`, as the host's IJB table does."""
        is_corner = np.diff(self.tars, prepend=-1) > 0
        corner_counts = np.union1d(self.false_accept_counts[is_corner], [self.impostor_count])
        corner_fars = corner_counts[::-1] / self.impostor_count
        return self.get_tar(corner_fars[np.argmin(np.abs(corner_fars - far))])

    def _find_index(self, far: float) -> int:
        """Return the index of the lowest threshold whose false accept rate is at most `far`."""
        max_false_accept_count = int(far * self.impostor_count * (1 + 1e-12))
        return int(np.searchsorted(self.false_accept_counts, max_false_accept_count, "right")) - 1


def compute_roc(genuine_scores: np.ndarray, impostor_blocks: Iterable[np.ndarray]) -> Roc:
    """Compute the exact ROC from impostor scores that arrive in blocks of any shape.

    An impostor score of -inf is not counted as a pair. A genuine score of -inf is rejected at every threshold.
    """
    thresholds = np.union1d(genuine_scores[genuine_scores > -np.inf], COSINE_GRID)
    bin_edges = thresholds - TIE_TOLERANCE
    # histogram[i] counts the impostors that reach exactly i thresholds.
    histogram = np.zeros(len(thresholds) + 1, np.int64)
    for block in impostor_blocks:
        scores = np.sort(block, axis=None)
        scores = scores[scores.searchsorted(-np.inf, "right") :]
        if len(scores) > len(thresholds):
            histogram += np.diff(scores.searchsorted(bin_edges), prepend=0, append=len(scores))
        else:
            np.add.at(histogram, bin_edges.searchsorted(scores, "right"), 1)
    true_accept_counts = len(genuine_scores) - np.sort(genuine_scores).searchsorted(thresholds)
    return Roc(
        thresholds=thresholds[::-1],
        false_accept_counts=np.cumsum(histogram[:0:-1]),
        tars=true_accept_counts[::-1] / len(genuine_scores),
        impostor_count=int(histogram.sum()),
    )


def compute_fold_accuracies(scores: np.ndarray, is_genuine: np.ndarray) -> np.ndarray:
    """Return the accuracy on each of ten consecutive folds, at the threshold that is best on the other nine."""
    distances = 2 - 2 * scores + TIE_TOLERANCE
    folds = np.array_split(np.arange(len(scores)), FOLD_COUNT)
    correct_counts = np.array([_count_correct_pairs(distances[fold], is_genuine[fold]) for fold in folds])
    best_thresholds = np.argmax(correct_counts.sum(0) - correct_counts, axis=1)
    return correct_counts[np.arange(FOLD_COUNT), best_thresholds] / [len(fold) for fold in folds]


def _count_correct_pairs(distances: np.ndarray, is_genuine: np.ndarray) -> np.ndarray:
    """Return the number of correctly classified pairs at each of DISTANCE_THRESHOLDS."""
    true_accept_counts = np.searchsorted(np.sort(distances[is_genuine]), DISTANCE_THRESHOLDS)
    false_accept_counts = np.searchsorted(np.sort(distances[~is_genuine]), DISTANCE_THRESHOLDS)
    return true_accept_counts + np.count_nonzero(~is_genuine) - false_accept_counts


class GallerySearch:
    """The search of every probe in a gallery.

    The constructor scores the genuine pairs. Ranks and best impostors are complete after `scan_impostors` is exhausted.

    Attributes:
        probe_indices: The probe of each genuine pair, in ascending order.
        mate_indices: The gallery entry of each genuine pair. A probe's mates are in descending order of score.
        genuine_scores: The cosine of each genuine pair.
        mated_probes: The indices of the probes that have a mate.
        best_pairs: For each of `mated_probes`, the index of its best genuine pair.
        best_impostor_scores: For each probe, its highest cosine with a gallery entry of another label.
        best_impostor_indices: For each probe, the index of that gallery entry.
    """

    def __init__(
        self, probes: np.ndarray, gallery: np.ndarray, probe_labels: np.ndarray, gallery_labels: np.ndarray
    ) -> None:
        self._inputs = (probes, gallery, probe_labels, gallery_labels)
        self.probe_indices, mate_indices = find_genuine_pairs(probe_labels, gallery_labels)
        scores = compute_pair_scores(probes, gallery, self.probe_indices, mate_indices)
        order = np.lexsort((-scores, self.probe_indices))
        self.mate_indices = mate_indices[order]
        self.genuine_scores = scores[order]
        self.mated_probes, self.best_pairs, self._mate_counts = np.unique(
            self.probe_indices, return_index=True, return_counts=True
        )
        self.best_impostor_scores = np.full(len(probes), -np.inf)
        self.best_impostor_indices = np.zeros(len(probes), np.int64)
        self._higher_impostor_counts = np.zeros(len(scores), np.int64)

    def scan_impostors(self) -> Iterator[np.ndarray]:
        """Update the ranks and best impostors block by block, and yield each block's scores for other metrics."""
        for block in iterate_impostor_blocks(*self._inputs):
            _add_higher_impostors(self._higher_impostor_counts, self.probe_indices, self.genuine_scores, block)
            best_columns = block.scores.argmax(1)
            best_scores = block.scores[np.arange(len(best_columns)), best_columns]
            is_higher = best_scores > self.best_impostor_scores[block.probe_indices]
            updated_probes = block.probe_indices[is_higher]
            self.best_impostor_scores[updated_probes] = best_scores[is_higher]
            self.best_impostor_indices[updated_probes] = block.gallery_indices[best_columns[is_higher]]
            yield block.scores

    def get_ranks(self) -> np.ndarray:
        """Return the rank, from 1, of the best mate of each of `mated_probes`."""
        return 1 + self._higher_impostor_counts[self.best_pairs]

    def compute_average_precisions(self, *, trapezoid: bool = False) -> np.ndarray:
        """Return the mean precision at the mates of each of `mated_probes`.

        With `trapezoid`, precision is integrated over recall by the trapezoid rule, as TinyFace does.
        """
        hit_counts = 1 + np.arange(len(self.probe_indices)) - np.repeat(self.best_pairs, self._mate_counts)
        ranks = hit_counts + self._higher_impostor_counts
        precisions = hit_counts / ranks
        if trapezoid:
            previous_precisions = np.where(ranks == 1, 1, (hit_counts - 1) / np.maximum(ranks - 1, 1))
            precisions = (previous_precisions + precisions) / 2
        return np.add.reduceat(precisions, self.best_pairs) / self._mate_counts


def identify_probes(
    probes: np.ndarray, gallery: np.ndarray, probe_labels: np.ndarray, gallery_labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rank of the best mate, and TinyFace's average precision, for each probe that has a mate."""
    search = GallerySearch(probes, gallery, probe_labels, gallery_labels)
    for _ in search.scan_impostors():
        pass
    return search.get_ranks(), search.compute_average_precisions(trapezoid=True)


def compute_best_ranks(
    probe_indices: np.ndarray, genuine_scores: np.ndarray, impostor_blocks: Iterable[ScoreBlock]
) -> np.ndarray:
    """Return the rank, from 1, of the best genuine score of each distinct probe in the sorted `probe_indices`."""
    mated_probes, first_pairs = np.unique(probe_indices, return_index=True)
    best_scores = np.maximum.reduceat(genuine_scores, first_pairs)
    ranks = np.ones(len(mated_probes), np.int64)
    for block in impostor_blocks:
        _add_higher_impostors(ranks, mated_probes, best_scores, block)
    return ranks


def _add_higher_impostors(
    counts: np.ndarray, probe_indices: np.ndarray, genuine_scores: np.ndarray, block: ScoreBlock
) -> None:
    """Add to `counts[i]` the number of impostors of probe `probe_indices[i]` that reach `genuine_scores[i]`.

    `probe_indices` is sorted, and the probes of `block` are consecutive.
    """
    first_probe = block.probe_indices[0]
    probe_count = len(block.probe_indices)
    boundaries = np.searchsorted(probe_indices, first_probe + np.arange(probe_count + 1))
    if boundaries[-1] - boundaries[0] <= MAX_MATES_WITHOUT_SORTING * probe_count:
        pairs = slice(boundaries[0], boundaries[-1])
        impostor_scores = block.scores[probe_indices[pairs] - first_probe]
        counts[pairs] += np.count_nonzero(impostor_scores >= genuine_scores[pairs, None] - TIE_TOLERANCE, axis=1)
        return
    for sorted_scores, start, stop in zip(np.sort(block.scores), boundaries, boundaries[1:]):
        lower_counts = sorted_scores.searchsorted(genuine_scores[start:stop] - TIE_TOLERANCE)
        counts[start:stop] += len(sorted_scores) - lower_counts
