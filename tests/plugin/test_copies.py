"""Copies of an attached DArFace, and loops that return to an earlier step."""

import copy
import io
import runpy

import pytest
import torch
from torch import nn

from darface_plugin.training.demo.data import built_in_loader
from tests.conftest import ROOT
from tests.plugin.runs import FULL_STRENGTH, IMAGES, LABELS, make_run


class Model(nn.Module):
    def __init__(self, output_directory):
        super().__init__()
        cfg = {**FULL_STRENGTH, "frequent": 1, "output": output_directory}
        self.darface, self.backbone, self.head = make_run(cfg)

    def forward(self):
        images, labels = self.darface.augment(IMAGES, LABELS)
        return self.head(self.backbone(images), labels)


def save_and_load(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("make_copy", [copy.deepcopy, save_and_load])
def test_copy_of_a_module_with_a_darface_continues_the_run_independently(make_copy, tmp_path):
    model = Model(tmp_path)
    model().backward()
    copied_model = make_copy(make_copy(model))
    losses = [copied_model().item() for _ in range(2)]
    assert model.darface.step == 1
    assert losses == [model().item() for _ in range(2)]
    assert copied_model.darface.metrics == model.darface.metrics


def test_copy_of_a_detached_darface_is_detached(tmp_path):
    model = Model(tmp_path)
    model.darface.detach()
    with pytest.raises(ValueError, match="a detached one"):
        copy.deepcopy(model)()


@pytest.mark.parametrize("uses_callback", [False, True], ids=["Tuner", "LearningRateFinder"])
def test_lightning_example_trains_from_step_zero_after_a_learning_rate_search(uses_callback, tmp_path):
    pytorch = pytest.importorskip("lightning.pytorch")
    model = runpy.run_path(str(ROOT / "examples" / "with_lightning.py"))["Model"]()
    callbacks = [pytorch.callbacks.LearningRateFinder(num_training_steps=4)] if uses_callback else []
    trainer = pytorch.Trainer(
        max_steps=3,
        logger=False,
        enable_checkpointing=False,
        callbacks=callbacks,
        default_root_dir=tmp_path,
        accelerator="cpu",
    )
    loader = built_in_loader(steps=10, batch_size=10)
    if not uses_callback:
        pytorch.tuner.Tuner(trainer).lr_find(model, loader, num_training=4)
    trainer.fit(model, loader)
    assert model.darface.step == trainer.global_step == 3
    assert "contrastive" in model.darface.metrics
