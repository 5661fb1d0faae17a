"""Locating the host's directory, and the files and modules in it."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from types import ModuleType

from darface_plugin.errors import make_input_error


def find_host(directory: Path | None = None) -> Path:
    """Resolve and validate the arcface_torch directory, by default the working directory."""
    host = Path(directory or ".").resolve()
    if not (host / "backbones").is_dir():
        raise make_input_error(
            "Host",
            "the arcface_torch directory, which holds backbones/",
            host,
            "Change to insightface/recognition/arcface_torch, or name it with --host.",
        )
    return host


def find_file(subject: str, path: Path, host: Path) -> Path:
    """Find a Python file relative to the working directory or to `host`. The suffix `.py` is optional."""
    for directory in (Path.cwd(), host):
        for candidate in (directory / path, directory / f"{path}.py"):
            if candidate.is_file():
                return candidate
    raise make_input_error(subject, f"a file in the current directory or in {host}", path, "Check the path.")


def find_script(script: Path | None, host: Path) -> Path:
    """Find the training script: by default train_v2.py, or train.py if only that exists."""
    default = "train.py" if (host / "train.py").exists() and not (host / "train_v2.py").exists() else "train_v2.py"
    return find_file("Script", script or host / default, host).resolve()


def import_from_host(host: Path, name: str) -> ModuleType:
    """Import the host's module `name`, such as "backbones"."""
    if str(host) not in sys.path:
        sys.path.insert(0, str(host))
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        remedy = "Install the `host` extra of darface-plugin, and check that the host's directory is complete."
        raise make_input_error(f"The host's {name}", f"a module {error.name}", "none", remedy) from error
    if module.__file__ and not Path(module.__file__).is_relative_to(host):
        raise make_input_error(
            f"Module {name}", f"the one in {host}", module.__file__, "Use one host in each Python process."
        )
    return module
