"""Running an ONNX graph as a trainable module, and writing its weights back into the same graph.

onnx2torch is not used, because it needs torchvision, keeps a fixed batch size of 1, and loses the weights' names.
"""

from __future__ import annotations

import copy
import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from darface_plugin.errors import DArFaceError, make_input_error
from darface_plugin.method.normalization import Normalization
from darface_plugin.models.onnx.embedder import (
    OnnxEmbedder,
    check_parity,
    make_probe_images,
)
from darface_plugin.models.onnx.graph import (
    MAX_PARAMETER_RANK,
    FoldedGraph,
    find_weights,
    fold_constants,
    get_stored_tensors,
)
from darface_plugin.models.onnx.model import OnnxModel
from darface_plugin.models.onnx.operators import OPERATORS, Convolution, get_operator
from darface_plugin.models.onnx.sessions import format_error
from darface_plugin.models.preprocessing import EmbedInputs

_DOMAINS = ("", "ai.onnx")
_PYTORCH_REMEDY = "Fine-tune its PyTorch original, from a model.pt or from Python."
MAX_BATCH_SIZE = 64


class UnsupportedOperatorError(DArFaceError):
    """The graph has operators or attributes that the interpreter does not implement. `operators` lists them."""

    def __init__(self, path: object, operators: str) -> None:
        super().__init__(str(make_input_error(str(path), "supported operators", operators, _PYTORCH_REMEDY)))
        self.operators = operators


class _Step(NamedTuple):
    """One node. If `OnnxNetwork.layers` has a module under the step's index, that replaces the operator."""

    operator: str
    attributes: dict[str, Any]
    input_names: list[str]
    output_names: list[str]
    on_device: bool
    """False for a computation on shapes alone. It stays on the CPU, where reading its result needs no device sync."""


class OnnxNetwork(nn.Module):
    """An ONNX graph as a module that maps preprocessed images (N, 3, 112, 112) to one output, flattened to (N, D).

    With `fixed_batch_size`, the graph's constant reshapes are generalized from that batch size to any. Use
    `make_trainable_network`, which also verifies the result against onnxruntime.
    """

    def __init__(self, model: OnnxModel, output_name: str, fixed_batch_size: int | None = None) -> None:
        super().__init__()
        graph = fold_constants(model, output_name)
        self.input_name = model.input.name
        self.output_name = output_name
        self.channels_last = model.channels_last
        self.opset_version = max(opset.version for opset in model.proto.opset_import if opset.domain in _DOMAINS)
        _check_nodes(graph, output_name, self.opset_version, model.path)
        self.weight_sources = find_weights(graph)
        self.steps = self._make_steps(graph)
        constants = dict(graph.constants)
        if fixed_batch_size:
            self._generalize_reshapes(constants, fixed_batch_size)

        # The constants that feature computations use are parameters, so that they move with the module.
        cpu_names = {name for step in self.steps if not step.on_device for name in step.input_names}
        parameters = {}
        self.cpu_constants = {}
        for name in dict.fromkeys(name for step in self.steps for name in step.input_names if name in constants):
            tensor = torch.from_numpy(np.array(constants[name]))
            if tensor.is_floating_point() and 1 <= tensor.ndim <= MAX_PARAMETER_RANK and name not in cpu_names:
                parameters[name] = nn.Parameter(tensor, requires_grad=name in self.weight_sources)
            else:
                self.cpu_constants[name] = tensor
        self.parameter_names = list(parameters)
        self.parameter_values = nn.ParameterList(parameters.values())
        self.layers = nn.ModuleDict()
        for index, step in enumerate(self.steps):
            layer = _make_layer(step, parameters)
            if layer is not None:
                self.layers[str(index)] = layer
        self.last_use_indices = {name: index for index, step in enumerate(self.steps) for name in step.input_names}

    def forward(self, images: Tensor) -> Tensor:
        values: dict[str, Any] = {**self.cpu_constants, **dict(zip(self.parameter_names, self.parameter_values))}
        values[self.input_name] = images.permute(0, 2, 3, 1) if self.channels_last else images
        for index, step in enumerate(self.steps):
            inputs = [values[name] if name else None for name in step.input_names]
            if step.on_device and images.device.type != "cpu":
                inputs = [_move_operand(value, images.device) for value in inputs]
            result = self._run_step(index, inputs)
            values.update(zip(step.output_names, [result] if isinstance(result, Tensor) else result))
            for name in step.input_names:
                if self.last_use_indices[name] == index:
                    values.pop(name, None)
        return values[self.output_name].reshape(len(images), -1)

    def make_updated_proto(self, proto: Any) -> Any:
        """Return a copy of the ModelProto in which only the values of the trainable weights differ."""
        from onnx import numpy_helper

        proto = copy.deepcopy(proto)
        stored_tensors = get_stored_tensors(proto.graph)
        parameters = dict(zip(self.parameter_names, self.parameter_values))
        for name, source in self.weight_sources.items():
            stored_tensor = stored_tensors[source.stored_name]
            value = source.restore_layout(parameters[name].detach().cpu().numpy())
            stored_tensor.CopyFrom(numpy_helper.from_array(value, stored_tensor.name))
        return proto

    def _run_step(self, index: int, inputs: list[Any]) -> Any:
        step = self.steps[index]
        if str(index) in self.layers:
            return self.layers[str(index)](inputs[0])
        try:
            return get_operator(step.operator, self.opset_version)(*inputs, **step.attributes)
        except ValueError as error:
            raise ValueError(f"{step.operator}: {error}") from error

    def _make_steps(self, graph: FoldedGraph) -> list[_Step]:
        device_names = {self.input_name, *self.weight_sources}
        steps = []
        for node in graph.runtime_nodes:
            attributes = {attribute.name: _read_attribute(attribute) for attribute in node.attribute}
            if node.op_type == "Split":
                attributes["num_outputs"] = len(node.output)  # It is an attribute only from opset 18.
            on_device = node.op_type == "Conv" or not device_names.isdisjoint(node.input)
            if on_device and node.op_type != "Shape":
                device_names.update(node.output)
            steps.append(_Step(node.op_type, attributes, list(node.input), list(node.output), on_device))
        return steps

    def _generalize_reshapes(self, constants: dict[str, np.ndarray], fixed_batch_size: int) -> None:
        """Give each Reshape of features a target shape whose first axis follows the batch size, in place."""
        for step in self.steps:
            if step.operator != "Reshape" or not step.on_device or step.input_names[1] not in constants:
                continue
            shape = constants[step.input_names[1]].copy()
            if -1 not in shape:
                shape[0] = -1
            elif shape[0] == fixed_batch_size:
                shape[0] = 0  # This copies the size of the input's first axis.
                step.attributes["allowzero"] = 0
            step.input_names[1] = f"{step.output_names[0]}/generalized_shape"
            constants[step.input_names[1]] = shape


def make_trainable_network(model: OnnxModel, normalization: Normalization) -> OnnxNetwork:
    """Convert `model`, and verify that the module gives onnxruntime's embeddings for a batch of three images.

    Raises a DArFaceError that names any unsupported precision, operator, attribute or attribute value.
    """
    _check_precision(model)
    embedder = OnnxEmbedder(model, "cpu")
    inputs = normalization.apply(make_probe_images(3))
    try:
        network = OnnxNetwork(model, embedder.output_name, embedder.fixed_batch_size)
        with torch.no_grad():
            embeddings = network(torch.from_numpy(inputs)).numpy()
        check_parity(embedder(inputs), embeddings, f"The trainable copy of {model.path}")
    except DArFaceError:
        raise
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        remedy = _PYTORCH_REMEDY
        if embedder.fixed_batch_size and isinstance(error, RuntimeError):
            remedy = f"Its batch size is fixed at {embedder.fixed_batch_size}. Export it with a dynamic batch axis."
        raise make_input_error(str(model.path), "a trainable graph", format_error(error), remedy) from error
    return network


def make_torch_embedder(model: OnnxModel, reference: OnnxEmbedder, device: str) -> EmbedInputs:
    """Return an unverified equivalent of `reference` that runs in torch, on a device that onnxruntime cannot use."""
    network = OnnxNetwork(model, reference.output_name, reference.fixed_batch_size).to(device)

    @torch.no_grad()
    def embed_inputs(inputs: np.ndarray) -> np.ndarray:
        embeddings = [network(batch.to(device)) for batch in torch.from_numpy(inputs).split(MAX_BATCH_SIZE)]
        return torch.cat(embeddings).to("cpu", torch.float32).numpy()

    return embed_inputs


def _check_precision(model: OnnxModel) -> None:
    graph = model.proto.graph
    operators = sorted({node.op_type for node in graph.node})
    quantized_operators = [
        name for name in operators if "quantize" in name.lower() or name.startswith("QLinear") or "Integer" in name
    ]
    if quantized_operators:
        received = f"a quantized one, with {', '.join(quantized_operators)}"
        remedy = "Fine-tune the original, and quantize the result."
        raise make_input_error(str(model.path), "a float32 graph", received, remedy)
    if any(tensor.data_type == tensor.FLOAT16 for tensor in get_stored_tensors(graph).values()):
        remedy = "Fine-tune the original, and convert the result."
        raise make_input_error(str(model.path), "a float32 graph", "one in float16", remedy)


def _check_nodes(graph: FoldedGraph, output_name: str, opset_version: int, path: object) -> None:
    """Raise a DArFaceError that names everything in the runtime nodes that the interpreter does not implement."""
    used_names = {output_name, *(name for node in graph.runtime_nodes for name in node.input if name)}
    unsupported = set()
    for node in graph.runtime_nodes:
        if node.domain not in _DOMAINS:
            unsupported.add(f"{node.domain}.{node.op_type}")
            continue
        if node.op_type != "Conv" and node.op_type not in OPERATORS:
            unsupported.add(node.op_type)
            continue
        implementation = Convolution if node.op_type == "Conv" else get_operator(node.op_type, opset_version)
        parameter_names = inspect.signature(implementation).parameters
        for attribute in node.attribute:
            if attribute.name not in parameter_names:
                unsupported.add(f"{node.op_type} with the attribute {attribute.name}")
        if node.op_type != "Split" and used_names.intersection(node.output[1:]):
            unsupported.add(f"{node.op_type} with several outputs")
        if node.op_type == "Conv" and any(name not in graph.constants for name in node.input[1:] if name):
            unsupported.add("Conv with weights that depend on the input")
    if unsupported:
        raise UnsupportedOperatorError(path, ", ".join(sorted(unsupported)))


def _read_attribute(attribute: Any) -> Any:
    from onnx import helper, numpy_helper

    value = helper.get_attribute_value(attribute)
    if attribute.type == attribute.TENSOR:
        return torch.from_numpy(np.array(numpy_helper.to_array(value)))
    return value.decode() if isinstance(value, bytes) else value


def _make_layer(step: _Step, parameters: dict[str, nn.Parameter]) -> nn.Module | None:
    """Return a standard layer for a Conv or a per-channel PRelu, so that the CPU speed-ups apply to it."""
    if step.operator == "Conv":
        weights = [parameters[name] for name in step.input_names[1:] if name]
        return Convolution(*weights, **step.attributes)
    slope = parameters.get(step.input_names[1]) if step.operator == "PRelu" else None
    if slope is None or slope.ndim < 3 or slope.shape[-3] != slope.numel():
        return None
    layer = nn.PReLU(slope.numel())
    layer.weight = nn.Parameter(slope.detach().flatten(), requires_grad=False)
    return layer


def _move_operand(value: Tensor | None, device: torch.device) -> Tensor | None:
    """Move an operand that was computed on the CPU to `device`. Scalars, shapes and indices need not move."""
    if value is None or value.ndim == 0 or not (value.is_floating_point() or value.dtype == torch.bool):
        return value
    return value.to(device)
