"""Identifying and building the network that a weights file belongs to."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from torch import Tensor, nn

from darface_plugin.errors import make_input_error
from darface_plugin.models.small import SmallNet
from darface_plugin.models.weights import apply_weights, read_weights, select_network_weights

NetworkBuilder = Callable[[str, int], nn.Module]
"""Builds an untrained network from its name and its embedding size."""

DEMO_NETWORK_NAME = "small"
DEFAULT_EMBEDDING_SIZE = 512
IRESNET_BY_STAGE_3_DEPTH = {2: "r18", 6: "r34", 14: "r50", 30: "r100", 60: "r200", 896: "r2060"}
MBF_BY_STEM_WIDTH = {128: "mbf", 256: "mbf_large"}
# The host's other ViT names differ from these only in their drop rates, which do not affect inference.
VIT_BY_WIDTH_AND_DEPTH = {
    (256, 12): "vit_t",
    (512, 12): "vit_s",
    (512, 24): "vit_b",
    (768, 24): "vit_l_dp005_mask_005",
    (1024, 48): "vit_h",
}
FINAL_BATCH_NORM_KEYS = ("features.running_mean", "features.layers.3.running_mean", "feature.3.running_mean")
FAMILY_KEYS = ("trunk.0.weight", "pos_embed", "conv_sep.layers.0.weight", "layer1.0.bn1.weight")
"""One key of each network family. They reveal the prefix that the keys have in a file."""


def load_network(path: str | os.PathLike[str], network: str | None, build_network: NetworkBuilder) -> nn.Module:
    """Load a weights file into a new network, on the CPU and in eval mode.

    `network` is the network's name, or None to infer it. `build_network` is called for any network but the demo's.
    """
    all_weights = read_weights(path)
    weights = select_network_weights(all_weights, FAMILY_KEYS, path)
    network = network or infer_network(weights)
    if network is None:
        remedy = "Name a fork's network with --network, or export the model to ONNX."
        raise make_input_error(str(path), "the weights of a stock network", "those of an unknown network", remedy)
    module = SmallNet() if network == DEMO_NETWORK_NAME else build_network(network, _infer_embedding_size(weights))
    apply_weights(module, all_weights, path)
    return module.eval()


def infer_network(weights: Mapping[str, Tensor]) -> str | None:
    """Infer the network's name from the keys and shapes of `weights`. Strict loading then verifies it."""
    if _count_submodules(weights, "trunk") and _count_submodules(weights, "embed"):
        return DEMO_NETWORK_NAME
    if "pos_embed" in weights:
        width = weights["pos_embed"].shape[-1]
        return VIT_BY_WIDTH_AND_DEPTH.get((width, _count_submodules(weights, "blocks")))
    if "layers.0.layers.1.bias" in weights:
        return MBF_BY_STEM_WIDTH.get(weights["layers.0.layers.1.bias"].numel())
    return IRESNET_BY_STAGE_3_DEPTH.get(_count_submodules(weights, "layer3"))


def _count_submodules(weights: Mapping[str, Tensor], parent_name: str) -> int:
    return len({key.split(".")[1] for key in weights if key.startswith(f"{parent_name}.")})


def _infer_embedding_size(weights: Mapping[str, Tensor]) -> int:
    for key in FINAL_BATCH_NORM_KEYS:
        if key in weights:
            return weights[key].numel()
    return DEFAULT_EMBEDDING_SIZE
