"""`darface demo`, `darface preview` and the example, as users run them."""

import json
import math
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from darface_plugin import DArFaceConfig, DArFaceError
from darface_plugin._utils.overrides import parse_variants
from darface_plugin.data.images import read_image, write_image
from darface_plugin.models.small import SmallNet
from darface_plugin.training.demo import data, study
from tests.support import run_darface


@pytest.fixture(scope="module")
def faces_directory(tmp_path_factory):
    """train/ with four identities, and test/clean and test/dark with three others."""
    root = tmp_path_factory.mktemp("identities")
    faces = data.load_built_in_faces()
    for index, (image, label) in enumerate(zip(faces.images[:70].numpy(), faces.labels.tolist())):
        copies = {"train": image} if label < 4 else {"test/clean": image, "test/dark": image // 2}
        for subdirectory, pixels in copies.items():
            write_image(root / subdirectory / f"p{label}" / f"{index}.png", pixels)
    return root


def test_the_built_in_study_tests_on_other_identities():
    training, test = data.make_built_in_study()
    assert (len(training.labels) + len(test), training.identity_count, test.labels.max() + 1) == (398, 20, 20)
    assert not {image.tobytes() for image in training.images.numpy()} & {
        test.conditions["clean"](index).tobytes() for index in range(len(test))
    }


def test_the_demo_shows_that_darface_helps_and_keeps_earlier_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "darface_demo").mkdir()
    output = run_darface("demo", "--steps", 80)
    out = tmp_path / "darface_demo_2"
    rows = json.loads((out / "results.json").read_text())
    assert all(set(row) >= {"model", "protocol", "condition", "metric", "value", "seed"} for row in rows)
    results = study.group_rank1_by_recipe(rows)
    assert list(results["off"]) == ["clean", "16px", "misaligned", "low quality"]
    assert results["darface"]["low quality"] > results["off"]["low quality"] + 5
    assert "step 16 of 80" in output and f"{results['darface']['misaligned'][0]:.1f}" in output
    assert read_image(out / "results.png").std() > 0 and read_image(out / "preview.png").std() > 0


def test_a_study_on_own_data_gives_models_that_eval_scores_identically(faces_directory, tmp_path):
    options = "--recipes", "off,paper", "--steps", 2, "--seeds", 2, "--set", "quality_probability=0.5"
    run_darface(
        "demo", "--data", faces_directory / "train", "--eval", faces_directory / "test", *options, "--out", tmp_path
    )
    rows = json.loads((tmp_path / "results.json").read_text())
    assert {(row["model"], row["seed"]) for row in rows} == {("off", 0), ("off", 1), ("paper", 0), ("paper", 1)}
    recipes = json.loads((tmp_path / "config.json").read_text())["recipes"]
    assert [recipes[name]["quality_probability"] for name in ("off", "paper")] == [0, 0.5]

    run_darface(
        "eval", tmp_path / "paper_seed1.pt", "--folder", faces_directory / "test", "--json", tmp_path / "eval.json"
    )
    again = json.loads((tmp_path / "eval.json").read_text())
    expected = [row["value"] for row in rows if (row["model"], row["seed"]) == ("paper", 1)]
    assert [row["value"] for row in again] == pytest.approx(expected)


def test_variants_of_a_recipe_give_an_ablation_table_over_seeds(tmp_path):
    recipes = "darface, darface global_shift=False resolution=(8, 40)"
    options = "--set", "ramp=0", "--set", "resolution=None", "--steps", 2, "--seeds", 2
    output = run_darface("demo", "--recipes", recipes, *options, "--out", tmp_path)
    name = "darface global_shift=False resolution=(8,40)"
    configs = json.loads((tmp_path / "config.json").read_text())["recipes"]
    assert [(config["global_shift"], config["resolution"]) for config in configs.values()] == [
        (True, None),
        (False, [8, 40]),
    ]
    assert len(list(tmp_path.glob("*_seed*.pt"))) == 4
    values = study.group_rank1_by_recipe(json.loads((tmp_path / "results.json").read_text()))[name]["misaligned"]
    (row,) = [line for line in output.splitlines() if line.strip().startswith(f"{name} ")]
    assert f"{values.mean():.1f} +-{values.std(ddof=1):.1f}" in row


@given(
    st.lists(st.tuples(st.sampled_from(["off", "paper"]), st.sampled_from([None, (8, 40), [8.5, 40]])), min_size=1),
    st.sampled_from([",", " ", " , ", "\r\n"]),
)
def test_variants_are_parsed_with_any_separator(variants, separator):
    text = separator.join(f"{recipe} resolution = {value}" for recipe, value in variants)
    parsed = list(parse_variants(text + separator).values())
    expected = [{"recipe": recipe, "resolution": value} for recipe, value in variants]
    assert parsed == [settings for index, settings in enumerate(expected) if settings not in expected[:index]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--recipes", "of"], "Did you mean 'off'"),
        (["demo", "--recipes", "search=False"], "a recipe's name"),
        (["demo", "--recipes", "off,darface serch=False"], "Did you mean 'search'"),
        (["demo", "--recipes", "darface resolution=(8,40"], "darface.resolution"),
        (["demo", "--data", "."], "--data and --eval together"),
        (["demo", "--set", "recipe=paper"], "--recipes"),
        (["demo", "--set", "search"], "KEY=VALUE"),
        (["preview", "."], "none in"),
        (["preview", "absent.jpg"], "absent.jpg"),
        (["preview", ".", "--set", "darface.serch=0"], "Did you mean 'search'"),
    ],
)
def test_bad_arguments_are_named_before_any_work(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DArFaceError, match=message):
        run_darface(*arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["config.json", "results.json", "off_seed0.pt"])
def test_the_demo_replaces_its_own_files_and_no_others(tmp_path, name):
    command = "demo", "--steps", 1, "--recipes", "off", "--out", tmp_path
    (tmp_path / name).write_text("{}")
    with pytest.raises(DArFaceError, match=name):
        run_darface(*command)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]
    if name == "config.json":
        (tmp_path / name).unlink()
        run_darface(*command)
        run_darface(*command)


def test_the_demo_is_never_tested_on_its_training_images(faces_directory):
    with pytest.raises(DArFaceError, match="40 images that are in --data too"):
        run_darface("demo", "--data", faces_directory / "train", "--eval", faces_directory / "train")


def test_a_preview_has_a_column_for_each_image_and_a_row_for_each_view(faces_directory, tmp_path):
    files = sorted((faces_directory / "train/p0").iterdir())[:2]
    out = tmp_path / "sheet.png"
    run_darface("preview", *files, "--set", "quality_probability=0", "--out", out)
    sheet = read_image(out, None)
    assert (len(sheet), sheet.shape[1] // 116) == (4 * 116, 2)
    tiles = [sheet[116 * row :][:112, -116:-4] for row in range(3)]
    assert [np.array_equal(tile, read_image(files[1])) for tile in tiles] == [True, False, False]
    assert "12 of 40 images" in run_darface("preview", faces_directory / "train", "--out", out)
    with pytest.raises(DArFaceError, match="one of the images"):
        run_darface("preview", *files, "--out", files[0])


@pytest.mark.parametrize("settings", [("search=False", "search_candidates=4"), ("recipe=paper",)], ids=str)
@pytest.mark.parametrize("suffix", [".pt", ".onnx"])
def test_a_preview_with_a_model_shows_searched_views_that_are_harder(faces_directory, tmp_path, settings, suffix):
    torch.manual_seed(0)
    torch.save(SmallNet().state_dict(), tmp_path / "model.pt")
    if suffix == ".onnx":
        run_darface("export", tmp_path / "model.pt", tmp_path / "model.onnx")
    options = (
        "--model",
        tmp_path / f"model{suffix}",
        *(f"--set={item}" for item in settings),
        "--out",
        tmp_path / "sheet.png",
    )
    output = run_darface("preview", faces_directory / "train", *options)
    cosines = {name: float(value) for name, value in re.findall(r"image \((.*)\): (.*)", output)}
    assert list(cosines) == ["global, random", "global, searched", "local, random", "local, searched"]
    assert cosines["global, searched"] < cosines["global, random"] < 1
    assert len(read_image(tmp_path / "sheet.png", None)) // 116 == 5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "dependency"),
    [("plain_loop", "torch"), ("with_lightning", "lightning"), ("with_accelerate", "accelerate")],
)
def test_each_example_learns_with_the_whole_recipe(name, dependency, tmp_path, monkeypatch):
    pytest.importorskip(dependency)
    monkeypatch.chdir(tmp_path)
    darface = runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))["main"](40)
    assert darface.config == DArFaceConfig() and darface.step == 40
    assert darface.metrics["clean"] < math.log(40) / 2
    assert darface.metrics["contrastive"] > 0
    assert darface.metrics["strength"] > 0.5
