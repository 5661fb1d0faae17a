"""Hooks that turn the loss from the head's single training call into the full DArFace objective (Eq. 2)."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from darface_plugin.errors import make_input_error
from darface_plugin.heads.adapter import HeadAdapter
from darface_plugin.heads.softmax import compute_image_losses
from darface_plugin.method.config import DArFaceConfig
from darface_plugin.method.losses import AnchorLoss, ContrastiveConsistencyLoss
from darface_plugin.method.networks import find_embeddings, iter_tensors, replace_tensor
from darface_plugin.method.views import Views
from darface_plugin.plugin.hooks import PicklableHook, register_argument_hook

GROUP_NAMES = ("clean", "global", "local")
MAX_SKIPPED_BATCH_COUNT = 20

ConsistencyLoss = Callable[[Tensor, Tensor], Tensor]
"""Maps the embeddings (pairs, D) of the global and of the local views to a scalar."""

_MATRIX_PRODUCT_NODES = ("MmBackward", "AddmmBackward")


@dataclass
class PendingStep:
    """The state of one step, from `augment` until its loss is complete."""

    batch: Views
    group_sizes: tuple[int, int, int]
    anchors: Tensor | None
    progress: Tensor | None
    """The strength of the progress curriculum, which scales the contrastive term. None under the step ramp."""
    embeddings: Tensor | None = None
    metrics: dict[str, Tensor] = field(default_factory=dict)
    correction: Tensor | float = 0
    """The weighted mean of the images' losses, minus their plain mean."""
    backward_calls: list[bool] = field(default_factory=list)
    """One entry for each backward pass that ran before the loss was complete."""


class Objective:
    """Modifies the one training call of the head that follows `begin_step`, and no other call.

    `on_head_call(args, kwargs, embeddings, labels)` runs before that call and returns its `args`. `on_loss(step)` runs
    when the loss is complete.
    """

    def __init__(
        self,
        config: DArFaceConfig,
        adapter: HeadAdapter,
        consistency_loss: ConsistencyLoss | None,
        on_head_call: Callable[[tuple, dict, Tensor, Tensor], tuple],
        on_loss: Callable[[PendingStep], None],
    ) -> None:
        self._config = config
        self._adapter = adapter
        self._on_head_call = on_head_call
        self._on_loss = on_loss
        self._consistency_loss = ContrastiveConsistencyLoss() if consistency_loss is None else consistency_loss
        self._anchor_loss = AnchorLoss()
        self._step: PendingStep | None = None
        self._is_in_head_call = False
        self._skipped_batch_count = 0
        self._handles = [
            register_argument_hook(adapter.wrapper, self._start_head_call),
            adapter.wrapper.register_forward_hook(PicklableHook(self._end_head_call)),
        ]
        if adapter.reduction:
            self._handles.append(adapter.reduction.register_forward_pre_hook(PicklableHook(self._weight_reduction)))

    def discard_step(self) -> None:
        """Forget an incomplete step. A batch may be skipped, but none may be trained on without the objective."""
        step = self._step
        self._step = None
        self._is_in_head_call = False
        was_skipped = step is not None and step.embeddings is None
        self._skipped_batch_count = self._skipped_batch_count + 1 if was_skipped else 0
        if step and step.backward_calls:
            remedy = "Add this line after the loss is computed, before the backward pass: loss = darface.finish(loss)"
            raise make_input_error("The head", "a loss, or a call of finish", "logits, and no call of finish", remedy)
        if self._skipped_batch_count > MAX_SKIPPED_BATCH_COUNT:
            remedy = "Call head(embeddings, ...) on each augmented batch, not head.forward or head.weight."
            received = f"{self._skipped_batch_count} batches with none"
            raise make_input_error("augment", "a head call after it", received, remedy)

    def begin_step(self, step: PendingStep) -> None:
        """Apply the objective to the next training call of the head."""
        self._step = step

    def finish(self, loss: Tensor) -> Tensor:
        """Complete a loss that was computed outside the head."""
        if self._step is None or self._step.embeddings is None:
            return loss
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            received = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise make_input_error("finish", "the mean loss of the batch", received, "Call it after the criterion.")
        return self._complete_loss(self._step, loss)

    def remove_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _start_head_call(self, args: tuple, kwargs: dict) -> tuple:
        step = self._step
        self._is_in_head_call = False
        if step is None or (step.embeddings is not None and step.embeddings.requires_grad):
            return args
        batch_size = sum(step.group_sizes)
        embeddings = find_embeddings(args, self._adapter.embedding_widths) if args else None
        if embeddings is None or len(embeddings) != batch_size:
            if not torch.is_grad_enabled():
                return args
            raise make_input_error(
                "The head call after augment",
                f"the embeddings of its {batch_size} images as the first argument",
                "only keyword arguments" if embeddings is None else f"{len(embeddings)} embeddings",
                "Call head(backbone(images), labels) on the whole batch that augment returned.",
            )
        self._is_in_head_call = True
        if not torch.is_grad_enabled():
            step.embeddings = embeddings.detach()
            return args
        step.embeddings = embeddings
        return self._on_head_call(args, kwargs, embeddings, step.batch.labels)

    def _end_head_call(self, head: nn.Module, inputs: tuple, output: Any) -> Any:
        step = self._step
        was_in_head_call = self._is_in_head_call
        self._is_in_head_call = False
        if step is None or not was_in_head_call:
            return None
        loss = self._find_loss(step, output)
        if loss is not None:
            return replace_tensor(output, loss, self._complete_loss(step, loss))
        if step.embeddings is not None and step.embeddings.requires_grad:
            backward_calls = step.backward_calls  # A hook that held `step` would form a reference cycle.
            step.embeddings.register_hook(lambda gradient: backward_calls.append(True))
        return None

    def _find_loss(self, step: PendingStep, output: Any) -> Tensor | None:
        """Return the classification loss in the head's output. A scalar next to logits may be only a regularizer."""
        tensors = list(iter_tensors(output))
        for tensor in tensors:
            if tensor.numel() != 1 or not tensor.is_floating_point():
                continue
            if len(tensors) == 1 or self._adapter.reduction:
                return tensor
            logits = self._find_logits(step, tensor)
            if logits and logits.is_softmax:
                return tensor
        return None

    def _find_logits(self, step: PendingStep, loss: Tensor) -> LogitsNode | None:
        assert step.embeddings is not None
        centres = self._adapter.get_centres(step.embeddings.shape[1])
        return find_logits(loss, step.embeddings, len(self._adapter.matrix if centres is None else centres))

    def _weight_reduction(self, reduction: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """Weight each image where it enters the head's reduction, so that the centres' gradient is weighted too."""
        if self._step is None or not self._is_in_head_call:
            return
        losses_or_logits = inputs[0]
        holds_losses = losses_or_logits.ndim == 1
        image_losses = losses_or_logits.detach() if holds_losses else compute_image_losses(*inputs[:2])
        weights = self._record_image_losses(self._step, image_losses)
        if weights is not None and losses_or_logits.requires_grad:
            scale = weights if holds_losses else weights[:, None]
            losses_or_logits.register_hook(lambda gradient: gradient * scale)

    def _weight_logits(self, step: PendingStep, loss: Tensor, embeddings: Tensor) -> None:
        """Weight each image at the logits, for a head that has no reduction module."""
        logits = self._find_logits(step, loss)
        image_losses = logits.get_image_losses(step.batch.labels) if logits else None
        if image_losses is not None:
            self._record_image_losses(step, image_losses)
        template = embeddings.new_empty(1, len(embeddings), dtype=torch.float32)
        weights = _make_image_weights(self._config, step.group_sizes, template)
        if weights is None:
            return
        if logits is None:
            remedy = "Do not compile the head, or set view_weight=1 and weighting='mean'."
            raise make_input_error("The loss", "one computed from the head's logits", "one with no logits", remedy)
        logits.scale_gradients(weights.flatten())

    def _record_image_losses(self, step: PendingStep, image_losses: Tensor) -> Tensor | None:
        """Store the metrics and the correction for the losses of one rank or of all. Return the images' weights."""
        losses_by_rank = image_losses.view(-1, sum(step.group_sizes))
        groups = zip(GROUP_NAMES, losses_by_rank.split(list(step.group_sizes), dim=1))
        step.metrics = {name: losses.mean() for name, losses in groups if losses.numel()}
        weights = _make_image_weights(self._config, step.group_sizes, losses_by_rank)
        if weights is None:
            return None
        step.correction = (losses_by_rank * (weights - 1)).mean()
        return weights.flatten()

    def _complete_loss(self, step: PendingStep, loss: Tensor) -> Tensor:
        embeddings = step.embeddings
        assert embeddings is not None
        if not self._adapter.reduction and loss.requires_grad:
            self._weight_logits(step, loss, embeddings)
        # `correction` changes the logged value only; the hook on the logits scales the gradient.
        loss = loss + step.correction
        if step.group_sizes[2]:
            contrastive = self._compute_contrastive_term(step, embeddings)
            strength = 1 if step.progress is None else step.progress
            loss = loss + self._config.contrastive_weight * strength * contrastive
            step.metrics["contrastive"] = contrastive.detach()
        if step.anchors is not None:
            anchor = self._anchor_loss(embeddings, step.anchors)
            loss = loss + self._config.anchor_weight * anchor
            step.metrics["anchor"] = anchor.detach()
        step.metrics["total"] = loss.detach().reshape(()).clone()
        if torch.is_grad_enabled():  # After a call without gradients, the training call may still follow.
            self._step = None
        self._on_loss(step)
        return loss

    def _compute_contrastive_term(self, step: PendingStep, embeddings: Tensor) -> Tensor:
        _, global_embeddings, local_embeddings = embeddings.split(list(step.group_sizes))
        pair_count = len(local_embeddings)
        global_embeddings = global_embeddings[:pair_count]
        if step.progress is not None:
            # A pair that the curriculum skipped holds two different images. It becomes a pair of equal embeddings.
            _, global_sources, local_sources = step.batch.source_indices.split(list(step.group_sizes))
            is_pair = global_sources[:pair_count] == local_sources
            local_embeddings = torch.where(is_pair[:, None], local_embeddings, global_embeddings)
        loss = self._consistency_loss(global_embeddings, local_embeddings)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            received = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise make_input_error("consistency_loss", "a scalar tensor", received, "Return the mean over the pairs.")
        return loss.reshape(())


def _make_image_weights(config: DArFaceConfig, group_sizes: tuple[int, int, int], template: Tensor) -> Tensor | None:
    """Return weights like `template` (ranks, N) that turn the plain mean into the objective, or None if all are 1."""
    batch_size = sum(group_sizes)
    clean_count = group_sizes[0]
    view_count = batch_size - clean_count
    if not clean_count or not view_count or (config.weighting == "mean" and config.view_weight == 1):
        return None
    if config.weighting == "sum":
        clean_weight = batch_size / clean_count
        view_weight = batch_size / view_count
    else:
        clean_weight = batch_size / (clean_count + config.view_weight * view_count)
        view_weight = clean_weight * config.view_weight
    weights = torch.full_like(template, view_weight)
    weights[:, :clean_count].fill_(clean_weight)
    return weights


class LogitsNode(NamedTuple):
    """The autograd node of a tensor (N, classes), through which the gradient of each image's loss passes."""

    node: Any
    is_softmax: bool

    def get_image_losses(self, labels: Tensor) -> Tensor | None:
        """Return each image's cross-entropy, or None if the loss is not a cross-entropy."""
        if not self.is_softmax:
            return None
        log_probabilities = self.node._saved_result.detach()
        return -log_probabilities.gather(1, labels.view(-1, 1)).flatten().float()

    def scale_gradients(self, weights: Tensor) -> None:
        """Multiply the gradient of each image's logits by `weights` (N,) in the backward pass."""

        def scale_gradient(gradients: tuple[Tensor, ...]) -> tuple[Tensor]:
            return ((gradients[0] * weights[:, None]).to(gradients[0].dtype),)

        self.node.register_prehook(scale_gradient)


def find_logits(loss: Tensor, embeddings: Tensor, class_count: int) -> LogitsNode | None:
    """Find the softmax over `class_count` classes between `loss` and `embeddings`, or else the last matrix product."""
    pending = deque([loss.grad_fn])
    visited = {None, embeddings.grad_fn}
    last_product = None
    while pending:
        node: Any = pending.popleft()
        if node in visited:
            continue
        visited.add(node)
        if node.name().startswith("LogSoftmaxBackward") and node._saved_result.shape == (len(embeddings), class_count):
            return LogitsNode(node, is_softmax=True)
        if last_product is None and node.name().startswith(_MATRIX_PRODUCT_NODES):
            last_product = LogitsNode(node, is_softmax=False)
        pending.extend(input_node for input_node, _ in node.next_functions)
    return last_product
