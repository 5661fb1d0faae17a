"""The adversarial search, directly and through AdversarialDeformer."""

import copy
import dataclasses
from functools import partial

import pytest
import torch
from torch import nn

from darface_plugin import AdversarialDeformer, DArFaceConfig, DArFaceError
from darface_plugin.data.images import to_model_input
from darface_plugin.method import deformations
from darface_plugin.method.sampling import count_columns
from darface_plugin.method.search import SEARCH_LAYOUT, search_parameters
from darface_plugin.models.small import SmallNet
from darface_plugin.training.demo import classifier, data
from tests.reference import compute_reference_losses
from tests.support import make_smooth_images

VIEW_COUNT = 10
LOCAL_COUNT = 4


@pytest.fixture(scope="module")
def compute_view_loss():
    """A function that returns the mean loss of a trained network on the views of 60 of its training images."""
    faces = data.load_built_in_faces()
    network, head = classifier.train_classifier(
        faces, DArFaceConfig("off"), steps=80, batch_size=32, seed=0, device=torch.device("cpu")
    )
    network.eval()
    images = to_model_input(faces.images[:360:6])
    labels = faces.labels[:360:6]
    centres = head.weight.detach().double()

    def compute_losses(embeddings):
        return compute_reference_losses(embeddings.double(), centres, labels, "arcface", 0.5)

    def compute_mean_loss(config, is_local):
        local_count = len(images) if is_local else 0
        generator = torch.Generator().manual_seed(0)
        views = AdversarialDeformer(config)(network, images, compute_losses, local_count, generator)
        with torch.no_grad():
            return compute_losses(network(views)).mean().item()

    return compute_mean_loss


@pytest.mark.parametrize("is_local", [False, True], ids=["global", "local"])
@pytest.mark.parametrize("settings", [{}, {"resolution": None}, {"recipe": "paper"}], ids=str)
def test_searched_views_have_higher_loss_than_random_views(compute_view_loss, settings, is_local):
    search_config = DArFaceConfig(**settings)
    random_config = dataclasses.replace(search_config, search=False)
    assert compute_view_loss(search_config, is_local) > compute_view_loss(random_config, is_local)


def test_more_search_steps_increase_the_loss(compute_view_loss):
    one_step_config = DArFaceConfig("paper", global_step=0.03, search_steps=1)
    three_step_config = dataclasses.replace(one_step_config, search_steps=3)
    assert compute_view_loss(three_step_config, is_local=False) > compute_view_loss(one_step_config, is_local=False)


def make_search_samples():
    return torch.rand(VIEW_COUNT, count_columns(SEARCH_LAYOUT), generator=torch.Generator().manual_seed(1))


def run_search(network, config, compute_direction=torch.ones_like):
    """Return the searched parameters, and the share of views that took a random direction."""
    images = make_smooth_images(VIEW_COUNT)
    return search_parameters(config, network, images, compute_direction, LOCAL_COUNT, make_search_samples())


def compute_initial_parameters(config):
    """Return the parameters from which `run_search` starts."""
    samples = make_search_samples()[:, : count_columns(deformations.DEFORMATION_LAYOUT)]
    return deformations.initialize_parameters(config, deformations.assign_samples(config, samples, LOCAL_COUNT))


@pytest.mark.parametrize("recipe", ["darface", "paper"])
def test_search_is_projected_onto_its_bounds(recipe):
    config = DArFaceConfig(recipe, search_steps=8)
    parameters, _ = run_search(SmallNet(), config)
    for name, bounds in deformations.get_search_ranges(config).items():
        assert parameters[name].min() >= bounds.low - 1e-6
        assert parameters[name].max() <= bounds.high + 1e-6
    assert parameters["pose"].abs().max() == pytest.approx(config.global_limit)


@pytest.mark.parametrize("invalid_value", [0.0, float("nan"), float("inf")])
def test_view_with_invalid_gradient_takes_a_full_random_step(invalid_value):
    def compute_partly_invalid_direction(embeddings):
        return torch.ones_like(embeddings).index_fill(0, torch.arange(3), invalid_value)

    config = DArFaceConfig("paper")
    network = SmallNet()
    parameters, random_share = run_search(network, config, compute_partly_invalid_direction)
    pose_steps = parameters["pose"] - compute_initial_parameters(config)["pose"]
    assert random_share == pytest.approx(3 / VIEW_COUNT)
    torch.testing.assert_close(pose_steps.abs(), torch.full_like(pose_steps, 0.1))
    assert 0 < (pose_steps[:3] > 0).sum() < pose_steps[:3].numel()
    valid_parameters, _ = run_search(network, config)
    assert torch.equal(parameters["pose"][3:], valid_parameters["pose"][3:])


def test_search_is_independent_of_gradient_magnitude():
    config = DArFaceConfig("paper")
    network = SmallNet()
    small_gradient_parameters, _ = run_search(network, config, partial(torch.full_like, fill_value=1e-42))
    large_gradient_parameters, _ = run_search(network, config, partial(torch.full_like, fill_value=1e30))
    assert torch.equal(small_gradient_parameters["pose"], large_gradient_parameters["pose"])


@pytest.mark.parametrize("loss_raises", [False, True])
def test_search_preserves_network_inputs_and_global_rng(loss_raises):
    network = nn.Sequential(SmallNet(), nn.Dropout())
    images = make_smooth_images(6)
    network(images).sum().backward()
    frozen_batch_norm = network[0].trunk[1]
    frozen_batch_norm.eval()
    frozen_batch_norm.weight.requires_grad_(False)

    def capture_state():
        state = {
            "state_dict": network.state_dict(),
            "gradients": [parameter.grad for parameter in network.parameters()],
            "training": [module.training for module in network.modules()],
            "requires_grad": [parameter.requires_grad for parameter in network.parameters()],
            "images": images,
            "rng": torch.get_rng_state(),
        }
        return copy.deepcopy(state)

    original_state = capture_state()
    if loss_raises:
        with pytest.raises(ZeroDivisionError):
            AdversarialDeformer()(network, images, lambda _: 1 / 0, 2, torch.Generator())
    else:
        with torch.no_grad():
            views = AdversarialDeformer()(network, images, torch.sum, 2, torch.Generator())
        assert not views.requires_grad
    torch.testing.assert_close(capture_state(), original_state, rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings", [{"pixel_mean": 0, "pixel_std": 1}, {"pixel_mean": 0, "pixel_std": 255, "bgr": True}]
)
def test_normalization_given_as_mapping_yields_equivalent_views(settings):
    normalization = DArFaceConfig(**settings).make_normalization()
    network = SmallNet().double()
    images = make_smooth_images(4, dtype=torch.float64)
    converting_network = copy.deepcopy(network)
    converting_network.register_forward_pre_hook(lambda _, inputs: normalization.invert(inputs[0]))

    expected = AdversarialDeformer()(network, images, torch.sum, 2, torch.Generator().manual_seed(0))
    views = AdversarialDeformer(settings)(
        converting_network, normalization.apply(images), torch.sum, 2, torch.Generator().manual_seed(0)
    )
    torch.testing.assert_close(normalization.invert(views), expected)


def test_inference_mode_is_rejected():
    with torch.inference_mode(), pytest.raises(DArFaceError, match="inference mode"):
        AdversarialDeformer()(SmallNet(), make_smooth_images(2), torch.sum)


def test_local_count_above_batch_size_is_rejected():
    with pytest.raises(DArFaceError, match="0 to 2 images"):
        AdversarialDeformer()(SmallNet(), make_smooth_images(2), torch.sum, local=3)
