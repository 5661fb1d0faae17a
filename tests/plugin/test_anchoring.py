"""Training from a trained backbone, with `anchor` or `init_from`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from darface_plugin import MarginHead
from darface_plugin.models.small import SmallNet
from tests.plugin.runs import IMAGES, LABELS, make_run


@pytest.fixture
def network():
    """A network whose BatchNorm statistics fit IMAGES."""
    torch.manual_seed(0)
    network = SmallNet(width=8)
    torch.optim.swa_utils.update_bn([IMAGES], network)
    return network


def compute_anchors(network):
    return copy.deepcopy(network).eval()(IMAGES).detach()


def test_init_from_loads_the_weights_and_starts_at_full_strength(tmp_path, network):
    torch.save(network.state_dict(), tmp_path / "old.pt")
    default = make_run({"init_from": tmp_path / "old.pt"})
    without_ramp = make_run({"init_from": tmp_path / "old.pt", "ramp": 0})
    assert torch.equal(default.train_step(), without_ramp.train_step())
    assert default.darface.metrics["anchor"] > 0
    assert torch.equal(default.network.embed[1].weight, network.embed[1].weight)


def test_centres_of_an_untrained_head_start_from_the_anchors(network):
    run = make_run({}, network, anchor=copy.deepcopy(network))
    run.train_step()
    assert F.cosine_similarity(run.head.weight[LABELS], compute_anchors(network)).min() > 0.95


@pytest.mark.parametrize("norm", [0.1, 1, 20])
def test_centres_of_a_trained_head_are_kept(network, norm):
    head = MarginHead(128, 30)
    noise = F.normalize(torch.randn(len(LABELS), 128))
    head.weight.data[LABELS] = norm * F.normalize(F.normalize(compute_anchors(network)) + 2 * noise)
    trained_centres = head.weight.detach().clone()
    run = make_run({}, network, head, anchor=copy.deepcopy(network))
    for _ in range(2):
        run.train_step()
    assert torch.equal(head.weight, trained_centres)


def test_resumed_run_keeps_initializing_its_centres(network):
    anchor = copy.deepcopy(network)
    original = make_run({}, network, anchor=anchor)
    original.train_step()
    resumed = make_run({}, anchor=anchor)
    resumed.network.load_state_dict(network.state_dict())
    resumed.head.load_state_dict(original.head.state_dict())
    original.train_step()
    resumed.train_step()
    assert torch.equal(resumed.head.weight, original.head.weight)


@pytest.mark.parametrize("is_training", [True, False])
def test_detach_restores_batch_norm_modes(network, is_training):
    network.trunk[1].eval()
    run = make_run({}, network, anchor=copy.deepcopy(network))
    run.train_step()
    layers = [layer for layer in network.modules() if isinstance(layer, (nn.BatchNorm1d, nn.BatchNorm2d))]
    assert not any(layer.training for layer in layers)
    if not is_training:
        network.eval()
    run.darface.detach()
    assert [layer.training for layer in layers] == [False] + [is_training] * (len(layers) - 1)
