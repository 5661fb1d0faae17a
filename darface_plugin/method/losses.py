"""The paper's contrastive term, and the anchor term for fine-tuning."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn

from darface_plugin.errors import make_input_error
from darface_plugin.method.tensors import disable_autocast, promote_to_float32


class ContrastiveConsistencyLoss(nn.Module):
    """One minus the mean cosine between two views of the same image (DArFace, Algorithm 1, with weight 0.7).

    Example:
        >>> import torch
        >>> ContrastiveConsistencyLoss()(torch.tensor([[1.0, 0], [0, 1]]), torch.tensor([[3.0, 0], [2, 0]]))
        tensor(0.5000)
    """

    def forward(self, f_global: Tensor, f_local: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            f_global: The embeddings (pairs, D) of the global views.
            f_local: The embeddings (pairs, D) of the local views of the same images.

        Returns:
            A scalar from 0 to 2, in at least float32.

        Raises:
            DArFaceError: If the shapes differ, or there is no pair.
        """
        if f_global.ndim != 2 or f_global.shape != f_local.shape or len(f_global) == 0:
            raise make_input_error(
                "f_global and f_local",
                "two tensors of one shape (pairs, D)",
                f"{tuple(f_global.shape)} and {tuple(f_local.shape)}",
                "Pass only the global views that have a local view: f_global[: len(f_local)].",
            )
        with disable_autocast(f_global):
            return 1 - F.cosine_similarity(promote_to_float32(f_global), promote_to_float32(f_local)).mean()


class AnchorLoss(nn.Module):
    """Pulls each embedding towards its anchor, a frozen model's embedding of the clean image. It needs no labels.

    An image's loss is 1 - cos(embedding, anchor) + `kl_weight` * KL(p(anchor) || p(embedding)), where p is the softmax
    of `scale` times the cosines to a bank of anchors. The KL term separates an embedding from other identities.

    Args:
        kl_weight: The weight of the KL term.
        scale: The inverse temperature of the softmax.

    Example:
        >>> import torch
        >>> AnchorLoss(kl_weight=0)(torch.tensor([[1.0, 0], [0, 1]]), torch.tensor([[3.0, 0], [2, 0]]))
        tensor(0.5000)
    """

    def __init__(self, kl_weight: float = 0.2, scale: float = 16.0) -> None:
        super().__init__()
        self.kl_weight = kl_weight
        self.scale = scale

    def forward(self, embeddings: Tensor, anchors: Tensor, bank: Tensor | None = None) -> Tensor:
        """Compute the loss.

        Args:
            embeddings: The trained network's embeddings (N, D).
            anchors: Their anchors (N, D), which receive no gradient.
            bank: The anchors (M, D) for the KL term, by default `anchors`.

        Returns:
            The mean loss, in at least float32.

        Raises:
            DArFaceError: If the shapes of `embeddings` and `anchors` differ.
        """
        if embeddings.ndim != 2 or embeddings.shape != anchors.shape:
            received = f"{tuple(embeddings.shape)} and {tuple(anchors.shape)}"
            remedy = "Pass one anchor for each embedding."
            raise make_input_error("embeddings and anchors", "one shape (N, D)", received, remedy)
        with disable_autocast(embeddings):
            unit_embeddings = F.normalize(promote_to_float32(embeddings))
            unit_anchors = F.normalize(promote_to_float32(anchors.detach()))
            unit_bank = unit_anchors if bank is None else F.normalize(bank.detach().to(unit_anchors.dtype))
            log_probabilities = (self.scale * unit_embeddings @ unit_bank.T).log_softmax(1)
            log_targets = (self.scale * unit_anchors @ unit_bank.T).log_softmax(1)
            divergence = F.kl_div(log_probabilities, log_targets, reduction="batchmean", log_target=True)
            mean_cosine = (unit_embeddings * unit_anchors).sum(1).mean()
            return 1 - mean_cosine + self.kl_weight * divergence

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows."""
        return f"kl_weight={self.kl_weight}, scale={self.scale}"
