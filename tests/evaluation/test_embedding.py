"""Embedding images with their mirrors."""

import numpy as np
import pytest
import torch
from torch import nn

from darface_plugin.errors import DArFaceError
from darface_plugin.evaluation.embedding import (
    embed_images,
    make_downsampling_loader,
    module_embedder,
    name_downsample_conditions,
)
from darface_plugin.method.normalization import Normalization
from darface_plugin.models.loading import LoadedModel
from darface_plugin.models.preprocessing import Preprocessing
from tests.evaluation.sets import compute_reference_vectors, draw_faces, embed_cell_means

_, IMAGES = draw_faces(people=9)


@pytest.mark.parametrize("count", [1, 32, 36])
def test_vectors_are_the_sum_of_rgb_image_and_mirror(count):
    vectors, _ = embed_images(embed_cell_means, IMAGES.__getitem__, count, title="faces")
    assert vectors == pytest.approx(compute_reference_vectors(IMAGES[:count]), abs=1e-5)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 0.0])
def test_nonfinite_or_zero_embeddings_are_refused(value):
    with pytest.raises(DArFaceError, match=r"Embeddings of faces.*image 1 of 3"):
        embed_images(lambda images: torch.full((len(images), 4), value), IMAGES.__getitem__, 3, title="faces")


@pytest.mark.parametrize(
    "embed",
    [
        lambda images: images,
        lambda images: embed_cell_means(images)[:1],
        lambda images: (embed_cell_means(images), None),
    ],
)
def test_outputs_of_another_shape_are_refused(embed):
    with pytest.raises(DArFaceError, match=r"shape \(6, D\)"):
        embed_images(embed, IMAGES.__getitem__, 3, title="faces")


def test_loaded_model_with_another_row_count_is_refused(tmp_path):
    preprocessing = Preprocessing(Normalization(), "default")
    model = LoadedModel(tmp_path, lambda inputs: np.ones((2 * len(inputs), 4), np.float32), preprocessing, "cpu", None)
    with pytest.raises(DArFaceError, match=r"shape \(6, D\)"):
        embed_images(model, IMAGES.__getitem__, 3, title="faces")


def test_module_runs_in_eval_mode_and_is_restored():
    module = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten().eval())
    images = torch.rand(2, 3, 112, 112)
    output = module_embedder(module, "cpu")(images)
    assert torch.allclose(output, images.flatten(1), atol=1e-4)
    assert not output.requires_grad
    assert [layer.training for layer in module] == [True, True, False]
    assert module[0].num_batches_tracked == 0


def test_downsampling_averages_areas():
    stripes = np.zeros((112, 112, 3), np.uint8)
    stripes[:, ::7] = 210
    assert (make_downsampling_loader(lambda _: stripes, 16)(0) == np.full((112, 112, 3), 30)).all()


@pytest.mark.parametrize("side", [0, -8, 112, 1.5])
def test_invalid_sides_are_refused(side):
    with pytest.raises(DArFaceError, match="1 to 111"):
        name_downsample_conditions([side])


def test_progress_bar_does_not_parse_the_title_as_markup(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    embed_images(embed_cell_means, IMAGES.__getitem__, 3, title="[/bold]", progress=True)
    output = capsys.readouterr().err
    assert "[/bold]" in output
    assert "100%" in output
