"""`darface eval` against the script that an insightface user would write, and the scoring of a large gallery.

    python benchmarks/operators.py MODEL FACES... [--rounds N] [--gallery]

MODEL is an ONNX recognition model. Each of FACES has aligned faces, with one subdirectory per identity. The two whole
processes are timed in alternation, and the medians are reported.
"""

import argparse
import multiprocessing
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from darface_plugin.data import list_images
from darface_plugin.evaluation.lookup import score_gallery
from darface_plugin.evaluation.report import Subject

GALLERY_SIZE = 100_000
PROBE_COUNT = 10_000
IMAGES_PER_IDENTITY = 5
EMBEDDING_SIZE = 512

BASELINE_SCRIPT = """
import pathlib
import sys

import cv2
import numpy as np
from insightface.model_zoo import get_model

model = get_model(sys.argv[1], providers=["CPUExecutionProvider"])
paths = sorted(pathlib.Path(sys.argv[2]).glob("*/*"))
images = (cv2.imread(str(path)) for path in paths)
vectors = np.stack([model.get_feat([image, cv2.flip(image, 1)]).sum(0) for image in images])
vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
identities = np.array([path.parent.name for path in paths])
scores = vectors @ vectors.T - 2 * np.eye(len(paths))
print((identities[scores.argmax(1)] == identities).mean())
"""


def time_python_process(*arguments):
    """Return the wall-clock seconds of a Python process with these command-line arguments."""
    start = time.perf_counter()
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return time.perf_counter() - start


def benchmark_gallery_scoring():
    """Print the time and peak memory of scoring random embeddings, as `darface eval` does for a single model."""
    rng = np.random.default_rng(0)
    gallery = rng.standard_normal((GALLERY_SIZE, EMBEDDING_SIZE), np.float32)
    probes = rng.standard_normal((PROBE_COUNT, EMBEDDING_SIZE), np.float32)
    gallery_labels = np.arange(GALLERY_SIZE) // IMAGES_PER_IDENTITY
    probe_labels = np.arange(PROBE_COUNT) * 3  # A third of the probes are not enrolled.
    start = time.perf_counter()
    score_gallery(Subject("model", "gallery", "random"), probes, gallery, probe_labels, gallery_labels, intervals=False)
    seconds = time.perf_counter() - start
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{GALLERY_SIZE:,} by {PROBE_COUNT:,}: {seconds:.1f} s, in a process of {peak_gigabytes:.2f} GB", flush=True)


def benchmark_eval(model_path, faces_directory, round_count):
    eval_arguments = ["eval", model_path, "--folder", faces_directory, "--downsample", "none"]
    times = []
    speed_ups = []
    for _ in range(round_count):
        baseline_seconds = time_python_process("-c", BASELINE_SCRIPT, model_path, faces_directory)
        times.append(time_python_process("-m", "darface_plugin", *eval_arguments))
        speed_ups.append(baseline_seconds / times[-1])
    face_count = len(list_images(faces_directory))
    print(f"eval, {face_count} faces: {np.median(times):.1f} s, {np.median(speed_ups):.2f}x as fast.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("faces", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=3, help="the number of measurements of each process")
    parser.add_argument("--gallery", action="store_true", help="also score a large gallery")
    args = parser.parse_args()
    for faces_directory in args.faces:
        benchmark_eval(args.model, faces_directory, args.rounds)
    if not args.gallery:
        return
    # A separate process, so that the peak memory is that of scoring alone.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(benchmark_gallery_scoring)


if __name__ == "__main__":
    main()
