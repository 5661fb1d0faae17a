"""The commands `darface finetune` and `darface preview --footage`, from files to files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from darface_plugin._utils import distributed
from darface_plugin.data.images import to_model_input
from darface_plugin.errors import DArFaceError, make_input_error
from darface_plugin.evaluation.report import create_console, table
from darface_plugin.models.loading import read_model_file
from darface_plugin.models.metadata import check_output_path, is_onnx, make_metadata, write_onnx_file
from darface_plugin.models.onnx.interpreter import OnnxNetwork, make_trainable_network
from darface_plugin.models.weights import write_weights_file
from darface_plugin.plugin.preview import read_preview_images, write_rows
from darface_plugin.training.finetune import finetune
from darface_plugin.training.finetune.comparison import make_comparison_table
from darface_plugin.training.finetune.footage import read_footage
from darface_plugin.training.finetune.tuning import FinetuneConfig

SIMULATION_NOTE = (
    "The small faces are simulated from the held-out images, and matched against those same images. "
    "These figures detect a broken result; they do not predict the gain on a real camera."
)


def finetune_file(
    model_path: Path,
    faces: Path,
    output_path: Path,
    config: FinetuneConfig,
    footage_directory: Path | None,
    aligned: bool,
    overwrite: bool,
    **model_options: Any,
) -> None:
    """Run `darface finetune`, and print its report. A result that is worse than the original is not written.

    `model_options` are those of `read_model_file`.
    """
    if is_onnx(model_path) != is_onnx(output_path):
        remedy = f"Give it the extension {model_path.suffix or '.pt'}."
        if is_onnx(output_path):
            remedy += " Then convert the result with darface export."
        raise make_input_error("--out", f"a file of the same format as {model_path.name}", output_path.name, remedy)

    model, preprocessing, notes = read_model_file(model_path, **model_options)
    normalization = preprocessing.normalization
    module = make_trainable_network(model, normalization) if is_onnx(model_path) else model
    metadata = make_metadata(normalization, "finetune", model_path)
    check_output_path("--out", output_path, model_path, metadata, overwrite)

    device = distributed.get_device()
    console = create_console()
    console.print(preprocessing.format_description(model_path, device, notes))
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
        write_onnx_file(result.network.make_updated_proto(model.proto), output_path, metadata)
    else:
        write_weights_file(result.network, output_path, metadata)
    console.print(f"Wrote {output_path}. Measure it and set a new threshold: darface eval --gallery DIR --probes DIR.")


def preview_damage(
    paths: Sequence[Path], footage_directory: Path, config: FinetuneConfig, output_path: Path
) -> tuple[float, float]:
    """Write rows of clean photos, the same with camera damage, and footage. Return the damage's range of `side`."""
    images, _ = read_preview_images(paths, output_path)
    footage = read_footage(footage_directory)
    camera_damage = config.make_camera_damage(footage.side)
    footage_indices = torch.linspace(0, len(footage.images) - 1, len(images)).long()
    rows = {
        "clean": images,
        "camera": camera_damage(images, torch.Generator().manual_seed(config.seed)),
        "footage": to_model_input(footage.images[footage_indices]),
    }
    write_rows(rows, output_path)
    return camera_damage.side
