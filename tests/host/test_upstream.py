"""The real arcface_torch, unedited."""

import re
import runpy
import shutil
import signal
from functools import partial

import cv2
import numpy as np
import pytest
import torch

from darface_plugin.host.scripts import find_published_parts
from tests.host.faults import kill_at, send_signal, set_environment
from tests.host.harness import (
    Project,
    assert_identical,
    encode_face,
    make_offline_wandb_environment,
    parse_logged_values,
    read_wandb_logs,
)

pytestmark = pytest.mark.upstream
SMALL_SETTINGS = {"network": "mbf", "batch_size": 8, "num_workers": 1}


@pytest.fixture(scope="module")
def host_run(tmp_path_factory, upstream):
    """Return a project in which the unmodified host has trained on two ranks into `plain/`, and its log."""
    project = Project(
        tmp_path_factory.mktemp("real"), upstream, num_epoch=2, sample_rate=0.8, verbose=4, **SMALL_SETTINGS
    )
    project.write_pairs("lfw")
    return project, project.run_host(ranks=2, output="plain", val_targets=["lfw"]).assert_succeeded()


def test_published_files_are_recognised(upstream, upstream_2022):
    assert all(find_published_parts(upstream, (upstream / "train_v2.py").read_text()))
    assert find_published_parts(upstream_2022, (upstream_2022 / "train.py").read_text()) == (
        True,
        True,
        True,
        False,
        True,
    )


def test_recipe_off_is_the_host_bit_for_bit_with_the_same_validation(host_run):
    project, host_log = host_run
    log = project.train(ranks=2, recipe="off", output="off", val_targets=["lfw"]).assert_succeeded()
    assert_identical(project.load_file("off/model.pt"), project.load_file("plain/model.pt"))
    assert re.findall("Flip.*", log) == re.findall("Flip.*", host_log) != []
    assert parse_logged_values("XNorm:", log) == pytest.approx(parse_logged_values("XNorm:", host_log), rel=1e-4)


def test_killed_run_resumes_to_the_uninterrupted_result_and_on_one_rank(host_run):
    project, _ = host_run
    project.train(ranks=2, output="expected").assert_succeeded()
    assert project.train(ranks=2, output="broken", setup=partial(kill_at, "rename", 2, 1)).failed
    shutil.copytree(project.directory / "broken", project.directory / "alone")
    project.train(ranks=2, output="broken", resume=True).assert_succeeded()
    assert_identical(project.load_file("broken/model.pt"), project.load_file("expected/model.pt"))
    assert parse_logged_values("LearningRate", project.train(output="alone", resume=True).assert_succeeded()) == [
        0.025,
        0.0125,
        0,
    ]
    printed = project.run_darface(
        "run", "host/inference.py", "--network", "mbf", "--weight", "alone/model.pt"
    ).assert_succeeded()
    assert "[[" in printed and "nan" not in printed


def test_signalled_run_resumes_within_the_epoch_to_the_uninterrupted_result(tmp_path, upstream):
    project = Project(
        tmp_path, upstream, num_epoch=1, sample_rate=0.8, gradient_acc=2, **{**SMALL_SETTINGS, "batch_size": 5}
    )
    project.train(ranks=2, output="expected").assert_succeeded()
    stopped = project.train(ranks=2, setup=partial(send_signal, signal.SIGTERM, 1, rank=1))
    assert "Saved a checkpoint at step 1" in stopped.output and stopped.exit_code == 128 + signal.SIGTERM
    project.train(ranks=2, resume=True).assert_succeeded()
    assert_identical(project.load_file("out/model.pt"), project.load_file("expected/model.pt"))


def test_wandb_logs_offline_with_the_published_config(tmp_path, upstream):
    pytest.importorskip("wandb")
    project = Project(tmp_path, upstream, num_epoch=1, using_wandb=True, **SMALL_SETTINGS)
    project.write_records([number % 4 for number in range(16)])
    project.write_validation_directory()
    setup = partial(set_environment, **make_offline_wandb_environment(tmp_path))
    project.train(val_directory="validation", wandb_key="s3cret-value", setup=setup).assert_succeeded()
    (log,) = read_wandb_logs(tmp_path)
    assert b"Loss/Step Loss" in log and b"val/16px/rank1" in log and b"darface/total" in log
    assert b"s3cret" not in log


def test_check_validates_margins_and_networks_against_the_host(host_run):
    project, _ = host_run
    output = project.check(margin_list=(1, 0.3, 0.2), network="r51").assert_refused()
    assert "2 problems" in output and "would drop 0.3" in output
    assert "margins that the host accepts" in project.check(margin_list=(1.35, 0, 0)).assert_refused()


def test_shipped_config_for_speed_tests_passes(host_run):
    project, _ = host_run
    assert "No problems" in project.run_darface("check", "configs/3millions", "--host", "host").assert_succeeded()


def test_fork_loader_runs_on_the_mxnet_shim(tmp_path, upstream):
    project = Project(tmp_path, upstream, num_epoch=1, **SMALL_SETTINGS)
    project.edit_host_file("dataset.py", "    train_set = None\n", "    train_set = print('fork loader')\n")
    project.write_records([number % 4 for number in range(16)])
    output = project.train().assert_succeeded()
    assert "fork loader" in output and parse_logged_values("DArFace step", output) == [1, 2]


def test_script_of_2022_trains_resumes_and_exports(tmp_path, upstream_2022):
    project = Project(tmp_path, upstream_2022, num_epoch=2, sample_rate=0.8, **SMALL_SETTINGS)
    project.write_records([number % 7 for number in range(16)])
    command = ("train", "job.py", "--host", "host", "--script", "train.py")
    assert project.run_darface(*command, ranks=2, setup=partial(kill_at, "step", 2)).failed
    assert "after epoch 1" in project.run_darface(*command, "--set", "resume=True").assert_succeeded()
    assert (tmp_path / "out" / "model.onnx").exists()


@pytest.fixture(scope="module")
def exported_project(host_run):
    project, _ = host_run
    (project.directory / "onnx").mkdir()
    arguments = ("plain/model.pt", "--network", "mbf", "--output", "onnx/model.onnx")
    project.run_darface("run", "host/torch2onnx.py", *arguments).assert_succeeded()
    return project


def test_exported_model_takes_any_batch_and_agrees_with_torch(exported_project):
    import onnxruntime

    network = runpy.run_path(str(exported_project.host / "backbones" / "mobilefacenet.py"))["get_mbf"](
        False, 512
    ).eval()
    network.load_state_dict(exported_project.load_file("plain/model.pt"))
    session = onnxruntime.InferenceSession(
        str(exported_project.directory / "onnx/model.onnx"), providers=["CPUExecutionProvider"]
    )
    images = torch.rand(3, 3, 112, 112) * 2 - 1
    torch.testing.assert_close(
        torch.from_numpy(session.run(None, {"data": images.numpy()})[0]), network(images).detach(), rtol=1e-3, atol=1e-3
    )


def test_exported_model_loads_in_insightface(exported_project):
    model_zoo = pytest.importorskip("insightface.model_zoo")
    model = model_zoo.get_model(str(exported_project.directory / "onnx/model.onnx"), providers=["CPUExecutionProvider"])
    assert (model.input_mean, model.input_std) == (127.5, 127.5)
    assert model.get_feat([np.zeros((112, 112, 3), np.uint8)] * 3).shape == (3, 512)


@pytest.fixture(scope="module")
def ijb_scores(exported_project):
    """Return the scores of eval_ijbc.py on six images, of which templates 0 and 1 are the same image."""
    pytest.importorskip("prettytable")
    root = exported_project.directory / "ijb"
    for directory in ("meta", "loose_crop"):
        (root / directory).mkdir(parents=True)
    for number in range(6):
        image = cv2.imdecode(np.frombuffer(encode_face(max(number, 1), 0), np.uint8), cv2.IMREAD_COLOR)
        cv2.imwrite(str(root / "loose_crop" / f"{number}.png"), image)
    for name, lines in {
        "face_tid_mid": [f"{number}.png {number} {number}" for number in range(6)],
        "name_5pts_score": [f"{number}.png 38 52 74 52 56 72 42 92 71 92 0.9" for number in range(6)],
        "template_pair_label": [f"0 {number} {int(number == 1)}" for number in range(1, 6)],
    }.items():
        (root / "meta" / f"ijbc_{name}.txt").write_text("\n".join(lines) + "\n")
    arguments = ("--model-prefix", "plain/model.pt", "--network", "mbf", "--image-path", "ijb", "--batch-size", 4)
    exported_project.run_darface("run", "host/eval_ijbc.py", *arguments).assert_succeeded()
    return np.load(exported_project.directory / "insightface" / "ijbc.npy")


def test_eval_ijbc_scores_identical_templates_highest(ijb_scores):
    assert ijb_scores[0] == pytest.approx(1) and ijb_scores.argmax() == 0


def test_onnx_ijbc_agrees_with_eval_ijbc(exported_project, ijb_scores):
    pytest.importorskip("insightface")
    exported_project.run_darface(
        "run", "host/onnx_ijbc.py", "--model-root", "onnx", "--image-path", "ijb"
    ).assert_succeeded()
    np.testing.assert_allclose(
        np.load(exported_project.directory / "onnx" / "IJBC_result" / "IJBC.npy"), ijb_scores, atol=1e-4
    )
