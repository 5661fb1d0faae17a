"""The strength of the augmentations, from 0 to 1, as a function of the network's progress or of the step count."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from darface_plugin._utils import distributed
from darface_plugin.heads.adapter import HeadAdapter
from darface_plugin.heads.softmax import locate_labels
from darface_plugin.method.tensors import disable_autocast

logger = logging.getLogger("darface")

DEFAULT_RAMP_STEP_COUNT = 900
"""The length of the step ramp if that of the run is unknown."""

START_ACCURACY = 0.3
FULL_ACCURACY = 0.9
MOMENTUM = 0.05
MAX_NEGATIVE_COUNT = 2048
"""Accuracy is measured against at most this many classes, so that it does not fall as their number grows."""
MIN_CORRECT_LABEL_FRACTION = 0.5

# The loop's own augmentations, such as mixup, limit the accuracy. The strength then rises by itself.
MIN_PLATEAU_STRENGTH = 0.2
PLATEAU_STEP_COUNT = 100
PLATEAU_INCREMENT = 0.005

LOW_STRENGTH = 0.5
FIRST_WARNING_STEP = 2048  # In a run of unknown length, the strength is checked in this step and at each doubling.


class Curriculum:
    """Holds the strength. It is equal on all ranks, and only `state_dict` and the warnings cause a host sync.

    With `follows_progress`, the strength rises linearly from 0 at START_ACCURACY to 1 at FULL_ACCURACY, and never
    falls. The accuracy is a running mean of top-1 accuracy without the margin, on images that no augmentation changed.
    It is divided by the estimated fraction of correct labels, so that label noise does not limit it. That fraction is
    2 * AUC - 1, since a mislabelled image ranks its class at random and a learned one ranks it near the top.
    If the accuracy reaches a plateau after the network has begun to learn, the strength continues to 1 without it.
    """

    def __init__(self, follows_progress: bool, ramp_step_count: float) -> None:
        self.follows_progress = follows_progress
        self._ramp_step_count = ramp_step_count
        # Running means, per image of the batch, of: images measured, top-1 hits, and 2 * AUC - 1.
        self._means = torch.tensor([1.0, 0.0, 0.0])
        self._strength = torch.zeros(())
        self._plateau_step_count = torch.zeros(())
        self._last_step = 0

    @property
    def accuracy(self) -> Tensor:
        """The running accuracy, corrected for label noise."""
        measured, hits, correct_labels = self._means
        return (hits / correct_labels.maximum(MIN_CORRECT_LABEL_FRACTION * measured).clamp(min=1e-30)).clamp(0, 1)

    def get_ramp_strength(self, step: int) -> float:
        """Return the strength of the step ramp in the zero-based `step`."""
        return min(1, (step + 1) / max(1, self._ramp_step_count))

    def get_strength(self, step: int, device: torch.device) -> Tensor:
        """Return the strength in the zero-based `step`, as a scalar on `device`."""
        if not self.follows_progress:
            return torch.full((), self.get_ramp_strength(step), dtype=torch.float32, device=device)
        self._means = self._means.to(device)
        self._strength = self._strength.to(device)
        self._plateau_step_count = self._plateau_step_count.to(device)
        return self._strength

    @torch.no_grad()
    def update(self, adapter: HeadAdapter, embeddings: Tensor, labels: Tensor, is_measured: Tensor, step: int) -> None:
        """Add a training batch to the running accuracy. All ranks must call this together."""
        centres = adapter.get_centres(embeddings.shape[1])
        if centres is None:
            return
        with disable_autocast(embeddings):
            means = _measure_batch(centres, adapter.class_start, embeddings.float(), labels, is_measured, step)
        self._means = self._means.lerp(means.to(self._means), MOMENTUM)
        strength = (self.accuracy - START_ACCURACY) / (FULL_ACCURACY - START_ACCURACY)
        is_on_plateau = (strength <= self._strength) & (self._strength >= MIN_PLATEAU_STRENGTH)
        self._plateau_step_count = (self._plateau_step_count + 1) * is_on_plateau
        min_strength = self._strength + PLATEAU_INCREMENT * (self._plateau_step_count > PLATEAU_STEP_COUNT)
        self._strength = min_strength.maximum(strength).clamp(max=1)
        self._last_step = step

    def check_strength(self, step: int, total_steps: int | None) -> None:
        """Warn of a low strength halfway through the run and at its end, given the number of finished steps."""
        is_doubling = step >= FIRST_WARNING_STEP and math.log2(step).is_integer()
        is_checked = step == total_steps // 2 if total_steps else is_doubling
        if step == total_steps:
            self.check_final_strength()
        elif is_checked:
            self._warn_if_low(f"after {step} steps")

    def check_final_strength(self) -> None:
        """Warn of a low strength, unless no step has run since the last call."""
        if self._last_step:
            self._warn_if_low(f"at the end of the run, after {self._last_step} steps,")
        self._last_step = 0

    def _warn_if_low(self, occasion: str) -> None:
        if self.follows_progress and self._strength < LOW_STRENGTH:
            logger.warning(
                "DArFace: %s the curriculum's strength is %.2f of 1, so the method has hardly been used. It follows "
                "the training accuracy, which is %.2f. Shuffle the batches across classes, train for longer, or set "
                "curriculum='steps'.",
                occasion,
                float(self._strength),
                float(self.accuracy),
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the state as plain Python values."""
        return {
            "follows_progress": self.follows_progress,
            "means": self._means.tolist(),
            "strength": self._strength.item(),
            "plateau_step_count": self._plateau_step_count.item(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the result of `state_dict`. A curriculum that is configured to follow the steps keeps doing so."""
        self.follows_progress = self.follows_progress and state["follows_progress"]
        self._means = torch.tensor(state["means"], dtype=torch.float32)
        self._strength = torch.tensor(state["strength"], dtype=torch.float32)
        self._plateau_step_count = torch.tensor(state.get("plateau_step_count", 0), dtype=torch.float32)


def _measure_batch(
    centres: Tensor, class_start: int | None, embeddings: Tensor, labels: Tensor, is_measured: Tensor, step: int
) -> Tensor:
    """Return the three quantities of `Curriculum._means` for one batch, over all ranks."""
    world_size = distributed.get_world_size()
    is_sharded = class_start is not None
    if is_sharded:
        embeddings = distributed.all_gather(embeddings)
        labels, is_measured = distributed.all_gather(torch.stack([labels, is_measured.long()], dim=1)).unbind(1)
    unit_embeddings = F.normalize(embeddings)
    column, is_local = locate_labels(labels, class_start or 0, len(centres))
    own_cosine = (unit_embeddings * F.normalize(centres[column.flatten()].float())).sum(1, keepdim=True) * is_local
    if is_sharded:
        distributed.all_reduce_sum_(own_cosine)

    # Every `stride`th class is a negative, from an offset that changes with the step. This needs no random state.
    stride = math.ceil(len(centres) * (world_size if is_sharded else 1) / MAX_NEGATIVE_COUNT)
    negative_columns = torch.arange(step % min(stride, len(centres)), len(centres), stride, device=centres.device)
    cosines = unit_embeddings @ F.normalize(centres[negative_columns].float()).T
    is_negative = ~((negative_columns == column) & is_local)
    is_ranked_higher = is_negative & ~(cosines < own_cosine)  # NaN counts as an error.
    counts = torch.stack([is_ranked_higher.sum(1), is_negative.sum(1)]).float()
    if is_sharded:
        distributed.all_reduce_sum_(counts)
    higher_count, negative_count = counts[0], counts[1].clamp(min=1)

    # Both scores have an expectation of 0 for an untrained network, for any number of classes.
    hit = ((higher_count == 0) * (negative_count + 1) - 1) / negative_count
    rank_score = 1 - 2 * higher_count / negative_count
    means = (torch.stack([torch.ones_like(hit), hit, rank_score]) * is_measured).mean(1)
    return means if is_sharded else distributed.all_reduce_sum_(means) / world_size
