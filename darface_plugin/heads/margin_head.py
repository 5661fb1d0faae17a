"""A margin-softmax head that is a drop-in replacement for the host's PartialFC_V2 (An et al., CVPR 2022)."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from darface_plugin._utils import distributed
from darface_plugin._utils.validators import NumberValidator, check_label
from darface_plugin.errors import make_input_error, make_unknown_name_error
from darface_plugin.heads.softmax import Cosines, ShardedCrossEntropy, locate_labels, make_interclass_mask
from darface_plugin.method.tensors import check_labels, disable_autocast

POSITIVE_PRIORITY = 2.0  # Above every sample from U[0, 1), so the batch's own classes are always selected.


class ArcFace(nn.Module):
    """cos(theta + m) (Deng et al., CVPR 2019). As in the host, the gradient passes straight through: the slope is 1."""

    def __init__(self, m: float = 0.5) -> None:
        super().__init__()
        self.m = m

    def forward(self, cosine: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosine to the image's own class with the margin, and its derivative."""
        return (cosine.arccos() + self.m).cos(), torch.ones_like(cosine)


class CosFace(nn.Module):
    """cos(theta) - m (Wang et al., CVPR 2018)."""

    def __init__(self, m: float = 0.4) -> None:
        super().__init__()
        self.m = m

    def forward(self, cosine: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosine to the image's own class with the margin, and its derivative."""
        return cosine - self.m, torch.ones_like(cosine)


class AdaFace(nn.Module):
    """cos(theta - m q) - m - m q, where q in [-1, 1] is the quality that a norm implies (Kim et al., CVPR 2022).

    Kim, Jain and Liu, "AdaFace: Quality Adaptive Margin for Face Recognition", CVPR 2022.
    """

    H = 0.333
    MOMENTUM = 0.01
    EPSILON = 1e-3
    norm_mean: Tensor
    norm_deviation: Tensor

    def __init__(self, m: float = 0.4) -> None:
        super().__init__()
        self.m = m
        self.register_buffer("norm_mean", torch.tensor(20.0))
        self.register_buffer("norm_deviation", torch.tensor(100.0))

    def forward(self, cosine: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosine to the image's own class with the margin, and its derivative."""
        norms = norms.clamp(0.001, 100)
        if self.training:
            self._update_statistic(self.norm_mean, norms.mean())
            self._update_statistic(self.norm_deviation, norms.std())
        quality = (self.H * (norms - self.norm_mean) / (self.norm_deviation + self.EPSILON)).clamp(-1, 1)
        clamped_cosine = cosine.clamp(self.EPSILON - 1, 1 - self.EPSILON)
        theta = clamped_cosine.arccos()
        angle = theta - self.m * quality
        clamped_angle = angle.clamp(self.EPSILON, math.pi - self.EPSILON)
        slope = clamped_angle.sin() / theta.sin() * ((clamped_cosine == cosine) & (clamped_angle == angle))
        return clamped_angle.cos() - self.m * (1 + quality), slope

    def _update_statistic(self, running: Tensor, batch: Tensor) -> None:
        """Ignore a non-finite value, as the gradient scaler skips a step that overflows in fp16."""
        running.lerp_(torch.where(batch.isfinite(), batch, running).to(running.dtype), self.MOMENTUM)


MARGINS: dict[str, type[ArcFace | CosFace | AdaFace]] = {"arcface": ArcFace, "cosface": CosFace, "adaface": AdaFace}


class _Mean(nn.Module):
    """The reduction as a module, so that a hook can read each image's loss."""

    def forward(self, image_losses: Tensor) -> Tensor:
        return image_losses.mean()


class MarginHead(nn.Module):
    """An ArcFace, CosFace or AdaFace classification head.

    In a process group each rank holds a shard of the class centres. Do not wrap the head in DDP, and use the same
    batch size on every rank.

    Args:
        embedding_size: The width of the embeddings.
        num_classes: The number of classes over all ranks.
        margin: "arcface", "cosface" or "adaface".
        s: The scale of the logits.
        m: The margin. By default 0.5 for ArcFace and 0.4 for the others.
        sample_rate: The fraction of the centres that a step uses. The batch's own classes are always included.
        interclass_filtering_threshold: If positive, cosines to other classes that exceed it are set to 0.

    Raises:
        DArFaceError: If `margin` is unknown, `sample_rate` is out of range, or there are fewer classes than ranks.
    """

    def __init__(
        self,
        embedding_size: int,
        num_classes: int,
        margin: str = "arcface",
        s: float = 64.0,
        m: float | None = None,
        sample_rate: float = 1.0,
        interclass_filtering_threshold: float = 0.0,
    ) -> None:
        super().__init__()
        rank = distributed.get_rank()
        world_size = distributed.get_world_size()
        if margin not in MARGINS:
            raise make_unknown_name_error("margin", margin, MARGINS)
        NumberValidator(0, 1).check("sample_rate", sample_rate, "Use 1 for all classes.")
        if num_classes < world_size:
            raise make_input_error("num_classes", f"at least {world_size}", num_classes, "Each rank needs a class.")
        self.embedding_size = embedding_size
        self.num_classes = num_classes
        self.s = s
        self.sample_rate = sample_rate
        self.interclass_filtering_threshold = interclass_filtering_threshold
        shard_size, remainder = divmod(num_classes, world_size)
        self.num_local = shard_size + (rank < remainder)
        self.class_start = shard_size * rank + min(rank, remainder)
        self.weight = nn.Parameter(torch.normal(0, 0.01, (self.num_local, embedding_size)))
        self.margin = MARGINS[margin]() if m is None else MARGINS[margin](m)
        self.reduction = _Mean()

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss. All ranks must call it together.

        Args:
            embeddings: Unnormalized embeddings (N, embedding_size).
            labels: Class indices (N,) or (N, 1).

        Returns:
            The mean loss over the images of all ranks.

        Raises:
            DArFaceError: If a shape is wrong or, on the CPU, a label is out of range. On a GPU such a label causes a
                device-side assertion.
        """
        self._check_inputs(embeddings, labels)
        with disable_autocast(embeddings):
            embeddings = distributed.all_gather(embeddings.to(self.weight.dtype))
            labels = distributed.all_gather(labels.reshape(-1).long())
            column, is_local = locate_labels(labels, self.class_start, self.num_local)
            centres: Tensor = self.weight
            is_padding = None
            if self.sample_rate < 1:
                centres, column, is_padding = self._sample_centres(column, is_local)
            cosines = Cosines.apply(F.normalize(embeddings), centres)
            if self.interclass_filtering_threshold > 0:
                is_filtered = make_interclass_mask(cosines, self.interclass_filtering_threshold, column, is_local)
                cosines = cosines.masked_fill(is_filtered, 0)
            if is_padding is not None:
                cosines = cosines.masked_fill(is_padding, -torch.inf)
            with torch.no_grad():
                target_cosine = cosines.gather(1, column).clamp_(-1, 1)
                target, slope = self.margin(target_cosine, embeddings.norm(2, dim=1, keepdim=True))
            return self.reduction(ShardedCrossEntropy.apply(cosines, column, is_local, target, slope, self.s))

    def _sample_centres(self, column: Tensor, is_local: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the sampled centres, each image's column among them, and a mask of the centres that are padding."""
        sample_count = int(self.sample_rate * self.num_local)
        # The batch may hold more than `sample_count` classes. Counting them needs a host sync, so reserve capacity.
        capacity = max(sample_count, min(len(column), self.num_local))
        has_padding = capacity > sample_count
        priority = torch.rand(self.num_local + 1, device=column.device)  # The last entry absorbs other ranks' labels.
        priority.index_fill_(0, column.masked_fill(~is_local, self.num_local).flatten(), POSITIVE_PRIORITY)
        top_priority, indices = priority[:-1].topk(capacity, sorted=has_padding)
        indices, priority_rank = indices.sort()
        is_padding = None
        if has_padding:
            is_padding = (priority_rank >= sample_count) & (top_priority[priority_rank] < POSITIVE_PRIORITY)
        sampled_column = torch.searchsorted(indices, column).clamp_(max=capacity - 1)
        return self.weight.index_select(0, indices), sampled_column, is_padding

    def _check_inputs(self, embeddings: Tensor, labels: Tensor) -> None:
        if embeddings.ndim != 2 or embeddings.shape[1] != self.embedding_size:
            expected = f"shape (N, {self.embedding_size})"
            remedy = "Match embedding_size to the backbone."
            raise make_input_error("embeddings", expected, tuple(embeddings.shape), remedy)
        check_labels(labels, len(embeddings))
        if labels.is_cuda:  # Naming the invalid label would need a host sync in every step.
            torch._assert_async(((labels >= 0) & (labels < self.num_classes)).all())
        else:
            for label in labels.aminmax():
                check_label("labels", int(label), self.num_classes)

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows."""
        return (
            f"{self.embedding_size}, {self.num_classes}, s={self.s}, m={self.margin.m}, sample_rate={self.sample_rate}"
        )
