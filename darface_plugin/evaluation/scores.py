"""Cosine scores, computed in blocks so that the full probe-by-gallery matrix is never in memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

TIE_TOLERANCE = 1e-12
"""Scores that differ by less than this are equal. Scores are float64, so that rounding cannot break a tie."""

PROBE_BLOCK_SIZE = 256
GALLERY_BLOCK_SIZE = 4096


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
