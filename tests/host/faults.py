"""Fault injection. Each function is the `setup` of a run's process."""

import contextlib
import itertools
import multiprocessing
import os
import select
import signal
import subprocess
from pathlib import Path

import torch

from darface_plugin.host.compat.repairs import Substitution
from tests.host.harness import wait_until

EVENT_FUNCTIONS = {"step": (torch.Tensor, "backward"), "write": (torch, "save"), "rename": (os, "replace")}


def kill_at(event, count, rank=0):
    """SIGKILL `rank` at the `count`-th `event`: in a "step", halfway through a "write", or just before a "rename"."""

    def kill_process(original, *args, **kwargs):
        if event == "write":
            original(*args, **kwargs)
            file = args[1]
            file.truncate(file.tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)

    _inject_fault(event, count, rank, kill_process)


def send_signal(signal_number, step, rank=0):
    """In the `step`-th step of this process, signal `rank` and its loader workers from outside, as SLURM does."""

    def signal_processes(*args, **kwargs):
        process_ids = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
        subprocess.run(["sh", "-c", f"kill -{int(signal_number)} {' '.join(map(str, process_ids))}"], check=True)

    _inject_fault("step", step, rank, signal_processes)


def terminate_with_children(step):
    """In the `step`-th step, send SIGTERM to this process and to its children, and wait until one has exited."""

    def signal_processes(*args, **kwargs):
        for children_path in Path("/proc/self/task").glob("*/children"):
            for process_id in children_path.read_text().split():
                os.kill(int(process_id), signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)

    _inject_fault("step", step, 0, signal_processes)


def signal_launcher(signal_number, step):
    """In the `step`-th step, signal only the parent process, and wait until that has exited or forwarded a signal."""

    def signal_parent(*args, **kwargs):
        parent_id = os.getppid()
        descriptor = _open_signal_pipe()
        os.kill(parent_id, signal_number)
        wait_until(lambda: os.getppid() != parent_id or select.select([descriptor], [], [], 0)[0])

    _inject_fault("step", step, 0, signal_parent)


def block_until_signal(step, marker_path):
    """In the `step`-th step, create `marker_path`, and wait for a signal and for the exit of a child process.

    The only child is wandb-core, if there is one, so the step then meets a dead service.
    """

    def wait_for_signal(*args, **kwargs):
        read_descriptor = _open_signal_pipe()
        Path(marker_path).touch()
        select.select([read_descriptor], [], [])
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)

    _inject_fault("step", step, 0, wait_for_signal)


def set_environment(**variables):
    os.environ.update({name: str(value) for name, value in variables.items()})


def _open_signal_pipe():
    """Return a descriptor that becomes readable when this process handles a signal."""
    read_descriptor, write_descriptor = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(write_descriptor)
    return read_descriptor


def _inject_fault(event, count, rank, fault):
    """On `rank`, call `fault(original, ...)` before the `count`-th call of the event's function."""
    if int(os.environ.get("RANK", 0)) != rank:
        return
    call_counter = itertools.count(1)

    def call_with_fault(original, *args, **kwargs):
        if next(call_counter) == count:
            fault(original, *args, **kwargs)
        return original(*args, **kwargs)

    Substitution(*EVENT_FUNCTIONS[event], call_with_fault).patch().start()
