"""The plugin inside a loop like the host's: static-graph DDP, gradient accumulation and a sampled head."""

import copy

import pytest
import torch
from torch import nn

from darface_plugin import DArFace, DArFaceConfig
from darface_plugin.models.small import SmallNet
from tests.support import MINI_HOST, gather_rows, make_smooth_images, run_on_ranks

BATCH_SIZE = 6
CLASS_COUNT = 60


def build_modules(network_name, device="cpu"):
    from backbones import get_model
    from losses import CombinedMarginLoss
    from partial_fc_v2 import PartialFC_V2

    torch.manual_seed(0)
    network = (
        SmallNet()
        if network_name == "small"
        else get_model(network_name, dropout=0.0, fp16=device == "cuda", num_features=128)
    )
    head = PartialFC_V2(CombinedMarginLoss(64, 1, 0, 0.4), 128, CLASS_COUNT, 0.5).to(device)
    backbone = nn.parallel.DistributedDataParallel(
        network.to(device), broadcast_buffers=False, find_unused_parameters=True
    )
    backbone._set_static_graph()
    return backbone, head


def take_snapshot(backbone, head):
    weights = [*backbone.parameters(), *head.parameters()]
    flags = [module.training for module in backbone.modules()] + [weight.requires_grad for weight in weights]
    state = [backbone.state_dict(), head.state_dict(), [weight.grad for weight in weights]]
    return copy.deepcopy([*state, flags, torch.get_rng_state()])


def run_steps(rank, network_name, recipe, step_count, device="cpu"):
    backbone, head = build_modules(network_name, device)
    optimizer = torch.optim.SGD([*backbone.parameters(), *head.parameters()], 0.01)
    darface = DArFace.attach(backbone, head, DArFaceConfig(recipe, ramp=0)) if recipe else None
    for step in range(1, step_count + 1):
        images = make_smooth_images(BATCH_SIZE, seed=100 * rank + step).to(device)
        labels = (torch.arange(BATCH_SIZE, device=device) * 9 + rank + step) % CLASS_COUNT
        if darface:
            before = take_snapshot(backbone, head)
            images, labels = darface.augment(images, labels)
            torch.testing.assert_close(take_snapshot(backbone, head), before, rtol=0, atol=0)
        loss = head(backbone(images), labels)
        assert images.isfinite().all() and loss.isfinite()
        loss.backward()
        if step % 2 == 0:
            nn.utils.clip_grad_norm_(backbone.parameters(), 5)
            optimizer.step()
            optimizer.zero_grad()
    return backbone, head, darface


def check_ranks_stay_equal(rank, world_size, network_name, step_count=4, device="cpu"):
    backbone, _, darface = run_steps(rank, network_name, "darface", step_count, device)
    weights = gather_rows(nn.utils.parameters_to_vector(backbone.parameters())[None])
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], nn.utils.parameters_to_vector(build_modules(network_name)[0].parameters()))
    assert darface.metrics["random_share"] == 0
    assert (darface._augmenter.replayer.recording is not None) == (device == "cuda")
    sources = gather_rows(darface.index[None])
    assert not torch.equal(sources[0], sources[1])


def check_off_equals_host(rank, world_size, network_name):
    plain_backbone, plain_head, _ = run_steps(rank, network_name, None, 2)
    expected = take_snapshot(plain_backbone, plain_head)
    backbone, head, _ = run_steps(rank, network_name, "off", 2)
    torch.testing.assert_close(take_snapshot(backbone, head), expected, rtol=0, atol=0)


def check_ranks_and_off(rank, world_size, network_name):
    check_ranks_stay_equal(rank, world_size, network_name)
    check_off_equals_host(rank, world_size, network_name)


def test_ranks_stay_equal_and_off_changes_nothing():
    run_on_ranks(2, check_ranks_and_off, "small", host=MINI_HOST)


@pytest.mark.upstream
@pytest.mark.parametrize("network_name", ["r18", "mbf", "vit_t"])
def test_ranks_stay_equal_and_off_changes_nothing_with_the_real_host(upstream, network_name):
    run_on_ranks(2, check_ranks_and_off, network_name, host=upstream)


@pytest.mark.cuda
def test_two_ranks_replay_graphs_around_their_collectives():
    run_on_ranks(2, check_ranks_stay_equal, "small", 8, "cuda", host=MINI_HOST, cuda=True)


def check_first_step(rank, world_size, network_name, random_share):
    assert run_steps(rank, network_name, "darface", 1)[2].metrics["random_share"] == random_share


@pytest.mark.upstream
def test_untrained_r100_gives_finite_views(upstream):
    run_on_ranks(1, check_first_step, "r100", 1, host=upstream)


@pytest.mark.upstream
def test_a_vit_with_checkpointing_is_searched(upstream):
    run_on_ranks(1, check_first_step, "vit_b", 0, host=upstream)
