"""Cosines and cross-entropy over one rank's shard of the classes, with few memory passes and no host sync."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from darface_plugin._utils.distributed import all_reduce_max_, all_reduce_sum_
from darface_plugin.method.tensors import disable_autocast

MAX_LOSS = -math.log(1e-30)  # The host clamps an image's loss to this value, but not its gradient.


def locate_labels(labels: Tensor, class_start: int, class_count: int) -> tuple[Tensor, Tensor]:
    """Return each label's column (N, 1) in a shard, clamped, and whether (N, 1) the shard holds that class."""
    column = labels.reshape(-1, 1) - class_start
    clamped_column = column.clamp(0, class_count - 1)
    return clamped_column, clamped_column == column


def compute_inverse_norms(centres: Tensor) -> Tensor:
    """Return 1 / norm for each row of `centres`, with F.normalize's epsilon."""
    return torch.linalg.vector_norm(centres, dim=1).clamp_(min=1e-12).reciprocal_()


def make_interclass_mask(cosines: Tensor, threshold: float, column: Tensor, is_local: Tensor) -> Tensor:
    """Return True where the cosine to a class other than the image's own exceeds `threshold`."""
    mask = cosines > threshold
    return mask.scatter_(1, column, mask.gather(1, column) & ~is_local)


class Cosines(torch.autograd.Function):
    """unit_embeddings @ normalize(centres).T, without a normalized copy of the centres."""

    @staticmethod
    def forward(ctx: Any, unit_embeddings: Tensor, centres: Tensor) -> Tensor:
        inverse_norms = compute_inverse_norms(centres)
        cosines = (unit_embeddings @ centres.T).mul_(inverse_norms)
        ctx.save_for_backward(unit_embeddings, centres, inverse_norms, cosines)
        return cosines

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        unit_embeddings, centres, inverse_norms, cosines = ctx.saved_tensors
        gradient = gradient * inverse_norms
        radial_gradient = (gradient * cosines).sum(0).mul_(inverse_norms)
        with disable_autocast(gradient):
            embedding_gradient = gradient @ centres
            centre_gradient = (gradient.T @ unit_embeddings).addcmul_(centres, radial_gradient[:, None], value=-1)
        return embedding_gradient, centre_gradient


class ShardedCrossEntropy(torch.autograd.Function):
    """Each image's cross-entropy (N,) over the classes of all ranks.

    The logits are `scale` * `cosines`, with `target` replacing the cosine to the image's own class where `is_local`.
    `slope` is the derivative of `target` with respect to that cosine.
    """

    @staticmethod
    def forward(
        ctx: Any, cosines: Tensor, column: Tensor, is_local: Tensor, target: Tensor, slope: Tensor, scale: float
    ) -> Tensor:
        target_logit = torch.where(is_local, target, cosines.gather(1, column)) * scale
        logits = (cosines * scale).scatter_(1, column, target_logit)
        max_logit = all_reduce_max_(logits.amax(1, keepdim=True))
        exponentials = logits.sub_(max_logit).exp_()
        local_sum = exponentials.sum(1, keepdim=True)
        local_target_logit = (target_logit - max_logit).masked_fill_(~is_local, 0)
        exponential_sum, target_logit = all_reduce_sum_(torch.stack([local_sum, local_target_logit]))
        ctx.save_for_backward(exponentials, exponential_sum, column, is_local, slope)
        ctx.scale = scale
        return (exponential_sum.log() - target_logit).clamp_(max=MAX_LOSS).flatten()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        exponentials, exponential_sum, column, is_local, slope = ctx.saved_tensors
        gradient = gradient[:, None] * ctx.scale
        cosine_gradient = exponentials * (gradient / exponential_sum)
        target_gradient = cosine_gradient.gather(1, column)
        target_gradient = torch.where(is_local, (target_gradient - gradient) * slope, target_gradient)
        return cosine_gradient.scatter_(1, column, target_gradient), None, None, None, None, None


@torch.no_grad()
def compute_image_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each image's cross-entropy from a host head's logits. Its label -1 denotes a class on another rank."""
    column, is_local = locate_labels(labels, 0, logits.shape[1])
    return ShardedCrossEntropy.apply(logits, column, is_local, logits.gather(1, column), is_local, 1.0)
