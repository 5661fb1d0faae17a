"""Case-insensitive lookup of a benchmark's files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from darface_plugin.errors import make_input_error


def find_path(directory: Path, *names: str) -> Path | None:
    """Return `directory/name/...` in any letter case, or None if it does not exist."""
    path = directory
    for name in names:
        if (path / name).exists():
            path = path / name
            continue
        entries = os.listdir(path) if path.is_dir() else []
        matches = [entry for entry in entries if entry.lower() == name.lower()]
        if len(matches) > 1:
            raise make_input_error(str(path), f"one {name}", " and ".join(sorted(matches)), "Remove all but one.")
        if not matches:
            return None
        path = path / matches[0]
    return path


def require_path(directory: Path, name: str) -> Path:
    """Return `directory/name` in any letter case, or raise a DArFaceError if it does not exist."""
    path = find_path(directory, name)
    if path is None:
        remedy = "Check the path, and extract the complete dataset."
        raise make_input_error(str(directory), name, "no entry of that name", remedy)
    return path


def check_no_missing_images(directory: Path, missing_names: Sequence[str]) -> None:
    """Raise a DArFaceError if there are `missing_names`, because omitting images would change the results."""
    if missing_names:
        raise make_input_error(
            str(directory),
            "every image of the protocol",
            f"{len(missing_names):,} missing, such as {', '.join(missing_names[:3])}",
            "Restore them. Results on a subset are not comparable.",
        )
