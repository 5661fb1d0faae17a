"""Comparing the original and the fine-tuned model, on held-out images with simulated damage and on held-out tracks."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from rich import box
from rich.table import Table
from torch import Tensor

from darface_plugin._utils.imports import import_opencv
from darface_plugin._utils.parallel import track_progress
from darface_plugin.data.images import to_model_input
from darface_plugin.errors import DArFaceError
from darface_plugin.evaluation.report import Report
from darface_plugin.evaluation.track_set import TrackSet
from darface_plugin.evaluation.tracks import ALL_SIZES, check_tracks, evaluate_tracks
from darface_plugin.method.normalization import FACE_SIZE
from darface_plugin.models.loading import Embed

cv2 = import_opencv()

BATCH_SIZE = 32
SIMULATED_SIDES = (14, 20)
SIMULATED_NOISE_STD = 4
SIMULATED_JPEG_QUALITY = 60
FAR = 1e-3
CLEAN = "clean"
AGREEMENT_FIGURE = "Clean faces: mean cosine to the old embedding"
MIN_AGREEMENT = 0.95
_MAD_TO_STD = 1.4826
_OUTLIER_STD_COUNT = 5

MIN_CONCURRENT_PAIR_COUNT = 20
JUDGED_METRICS = ("tar@far=1e-1", "tar@far=1e-2")
TOLERANCE_WITHOUT_INTERVAL = 2.0
"""The percentage points that a TAR may fall by if there are too few tracks for an interval."""


class Comparison(NamedTuple):
    """The original and the fine-tuned model on held-out identities.

    Attributes:
        figures: The value of each figure before and after fine-tuning, by its name. Small faces are simulated.
        harm: How the fine-tuned model is worse than the original, or None if it is not.
        image_count: The number of held-out images.
        tracks: With footage, the results of the models "Before" and "After" on its held-out tracks.
    """

    figures: dict[str, tuple[float, float]]
    harm: str | None
    image_count: int
    tracks: Report | None = None


class _Measurement(NamedTuple):
    figures: dict[str, float]
    hit_rates: Tensor
    """For each image, the fraction of its damaged versions whose best match is that image."""


def make_comparison_table(comparison: Comparison) -> Table:
    """Format the figures as a table."""
    table = Table(f"{comparison.image_count} images of held-out identities", box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("Before", justify="right")
    table.add_column("After", justify="right")
    for name, (before, after) in comparison.figures.items():
        decimal_count = 1 if name.endswith("(%)") else 3
        table.add_row(name, f"{before:.{decimal_count}f}", f"{after:.{decimal_count}f}")
    return table


def compute_unit_embeddings(embed: Embed, images: Tensor, progress_title: str | None = None) -> Tensor:
    """Embed uint8 images without mirror fusion, as insightface deploys a model, and normalize the embeddings."""
    batches: Any = images.split(BATCH_SIZE)
    if progress_title:
        batches = track_progress(batches, progress_title, len(batches), "batch ")
    embeddings = [embed(to_model_input(batch)).float().cpu() for batch in batches]
    return F.normalize(torch.cat(embeddings))


def compare_models(
    old_embed: Embed, new_embed: Embed, images: Tensor, distractors: Tensor, tracks: TrackSet | None = None
) -> Comparison:
    """Match damaged versions of the uint8 `images` against the old model's embeddings of them, plus `distractors`.

    Unless that shows harm, also evaluate both models on `tracks`, a result of `add_impostor_pairs`.
    """
    images_by_condition = {CLEAN: images}
    for side in SIMULATED_SIDES:
        images_by_condition[f"simulated {side} px"] = _simulate_small_faces(images, side)
    old_embeddings = {name: compute_unit_embeddings(old_embed, batch) for name, batch in images_by_condition.items()}
    new_embeddings = {name: compute_unit_embeddings(new_embed, batch) for name, batch in images_by_condition.items()}
    gallery = torch.cat([old_embeddings[CLEAN], distractors])
    is_impostor = _find_impostor_pairs(old_embeddings[CLEAN] @ gallery.T)
    before = _measure_model(old_embeddings, gallery, is_impostor)
    after = _measure_model(new_embeddings, gallery, is_impostor)

    gains = after.hit_rates - before.hit_rates
    standard_error = gains.std() / len(gains) ** 0.5
    harm = None
    if not after.figures[AGREEMENT_FIGURE] >= MIN_AGREEMENT:  # NaN also fails.
        harm = f"its clean embeddings have a mean cosine below {MIN_AGREEMENT} to the old ones"
    elif gains.mean() < -standard_error:
        harm = "it identifies fewer of the damaged faces"
    figures = {name: (value, after.figures[name]) for name, value in before.figures.items()}
    if harm or not tracks:
        return Comparison(figures, harm, len(images))
    report = evaluate_tracks(old_embed, tracks, model="Before", progress=True)
    report.extend(evaluate_tracks(new_embed, tracks, model="After", progress=True))
    report.add_differences()
    return Comparison(figures, describe_track_harm(report), len(images), report)


def _find_impostor_pairs(cosines: Tensor) -> Tensor:
    """Treat two images as different identities unless their cosine is an outlier among all `cosines`."""
    median = cosines.median()
    robust_std = _MAD_TO_STD * (cosines - median).abs().median()
    return cosines <= median + _OUTLIER_STD_COUNT * robust_std


def _measure_model(embeddings_by_condition: dict[str, Tensor], gallery: Tensor, is_impostor: Tensor) -> _Measurement:
    """Compute one model's figures. Embedding i of each condition belongs to the image of `gallery[i]`."""
    clean_embeddings = embeddings_by_condition[CLEAN]
    image_count = len(clean_embeddings)
    figures = {AGREEMENT_FIGURE: float((clean_embeddings * gallery[:image_count]).sum(1).mean())}
    thresholds = {}
    hits = []
    for condition, embeddings in embeddings_by_condition.items():
        scores = embeddings @ gallery.T
        threshold = np.quantile(scores[is_impostor].numpy(), 1 - FAR)
        thresholds[f"Threshold at a FAR of {FAR:g}, {condition}"] = float(threshold)
        if condition != CLEAN:
            hits.append((scores.argmax(1) == torch.arange(image_count)).float())
            figures[f"Rank-1 in the old gallery, {condition} (%)"] = 100 * float(hits[-1].mean())
    return _Measurement({**figures, **thresholds}, torch.stack(hits).mean(0))


def _simulate_small_faces(images: Tensor, side: int) -> Tensor:
    """Shrink, add noise, compress and enlarge with OpenCV, independently of the code that makes the training views."""
    generator = np.random.default_rng(0)
    damaged_images = []
    for image in images.numpy():
        small = cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)
        noisy = small + generator.normal(0, SIMULATED_NOISE_STD, small.shape)
        bgr = noisy[..., ::-1].round().clip(0, 255).astype(np.uint8)
        _, encoded = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, SIMULATED_JPEG_QUALITY])
        decoded: Any = cv2.imdecode(encoded, cv2.IMREAD_COLOR)
        damaged_images.append(cv2.resize(decoded, (FACE_SIZE, FACE_SIZE))[..., ::-1])
    return torch.from_numpy(np.stack(damaged_images))


def add_impostor_pairs(tracks: TrackSet) -> TrackSet:
    """Return held-out `tracks` on which the protocol is defined, or raise a DArFaceError.

    If few tracks are known to share a frame, all pairs of tracks count as impostors.
    """
    if len(tracks.concurrent_tracks) < MIN_CONCURRENT_PAIR_COUNT:
        note = (
            "too few tracks are known to share a frame, so all pairs of tracks count as different people. "
            "A person with several tracks lowers the figures of both models."
        )
        all_pairs = np.stack(np.triu_indices(len(tracks.keys), 1), axis=1)
        tracks = dataclasses.replace(tracks, concurrent_tracks=all_pairs, notes=[*tracks.notes, note])
    try:
        check_tracks(tracks)
    except DArFaceError as error:
        raise DArFaceError(f"The held-out part of the footage cannot be evaluated. {error}") from None
    return tracks


def describe_track_harm(report: Report) -> str | None:
    """Return how the second model is worse, if a TAR over all face sizes falls by more than its standard error."""
    for row in report.rows:
        if "difference" not in row or row["condition"] != ALL_SIZES or row["metric"] not in JUDGED_METRICS:
            continue
        tolerance = TOLERANCE_WITHOUT_INTERVAL
        if "interval" in row:
            low, high = row["interval"]
            tolerance = (high - low) / 4
        if row["difference"] < -tolerance:
            return f"its {row['metric']} on the held-out tracks is {-row['difference']:.1f} points lower"
    return None
