"""Computing embeddings with an ONNX model, and checking that two runtimes agree."""

from __future__ import annotations

import numpy as np
from PIL import Image

from darface_plugin._utils.devices import is_experimental_gpu_enabled
from darface_plugin._utils.imports import import_onnxruntime
from darface_plugin._utils.parallel import map_in_threads
from darface_plugin.data.images import to_model_array
from darface_plugin.errors import DArFaceError, make_input_error
from darface_plugin.method.normalization import FACE_SIZE, Normalization, find_embedding_index
from darface_plugin.models.onnx.model import OnnxModel
from darface_plugin.models.onnx.sessions import CUDA_PROVIDER, CUDA_REMEDY, format_error, open_session
from darface_plugin.models.preprocessing import EmbedInputs
from darface_plugin.speed.onnx_rewrites import rewrite_for_cpu

CPU_BATCH_SIZE = 2  # The activations of a batch of this size fit in the CPU cache.
_BATCH_TOLERANCE = 0.01

MAX_RELATIVE_DIFFERENCE = 1e-3
MAX_DEVICE_DIFFERENCE = 0.01
"""A cosine of 0.99995. Convolutions on a GPU use TF32 by default, as they do in onnxruntime's CUDA provider."""


class OnnxEmbedder:
    """Maps preprocessed images (N, 3, 112, 112) to float32 embeddings (N, D), for any N.

    Attributes:
        device: The requested device if onnxruntime can use it, and otherwise the CPU.
        output_name: The graph output that holds the embeddings.
        fixed_batch_size: The only batch size at which the graph is correct, or None.
    """

    def __init__(self, model: OnnxModel, device: str) -> None:
        onnxruntime = import_onnxruntime()
        self._model = model
        device_type, _, device_index = device.partition(":")
        if device_type == "cuda" and CUDA_PROVIDER in onnxruntime.get_available_providers():
            self._session = open_session(model.path, model.proto.SerializeToString(), gpu=int(device_index or 0))
        else:
            self._session = open_session(model.path, rewrite_for_cpu(model.proto).SerializeToString(), gpu=None)
        # onnxruntime drops the CUDA provider if it cannot load the CUDA libraries.
        self.device = device if CUDA_PROVIDER in self._session.get_providers() else "cpu"
        self.output_name = self._select_output()
        self.fixed_batch_size = model.fixed_batch_size
        if self.fixed_batch_size is None and not self._supports_batching():
            self.fixed_batch_size = 1

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        batch_size = self.fixed_batch_size or (CPU_BATCH_SIZE if self.device == "cpu" else len(inputs))
        batches = (inputs[start : start + batch_size] for start in range(0, len(inputs), batch_size))
        return np.concatenate(list(map_in_threads(self._embed_batch, batches)))

    def _embed_batch(self, inputs: np.ndarray) -> np.ndarray:
        """Embed one batch, which is padded to the fixed batch size if there is one."""
        batch_size = self.fixed_batch_size or len(inputs)
        padded_inputs = np.resize(inputs, (batch_size, *inputs.shape[1:]))
        output = self._run_session([self.output_name], padded_inputs)[0]
        return output.astype(np.float32).reshape(batch_size, -1)[: len(inputs)]

    def _run_session(self, output_names: list[str], inputs: np.ndarray) -> list[np.ndarray]:
        try:
            return self._session.run(output_names, self._model.make_feed(inputs))
        except Exception as error:  # onnxruntime's errors share no base class.
            expected = f"a model that runs on a batch of {len(inputs)} aligned faces"
            remedy = "Export it again from its source, for 112 x 112 images."
            raise make_input_error(str(self._model.path), expected, format_error(error), remedy) from error

    def _supports_batching(self) -> bool:
        """Return whether an image's embedding is the same alone and in a batch.

        The host's torch2onnx.py traces one image and then declares the batch axis dynamic, so Reshape nodes can still
        assume a batch size of 1.
        """
        inputs = abs(make_probe_images(2))  # Non-negative values are also valid for a uint8 input.
        expected = self._embed_batch(inputs[1:])
        try:
            actual = self._embed_batch(inputs)[1:]
        except (DArFaceError, ValueError):
            return False
        return actual.shape == expected.shape and not compute_relative_difference(actual, expected) > _BATCH_TOLERANCE

    def _select_output(self) -> str:
        """Return the only output, or among several the one with the shape of embeddings."""
        names = [output.name for output in self._model.proto.graph.output]
        if len(names) == 1:
            return names[0]
        batch_size = self._model.fixed_batch_size or 1
        outputs = dict(zip(names, self._run_session(names, abs(make_probe_images(batch_size)))))
        matrix_names = [name for name in names if _is_vector_batch(outputs[name], batch_size)]
        matrices = [outputs[name].astype(np.float32).reshape(batch_size, -1) for name in matrix_names]
        index = find_embedding_index(matrices)
        if index is not None:
            return matrix_names[index]
        received = ", ".join(f"{name} {np.shape(output)}" for name, output in outputs.items())
        remedy = "Remove the other outputs, for example with onnx.utils.extract_model."
        raise make_input_error(str(self._model.path), "one output with the shape of embeddings", received, remedy)


def _is_vector_batch(output: object, batch_size: int) -> bool:
    """Return whether `output` is a floating-point array (`batch_size`, D) with D > 1, ignoring axes of size 1."""
    if not isinstance(output, np.ndarray) or not np.issubdtype(output.dtype, np.floating):
        return False
    return output.shape[:1] == (batch_size,) and sum(size > 1 for size in output.shape[1:]) == 1


def select_runtime(model: OnnxModel, normalization: Normalization, device: str) -> tuple[EmbedInputs, str, list[str]]:
    """Return an embedder, its device and notes: onnxruntime on `device`, or else torch there, or else the CPU."""
    embedder = OnnxEmbedder(model, device)
    if embedder.device == device or device.startswith("cpu"):
        return embedder, embedder.device, []

    reason = f"this onnxruntime cannot use {device}"
    if device.startswith("cuda") and is_experimental_gpu_enabled():
        from darface_plugin.models.onnx.interpreter import UnsupportedOperatorError, make_torch_embedder

        try:
            torch_embedder = make_torch_embedder(model, embedder, device)
            inputs = normalization.apply(make_probe_images(5))
            difference = compute_relative_difference(torch_embedder(inputs), embedder(inputs))
        except UnsupportedOperatorError as error:
            reason += f", and the torch interpreter lacks {error.operators}"
        except Exception as error:  # The model runs on the CPU, so no failure of the copy is fatal.
            reason += f", and its torch copy failed: {format_error(error).rstrip('.')}"
        else:
            parity = f"embeddings differ from onnxruntime's by {difference:.1e} of their length"
            if difference <= MAX_DEVICE_DIFFERENCE:
                return torch_embedder, device, [f"It runs in torch, because {reason}. Its {parity}."]
            reason += f", and its torch copy failed: its {parity}"
    return embedder, embedder.device, [f"It runs on the CPU, because {reason}. {CUDA_REMEDY}"]


def make_probe_images(count: int) -> np.ndarray:
    """Return `count` deterministic, smooth images in [-1, 1]. They have whole grey levels, for uint8 models."""
    coarse_images = map(Image.fromarray, np.random.default_rng(0).integers(0, 256, (count, 14, 14, 3), np.uint8))
    images = [np.asarray(image.resize((FACE_SIZE, FACE_SIZE), Image.Resampling.BILINEAR)) for image in coarse_images]
    return to_model_array(np.stack(images))


def compute_relative_difference(embeddings: np.ndarray, reference: np.ndarray) -> float:
    """Return the largest distance between two corresponding embeddings, relative to the reference's length."""
    with np.errstate(all="ignore"):  # Zero or non-finite embeddings give NaN or infinity.
        return float((np.linalg.norm(embeddings - reference, axis=1) / np.linalg.norm(reference, axis=1)).max())


def check_parity(onnxruntime_embeddings: np.ndarray, torch_embeddings: np.ndarray, subject: str) -> float:
    """Return the relative difference, or raise a DArFaceError about `subject` if it exceeds the tolerance."""
    difference = compute_relative_difference(onnxruntime_embeddings, torch_embeddings)
    if not difference <= MAX_RELATIVE_DIFFERENCE:  # NaN also fails.
        expected = "the same embeddings in onnxruntime and torch"
        raise make_input_error(subject, expected, f"a relative difference of {difference:.2g}", "Nothing was written.")
    return difference
