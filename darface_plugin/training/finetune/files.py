"""Fine-tuning from a model file to another file of the same format."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

from torch import nn

from darface_plugin._utils import distributed
from darface_plugin.errors import DArFaceError, make_input_error
from darface_plugin.evaluation.report import create_console, table
from darface_plugin.method.normalization import Channels
from darface_plugin.models.builders import make_host_builder
from darface_plugin.models.formats import is_onnx
from darface_plugin.models.loading import format_model_description
from darface_plugin.models.metadata import (
    check_output_path,
    make_metadata,
    read_metadata,
    write_onnx_file,
)
from darface_plugin.models.networks import load_network
from darface_plugin.models.onnx.face_analysis import list_face_analysis_notes
from darface_plugin.models.onnx.interpreter import OnnxNetwork, make_trainable_network
from darface_plugin.models.onnx.model import OnnxModel
from darface_plugin.models.preprocessing import resolve_preprocessing
from darface_plugin.models.weights import write_weights_file
from darface_plugin.training.finetune import finetune
from darface_plugin.training.finetune.comparison import make_comparison_table
from darface_plugin.training.finetune.config import FinetuneConfig
from darface_plugin.training.finetune.footage import read_footage

SIMULATION_NOTE = (
    "The small faces are simulated from the held-out images, and matched against those same images. "
    "These figures detect a broken result; they do not predict the gain on a real camera."
)


def finetune_file(
    model_path: Path,
    faces: Path,
    output_path: Path,
    config: FinetuneConfig,
    *,
    footage_directory: Path | None,
    network: str | None,
    host: Path | None,
    mean: Channels | None,
    std: Channels | None,
    bgr: bool | None,
    aligned: bool,
    overwrite: bool,
) -> None:
    """Run `darface finetune`, and print its report. A result that is worse than the original is not written.

    The model's arguments are those of `load_model`.
    """
    if is_onnx(model_path) != is_onnx(output_path):
        remedy = f"Give it the extension {model_path.suffix or '.pt'}."
        if is_onnx(output_path):
            remedy += " Then convert the result with darface export."
        raise make_input_error("--out", f"a file of the same format as {model_path.name}", output_path.name, remedy)

    module: nn.Module
    if is_onnx(model_path):
        onnx_model = OnnxModel(model_path)
        preprocessing = resolve_preprocessing(mean, std, bgr, onnx_model.metadata, onnx_model.infer_normalization)
        module = make_trainable_network(onnx_model, preprocessing.normalization)
        notes = list_face_analysis_notes(onnx_model, preprocessing.normalization)
    else:
        module = load_network(model_path, network, make_host_builder(host))
        preprocessing = resolve_preprocessing(mean, std, bgr, read_metadata(model_path))
        notes = []
    normalization = preprocessing.normalization
    metadata = make_metadata(normalization, "finetune", model_path)
    check_output_path("--out", output_path, model_path, metadata, overwrite)

    device = distributed.get_device()
    console = create_console()
    console.print(format_model_description(model_path, preprocessing, str(device), notes))
    footage = None
    if footage_directory:
        footage = read_footage(footage_directory, aligned=aligned)
        metadata = metadata.add_footage(footage.record)
        min_side, max_side = config.make_camera_damage(footage.side).side
        console.print(f"{footage.format_description()} Simulated damage: side=({min_side:g}, {max_side:g}).")
    result = finetune(
        module, faces, footage=footage, aligned=aligned, device=device, **normalization._asdict(), **asdict(config)
    )
    console.print(make_comparison_table(result.comparison))
    console.print(SIMULATION_NOTE)
    if result.comparison.tracks:
        console.print(table(result.comparison.tracks.rows))
        console.print("\n".join(result.comparison.tracks.notes))
    if result.comparison.harm:
        raise DArFaceError(
            f"The result is worse than the original: {result.comparison.harm}. Nothing was written. "
            "Check that the faces are aligned and sharp, or lower lr or blend."
        )
    if isinstance(result.network, OnnxNetwork):
        write_onnx_file(result.network.make_updated_proto(onnx_model.proto), output_path, metadata)
    else:
        write_weights_file(result.network, output_path, metadata)
    console.print(f"Wrote {output_path}. Measure it and set a new threshold: darface eval --gallery DIR --probes DIR.")
