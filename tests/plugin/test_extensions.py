"""A user's deformations, deformer and consistency loss, under `attach`."""

import copy
import logging
import runpy

import pytest
import torch

from darface_plugin import AdversarialDeformer, DArFaceConfig, DArFaceError, Deformation, SearchRange, Warp
from tests.conftest import ROOT
from tests.plugin.runs import CLEAN_COUNT, FULL_STRENGTH, IMAGES, LOCAL_COUNT, make_run

SEARCHES = pytest.mark.parametrize(
    "search", [{"search": True}, {"search": False, "search_candidates": 8}], ids=["gradient", "candidates"]
)


class Brightness(Deformation):
    ranges = {"offset": SearchRange(low=-0.4, high=0.4, step=0.2)}

    def forward(self, images, parameters):
        return images + parameters["offset"][:, :, None, None]


class NumpyBrightness(Brightness):
    def forward(self, images, parameters):
        return torch.from_numpy(images.numpy() + parameters["offset"].numpy()[:, :, None, None])


class DetachedBrightness(Brightness):
    @torch.no_grad()
    def forward(self, images, parameters):
        return images.add_(parameters["offset"][:, :, None, None])


def search_brightest_views(settings, **deformations):
    """Search 64 grey images for the highest mean, and return the views and their parameters."""
    deformer = AdversarialDeformer({"resolution": None, **settings}, **deformations)
    generator = torch.Generator().manual_seed(0)
    images = torch.zeros(64, 3, 16, 16)
    return deformer.search(torch.nn.Flatten(), images, lambda pixels: pixels.mean(1), local=32, generator=generator)


@SEARCHES
@pytest.mark.parametrize("is_local", [False, True])
def test_deformation_is_searched(search, is_local):
    deformations = {"local_deformation": Brightness()} if is_local else {"extra_deformations": [Brightness()]}
    views, parameters = search_brightest_views({**search, "global_limit": 0}, **deformations)
    assert parameters["offset"].shape == (32 if is_local else 64, 1)
    assert parameters["offset"].mean() > 0.12
    assert parameters["offset"].max() <= 0.4
    assert ("bump" in parameters) != is_local
    torch.testing.assert_close(views[32:, 0, 8, 8], parameters["offset"][-32:, 0])


@pytest.mark.parametrize("deformation_class", [NumpyBrightness, DetachedBrightness])
def test_deformation_without_a_gradient_is_searched_by_candidates_and_lets_the_warps_be_searched(deformation_class):
    _, parameters = search_brightest_views(
        {"search": False, "search_candidates": 8}, extra_deformations=[deformation_class()]
    )
    assert parameters["offset"].mean() > 0.12
    _, parameters = search_brightest_views({"search": True}, extra_deformations=[deformation_class()])
    _, expected = search_brightest_views({"search": True}, extra_deformations=[Brightness()])
    torch.testing.assert_close(parameters["scale"], expected["scale"])


def test_local_warp_is_composed_with_the_global_warp():
    class Mirror(Warp):
        ranges = {"unused": SearchRange(0, 0, 0)}

        def compute_source_positions(self, positions, parameters):
            return positions * torch.tensor([-1, 1]).view(2, 1, 1)

    deformer = AdversarialDeformer({"global_limit": 0, "resolution": None}, local_deformation=Mirror())
    views = deformer(None, IMAGES[:4], torch.sum, local=2)
    assert torch.equal(views, torch.cat([IMAGES[:2], IMAGES[2:4].flip(3)]))


def test_parameters_of_one_name_stay_apart():
    _, parameters = search_brightest_views({}, extra_deformations=[Brightness(), Brightness()])
    assert not torch.equal(parameters["offset"], parameters["Brightness.offset"])


def test_deformation_follows_the_curriculum():
    deformer = AdversarialDeformer({"search": False}, [Brightness()])
    run = make_run({"ramp": 1}, total_steps=10, deformer=deformer)
    run.train_step()
    full_run = make_run(deformer=copy.deepcopy(deformer))
    full_run.train_step()
    assert run.darface.metrics["size/offset"] == pytest.approx(full_run.darface.metrics["size/offset"] / 10)


@SEARCHES
def test_motion_blur_example_changes_the_views_and_resumes_exactly(search, tmp_path):
    path = ROOT / "examples" / "motion_blur.py"
    assert len(path.read_text().splitlines()) <= 20

    def make_blurred_run():
        return make_run({**FULL_STRENGTH, **search, **runpy.run_path(str(path))["config"]})

    run = make_blurred_run()
    views = run.train_step()
    plain_views = make_run({**FULL_STRENGTH, **search}).train_step()
    assert torch.equal(views[:CLEAN_COUNT], plain_views[:CLEAN_COUNT])
    assert (views != plain_views)[CLEAN_COUNT:].flatten(1).any(1).all()
    assert 0 < run.darface.metrics["size/motion"] <= 0.1

    torch.save([run.network.state_dict(), run.head.state_dict()], tmp_path / "checkpoint.pt")
    resumed = make_blurred_run()
    for module, state in zip(resumed[1:], torch.load(tmp_path / "checkpoint.pt")):
        module.load_state_dict(state)
    assert torch.equal(resumed.train_step(), run.train_step())


def test_training_calls_an_overridden_search_with_a_differentiable_loss():
    class PixelAttack(AdversarialDeformer):
        def search(self, network, images, loss, **options):
            views, parameters = super().search(network, images, loss, **options)
            network.eval()
            losses = loss(network(views.requires_grad_()))
            (gradient,) = torch.autograd.grad(losses.sum(), views)
            views = views.detach() + 1e-3 * gradient.sign()
            self.loss_increases = loss(network(views)) - losses
            network.train()
            return views, parameters

    deformer = PixelAttack()
    assert not torch.equal(make_run(deformer=deformer).train_step(), make_run().train_step())
    assert deformer.loss_increases.min() > 0


def test_deformer_and_run_share_their_settings():
    deformer = AdversarialDeformer({"global_shift": False})
    run = make_run({"recipe": "paper"}, deformer=deformer)
    assert run.darface.config == deformer.config == DArFaceConfig("paper", global_shift=False)
    with pytest.raises(DArFaceError, match=r"global_shift.*False from the deformer"):
        make_run({"global_shift": True}, deformer=deformer)


def test_consistency_loss_replaces_the_contrastive_term():
    def compute_distance(f_global, f_local):
        assert f_global.shape == f_local.shape == (LOCAL_COUNT, 128)
        return (f_global - f_local).square().mean()

    run = make_run(consistency_loss=compute_distance)
    default_run = make_run()
    embeddings = default_run.network(default_run.train_step())
    run.train_step()
    expected = compute_distance(embeddings[CLEAN_COUNT:][:LOCAL_COUNT], embeddings[-LOCAL_COUNT:]).item()
    metrics, default_metrics = run.darface.metrics, default_run.darface.metrics
    assert metrics["contrastive"] == pytest.approx(expected, rel=1e-4)
    expected_change = 0.7 * (expected - default_metrics["contrastive"])
    assert metrics["total"] - default_metrics["total"] == pytest.approx(expected_change, abs=1e-4)


@SEARCHES
def test_log_shows_the_gain_and_the_size_of_each_parameter(search, caplog):
    run = make_run({**FULL_STRENGTH, **search, "frequent": 1}, deformer=AdversarialDeformer(None, [Brightness()]))
    with caplog.at_level(logging.INFO, "darface"):
        run.train_step()
    assert run.darface.metrics["search_gain"] > 0
    assert f"search_gain {run.darface.metrics['search_gain']:.4f}" in caplog.text
    for name in run.darface.deformer.ranges:
        assert f"{name} {run.darface.metrics['size/' + name]:.4f}" in caplog.text


class WrongShape(Brightness):
    def forward(self, images, parameters):
        return images[:, :1]


class ReversedRange(Brightness):
    ranges = {"offset": SearchRange(1, 0, 0.1)}


class FixedSignature(AdversarialDeformer):
    def search(self, network, images, loss, local=0):
        return super().search(network, images, loss, local)


@pytest.mark.parametrize(
    ("make_arguments", "message"),
    [
        (lambda: {"deformer": Brightness()}, "an AdversarialDeformer"),
        (lambda: {"deformer": FixedSignature()}, r"FixedSignature.search.*\*\*options"),
        (lambda: {"deformer": AdversarialDeformer(None, Brightness())}, "a list"),
        (lambda: {"deformer": AdversarialDeformer(None, [Brightness])}, "pass an instance"),
        (lambda: {"deformer": AdversarialDeformer(None, [Deformation()])}, "Deformation.ranges"),
        (lambda: {"deformer": AdversarialDeformer(None, [ReversedRange()])}, "low <= high"),
        (lambda: {"deformer": AdversarialDeformer(None, [WrongShape()])}, "WrongShape.forward"),
        (lambda: {"consistency_loss": "mse"}, "a function"),
        (lambda: {"consistency_loss": torch.sub}, "a scalar tensor"),
    ],
)
def test_invalid_extension_is_refused_by_name(make_arguments, message):
    with pytest.raises(DArFaceError, match=message):
        make_run(**make_arguments()).train_step()
