"""ONNX graphs as trainable modules, and their weights written back."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, numpy_helper
from onnx.helper import make_node
from torch import nn

from darface_plugin.errors import DArFaceError
from darface_plugin.method.networks import NormalizedNetwork
from darface_plugin.method.normalization import Normalization
from darface_plugin.models.onnx.embedder import OnnxEmbedder, compute_relative_difference, make_probe_images
from darface_plugin.models.onnx.graph import get_stored_tensors
from darface_plugin.models.onnx.interpreter import make_trainable_network
from darface_plugin.models.onnx.model import OnnxModel
from darface_plugin.speed.backbones import make_tuned_copy
from darface_plugin.training.finetune.tuning import FinetuneConfig, train_network
from tests.models.graphs import HAS_OLD_ONNXRUNTIME, make_random_array, save_graph, trace_module

CPU = torch.device("cpu")
IMAGES = torch.from_numpy(make_probe_images(5))


class ConvolutionalNet(nn.Module):
    """Normalizes its own input, and has the layers of iresnet and MobileFaceNet."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.PReLU(16), nn.MaxPool2d(2), nn.ReLU6())
        self.block = nn.Sequential(nn.BatchNorm2d(16), nn.Conv2d(16, 16, 3, 1, 1, groups=8), nn.PReLU(16))
        self.fc = nn.Sequential(nn.Linear(16 * 28 * 28, 8, bias=False), nn.BatchNorm1d(8))

    def forward(self, pixels):
        maps = self.stem((pixels - 127.5) * 0.0078125)
        maps = maps + self.block(maps) * maps.mean((2, 3), keepdim=True).sigmoid()
        return F.normalize(self.fc(maps.view(maps.size(0), -1)))


class AttentionNet(nn.Module):
    """Has the layers of a ViT, and a position encoding that is computed from the input's shape as in EdgeFace."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 8, 28, 28)
        self.position_projection = nn.Conv2d(1, 8, 1)
        self.norm = nn.LayerNorm(8)
        self.qkv = nn.Linear(8, 24)
        self.layer_scale = nn.Parameter(torch.empty(8))
        self.fc = nn.Linear(16 * 8, 8)
        for parameter in (*self.norm.parameters(), self.layer_scale):
            nn.init.uniform_(parameter, 0.5, 1)

    def forward(self, images):
        batch_size = images.shape[0]
        positions = torch.ones(batch_size, 1, 4, 4).cumsum(3).sin()
        tokens = (self.patches(images) + self.position_projection(positions)).flatten(2).transpose(1, 2)
        queries, keys, values = self.qkv(self.norm(tokens)).reshape(batch_size, 16, 3, 2, 4).permute(2, 0, 3, 1, 4)
        attended = (queries @ keys.transpose(2, 3) * 0.5).softmax(-1) @ values
        tokens = tokens + self.layer_scale * F.gelu(attended.transpose(1, 2).reshape(batch_size, 16, 8))
        return self.fc(tokens.flatten(1))


def convert_file(path):
    model = OnnxModel(path)
    normalization = model.infer_normalization() or Normalization()
    return model, make_trainable_network(model, normalization), normalization


def read_stored_arrays(proto):
    return {name: numpy_helper.to_array(tensor) for name, tensor in get_stored_tensors(proto.graph).items()}


def check_written_model(model, network, inputs, output_path):
    """Write `network` back, check it against onnxruntime, and return the names of the changed stored tensors."""
    onnx.save(network.make_updated_proto(model.proto), output_path)
    updated_model = OnnxModel(output_path)
    with torch.no_grad():
        expected = network(inputs).numpy()
    assert compute_relative_difference(OnnxEmbedder(updated_model, "cpu")(inputs.numpy()), expected) < 1e-4
    assert compute_relative_difference(OnnxEmbedder(model, "cpu")(inputs.numpy()), expected) > 1e-3
    original_arrays = read_stored_arrays(model.proto)
    updated_arrays = read_stored_arrays(updated_model.proto)
    return {name for name, array in original_arrays.items() if not np.array_equal(array, updated_arrays[name])}


def train_one_step(path):
    """Train the model in `path` for one step, and return the names of the changed stored tensors."""
    model, network, normalization = convert_file(path)
    inputs = normalization.apply(IMAGES)
    network(inputs).sin().sum().backward()
    torch.optim.Adam(network.parameters(), 0.01).step()
    return check_written_model(model, network, inputs, path.with_name("trained.onnx"))


@pytest.mark.parametrize("dynamic_batch", [False, True])
def test_trains_a_convolutional_graph(tmp_path, dynamic_batch):
    module = ConvolutionalNet()
    path = trace_module(module, tmp_path / "model.onnx", dynamic_batch)
    _, network, _ = convert_file(path)
    pixels = (IMAGES + 1) * 127.5
    torch.testing.assert_close(network(pixels), module(pixels), rtol=1e-4, atol=1e-4)
    assert {"stem.0.weight", "block.1.weight"} <= train_one_step(path)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("batch_axis", ["dynamic", "fixed", "only declared dynamic"])
def test_trains_every_parameter_of_an_attention_graph(tmp_path, opset, batch_axis):
    module = AttentionNet()
    path = trace_module(module, tmp_path / "model.onnx", batch_axis == "dynamic", opset)
    proto = onnx.load(path)
    if batch_axis == "only declared dynamic":
        proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "None"
        onnx.save(proto, path)
    arrays = read_stored_arrays(proto)
    changed_count = sum(arrays[name].size for name in train_one_step(path))
    if batch_axis != "dynamic":
        del module.position_projection  # Its input is then a constant, so it is folded.
    assert changed_count == sum(parameter.numel() for parameter in module.parameters())


def test_trains_a_paddle_style_graph(tmp_path):
    """Paddle stores weights in Constant nodes, reshapes biases for Add, and declares a batch axis of -1."""
    arrays = {
        "input_scale": make_random_array(3, 1, 1) / 100 + 1,
        "kernel": make_random_array(4, 3, 28, 28) / 50,
        "kernel_bias": make_random_array(4),
        "bias_shape": np.array([1, 4, 1, 1]),
        "slope": make_random_array(4, seed=1),
        "matrix": make_random_array(8, 4, 16),
        "matrix_shape": np.array([64, 8]),
        "matrix_bias": make_random_array(8),
        "temperature": np.array([0.5], np.float32),
    }
    nodes = [make_node("Constant", [], [name], value=numpy_helper.from_array(array)) for name, array in arrays.items()]
    nodes += [
        make_node("Mul", ["data", "input_scale"], ["scaled"]),
        make_node("Conv", ["scaled", "kernel"], ["convolved"], strides=[28, 28]),
        make_node("Reshape", ["kernel_bias", "bias_shape"], ["reshaped_bias"]),
        make_node("Add", ["convolved", "reshaped_bias"], ["biased"]),
        make_node("Reshape", ["slope", "bias_shape"], ["reshaped_slope"]),
        make_node("PRelu", ["biased", "reshaped_slope"], ["activated"]),
        make_node("Flatten", ["activated"], ["flat"]),
        make_node("Transpose", ["matrix"], ["transposed"], perm=[1, 2, 0]),
        make_node("Identity", ["transposed"], ["alias"]),
        make_node("Reshape", ["alias", "matrix_shape"], ["reshaped_matrix"]),
        make_node("MatMul", ["flat", "reshaped_matrix"], ["product"]),
        make_node("Add", ["matrix_bias", "product"], ["sum"]),
        make_node("Mul", ["sum", "temperature"], ["out"]),
    ]
    path = save_graph(tmp_path / "model.onnx", nodes, input_shape=(-1, 3, 112, 112))
    assert train_one_step(path) == {"kernel", "kernel_bias", "matrix", "matrix_bias"}


def test_trains_a_channels_last_uint8_graph_with_an_unused_output(tmp_path):
    constants = {
        "scale": np.float32(255),
        "kernel": make_random_array(31, 31, 3, 4) / 50,
        "slope": make_random_array(4),
    }
    nodes = [
        make_node("Cast", ["data"], ["pixels"], to=TensorProto.FLOAT),
        make_node("Div", ["pixels", "scale"], ["scaled"]),
        make_node("Transpose", ["scaled"], ["channels_first"], perm=[0, 3, 1, 2]),
        make_node("Transpose", ["kernel"], ["torch_kernel"], perm=[3, 2, 0, 1]),
        make_node("Conv", ["channels_first", "torch_kernel"], ["maps"], strides=[28, 28], auto_pad="SAME_UPPER"),
        make_node("Transpose", ["maps"], ["channels_last"], perm=[0, 2, 3, 1]),
        make_node("PRelu", ["channels_last", "slope"], ["activated"]),
        make_node("Flatten", ["activated"], ["out"]),
        make_node("Selu", ["maps"], ["unused"]),
    ]
    options = {"input_shape": ("N", 112, 112, 3), "outputs": ("unused", "out"), "dtype": TensorProto.UINT8}
    assert train_one_step(save_graph(tmp_path / "model.onnx", nodes, constants, **options)) == {"kernel"}


def test_keeps_a_tensor_that_is_also_a_statistic(tmp_path):
    constants = {"ones": np.ones(3, np.float32), "bias": make_random_array(3), "mean": make_random_array(3, seed=1)}
    nodes = [
        make_node("ReduceMax", ["data"], ["maxima"], axes=[2, 3], keepdims=0),
        make_node("Identity", ["ones"], ["variance"]),
        make_node("BatchNormalization", ["maxima", "ones", "bias", "mean", "variance"], ["out"]),
    ]
    assert train_one_step(save_graph(tmp_path / "model.onnx", nodes, constants)) == {"bias"}


def test_runs_on_another_device_than_the_cpu(tmp_path):
    _, network, _ = convert_file(trace_module(AttentionNet(), tmp_path / "model.onnx", opset=17))
    embeddings = network.to("meta")(IMAGES.to("meta"))
    assert embeddings.is_meta
    assert embeddings.shape == (5, 8)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([make_node("Selu", ["data"], ["maps"])], "received Selu"),
        ([make_node("Gelu", ["data"], ["maps"], domain="com.microsoft")], r"received com\.microsoft\.Gelu"),
        ([make_node("Pad", ["data", "pads"], ["maps"], mode="reflect")], "Pad: mode='reflect' is not supported"),
        ([make_node("Conv", ["data", "data"], ["maps"])], "Conv with weights that depend on the input"),
        (
            [
                make_node("MaxPool", ["data"], ["maxima", "indices"], kernel_shape=[2, 2]),
                make_node("Cast", ["indices"], ["maps"], to=TensorProto.FLOAT),
            ],
            "MaxPool with several outputs",
        ),
        (
            [make_node("Cast", ["data"], ["maps"], to=TensorProto.FLOAT, round_mode="up")],
            "Cast with the attribute round_mode",
        ),
        (
            [
                make_node("QuantizeLinear", ["data", "one"], ["q"]),
                make_node("DequantizeLinear", ["q", "one"], ["maps"]),
            ],
            "a quantized one, with DequantizeLinear, QuantizeLinear",
        ),
    ],
)
def test_names_what_is_unsupported(tmp_path, nodes, message):
    opset = 24 if "round_mode" in message else 13
    if opset > onnx.defs.onnx_opset_version() or (opset == 24 and HAS_OLD_ONNXRUNTIME):
        pytest.skip(f"needs opset {opset}")
    constants = {"pads": np.array([0, 0, 1, 1] * 2), "one": np.float32(1)}
    nodes = [*nodes, make_node("Flatten", ["maps"], ["out"])]
    model = OnnxModel(save_graph(tmp_path / "model.onnx", nodes, constants, opset=opset))
    with pytest.raises(DArFaceError, match=message):
        make_trainable_network(model, Normalization())


def test_rejects_a_graph_that_cannot_be_generalized_to_other_batch_sizes(tmp_path):
    nodes = [
        make_node("ReduceMean", ["data"], ["means"], axes=[2, 3], keepdims=0),
        make_node("Concat", ["means", "token"], ["out"], axis=1),
    ]
    path = save_graph(tmp_path / "model.onnx", nodes, {"token": make_random_array(1, 2)}, (1, 3, 112, 112))
    with pytest.raises(DArFaceError, match="Export it with a dynamic batch axis"):
        convert_file(path)


def run_finetuning_steps(path, output_path):
    """Run the training of `finetune` for two steps, and return the fraction of the stored values that it trains."""
    model, network, normalization = convert_file(path)
    tuned_network, layout = make_tuned_copy(network, CPU)
    images = ((torch.from_numpy(make_probe_images(8)) + 1) * 127.5).round().byte().permute(0, 2, 3, 1).contiguous()
    anchors = F.normalize(torch.randn(8, network(IMAGES[:1]).shape[1]))
    config = FinetuneConfig(steps=2, batch_size=8, lr=0.01)  # The warm-up makes the first step's rate zero.
    train_network(NormalizedNetwork(tuned_network, normalization, layout=layout), images, anchors, config, blend=1)
    network.load_state_dict(tuned_network.state_dict())
    changed_names = check_written_model(model, network, normalization.apply(IMAGES[:2]), output_path)
    arrays = read_stored_arrays(model.proto)
    return sum(arrays[name].size for name in changed_names) / sum(array.size for array in arrays.values())


@pytest.mark.upstream
@pytest.mark.parametrize("name", ["edgeface_xs.onnx", "MobileFaceNet.onnx"])
def test_trains_a_published_model(real_models, tmp_path, name):
    if not (real_models / name).exists():
        pytest.skip(f"needs {name} in {real_models}")
    assert run_finetuning_steps(real_models / name, tmp_path / "trained.onnx") > 0.9


SAVE_HOST_NETWORK = """
import sys, torch
from darface_plugin.cli import app

host, name, directory = sys.argv[1:]
sys.path.insert(0, host)
from backbones import get_model

torch.manual_seed(0)
network = get_model(name, fp16=False)
with torch.no_grad():
    for layer in network.modules():
        if hasattr(layer, "running_mean"):
            layer.momentum = None
    network(torch.nn.functional.interpolate(torch.randn(8, 3, 14, 14) / 2, 112))  # Sets the BatchNorm statistics.
    for parameter in network.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=1e-3)  # The exporter would merge equal tensors.
torch.save(network.state_dict(), f"{directory}/model.pt")
app(["export", f"{directory}/model.pt", f"{directory}/model.onnx", "--host", host])
"""


def export_host_network(upstream, name, directory):
    subprocess.run([sys.executable, "-Bc", SAVE_HOST_NETWORK, upstream, name, directory], check=True)
    return directory / "model.onnx"


@pytest.mark.upstream
@pytest.mark.parametrize("name", ["r50", "vit_t"])
def test_trains_an_export_of_a_host_network(upstream, tmp_path, name):
    path = export_host_network(upstream, name, tmp_path)
    assert run_finetuning_steps(path, tmp_path / "trained.onnx") > 0.99
