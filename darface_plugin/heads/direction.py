"""An embedding's margin loss and the direction in which it increases, computed from the class centres alone."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from darface_plugin._utils.distributed import all_gather, all_reduce_max_, all_reduce_sum_, get_local_shard
from darface_plugin.heads.softmax import compute_inverse_norms, locate_labels, make_interclass_mask
from darface_plugin.method.tensors import disable_autocast, promote_to_float32

MAX_CHUNK_LOGIT_COUNT = 1 << 24  # 64 MB of logits at a time, for any number of classes.


@torch.no_grad()
def compute_cosine_loss(
    embeddings: Tensor, labels: Tensor, centres: Tensor, class_start: int | None, scale: float, threshold: float
) -> tuple[Tensor, Tensor]:
    """Return, per image, logsumexp(s cos to other classes) - s cos to its own, and a positive multiple of its gradient.

    The host's ArcFace and CosFace gradients have exactly this direction for any margin, but they vanish for
    well-classified images, and this one does not. `threshold` is that of interclass filtering. With a `class_start`,
    `centres` is this rank's shard, and all ranks must call this function together.
    """
    with disable_autocast(embeddings):
        centres = promote_to_float32(centres)
        embeddings = embeddings.to(centres.dtype)
        # With initial BatchNorm statistics, the squares of the embeddings can overflow.
        unit_embeddings = F.normalize(embeddings / embeddings.abs().amax(1, keepdim=True))
        all_embeddings = unit_embeddings
        if class_start is not None:
            all_embeddings = all_gather(unit_embeddings)
            labels = all_gather(labels) - class_start

        max_logit, negative_sum, weight_sum = _sum_negative_centres(all_embeddings, labels, centres, scale, threshold)
        column, is_local = locate_labels(labels, 0, len(centres))
        positive = F.normalize(centres[column.flatten()]) * is_local
        if class_start is not None:
            global_max_logit = all_reduce_max_(max_logit.clone())
            rescale = (max_logit - global_max_logit).exp()
            max_logit = get_local_shard(global_max_logit)
            sums = all_reduce_sum_(torch.cat([negative_sum * rescale, weight_sum * rescale, positive], dim=1))
            width = embeddings.shape[1]
            negative_sum, weight_sum, positive = get_local_shard(sums).split([width, 1, width], dim=1)

        gradient = negative_sum / weight_sum - positive
        losses = (max_logit + weight_sum.log()).flatten() - scale * (unit_embeddings * positive).sum(1)
        return losses, remove_radial_component(gradient, unit_embeddings)


@torch.no_grad()
def compute_linear_loss(embeddings: Tensor, labels: Tensor, layer: nn.Linear) -> tuple[Tensor, Tensor]:
    """Return the same for a linear classifier, whose logits are not cosines."""
    with disable_autocast(embeddings):
        weight = promote_to_float32(layer.weight)
        logits = embeddings.to(weight.dtype) @ weight.T + (0 if layer.bias is None else layer.bias)
        negative_logits = logits.scatter(1, labels[:, None], -torch.inf)
        losses = negative_logits.logsumexp(1) - logits.gather(1, labels[:, None]).flatten()
        return losses, negative_logits.softmax(1) @ weight - weight[labels]


def remove_radial_component(gradient: Tensor, unit_embeddings: Tensor) -> Tensor:
    """Project each row of `gradient` onto the plane that is tangent to the unit sphere at its embedding."""
    return gradient - unit_embeddings * (gradient * unit_embeddings).sum(1, keepdim=True)


def _sum_negative_centres(
    unit_embeddings: Tensor, labels: Tensor, centres: Tensor, scale: float, threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Run an online softmax over this shard's other classes.

    Returns the maximum logit (N, 1), the sum (N, D) of the unit centres weighted by exp(logit - maximum), and the sum
    (N, 1) of those weights.
    """
    max_logit = unit_embeddings.new_full((len(unit_embeddings), 1), -scale)
    negative_sum = torch.zeros_like(unit_embeddings)
    weight_sum = torch.zeros_like(max_logit)
    chunk_size = max(1, MAX_CHUNK_LOGIT_COUNT // len(unit_embeddings))
    for start in range(0, len(centres), chunk_size):
        chunk = centres[start : start + chunk_size]
        inverse_norms = compute_inverse_norms(chunk)
        logits = (unit_embeddings @ chunk.T).mul_(inverse_norms * scale)
        column, is_local = locate_labels(labels, start, len(chunk))
        if threshold > 0:
            is_filtered = make_interclass_mask(logits, threshold * scale, column, is_local)
            logits.masked_fill_(is_filtered, 0)
        logits.scatter_(1, column, logits.gather(1, column).masked_fill_(is_local, -torch.inf))

        previous_max_logit = max_logit
        max_logit = max_logit.maximum(logits.amax(1, keepdim=True))
        rescale = (previous_max_logit - max_logit).exp()
        weights = logits.sub_(max_logit).exp_()
        weight_sum = weights.sum(1, keepdim=True).addcmul_(weight_sum, rescale)
        if threshold > 0:
            weights.masked_fill_(is_filtered, 0)
        negative_sum = (weights.mul_(inverse_norms) @ chunk).addcmul_(negative_sum, rescale)
    return max_logit, negative_sum, weight_sum
