"""A config's `deformer` and `consistency_loss` under `darface train`."""

import signal
from functools import partial

import pytest
import torch

from darface_plugin import AdversarialDeformer, Deformation, SearchRange
from darface_plugin.host.serialization import describe_object
from tests.conftest import ROOT
from tests.host.faults import send_signal
from tests.host.harness import Project, assert_same_run

CONSISTENCY_LOSS = """
import threading

class SquaredDistance:
    def __init__(self, weight):
        self.weight = weight
        self.lock = threading.Lock()  # It can be neither copied nor pickled.

    def __call__(self, f_global, f_local):
        print("custom loss")
        return self.weight * (f_global.mean(0) - f_local.mean(0)).square().mean()

config["consistency_loss"] = SquaredDistance(0.5)
"""
SETTINGS = {"ranks": 2, "ramp": 0.5, "contrastive_weight": 0.5}


def make_motion_blur_project(directory):
    project = Project(directory)
    example = (ROOT / "examples" / "motion_blur.py").read_text()
    (directory / "job.py").write_text(f"{example}\nconfig.update({project.config!r})\n{CONSISTENCY_LOSS}")
    return project


def edit_config(project, old, new):
    path = project.directory / "job.py"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def project(tmp_path):
    return make_motion_blur_project(tmp_path)


def test_motion_blur_example_is_trained_recorded_and_resumed_exactly(project, tmp_path):
    expected = make_motion_blur_project(tmp_path / "expected")
    assert "custom loss" in expected.train(**SETTINGS).assert_succeeded()
    resolved_config = expected.read_resolved_config()
    assert "MotionBlur(ranges=dict(motion=[-0.1, 0.1, 0.03, 2]))" in resolved_config["deformer"]
    assert resolved_config["consistency_loss"] == "SquaredDistance(lock=lock(), weight=0.5)"

    assert project.train(setup=partial(send_signal, signal.SIGTERM, 3), **SETTINGS).exit_code == 143
    assert "not compared" not in project.train(resume=True, ranks=2).assert_succeeded()
    assert_same_run(project, expected, ranks=2)

    project.train(output="plain", deformer=None, **SETTINGS).assert_succeeded()
    plain_weight = project.load_file("plain/model.pt")["fc.weight"]
    assert not torch.equal(plain_weight, project.load_file("out/model.pt")["fc.weight"])


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("high=0.1", "high=0.2", "deformer"),
        ('config = {"deformer"', 'config = {}\nunused = {"deformer"', "deformer"),
        ("SquaredDistance(0.5)", "SquaredDistance(1)", "consistency_loss"),
        ("AdversarialDeformer(", "AdversarialDeformer({'search_steps': 3}, ", "darface.search_steps"),
    ],
)
def test_changed_extension_stops_a_resume_unless_it_is_allowed(project, old, new, key):
    project.train(num_epoch=1).assert_succeeded()
    edit_config(project, old, new)
    output = project.check(resume=True).assert_refused()
    assert f"{key}: expected" in output and "as in the checkpoint" in output
    project.check(resume=True, allow_resume_changes=[key]).assert_succeeded()


def test_check_names_the_deformer_and_refuses_an_invalid_one(project):
    assert "deformer is AdversarialDeformer(extra_deformations=[MotionBlur(" in project.check().assert_succeeded()
    edit_config(project, "AdversarialDeformer(", "AdversarialDeformer({'search_steps': 3}, ")
    assert "Set it only once" in project.check(search_steps=2).assert_refused()
    project.append_to_config("config['deformer'] = MotionBlur()")
    assert "expected an AdversarialDeformer" in project.check().assert_refused()


def test_plain_setting_of_a_fork_with_the_same_name_stays_its_own(tmp_path):
    project = Project(tmp_path, consistency_loss="mse", num_epoch=1)
    project.edit_host_file("train_v2.py", "    start_epoch = 0", "    print(cfg.consistency_loss)\n    start_epoch = 0")
    assert "\nmse\n" in project.train().assert_succeeded()


def test_loss_that_the_script_adds_to_its_config_is_used(tmp_path):
    project = Project(tmp_path, num_epoch=1)
    statement = "    cfg.consistency_loss = lambda first, second: print('custom loss') or first.mean()\n"
    project.edit_host_file("train_v2.py", "    setup_seed(", f"{statement}    setup_seed(")
    assert "custom loss" in project.train(recipe="paper").assert_succeeded()


class Brightness(Deformation):
    def __init__(self, limit, gamma=1.0):
        super().__init__()
        self.ranges = {"offset": SearchRange(-limit, limit, 0.1)}
        self._gamma = gamma
        self.access_token = "s3cret"
        self.noise = torch.rand(3)


def test_descriptions_are_equal_only_for_equal_objects():
    def make_loss(weight):
        return lambda first, second: weight * (first - second).sum()

    def describe_objects():
        deformers = [AdversarialDeformer(extra_deformations=[Brightness(*values)]) for values in [(1,), (2,), (1, 2)]]
        deformers += [AdversarialDeformer(), AdversarialDeformer(local_deformation=Brightness(1))]
        losses = [make_loss(1), make_loss(2), lambda a, b: a.sum(), lambda a, b: a.mean(), torch.dist]
        losses += [partial(torch.dist, p=1), partial(torch.dist, p=2), torch.nn.MSELoss(reduction="sum")]
        return [describe_object(value) for value in [*deformers, *losses, torch.nn.MSELoss()]]

    descriptions = describe_objects()
    assert descriptions == describe_objects() and len(set(descriptions)) == len(descriptions)
    assert not any("0x" in text or "s3cret" in text for text in descriptions)
