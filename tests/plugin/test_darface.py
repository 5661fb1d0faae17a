"""The batch that `augment` returns, the hooks, and the errors."""

import copy
import io
import logging
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from easydict import EasyDict
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from darface_plugin import DArFace, DArFaceConfig, DArFaceError, MarginHead
from darface_plugin.data.images import read_image
from darface_plugin.method.normalization import Normalization
from tests.plugin.runs import BATCH_SIZE, CLEAN_COUNT, FULL_STRENGTH, IMAGES, LABELS, make_run

VIEW_COUNT = BATCH_SIZE - CLEAN_COUNT
LOSS_TERMS = {"clean", "global", "local", "contrastive", "total"}


def compare_images(first, second):
    return (first == second).flatten(1).all(1).tolist()


def test_batch_is_ordered_clean_global_local():
    darface = make_run(DArFaceConfig(quality_probability=0, camera_clean=0, ramp=0)).darface
    images = IMAGES.clone()
    labels = LABELS[:, None].clone()
    views, view_labels = darface.augment(images, labels)
    assert torch.equal(images, IMAGES)
    assert torch.equal(labels[:, 0], LABELS)
    assert views.shape == images.shape
    assert not views.requires_grad
    assert views.abs().max() <= 1 + 1e-6
    assert torch.equal(view_labels, labels[darface.index])
    assert compare_images(views, images[darface.index]) == [True] * CLEAN_COUNT + [False] * VIEW_COUNT
    assert torch.equal(darface.index[15:17], darface.index[18:])


@pytest.mark.parametrize(
    ("recipe", "expected_names"),
    [
        ("darface", {*LOSS_TERMS, "random_share", "strength", "accuracy"}),
        ("paper", {*LOSS_TERMS, "random_share"}),
        ("aroface", {"clean", "global", "total", "random_share"}),
        ("augment", {"clean", "total"}),
        ("off", set()),
    ],
)
def test_each_recipe_reports_its_metrics(recipe, expected_names):
    run = make_run({"darface": {"recipe": recipe}})
    assert torch.equal(run.train_step(), IMAGES) == (recipe == "off")
    assert {name for name in run.darface.metrics if not name.startswith("size/")} == expected_names


def test_head_is_unchanged_without_a_pending_batch_and_after_detach():
    darface, network, head = make_run(DArFaceConfig("paper"))
    plain_head = MarginHead(128, 30)
    plain_head.load_state_dict(head.state_dict())
    embeddings = torch.randn(BATCH_SIZE, 128)
    plain_loss = plain_head(embeddings, LABELS)

    darface.augment(IMAGES, LABELS)
    assert head(embeddings, LABELS) > 1.9 * plain_loss
    assert head(embeddings, LABELS) == plain_loss
    darface.augment(IMAGES, LABELS)
    darface.detach()
    assert head(embeddings, LABELS) == plain_loss
    assert "darface" not in head.state_dict()._metadata[""]
    with pytest.raises(DArFaceError, match="detached"):
        darface.augment(IMAGES, LABELS)
    assert DArFace.attach(network, head).config.recipe == "darface"


def test_loading_a_checkpoint_after_attach_continues_the_random_stream():
    settings = {**FULL_STRENGTH, "seed": 7}
    original = make_run(settings)
    earlier_views = [original.train_step() for _ in range(2)]
    resumed = make_run(settings)
    resumed.network.load_state_dict(original.network.state_dict())
    views = resumed.train_step()
    assert torch.equal(views, original.train_step())
    assert resumed.darface.step == 3
    other_seed_views = make_run({**settings, "seed": 8}).train_step()
    assert not any(torch.equal(views, other) for other in [*earlier_views, other_seed_views])


@pytest.mark.parametrize(
    ("settings", "expected_clean_count", "expected_view_count"),
    [
        ({"camera_views": 0.4, "camera_clean": 0}, 0, 2),
        ({"camera_views": 0, "camera_clean": 0.2}, 3, 0),
        ({"camera_clean": 0.2, "ratios": (1, 0, 0), "quality_probability": 0}, 4, 0),
        ({"camera_views": 1, "camera_clean": 1, "ramp": 1, "total_steps": 10**6}, 0, 0),
    ],
)
def test_camera_damage_reaches_its_fractions_after_the_ramp(settings, expected_clean_count, expected_view_count):
    settings = {**FULL_STRENGTH, **settings}
    images = IMAGES.clone()
    undamaged = make_run({**settings, "camera_views": 0, "camera_clean": 0}).train_step()
    is_damaged = (make_run(settings).train_step(images) != undamaged).flatten(1).any(1)
    clean_count = DArFaceConfig(**settings).make_splitter().sizes(BATCH_SIZE)[0]
    assert is_damaged[:clean_count].sum() == expected_clean_count
    assert is_damaged[clean_count:].sum() == expected_view_count
    assert torch.equal(images, IMAGES)


@pytest.mark.parametrize("on_views", [False, True])
def test_quality_augmentations_reach_the_views_only_with_quality_on_views(on_views):
    settings = {**FULL_STRENGTH, "quality_on_views": on_views}
    plain = make_run({**settings, "quality_probability": 0}).train_step()
    augmented = make_run({**settings, "quality_probability": 1}).train_step()
    assert compare_images(plain, augmented) == [False] * CLEAN_COUNT + [not on_views] * VIEW_COUNT


def test_search_does_not_update_adaface_statistics():
    darface, network, head = make_run({**FULL_STRENGTH, "margin": "adaface"}, head=MarginHead(128, 30, "adaface"))
    initial_state = copy.deepcopy(head.state_dict())
    views, labels = darface.augment(IMAGES, LABELS)
    torch.testing.assert_close(head.state_dict(), initial_state, rtol=0, atol=0)
    head(network(views), labels)
    assert head.margin.norm_mean != initial_state["margin.norm_mean"]


@pytest.mark.parametrize("settings", [{}, FULL_STRENGTH])
def test_step_runs_under_autocast(settings):
    run = make_run(settings)
    with torch.autocast("cpu", torch.bfloat16):
        assert run.train_step().dtype == torch.float32
    assert run.darface.metrics["random_share"] == 0
    assert all(parameter.grad.isfinite().all() for parameter in run.network.parameters())


def test_metrics_reach_the_log_and_tensorboard_with_a_preview(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    run = make_run(EasyDict(frequent=2, output=str(tmp_path)))
    totals = []
    for _ in range(4):
        run.train_step()
        totals.append(run.darface.metrics["total"])
    run.darface.detach()
    events = EventAccumulator(str(tmp_path / "tensorboard" / "darface")).Reload()
    logged_totals = {event.step: event.value for event in events.Scalars("darface/total")}
    assert logged_totals == pytest.approx({2: sum(totals[:2]) / 2, 4: sum(totals[2:]) / 2})
    assert len(events.Scalars("darface/strength")) == 2
    assert caplog.text.count("contrastive") == caplog.text.count("  strength ") == 2
    assert read_image(tmp_path / "preview.png", None).shape[0] == 5 * 116


def test_persistently_random_search_is_reported(caplog, monkeypatch):
    monkeypatch.setattr("darface_plugin.plugin.monitor.MAX_RANDOM_STEP_COUNT", 2)
    run = make_run({**FULL_STRENGTH, "frequent": 1})
    for step in range(1, 4):
        run.network.embed[2].running_var.fill_(-1)
        assert run.train_step().isfinite().all()
        assert ("no usable loss or gradient" in caplog.text) == (step == 3)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (IMAGES.permute(0, 2, 3, 1), LABELS, r"expected shape \(N, 3, H, W\), received \(20, 112, 112, 3\)\. Pass"),
        (IMAGES.byte(), LABELS, r"expected floats in \[-1, 1\], received torch.uint8\. Convert"),
        (IMAGES.numpy(), LABELS, "received ndarray"),
        (IMAGES, LABELS[:3], r"expected shape \(20,\), received \(3,\)"),
        (IMAGES[:4], LABELS[:4], "at least 5 images"),
    ],
)
def test_invalid_batch_is_refused_without_side_effects(images, labels, message):
    run = make_run()
    with pytest.raises(DArFaceError, match=message):
        run.darface.augment(images, labels)
    assert torch.equal(run.train_step(), make_run().train_step())


def test_calls_out_of_order_are_refused():
    darface, network, head = make_run({})
    with torch.inference_mode(), pytest.raises(DArFaceError, match="inference mode"):
        darface.augment(IMAGES, LABELS)
    with pytest.raises(DArFaceError, match="21 batches with none"):
        for _ in range(22):
            darface.augment(IMAGES, LABELS)
    darface.augment(IMAGES, LABELS)
    with pytest.raises(DArFaceError, match="its 20 images"):
        head(torch.ones(10, 128), LABELS[:10])
    with pytest.raises(DArFaceError, match="detach"):
        DArFace.attach(network, head)


def test_logits_trained_on_without_finish_are_refused():
    darface, network, head = make_run(head=nn.Linear(128, 30))
    images, labels = darface.augment(IMAGES, LABELS)
    F.cross_entropy(head(network(images)), labels).backward()
    with pytest.raises(DArFaceError, match=r"darface\.finish"):
        darface.augment(IMAGES, LABELS)


def test_skipped_batch_call_without_gradients_and_incomplete_batch():
    darface, network, head = make_run()
    darface.augment(IMAGES, LABELS)
    images, labels = darface.augment(IMAGES, LABELS)
    with torch.no_grad():
        loss_without_gradients = head(network(images), labels)
    assert head(network(images), labels).item() == pytest.approx(loss_without_gradients.item(), rel=1e-4)
    assert "contrastive" in darface.metrics
    images, labels = darface.augment(IMAGES[:3], LABELS[:3])
    head(network(images), labels).backward()
    assert torch.equal(images, IMAGES[:3])
    assert "contrastive" not in darface.metrics


def test_pickled_modules_load_as_plain_modules():
    darface, network, head = make_run({"recipe": "paper"})
    file = io.BytesIO()
    torch.save((network, head), file)
    assert b"darface_plugin.plugin" not in file.getvalue()
    _, loaded_head = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    loaded_head.load_state_dict(loaded_head.state_dict())
    darface.augment(IMAGES, LABELS)
    embeddings = torch.randn(BATCH_SIZE, 128)
    assert head(embeddings, LABELS) > 1.9 * loaded_head(embeddings, LABELS)
    assert head(embeddings, LABELS) == loaded_head(embeddings, LABELS)


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (0, 255), ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])
def test_other_normalizations_must_be_specified_and_then_give_the_same_views(mean, std):
    normalization = Normalization.from_mean_std(mean, std)
    inputs = normalization.apply(IMAGES)
    with pytest.raises(DArFaceError, match=rf"pixel_mean=\(?{0.485 if mean else 0}"):
        make_run().darface.augment(inputs, LABELS)
    settings = {**FULL_STRENGTH, "search": False}
    views = make_run({**settings, "pixel_mean": mean, "pixel_std": std}).train_step(inputs)
    assert (normalization.invert(views) - make_run(settings).train_step()).abs().mean() < 1e-4


@pytest.mark.parametrize("tune", [True, False])
def test_overflow_is_removed_from_batch_norm_statistics(tune):
    run = make_run({**FULL_STRENGTH, "tune": tune})
    run.train_step()
    buffer = run.network.embed[2].running_var
    finite_values = buffer.clone()
    views, labels = run.darface.augment(IMAGES, LABELS)
    run.head(run.network(views * torch.inf), labels).backward()
    assert run.network.embed[2].running_var is buffer
    assert torch.equal(buffer, finite_values)
    run.train_step()
    assert not torch.equal(buffer, finite_values)
    assert run.darface.metrics["random_share"] == 0


def test_recipe_off_does_not_repair_batch_norm_statistics():
    run = make_run({"recipe": "off"})
    run.train_step()
    run.train_step(IMAGES * torch.inf)
    assert run.network.embed[2].running_var.isnan().all()


def test_importing_darface_loads_only_torch():
    code = (
        "import sys, torch; old = set(sys.modules); from darface_plugin import DArFace; print(*set(sys.modules) - old)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "darface_plugin.plugin.darface" in loaded
    assert not {"cv2", "typer", "rich", "matplotlib", "mxnet", "tensorboard", "darface_plugin.host"} & set(loaded)
