"""Atomic file writes, and checks of output paths."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from darface_plugin.errors import make_input_error


@contextmanager
def atomic_write(path: str | os.PathLike[str], *, sync: bool = True) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` when the block exits without an error.

    An existing file keeps its mode, and a symbolic link keeps pointing at it. `sync` calls fsync before the rename.
    """
    target = Path(os.path.realpath(path))
    temporary_path = target.with_name(f".{target.name[:50]}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with open(temporary_path, "xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary_path, target)
    except Exception as error:
        # torch.save wraps the OSError of a failed write in a RuntimeError.
        cause = next((cause for cause in (error, error.__context__) if isinstance(cause, OSError)), None)
        if cause is None:
            raise
        remedy = "The existing file is unchanged. Check the path, its permissions and the free space."
        raise make_input_error(str(path), "a writable path", repr(cause.strerror or str(cause)), remedy) from None
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_json(value: Any, path: str | os.PathLike[str]) -> None:
    """Write `value` as JSON, atomically. Objects that JSON cannot represent are written as their repr."""
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=1, default=repr).encode() + b"\n")


def check_destination(option: str, path: Path, inputs: Iterable[Path]) -> None:
    """Check, before a long job, that `path` is writable and is none of the `inputs`."""
    is_input = path.exists() and any(input_path.exists() and path.samefile(input_path) for input_path in inputs)
    if path.is_dir() or is_input:
        raise make_input_error(option, "an output file", f"{path}, a directory or an input", "Choose another name.")
    make_writable_directory(path.parent)


def make_writable_directory(directory: Path) -> None:
    """Create `directory` if necessary, and check that files can be created in it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise make_input_error(
            str(directory), "a writable directory", repr(error.strerror), "Choose another one."
        ) from None
