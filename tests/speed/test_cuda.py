"""The CUDA paths: each gives the result of the plain path, and none causes a host sync."""

import contextlib
import copy

import pytest
import torch
from torch import nn

from darface_plugin import DArFace, DArFaceConfig, MarginHead
from darface_plugin.models.small import SmallNet
from darface_plugin.speed.graphs import GraphedForward
from tests.support import make_smooth_images

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def disable_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@contextlib.contextmanager
def forbid_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def attach_to_copy(network, device="cuda", **settings):
    torch.manual_seed(0)
    network = copy.deepcopy(network).to(device)
    head = MarginHead(128, 50).to(device)
    return network, head, DArFace.attach(network, head, DArFaceConfig(**{"ramp": 0, **settings}))


def make_batch(seed, batch_size=40):
    return make_smooth_images(batch_size, seed=seed).cuda(), torch.arange(batch_size).roll(seed).cuda()


def compute_equal_fraction(actual, expected):
    """A gradient near zero may round to either sign, which changes that view."""
    return ((actual.cpu() - expected.cpu()).abs().amax((1, 2, 3)) < 1e-3).float().mean()


@pytest.mark.parametrize(
    "settings", [{"ramp": 0.3, "total_steps": 20}, {"recipe": "paper"}, {"recipe": "aroface"}, {"search_steps": 2}]
)
def test_graphs_give_the_cpus_views_as_weights_change(settings):
    network = SmallNet()
    fast = attach_to_copy(network, **settings)
    plain = attach_to_copy(network, "cpu", tune=False, **settings)
    optimizer = torch.optim.SGD([*fast[0].parameters(), *fast[1].parameters()], 0.05)
    for step in range(7):
        images, labels = make_batch(step)
        results = []
        for network, head, darface in (fast, plain):
            views, view_labels = darface.augment(images.to(head.weight.device), labels)
            head(network(views), view_labels).backward()
            results.append((views, view_labels.cpu(), darface.index.cpu()))
        assert compute_equal_fraction(results[0][0], results[1][0]) >= 0.95
        torch.testing.assert_close(results[0][1:], results[1][1:])
        optimizer.step()
        optimizer.zero_grad()
        for source, target in zip(fast[:2], plain[:2]):
            target.load_state_dict(source.state_dict())
    assert fast[2]._augmenter.replayer.is_replaying


@pytest.mark.parametrize("curriculum", ["progress", "steps"])
@pytest.mark.parametrize("tune", [True, False])
def test_a_step_makes_no_sync(tune, curriculum):
    network, head, darface = attach_to_copy(SmallNet(), tune=tune, weighting="sum", curriculum=curriculum)
    images, labels = make_batch(0)
    for step in range(7):
        with forbid_host_sync() if step > 4 else contextlib.nullcontext():
            views, view_labels = darface.augment(images, labels)
            head(network(views), view_labels).backward()
    assert darface.metrics["random_share"] == 0


@pytest.mark.parametrize("margin", ["arcface", "cosface", "adaface"])
@pytest.mark.parametrize("sample_rate", [1, 0.5, 0.01])
def test_the_head_makes_no_sync_and_gives_the_cpus_loss(margin, sample_rate):
    head = MarginHead(32, 400, margin, sample_rate=sample_rate, interclass_filtering_threshold=0.3)
    on_gpu = copy.deepcopy(head).cuda()
    embeddings = torch.randn(16, 32)
    labels = torch.arange(16) * 7
    inputs = embeddings.cuda(), labels.cuda()
    with forbid_host_sync():
        loss = on_gpu(*inputs)
        loss.backward()
    if sample_rate == 0.5:  # The two devices draw different samples.
        assert on_gpu.weight.grad[labels].abs().sum(1).all()
        assert 100 < on_gpu.weight.grad.abs().sum(1).count_nonzero() <= 200
    else:
        expected = head(embeddings, labels)
        expected.backward()
        torch.testing.assert_close(loss.cpu(), expected)
        torch.testing.assert_close(on_gpu.weight.grad.cpu(), head.weight.grad, rtol=1e-3, atol=1e-3)


class SynchronizingLayer(nn.Module):
    def forward(self, features):
        return features / features.abs().max().item()


def test_a_backbone_that_syncs_runs_without_graphs(caplog):
    network, head, darface = attach_to_copy(nn.Sequential(SmallNet(), SynchronizingLayer()))
    network.forward = GraphedForward(network)
    for step in range(6):
        views, labels = darface.augment(*make_batch(step))
        assert head(network(views), labels).isfinite()
    assert not darface._augmenter.replayer.is_replaying
    assert network.forward.recording is None
    assert caplog.text.count("synchronizes with the GPU") == 2


class CaptureBreakingLayer(nn.Module):
    def forward(self, features):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
        return features


def test_training_continues_after_a_failed_capture(caplog):
    network, head, darface = attach_to_copy(nn.Sequential(SmallNet(), CaptureBreakingLayer(), nn.Dropout(0.1)))
    network.forward = GraphedForward(network)
    for step in range(7):
        network.zero_grad()
        views, labels = darface.augment(*make_batch(step))
        head(network(views), labels).backward()
        assert all(weight.grad.isfinite().all() for weight in network.parameters())
    assert "the search runs without" in caplog.text and "the backbone runs without" in caplog.text
    assert darface.metrics["random_share"] == 0 and torch.cuda.current_stream() == torch.cuda.default_stream()


def test_a_new_batch_size_or_moved_weights_are_captured_again():
    network, head, darface = attach_to_copy(SmallNet())
    for step in range(15):
        if step == 10:
            nn.init.zeros_(network.cpu().cuda().embed[1].weight)
        views, labels = darface.augment(*make_batch(step, 40 if step < 5 else 20))
        head(network(views), labels)
        assert darface._augmenter.replayer.is_replaying == (step % 5 >= 3)
        assert darface.metrics["random_share"] == (step >= 10)


def test_deterministic_mode_and_autocast(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    network = SmallNet()
    runs = []
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(2):
            network_copy, head, darface = attach_to_copy(network)
            for step in range(6):
                with torch.autocast("cuda"):
                    views, labels = darface.augment(*make_batch(step))
                    head(network_copy(views), labels)
            runs.append(views)
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(*runs)
    assert darface.metrics["random_share"] == 0
