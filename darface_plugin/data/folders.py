"""Directories of images, with one subdirectory per identity."""

from __future__ import annotations

import logging
import os
import re
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darface_plugin.data.images import MAX_FILE_BYTES
from darface_plugin.data.source import MaxLabel, PathLike, make_read_error, read_file
from darface_plugin.errors import make_input_error

logger = logging.getLogger(__name__)

IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".ppm", ".pgm", ".bmp", ".tif", ".tiff", ".webp")
UNSUPPORTED_EXTENSIONS = (".avif", ".heic", ".heif", ".gif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw")
BACKUP_DIRECTORY = ".replaced"  # Of `darface align`. It is hidden, so that no command reads faces from it.
CONTACT_SHEET = "_contact_sheet.jpg"

_IGNORED_NAMES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found", CONTACT_SHEET)
_FILE_EXTENSION = re.compile(r"\.[A-Za-z]\w{0,3}$")


class ImageDirectory:
    """Lists the images below a directory. Each subdirectory is visited once, however many links lead to it.

    Args:
        root: The directory.
        extensions: The lower-case extensions of the files to list.

    Attributes:
        unsupported_paths: The images seen so far that have an unsupported format and no supported copy.
        ignored_paths: The other visible files seen so far that were not listed.
    """

    def __init__(self, root: PathLike, extensions: tuple[str, ...] = IMAGE_EXTENSIONS) -> None:
        self.root = os.fspath(root)
        self.unsupported_paths: list[str] = []
        self.ignored_paths: list[str] = []
        self._extensions = extensions
        self._visited_roots = {Path(os.path.realpath(root))}

    def scan(self, directory: str) -> tuple[list[str], list[str]]:
        """Return the sorted names of the subdirectories, and of the images, in `root` or a `directory` below it.

        Raises DArFaceError if the directory is unreadable, or contains a broken link to a directory.
        """
        subdirectory_names = []
        image_names = []
        unsupported_paths = []
        try:
            with os.scandir(directory) as listing:
                entries = [entry for entry in listing if not _is_ignored(entry.name)]
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.is_dir():
                    if not entry.is_symlink() or self._register_link(entry.path):
                        subdirectory_names.append(entry.name)
                elif entry.name.lower().endswith(self._extensions):
                    image_names.append(entry.name)
                elif entry.name.lower().endswith(UNSUPPORTED_EXTENSIONS):
                    unsupported_paths.append(entry.path)
                elif not os.path.exists(entry.path) and not _FILE_EXTENSION.search(entry.name):
                    received = f"a link to {os.readlink(entry.path)}, which does not exist"
                    remedy = "Mount or restore the target, or remove the link."
                    raise make_input_error(entry.path, "a directory", received, remedy)
                else:
                    self.ignored_paths.append(entry.path)
        except OSError as error:
            raise make_read_error(directory, error) from None
        if unsupported_paths:
            supported_stems = {Path(name).stem for name in image_names if name.lower().endswith(IMAGE_EXTENSIONS)}
            self.unsupported_paths += [path for path in unsupported_paths if Path(path).stem not in supported_stems]
        return subdirectory_names, image_names

    def walk(self, top: str) -> list[tuple[str, list[str]]]:
        """Return each directory from `top` down that contains images, with their names, in torchvision's order."""
        listings = []
        pending_directories = [top]
        while pending_directories:
            directory = pending_directories.pop()
            subdirectory_names, image_names = self.scan(directory)
            if image_names:
                listings.append((directory, image_names))
            pending_directories += [os.path.join(directory, name) for name in reversed(subdirectory_names)]
        return sorted(listings)

    def iterate_paths(self) -> Iterator[Path]:
        """Yield the path of each image below `root`, in the order of `walk`."""
        for directory, image_names in self.walk(self.root):
            for name in image_names:
                yield Path(directory, name)

    def list_names(self) -> list[str]:
        """Return the paths of `iterate_paths` relative to `root`, in POSIX form."""
        names = []
        for directory, image_names in self.walk(self.root):
            parts = Path(directory).relative_to(self.root).parts
            names += ["/".join((*parts, name)) for name in image_names]
        return names

    def check_formats(self, supported_count: int) -> None:
        """Log a warning for a few unsupported images, such as thumbnails.

        Raises DArFaceError for more than two and more than 1% of `supported_count`, which would bias any result.
        """
        if not self.unsupported_paths:
            return
        received = f"{len(self.unsupported_paths):,} in another format, such as {self.unsupported_paths[0]}"
        if len(self.unsupported_paths) > max(2, supported_count // 100):
            raise make_input_error(self.root, "JPEG, PNG, BMP, PPM, TIFF or WebP images", received, "Convert them.")
        logger.warning("Skipped images of %s: %s.", self.root, received)

    def _register_link(self, link: str) -> bool:
        """Record the target of a directory link. Return False if it is listed anyway, or is an ancestor."""
        target = Path(os.path.realpath(link))
        for ancestor in self._visited_roots.intersection((target, *target.parents)):
            if not any(_is_ignored(name) for name in target.relative_to(ancestor).parts):
                return False
        for path in (self.root, os.path.dirname(link)):
            if Path(os.path.realpath(path)).is_relative_to(target):
                return False
        self._visited_roots.add(target)
        return True


def list_images(folder: PathLike) -> list[Path]:
    """List the images below a directory. Hidden files and files of other types are skipped.

    Args:
        folder: The directory.

    Returns:
        The paths, in torchvision's order.

    Raises:
        DArFaceError: If the directory is unreadable, or too many of its images have an unsupported format.
    """
    image_directory = ImageDirectory(folder)
    paths = list(image_directory.iterate_paths())
    image_directory.check_formats(len(paths))
    return paths


class _Nesting(NamedTuple):
    """The subdirectories below one identity's directory."""

    subdirectory_count: int
    image_count: int
    identity: str


class ImageFolder:
    """A `Source` of the images below `root/<identity>/`, ordered and labelled as by torchvision's `ImageFolder`.

    A subdirectory without images gets no label. The paths share one buffer, so millions are cheap to store and fork.

    Args:
        root: The directory, with one subdirectory per identity.

    Attributes:
        classes: The name of each identity, by label.
        labels: The int64 label of each image.

    Raises:
        DArFaceError: If `root` is unreadable, has no identities, or is a level above the identities.
    """

    exif = True

    def __init__(self, root: PathLike) -> None:
        self.root = Path(root)
        self.classes: list[str] = []
        self._prefix = os.path.join(os.path.abspath(root), "")
        self._path_buffer = bytearray()
        self._path_offsets = array("q", [0])
        image_counts = []
        nestings = []
        image_directory = ImageDirectory(root)
        identities, top_level_images = image_directory.scan(image_directory.root)
        for identity in identities:
            identity_directory = self._prefix + identity
            listings = image_directory.walk(identity_directory)
            if not listings:
                continue
            for directory, image_names in listings:
                self._append_paths(directory, image_names)
            self.classes.append(identity)
            image_counts.append(sum(len(names) for _, names in listings))
            nested_counts = [len(names) for directory, names in listings if directory != identity_directory]
            if nested_counts:
                nestings.append(_Nesting(len(nested_counts), sum(nested_counts), identity))
        image_directory.check_formats(len(self))
        if not self.classes:
            received = f"{len(top_level_images)} images outside any subdirectory" if top_level_images else "no images"
            remedy = "Use the layout DIRECTORY/IDENTITY/1.jpg."
            raise make_input_error(str(root), "one subdirectory of images per identity", received, remedy)
        self._check_depth(nestings)
        self.labels = np.repeat(np.arange(len(image_counts), dtype=np.int64), image_counts)

    def __len__(self) -> int:
        return len(self._path_offsets) - 1

    def name(self, index: int) -> str:
        """Look up an image's absolute path.

        Args:
            index: The index of the image. A negative index counts from the end.

        Returns:
            The path, which stays valid if the working directory changes.
        """
        index = range(len(self))[index]
        encoded_path = self._path_buffer[self._path_offsets[index] : self._path_offsets[index + 1]]
        return self._prefix + os.fsdecode(bytes(encoded_path))

    def path(self, index: int) -> Path:
        """Look up an image's path.

        Args:
            index: The index of the image.

        Returns:
            The path, starting with `root` as it was passed.
        """
        return self.root / self.name(index).removeprefix(self._prefix)

    def read(self, index: int) -> tuple[bytes, int]:
        """Read one image file.

        Args:
            index: The index of the image.

        Returns:
            The encoded image and its label.

        Raises:
            DArFaceError: If the file is unreadable or too large.
        """
        return read_file(self.name(index), MAX_FILE_BYTES), int(self.labels[index])

    def max_label(self, *, exact: bool = False) -> MaxLabel:
        """Find the largest label.

        Args:
            exact: Has no effect, because the result is always exact.

        Returns:
            The number of identities minus one.
        """
        return MaxLabel(len(self.classes) - 1, exact=True)

    def is_sorted(self) -> bool:
        """Check the order of the labels.

        Returns:
            True, because the images are listed by identity.
        """
        return True

    def _append_paths(self, directory: str, image_names: list[str]) -> None:
        relative_directory = directory.removeprefix(self._prefix) + os.sep
        for name in image_names:
            self._path_buffer += os.fsencode(relative_directory + name)
            self._path_offsets.append(len(self._path_buffer))

    def _check_depth(self, nestings: list[_Nesting]) -> None:
        """Refuse `root` if its subdirectories are splits or shards, which have far more subdirectories than it has."""
        identity_count = len(self.classes)
        split_threshold = max(2, identity_count) if identity_count <= 10 else 10 * identity_count
        probable_splits = [nesting for nesting in nestings if nesting.subdirectory_count >= split_threshold]
        if 2 * sum(nesting.image_count for nesting in probable_splits) > len(self):
            subdirectory_count, _, name = max(nestings)
            received = f"{identity_count}, of which {name} has {subdirectory_count:,} subdirectories of its own"
            remedy = f"The identities seem to be further down. Pass their parent, such as {self.root / name}."
            raise make_input_error(str(self.root), "one subdirectory per identity", received, remedy)


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name in _IGNORED_NAMES
