"""The choice between onnxruntime and a torch copy of an ONNX graph."""

import numpy as np
import pytest
import torch
from onnx.helper import make_node

from darface_plugin import AdversarialDeformer
from darface_plugin.data.built_in import load_built_in_images
from darface_plugin.data.images import to_model_array
from darface_plugin.models import load_model
from darface_plugin.models.onnx import interpreter
from darface_plugin.models.onnx.embedder import (
    MAX_DEVICE_DIFFERENCE,
    OnnxEmbedder,
    compute_relative_difference,
    make_probe_images,
)
from darface_plugin.models.onnx.operators import OPERATORS
from darface_plugin.models.onnx.sessions import CUDA_PROVIDER
from tests.models.graphs import save_graph, trace_module
from tests.models.recognizer import Recognizer
from tests.models.test_interpreter import AttentionNet, ConvolutionalNet

IMAGES = make_probe_images(5)


@pytest.fixture
def cpu_onnxruntime(monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])


@pytest.fixture
def fake_gpu(monkeypatch, cpu_onnxruntime):
    """Build the torch copy on the CPU, whichever device is requested."""

    build = interpreter.make_torch_embedder
    monkeypatch.setenv("DARFACE_EXPERIMENTAL_GPU", "1")
    monkeypatch.setattr(interpreter, "make_torch_embedder", lambda model, reference, _: build(model, reference, "cpu"))


@pytest.fixture
def model_path(tmp_path):
    return trace_module(Recognizer(), tmp_path / "model.onnx")


def check_cpu_fallback(path, reason):
    model = load_model(path, device="cuda")
    assert model.device == "cpu"
    assert reason in model.format_description()
    assert np.array_equal(model.embed_array(IMAGES), load_model(path, device="cpu").embed_array(IMAGES))


@pytest.mark.parametrize("dynamic_batch", [False, True])
def test_runs_a_torch_copy_if_onnxruntime_has_no_cuda(tmp_path, monkeypatch, fake_gpu, dynamic_batch):
    monkeypatch.setattr(interpreter, "MAX_BATCH_SIZE", 2)
    path = trace_module(Recognizer(), tmp_path / "model.onnx", dynamic_batch)
    model = load_model(path, device="cuda")
    assert not isinstance(model.embed_inputs, OnnxEmbedder)
    assert "device cuda\n  It runs in torch" in model.format_description()
    assert not model(torch.from_numpy(IMAGES)).requires_grad
    expected = load_model(path, device="cpu").embed_array(IMAGES)
    assert compute_relative_difference(model.embed_array(IMAGES), expected) < 1e-4


def test_prefers_the_cuda_provider(model_path, monkeypatch, fake_gpu):
    monkeypatch.setattr("onnxruntime.InferenceSession.get_providers", lambda session: [CUDA_PROVIDER])
    model = load_model(model_path, device="cuda")
    assert isinstance(model.embed_inputs, OnnxEmbedder)
    assert (model.device, model.notes) == ("cuda", [])


def test_uses_onnxruntime_on_the_cpu(model_path, fake_gpu):
    model = load_model(model_path, device="cpu")
    assert isinstance(model.embed_inputs, OnnxEmbedder)
    assert model.notes == []


def test_falls_back_to_the_cpu_for_an_unsupported_operator(tmp_path, fake_gpu):
    nodes = [make_node("ReduceMin", ["data"], ["out"], axes=(2, 3), keepdims=0)]
    check_cpu_fallback(save_graph(tmp_path / "model.onnx", nodes), "the torch interpreter lacks ReduceMin")


@pytest.mark.parametrize("factor", [1.05, float("nan")])
def test_falls_back_to_the_cpu_if_the_embeddings_differ(model_path, monkeypatch, fake_gpu, factor):
    monkeypatch.setitem(OPERATORS, "Tanh", lambda x: x.tanh() * factor)
    check_cpu_fallback(model_path, "its embeddings differ from onnxruntime's by")


def test_falls_back_to_the_cpu_if_torch_fails(model_path, monkeypatch, fake_gpu):
    def raise_memory_error(x):
        raise RuntimeError("CUDA out of memory.")

    monkeypatch.setitem(OPERATORS, "Tanh", raise_memory_error)
    check_cpu_fallback(model_path, "its torch copy failed: CUDA out of memory")


def test_gradient_search_raises_the_loss_of_a_loaded_model(model_path):
    model = load_model(model_path, device="cpu", mean=120, std=125, bgr=True)
    images = torch.from_numpy(IMAGES)
    anchors = model(images)
    torch.testing.assert_close(model.differentiable_module(images), anchors, atol=1e-4, rtol=1e-4)

    def compute_loss(embeddings):
        return 1 - torch.cosine_similarity(embeddings, anchors)

    deformer = AdversarialDeformer({"search": True, "resolution": None})
    views = [deformer(network, images, compute_loss, 0, torch.Generator().manual_seed(0)) for network in (model, None)]
    assert compute_loss(model(views[0])).mean() > compute_loss(model(views[1])).mean()


def check_gpu_embeddings(path, images):
    model = load_model(path)
    assert model.device.startswith("cuda"), model.format_description()
    assert not isinstance(model.embed_inputs, OnnxEmbedder)
    expected = load_model(path, device="cpu").embed_array(images)
    assert compute_relative_difference(model.embed_array(images), expected) < MAX_DEVICE_DIFFERENCE


@pytest.mark.cuda
@pytest.mark.parametrize("module_class", [ConvolutionalNet, AttentionNet])
def test_torch_copy_runs_on_the_gpu(tmp_path, cpu_onnxruntime, module_class):
    torch.manual_seed(0)
    check_gpu_embeddings(trace_module(module_class(), tmp_path / "model.onnx"), make_probe_images(65))


@pytest.mark.cuda
@pytest.mark.upstream
@pytest.mark.parametrize("name", ["w600k_mbf", "MobileFaceNet", "edgeface_xs"])
def test_published_model_runs_on_the_gpu(real_models, cpu_onnxruntime, name):
    if not (real_models / f"{name}.onnx").exists():
        pytest.skip(f"needs {name}.onnx in {real_models}")
    images = to_model_array(load_built_in_images()[0][:65])
    check_gpu_embeddings(real_models / f"{name}.onnx", images)
