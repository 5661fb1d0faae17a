"""Each operator of the ONNX interpreter, against onnxruntime."""

import itertools
from typing import NamedTuple

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from darface_plugin.models.onnx.operators import OPERATORS, Convolution, get_operator
from tests.models.graphs import HAS_OLD_ONNXRUNTIME, make_random_array

MAPS = make_random_array(2, 4, 9, 8)
OTHER_MAPS = make_random_array(4, 1, 8, seed=1)
SEQUENCES = make_random_array(2, 4, 9)
MATRIX = make_random_array(3, 4)
CHANNELS = make_random_array(4, seed=2)
POSITIVE_CHANNELS = np.abs(CHANNELS) + 0.1
INT64_MAX = 2**63 - 1


class Case(NamedTuple):
    operator: str
    inputs: list
    attributes: dict
    opset: int
    output_count: int


def make_case(operator, *inputs, opset=19, output_count=1, **attributes):
    arrays = [None if value is None else np.asarray(value) for value in inputs]
    arrays = [array.astype(np.float32) if array is not None and array.dtype == float else array for array in arrays]
    return Case(operator, arrays, attributes, opset, output_count)


def make_window_cases():
    paddings = [
        {},
        {"pads": [1, 1, 1, 1]},
        {"pads": [0, 1, 2, 0]},
        {"auto_pad": "VALID"},
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"dilations": [2, 3]},
        {"dilations": [2, 1], "pads": [2, 0, 1, 1]},
    ]
    cases = []
    for padding, strides in itertools.product(paddings, ([1, 1], [2, 3])):
        window = {"kernel_shape": [3, 2], "strides": strides, **padding}
        cases.append(make_case("Conv", MAPS, make_random_array(4, 2, 3, 2), CHANNELS, group=2, **window))
        for ceil_mode in (0,) if "auto_pad" in padding else (0, 1):
            cases.append(make_case("MaxPool", MAPS, ceil_mode=ceil_mode, **window))
            cases.append(make_case("AveragePool", MAPS, ceil_mode=ceil_mode, **window))
            cases.append(make_case("AveragePool", MAPS, ceil_mode=ceil_mode, count_include_pad=1, **window))
    return cases


UNARY_OPERATORS = (
    "Abs Ceil Cos Dropout Elu Erf Exp Flatten Floor GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish Identity "
    "LeakyRelu LpNormalization Neg Reciprocal Relu Shape Sigmoid Sin Softmax Softplus Tanh Transpose"
)
REDUCTIONS = ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum")
CASES = [
    *make_window_cases(),
    *(make_case(name, MAPS) for name in UNARY_OPERATORS.split()),
    *(make_case(name, MAPS, OTHER_MAPS) for name in ("Add", "Div", "Max", "Min", "Mul", "Sub", "Sum")),
    *(make_case(name, MAPS) for name in REDUCTIONS),
    *(make_case(name, MAPS, [-1, 1], keepdims=0) for name in REDUCTIONS),
    *(make_case(name, MAPS, axes=[2], opset=11) for name in REDUCTIONS),
    make_case("ReduceSum", MAPS, noop_with_empty_axes=1),
    make_case("AveragePool", SEQUENCES, kernel_shape=[3], strides=[2], pads=[1, 0]),
    make_case("BatchNormalization", MAPS, CHANNELS, -CHANNELS, CHANNELS, POSITIVE_CHANNELS, epsilon=0.1),
    make_case("Cast", MAPS * 5, to=TensorProto.INT64),
    make_case("Cast", [True, False], to=TensorProto.FLOAT),
    make_case("Clip", MAPS, 0.0, 0.5),
    make_case("Clip", MAPS, None, 0.5),
    make_case("Clip", MAPS, 0.1),
    make_case("Clip", [1, 5, 9], 2, 6),
    make_case("Clip", MAPS, min=-0.5, max=0.5, opset=9),
    make_case("Concat", MAPS, MAPS, MAPS, axis=-2),
    make_case("ConstantOfShape", [2, 3]),
    make_case("ConstantOfShape", [2, 3], value=np.array([True])),
    make_case("Conv", MAPS, make_random_array(3, 4, 1, 1)),
    make_case("Conv", SEQUENCES, make_random_array(3, 4, 3), pads=[1, 1]),
    make_case("CumSum", MAPS, 1),
    make_case("CumSum", MAPS, -1, exclusive=1, reverse=1),
    make_case("Div", [7, -7], [2, 2]),
    make_case("Dropout", MAPS, ratio=0.4, opset=9),
    make_case("Elu", MAPS, alpha=0.3),
    make_case("Equal", [1, -1], [-1]),
    make_case("Expand", OTHER_MAPS, [2, 1, 3, 1]),
    make_case("Flatten", MAPS, axis=0),
    make_case("Flatten", MAPS, axis=-2),
    make_case("Gather", MAPS, -1),
    make_case("Gather", MAPS, [[0, -1], [2, 2]], axis=-2),
    make_case("Gelu", MAPS, opset=20),
    make_case("Gelu", MAPS, approximate="tanh", opset=20),
    make_case("Gemm", MATRIX, MATRIX, transB=1),
    make_case("Gemm", MATRIX, MATRIX, CHANNELS, transA=1, alpha=0.5, beta=2.0),
    make_case("HardSigmoid", MAPS, alpha=1 / 6, beta=0.4),
    make_case("InstanceNormalization", MAPS, CHANNELS, -CHANNELS, epsilon=0.1),
    make_case("LayerNormalization", MATRIX, CHANNELS, -CHANNELS, epsilon=0.1),
    make_case("LayerNormalization", MAPS, make_random_array(9, 8), axis=2),
    make_case("LeakyRelu", MAPS, alpha=0.3),
    make_case("LpNormalization", MAPS, axis=1, p=1),
    make_case("MatMul", MAPS, make_random_array(8, 3)),
    make_case("MaxPool", SEQUENCES, kernel_shape=[2], strides=[2], ceil_mode=1),
    make_case("Mod", [7, -7], [3, 3]),
    make_case("Mod", [7, -7], [3, 3], fmod=1),
    make_case("Not", [True, False]),
    make_case("PRelu", MAPS, CHANNELS[:, None, None]),
    make_case("PRelu", MAPS, make_random_array(8)),
    make_case("Pad", MAPS, [0, 0, 1, 2, 0, 1, 0, -1]),
    make_case("Pad", MAPS, [1, 2, 3, 0], 0.5, [-1, 1]),
    make_case("Pad", MAPS, pads=[0, 0, 1, 2, 0, 0, 3, 0], value=0.5, opset=9),
    make_case("Pow", MAPS, 2.0),
    make_case("Pow", MAPS, 3),
    make_case("Range", 1, 10, 4),
    make_case("Range", 1.0, 0.0, -0.25),
    make_case("Reshape", MAPS, [0, -1, 4]),
    make_case("Shape", MAPS, start=1, end=-1),
    make_case("Slice", MAPS, [1, -5], [INT64_MAX, -1], [1, -1], [1, 2]),
    make_case("Slice", MAPS, [-1], [-INT64_MAX], [1], [-1]),
    make_case("Slice", MAPS, [0, 3], [1, 1]),
    make_case("Slice", MAPS, starts=[1], ends=[100], axes=[2], opset=9),
    make_case("Softmax", MAPS, axis=1),
    make_case("Softmax", MAPS, opset=11),
    make_case("Softmax", MAPS, axis=-2, opset=11),
    make_case("Split", MAPS, [1, 3], axis=1, output_count=2),
    make_case("Split", MAPS, axis=2, num_outputs=2, output_count=2),
    make_case("Split", MAPS, axis=2, split=[4, 5], opset=11, output_count=2),
    make_case("Sqrt", POSITIVE_CHANNELS),
    make_case("Squeeze", OTHER_MAPS),
    make_case("Squeeze", [5]),
    make_case("Squeeze", OTHER_MAPS, [-2]),
    make_case("Squeeze", OTHER_MAPS, axes=[1], opset=11),
    make_case("Tile", OTHER_MAPS, [1, 3, 2]),
    make_case("Transpose", MAPS, perm=[0, 2, 3, 1]),
    make_case("Unsqueeze", MATRIX, [-1, 0]),
    make_case("Unsqueeze", MATRIX, axes=[1], opset=11),
    make_case("Where", MAPS > 0, MAPS, OTHER_MAPS),
]


def run_in_onnxruntime(case):
    input_names = ["" if value is None else f"input_{index}" for index, value in enumerate(case.inputs)]
    output_names = [f"output_{index}" for index in range(case.output_count)]
    feed = {name: value for name, value in zip(input_names, case.inputs) if name}
    attributes = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in case.attributes.items()
    }
    input_infos = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in feed.items()
    ]
    output_infos = [helper.make_empty_tensor_value_info(name) for name in output_names]
    node = helper.make_node(case.operator, input_names, output_names, **attributes)
    graph = helper.make_graph([node], "test", input_infos, output_infos)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", case.opset)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return [torch.from_numpy(output) for output in session.run(None, feed)]


def run_in_torch(case):
    inputs = [None if value is None else torch.from_numpy(value) for value in case.inputs]
    attributes = {
        name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
        for name, value in case.attributes.items()
    }
    if case.operator == "Conv":
        return [Convolution(*map(torch.nn.Parameter, inputs[1:]), **attributes)(inputs[0])]
    operator = get_operator(case.operator, case.opset)
    if case.operator == "Split":
        return list(operator(*inputs, **{**attributes, "num_outputs": case.output_count}))
    return [operator(*inputs, **attributes)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.operator}-{case.opset}-{case.attributes}")
def test_matches_onnxruntime(case):
    edge_case_attributes = ("ceil_mode", "count_include_pad", "noop_with_empty_axes")
    if HAS_OLD_ONNXRUNTIME and any(case.attributes.get(name) for name in edge_case_attributes):
        pytest.skip("onnxruntime 1.19 and 1.23 disagree with later versions on these attributes")
    torch.testing.assert_close(run_in_torch(case), run_in_onnxruntime(case), rtol=1e-5, atol=1e-5)


def test_covers_every_operator():
    assert {case.operator for case in CASES} == {*OPERATORS, "Conv"}
