"""The `darface` command. Each subcommand is one thin module that imports its implementation only when it is called."""

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from darface_plugin import __version__
from darface_plugin.cli import align, check, demo, eval, models, patch, preview, run, train
from darface_plugin.errors import DArFaceError, MissingOpenCVError


class _PlainFlags:
    """A mixin whose help shows no value placeholder for flags. Recent versions of typer print `<bool>`."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class _Command(_PlainFlags, TyperCommand):
    """A subcommand."""


class _Group(_PlainFlags, TyperGroup):
    """The top-level command."""


# `darface run` passes everything after the script's name to the script, including options.
_PASS_THROUGH_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True, "allow_interspersed_args": False}

app = typer.Typer(
    cls=_Group,
    help="Train face recognition for low-quality images with DArFace and arcface_torch.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command("demo", cls=_Command)(demo.run_demo)
app.command("train", cls=_Command)(train.train)
app.command("check", cls=_Command)(check.check)
app.command("patch", cls=_Command)(patch.patch_script)
app.command("run", cls=_Command, context_settings=_PASS_THROUGH_SETTINGS)(run.run_host_script)
app.command("preview", cls=_Command)(preview.write_preview)
app.command("align", cls=_Command)(align.align)
app.command("finetune", cls=_Command)(models.finetune)
app.command("export", cls=_Command)(models.export)
app.command("eval", cls=_Command)(eval.evaluate)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"darface-plugin {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line. Invalid input or a missing OpenCV is reported without a traceback, with exit status 1."""
    try:
        app(prog_name="darface")
    except (DArFaceError, MissingOpenCVError) as error:
        sys.exit(f"darface: {error}")
