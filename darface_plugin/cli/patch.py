"""`darface patch`."""

from pathlib import Path
from typing import Annotated, Optional

import typer

from darface_plugin._utils.host_directory import find_file, find_host, find_script
from darface_plugin.cli.options import Host


def patch_script(
    script: Annotated[
        Optional[Path], typer.Argument(help="The training script. By default train_v2.py, or else train.py.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Print the diff without changing the script.")] = False,
    revert: Annotated[bool, typer.Option("--revert", help="Remove the three lines.")] = False,
    host: Host = None,
) -> None:
    """Insert the three DArFace lines into a training script, or remove them."""
    from darface_plugin.host.patcher import patch_file

    script_path = _resolve_script(script, host)
    diff = patch_file(script_path, revert=revert, write=not check)
    typer.echo(diff, nl=False)
    if not diff:
        outcome = "does not have the three lines" if revert else "already has the three lines"
    elif check:
        outcome = "was not changed"
    else:
        outcome = "is reverted" if revert else "is patched"
    typer.echo(f"{script_path} {outcome}.", err=True)


def _resolve_script(script: Optional[Path], host: Optional[Path]) -> Path:
    """Return the file to patch. With `host`, a script there takes precedence over one in the working directory."""
    if script is None:
        return find_script(None, find_host(host))
    if host is None:
        return find_file("Script", script, Path.cwd())
    host_directory = find_host(host)
    for candidate in (host_directory / script, host_directory / f"{script}.py"):
        if candidate.is_file():
            return candidate
    return find_file("Script", script, host_directory)
