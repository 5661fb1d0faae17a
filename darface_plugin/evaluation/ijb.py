"""IJB-B and IJB-C: 1:1 verification and 1:N identification on the same templates, as in the paper's Table 2.

The protocols are those of Whitelam et al., "IARPA Janus Benchmark-B Face Dataset" (2017), and Maze et al., "IARPA Janus
Benchmark-C: Face Dataset and Protocol" (2018).
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darface_plugin.data.images import read_image
from darface_plugin.data.template import align_face
from darface_plugin.errors import make_input_error
from darface_plugin.evaluation.embedding import embed_images
from darface_plugin.evaluation.layout import check_no_missing_images, find_path, require_path
from darface_plugin.evaluation.report import TAR_AT_FAR, Report, Subject, get_resolved_fars
from darface_plugin.evaluation.scores import compute_pair_scores, compute_roc, identify_probes
from darface_plugin.evaluation.tables import read_table
from darface_plugin.models.loading import Embed

GALLERY_LETTERS = {"ijbb": "S", "ijbc": "G"}
COORDINATE_COLUMNS = ["x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4", "x5", "y5"]
MAX_COORDINATE = 1e5
MIN_LANDMARK_SPREAD = 0.01
MAX_DETECTOR_SCORE = 1e6
REMEDY = "Use the unedited meta files of one release."


class TemplateList(NamedTuple):
    """The template indices of a 1:N probe set or gallery, and the subject id of each."""

    templates: np.ndarray
    subjects: np.ndarray


@dataclass(frozen=True)
class IJB:
    """The images and protocols of IJB-B or IJB-C.

    Attributes:
        name: `ijbb` or `ijbc`.
        images: The path of each loose crop.
        landmarks: The five (x, y) points of each image, in pixels, with shape (N, 5, 2).
        detector_scores: The weight of each image in its template.
        templates: The template of each image, numbered from 0 in the order of the template ids.
        media: The media id of each image. The frames of one video share it.
        pairs: The first and the second template of each 1:1 pair.
        is_genuine: For each 1:1 pair, whether both templates have the same subject.
        identification_lists: The 1:N probes and the two galleries, or None if their files are absent.
    """

    name: str
    images: list[str]
    landmarks: np.ndarray
    detector_scores: np.ndarray
    templates: np.ndarray
    media: np.ndarray
    pairs: tuple[np.ndarray, np.ndarray]
    is_genuine: np.ndarray
    identification_lists: tuple[TemplateList, TemplateList, TemplateList] | None

    @classmethod
    def from_folder(cls, path: str | os.PathLike[str]) -> IJB:
        """Read insightface's release of IJB-B or IJB-C.

        Args:
            path: A directory with `loose_crop/` and `meta/`.

        Returns:
            The set.

        Raises:
            DArFaceError: If a meta file is missing, malformed or inconsistent with another, or an image is missing.
        """
        meta_directory = require_path(Path(path), "meta")
        crop_directory = require_path(Path(path), "loose_crop")
        names = [name for name in GALLERY_LETTERS if find_path(meta_directory, f"{name}_face_tid_mid.txt")]
        if len(names) != 1:
            expected = "either ijbb_face_tid_mid.txt or ijbc_face_tid_mid.txt"
            received = "both" if names else "neither"
            raise make_input_error(str(meta_directory), expected, received, "Keep each set in its own directory.")
        name = names[0]

        member_path = require_path(meta_directory, f"{name}_face_tid_mid.txt")
        members = read_table(member_path, {"name": str, "template": int, "media": int})
        template_ids, templates = np.unique(members["template"], return_inverse=True)
        face_path = require_path(meta_directory, f"{name}_name_5pts_score.txt")
        file_names, landmarks, detector_scores = _read_faces(face_path, members)
        pairs, is_genuine = _read_pairs(require_path(meta_directory, f"{name}_template_pair_label.txt"), template_ids)
        identification_lists = _read_identification_lists(meta_directory, name, template_ids)

        images = [os.path.join(crop_directory, file_name) for file_name in file_names]
        missing_names = [file_name for file_name, image in zip(file_names, images) if not os.path.isfile(image)]
        check_no_missing_images(crop_directory, missing_names)
        media = members["media"]
        return cls(name, images, landmarks, detector_scores, templates, media, pairs, is_genuine, identification_lists)


def _read_faces(path: Path, members: np.ndarray) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the file names, landmarks and detector scores, which correspond to `members` row by row."""
    faces = read_table(path, {"name": str, **dict.fromkeys(COORDINATE_COLUMNS, float), "score": float})
    file_names = [name.strip() for name in faces["name"]]
    member_names = [name.strip() for name in members["name"]]
    if len(file_names) != len(member_names):
        expected = f"{len(member_names):,} rows, as in the template list"
        raise make_input_error(str(path), expected, f"{len(file_names):,}", REMEDY)
    if file_names != member_names and set(file_names) == set(member_names):
        raise make_input_error(str(path), "images in the order of the template list", "another order", REMEDY)

    landmarks = np.stack([faces[column] for column in COORDINATE_COLUMNS], axis=1).reshape(-1, 5, 2)
    scores = faces["score"]
    is_valid = (np.abs(landmarks) < MAX_COORDINATE).all((1, 2))
    is_valid[is_valid] = np.ptp(landmarks[is_valid], axis=1).max(1) > MIN_LANDMARK_SPREAD
    is_valid &= (scores >= 0) & (scores < MAX_DETECTOR_SCORE)
    if not is_valid.all():
        expected = "five finite points that do not coincide, and a score of 0 or more"
        raise make_input_error(str(path), expected, f"other values for {file_names[np.argmin(is_valid)]}", REMEDY)
    weightless_templates = np.setdiff1d(members["template"], members["template"][scores > 0])
    if len(weightless_templates):
        received = f"none in template {weightless_templates[0]}"
        raise make_input_error(str(path), "a score above 0 in each template", received, REMEDY)
    return file_names, landmarks, scores


def _read_pairs(path: Path, template_ids: np.ndarray) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    """Return the template indices of the 1:1 pairs, and whether each pair is genuine."""
    pairs = read_table(path, {"template1": int, "template2": int, "label": int})
    labels = np.unique(pairs["label"]).tolist()
    if labels != [0, 1]:
        raise make_input_error(str(path), "the labels 0 and 1", labels[:5], REMEDY)
    first = _find_template_indices(path, pairs["template1"], template_ids)
    second = _find_template_indices(path, pairs["template2"], template_ids)
    return (first, second), pairs["label"] == 1


def _read_identification_lists(
    meta_directory: Path, name: str, template_ids: np.ndarray
) -> tuple[TemplateList, TemplateList, TemplateList] | None:
    """Return the 1:N probes and both galleries, or None if none of their three files exists."""
    letter = GALLERY_LETTERS[name]
    file_names = [f"{name}_1N_{part}.csv" for part in ("probe_mixed", f"gallery_{letter}1", f"gallery_{letter}2")]
    if not any(find_path(meta_directory, file_name) for file_name in file_names):
        return None
    paths = [require_path(meta_directory, file_name) for file_name in file_names]
    probes, first_gallery, second_gallery = [_read_template_list(path, template_ids) for path in paths]

    gallery_names = " and ".join(file_names[1:])
    gallery_subjects = np.concatenate([first_gallery.subjects, second_gallery.subjects])
    subjects, template_counts = np.unique(gallery_subjects, return_counts=True)
    if template_counts.max() > 1:
        received = f"{template_counts.max()} for subject {subjects[template_counts.argmax()]}"
        raise make_input_error(gallery_names, "one template per subject", received, REMEDY)
    nonmated_subjects = np.setdiff1d(probes.subjects, subjects)
    if len(nonmated_subjects):
        raise make_input_error(gallery_names, "every probe's subject", f"no subject {nonmated_subjects[0]}", REMEDY)
    return probes, first_gallery, second_gallery


def _read_template_list(path: Path, template_ids: np.ndarray) -> TemplateList:
    """Return the distinct templates of a 1:N file, which repeats each template once per image."""
    rows = np.unique(read_table(path, {"template_id": int, "subject_id": int}, allow_header=True))
    listed_ids = rows["template_id"]
    repeated_ids = listed_ids[1:][listed_ids[1:] == listed_ids[:-1]]
    if len(repeated_ids):
        raise make_input_error(str(path), "one subject per template", f"several for template {repeated_ids[0]}", REMEDY)
    return TemplateList(_find_template_indices(path, listed_ids, template_ids), rows["subject_id"])


def _find_template_indices(path: Path, listed_ids: np.ndarray, template_ids: np.ndarray) -> np.ndarray:
    """Return the index of each of `listed_ids`, which were read from `path`, in the sorted `template_ids`."""
    indices = np.searchsorted(template_ids, listed_ids).clip(max=len(template_ids) - 1).astype(np.int32)
    is_unknown = template_ids[indices] != listed_ids
    if is_unknown.any():
        received = f"template {listed_ids[is_unknown.argmax()]}"
        raise make_input_error(str(path), "templates that have images", received, REMEDY)
    return indices


def pool_templates(vectors: np.ndarray, weights: np.ndarray, templates: np.ndarray, media: np.ndarray) -> np.ndarray:
    """Average the weighted embeddings (N, D) within each media, and sum the media of each template, from 0 up."""
    import torch  # Deferred, so that the other protocols run without it.

    media_indices = np.unique(media, return_inverse=True)[1]
    group_keys = templates.astype(np.int64) * len(media_indices) + media_indices
    _, group_indices, group_sizes = np.unique(group_keys, return_inverse=True, return_counts=True)
    image_weights = (weights / group_sizes[group_indices]).astype(vectors.dtype)
    order = np.argsort(templates, kind="stable")
    template_sizes = np.bincount(templates)
    return torch.nn.functional.embedding_bag(
        torch.from_numpy(order),
        torch.from_numpy(vectors),
        offsets=torch.from_numpy(np.cumsum(template_sizes) - template_sizes),
        mode="sum",
        per_sample_weights=torch.from_numpy(image_weights[order]),
    ).numpy()


def embed_templates(embed: Embed, ijb: IJB, *, title: str, progress: bool = False) -> np.ndarray:
    """Align and embed each crop, and pool by detector score into one unnormalized embedding per template."""

    def load_aligned_image(index: int) -> np.ndarray:
        return align_face(read_image(ijb.images[index], size=None), ijb.landmarks[index])

    vectors = embed_images(embed, load_aligned_image, len(ijb.images), title=title, progress=progress).vectors
    return pool_templates(vectors, ijb.detector_scores, ijb.templates, ijb.media)


def evaluate_ijb(embed: Embed, ijb: IJB, *, model: str, progress: bool = False) -> Report:
    """Evaluate 1:1 verification and, if the dataset has its files, 1:N identification.

    Args:
        embed: The model.
        ijb: The result of `IJB.from_folder`.
        model: The model's name in the report.
        progress: Report progress on standard error.

    Returns:
        TAR at FAR and rank-k, each under both conventions that published results use.

    Raises:
        DArFaceError: If an image or embedding is invalid.
    """
    templates = embed_templates(embed, ijb, title=f"{model}, {ijb.name}", progress=progress)
    scores = compute_pair_scores(templates, templates, *ijb.pairs)
    genuine_scores = scores[ijb.is_genuine]
    roc = compute_roc(genuine_scores, [scores[~ijb.is_genuine]])

    report = Report()
    images = f"{len(ijb.images):,} images"
    if ijb.identification_lists is not None:
        subjects = np.concatenate([template_list.subjects for template_list in ijb.identification_lists])
        images += f" of {len(np.unique(subjects)):,} identities"
    report.add_note(f"{ijb.name}: {images}, {len(templates):,} templates and {len(scores):,} pairs.")
    report.add_roc(Subject(model, ijb.name, "1:1"), roc, genuine_scores)
    for name, far in get_resolved_fars(roc.impostor_count).items():
        report.add_row(Subject(model, ijb.name, "1:1 nearest FAR"), f"{TAR_AT_FAR}={name}", roc.get_nearest_tar(far))
    report.add_note(f"{ijb.name}: 1:1 never exceeds the FAR. 1:1 nearest FAR may, as in the host's eval_ijbc.py.")
    if ijb.identification_lists is None:
        report.add_note(f"{ijb.name}: 1:N is omitted, because meta/ has no {ijb.name}_1N_*.csv files.")
        return report

    probes, *galleries = ijb.identification_lists
    merged_gallery = TemplateList(
        templates=np.concatenate([gallery.templates for gallery in galleries]),
        subjects=np.concatenate([gallery.subjects for gallery in galleries]),
    )
    merged_ranks = _rank_probes(templates, probes, [merged_gallery])
    report.add_ranks(Subject(model, ijb.name, "1:N merged galleries"), merged_ranks)
    report.add_ranks(Subject(model, ijb.name, "1:N separate galleries"), _rank_probes(templates, probes, galleries))
    report.add_note(f"{ijb.name}: merged galleries follows insightface's ijb_1n.py, and separate its ijb_evals.py.")
    return report


def _rank_probes(templates: np.ndarray, probes: TemplateList, galleries: Sequence[TemplateList]) -> np.ndarray:
    """Return the rank of each probe within the one of `galleries` that contains its subject."""
    probe_vectors = templates[probes.templates]
    searches = [
        identify_probes(probe_vectors, templates[gallery.templates], probes.subjects, gallery.subjects)
        for gallery in galleries
    ]
    return np.concatenate([ranks for ranks, _ in searches])
