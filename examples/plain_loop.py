"""The default recipe in an ordinary PyTorch loop, with a linear classifier and no host.

python examples/plain_loop.py
"""

import torch
import torch.nn.functional as F
from torch import nn

from darface_plugin import DArFace
from darface_plugin.models.small import SmallNet
from darface_plugin.training.demo.data import built_in_loader


def main(steps: int = 100) -> DArFace:
    torch.manual_seed(0)
    backbone = SmallNet()
    head = nn.Linear(128, 40)
    optimizer = torch.optim.SGD([*backbone.parameters(), *head.parameters()], lr=0.02, momentum=0.9)
    darface = DArFace.attach(backbone, head)

    for images, labels in built_in_loader(steps):
        images, labels = darface.augment(images, labels)
        loss = F.cross_entropy(head(backbone(images)), labels)
        loss = darface.finish(loss)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return darface


if __name__ == "__main__":
    print(main().metrics)
