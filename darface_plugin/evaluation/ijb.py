"""IJB-B and IJB-C: 1:1 verification and 1:N identification on the same templates, as in the paper's Table 2."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from darface_plugin.data.images import read_image
from darface_plugin.data.template import align_face
from darface_plugin.evaluation.embedding import embed_images
from darface_plugin.evaluation.identification import identify_probes
from darface_plugin.evaluation.ijb_meta import IJB, TemplateList
from darface_plugin.evaluation.report import TAR_AT_FAR, Report, Subject, get_resolved_fars
from darface_plugin.evaluation.scores import compute_pair_scores
from darface_plugin.evaluation.verification import compute_roc
from darface_plugin.models.embedder import Embed


def pool_templates(vectors: np.ndarray, weights: np.ndarray, templates: np.ndarray, media: np.ndarray) -> np.ndarray:
    """Average the weighted embeddings within each media, and sum the media of each template.

    Args:
        vectors: The embedding of each image, with shape (N, D).
        weights: The weight of each image.
        templates: The template of each image, numbered from 0.
        media: The media id of each image.

    Returns:
        One embedding per template, not normalised.
    """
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
    """Align and embed each crop, and pool the embeddings by detector score.

    Args:
        embed: The model.
        ijb: The dataset.
        title: Names the images in the progress bar and in error messages.
        progress: Report progress on standard error.

    Returns:
        One embedding per template, not normalised.
    """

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
    ranks = []
    for gallery in galleries:
        gallery_ranks, _ = identify_probes(
            probe_vectors, templates[gallery.templates], probes.subjects, gallery.subjects
        )
        ranks.append(gallery_ranks)
    return np.concatenate(ranks)
