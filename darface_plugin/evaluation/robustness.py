"""Rank-1 accuracy under random and worst-case warps, by a search that needs no gradient.

The search keeps the hardest of a fixed set of candidates, which finds worse rotations and shifts than gradient steps
do: see Engstrom et al., "Exploring the Landscape of Spatial Robustness" (ICML 2019).
"""

from __future__ import annotations

import itertools

import numpy as np
import torch

from darface_plugin._utils.parallel import track_progress
from darface_plugin.data.images import to_model_array
from darface_plugin.evaluation.embedding import ImageLoader, embed_images
from darface_plugin.evaluation.folder import WARP_CONDITIONS
from darface_plugin.evaluation.report import Curve, Report, Subject
from darface_plugin.evaluation.scores import compute_best_ranks, iterate_impostor_blocks, score_other_images
from darface_plugin.method.deformer import AdversarialDeformer
from darface_plugin.models.loading import Embed

WARP_SIZES = (0.0, 0.05, 0.1, 0.15, 0.2)
"""Bounds on the angle in radians, the change of scale, and the shift along each axis in half-widths."""
REPORTED_SIZE = 0.1
PARAMETER_SIZES = {"angle": 1, "scale": 1, "shift": 2}
CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=4)))
"""The 16 warps of size 1 in which every parameter is at a bound."""


def evaluate_robustness(
    embed: Embed,
    load_image: ImageLoader,
    gallery: np.ndarray,
    labels: np.ndarray,
    model: str,
    probe_count: int,
    progress: bool,
) -> Report:
    """Match warped images against `gallery`, the clean embeddings of all images, except each one's own original.

    The probes are a seeded sample of at most `probe_count` images. At each size, a probe's candidates are one uniform
    random warp and the CORNERS. They do not depend on the model. A probe is identified under the worst warp if it is
    under every candidate up to that size, so its search ends at its first failure.
    """
    rng = np.random.default_rng(0)
    mated_indices = np.flatnonzero(np.bincount(labels)[labels] > 1)
    probes = np.sort(rng.permutation(mated_indices)[:probe_count])
    deformer = AdversarialDeformer({"resolution": None})

    def identify_views(indices: np.ndarray, warps: np.ndarray) -> np.ndarray:
        def load_view(position: int) -> np.ndarray:
            return warp_image(deformer, load_image(indices[position]), warps[position])

        views = embed_images(embed, load_view, len(indices), title=f"{model}, warped images").vectors
        genuine_pairs = score_other_images(views, indices, gallery, labels)
        return compute_best_ranks(*genuine_pairs, iterate_impostor_blocks(views, gallery, labels[indices], labels)) == 1

    random_outcomes = []
    worst_outcomes = []
    is_robust = np.ones(len(probes), bool)
    for size in WARP_SIZES:
        random_outcomes.append(identify_views(probes, size * rng.uniform(-1, 1, (len(probes), CORNERS.shape[1]))))
        is_robust = is_robust & random_outcomes[-1]
        corners = size * CORNERS if size else []
        title = f"{model}, worst warp of size {size:g}"
        for corner in track_progress(corners, title, len(corners), "warp ") if progress and size else corners:
            if is_robust.any():
                is_robust[is_robust] = identify_views(probes[is_robust], np.tile(corner, (is_robust.sum(), 1)))
        worst_outcomes.append(is_robust)

    report = Report()
    for condition, outcomes in zip(WARP_CONDITIONS, (random_outcomes, worst_outcomes)):
        subject = Subject(model, "folder", condition)
        report.add_mean(subject, "rank1", outcomes[WARP_SIZES.index(REPORTED_SIZE)], labels[probes])
        for size, is_identified in zip(WARP_SIZES, outcomes):
            report.add_mean(subject, f"rank1@size={size:g}", is_identified, labels[probes])
        report.curves.append(Curve(subject, "robustness", np.array(WARP_SIZES), 100 * np.mean(outcomes, axis=1)))
    report.add_note(
        f"folder: the warps are of {len(probes):,} of {len(mated_indices):,} probes. Their rank1 is at size "
        f"{REPORTED_SIZE:g}: up to {np.degrees(REPORTED_SIZE):.1f} degrees, {REPORTED_SIZE:.0%} in scale and "
        f"{REPORTED_SIZE / 2:.0%} of the width in shift. The worst is of {len(CORNERS) + 1} candidates per size."
    )
    return report


def warp_image(deformer: AdversarialDeformer, image: np.ndarray, warp: np.ndarray) -> np.ndarray:
    """Return a uint8 RGB `image` under the global warp whose parameters `warp` lists in PARAMETER_SIZES's order."""
    columns = torch.from_numpy(warp[None]).float().split(list(PARAMETER_SIZES.values()), dim=1)
    view = deformer.render(torch.from_numpy(to_model_array(image[None])), dict(zip(PARAMETER_SIZES, columns)))
    return ((view[0].permute(1, 2, 0) + 1) * 127.5).round().clamp(0, 255).byte().numpy()
