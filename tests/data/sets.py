"""Small training sets for the tests."""

import json
from pathlib import Path

import cv2
import numpy as np

from darface_plugin.data.records import frame_record, pack_record

FORMATS = Path(__file__).with_name("formats")
RECORDIO_SETS = sorted(path.parent.name for path in FORMATS.glob("*/train.rec"))
PAIR_FILES = sorted(path.name for path in FORMATS.glob("g_bin/*.bin"))


def load_expected(name):
    """Load what mxnet read from the set `name`."""
    return json.loads((FORMATS / name / "expected.json").read_text())


def make_image(seed, size=112):
    """Create RGB blocks that differ from those of every other seed, and from their own mirror image."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return cv2.resize(blocks, (size, size), interpolation=cv2.INTER_NEAREST)


def encode_image(rgb, extension=".png"):
    return cv2.imencode(extension, rgb[..., ::-1])[1].tobytes()


def write_records(directory, records):
    """Write a RecordIO set from (key, label, payload) tuples."""
    directory.mkdir(exist_ok=True)
    with open(directory / "train.rec", "wb") as record_file, open(directory / "train.idx", "w") as index_file:
        for key, label, payload in records:
            print(key, record_file.tell(), sep="\t", file=index_file)
            record_file.write(frame_record(pack_record((0, label, key, 0), payload)))
    return directory


def write_files(directory, files):
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    return directory


def read_items(source):
    return [source.read(index) for index in range(len(source))]
