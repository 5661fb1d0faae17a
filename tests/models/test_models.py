"""`load_model`: the supported files, and the errors for all others."""

import argparse
import sys
import tarfile
import zipfile

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto
from onnx.helper import make_node
from safetensors.torch import save_file

from darface_plugin.data.built_in import load_built_in_images
from darface_plugin.errors import DArFaceError
from darface_plugin.evaluation.folder import FaceSet, evaluate_folder
from darface_plugin.method.networks import select_embeddings
from darface_plugin.models import load_model
from darface_plugin.models.small import SmallNet
from tests.models.graphs import make_random_array, save_graph
from tests.models.test_weights import make_network

IMAGES = torch.rand(5, 3, 112, 112, generator=torch.Generator().manual_seed(0)) * 2 - 1
CHANNEL_MEANS = IMAGES.mean((2, 3))


def make_mean_node(input_name, output_name="out", axes=(2, 3)):
    return make_node("ReduceMean", [input_name], [output_name], axes=axes, keepdims=0)


def write_onnx(path, batch_size, input_midpoint=None, side=112):
    """Write a model that returns the mean of each channel. With `input_midpoint`, it normalizes its own input."""
    constants = {"identity": np.eye(3, dtype=np.float32)[..., None, None]}
    nodes = []
    if input_midpoint:
        constants["midpoint"] = np.float32(input_midpoint)
        nodes.append(make_node("Sub", ["data", "midpoint"], ["centered"], "/Sub"))
        nodes.append(make_node("Div", ["centered", "midpoint"], ["scaled"], "/Div"))
    nodes.append(make_node("Conv", ["scaled" if input_midpoint else "data", "identity"], ["features"]))
    nodes.append(make_mean_node("features"))
    return save_graph(path, nodes, constants, input_shape=(batch_size, 3, side, side), opset=11)


def assert_returns_channel_means(path):
    torch.testing.assert_close(load_model(path)(IMAGES), CHANNEL_MEANS, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "write_file",
    [
        lambda path: None,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_text("<html>"),
        lambda path: tarfile.open(path, "w").close(),
        lambda path: torch.save(torch.zeros(2), path),
        lambda path: torch.save({"epoch": 1}, path),
        lambda path: torch.save(make_network().state_dict(), path),
    ],
)
@pytest.mark.parametrize("name", ["model.pt", "model.onnx"])
def test_names_the_file_that_is_not_a_model(tmp_path, write_file, name):
    write_file(tmp_path / name)
    with pytest.raises(DArFaceError, match=name):
        load_model(tmp_path / name)


@pytest.mark.parametrize("network", [None, "small"])
def test_loads_a_demo_model_without_a_host(tmp_path, network):
    module = SmallNet().eval()
    torch.save(module.state_dict(), tmp_path / "demo.pt")
    assert torch.equal(load_model(tmp_path / "demo.pt", network=network, device="cpu")(IMAGES), module(IMAGES))


def save_without_counters(state, path):
    torch.save({key: value for key, value in state.items() if "num_batches_tracked" not in key}, path)


def save_in_legacy_format(state, path):
    torch.save({"net": state}, path, _use_new_zipfile_serialization=False)


def save_lightning_checkpoint(state, path):
    full_state = {f"model.{key}": value for key, value in state.items()}
    full_state["head.kernel"] = torch.ones(2)
    torch.save({"state_dict": full_state, "hyper_parameters": argparse.Namespace(lr=np.float64(1))}, path)


@pytest.mark.parametrize(
    ("name", "save_state"),
    [
        ("a.safetensors", save_file),
        ("a.pth", save_without_counters),
        ("a.pt", save_in_legacy_format),
        ("a.ckpt", save_lightning_checkpoint),
    ],
)
def test_loads_common_weights_files(tmp_path, name, save_state):
    module = SmallNet().eval()
    save_state(module.state_dict(), tmp_path / name)
    assert torch.equal(load_model(tmp_path / name, device="cpu")(IMAGES), module(IMAGES))


def write_two_networks(path):
    torch.save({"model": SmallNet().state_dict(), "ema": SmallNet().state_dict()}, path)


def write_model_pack(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("w600k.onnx", "")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("name", "write_file", "expected_format"),
    [
        ("m.pt", lambda path: torch.jit.trace(make_network().eval(), torch.ones(2, 2)).save(path), "TorchScript"),
        ("m.pt", lambda path: torch.save(make_network(), path), "pickled torch.nn.modules.container.Sequential"),
        ("m.pt", write_two_networks, "one network"),
        ("m.onnx", lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        ("m.onnx", lambda path: torch.save({}, path), "a PyTorch file"),
        ("m.zip", write_model_pack, "a zip archive"),
        ("m.tflite", lambda path: path.write_bytes(b"\x1c\0\0\0TFL3"), "TensorFlow Lite"),
    ],
)
def test_names_the_format_of_an_intact_unsupported_file(tmp_path, name, write_file, expected_format):
    write_file(tmp_path / name)
    with pytest.raises(DArFaceError, match=expected_format) as error:
        load_model(tmp_path / name)
    assert "damaged" not in str(error.value)


@pytest.mark.parametrize(
    ("batch_size", "input_midpoint"),
    [("N", None), (-1, None), (1, None), (3, None), ("N", 127.5), (3, 127.5), ("N", 0.5)],
)
def test_runs_onnx_models_at_any_batch_size_and_in_their_own_range(tmp_path, batch_size, input_midpoint):
    assert_returns_channel_means(write_onnx(tmp_path / "model.ONNX", batch_size, input_midpoint))


@pytest.mark.parametrize("baked_shape", [(1, 3), (1, -1)])
def test_runs_a_graph_whose_dynamic_batch_axis_is_only_declared(tmp_path, baked_shape):
    nodes = [make_mean_node("data", "means"), make_node("Reshape", ["means", "shape"], ["out"])]
    assert_returns_channel_means(save_graph(tmp_path / "model.onnx", nodes, {"shape": baked_shape}))


def test_runs_a_channels_last_model(tmp_path):
    nodes = [make_mean_node("data", axes=(1, 2))]
    path = save_graph(tmp_path / "model.onnx", nodes, input_shape=("N", 112, 112, 3))
    assert_returns_channel_means(path)
    assert "FaceAnalysis cannot run it" in load_model(path).format_description()


def test_reads_external_weights(tmp_path):
    model = onnx.load(write_onnx(tmp_path / "model.onnx", "N", input_midpoint=0.5))
    onnx.save(model, tmp_path / "split.onnx", save_as_external_data=True, location="split.data", size_threshold=0)
    assert_returns_channel_means(tmp_path / "split.onnx")
    (tmp_path / "split.data").unlink()
    with pytest.raises(DArFaceError, match=r"its \.data file"):
        load_model(tmp_path / "split.onnx")


def write_multi_output_model(path, outputs):
    constants = {
        "projection": make_random_array(3, 128),
        "other_projection": make_random_array(3, 128, seed=1),
        "classes": make_random_array(128, 1000),
    }
    nodes = [
        make_mean_node("data", "means"),
        make_node("MatMul", ["means", "projection"], ["embedding"]),
        make_node("MatMul", ["means", "other_projection"], ["other"]),
        make_node("MatMul", ["embedding", "classes"], ["logits"]),
        make_node("ReduceL2", ["embedding"], ["norm"], axes=[1]),
        make_node("Div", ["embedding", "norm"], ["unit"]),
        make_node("Relu", ["data"], ["feature_map"]),
    ]
    return save_graph(path, nodes, constants, outputs=outputs)


@pytest.mark.parametrize(
    "outputs", [("norm", "embedding"), ("logits", "embedding"), ("feature_map", "embedding", "unit")]
)
def test_selects_the_embedding_output_by_its_shape(tmp_path, outputs):
    model = load_model(write_multi_output_model(tmp_path / "model.onnx", outputs))
    expected = CHANNEL_MEANS @ torch.from_numpy(make_random_array(3, 128))
    torch.testing.assert_close(model(IMAGES), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("outputs", [("embedding", "other"), ("norm", "feature_map")])
def test_rejects_ambiguous_outputs(tmp_path, outputs):
    with pytest.raises(DArFaceError, match=f"one output with the shape of embeddings, received {outputs[0]}"):
        load_model(write_multi_output_model(tmp_path / "model.onnx", outputs))


def test_selects_the_embeddings_of_a_module_by_their_shape():
    embeddings = torch.from_numpy(make_random_array(4, 128))
    logits = torch.from_numpy(make_random_array(4, 1000))
    norms = embeddings.norm(dim=1, keepdim=True)
    assert select_embeddings((logits, norms, embeddings, embeddings / norms)) is embeddings
    with pytest.raises(DArFaceError, match="one output with the shape of embeddings"):
        select_embeddings((logits[:, :128], embeddings))


def test_gives_each_wrong_onnx_model_its_own_remedy(tmp_path):
    with pytest.raises(DArFaceError, match=r"\(N, 3, 112, 112\).*received \(N, 3, 96, 96\)\. Only .* 112 x 112"):
        load_model(write_onnx(tmp_path / "small.onnx", "N", side=96))

    output_names = [f"stride_{index}" for index in range(9)]
    nodes = [make_node("Relu", ["data"], [name]) for name in output_names]
    with pytest.raises(DArFaceError, match=r"a face detector\. Pass the recognition model"):
        load_model(save_graph(tmp_path / "detector.onnx", nodes, outputs=output_names))

    model = onnx.load(write_onnx(tmp_path / "model.onnx", "N"))
    model.graph.input.append(onnx.helper.make_tensor_value_info("landmarks", TensorProto.FLOAT, ["N", 10]))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(DArFaceError, match=r"landmarks.*its only input"):
        load_model(tmp_path / "model.onnx")


@pytest.mark.parametrize(("module", "remedy"), [("onnx", "`onnx` extra"), ("onnxruntime", "pip install onnxruntime ")])
def test_names_the_missing_package(tmp_path, monkeypatch, module, remedy):
    path = write_onnx(tmp_path / "model.onnx", "N")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DArFaceError, match=remedy):
        load_model(path)


def test_reports_that_onnxruntime_cannot_use_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.delenv("DARFACE_EXPERIMENTAL_GPU", raising=False)
    path = write_onnx(tmp_path / "model.onnx", "N")
    description = load_model(path, device="cuda").format_description()
    assert "device cpu" in description
    assert "onnxruntime-gpu" in description
    assert "onnxruntime-gpu" not in load_model(path, device="cpu").format_description()


@pytest.mark.cuda
def test_uses_a_gpu_and_gives_the_figures_of_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    torch.save(SmallNet().state_dict(), tmp_path / "demo.pt")
    gpu_model = load_model(tmp_path / "demo.pt")
    cpu_model = load_model(tmp_path / "demo.pt", device="cpu")
    assert gpu_model(IMAGES.cuda()).is_cuda
    assert "device cuda" in gpu_model.format_description()
    assert torch.allclose(gpu_model(IMAGES).cpu(), cpu_model(IMAGES), atol=1e-5)

    images, labels = load_built_in_images()
    faces = FaceSet.from_arrays(labels, {"clean": images})
    gpu_values = [row["value"] for row in evaluate_folder(gpu_model, faces, model="m").rows]
    cpu_values = [row["value"] for row in evaluate_folder(cpu_model, faces, model="m").rows]
    assert gpu_values == pytest.approx(cpu_values, abs=1)
