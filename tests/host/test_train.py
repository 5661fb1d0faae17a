"""`darface train`: the ordinary run, forks, and the faults that the host does not detect."""

import json
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from darface_plugin.data import read_image, to_model_input
from darface_plugin.host.checkpoint.files import lock_output_directory
from darface_plugin.host.patcher import add_lines
from tests.host.faults import kill_at
from tests.host.harness import (
    CPU_ENVIRONMENT,
    IDENTITY_COUNT,
    IMAGE_COUNT,
    assert_identical,
    find_free_port,
    parse_logged_values,
)
from tests.mini_host.backbones import get_model

FORK_LOADER_EDIT = (
    "dataset.py",
    "    root = Path(root_dir)\n",
    "    root = Path(root_dir)\n    print('fork loader')\n",
)


def test_run_writes_a_model_and_its_settings_but_no_secret(project):
    project.write_pairs("lfw")
    script = (project.host / "train_v2.py").read_bytes()
    settings = {"darface.search_steps": 2, "contrastive_weight": 0.25, "lr": 0.02, "wandb_key": "s3cret-value"}
    output = project.train(val_targets=["lfw"], verbose=6, num_epoch=6, num_workers=1, **settings).assert_succeeded()

    losses = parse_logged_values("Loss", output)
    assert sum(losses[-4:]) < sum(losses[:4]) and len(parse_logged_values("contrastive", output)) == len(losses)
    assert "[lfw][6]Accuracy-Flip" in output
    output_directory = project.directory / "out"
    resolved = json.loads((output_directory / "resolved_config.json").read_text())
    assert (resolved["num_classes"], resolved["num_image"], resolved["lr"]) == (IDENTITY_COUNT, IMAGE_COUNT, 0.02)
    assert (resolved["darface"]["search_steps"], resolved["darface"]["contrastive_weight"]) == (2, 0.25)
    assert (output_directory / "preview.png").exists() and list(output_directory.glob("tensorboard/**/events*"))
    assert "s3cret" not in output and not any(b"s3cret" in file.read_bytes() for file in output_directory.rglob("*.*"))
    assert (project.host / "train_v2.py").read_bytes() == script


def test_recipe_off_is_the_host_and_the_default_is_not(project):
    settings = {"ranks": 2, "num_workers": 1, "sample_rate": 0.8}
    project.run_host(output="plain", **settings).assert_succeeded()
    project.train(output="off", recipe="off", **settings).assert_succeeded()
    project.train(output="on", **settings).assert_succeeded()
    plain = project.load_file("plain/model.pt")
    tuned = project.load_file("on/model.pt")
    assert_identical(project.load_file("off/model.pt"), plain)
    assert not torch.equal(tuned["fc.weight"], plain["fc.weight"])
    assert [(key, value.stride()) for key, value in tuned.items()] == [(key, plain[key].stride()) for key in plain]


def test_run_works_under_torchrun_from_the_host_directory(project):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    torchrun += ["--master_addr=127.0.0.1", f"--master_port={find_free_port()}"]
    command = ["-m", "darface_plugin", "train", "../job.py", "--set", "rec=../faces", "--set", "output=None"]
    subprocess.run(torchrun + command, cwd=project.host, env={**os.environ, **CPU_ENVIRONMENT}, check=True)
    first, second = (project.load_file(f"host/work_dirs/job/checkpoint_gpu_{rank}.pt") for rank in range(2))
    assert_identical(first["state_dict_backbone"]["fc.weight"], second["state_dict_backbone"]["fc.weight"])
    assert first["epoch"] == second["epoch"] == 3


def test_script_that_has_the_lines_gives_the_same_run(project):
    (project.host / "mine.py").write_text(add_lines((project.host / "train_v2.py").read_text()))
    project.run_darface(
        "train", "job", "--host", "host", "--script", "mine.py", "--set", "output=mine"
    ).assert_succeeded()
    project.train().assert_succeeded()
    assert_identical(project.load_file("mine/model.pt"), project.load_file("out/model.pt"))


def test_script_calls_the_run_while_torch_load_and_the_plugin_stay_unmodified(project):
    project.run_darface("patch", "--host", "host").assert_succeeded()
    probe = """
    class Transform:
        def augment(self, owner):
            return owner + 1

    torch.save({"value": Transform().augment(owner=1)}, "other.pt")
    print("loaded", torch.load("other.pt"), "wrapped", hasattr(DArFace.augment, "__wrapped__"))
    start_epoch = 0"""
    project.edit_host_file("train_v2.py", "    start_epoch = 0", probe)
    assert "loaded {'value': 2} wrapped False" in project.train(num_epoch=1).assert_succeeded()


def test_undecodable_image_is_named_and_replaced(project):
    (project.faces / "2" / "1.png").write_bytes(b"\x89PNG, cut short")
    project.train().assert_succeeded()
    assert "faces/2/1.png" in (project.directory / "out" / "training.log").read_text()


@pytest.mark.parametrize(("first_key", "width"), [(1, None), (0, 2)], ids=["keys from 1", "array labels"])
def test_recordio_with_no_header_is_read_completely(project, first_key, width):
    labels = [number % 5 + 2 for number in range(24)]
    project.write_records([[label] * width for label in labels] if width else labels, first_key)
    output = project.train(num_epoch=1).assert_succeeded()
    assert (
        "num_image is 24" in output and "num_classes is 7" in output and len(parse_logged_values("Loss", output)) == 3
    )


def test_fork_loader_runs_and_is_checked_against_the_config(project):
    project.edit_host_file(*FORK_LOADER_EDIT)
    project.write_records([number % 8 for number in range(32)])
    assert "fork loader" in project.train(num_epoch=1).assert_succeeded()
    assert "num_image: expected 32" in project.train(output="long", num_image=320).assert_refused()
    assert "num_classes to at least 8" in project.train(output="few", num_classes=7, recipe="off").assert_refused()
    assert not (project.directory / "few" / "model.pt").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("img = img * float('nan')", "NaN or infinity for the last 4 steps"),
        ("opt.state[module_partial_fc.weight]['extra'] = img / 0", "NaN or infinity in state_optimizer/state"),
    ],
)
def test_non_finite_run_stops_before_it_overwrites_a_good_save(project, fault, message):
    line = "            local_embeddings = backbone(img)\n"
    project.edit_host_file("train_v2.py", line, f"            if epoch == 1:\n                {fault}\n{line}")
    assert message in project.train().assert_refused()
    checkpoint = project.load_file("out/checkpoint_gpu_0.pt")
    model = project.load_file("out/model.pt")
    assert checkpoint["epoch"] == 1 and all(value.isfinite().all() for value in model.values())
    assert_identical(model, checkpoint["state_dict_backbone"])


@pytest.mark.parametrize("prefix", ["", "module."])
def test_init_from_starts_at_the_given_weights(project, prefix):
    weights = get_model("tiny", num_features=16).state_dict()
    weights["features.num_batches_tracked"] += 1000
    torch.save({prefix + key: value for key, value in weights.items()}, project.directory / "start.pt")
    output = project.train(init_from="start.pt", lr=0, num_epoch=1).assert_succeeded()
    assert_identical(project.load_file("out/model.pt")["fc.weight"], weights["fc.weight"])
    assert parse_logged_values("DArFace step", output) == [1, 2, 3, 4]


def test_init_from_is_safe_by_default_and_resumes_without_its_file(project):
    project.train(output="old", num_epoch=6).assert_succeeded()
    old = project.load_file("old/model.pt")
    output = project.train(init_from="old/model.pt", output="expected").assert_succeeded()
    assert "lr is 0.001" in output and len(parse_logged_values("anchor", output)) == 12
    new = project.load_file("expected/model.pt")
    centres = project.load_file("expected/checkpoint_gpu_0.pt")["state_dict_softmax_fc"]
    assert_identical(new["features.running_var"], old["features.running_var"])
    assert 0 < (new["fc.weight"] - old["fc.weight"]).norm() < 0.05 * old["fc.weight"].norm()
    images = torch.from_numpy(np.stack([read_image(path) for path in project.faces.glob("3/*")]))
    network = get_model("tiny", num_features=16).eval()
    network.load_state_dict(old)
    assert torch.cosine_similarity(network(to_model_input(images)).mean(0), centres["weight"][3], dim=0) > 0.95

    assert project.train(init_from="old/model.pt", setup=partial(kill_at, "step", 6)).failed
    (project.directory / "old" / "model.pt").unlink()
    project.train(resume=True).assert_succeeded()
    assert_identical(project.load_file("out/model.pt"), new)
    assert (
        parse_logged_values(
            "LearningRate", project.train(init_from="out/model.pt", output="fast", lr=0.3).assert_succeeded()
        )[0]
        > 0.25
    )


def test_script_gets_its_config_and_its_own_arguments(project):
    options = 'p.add_argument("-c", "--config"); p.add_argument("--tag", required=True)'
    start = (
        f"import argparse; p = argparse.ArgumentParser(); {options}; print(p.parse_args()); main(p.parse_args().config)"
    )
    project.edit_host_file("train_v2.py", "main(sys.argv[1])", start)
    assert "its option --tag" in project.check().assert_refused()
    assert "tag='x'" in project.run_darface("train", "job.py", "--host", "host", "--", "--tag", "x").assert_succeeded()


def test_fork_with_a_plain_classifier_trains_and_resumes(project):
    project.edit_host_file(
        "train_v2.py",
        "PartialFC_V2(margin_loss, cfg.embedding_size, cfg.num_classes, cfg.sample_rate, False)",
        "torch.nn.Linear(16, 7)",
    )
    project.edit_host_file(
        "train_v2.py",
        "module_partial_fc(local_embeddings, local_labels)",
        "torch.nn.functional.cross_entropy(module_partial_fc(local_embeddings), local_labels)",
    )
    assert len(parse_logged_values("contrastive", project.train(output="expected").assert_succeeded())) == 12
    assert project.train(setup=partial(kill_at, "step", 6)).failed
    project.train(resume=True).assert_succeeded()
    assert_identical(project.load_file("out/model.pt"), project.load_file("expected/model.pt"))


def test_finished_run_is_never_overwritten(project):
    project.train(num_epoch=1, save_all_states=False).assert_succeeded()
    model = (project.directory / "out" / "model.pt").read_bytes()
    for resume in (False, True):
        assert "init_from=out/model.pt" in project.train(resume=resume).assert_refused()
    assert (project.directory / "out" / "model.pt").read_bytes() == model


def test_concurrent_runs_cannot_share_a_directory(project):
    with lock_output_directory(project.directory / "out"):
        assert "in use by another" in project.train().assert_refused()
    project.train(num_epoch=1).assert_succeeded()
