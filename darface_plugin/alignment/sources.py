"""Lists the photos and videos of a source, and names their output files."""

from __future__ import annotations

import os
import re
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from darface_plugin.alignment.video import VIDEO_EXTENSIONS
from darface_plugin.data.folders import IMAGE_EXTENSIONS, ImageDirectory
from darface_plugin.errors import make_input_error

_TRACK_FRAME_SUFFIX = re.compile(r"/track_\d+/frame_\d+\.png$")
_FACE_NUMBER_SUFFIX = re.compile(r"_face\d+\.png$")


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
        return _is_video(self.name)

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
        names = [path.relative_to(source).as_posix() for path in media.iterate_paths()]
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


def _is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_EXTENSIONS)
