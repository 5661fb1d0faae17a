"""The counts and notes that `darface align` prints at the end of a run."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from darface_plugin.alignment.manifest import NO_FACE_LIST
from darface_plugin.alignment.output import (
    BACKUP_DIRECTORY,
    MULTIPLE_FACES_LIST,
    OutputDirectory,
    SourceRecord,
)
from darface_plugin.alignment.planning import Plan
from darface_plugin.alignment.sources import SourceListing

MAX_PRINTED_FAILURE_COUNT = 10


class Summary(NamedTuple):
    """The outcome for one source.

    Attributes:
        output_count: The number of images in the output directory that come from the source.
        lines: The report for the user.
    """

    output_count: int
    lines: list[str]


def summarize_run(listing: SourceListing, output: OutputDirectory, plan: Plan) -> Summary:
    """Describe the state of `output` for the source `listing`, after `plan` was executed."""
    kept_records = {key: output.records[key] for key in plan.kept_keys}
    records = {
        key.name: record
        for key, record in output.records.items()
        if key.directory == str(listing.directory) and key not in kept_records
    }
    photo_records = [records[file.name] for file in listing.files if not file.is_video]
    video_records = [records[file.name] for file in listing.files if file.is_video]

    # Videos come first, so that many failed photos do not hide a damaged video.
    ordered_records = video_records + photo_records
    failures = [record.failure for record in ordered_records if record.failure]
    lines = [f"{row.source_file!r}: {row.message}" for row in failures[:MAX_PRINTED_FAILURE_COUNT]]
    if failures:
        lines.append(f"Files with no face or with an error: {len(failures):,}. See {output.path / NO_FACE_LIST}.")
    if listing.ignored_names:
        count = len(listing.ignored_names)
        lines.append(f"Ignored files of other types: {count:,}, such as {listing.ignored_names[0]!r}.")
    if plan.outdated_files:
        lines.append(
            "Files that keep their earlier options and output names, because you corrected their faces: "
            f"{len(plan.outdated_files):,}, such as {plan.outdated_files[0].name!r}. A new OUT has no corrections."
        )
    kept_names = [name for record in kept_records.values() for name in record.outputs]
    if kept_count := sum((output.path / name).exists() for name in kept_names):
        lines.append(f"Faces that were kept although their file is gone: {kept_count:,}. --prune deletes them.")
    lines += _describe_other_images(output)
    if photo_records:
        lines += _describe_photos(photo_records, output)
    if video_records:
        lines.append(_describe_videos(video_records))
    return Summary(kept_count + sum(len(record.outputs) for record in ordered_records), lines)


def _describe_photos(records: list[SourceRecord], output: OutputDirectory) -> list[str]:
    lines = []
    aligned_records = [record for record in records if not record.failure]
    crop_count = sum(len(record.outputs) for record in records if record.failure)
    if crop_count:
        lines.append(f"Photos with no face that are kept as centre crops: {crop_count:,}.")
    multiple_count = sum(record.face_count > len(record.outputs) for record in aligned_records)
    if multiple_count:
        lines.append(
            f"Photos with several faces: {multiple_count:,}. Only the largest was aligned. "
            f"See {output.path / MULTIPLE_FACES_LIST}, or pass --all-faces."
        )
    face_count = sum(len(record.outputs) for record in aligned_records)
    lines.append(f"Aligned {face_count:,} faces from {len(aligned_records):,} of {len(records):,} photos.")
    return lines


def _describe_videos(records: list[SourceRecord]) -> str:
    face_count = sum(record.face_count for record in records)
    written_count = sum(len(record.outputs) for record in records)
    track_count = sum(len({Path(name).parent for name in record.outputs}) for record in records)
    video_count = sum(bool(record.outputs) for record in records)
    return (
        f"Found {face_count:,} faces in {video_count:,} of {len(records):,} videos, "
        f"and kept {written_count:,} of them in {track_count:,} tracks."
    )


def _describe_other_images(output: OutputDirectory) -> list[str]:
    """Name the images that a fresh run would not produce, and that were kept because deleting them could lose data."""
    lines = []
    if output.pruned_count:
        lines.append(f"Images that --prune deleted: {output.pruned_count:,}.")
    if output.backup_paths:
        backup_directory = output.path / BACKUP_DIRECTORY
        lines.append(f"Images moved to {backup_directory}: {len(output.backup_paths):,}. --prune deletes them.")
    if corrected_count := sum(not (output.path / name).exists() for name, _ in output.list_outputs()):
        lines.append(f"Faces that you deleted or moved, and that were not written again: {corrected_count:,}.")
    if untracked_names := output.list_unlisted_images()[1]:
        lines.append(
            f"Images in {output.path} that are not in the manifest: {len(untracked_names):,}, such as "
            f"{untracked_names[0]!r}. Delete them if they are obsolete."
        )
    for directory in sorted({key.directory for key in output.records}):
        if not Path(directory).exists():
            lines.append(f"The faces of {directory!r} were kept, although that source no longer exists.")
    return lines
