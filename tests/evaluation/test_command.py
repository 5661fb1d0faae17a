"""The `darface eval` command, and its table and plots."""

import json
import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from rich.console import Console

from darface_plugin import DArFaceConfig
from darface_plugin.errors import DArFaceError
from darface_plugin.evaluation import embedding
from darface_plugin.evaluation.folder import FaceSet, evaluate_folder
from darface_plugin.evaluation.plots import draw_curves
from darface_plugin.evaluation.report import table
from darface_plugin.models import load_model
from darface_plugin.models.small import SmallNet
from tests.conftest import ROOT
from tests.evaluation import sets
from tests.support import run_darface

LABELS, IMAGES = sets.draw_faces(people=5)
NAME_WITH_MARKUP = r"_[/b]$\x$:smile:"


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sets.write_identities(tmp_path / "people", LABELS, IMAGES)
    sets.write_pairs(tmp_path / "lfw.bin", LABELS, IMAGES)
    torch.manual_seed(0)
    torch.save(SmallNet().state_dict(), tmp_path / "demo.pt")
    return tmp_path


def run_eval(arguments):
    return run_darface("eval", *arguments.split())


def read_json(path):
    return json.loads(path.read_text())


def write_pooling_model(path):
    """Write an ONNX model whose embedding is the mean of each 16-pixel cell."""
    from onnx import TensorProto, helper

    nodes = [
        helper.make_node("AveragePool", ["images"], ["cells"], kernel_shape=[16, 16], strides=[16, 16]),
        helper.make_node("Flatten", ["cells"], ["embeddings"]),
    ]
    inputs = [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["N", 3, 112, 112])]
    outputs = [helper.make_tensor_value_info("embeddings", TensorProto.FLOAT, ["N", 147])]
    graph = helper.make_graph(nodes, "pooling", inputs, outputs)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(
        helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)]).SerializeToString()
    )


def test_two_models_are_compared_on_every_benchmark(working_directory):
    sets.write_tinyface(working_directory / "tiny", LABELS, IMAGES)
    sets.write_ijb(working_directory / "IJBB", LABELS, IMAGES, "ijbb")
    sets.write_tracks(working_directory / "tracks", LABELS, IMAGES, np.zeros(5, int), np.full(len(LABELS), 20))
    write_pooling_model(working_directory / "export" / "model.onnx")

    output = run_eval(
        "demo.pt export/model.onnx --pairs lfw.bin --folder people --tinyface tiny --ijb IJBB --tracks tracks "
        "--downsample 8,16 --json out/rows.json --plots out"
    )

    rows = read_json(working_directory / "out" / "rows.json")
    assert {tuple(row)[:5] for row in rows} == {("model", "protocol", "condition", "metric", "value")}
    for model in ("demo", "export"):
        protocols = {row["protocol"] for row in rows if row["model"] == model}
        assert protocols == {"pairs:lfw", "folder", "tinyface:partial", "ijbb", "tracks"}
    expected = evaluate_folder(load_model("demo.pt"), FaceSet.from_folder("people"), model="demo", downsample=(8, 16))
    assert [row for row in rows if (row["model"], row["protocol"]) == ("demo", "folder")] == expected.rows
    assert all(f"{row['value']:.2f}" in output for row in rows)
    assert "not comparable" in output
    assert output.count("; device ") == 2
    for name in ("roc.png", "cmc.png"):
        assert (working_directory / "out" / name).read_bytes().startswith(b"\x89PNG")


def test_onnx_model_is_evaluated_without_torch_if_there_is_no_gpu(working_directory, gallery_and_probes):
    sets.write_tinyface(working_directory / "tiny", LABELS, IMAGES)
    sets.write_tracks(working_directory / "tracks", LABELS, IMAGES, np.zeros(5, int), np.full(len(LABELS), 20))
    write_pooling_model(working_directory / "pool.onnx")
    arguments = "pool.onnx --pairs lfw.bin --folder people --tinyface tiny --tracks tracks --gallery gallery "
    arguments += "--probes probes --errors errors --mean 120,125,130 --bgr --json "
    code = (
        "import sys; sys.modules['torch'] = None; import darface_plugin._utils.devices as devices; "
        "devices.has_nvidia_driver = lambda: False; from darface_plugin.cli import main; main()"
    )
    command = [sys.executable, "-c", code, "eval", *arguments.split(), "rows.json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    model = load_model("pool.onnx", mean=(120, 125, 130), bgr=True, device="cpu")
    expected = evaluate_folder(lambda images: model(images), FaceSet.from_folder("people"), model="pool")
    assert [row for row in read_json(working_directory / "rows.json") if row["protocol"] == "folder"] == expected.rows


def test_fuse_and_errors_apply_to_the_gallery(working_directory, gallery_and_probes):
    run_eval("demo.pt --gallery gallery --probes probes --fuse --errors errors --json rows.json")
    assert {row["condition"] for row in read_json(working_directory / "rows.json")} == {"same model, fused"}
    written_names = {path.name for path in (working_directory / "errors" / "demo").iterdir()}
    assert written_names == {"matches.csv", "false_accepts.png", "false_rejects.png"}


def test_preprocessing_option_applies_to_the_named_model_only(working_directory):
    shutil.copy("demo.pt", "other.pt")
    output = run_eval("demo.pt other.pt --channels other=BGR --folder people --downsample none --json rows.json")
    assert re.search(r"demo\.pt: .*RGB.*device", output)
    assert re.search(r"other\.pt: .*BGR.*device", output)
    faces = FaceSet.from_folder("people")
    rows = read_json(working_directory / "rows.json")
    thresholds = {row["model"]: row["threshold"] for row in rows if row["metric"] == "tar@far=1e-1"}
    expected = evaluate_folder(load_model("demo.pt", bgr=True), faces, model="other", downsample=())
    assert thresholds["demo"] != thresholds["other"] == expected.rows[3]["threshold"]


def test_host_model_is_built_by_the_host(working_directory):
    host = ROOT / "tests" / "mini_host"
    get_model = runpy.run_path(str(host / "backbones" / "__init__.py"))["get_model"]
    module = get_model("tiny", num_features=24).eval()
    torch.save(module.state_dict(), working_directory / "host.pt")
    command = [sys.executable, "-B", "-m", "darface_plugin", "eval", "host.pt", "--folder", "people"]
    subprocess.run([*command, "--network", "tiny", "--host", str(host), "--json", "rows.json"], check=True)
    expected = evaluate_folder(module, FaceSet.from_folder("people"), model="host")
    assert read_json(working_directory / "rows.json") == expected.rows


def test_models_with_the_same_file_name_get_distinct_names(working_directory):
    (working_directory / "other").mkdir()
    shutil.copy(working_directory / "demo.pt", working_directory / "other")
    run_eval("demo.pt other/demo.pt --folder people --downsample none --json rows.json")
    subjects = {(row["model"], row["condition"]) for row in read_json(working_directory / "rows.json")}
    assert subjects == {("demo.pt", "clean"), ("other/demo.pt", "clean")}


def test_results_before_a_diverged_model_are_saved(working_directory):
    state = SmallNet().state_dict()
    next(iter(state.values())).fill_(float("nan"))
    torch.save(state, working_directory / "nan.pt")
    with pytest.raises(DArFaceError, match="Embeddings of nan, pairs:lfw"):
        run_eval("demo.pt nan.pt --pairs lfw.bin --json rows.json")
    assert {row["model"] for row in read_json(working_directory / "rows.json")} == {"demo"}


def test_table_is_printed_when_the_json_write_fails(working_directory, monkeypatch, capsys):
    from darface_plugin.cli.eval import evaluate

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(DArFaceError, match="No space left"):
        evaluate(
            [working_directory / "demo.pt"], folder=working_directory / "people", json=working_directory / "out.json"
        )
    assert "rank1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "at least one benchmark"),
        ("--ijb people --downsample 8", "--pairs or --folder"),
        ("--pairs lfw.bin --downsample 8x8", "sides in pixels"),
        ("--pairs lfw.bin --downsample 8,200", "1 to 111"),
        ("--pairs lfw.bin --ijb people", "expected meta"),
        ("--pairs lfw.bin --folder absent", "absent"),
        ("--pairs lfw.bin --tracks people", "no manifest"),
        ("--pairs lfw.bin absent.pt", "absent.pt"),
        ("--pairs lfw.bin --network r50", "--host"),
        ("--pairs lfw.bin --json demo.pt", "an input"),
        ("--pairs lfw.bin --plots lfw.bin", "writable directory"),
        ("--folder people --plots people/plots", "outside people"),
        ("--folder people --fuse", "--gallery or --tracks"),
        ("--pairs lfw.bin --robustness", "--folder with it"),
        ("--folder people --warp-probes 5", "--robustness with it"),
        ("--folder people --errors errors", "--gallery and --probes"),
    ],
)
def test_invalid_arguments_fail_before_any_image_is_embedded(working_directory, monkeypatch, arguments, message):
    monkeypatch.setattr(embedding, "_embed_array", lambda *_: pytest.fail("an image was embedded"))
    with pytest.raises(DArFaceError, match=message):
        run_eval(f"demo.pt {arguments}")


def test_names_are_not_parsed_as_markup_in_the_table_or_the_plots():
    faces = FaceSet.from_arrays(LABELS, {"clean": IMAGES, NAME_WITH_MARKUP: IMAGES})
    report = evaluate_folder(sets.embed_cell_means, faces, model=NAME_WITH_MARKUP, downsample=())
    console = Console(record=True, width=200)
    console.print(table(report.rows))
    row_count = sum(row["condition"] == NAME_WITH_MARKUP for row in report.rows)
    assert console.export_text().count(NAME_WITH_MARKUP) == 1 + row_count

    figure = draw_curves([curve for curve in report.curves if curve.kind == "cmc"])
    figure.draw_without_rendering()
    assert figure.axes[1].get_title() == f"CMC: folder, {NAME_WITH_MARKUP}"
    assert [text.get_text() for text in figure.axes[1].get_legend().get_texts()] == [NAME_WITH_MARKUP]


def test_robustness_of_pytorch_and_onnx_models_is_compared_and_plotted(working_directory):
    write_pooling_model(working_directory / "pool.onnx")
    output = run_eval("demo.pt pool.onnx --folder people --robustness --warp-probes 4 --json rows.json --plots plots")
    rows = [row for row in read_json(working_directory / "rows.json") if "warp" in row["condition"]]
    expected = evaluate_folder(
        load_model("pool.onnx"), FaceSet.from_folder("people"), model="pool", robustness=True, warp_probes=4
    )
    assert [row["value"] for row in rows if row["model"] == "pool"] == [row["value"] for row in expected.rows[-12:]]
    assert all("difference" in row for row in rows[12:])
    assert "4 of 20 probes" in output
    assert (working_directory / "plots" / "robustness.png").read_bytes().startswith(b"\x89PNG")


def test_models_that_differ_in_seed_are_summarized(working_directory):
    for seed, name in enumerate(["off_seed0", "off_seed1", "off_seed10", "paper_seed0"]):
        torch.manual_seed(seed)
        torch.save(SmallNet().state_dict(), working_directory / f"{name}.pt")
    options = "--folder people --downsample none --json rows.json"
    output = run_eval(f"off_seed0.pt off_seed1.pt demo.pt off_seed10.pt paper_seed0.pt {options}")
    values = [row["value"] for row in read_json(working_directory / "rows.json") if row["metric"] == "rank1"]
    off_values = [values[0], values[1], values[3]]
    summary = " ".join(output.partition("over seeds:")[2].split())
    assert "Metric (%) off paper" in summary
    assert f"rank1 {np.mean(off_values):.2f} ± {np.std(off_values, ddof=1):.2f} {values[4]:.2f}" in summary
    assert "over seeds" not in run_eval(f"off_seed0.pt paper_seed0.pt {options}")


def test_table_averages_over_seeds():
    row = {"model": "m", "protocol": "folder", "condition": "clean", "metric": "rank1"}
    console = Console(record=True)
    console.print(table([{**row, "seed": 0, "value": 60}, {**row, "seed": 1, "value": 63}]))
    assert "61.50 ± 2.12" in console.export_text()


@pytest.mark.parametrize("path", sorted((ROOT / "examples" / "configs").glob("*.py")), ids=lambda path: path.stem)
def test_example_configs_use_the_settings_of_the_paper(path):
    config = runpy.run_path(str(path))["config"]
    settings = DArFaceConfig(**config.darface)
    assert (config.network, config.lr, config.num_epoch, config.margin_list[1]) == ("r100", 0.2, 28, 0.5)
    assert config.output.endswith(path.stem)
    variant = path.stem.split("_", 1)[1]
    assert settings.recipe == ("off" if variant == "off" else "paper")
    if variant != "off":
        expected = {"paper": (0.7, 0.2), "warps_contrastive": (0.7, 0), "warps": (0, 0)}[variant]
        assert (settings.contrastive_weight, settings.quality_probability) == expected
