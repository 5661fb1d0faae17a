"""The search direction by autograd through a third-party head, with the head's state unchanged."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from darface_plugin.method.networks import freeze_network, iter_tensors, map_tensors
from darface_plugin.method.search import SearchObjective

SearchLoss = Callable[[Tensor, Tensor], Tensor]
"""Maps embeddings (N, D) and labels (N,) to the loss to increase, as a scalar or one value per image."""


class AutogradLoss:
    """The two functions of a HeadLoss for a `search_loss` that may call `head`."""

    def __init__(self, head: nn.Module, search_loss: SearchLoss) -> None:
        self._head = head
        self._search_loss = search_loss

    def compute_direction(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        with self._open_objective(labels) as objective:
            return objective.compute_direction(embeddings)

    def compare_candidates(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        with self._open_objective(labels) as objective:
            return objective.compare_candidates(embeddings)

    @contextmanager
    def _open_objective(self, labels: Tensor) -> Iterator[SearchObjective]:
        with _preserve_state(self._head, labels.device), freeze_network(self._head):
            yield SearchObjective(lambda embeddings: self._search_loss(embeddings, labels.clone()))


def has_unit_norm(embeddings: Tensor) -> Tensor:
    """Return whether (N, 1) each embedding has a norm of 1, within the precision of bfloat16."""
    return (embeddings.float().norm(dim=1, keepdim=True) - 1).abs() < 0.01


class RecordedCall:
    """A SearchLoss that repeats a training call of `head` with other embeddings and labels.

    Other per-image arguments, such as AdaFace's norms, keep their recorded values. They set the margin, which has
    little effect on the direction.
    """

    def __init__(self, head: nn.Module, args: tuple, kwargs: dict, embeddings: Tensor, labels: Tensor) -> None:
        self._head = head
        self._batch_size = len(embeddings)
        self._embeddings = embeddings.detach()
        self._takes_unit_embeddings = bool(has_unit_norm(self._embeddings).all())
        self._labels = labels.flatten().clone()
        self._arguments = map_tensors(
            lambda tensor: self._embeddings if tensor is embeddings else tensor.detach().clone(), (args, kwargs)
        )
        tensors = iter_tensors(self._arguments)
        self._label_ids = {id(tensor) for tensor in tensors if self._holds_labels(tensor)}

    @torch.enable_grad()
    def __call__(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        if not embeddings.requires_grad:  # The loss is found among the head's outputs by its gradient.
            return self(embeddings.detach().requires_grad_(), labels).detach()
        if self._takes_unit_embeddings:  # The loop may normalize between the backbone and the head.
            embeddings = F.normalize(embeddings)

        def substitute_argument(tensor: Tensor) -> Tensor:
            if tensor is self._embeddings:
                return embeddings.to(tensor.dtype)
            if id(tensor) in self._label_ids:
                return labels.view(-1, *tensor.shape[1:]).to(tensor.dtype)
            if tensor.shape[:1] == (self._batch_size,):
                return tensor[torch.arange(len(embeddings), device=tensor.device) % self._batch_size]
            return tensor

        args, kwargs = map_tensors(substitute_argument, self._arguments)
        output = self._head.forward(*args, **kwargs)  # `forward` bypasses the plugin's hooks.
        return _compute_loss(output, labels)

    def _holds_labels(self, tensor: Tensor) -> bool:
        if tensor.is_floating_point() or tensor.numel() != self._batch_size:
            return False
        return torch.equal(tensor.flatten().to(self._labels), self._labels)


def _compute_loss(output: Any, labels: Tensor) -> Tensor:
    """Return the sum of the head's scalar or per-image outputs or, if it has none, a loss from its logits."""
    tensors = [tensor for tensor in iter_tensors(output) if tensor.requires_grad]
    losses = [tensor.mean() for tensor in tensors if tensor.ndim < 2]
    if losses:
        return torch.stack(losses).sum()
    # The widest output is taken as the logits. Unlike cross-entropy, this loss has a gradient for easy images too.
    logits = max(tensors, key=lambda tensor: tensor.shape[1]).float()
    column = labels.view(-1, 1)
    return logits.scatter(1, column, -torch.inf).logsumexp(1) - logits.gather(1, column).flatten()


@contextmanager
def _preserve_state(head: nn.Module, device: torch.device) -> Iterator[None]:
    """Restore the head's attributes, its buffers and the global random state on exit."""
    snapshots = [(module, copy.copy(vars(module))) for module in head.modules()]
    try:
        for module, _ in snapshots:
            module._buffers = map_tensors(torch.clone, module._buffers)
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        for module, attributes in snapshots:
            vars(module).clear()
            vars(module).update(attributes)
