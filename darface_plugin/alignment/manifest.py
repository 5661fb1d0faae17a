"""The format of `_manifest.csv`, which records every face and every failure of `darface align`."""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path, PurePath
from typing import BinaryIO, NamedTuple

from darface_plugin.data.source import PathLike
from darface_plugin.errors import DArFaceError, make_input_error

MANIFEST_NAME = "_manifest.csv"
NO_FACE_LIST = "_no_face.txt"

# A spreadsheet evaluates a cell that starts with one of these characters, unless an apostrophe precedes it.
_ESCAPED_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


class Status(str, Enum):
    """The kind of a manifest row. Members compare equal to their string values."""

    ALIGNED = "aligned"
    """A detected face that was written to `output_file`."""
    SKIPPED = "skipped"
    """A detected face that was not written: a frame over its track's limit, or a secondary face of a photo."""
    NO_FACE = "no_face"
    """A source file in which no face was found. With `--keep-all`, `output_file` is the photo's centre crop."""
    ERROR = "error"
    """A source file that could not be decoded, in whole or in part. `message` gives the cause."""
    END_OF_VIDEO = "end_of_video"
    """The last row of an undamaged video with faces. It is neither a face nor a failure."""
    CHECKPOINT = "checkpoint"
    """The frame at which an interrupted video resumes. It is removed when the video is finished."""


FAILURE_STATUSES = (Status.NO_FACE, Status.ERROR)


class ManifestRow(NamedTuple):
    """One detected face, one failure, or the end of one video.

    A source file is identified by the first three columns, and a track by those and `track`. Every detection of a
    track has a row, written or not, so two tracks share a frame exactly when they have rows with the same source file
    and `frame_index`. A source file has at most one row with a status in `FAILURE_STATUSES`.

    Attributes:
        source_directory: The absolute path of the input directory, or of the parent of a single input file.
        source_file: The photo or video, relative to `source_directory`, in POSIX form.
        content_hash: The SHA-256 of the source file in hexadecimal. Empty if the file could not be read.
        frame_index: The zero-based frame of a video. None for a photo and for a row that is not a face.
        timestamp: The frame's presentation time in seconds from the start of the video. None if `frame_index` is.
        track: The track number within the video, from 1. None if `frame_index` is.
        box: (left, top, right, bottom) in pixels of the source as it is displayed. None if the row is not a face.
        detector_score: The detector's confidence, from 0 to 1. None if the row is not a face.
        output_file: The POSIX path at which the PNG was written in the output directory. None if none was written.
        status: The kind of the row.
        message: The cause of a failure, or why no face of a track was written. Otherwise empty.
        settings: The detector and the options that produced the row. A run with other settings redoes the file.
        output_hash: The SHA-256 of `output_file` as it was written. Empty if none was written.
    """

    source_directory: str
    source_file: str
    content_hash: str
    frame_index: int | None = None
    timestamp: float | None = None
    track: int | None = None
    box: tuple[float, float, float, float] | None = None
    detector_score: float | None = None
    output_file: str | None = None
    status: Status = Status.ALIGNED
    message: str = ""
    settings: str = ""
    output_hash: str = ""

    @property
    def box_width(self) -> float | None:
        """The width of `box` in source pixels, or None if the row is not a face."""
        return None if self.box is None else self.box[2] - self.box[0]


_HEADER_TEXT = ",".join(ManifestRow._fields)
HEADER = _HEADER_TEXT.encode() + b"\r\n"


def has_manifest_header(directory: Path) -> bool:
    """Return whether the existing `_manifest.csv` in `directory` starts with the header that `darface align` writes."""
    with (directory / MANIFEST_NAME).open("rb") as file:
        return _read_header(file) == _HEADER_TEXT


def read_manifest(output_directory: PathLike) -> list[ManifestRow]:
    """Read the manifest of a directory that `darface align` wrote.

    Args:
        output_directory: The directory that contains `_manifest.csv`.

    Returns:
        The rows in file order, without the checkpoints and the incomplete last row of an interrupted run.

    Raises:
        DArFaceError: If the manifest is missing or malformed.
    """
    return [row for row, _ in iterate_manifest(output_directory) if row and row.status != Status.CHECKPOINT]


def iterate_manifest(output_directory: PathLike, offset: int = 0) -> Iterator[tuple[ManifestRow | None, range]]:
    """Like `read_manifest`, but in constant memory, with checkpoints, and from the row at byte `offset` on.

    Yields each row with its byte range in the file. The row is None for a last row that was written only in part.
    """
    path = Path(output_directory, MANIFEST_NAME)
    try:
        with path.open("rb") as file:
            header = _read_header(file)
            if header != _HEADER_TEXT:
                raise _make_format_error(path, f"the header {header[:60]!r}")
            start = file.seek(max(offset, file.tell()))
            reader = csv.reader(line.decode("utf-8", "surrogateescape") for line in file)
            file_size = os.fstat(file.fileno()).st_size
            for cells in reader:
                byte_range = range(start, file.tell())
                start = byte_range.stop
                if byte_range.stop == file_size and _is_incomplete(cells, file):
                    yield None, byte_range
                elif any(cells):
                    yield _parse_row(cells), byte_range
    except DArFaceError:
        raise
    except OSError as error:
        remedy = "Pass an output directory of `darface align`."
        raise make_input_error(str(path), "a readable manifest", repr(error.strerror), remedy) from None
    except (ValueError, csv.Error) as error:
        raise _make_format_error(path, f"an invalid line {reader.line_num + 1} ({error})") from None


def encode_rows(rows: Iterable[ManifestRow]) -> bytes:
    """Format `rows` as UTF-8 CSV. A manifest is `HEADER` followed by these bytes."""
    text = io.StringIO()
    csv.writer(text).writerows(_format_row(row) for row in rows)
    return text.getvalue().encode("utf-8", "surrogateescape")


def _read_header(file: BinaryIO) -> str:
    return file.readline().decode("utf-8-sig", "surrogateescape").strip()


def _format_row(row: ManifestRow) -> list[object]:
    """Return the cells of `row`. The csv module writes None as an empty cell."""
    return [
        _escape_text(row.source_directory),
        _escape_text(row.source_file),
        row.content_hash,
        row.frame_index,
        None if row.timestamp is None else f"{row.timestamp:.4f}",
        row.track,
        None if row.box is None else " ".join(f"{coordinate:.1f}" for coordinate in row.box),
        None if row.detector_score is None else f"{row.detector_score:.3f}",
        _escape_text(row.output_file or ""),
        Status(row.status).value,
        _escape_text(row.message),
        row.settings,
        row.output_hash,
    ]


def _parse_row(cells: list[str]) -> ManifestRow:
    """Invert `_format_row`. Raises ValueError for an invalid cell."""
    if len(cells) != len(ManifestRow._fields):
        raise ValueError(f"{len(cells)} columns instead of {len(ManifestRow._fields)}")
    values = {name: cell.removeprefix("'") for name, cell in zip(ManifestRow._fields, cells)}
    if values["output_file"]:
        output_path = PurePath(values["output_file"])
        if output_path.anchor or ".." in output_path.parts:
            raise ValueError("output_file is outside the output directory")
    box = None
    if values["box"]:
        left, top, right, bottom = map(float, values["box"].split())
        box = (left, top, right, bottom)
    return ManifestRow(
        source_directory=values["source_directory"],
        source_file=values["source_file"],
        content_hash=values["content_hash"],
        frame_index=int(values["frame_index"]) if values["frame_index"] else None,
        timestamp=float(values["timestamp"]) if values["timestamp"] else None,
        track=int(values["track"]) if values["track"] else None,
        box=box,
        detector_score=float(values["detector_score"]) if values["detector_score"] else None,
        output_file=values["output_file"] or None,
        status=Status(values["status"]),
        message=values["message"],
        settings=values["settings"],
        output_hash=values["output_hash"],
    )


def _is_incomplete(cells: list[str], file: BinaryIO) -> bool:
    """Return whether the last row of `file`, which has `cells`, lacks columns or its line terminator."""
    file.seek(-1, os.SEEK_END)
    has_terminator = file.read() == b"\n"
    return any(cells) and (len(cells) < len(ManifestRow._fields) or not has_terminator)


def _escape_text(text: str) -> str:
    return f"'{text}" if text.startswith(_ESCAPED_PREFIXES) else text


def _make_format_error(path: Path, received: str) -> DArFaceError:
    remedy = "Restore the file, or align into a new output directory."
    return make_input_error(str(path), "a manifest as `darface align` writes it", received, remedy)
