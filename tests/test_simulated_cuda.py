"""The simulated device catches each fault that is planted in a training step, and leaves torch as it was."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from darface_plugin import DArFace, MarginHead
from darface_plugin.models.small import SmallNet
from tests.simulated_cuda import IS_SUPPORTED, SimulationError, simulate_cuda
from tests.support import make_smooth_images, run_on_ranks

pytestmark = pytest.mark.skipif(not IS_SUPPORTED or torch.cuda.is_available(), reason="the device is not simulated")


class PlantedLayer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, embeddings):
        return self.function(embeddings)


def train_with_fault(function=torch.clone, on_step=lambda step: None):
    """Train until the search has been replayed, with `function` as the backbone's last layer."""
    network = nn.Sequential(SmallNet(width=2), PlantedLayer(function)).cuda()
    head = MarginHead(128, 5).cuda()
    darface = DArFace.attach(network, head, {"ramp": 0})
    batch = make_smooth_images(5).cuda(), torch.arange(5).cuda()
    for step in range(5):
        on_step(step)
        images, labels = darface.augment(*batch)
        head(network(images), labels).backward()


def forbid_host_syncs_in_last_step(step):
    torch.cuda.set_sync_debug_mode("error" if step == 4 else "default")


def test_step_without_a_fault_passes_and_torch_is_restored():
    convert_tensor = torch.Tensor.to
    with simulate_cuda():
        train_with_fault(on_step=forbid_host_syncs_in_last_step)
    assert torch.Tensor.to is convert_tensor and not torch.cuda.is_available()


@pytest.mark.cuda
def test_cpu_tensor_in_a_step():
    with pytest.raises(RuntimeError, match="on the same device"):
        train_with_fault(lambda embeddings: embeddings + torch.ones(128))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "read_scalar",
    [lambda x: x.sum().item(), lambda x: len(x[x > 0]), lambda x: len(x.cpu()), lambda x: x.new_tensor([1.0])],
)
def test_host_sync(read_scalar):
    with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
        train_with_fault(lambda embeddings: embeddings + read_scalar(embeddings), forbid_host_syncs_in_last_step)


@pytest.mark.cuda
@pytest.mark.parametrize("make_scalar", [float, torch.tensor])
def test_changing_scalar_in_a_graph(make_scalar):
    steps = []
    with pytest.raises(SimulationError, match="changing scalars"):
        train_with_fault(lambda embeddings: embeddings + make_scalar(0.1 * len(steps)), steps.append)


@pytest.mark.cuda
def test_cpu_scalar_that_changes_after_the_capture():
    offset = torch.zeros(())
    with pytest.raises(SimulationError, match="earlier value of a CPU scalar"):
        train_with_fault(lambda embeddings: embeddings + offset, lambda step: offset.fill_(step == 4))


def check_collective_faults(rank, world_size):
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        train_with_fault(on_step=lambda step: dist.all_reduce(torch.ones(1)))
    with pytest.raises(SimulationError, match="The collectives differ"):
        train_with_fault(on_step=lambda step: step == 1 and rank == 0 and dist.all_reduce(torch.ones(7).cuda()))


@pytest.mark.cuda
def test_collective_on_a_cpu_tensor_or_on_one_rank():
    run_on_ranks(2, check_collective_faults, cuda=True)
