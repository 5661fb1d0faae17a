"""The output directory of `darface align`, whose files change only together with the manifest.

A row is appended before its image is written, and removed after its image is deleted. After an interruption the
manifest therefore lists every file that was written, and a missing image shows that its source file is unfinished.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darface_plugin._utils.files import atomic_write, make_writable_directory
from darface_plugin._utils.imports import import_opencv
from darface_plugin.alignment import manifest
from darface_plugin.alignment.manifest import MANIFEST_NAME, NO_FACE_LIST, ManifestRow, Status
from darface_plugin.alignment.sources import hash_file
from darface_plugin.data.folders import CONTACT_SHEET, ImageDirectory
from darface_plugin.data.images import FACE_SIZE, MAX_FILE_BYTES, decode_bgr
from darface_plugin.data.source import read_file, sample_indices
from darface_plugin.errors import DArFaceError, make_input_error

cv2 = import_opencv()

MULTIPLE_FACES_LIST = "_multiple_faces.txt"
BACKUP_DIRECTORY = ".replaced"  # Hidden, so that no command reads faces from it.

SHEET_COLUMN_COUNT = 12
SHEET_ROW_COUNT = 8
_MAX_SAME_IMAGE_DIFFERENCE = 0.5  # A mean in grey levels, which allows for rounding only.
_COPY_BLOCK_BYTES = 2**20


class SourceKey(NamedTuple):
    """Identifies a source file in the manifest."""

    directory: str
    name: str


class ResumePoint(NamedTuple):
    """A checkpoint of an unfinished video: the next frame and track, and the extent of the results before them."""

    frame_index: int = 0
    track_number: int = 1
    output_count: int = 0
    manifest_offset: int = 0


@dataclass
class SourceRecord:
    """A summary of the manifest rows of one source file. Its size does not depend on the number of skipped faces.

    Attributes:
        byte_ranges: The locations of the rows in the manifest, without checkpoint rows.
        outputs: The hash of each output file, by its relative path.
        is_finished: False for a video that lacks its last row.
    """

    content_hash: str
    settings: str
    byte_ranges: list[range] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)
    face_count: int = 0
    track_count: int = 0
    failure: ManifestRow | None = None
    is_finished: bool = False
    resume_point: ResumePoint | None = None
    checkpoint_range: range = range(0)

    def add_row(self, row: ManifestRow, byte_range: range) -> None:
        """Update the summary with the next row of the source file."""
        self.is_finished = row.frame_index is None
        if row.status == Status.CHECKPOINT:
            track_number = self.track_count + 1
            self.resume_point = ResumePoint(row.frame_index or 0, track_number, len(self.outputs), byte_range.stop)
            self.checkpoint_range = byte_range
            return
        if self.byte_ranges and self.byte_ranges[-1].stop == byte_range.start:
            byte_range = range(self.byte_ranges.pop().start, byte_range.stop)
        self.byte_ranges.append(byte_range)
        self.face_count += row.box is not None
        self.track_count = max(self.track_count, row.track or 0)
        if row.output_file:
            self.outputs[row.output_file] = row.output_hash
        if row.status in manifest.FAILURE_STATUSES:
            self.failure = row


class OutputDirectory:
    """Reads and changes a locked output directory. Use `open_output_directory` to create one.

    Attributes:
        records: The summary of each source file in the manifest.
        backup_paths: The files that this run moved to `BACKUP_DIRECTORY`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: dict[SourceKey, SourceRecord] = {}
        self.backup_paths: list[Path] = []
        self._manifest_path = path / MANIFEST_NAME
        if self._manifest_path.exists():
            self._load_records()

    def has_output(self, name: str) -> bool:
        """Return whether the output file `name` exists and is not empty, as it can be after a power failure."""
        try:
            return (self.path / name).stat().st_size > 0
        except OSError:
            return False

    def list_untracked_images(self) -> list[str]:
        """Return the relative paths of the images that the manifest does not list."""
        tracked_names = {name for record in self.records.values() for name in record.outputs}
        names = (path.relative_to(self.path).as_posix() for path in ImageDirectory(self.path).iterate_paths())
        return [name for name in names if name not in tracked_names]

    def discard_results(self, stale_keys: Iterable[SourceKey], resumed_keys: Iterable[SourceKey]) -> None:
        """Delete all results of the files `stale_keys`, and those of `resumed_keys` after their resume points."""
        for key in stale_keys:
            self._delete_outputs(self.records.pop(key).outputs.items())
        for key in resumed_keys:
            record = self.records[key]
            assert record.resume_point is not None
            self._delete_outputs(itertools.islice(record.outputs.items(), record.resume_point.output_count, None))
            end = record.resume_point.manifest_offset
            record.byte_ranges = [byte_range for byte_range in record.byte_ranges if byte_range.stop <= end]
        self._rewrite_manifest()
        self._load_records()

    def add_results(self, results: list[tuple[ManifestRow, bytes | None]]) -> None:
        """Append rows to the manifest, and then write the PNG that accompanies a row to its `output_file`."""
        rows = []
        for row, png in results:
            rows.append(row._replace(output_hash=hashlib.sha256(png).hexdigest()) if png else row)
        with self._report_write_errors():
            with self._manifest_path.open("ab") as file:
                file.write(manifest.encode_rows(rows))
            for row, png in results:
                if png and row.output_file:
                    path = self.path / row.output_file
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with atomic_write(path, sync=False) as file:
                        file.write(png)

    def back_up_image(self, name: str, replacement_png: bytes | None = None) -> None:
        """Move the untracked image `name` to `BACKUP_DIRECTORY`, unless `replacement_png` shows the same face."""
        path = self.path / name
        if not os.path.lexists(path) or (replacement_png and _is_same_image(path, replacement_png)):
            return
        backup_path = self.path / BACKUP_DIRECTORY / name
        for number in itertools.count(2):
            if not os.path.lexists(backup_path):
                break
            backup_path = backup_path.with_name(f"{path.stem}.{number}{path.suffix}")
        with self._report_write_errors():
            backup_path.parent.mkdir(parents=True, exist_ok=True)
            path.rename(backup_path)
        self.backup_paths.append(backup_path)
        self._remove_empty_parents(path)

    def finish(self) -> None:
        """Sort the manifest, and derive the two lists and the contact sheet from it."""
        self._load_records()
        self._rewrite_manifest()
        self._load_records()
        failures = []
        face_counts = []
        for key, record in self.records.items():
            if record.failure:
                failures.append(f"{key.name}\t{record.failure.message}\n")
            elif not record.track_count and record.face_count > len(record.outputs):
                face_counts.append(f"{key.name}\t{record.face_count}\n")
        self._write_list(NO_FACE_LIST, failures)
        if face_counts:
            self._write_list(MULTIPLE_FACES_LIST, face_counts)
        else:
            (self.path / MULTIPLE_FACES_LIST).unlink(missing_ok=True)
        self._write_contact_sheet()

    def _load_records(self) -> None:
        self.records = {}
        key = None
        for row, byte_range in manifest.iterate_manifest(self.path):
            if row is None:
                # The incomplete row may belong to the preceding source file.
                if key is not None and not self.records[key].track_count:
                    self.records[key].is_finished = False
                continue
            key = SourceKey(sys.intern(row.source_directory), row.source_file)
            if key not in self.records:
                self.records[key] = SourceRecord(row.content_hash, sys.intern(row.settings))
            self.records[key].add_row(row, byte_range)

    def _rewrite_manifest(self) -> None:
        """Replace the manifest by the rows of `records`, sorted by source file. This invalidates their byte ranges."""
        with atomic_write(self._manifest_path) as new_file:
            new_file.write(manifest.HEADER)
            if not self.records:
                return
            with self._manifest_path.open("rb") as old_file:
                for _, record in sorted(self.records.items()):
                    checkpoint_ranges = [] if record.is_finished else [record.checkpoint_range]
                    for byte_range in sorted(record.byte_ranges + checkpoint_ranges, key=lambda item: item.start):
                        old_file.seek(byte_range.start)
                        for offset in byte_range[::_COPY_BLOCK_BYTES]:
                            new_file.write(old_file.read(min(_COPY_BLOCK_BYTES, byte_range.stop - offset)))

    def _delete_outputs(self, outputs: Iterable[tuple[str, str]]) -> None:
        """Delete each (relative path, hash) output, unless its content is no longer what was written."""
        for name, output_hash in outputs:
            path = self.path / name
            if not path.is_symlink() and (not self.has_output(name) or hash_file(path) == output_hash):
                with self._report_write_errors():
                    path.unlink(missing_ok=True)
                self._remove_empty_parents(path)

    def _remove_empty_parents(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            for parent in itertools.takewhile(lambda parent: parent != self.path, path.parents):
                parent.rmdir()

    def _write_list(self, name: str, lines: list[str]) -> None:
        with atomic_write(self.path / name) as file:
            file.write("".join(sorted(lines)).encode("utf-8", "surrogateescape"))

    def _write_contact_sheet(self) -> None:
        names = sorted(name for record in self.records.values() for name in record.outputs)
        tiles = []
        for index in sample_indices(len(names), SHEET_COLUMN_COUNT * SHEET_ROW_COUNT):
            with contextlib.suppress(DArFaceError):  # The user may have deleted a face of another source.
                image = decode_bgr(read_file(self.path / names[index], MAX_FILE_BYTES), "")
                tiles.append(cv2.resize(image, (FACE_SIZE, FACE_SIZE)))
        if not tiles:
            (self.path / CONTACT_SHEET).unlink(missing_ok=True)
            return
        column_count = min(SHEET_COLUMN_COUNT, len(tiles))
        tiles += [np.full_like(tiles[0], 255)] * (-len(tiles) % column_count)
        rows = [np.hstack(tiles[start : start + column_count]) for start in range(0, len(tiles), column_count)]
        with atomic_write(self.path / CONTACT_SHEET) as file:
            file.write(cv2.imencode(".jpg", np.vstack(rows))[1].tobytes())

    @contextlib.contextmanager
    def _report_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Check the permissions and the free space, and run the command again to resume."
            subject = str(error.filename or self.path)
            raise make_input_error(subject, "a writable path", repr(error.strerror), remedy) from None


def check_output_directory(path: Path, source: Path) -> None:
    """Refuse an output directory that overlaps `source`, or that holds images and was not created by this command."""
    if source.resolve().is_relative_to(path.resolve()) or path.resolve().is_relative_to(source.resolve()):
        raise make_input_error("OUT", f"a directory outside {source}", path, "Choose one next to it.")
    has_marker = (path / MANIFEST_NAME).exists() or (path / NO_FACE_LIST).exists()
    if path.is_dir() and not has_marker and any(ImageDirectory(path).iterate_paths()):
        expected = "a new directory, or an output directory of `darface align`"
        raise make_input_error("OUT", expected, f"{path}, which contains other images", "Choose another one.")


@contextlib.contextmanager
def open_output_directory(path: Path) -> Iterator[OutputDirectory]:
    """Create `path` if necessary, and lock it against a concurrent run where the file system supports locks."""
    make_writable_directory(path)
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                received = f"{path}, which another `darface align` is writing"
                raise make_input_error("OUT", "an unused directory", received, "Wait until it has finished.") from None
            except OSError:
                pass  # Some network file systems cannot lock a directory.
        yield OutputDirectory(path)


def encode_png(bgr: np.ndarray) -> bytes:
    """Encode an aligned face for `OutputDirectory.add_results`."""
    return cv2.imencode(".png", bgr)[1].tobytes()


def _is_same_image(path: Path, png: bytes) -> bool:
    """Return whether the regular file `path` shows the image `png`, apart from rounding."""
    try:
        existing = decode_bgr(read_file(path, MAX_FILE_BYTES), "")
    except DArFaceError:
        return False
    new = decode_bgr(png, "")
    if path.is_symlink() or existing.shape != new.shape:
        return False
    return float(cv2.absdiff(existing, new).mean()) < _MAX_SAME_IMAGE_DIFFERENCE
