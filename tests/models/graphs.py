"""Builders of small ONNX models for the tests."""

import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from packaging.version import Version

IMAGE_SHAPE = ("N", 3, 112, 112)
HAS_OLD_ONNXRUNTIME = Version(onnxruntime.__version__) < Version("1.24")  # Python 3.9 and 3.10 have no newer one.


def save_graph(path, nodes, constants=None, input_shape=IMAGE_SHAPE, outputs=("out",), opset=13, dtype=None):
    """Write a model with the input `data`. `constants` maps the name of each initializer to its array."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("data", dtype or TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()],
    )
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", opset)]), str(path))
    return path


def trace_module(module, path, dynamic_batch=True, opset=13, input_shape=(1, 3, 112, 112)):
    """Export `module` with torch's tracing exporter, as users do."""
    options = {"dynamic_axes": {"data": {0: "N"}}} if dynamic_batch else {}
    if torch.__version__ >= "2.5":
        options["dynamo"] = False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        inputs = torch.zeros(input_shape)
        torch.onnx.export(module.eval(), inputs, str(path), input_names=["data"], opset_version=opset, **options)
    return path


def make_random_array(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)
