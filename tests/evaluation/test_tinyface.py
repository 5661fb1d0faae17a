"""The TinyFace protocol."""

import shutil
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from darface_plugin.errors import DArFaceError
from darface_plugin.evaluation import tinyface
from darface_plugin.evaluation.tinyface import ADAFACE_DIRECTORY, PROBE_FILE, TinyFace, evaluate_tinyface, read_protocol
from tests.evaluation import sets

LABELS, CROPS = sets.draw_faces()
_, ALIGNED_CROPS = sets.draw_faces(seed=1)
OFFICIAL_DIRECTORY = "tinyface/Testing_Set"


@pytest.fixture
def subsets(tmp_path):
    return sets.write_tinyface(tmp_path, LABELS, CROPS, ALIGNED_CROPS)


@pytest.mark.parametrize(
    ("directory", "condition"),
    [("", "aligned"), (ADAFACE_DIRECTORY, "aligned"), ("tinyface", "unaligned"), (OFFICIAL_DIRECTORY, "unaligned")],
)
def test_metrics_match_brute_force_and_name_the_condition(tmp_path, subsets, directory, condition):
    (tmp_path / ADAFACE_DIRECTORY / "Gallery_Distractor" / "Thumbs.db").write_text("unrelated")
    report = evaluate_tinyface(sets.embed_cell_means, TinyFace.from_folder(tmp_path / directory), model="m")

    probes = subsets[0]
    gallery = np.concatenate(subsets[1:])
    vectors = sets.compute_reference_vectors(ALIGNED_CROPS if condition == "aligned" else CROPS)
    scores = sets.compute_cosines(vectors[probes], vectors[gallery])
    is_genuine = LABELS[probes, None] == LABELS[gallery]
    expected = {(condition, f"rank{rank}"): sets.compute_rank_percent(scores, is_genuine, rank) for rank in (1, 5, 20)}
    average_precisions = [sets.compute_trapezoid_precision(hits) for hits in sets.sort_hits(scores, is_genuine)]
    expected[condition, "mAP"] = 100 * np.mean(average_precisions)
    assert sets.get_figures(report) == pytest.approx(expected)
    assert any("not comparable" in note for note in report.notes) == (condition == "unaligned")
    assert "not the official set" in report.notes[0]
    assert {row["protocol"] for row in report.rows} == {"tinyface:partial"}


@pytest.mark.parametrize("file_stem", ["Probe/0_2", "Gallery_Match/0_3", "Gallery_Distractor/7_30"])
def test_missing_image_is_an_error(tmp_path, subsets, file_stem):
    (tmp_path / ADAFACE_DIRECTORY / f"{file_stem}.png").unlink()
    with pytest.raises(DArFaceError, match=f"1 missing, such as {file_stem.split('/')[1]}"):
        TinyFace.from_folder(tmp_path)


def test_official_protocol_needs_every_distractor(tmp_path, subsets, monkeypatch):
    monkeypatch.setattr(tinyface, "PROBE_COUNT", len(subsets[0]))
    monkeypatch.setattr(tinyface, "MATCH_COUNT", len(subsets[1]))
    with pytest.raises(DArFaceError, match="expected 153,428 images, received 8"):
        TinyFace.from_folder(tmp_path)


def test_two_images_with_one_stem_are_refused(tmp_path, subsets):
    shutil.copy(tmp_path / ADAFACE_DIRECTORY / "Probe/0_2.png", tmp_path / ADAFACE_DIRECTORY / "Probe/0_2.jpg")
    with pytest.raises(DArFaceError, match=r"0_2\.jpg and 0_2\.png"):
        TinyFace.from_folder(tmp_path)


@pytest.mark.parametrize(
    ("kind", "names", "ids", "message"),
    [
        ("gallery", ["0_0.jpg"], [1], "probe_set"),
        ("probe", ["0_0.jpg"], [1, 2], "1 names and 2 ids"),
        ("probe", ["0_0.jpg"], [-1], "non-negative integer ids"),
        ("probe", ["0_0.jpg"], [np.nan], "non-negative integer ids"),
        ("probe", ["0_0.jpg"], [99], "none for id 99"),
    ],
)
def test_invalid_protocol_files_are_refused(tmp_path, subsets, kind, names, ids, message):
    sets.write_protocol(tmp_path / OFFICIAL_DIRECTORY / PROBE_FILE, kind, names, ids)
    with pytest.raises(DArFaceError, match=message):
        TinyFace.from_folder(tmp_path)


@given(st.integers(0, 250))
def test_truncated_protocol_file_is_refused(tmp_path_factory, length):
    path = tmp_path_factory.getbasetemp() / "truncated.mat"
    sets.write_protocol(path, "probe", ["1_1.jpg", "2_1.jpg"], [1, 2])
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(DArFaceError, match=r"truncated\.mat"):
        read_protocol(path, "probe")


def test_directory_without_protocol_files_is_refused(tmp_path):
    with pytest.raises(DArFaceError, match=PROBE_FILE):
        TinyFace.from_folder(tmp_path / "absent")


def test_missing_scipy_names_the_extra(tmp_path, subsets, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.io", None)
    with pytest.raises(DArFaceError, match="`eval` extra"):
        TinyFace.from_folder(tmp_path)
