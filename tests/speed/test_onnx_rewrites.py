"""The rewritten ONNX graphs, against the originals."""

import platform

import numpy as np
import onnx
import onnxruntime
import pytest

from darface_plugin.speed.onnx_rewrites import rewrite_for_cpu
from tests.models.graphs import make_random_array, save_graph

pytestmark = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="It applies to x86.")


def make_prelu_model(directory, slopes):
    nodes = [onnx.helper.make_node("PRelu", ["data", "slopes"], ["out"])]
    constants = {"slopes": np.array(slopes, np.float32).reshape(-1, 1, 1)}
    return onnx.load(save_graph(directory / "prelu.onnx", nodes, constants, input_shape=(2, len(slopes), 5, 5)))


def run_model(model, inputs):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"data": inputs})[0]


def test_rewritten_prelu_is_equal_for_any_slope(tmp_path):
    model = make_prelu_model(tmp_path, [-2, -1, -0.3, 0, 0.25, 1, 1.5, 4])
    inputs = make_random_array(2, 8, 5, 5)
    rewritten = rewrite_for_cpu(model)
    assert "PRelu" not in {node.op_type for node in rewritten.graph.node}
    np.testing.assert_allclose(run_model(rewritten, inputs), run_model(model, inputs), atol=1e-5)


def test_prelu_with_a_partial_channel_block_is_kept(tmp_path):
    model = make_prelu_model(tmp_path, [0.25] * 3)
    assert rewrite_for_cpu(model) == model


@pytest.mark.parametrize(
    ("input_count", "output_count", "group_count", "expected_group_count"),
    [(32, 32, 16, 2), (48, 48, 12, 3), (16, 16, 8, 1), (24, 24, 12, 12), (32, 64, 16, 16), (32, 32, 32, 32)],
)
def test_small_groups_are_merged_into_whole_blocks(
    tmp_path, input_count, output_count, group_count, expected_group_count
):
    nodes = [
        onnx.helper.make_node("Conv", ["data", "weight", "bias"], ["first"], group=group_count),
        onnx.helper.make_node("Conv", ["data", "weight"], ["second"], group=group_count),
        onnx.helper.make_node("Mul", ["first", "second"], ["out"]),
    ]
    constants = {
        "weight": make_random_array(output_count, input_count // group_count, 3, 2),
        "bias": make_random_array(output_count),
    }
    inputs = make_random_array(2, input_count, 5, 5)
    model = onnx.load(save_graph(tmp_path / "groups.onnx", nodes, constants, input_shape=inputs.shape))
    rewritten = rewrite_for_cpu(model)
    assert rewritten.graph.node[0].attribute[0].i == expected_group_count
    assert model.graph.node[0].attribute[0].i == group_count
    np.testing.assert_allclose(run_model(rewritten, inputs), run_model(model, inputs), atol=1e-4)
