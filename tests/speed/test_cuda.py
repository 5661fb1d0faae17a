"""The CUDA paths: each gives the result of the plain path, and none causes a host sync."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from darface_plugin import AdversarialDeformer, DArFace, DArFaceConfig, Deformation, MarginHead, SearchRange
from darface_plugin.errors import DArFaceError
from darface_plugin.models.small import SmallNet
from darface_plugin.speed.backbones import tune_backbone
from darface_plugin.speed.graphs import GraphedForward
from tests.support import make_smooth_images

pytestmark = pytest.mark.cuda
needs_compiled_blocks = pytest.mark.skipif(torch.__version__ < "2.5", reason="needs torch 2.5 or later")

BATCH_SIZE = 12


@pytest.fixture(autouse=True)
def disable_tf32():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.fixture
def replays(monkeypatch):
    """A list to which each replay of a graph appends."""
    replayed_graphs = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: replayed_graphs.append(id(graph)) or replay(graph)
    )
    return replayed_graphs


@contextlib.contextmanager
def forbid_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def make_network():
    return SmallNet(width=4)


class Run:
    """The three lines, around copies of `network` and `deformer` on `device`."""

    def __init__(self, network, device="cuda", deformer=None, **settings):
        torch.manual_seed(0)
        self.network = copy.deepcopy(network).to(device)
        self.head = MarginHead(128, 50).to(device)
        self.deformer = copy.deepcopy(deformer)
        config = DArFaceConfig(**{"ramp": 0, **settings})
        self.darface = DArFace.attach(self.network, self.head, config, deformer=self.deformer)

    def run_step(self, images, labels):
        self.network.zero_grad()
        self.head.zero_grad()
        views, view_labels = self.darface.augment(images, labels)
        self.head(self.network(views), view_labels).backward()
        return views, view_labels


def make_batch(seed, batch_size=BATCH_SIZE):
    return make_smooth_images(batch_size, seed=seed).cuda(), torch.arange(batch_size).roll(seed).cuda()


def assert_views_equal_the_cpus(network, on_step=None, **options):
    """Train on the GPU, and compare each batch with that of an untuned run on the CPU that has the same weights."""
    gpu_run = Run(network, **options)
    cpu_run = Run(network, "cpu", tune=False, **options)
    optimizer = torch.optim.SGD([*gpu_run.network.parameters(), *gpu_run.head.parameters()], 0.05)
    different_count = 0
    for step in range(8):
        for run in (gpu_run, cpu_run) if on_step else ():
            on_step(run, step)
        views, labels = gpu_run.run_step(*make_batch(step))
        expected_views, expected_labels = cpu_run.run_step(*make_batch(step))
        different_count += ((views.cpu() - expected_views).abs().amax((1, 2, 3)) > 1e-3).sum()
        assert torch.equal(labels.cpu(), expected_labels)
        assert torch.equal(gpu_run.darface.index.cpu(), cpu_run.darface.index)
        optimizer.step()
        cpu_run.network.load_state_dict(gpu_run.network.state_dict())
        cpu_run.head.load_state_dict(gpu_run.head.state_dict())
    assert different_count <= 3  # Rounding can change a gradient's sign, a JPEG coefficient or the best candidate.


@pytest.mark.parametrize(
    "settings",
    [
        {"ramp": 0.3, "total_steps": 20},
        {"recipe": "paper"},
        {"recipe": "aroface"},
        {"search_steps": 2, "search_candidates": 4},
    ],
)
def test_graphs_give_the_cpus_views_as_weights_change(settings, replays, monkeypatch):
    monkeypatch.delenv("DARFACE_EXPERIMENTAL_GPU")
    assert_views_equal_the_cpus(make_network(), **settings)
    assert replays


class Brightness(Deformation):
    ranges = {"offset": SearchRange(low=-0.4, high=0.4, step=0.2)}

    def __init__(self):
        super().__init__()
        self.gain = 1.0
        self.register_buffer("channel_weights", torch.tensor([1.0, 0.5, 0.25])[:, None, None])

    def forward(self, images, parameters):
        return images + self.gain * self.channel_weights * parameters["offset"][:, :, None, None]


class SynchronizingBrightness(Brightness):
    def forward(self, images, parameters):
        return super().forward(images, parameters) / max(1, images.abs().max().item())


@pytest.mark.parametrize("settings", [{"search": False, "search_candidates": 4}, {"search": True}])
@pytest.mark.parametrize("options", [{"extra_deformations": [Brightness()]}, {"local_deformation": Brightness()}])
def test_users_deformation_is_captured(options, settings, replays, monkeypatch):
    monkeypatch.delenv("DARFACE_EXPERIMENTAL_GPU")
    assert_views_equal_the_cpus(make_network(), deformer=AdversarialDeformer(**options), **settings)
    assert replays


def test_users_deformation_that_syncs_runs_without_graphs(replays, monkeypatch, caplog):
    monkeypatch.delenv("DARFACE_EXPERIMENTAL_GPU")
    assert_views_equal_the_cpus(make_network(), deformer=AdversarialDeformer(None, [SynchronizingBrightness()]))
    assert not replays
    assert "test_cuda.py" in caplog.text and "synchronizes with the GPU" in caplog.text


@pytest.mark.parametrize("make_gain", [float, torch.tensor])
def test_graph_does_not_keep_an_attribute_that_has_changed(make_gain, replays, monkeypatch):
    def set_gain(run, step):
        run.deformer.extra_deformations[0].gain = make_gain(1.0 if step < 4 else -0.5 * step)

    monkeypatch.delenv("DARFACE_EXPERIMENTAL_GPU")
    assert_views_equal_the_cpus(make_network(), set_gain, deformer=AdversarialDeformer(None, [Brightness()]))
    assert replays


@pytest.mark.parametrize("settings", [{"curriculum": "progress"}, {"search": True}, {"tune": False}])
def test_a_step_makes_no_sync(settings):
    run = Run(make_network(), weighting="sum", **settings)
    batch = make_batch(0)
    for step in range(7):
        with forbid_host_sync() if step > 4 else contextlib.nullcontext():
            run.run_step(*batch)
    assert run.darface.metrics["total"] > 0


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


class CaptureBreakingLayer(nn.Module):
    def forward(self, features):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
        return features


@pytest.mark.parametrize(
    ("layer", "reason"), [(SynchronizingLayer(), "synchronizes with the GPU"), (CaptureBreakingLayer(), "captur")]
)
def test_training_continues_without_graphs(layer, reason, replays, caplog, monkeypatch):
    monkeypatch.delenv("DARFACE_EXPERIMENTAL_GPU")
    run = Run(nn.Sequential(make_network(), layer, nn.Dropout(0.1)), search=True)
    run.network.forward = GraphedForward(run.network)
    for step in range(6):
        run.run_step(*make_batch(step))
        assert all(weight.grad.isfinite().all() for weight in run.network.parameters())
    warnings = [message for message in caplog.messages if "without CUDA graphs" in message]
    assert len(warnings) == 2 and all(reason in message for message in warnings)
    assert not replays and torch.cuda.current_stream() == torch.cuda.default_stream()
    assert run.darface.metrics["random_share"] == 0


def test_a_new_batch_size_or_moved_weights_are_captured_again(replays, monkeypatch):
    monkeypatch.delenv("DARFACE_EXPERIMENTAL_GPU")
    run = Run(make_network(), search=True)
    for step in range(12):
        if step == 8:
            run.network.embed[1].weight.data = torch.zeros_like(run.network.embed[1].weight)
        replays.clear()
        run.run_step(*make_batch(step, 8 if step < 4 else 10))
        assert bool(replays) == (step % 4 == 3)
        assert run.darface.metrics["random_share"] == (step >= 8)


def test_deterministic_mode_and_autocast(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    network = make_network()
    last_views = []
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(2):
            run = Run(network, search=True)
            for step in range(5):
                with torch.autocast("cuda"):
                    views, labels = run.darface.augment(*make_batch(step))
                    run.head(run.network(views), labels)
            last_views.append(views)
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(*last_views)
    assert run.darface.metrics["random_share"] == 0


@needs_compiled_blocks
@pytest.mark.parametrize("is_experimental", [True, False])
def test_three_lines_replay_the_backbone_only_on_the_experimental_path(is_experimental, monkeypatch):
    monkeypatch.setenv("DARFACE_EXPERIMENTAL_GPU", str(int(is_experimental)))
    network = make_network()
    run = Run(network, search_candidates=1, search=False)
    plain_run = Run(network, search_candidates=1, search=False, tune=False)
    for step in range(6):
        run.run_step(*make_batch(step))
        plain_run.run_step(*make_batch(step))
        assert_gradients_close(run.network, plain_run.network)
    assert (getattr(run.network.forward, "recording", None) is not None) == is_experimental
    run.darface.detach()
    assert not any("forward" in vars(layer) or layer._forward_hooks for layer in run.network.modules())


def assert_gradients_close(network, expected_network, tolerance=1e-2):
    """The default tolerance allows for rounding that changes the sign of a few ReLU inputs."""
    actual, expected = [
        torch.cat([weight.grad.flatten() for weight in module.parameters()]) for module in (network, expected_network)
    ]
    assert (actual - expected).norm() < tolerance * expected.norm()


def compute_loss(network, images):
    return network(images).sin().mean()


def add_second_forward_pass(network, images):
    return compute_loss(network, images) + compute_loss(network, images.flip(3))


def run_retained_backward_pass(network, images):
    loss = compute_loss(network, images)
    loss.backward(retain_graph=True)
    return loss


def add_weight_penalty(network, images):
    loss = compute_loss(network, images)
    return loss + torch.autograd.grad(loss, network.trunk[0].weight, create_graph=True)[0].norm()


def add_input_penalty(network, images):
    loss = compute_loss(network, images.requires_grad_())
    return loss + torch.autograd.grad(loss, images, create_graph=True)[0].norm()


def run_checkpointed(network, images):
    return checkpoint(network, images, use_reentrant=False).sin().mean()


def run_with_hook(network, images):
    with network.trunk.register_forward_hook(lambda _, inputs, output: output.tanh()):
        return compute_loss(network, images)


def run_with_frozen_batch_norm(network, images):
    network.trunk[1].eval()
    return compute_loss(network, images)


@needs_compiled_blocks
@pytest.mark.parametrize(
    ("first_loop", "later_loop", "is_graphed"),
    [
        (compute_loss, compute_loss, True),
        (compute_loss, add_second_forward_pass, True),
        (compute_loss, run_with_frozen_batch_norm, True),
        (compute_loss, add_input_penalty, True),
        (compute_loss, run_checkpointed, True),
        (compute_loss, run_with_hook, True),
        (add_weight_penalty, add_weight_penalty, False),
        (run_retained_backward_pass, run_retained_backward_pass, False),
    ],
)
def test_backbone_of_darface_train_gives_the_plain_gradients(first_loop, later_loop, is_graphed, replays):
    plain = make_network().double().cuda()  # In float32, rounding makes two runs diverge.
    tuned = tune_backbone(copy.deepcopy(plain))
    optimizers = [torch.optim.SGD(network.parameters(), 0.01) for network in (plain, tuned)]
    for step in range(10):
        for network in (plain, tuned):
            images = make_smooth_images(4, seed=step, dtype=torch.float64).cuda()
            (first_loop if step < 5 else later_loop)(network, images).backward()
        assert_gradients_close(tuned, plain, tolerance=1e-6)
        for optimizer in optimizers if step % 2 else ():  # Gradients accumulate over two steps.
            optimizer.step()
            optimizer.zero_grad()
    assert bool(replays) == is_graphed
    torch.testing.assert_close(tuned.state_dict(), plain.state_dict(), rtol=1e-6, atol=1e-6)


@needs_compiled_blocks
def test_weight_penalty_that_starts_after_the_capture_names_the_remedy():
    network = tune_backbone(make_network().cuda())
    images = make_smooth_images(4).cuda()
    for _ in range(4):
        compute_loss(network, images).backward()
    with pytest.raises(DArFaceError, match="tune=False"):
        add_weight_penalty(network, images)
