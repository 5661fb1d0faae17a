"""`darface check`."""

import numpy as np
import pytest
import torch

from darface_plugin.data import read_image, write_image
from tests.host.harness import IDENTITY_COUNT, IMAGE_COUNT


def test_valid_config_passes_and_nothing_is_written(project):
    files_before = set(project.directory.rglob("*"))
    assert f"{IMAGE_COUNT} images of {IDENTITY_COUNT} classes" in project.check().assert_succeeded()
    assert "of 1,000 classes" in project.check(num_classes=1000).assert_succeeded()
    assert set(project.directory.rglob("*")) == files_before


@pytest.mark.parametrize("command", ["check", "train"])
def test_every_problem_is_reported_at_once_with_the_right_value(project, command):
    project.edit_host_file("eval/verification.py", "import pickle\n", "import pickle\nimport not_installed_anywhere\n")
    (project.directory / "out").mkdir()
    (project.directory / "out" / "checkpoint_gpu_0.pt").touch()
    torch.save({"fc.weight": torch.zeros(2, 2)}, project.directory / "other.pt")
    output = project.train(
        command,
        num_classes=IDENTITY_COUNT - 1,
        num_image=IMAGE_COUNT // 2,
        val_targets=["lfw"],
        margin_list=(1, 0.3, 0.2),
        optimizer="adam",
        batchsize=4,
        init_from="other.pt",
        sample_rate=30,
        **{"darface.recipes": "paper"},
    ).assert_refused()
    expected = [
        f"Set num_classes to at least {IDENTITY_COUNT}",
        f"num_image: expected {IMAGE_COUNT}",
        "faces/lfw.bin, received no such file",
        "would drop 0.3",
        "Did you mean 'adamw'?",
        "Did you mean 'batch_size'?",
        "Did you mean 'recipe'?",
        "fc.weight is (2, 2)",
        "sample_rate: expected a number from 0 to 1",
        "pip install not_installed_anywhere",
        "which has a checkpoint",
    ]
    assert [text for text in expected if text not in output] == []
    assert f"{len(expected)} problems" in output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_image": 1000}, "would not finish its decay"),
        ({"margin_list": (1.35, 0, 0)}, "margins that the host accepts"),
        ({"margin_list": (1.35, 0, 0.4)}, "would drop 1.35"),
        ({"batch_size": 2}, "batch"),
        ({"batch_size": 32, "ranks": 2}, "at most 17"),
        ({"gradient_acc": 13}, "gradient_acc: expected at most the run's 12 steps"),
        ({"gradient_acc": 7, "ranks": 2}, "at most the run's 6 steps"),
        ({"network": "r5O"}, "a name that the host knows"),
        ({"rec": "nowhere"}, "nowhere"),
        ({"output": "job.py/out"}, "a writable directory"),
        ({"resume": "no"}, "True or False"),
        ({"val_targets": "lfw"}, "a list of names"),
    ],
    ids=str,
)
def test_invalid_setting_is_the_only_reported_problem(project, settings, message):
    output = project.check(**settings).assert_refused()
    assert "1 problem with" in output and message in output


@pytest.mark.parametrize("is_fork", [False, True])
def test_pair_file_that_would_run_code_is_refused(project, is_fork):
    if is_fork:
        project.edit_host_file("eval/verification.py", "127.5", "128")
    (project.faces / "lfw.bin").write_bytes(b"cos\nmkdir\n(S'made'\ntR.")
    assert "would run os.mkdir" in project.check(val_targets=["lfw"]).assert_refused()
    assert not (project.directory / "made").exists()


def test_fork_with_other_data_and_validation_paths_is_checked(project):
    project.edit_host_file("train_v2.py", "cfg.val_targets, cfg.rec", "cfg.val_targets, rec_prefix=cfg.pair_directory")
    project.edit_host_file("dataset.py", "Path(root_dir)", "Path(root_dir[0])")
    project.edit_host_file("configs/base.py", "seed=2048,", "seed=2048, pair_directory='faces',")
    project.write_pairs("lfw")
    settings = {"rec": ["faces"], "val_targets": ["lfw"]}
    output = project.check(pair_directory="sets", **settings).assert_refused()
    assert "3 problems" in output and "sets/lfw.bin" in output and "num_image: expected an integer" in output
    project.train(num_classes=IDENTITY_COUNT, num_image=IMAGE_COUNT, num_epoch=1, **settings).assert_succeeded()


def test_adaface_needs_the_published_head(project):
    project.check(margin="adaface").assert_succeeded()
    project.edit_host_file("losses.py", "shift = -self.m3", "shift = -2 * self.m3")
    assert "margin=adaface" in project.check(margin="adaface").assert_refused()


def force_label_sampling():
    from darface_plugin.data import recordio

    recordio.SCAN_ALL_BELOW, recordio.SAMPLE_SIZE = 0, 2


def test_label_that_the_sample_misses_stops_training(project):
    project.write_records([0, 1, 2, 3] * 3 + [9] + [0, 1, 2])
    assert "num_classes is 10" in project.check(setup=force_label_sampling).assert_succeeded()
    project.check(setup=force_label_sampling, num_classes=4).assert_succeeded()
    assert (
        "key 12: expected a label from 0 to 3"
        in project.train(setup=force_label_sampling, num_classes=4).assert_refused()
    )


@pytest.mark.parametrize(("text", "message"), [("config = 1 / 0", "ZeroDivisionError"), ("cfg = {}", "named `config`")])
def test_invalid_config_file_is_refused(project, text, message):
    (project.directory / "job.py").write_text(text)
    assert message in project.check().assert_refused()


def truncate_index(project):
    project.write_records([number % 4 for number in range(32)])
    lines = (project.faces / "train.idx").read_text().splitlines(keepends=True)
    (project.faces / "train.idx").write_text("".join(lines[:20]))


def damage_every_fifth_image(project):
    for file in project.faces.glob("*/0.png"):
        file.write_bytes(b"")


def make_images_unaligned(project):
    for file in project.faces.glob("*/*.png"):
        write_image(file, np.tile(read_image(file), (1, 2, 1)))


@pytest.mark.parametrize(
    ("corrupt_data", "message"),
    [
        (lambda project: project.write_records([0] * 16), "two or more identities"),
        (lambda project: project.write_records([0, 9_000_000] * 8), "9,000,000 among 16 images"),
        (truncate_index, "index of 20 lines"),
        (damage_every_fifth_image, "7 of 35 sampled images are damaged"),
        (make_images_unaligned, "darface align"),
    ],
)
def test_unusable_training_data_is_refused(project, corrupt_data, message):
    corrupt_data(project)
    assert message in project.check().assert_refused()


def test_missing_host_is_reported(project):
    assert "--host" in project.run_darface("check", "job.py").assert_refused()
