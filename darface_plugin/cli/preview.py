"""`darface preview`."""

from pathlib import Path
from typing import Annotated, Optional

import typer

from darface_plugin._utils.overrides import parse_plugin_overrides
from darface_plugin.cli.options import Overrides


def write_preview(
    images: Annotated[list[Path], typer.Argument(help="Aligned face images, or directories of them.")],
    footage: Annotated[
        Optional[Path],
        typer.Option(metavar="DIR", help="Show the damage of darface finetune beside these tracks. --set follows it."),
    ] = None,
    overrides: Overrides = None,
    output_path: Annotated[Path, typer.Option("--out", metavar="FILE", help="The output image.")] = Path("preview.png"),
) -> None:
    """Draw a grid of clean, global and local views. No network is searched, so the warp directions are random."""
    settings = parse_plugin_overrides(overrides)
    typer.echo("Device: cpu.")
    if footage:
        from darface_plugin.training.finetune.files import preview_damage
        from darface_plugin.training.finetune.tuning import FinetuneConfig

        min_side, max_side = preview_damage(images, footage, FinetuneConfig.from_mapping(settings), output_path)
        typer.echo(f"Wrote {output_path}, with side=({min_side:g}, {max_side:g}).")
        return

    from darface_plugin.method.config import DArFaceConfig
    from darface_plugin.plugin.preview import preview_files

    config = DArFaceConfig.from_mapping(settings)
    shown_count, found_count = preview_files(images, config, output_path)
    typer.echo(f"Wrote {output_path}, with {shown_count} of {found_count} images.")
