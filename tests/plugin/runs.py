"""A small network and a head with DArFace attached."""

from typing import NamedTuple

import torch
from torch import nn

from darface_plugin import DArFace, MarginHead
from darface_plugin.models.small import SmallNet
from tests.support import make_smooth_images

BATCH_SIZE = 20
CLEAN_COUNT = 15
GLOBAL_COUNT = 3
LOCAL_COUNT = 2
IMAGES = make_smooth_images(BATCH_SIZE)
LABELS = torch.arange(BATCH_SIZE) + 5
FULL_STRENGTH = {"ramp": 0}


class Run(NamedTuple):
    darface: DArFace
    network: nn.Module
    head: nn.Module

    def train_step(self, images=IMAGES):
        """Run the forward and backward passes, and return the augmented images."""
        views, labels = self.darface.augment(images, LABELS)
        self.head(self.network(views), labels).backward()
        return views


def make_run(cfg=FULL_STRENGTH, network=None, head=None, **attach_arguments):
    torch.manual_seed(0)
    network = network or SmallNet(width=8)
    head = head or MarginHead(128, 30)
    return Run(DArFace.attach(network, head, cfg, **attach_arguments), network, head)
