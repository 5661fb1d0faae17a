"""CPU time per image of FaceLoader and of arcface_torch's loader, on one set as RecordIO and as a directory.

    python benchmarks/loader.py path/to/arcface_torch [--faces DIRECTORY]

Each loader has one worker, and the time is that of the worker and the main process together. The host reads RecordIO
with real mxnet where that imports (NumPy 1.23), and otherwise with the shim. Its CUDA wrapper is left out.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader

from darface_plugin._utils.host_directory import find_host, import_from_host
from darface_plugin.data import FaceLoader, list_images, open_source
from darface_plugin.data.records import frame_record, pack_record
from darface_plugin.host.compat import launcher

BATCH_SIZE = 128
CLASS_COUNT = 64


def generate_images(count):
    """Yield smooth 112 x 112 JPEGs of about 5 kB, the size of an aligned face."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        image = cv2.resize(rng.integers(0, 256, (6, 6, 3), np.uint8), (112, 112), interpolation=cv2.INTER_CUBIC)
        yield cv2.imencode(".jpg", image)[1].tobytes()


def write_sets(root, images):
    """Write `images` below `root` in both layouts."""
    (root / "RecordIO").mkdir()
    with open(root / "RecordIO/train.rec", "wb") as records, open(root / "RecordIO/train.idx", "w") as index:
        for key, image in enumerate(images):
            print(key, records.tell(), sep="\t", file=index)
            records.write(frame_record(pack_record((0, key % CLASS_COUNT, key, 0), image)))
            path = root / "directory" / str(key % CLASS_COUNT) / f"{key}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(image)


def measure_epoch(start_epoch):
    """Return the CPU time of one epoch, including finished workers, in microseconds per image."""
    start_time = sum(os.times()[:4])
    batch_count = sum(1 for _ in start_epoch())
    return 1e6 * (sum(os.times()[:4]) - start_time) / (batch_count * BATCH_SIZE)


def compare_loaders(dataset, directory, repeats):
    """Print the median time of each loader on `directory`. `dataset` is the host's module."""
    host_loader = dataset.get_dataloader(str(directory), 0, BATCH_SIZE, num_workers=1)
    face_loader = FaceLoader(open_source(directory), BATCH_SIZE, num_classes=CLASS_COUNT, num_workers=1)
    epochs = {
        "host": lambda: iter(host_loader),
        "FaceLoader, uint8 as sent to a GPU": lambda: DataLoader.__iter__(face_loader),
        "FaceLoader, normalised on the CPU": lambda: iter(face_loader),
    }
    rounds = []
    for _ in range(repeats):
        rounds.append([measure_epoch(start_epoch) for start_epoch in epochs.values()])
    medians = [statistics.median(times) for times in zip(*rounds)]
    for name, median in zip(epochs, medians):
        print(f"{directory.name:9} {name:35} {median:5.0f} us per image  {medians[0] / median:4.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("host", type=Path, help="the arcface_torch directory")
    parser.add_argument("--faces", type=Path, help="a directory of 112 x 112 JPEGs, in place of generated ones")
    parser.add_argument("--images", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    mxnet_name = "the mxnet shim" if launcher.install_shims() else "real mxnet"
    dataset = import_from_host(find_host(arguments.host), "dataset")
    dataset.DataLoaderX = lambda local_rank, pin_memory, **settings: DataLoader(**settings)
    if arguments.faces:
        images = [path.read_bytes() for path in list_images(arguments.faces)[: arguments.images]]
    else:
        images = list(generate_images(arguments.images))
    print(f"{len(images):,} images of {statistics.mean(map(len, images)) / 1000:.1f} kB, batch {BATCH_SIZE}")
    print(f"torch {torch.__version__}, OpenCV {cv2.__version__}, {mxnet_name}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_sets(Path(temporary_directory), images)
        for layout in ("RecordIO", "directory"):
            compare_loaders(dataset, Path(temporary_directory, layout), arguments.repeats)


if __name__ == "__main__":
    main()
