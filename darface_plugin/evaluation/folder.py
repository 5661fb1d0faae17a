"""Identification and verification on a directory with one subdirectory per identity."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from darface_plugin._utils.validators import NumberValidator
from darface_plugin.data.folders import ImageFolder, list_images
from darface_plugin.errors import make_input_error
from darface_plugin.evaluation.acquisition import find_acquisition_failures
from darface_plugin.evaluation.embedding import (
    ImageLoader,
    embed_images,
    make_downsampling_loader,
    make_file_loader,
    name_downsample_conditions,
)
from darface_plugin.evaluation.intervals import compute_pair_shares
from darface_plugin.evaluation.layout import (
    check_no_missing_images,
    describe_duplicates,
    describe_merged_names,
    describe_unlabelled_images,
    find_path,
    find_unique_images,
    list_top_level_images,
    normalize_identity,
)
from darface_plugin.evaluation.report import PairIdentities, Report, Subject
from darface_plugin.evaluation.scores import (
    MAX_GENUINE_PAIR_COUNT,
    compute_best_ranks,
    compute_roc,
    iterate_impostor_blocks,
    score_other_images,
)
from darface_plugin.method.normalization import FACE_SIZE
from darface_plugin.models.loading import Embed

CLEAN = "clean"
WARP_CONDITIONS = ("random warp", "worst warp")
DEFAULT_WARP_PROBE_COUNT = 300
MAX_IMAGE_COUNT = 500_000


@dataclass(frozen=True)
class FaceSet:
    """The same faces under one or more conditions. The condition `clean` is the gallery.

    Attributes:
        labels: The identity of each image, numbered from 0, with shape (N,).
        conditions: The image loader of each condition.
        failure_count: The number of source images for which `darface align` wrote no face.
        notes: Descriptions of the files that were excluded or merged.
    """

    labels: np.ndarray
    conditions: dict[str, ImageLoader]
    failure_count: int = 0
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        if CLEAN not in self.conditions:
            raise make_input_error("Conditions", f"one named {CLEAN}", list(self.conditions), "It is the gallery.")
        image_counts = np.bincount(self.labels)
        genuine_pair_count = int(image_counts @ (image_counts - 1))
        if len(image_counts) < 2 or not genuine_pair_count:
            raise make_input_error(
                "Faces to evaluate",
                "two or more identities, one of them with two or more images",
                f"{len(self)} images of {len(image_counts)} identities",
                "Use a directory with one subdirectory per identity.",
            )
        if len(self) > MAX_IMAGE_COUNT or genuine_pair_count > MAX_GENUINE_PAIR_COUNT:
            raise make_input_error(
                "Faces to evaluate",
                f"at most {MAX_IMAGE_COUNT:,} images and {MAX_GENUINE_PAIR_COUNT:,} genuine pairs",
                f"{len(self):,} and {genuine_pair_count:,}",
                "Every image is compared with every other, so evaluate on a sample.",
            )

    def __len__(self) -> int:
        return len(self.labels)

    @classmethod
    def from_arrays(cls, labels: Any, conditions: Mapping[str, Any]) -> FaceSet:
        """Create a set from images in memory.

        Args:
            labels: The identity of each image, as N integers or strings.
            conditions: For `clean` and any other condition, a uint8 RGB array or CPU tensor (N, 112, 112, 3).

        Returns:
            The set.

        Raises:
            DArFaceError: If a shape or dtype is wrong, `clean` is missing, or there is no genuine or impostor pair.
        """
        labels = np.asarray(labels)
        if labels.ndim != 1:
            raise make_input_error("Labels", "shape (N,)", labels.shape, "Pass one label per image.")
        expected_shape = (len(labels), FACE_SIZE, FACE_SIZE, 3)
        loaders: dict[str, ImageLoader] = {}
        for name, images in conditions.items():
            array = np.asarray(images)
            if array.dtype != np.uint8 or array.shape != expected_shape:
                received = f"{array.dtype} {array.shape}"
                remedy = "Pass one RGB image per label."
                raise make_input_error(f"Images of {name}", f"uint8 {expected_shape}", received, remedy)
            loaders[name] = array.__getitem__
        return cls(np.unique(labels, return_inverse=True)[1], loaders)

    @classmethod
    def from_folder(cls, path: str | os.PathLike[str], *, aligned: bool = False) -> FaceSet:
        """Read a set from a directory, without its duplicate images.

        Args:
            path: A directory with one subdirectory per identity, or one with `clean/` and sibling directories that
                hold the same files under other conditions.
            aligned: Skip the check that the images are aligned faces.

        Returns:
            The set.

        Raises:
            DArFaceError: If an image is unreadable, unaligned or missing from a condition, or the layout is invalid.
        """
        clean_directory, sibling_directories = _find_condition_directories(Path(path))
        clean_files = _list_image_files(clean_directory)
        names = [key[0] for key, _ in clean_files]
        identities = [normalize_identity(name) for name in names]
        unique_indices = find_unique_images([path for _, path in clean_files], identities)

        clean_paths = [clean_files[index][1] for index in unique_indices]
        conditions = {CLEAN: make_file_loader(clean_paths, clean_directory, aligned=aligned)}
        clean_keys = Counter(key for key, _ in clean_files)
        unlabelled_paths = list_top_level_images(clean_directory)
        for directory in sibling_directories:
            files = _list_image_files(directory)
            keys = Counter(key for key, _ in files)
            check_no_missing_images(directory, ["/".join(key) for key in clean_keys - keys])
            check_no_missing_images(clean_directory, ["/".join(key) for key in keys - clean_keys])
            # Alignment is not checked, because misalignment may be the condition under test.
            paths = [files[index][1] for index in unique_indices]
            conditions[directory.name] = make_file_loader(paths, directory, aligned=True)
            unlabelled_paths += list_top_level_images(directory)

        labels = np.unique([identities[index] for index in unique_indices], return_inverse=True)[1]
        failures = [path for path in find_acquisition_failures(clean_directory) if len(path.parts) > 1]
        notes = [
            *describe_duplicates(len(clean_files) - len(unique_indices)),
            *describe_merged_names(names),
            *describe_unlabelled_images(unlabelled_paths),
        ]
        return cls(labels, conditions, len(failures), notes)


def evaluate_folder(
    embed: Embed,
    faces: FaceSet,
    *,
    model: str,
    downsample: Sequence[int] = (16,),
    robustness: bool = False,
    warp_probes: int = DEFAULT_WARP_PROBE_COUNT,
    intervals: bool = True,
    progress: bool = False,
) -> Report:
    """Match each image, under each condition, against all clean images except its own original.

    Args:
        embed: The model.
        faces: The images and their identities.
        model: The model's name in the report.
        downsample: Sides in pixels. Each adds a condition, such as `16px`, made from the clean images.
        robustness: Add the conditions `random warp` and `worst warp`, which have only rank-1.
        warp_probes: The size of the seeded sample of images that is warped. Each is embedded up to 69 times.
        intervals: Prepare the TAR intervals of `Report.add_differences`, which takes another pass over the scores.
        progress: Report progress on standard error.

    Returns:
        Rank-k and TAR at FAR for each condition.

    Raises:
        DArFaceError: If a condition's name is taken, or a side, `warp_probes`, an image or an embedding is invalid.
    """
    NumberValidator(1, integer=True).check("warp_probes", warp_probes, "Correct it, or leave it out.")
    sides = name_downsample_conditions(downsample)
    for condition in faces.conditions.keys() & {*sides, *(WARP_CONDITIONS if robustness else ())}:
        received = "a directory and a generated condition"
        raise make_input_error(f"Condition {condition}", "one source", received, "Rename the directory.")
    loaders = {CLEAN: faces.conditions[CLEAN]}
    loaders.update({condition: make_downsampling_loader(loaders[CLEAN], side) for condition, side in sides.items()})
    loaders.update(faces.conditions)

    report = Report()
    report.add_note(f"folder: {len(faces):,} images of {faces.labels.max() + 1:,} identities.")
    for note in faces.notes:
        report.add_note(f"folder: {note}")
    for condition, load_image in loaders.items():
        subject = Subject(model, "folder", condition)
        probes = embed_images(embed, load_image, len(faces), title=str(subject), progress=progress).vectors
        if condition == CLEAN:
            gallery = probes
        report.extend(score_condition(subject, probes, gallery, faces.labels, intervals=intervals))
        if faces.failure_count:
            source_count = len(faces) + faces.failure_count
            report.add_row(subject, "failure_to_acquire", faces.failure_count / source_count)
            report.add_note(
                f"folder: darface align found no face in {faces.failure_count:,} of {source_count:,} images. "
                "The other results exclude them."
            )
    if robustness:
        from darface_plugin.evaluation.robustness import evaluate_robustness  # Deferred: it imports torch.

        report.extend(evaluate_robustness(embed, loaders[CLEAN], gallery, faces.labels, model, warp_probes, progress))

    singleton_count = np.count_nonzero(np.bincount(faces.labels) == 1)
    if singleton_count:
        report.add_note(
            f"folder: {singleton_count:,} identities have one image, so they are distractors and not probes in rank-k."
        )
    return report


def score_condition(
    subject: Subject, probes: np.ndarray, gallery: np.ndarray, labels: np.ndarray, *, intervals: bool = True
) -> Report:
    """Return rank-k and TAR of `probes` (N, D) against `gallery`, the clean embeddings of the same images."""
    probe_indices, genuine_scores = score_other_images(probes, np.arange(len(labels)), gallery, labels)
    iterate_blocks = partial(iterate_impostor_blocks, probes, gallery, labels, labels)

    report = Report()
    ranks = compute_best_ranks(probe_indices, genuine_scores, iterate_blocks())
    report.add_ranks(subject, ranks, labels[np.unique(probe_indices)])
    roc = compute_roc(genuine_scores, (block.scores for block in iterate_blocks()))
    if subject.condition == CLEAN:  # The score matrix is symmetric, so each pair was counted twice.
        roc = roc._replace(false_accept_counts=roc.false_accept_counts // 2, impostor_count=roc.impostor_count // 2)
    identities = PairIdentities(labels[probe_indices], partial(compute_pair_shares, iterate_blocks(), labels, labels))
    report.add_roc(subject, roc, genuine_scores, identities if intervals else None)
    return report


def _list_image_files(root: Path) -> list[tuple[tuple[str, ...], Path]]:
    """Return the sorted keys and paths of the images. A key is the parts of the relative path, with no extension."""
    dataset = ImageFolder(root)
    paths = [dataset.path(index) for index in range(len(dataset))]
    return sorted(((path.relative_to(root).with_suffix("").parts, path)) for path in paths)


def _find_condition_directories(root: Path) -> tuple[Path, list[Path]]:
    """Return the directory of the clean images, and the directories of the other conditions."""
    clean_directory = find_path(root, CLEAN)
    if clean_directory is None or not _has_identities(clean_directory):
        return root, []
    excluded = (clean_directory.resolve(), root.resolve())
    siblings = [path for path in _list_subdirectories(root) if path.resolve() not in excluded and _has_identities(path)]
    return clean_directory, siblings


def _list_subdirectories(directory: Path) -> list[Path]:
    """Return the sorted subdirectories of `directory`, without hidden ones."""
    return sorted(path for path in directory.glob("*") if path.is_dir() and not path.name.startswith((".", "__")))


def _has_identities(directory: Path) -> bool:
    """Return whether any subdirectory of `directory` contains an image."""
    return any(list_images(subdirectory) for subdirectory in _list_subdirectories(directory))
