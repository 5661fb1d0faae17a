"""TinyFace (Cheng et al., "Low-Resolution Face Recognition", 2018), as in the paper's Tables 3, 4 and 6."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from darface_plugin._utils.imports import import_extra
from darface_plugin.data.folders import list_images
from darface_plugin.data.images import read_image
from darface_plugin.errors import make_input_error
from darface_plugin.evaluation.embedding import embed_images
from darface_plugin.evaluation.layout import check_no_missing_images, find_path, require_path
from darface_plugin.evaluation.report import Report, Subject
from darface_plugin.evaluation.scores import identify_probes
from darface_plugin.models.loading import Embed

ADAFACE_DIRECTORY = "aligned_pad_0.1_pad_high"
DARFACE_DIRECTORY = "darface_aligned"
PROBE_FILE = "probe_img_ID_pairs.mat"
GALLERY_FILE = "gallery_match_img_ID_pairs.mat"
PROBE_COUNT = 3_728
MATCH_COUNT = 4_443
DISTRACTOR_COUNT = 153_428
DISTRACTOR_LABEL = -1
MAX_PROTOCOL_BYTES = 10_000_000


@dataclass(frozen=True)
class TinyFace:
    """The test set of TinyFace.

    Attributes:
        probes: The path of each probe.
        probe_labels: The identity of each probe.
        gallery: The paths of the matches, followed by those of the distractors.
        gallery_labels: The identity of each gallery image, or -1 for a distractor.
        condition: `aligned` for AdaFace's aligned copy, `darface align` for that command's output, or `unaligned`.
    """

    probes: list[Path]
    probe_labels: np.ndarray
    gallery: list[Path]
    gallery_labels: np.ndarray
    condition: str

    @classmethod
    def from_folder(cls, path: str | os.PathLike[str]) -> TinyFace:
        """Read the official protocol, with the images of an aligned copy if there is one.

        Args:
            path: The directory of the official download. It may contain an aligned copy, or be one.

        Returns:
            The set.

        Raises:
            DArFaceError: If a protocol file is missing or invalid, or an image is missing or ambiguous.
        """
        official_directory, aligned_directory = _find_directories(Path(os.path.abspath(path)))
        image_directory = aligned_directory or official_directory
        probe_stems, probe_labels = read_protocol(require_path(official_directory, PROBE_FILE), "probe")
        match_stems, match_labels = read_protocol(require_path(official_directory, GALLERY_FILE), "gallery")
        nonmated_labels = np.setdiff1d(probe_labels, match_labels)
        if len(nonmated_labels):
            expected = "an image of each probe's identity"
            raise make_input_error(
                GALLERY_FILE, expected, f"none for id {nonmated_labels[0]}", "Use the official files."
            )

        probes = _select_images(require_path(image_directory, "Probe"), probe_stems)
        matches = _select_images(require_path(image_directory, "Gallery_Match"), match_stems)
        distractor_directory = require_path(image_directory, "Gallery_Distractor")
        distractors = _select_images(distractor_directory, list(_group_images_by_stem(distractor_directory)))
        official_distractor_directory = find_path(official_directory, "Gallery_Distractor")
        if aligned_directory and official_distractor_directory:
            official_stems = _group_images_by_stem(official_distractor_directory).keys()
            missing_stems = official_stems - {distractor.stem.lower() for distractor in distractors}
            check_no_missing_images(distractor_directory, sorted(missing_stems))
        if (len(probes), len(matches)) == (PROBE_COUNT, MATCH_COUNT) and len(distractors) != DISTRACTOR_COUNT:
            expected = f"{DISTRACTOR_COUNT:,} images"
            remedy = "Restore the directory. The results depend on the number of distractors."
            raise make_input_error(str(distractor_directory), expected, f"{len(distractors):,}", remedy)

        if aligned_directory is None:
            condition = "unaligned"
        else:
            condition = "darface align" if aligned_directory.name.lower() == DARFACE_DIRECTORY else "aligned"
        gallery_labels = np.concatenate([match_labels, np.full(len(distractors), DISTRACTOR_LABEL)])
        return cls(probes, probe_labels, matches + distractors, gallery_labels, condition)


def evaluate_tinyface(embed: Embed, faces: TinyFace, *, model: str, progress: bool = False) -> Report:
    """Evaluate closed-set identification on TinyFace.

    Args:
        embed: The model.
        faces: The result of `TinyFace.from_folder`.
        model: The model's name in the report.
        progress: Report progress on standard error.

    Returns:
        Rank-k and mAP, under the protocol `tinyface` for the official set and `tinyface:partial` for any other.

    Raises:
        DArFaceError: If an image or embedding is invalid.
    """
    probe_count = len(faces.probes)
    is_official = (probe_count, len(faces.gallery)) == (PROBE_COUNT, MATCH_COUNT + DISTRACTOR_COUNT)
    subject = Subject(model, "tinyface" if is_official else "tinyface:partial", faces.condition)
    paths = faces.probes + faces.gallery
    embeddings = embed_images(
        embed, lambda index: read_image(paths[index]), len(paths), title=str(subject), progress=progress
    )
    probes, gallery = np.split(embeddings.vectors, [probe_count])
    ranks, average_precisions = identify_probes(probes, gallery, faces.probe_labels, faces.gallery_labels)

    report = Report()
    report.add_ranks(subject, ranks, faces.probe_labels)
    report.add_mean(subject, "mAP", average_precisions, faces.probe_labels)
    identity_count = len(set(faces.probe_labels))
    counts = f"{probe_count:,} probes of {identity_count:,} identities and {len(faces.gallery):,} gallery images"
    report.add_note(f"tinyface: {counts}." if is_official else f"tinyface: {counts} are not the official set.")
    if faces.condition != "aligned":
        report.add_note(
            f"tinyface: these crops are not comparable with published results, which use {ADAFACE_DIRECTORY}."
        )
    return report


def read_protocol(path: Path, kind: str) -> tuple[list[str], np.ndarray]:
    """Return the lower-case stems and the identities in a `.mat` file of `kind` "probe" or "gallery", if valid."""
    loadmat = import_extra("scipy.io", "eval", "Reading TinyFace's .mat files").loadmat
    expected = f"file names in {kind}_set and as many ids in {kind}_ids"
    remedy = "Use the file from the official download."
    if path.stat().st_size > MAX_PROTOCOL_BYTES:
        raise make_input_error(str(path), f"at most {MAX_PROTOCOL_BYTES:,} bytes", f"{path.stat().st_size:,}", remedy)
    try:
        variables = loadmat(str(path), squeeze_me=True)
        stems = [Path(name.strip()).stem.lower() for name in np.ravel(variables[f"{kind}_set"])]
        ids = np.ravel(variables[f"{kind}_ids"]).astype(np.float64)
    except Exception as error:  # SciPy raises many exception types for a damaged file.
        raise make_input_error(str(path), expected, f"an unreadable file ({error!r})", remedy) from error
    if not stems or len(stems) != len(ids):
        raise make_input_error(str(path), expected, f"{len(stems)} names and {len(ids)} ids", remedy)
    is_valid = (ids >= 0) & (ids < 2**53) & (ids == np.floor(ids))
    if not is_valid.all():
        raise make_input_error(str(path), "non-negative integer ids", ids[~is_valid][0], remedy)
    return stems, ids.astype(np.int64)


def _find_directories(root: Path) -> tuple[Path, Path | None]:
    """Return the directory of the protocol files, and that of the aligned copy if there is one."""
    aligned_directory: Path | None
    if root.name.lower() in (ADAFACE_DIRECTORY, DARFACE_DIRECTORY):
        aligned_directory = root
        search_roots = [root, root.parent]
    else:
        aligned_directory = (
            find_path(root, ADAFACE_DIRECTORY)
            or find_path(root, "tinyface", ADAFACE_DIRECTORY)
            or find_path(root, DARFACE_DIRECTORY)
        )
        search_roots = [root]
    for search_root in search_roots:
        for subdirectories in ((), ("Testing_Set",), ("tinyface", "Testing_Set"), (ADAFACE_DIRECTORY,)):
            protocol_path = find_path(search_root, *subdirectories, PROBE_FILE)
            if protocol_path:
                return protocol_path.parent, aligned_directory
    remedy = "Pass the directory into which TinyFace was extracted."
    raise make_input_error(str(root), f"Testing_Set/{PROBE_FILE}", "no such file", remedy)


def _group_images_by_stem(directory: Path) -> dict[str, list[Path]]:
    """Return the images by lower-case stem, because an aligned copy keeps each image's stem but not its extension."""
    paths_by_stem: dict[str, list[Path]] = {}
    for path in list_images(directory):
        paths_by_stem.setdefault(path.stem.lower(), []).append(path)
    return paths_by_stem


def _select_images(directory: Path, stems: list[str]) -> list[Path]:
    """Return the one image in `directory` that has each of `stems`."""
    paths_by_stem = _group_images_by_stem(directory)
    check_no_missing_images(directory, [stem for stem in stems if stem not in paths_by_stem])
    for stem in stems:
        if len(paths_by_stem[stem]) > 1:
            received = " and ".join(str(path.relative_to(directory)) for path in paths_by_stem[stem])
            raise make_input_error(str(directory), f"one image named {stem}", received, "Remove all but one.")
    return [paths_by_stem[stem][0] for stem in stems]
