"""examples/train.slurm on a real one-node SLURM.

The daemons run in their own network namespace, which has only a loopback interface, and in their own PID namespace,
which ends with the fixture.
"""

import os
import re
import shutil
import socket
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.host.harness import (
    CPU_ENVIRONMENT,
    Project,
    assert_same_run,
    make_offline_wandb_environment,
    parse_logged_values,
    read_wandb_logs,
    wait_until,
)

pytestmark = pytest.mark.slurm

UNSHARE = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
# SLURM resolves names with AI_ADDRCONFIG, for which glibc needs an address other than 127.0.0.1.
START_DAEMONS = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && { slurmctld -D & slurmd -DN localhost & wait; }"
SLURM_CONFIG = """
ClusterName=test
SlurmctldHost={hostname}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeHostname={hostname} NodeAddr=127.0.0.1 CPUs=16
PartitionName=grace Nodes=ALL PriorityTier=1 GraceTime=600 Default=YES
PartitionName=immediate Nodes=ALL PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""

TRAINING_COMMAND = f"""#!{sys.executable}
import os

from darface_plugin.cli import main
from tests.host.faults import block_until_signal
from tests.host.harness import register_mini_host

register_mini_host()
if "SLURM_RESTART_COUNT" not in os.environ:
    block_until_signal(3, "started")
main()
"""
# Exits as `darface train` does on each signal, and succeeds after a requeue.
STUB_COMMAND = """#!/bin/bash
trap 'exit 138' USR1
trap 'exit 143' TERM
[ -n "$SLURM_RESTART_COUNT" ] && exit 0
touch "started_$RANK"
[ "$RANK" = "$FAILING_RANK" ] && exit 1
while true; do sleep 0.2; done
"""


class Cluster:
    """Runs SLURM's client commands in the network namespace of the process `pid`."""

    def __init__(self, pid, environment):
        self.pid = pid
        self.environment = environment

    def run_command(self, *arguments, cwd=None, check=True, **variables):
        command = ["nsenter", f"--net=/proc/{self.pid}/ns/net", *map(str, arguments)]
        result = subprocess.run(command, cwd=cwd, env={**self.environment, **variables}, capture_output=True, text=True)
        assert not (check and result.returncode), result.stderr
        return result.stdout.strip()

    def submit_example(self, directory, darface_source, *arguments, partition="grace", **variables):
        """Submit the example with two ranks, and `darface_source` as the `darface` command. Return the job's ID."""
        (directory / "darface").write_text(darface_source)
        (directory / "darface").chmod(0o755)
        options = ["--parsable", "--nodes=1", "--ntasks-per-node=2", "--gres=none", "--output=job.log"]
        script = ROOT / "examples" / "train.slurm"
        variables["PATH"] = f"{directory}{os.pathsep}{self.environment['PATH']}"
        return self.run_command("sbatch", *options, "-p", partition, script, *arguments, cwd=directory, **variables)

    def submit_urgent_job(self):
        self.run_command("sbatch", "--partition=urgent", "--ntasks=16", "--output=/dev/null", "--wrap=true")

    def wait_for_end(self, job_id):
        """Return the job's final state and its number of restarts."""
        wait_until(lambda: not self.run_command("squeue", "--noheader"), self.describe_jobs)
        fields = dict(re.findall(r"(\w+)=(\S+)", self.run_command("scontrol", "show", "job", job_id)))
        return fields["JobState"], int(fields["Restarts"])

    def describe_jobs(self):
        return self.run_command("scontrol", "show", "job")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if missing := [name for name in ("slurmctld", "slurmd", "sbatch", "ip", "unshare") if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if os.geteuid() != 0 or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs root, with permission to create namespaces")
    directory = tmp_path_factory.mktemp("slurm")
    hostname = socket.gethostname().partition(".")[0]
    (directory / "slurm.conf").write_text(SLURM_CONFIG.format(directory=directory, hostname=hostname))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "SBATCH_"))}
    environment.update(CPU_ENVIRONMENT, SLURM_CONF=str(directory / "slurm.conf"), PYTHONPATH=str(ROOT))
    log_path = directory / "daemons.log"
    with log_path.open("w") as log:
        daemons = subprocess.Popen([*UNSHARE, "bash", "-c", START_DAEMONS], env=environment, stdout=log, stderr=log)
    try:
        wait_until(log_path.read_text)  # Output implies that the namespace exists.
        cluster = Cluster(daemons.pid, environment)
        wait_until(lambda: cluster.run_command("sinfo", "-ho%t", check=False) == "idle", log_path.read_text, 60)
        yield cluster
    finally:
        daemons.kill()
        daemons.wait()


def start_stub_job(cluster, directory, **options):
    job_id = cluster.submit_example(directory, STUB_COMMAND, **options)
    wait_until(lambda: len(list(directory.glob("started_*"))) == 2, cluster.describe_jobs)
    return job_id


def test_preempted_job_with_wandb_is_requeued_and_equals_the_uninterrupted_one(cluster, tmp_path):
    pytest.importorskip("wandb")
    expected = Project(tmp_path / "expected")
    expected.train(ranks=2).assert_succeeded()

    project = Project(tmp_path / "preempted", using_wandb=True)
    directory = project.directory
    variables = make_offline_wandb_environment(str(directory))
    job_id = cluster.submit_example(directory, TRAINING_COMMAND, "job.py", "--host", "host", **variables)
    wait_until((directory / "started").exists, (directory / "job.log").read_text)
    cluster.submit_urgent_job()
    outcome = cluster.wait_for_end(job_id)

    output = (directory / "job.log").read_text()
    assert outcome == ("COMPLETED", 1) and "Traceback" not in output, output
    assert "Saved a checkpoint at step 3" in output
    assert parse_logged_values("Global Step:", output) == [1, 2, 3, 4, 5, 6]
    assert_same_run(project, expected, ranks=2)
    assert b"Loss/Step Loss" in read_wandb_logs(directory)[-1]


def test_job_that_is_preempted_without_grace_time_is_requeued_once(cluster, tmp_path):
    job_id = start_stub_job(cluster, tmp_path, partition="immediate")
    cluster.submit_urgent_job()
    assert cluster.wait_for_end(job_id) == ("COMPLETED", 1)


def test_each_rank_gets_its_cpus_and_sigusr1_requeues_the_job(cluster, tmp_path):
    job_id = start_stub_job(cluster, tmp_path)
    assert " CPUs=8 " in cluster.run_command("scontrol", "show", "step", f"{job_id}.0")
    cluster.run_command("scancel", "--signal=USR1", job_id)
    assert cluster.wait_for_end(job_id) == ("COMPLETED", 1)


def test_cancelled_job_stays_cancelled(cluster, tmp_path):
    job_id = start_stub_job(cluster, tmp_path)
    cluster.run_command("scancel", job_id)
    assert cluster.wait_for_end(job_id) == ("CANCELLED", 0)


def test_error_on_one_rank_ends_the_job(cluster, tmp_path):
    job_id = cluster.submit_example(tmp_path, STUB_COMMAND, FAILING_RANK="1")
    assert cluster.wait_for_end(job_id) == ("FAILED", 0)
