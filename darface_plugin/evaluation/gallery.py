"""The gallery protocol: enrolled faces against probes from cameras."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from darface_plugin.data.folders import ImageFolder, list_images
from darface_plugin.errors import make_input_error
from darface_plugin.evaluation.acquisition import find_acquisition_failures
from darface_plugin.evaluation.embedding import ImageLoader, embed_images, make_file_loader, pool_embeddings
from darface_plugin.evaluation.layout import (
    describe_duplicates,
    describe_merged_names,
    describe_unlabelled_images,
    find_unique_images,
    format_names,
    get_identity_name,
    normalize_identity,
)
from darface_plugin.evaluation.lookup import (
    DEFAULT_FPIR,
    FPIR_VALIDATOR,
    LabelledImage,
    LookupResult,
    score_gallery,
    write_error_analysis,
)
from darface_plugin.evaluation.report import Report, Subject
from darface_plugin.evaluation.scores import MAX_GENUINE_PAIR_COUNT
from darface_plugin.models.loading import Embed

MAX_IMAGE_COUNT = 2_000_000
MAX_TOP_LEVEL_IMAGE_COUNT = 2
"""More images than this beside the identity subdirectories indicate a wrong layout."""


@dataclass(frozen=True)
class GallerySet:
    """An enrolled gallery and the probes to look up in it.

    Attributes:
        gallery: The loader of the gallery images.
        gallery_labels: The identity of each gallery image, numbered from 0.
        gallery_files: The path and identity name of each gallery image.
        probes: The loader of the probe images.
        probe_labels: The identity of each probe. A label that the gallery lacks marks a non-enrolled identity.
        probe_files: The path and identity name of each probe.
        failed_probes: The source images of probes for which `darface align` wrote no face.
        notes: Descriptions of the files that were excluded, merged or not enrolled.
    """

    gallery: ImageLoader
    gallery_labels: np.ndarray
    gallery_files: Sequence[LabelledImage]
    probes: ImageLoader
    probe_labels: np.ndarray
    probe_files: Sequence[LabelledImage]
    failed_probes: Sequence[LabelledImage] = ()
    notes: Sequence[str] = ()

    @classmethod
    def from_folders(
        cls, gallery: str | os.PathLike[str], probes: str | os.PathLike[str], *, aligned: bool = False
    ) -> GallerySet:
        """Read the gallery and the probes, without duplicate images. Identity names match in any letter case.

        Args:
            gallery: A directory with one subdirectory per identity, or with images named after their identities.
            probes: A directory with one subdirectory per identity, which may have a subdirectory per track.
            aligned: Skip the check that the images are aligned faces.

        Returns:
            The set.

        Raises:
            DArFaceError: If an image is unreadable or unaligned, no probe is enrolled, or a size limit is exceeded.
        """
        gallery_root = Path(gallery)
        probe_root = Path(probes)
        gallery_files, gallery_notes = _list_gallery(gallery_root)
        probe_files, probe_notes = _list_probes(probe_root)
        files = gallery_files + probe_files
        if len(files) > MAX_IMAGE_COUNT:
            expected = f"at most {MAX_IMAGE_COUNT:,} images"
            raise make_input_error("Gallery and probes", expected, f"{len(files):,}", "Evaluate on a sample.")

        identities = [normalize_identity(file.identity) for file in files]
        labels = np.unique(identities, return_inverse=True)[1]
        unique_indices = np.array(find_unique_images([file.path for file in files], identities))
        gallery_indices = unique_indices[unique_indices < len(gallery_files)]
        probe_indices = unique_indices[unique_indices >= len(gallery_files)]
        if not len(probe_indices):
            expected = "images that are not in the gallery"
            raise make_input_error(str(probes), expected, "only duplicates of gallery images", "Use other images.")
        _check_pair_counts(labels[gallery_indices], labels[probe_indices], gallery_files[0], probe_files[0])

        notes = [*describe_duplicates(len(files) - len(unique_indices)), *gallery_notes, *probe_notes]
        gallery_files = [files[index] for index in gallery_indices]
        probe_files = [files[index] for index in probe_indices]
        failures = [path for path in find_acquisition_failures(probe_root) if len(path.parts) > 1]
        return cls(
            gallery=make_file_loader([file.path for file in gallery_files], gallery_root, aligned=aligned),
            gallery_labels=labels[gallery_indices],
            gallery_files=gallery_files,
            probes=make_file_loader([file.path for file in probe_files], probe_root, aligned=aligned),
            probe_labels=labels[probe_indices],
            probe_files=probe_files,
            failed_probes=[LabelledImage(probe_root / path, get_identity_name(path)) for path in failures],
            notes=notes,
        )

    def embed_gallery(self, embed: Embed, title: str = "gallery", progress: bool = False) -> np.ndarray:
        """Return one raw embedding per gallery image. `title` names them in errors and, with `progress`, on stderr."""
        return embed_images(embed, self.gallery, len(self.gallery_labels), title=title, progress=progress).vectors


def evaluate_gallery(
    embed: Embed,
    faces: GallerySet,
    *,
    model: str,
    enrolled: np.ndarray | None = None,
    fuse: bool = False,
    fpir: float = DEFAULT_FPIR,
    errors_directory: str | os.PathLike[str] | None = None,
    intervals: bool = True,
    progress: bool = False,
) -> Report:
    """Look up every probe in the gallery.

    Args:
        embed: The model.
        faces: The gallery and the probes.
        model: The model's name in the report.
        enrolled: The result of `faces.embed_gallery` for another model. By default `embed` also embeds the gallery.
        fuse: Pool the images of each innermost probe directory into one probe.
        fpir: The fraction of non-enrolled probes that the recommended lookup threshold may accept.
        errors_directory: Write each probe's best match, and contact sheets of the worst errors, to this directory.
        intervals: Prepare the TAR intervals of `Report.add_differences`, which takes another pass over the scores.
        progress: Report progress on standard error.

    Returns:
        Rank-k, mAP, TAR at FAR, TPIR at FPIR, the recommended lookup threshold and any failure-to-acquire rate.

    Raises:
        DArFaceError: If `enrolled` has another embedding size, or `fpir`, an image or an embedding is invalid.
    """
    FPIR_VALIDATOR.check("fpir", fpir, "Write 0.01 for 1%.")
    gallery = faces.embed_gallery(embed, f"{model}, gallery", progress) if enrolled is None else enrolled
    image_count = len(faces.probe_labels)
    probes = embed_images(embed, faces.probes, image_count, title=f"{model}, probes", progress=progress).vectors
    if probes.shape[1] != gallery.shape[1]:
        remedy = "Only a model that was fine-tuned from the gallery's model can be matched against it."
        raise make_input_error(model, f"{gallery.shape[1]} dimensions, as the gallery has", probes.shape[1], remedy)

    probe_labels = faces.probe_labels
    probe_files = faces.probe_files
    failed_probes = faces.failed_probes
    condition = "same model" if enrolled is None else "other model"
    if fuse:
        condition += ", fused"
        directories = [str(file.path.parent) for file in probe_files]
        group_indices = np.unique(directories, return_inverse=True)[1]
        by_descending_norm = np.argsort(-np.einsum("nd,nd->n", probes, probes), kind="stable")
        representatives = by_descending_norm[np.unique(group_indices[by_descending_norm], return_index=True)[1]]
        probes = pool_embeddings(probes, group_indices)
        probe_labels = probe_labels[representatives]
        probe_files = [probe_files[index] for index in representatives]
        # A directory is a failure only if none of its images has a face.
        failures_by_directory = {str(file.path.parent): file for file in failed_probes}
        failed_probes = [failures_by_directory[name] for name in sorted(failures_by_directory.keys() - directories)]

    subject = Subject(model, "gallery", condition)
    result = score_gallery(subject, probes, gallery, probe_labels, faces.gallery_labels, fpir=fpir, intervals=intervals)
    report = Report()
    report.add_note(_describe_counts(faces.gallery_labels, probe_labels))
    if fuse:
        report.add_note(f"gallery: each probe pools one directory, from {image_count:,} images in all.")
    for note in faces.notes:
        report.add_note(f"gallery: {note}")
    report.extend(result.report)
    if faces.failed_probes:
        _add_acquisition_failures(report, subject, result, faces.gallery_files, probe_files, failed_probes)
    if errors_directory is not None:
        write_error_analysis(Path(errors_directory), result, probe_files, faces.gallery_files, fused=fuse)
    return report


def _add_acquisition_failures(
    report: Report,
    subject: Subject,
    result: LookupResult,
    gallery_files: Sequence[LabelledImage],
    probe_files: Sequence[LabelledImage],
    failed_probes: Sequence[LabelledImage],
) -> None:
    """Add the failure-to-acquire rate, and rank-1 with each failed probe of an enrolled identity counted as a miss."""
    enrolled_identities = {normalize_identity(file.identity) for file in gallery_files}
    failed_identities = [normalize_identity(file.identity) for file in failed_probes]
    missed_identities = [identity for identity in failed_identities if identity in enrolled_identities]
    mated_identities = [normalize_identity(probe_files[index].identity) for index in result.search.mated_probes]
    is_correct = np.concatenate([result.search.get_ranks() == 1, np.zeros(len(missed_identities), bool)])

    attempt_count = len(probe_files) + len(failed_probes)
    report.add_row(subject, "failure_to_acquire", len(failed_probes) / attempt_count)
    report.add_mean(subject, "rank1_with_failures", is_correct, np.array(mated_identities + missed_identities))
    report.add_note(
        f"gallery: darface align found no face in {len(failed_probes):,} of {attempt_count:,} probes "
        "(failure_to_acquire). rank1_with_failures counts them as misses, and the other results exclude them."
    )


def _describe_counts(gallery_labels: np.ndarray, probe_labels: np.ndarray) -> str:
    """Return a note with the numbers of images, probes and identities."""
    is_mated = np.isin(probe_labels, gallery_labels)
    mated_labels = probe_labels[is_mated]
    nonmated_labels = probe_labels[~is_mated]
    text = (
        f"gallery: {len(gallery_labels):,} images of {len(set(gallery_labels)):,} identities, "
        f"against {len(mated_labels):,} probes of {len(set(mated_labels)):,} of them"
    )
    if len(nonmated_labels):
        text += f", and {len(nonmated_labels):,} of {len(set(nonmated_labels)):,} others"
    return f"{text}."


def _check_pair_counts(
    gallery_labels: np.ndarray, probe_labels: np.ndarray, gallery_example: LabelledImage, probe_example: LabelledImage
) -> None:
    """Raise a DArFaceError unless there are impostor pairs, and 1 to MAX_GENUINE_PAIR_COUNT genuine pairs."""
    image_counts = np.bincount(gallery_labels, minlength=probe_labels.max() + 1)
    genuine_pair_count = int(image_counts[probe_labels].sum())
    identity_count = np.count_nonzero(image_counts)
    if identity_count < 2 or not 0 < genuine_pair_count <= MAX_GENUINE_PAIR_COUNT:
        raise make_input_error(
            "Gallery and probes",
            f"two or more enrolled identities, and 1 to {MAX_GENUINE_PAIR_COUNT:,} genuine pairs",
            f"{identity_count:,} and {genuine_pair_count:,}",
            f"Identities are matched by name, such as {gallery_example.identity!r} and {probe_example.identity!r}.",
        )


def _list_gallery(root: Path) -> tuple[list[LabelledImage], list[str]]:
    """Return the gallery's images, and notes on its layout. A top-level image is enrolled under its file name."""
    files, top_level_paths = _list_labelled_images(root)
    notes = describe_merged_names(file.identity for file in files)
    if len(top_level_paths) < len(files):
        ImageFolder(root)  # Raises if the identities are one level deeper, as below train/ and val/.
        _check_top_level_images(root, top_level_paths)
        if top_level_paths:
            notes.append(f"top-level images are enrolled under their file names: {format_names(top_level_paths)}.")

    enrolled_identities = {normalize_identity(file.identity) for file in files}
    failed_names = {get_identity_name(path) for path in find_acquisition_failures(root)}
    unenrolled_names = sorted(name for name in failed_names if normalize_identity(name) not in enrolled_identities)
    if unenrolled_names:
        notes.append(
            f"failure to enrol: darface align found no face for {format_names(unenrolled_names)}. "
            "Their probes count as non-enrolled."
        )
    return files, notes


def _list_probes(root: Path) -> tuple[list[LabelledImage], list[str]]:
    """Return the images in the identity subdirectories of `root`, and notes on its layout."""
    files, top_level_paths = _list_labelled_images(root)
    files = [file for file in files if file.path.parent != root]
    if not files:
        received = f"{len(top_level_paths):,} images outside any subdirectory"
        raise make_input_error(str(root), "one subdirectory per identity", received, "Use PROBES/IDENTITY/1.png.")
    _check_top_level_images(root, top_level_paths)
    merged_name_notes = describe_merged_names(file.identity for file in files)
    return files, [*merged_name_notes, *describe_unlabelled_images(top_level_paths)]


def _list_labelled_images(root: Path) -> tuple[list[LabelledImage], list[Path]]:
    """Return all images below `root` with their identity names, and the paths of those directly in `root`."""
    paths = list_images(root)
    if not paths:
        raise make_input_error(str(root), "a directory of face images", "no images", "Check the path.")
    files = [LabelledImage(path, get_identity_name(path.relative_to(root))) for path in paths]
    return files, [path for path in paths if path.parent == root]


def _check_top_level_images(root: Path, paths: Sequence[Path]) -> None:
    """Raise a DArFaceError if more than MAX_TOP_LEVEL_IMAGE_COUNT images lie beside the identity subdirectories."""
    if len(paths) > MAX_TOP_LEVEL_IMAGE_COUNT:
        received = f"{len(paths):,} images beside the subdirectories, such as {paths[0].name}"
        remedy = "Move each image into the subdirectory of its identity."
        raise make_input_error(str(root), "one subdirectory per identity", received, remedy)
