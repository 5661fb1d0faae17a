"""`darface finetune` and `darface export`, which each turn one model file into another."""

from pathlib import Path
from typing import Annotated, Optional

import typer

from darface_plugin._utils.overrides import parse_plugin_overrides
from darface_plugin.cli.options import Aligned, Bgr, Host, Mean, Network, Overrides, Overwrite, Std, parse_preprocessing


def finetune(
    model: Annotated[Path, typer.Argument(help="An ONNX model, a model.pt or a safetensors file.")],
    faces: Annotated[Path, typer.Argument(help="A directory of sharp, aligned faces, or RecordIO. No labels needed.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The model file to write, in the same format.")],
    footage: Annotated[
        Optional[Path], typer.Option(metavar="DIR", help="Tracks from your cameras, as darface align writes them.")
    ] = None,
    steps: Annotated[Optional[int], typer.Option(min=1, help="The number of steps.", show_default="400")] = None,
    overrides: Overrides = None,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = False,
    aligned: Aligned = False,
    overwrite: Overwrite = False,
    network: Network = None,
    host: Host = None,
) -> None:
    """Fine-tune a trained model for small faces. A gallery that the original model enrolled still matches."""
    from darface_plugin.training.finetune.files import finetune_file
    from darface_plugin.training.finetune.tuning import FinetuneConfig

    settings = parse_plugin_overrides(overrides)
    if steps is not None:
        settings["steps"] = steps
    config = FinetuneConfig.from_mapping(settings)
    preprocessing = parse_preprocessing(mean, std, bgr)
    finetune_file(model, faces, out, config, footage, aligned, overwrite, network=network, host=host, **preprocessing)


def export(
    model: Annotated[Path, typer.Argument(help="A model.pt, a checkpoint or a safetensors file.")],
    out: Annotated[Path, typer.Argument(help="The .onnx file to write.")],
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = False,
    overwrite: Overwrite = False,
    network: Network = None,
    host: Host = None,
) -> None:
    """Convert a model to ONNX, for any batch and embedding size, and check that both give the same embeddings."""
    from darface_plugin.models.export import export_file

    export_file(model, out, network=network, host=host, overwrite=overwrite, **parse_preprocessing(mean, std, bgr))
