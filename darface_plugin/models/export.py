"""Exporting a weights file to an ONNX file that insightface can load."""

from __future__ import annotations

import inspect
import io
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from darface_plugin._utils.imports import import_extra
from darface_plugin.errors import make_input_error
from darface_plugin.method.normalization import Normalization
from darface_plugin.models.loading import read_model_file
from darface_plugin.models.metadata import ModelMetadata, check_output_path, is_onnx, make_metadata, write_onnx_file
from darface_plugin.models.networks import make_input_embedder
from darface_plugin.models.onnx.embedder import check_parity, make_probe_images
from darface_plugin.models.onnx.model import OnnxModel, list_face_analysis_notes
from darface_plugin.models.onnx.sessions import format_error, open_session
from darface_plugin.models.preprocessing import verify_preprocessing

OPSET_VERSION = 14
INPUT_NAME = "data"
OUTPUT_NAME = "embedding"


def export_file(model_path: Path, output_path: Path, overwrite: bool, **model_options: Any) -> None:
    """Run `darface export` on the CPU, and print its report. `model_options` are those of `read_model_file`."""
    module, preprocessing, notes = read_model_file(model_path, **model_options)
    if is_onnx(model_path):
        remedy = "It is already in ONNX format, so it needs no export."
        raise make_input_error(str(model_path), "PyTorch weights or safetensors", "an ONNX model", remedy)
    if not is_onnx(output_path):
        raise make_input_error("OUT", "a name that ends in .onnx", output_path, "Change its extension.")
    normalization = preprocessing.normalization
    metadata = make_metadata(normalization, "export", model_path)
    check_output_path("OUT", output_path, model_path, metadata, overwrite)

    print(preprocessing.format_description(model_path, "cpu", notes), flush=True)
    verify_preprocessing(make_input_embedder(module, "cpu"), normalization)
    difference = export_onnx(module, output_path, metadata)
    print(f"Wrote {output_path}. Its embeddings differ from torch's by {difference:.1e} of their length.")
    for note in list_face_analysis_notes(OnnxModel(output_path), normalization):
        print(note)


def export_onnx(network: nn.Module, output_path: Path, metadata: ModelMetadata | None = None) -> float:
    """Export `network` with a dynamic batch size, and return the relative difference of onnxruntime's embeddings.

    The file is written only if onnxruntime agrees with torch, at a batch size other than the traced one.
    """
    onnx = import_extra("onnx", "onnx", "Writing an ONNX model")
    normalization = metadata.normalization if metadata else Normalization()
    inputs = normalization.apply(make_probe_images(3))
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        expected = network.eval()(torch.from_numpy(inputs)).numpy()
        content = _trace_network(network, torch.from_numpy(inputs[:2]))
    session = open_session(output_path, content, gpu=None)
    actual = session.run([OUTPUT_NAME], {INPUT_NAME: inputs})[0]
    difference = check_parity(actual, expected, "The exported model")
    write_onnx_file(onnx.load_from_string(content), output_path, metadata)
    return difference


def _trace_network(network: nn.Module, inputs: Tensor) -> bytes:
    """Return the serialized ONNX model of `network`."""
    options: dict[str, Any] = {
        "opset_version": OPSET_VERSION,
        "input_names": [INPUT_NAME],
        "output_names": [OUTPUT_NAME],
        "dynamic_axes": {INPUT_NAME: {0: "batch"}, OUTPUT_NAME: {0: "batch"}},
    }
    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        options["dynamo"] = False  # The dynamo exporter needs onnxscript, and cannot write to a buffer.
    buffer: Any = io.BytesIO()
    try:
        torch.onnx.export(network, (inputs,), buffer, **options)
    except RuntimeError as error:
        remedy = "Nothing was written."
        raise make_input_error("Network", "one that torch can export", format_error(error), remedy) from error
    return buffer.getvalue()
