"""Time and peak memory of the whole `darface check` command on RecordIO sets of millions of records. Linux only.

    python benchmarks/check.py path/to/arcface_torch [--records 5000000 50000000]

The sets are those of index.py, with a valid image in each record. The first set has a thousand records, and shows the
fixed cost of starting Python and importing torch.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import cv2
import index
import numpy as np

from darface_plugin.data.records import pack_record


def write_dataset(directory, record_count):
    """Write index.py's set, with a JPEG image in place of each placeholder payload."""
    _, encoded_image = cv2.imencode(".jpg", np.full((112, 112, 3), 128, np.uint8))

    def pack_with_image(header, payload):
        return pack_record(header, encoded_image.tobytes() if payload else b"")

    with mock.patch.object(index, "pack_record", pack_with_image):
        index.write_set(directory, record_count)


def measure_check(host, directory, record_count):
    """Return the seconds and the peak resident megabytes of `darface check` on the set in `directory`."""
    config = {
        "rec": str(directory),
        "output": str(directory / "out"),
        "network": "r50",
        "num_classes": index.DISTINCT_RECORD_COUNT,
        "num_image": record_count,
        "num_epoch": 20,
    }
    config_path = directory / "config.py"
    config_path.write_text(f"config = {config!r}")
    command = [sys.executable, "-m", "darface_plugin", "check", str(config_path), "--host", str(host)]
    start_time = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, wait_status, resource_usage = os.wait4(process.pid, 0)
    if wait_status:
        sys.exit("darface check failed.")
    return time.perf_counter() - start_time, resource_usage.ru_maxrss * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("host", type=Path, help="the arcface_torch directory")
    parser.add_argument("--records", type=int, nargs="+", default=[5_000_000, 50_000_000], help="the sizes of the sets")
    arguments = parser.parse_args()
    for record_count in (index.DISTINCT_RECORD_COUNT, *arguments.records):
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            write_dataset(directory, record_count)
            seconds, peak_megabytes = measure_check(arguments.host, directory, record_count)
        print(f"{record_count:>11,} records {seconds:6.1f} s {peak_megabytes:6.0f} MB peak", flush=True)


if __name__ == "__main__":
    main()
