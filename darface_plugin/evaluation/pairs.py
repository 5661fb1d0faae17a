"""Verification on `.bin` pair sets such as LFW (Huang et al., 2007), as in the paper's Tables 1 and 5."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from darface_plugin.data.images import decode_image
from darface_plugin.data.pairs import Pairs
from darface_plugin.errors import make_input_error
from darface_plugin.evaluation.embedding import embed_images, make_downsampling_loader, name_downsample_conditions
from darface_plugin.evaluation.report import Report, Subject
from darface_plugin.evaluation.scores import FOLD_COUNT, Roc, compute_fold_accuracies, compute_roc, normalize_rows
from darface_plugin.models.loading import Embed


class PairResult(NamedTuple):
    """The result of one model on one pair set."""

    accuracy: float
    """The mean over ten folds, as a fraction."""
    std: float
    """The standard deviation over the folds."""
    mean_norm: float
    """The mean norm of a raw embedding, which the host calls XNorm."""
    roc: Roc
    genuine_scores: np.ndarray


def check_pairs(pairs: Pairs, name: str) -> None:
    """Raise a DArFaceError about `name` unless there are ten pairs or more, both genuine and impostor."""
    pair_count = len(pairs.same)
    genuine_count = int(np.count_nonzero(pairs.same))
    if pair_count < FOLD_COUNT or genuine_count in (0, pair_count):
        raise make_input_error(
            name,
            f"at least {FOLD_COUNT} pairs, both genuine and impostor",
            f"{genuine_count} genuine and {pair_count - genuine_count} impostor pairs",
            "Use a complete verification set.",
        )


def check_pair_images(pairs: Pairs, name: str) -> None:
    """Decode each distinct image of the set `name`, so that a damaged one is reported before training starts."""
    indices_by_image = {image: index for index, image in enumerate(pairs.images)}
    for image, index in indices_by_image.items():
        decode_image(image, f"image {index} of {name}")


def score_pairs(first: np.ndarray, second: np.ndarray, is_genuine: np.ndarray) -> tuple[np.ndarray, Roc, np.ndarray]:
    """Return the accuracy of each fold, the ROC and the genuine scores, for pairs of embeddings (N, D)."""
    scores = np.einsum("nd,nd->n", normalize_rows(first), normalize_rows(second))
    roc = compute_roc(scores[is_genuine], [scores[~is_genuine]])
    return compute_fold_accuracies(scores, is_genuine), roc, scores[is_genuine]


def compute_pair_accuracy(
    embed: Embed, pairs: Pairs, *, side: int | None = None, title: str = "the pair set", progress: bool = False
) -> PairResult:
    """Compute the result of the host's `verification.test`.

    Args:
        embed: The model.
        pairs: The pair set.
        side: Downsample both images of each pair to this side in pixels first.
        title: Names the set in the progress bar and in error messages.
        progress: Report progress on standard error.

    Returns:
        The ten-fold accuracy, the mean embedding norm and the ROC.
    """
    check_pairs(pairs, title)
    # The standard sets repeat their images, so each distinct image is embedded once.
    first_occurrences: dict[bytes, int] = {}
    first_indices = [first_occurrences.setdefault(image, index) for index, image in enumerate(pairs.images)]
    distinct_indices, embedding_indices = np.unique(first_indices, return_inverse=True)

    def load_distinct_image(index: int) -> np.ndarray:
        image_index = distinct_indices[index]
        return decode_image(pairs.images[image_index], f"image {image_index} of {title}")

    load_image = load_distinct_image if side is None else make_downsampling_loader(load_distinct_image, side)
    vectors, norms = embed_images(embed, load_image, len(distinct_indices), title=title, progress=progress)
    first = vectors[embedding_indices[0::2]]
    second = vectors[embedding_indices[1::2]]
    accuracies, roc, genuine_scores = score_pairs(first, second, np.asarray(pairs.same, bool))
    mean_norm = float(norms[embedding_indices].mean())
    return PairResult(float(accuracies.mean()), float(accuracies.std()), mean_norm, roc, genuine_scores)


def evaluate_pairs(
    embed: Embed, pairs: Pairs, *, model: str, name: str, downsample: Sequence[int] = (), progress: bool = False
) -> Report:
    """Evaluate 1:1 verification on a pair set.

    Args:
        embed: The model.
        pairs: The result of `load_pairs`.
        model: The model's name in the report.
        name: The set's name. The protocol is reported as `pairs:NAME`.
        downsample: Sides in pixels. Each adds a condition, such as `8px`, in which both images are downsampled.
        progress: Report progress on standard error.

    Returns:
        Ten-fold accuracy and TAR at FAR for each condition.

    Raises:
        DArFaceError: If the set is too small, or a side, an image or an embedding is invalid.
    """
    report = Report()
    report.add_note(
        f"pairs:{name}: {len(pairs.same):,} pairs of {len(set(pairs.images)):,} images, with no identity labels."
    )
    for condition, side in [("clean", None), *name_downsample_conditions(downsample).items()]:
        subject = Subject(model, f"pairs:{name}", condition)
        result = compute_pair_accuracy(embed, pairs, side=side, title=str(subject), progress=progress)
        report.add_row(subject, "accuracy", result.accuracy)
        report.add_row(subject, "accuracy_std", result.std)
        report.add_roc(subject, result.roc, result.genuine_scores)
    return report
