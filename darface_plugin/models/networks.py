"""Identifying, building and running the PyTorch network that a weights file belongs to."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from darface_plugin._utils.host_directory import find_host, import_from_host
from darface_plugin.errors import make_input_error
from darface_plugin.method.networks import freeze_network, select_embeddings
from darface_plugin.models.preprocessing import EmbedInputs
from darface_plugin.models.small import SmallNet
from darface_plugin.models.weights import apply_weights, read_weights, select_network_weights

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
FINAL_NORM_KEYS = ("features.running_mean", "features.layers.3.running_mean", "feature.3.running_mean")
FAMILY_KEYS = ("trunk.0.weight", "pos_embed", "conv_sep.layers.0.weight", "layer1.0.bn1.weight")
"""One key of each network family. They reveal the prefix that the keys have in a file."""


def load_network(path: str | os.PathLike[str], network: str | None, host: str | os.PathLike[str] | None) -> nn.Module:
    """Load a weights file into a new network, on the CPU and in eval mode.

    `network` is the network's name, or None to infer it. `host` builds any network but the demo's.
    """
    all_weights = read_weights(path)
    weights = select_network_weights(all_weights, FAMILY_KEYS, path)
    network = network or infer_network(weights)
    if network is None:
        remedy = "Name a fork's network with --network, or export the model to ONNX."
        raise make_input_error(str(path), "the weights of a stock network", "those of an unknown network", remedy)
    embedding_size = next((weights[key].numel() for key in FINAL_NORM_KEYS if key in weights), DEFAULT_EMBEDDING_SIZE)
    module = SmallNet() if network == DEMO_NETWORK_NAME else _build_host_network(host, network, embedding_size)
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


def _build_host_network(host: str | os.PathLike[str] | None, name: str, embedding_size: int) -> nn.Module:
    """Call `backbones.get_model` of the `host` directory, by default the working directory."""
    host_directory = find_host(Path(host or "."))
    backbones = import_from_host(host_directory, "backbones")
    try:
        return backbones.get_model(name, dropout=0.0, fp16=False, num_features=embedding_size)
    except ValueError:
        expected = f"{DEMO_NETWORK_NAME!r} or a name in {host_directory / 'backbones'}, such as r50, mbf or vit_t"
        raise make_input_error("Network", expected, repr(name), "Use the training config's `network`.") from None
    except ModuleNotFoundError as error:
        remedy = "Install the `host` extra of darface-plugin."
        raise make_input_error(f"The host's {name}", f"a module {error.name}", "none", remedy) from error


def run_frozen_network(module: nn.Module, images: Tensor, device: torch.device | str) -> Any:
    """Return the output of `module`, which is on `device`, in eval mode and without gradients."""
    with torch.no_grad(), freeze_network(module) as network:
        return network(images.to(device))


def make_input_embedder(module: nn.Module, device: torch.device | str) -> EmbedInputs:
    """Move `module` to `device`, and return a function that runs it in eval mode without gradients."""
    module.to(device)

    def embed_inputs(inputs: np.ndarray) -> np.ndarray:
        embeddings = select_embeddings(run_frozen_network(module, torch.from_numpy(inputs), device))
        return embeddings.to("cpu", torch.float32).numpy()

    return embed_inputs
