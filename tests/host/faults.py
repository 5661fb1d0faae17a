"""Fault injection. Each function is the `setup` of a run's process."""

import itertools
import multiprocessing
import os
import signal
import subprocess

import torch

from darface_plugin.host.compat.substitution import Substitution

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


def set_environment(**variables):
    os.environ.update({name: str(value) for name, value in variables.items()})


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
