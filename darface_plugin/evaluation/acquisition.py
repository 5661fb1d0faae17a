"""Failures to acquire: source files for which `darface align` wrote no face."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from darface_plugin.alignment.manifest import (
    FAILURE_STATUSES,
    MANIFEST_NAME,
    NO_FACE_LIST,
    has_manifest_header,
    iterate_manifest,
)


def find_alignment_root(directory: Path) -> Path | None:
    """Return the resolved output directory of `darface align` that is or contains `directory`, or None.

    A parent directory counts only if it records a file below `directory`. Any other manifest there is unrelated.
    """
    directory = directory.resolve()
    for root in (directory, *directory.parents):
        has_records = (root / MANIFEST_NAME).is_file() or (root / NO_FACE_LIST).is_file()
        if has_records and (root == directory or _records_file_below(root, directory)):
            return root
    return None


def _records_file_below(root: Path, directory: Path) -> bool:
    if not (root / MANIFEST_NAME).is_file():
        names: Iterable[str] = _read_listed_failures(root)
    elif has_manifest_header(root):
        names = (row.output_file or row.source_file for row, _ in iterate_manifest(root) if row)
    else:
        return False
    return any((root / name).is_relative_to(directory) for name in names)


def find_acquisition_failures(directory: Path) -> list[Path]:
    """Return the source files that are missing from `directory` because alignment failed, relative to `directory`.

    A photo that `--keep-all` wrote as its centre crop is not missing. A directory that `darface align` did not write
    has no known failures.
    """
    root = find_alignment_root(directory)
    if root is None:
        return []
    source_names = _read_manifest_failures(root) if (root / MANIFEST_NAME).is_file() else _read_listed_failures(root)
    directory = directory.resolve()
    paths = [root / name for name in sorted(source_names)]
    return [path.relative_to(directory) for path in paths if directory in path.parents]


def _read_manifest_failures(root: Path) -> list[str]:
    """Return the source files that have a failure and no output in the manifest."""
    failed_sources = set()
    written_sources = set()
    for row, _ in iterate_manifest(root):
        if row is None:
            continue
        source = (row.source_directory, row.source_file)
        if row.output_file:
            written_sources.add(source)
        elif row.status in FAILURE_STATUSES:
            failed_sources.add(source)
    return [source_file for _, source_file in failed_sources - written_sources]


def _read_listed_failures(root: Path) -> list[str]:
    """Return the photos in the failure list that have no output. Version 0.2.0 wrote this list but no manifest."""
    source_names = []
    for line in (root / NO_FACE_LIST).read_text("utf-8-sig", "surrogateescape").splitlines():
        name, separator, _ = line.rpartition("\t")
        if separator and not (root / name).with_suffix(".png").exists() and not (root / f"{name}.png").exists():
            source_names.append(name)
    return source_names
