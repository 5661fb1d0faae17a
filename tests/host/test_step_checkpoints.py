"""Checkpoints within an epoch: on a signal, and every `checkpoint_interval_minutes`."""

import os
import signal
import subprocess
import sys
from functools import partial

import pytest

from darface_plugin.host.instrumentation import UnsupportedLoopError, find_epoch_loop
from darface_plugin.host.patcher import add_lines
from darface_plugin.host.scripts import parse_source
from tests.conftest import ROOT
from tests.host.faults import kill_at, send_signal
from tests.host.harness import (
    CPU_ENVIRONMENT,
    MINI_HOST,
    Project,
    assert_identical,
    assert_same_run,
    find_free_port,
    parse_logged_values,
)

EVERY_STEP = 1e-9  # minutes
# Eight steps an epoch on one rank, and four on two. Class sampling draws from the global random generator.
SETTINGS = {"batch_size": 5, "num_epoch": 2, "sample_rate": 0.8, "margin": "adaface", "num_workers": 2}
TWO_RANK_SETTINGS = {**SETTINGS, "ranks": 2, "gradient_acc": 3, "num_workers": 0}
BATCH_LOOP = "        for _index, (img, local_labels) in enumerate(train_loader):\n"


def make_project(directory):
    project = Project(directory)
    project.write_records([index % 7 for index in range(40)])
    return project


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    project = make_project(tmp_path_factory.mktemp("uninterrupted"))
    project.train(**TWO_RANK_SETTINGS).assert_succeeded()
    return project


def train_until_signal(project, signal_number, step, rank=0, **settings):
    result = project.train(resume=True, setup=partial(send_signal, signal_number, step, rank), **settings)
    assert result.exit_code == 128 + signal_number and "Traceback" not in result.output, result.output
    return result.output


@pytest.mark.parametrize(
    ("ranks", "gradient_acc", "curriculum"), [(1, 1, "progress"), (1, 3, "steps"), (2, 1, "steps"), (2, 3, "progress")]
)
def test_run_signalled_three_times_in_one_epoch_equals_the_uninterrupted_one(tmp_path, ranks, gradient_acc, curriculum):
    settings = {**SETTINGS, "ranks": ranks, "gradient_acc": gradient_acc, "curriculum": curriculum}
    expected = make_project(tmp_path / "expected")
    expected.train(**settings).assert_succeeded()

    project = make_project(tmp_path / "signalled")
    steps_per_epoch = 8 // ranks
    output = train_until_signal(project, signal.SIGTERM, steps_per_epoch + 1, ranks - 1, **settings)
    model_after_first_epoch = (project.directory / "out" / "model.pt").read_bytes()
    output += train_until_signal(project, signal.SIGUSR1, 1, **settings)
    output += train_until_signal(project, signal.SIGTERM, 1, **settings)
    assert (project.directory / "out" / "model.pt").read_bytes() == model_after_first_epoch
    output += project.train(resume=True, **settings).assert_succeeded()

    assert parse_logged_values("Global Step:", output) == list(range(1, 2 * steps_per_epoch + 1))
    assert output.count("Saved a checkpoint at step") == 3
    assert_same_run(project, expected, ranks)


def test_signal_in_the_last_step_of_an_epoch_stops_after_the_save_of_that_epoch(project, uninterrupted):
    assert "Saved a checkpoint" not in train_until_signal(project, signal.SIGTERM, 4, **TWO_RANK_SETTINGS)
    assert "Resuming after epoch 1." in project.train(resume=True, **TWO_RANK_SETTINGS).assert_succeeded()
    assert_same_run(project, uninterrupted, ranks=2)


WORKER_SCRIPT = """
from darface_plugin.cli import main
from tests.conftest import ROOT
from tests.host.faults import signal_launcher
from tests.host.harness import register_mini_host

register_mini_host()
signal_launcher({}, step=1)
main()
"""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGUSR1])
def test_signal_to_torchrun_alone_makes_its_workers_save_and_stop(project, uninterrupted, signal_number):
    (project.directory / "worker.py").write_text(WORKER_SCRIPT.format(int(signal_number)))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    command += [f"--master_port={find_free_port()}", "worker.py", "train", "job.py", "--host", "host"]
    command += [f"--set={key}={value}" for key, value in TWO_RANK_SETTINGS.items() if key != "ranks"]
    environment = {**os.environ, **CPU_ENVIRONMENT, "PYTHONPATH": str(ROOT)}
    # The workers hold the pipes open, so this also waits for those that outlive torchrun.
    result = subprocess.run(command, cwd=project.directory, env=environment, capture_output=True, text=True)
    assert result.returncode == (1 if signal_number == signal.SIGTERM else -signal.SIGUSR1)
    assert "Saved a checkpoint" in result.stdout, result.stdout + result.stderr
    assert project.load_file("out/checkpoint_gpu_1.pt")["global_step"] <= 2
    project.train(resume=True, **TWO_RANK_SETTINGS).assert_succeeded()
    assert_same_run(project, uninterrupted, ranks=2)


# With a save at every step, each rank writes once and renames twice per save. Rank 0 first renames two other files.
@pytest.mark.parametrize(
    ("event", "count", "rank", "first_resumed_step"),
    [("write", 1, 1, 1), ("write", 3, 0, 3), ("rename", 5, 1, 3), ("rename", 8, 0, 3), ("rename", 6, 1, 4)],
)
def test_kill_during_a_timed_save_loses_no_earlier_save(project, uninterrupted, event, count, rank, first_resumed_step):
    setup = partial(kill_at, event, count, rank)
    assert project.train(checkpoint_interval_minutes=EVERY_STEP, setup=setup, **TWO_RANK_SETTINGS).failed
    output = project.train(resume=True, checkpoint_interval_minutes=None, **TWO_RANK_SETTINGS).assert_succeeded()
    assert parse_logged_values("Global Step:", output)[0] == first_resumed_step
    assert "Saved a checkpoint" not in output
    assert_same_run(project, uninterrupted, ranks=2)
    assert not list(project.directory.glob("out/*.pt.*"))


def test_resume_on_fewer_ranks_continues_at_the_same_image(project):
    train_until_signal(project, signal.SIGTERM, 3, **TWO_RANK_SETTINGS)
    output = project.train(resume=True, **{**TWO_RANK_SETTINGS, "ranks": 1}).assert_succeeded()
    assert "Resuming after epoch 0 and 30 images" in output
    expected_rates = [0.1 * (1 - step / 16) for step in range(7, 17)]
    assert parse_logged_values("LearningRate", output) == pytest.approx(expected_rates, abs=1e-6)


def test_batch_index_and_extra_state_of_a_fork_are_restored(project):
    project.edit_host_file("train_v2.py", "enumerate(train_loader)", "enumerate(train_loader, start=1)")
    project.edit_host_file("train_v2.py", "global_step % cfg.gradient_acc", "_index % cfg.gradient_acc")
    project.edit_host_file("train_v2.py", '"epoch": epoch + 1,', '"epoch": epoch + 1, "extra": 7,')
    project.train(output="expected", gradient_acc=3).assert_succeeded()
    train_until_signal(project, signal.SIGTERM, 2, gradient_acc=3)
    assert project.load_file("out/checkpoint_gpu_0.pt")["extra"] == 7
    project.train(resume=True).assert_succeeded()
    assert_identical(project.load_file("out/model.pt"), project.load_file("expected/model.pt"))


def test_loader_that_cannot_skip_batches_is_reported_and_repeats_the_epoch(project):
    assert "cannot save within an epoch" not in train_until_signal(project, signal.SIGTERM, 7)
    project.edit_host_file("dataset.py", "Path(root_dir)", "Path(str(root_dir))")
    output = project.train(resume=True).assert_succeeded()
    assert output.index("cannot save within an epoch") < output.index("the interrupted epoch starts again")
    assert parse_logged_values("Global Step:", output) == list(range(6, 16))
    assert parse_logged_values("LearningRate", output)[-2:] == pytest.approx([0.1 / 15, 0], abs=1e-6)


def test_checkpoint_under_another_path_is_reported_and_never_written_within_an_epoch(project):
    project.edit_host_file("train_v2.py", "checkpoint_gpu_{rank}.pt", "last_checkpoint_gpu_{rank}.pt")
    output = train_until_signal(project, signal.SIGTERM, 7, checkpoint_interval_minutes=EVERY_STEP)
    assert output.index("cannot save within an epoch") < output.index("Global Step: 1")
    assert project.load_file("out/last_checkpoint_gpu_0.pt")["global_step"] == 5
    assert not (project.directory / "out" / "checkpoint_gpu_0.pt").exists()


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (BATCH_LOOP, f"        scheduler.step()\n{BATCH_LOOP}", r"execute `scheduler.step\(\)` again"),
        (BATCH_LOOP, f"        global_step = 0\n{BATCH_LOOP}", "execute `global_step = 0` again"),
        ("enumerate(train_loader)", "enumerate(mix(train_loader))", r"iterates over `mix\(train_loader\)`"),
        ("    start_epoch = 0", "    train_loader = wrap(train_loader)\n    start_epoch = 0", "get_dataloader"),
        ("if cfg.save_all_states:", "if epoch % 5 == 0:", "if cfg.save_all_states"),
        ("**states}, checkpoint_file)", "**states}, checkpoint_file); upload()", "only builds a dict"),
        ('"epoch": epoch + 1,', '"epoch": epoch + 1, "loss": loss,', "uses `loss`"),
    ],
)
def test_unsupported_loop_is_reported_with_its_reason(old, new, reason):
    source = add_lines((MINI_HOST / "train_v2.py").read_text())
    assert old in source
    with pytest.raises(UnsupportedLoopError, match=reason):
        find_epoch_loop(parse_source(source.replace(old, new)))
