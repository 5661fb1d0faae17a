"""mxnet's RecordIO format: the `.idx` table, the framing of a `.rec` file, and a record's header."""

from __future__ import annotations

import os
import re
import struct
import warnings
import weakref
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from darface_plugin.data.source import PathLike, make_read_error, open_file
from darface_plugin.errors import DArFaceError, make_input_error

MAX_INDEX_BYTES = 2**33
MAGIC = struct.pack("<I", 0xCED7230A)
RECORD_HEADER = struct.Struct("<IfQQ")
FRAME_HEADER = struct.Struct("<4sI")  # MAGIC, then the part type in the high bits and the length in the low bits.
LENGTH_BITS = 29
WHOLE_RECORD, FIRST_PART, MIDDLE_PART, LAST_PART = range(4)
RESTORE_REMEDY = "Copy train.rec and train.idx again from their source."

_BLOCK_CHARS = 2**18
_SEPARATORS_TO_SPACES = str.maketrans(',;|"', "    ")
_INDEX_LINE = re.compile(r"\s*(\+?[0-9]{1,18}\s+\+?[0-9]{1,18}\s*)?")


class Header(NamedTuple):
    """mxnet's IRHeader. `label` is a float if `flag` is 0, and otherwise an array of `flag` floats."""

    flag: int
    label: Any
    id: int
    id2: int


def unpack_record(record: bytes, name: str = "Record") -> tuple[Header, bytes]:
    """Split `record` into its header and its payload. `name` is used in error messages."""
    label_count = int.from_bytes(record[:4], "little")
    header_size = RECORD_HEADER.size + 4 * label_count
    if len(record) < header_size:
        received = f"{len(record):,} bytes in total"
        raise make_input_error(name, f"a header of {header_size:,} bytes", received, RESTORE_REMEDY)
    _, label, first_id, second_id = RECORD_HEADER.unpack_from(record)
    if label_count:
        label = np.frombuffer(record, "<f4", label_count, RECORD_HEADER.size)
    return Header(label_count, label, first_id, second_id), record[header_size:]


def pack_record(header: Iterable[Any], payload: bytes) -> bytes:
    """Invert `unpack_record`. The flag is derived from the label, and the one in `header` is ignored."""
    _, label, first_id, second_id = header
    if np.ndim(label) == 0:
        return RECORD_HEADER.pack(0, label, first_id, second_id) + payload
    labels = np.asarray(label, "<f4")
    return RECORD_HEADER.pack(labels.size, 0, first_id, second_id) + labels.tobytes() + payload


def frame_record(record: bytes) -> bytes:
    """Encode `record` for a `.rec` file: split it at each 4-byte aligned MAGIC, frame each part, and pad the end."""
    if len(record) >> LENGTH_BITS:
        expected = f"under {1 << LENGTH_BITS:,} bytes"
        raise make_input_error("Record", expected, f"{len(record):,}", "Store a smaller image.")
    magic_offsets = [match.start() for match in re.finditer(re.escape(MAGIC), record) if match.start() % 4 == 0]
    part_starts = [0, *(offset + len(MAGIC) for offset in magic_offsets)]
    part_ends = [*magic_offsets, len(record)]
    part_types = [WHOLE_RECORD]
    if magic_offsets:
        part_types = [FIRST_PART] + [MIDDLE_PART] * (len(magic_offsets) - 1) + [LAST_PART]
    frames = []
    for part_type, start, end in zip(part_types, part_starts, part_ends):
        frames.append(FRAME_HEADER.pack(MAGIC, part_type << LENGTH_BITS | (end - start)) + record[start:end])
    padding = bytes(-len(record) % 4)
    return b"".join(frames) + padding


def read_index(path: PathLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys and byte offsets of an `.idx` file, in file order. They take 12 bytes per record."""
    keys = array("i")
    offsets = array("q")
    line_count = 0
    descriptor, _ = open_file(path, MAX_INDEX_BYTES)
    with open(descriptor, encoding="utf-8-sig", errors="replace") as file:
        while block := file.read(_BLOCK_CHARS) + file.readline(_BLOCK_CHARS):
            block = block.translate(_SEPARATORS_TO_SPACES)
            lines = block.split("\n")
            if not block.isspace():
                block_keys, block_offsets = _parse_index_lines(lines, path, line_count).T
                if keys.typecode == "i" and block_keys.max() >= 2**31:
                    keys = array("q", keys)
                keys.frombytes(block_keys.astype(keys.typecode).tobytes())
                offsets.frombytes(block_offsets.tobytes())
            line_count += len(lines) - 1
    if not keys:
        raise make_input_error(str(path), "a line for each record", "an empty index", RESTORE_REMEDY)
    return np.frombuffer(keys, keys.typecode), np.frombuffer(offsets, np.int64)


def _parse_index_lines(lines: list[str], path: PathLike, preceding_line_count: int) -> np.ndarray:
    """Return the (key, offset) of each non-blank line, or raise an error that names the first invalid line."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", DeprecationWarning)  # Older NumPy versions would parse 1.184 as 1.
            entries = np.loadtxt(lines, np.int64, comments=None, ndmin=2)
        if entries.shape[1] == 2 and entries.min() >= 0:
            return entries
    except ValueError:
        pass
    invalid_index = next((index for index, line in enumerate(lines) if not _INDEX_LINE.fullmatch(line)), 0)
    location = f"{path}, line {preceding_line_count + invalid_index + 1}"
    received = repr(lines[invalid_index][:60])
    raise make_input_error(location, "a key and an offset, as two integers", received, RESTORE_REMEDY)


class RecordFile:
    """Reads a `.rec` file by byte offset. It has no file position, so threads and forked processes can share it."""

    def __init__(self, path: PathLike) -> None:
        self.path = os.path.abspath(path)
        self._descriptor, self.size = open_file(path)
        weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[type[RecordFile], tuple[str]]:
        return RecordFile, (self.path,)

    def read(self, offset: int, name: str) -> tuple[bytes, int]:
        """Return the record at `offset`, and the offset of the next record. `name` is used in error messages."""
        parts: list[bytes] = []
        while True:
            magic, type_and_length = FRAME_HEADER.unpack(self._read_bytes(offset, FRAME_HEADER.size, name))
            part_type, length = divmod(type_and_length, 1 << LENGTH_BITS)
            valid_types = (MIDDLE_PART, LAST_PART) if parts else (WHOLE_RECORD, FIRST_PART)
            if magic != MAGIC or part_type not in valid_types:
                raise make_input_error(name, f"a record at byte {offset:,}", "other data", RESTORE_REMEDY)
            parts.append(self._read_bytes(offset + FRAME_HEADER.size, length, name))
            padding_size = -length % 4
            offset += FRAME_HEADER.size + length + padding_size
            if part_type in (WHOLE_RECORD, LAST_PART):
                return MAGIC.join(parts), offset  # The writer removed each MAGIC at which it split the record.

    def make_truncation_error(self, required_size: int, name: str) -> DArFaceError:
        """Build the error for a file that is shorter than `required_size` bytes."""
        expected = f"a file of at least {required_size:,} bytes"
        return make_input_error(name, expected, f"one of {self.size:,}", RESTORE_REMEDY)

    def _read_bytes(self, offset: int, byte_count: int, name: str) -> bytes:
        try:
            data = os.pread(self._descriptor, byte_count, offset) if offset + byte_count <= self.size else b""
        except OSError as error:
            raise make_read_error(name, error) from None
        if len(data) < byte_count:
            raise self.make_truncation_error(offset + byte_count, name)
        return data
