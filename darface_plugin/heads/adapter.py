"""A uniform interface to any head that scores embeddings against class centres."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from darface_plugin.errors import make_input_error
from darface_plugin.heads.direction import compute_cosine_loss, compute_linear_loss
from darface_plugin.heads.margin_head import MarginHead
from darface_plugin.heads.margins import AdaFace
from darface_plugin.method.frozen import unwrap_module

DEFAULT_SCALE = 64.0
HOST_HEAD_NAMES = ("PartialFC_V2", "PartialFC", "PartialFCAdamW")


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
