"""Config values that need conversion, or that have a default of their own under `darface train`."""

import json

import pytest

from darface_plugin import DArFaceConfig
from tests.host.harness import assert_identical, parse_logged_values

NUMPY_SETTINGS = """
import numpy as np
config.update(num_image=np.int64(35), batch_size=np.int32(8), lr=np.float32(0.125), fp16=np.False_)
config.update(margin_list=np.array([1, 0.5, 0]), schedule={"milestones": (np.int64(2), np.float32(0.5))})
config["darface"] = dict(search_steps=np.int64(2), resolution=(np.int64(12), np.int64(40)))
config["darface"].update(contrastive_weight=np.float32(0.25), ratios=np.array([0.5, 0.25, 0.25]))
"""


def test_numpy_values_are_trained_stored_and_resumed_as_python_numbers(project):
    settings = {"lr": 0.125, "search_steps": 2, "resolution": (12, 40), "contrastive_weight": 0.25}
    settings["ratios"] = (0.5, 0.25, 0.25)
    project.train(output="expected", num_epoch=1, **settings).assert_succeeded()
    project.append_to_config(NUMPY_SETTINGS)
    project.train(num_epoch=1).assert_succeeded()
    assert_identical(project.load_file("out/model.pt"), project.load_file("expected/model.pt"))
    extra_values = {"output": "out", "schedule": {"milestones": [2, 0.5]}}
    assert project.read_resolved_config() == {**project.read_resolved_config("expected"), **extra_values}

    record = json.loads(project.load_file("out/checkpoint_gpu_0.pt")["darface"]["record"])
    assert record["settings"]["darface.resolution"] == [12, 40]
    output = project.train(num_epoch=2, resume=True).assert_succeeded()
    assert "after epoch 1" in output and "not compared" not in output


def test_interval_of_zero_disables_logging_and_periodic_validation(project):
    project.write_pairs("lfw")
    output = project.train(frequent=0, verbose=0, val_targets=["lfw"], num_epoch=1).assert_succeeded()
    assert "Global Step" not in output and not parse_logged_values("DArFace step", output)
    assert output.count("Accuracy-Flip") == 1
    assert (project.read_resolved_config()["frequent"], project.read_resolved_config()["verbose"]) == (0, 0)
    assert "Global Step" not in project.train(resume=True, num_epoch=2).assert_succeeded()


def test_adamw_gets_its_own_default_rate_which_a_resume_keeps(project):
    project.append_to_config("config['optimizer'] = 'adamw'")
    output = project.train(num_epoch=1).assert_succeeded()
    assert "lr is 0.001" in output and parse_logged_values("LearningRate", output)[0] == pytest.approx(0.00075)
    output = project.train(num_epoch=2, resume=True).assert_succeeded()
    assert parse_logged_values("LearningRate", output)[0] == pytest.approx(0.000375)
    project.train(output="explicit", num_epoch=1, lr=0.1).assert_succeeded()
    assert project.read_resolved_config("explicit")["lr"] == 0.1


def test_optimizer_of_a_fork_needs_an_explicit_rate(project):
    project.edit_host_file("train_v2.py", '== "adamw"', '== "lion"')
    assert "lr: expected a value for optimizer 'lion'" in project.check(optimizer="lion").assert_refused()
    project.check(optimizer="lion", lr=1e-4).assert_succeeded()


def test_gradient_acc_may_equal_the_number_of_steps(project):
    project.train(num_epoch=1, gradient_acc=4).assert_succeeded()
    assert project.load_file("out/checkpoint_gpu_0.pt")["state_optimizer"]["state"]


@pytest.mark.parametrize("file_name", ["job.py", "host/configs/base.py"])
def test_ambiguous_top_level_key_never_becomes_a_plugin_setting(project, file_name):
    with (project.directory / file_name).open("a") as config:
        config.write("\nconfig['resolution'] = (112, 112)\n")
    assert "move it under the key 'darface'" in project.check().assert_refused()

    project.edit_host_file(
        "train_v2.py", "    start_epoch = 0", "    print('own', cfg.resolution)\n    start_epoch = 0"
    )
    assert "own (112, 112)" in project.train(num_epoch=1).assert_succeeded()
    assert project.read_resolved_config()["darface"]["resolution"] == list(DArFaceConfig().resolution)

    project.edit_host_file("train_v2.py", "cfg.resolution", "")
    project.append_to_config("config['darface'] = {'resolution': (12, 40)}")
    project.check(output="other").assert_succeeded()
