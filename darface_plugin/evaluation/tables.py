"""Parsing the delimited text tables that describe a benchmark."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

import numpy as np

from darface_plugin.errors import make_input_error

MAX_FILE_BYTES = 1_000_000_000
SEPARATORS = "\t;,|"
BLANK_CHARACTERS = f' \n"{SEPARATORS}'
NUMPY_TYPES = {int: "i8", float: "f8", str: "O"}


def read_table(path: Path, columns: Mapping[str, type], *, allow_header: bool = False) -> np.ndarray:
    """Read a table as a structured array.

    Fields are split at the first row's tab, semicolon, comma or bar, or otherwise at spaces. Blank rows are skipped.

    Args:
        path: A UTF-8 text file.
        columns: The type of each column by name: `int`, `float` or `str`.
        allow_header: The table may have further columns, and a header that locates `columns` by name. Without a
            header, `columns` come first.

    Returns:
        One field per entry of `columns`.

    Raises:
        DArFaceError: If the file is too large or empty, or a line cannot be parsed.
    """
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        received = f"{path.stat().st_size:,} bytes" if path.is_file() else "no regular file"
        raise make_input_error(str(path), f"a file of at most {MAX_FILE_BYTES:,} bytes", received, "Restore the file.")
    expected = f"the columns {' '.join(columns)}"
    dtype = [(name, NUMPY_TYPES[column_type]) for name, column_type in columns.items()]
    line_number = 0
    line = ""

    def iterate_nonblank_lines(file: Iterable[str]) -> Iterator[str]:
        nonlocal line_number, line  # They locate a parsing error.
        for line in file:
            line_number += 1
            if line.strip(BLANK_CHARACTERS):
                yield line

    with open(path, encoding="utf-8-sig", errors="replace") as file, warnings.catch_warnings():
        # Older NumPy versions only warn when they truncate 1.5 to an integer.
        warnings.simplefilter("error", DeprecationWarning)
        lines = iterate_nonblank_lines(file)
        if allow_header:
            column_indices, first_line = _read_header(path, lines, list(columns))
        else:
            column_indices = None
            first_line = next(lines, None)
        if first_line is None:
            raise make_input_error(str(path), f"rows with {expected}", "none", "Restore the original file.")
        try:
            return np.loadtxt(
                chain([first_line], lines),
                dtype,
                comments=None,
                delimiter=_find_separator(first_line),
                usecols=column_indices,
                quotechar='"',
                ndmin=1,
            )
        except (ValueError, OverflowError) as error:
            remedy = "Correct that line, or restore the file: UTF-8, ids as digits only, and decimals with a point."
            received = repr(line.strip()[:120])
            raise make_input_error(f"{path}, line {line_number}", expected, received, remedy) from error


def _find_separator(line: str) -> str | None:
    """Return the first of SEPARATORS that occurs in `line`, or None for whitespace."""
    return next((separator for separator in SEPARATORS if separator in line.strip()), None)


def _read_header(path: Path, lines: Iterator[str], names: list[str]) -> tuple[list[int], str | None]:
    """Return the column index of each of `names`, and the first data line. Title lines above a header are skipped."""
    expected_headings = [name.replace("_", "") for name in names]
    headings: list[str] = []
    skipped_count = 0
    line = next(lines, None)
    while line is not None and not re.match(r'[\s"]*\d', line):
        headings = [re.sub("[^a-z]", "", heading.lower()) for heading in line.split(_find_separator(line))]
        skipped_count += 1
        line = next(lines, None)
        if all(headings.count(heading) == 1 for heading in expected_headings):
            return [headings.index(heading) for heading in expected_headings], line

    # A single header line with other names is ignored, unless it contradicts the default column order.
    is_misplaced = [name in headings and headings.index(name) != index for index, name in enumerate(expected_headings)]
    if skipped_count > 1 or any(is_misplaced):
        remedy = "Keep one header row, and name each of those columns once."
        raise make_input_error(f"The header of {path}", ", ".join(names).upper(), "other names", remedy)
    return list(range(len(names))), line
