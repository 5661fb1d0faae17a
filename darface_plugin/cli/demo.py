"""`darface demo`."""

from pathlib import Path
from typing import Annotated, Optional

import typer

from darface_plugin._utils.overrides import parse_plugin_overrides, parse_variants
from darface_plugin.cli.options import Overrides


def run_demo(
    training_directory: Annotated[
        Optional[Path],
        typer.Option("--data", metavar="DIR", help="The identities to train on.", show_default="built-in faces"),
    ] = None,
    test_directory: Annotated[
        Optional[Path],
        typer.Option(
            "--eval",
            metavar="DIR",
            help="Other identities to test on: one subdirectory per identity, or per condition, including clean/.",
        ),
    ] = None,
    recipes: Annotated[
        str,
        typer.Option(
            metavar="A,B", help='The recipes to compare, each with any settings of its own: "off,darface search=False".'
        ),
    ] = "off,darface",
    step_count: Annotated[
        Optional[int],
        typer.Option("--steps", min=1, help="The number of training steps.", show_default="300, or 3000 with --data"),
    ] = None,
    seed_count: Annotated[int, typer.Option("--seeds", min=1, help="The number of runs of each recipe.")] = 1,
    overrides: Overrides = None,
    output_directory: Annotated[
        Optional[Path],
        typer.Option(
            "--out",
            metavar="DIR",
            help="The directory for results, plots and models.",
            show_default="a new darface_demo directory",
        ),
    ] = None,
) -> None:
    """Train a small network with and without DArFace, and compare them. Needs neither arcface_torch nor a GPU."""
    from darface_plugin.training.demo.study import run_study

    run_study(
        variants=parse_variants(recipes),
        overrides=parse_plugin_overrides(overrides),
        training_directory=training_directory,
        test_directory=test_directory,
        step_count=step_count,
        seed_count=seed_count,
        output_directory=output_directory,
    )
