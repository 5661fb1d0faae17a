"""`make_views` meets the requirements of CUDA graph capture, which a trace on the CPU can check."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from darface_plugin import AdversarialDeformer
from darface_plugin.method import views
from darface_plugin.method.config import RECIPES, DArFaceConfig
from darface_plugin.method.networks import NormalizedNetwork
from darface_plugin.method.normalization import Normalization
from darface_plugin.models.small import SmallNet
from tests.support import make_smooth_images

BATCH_SIZE = 20
# These copy a value to the CPU, have a data-dependent output shape, or create a tensor from Python numbers.
UNCAPTURABLE_OPERATORS = {
    "_local_scalar_dense",
    "is_nonzero",
    "equal",
    "nonzero",
    "masked_select",
    "_unique2",
    "lift_fresh",
}


class OperatorTracer(TorchDispatchMode):
    """Records the name and the argument shapes of every dispatched operator."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        shapes = [getattr(argument, "shape", None) for argument in args]
        self.calls.append((function.overloadpacket.__name__, shapes))
        return function(*args, **(kwargs or {}))


def trace_step(config, network, seed, strength):
    """Return the operator calls of one `make_views`."""
    images = make_smooth_images(BATCH_SIZE, seed=seed)
    labels = torch.arange(BATCH_SIZE)
    deformer = AdversarialDeformer(config)
    head_loss = views.HeadLoss(lambda embeddings, _: embeddings, lambda embeddings, _: embeddings.sum(2))
    samples = views.sample_view_parameters(
        deformer, BATCH_SIZE, torch.Generator().manual_seed(seed), torch.device("cpu")
    )
    inputs = (images, labels, samples, torch.tensor(strength))
    skip_images = config.recipe == "darface"
    with OperatorTracer() as tracer:
        views.make_views(deformer, network, head_loss, *inputs, skip_images=skip_images)
    return tracer.calls


@pytest.mark.parametrize(
    "config",
    [*(DArFaceConfig(name) for name in RECIPES if name != "off"), DArFaceConfig(search=True, search_candidates=5)],
    ids=lambda config: config.recipe,
)
def test_every_step_runs_the_same_capturable_operators(config):
    network = NormalizedNetwork(SmallNet(width=8), Normalization())
    trace_step(config, network, seed=0, strength=0.5)  # The first call may fill caches.
    calls = trace_step(config, network, seed=1, strength=0.01)
    assert calls == trace_step(config, network, seed=2, strength=1.0)
    operator_names = {name for name, _ in calls}
    assert operator_names
    assert operator_names.isdisjoint(UNCAPTURABLE_OPERATORS)
