"""Loading a model file of any supported format as an embedder.

An ONNX model on a machine without a GPU is loaded and run without importing torch.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from darface_plugin._utils.devices import has_nvidia_driver
from darface_plugin.method.normalization import Channels
from darface_plugin.models.embedder import EmbedInputs
from darface_plugin.models.formats import is_onnx
from darface_plugin.models.metadata import ModelMetadata, read_metadata
from darface_plugin.models.onnx.face_analysis import list_face_analysis_notes
from darface_plugin.models.onnx.model import OnnxModel
from darface_plugin.models.onnx.runtimes import select_runtime
from darface_plugin.models.preprocessing import (
    MIN_INFORMATIVE_SEPARABILITY,
    Preprocessing,
    format_normalization,
    resolve_preprocessing,
    verify_preprocessing,
)

if TYPE_CHECKING:
    import torch
    from torch import Tensor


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
    """

    path: Path
    embed_inputs: EmbedInputs
    preprocessing: Preprocessing
    device: str
    metadata: ModelMetadata | None
    notes: list[str] = field(default_factory=list)

    def __call__(self, images: Tensor) -> Tensor:
        """Preprocess and embed a batch.

        Args:
            images: Float32 RGB images (N, 3, 112, 112) in [-1, 1], on the CPU.

        Returns:
            Raw embeddings (N, D), on the device of `images`.
        """
        import torch

        return torch.from_numpy(self.embed_array(images.detach().cpu().numpy())).to(images.device)

    def embed_array(self, images: np.ndarray) -> np.ndarray:
        """Do the same as a call, with NumPy arrays in place of tensors."""
        return self.embed_inputs(self.preprocessing.normalization.apply(images))

    def format_description(self) -> str:
        """Describe the preprocessing and the device, for a command to print as plain text.

        Returns:
            A line such as `old.onnx: mean 127.5, std 127.5, RGB (default); device cpu`, and one line for each note.
        """
        return format_model_description(self.path, self.preprocessing, self.device, self.notes)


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
    device = _resolve_device(device, path)
    if is_onnx(path):
        onnx_model = OnnxModel(path)
        preprocessing = resolve_preprocessing(mean, std, bgr, onnx_model.metadata, onnx_model.infer_normalization)
        runtime = select_runtime(onnx_model, preprocessing.normalization, device)
        notes = runtime.notes + list_face_analysis_notes(onnx_model, preprocessing.normalization)
        model = LoadedModel(Path(path), runtime.embed_inputs, preprocessing, runtime.device, onnx_model.metadata, notes)
    else:
        from darface_plugin.models.builders import make_host_builder
        from darface_plugin.models.modules import make_input_embedder
        from darface_plugin.models.networks import load_network

        module = load_network(path, network, make_host_builder(host))
        metadata = read_metadata(path)
        preprocessing = resolve_preprocessing(mean, std, bgr, metadata)
        model = LoadedModel(Path(path), make_input_embedder(module, device), preprocessing, device, metadata)

    statistics = verify_preprocessing(model.embed_inputs, preprocessing.normalization, path)
    if statistics.separability < MIN_INFORMATIVE_SEPARABILITY:
        model.notes.append(
            f"Its preprocessing is unverified: its separability on the built-in faces is {statistics.separability:.1f}."
        )
    return model


def _resolve_device(device: torch.device | str | None, model_path: str | os.PathLike[str]) -> str:
    if device is None and is_onnx(model_path) and not has_nvidia_driver():
        return "cpu"

    import torch

    from darface_plugin._utils import distributed

    return str(torch.device(device or distributed.get_device()))


def format_model_description(path: Path, preprocessing: Preprocessing, device: str, notes: list[str]) -> str:
    """Describe a model, for a command to print as plain text.

    Args:
        path: The model file.
        preprocessing: Its normalization, and the source of that.
        device: The device on which it runs.
        notes: Further sentences about it.

    Returns:
        One line with the preprocessing and the device, and one indented line for each note.
    """
    summary = f"{path}: {format_normalization(preprocessing.normalization)} ({preprocessing.source}); device {device}"
    return "\n  ".join([summary, *notes])
