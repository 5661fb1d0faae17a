"""Analysing an ONNX graph: constant folding, and finding the stored tensor behind each trainable weight."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from darface_plugin.models.onnx.model import OnnxModel

# These have subgraphs with implicit inputs, or are not deterministic.
_UNFOLDABLE_OPERATOR_PREFIXES = ("If", "Loop", "Scan", "Random", "Bernoulli", "Multinomial")

MAX_PARAMETER_RANK = 4  # `Module.to(memory_format=torch.channels_last)` rejects a parameter of rank 5.

_LAYER_OPERATORS = ("Conv", "Gemm", "MatMul")
_WEIGHT_INPUT_INDICES = {
    "BatchNormalization": (1, 2),
    "Conv": (1, 2),
    "Gemm": (0, 1, 2),
    "InstanceNormalization": (1, 2),
    "LayerNormalization": (1, 2),
    "MatMul": (0, 1),
}
_AFFINE_OPERATORS = ("Add", "Mul")
_RESHAPING_OPERATORS = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")


class FoldedGraph(NamedTuple):
    """The part of a graph that one output needs. Nodes are in topological order, and constants have one name each."""

    runtime_nodes: list[Any]
    """The nodes that depend on the input."""
    constant_nodes: list[Any]
    """The nodes that were evaluated."""
    constants: dict[str, np.ndarray]
    """The stored tensors, and the outputs of `constant_nodes`."""
    stored_names: list[str]
    """The names of the `constants` that are stored in the file."""


def get_stored_tensors(graph: Any) -> dict[str, Any]:
    """Return the TensorProto of each initializer and Constant node, by the name under which nodes refer to it."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            tensors[node.output[0]] = node.attribute[0].t
    return tensors


def fold_constants(model: OnnxModel, output_name: str) -> FoldedGraph:
    """Remove the nodes that `output_name` does not need, and evaluate those that do not depend on the input."""
    from onnx import numpy_helper

    stored_tensors = get_stored_tensors(model.proto.graph)
    constant_names = set(stored_tensors)
    aliases: dict[str, str] = {}
    runtime_nodes = []
    constant_nodes = []
    for original_node in _select_required_nodes(model.proto.graph.node, output_name):
        if original_node.output[0] in stored_tensors:
            continue
        node = copy.deepcopy(original_node)
        node.input[:] = [aliases.get(name, name) for name in original_node.input]
        has_constant_inputs = all(name in constant_names for name in node.input if name)
        if not has_constant_inputs or node.op_type.startswith(_UNFOLDABLE_OPERATOR_PREFIXES):
            runtime_nodes.append(node)
        elif node.op_type == "Identity":
            aliases[node.output[0]] = node.input[0]
        else:
            constant_nodes.append(node)
            constant_names.update(node.output)

    constants = {name: numpy_helper.to_array(tensor) for name, tensor in stored_tensors.items()}
    if constant_nodes:
        input_names = {name for node in constant_nodes for name in node.input if name in stored_tensors}
        initializers = [numpy_helper.from_array(constants[name], name) for name in input_names]
        output_names = [name for node in constant_nodes for name in node.output if name]
        constants.update(zip(output_names, model.run_subgraph(constant_nodes, initializers, output_names, feed={})))
    return FoldedGraph(runtime_nodes, constant_nodes, constants, list(stored_tensors))


def _select_required_nodes(nodes: Sequence[Any], output_name: str) -> list[Any]:
    required_names = {output_name}
    required_nodes = []
    for node in reversed(nodes):
        if required_names.intersection(node.output):
            required_nodes.append(node)
            required_names.update(name for name in node.input if name)
    return required_nodes[::-1]


class WeightSource(NamedTuple):
    """The stored tensor that a weight is a reshaped or transposed view of."""

    stored_name: str
    stored_shape: tuple[int, ...]
    transpositions: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...] = ()
    """The output shape and the permutation of each Transpose node."""

    def restore_layout(self, weight: np.ndarray) -> np.ndarray:
        """Rearrange the values of the weight into the layout of the stored tensor."""
        for output_shape, permutation in reversed(self.transpositions):
            weight = weight.reshape(output_shape).transpose(np.argsort(permutation))
        return weight.reshape(self.stored_shape)


def find_weights(graph: FoldedGraph) -> dict[str, WeightSource]:
    """Return the source of each constant to train, by the name under which the runtime nodes use it.

    Exporters store equal tensors once, so one tensor may be both a weight and a BatchNorm statistic. A stored tensor is
    trained only if every use of it is as a weight, and through the same view.
    """
    sources, fixed_names = _trace_sources(graph)
    views_by_stored_name = defaultdict(set)
    feature_names: set[str] = set()
    for node in graph.runtime_nodes:
        follows_layer = not feature_names.isdisjoint(node.input)
        for index, name in enumerate(node.input):
            if name not in sources:
                continue
            stored_name = sources[name].stored_name
            views_by_stored_name[stored_name].add(name)
            if not _is_weight(graph.constants[name], node.op_type, index, follows_layer):
                fixed_names.add(stored_name)
        if node.op_type in _LAYER_OPERATORS or (follows_layer and node.op_type != "Shape"):
            feature_names.update(node.output)

    weights = {}
    for stored_name, view_names in views_by_stored_name.items():
        if stored_name not in fixed_names and len(view_names) == 1:
            name = view_names.pop()
            weights[name] = sources[name]
    return weights


def _trace_sources(graph: FoldedGraph) -> tuple[dict[str, WeightSource], set[str]]:
    """Return the source of each view of a stored tensor, and the stored tensors that other folded nodes consume."""
    sources = {name: WeightSource(name, graph.constants[name].shape) for name in graph.stored_names}
    fixed_names: set[str] = set()
    for node in graph.constant_nodes:
        source = sources.get(node.input[0]) if node.input else None
        output_name = node.output[0]
        if source and node.op_type in _RESHAPING_OPERATORS:
            sources[output_name] = source
        elif source and node.op_type == "Transpose":
            output_shape = graph.constants[output_name].shape
            # The only attribute is `perm`, and the default reverses the axes.
            permutation = node.attribute[0].ints if node.attribute else reversed(range(len(output_shape)))
            transposition = (output_shape, tuple(permutation))
            sources[output_name] = source._replace(transpositions=(*source.transpositions, transposition))
        elif node.op_type != "Shape":
            fixed_names.update(sources[name].stored_name for name in node.input if name in sources)
    return sources, fixed_names


def _is_weight(value: np.ndarray, operator: str, input_index: int, follows_layer: bool) -> bool:
    """Return whether a constant input of a node is a learned weight.

    The operand of Add or Mul is a bias or a scale, unless it is a scalar, an infinite attention mask, or part of the
    input normalization before the first layer.
    """
    if value.dtype != np.float32 or not 1 <= value.ndim <= MAX_PARAMETER_RANK:
        return False
    if operator in _AFFINE_OPERATORS:
        return follows_layer and value.size > 1 and bool(np.isfinite(value).all())
    return input_index in _WEIGHT_INPUT_INDICES.get(operator, ())
