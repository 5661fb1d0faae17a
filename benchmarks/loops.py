"""Compares whole training loops: the unmodified host, ARoFace, the three-line patch, and `darface train`.

    python benchmarks/loops.py path/to/arcface_torch path/to/ARoFace [--cases NETWORK:BATCH:CLASSES[:SAMPLE_RATE] ...]

`--loops` selects loops by name. `--baseline CHECKOUT` adds the loop `darface train` of another checkout.

Each loop is the real script in its own process, with the same config and the same generated images. On a GPU all use
fp16, as the host's configs do. After a warm-up, each loop is timed in alternation with `darface train`, and its result
is the median ratio over those rounds. Peak memory is what torch reserves on a GPU after the warm-up, and the main
process's resident set size on the CPU.
"""

import argparse
import contextlib
import json
import os
import select
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from loader import generate_images

from darface_plugin.data.records import frame_record, pack_record
from darface_plugin.host.patcher import add_lines

HAS_CUDA = torch.cuda.is_available()
GPU_CASES = ["r50:128:93431", "r100:128:93431", "mbf:128:93431"]
CPU_CASES = ["r50:32:93431", "r100:32:93431", "mbf:64:93431"]
WARM_UP_STEPS = 10 if HAS_CUDA else 2
STEPS_PER_ROUND = 10 if HAS_CUDA else 1
DISTINCT_IMAGE_COUNT = 256
LABEL_STRIDE = 7919  # A prime, which spreads consecutive records over the classes.
PACED_SCRIPT = Path(__file__).resolve().with_name("paced.py")
CHECKOUT = Path(__file__).resolve().parents[1]


class Loop(NamedTuple):
    tree_name: str
    """The source tree in which it runs."""
    darface_arguments: str
    checkout: Path = CHECKOUT
    is_experimental: bool = False


LOOPS = {
    "host": Loop("host", "run train_v2.py"),
    "ARoFace": Loop("aroface", "run train_v2.py"),
    "three lines": Loop("host", "run patched.py"),
    "train, off": Loop("host", "train --set darface.recipe=off --set darface.tune=True"),
    "train, 4 candidates": Loop("host", "train --set darface.search=False --set darface.search_candidates=4"),
    "train": Loop("host", "train"),
}
if HAS_CUDA:
    LOOPS["three lines, experimental"] = LOOPS["three lines"]._replace(is_experimental=True)
REFERENCE_LOOP = "train"
AROFACE_SETTINGS = {"eta_scale": 0.1, "eta_t": 0.1, "eta_theta": 0.1, "ratio": 0.75}  # From ARoFace's own configs.


class Measurement(NamedTuple):
    seconds_per_step: float
    peak_bytes: int


class TrainingProcess:
    """A training loop in a subprocess, which runs steps only on request. paced.py describes the protocol."""

    def __init__(self, workspace, loop, config):
        tree_name, darface_arguments, checkout, is_experimental = loop
        run_directory = Path(tempfile.mkdtemp(prefix="run", dir=workspace))
        settings = {**config, "output": str(run_directory / "output")}
        if tree_name == "aroface":
            settings.update(AROFACE_SETTINGS)
        config_path = f"configs/{run_directory.name}.py"
        (workspace / tree_name / config_path).write_text(f"config = {settings!r}\n")

        python_path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
        read_descriptor, write_descriptor = os.pipe()
        self.responses = os.fdopen(read_descriptor)
        self.log_path = run_directory / "log.txt"
        with self.log_path.open("w") as log_file:
            self.process = subprocess.Popen(
                [sys.executable, PACED_SCRIPT, str(write_descriptor), *darface_arguments.split(), config_path],
                cwd=workspace / tree_name,
                env={**os.environ, "PYTHONPATH": python_path, "DARFACE_EXPERIMENTAL_GPU": str(int(is_experimental))},
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                pass_fds=[write_descriptor],
                text=True,
                start_new_session=True,
            )
        os.close(write_descriptor)

    def request_steps(self, step_count):
        print(step_count, file=self.process.stdin, flush=True)

    def read_response(self):
        """Block until the process responds. Raise with the end of its log if it has exited."""
        line = self.responses.readline()
        if not line:
            raise RuntimeError(f"A training process failed:\n{self.log_path.read_text()[-3000:]}")
        return json.loads(line)

    def measure_steps(self, step_count):
        self.request_steps(step_count)
        return Measurement(**self.read_response())

    def warm_up(self):
        """Wait until the process is ready, run the warm-up, and print any warning about CUDA graphs."""
        self.read_response()
        self.measure_steps(WARM_UP_STEPS)
        for line in self.log_path.read_text().splitlines():
            if "CUDA graphs" in line:
                print(line)

    def close(self):
        self.process.stdin.close()
        self.process.wait()


def start_process(stack, workspace, loop, config):
    """Start a TrainingProcess that is closed when the ExitStack `stack` exits."""
    return stack.enter_context(contextlib.closing(TrainingProcess(workspace, loop, config)))


def write_dataset(directory, image_count, class_count):
    """Write a RecordIO set that repeats DISTINCT_IMAGE_COUNT generated images."""
    images = list(generate_images(DISTINCT_IMAGE_COUNT))
    with open(directory / "train.rec", "wb") as record_file, open(directory / "train.idx", "w") as index_file:
        for key in range(image_count):
            print(key, record_file.tell(), sep="\t", file=index_file)
            label = key * LABEL_STRIDE % class_count
            record = pack_record((0, label, key, 0), images[key % DISTINCT_IMAGE_COUNT])
            record_file.write(frame_record(record))


def prepare_case(workspace, case, round_count):
    """Write a dataset for `case` that is large enough for all rounds in one epoch, and return its host config."""
    network, batch_size, class_count, *optional_fields = case.split(":")
    sample_rate = float(optional_fields[0]) if optional_fields else 1.0
    max_step_count = WARM_UP_STEPS + STEPS_PER_ROUND * round_count * (len(LOOPS) + 1) + 20
    image_count = int(batch_size) * max_step_count
    data_directory = Path(tempfile.mkdtemp(dir=workspace))
    write_dataset(data_directory, image_count, int(class_count))
    return {
        "network": network,
        "batch_size": int(batch_size),
        "num_classes": int(class_count),
        "sample_rate": sample_rate,
        "rec": str(data_directory),
        "num_image": image_count,
        "num_epoch": 1,
        "warmup_epoch": 0,
        "val_targets": [],
        # On the CPU, the default curriculum omits the search until the network has learned something.
        "darface": {} if HAS_CUDA else {"ramp": 0},
        "fp16": HAS_CUDA,
        "num_workers": 4 if HAS_CUDA else 1,
    }


def populate_compile_cache(stack, workspace, configs):
    """Fill torch.compile's cache for all cases concurrently, which is much faster than one after another."""
    processes = [start_process(stack, workspace, LOOPS[REFERENCE_LOOP], config) for config in configs]
    for process in processes:
        process.read_response()
        process.request_steps(2)
    for process in processes:
        process.read_response()
        process.close()


def measure_case(stack, workspace, loops, config, round_count):
    """Return a Measurement for each loop. Its time is its median ratio to the reference, times the reference's time."""
    prestarted_processes = {}
    if HAS_CUDA:  # On the CPU, five processes at once may not fit in memory.
        prestarted_processes = {name: start_process(stack, workspace, loop, config) for name, loop in loops.items()}
    for process in prestarted_processes.values():  # No loop is timed while another is still starting.
        select.select([process.responses], [], [])

    def get_warm_process(loop_name):
        process = prestarted_processes.get(loop_name) or start_process(stack, workspace, loops[loop_name], config)
        process.warm_up()
        return process

    reference_process = get_warm_process(REFERENCE_LOOP)
    reference_measurements = []
    time_ratios = {}
    peak_bytes = {}
    for loop_name in loops:
        if loop_name == REFERENCE_LOOP:
            continue
        process = get_warm_process(loop_name)
        round_ratios = []
        # Alternating the two loops cancels any drift in the speed of a shared machine.
        for _ in range(round_count):
            measurement = process.measure_steps(STEPS_PER_ROUND)
            reference = reference_process.measure_steps(STEPS_PER_ROUND)
            reference_measurements.append(reference)
            round_ratios.append(measurement.seconds_per_step / reference.seconds_per_step)
        process.close()
        time_ratios[loop_name] = statistics.median(round_ratios)
        peak_bytes[loop_name] = measurement.peak_bytes
    reference_process.close()
    time_ratios[REFERENCE_LOOP] = 1
    peak_bytes[REFERENCE_LOOP] = reference_measurements[-1].peak_bytes

    reference_seconds = statistics.median(reference.seconds_per_step for reference in reference_measurements)
    return {name: Measurement(time_ratios[name] * reference_seconds, peak_bytes[name]) for name in loops}


def print_results(case, batch_size, results):
    """Print each loop's time and memory, and its speed-up over each competing loop that was measured."""
    competitors = [name for name in ("host", "ARoFace", "train, off", "baseline") if name in results]
    print(f"\n{case:25}   ms/step  images/s  peak GB" + "".join(f"{'x ' + name:>14}" for name in competitors))
    for loop_name, (seconds, peak_bytes) in results.items():
        speedups = "".join(f"{results[name].seconds_per_step / seconds:14.2f}" for name in competitors)
        columns = f"{seconds * 1e3:9.1f} {batch_size / seconds:9.1f} {peak_bytes / 1e9:8.2f}"
        print(f"{loop_name:25} {columns}{speedups}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("host", type=Path, help="the arcface_torch directory")
    parser.add_argument("aroface", type=Path, help="the ARoFace directory")
    parser.add_argument("--cases", nargs="+", default=GPU_CASES if HAS_CUDA else CPU_CASES)
    parser.add_argument("--rounds", type=int, default=3, help="the number of measurements of each loop")
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="another checkout of this repository")
    parser.add_argument("--loops", nargs="+", choices=list(LOOPS), default=list(LOOPS))
    arguments = parser.parse_args()
    loops = {name: loop for name, loop in LOOPS.items() if name in (*arguments.loops, REFERENCE_LOOP)}
    if arguments.baseline:
        if not (arguments.baseline / "darface_plugin").is_dir():
            parser.error(f"--baseline {arguments.baseline} has no darface_plugin directory")
        loops["baseline"] = LOOPS[REFERENCE_LOOP]._replace(checkout=arguments.baseline.resolve())
    hardware = torch.cuda.get_device_name() if HAS_CUDA else f"{torch.get_num_threads()} threads"
    print(f"torch {torch.__version__}, {hardware}")

    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.ExitStack() as stack:
        workspace = Path(temporary_directory)
        ignored_files = shutil.ignore_patterns(".git", "work_dirs", "*.pt")
        shutil.copytree(arguments.host, workspace / "host", ignore=ignored_files)
        shutil.copytree(arguments.aroface, workspace / "aroface", ignore=ignored_files)
        host_source = (arguments.host / "train_v2.py").read_text()
        (workspace / "host" / "patched.py").write_text(add_lines(host_source))
        configs = [prepare_case(workspace, case, arguments.rounds) for case in arguments.cases]
        if HAS_CUDA:
            populate_compile_cache(stack, workspace, configs)
        for case, config in zip(arguments.cases, configs):
            results = measure_case(stack, workspace, loops, config, arguments.rounds)
            print_results(case, config["batch_size"], results)


if __name__ == "__main__":
    main()
