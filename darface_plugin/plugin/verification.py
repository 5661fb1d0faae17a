"""The inferences about a user's modules, each verified once against a real training step.

The embeddings among the backbone's outputs are compared with the tensor that the head receives. The search direction
from the inferred class centres is fast and needs no call of the head. For a head that is not known, it is compared
with the gradient that the first backward pass sends through the head, which needs no extra backward pass.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from darface_plugin._utils import distributed
from darface_plugin.errors import DArFaceError, make_input_error
from darface_plugin.heads.adapter import HeadAdapter, remove_radial_component
from darface_plugin.heads.autograd import AutogradLoss, RecordedCall, SearchLoss, has_unit_norm
from darface_plugin.method.networks import find_embedding_candidates, replace_tensor
from darface_plugin.plugin.hooks import PicklableHook

logger = logging.getLogger("darface")

# Thresholds on the mean cosine to the training gradient.
EXACT_COSINE = 0.97  # The centres' direction is used without trying autograd.
CLOSE_COSINE = 0.9  # It is used if the head cannot be called again.
SAME_CLASS_COSINE = 0.55  # The term of the image's own class agrees. The other classes' terms alone give 0.5 at most.
MIN_RELATIVE_NORM = 1e-3  # Gradients below this fraction of the batch's largest are dominated by rounding.

MIN_MATCH_COSINE = 0.5  # Normalization between the backbone and the head gives 1, and dropout of 0.5 gives 0.7.
MAX_OBSERVED_CALL_COUNT = 8  # A loop may call the backbone several times in a step.


@dataclass
class _Observation:
    """One training call of the head."""

    embeddings: Tensor
    centre_direction: Tensor
    recorded_call: RecordedCall | None
    autograd_direction: Tensor
    gradient: Tensor | None = None


class DirectionVerifier:
    """Provides the search direction: from the centres where that is right, and otherwise by autograd.

    Attributes:
        has_valid_centres: Whether the adapter's centres are the head's, or None while that is unverified.
        loss: The source of the search's losses and directions.
    """

    def __init__(self, adapter: HeadAdapter, search_loss: SearchLoss | None, uses_search: bool) -> None:
        self._adapter = adapter
        self.loss: HeadAdapter | AutogradLoss = AutogradLoss(adapter.head, search_loss) if search_loss else adapter
        self._needs_direction = uses_search and search_loss is None
        self._observation: _Observation | None = None
        self.has_valid_centres: bool | None = True if adapter.is_known else None

    def observe_call(self, args: tuple, kwargs: dict, embeddings: Tensor, labels: Tensor) -> tuple:
        """Record a training call of an unverified head, and return `args` with a hook on the embeddings' gradient."""
        if self.has_valid_centres is not None or not embeddings.requires_grad:
            return args
        recorded_call = None
        is_collective = self._adapter.class_start is not None or self._adapter.reduction is not None
        if self._needs_direction and not is_collective:
            recorded_call = RecordedCall(self._adapter.head, args, kwargs, embeddings, labels)
        observation = _Observation(
            embeddings=embeddings.detach().float(),
            centre_direction=self._adapter.compute_direction(embeddings.detach(), labels),
            recorded_call=recorded_call,
            autograd_direction=self._try_recorded_call(recorded_call, embeddings.detach(), labels),
        )
        self._observation = observation

        def record_gradient(gradient: Tensor) -> None:
            observation.gradient = gradient.detach().float()

        # An alias receives only the head's gradient, without that of the contrastive term.
        alias = embeddings.view_as(embeddings)
        alias.register_hook(record_gradient)
        return replace_tensor(args, embeddings, alias)

    def verify_direction(self) -> None:
        """Choose the direction, once a step has had a finite gradient. All ranks must call it before each step."""
        if self.has_valid_centres is not None:
            return
        observation = self._observation
        self._observation = None
        sums = torch.zeros(3, device=self._adapter.matrix.device)
        if observation is not None and observation.gradient is not None:
            sums += _sum_cosines(observation, observation.gradient)
        image_count, centre_sum, autograd_sum = distributed.all_reduce_sum_(sums).tolist()
        if not image_count:
            return
        centre_cosine = centre_sum / image_count
        autograd_cosine = autograd_sum / image_count
        if self._needs_direction and centre_cosine < EXACT_COSINE:
            recorded_call = observation.recorded_call if observation else None
            self._choose_fallback(recorded_call, centre_cosine, autograd_cosine)
        self.has_valid_centres = centre_cosine >= SAME_CLASS_COSINE

    def _choose_fallback(self, call: RecordedCall | None, centre_cosine: float, autograd_cosine: float) -> None:
        head_name = type(self._adapter.head).__name__
        # A head that samples its classes has other negatives in each call.
        min_centre_cosine = SAME_CLASS_COSINE if self._adapter.is_sampled else CLOSE_COSINE
        if call is not None and autograd_cosine >= max(SAME_CLASS_COSINE, centre_cosine):
            self.loss = AutogradLoss(self._adapter.head, call)
            logger.info(
                "DArFace: the search uses autograd through %s, because the direction from its largest matrix has a "
                "cosine of %.2f to its gradient. attach(..., search_loss=f) overrides this.",
                head_name,
                centre_cosine,
            )
        elif centre_cosine < min_centre_cosine:
            remedy = (
                "Pass attach(..., search_loss=f), where f(embeddings, labels) returns the loss for a batch of any "
                "size, or set search=False."
            )
            expected = "a direction that agrees with the head's gradient"
            received = f"a cosine of {max(centre_cosine, autograd_cosine):.2f}"
            raise make_input_error(f"The search through {head_name}", expected, received, remedy)

    def _try_recorded_call(self, call: RecordedCall | None, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Repeat the call as the search would: on fewer images, at other positions. Return NaN if the head fails."""
        direction = torch.full_like(embeddings, torch.nan, dtype=torch.float32)
        if call is not None:
            try:
                direction[1:] = AutogradLoss(self._adapter.head, call).compute_direction(embeddings[1:], labels[1:])
            except Exception as error:  # Third-party code, for example an assertion on the batch size.
                logger.debug("DArFace: the head cannot be called by the search: %r", error)
        return direction


def _sum_cosines(observation: _Observation, gradient: Tensor) -> Tensor:
    """Return the number of usable images, and the sums of their cosines for the two candidate directions."""
    embeddings = observation.embeddings
    # If the backbone normalizes its output, the radial component of a gradient has no effect.
    is_unit = has_unit_norm(embeddings)

    def project_direction(direction: Tensor) -> Tensor:
        return remove_radial_component(direction.float(), embeddings * is_unit)

    gradient = project_direction(gradient)
    norms = gradient.norm(dim=1).nan_to_num(0, 0, 0)
    norms[0] = 0  # `_try_recorded_call` omits the first image.
    is_usable = norms > MIN_RELATIVE_NORM * norms.max()
    sums = [is_usable.sum().float()]
    for direction in (observation.centre_direction, observation.autograd_direction):
        cosines = (F.normalize(project_direction(direction), eps=1e-30) * F.normalize(gradient, eps=1e-30)).sum(1)
        sums.append(cosines.nan_to_num(0)[is_usable].sum())
    return torch.stack(sums)


class EmbeddingSelector:
    """Maps the backbone's output to the embeddings.

    The candidates are the tensors whose width fits the head. The first training step shows which of them the head
    receives. An explicit `selector` is used as it is.
    """

    def __init__(
        self, last_stage: nn.Module, widths: Collection[int], selector: Callable[[Any], Tensor] | None
    ) -> None:
        self._widths = widths
        self._selector = selector
        self._candidate_count = 1
        self._observed_outputs: deque[Any] = deque(maxlen=MAX_OBSERVED_CALL_COUNT)
        self.index: int | None = None
        """The position of the embeddings among the candidates, once it has been verified."""
        self._handle = None if selector else last_stage.register_forward_hook(PicklableHook(self._observe_output))

    @property
    def is_ambiguous(self) -> bool:
        """Whether the last output had several candidates, and no training step has yet shown which is right."""
        return self.index is None and self._candidate_count > 1

    def __call__(self, output: Any) -> Tensor:
        if self._selector:
            return self._selector(output)
        candidates = find_embedding_candidates(output, self._widths)
        self._candidate_count = len(candidates)
        # A backbone may return its logits in training mode only.
        return candidates[min(self.index or 0, len(candidates) - 1)]

    def verify_head_input(self, head_input: Tensor) -> None:
        """Match `head_input` against the backbone's output in this training step. It acts only until that succeeds."""
        if self._handle is None or not head_input.isfinite().all():
            return
        # There are no matches if the loop calls `backbone.forward`, or calls the backbone on parts of the batch.
        matches = [
            (_compute_mean_cosine(candidate, head_input), index)
            for output in self._observed_outputs
            for index, candidate in enumerate(self._find_candidates(output))
            if len(candidate) == len(head_input)
        ]
        self.remove_hook()
        best_cosine, best_index = max(matches, default=(0.0, 0))
        if best_cosine >= MIN_MATCH_COSINE:
            self.index = best_index
        elif matches or self.is_ambiguous:
            remedy = (
                "If a module lies between them, pass [backbone, module] as the backbone. Otherwise pass "
                "attach(..., embedding_selector=f), where f maps the backbone's output to the head's input."
            )
            raise make_input_error("The head's input", "one of the backbone's outputs", "another tensor", remedy)

    def remove_hook(self) -> None:
        if self._handle is not None:
            self._handle.remove()
        self._handle = None
        self._observed_outputs.clear()

    def _observe_output(self, module: nn.Module, inputs: tuple, output: Any) -> None:
        self._observed_outputs.append(output)

    def _find_candidates(self, output: Any) -> list[Tensor]:
        try:
            return find_embedding_candidates(output, self._widths)
        except DArFaceError:
            return []


@torch.no_grad()
def _compute_mean_cosine(candidate: Tensor, head_input: Tensor) -> float:
    if candidate.shape != head_input.shape:
        return 0.0
    return float(F.cosine_similarity(candidate.float(), head_input.to(candidate.device).float()).nan_to_num(0).mean())
