"""Two baselines for `darface finetune`: the step time of onnx2torch with Adam, and fine-tuning with Octuplet Loss.

    python benchmarks/finetune.py speed MODEL.onnx [--rounds N]
    python benchmarks/finetune.py octuplet MODEL.onnx FACES path/to/octuplet-loss OUT [--rates 1e-5 ...]

`speed` needs onnx2torch, and times each implementation in its own process.
`octuplet` needs one subdirectory of FACES per identity, and writes OUT/RATE.onnx for `darface eval`.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from pathlib import Path

import onnx
import torch
import torch.nn.functional as F

from darface_plugin.data import to_model_input
from darface_plugin.method.normalization import Normalization
from darface_plugin.models.onnx.interpreter import make_trainable_network
from darface_plugin.models.onnx.model import OnnxModel
from darface_plugin.speed.backbones import make_tuned_copy
from darface_plugin.training import loop
from darface_plugin.training.demo.data import read_training_set
from darface_plugin.training.finetune.tuning import REHEARSAL_FRACTION, FinetuneConfig, train_network

CPU = torch.device("cpu")
BATCH_SIZE = FinetuneConfig.batch_size
TIMED_STEP_COUNT = 12
WARM_UP_STEP_COUNT = 3
OCTUPLET_SIDES = (7, 14, 28)


def make_tuned_network(model):
    """Convert an OnnxModel to the module that `darface finetune` trains on the CPU."""
    network, _ = make_tuned_copy(make_trainable_network(model, Normalization()), CPU)
    return network


def train_with_plugin(network, images, anchors, use_bfloat16):
    """Run the plugin's steps, which include making the damaged views."""
    network.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous(memory_format=torch.channels_last))
    loop.uses_bfloat16 = lambda device: use_bfloat16
    config = FinetuneConfig(steps=TIMED_STEP_COUNT)
    train_network(network, images.repeat(256, 1, 1, 1), anchors.repeat(256, 1), config, blend=1)


def train_baseline(network, images, anchors, use_bfloat16):
    """Run plain Adam steps on one prepared batch, with as many rehearsal images as the plugin's."""
    rehearsal_count = round(REHEARSAL_FRACTION * len(images))
    batch = to_model_input(torch.cat([images, images[:rehearsal_count]]))
    optimizer = torch.optim.Adam(network.parameters(), 1e-5)
    for _ in range(TIMED_STEP_COUNT):
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
            with torch.no_grad():
                targets = torch.cat([anchors, network(batch[-rehearsal_count:]).float()])
            loss = 1 - F.cosine_similarity(network(batch).float(), targets).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def measure_step_seconds(model_path, use_plugin, use_bfloat16):
    """Return the median time between two training forward passes."""
    import onnx2torch

    network = make_tuned_network(OnnxModel(model_path)) if use_plugin else onnx2torch.convert(str(model_path)).eval()
    images = torch.randint(256, (BATCH_SIZE, 112, 112, 3), dtype=torch.uint8)
    anchors = network(to_model_input(images)).detach()
    start_times = []

    def record_start_time(*_):
        if torch.is_grad_enabled():
            start_times.append(time.perf_counter())

    network.register_forward_pre_hook(record_start_time)
    train = train_with_plugin if use_plugin else train_baseline
    train(network, images, anchors, use_bfloat16)
    start_times = start_times[WARM_UP_STEP_COUNT:]
    return statistics.median(end - start for start, end in zip(start_times, start_times[1:]))


def run_speed_benchmark(arguments):
    """Print the median step time and speed-up, in float32 and, if the CPU supports it, in bfloat16."""
    precisions = ["float32", "bfloat16"] if loop.uses_bfloat16(CPU) else ["float32"]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for precision in precisions:
            use_bfloat16 = precision == "bfloat16"
            times = []
            speed_ups = []
            for _ in range(arguments.rounds):
                baseline_seconds = pool.apply(measure_step_seconds, (arguments.model, False, use_bfloat16))
                times.append(pool.apply(measure_step_seconds, (arguments.model, True, use_bfloat16)))
                speed_ups.append(baseline_seconds / times[-1])
            print(f"{precision}: {statistics.median(times):.2f} s a step, {statistics.median(speed_ups):.2f}x as fast")


def sample_octuplet_batch(faces, indices_by_identity):
    """Return two images of each of 8 identities followed by a downsampled copy of each, and the 16 labels."""
    pairs = []
    for identity in torch.randperm(len(indices_by_identity))[: BATCH_SIZE // 4]:
        identity_indices = indices_by_identity[identity]
        pairs.append(identity_indices[torch.randperm(len(identity_indices))[:2]])
    indices = torch.cat(pairs)
    sharp_images = to_model_input(faces.images[indices])
    downsampled_images = []
    for image, side_index in zip(sharp_images, torch.randint(len(OCTUPLET_SIDES), (len(indices),))):
        small = F.interpolate(image[None], OCTUPLET_SIDES[side_index], mode="bicubic", antialias=True)
        downsampled_images.append(F.interpolate(small, 112, mode="bicubic"))
    return torch.cat([sharp_images, *downsampled_images]), faces.labels[indices]


def train_with_octuplet_loss(network, faces, criterion, learning_rate):
    """Train for as many steps, of as many images, as `darface finetune` does."""
    indices_by_identity = [(faces.labels == label).nonzero()[:, 0] for label in faces.labels.unique()]
    indices_by_identity = [indices for indices in indices_by_identity if len(indices) > 1]

    def compute_loss(*_):
        batch, labels = sample_octuplet_batch(faces, indices_by_identity)
        embeddings = network(batch.contiguous(memory_format=torch.channels_last)).float()
        with torch.autocast("cpu", enabled=False):
            return criterion(embeddings, labels)

    optimizer = torch.optim.Adam([weight for weight in network.parameters() if weight.requires_grad], learning_rate)
    options = {"steps": FinetuneConfig.steps, "batch_size": 1, "mirror": False, "title": str(learning_rate)}
    loop.minimize_loss(compute_loss, optimizer, faces.images, **options)


def run_octuplet_benchmark(arguments):
    """Write one model for each learning rate."""
    sys.path.insert(0, str(arguments.octuplet_directory))
    from pt_octuplet_loss import OctupletLoss

    faces = read_training_set(arguments.faces)
    model = OnnxModel(arguments.model)
    arguments.output_directory.mkdir(exist_ok=True)
    for learning_rate in arguments.rates:
        torch.manual_seed(0)
        network = make_tuned_network(model)
        train_with_octuplet_loss(network, faces, OctupletLoss(margin=0.5, metric="cosine"), learning_rate)
        onnx.save(network.make_updated_proto(model.proto), arguments.output_directory / f"{learning_rate}.onnx")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(required=True, dest="benchmark")
    speed_parser = subparsers.add_parser("speed")
    speed_parser.add_argument("model", type=Path)
    speed_parser.add_argument("--rounds", type=int, default=3, help="the number of measurements of each step")
    speed_parser.set_defaults(run_benchmark=run_speed_benchmark)
    octuplet_parser = subparsers.add_parser("octuplet")
    for name in ("model", "faces", "octuplet_directory", "output_directory"):
        octuplet_parser.add_argument(name, type=Path)
    octuplet_parser.add_argument("--rates", type=float, nargs="+", default=[1e-5, 3e-5, 1e-4])
    octuplet_parser.set_defaults(run_benchmark=run_octuplet_benchmark)
    arguments = parser.parse_args()
    arguments.run_benchmark(arguments)


if __name__ == "__main__":
    main()
