"""Compares a source with the manifest, to decide what a run keeps, redoes and resumes. It changes nothing."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from darface_plugin._utils.parallel import map_in_threads
from darface_plugin.alignment.manifest import Status
from darface_plugin.alignment.options import AlignmentOptions
from darface_plugin.alignment.output import OutputDirectory, SourceKey, SourceRecord
from darface_plugin.alignment.sources import SourceFile, SourceListing, list_output_keys
from darface_plugin.data.source import hash_file
from darface_plugin.errors import make_input_error

# Increment these when a change to detection or tracking makes earlier results differ from those of a fresh run.
PHOTO_ALGORITHM_VERSION = 1
VIDEO_ALGORITHM_VERSION = 2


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
