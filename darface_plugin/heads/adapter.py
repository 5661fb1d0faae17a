"""A uniform interface to any head, and the search's loss and direction from its class centres alone."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from darface_plugin._utils.distributed import all_gather, all_reduce_max_, all_reduce_sum_, get_local_shard
from darface_plugin.errors import make_input_error
from darface_plugin.heads.margin_head import AdaFace, MarginHead
from darface_plugin.heads.softmax import compute_inverse_norms, locate_labels, make_interclass_mask
from darface_plugin.method.networks import unwrap_module
from darface_plugin.method.tensors import disable_autocast, promote_to_float32

DEFAULT_SCALE = 64.0
HOST_HEAD_NAMES = ("PartialFC_V2", "PartialFC", "PartialFCAdamW")

MAX_CHUNK_LOGIT_COUNT = 1 << 24  # 64 MB of logits at a time, for any number of classes.


class HeadAdapter:
    """Infers a head's class centres and scale. Unless `is_known`, plugin/verification.py checks that inference.

    Attributes:
        wrapper: The module that the training loop calls, which may be DDP.
        head: The module inside it.
        embedding_widths: The widths that its input may have.
        reduction: The submodule that the logits or losses of all ranks pass through, if there is one.
    """

    def __init__(self, head: nn.Module) -> None:
        self.wrapper = head
        self.head = unwrap_module(head)
        # The 2022 heads have `weight` as a buffer or, without sampling, only `weight_activated`.
        tensors = dict([*self.head.named_buffers(), *self.head.named_parameters()])
        matrices = {name: tensor for name, tensor in tensors.items() if tensor.ndim >= 2}
        if not matrices:
            remedy = "Pass the module that holds the class centres, not the margin or the criterion after it."
            raise make_input_error("Unsupported head", "one with a matrix of centres", type(self.head).__name__, remedy)
        matrix_name = max(matrices, key=lambda name: (matrices[name].numel(), name == "weight"))
        owner_name, _, self._attribute_name = matrix_name.rpartition(".")
        self._owner = self.head.get_submodule(owner_name)
        self._is_kernel = "kernel" in matrix_name
        self.embedding_widths = sorted({size for matrix in matrices.values() for size in matrix.shape} - {1})
        self.reduction: Any = getattr(self.head, "dist_cross_entropy", None)
        if isinstance(self.head, MarginHead):
            self.reduction = self.head.reduction

    @property
    def matrix(self) -> Tensor:
        """The head's largest tensor, which is assumed to hold the centres."""
        return getattr(self._owner, self._attribute_name)

    @property
    def class_start(self) -> int | None:
        """The first class of this rank's shard, or None if the head is not sharded."""
        return getattr(self.head, "class_start", None)

    @property
    def is_adaface(self) -> bool:
        return isinstance(getattr(self.head, "margin", None), AdaFace)

    @property
    def is_sampled(self) -> bool:
        """Whether each call uses a random subset of the classes."""
        return self._find_number(("sample_rate",), default=1) < 1

    @property
    def is_known(self) -> bool:
        """Whether this is MarginHead, nn.Linear, or the host's head with one centre per class and no other weights."""
        if type(self.head) in (MarginHead, nn.Linear):
            return True
        return (
            type(self.head).__name__ in HOST_HEAD_NAMES
            and self.matrix.shape == (getattr(self.head, "num_local", 0), getattr(self.head, "embedding_size", 0))
            and len(list(self.head.parameters())) == 1
        )

    def get_centres(self, width: int) -> Tensor | None:
        """Return a detached view (classes, `width`) of `matrix`, or None if its shape does not allow that.

        A square matrix is assumed to be stored by column if its name contains "kernel".
        """
        matrix = self.matrix.detach()
        if matrix.ndim != 2 or width not in matrix.shape:
            return None
        row_count, column_count = matrix.shape
        is_stored_by_column = column_count != width or (row_count == width and self._is_kernel)
        return matrix.T if is_stored_by_column else matrix

    def compute_direction(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return the direction in which each image's loss increases, or NaN without centres. The head is not called."""
        return self._compute_loss(embeddings, labels)[1]

    def compare_candidates(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return the losses (K, N) of embeddings (K, N, D) with labels (N,), or NaN without centres."""
        losses, _ = self._compute_loss(embeddings.flatten(0, 1), labels.repeat(len(embeddings)))
        return losses.view(embeddings.shape[:2])

    def _compute_loss(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if type(self.head) is nn.Linear:
            return compute_linear_loss(embeddings, labels, self.head)
        centres = self.get_centres(embeddings.shape[1])
        if centres is None:
            direction = torch.full_like(embeddings, torch.nan)
            return direction[:, 0], direction
        scale = self._find_number(("s", "scale"), DEFAULT_SCALE)
        threshold = self._find_number(("interclass_filtering_threshold",), default=0)
        return compute_cosine_loss(embeddings, labels, centres, self.class_start, scale, threshold)

    def _find_number(self, names: tuple[str, ...], default: float) -> float:
        """Return the first numeric attribute with one of `names` in the head or its submodules."""
        for module in self.head.modules():
            for name in names:
                value = getattr(module, name, None)
                if isinstance(value, (int, float)):
                    return value
        return default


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
