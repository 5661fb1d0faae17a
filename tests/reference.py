"""Reference implementations of the margin losses, on one rank and directly from their definitions. Use float64."""

import math

import torch
import torch.nn.functional as F


def compute_reference_losses(embeddings, centres, labels, margin, m, s=64.0, threshold=0.0, quality=None):
    """Return the loss of each sample. `threshold` is the interclass filter's, and `quality` (N,) is AdaFace's."""
    cosines = F.normalize(embeddings) @ F.normalize(centres).T
    is_target = F.one_hot(labels, len(centres)).bool()
    target_cosines = cosines[is_target]
    if margin == "arcface":
        margin_offset = torch.cos(torch.acos(target_cosines) + m) - target_cosines
        target_cosines = target_cosines + margin_offset.detach()  # The host applies this margin outside autograd.
    elif margin == "cosface":
        target_cosines = target_cosines - m
    else:
        angles = torch.acos(target_cosines.clamp(-0.999, 0.999))
        angles = (angles - m * quality).clamp(0.001, math.pi - 0.001)
        target_cosines = torch.cos(angles) - m - m * quality
    if threshold:
        cosines = cosines * (cosines <= threshold)
    logits = s * torch.where(is_target, target_cosines[:, None], cosines)
    return F.cross_entropy(logits, labels, reduction="none")


class NormStatistics:
    """AdaFace's running mean and standard deviation of the embedding norms."""

    def __init__(self):
        self.mean = 20.0
        self.std = 100.0

    def compute_quality(self, embeddings):
        """Update the statistics with a global batch, and return each sample's quality in [-1, 1]."""
        norms = embeddings.detach().norm(dim=1).clamp(0.001, 100)
        self.mean = 0.99 * self.mean + 0.01 * norms.mean().item()
        self.std = 0.99 * self.std + 0.01 * norms.std().item()
        return (0.333 * (norms - self.mean) / (self.std + 0.001)).clamp(-1, 1)
