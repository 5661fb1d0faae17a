"""`darface export`."""

import subprocess
import sys

import pytest
import torch

from darface_plugin.errors import DArFaceError
from darface_plugin.models import load_model
from darface_plugin.models.export import export_onnx
from darface_plugin.models.small import SmallNet
from tests.models.test_models import IMAGES, write_onnx
from tests.support import MINI_HOST, run_darface


@pytest.fixture
def weights_path(tmp_path):
    torch.save(SmallNet().state_dict(), tmp_path / "model.pt")
    return tmp_path / "model.pt"


def test_gives_the_same_embeddings_at_any_embedding_size(tmp_path):
    from tests.mini_host.backbones import get_model

    module = get_model("tiny", num_features=128).eval()
    torch.save(module.state_dict(), tmp_path / "model.pt")
    # A subprocess keeps the host's `backbones` module out of this process.
    arguments = ["export", tmp_path / "model.pt", tmp_path / "model.onnx", "--network", "tiny", "--host", MINI_HOST]
    subprocess.run([sys.executable, "-B", "-m", "darface_plugin", *arguments], check=True)
    torch.testing.assert_close(load_model(tmp_path / "model.onnx")(IMAGES), module(IMAGES), rtol=1e-4, atol=1e-4)


def test_prints_and_stores_the_preprocessing(weights_path, tmp_path):
    output = run_darface("export", weights_path, tmp_path / "model.onnx", "--mean", 0, "--std", 255, "--bgr")
    assert "mean 0, std 255, BGR (given); device cpu" in output
    assert "FaceAnalysis would preprocess differently" in output
    expected = load_model(weights_path, mean=0, std=255, bgr=True, device="cpu")(IMAGES)
    torch.testing.assert_close(load_model(tmp_path / "model.onnx")(IMAGES), expected, rtol=1e-4, atol=1e-5)


def test_writes_nothing_if_the_embeddings_differ(tmp_path):
    class TraceDependentNet(SmallNet):
        def forward(self, images):
            return super().forward(images) + float(torch.jit.is_tracing())

    with pytest.raises(DArFaceError, match="the same embeddings"):
        export_onnx(TraceDependentNet(), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("write_file", [lambda path: write_onnx(path, "N"), lambda path: path.write_text("notes")])
def test_keeps_an_unrelated_file(weights_path, tmp_path, write_file):
    output_path = tmp_path / "existing.onnx"
    write_file(output_path)
    content = output_path.read_bytes()
    with pytest.raises(DArFaceError, match=r"unrelated file.*--overwrite"):
        run_darface("export", weights_path, output_path)
    assert output_path.read_bytes() == content


def test_replaces_only_its_own_export_of_the_same_weights(weights_path, tmp_path):
    output_path = tmp_path / "model.onnx"
    run_darface("export", weights_path, output_path)
    assert "Wrote" in run_darface("export", weights_path, output_path)
    content = output_path.read_bytes()
    torch.save(SmallNet().state_dict(), weights_path)
    with pytest.raises(DArFaceError, match="--overwrite"):
        run_darface("export", weights_path, output_path)
    run_darface("export", weights_path, output_path, "--overwrite")
    assert output_path.read_bytes() != content


def test_rejects_wrong_formats_with_a_fitting_remedy(weights_path, tmp_path):
    with pytest.raises(DArFaceError, match=r"ends in \.onnx"):
        run_darface("export", weights_path, weights_path)
    with pytest.raises(DArFaceError, match="already in ONNX format") as error:
        run_darface("export", write_onnx(tmp_path / "a.onnx", "N"), tmp_path / "b.onnx")
    assert "finetune" not in str(error.value)
