"""The loss and gradients with third-party heads and backbones, against the objective written out in float64."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from darface_plugin import DArFace, DArFaceConfig
from tests.plugin.runs import BATCH_SIZE, CLEAN_COUNT, LOCAL_COUNT
from tests.plugin.third_party import (
    CLASS_COUNT,
    IMAGE_SIZE,
    WIDTH,
    Backbone,
    BinaryHead,
    DictHead,
    LogitsHead,
    LossHead,
    compute_binary_losses,
)
from tests.support import compute_relative_error, gather_rows, make_smooth_images, run_on_ranks

LOSS_SCALE = 1024  # As under a gradient scaler.
OUTPUT_FORMATS = [
    (lambda norms, unit: (unit, norms), lambda output: output),
    (lambda norms, unit: [norms, unit], lambda output: output[::-1]),
    (
        lambda norms, unit: {"hidden": -unit, "norms": norms, "embedding": unit},
        lambda output: (output["embedding"], output["norms"]),
    ),
]


def compute_rank_objectives(head, unit, norms, labels, world_size):
    """Return each rank's objective, with `view_weight=2`."""
    logits = head(unit) if isinstance(head, nn.Linear) else LogitsHead.forward(head, unit, norms, labels)
    if isinstance(head, BinaryHead):
        image_losses = compute_binary_losses(logits, labels)
    else:
        image_losses = F.cross_entropy(logits, labels, reduction="none")
    image_losses = image_losses.view(world_size, BATCH_SIZE)
    unit = unit.view(world_size, BATCH_SIZE, WIDTH)
    cosines = F.cosine_similarity(unit[:, CLEAN_COUNT : CLEAN_COUNT + LOCAL_COUNT], unit[:, -LOCAL_COUNT:], dim=2)
    return torch.cat([image_losses, image_losses[:, CLEAN_COUNT:]], dim=1).mean(1) + 0.7 * (1 - cosines.mean(1))


def check_objective(rank, world_size):
    cases = itertools.product([True, False], [nn.Linear, LogitsHead, LossHead, DictHead, BinaryHead])
    for (is_head_in_ddp, head_class), (pack_output, unpack_output) in zip(cases, itertools.cycle(OUTPUT_FORMATS)):
        torch.manual_seed(0)
        network = Backbone(pack_output)
        head = nn.Linear(WIDTH, CLASS_COUNT) if head_class is nn.Linear else head_class()
        reference_network = copy.deepcopy(network).double()
        reference_head = copy.deepcopy(head).double()
        wrapped_network = DistributedDataParallel(network)
        wrapped_head = DistributedDataParallel(head) if is_head_in_ddp else head
        darface = DArFace.attach(wrapped_network, wrapped_head, DArFaceConfig(ramp=0, view_weight=2))

        loaded = make_smooth_images(BATCH_SIZE, IMAGE_SIZE, rank), (torch.arange(BATCH_SIZE) + rank) % CLASS_COUNT
        images, labels = darface.augment(*loaded)
        unit, norms = unpack_output(wrapped_network(images))
        output = wrapped_head(unit) if head_class is nn.Linear else wrapped_head(unit, norms, labels)
        output = output["loss"] if head_class is DictHead else output
        loss = darface.finish(F.cross_entropy(output, labels)) if output.ndim else output
        (LOSS_SCALE * loss).backward()

        unit, norms = unpack_output(reference_network(gather_rows(images).double()))
        expected = compute_rank_objectives(reference_head, unit, norms, gather_rows(labels), world_size)
        (LOSS_SCALE * expected.mean()).backward()
        assert head_class is BinaryHead or compute_relative_error(loss, expected[rank]) < 1e-6
        parameters = [*network.parameters(), *head.parameters()]
        for parameter, reference in zip(parameters, [*reference_network.parameters(), *reference_head.parameters()]):
            assert compute_relative_error(gather_rows(parameter.grad[None]).mean(0), reference.grad) < 1e-5

        # The next step uses the verified embeddings and direction.
        images, labels = darface.augment(*loaded)
        unit, norms = unpack_output(wrapped_network(images))
        output = wrapped_head(unit) if head_class is nn.Linear else wrapped_head(unit, norms, labels)
        darface.finish(F.cross_entropy(output, labels) if head_class in (nn.Linear, LogitsHead) else output)
        assert darface.metrics["random_share"] == 0


@pytest.mark.parametrize("world_size", [1, 2])
def test_loss_and_gradients_equal_the_float64_objective(world_size):
    run_on_ranks(world_size, check_objective)
