"""Heads and backbones with the conventions of other repositories."""

import torch
import torch.nn.functional as F
from torch import nn

CLASS_COUNT = 11
WIDTH = 24
IMAGE_SIZE = (16, 16)


class Backbone(nn.Module):
    """`pack_output(norms, unit_embeddings)` builds its output."""

    def __init__(self, pack_output=lambda norms, unit: norms * unit):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(768, 32), nn.Tanh(), nn.Linear(32, WIDTH))
        self.pack_output = pack_output

    def forward(self, images):
        embeddings = self.layers(images)
        return self.pack_output(embeddings.norm(dim=1, keepdim=True), F.normalize(embeddings))


class LogitsHead(nn.Module):
    """CosFace with its centres stored by column, and a margin that depends on the norms, as in AdaFace."""

    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(WIDTH, CLASS_COUNT))
        self.s = 8.0

    def forward(self, unit, norms, labels):
        margins = F.one_hot(labels, CLASS_COUNT) * norms.detach().tanh() / 3
        return self.s * (unit @ F.normalize(self.kernel, dim=0) - margins)


class LossHead(LogitsHead):
    def forward(self, unit, norms, labels):
        return F.cross_entropy(super().forward(unit, norms, labels), labels)


class DictHead(LogitsHead):
    def forward(self, unit, norms, labels):
        logits = super().forward(unit, norms, labels)
        return {"penalty": self.kernel.square().mean() * 0, "loss": F.cross_entropy(logits, labels), "logits": logits}


class BinaryHead(LogitsHead):
    """One binary loss per class, as in SphereFace2."""

    def forward(self, unit, norms, labels):
        return compute_binary_losses(super().forward(unit, norms, labels), labels).mean()


def compute_binary_losses(logits, labels):
    return F.softplus(logits * (1 - 2 * F.one_hot(labels, CLASS_COUNT))).sum(1)
