"""An ONNX face model: its graph, and the input that the graph takes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from darface_plugin._utils.imports import import_extra
from darface_plugin.errors import make_input_error
from darface_plugin.method.normalization import FACE_SIZE, Normalization
from darface_plugin.models.metadata import check_model_format, get_onnx_metadata
from darface_plugin.models.onnx.sessions import format_error, open_session
from darface_plugin.models.preprocessing import format_normalization

MAX_WEIGHT_BYTES = 2**31 - 1  # The size limit of a protobuf message.
CHANNELS_FIRST_SHAPE = (3, FACE_SIZE, FACE_SIZE)
CHANNELS_LAST_SHAPE = (FACE_SIZE, FACE_SIZE, 3)
_DETECTOR_OUTPUT_COUNTS = (6, 9, 10, 15)  # Those of insightface's SCRFD and RetinaFace models.
_FIRST_LAYER_OPERATORS = ("Conv", "Gemm", "MatMul", "QuantizeLinear", "DynamicQuantizeLinear")
_MIN_IR_VERSION = 4  # Earlier versions require every initializer to be listed as an input.

_INSPECTED_NODE_COUNT = 8
_TOLERANCE_IN_GREY_LEVELS = 0.6  # A mean or std of 128 is equivalent to 127.5 in practice.


class OnnxModel:
    """A parsed and validated ONNX recognition model.

    Attributes:
        path: The file.
        proto: The ModelProto, including any external weights.
        metadata: The record that `export` or `finetune` stored in it, or None.
        input: The ValueInfoProto of the image input.
        fixed_batch_size: The declared batch size, or None if it is dynamic.
        channels_last: Whether the input is (N, 112, 112, 3) instead of (N, 3, 112, 112).
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        onnx = import_extra("onnx", "onnx", "Reading an ONNX model")
        check_model_format(path)
        self.path = path
        try:
            self.proto = onnx.load(os.fspath(path), format="protobuf")
        except Exception as error:  # protobuf's and onnx's errors share no base class.
            remedy = "Copy it again from its source, with its .data file if it has one."
            raise make_input_error(str(path), "a complete ONNX model", format_error(error), remedy) from error
        self._check_graph()
        self.metadata = get_onnx_metadata(self.proto, path)
        self.input = self._find_image_input()
        shape = _get_shape(self.input)
        self.fixed_batch_size = shape[0]
        self.channels_last = not _matches_image_shape(shape, CHANNELS_FIRST_SHAPE)
        self._input_dtype = onnx.helper.tensor_dtype_to_np_dtype(self.input.type.tensor_type.elem_type)

    def make_feed(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Convert preprocessed images (N, 3, 112, 112) to the graph's layout and dtype, for `session.run`."""
        if self.channels_last:
            inputs = inputs.transpose(0, 2, 3, 1)
        if np.issubdtype(self._input_dtype, np.integer):
            limits = np.iinfo(self._input_dtype)
            inputs = inputs.round().clip(limits.min, limits.max)
        return {self.input.name: np.ascontiguousarray(inputs, self._input_dtype)}

    def run_subgraph(
        self, nodes: Sequence[Any], initializers: Sequence[Any], output_names: list[str], feed: dict[str, np.ndarray]
    ) -> list[np.ndarray]:
        """Evaluate some of the graph's `nodes` in onnxruntime. `feed` is empty if they do not depend on the image."""
        from onnx import helper

        input_infos = [self.input] if feed else []
        output_infos = [helper.make_empty_tensor_value_info(name) for name in output_names]
        graph = helper.make_graph(nodes, "subgraph", input_infos, output_infos, initializers)
        ir_version = max(_MIN_IR_VERSION, self.proto.ir_version)
        subgraph = helper.make_model(graph, ir_version=ir_version, opset_imports=self.proto.opset_import)
        subgraph.functions.extend(self.proto.functions)
        session = open_session(self.path, subgraph.SerializeToString(), gpu=None)
        try:
            return session.run(output_names, feed)
        except Exception as error:  # onnxruntime's errors share no base class.
            remedy = "Export it again from its source."
            raise make_input_error(str(self.path), "a graph that runs", format_error(error), remedy) from error

    def infer_normalization(self) -> Normalization | None:
        """Return the preprocessing that the graph expects if it normalizes its own input, and otherwise None."""
        transform = self._measure_input_transform()
        if transform is None:
            return None
        gain, center = transform
        if gain < 1 / 30 or center > 30:  # The graph expects pixels from 0 to 255.
            return Normalization.from_mean_std(0, 1)
        if 0.25 < center < 0.75:  # The graph expects pixels from 0 to 1.
            return Normalization.from_mean_std(0, 255)
        return None

    def _measure_input_transform(self) -> tuple[float, float] | None:
        """Run the nodes before the first layer, and return their gain and the input value that they map to 0."""
        dependent_names = {self.input.name}
        leading_nodes = []
        layer_input_name = self.input.name
        for node in self.proto.graph.node:
            if node.op_type in _FIRST_LAYER_OPERATORS and node.input[0] in dependent_names:
                layer_input_name = node.input[0]
                break
            leading_nodes.append(node)
            if dependent_names.intersection(node.input):
                dependent_names.update(node.output)
        if layer_input_name == self.input.name:
            return None

        used_names = {name for node in leading_nodes for name in node.input}
        initializers = [tensor for tensor in self.proto.graph.initializer if tensor.name in used_names]

        def transform_value(value: float) -> float:
            feed = self.make_feed(np.full((self.fixed_batch_size or 1, *CHANNELS_FIRST_SHAPE), value, np.float32))
            return float(np.median(self.run_subgraph(leading_nodes, initializers, [layer_input_name], feed)[0]))

        offset = transform_value(0)
        slope = transform_value(1) - offset
        return (abs(slope), -offset / slope) if abs(slope) > 1e-6 else None

    def _check_graph(self) -> None:
        graph = self.proto.graph
        if not graph.output:
            remedy = "Copy it again from its source."
            raise make_input_error(str(self.path), "a complete ONNX model", "a graph with no outputs", remedy)
        if len(graph.output) in _DETECTOR_OUTPUT_COUNTS:
            remedy = "Pass the recognition model. In an insightface pack it is named like w600k_r50.onnx."
            raise make_input_error(str(self.path), "a recognition model", "a face detector", remedy)
        weight_bytes = sum(len(tensor.raw_data) for tensor in graph.initializer)
        if weight_bytes > MAX_WEIGHT_BYTES:
            received = f"{weight_bytes / 2**30:.1f} GiB"
            raise make_input_error(str(self.path), "at most 2 GiB of weights", received, "Use a smaller model.")

    def _find_image_input(self) -> Any:
        initializer_names = {tensor.name for tensor in self.proto.graph.initializer}
        inputs = [value for value in self.proto.graph.input if value.name not in initializer_names]
        if len(inputs) != 1:
            received = f"the inputs {[value.name for value in inputs]}"
            remedy = "Export the model with the image batch as its only input."
            raise make_input_error(str(self.path), "a model with one input", received, remedy)
        shape = _get_shape(inputs[0])
        if not (_matches_image_shape(shape, CHANNELS_FIRST_SHAPE) or _matches_image_shape(shape, CHANNELS_LAST_SHAPE)):
            expected = f"an input of shape (N, 3, {FACE_SIZE}, {FACE_SIZE}) or (N, {FACE_SIZE}, {FACE_SIZE}, 3)"
            received = f"({', '.join(str(size or 'N') for size in shape)})"
            remedy = f"Only recognition models for {FACE_SIZE} x {FACE_SIZE} colour faces are supported."
            raise make_input_error(str(self.path), expected, received, remedy)
        return inputs[0]


def _get_shape(value_info: Any) -> list[int | None]:
    """Return a declared shape, with None for each dynamic axis. Paddle declares those as -1."""
    return [axis.dim_value if axis.dim_value > 0 else None for axis in value_info.type.tensor_type.shape.dim]


def _matches_image_shape(shape: list[int | None], image_shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and all(size in (None, expected) for size, expected in zip(shape[1:], image_shape))


def list_face_analysis_notes(model: OnnxModel, normalization: Normalization) -> list[str]:
    """Return a sentence if `FaceAnalysis` cannot run `model`, or would not preprocess with `normalization`."""
    if model.channels_last:
        return ["insightface's FaceAnalysis cannot run it, because its input is channels-last."]
    if len(model.proto.graph.output) > 1:
        return ["insightface's FaceAnalysis cannot run it, because it has several outputs."]
    predicted = predict_normalization(model.proto.graph)
    has_same_scale = np.allclose(
        [predicted.mean, predicted.std], [normalization.mean, normalization.std], atol=_TOLERANCE_IN_GREY_LEVELS
    )
    if has_same_scale and not normalization.bgr:
        return []
    return [
        f"insightface's FaceAnalysis would preprocess differently, with {format_normalization(predicted)}: "
        "it decides by node names, and ignores the stored preprocessing."
    ]


def predict_normalization(graph: Any) -> Normalization:
    """Return what `FaceAnalysis` applies: raw pixels if the first nodes are named like a Sub and a Mul."""
    node_names = [node.name for node in graph.node[:_INSPECTED_NODE_COUNT]]
    has_subtraction = any(name.startswith(("Sub", "_minus")) for name in node_names)
    has_multiplication = any(name.startswith(("Mul", "_mul")) for name in node_names)
    return Normalization.from_mean_std(0, 1) if has_subtraction and has_multiplication else Normalization()
