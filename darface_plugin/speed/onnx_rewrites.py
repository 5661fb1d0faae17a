"""Graph rewrites that keep a model in the blocked memory layout that onnxruntime uses on x86.

Around any other node, onnxruntime converts to the plain layout and back, which takes half of a MobileFaceNet's time.
"""

from __future__ import annotations

import copy
import platform
from typing import Any

import numpy as np

_CHANNEL_BLOCK_SIZE = 8
_MAX_CHANNEL_BLOCK_SIZE = 16  # With AVX-512.
_MIN_IR_VERSION = 4  # Earlier versions require every initializer to be listed as an input.


def rewrite_for_cpu(model: Any) -> Any:
    """Return an equivalent ModelProto that onnxruntime runs faster on this CPU. `model` is unchanged."""
    if platform.machine().lower() not in ("x86_64", "amd64") or model.ir_version < _MIN_IR_VERSION:
        return model
    model = copy.deepcopy(model)
    _merge_small_groups(model.graph)
    _replace_prelu_nodes(model.graph)
    return model


def _merge_small_groups(graph: Any) -> None:
    """Merge a convolution's groups of two or four channels into whole blocks, with zero weights between them."""
    from onnx import numpy_helper

    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        weight_tensor = initializers.get(node.input[1]) if node.op_type == "Conv" else None
        group = next((attribute for attribute in node.attribute if attribute.name == "group"), None)
        if weight_tensor is None or group is None or len(weight_tensor.dims) != 4:
            continue
        channel_count, group_size, *kernel_shape = weight_tensor.dims
        if group_size not in (2, 4) or channel_count != group.i * group_size or channel_count % _MAX_CHANNEL_BLOCK_SIZE:
            continue
        merged_count = _MAX_CHANNEL_BLOCK_SIZE // group_size
        weight = numpy_helper.to_array(weight_tensor)
        merged_weight = np.zeros((channel_count, merged_count, group_size, *kernel_shape), weight.dtype)
        channels = np.arange(channel_count)
        merged_weight[channels, channels // group_size % merged_count] = weight
        node.input[1] = f"{node.output[0]}/merged_weight"
        merged_weight = merged_weight.reshape(channel_count, -1, *kernel_shape)
        graph.initializer.append(numpy_helper.from_array(merged_weight, node.input[1]))
        group.i //= merged_count


def _replace_prelu_nodes(graph: Any) -> None:
    """Compute prelu(x) as x + (1 - slope) * relu(-x).

    Both products are depthwise convolutions. onnxruntime fuses the ReLU into the first and the sum into the second.
    """
    from onnx import helper, numpy_helper

    initializers = {tensor.name: tensor for tensor in graph.initializer}
    nodes = []

    def append_channel_scaling(input_name: str, output_name: str, factors: Any) -> None:
        weight_name = f"{output_name}/weight"
        graph.initializer.append(numpy_helper.from_array(factors.reshape(-1, 1, 1, 1), weight_name))
        nodes.append(helper.make_node("Conv", [input_name, weight_name], [output_name], group=factors.size))

    for node in graph.node:
        slope_tensor = initializers.get(node.input[1]) if node.op_type == "PRelu" else None
        if slope_tensor is None or not _has_blockable_channels(list(slope_tensor.dims)):
            nodes.append(copy.copy(node))
            continue
        input_name = node.input[0]
        output_name = node.output[0]
        slope = numpy_helper.to_array(slope_tensor)
        append_channel_scaling(input_name, f"{output_name}/negated", -np.ones_like(slope))
        nodes.append(helper.make_node("Relu", [f"{output_name}/negated"], [f"{output_name}/relu"]))
        append_channel_scaling(f"{output_name}/relu", f"{output_name}/correction", 1 - slope)
        nodes.append(helper.make_node("Add", [input_name, f"{output_name}/correction"], [output_name]))
    graph.ClearField("node")
    graph.node.extend(nodes)


def _has_blockable_channels(slope_shape: list[int]) -> bool:
    """Return whether the slope is per channel, (..., C, 1, 1), with C a multiple of the block size."""
    return len(slope_shape) >= 3 and slope_shape[-2:] == [1, 1] and slope_shape[-3] % _CHANNEL_BLOCK_SIZE == 0
