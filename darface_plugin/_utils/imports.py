"""Imports of optional dependencies, and the pip commands that install them."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
from collections.abc import Iterable
from types import ModuleType

from darface_plugin.errors import MissingOpenCVError, make_input_error

PINNED_DISTRIBUTIONS = ("numpy", "torch")
"""pip would upgrade these to suit the newest release of another package, and torch before 2.3 fails with NumPy 2."""


def format_pip_command(requirements: Iterable[str]) -> str:
    """Return a command that installs `requirements`, and keeps the installed versions of `PINNED_DISTRIBUTIONS`."""
    arguments = list(requirements)
    for name in PINNED_DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            arguments.append(f"{name}=={importlib.metadata.version(name)}")
    return f"pip install {' '.join(arguments)}"


def import_extra(module_name: str, extra: str, purpose: str) -> ModuleType:
    """Import `module_name`, or raise a DArFaceError that names the `extra` which installs it."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        package = module_name.partition(".")[0]
        command = format_pip_command([f'".[{extra}]"'])
        remedy = f"Install the `{extra}` extra. In the darface-plugin directory, run: {command}"
        raise make_input_error(purpose, f"the package {package}", error, remedy) from error


def import_onnxruntime() -> ModuleType:
    """Import any build of onnxruntime, or raise a DArFaceError with the command that installs the CPU build."""
    try:
        return importlib.import_module("onnxruntime")
    except ImportError as error:
        remedy = "Repair the installed build. A second build would overwrite its files."
        if _is_absent(error, "onnxruntime"):
            remedy = f"Run: {format_pip_command(['onnxruntime'])}"
        raise make_input_error("Running an ONNX model", "the package onnxruntime", error, remedy) from error


def import_opencv() -> ModuleType:
    """Import any build of OpenCV, or raise a MissingOpenCVError with the command that installs the headless build.

    The modules that `DArFace` and the built-in demo import call this inside functions, so that both work without it.
    """
    try:
        return importlib.import_module("cv2")
    except ImportError as error:
        command = format_pip_command(["opencv-python-headless"])
        remedy = f"Run: {command}"
        if not _is_absent(error, "cv2"):
            remedy = f"Repair the installed build, or uninstall every opencv-* package and run: {command}"
        raise MissingOpenCVError(str(make_input_error("Reading images", "OpenCV", error, remedy))) from error


def _is_absent(error: ImportError, module_name: str) -> bool:
    """Return whether `module_name` is not installed, as opposed to installed and failing to load."""
    return isinstance(error, ModuleNotFoundError) and error.name == module_name
