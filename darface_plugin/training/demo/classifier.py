"""Training the demo's network from scratch, with DArFace attached."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from darface_plugin.heads.margin_head import MarginHead
from darface_plugin.method.config import DArFaceConfig
from darface_plugin.models.small import EMBEDDING_SIZE, SmallNet
from darface_plugin.plugin.darface import DArFace
from darface_plugin.speed.backbones import retain_freed_memory
from darface_plugin.training import loop
from darface_plugin.training.demo.data import TrainingSet

LOGIT_SCALE = 32.0
LEARNING_RATE = 0.1
MARGINS = {"host": ("arcface", 0.3), "adaface": ("adaface", 0.4)}


def train_classifier(
    faces: TrainingSet,
    config: DArFaceConfig,
    *,
    steps: int,
    batch_size: int,
    seed: int,
    device: torch.device,
    title: str = "Training",
    sample_rate: float = 1.0,
    on_step: Callable[[DArFace], None] | None = None,
) -> tuple[SmallNet, MarginHead]:
    """Train with SGD, the host's schedule and gradient clipping. The margin increases over the first third.

    One `seed` gives every recipe the same initial weights and batches. `on_step` is called after each forward pass.
    """
    if config.tune and device.type == "cpu":
        retain_freed_memory()
    torch.manual_seed(seed)
    margin_name, margin = MARGINS[config.margin]
    network = SmallNet().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    head = MarginHead(EMBEDDING_SIZE, faces.identity_count, margin_name, LOGIT_SCALE, sample_rate=sample_rate).to(
        device
    )
    parameters = [*network.parameters(), *head.parameters()]
    optimizer = torch.optim.SGD(parameters, LEARNING_RATE, momentum=0.9, weight_decay=5e-4)
    darface = DArFace.attach(network, head, config, total_steps=steps)
    all_labels = faces.labels.to(device)

    def compute_loss(step: int, images: Tensor, indices: Tensor) -> Tensor:
        head.margin.m = margin * min(1, 3 * step / steps)
        images, labels = darface.augment(images, all_labels[indices])
        loss = head(network(images), labels)
        if on_step:
            on_step(darface)
        return loss

    loop.minimize_loss(
        compute_loss,
        optimizer,
        faces.images.to(device),
        steps=steps,
        batch_size=batch_size,
        mirror=True,
        title=title,
        clipped=list(network.parameters()),
    )
    darface.detach()
    return network, head
