"""Lists a source, and compares it with the manifest to decide what a run keeps and redoes. It changes nothing."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from darface_plugin._utils.parallel import map_in_threads
from darface_plugin.alignment import AlignmentOptions
from darface_plugin.alignment.manifest import Status
from darface_plugin.alignment.output import OutputDirectory, SourceKey, SourceRecord
from darface_plugin.alignment.video import VIDEO_EXTENSIONS
from darface_plugin.data.folders import IMAGE_EXTENSIONS, ImageDirectory
from darface_plugin.data.source import hash_file
from darface_plugin.errors import make_input_error

_TRACK_FRAME_SUFFIX = re.compile(r"/track_\d+/frame_\d+\.png$")
_FACE_NUMBER_SUFFIX = re.compile(r"_face\d+\.png$")

# Increment these when a change to detection or tracking makes earlier results differ from those of a fresh run.
PHOTO_ALGORITHM_VERSION = 1
VIDEO_ALGORITHM_VERSION = 2


class SourceFile(NamedTuple):
    """One input file.

    Attributes:
        name: The path relative to the source directory, in POSIX form.
        output_stem: The start of the paths of its output files, relative to the output directory.
    """

    name: str
    output_stem: str

    @property
    def is_video(self) -> bool:
        """Whether the extension is that of a video."""
        return self.name.lower().endswith(VIDEO_EXTENSIONS)

    @property
    def output_key(self) -> str:
        """A key that no other file of the source shares. `list_output_keys` derives it from an output path."""
        return f"{self.output_stem}/" if self.is_video else self.output_stem

    def make_photo_output_name(self, face_number: int | None) -> str:
        """Return the output path of a photo's only face, or of its face `face_number` if all faces are written."""
        return f"{self.output_stem}.png" if face_number is None else f"{self.output_stem}_face{face_number:02}.png"

    def make_frame_output_name(self, track: int, frame_index: int) -> str:
        """Return the output path of one face of a video."""
        return f"{self.output_stem}/track_{track:04}/frame_{frame_index:06}.png"


class SourceListing(NamedTuple):
    """The content of a source directory, or a single file.

    Attributes:
        directory: The absolute path of the directory, or of the parent of a single file.
        files: The photos and videos, and the images in unsupported formats, sorted by name.
        ignored_names: The files of other types.
        is_single_file: Whether the source is one file, in which case its siblings are not part of it.
    """

    directory: Path
    files: list[SourceFile]
    ignored_names: list[str]
    is_single_file: bool


def list_source(source: Path) -> SourceListing:
    """List a directory recursively, or wrap one file. Raises DArFaceError if no photo or video is readable."""
    if source.is_file():
        listing = SourceListing(source.parent.resolve(), _assign_output_stems([source.name]), [], is_single_file=True)
    else:
        media = ImageDirectory(source, IMAGE_EXTENSIONS + VIDEO_EXTENSIONS)
        names = media.list_names()
        if not names:
            media.check_formats(0)
        unsupported_names = [Path(path).relative_to(source).as_posix() for path in media.unsupported_paths]
        ignored_names = [Path(path).relative_to(source).as_posix() for path in media.ignored_paths]
        files = _assign_output_stems(names) + [SourceFile(name, name) for name in unsupported_names]
        listing = SourceListing(source.resolve(), sorted(files), ignored_names, is_single_file=False)
    supported_names = (file.name for file in listing.files if is_supported(file.name))
    if not any(os.access(listing.directory / name, os.R_OK) for name in supported_names):
        remedy = "Check the path, the file extensions, and that the drive is mounted. Nothing was changed."
        raise make_input_error(str(source), "readable photos or videos", "none", remedy)
    return listing


def is_supported(name: str) -> bool:
    """Return whether the file `name` has the extension of a photo or video that can be decoded."""
    return name.lower().endswith(IMAGE_EXTENSIONS + VIDEO_EXTENSIONS)


def list_output_keys(output_name: str, all_faces: bool) -> list[str]:
    """Return the `SourceFile.output_key` of each kind of source file that could write `output_name`."""
    photo_suffix = _FACE_NUMBER_SUFFIX.search(output_name) if all_faces else re.search(r"\.png$", output_name)
    frame_suffix = _TRACK_FRAME_SUFFIX.search(output_name)
    keys = [output_name[: photo_suffix.start()]] if photo_suffix else []
    if frame_suffix:
        keys.append(output_name[: frame_suffix.start()] + "/")
    return keys


def _assign_output_stems(names: list[str]) -> list[SourceFile]:
    """Drop each name's extension, unless two files would then share outputs on a case-insensitive file system."""
    files = [SourceFile(name, name.rpartition(".")[0] or name) for name in names]
    parents = {parent for name in names for parent in PurePosixPath(name).parents}
    directory_keys = {f"{parent}/".lower() for parent in parents}
    while True:
        key_counts = Counter(file.output_key.lower() for file in files)
        key_counts.update(directory_keys)
        resolved_files = [
            SourceFile(file.name, file.name) if key_counts[file.output_key.lower()] > 1 else file for file in files
        ]
        if resolved_files == files:
            return files
        files = resolved_files


def format_settings(file: SourceFile, options: AlignmentOptions, detector_hash: str) -> str:
    """Return the manifest's `settings` for `file`: everything but its content and `keep_all` that shapes its faces."""
    detection = f"detector={detector_hash[:12]} size={options.detection_size or 'auto'}"
    if not file.is_video:
        return f"version={PHOTO_ALGORITHM_VERSION} {detection} all_faces={options.all_faces:d}"
    aspect_ratio = f" aspect_ratio={options.aspect_ratio:.4f}" if options.aspect_ratio else ""
    return f"version={VIDEO_ALGORITHM_VERSION} {detection} frames_per_track={options.frames_per_track}{aspect_ratio}"


class Plan:
    """The work of one run. A file is not redone if the user has corrected its faces, and tracks outlive their video.

    Args:
        is_same_recording: Returns whether a video has the frames that a record of other content was made from.

    Attributes:
        content_hashes: The SHA-256 of the files that had to be compared, by name.
        pending_files: The files to process, each with the record that it continues, or None.
        stale_keys: The records to discard.
        resumed_keys: The records that `pending_files` continue.
        new_keys: The current key of each kept record whose file was renamed, moved or extended.
        kept_keys: The records that stay although their file is gone.
        outdated_files: The corrected files whose faces keep other settings or names than a fresh run would give.

    Raises:
        DArFaceError: If an output name clashes with another source.
    """

    def __init__(
        self,
        listing: SourceListing,
        output: OutputDirectory,
        options: AlignmentOptions,
        detector_hash: str,
        is_same_recording: Callable[[SourceFile, SourceRecord], bool],
    ) -> None:
        self._directory = str(listing.directory)
        self._files = {file.name: file for file in listing.files}
        self._is_single_file = listing.is_single_file
        self._output = output
        self._options = options
        self.content_hashes: dict[str, str] = {}
        self.pending_files: dict[SourceFile, SourceRecord | None] = {}
        self.stale_keys: set[SourceKey] = set()
        self.resumed_keys: list[SourceKey] = []
        self.new_keys: dict[SourceKey, SourceKey] = {}
        self.kept_keys: list[SourceKey] = []
        self.outdated_files: list[SourceFile] = []

        keys_by_name = self._match_records(is_same_recording)
        for file in listing.files:
            if file.name in keys_by_name:
                self._plan_recorded_file(file, keys_by_name[file.name], format_settings(file, options, detector_hash))
            else:
                self.pending_files[file] = None
        self._check_name_clashes()

    def _match_records(self, is_same_recording: Callable[[SourceFile, SourceRecord], bool]) -> dict[str, SourceKey]:
        """Return the key of each file's record, by the file's name, and decide on the records that have no file."""
        records = self._output.records
        self._hash_files({key.name for key in records if key.directory == self._directory})
        keys_by_name = {}
        orphan_keys = []
        for key in records:
            if key.directory == self._directory and self.content_hashes.get(key.name) == key.content_hash != "":
                keys_by_name[key.name] = key
            elif self._is_in_source(key) or not os.path.exists(Path(key.directory, key.name)):
                orphan_keys.append(key)
        if any(key.content_hash for key in orphan_keys):
            self._hash_files(set(self._files))
        names_by_hash = defaultdict(list)
        for name, content_hash in self.content_hashes.items():
            if content_hash and name not in keys_by_name:
                names_by_hash[content_hash].append(name)

        for key in orphan_keys:
            # A file of another directory may only be unmounted, so it must have the same name too.
            names = [name for name in names_by_hash[key.content_hash] if name not in keys_by_name]
            if key.name in names or (names and key.directory == self._directory):
                keys_by_name[key.name if key.name in names else names[0]] = key
        for key in sorted(set(orphan_keys) - set(keys_by_name.values())):
            if not self._is_in_source(key):
                continue
            record = records[key]
            is_overwritten = bool(self.content_hashes.get(key.name))
            may_have_grown = record.track_count and is_overwritten and key.name not in keys_by_name
            is_unreadable = key.name in self._files and not is_overwritten
            is_kept = bool(record.outputs) if record.track_count else not is_overwritten and self._is_corrected(record)
            if may_have_grown and is_same_recording(self._files[key.name], record):
                keys_by_name[key.name] = key
            elif is_kept and (is_unreadable or not self._options.prune):
                self.kept_keys.append(key)
            else:
                self.stale_keys.add(key)
        return keys_by_name

    def _plan_recorded_file(self, file: SourceFile, key: SourceKey, settings: str) -> None:
        """Decide whether the record `key` of `file` is kept, continued or redone."""
        record = self._output.records[key]
        new_key = SourceKey(self._directory, file.name, self.content_hashes[file.name])
        is_current = record.settings == settings and self._has_expected_outputs(file, record)
        is_complete = record.is_finished and key.content_hash == new_key.content_hash
        is_reusable = is_current and key.content_hash == new_key.content_hash
        can_continue = is_complete or record.resume_point.frame_index > 0
        if not can_continue or not (is_reusable or self._is_corrected(record)):
            self.stale_keys.add(key)
            self.pending_files[file] = None
            return
        if key != new_key:
            self.new_keys[key] = new_key
        if not is_current:
            self.outdated_files.append(file)
        if not is_complete:
            self.resumed_keys.append(key)
            self.pending_files[file] = record

    def _has_expected_outputs(self, file: SourceFile, record: SourceRecord) -> bool:
        """Return whether the recorded outputs have the names that a fresh run would give them, and none is empty."""
        has_no_face = record.failure is not None and record.failure.status == Status.NO_FACE
        if has_no_face and not file.is_video and bool(record.outputs) != self._options.keep_all:
            return False
        return all(
            file.output_key in list_output_keys(name, self._options.all_faces) and not self._output.is_truncated(name)
            for name, _ in record.list_final_outputs()
        )

    def _check_name_clashes(self) -> None:
        """Refuse a pending file whose output names, in any letter case, belong to a file of another source."""
        pending_by_output_key = {file.output_key.lower(): file for file in self.pending_files}
        for key in sorted(self._output.records.keys() - self.stale_keys - self.new_keys.keys()):
            record = self._output.records[key]
            path = Path(key.directory, key.name)
            if self._is_in_source(key) or (record.track_count and not os.path.exists(path)):
                continue  # New tracks are numbered after those of a video that is gone.
            for name in record.outputs:
                for output_key in list_output_keys(name.lower(), self._options.all_faces):
                    if file := pending_by_output_key.get(output_key):
                        received = f"a name clash at {file.output_stem} with the faces of {path}"
                        remedy = "Rename one of the files, or choose another OUT. Nothing was changed."
                        subject = os.path.join(self._directory, file.name)
                        raise make_input_error(subject, "an unused output name", received, remedy)

    def _hash_files(self, names: set[str]) -> None:
        """Add those of `names` that are in the source to `content_hashes`."""
        new_names = sorted((names & self._files.keys()) - self.content_hashes.keys())
        paths = (os.path.join(self._directory, name) for name in new_names)
        self.content_hashes.update(zip(new_names, map_in_threads(hash_file, paths)))

    def _is_in_source(self, key: SourceKey) -> bool:
        return key.directory == self._directory and (key.name in self._files or not self._is_single_file)

    def _is_corrected(self, record: SourceRecord) -> bool:
        return any(self._output.is_corrected(*output) for output in record.list_final_outputs())
