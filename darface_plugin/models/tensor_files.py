"""Reading a file that `torch.save` wrote, without executing code from it.

`torch.load(weights_only=True)` does not guarantee that before torch 2.10 (CVE-2025-32434, CVE-2026-24747), and it
rejects a whole file for one unknown object. Here each unknown global in the pickle resolves to an inert placeholder,
and each tensor is a bounds-checked view of bytes that were read from the file.
"""

from __future__ import annotations

import os
import pickle
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import IO, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_STORAGE_HEADER_BYTES = 8
_READ_BLOCK_BYTES = 2**24
_DTYPES_BY_STORAGE_CLASS = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ShortStorage": torch.int16,
}


def _rebuild_tensor(storage: Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: Any) -> Tensor:
    return storage.as_strided(size, stride, offset)


_ALLOWED_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "__builtin__.set": set,
    "torch.Size": tuple,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
}


class Placeholder(dict):
    """An inert substitute for any pickled object other than a tensor or a plain value."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def __call__(self, *args: Any) -> Placeholder:
        return self

    def append(self, item: Any) -> None:
        """Discard `item`. pickle calls this to fill a subclass of list."""


class TensorFile(NamedTuple):
    """The content of a file, and the names of the classes and functions that a Placeholder replaces in it."""

    content: Any
    unknown_globals: list[str]


class _RestrictedUnpickler(pickle._Unpickler):
    """Allocates the storages that a pickle refers to, up to `max_bytes` in total, and leaves them unfilled.

    The base class is the Python unpickler, because the C one allocates memory in proportion to any memo index.
    """

    def __init__(self, file: IO[bytes], max_bytes: int, device: str) -> None:
        super().__init__(file, encoding="utf-8")
        self.remaining_bytes = max_bytes
        self.device = device
        self.storages: dict[str, Tensor] = {}
        self.unknown_globals: list[str] = []

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda") and name in _DTYPES_BY_STORAGE_CLASS:
            return _DTYPES_BY_STORAGE_CLASS[name]
        constructor = _ALLOWED_CONSTRUCTORS.get(f"{module}.{name}")
        if constructor:
            return lambda *args: constructor(*args)
        self.unknown_globals.append(f"{module}.{name}")
        return Placeholder

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] != "storage":  # The only other persistent ID holds the source code of a pickled module.
            return Placeholder
        _, dtype, key, _, element_count = pid[:5]
        if key not in self.storages:
            self.storages[key] = self._allocate_storage(dtype, element_count)
        return self.storages[key]

    def _allocate_storage(self, dtype: torch.dtype, element_count: int) -> Tensor:
        self.remaining_bytes -= element_count * torch.empty(0, dtype=dtype).element_size()
        if element_count < 0 or self.remaining_bytes < 0:
            raise pickle.UnpicklingError("its tensors are larger than the file")
        return torch.empty(element_count, dtype=dtype, device=self.device)

    def _load_build(self: Any) -> None:
        """Allow the BUILD opcode, which sets an object's state, only on dicts."""
        target = self.stack[-2]
        if not isinstance(target, dict):
            raise pickle.UnpicklingError(f"it sets the state of a {type(target).__name__}")
        self.load_build()

    dispatch: ClassVar = {**pickle._Unpickler.dispatch, pickle.BUILD[0]: _load_build}


def load_without_code(path: str | os.PathLike[str], *, tensors: bool = True) -> TensorFile:
    """Read a file onto the CPU. With `tensors=False`, tensors are on the meta device and have no data.

    A corrupt file can raise an exception of any type.
    """
    max_bytes = os.path.getsize(path)
    device = "cpu" if tensors else "meta"
    with open(path, "rb") as file:
        if file.peek(2).startswith(b"PK"):
            return _load_zip_format(file, max_bytes, device)
        return _load_legacy_format(file, max_bytes, device)


def _load_zip_format(file: IO[bytes], max_bytes: int, device: str) -> TensorFile:
    archive = zipfile.ZipFile(file)
    root_directory = archive.namelist()[0].partition("/")[0]
    unpickler = _RestrictedUnpickler(archive.open(f"{root_directory}/data.pkl"), max_bytes, device)
    content = unpickler.load()
    for key, storage in unpickler.storages.items():
        _fill_storage(storage, archive.open(f"{root_directory}/data/{key}"))
    return TensorFile(content, unpickler.unknown_globals)


def _load_legacy_format(file: IO[bytes], max_bytes: int, device: str) -> TensorFile:
    """Read the format of torch before 1.6, or a plain pickle."""
    unpickler = _RestrictedUnpickler(file, max_bytes, device)
    first_object = unpickler.load()
    if first_object != _LEGACY_MAGIC:
        return TensorFile(first_object, unpickler.unknown_globals)
    unpickler.load()  # The protocol version.
    unpickler.load()  # The system information.
    content = unpickler.load()
    storage_keys = unpickler.load()
    if set(storage_keys) != set(unpickler.storages):
        raise pickle.UnpicklingError("a tensor is missing")
    for key in storage_keys:
        file.read(_LEGACY_STORAGE_HEADER_BYTES)
        _fill_storage(unpickler.storages[key], file)
    return TensorFile(content, unpickler.unknown_globals)


def _fill_storage(storage: Tensor, source: Any) -> None:
    if storage.is_meta or len(storage) == 0:
        return
    for block in storage.view(torch.uint8).split(_READ_BLOCK_BYTES):
        if source.readinto(block.numpy()) != len(block):
            raise pickle.UnpicklingError("a tensor is truncated")
