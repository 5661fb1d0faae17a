"""The gallery protocol: metrics, identity names, pooling, the lookup threshold and acquisition failures."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from darface_plugin.data import read_image
from darface_plugin.errors import DArFaceError
from darface_plugin.evaluation.gallery import GallerySet, evaluate_gallery
from darface_plugin.evaluation.lookup import score_gallery
from darface_plugin.evaluation.report import Subject
from darface_plugin.models.small import SmallNet
from tests.evaluation import sets
from tests.support import run_darface

SUBJECT = Subject("m", "gallery", "c")


def evaluate_directories(gallery, probes, fuse=False):
    return evaluate_gallery(sets.embed_cell_means, GallerySet.from_folders(gallery, probes), model="m", fuse=fuse)


def get_rows_by_metric(report):
    return {row["metric"]: row for row in report.rows}


def embed_files(paths):
    return sets.compute_reference_vectors([read_image(path) for path in paths])


def simulate_failures(output_directory, paths):
    """Delete aligned faces, and list their source photos as `darface align` does."""
    lines = [f"{path.relative_to(output_directory).with_suffix('.jpg')}\tno face found\n" for path in paths]
    (output_directory / "_no_face.txt").write_text("".join(lines))
    for path in paths:
        path.unlink()


@given(st.integers(0, 999), st.integers(1, 12))
def test_metrics_match_brute_force(seed, images_per_identity):
    rng = np.random.default_rng(seed)
    gallery_labels = np.repeat(np.arange(9), images_per_identity)
    probe_labels = np.arange(60) % 14
    centres = rng.normal(size=(14, 6))
    gallery = rng.normal(centres[gallery_labels])
    probes = rng.normal(centres[probe_labels])
    rows = get_rows_by_metric(score_gallery(SUBJECT, probes, gallery, probe_labels, gallery_labels).report)

    scores = sets.compute_cosines(probes, gallery)
    is_genuine = probe_labels[:, None] == gallery_labels
    is_enrolled = is_genuine.any(1)
    sorted_hits = sets.sort_hits(scores, is_genuine)
    precisions = [(np.cumsum(hits) / np.arange(1, len(hits) + 1))[hits].mean() for hits in sorted_hits]
    assert rows["mAP"]["value"] == pytest.approx(100 * np.mean(precisions))
    assert rows["rank5"]["value"] == pytest.approx(sets.compute_rank_percent(scores, is_genuine, 5))
    identified_scores = np.where([hits[0] for hits in sorted_hits], scores[is_enrolled].max(1), -2)
    for metric, genuine_scores, impostor_scores, false_rate in (
        ("tar@far=1e-2", scores[is_genuine], scores[~is_genuine], 0.01),
        ("tpir@fpir=1e-1", identified_scores, scores[~is_enrolled].max(1), 0.1),
    ):
        threshold = rows[metric]["threshold"] - 1e-9
        assert np.mean(impostor_scores >= threshold) <= false_rate < np.mean(impostor_scores >= threshold - 1.01e-4)
        expected = sets.compute_tar_percent(genuine_scores, impostor_scores, false_rate)
        assert rows[metric]["value"] == pytest.approx(expected)
    lookup = rows["lookup_tpir"]
    assert lookup["threshold"] == pytest.approx(scores[~is_genuine].max() + 5e-5, abs=5.1e-5)
    assert lookup["value"] == pytest.approx(100 * np.mean(identified_scores >= lookup["threshold"]))


def measure_lookup_fpirs(gallery_size, probes_per_identity, nonenrolled_count=0, **options):
    """Return the mean stated FPIR, and the mean FPIR of held-out identities. One identity's probes are correlated."""
    rng = np.random.default_rng(0)
    gallery_labels = np.arange(gallery_size)
    probe_labels = np.repeat(np.arange(gallery_size + nonenrolled_count), probes_per_identity)
    fpirs = []
    for _ in range(150):
        centres = rng.normal(size=(gallery_size + nonenrolled_count, 32))
        gallery = rng.normal(centres[gallery_labels], 0.5)
        probes = rng.normal(centres[probe_labels], 0.7)
        result = score_gallery(SUBJECT, probes, gallery, probe_labels, gallery_labels, intervals=False, **options)
        row = get_rows_by_metric(result.report)["lookup_tpir"]
        held_out_scores = sets.compute_cosines(rng.normal(size=(500, 32)), gallery).max(1)
        fpirs.append((row["fpir"] / 100, np.mean(held_out_scores >= row["threshold"])))
    return np.mean(fpirs, axis=0)


@pytest.mark.parametrize(
    ("gallery_size", "probes_per_identity", "min_ratio"), [(2, 4, 0.5), (2, 50, 0.3), (5, 4, 0.7), (20, 10, 0.6)]
)
def test_stated_fpir_covers_that_of_held_out_identities(gallery_size, probes_per_identity, min_ratio):
    stated_fpir, actual_fpir = measure_lookup_fpirs(gallery_size, probes_per_identity)
    assert min_ratio < actual_fpir / stated_fpir < 1.1


@pytest.mark.parametrize(("gallery_size", "nonenrolled_count", "fpir"), [(2, 60, 0.05), (30, 0, 0.1), (100, 0, 0.01)])
def test_lookup_threshold_meets_the_chosen_fpir(gallery_size, nonenrolled_count, fpir):
    stated_fpir, actual_fpir = measure_lookup_fpirs(gallery_size, 4, nonenrolled_count, fpir=fpir)
    assert stated_fpir == pytest.approx(fpir, rel=0.1)
    assert 0.6 * fpir < actual_fpir < 1.1 * fpir


def test_lookup_threshold_also_rejects_the_actual_nonenrolled_probes():
    rng = np.random.default_rng(0)
    gallery = np.eye(50)
    probe_labels = np.append(np.arange(998) % 50, [50, 51])
    lookalikes = gallery[:2] + 0.5 * gallery[2:4]
    probes = np.concatenate([rng.normal(gallery[probe_labels[:998]], 0.05), lookalikes])
    result = score_gallery(SUBJECT, probes, gallery, probe_labels, np.arange(50))
    assert result.threshold.cosine == pytest.approx(1.25**-0.5, abs=1e-4)
    assert f"recommended lookup threshold for m is cos {result.threshold.cosine:.4f}" in result.report.notes[-1]


def test_fpir_option_sets_the_threshold_and_piped_cells_are_not_split(gallery_and_probes, tmp_path):
    gallery, probes = gallery_and_probes
    models = [tmp_path / f"a_model_with_a_long_name_{index}.pt" for index in range(3)]
    for path in models:
        torch.save(SmallNet().state_dict(), path)
    arguments = ["eval", *models, "--gallery", gallery, "--probes", probes]
    output = run_darface(*arguments)
    assert "too few for an FPIR of 1%" in output
    assert re.search(r"same model +tar@far=1e-2( +[\d.]+ at cos -?[\d.]+){3}", output)
    assert re.search(" +".join(path.stem for path in models), output)
    assert "accept up to 50% of" in run_darface(*arguments, "--fpir", 0.5)
    for fpir in (0, 1, "nan"):
        with pytest.raises(DArFaceError, match="--fpir: expected a fraction above 0 and below 1"):
            run_darface(*arguments, "--fpir", fpir)


def test_gallery_model_embeds_the_gallery_for_every_model(gallery_and_probes, tmp_path):
    gallery, probes = gallery_and_probes
    models = [tmp_path / "old.pt", tmp_path / "new.pt"]
    for seed, path in enumerate(models):
        torch.manual_seed(seed)
        torch.save(SmallNet().state_dict(), path)

    def run_eval(*options):
        json_path = tmp_path / "out.json"
        output = run_darface("eval", *models, "--gallery", gallery, "--probes", probes, "--json", json_path, *options)
        assert "8 images of 8 identities, against 24 probes of 8 of them, and 16 of 4 others" in " ".join(
            output.split()
        )
        return {(row["model"], row["metric"]): row for row in json.loads(json_path.read_text())}

    own_gallery = run_eval()
    old_gallery = run_eval("--gallery-model", models[0])
    assert own_gallery["old", "mAP"]["value"] == old_gallery["old", "mAP"]["value"]
    assert "interval" not in own_gallery["old", "mAP"]
    row = old_gallery["new", "mAP"]
    assert row["value"] < own_gallery["new", "mAP"]["value"]
    assert row["protocol"] == "gallery"
    assert row["difference"] == row["value"] - own_gallery["old", "mAP"]["value"]
    assert row["interval"][0] < row["difference"] < row["interval"][1]


def test_flat_badges_letter_case_and_duplicates_do_not_change_results(gallery_and_probes, tmp_path):
    gallery, probes = gallery_and_probes
    expected = evaluate_directories(gallery, probes).rows
    (tmp_path / "badges").mkdir()
    for path in gallery.glob("*/*"):
        shutil.copy(path, tmp_path / "badges" / f"{path.parent.name.upper()}.png")
        shutil.copy(path, probes / path.parent.name / "badge.png")
    report = evaluate_directories(tmp_path / "badges", probes)
    assert report.rows == expected
    assert "8 images are duplicates" in "".join(report.notes)
    with pytest.raises(DArFaceError, match="only duplicates"):
        GallerySet.from_folders(gallery, gallery)


@pytest.mark.parametrize(
    ("first_name", "second_name"),
    [("p0.jpg", "p0.png"), ("p0.jpg.png", "p0.png.png"), ("p0.png", "P0 .PNG"), ("p0.png", "P0/1.png")],
)
def test_two_badges_of_one_name_are_one_identity(gallery_and_probes, tmp_path, first_name, second_name):
    gallery, probes = gallery_and_probes
    shutil.move(probes / "p0" / "1.png", gallery / "p0")
    expected = evaluate_directories(gallery, probes).rows
    if "/" not in second_name:
        for label in range(1, 8):
            (gallery / f"p{label}" / f"{4 * label}.png").rename(gallery / f"p{label}.png")
    (gallery / "p0" / "0.png").rename(gallery / first_name)
    (gallery / "p0" / "1.png").rename(tmp_path / "second.png")
    (gallery / second_name).parent.mkdir(exist_ok=True)
    (tmp_path / "second.png").rename(gallery / second_name)
    report = evaluate_directories(gallery, probes)
    assert "9 images of 8 identities" in report.notes[0]
    assert [row["value"] for row in report.rows] == pytest.approx([row["value"] for row in expected])


def test_directories_that_differ_in_letter_case_are_one_identity(gallery_and_probes):
    gallery, probes = gallery_and_probes
    if (gallery / "P0").exists():
        pytest.skip("needs a case-sensitive file system")
    shutil.move(probes / "p0" / "1.png", gallery / "p0")
    expected = sets.get_figures(evaluate_directories(gallery, probes))
    for path in (gallery / "p0" / "1.png", probes / "p9" / "36.png"):
        upper_case_directory = path.parent.with_name(path.parent.name.upper())
        upper_case_directory.mkdir()
        shutil.move(path, upper_case_directory)
    report = evaluate_directories(gallery, probes)
    assert sets.get_figures(report) == pytest.approx(expected)
    assert "9 images of 8 identities, against 23 probes of 8 of them, and 16 of 4 others" in report.notes[0]
    assert "'P0' = 'p0'" in "".join(report.notes)


def test_top_level_badge_is_enrolled_and_top_level_probe_is_named(gallery_and_probes):
    gallery, probes = gallery_and_probes
    (probes / "p8" / "32.png").rename(gallery / "p8.png")
    (probes / "p9" / "36.png").rename(probes / "unsorted.png")
    notes = evaluate_directories(gallery, probes).notes
    assert "9 images of 9 identities, against 27 probes of 9 of them, and 11 of 3 others" in notes[0]
    assert any("enrolled under their file names" in note and "p8.png" in note for note in notes)
    assert any("excluded" in note and "unsorted.png" in note for note in notes)


def test_many_top_level_images_beside_subdirectories_are_refused(gallery_and_probes):
    gallery, probes = gallery_and_probes
    for path in list((probes / "p8").iterdir()):
        shutil.move(path, probes)
    with pytest.raises(DArFaceError, match=r"4 images beside the subdirectories, such as 32\.png"):
        GallerySet.from_folders(gallery, probes)


def test_fuse_scores_the_summed_embedding_of_each_innermost_directory(gallery_and_probes):
    gallery, probes = gallery_and_probes
    (probes / "p0" / "track_2").mkdir()
    shutil.move(probes / "p0" / "1.png", probes / "p0" / "track_2")
    report = evaluate_directories(gallery, probes, fuse=True)

    directories = sorted({path.parent for path in probes.rglob("*.png")})
    pooled = [embed_files(directory.glob("*.png")).sum(0) for directory in directories]
    gallery_paths = sorted(gallery.glob("*/*"))
    scores = sets.compute_cosines(pooled, embed_files(gallery_paths))
    probe_names = np.array([directory.relative_to(probes).parts[0] for directory in directories])
    is_genuine = probe_names[:, None] == [path.parent.name for path in gallery_paths]
    values = sets.get_figures(report)
    assert "against 9 probes of 8 of them, and 4 of 4 others" in report.notes[0]
    assert values["same model, fused", "rank1"] == pytest.approx(sets.compute_rank_percent(scores, is_genuine, 1))
    expected_threshold = scores[~is_genuine].max() + 5e-5
    assert get_rows_by_metric(report)["lookup_tpir"]["threshold"] == pytest.approx(expected_threshold, abs=5.1e-5)


def test_probes_may_have_more_tracks_than_identities(gallery_and_probes, tmp_path):
    gallery, probes = gallery_and_probes
    for path in probes.glob("p[01]/*"):
        track_directory = tmp_path / "camera" / path.parent.name / f"track_{path.stem}"
        track_directory.mkdir(parents=True)
        shutil.copy(path, track_directory)
    assert "against 6 probes of 2 of them" in evaluate_directories(gallery, tmp_path / "camera", fuse=True).notes[0]


@pytest.mark.parametrize("aligned_together", [False, True])
def test_failures_to_acquire_are_reported_beside_rank1(gallery_and_probes, tmp_path, aligned_together):
    gallery, probes = gallery_and_probes
    failed_paths = [*probes.glob("p0/*"), probes / "p1" / "5.png", probes / "p9" / "36.png"]
    simulate_failures(tmp_path if aligned_together else probes, failed_paths)

    report = evaluate_directories(gallery, probes)
    rows = get_rows_by_metric(report)
    assert rows["failure_to_acquire"]["value"] == pytest.approx(100 * 5 / 40)
    assert 0 < rows["rank1_with_failures"]["value"] == pytest.approx(rows["rank1"]["value"] * 20 / 24)
    assert "no face in 5 of 40 probes" in report.notes[-1]

    fused_rows = get_rows_by_metric(evaluate_directories(gallery, probes, fuse=True))
    assert fused_rows["failure_to_acquire"]["value"] == pytest.approx(100 / 12)
    assert fused_rows["rank1_with_failures"]["value"] == pytest.approx(fused_rows["rank1"]["value"] * 7 / 8)


def test_centre_crops_from_keep_all_are_not_failures(gallery_and_probes):
    gallery, probes = gallery_and_probes
    expected = evaluate_directories(gallery, probes).rows
    (probes / "_no_face.txt").write_bytes(b"\xef\xbb\xbfp0/1.jpg\tno face found\r\n\r\n")
    assert evaluate_directories(gallery, probes).rows == expected


def test_failure_to_enrol_is_named(gallery_and_probes):
    gallery, probes = gallery_and_probes
    simulate_failures(gallery, [gallery / "p3" / "12.png"])
    assert "failure to enrol: darface align found no face for p3." in "".join(
        evaluate_directories(gallery, probes).notes
    )
