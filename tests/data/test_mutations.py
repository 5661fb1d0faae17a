"""Damaged `.rec`, `.idx` and `.bin` files give data or a DArFaceError, in a process with limited memory and CPU."""

import collections
import json
import random
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from darface_plugin.data import RecordIO, decode_image, load_pairs
from darface_plugin.data.records import MAGIC
from darface_plugin.errors import DArFaceError
from tests.conftest import ROOT
from tests.data.sets import FORMATS, PAIR_FILES, RECORDIO_SETS

MUTATION_COUNT = 2000
MAX_EXTRA_MEMORY_BYTES = 2**30
MAX_CPU_SECONDS = 120
BOUNDARY_VALUES = [
    b"\xff\xff\xff\xff",
    b"\xff\xff\xff\x7f",
    b"\0\0\0\0",
    b"\0\0\xc0\x7f",
    MAGIC,
    b"9" * 20,
    b"-",
    b"\n",
]


def mutate_bytes(data, rng):
    """Apply one to three edits. Half are near the header of a record or an image, which holds lengths and flags."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        offset = rng.randint(0, len(data))
        if rng.random() < 0.5:
            anchor = data.find(rng.choice([MAGIC, b"\xff\xd8", b"\xff\xc0", b"IHDR"]), offset)
            offset = max(0, anchor + rng.randint(-8, 32))
        replacement = rng.choice([rng.randbytes(rng.randint(1, 4)), rng.choice(BOUNDARY_VALUES), b""])
        replaced_length = rng.choices([len(replacement), 0, rng.randint(1, 50), len(data)], [6, 1, 2, 1])[0]
        data[offset : offset + replaced_length] = replacement
    return data


def decode_all_images(path):
    """Open the set that contains `path`, and decode each of its images."""
    if path.suffix == ".bin":
        pairs = load_pairs(path)
        assert len(pairs.images) == 2 * len(pairs.same)
        readers = [lambda image=image: image for image in pairs.images]
    else:
        source = RecordIO(path.parent)
        assert isinstance(source.max_label().value, int)
        readers = [lambda index=index: source.read(index)[0] for index in range(len(source))]
    for read in readers:
        with suppress(DArFaceError):
            assert decode_image(read(), "image").shape == (112, 112, 3)


def run_mutations(temporary_directory, mutation_count):
    """Read `mutation_count` mutated files under resource limits, and print the outcome counts as JSON."""
    import resource

    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + MAX_EXTRA_MEMORY_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS,) * 2)
    formats_copy = shutil.copytree(FORMATS, temporary_directory / "formats")
    outcomes = collections.Counter()
    for seed in range(mutation_count):
        rng = random.Random(seed)
        set_name = rng.choice(RECORDIO_SETS)
        name = [f"{set_name}/train.rec", f"{set_name}/train.idx", f"g_bin/{rng.choice(PAIR_FILES)}"][seed % 3]
        path = formats_copy / name
        original = (FORMATS / name).read_bytes()
        path.write_bytes(mutate_bytes(original, rng))
        print(f"seed {seed}", file=sys.stderr)
        try:
            decode_all_images(path)
            outcomes[f"{path.suffix} read"] += 1
        except DArFaceError as error:
            assert path.parent.name in str(error) and "expected" in str(error)
            outcomes[f"{path.suffix} refused"] += 1
        path.write_bytes(original)
    print(json.dumps(outcomes))


@pytest.mark.skipif(sys.platform != "linux", reason="the resource limits need Linux")
def test_returns_data_or_input_error_for_each_mutation(tmp_path):
    command = [sys.executable, "-m", __name__, str(tmp_path), str(MUTATION_COUNT)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-2000:]
    outcomes = json.loads(result.stdout)
    assert sum(outcomes.values()) == MUTATION_COUNT
    assert len(outcomes) == 6, "each format should be both read and refused"


if __name__ == "__main__":
    run_mutations(Path(sys.argv[1]), int(sys.argv[2]))
