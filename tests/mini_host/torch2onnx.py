"""python torch2onnx.py WEIGHTS OUTPUT NETWORK"""

import sys

import numpy as np
import onnx
import torch

from backbones import get_model

weights, output, network = sys.argv[1:]
net = get_model(network, num_features=16).eval()
net.load_state_dict(torch.load(weights))
example = torch.from_numpy(np.zeros((1, 3, 112, 112), np.int).astype(np.float)).float()
torch.onnx.export(net, example, output, input_names=["data"], opset_version=11)
model = onnx.load(output)
model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
onnx.save(model, output)
