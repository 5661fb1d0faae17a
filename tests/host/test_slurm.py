"""examples/train.slurm, run against mocks of srun and scontrol, and launches of several tasks."""

import os
import signal
import subprocess
import sys
from functools import partial

import pytest

from tests.conftest import ROOT
from tests.host.faults import set_environment
from tests.host.harness import CPU_ENVIRONMENT, TIMEOUT_SECONDS, find_free_port, parse_logged_values

SRUN = """#!/bin/bash
shift 2
export SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@"
exit_code=$?
wait
exit $exit_code
"""
SCONTROL = """#!/bin/bash
case "$1 $2" in
    "show hostnames") echo 127.0.0.1 ;;
    "show job") echo JobState=RUNNING ;;
    *) echo "scontrol $*" ;;
esac
"""
DARFACE = f"""#!{sys.executable}
import os

from darface_plugin.cli import main
from tests.host.faults import send_signal
from tests.host.harness import register_mini_host

register_mini_host()
if "SLURM_RESTART_COUNT" not in os.environ:
    send_signal({int(signal.SIGUSR1)}, 1, rank=1)
main()
"""


def test_job_requeues_itself_on_sigusr1_and_continues_with_the_next_step(project):
    bin_directory = project.directory / "bin"
    bin_directory.mkdir()
    for name, source in {"srun": SRUN, "scontrol": SCONTROL, "darface": DARFACE}.items():
        (bin_directory / name).write_text(source)
        (bin_directory / name).chmod(0o755)

    def run_job(**variables):
        environment = {**os.environ, **CPU_ENVIRONMENT, **variables, "PYTHONPATH": str(ROOT)}
        environment["PATH"] = f"{bin_directory}{os.pathsep}{os.environ['PATH']}"
        environment.update(SLURM_JOB_ID="77", SLURM_JOB_NODELIST="node[1-2]", MASTER_PORT=str(find_free_port()))
        command = ["bash", ROOT / "examples" / "train.slurm", "job.py", "--host", "host", "--set", "output=my run"]
        return subprocess.run(
            command, cwd=project.directory, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )

    first_job = run_job()
    assert "scontrol requeue 77" in first_job.stdout, first_job.stderr
    second_job = run_job(SLURM_RESTART_COUNT="1")
    assert second_job.returncode == 0 and "requeue" not in second_job.stdout, second_job.stderr
    assert parse_logged_values("Global Step:", first_job.stdout) == [1]
    assert parse_logged_values("Global Step:", second_job.stdout) == [2, 3, 4, 5, 6]
    assert project.load_file("my run/checkpoint_gpu_1.pt")["epoch"] == 3


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_STEP_NUM_TASKS": 4, "SLURM_NTASKS": 4, "SLURM_PROCID": 1, "ENVIRONMENT": "BATCH"},
        {"SLURM_NTASKS": 4, "SLURM_PROCID": 0},
        {"OMPI_COMM_WORLD_SIZE": 4},
        {"WORLD_SIZE": 4, "RANK": 0},
        {"SLURM_STEP_NUM_TASKS": 4, "WORLD_SIZE": 1, "RANK": 0, "LOCAL_RANK": 0},
    ],
    ids=str,
)
def test_several_tasks_without_one_process_group_are_refused(project, variables):
    output = project.train(setup=partial(set_environment, **variables)).assert_refused()
    assert "one process group for the 4 tasks" in output
    assert not (project.directory / "out").exists()


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_NTASKS": 4, "SLURM_PROCID": 0, "ENVIRONMENT": "BATCH"},
        {"SLURM_NTASKS": 4, "SLURM_STEP_NUM_TASKS": 1, "SLURM_PROCID": 0},
        {"SLURM_STEP_NUM_TASKS": 2, "WORLD_SIZE": 4, "RANK": 0, "LOCAL_RANK": 0},
    ],
    ids=["batch shell", "single task", "torchrun on each node"],
)
def test_single_task_or_complete_process_group_is_accepted(project, variables):
    assert "No problems" in project.check(setup=partial(set_environment, **variables)).assert_succeeded()
