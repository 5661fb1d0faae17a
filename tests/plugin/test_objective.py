"""The hooked head's loss and gradients, against the paper's objective written out in float64."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from darface_plugin import DArFace, DArFaceConfig, MarginHead
from tests.plugin.runs import BATCH_SIZE, CLEAN_COUNT, GLOBAL_COUNT, LOCAL_COUNT
from tests.reference import compute_reference_losses
from tests.support import MINI_HOST, compute_relative_error, gather_rows, make_smooth_images, run_on_ranks

CLASS_COUNT = 31
WIDTH = 48


def build_heads(head_type, margin, sample_rate):
    """Return each head, with the class of the optimizer that its call takes, or None."""
    if head_type == "ours":
        return [(MarginHead(WIDTH, CLASS_COUNT, margin, 20, sample_rate=sample_rate), None)]
    from losses import CombinedMarginLoss

    arguments = (
        CombinedMarginLoss(20, *{"arcface": (1, 0.5, 0), "cosface": (1, 0, 0.4)}[margin]),
        WIDTH,
        CLASS_COUNT,
        sample_rate,
    )
    if head_type == "v2":
        from partial_fc_v2 import PartialFC_V2

        return [(PartialFC_V2(*arguments), None)]
    from partial_fc import PartialFC, PartialFCAdamW

    return [(PartialFC(*arguments), torch.optim.SGD), (PartialFCAdamW(*arguments), torch.optim.AdamW)]


def check_objective(rank, world_size, head_type):
    for (weighting, weight), (margin, m), sample_rate in itertools.product(
        [("mean", 1), ("mean", 2), ("sum", 2)], [("arcface", 0.5), ("cosface", 0.4)], (1, 0.9)
    ):
        torch.manual_seed(rank)
        for head, optimizer in build_heads(head_type, margin, sample_rate):
            network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 32), nn.Tanh(), nn.Linear(32, WIDTH))
            wrapped = nn.parallel.DistributedDataParallel(network)
            darface = DArFace.attach(wrapped, head, DArFaceConfig("paper", weighting=weighting, view_weight=weight))
            centres = gather_rows(head.state_dict()["weight"]).double().requires_grad_()
            reference_network = copy.deepcopy(network).double()

            images, labels = darface.augment(
                make_smooth_images(BATCH_SIZE, (16, 16), rank), torch.randint(CLASS_COUNT // 2, (BATCH_SIZE,)) * 2
            )
            loss = head(wrapped(images), labels, *([optimizer(head.parameters(), 0.1)] if optimizer else []))
            loss.backward()

            gradient = next(head.parameters()).grad
            if optimizer and sample_rate < 1:
                gradient = torch.zeros_like(head.weight).index_copy(0, head.weight_index, gradient)
            gradient = gather_rows(gradient)
            sampled_classes = gradient.abs().sum(1).nonzero().flatten()
            assert (len(sampled_classes) < CLASS_COUNT) == (sample_rate < 1)
            embeddings = reference_network(gather_rows(images).double())
            image_losses = compute_reference_losses(
                embeddings,
                centres[sampled_classes],
                torch.searchsorted(sampled_classes, gather_rows(labels)),
                margin,
                m,
                20,
            )
            image_losses = image_losses.view(world_size, BATCH_SIZE)
            embeddings = embeddings.view(world_size, BATCH_SIZE, WIDTH)
            clean = image_losses[:, :CLEAN_COUNT]
            deformed = image_losses[:, CLEAN_COUNT:]
            repeated = torch.cat([clean, deformed.repeat(1, weight)], dim=1)
            angular = repeated.mean() if weighting == "mean" else clean.mean() + deformed.mean()
            contrastive = 1 - F.cosine_similarity(
                embeddings[:, CLEAN_COUNT : CLEAN_COUNT + LOCAL_COUNT], embeddings[:, -LOCAL_COUNT:], dim=2
            ).mean(1)
            (angular + 0.7 * contrastive.mean()).backward()

            assert compute_relative_error(loss, angular + 0.7 * contrastive[rank]) < 1e-6
            assert compute_relative_error(gradient, centres.grad) < 1e-5
            for parameter, reference in zip(network.parameters(), reference_network.parameters()):
                assert compute_relative_error(parameter.grad, reference.grad) < 1e-5
            group_means = [
                part.mean().item() for part in image_losses.split([CLEAN_COUNT, GLOBAL_COUNT, LOCAL_COUNT], dim=1)
            ]
            expected_metrics = dict(
                zip(("clean", "global", "local"), group_means), contrastive=contrastive[rank].item(), total=loss.item()
            )
            metrics = {name: value for name, value in darface.metrics.items() if not name.startswith("size/")}
            assert metrics == pytest.approx({**expected_metrics, "random_share": 0}, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("head_type", ["ours", "v2"])
def test_objective_with_margin_head_and_the_miniature_host(world_size, head_type):
    run_on_ranks(world_size, check_objective, head_type, host=MINI_HOST)


@pytest.mark.upstream
@pytest.mark.parametrize("world_size", [1, 2])
def test_objective_with_the_real_host(world_size, upstream):
    run_on_ranks(world_size, check_objective, "v2", host=upstream)


@pytest.mark.upstream
@pytest.mark.parametrize("world_size", [1, 2])
def test_objective_with_the_2022_heads(world_size, upstream_2022):
    run_on_ranks(world_size, check_objective, "2022", host=upstream_2022)
