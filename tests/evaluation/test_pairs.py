"""The pairs protocol."""

import pickle

import numpy as np
import pytest
import torch

from darface_plugin.data.images import to_model_input
from darface_plugin.data.pairs import Pairs, load_pairs
from darface_plugin.errors import DArFaceError
from darface_plugin.evaluation.embedding import make_downsampling_loader
from darface_plugin.evaluation.pairs import compute_pair_accuracy, evaluate_pairs
from darface_plugin.evaluation.scores import compute_fold_accuracies
from tests.evaluation import sets

LABELS, IMAGES = sets.draw_faces()


def test_metrics_match_the_reference_at_each_resolution(tmp_path):
    image_indices = sets.write_pairs(tmp_path / "set.bin", LABELS, IMAGES)
    pairs = load_pairs(tmp_path / "set.bin")
    report = evaluate_pairs(sets.embed_cell_means, pairs, model="m", name="set", downsample=[2])

    downsampled = [make_downsampling_loader(IMAGES.__getitem__, 2)(index) for index in range(len(IMAGES))]
    expected = {}
    for condition, images in {"clean": IMAGES, "2px": downsampled}.items():
        vectors = sets.compute_reference_vectors(images)
        scores = sets.compute_cosines(vectors, vectors)[image_indices[:, 0], image_indices[:, 1]]
        accuracies = 100 * compute_fold_accuracies(scores, pairs.same)
        expected[condition, "accuracy"] = accuracies.mean()
        expected[condition, "accuracy_std"] = accuracies.std()
        expected[condition, "tar@far=1e-1"] = sets.compute_tar_percent(scores[pairs.same], scores[~pairs.same], 0.1)
    assert sets.get_figures(report) == pytest.approx(expected)
    assert {row["protocol"] for row in report.rows} == {"pairs:set"}


def test_repeated_image_is_embedded_once_and_counted_each_time_in_the_norm(tmp_path):
    image_indices = sets.write_pairs(tmp_path / "set.bin", LABELS, IMAGES).ravel()
    batch_sizes = []

    def embed_and_count(images):
        batch_sizes.append(len(images))
        return sets.embed_cell_means(images)

    result = compute_pair_accuracy(embed_and_count, load_pairs(tmp_path / "set.bin"))
    images = to_model_input(torch.from_numpy(IMAGES[image_indices]))
    norms = sets.embed_cell_means(torch.cat([images, images.flip(3)])).norm(dim=1)
    assert sum(batch_sizes) == 2 * len(set(image_indices))
    assert result.mean_norm == pytest.approx(norms.mean().item())


@pytest.mark.parametrize("is_genuine", [[True, False] * 4, [True] * 20, [False] * 20])
def test_sets_with_undefined_accuracy_are_refused(is_genuine):
    with pytest.raises(DArFaceError, match="at least 10 pairs"):
        compute_pair_accuracy(sets.embed_cell_means, Pairs([b""] * 2 * len(is_genuine), np.array(is_genuine)))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pair_file_may_hold_bytearrays(tmp_path, protocol):
    (tmp_path / "a.bin").write_bytes(pickle.dumps(([bytearray(b"\xffa"), bytearray(b"b")], [True]), protocol))
    assert load_pairs(tmp_path / "a.bin").images == [b"\xffa", b"b"]


def test_text_list_of_pairs_is_refused(tmp_path):
    (tmp_path / "pairs.txt").write_text("10\t300\nAbel_Pacheco\t1\t4\n")
    with pytest.raises(DArFaceError, match=r"a text file.*lfw\.bin"):
        load_pairs(tmp_path / "pairs.txt")
