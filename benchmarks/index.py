"""Time and memory to open a RecordIO set of millions of records and to start an epoch on it. Linux only.

    python benchmarks/index.py [path/to/arcface_torch] [--records 5000000 50000000]

The sets have insightface's layout. Their keys share a thousand small records, whose offsets have as many digits as in
a real set because the `.rec` is a sparse file. Given the host's directory and real mxnet, the host's reader is also
measured on the first set.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from darface_plugin._utils.host_directory import find_host, import_from_host
from darface_plugin.data import FaceLoader, RecordIO
from darface_plugin.data.records import frame_record, pack_record
from darface_plugin.host.compat import launcher

DISTINCT_RECORD_COUNT = 1000


class Cost(NamedTuple):
    seconds: float
    retained_megabytes: float
    peak_megabytes: float


def write_set(directory, record_count):
    """Write the keys from 1 to `record_count`, rounded down to a multiple of 1000, and then the header record."""
    block_count = record_count // DISTINCT_RECORD_COUNT
    last_key = block_count * DISTINCT_RECORD_COUNT
    with open(directory / "train.rec", "wb") as record_file, open(directory / "train.idx", "w") as index_file:
        record_file.seek(10**10)
        offsets = []
        for label in range(DISTINCT_RECORD_COUNT):
            offsets.append(record_file.tell())
            record_file.write(frame_record(pack_record((0, label, 0, 0), bytes(64))))
        index_file.writelines(f"{key}\t{offsets[key]}\n" for key in range(1, DISTINCT_RECORD_COUNT))
        block_template = "".join(f"*{index:03}\t{offset}\n" for index, offset in enumerate(offsets))
        index_file.writelines(block_template.replace("*", str(block_index)) for block_index in range(1, block_count))
        index_file.write(f"{last_key}\t{offsets[-1]}\n0\t{record_file.tell()}\n")
        record_file.write(frame_record(pack_record((2, [last_key + 1, last_key + 1], 0, 0), b"")))


def read_memory_megabytes(field):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e6


def measure_call(title, record_count, function):
    """Call `function` and print its cost. Return its result and that cost."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM, the peak resident size.
    initial_megabytes = read_memory_megabytes("VmRSS")
    start_time = time.perf_counter()
    result = function()
    cost = Cost(
        seconds=time.perf_counter() - start_time,
        retained_megabytes=read_memory_megabytes("VmRSS") - initial_megabytes,
        peak_megabytes=read_memory_megabytes("VmHWM") - initial_megabytes,
    )
    memory = f"{cost.retained_megabytes:6.0f} MB retained {cost.peak_megabytes:6.0f} MB peak"
    print(f"{title:28} {record_count:>11,} records {cost.seconds:6.1f} s {memory}", flush=True)
    return result, cost


def measure_plugin_reader(directory, record_count):
    def open_index():
        source = RecordIO(directory)
        source.max_label()
        return source

    source, cost = measure_call("index and largest label", record_count, open_index)
    samples = iter(FaceLoader(source, 128, num_classes=DISTINCT_RECORD_COUNT).sampler)
    measure_call("  plus one epoch's order", len(source), samples.__next__)
    return cost


def measure_host_reader(directory, record_count, host):
    if launcher.install_shims():
        print("The host's reader is not measured, because real mxnet does not import.", flush=True)
        return None
    host_module = import_from_host(find_host(host), "dataset")
    dataset, cost = measure_call("host's index", record_count, lambda: host_module.MXFaceDataset(directory, 0))
    measure_call("  plus one epoch's order", len(dataset), host_module.DistributedSampler(dataset, 1, 0).__iter__)
    return cost


def run_in_new_process(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def print_ratios(title, cost, baseline_cost):
    ratios = Cost(*(value / baseline_value for value, baseline_value in zip(cost, baseline_cost)))
    memory = f"{ratios.retained_megabytes:.1f}x retained, {ratios.peak_megabytes:.1f}x peak"
    print(f"  {title}: {ratios.seconds:.1f}x the time, {memory}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("host", type=Path, nargs="?", help="the arcface_torch directory")
    parser.add_argument("--records", type=int, nargs="+", default=[5_000_000, 50_000_000])
    arguments = parser.parse_args()
    first_cost = None
    for record_count in arguments.records:
        with tempfile.TemporaryDirectory() as directory:
            write_set(Path(directory), record_count)
            cost = run_in_new_process(measure_plugin_reader, directory, record_count)
            if first_cost:
                print_ratios("against the first set", cost, first_cost)
                continue
            first_cost = cost
            if arguments.host:
                host_cost = run_in_new_process(measure_host_reader, directory, record_count, arguments.host)
                if host_cost:
                    print_ratios("host against plugin", host_cost, cost)


if __name__ == "__main__":
    main()
