"""The conditions `random warp` and `worst warp`."""

import itertools

import cv2
import numpy as np
import pytest

from darface_plugin import AdversarialDeformer
from darface_plugin.errors import DArFaceError
from darface_plugin.evaluation.folder import FaceSet, evaluate_folder
from darface_plugin.evaluation.robustness import WARP_SIZES, warp_image
from tests.evaluation import sets

LABELS, IMAGES = sets.draw_faces(people=4, images_per_identity=4)
IMAGES = (0.6 * IMAGES[4 * LABELS] + 0.4 * IMAGES).astype(np.uint8)  # Every clean image is identified.
FACES = FaceSet.from_arrays(LABELS, {"clean": IMAGES})
DEFORMER = AdversarialDeformer({"resolution": None})


def evaluate_warps(embed, faces=FACES, **options):
    return evaluate_folder(embed, faces, model="m", downsample=(), robustness=True, **options)


def test_warp_has_the_documented_units():
    matrix = cv2.getRotationMatrix2D((55.5, 55.5), np.degrees(0.1), 1.2)
    rotated = cv2.warpAffine(IMAGES[0], matrix, (112, 112))
    assert np.abs(warp_image(DEFORMER, IMAGES[0], np.array([0.1, 0.2, 0, 0])).astype(int) - rotated).mean() < 1
    shifted = warp_image(DEFORMER, IMAGES[0], np.array([0, 0, 7 / 56, 0]))
    assert np.array_equal(shifted[:, 7:], IMAGES[0][:, :-7])
    assert not shifted[:, :7].any()


def test_results_match_an_exhaustive_search_by_margin():
    figures = sets.get_figures(evaluate_warps(sets.embed_cell_means))
    gallery = sets.compute_reference_vectors(IMAGES)
    is_impostor = LABELS[:, None] != LABELS
    is_genuine = ~is_impostor & ~np.eye(len(LABELS), dtype=bool)

    def compute_margins(warps):
        views = [warp_image(DEFORMER, image, warp) for image, warp in zip(IMAGES, warps)]
        scores = sets.compute_cosines(sets.compute_reference_vectors(views), gallery)
        return np.where(is_genuine, scores, -2).max(1) - np.where(is_impostor, scores, -2).max(1)

    rng = np.random.default_rng(0)
    rng.permutation(len(LABELS))
    margins = []
    for size in WARP_SIZES:
        margins.append(compute_margins(size * rng.uniform(-1, 1, (len(LABELS), 4))))
        assert figures["random warp", f"rank1@size={size:g}"] == pytest.approx(100 * np.mean(margins[-1] > 0))
        margins += [compute_margins(np.tile(warp, (16, 1))) for warp in itertools.product({-size, size}, repeat=4)]
        assert figures["worst warp", f"rank1@size={size:g}"] == pytest.approx(100 * np.mean(np.min(margins, 0) > 0))
    assert figures["worst warp", "rank1@size=0"] == figures["clean", "rank1"]
    assert figures["worst warp", "rank1"] == figures["worst warp", "rank1@size=0.1"]
    assert 0 < figures["worst warp", "rank1"] < figures["random warp", "rank1"]


def test_every_model_gets_the_same_candidates_of_a_sample_of_the_mated_probes():
    faces = FaceSet.from_arrays(np.append(LABELS[:12], [10, 11, 12, 13]), {"clean": IMAGES})

    def record_views(embed):
        views = set()

        def embed_and_record(images):
            views.update(hash(image.numpy().tobytes()) for image in images)
            return embed(images)

        report = evaluate_warps(embed_and_record, faces, warp_probes=3)
        assert "3 of 12 probes" in "".join(report.notes)
        return views

    # The constant model fails at once, so it sees the clean images and the random warps, but no corner.
    constant_views = record_views(lambda images: images.new_ones(len(images), 2))
    assert len(constant_views) == 2 * (16 + 3 * 4)
    assert constant_views < record_views(sets.embed_cell_means)


def test_invalid_probe_count_and_taken_condition_name_are_refused():
    with pytest.raises(DArFaceError, match="warp_probes: expected an integer of 1 or more"):
        evaluate_warps(sets.embed_cell_means, warp_probes=0)
    with pytest.raises(DArFaceError, match="Condition worst warp"):
        evaluate_warps(sets.embed_cell_means, FaceSet.from_arrays(LABELS, {"clean": IMAGES, "worst warp": IMAGES}))
