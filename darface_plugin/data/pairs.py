"""insightface's `.bin` verification sets: a pickle of 2n encoded images and n booleans."""

from __future__ import annotations

import functools
import io
import os
import pickle
import pickletools
from typing import Any, NamedTuple

import numpy as np

from darface_plugin.data.source import PathLike, read_file
from darface_plugin.errors import make_input_error

MAX_FILE_BYTES = 2**32
MAX_OPCODES = 50_000_000

_NUMERIC_TYPE_CODES = ("b1", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8")
_FORBIDDEN_OPCODES = ("EMPTY_DICT", "DICT", "EMPTY_SET", "FROZENSET", "EXT1", "EXT2", "EXT4")
_PICKLE_PROTOCOL_OPCODE = b"\x80"


class Pairs(NamedTuple):
    """The pairs of a verification set.

    Attributes:
        images: The encoded images. Pair i is `images[2 * i]` and `images[2 * i + 1]`.
        same: A boolean array. `same[i]` is whether pair i shows one identity.
    """

    images: list[bytes]
    same: np.ndarray


def load_pairs(path: PathLike) -> Pairs:
    """Read a pair file that Python 2 or 3 wrote, without importing or running anything that it names.

    Args:
        path: The `.bin` file.

    Returns:
        The pairs, with their images still encoded.

    Raises:
        DArFaceError: If the file is unreadable, damaged or too large, or contains other objects.
    """
    data = read_file(path, MAX_FILE_BYTES)
    has_text_extension = os.fspath(path).lower().endswith((".txt", ".csv", ".tsv", ".lst"))
    if has_text_extension and not data.startswith(_PICKLE_PROTOCOL_OPCODE):
        remedy = "A list of pairs, such as LFW's pairs.txt, has no images. Use insightface's lfw.bin, or --folder."
        raise make_input_error(str(path), "a .bin pair file", "a text file", remedy)
    try:
        return _parse_pairs(data)
    except Exception as error:  # A damaged pickle can raise nearly any exception type.
        received = str(error) if isinstance(error, pickle.UnpicklingError) else f"other data ({str(error)[:80]})"
        expected = "a pickle of 2n encoded images and n booleans"
        raise make_input_error(str(path), expected, received, "Copy the file again from its source.") from None


class _DtypeStub:
    """Replaces numpy.dtype during unpickling, so that NumPy never acts on state from the file."""

    def __init__(self, type_code: str | bytes, *flags: object) -> None:
        self.type_code = _decode_ascii(type_code)
        self.byte_order = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = _decode_ascii(state[1])

    def parse_values(self, data: bytes) -> np.ndarray:
        """Interpret `data` as a flat array of this type, which must be numeric."""
        if self.type_code not in _NUMERIC_TYPE_CODES:
            raise pickle.UnpicklingError(f"an array of type {self.type_code[:20]}")
        byte_order = ">" if self.byte_order == ">" else "<"
        return np.frombuffer(data, byte_order + self.type_code)


class _ArrayStub:
    """Replaces numpy.ndarray during unpickling. `data` is a buffer, or a list for an array of objects."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, self.shape, self.dtype, _, self.data = state


class _RestrictedUnpickler(pickle.Unpickler):
    """Resolves the globals that a pair file needs to inert stubs, and refuses all others."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="bytes")

        @functools.cache  # Otherwise a small file could request any number of copies of one long string.
        def encode_latin1(text: str = "", codec: object = None) -> bytes:
            return text.encode("latin-1")

        def make_bytearray(content: object = b"", codec: object = None) -> object:
            return encode_latin1(content) if isinstance(content, str) else content

        # Each stub is a new function object, so a file cannot set attributes on anything that outlives this load.
        self._stubs = {
            "_codecs.encode": encode_latin1,
            "builtins.bytes": encode_latin1,
            "__builtin__.bytes": encode_latin1,
            "builtins.bytearray": make_bytearray,
            "__builtin__.bytearray": make_bytearray,
            "numpy.dtype": lambda *arguments: _DtypeStub(*arguments),
            "numpy.ndarray": None,
            "numpy.core.multiarray._reconstruct": lambda *arguments: _ArrayStub(),
            "numpy.core.multiarray.scalar": lambda dtype, data: dtype.parse_values(data).item(),
            "numpy.core.numeric._frombuffer": lambda *arguments: _make_array_stub(*arguments),
        }

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if qualified_name not in self._stubs:
            raise pickle.UnpicklingError(f"a pickle that would run {qualified_name[:80]}")
        return self._stubs[qualified_name]


def _make_array_stub(data: bytes, dtype: _DtypeStub, shape: tuple[int, ...], order: str) -> _ArrayStub:
    array = _ArrayStub()
    array.__setstate__((1, shape, dtype, False, data))
    return array


def _decode_ascii(value: str | bytes) -> str:
    if not isinstance(value, (str, bytes)):
        raise pickle.UnpicklingError("a damaged array")
    return value.decode("ascii") if isinstance(value, bytes) else value


def _check_opcodes(data: bytes) -> None:
    """Refuse opcodes that make the unpickler allocate or hash without bound. `genops` checks each declared length."""
    for opcode_index, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if opcode_index >= MAX_OPCODES:
            raise pickle.UnpicklingError(f"more than {MAX_OPCODES:,} pickle instructions")
        if opcode.name in ("PUT", "LONG_BINPUT") and argument > opcode_index + 1:  # type: ignore[operator]
            raise pickle.UnpicklingError("a damaged reference")
        if opcode.name in _FORBIDDEN_OPCODES:
            raise pickle.UnpicklingError("a dict, set or other object")


def _extract_items(value: object) -> list[Any] | tuple[Any, ...]:
    """Return the items of an unpickled list, tuple or array."""
    if isinstance(value, _ArrayStub):
        holds_objects = value.dtype.type_code.startswith("O")
        value = value.data if holds_objects else value.dtype.parse_values(value.data).tolist()
    if not isinstance(value, (list, tuple)):
        raise pickle.UnpicklingError(f"{type(value).__name__} in place of a list")
    return value


def _extract_image_buffer(image: object) -> bytes | bytearray:
    """Return the bytes of an unpickled encoded image."""
    if isinstance(image, _ArrayStub):
        if image.dtype.type_code != "u1" or image.shape[1:] not in ((), (1,)):
            raise pickle.UnpicklingError("an array that is not an encoded image")
        image = image.data
    if not isinstance(image, (bytes, bytearray)):
        raise pickle.UnpicklingError(f"{type(image).__name__} in place of an encoded image")
    return image


def _parse_pairs(data: bytes) -> Pairs:
    """Unpickle and validate the content of a pair file."""
    _check_opcodes(data)
    pickled_images, pickled_flags = _extract_items(_RestrictedUnpickler(data).load())
    images = _extract_items(pickled_images)
    same_flags = _extract_items(pickled_flags)
    if not same_flags or len(images) != 2 * len(same_flags):
        raise pickle.UnpicklingError(f"{len(images):,} images and {len(same_flags):,} booleans")
    if not all(isinstance(flag, (int, float)) and flag in (0, 1) for flag in same_flags):
        raise pickle.UnpicklingError("a pair marked neither true nor false")
    buffers = [_extract_image_buffer(image) for image in images]
    # A buffer that the pickle references many times is copied once.
    buffers_by_id = {id(buffer): buffer for buffer in buffers}
    copies_by_id = {buffer_id: bytes(buffer) for buffer_id, buffer in buffers_by_id.items()}
    return Pairs([copies_by_id[id(buffer)] for buffer in buffers], np.array(same_flags, dtype=bool))
