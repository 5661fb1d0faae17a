"""The default recipe under Lightning.

python examples/with_lightning.py
"""

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from darface_plugin import DArFace
from darface_plugin.models.small import SmallNet
from darface_plugin.training.demo.data import built_in_loader


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = SmallNet()
        self.head = nn.Linear(128, 40)
        self.lr = 0.02

    def setup(self, stage: str) -> None:
        # `setup` runs before a checkpoint is loaded, so a resumed run restores the curriculum.
        if stage == "fit":
            self.darface = DArFace.attach(self.backbone, self.head)

    def teardown(self, stage: str) -> None:
        if stage == "fit":
            self.darface.detach()

    def training_step(self, batch: tuple[Tensor, Tensor], index: int) -> Tensor:
        images, labels = self.darface.augment(*batch)
        return self.darface.finish(F.cross_entropy(self.head(self.backbone(images)), labels))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)


def main(steps: int = 100) -> DArFace:
    torch.manual_seed(0)
    model = Model()
    lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False).fit(model, built_in_loader(steps))
    return model.darface


if __name__ == "__main__":
    print(main().metrics)
