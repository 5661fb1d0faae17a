"""Loading a model file of any supported format as an embedder.

An ONNX model on a machine without a GPU is loaded and run without importing torch.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from darface_plugin._utils.devices import has_nvidia_driver
from darface_plugin.method.normalization import Channels
from darface_plugin.models.metadata import ModelMetadata, is_onnx, read_metadata
from darface_plugin.models.onnx.embedder import select_runtime
from darface_plugin.models.onnx.model import OnnxModel, list_face_analysis_notes
from darface_plugin.models.preprocessing import (
    MIN_INFORMATIVE_SEPARABILITY,
    EmbedInputs,
    Preprocessing,
    resolve_preprocessing,
    verify_preprocessing,
)

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

Embed = Callable[["Tensor"], "Tensor"]
"""Maps float32 RGB images (N, 3, 112, 112) in [-1, 1], on the CPU, to raw embeddings (N, D)."""


@dataclass
class LoadedModel:
    """A model with its preprocessing. Call it on RGB images (N, 3, 112, 112) in [-1, 1] to get raw embeddings (N, D).

    Attributes:
        path: The model file.
        embed_inputs: The model itself, which takes preprocessed images.
        preprocessing: The normalization that a call applies, and its source.
        device: The device on which the model runs, such as "cpu" or "cuda:0".
        metadata: The record that `export` or `finetune` stored in the file, or None.
        notes: Sentences about the model that a command should show.
        content: The OnnxModel or nn.Module that was read from the file.
    """

    path: Path
    embed_inputs: EmbedInputs
    preprocessing: Preprocessing
    device: str
    metadata: ModelMetadata | None
    notes: list[str] = field(default_factory=list)
    content: Any = field(default=None, repr=False)

    @cached_property
    def differentiable_module(self) -> nn.Module:
        """The same function as a module on `device`, for a gradient search. An ONNX graph is converted to torch."""
        from darface_plugin.method.networks import NormalizedNetwork
        from darface_plugin.models.onnx.interpreter import make_trainable_network

        normalization = self.preprocessing.normalization
        module = make_trainable_network(self.content, normalization) if is_onnx(self.path) else self.content
        return NormalizedNetwork(module, normalization).to(self.device).eval()

    def __call__(self, images: Tensor) -> Tensor:
        """Map float32 RGB images (N, 3, 112, 112) in [-1, 1] to raw embeddings (N, D), on the device of `images`."""
        import torch

        return torch.from_numpy(self.embed_array(images.detach().cpu().numpy())).to(images.device)

    def embed_array(self, images: np.ndarray) -> np.ndarray:
        """Do the same as a call, with NumPy arrays in place of tensors."""
        return self.embed_inputs(self.preprocessing.normalization.apply(images))

    def format_description(self) -> str:
        """Return a line such as `old.onnx: mean 127.5, std 127.5, RGB (default); device cpu`, and one per note."""
        return self.preprocessing.format_description(self.path, self.device, self.notes)


def load_model(
    path: str | os.PathLike[str],
    *,
    network: str | None = None,
    host: str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
    mean: Channels | None = None,
    std: Channels | None = None,
    bgr: bool | None = None,
) -> LoadedModel:
    """Load a model file, and verify its preprocessing on the built-in faces.

    The model's input is (pixel - mean) / std. Without `mean` and `std`, the values stored in the file apply, or else
    those that an ONNX graph's first operators imply, or else 127.5 and 127.5.

    Args:
        path: PyTorch weights, a safetensors file or an ONNX model.
        network: A name that the host's `get_model` accepts, or "small" for a demo model. By default it is inferred
            from the weights.
        host: The arcface_torch directory, by default the working directory. Demo and ONNX models need none.
        device: The device to run on, by default a GPU if there is one.
        mean: One value, or three in the model's channel order, in grey levels from 0 to 255.
        std: The same for the divisor. If it is below 1, `mean` and `std` are on torchvision's scale of 0 to 1.
        bgr: Whether the model takes BGR. By default the value stored in the file, or else False.

    Returns:
        A callable that maps float32 RGB images (N, 3, 112, 112) in [-1, 1] to raw embeddings (N, D).

    Raises:
        DArFaceError: If the file is not a supported recognition model, or its preprocessing fails verification.
    """
    content, preprocessing, notes = read_model_file(path, network, host, mean, std, bgr)
    device = _resolve_device(device, path)
    if isinstance(content, OnnxModel):
        embed_inputs, device, runtime_notes = select_runtime(content, preprocessing.normalization, device)
        notes = runtime_notes + notes
        metadata = content.metadata
    else:
        from darface_plugin.models.networks import make_input_embedder

        embed_inputs = make_input_embedder(content, device)
        metadata = read_metadata(path)
    separability = verify_preprocessing(embed_inputs, preprocessing.normalization, path).separability
    if separability < MIN_INFORMATIVE_SEPARABILITY:
        notes.append(f"Its preprocessing is unverified: its separability on the built-in faces is {separability:.1f}.")
    return LoadedModel(Path(path), embed_inputs, preprocessing, device, metadata, notes, content)


def read_model_file(
    path: str | os.PathLike[str],
    network: str | None,
    host: str | os.PathLike[str] | None,
    mean: Channels | None,
    std: Channels | None,
    bgr: bool | None,
) -> tuple[Any, Preprocessing, list[str]]:
    """Return the OnnxModel or nn.Module in a file, its unverified preprocessing and notes. See `load_model`."""
    if is_onnx(path):
        model = OnnxModel(path)
        preprocessing = resolve_preprocessing(mean, std, bgr, model.metadata, model.infer_normalization)
        return model, preprocessing, list_face_analysis_notes(model, preprocessing.normalization)

    from darface_plugin.models.networks import load_network

    return load_network(path, network, host), resolve_preprocessing(mean, std, bgr, read_metadata(path)), []


def _resolve_device(device: torch.device | str | None, model_path: str | os.PathLike[str]) -> str:
    if device is None and is_onnx(model_path) and not has_nvidia_driver():
        return "cpu"

    import torch

    from darface_plugin._utils import distributed

    return str(torch.device(device or distributed.get_device()))
