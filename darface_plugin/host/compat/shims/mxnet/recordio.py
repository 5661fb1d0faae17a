"""mxnet.recordio, implemented with `darface_plugin.data.records`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from darface_plugin._utils.imports import import_opencv
from darface_plugin.data.records import Header, RecordFile, frame_record, read_index
from darface_plugin.data.records import pack_record as pack
from darface_plugin.data.records import unpack_record as unpack
from darface_plugin.errors import make_input_error

cv2 = import_opencv()

IRHeader = Header

__all__ = ["IRHeader", "MXIndexedRecordIO", "MXRecordIO", "pack", "pack_img", "unpack", "unpack_img"]


def unpack_img(s: bytes, iscolor: int = cv2.IMREAD_UNCHANGED) -> tuple[Header, Any]:
    """Return the header of the record `s` and its decoded image, in OpenCV's BGR order."""
    header, payload = unpack(s)
    return header, cv2.imdecode(np.frombuffer(payload, np.uint8), iscolor)


def pack_img(header: Any, img: np.ndarray, quality: int = 95, img_fmt: str = ".jpg") -> bytes:
    """Encode the BGR image `img` as a record. For PNG, `quality` is the compression level."""
    quality_flag = cv2.IMWRITE_PNG_COMPRESSION if img_fmt.lower() == ".png" else cv2.IMWRITE_JPEG_QUALITY
    is_encoded, payload = cv2.imencode(img_fmt, img, [quality_flag, quality])
    if not is_encoded:
        raise make_input_error("pack_img", f"an image that {img_fmt} can hold", img.shape, "Pass uint8 (H, W, 3).")
    return pack(header, payload.tobytes())


class MXRecordIO:
    """Sequential access to the `.rec` file `uri`. `flag` is "r" to read or "w" to write."""

    def __init__(self, uri: str, flag: str) -> None:
        if flag not in ("r", "w"):
            raise make_input_error("RecordIO flag", "'r' or 'w'", repr(flag), "Pass one of them.")
        self.uri = uri
        self.flag = flag
        self.writable = flag == "w"
        self.open()

    def open(self) -> None:
        """Open the file at offset 0. Opening it for writing truncates it."""
        self._position = 0
        if self.writable:
            self._output = open(self.uri, "wb")  # noqa: SIM115
        else:
            self._input = RecordFile(self.uri)
        self.is_open = True

    def close(self) -> None:
        if self.writable:
            self._output.close()
        self.is_open = False

    def reset(self) -> None:
        self.close()
        self.open()

    def read(self) -> bytes | None:
        """Return the next record, or None at the end of the file."""
        if self._position >= self._input.size:
            return None
        record, self._position = self._input.read(self._position, self._input.path)
        return record

    def write(self, buf: bytes) -> None:
        self._position += self._output.write(frame_record(buf))

    def tell(self) -> int:
        return self._position


class MXIndexedRecordIO(MXRecordIO):
    """Random access to a `.rec` file through its `.idx` file. `keys` and `idx` are large, so they are built lazily."""

    def __init__(self, idx_path: str, uri: str, flag: str, key_type: Callable[[Any], Any] = int) -> None:
        self.idx_path = idx_path
        self.key_type = key_type
        super().__init__(uri, flag)

    def open(self) -> None:
        super().open()
        if self.writable:
            self._index_output = open(self.idx_path, "w")  # noqa: SIM115
            self.keys = []
            self.idx = {}
        else:
            self._keys, self._offsets = read_index(self.idx_path)
            self._sort_order = np.argsort(self._keys, kind="stable")

    def close(self) -> None:
        super().close()
        if self.writable:
            self._index_output.close()

    @functools.cached_property
    def keys(self) -> list[Any]:
        return [self.key_type(key) for key in self._keys.tolist()]

    @functools.cached_property
    def idx(self) -> dict[Any, int]:
        return dict(zip(map(self.key_type, self._keys.tolist()), self._offsets.tolist()))

    def _find_offset(self, idx: Any) -> int:
        """Return the byte offset of the key `idx`. As in mxnet, the last duplicate wins, and a miss is a KeyError."""
        key = int(idx)
        if 0 <= key <= np.iinfo(self._keys.dtype).max:
            # With a key of another dtype, NumPy would convert the whole array on every lookup.
            typed_key = self._keys.dtype.type(key)
            sorted_index = self._keys.searchsorted(typed_key, side="right", sorter=self._sort_order) - 1
            index = self._sort_order[sorted_index]
            if self._keys[index] == key:
                return int(self._offsets[index])
        raise KeyError(idx)

    def seek(self, idx: Any) -> None:
        self._position = self._find_offset(idx)

    def read_idx(self, idx: Any) -> bytes:
        """Return the record with the key `idx`."""
        record, self._position = self._input.read(self._find_offset(idx), f"{self._input.path}, key {idx}")
        return record

    def write_idx(self, idx: Any, buf: bytes) -> None:
        """Append the record `buf` under the key `idx`."""
        key = self.key_type(idx)
        offset = self.tell()
        self.write(buf)
        print(key, offset, sep="\t", file=self._index_output)
        self.keys.append(key)
        self.idx[key] = offset
