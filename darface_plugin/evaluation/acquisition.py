"""What became of the sources of `darface align`: the files with no face, and the faces that the user has moved."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from darface_plugin.alignment.manifest import (
    FAILURE_STATUSES,
    MANIFEST_NAME,
    NO_FACE_LIST,
    has_manifest_header,
    iterate_manifest,
)
from darface_plugin.data.folders import ImageDirectory
from darface_plugin.data.source import hash_file


def find_alignment_root(directory: Path) -> Path | None:
    """Return the resolved output directory of `darface align` that is or contains `directory`, or None.

    A parent directory counts only if it records a file below `directory`, or its first image, which the user moved
    there. Any other manifest is unrelated.
    """
    directory = directory.resolve()
    for root in (directory, *directory.parents):
        has_records = (root / MANIFEST_NAME).is_file() or (root / NO_FACE_LIST).is_file()
        if has_records and (root == directory or _records_file_below(root, directory)):
            return root
    return None


def _records_file_below(root: Path, directory: Path) -> bool:
    if not (root / MANIFEST_NAME).is_file():
        return any((root / name).is_relative_to(directory) for name in _read_listed_failures(root))
    if not has_manifest_header(root) or not directory.is_dir():
        return False
    prefix = f"{directory.relative_to(root).as_posix()}/"
    first_hash = next(map(hash_file, ImageDirectory(directory).iterate_paths()), "") or None
    rows = (row for row, _ in iterate_manifest(root) if row)
    return any((row.output_file or row.source_file).startswith(prefix) or row.output_hash == first_hash for row in rows)


def locate_faces(root: Path, directory: Path, faces: Sequence[tuple[str, str]]) -> list[str | None]:
    """Find where the user has left the faces of a manifest. A moved face is recognised by its hash.

    Args:
        root: The output directory of `darface align`.
        directory: `root` or a subdirectory, below which to search.
        faces: The `output_file` and `output_hash` of each face.

    Returns:
        The current path of each face relative to `root`, or None if it is absent. An edited face keeps its path.
    """
    indices = {face: index for index, face in enumerate(faces)}
    locations: list[str | None] = [None] * len(faces)
    other_names = defaultdict(list)
    directory_parts = directory.relative_to(root).parts
    for relative_name in ImageDirectory(directory).list_names():
        name = "/".join((*directory_parts, relative_name))
        image_hash = hash_file(f"{root}/{name}")
        if (name, image_hash) in indices:
            index = indices[name, image_hash]
            locations[index] = faces[index][0]
        else:
            other_names[image_hash].append(name)
    for index, (name, output_hash) in enumerate(faces):
        if locations[index] is None and other_names.get(output_hash):
            # A face outside `directory` that is still in its place has only been copied.
            is_copied = hash_file(root / name) == output_hash
            locations[index] = None if is_copied else other_names[output_hash].pop(0)
    edited_names = {name for names in other_names.values() for name in names}
    return [location or (name if name in edited_names else None) for location, (name, _) in zip(locations, faces)]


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
    """Return the source files that have a failure and no output in the manifest.

    A failure follows the faces of its directory, if the user has renamed or deleted that directory.
    """
    failed_sources = set()
    faces_by_source = defaultdict(list)
    for row, _ in iterate_manifest(root):
        if row is None:
            continue
        source = (row.source_directory, row.content_hash, row.source_file)
        if row.output_file:
            faces_by_source[source].append((row.output_file, row.output_hash))
        elif row.status in FAILURE_STATUSES:
            failed_sources.add(source)
    failed_names = [name for _, _, name in failed_sources - faces_by_source.keys()]

    faces_by_directory: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for (_, _, name), faces in faces_by_source.items():
        faces_by_directory[posixpath.dirname(name)] += faces
    missing_directories = {name for name in map(posixpath.dirname, failed_names) if not (root / name).is_dir()}
    removed_directories = sorted(missing_directories & faces_by_directory.keys())
    if not removed_directories:
        return failed_names
    faces = [face for name in removed_directories for face in faces_by_directory[name]]
    locations = dict(zip(faces, locate_faces(root, root, faces)))
    new_directories = {
        name: _find_new_directory(name, faces_by_directory[name], locations) for name in removed_directories
    }
    names = []
    for directory, file_name in map(posixpath.split, failed_names):
        new_directory = new_directories.get(directory, directory)
        if new_directory is not None:
            names.append(posixpath.join(new_directory, file_name))
    return names


def _find_new_directory(
    directory: str, faces: Iterable[tuple[str, str]], locations: dict[tuple[str, str], str | None]
) -> str | None:
    """Return the name that the user gave to `directory`, judging by its `faces`, or None if they were all deleted."""
    for face in faces:
        location = locations[face]
        suffix = face[0].removeprefix(directory)
        if location:
            return location.removesuffix(suffix) if location.endswith(suffix) else posixpath.dirname(location)
    return None


def _read_listed_failures(root: Path) -> list[str]:
    """Return the photos in the failure list that have no output. Version 0.2.0 wrote this list but no manifest."""
    source_names = []
    for line in (root / NO_FACE_LIST).read_text("utf-8-sig", "surrogateescape").splitlines():
        name, separator, _ = line.rpartition("\t")
        if separator and not (root / name).with_suffix(".png").exists() and not (root / f"{name}.png").exists():
            source_names.append(name)
    return source_names
