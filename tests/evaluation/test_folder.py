"""The folder protocol, and the handling of faults in a directory of identities."""

import shutil

import cv2
import numpy as np
import PIL.Image
import pytest
import torch

from darface_plugin.data import write_image
from darface_plugin.errors import DArFaceError
from darface_plugin.evaluation.folder import MAX_IMAGE_COUNT, FaceSet, evaluate_folder
from darface_plugin.training.demo.data import load_built_in_faces
from tests.evaluation import sets

LABELS, CLEAN = sets.draw_faces(people=10)
SHIFTED = np.roll(CLEAN, 6, axis=1)
EXIF_ORIENTATION_TAG = 0x0112


def evaluate_faces(faces, embed=sets.embed_cell_means, downsample=(16,)):
    return evaluate_folder(embed, faces, model="m", downsample=downsample)


@pytest.fixture
def root(tmp_path):
    sets.write_identities(tmp_path / "Clean", LABELS, CLEAN)
    sets.write_identities(tmp_path / "shifted", LABELS, SHIFTED, "BMP")
    return tmp_path


@pytest.fixture
def identity_directory(tmp_path):
    return sets.write_identities(tmp_path / "people", LABELS, CLEAN)


def test_metrics_match_brute_force():
    downsampled = [cv2.resize(cv2.resize(image, (4, 4), interpolation=cv2.INTER_AREA), (112, 112)) for image in CLEAN]
    faces = FaceSet.from_arrays(LABELS, {"shifted": SHIFTED, "clean": CLEAN})
    values = sets.get_figures(evaluate_faces(faces, downsample=[4]))

    is_same_image = np.eye(len(LABELS), dtype=bool)
    is_impostor = LABELS[:, None] != LABELS
    is_genuine = ~is_impostor & ~is_same_image
    for condition, images in {"clean": CLEAN, "4px": downsampled, "shifted": SHIFTED}.items():
        scores = sets.compute_cosines(sets.compute_reference_vectors(images), sets.compute_reference_vectors(CLEAN))
        scores[is_same_image] = -2
        assert 0 < values[condition, "rank1"] < 100
        for rank in (1, 5, 20):
            assert values[condition, f"rank{rank}"] == pytest.approx(
                sets.compute_rank_percent(scores, is_genuine, rank)
            )
        for far in ("1e-1", "1e-2"):
            expected = sets.compute_tar_percent(scores[is_genuine], scores[is_impostor], float(far))
            assert values[condition, f"tar@far={far}"] == pytest.approx(expected)


def test_clean_pairs_count_once_towards_the_lowest_far():
    report = evaluate_faces(FaceSet.from_arrays(LABELS, {"clean": CLEAN}))
    assert ("16px", "tar@far=1e-3") in sets.get_figures(report)
    assert ("clean", "tar@far=1e-3") not in sets.get_figures(report)
    assert "720 impostor pairs cannot resolve a FAR of 1e-3" in report.notes[1]


def test_collapsed_model_scores_zero():
    constant = torch.linspace(-1, 2, 131)
    faces = FaceSet.from_arrays(LABELS, {"clean": CLEAN})
    report = evaluate_faces(faces, lambda images: constant.expand(len(images), -1))
    assert set(sets.get_figures(report).values()) == {0}


def test_identities_with_one_image_are_distractors():
    report = evaluate_faces(FaceSet.from_arrays(["a", "a", "b", "c"], {"clean": CLEAN[[0, 0, 4, 8]]}))
    assert sets.get_figures(report)["clean", "rank1"] == 100
    assert any("2 identities have one image" in note for note in report.notes)


def test_unrelated_files_are_ignored(root):
    (root / "notes.txt").write_text("unrelated")
    (root / "shifted" / "person 000" / "._0000.png").write_text("unrelated")
    (root / "empty" / "nobody").mkdir(parents=True)
    sets.write_identities(root / "__MACOSX", LABELS[:1], CLEAN)
    expected = evaluate_faces(FaceSet.from_arrays(LABELS, {"clean": CLEAN, "shifted": SHIFTED}))
    assert evaluate_faces(FaceSet.from_folder(root)).rows == expected.rows


def test_identity_may_be_named_clean(root):
    (root / "shifted" / "person 000").rename(root / "shifted" / "clean")
    faces = FaceSet.from_folder(root / "shifted")
    assert len(faces) == 40
    assert list(faces.conditions) == ["clean"]


@pytest.mark.parametrize("file_name", ["Clean/person 001/0005.png", "shifted/person 001/0005.BMP"])
def test_file_missing_from_one_condition_is_named(root, file_name):
    (root / file_name).unlink()
    with pytest.raises(DArFaceError, match=f"{file_name.split('/')[0]}: .*1 missing, such as person 001/0005"):
        FaceSet.from_folder(root)


def test_damaged_image_is_named(root):
    (root / "Clean/person 001/0005.png").write_text("damaged")
    with pytest.raises(DArFaceError, match=r"0005\.png"):
        FaceSet.from_folder(root)


@pytest.mark.parametrize(
    ("labels", "conditions", "message"),
    [
        (LABELS, {"other": CLEAN}, "one named clean"),
        (LABELS, {"clean": CLEAN[1:]}, r"uint8 \(40, 112, 112, 3\)"),
        (LABELS, {"clean": CLEAN / 255}, "received float64"),
        (LABELS * 0, {"clean": CLEAN}, "two or more identities"),
        (np.arange(40), {"clean": CLEAN}, "two or more images"),
        (LABELS, {"clean": CLEAN, "16px": CLEAN}, "Condition 16px"),
    ],
)
def test_invalid_sets_are_refused(labels, conditions, message):
    with pytest.raises(DArFaceError, match=message):
        evaluate_faces(FaceSet.from_arrays(labels, conditions))


@pytest.mark.parametrize("labels", [np.arange(MAX_IMAGE_COUNT + 2) // 2, np.arange(20_000) % 2])
def test_sets_over_the_size_limits_are_refused(labels):
    with pytest.raises(DArFaceError, match="evaluate on a sample"):
        FaceSet(labels, {"clean": CLEAN.__getitem__})


def add_duplicates(directory):
    for path in list(directory.glob("*/*")):
        shutil.copy(path, path.with_name(f"{path.stem} (1).png"))


def rotate_with_exif(directory):
    exif = PIL.Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = 6
    for path in directory.glob("*/*"):
        PIL.Image.open(path).transpose(PIL.Image.Transpose.ROTATE_90).save(path, exif=exif)


def add_symlink_cycle(directory):
    (directory / "all").symlink_to(directory)


def split_identity_by_letter_case(directory):
    (directory / "Person 003").mkdir(exist_ok=True)
    (directory / "person 003" / "0012.png").rename(directory / "Person 003" / "0012.png")


@pytest.mark.parametrize("modify", [add_duplicates, rotate_with_exif, add_symlink_cycle, split_identity_by_letter_case])
def test_equivalent_directories_give_equal_results(identity_directory, modify):
    expected = sets.get_figures(evaluate_faces(FaceSet.from_folder(identity_directory)))
    modify(identity_directory)
    assert sets.get_figures(evaluate_faces(FaceSet.from_folder(identity_directory))) == expected


def test_top_level_image_is_named(identity_directory):
    (identity_directory / "person 003" / "0012.png").rename(identity_directory / "unsorted.png")
    report = evaluate_faces(FaceSet.from_folder(identity_directory))
    assert "39 images" in report.notes[0]
    assert "unsorted.png" in report.notes[1]


def test_failure_to_acquire_rate_is_reported(identity_directory):
    lines = [f"person 000/failed_{index}.jpg\tno face found\n" for index in range(10)]
    (identity_directory / "_no_face.txt").write_text("".join(lines))
    values = sets.get_figures(evaluate_faces(FaceSet.from_folder(identity_directory)))
    assert values["clean", "failure_to_acquire"] == pytest.approx(20)


def test_parent_of_two_datasets_is_refused(gallery_and_probes, tmp_path):
    with pytest.raises(DArFaceError, match=r"such as .*probes"):
        FaceSet.from_folder(tmp_path)


def test_copied_identity_is_refused(identity_directory):
    shutil.copytree(identity_directory / "person 000", identity_directory / "person 000 copy")
    with pytest.raises(DArFaceError, match="each image under one identity"):
        FaceSet.from_folder(identity_directory)


def pad_image(image, horizontal, vertical):
    return cv2.copyMakeBorder(image, vertical, vertical, horizontal, horizontal, cv2.BORDER_REPLICATE)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda image, index: cv2.resize(image, (224, 224)), None),
        (lambda image, index: cv2.resize(image, (64 + index, 64 + index)), None),
        (lambda image, index: pad_image(image, 50, 50), "loose crops"),
        (lambda image, index: pad_image(image, 100, 30), "other shapes"),
        (lambda image, index: np.roll(pad_image(image, 200, 200), 37 * index, (0, 1)), "no face at the"),
    ],
)
def test_only_aligned_faces_are_accepted(tmp_path, transform, message):
    images = load_built_in_faces().images.numpy()
    for index in range(0, 200, 4):
        write_image(tmp_path / str(index // 20) / f"{index}.png", transform(images[index], index))
    assert len(FaceSet.from_folder(tmp_path, aligned=message is not None)) == 50
    if message:
        with pytest.raises(DArFaceError, match=f"{message}.*darface align"):
            FaceSet.from_folder(tmp_path)
