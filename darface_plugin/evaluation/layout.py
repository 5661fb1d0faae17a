"""The image files of an evaluation set: finding them in any letter case, their identities, and their duplicates."""

from __future__ import annotations

import hashlib
import os
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from darface_plugin.data.folders import IMAGE_EXTENSIONS, UNSUPPORTED_EXTENSIONS, ImageDirectory
from darface_plugin.data.images import read_image
from darface_plugin.errors import make_input_error

MAX_LISTED_NAME_COUNT = 3


def find_path(directory: Path, *names: str) -> Path | None:
    """Return `directory/name/...` in any letter case, or None if it does not exist."""
    path = directory
    for name in names:
        if (path / name).exists():
            path = path / name
            continue
        entries = os.listdir(path) if path.is_dir() else []
        matches = [entry for entry in entries if entry.lower() == name.lower()]
        if len(matches) > 1:
            raise make_input_error(str(path), f"one {name}", " and ".join(sorted(matches)), "Remove all but one.")
        if not matches:
            return None
        path = path / matches[0]
    return path


def require_path(directory: Path, name: str) -> Path:
    """Return `directory/name` in any letter case, or raise a DArFaceError if it does not exist."""
    path = find_path(directory, name)
    if path is None:
        remedy = "Check the path, and extract the complete dataset."
        raise make_input_error(str(directory), name, "no entry of that name", remedy)
    return path


def check_no_missing_images(directory: Path, missing_names: Sequence[str]) -> None:
    """Raise a DArFaceError if there are `missing_names`, because omitting images would change the results."""
    if missing_names:
        raise make_input_error(
            str(directory),
            "every image of the protocol",
            f"{len(missing_names):,} missing, such as {', '.join(missing_names[:3])}",
            "Restore them. Results on a subset are not comparable.",
        )


def normalize_identity(name: str) -> str:
    """Return the key of an identity name, which ignores letter case, Unicode form and surrounding spaces."""
    return unicodedata.normalize("NFC", name).casefold().strip()


def get_identity_name(relative_path: Path) -> str:
    """Return the top-level directory of an image, or its file name without extensions if it has no directory.

    `darface align` writes `ada.jpg.png` when its source has both `ada.jpg` and `ada.png`, so every image extension is
    removed.
    """
    name = relative_path.parts[0]
    while len(relative_path.parts) == 1 and os.path.splitext(name)[1].lower() in (
        *IMAGE_EXTENSIONS,
        *UNSUPPORTED_EXTENSIONS,
    ):
        name = os.path.splitext(name)[0]
    return name


def list_top_level_images(root: Path) -> list[Path]:
    """Return the images that are directly in `root`, outside any identity's subdirectory."""
    directory = ImageDirectory(root)
    _, file_names = directory.scan(directory.root)
    return [root / name for name in file_names]


def describe_merged_names(names: Iterable[str]) -> list[str]:
    """Return a note on the distinct `names` that have the same identity key, or no note if there are none."""
    spellings: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        spellings.setdefault(normalize_identity(name), []).append(name)
    merged = [" = ".join(map(repr, group)) for group in spellings.values() if len(group) > 1]
    if not merged:
        return []
    return [f"names that differ only in letter case, Unicode form or spaces are one identity: {format_names(merged)}."]


def describe_unlabelled_images(paths: Sequence[Path]) -> list[str]:
    """Return a note on images that are excluded for having no identity, or no note if `paths` is empty."""
    if not paths:
        return []
    return [f"images outside any identity's subdirectory are excluded: {format_names(paths)}."]


def format_names(names: Sequence[object]) -> str:
    """Join the first few `names`, followed by the number of the remaining ones."""
    text = ", ".join(map(str, names[:MAX_LISTED_NAME_COUNT]))
    remaining_count = len(names) - MAX_LISTED_NAME_COUNT
    return f"{text} and {remaining_count:,} more" if remaining_count > 0 else text


def compute_digest(image: np.ndarray) -> bytes:
    """Return a hash of the pixels of `image`."""
    return hashlib.sha1(np.ascontiguousarray(image).data, usedforsecurity=False).digest()


def find_unique_images(paths: Sequence[Path], identities: Sequence[str]) -> list[int]:
    """Return the indices of the images that do not repeat the pixels of an earlier image of the same identity.

    An image under two identities is a label error. Real datasets have a few, but more than 1% (and more than two)
    indicates a copied directory, and raises a DArFaceError.
    """
    first_indices: dict[bytes, int] = {}
    unique_indices: dict[tuple[bytes, str], int] = {}
    conflicts = []
    for index, (path, identity) in enumerate(zip(paths, identities)):
        digest = compute_digest(read_image(path))
        unique_indices.setdefault((digest, identity), index)
        first_index = first_indices.setdefault(digest, index)
        if identities[first_index] != identity:
            conflicts.append(f"{paths[first_index]} and {path}")
    if len(conflicts) > max(2, len(paths) // 100):
        received = f"{len(conflicts):,} under two identities, such as {conflicts[0]}"
        raise make_input_error("Faces to evaluate", "each image under one identity", received, "Remove the duplicates.")
    return list(unique_indices.values())


def describe_duplicates(duplicate_count: int) -> list[str]:
    """Return a note on the excluded duplicates, or no note if `duplicate_count` is 0."""
    return [f"{duplicate_count:,} images are duplicates of others, and are excluded."] if duplicate_count else []
