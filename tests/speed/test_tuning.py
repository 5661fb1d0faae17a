"""Each optimization of `darface train` gives the same result as the unoptimized path."""

import copy
import functools
import importlib
import pickle

import pytest
import torch
from torch import nn

from darface_plugin.host.compat.launcher import use_host_environment
from darface_plugin.models.small import SmallNet
from darface_plugin.speed import graphs
from darface_plugin.speed.backbones import tune_backbone
from darface_plugin.speed.cpu_layers import install_cpu_layers
from tests.simulated_cuda import is_simulated
from tests.support import compute_relative_error, make_smooth_images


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


def run_backward_pass(network, images, grad_embeddings):
    network.zero_grad()
    embeddings = network(images)
    embeddings.backward(grad_embeddings)
    gradients = [parameter.grad.flatten() for parameter in network.parameters() if parameter.requires_grad]
    return embeddings, torch.cat([buffer.flatten() for buffer in network.buffers()]), torch.cat(gradients)


@pytest.mark.upstream
@pytest.mark.filterwarnings("ignore:.*autocast")
@pytest.mark.parametrize("network_name", ["r18", "mbf"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_tuned_backbone_matches_host_embeddings_gradients_and_statistics(upstream, network_name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    with use_host_environment(upstream):
        plain = importlib.import_module("backbones").get_model(network_name, fp16=False)
    tuned = tune_backbone(copy.deepcopy(plain)).to(device)
    plain.to(device)
    batch_size = 4 if is_simulated() else 8
    for _ in range(6 if device == "cuda" else 1):
        batch = torch.randn(batch_size, 3, 112, 112, device=device), torch.randn(batch_size, 512, device=device)
        results = zip(run_backward_pass(tuned, *batch), run_backward_pass(plain, *batch))
        embedding_error, statistics_error, gradient_error = [compute_relative_error(*pair) for pair in results]
        assert embedding_error < 1e-4 and statistics_error < 1e-4
        assert gradient_error < 2e-2  # Rounding changes the sign of a few PReLU inputs.
    assert (getattr(tuned.forward, "recording", None) is not None) == (device == "cuda")


@pytest.mark.skipif(torch.__version__ < "2.5", reason="blocks are compiled only with torch 2.5 or later")
def test_compiler_failure_is_suppressed_only_in_compiled_blocks(monkeypatch):
    """The simulated device does not compile, so this runs a block's compiled `forward` on the CPU."""
    cache_sizes = []

    def fail_compilation(graph, inputs):
        cache_sizes.append(torch._dynamo.config.cache_size_limit)
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=fail_compilation))
    forward = graphs._compile_forward.__wrapped__(nn.PReLU)
    assert forward(nn.PReLU(), torch.tensor([-4.0])).item() == -1
    assert cache_sizes[0] == graphs.MIN_CACHE_SIZE > torch._dynamo.config.cache_size_limit
    with pytest.raises(RuntimeError, match="no C compiler"):
        torch.compile(lambda x: x + 1)(torch.ones(1))
    torch.compiler.reset()
