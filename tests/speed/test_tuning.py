"""Each optimization of `darface train` gives the same result as the unoptimized path."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

from darface_plugin.models.small import SmallNet
from darface_plugin.speed.backbones import tune_backbone
from darface_plugin.speed.cpu_layers import install_cpu_layers
from darface_plugin.speed.graphs import GraphedForward
from tests.support import make_smooth_images


def get_gradients(network):
    return [parameter.grad for parameter in network.parameters()]


def copy_through_pickle(network):
    return pickle.loads(pickle.dumps(network))


@pytest.mark.parametrize(("training", "trainable"), [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_cpu_layers_match_torch(training, trainable, memory_format):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.PReLU(5), nn.BatchNorm2d(5), nn.PReLU()).double()
    for parameter in plain.parameters():
        nn.init.normal_(parameter)
    plain(make_smooth_images(4, (9, 8), seed=1, dtype=torch.float64))  # Updates the running statistics.
    plain.train(training).requires_grad_(trainable)
    tuned = copy.deepcopy(plain)
    install_cpu_layers(tuned)

    def run_step(network):
        images = make_smooth_images(4, (9, 8), dtype=torch.float64)
        images = images.contiguous(memory_format=memory_format).requires_grad_()
        output = network(images)
        output.sin().sum().backward()
        return {"output": output, "input": images.grad, "weights": get_gradients(network), **network.state_dict()}

    expected = run_step(plain)
    actual = run_step(tuned)
    assert type(actual["output"].grad_fn) is not type(expected["output"].grad_fn)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("copy_network", [copy.deepcopy, copy_through_pickle])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_copy_of_tuned_backbone_uses_its_own_weights(copy_network, device):
    network = tune_backbone(SmallNet(width=4)).to(device)
    images = make_smooth_images(2).to(device)
    expected = network(images)
    network_copy = copy_network(network)
    for parameter in network.parameters():
        nn.init.zeros_(parameter)
    torch.testing.assert_close(network_copy(images), expected)


@pytest.fixture
def network_pair():
    """Two networks on the GPU with equal weights: one eager, and one with GraphedForward."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        eager = SmallNet().cuda()
        graphed = copy.deepcopy(eager)
        graphed.forward = GraphedForward(graphed)
        yield eager, graphed


@pytest.mark.cuda
@pytest.mark.parametrize(("accumulation_steps", "forward_count"), [(1, 1), (3, 1), (1, 2)])
def test_graphed_steps_match_eager_steps(network_pair, accumulation_steps, forward_count):
    eager, graphed = network_pair
    optimizers = [torch.optim.SGD(network.parameters(), 0.01) for network in network_pair]
    for step in range(1, 10):
        for network in network_pair:
            batches = [make_smooth_images(8, seed=step + 100 * index).cuda() for index in range(forward_count)]
            loss = sum(network(images).sin().mean() for images in batches)
            loss.backward()
        torch.testing.assert_close(get_gradients(eager), get_gradients(graphed))
        if step % accumulation_steps == 0:
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert graphed.forward.recording is not None
    torch.testing.assert_close(eager.state_dict(), graphed.state_dict())


@pytest.mark.cuda
def test_graphed_steps_follow_training_mode_changes(network_pair):
    eager, graphed = network_pair
    for step in range(12):
        for network in network_pair:
            network.trunk[1].train(step < 6)
            network.zero_grad()
            network(make_smooth_images(8, seed=step).cuda()).sin().mean().backward()
        torch.testing.assert_close(get_gradients(eager), get_gradients(graphed))
    images = make_smooth_images(3).cuda()
    torch.testing.assert_close(eager.eval()(images), graphed.eval()(images))


COMPARISON_SCRIPT = """
import json, sys, torch
host, network_name = sys.argv[1:]
sys.path.insert(0, host)
import backbones
from darface_plugin.speed.backbones import tune_backbone

def run_step(network, images, grad_embeddings):
    network.zero_grad()
    embeddings = network(images)
    embeddings.backward(grad_embeddings)
    gradients = [parameter.grad.flatten() for parameter in network.parameters() if parameter.requires_grad]
    statistics = [buffer.flatten() for buffer in network.buffers()]
    return {"embeddings": embeddings, "gradients": torch.cat(gradients), "statistics": torch.cat(statistics)}

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.allow_tf32 = False
plain = backbones.get_model(network_name, fp16=False).to(device)
tuned = tune_backbone(backbones.get_model(network_name, fp16=False)).to(device)
tuned.load_state_dict(plain.state_dict())
for _ in range(6 if device == "cuda" else 1):
    images = torch.randn(8, 3, 112, 112, device=device)
    grad_embeddings = torch.randn(8, 512, device=device)
    expected = run_step(plain, images, grad_embeddings)
    actual = run_step(tuned, images, grad_embeddings)
errors = {name: ((actual[name] - expected[name]).norm() / expected[name].norm()).item() for name in expected}
print(json.dumps([errors, getattr(tuned.forward, "recording", None) is not None]))
"""


@pytest.mark.upstream
@pytest.mark.parametrize("network_name", ["r18", "mbf"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_tuned_backbone_matches_host_embeddings_gradients_and_statistics(upstream, network_name, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-c", COMPARISON_SCRIPT, upstream, network_name]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    relative_errors, is_graphed = json.loads(result.stdout)
    assert relative_errors["embeddings"] < 1e-4
    assert relative_errors["statistics"] < 1e-4
    assert relative_errors["gradients"] < 2e-2  # Rounding changes the sign of a few PReLU inputs.
    assert is_graphed == (device == "cuda")
