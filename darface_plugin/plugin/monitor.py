"""Reporting: the metrics in the log and in TensorBoard, and a preview of the first batch."""

from __future__ import annotations

import logging
import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from darface_plugin.method.deformer import AdversarialDeformer
from darface_plugin.method.views import SIZE_PREFIX

logger = logging.getLogger("darface")

PREVIEW_IMAGE_COUNT = 8
MAX_RANDOM_STEP_COUNT = 100  # With initial BatchNorm statistics, the search may have no gradient for this long.
MIN_GAIN_INTERVAL = 50  # Measuring the gain of a gradient search costs two forward passes of the views.


class Monitor:
    """Reports the mean of each metric every `log_interval` steps. Only those steps cause a host sync.

    With an interval of 0, it reports no metrics.
    """

    def __init__(self, log_interval: int, output_directory: Path | None) -> None:
        self._log_interval = log_interval
        self._output_directory = output_directory
        self._metric_names: list[str] = []
        self._window: list[Tensor] = []
        self._first_random_step: int | None = None
        self._writer: Any = None

    def write_preview(self, images: Tensor, deformer: AdversarialDeformer) -> None:
        """Write preview.png from loaded images, if there is an output directory."""
        if self._output_directory is not None:
            from darface_plugin.plugin.preview import save_preview  # Deferred: it imports Pillow.

            rgb_images = deformer.config.make_normalization().invert(images[:PREVIEW_IMAGE_COUNT])
            save_preview(rgb_images.float(), deformer, self._output_directory / "preview.png")

    def is_gain_due(self, step: int) -> bool:
        """Return whether the search's gain is measured in the one-based `step`: the first log step, and some others."""
        if not self._log_interval:
            return False
        gain_interval = self._log_interval * math.ceil(MIN_GAIN_INTERVAL / self._log_interval)
        return (step - self._log_interval) % gain_interval == 0

    def record_metrics(self, step: int, metrics: dict[str, Tensor]) -> None:
        if not self._log_interval:
            return
        if metrics.keys() - self._metric_names:
            self._metric_names = list(metrics)
            self._window.clear()
        if list(metrics) == self._metric_names:  # An incomplete last batch has fewer metrics.
            self._window.append(torch.stack([value.float() for value in metrics.values()]))
        if step % self._log_interval or not self._window:
            return
        means = drop_unmeasured(dict(zip(self._metric_names, torch.stack(self._window).nanmean(0).tolist())))
        self._window.clear()
        sizes = {name.removeprefix(SIZE_PREFIX): value for name, value in means.items() if name.startswith(SIZE_PREFIX)}
        others = {name: value for name, value in means.items() if not name.startswith(SIZE_PREFIX)}
        logger.info("DArFace step %d   %s", step, _format_values(others))
        if sizes:
            logger.info("DArFace parameter sizes   %s", _format_values(sizes))
        self._write_scalars(step, means)
        self._warn_if_search_is_random(step, means.get("random_share", 0))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _write_scalars(self, step: int, means: dict[str, float]) -> None:
        if self._output_directory is None or not find_spec("tensorboard"):
            return
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # A separate directory, because TensorBoard follows only the newest event file of each.
            self._writer = SummaryWriter(str(self._output_directory / "tensorboard" / "darface"))
        for name, value in means.items():
            self._writer.add_scalar(f"darface/{name}", value, step)
        self._writer.flush()

    def _warn_if_search_is_random(self, step: int, random_share: float) -> None:
        if random_share < 0.5:
            self._first_random_step = None
        elif self._first_random_step is None:
            self._first_random_step = step
        elif step - self._first_random_step >= MAX_RANDOM_STEP_COUNT:
            logger.warning(
                "DArFace: since step %d most views have had no usable loss or gradient, so they are random. "
                "Check that the backbone returns finite embeddings in eval mode.",
                self._first_random_step,
            )
            self._first_random_step = step


def drop_unmeasured(metrics: dict[str, float]) -> dict[str, float]:
    """Omit the search's statistics that are NaN, which marks those that were not measured. A NaN loss stays."""

    def is_statistic(name: str) -> bool:
        return name in ("random_share", "search_gain") or name.startswith(SIZE_PREFIX)

    return {name: value for name, value in metrics.items() if not (is_statistic(name) and math.isnan(value))}


def _format_values(values: dict[str, float]) -> str:
    return "   ".join(f"{name} {value:.4f}" for name, value in values.items())
