"""The adversarial search, directly and through AdversarialDeformer."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

from darface_plugin import AdversarialDeformer, DArFaceConfig, DArFaceError
from darface_plugin.data.images import to_model_input
from darface_plugin.method.search import SearchObjective, SearchStep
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
@pytest.mark.parametrize(
    "settings", [{}, {"search": False, "search_candidates": 4}, {"resolution": None}, {"recipe": "paper"}], ids=str
)
def test_searched_views_have_higher_loss_than_random_views(compute_view_loss, settings, is_local):
    search_config = DArFaceConfig(**settings)
    random_config = dataclasses.replace(search_config, search=False, search_candidates=1)
    assert compute_view_loss(search_config, is_local) > compute_view_loss(random_config, is_local)


def test_more_search_steps_increase_the_loss(compute_view_loss):
    one_step_config = DArFaceConfig("paper", global_step=0.03, search_steps=1)
    three_step_config = dataclasses.replace(one_step_config, search_steps=3)
    assert compute_view_loss(three_step_config, is_local=False) > compute_view_loss(one_step_config, is_local=False)


def test_more_candidates_and_a_gradient_step_increase_the_loss(compute_view_loss):
    settings = [(False, 1), (False, 2), (False, 5), (True, 5)]
    configs = [DArFaceConfig(search=search, search_candidates=count, resolution=None) for search, count in settings]
    losses = [compute_view_loss(config, is_local=False) for config in configs]
    assert losses == sorted(set(losses))


def run_search(network, config, loss=torch.sum):
    """Return the searched parameters, and the step with its statistics."""
    deformer = AdversarialDeformer(config)
    samples = torch.rand(VIEW_COUNT, deformer.sample_column_count, generator=torch.Generator().manual_seed(1))
    step = SearchStep(samples, measures_gain=True)
    _, parameters = deformer.search(network, make_smooth_images(VIEW_COUNT), loss, LOCAL_COUNT, step=step)
    return parameters, step


@pytest.mark.parametrize("recipe", ["darface", "paper"])
def test_search_is_projected_onto_its_bounds(recipe):
    config = DArFaceConfig(recipe, search_steps=8)
    parameters, _ = run_search(SmallNet(), config)
    for name, bounds in AdversarialDeformer(config).ranges.items():
        assert parameters[name].min() >= bounds.low - 1e-6
        assert parameters[name].max() <= bounds.high + 1e-6
    assert parameters["shift"].abs().max() == pytest.approx(config.global_limit)


def test_random_steps_are_independent():
    deformer = AdversarialDeformer({"search": False, "search_steps": 10, "global_spread": 0, "global_step": 0.02})
    shifts = deformer.sample_parameters(torch.zeros(500, 3, 8, 8), generator=torch.Generator().manual_seed(0))["shift"]
    assert shifts.std().item() == pytest.approx(0.02 * 10**0.5, rel=0.1)


@pytest.mark.parametrize(
    ("setting", "name"), [("global_rotation", "angle"), ("global_scale", "scale"), ("global_shift", "shift")]
)
def test_ablating_one_part_of_the_global_warp_leaves_the_others_unchanged(setting, name):
    parameters, _ = run_search(None, DArFaceConfig())
    ablated_parameters, _ = run_search(None, DArFaceConfig(**{setting: False}))
    assert parameters[name].all()
    torch.testing.assert_close(ablated_parameters, {**parameters, name: 0 * parameters[name]}, rtol=0, atol=0)
    assert not run_search(SmallNet(width=4), DArFaceConfig(search=True, **{setting: False}))[0][name].any()


@pytest.mark.parametrize("invalid_value", [0.0, float("nan"), float("inf")])
def test_view_with_invalid_gradient_takes_a_full_random_step(invalid_value):
    factors = torch.ones(VIEW_COUNT, 1).index_fill(0, torch.arange(3), invalid_value)
    config = DArFaceConfig("paper", global_spread=0)
    network = SmallNet()
    parameters, step = run_search(network, config, lambda embeddings: (embeddings * factors).sum(1))
    assert step.random_share == pytest.approx(3 / VIEW_COUNT)
    torch.testing.assert_close(parameters["shift"].abs(), torch.full_like(parameters["shift"], 0.1))
    assert 0 < (parameters["shift"][:3] > 0).sum() < parameters["shift"][:3].numel()
    valid_parameters, _ = run_search(network, config)
    assert torch.equal(parameters["shift"][3:], valid_parameters["shift"][3:])


def test_search_is_independent_of_gradient_magnitude():
    config = DArFaceConfig("paper")
    network = SmallNet()
    small_gradient_parameters, _ = run_search(network, config, lambda embeddings: embeddings.sum() * 1e-42)
    large_gradient_parameters, _ = run_search(network, config, lambda embeddings: embeddings.sum() * 1e30)
    torch.testing.assert_close(small_gradient_parameters, large_gradient_parameters, rtol=0, atol=0)


def test_hardest_candidate_is_kept_and_its_gain_is_reported():
    candidate_losses = []

    def record_losses(embeddings):
        candidate_losses.append(embeddings[:, 0])
        return embeddings[:, 0]

    config = DArFaceConfig(search=False, search_candidates=6)
    network = SmallNet(width=4).eval()
    parameters, step = run_search(network, config, record_losses)
    views = AdversarialDeformer(config).render(make_smooth_images(VIEW_COUNT), parameters, LOCAL_COUNT)
    losses = torch.stack(candidate_losses)
    assert len(losses.unique(dim=0)) == 6
    torch.testing.assert_close(network(views)[:, 0], losses.amax(0))
    torch.testing.assert_close(step.gain, (losses.amax(0) - losses.mean(0)).mean())
    assert torch.equal(parameters["log_side"], run_search(None, config)[0]["log_side"])


def test_view_without_a_finite_loss_is_the_first_candidate():
    config = DArFaceConfig(search=False, search_candidates=3)
    parameters, step = run_search(SmallNet(width=4), config, lambda embeddings: embeddings[:, 0] * torch.nan)
    torch.testing.assert_close(parameters, run_search(None, config)[0], rtol=0, atol=0)
    assert step.random_share == 1


def test_scalar_quadratic_loss_ranks_candidates_exactly():
    embeddings = torch.randn(4, 6, 5, generator=torch.Generator().manual_seed(0))
    estimates = SearchObjective(lambda batch: (batch - 1).square().sum()).compare_candidates(embeddings)
    losses = (embeddings - 1).square().sum(2)
    torch.testing.assert_close(estimates - estimates[0], losses - losses[0])


@pytest.mark.parametrize("settings", [{"search": True}, {"search": False, "search_candidates": 3}], ids=str)
def test_every_form_of_network_gives_the_same_views(settings):
    def make_views(network):
        generator = torch.Generator().manual_seed(0)
        return AdversarialDeformer(settings)(network, make_smooth_images(4), lambda batch: batch[:, 0], 2, generator)

    def wrap_output(wrap):
        wrapped = copy.deepcopy(network)
        wrapped.register_forward_hook(lambda module, inputs, embeddings: wrap(embeddings))
        return wrapped

    network = SmallNet(width=4).eval()
    forms = [
        [network.trunk, network.embed],
        network.forward,
        wrap_output(lambda embeddings: (embeddings, embeddings.norm(dim=1, keepdim=True))),
        wrap_output(lambda embeddings: {"logits": embeddings[:, :7], "embeddings": embeddings}),
    ]
    for form in forms:
        assert torch.equal(make_views(form), make_views(network))


def test_gradient_step_through_a_network_without_gradients_is_refused():
    with pytest.raises(DArFaceError, match="search_candidates=4"):
        run_search(lambda images: images.detach().flatten(1), DArFaceConfig("paper"))


@pytest.mark.parametrize("loss_raises", [False, True])
def test_search_preserves_network_inputs_and_global_rng(loss_raises):
    deformer = AdversarialDeformer({"search": True, "search_candidates": 2})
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
            deformer(network, images, lambda _: 1 / 0, 2, torch.Generator())
    else:
        with torch.no_grad():
            views = deformer(network, images, torch.sum, 2, torch.Generator())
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
        AdversarialDeformer({"search": True})(SmallNet(), make_smooth_images(2), torch.sum)


def test_local_count_above_batch_size_is_rejected():
    with pytest.raises(DArFaceError, match="0 to 2 images"):
        AdversarialDeformer()(SmallNet(), make_smooth_images(2), torch.sum, local=3)
