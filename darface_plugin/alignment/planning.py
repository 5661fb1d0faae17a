"""Compares a source with the manifest, to decide what a run deletes, redoes and resumes. It changes nothing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from darface_plugin._utils.parallel import map_in_threads
from darface_plugin.alignment.manifest import Status
from darface_plugin.alignment.options import AlignmentOptions
from darface_plugin.alignment.output import OutputDirectory, ResumePoint, SourceKey, SourceRecord
from darface_plugin.alignment.sources import SourceFile, SourceListing, hash_file, list_output_keys
from darface_plugin.errors import DArFaceError, make_input_error

# Increment this when a change to detection or tracking makes earlier results differ from those of a fresh run.
ALGORITHM_VERSION = 1


class Plan(NamedTuple):
    """The work of one run.

    Attributes:
        pending_files: The files to process.
        stale_keys: The source files whose results are to be deleted.
        resume_points: The checkpoint of each pending video that keeps its earlier results.
    """

    pending_files: list[SourceFile]
    stale_keys: set[SourceKey]
    resume_points: dict[SourceKey, ResumePoint]


def format_settings(file: SourceFile, options: AlignmentOptions, detector_hash: str) -> str:
    """Return the manifest's `settings` for `file`: everything but its content and `keep_all` that shapes its faces."""
    selection = f"frames_per_track={options.frames_per_track}" if file.is_video else f"all_faces={options.all_faces:d}"
    size = options.detection_size or "auto"
    return f"version={ALGORITHM_VERSION} detector={detector_hash[:12]} size={size} {selection}"


def make_plan(listing: SourceListing, output: OutputDirectory, options: AlignmentOptions, detector_hash: str) -> Plan:
    """Plan a run whose result equals that of a fresh one. Raises DArFaceError for a clash with another source."""
    directory = str(listing.directory)
    files_by_key = {SourceKey(directory, file.name): file for file in listing.files}
    plan = Plan(pending_files=[], stale_keys=set(_find_moved_files(listing, output)), resume_points={})
    if not listing.is_single_file:
        plan.stale_keys.update(key for key in output.records if key.directory == directory and key not in files_by_key)

    recorded_keys = [key for key in files_by_key if key in output.records]
    content_hashes = dict(zip(recorded_keys, map_in_threads(_hash_source_file, recorded_keys)))
    for key, file in files_by_key.items():
        record = output.records.get(key)
        if record is None:
            plan.pending_files.append(file)
            continue
        has_same_settings = record.settings == format_settings(file, options, detector_hash)
        is_reusable = has_same_settings and content_hashes[key] == record.content_hash != ""
        is_reusable = is_reusable and _has_valid_outputs(file, record, output, options)
        if is_reusable and record.is_finished:
            continue
        plan.pending_files.append(file)
        if is_reusable and record.resume_point:
            plan.resume_points[key] = record.resume_point
        else:
            plan.stale_keys.add(key)
    _check_name_clashes(plan, listing, output, options)
    return plan


def _has_valid_outputs(
    file: SourceFile, record: SourceRecord, output: OutputDirectory, options: AlignmentOptions
) -> bool:
    """Return whether the recorded outputs exist, and have the names that a fresh run would give them."""
    has_no_face = record.failure is not None and record.failure.status == Status.NO_FACE
    if has_no_face and not file.is_video and bool(record.outputs) != options.keep_all:
        return False
    names = list(record.outputs)
    if record.resume_point and not record.is_finished:
        names = names[: record.resume_point.output_count]
    if any(file.output_key not in list_output_keys(name, options.all_faces) for name in names):
        return False
    return all(output.has_output(name) for name in names)


def _find_moved_files(listing: SourceListing, output: OutputDirectory) -> Iterator[SourceKey]:
    """Yield each recorded file that no longer exists, and that this source has under the same name and hash."""
    directory = str(listing.directory)
    names = {file.name for file in listing.files}
    for key, record in output.records.items():
        may_be_moved = key.directory != directory and key.name in names and not os.path.exists(Path(*key))
        if may_be_moved and _hash_source_file(SourceKey(directory, key.name)) == record.content_hash:
            yield key


def _check_name_clashes(plan: Plan, listing: SourceListing, output: OutputDirectory, options: AlignmentOptions) -> None:
    """Refuse a pending file whose output names, in any letter case, belong to a file of another source."""
    own_keys = {SourceKey(str(listing.directory), file.name) for file in listing.files}
    pending_by_output_key = {file.output_key.lower(): file for file in plan.pending_files}
    for key in sorted(output.records.keys() - plan.stale_keys - own_keys):
        for name in output.records[key].outputs:
            for output_key in list_output_keys(name.lower(), options.all_faces):
                if file := pending_by_output_key.get(output_key):
                    received = f"a name clash at {file.output_stem} with the faces of {Path(*key)}"
                    remedy = "Rename one of the files, or choose another OUT. Nothing was changed."
                    subject = str(listing.directory / file.name)
                    raise make_input_error(subject, "an unused output name", received, remedy)


def _hash_source_file(key: SourceKey) -> str:
    """Return the file's content hash, or "" if it is unreadable."""
    with contextlib.suppress(DArFaceError):
        return hash_file(Path(*key))
    return ""
