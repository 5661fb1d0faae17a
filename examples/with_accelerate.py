"""The default recipe under accelerate.

accelerate launch examples/with_accelerate.py
"""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

from darface_plugin import DArFace
from darface_plugin.models.small import SmallNet
from darface_plugin.training.demo.data import built_in_loader


def main(steps: int = 100) -> DArFace:
    torch.manual_seed(0)
    accelerator = Accelerator()
    backbone = SmallNet()
    head = nn.Linear(128, 40)
    optimizer = torch.optim.SGD([*backbone.parameters(), *head.parameters()], lr=0.02, momentum=0.9)
    backbone, head, optimizer, loader = accelerator.prepare(backbone, head, optimizer, built_in_loader(steps))
    darface = DArFace.attach(backbone, head)
    accelerator.register_for_checkpointing(darface)  # save_state and load_state then include the curriculum.

    for images, labels in loader:
        images, labels = darface.augment(images, labels)
        loss = darface.finish(F.cross_entropy(head(backbone(images)), labels))
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
    return darface


if __name__ == "__main__":
    print(main().metrics)
