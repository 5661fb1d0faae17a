"""`darface eval --errors`."""

import csv
from pathlib import Path

import numpy as np
import pytest

from darface_plugin.cli.eval import assign_error_directories
from darface_plugin.data import read_image
from darface_plugin.evaluation import scores as score_blocks
from darface_plugin.evaluation.gallery import GallerySet, evaluate_gallery
from darface_plugin.evaluation.lookup import escape_spreadsheet_text
from tests.evaluation import sets

FIRST_PROBE_TILE = np.s_[24:136, :112]
FIRST_GALLERY_TILE = np.s_[24:136, 112:224]


def write_errors(gallery, probes, output_directory, fuse=False):
    """Return the report and the CSV rows."""
    faces = GallerySet.from_folders(gallery, probes)
    report = evaluate_gallery(sets.embed_cell_means, faces, model="m", errors_directory=output_directory, fuse=fuse)
    with open(output_directory / "matches.csv", encoding="utf-8-sig", newline="") as file:
        return report, list(csv.DictReader(file))


def test_csv_lists_the_best_match_of_each_probe(gallery_and_probes, tmp_path, monkeypatch):
    monkeypatch.setattr(score_blocks, "PROBE_BLOCK_SIZE", 7)
    monkeypatch.setattr(score_blocks, "GALLERY_BLOCK_SIZE", 3)
    gallery, probes = gallery_and_probes
    report, rows = write_errors(gallery, probes, tmp_path / "errors")

    gallery_paths = sorted(gallery.glob("*/*"))
    gallery_vectors = sets.compute_reference_vectors([read_image(path) for path in gallery_paths])
    assert sorted(Path(row["probe"]) for row in rows) == sorted(probes.glob("*/*"))
    lookup = next(row for row in report.rows if row["metric"] == "lookup_tpir")
    for row in rows:
        scores = sets.compute_cosines(sets.compute_reference_vectors([read_image(row["probe"])]), gallery_vectors)[0]
        assert Path(row["best_match"]) == gallery_paths[scores.argmax()]
        assert float(row["score"]) == pytest.approx(scores.max(), abs=1e-5)
        assert (row["rank"] == "1") == (row["identity"] == row["best_match_identity"])
        assert (row["genuine_score"] == "") == (row["outcome"] == "true reject")
        assert row["outcome"].endswith("accept") == (scores.max() >= lookup["threshold"])
    assert sum(row["outcome"] == "true accept" for row in rows) == round(lookup["value"] * 24 / 100) > 0


def test_contact_sheets_start_with_the_worst_errors(gallery_and_probes, tmp_path):
    gallery, probes = gallery_and_probes
    _, rows = write_errors(gallery, probes, tmp_path / "errors")

    worst_accept = max((row for row in rows if row["rank"] != "1"), key=lambda row: float(row["score"]))
    sheet = read_image(tmp_path / "errors" / "false_accepts.png", None)
    assert np.array_equal(sheet[FIRST_PROBE_TILE], read_image(worst_accept["probe"]))
    assert np.array_equal(sheet[FIRST_GALLERY_TILE], read_image(worst_accept["best_match"]))

    worst_reject = min((row for row in rows if row["rank"]), key=lambda row: float(row["genuine_score"]))
    sheet = read_image(tmp_path / "errors" / "false_rejects.png", None)
    assert np.array_equal(sheet[FIRST_PROBE_TILE], read_image(worst_reject["probe"]))
    assert np.array_equal(sheet[FIRST_GALLERY_TILE], read_image(next((gallery / worst_reject["identity"]).iterdir())))


def test_fused_probes_are_listed_by_directory_and_names_stay_text(gallery_and_probes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gallery, probes = gallery_and_probes
    (probes / "p9").rename(probes / "007")
    (probes / "p10").rename(probes / "=1+1, Zoë")
    probes.rename("-camera")
    _, rows = write_errors(gallery, "-camera", tmp_path / "errors", fuse=True)
    assert len(rows) == 12
    assert {"'007", "'=1+1, Zoë", "p0"} <= {row["identity"] for row in rows}
    assert "'-camera/007" in {row["probe"] for row in rows}


@pytest.mark.parametrize("text", ["=A1", "+1", "-1", "@A1", "\t=1", " =1", "007", "1e5", "1/2", "TRUE", "March1", "'a"])
def test_text_that_a_spreadsheet_would_convert_is_escaped(text):
    assert escape_spreadsheet_text(text) == f"'{text}"


@pytest.mark.parametrize("text", ["ada", "Émile", "mary", "camera/007/1.png", "/data/1.png", "../1.png"])
def test_plain_text_is_not_escaped(text):
    assert escape_spreadsheet_text(text) == text


def test_each_model_gets_its_own_subdirectory():
    directories = assign_error_directories(Path("errors"), ["a/m.pt", "a_m.pt", "../m.pt", ".."]).values()
    assert len(set(directories)) == 4
    assert all(directory.resolve().parent == Path("errors").resolve() for directory in directories)
