"""The interface of a training set, and checked access to data files."""

from __future__ import annotations

import hashlib
import os
import stat
from typing import NamedTuple, Protocol, Union

import numpy as np

from darface_plugin.errors import DArFaceError, make_input_error

PathLike = Union[str, "os.PathLike[str]"]

_HASH_BLOCK_BYTES = 2**20


class MaxLabel(NamedTuple):
    """The largest label of a training set.

    Attributes:
        value: The largest label that was read.
        exact: Whether every label was read. If not, `value` is a lower bound.
    """

    value: int
    exact: bool


class Source(Protocol):
    """Encoded images with labels. A source can be pickled, and shared with forked processes.

    Attributes:
        exif: Whether the EXIF orientation of its images is applied.
    """

    exif: bool

    def __len__(self) -> int: ...

    def read(self, index: int) -> tuple[bytes, int]:
        """Read one item.

        Args:
            index: The index of the item.

        Returns:
            The encoded image and its label.

        Raises:
            DArFaceError: If that item is damaged.
        """

    def name(self, index: int) -> str:
        """Describe the location of one item, for error messages.

        Args:
            index: The index of the item.

        Returns:
            A file path, followed by a record key if the file holds several images.
        """

    def max_label(self, *, exact: bool = False) -> MaxLabel:
        """Find the largest label.

        Args:
            exact: Read every label, even if the set is large.

        Returns:
            The largest label, and whether it is exact or comes from a sample.
        """

    def is_sorted(self) -> bool:
        """Check the order of the labels.

        Returns:
            Whether the labels of a sample ascend. Only then does a sample contain the largest label.
        """


def sample_indices(size: int, count: int = 200) -> list[int]:
    """Draw a seeded, stratified sample of at most `count` ascending indices of `range(size)`, with both ends."""
    if size <= count:
        return list(range(size))
    edges = np.linspace(1, size - 1, count - 1).astype(int)
    inner_indices = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    return [0, *inner_indices.tolist(), size - 1]


def make_read_error(path: PathLike, error: OSError) -> DArFaceError:
    """Convert the operating system's `error` to an input error that names `path` and the cause."""
    return make_input_error(str(path), "a readable path", repr(error.strerror), "Check the path and its permissions.")


def open_file(path: PathLike, max_bytes: int | None = None) -> tuple[int, int]:
    """Open a regular file for reading.

    Args:
        path: The file.
        max_bytes: The size limit, or None for no limit.

    Returns:
        The file descriptor, which the caller closes, and the size in bytes.

    Raises:
        DArFaceError: If the file is unreadable or too large, or is a pipe or a device, which could block forever.
    """
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            remedy = "Pass the path of a regular file."
            raise make_input_error(str(path), "a file", "a directory, pipe or device", remedy)
        if max_bytes is not None and status.st_size > max_bytes:
            remedy = "Check that it is the right file, or make it smaller."
            raise make_input_error(str(path), f"at most {max_bytes:,} bytes", f"{status.st_size:,}", remedy)
        return os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), status.st_size
    except OSError as error:
        raise make_read_error(path, error) from None


def read_file(path: PathLike, max_bytes: int) -> bytes:
    """Read a whole regular file.

    Args:
        path: The file.
        max_bytes: The size limit.

    Returns:
        The content.

    Raises:
        DArFaceError: If the file is unreadable, too large, or not a regular file.
    """
    descriptor, _ = open_file(path, max_bytes)
    try:
        with open(descriptor, "rb", buffering=0) as file:
            return file.read()
    except OSError as error:
        raise make_read_error(path, error) from None


def hash_file(path: PathLike) -> str:
    """Return the SHA-256 of a regular file in hexadecimal, or "" if it is unreadable."""
    digest = hashlib.sha256()
    try:
        with open(open_file(path)[0], "rb", buffering=0) as file:
            while block := file.read(_HASH_BLOCK_BYTES):
                digest.update(block)
    except (DArFaceError, OSError):
        return ""
    return digest.hexdigest()
