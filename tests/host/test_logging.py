"""Validation on `val_directory`, and logging to TensorBoard and Weights & Biases."""

import json
from functools import partial

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.host.faults import set_environment, terminate_with_children
from tests.host.harness import assert_identical, make_offline_wandb_environment, parse_logged_values, read_wandb_logs


def test_val_directory_logs_the_metrics_of_eval_and_does_not_change_training(project):
    project.write_validation_directory()
    settings = {"ranks": 2, "verbose": 2, "sample_rate": 0.8}
    output = project.train(val_directory="validation", **settings).assert_succeeded()
    assert parse_logged_values("Validation step", output) == [2, 2, 4, 4, 6, 6]
    project.train(output="plain", **settings).assert_succeeded()
    assert_identical(project.load_file("out/model.pt"), project.load_file("plain/model.pt"))

    arguments = ("out/model.pt", "--network", "tiny", "--host", "host", "--folder", "validation")
    project.run_darface("eval", *arguments, "--json", "report.json").assert_succeeded()
    rows = json.loads((project.directory / "report.json").read_text())
    expected = {f"val/{row['condition']}/{row['metric']}": row["value"] for row in rows}
    events = EventAccumulator(str(project.directory / "out" / "tensorboard" / "validation")).Reload()
    assert {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]} == pytest.approx(expected)
    assert [event.step for event in events.Scalars("val/16px/rank1")] == [2, 4, 6]
    assert f"Validation step 6   16px   rank1 {expected['val/16px/rank1']:.2f}" in output


def test_val_directory_uses_the_output_that_the_head_receives(project):
    project.write_validation_directory()
    expected_output = project.train(output="expected", val_directory="validation", lr=0, num_epoch=1).assert_succeeded()
    returned = "self.features(self.fc(hidden.float()))"
    project.edit_host_file("backbones/__init__.py", returned, f"torch.ones(len(images), 16), {returned}")
    project.edit_host_file("train_v2.py", "local_embeddings = backbone", "_, local_embeddings = backbone")
    output = project.train(val_directory="validation", lr=0, num_epoch=1).assert_succeeded()
    assert parse_logged_values("rank1", output) == parse_logged_values("rank1", expected_output) != []
    output = project.train(output="off", recipe="off", val_directory="validation", num_epoch=1).assert_succeeded()
    assert "was skipped" in output and "embedding_selector" in output


def test_invalid_val_directory_is_refused_before_training(project):
    assert "val_directory" in project.check(val_directory="missing").assert_refused()
    project.write_validation_directory()
    (project.directory / "validation" / "101" / "3.png").write_bytes(b"truncated")
    assert "101/3.png" in project.train(val_directory="validation").assert_refused()
    assert not (project.directory / "out").exists()


def test_val_targets_accepts_a_name_with_its_suffix(project):
    project.write_pairs("lfw")
    assert "[lfw][4]Accuracy-Flip" in project.train(num_epoch=1, val_targets=["lfw.bin"]).assert_succeeded()


def use_offline_wandb(directory, init_error=None):
    """Print the key of each login. With `init_error`, `wandb.init` raises it."""
    set_environment(**make_offline_wandb_environment(directory))
    import wandb

    def fail_init(**options):
        raise RuntimeError(init_error)

    wandb.login = lambda key: print(f"login with {key}")
    if init_error:
        wandb.init = fail_init


def test_wandb_logs_a_run_and_its_resume_without_the_key_or_the_placeholders(project):
    pytest.importorskip("wandb")
    project.write_validation_directory()
    setup = partial(use_offline_wandb, project.directory)
    settings = {"using_wandb": True, "val_directory": "validation", "notes": "first attempt"}
    assert (
        "login with s3cret-key"
        in project.train(num_epoch=1, wandb_key="s3cret-key", setup=setup, **settings).assert_succeeded()
    )
    assert "login with None" in project.train(num_epoch=2, resume=True, setup=setup).assert_succeeded()

    logs = read_wandb_logs(project.directory)
    assert len(logs) == 2
    for log in logs:
        assert b"val/16px/rank1" in log and b"first attempt" in log and b"batch_size" in log
    assert b"s3cret" not in logs[0] and b"X" * 40 not in logs[1]
    assert json.loads((project.directory / "out" / "resolved_config.json").read_text())["wandb_entity"] is None


def test_failure_of_wandb_init_stops_the_run(project):
    pytest.importorskip("wandb")
    setup = partial(use_offline_wandb, project.directory, "no credentials")
    output = project.train(using_wandb=True, setup=setup).assert_refused()
    assert "no credentials" in output and "WANDB_MODE=offline" in output
    assert not (project.directory / "out" / "model.pt").exists()


def terminate_run_and_wandb(directory):
    use_offline_wandb(directory)
    terminate_with_children(step=2)


def test_sigterm_that_also_ends_the_wandb_service_saves_a_checkpoint(project):
    pytest.importorskip("wandb")
    project.train(output="expected", num_epoch=1).assert_succeeded()
    result = project.train(using_wandb=True, num_epoch=1, setup=partial(terminate_run_and_wandb, project.directory))
    assert result.exit_code == 143 and "Saved a checkpoint at step 2" in result.output, result.output
    assert "its log is incomplete" in result.output
    project.train(resume=True, setup=partial(use_offline_wandb, project.directory)).assert_succeeded()
    assert_identical(project.load_file("out/model.pt"), project.load_file("expected/model.pt"))
