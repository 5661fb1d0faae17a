"""Runs that are killed and resumed."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from darface_plugin.host.checkpoint.files import FORMAT_VERSION
from darface_plugin.method.config import EARLIER_DEFAULTS
from tests.host.faults import kill_at
from tests.host.harness import IDENTITY_COUNT, Project, assert_identical, assert_same_run, parse_logged_values

# Two steps an epoch on two ranks. Sampling draws from the global generator, and an update spans the end of an epoch.
STATEFUL_SETTINGS = {"ranks": 2, "sample_rate": 0.8, "gradient_acc": 3, "warmup_epoch": 1, "margin": "adaface"}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("unbroken"))
    project.train(**STATEFUL_SETTINGS).assert_succeeded()
    return project


# Rank 0 renames its preview and its config. Then, each epoch: its pending file, its checkpoint and the model.
# Rank 1 renames its pending file and its checkpoint.
@pytest.mark.parametrize(
    ("event", "count", "rank"),
    [
        ("step", 1, 0),
        ("step", 4, 1),
        ("write", 1, 1),
        ("write", 2, 1),
        ("write", 3, 0),
        ("write", 6, 0),
        ("rename", 2, 1),
        ("rename", 3, 1),
        ("rename", 4, 1),
        ("rename", 4, 0),
        ("rename", 5, 0),
        ("rename", 7, 0),
    ],
)
def test_killed_run_resumes_and_equals_the_uninterrupted_one(project, uninterrupted, event, count, rank):
    assert project.train(setup=partial(kill_at, event, count, rank), **STATEFUL_SETTINGS).failed
    project.train(resume=True, **STATEFUL_SETTINGS).assert_succeeded()
    assert_same_run(project, uninterrupted, ranks=2)
    assert {path.name for path in project.directory.glob("out/*.pt*")} == {
        "checkpoint_gpu_0.pt",
        "checkpoint_gpu_1.pt",
        "model.pt",
    }


def test_second_kill_after_a_partly_renamed_save_loses_nothing(project, uninterrupted):
    assert project.train(setup=partial(kill_at, "rename", 4, 1), **STATEFUL_SETTINGS).failed
    assert [project.load_file(f"out/checkpoint_gpu_{rank}.pt")["epoch"] for rank in range(2)] == [2, 1]
    assert project.train(setup=partial(kill_at, "write", 1, 1), resume=True, **STATEFUL_SETTINGS).failed
    assert "after epoch 2" in project.train(resume=True, **STATEFUL_SETTINGS).assert_succeeded()
    assert_same_run(project, uninterrupted, ranks=2)


def load_per_class_tensors(project, ranks):
    """Return the centres and their optimizer state, concatenated over the ranks."""
    states = []
    for rank in range(ranks):
        checkpoint = project.load_file(f"out/checkpoint_gpu_{rank}.pt")
        optimizer_states = checkpoint["state_optimizer"]["state"]
        states.append({**checkpoint["state_dict_softmax_fc"], **optimizer_states[max(optimizer_states)]})
    return {key: torch.cat([state[key] for state in states]) for key, value in states[0].items() if value.ndim == 2}


@pytest.mark.parametrize(
    ("optimizer", "old_rank_count", "new_rank_count"), [("sgd", 2, 1), ("adamw", 1, 2), ("sgd", 2, 3)]
)
def test_resume_reshards_for_another_number_of_ranks(project, optimizer, old_rank_count, new_rank_count):
    project.train(ranks=old_rank_count, optimizer=optimizer, num_epoch=1).assert_succeeded()
    saved = load_per_class_tensors(project, old_rank_count)
    assert len(saved) == {"sgd": 2, "adamw": 3}[optimizer] and len(saved["weight"]) == IDENTITY_COUNT

    # With no update, the next save holds exactly what was loaded.
    project.edit_host_file("train_v2.py", "amp.step(opt)", "pass")
    project.train(ranks=new_rank_count, optimizer=optimizer, num_epoch=2, resume=True).assert_succeeded()
    assert_identical(load_per_class_tensors(project, new_rank_count), saved)
    assert len(list(project.directory.glob("out/checkpoint*"))) == new_rank_count


@pytest.mark.parametrize(("old_rank_count", "new_rank_count"), [(2, 1), (1, 2)])
def test_schedule_keeps_its_shape_when_the_total_batch_changes(project, old_rank_count, new_rank_count):
    steps_per_epoch = {1: 4, 2: 2}
    assert project.train(
        ranks=old_rank_count, warmup_epoch=1, setup=partial(kill_at, "step", steps_per_epoch[old_rank_count] + 1)
    ).failed
    output = project.train(ranks=new_rank_count, warmup_epoch=1, resume=True).assert_succeeded()
    remaining_steps = 2 * steps_per_epoch[new_rank_count]
    assert parse_logged_values("LearningRate", output) == pytest.approx(
        [0.1 * (1 - (step + 1) / remaining_steps) for step in range(remaining_steps)], abs=1e-6
    )
    assert parse_logged_values("DArFace step", output)[0] == steps_per_epoch[new_rank_count] + 1


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="needs a gradient scaler for the CPU")
def test_gradient_scale_is_restored(project):
    project.edit_host_file("train_v2.py", "torch.cuda.amp.GradScaler(", "torch.amp.GradScaler('cpu', 1.0, ")
    assert project.train(fp16=True, setup=partial(kill_at, "step", 9)).failed
    project.train(fp16=True, resume=True).assert_succeeded()
    assert project.load_file("out/checkpoint_gpu_0.pt")["darface"]["scaler"]["scale"] == 4  # Doubled at steps 5 and 10.


def test_finished_run_can_be_given_more_epochs(project):
    project.train(num_epoch=1).assert_succeeded()
    rates = parse_logged_values("LearningRate", project.train(num_epoch=2, resume=True).assert_succeeded())
    assert rates == pytest.approx([0.0375, 0.025, 0.0125, 0])


def test_host_and_plugin_checkpoints_are_interchangeable(project):
    settings = {"ranks": 2, "num_workers": 1, "save_all_states": True}
    project.run_host(output="expected", **settings).assert_succeeded()
    assert project.run_host(setup=partial(kill_at, "step", 3), **settings).failed
    assert project.train(recipe="off", resume=True, setup=partial(kill_at, "step", 3), **settings).failed
    assert project.load_file("out/checkpoint_gpu_1.pt")["epoch"] == 2
    project.run_host(resume=True, **settings).assert_succeeded()
    assert_identical(project.load_file("out/model.pt"), project.load_file("expected/model.pt"))


@pytest.mark.parametrize(("recipe", "with_config"), [("darface", True), ("darface", False), ("paper", True)])
def test_checkpoint_of_format_1_resumes_to_the_weights_that_its_release_reached(project, recipe, with_config):
    """Commit 19273ca wrote these files: the first epoch of this project, and the model after all three."""
    files = Path(__file__).with_name("format_1") / recipe
    shutil.copytree(files, project.directory / "out", ignore=shutil.ignore_patterns("final.pt"))
    if not with_config:
        (project.directory / "out" / "resolved_config.json").unlink()
    assert parse_logged_values("DArFace step", project.train(resume=True).assert_succeeded()) == list(range(5, 13))
    torch.testing.assert_close(
        project.load_file("out/model.pt"), project.load_file(files / "final.pt"), rtol=1e-3, atol=1e-3
    )


def test_checkpoint_of_format_2_resumes_to_the_weights_that_its_release_reached(project):
    """Commit 8b2de19 wrote these files with gradient_acc=3: the first epoch, and the model after all three."""
    fixtures = Path(__file__).with_name("format_2")
    shutil.copytree(fixtures, project.directory / "out", ignore=shutil.ignore_patterns("final.pt"))
    assert parse_logged_values("DArFace step", project.train(resume=True).assert_succeeded()) == list(range(5, 13))
    expected_weights = project.load_file(fixtures / "final.pt")
    torch.testing.assert_close(project.load_file("out/model.pt"), expected_weights, rtol=1e-3, atol=1e-3)


def test_checkpoint_of_format_3_resumes_on_the_search_of_its_release(project):
    """Commit aa92dc4 wrote these files with ramp=0: a checkpoint after six steps, and the model after all twelve."""
    fixtures = Path(__file__).with_name("format_3")
    shutil.copytree(fixtures, project.directory / "out", ignore=shutil.ignore_patterns("final.pt"))
    assert "darface.search_candidates: expected 1" in project.check(resume=True, search_candidates=4).assert_refused()
    assert parse_logged_values("DArFace step", project.train(resume=True).assert_succeeded()) == list(range(7, 13))
    expected_weights = project.load_file(fixtures / "final.pt")
    torch.testing.assert_close(project.load_file("out/model.pt"), expected_weights, rtol=1e-3, atol=1e-3)
    resolved_settings = project.read_resolved_config()["darface"]
    assert {name: resolved_settings[name] for name in EARLIER_DEFAULTS} == EARLIER_DEFAULTS


def test_checkpoint_of_the_first_release_resumes(project):
    """The file was written after one epoch of this project's config. Never write it again with newer code."""
    (project.directory / "out").mkdir()
    shutil.copy(Path(__file__).with_name("checkpoint_format_1.pt"), project.directory / "out" / "checkpoint_gpu_0.pt")
    assert parse_logged_values("DArFace step", project.train(resume=True).assert_succeeded()) == list(range(5, 13))


def test_missing_file_of_rank_0_is_refused_instead_of_restarting(project, uninterrupted):
    output_directory = shutil.copytree(uninterrupted.directory / "out", project.directory / "out")
    (output_directory / "checkpoint_gpu_0.pt").unlink()
    assert "no such file" in project.train(resume=True, **{**STATEFUL_SETTINGS, "ranks": 1}).assert_refused()
    assert_identical(project.load_file("out/model.pt"), uninterrupted.load_file("out/model.pt"))


class CreatesDirectoryOnUnpickle:
    def __reduce__(self):
        return Path.mkdir, (Path("made"),)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda checkpoint: checkpoint["darface"].update(format=FORMAT_VERSION + 1), "Upgrade darface-plugin"),
        (lambda checkpoint: checkpoint.update(extra=CreatesDirectoryOnUnpickle()), "holds other objects"),
        (lambda checkpoint: checkpoint.update(epoch=2), "expected epoch 2, like rank 0's file"),
    ],
)
def test_invalid_checkpoint_is_refused(project, uninterrupted, change, message):
    shutil.copytree(uninterrupted.directory / "out", project.directory / "out")
    checkpoint = project.load_file("out/checkpoint_gpu_0.pt")
    change(checkpoint)
    torch.save(checkpoint, project.directory / "out" / "checkpoint_gpu_0.pt")
    assert message in project.train(resume=True, **{**STATEFUL_SETTINGS, "ranks": 1}).assert_refused()
    assert not (project.directory / "made").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_classes": IDENTITY_COUNT + 1}, f"num_classes: expected {IDENTITY_COUNT}, as in the checkpoint"),
        ({"network": "r18"}, "network: expected 'tiny'"),
        ({"optimizer": "adamw"}, "optimizer: expected 'sgd'"),
        ({"margin": "host"}, "darface.margin: expected 'adaface'"),
        ({"recipe": "paper"}, "darface.recipe: expected 'darface'"),
        ({"margin_list": (1, 0, 0.4)}, "margin_list: expected [1.0, 0.5, 0.0]"),
        ({"seed": 1}, "seed: expected 2048"),
        ({"weight_decay": 0}, "weight_decay: expected 0.0005"),
        ({"num_epoch": 2}, "at least the 3 epochs"),
    ],
    ids=str,
)
def test_resuming_as_another_run_is_refused_and_changes_nothing(project, uninterrupted, settings, message):
    output_directory = shutil.copytree(uninterrupted.directory / "out", project.directory / "out")
    files = {path: path.read_bytes() for path in (*output_directory.glob("*.pt"), *output_directory.glob("*.json"))}
    assert message in project.train(resume=True, **{**STATEFUL_SETTINGS, "ranks": 1, **settings}).assert_refused()
    assert files == {path: path.read_bytes() for path in files}
