"""Each model's preprocessing: given, stored, printed and verified."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx.helper import make_node

from darface_plugin.cli.options import parse_preprocessing_per_model
from darface_plugin.errors import DArFaceError
from darface_plugin.method.normalization import Normalization
from darface_plugin.models import load_model
from darface_plugin.models.metadata import ModelMetadata, write_onnx_file
from darface_plugin.models.onnx.model import predict_normalization
from darface_plugin.models.small import SmallNet
from darface_plugin.models.weights import write_weights_file
from tests.models.graphs import save_graph, trace_module
from tests.models.recognizer import Recognizer
from tests.models.test_models import CHANNEL_MEANS, IMAGES, make_mean_node, write_onnx

STORED = ModelMetadata(Normalization.from_mean_std((104, 117, 123), 58, bgr=True), "finetune", "0" * 64)
PATHS = [Path("old.onnx"), Path("runs/a/model.pt"), Path("runs/b/model.pt")]


@pytest.mark.parametrize("unit", [1, 255])
def test_applies_mean_std_and_channel_order(tmp_path, unit):
    mean = torch.tensor([0.4, 0.5, 0.6])
    std = torch.tensor([0.2, 0.25, 0.3])
    path = write_onnx(tmp_path / "model.onnx", "N")
    model = load_model(path, mean=(mean * unit).tolist(), std=(std * unit).tolist(), bgr=True)
    assert torch.allclose(model(IMAGES), ((CHANNEL_MEANS.flip(1) + 1) / 2 - mean) / std, atol=1e-4)
    assert "mean 102,127.5,153, std 51,63.75,76.5, BGR (given)" in model.format_description()


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (0, 255), (127.5, 1)])
def test_rejects_a_scale_that_is_folded_into_the_first_layer(tmp_path, mean, std):
    path = trace_module(Recognizer(mean, std), tmp_path / "folded.onnx")
    with pytest.raises(DArFaceError, match=f"Pass --mean {mean} --std {std} .*--mean .*folded.onnx={mean} "):
        load_model(path)
    expected = Recognizer()(IMAGES).detach()
    torch.testing.assert_close(load_model(path, mean=mean, std=std)(IMAGES), expected, rtol=0, atol=1e-4)


def test_rejects_a_scale_behind_quantization(tmp_path):
    model = onnx.load(trace_module(Recognizer(mean=0, std=1), tmp_path / "model.onnx"))
    next(node for node in model.graph.node if node.op_type == "Conv").input[0] = "dequantized"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(1, np.float32), "scale"))
    model.graph.node.insert(0, make_node("DequantizeLinear", ["quantized", "scale"], ["dequantized"]))
    model.graph.node.insert(0, make_node("QuantizeLinear", ["data", "scale"], ["quantized"]))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(DArFaceError, match="Pass --mean 0 --std 1 "):
        load_model(tmp_path / "model.onnx")


def test_rejects_a_wrong_explicit_scale_and_accepts_the_default(tmp_path):
    path = trace_module(Recognizer(), tmp_path / "model.onnx")
    with pytest.raises(DArFaceError, match=r"received mean 0, std 1, RGB.*--mean 127\.5 --std 127\.5"):
        load_model(path, mean=0, std=1)
    expected = f"{path}: mean 127.5, std 127.5, RGB (default); device cpu"
    assert load_model(path, device="cpu").format_description() == expected


def test_reports_that_a_weak_model_is_unverified(tmp_path):
    assert "unverified" in load_model(write_onnx(tmp_path / "model.onnx", "N")).format_description()


@pytest.mark.parametrize("name", ["model.onnx", "model.pt", "model.safetensors"])
def test_reads_the_stored_preprocessing_unless_it_is_given(tmp_path, name):
    path = tmp_path / name
    if path.suffix == ".onnx":
        write_onnx_file(onnx.load(write_onnx(path, "N")), path, STORED)
    else:
        write_weights_file(SmallNet(), path, STORED)
    model = load_model(path)
    assert torch.equal(model(IMAGES), load_model(path, mean=(104, 117, 123), std=58, bgr=True)(IMAGES))
    assert "mean 104,117,123, std 58, BGR (stored in the file)" in model.format_description()
    description = load_model(path, mean=127.5, std=127.5, bgr=False).format_description()
    assert "mean 127.5, std 127.5, RGB (given; the file stores mean 104,117,123, std 58, BGR)" in description


def test_writes_a_state_dict_that_loads_strictly_in_plain_torch(tmp_path):
    write_weights_file(SmallNet(), tmp_path / "model.pt", STORED)
    state = torch.load(tmp_path / "model.pt", weights_only=torch.__version__ >= "2.6")
    assert list(state) == list(SmallNet().state_dict())
    SmallNet().load_state_dict(state, strict=True)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"mean": "a", "std": 1, "bgr": false}'])
def test_rejects_invalid_stored_metadata(tmp_path, text):
    model = onnx.load(write_onnx(tmp_path / "model.onnx", "N"))
    model.metadata_props.add(key="darface", value=text)
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(DArFaceError, match="a valid 'darface' metadata entry"):
        load_model(tmp_path / "model.onnx")


def write_self_normalizing_model(path, node_names):
    nodes = [
        make_node("Sub", ["data", "mean"], ["centered"], node_names[0]),
        make_node("Mul", ["centered", "scale"], ["scaled"], node_names[1]),
        make_node("Conv", ["scaled", "identity"], ["features"]),
        make_mean_node("features"),
    ]
    constants = {
        "mean": np.float32(127.5),
        "scale": np.float32(1 / 128),
        "identity": np.eye(3, dtype=np.float32)[..., None, None],
    }
    return save_graph(path, nodes, constants)


@pytest.mark.parametrize(
    ("node_names", "differs"), [(("_minusscalar0", "_mulscalar0"), False), (("/Sub", "/Mul"), True)]
)
def test_reports_when_face_analysis_would_preprocess_differently(tmp_path, node_names, differs):
    description = load_model(write_self_normalizing_model(tmp_path / "model.onnx", node_names)).format_description()
    assert "mean 0, std 1, RGB (inferred from the graph)" in description
    assert ("FaceAnalysis would preprocess differently" in description) == differs


@pytest.mark.upstream
@pytest.mark.parametrize("node_names", [("_minusscalar0", "_mulscalar0"), ("Sub_0", "Mul_1"), ("/Sub", "/Mul")])
def test_predicts_the_preprocessing_of_insightface(tmp_path, node_names):
    arcface_onnx = pytest.importorskip("insightface.model_zoo.arcface_onnx")
    path = write_self_normalizing_model(tmp_path / "model.onnx", node_names)
    reference = arcface_onnx.ArcFaceONNX(str(path))
    expected = Normalization.from_mean_std(reference.input_mean, reference.input_std)
    assert predict_normalization(onnx.load(path).graph) == expected


@pytest.mark.upstream
def test_rejects_imagenet_preprocessing_for_w600k(real_models):
    with pytest.raises(DArFaceError, match=r"Pass --mean 127\.5 --std 127\.5"):
        load_model(real_models / "w600k_mbf.onnx", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def test_assigns_options_to_each_model():
    means = ["100", "old=0.4,0.5,0.6", "runs/b/model.pt=0"]
    options = parse_preprocessing_per_model(PATHS, means, ["old.onnx=0.25"], ["a=rgb"], bgr=True)
    assert list(options.values()) == [
        {"mean": (0.4, 0.5, 0.6), "std": 0.25, "bgr": True},
        {"mean": 100, "std": None, "bgr": False},
        {"mean": 0, "std": None, "bgr": True},
    ]
    unset = {"mean": None, "std": None, "bgr": None}
    assert parse_preprocessing_per_model(PATHS, None, None, None, bgr=False) == dict.fromkeys(PATHS, unset)


@pytest.mark.parametrize(
    ("means", "channels", "message"),
    [
        (["model.pt=0"], [], "matches 2 models"),
        (["new=0"], [], "matches 0 models"),
        (["0", "127.5"], [], "'0' and '127.5' for all models"),
        (["old=0", "old.onnx=1"], [], "'0' and '1' for old.onnx"),
        (["old="], [], "Add the value"),
        ([], ["grey"], "RGB or BGR"),
    ],
)
def test_rejects_ambiguous_options(means, channels, message):
    with pytest.raises(DArFaceError, match=message):
        parse_preprocessing_per_model(PATHS, means, None, channels, bgr=False)


@given(st.dictionaries(st.sampled_from([None, *PATHS]), st.integers(0, 255)))
def test_prefers_a_named_value_in_any_order(values):
    items = [f"{path}={value}" if path else str(value) for path, value in values.items()]
    options = parse_preprocessing_per_model(PATHS, items, None, None, bgr=False)
    assert [options[path]["mean"] for path in PATHS] == [values.get(path, values.get(None)) for path in PATHS]


@pytest.mark.parametrize("bgr", [False, True])
@pytest.mark.parametrize(("mean", "std"), [(None, None), (0, 1), ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])
def test_arrays_are_normalized_as_tensors_are(mean, std, bgr):
    normalization = Normalization.from_mean_std(mean, std, bgr)
    images = torch.linspace(-1, 1, 96).reshape(2, 3, 4, 4)
    inputs = normalization.apply(images.numpy())
    assert torch.equal(torch.from_numpy(inputs), normalization.apply(images))
    torch.testing.assert_close(torch.from_numpy(normalization.invert(inputs)), images)
