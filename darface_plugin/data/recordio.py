"""A training set stored as `train.rec` and `train.idx`."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from darface_plugin.data.folders import ImageFolder
from darface_plugin.data.records import FRAME_HEADER, RESTORE_REMEDY, Header, RecordFile, read_index, unpack_record
from darface_plugin.data.source import MaxLabel, PathLike, sample_indices
from darface_plugin.errors import DArFaceError, make_input_error

logger = logging.getLogger(__name__)

SCAN_ALL_BELOW = 100_000
SAMPLE_SIZE = 2_000
_MIN_IMAGE_BYTES = 16  # A shorter payload is padding.
_MAX_EXACT_FLOAT32 = 2**24


class RecordIO:
    """A `Source` of the images in `train.rec`, in the order in which arcface_torch numbers them.

    insightface's sets have a header record at key 0. It has no image, and its first label is one past the last image's
    key. Their images are read in key order. In any other set every record is an image, in the order of the index.

    Args:
        folder: The directory that contains `train.rec` and `train.idx`.

    Raises:
        DArFaceError: If a file is missing or truncated, or the index is malformed or incomplete.
    """

    exif = False  # As in mxnet.

    def __init__(self, folder: PathLike) -> None:
        self.root = Path(folder)
        self._index_path = self.root / "train.idx"
        self._file = RecordFile(self.root / "train.rec")
        if not self._index_path.exists():
            remedy = "Copy it from the set's source, or rebuild it with mxnet's tools/rec2idx.py."
            raise make_input_error(str(self._index_path), "the index of train.rec", "no such file", remedy)
        self._keys, self._offsets = read_index(self._index_path)
        self._check_index()
        first_record = self._find_record(0)
        if first_record and first_record[0].flag and not self._has_image(0):
            declared_end_key = float(first_record[0].label[0])
            self._select_image_keys(self._find_end_key(declared_end_key))
        else:
            self._check_index_is_complete()

    def __len__(self) -> int:
        return len(self._keys)

    def name(self, index: int) -> str:
        """Describe the location of one image, for error messages.

        Args:
            index: The index of the image.

        Returns:
            The path of `train.rec` and the record's key.
        """
        return f"{self._file.path}, key {self._keys[index]}"

    def read(self, index: int) -> tuple[bytes, int]:
        """Read one record.

        Args:
            index: The index of the image.

        Returns:
            The encoded image and its label. Of several labels, the first is returned.

        Raises:
            DArFaceError: If the record is damaged, or its label is not an integer.
        """
        header, payload = self._read_record(index)
        label = float(header.label[0]) if header.flag else header.label
        if not label.is_integer():
            raise make_input_error(self.name(index), "an integer label", label, "Pack the set with class numbers.")
        return payload, int(label)

    def max_label(self, *, exact: bool = False) -> MaxLabel:
        """Find the largest label among the undamaged records.

        Args:
            exact: Read every record. Otherwise a set of 100,000 or more is sampled evenly. The sample includes the
                last image, which has the largest label if the set is sorted.

        Returns:
            The largest label, and whether it is exact.

        Raises:
            DArFaceError: If every record that was read is damaged.
        """
        exact = exact or len(self) < SCAN_ALL_BELOW
        indices = range(len(self)) if exact else sample_indices(len(self), SAMPLE_SIZE)
        label = max(self._iterate_labels(indices), default=None)
        if label is None:
            _, label = self.read(0)  # Raises the error of the first record.
        return MaxLabel(label, exact)

    def is_sorted(self) -> bool:
        """Check the order of the labels.

        Returns:
            Whether the labels of a sample ascend.
        """
        labels = list(self._iterate_labels(sample_indices(len(self))))
        return labels == sorted(labels)

    def _iterate_labels(self, indices: Iterable[int]) -> Iterator[int]:
        for index in indices:
            with suppress(DArFaceError):  # The loader reports damaged records and limits their fraction.
                yield self.read(index)[1]

    def _read_record(self, index: int) -> tuple[Header, bytes]:
        name = self.name(index)
        record, _ = self._file.read(self._offsets.item(index), name)
        return unpack_record(record, name)

    def _find_record(self, key: int) -> tuple[Header, bytes] | None:
        """Return the header and payload of the record with `key`, or None if there is none."""
        indices = np.flatnonzero(self._keys == key)
        return self._read_record(int(indices[0])) if len(indices) else None

    def _has_image(self, key: int) -> bool:
        record = self._find_record(key)
        return record is not None and len(record[1]) >= _MIN_IMAGE_BYTES

    def _check_index(self) -> None:
        """Refuse an index that points past the end of `train.rec` or repeats a key."""
        required_size = int(self._offsets.max()) + FRAME_HEADER.size
        if required_size > self._file.size:
            raise self._file.make_truncation_error(required_size, self._file.path)
        keys = np.sort(self._keys, kind="stable")  # Takes linear time on the usual, nearly sorted index.
        repeated_keys = keys[1:][keys[1:] == keys[:-1]]
        if len(repeated_keys):
            raise self._make_index_error("each key once", f"key {repeated_keys[0]} again")

    def _check_index_is_complete(self) -> None:
        """Refuse a truncated index of a set without a header record: some record's successor is missing from it."""
        indices = [int(self._offsets.argmax())]
        if not _is_increasing(self._offsets):
            indices += sample_indices(len(self))
        successor_offsets = []
        for index in indices:
            with suppress(DArFaceError):
                _, successor_offset = self._file.read(self._offsets.item(index), "")
                self._file.read(successor_offset, "")
                successor_offsets.append(successor_offset)
        indexed_offsets = self._offsets[np.isin(self._offsets, successor_offsets)]
        missing_offsets = np.setdiff1d(successor_offsets, indexed_offsets)
        if len(missing_offsets):
            received = f"{len(self):,} lines, with none for the record at byte {missing_offsets[0]:,}"
            raise self._make_index_error("a line for each record", f"a truncated index of {received}")

    def _find_end_key(self, declared_end_key: float) -> int:
        """Return one past the last image's key. The header declares it in float32, which rounds above 2**24."""
        is_rounded = _MAX_EXACT_FLOAT32 <= declared_end_key < 2**31
        tolerance = int(declared_end_key / _MAX_EXACT_FLOAT32) if is_rounded else 0
        if not declared_end_key.is_integer() or not 1 < declared_end_key <= len(self) + tolerance:
            expected = f"the {declared_end_key - 1:,.0f} images that the header of train.rec counts"
            raise self._make_index_error(expected, f"{len(self) - 1:,} other records")
        end_key = int(declared_end_key) - tolerance
        while end_key < declared_end_key + tolerance and self._has_image(end_key):
            end_key += 1
        if self._has_image(end_key):
            logger.warning("%s: its header excludes the images from key %d on.", self._file.path, end_key)
        return end_key

    def _select_image_keys(self, end_key: int) -> None:
        """Reduce the index to the keys from 1 to `end_key` - 1, in order. A contiguous run needs no copy."""
        first_index = int(np.argmax(self._keys == 1))
        selection: slice | np.ndarray = slice(first_index, first_index + end_key - 1)
        if not _is_key_range(self._keys[selection], end_key):
            selection = np.argsort(self._keys)[1:end_key]
        self._keys = self._keys[selection]
        self._offsets = self._offsets[selection]
        if not _is_key_range(self._keys, end_key):
            missing_key = np.setdiff1d(np.arange(1, end_key), self._keys)[0]
            raise self._make_index_error(f"every key from 1 to {end_key - 1}", f"no key {missing_key}")

    def _make_index_error(self, expected: str, received: str) -> DArFaceError:
        return make_input_error(str(self._index_path), expected, received, RESTORE_REMEDY)


def contains_records(folder: PathLike) -> bool:
    """Check whether a directory is a RecordIO set.

    Args:
        folder: The directory.

    Returns:
        Whether it contains `train.rec` or `train.idx`.

    Raises:
        DArFaceError: If it is a `.rec` file, or contains one with another name and no subdirectories.
    """
    path = Path(folder)
    if (path / "train.rec").exists() or (path / "train.idx").exists():
        return True
    if any(entry.is_dir() for entry in path.glob("[!.]*")):
        return False
    record_paths = [path] if path.suffix == ".rec" else sorted(path.glob("*.rec"))
    if not record_paths:
        return False
    is_train_file = record_paths[0].stem == "train"
    remedy = "Pass its directory." if is_train_file else "Rename or link it and its index to those names."
    raise make_input_error(str(folder), "a directory with train.rec and train.idx", record_paths[0].name, remedy)


def open_source(folder: PathLike) -> RecordIO | ImageFolder:
    """Open a training set.

    Args:
        folder: A directory with `train.rec` and `train.idx`, or with one subdirectory per identity.

    Returns:
        The reader for that layout.

    Raises:
        DArFaceError: If the directory has neither layout, or its index is damaged.
    """
    return RecordIO(folder) if contains_records(folder) else ImageFolder(folder)


def _is_increasing(values: np.ndarray) -> bool:
    return bool(np.all(values[1:] > values[:-1]))


def _is_key_range(keys: np.ndarray, end_key: int) -> bool:
    """Return whether `keys` equals `range(1, end_key)`, without allocating that range."""
    return len(keys) == end_key - 1 and keys[0] == 1 and keys[-1] == end_key - 1 and _is_increasing(keys)
