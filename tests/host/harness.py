"""Runs `darface` in subprocesses, as one or several ranks, and generates data for it."""

import json
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import re
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import cv2
import numpy as np
import torch

from darface_plugin.data.records import frame_record, pack_record

MINI_HOST = Path(__file__).resolve().parents[1] / "mini_host"
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
CPU_ENVIRONMENT = {**ENVIRONMENT, "CUDA_VISIBLE_DEVICES": ""}
IDENTITY_COUNT = 7
IMAGES_PER_IDENTITY = 5
IMAGE_COUNT = IDENTITY_COUNT * IMAGES_PER_IDENTITY
TIMEOUT_SECONDS = 600


class Result(NamedTuple):
    exit_code: int
    """That of the first rank that failed, or 0."""
    output: str

    @property
    def failed(self):
        return self.exit_code != 0

    def assert_succeeded(self):
        """Assert that the command succeeded, and return its output."""
        assert not self.failed, self.output
        return self.output

    def assert_refused(self):
        """Assert that the command failed with a message and no traceback, and return its output."""
        assert self.failed and "Traceback" not in self.output, self.output
        return self.output


def run_darface_process(*arguments, cwd, ranks=None, gpu=False, setup=None):
    """Run a command. `ranks` starts that many processes as torchrun would. Each calls `setup` first."""
    context = multiprocessing.get_context("spawn") if gpu else _get_preloaded_context()
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port(), "WORLD_SIZE": ranks}
    with tempfile.NamedTemporaryFile("r") as log:
        running = {}
        for rank in range(ranks or 1):
            environment = ENVIRONMENT if gpu else CPU_ENVIRONMENT
            if ranks:
                environment = {**environment, **rendezvous, "RANK": rank, "LOCAL_RANK": rank}
            process = context.Process(target=_run_rank, args=(arguments, cwd, environment, log.name, setup))
            process.start()
            running[process.sentinel] = process

        exit_code = 0
        timed_out = False
        while running and not exit_code and not timed_out:
            sentinels = multiprocessing.connection.wait(list(running), TIMEOUT_SECONDS)
            timed_out = not sentinels
            for sentinel in sentinels:
                process = running.pop(sentinel)
                process.join()
                exit_code = exit_code or process.exitcode
        for process in running.values():
            process.kill()
            process.join()
        output = log.read()
    assert not timed_out, output
    return Result(exit_code, output)


def wait_until(predicate, describe_state=str, timeout_seconds=TIMEOUT_SECONDS):
    """Poll `predicate` until it is true. On a timeout, fail with the text from `describe_state`."""
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline, describe_state()
        time.sleep(0.2)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _get_preloaded_context():
    """Return a forkserver context that has imported torch, which saves each run several seconds."""
    context = multiprocessing.get_context("forkserver")
    modules = ["torch._dynamo", "torch.onnx", "torch.utils.tensorboard", "scipy.interpolate"]
    context.set_forkserver_preload([*modules, "darface_plugin.host.runner", __name__])
    with mock.patch.dict(os.environ, CPU_ENVIRONMENT):
        multiprocessing.forkserver.ensure_running()
    return context


def register_mini_host():
    """Make the miniature host count as published, so that only an edited copy of it is a fork."""
    from darface_plugin._utils import fingerprints

    for path in MINI_HOST.rglob("*.py"):
        known_fingerprints = fingerprints.FINGERPRINTS.setdefault(path.relative_to(MINI_HOST).as_posix(), set())
        known_fingerprints.add(fingerprints.compute_fingerprint(path))


def _run_rank(arguments, cwd, environment, log_path, setup):
    from darface_plugin.cli import main

    log_descriptor = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    for stream_descriptor in (1, 2):
        os.dup2(log_descriptor, stream_descriptor)
    os.environ.update({key: str(value) for key, value in environment.items()})
    os.chdir(cwd)
    sys.dont_write_bytecode = True
    multiprocessing.set_start_method("fork", force=True)
    register_mini_host()
    if setup:
        setup()
    sys.argv = ["darface", *map(str, arguments)]
    main()


class Project:
    """A directory with a copy of a host in `host/`, training images in `faces/`, and a config in `job.py`."""

    def __init__(self, directory, host=MINI_HOST, **config):
        self.directory = directory
        self.host = directory / "host"
        self.faces = directory / "faces"
        shutil.copytree(host, self.host, ignore=shutil.ignore_patterns("__pycache__", ".git"))
        _write_identities(self.faces, range(IDENTITY_COUNT))
        self.config = {"rec": "faces", "output": "out", "num_epoch": 3, "frequent": 1, **config}
        (directory / "job.py").write_text(f"config = {self.config!r}")

    def run_darface(self, *arguments, **options):
        return run_darface_process(*arguments, cwd=self.directory, **options)

    def train(self, command="train", ranks=None, gpu=False, setup=None, **settings):
        arguments = [command, "job.py", "--host", "host"]
        for key, value in settings.items():
            arguments += ["--set", f"{key}={value}"]
        return self.run_darface(*arguments, ranks=ranks, gpu=gpu, setup=setup)

    def check(self, **settings):
        return self.train("check", **settings)

    def run_host(self, script="train_v2.py", ranks=None, gpu=False, setup=None, **settings):
        """Train with `darface run`, which needs a complete config in the host's configs/."""
        required = {"num_classes": IDENTITY_COUNT, "num_image": IMAGE_COUNT, "warmup_epoch": 0, "val_targets": []}
        config = {**required, **self.config, **settings}
        (self.host / "configs" / "plain.py").write_text(f"config = {config!r}")
        return self.run_darface("run", f"host/{script}", "configs/plain.py", ranks=ranks, gpu=gpu, setup=setup)

    def load_file(self, name):
        """Load a file that a run has saved. Before torch 2.1, `weights_only` cannot read a float."""
        return torch.load(self.directory / name, map_location="cpu", weights_only=torch.__version__ >= "2.1")

    def edit_host_file(self, name, old, new):
        source = (self.host / name).read_text()
        assert old in source
        (self.host / name).write_text(source.replace(old, new))

    def append_to_config(self, code):
        with (self.directory / "job.py").open("a") as config:
            config.write(f"\nfrom darface_plugin import DArFaceConfig\n{code}\n")

    def read_resolved_config(self, output="out"):
        return json.loads((self.directory / output / "resolved_config.json").read_text())

    def write_pairs(self, name):
        """Write `faces/NAME.bin`, in which genuine and impostor pairs alternate."""
        is_genuine = [index % 2 == 0 for index in range(20)]
        images = []
        for index, genuine in enumerate(is_genuine):
            images.append(encode_face(index, 100 + 2 * index))
            images.append(encode_face(index if genuine else index + 1, 101 + 2 * index))
        (self.faces / f"{name}.bin").write_bytes(pickle.dumps((images, is_genuine)))

    def write_records(self, labels, first_key=0):
        """Write a RecordIO dataset with no header record. It takes priority over the subdirectories of `faces/`."""
        with open(self.faces / "train.rec", "wb") as record_file, open(self.faces / "train.idx", "w") as index_file:
            for key, label in enumerate(labels, first_key):
                index_file.write(f"{key}\t{record_file.tell()}\n")
                image = encode_face(int(np.ravel(label)[0]), key)
                record_file.write(frame_record(pack_record((0, label, key, 0), image)))

    def write_validation_directory(self):
        """Write `validation/`, with identities that are not in the training data."""
        _write_identities(self.directory / "validation", range(100, 105), noise=60)


def _write_identities(directory, identities, noise=8):
    for identity in identities:
        (directory / str(identity)).mkdir(parents=True)
        for image_index in range(IMAGES_PER_IDENTITY):
            (directory / str(identity) / f"{image_index}.png").write_bytes(encode_face(identity, image_index, noise))


def encode_face(identity, image_index, noise=8):
    """Return a PNG with a pattern that is specific to `identity`, plus noise of that standard deviation."""
    pattern = np.random.default_rng(identity).uniform(40, 215, (4, 4, 3))
    pattern += np.random.default_rng([identity, image_index]).normal(0, noise, pattern.shape)
    image = cv2.resize(pattern.clip(0, 255).astype(np.uint8), (112, 112))
    return cv2.imencode(".png", image)[1].tobytes()


def make_offline_wandb_environment(directory):
    """Return environment variables that keep wandb off the network and all of its files in `directory`."""
    directory_variables = ("HOME", "WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")
    return {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **dict.fromkeys(directory_variables, directory)}


def read_wandb_logs(directory):
    """Return the content of each offline run's transaction log."""
    return [path.read_bytes() for path in sorted(directory.glob("wandb/offline-run-*/*.wandb"))]


def parse_logged_values(name, output):
    """Return each number that follows `name` in the log."""
    return [float(number) for number in re.findall(rf"\b{name} ([-+\w.]+)", output)]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_run(project, expected_project, ranks):
    """Assert that both projects have identical models, class centres and optimizer states in `out/`."""
    assert_identical(project.load_file("out/model.pt"), expected_project.load_file("out/model.pt"))
    for rank in range(ranks):
        actual = project.load_file(f"out/checkpoint_gpu_{rank}.pt")
        expected = expected_project.load_file(f"out/checkpoint_gpu_{rank}.pt")
        for key in ("global_step", "state_dict_backbone", "state_dict_softmax_fc"):
            assert_identical(actual[key], expected[key])
        assert_identical(actual["state_optimizer"]["state"], expected["state_optimizer"]["state"])
        assert actual["darface"]["plugin"] == expected["darface"]["plugin"]
