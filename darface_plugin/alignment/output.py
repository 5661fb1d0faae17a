"""The output directory of `darface align`, whose files change only together with the manifest.

An image is written before its row is appended, and moved away after its row is removed. A listed image that is missing
or changed is therefore a correction by the user, also after an interruption. Only `prune` deletes a face for good.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darface_plugin._utils.files import atomic_write, make_writable_directory, write_json
from darface_plugin._utils.imports import import_opencv
from darface_plugin.alignment import manifest
from darface_plugin.alignment.manifest import MANIFEST_NAME, NO_FACE_LIST, ManifestRow, Status
from darface_plugin.data.folders import BACKUP_DIRECTORY, CONTACT_SHEET, ImageDirectory
from darface_plugin.data.images import MAX_FILE_BYTES, decode_bgr, read_image, write_contact_sheet
from darface_plugin.data.source import hash_file, read_file, sample_indices
from darface_plugin.errors import DArFaceError, make_input_error

cv2 = import_opencv()

MULTIPLE_FACES_LIST = "_multiple_faces.txt"
JOURNAL_NAME = ".obsolete.json"  # The hashes of the images that are being moved to `BACKUP_DIRECTORY`, by path.

SHEET_COLUMN_COUNT = 12
SHEET_ROW_COUNT = 8
_MAX_SAME_IMAGE_DIFFERENCE = 0.5  # A mean in grey levels, which allows for rounding only.
_COPY_BLOCK_BYTES = 2**20


class SourceKey(NamedTuple):
    """Identifies a source file in the manifest. An overwritten video has one key for each content."""

    directory: str
    name: str
    content_hash: str


class ResumePoint(NamedTuple):
    """The frame at which a video continues, and the extent of the results before it."""

    frame_index: int = 0
    output_count: int = 0
    manifest_offset: int = 0


@dataclass
class SourceRecord:
    """A summary of the manifest rows of one source file. Its size does not depend on the number of skipped faces.

    Attributes:
        byte_ranges: The locations of the rows in the manifest, without checkpoint rows.
        outputs: The hash of each output file, by its relative path.
        frame_count: The number of frames up to the last detection.
        is_finished: False for a video that lacks its last row.
        resume_point: The last checkpoint of an unfinished video, or the end of the last detection of a finished one.
    """

    settings: str
    byte_ranges: list[range] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)
    face_count: int = 0
    track_count: int = 0
    frame_count: int = 0
    failure: ManifestRow | None = None
    is_finished: bool = False
    resume_point: ResumePoint = field(default_factory=ResumePoint)
    checkpoint_range: range = range(0)

    def add_row(self, row: ManifestRow, byte_range: range) -> None:
        """Update the summary with the next row of the source file."""
        self.is_finished = row.frame_index is None
        if row.status == Status.CHECKPOINT:
            self.resume_point = ResumePoint(row.frame_index or 0, len(self.outputs), byte_range.stop)
            self.checkpoint_range = byte_range
            return
        if row.frame_index is not None:
            self.frame_count = max(self.frame_count, row.frame_index + 1)
        elif self.frame_count:
            self.resume_point = ResumePoint(self.frame_count, len(self.outputs), byte_range.start)
        if self.byte_ranges and self.byte_ranges[-1].stop == byte_range.start:
            byte_range = range(self.byte_ranges.pop().start, byte_range.stop)
        self.byte_ranges.append(byte_range)
        self.face_count += row.box is not None
        self.track_count = max(self.track_count, row.track or 0)
        if row.output_file:
            self.outputs[row.output_file] = row.output_hash
        if row.status in manifest.FAILURE_STATUSES:
            self.failure = row

    def list_final_outputs(self) -> list[tuple[str, str]]:
        """Return the (path, hash) of the outputs, without those that an unfinished video will write again."""
        return list(self.outputs.items())[: None if self.is_finished else self.resume_point.output_count]

    def truncate(self) -> dict[str, str]:
        """Remove the rows after `resume_point`, and return their outputs."""
        end = self.resume_point.manifest_offset
        self.byte_ranges = [range(part.start, min(part.stop, end)) for part in self.byte_ranges if part.start < end]
        return {name: self.outputs.pop(name) for name in list(self.outputs)[self.resume_point.output_count :]}


class OutputDirectory:
    """Reads and changes a locked output directory. Use `open_output_directory` to create one.

    Attributes:
        records: The summary of each source file in the manifest.
        backup_paths: The files that this run moved to `BACKUP_DIRECTORY`, and did not rebuild.
        pruned_count: The number of images that `prune` deleted.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: dict[SourceKey, SourceRecord] = {}
        self.backup_paths: set[Path] = set()
        self.pruned_count = 0
        self._manifest_path = path / MANIFEST_NAME
        self._backups_by_hash: dict[str, list[Path]] = defaultdict(list)
        self._corrected_hashes: set[str] = set()  # Of the discarded faces that the user deleted, moved or edited.
        if self._manifest_path.exists():
            self._load_records()
        self._face_hashes = {output_hash for _, output_hash in self.list_outputs()}

    def list_outputs(self) -> list[tuple[str, str]]:
        """Return the relative path and the hash of each image that the manifest lists."""
        return [output for record in self.records.values() for output in record.outputs.items()]

    def is_truncated(self, name: str) -> bool:
        """Return whether the output file `name` exists and is empty, as it can be after a power failure."""
        with contextlib.suppress(OSError):
            return (self.path / name).stat().st_size == 0
        return False

    def is_corrected(self, name: str, output_hash: str) -> bool:
        """Return whether the user has deleted, moved or edited the face that was written to `name`."""
        return hash_file(self.path / name) != output_hash and not self.is_truncated(name)

    def list_unlisted_images(self) -> tuple[list[str], list[str]]:
        """Return the paths that the manifest does not list: those of faces that the user moved, and all others."""
        listed_names = {name for name, _ in self.list_outputs()}
        names = [name for name in ImageDirectory(self.path).list_names() if name not in listed_names]
        moved_names = {name for name in names if self._is_recorded_face(name)}
        return sorted(moved_names), [name for name in names if name not in moved_names]

    def discard_results(
        self,
        stale_keys: Iterable[SourceKey],
        resumed_keys: Iterable[SourceKey],
        new_keys: Mapping[SourceKey, SourceKey],
    ) -> None:
        """Remove results from the manifest, and move their uncorrected images to `BACKUP_DIRECTORY`.

        Args:
            stale_keys: The source files that lose all their results.
            resumed_keys: The videos that lose the results after their resume points.
            new_keys: The source files whose results pass to another key.
        """
        discarded_outputs = [self.records.pop(key).outputs for key in stale_keys]
        discarded_outputs += [self.records[key].truncate() for key in resumed_keys]
        journal_path = self.path / JOURNAL_NAME
        obsolete_hashes = json.loads(journal_path.read_bytes()) if journal_path.exists() else {}
        for outputs in discarded_outputs:
            for name, output_hash in outputs.items():
                if self.is_corrected(name, output_hash):
                    self._corrected_hashes.add(output_hash)
                else:
                    obsolete_hashes[name] = output_hash
        self._corrected_hashes -= set(obsolete_hashes.values())  # Identical faces cannot be told apart.
        write_json(obsolete_hashes, journal_path)
        self._rewrite_manifest(new_keys)

        for backup_path in self._list_backups():
            self._backups_by_hash[hash_file(backup_path)].append(backup_path)
        obsolete_outputs = obsolete_hashes.items() - set(self.list_outputs())
        for name in ImageDirectory(self.path).list_names() if obsolete_outputs else []:
            if (name, obsolete_hashes.get(name)) in obsolete_outputs:
                self.back_up_image(name)
        journal_path.unlink()

    def add_results(self, results: list[tuple[ManifestRow, bytes | None]]) -> None:
        """Write the PNG that accompanies a row to its `output_file`, and then append the rows to the manifest."""
        rows = []
        with self._report_write_errors():
            for row, png in results:
                if png and row.output_file:
                    output_hash = hashlib.sha256(png).hexdigest()
                    if output_hash not in self._corrected_hashes:
                        self._write_face(row.output_file, png, output_hash)
                    row = row._replace(output_hash=output_hash)
                rows.append(row)
            with self._manifest_path.open("ab") as file:
                file.write(manifest.encode_rows(rows))

    def back_up_image(self, name: str) -> None:
        """Move the image `name` to `BACKUP_DIRECTORY`. An empty file is deleted."""
        path = self.path / name
        with self._report_write_errors():
            if self.is_truncated(name):
                path.unlink()
            else:
                image_hash = hash_file(path)
                backup_path = _move_to_unused_name(path, self.path / BACKUP_DIRECTORY / name)
                self._backups_by_hash[image_hash].append(backup_path)
                self.backup_paths.add(backup_path)
        self._remove_empty_parents(path)

    def prune(self) -> None:
        """Delete `BACKUP_DIRECTORY`."""
        self.pruned_count = len(self._list_backups())
        self.backup_paths.clear()
        with self._report_write_errors(), contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.path / BACKUP_DIRECTORY)

    def finish(self) -> None:
        """Sort the manifest, and derive the two lists and the contact sheet from it."""
        self._load_records()
        self._rewrite_manifest({})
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

    def _list_backups(self) -> list[Path]:
        directory = self.path / BACKUP_DIRECTORY
        return list(ImageDirectory(directory).iterate_paths()) if directory.is_dir() else []

    def _is_recorded_face(self, name: str) -> bool:
        """Return whether the image `name` has the content of a face that the manifest listed before this run."""
        return bool(self._face_hashes) and hash_file(self.path / name) in self._face_hashes

    def _write_face(self, name: str, png: bytes, output_hash: str) -> None:
        """Write a face without overwriting another image, and delete the backup that it rebuilds."""
        path = self.path / name
        if os.path.lexists(path) and not _is_same_image(path, png):
            if self._is_recorded_face(name):
                _move_to_unused_name(path, path)  # It stays in the directory that the user chose.
            else:
                self.back_up_image(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, sync=False) as file:
            file.write(png)
        if self._backups_by_hash.get(output_hash):
            backup_path = self._backups_by_hash[output_hash].pop()
            backup_path.unlink()
            self.backup_paths.discard(backup_path)
            self._remove_empty_parents(backup_path)

    def _load_records(self) -> None:
        self.records = {}
        key = None
        for row, byte_range in manifest.iterate_manifest(self.path):
            if row is None:
                # The incomplete row may belong to the preceding source file.
                if key is not None and not self.records[key].track_count:
                    self.records[key].is_finished = False
                continue
            key = SourceKey(sys.intern(row.source_directory), row.source_file, row.content_hash)
            if key not in self.records:
                self.records[key] = SourceRecord(sys.intern(row.settings))
            self.records[key].add_row(row, byte_range)

    def _rewrite_manifest(self, new_keys: Mapping[SourceKey, SourceKey]) -> None:
        """Replace the manifest by the rows of `records`, sorted by source file, with `new_keys` for those it names."""
        with atomic_write(self._manifest_path) as new_file:
            new_file.write(manifest.HEADER)
            for key, record in sorted(self.records.items()):
                checkpoint_ranges = [] if record.is_finished else [record.checkpoint_range]
                for byte_range in sorted(record.byte_ranges + checkpoint_ranges, key=lambda item: item.start):
                    new_file.writelines(self._read_rows(byte_range, new_keys.get(key)))
        self._load_records()

    def _read_rows(self, byte_range: range, new_key: SourceKey | None) -> Iterator[bytes]:
        """Yield the manifest's bytes in `byte_range`, with `new_key` in the first columns if it is given."""
        if new_key:
            for row, row_range in manifest.iterate_manifest(self.path, byte_range.start):
                if row is None or row_range.stop > byte_range.stop:
                    return
                yield manifest.encode_rows([ManifestRow._make((*new_key, *row[len(new_key) :]))])
            return
        with self._manifest_path.open("rb") as file:
            file.seek(byte_range.start)
            for offset in byte_range[::_COPY_BLOCK_BYTES]:
                yield file.read(min(_COPY_BLOCK_BYTES, byte_range.stop - offset))

    def _remove_empty_parents(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            for parent in itertools.takewhile(lambda parent: parent != self.path, path.parents):
                parent.rmdir()

    def _write_list(self, name: str, lines: list[str]) -> None:
        with atomic_write(self.path / name) as file:
            file.write("".join(sorted(lines)).encode("utf-8", "surrogateescape"))

    def _write_contact_sheet(self) -> None:
        names = sorted(name for name, _ in self.list_outputs())
        tiles = []
        for index in sample_indices(len(names), SHEET_COLUMN_COUNT * SHEET_ROW_COUNT):
            with contextlib.suppress(DArFaceError):  # The user may have deleted or moved the face.
                tiles.append(read_image(self.path / names[index]))
        rows = [tiles[start : start + SHEET_COLUMN_COUNT] for start in range(0, len(tiles), SHEET_COLUMN_COUNT)]
        if rows:
            write_contact_sheet(self.path / CONTACT_SHEET, rows)
        else:
            (self.path / CONTACT_SHEET).unlink(missing_ok=True)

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


def _move_to_unused_name(path: Path, target: Path) -> Path:
    """Move `path` to `target`, or to `target` with a number before its extension if that exists. Return the path."""
    numbered_targets = (target.with_suffix(f".{number}{target.suffix}") for number in itertools.count(2))
    unused_path = next(item for item in itertools.chain([target], numbered_targets) if not os.path.lexists(item))
    unused_path.parent.mkdir(parents=True, exist_ok=True)
    return path.rename(unused_path)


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
