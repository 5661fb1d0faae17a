"""`darface preview`."""

from pathlib import Path
from typing import Annotated, Optional

import typer

from darface_plugin._utils.overrides import parse_plugin_overrides
from darface_plugin.cli.options import Bgr, Host, Mean, Network, Overrides, Std, parse_preprocessing
from darface_plugin.errors import make_input_error


def write_preview(
    paths: Annotated[list[Path], typer.Argument(metavar="IMAGES", help="Aligned face images, or directories of them.")],
    model_path: Annotated[
        Optional[Path], typer.Option("--model", metavar="FILE", help="Show what the search finds for this model.")
    ] = None,
    footage: Annotated[
        Optional[Path],
        typer.Option(metavar="DIR", help="Show the damage of darface finetune beside these tracks. --set follows it."),
    ] = None,
    overrides: Overrides = None,
    output_path: Annotated[Path, typer.Option("--out", metavar="FILE", help="The output image.")] = Path("preview.png"),
    network: Network = None,
    host: Host = None,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = False,
) -> None:
    """Draw a grid of clean, global and local views. They are random, or with --model also searched."""
    settings = parse_plugin_overrides(overrides)
    if footage and model_path:
        raise make_input_error("preview", "--model or --footage", "both", "Run the command once for each.")
    if not model_path:
        typer.echo("Device: cpu.")
    if footage:
        from darface_plugin.training.finetune.files import preview_damage
        from darface_plugin.training.finetune.tuning import FinetuneConfig

        min_side, max_side = preview_damage(paths, footage, FinetuneConfig.from_mapping(settings), output_path)
        typer.echo(f"Wrote {output_path}, with side=({min_side:g}, {max_side:g}).")
        return

    from darface_plugin.method.deformer import AdversarialDeformer
    from darface_plugin.models import load_model
    from darface_plugin.plugin import preview

    deformer = AdversarialDeformer(settings)
    images, found_count = preview.read_preview_images(paths, output_path)
    if model_path:
        model = load_model(model_path, network=network, host=host, **parse_preprocessing(mean, std, bgr))
        typer.echo(model.format_description())
        for name, cosine in preview.save_search_preview(images, deformer.config, model, output_path).items():
            typer.echo(f"Mean cosine to the clean image ({name}): {cosine:.3f}")
    else:
        preview.save_preview(images, deformer, output_path)
    typer.echo(f"Wrote {output_path}, with {len(images)} of {found_count} images.")
