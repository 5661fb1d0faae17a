"""Scoring speed against the host's own functions, and TinyFace's memory, on random embeddings of full size.

    python benchmarks/scoring.py path/to/arcface_torch

It takes about a minute and 4 GB, on Linux or macOS.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import io
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from darface_plugin.evaluation.ijb import pool_templates
from darface_plugin.evaluation.pairs import score_pairs
from darface_plugin.evaluation.scores import DISTANCE_THRESHOLDS, compute_pair_scores, identify_probes, normalize_rows
from darface_plugin.evaluation.tinyface import DISTRACTOR_COUNT, DISTRACTOR_LABEL, MATCH_COUNT, PROBE_COUNT

EMBEDDING_SIZE = 512
TINYFACE_IDENTITY_COUNT = 2_569
IJBC_IMAGE_COUNT = 469_375
IJBC_GALLERY_SIZE = 3_531
IJBC_PROBE_COUNT = 19_593
IJBC_PAIR_COUNT = 15_658_489
MEDIA_PER_TEMPLATE = 6
LFW_PAIR_COUNT = 6_000


def load_definitions(script: Path, **global_names: Any) -> SimpleNamespace:
    """Load a script's functions and classes, unchanged, without running its imports or top-level statements."""
    tree = ast.parse(script.read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    namespace = {"np": np, "torch": torch, **global_names}
    exec(compile(tree, str(script), "exec"), namespace)
    return SimpleNamespace(**namespace)


def time_function(function: Callable[[], Any], repeat_count: int = 1) -> tuple[float, Any]:
    """Return the median duration of `function` in seconds, and its result."""
    durations = []
    for _ in range(repeat_count):
        with contextlib.redirect_stdout(io.StringIO()):
            start = time.perf_counter()
            result = function()
            durations.append(time.perf_counter() - start)
    return float(np.median(durations)), result


def print_comparison(title: str, host_seconds: float, plugin_seconds: float, differences: np.ndarray) -> None:
    print(
        f"{title}: host {host_seconds:.3f} s, plugin {plugin_seconds:.3f} s, {host_seconds / plugin_seconds:.1f}x,"
        f" largest difference {np.abs(differences).max():.0e}",
        flush=True,
    )


def get_peak_megabytes() -> float:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e6


def benchmark_tinyface() -> None:
    """Print the time and peak memory of TinyFace's ranks and mAP."""
    import_megabytes = get_peak_megabytes()
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((PROBE_COUNT + MATCH_COUNT + DISTRACTOR_COUNT, EMBEDDING_SIZE), np.float32)
    probes, gallery = np.split(vectors, [PROBE_COUNT])
    probe_labels = np.arange(PROBE_COUNT) % TINYFACE_IDENTITY_COUNT
    match_labels = np.arange(MATCH_COUNT) % TINYFACE_IDENTITY_COUNT
    gallery_labels = np.concatenate([match_labels, np.full(DISTRACTOR_COUNT, DISTRACTOR_LABEL)])
    seconds, _ = time_function(lambda: identify_probes(probes, gallery, probe_labels, gallery_labels))
    print(
        f"TinyFace ranks and mAP, {PROBE_COUNT:,} by {len(gallery):,}: {seconds:.1f} s, process peak"
        f" {get_peak_megabytes():.0f} MB (imports {import_megabytes:.0f}, embeddings {vectors.nbytes / 1e6:.0f})",
        flush=True,
    )


def benchmark_ijbc(host: Path) -> None:
    """Compare template pooling and pair scoring with the host's eval_ijbc.py."""
    import sklearn.preprocessing

    host_script = load_definitions(host / "eval_ijbc.py", sklearn=sklearn)
    rng = np.random.default_rng(0)
    template_count = IJBC_GALLERY_SIZE + IJBC_PROBE_COUNT
    vectors = rng.standard_normal((IJBC_IMAGE_COUNT, EMBEDDING_SIZE), np.float32)
    weights = rng.uniform(0.1, 1, IJBC_IMAGE_COUNT).astype(np.float32)
    repeated_templates = rng.integers(template_count, size=IJBC_IMAGE_COUNT - template_count)
    templates = np.sort(np.concatenate([np.arange(template_count), repeated_templates]))
    media = templates * MEDIA_PER_TEMPLATE + rng.integers(MEDIA_PER_TEMPLATE, size=IJBC_IMAGE_COUNT)

    host_seconds, (host_pooled, template_ids) = time_function(
        lambda: host_script.image2template_feature(vectors * weights[:, None], templates, media)
    )
    seconds, pooled = time_function(lambda: normalize_rows(pool_templates(vectors, weights, templates, media)))
    print_comparison(f"IJB-C pooling, {IJBC_IMAGE_COUNT:,} images", host_seconds, seconds, pooled - host_pooled)

    # As in the protocol, each pair is a gallery template and a probe template.
    first = rng.integers(IJBC_GALLERY_SIZE, size=IJBC_PAIR_COUNT)
    second = rng.integers(IJBC_GALLERY_SIZE, template_count, size=IJBC_PAIR_COUNT)
    host_seconds, host_scores = time_function(
        lambda: host_script.verification(host_pooled, template_ids, first, second)
    )
    seconds, scores = time_function(lambda: compute_pair_scores(pooled, pooled, first, second))
    print_comparison(f"IJB-C scores, {IJBC_PAIR_COUNT:,} pairs", host_seconds, seconds, scores - host_scores)


def benchmark_pairs(host: Path) -> None:
    """Compare ten-fold accuracy with the host's `calculate_roc`. The rest of its `evaluate` fails on current SciPy."""
    from sklearn.model_selection import KFold
    from sklearn.preprocessing import normalize

    host_script = load_definitions(host / "eval" / "verification.py", KFold=KFold)
    rng = np.random.default_rng(0)
    is_genuine = np.arange(LFW_PAIR_COUNT) // 300 % 2 == 0
    first, second = rng.standard_normal((2, LFW_PAIR_COUNT, EMBEDDING_SIZE), np.float32)
    second += 0.15 * first * is_genuine[:, None]
    host_inputs = [first.astype(np.float64), second.astype(np.float64)]  # The host stores embeddings as float64.
    host_seconds, (_, _, host_accuracies) = time_function(
        lambda: host_script.calculate_roc(DISTANCE_THRESHOLDS, *map(normalize, host_inputs), is_genuine), repeat_count=5
    )
    seconds, (accuracies, _, _) = time_function(lambda: score_pairs(first, second, is_genuine), repeat_count=5)
    title = f"Ten-fold accuracy, {LFW_PAIR_COUNT:,} pairs"
    print_comparison(title, host_seconds, seconds, accuracies - host_accuracies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("host", type=Path, help="the arcface_torch directory")
    args = parser.parse_args()
    if not (args.host / "eval_ijbc.py").is_file():
        parser.error(f"{args.host} has no eval_ijbc.py")
    print(f"NumPy {np.__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads", flush=True)
    # A separate process, started first, so that the peak memory is that of TinyFace alone.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(benchmark_tinyface)
    benchmark_pairs(args.host)
    benchmark_ijbc(args.host)


if __name__ == "__main__":
    main()
