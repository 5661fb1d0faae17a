"""Reading and parsing the host's Python files without executing them."""

from __future__ import annotations

import ast
import io
import tokenize
import warnings
from pathlib import Path

from darface_plugin.data.source import read_file
from darface_plugin.errors import make_input_error

MAX_SCRIPT_BYTES = 2**20
BYTE_ORDER_MARK = "\ufeff"


def read_script(path: Path) -> tuple[str, str]:
    """Return the text of a Python file and its encoding. The text keeps its line endings and byte order mark."""
    content = read_file(path, MAX_SCRIPT_BYTES)
    try:
        declared_encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        encoding = declared_encoding.removesuffix("-sig")  # "utf-8-sig" would strip the byte order mark.
        return content.decode(encoding), encoding
    except (SyntaxError, UnicodeError) as error:
        raise make_input_error(str(path), "Python source", repr(str(error)), "Save it as UTF-8.") from None


def parse_source(source: str, name: object = "Training script") -> ast.Module:
    """Return the syntax tree of `source`, or raise a DArFaceError whose subject is `name`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python repeats any SyntaxWarning when it executes the file.
            return ast.parse(source.removeprefix(BYTE_ORDER_MARK))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise make_input_error(str(name), "valid Python", repr(str(error)), "Correct the syntax error.") from None
