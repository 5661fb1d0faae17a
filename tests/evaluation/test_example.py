"""examples/enrol_and_match.py, with stub models and with insightface's."""

import runpy
import shutil
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

from darface_plugin.data import read_image, to_model_input, write_image
from darface_plugin.data.template import TEMPLATE
from darface_plugin.training.demo.data import load_built_in_faces
from tests.conftest import ROOT
from tests.evaluation import sets


@pytest.fixture(scope="module")
def example():
    pytest.importorskip("insightface")
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "enrol_and_match.py")))


def detect_aligned_face(image):
    """Return a small box with wrong landmarks and a large box with the template, or nothing for a black image."""
    face_count = 2 if image.any() else 0
    boxes = np.array([[0, 0, 20, 20, 0.9], [0, 0, 112, 112, 0.8]])
    return boxes[:face_count], np.stack([TEMPLATE / 5, TEMPLATE])[:face_count]


def embed_bgr_faces(faces):
    rgb_faces = np.stack(faces)[..., ::-1].copy()
    return sets.embed_cell_means(to_model_input(torch.from_numpy(rgb_faces))).numpy()


def test_example_computes_the_score_of_eval_with_fuse(example, gallery_and_probes, tmp_path):
    gallery, probes = gallery_and_probes
    (tmp_path / "badges").mkdir()
    badge_paths = sorted(gallery.glob("*/*"))
    for path in badge_paths:
        shutil.copy(path, tmp_path / "badges" / f"{path.parent.name}.png")
    frame_vectors = sets.compute_reference_vectors([read_image(path) for path in (probes / "p2").iterdir()])
    badge_vectors = sets.compute_reference_vectors([read_image(path) for path in badge_paths])
    expected_scores = sets.compute_cosines([frame_vectors.sum(0)], badge_vectors)[0]
    write_image(probes / "p2" / "no_face.png", np.zeros((112, 112, 3), np.uint8))
    app = SimpleNamespace(
        det_model=SimpleNamespace(detect=detect_aligned_face),
        models={"recognition": SimpleNamespace(get_feat=embed_bgr_faces)},
    )

    enrolled = example.enrol_gallery(app, tmp_path / "badges")
    probe = example.pool_frames(app, probes / "p2")

    best_score = pytest.approx(expected_scores.max(), abs=1e-4)
    assert example.match_probe(probe, enrolled, expected_scores.max() - 0.01) == ("p2", best_score)
    assert example.match_probe(probe, enrolled, expected_scores.max() + 0.01) == (None, best_score)


@pytest.mark.upstream
def test_example_identifies_an_enrolled_face_and_rejects_another(example, real_models, tmp_path):
    (tmp_path / "models" / "pack").mkdir(parents=True)
    for name in ("det_500m.onnx", "w600k_mbf.onnx"):
        shutil.copy(real_models / name, tmp_path / "models" / "pack")
    faces = load_built_in_faces()

    def write_photo(relative_path, label, index):
        face = faces.images[faces.labels == label][index].numpy()
        write_image(tmp_path / relative_path, cv2.copyMakeBorder(face, 100, 100, 100, 100, cv2.BORDER_REPLICATE))

    for index in range(3):
        write_photo(f"badges/person_{index}.png", label=index, index=0)
        write_photo(f"enrolled/{index}.png", label=1, index=index + 1)
        write_photo(f"visitor/{index}.png", label=7, index=index)
    options = ["--pack", "pack", "--root", str(tmp_path), "--threshold", "0.4"]
    assert example.main([str(tmp_path / "badges"), str(tmp_path / "enrolled"), *options])[0] == "person_1"
    assert example.main([str(tmp_path / "badges"), str(tmp_path / "visitor"), *options])[0] is None
