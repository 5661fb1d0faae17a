"""Runs one `darface` command for loops.py, and times its training steps on request.

    python benchmarks/paced.py RESPONSE_DESCRIPTOR DARFACE_ARGUMENTS...

It writes the JSON line "ready" to the file descriptor, and reads a step count from standard input. It runs that many
steps, responds with the time per step and the peak memory, and waits for the next count. At the end of the input it
kills its process group, so it must be started in a new session. The training script is not modified.
"""

import json
import os
import resource
import signal
import sys
import time

import torch

from darface_plugin import cli


def read_synchronized_clock():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def get_peak_bytes():
    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def serve_requests(response_file):
    """A generator that is advanced once before the backbone is wrapped in DDP, and then once per step."""
    response = "ready"
    is_warm_up = True
    while True:
        print(json.dumps(response), file=response_file)
        step_count = int(sys.stdin.readline() or 0)
        if not step_count:
            os.killpg(0, signal.SIGKILL)  # The group includes the loader's workers.
        start_time = read_synchronized_clock()
        for _ in range(step_count):
            yield
        elapsed_seconds = read_synchronized_clock() - start_time
        response = {"seconds_per_step": elapsed_seconds / step_count, "peak_bytes": get_peak_bytes()}
        if is_warm_up and torch.cuda.is_available():  # Exclude the workspaces of cuDNN's algorithm search.
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        is_warm_up = False


def advance_before_calls(generator, owner, name):
    """Replace the function `owner.name` with one that first advances `generator`."""
    original = getattr(owner, name)

    def advance_and_call(*args, **kwargs):
        next(generator)
        return original(*args, **kwargs)

    setattr(owner, name, advance_and_call)


def main():
    response_descriptor = int(sys.argv.pop(1))
    server = serve_requests(os.fdopen(response_descriptor, "w", buffering=1))
    advance_before_calls(server, torch.nn.parallel.DistributedDataParallel, "__init__")
    advance_before_calls(server, torch.nn.utils, "clip_grad_norm_")  # Every script calls it once per step.
    cli.main()


if __name__ == "__main__":
    main()
