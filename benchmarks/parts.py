"""Times components in isolation: MarginHead against the host's head, the search direction, and `make_views`.

python benchmarks/parts.py path/to/arcface_torch
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn

from darface_plugin import AdversarialDeformer, MarginHead
from darface_plugin._utils.host_directory import find_host, import_from_host
from darface_plugin.heads.adapter import HeadAdapter
from darface_plugin.host.compat.launcher import use_host_environment
from darface_plugin.method import views
from darface_plugin.speed.augmenter import Augmenter

HAS_CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_CUDA else "cpu")
CALL_COUNT = 25 if HAS_CUDA else 4
EMBEDDING_SIZE = 512
# (batch size, class count, sample rate). 1,024 by 11,679 is one rank's share when 8 GPUs train on MS1MV3.
HEAD_CASES = [(32, 10_000, 1), (128, 93_431, 1), (1024, 11_679, 1), (128, 617_970, 0.2), (128, 2_000_000, 0.1)]
if HAS_CUDA:
    HEAD_CASES += [(512, 360_232, 1), (128, 2_000_000, 1)]


class Measurement(NamedTuple):
    milliseconds: float
    peak_bytes: int
    """The peak of additional GPU memory, or 0 on the CPU."""


def measure_function(function, *arguments):
    """Return the median time of `function(*arguments)`, excluding the first call, and its peak memory."""
    if HAS_CUDA:
        torch.cuda.reset_peak_memory_stats()
    baseline_bytes = torch.cuda.memory_allocated()
    durations = []
    for _ in range(CALL_COUNT):
        start_time = time.perf_counter()
        function(*arguments)
        if HAS_CUDA:
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return Measurement(1e3 * statistics.median(durations[1:]), torch.cuda.max_memory_allocated() - baseline_bytes)


def run_head_step(head, embeddings, labels):
    head(embeddings, labels).backward()
    head.zero_grad()


def benchmark_heads(host):
    """Print, for each case, the cost of both heads and of the search direction for a quarter of the batch."""
    host_margin = import_from_host(host, "losses").CombinedMarginLoss(64, 1, 0.5, 0)
    host_head_class = import_from_host(host, "partial_fc_v2").PartialFC_V2
    print("Head, forward and backward    host ms plugin ms speed-up  memory  direction ms")
    for batch_size, class_count, sample_rate in HEAD_CASES:
        embeddings = torch.randn(batch_size, EMBEDDING_SIZE, device=DEVICE, requires_grad=True)
        labels = torch.randint(class_count, (batch_size,), device=DEVICE)
        # Initializing a billion weights on the CPU is slow.
        with mock.patch("torch.normal", partial(torch.normal, device=DEVICE)):
            host_head = host_head_class(host_margin, EMBEDDING_SIZE, class_count, sample_rate)
            plugin_head = MarginHead(EMBEDDING_SIZE, class_count, sample_rate=sample_rate)
        plugin_head.weight = host_head.weight

        host_cost = measure_function(run_head_step, host_head, embeddings, labels)
        plugin_cost = measure_function(run_head_step, plugin_head, embeddings, labels)
        view_count = batch_size // 4
        compute_direction = HeadAdapter(plugin_head).compute_direction
        direction_cost = measure_function(compute_direction, embeddings[:view_count], labels[:view_count])

        case = f"{batch_size} x {class_count:,} at {sample_rate}"
        speedup = host_cost.milliseconds / plugin_cost.milliseconds
        memory_ratio = f"{plugin_cost.peak_bytes / host_cost.peak_bytes:.2f}x" if HAS_CUDA else "-"
        print(
            f"{case:27} {host_cost.milliseconds:9.1f} {plugin_cost.milliseconds:9.1f} {speedup:7.1f}x "
            f"{memory_ratio:>7} {direction_cost.milliseconds:13.1f}",
            flush=True,
        )


def benchmark_views():
    """Print the cost of `make_views` alone, with average pooling as the backbone and a trivial search direction."""

    network = nn.Sequential(nn.AvgPool2d(16), nn.Flatten())
    head_loss = views.HeadLoss(lambda embeddings, _: embeddings, lambda embeddings, _: embeddings.sum(2))
    deformer = AdversarialDeformer()
    augmenter = partial(Augmenter(deformer, network, torch.as_tensor, head_loss), search=True, skip_images=False)
    print("\nWarps, their gradients, camera damage and quality augmentations")
    for batch_size in (32, 64, 128, 512):
        images = torch.rand(batch_size, 3, 112, 112, device=DEVICE) * 2 - 1
        labels = torch.arange(batch_size, device=DEVICE)
        samples = views.sample_view_parameters(deformer, batch_size, torch.Generator(), DEVICE)
        cost = measure_function(augmenter, images, labels, samples, torch.ones((), device=DEVICE))
        print(f"batch {batch_size:<4} {cost.milliseconds:8.2f} ms", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("host", type=Path, help="the arcface_torch directory")
    host = find_host(parser.parse_args().host)
    with use_host_environment(host):
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
        benchmark_heads(host)
        benchmark_views()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
