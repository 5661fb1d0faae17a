"""`darface run`."""

from pathlib import Path
from typing import Annotated, Optional

import typer

from darface_plugin._utils.host_directory import find_file, find_host
from darface_plugin.cli.options import print_host_device


def run_host_script(
    context: typer.Context,
    script: Annotated[Path, typer.Argument(help="An arcface_torch script. All later arguments are passed to it.")],
    host: Annotated[
        Optional[Path],
        typer.Option(metavar="DIR", help="The arcface_torch directory.", show_default="the script's directory"),
    ] = None,
) -> None:
    """Run any arcface_torch script unchanged, on current torch and NumPy, with or without a GPU."""
    from darface_plugin.host.compat.launcher import run_script

    host_directory = find_host(host) if host else None
    script_path = find_file("Script", script, host_directory or Path.cwd())
    print_host_device()
    run_script(script_path, context.args, host_directory or script_path.parent.resolve())
