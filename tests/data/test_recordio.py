import pickle
import shutil
from hashlib import sha256

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from darface_plugin.data import RecordIO, decode_image, open_source, recordio, records
from darface_plugin.data.records import MAGIC, RecordFile, frame_record, read_index
from darface_plugin.errors import DArFaceError
from tests.data.sets import FORMATS, RECORDIO_SETS, load_expected, read_items, write_records

IMAGE = bytes(range(20))


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FORMATS / "a_insightface", tmp_path / "set")


def rewrite_index(directory, transform):
    (directory / "train.idx").write_bytes(transform((directory / "train.idx").read_text()).encode())


@pytest.mark.parametrize("name", RECORDIO_SETS)
def test_reads_sets_written_by_mxnet(name):
    reference = load_expected(name)
    source = pickle.loads(pickle.dumps(open_source(FORMATS / name)))
    by_key = {record["key"]: record for record in reference["records"]}
    assert len(source) == reference["count"]
    assert source.max_label() == (max(reference["labels"]), True)
    for index, key in enumerate(reference["image_keys"]):
        data, label = source.read(index)
        assert label == reference["labels"][index]
        assert sha256(data).hexdigest() == by_key[key]["sha256"]
        assert sha256(decode_image(data, "image").tobytes()).hexdigest() == by_key[key]["rgb_sha256"]
        assert source.name(index).endswith(f"train.rec, key {key}")


INDEX_VARIANTS = {
    "bom": lambda text: "\ufeff" + text,
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \t\n\n"),
    "no last newline": str.strip,
    "spaces": lambda text: text.replace("\t", "   "),
    "commas": lambda text: text.replace("\t", ","),
    "reversed": lambda text: "\n".join(text.splitlines()[::-1]),
    "sorted as text": lambda text: "\n".join(sorted(text.splitlines())),
}


@pytest.mark.parametrize("block_chars", [16, 2**18])
@pytest.mark.parametrize("variant", INDEX_VARIANTS)
def test_reads_index_variants_identically(directory, variant, block_chars, monkeypatch):
    expected_items = read_items(RecordIO(directory))
    monkeypatch.setattr(records, "_BLOCK_CHARS", block_chars)
    rewrite_index(directory, INDEX_VARIANTS[variant])
    assert read_items(RecordIO(directory)) == expected_items


@pytest.mark.parametrize(
    "transform, message",
    [
        (lambda text: "", "an empty index"),
        (lambda text: "key\toffset\n" + text, "line 1: expected a key and an offset"),
        (lambda text: text.replace("9\t10388", "9"), "line 9: .*received '9'"),
        (lambda text: text.replace("10388", "-4"), "line 9"),
        (lambda text: text.replace("10388", "10388.5"), "line 9"),
        (lambda text: text.replace("10388", "9" * 30), "line 9"),
        (lambda text: text.replace("9\t10388\n", ""), "no key 9"),
        (lambda text: text + "3\t0\n", "key 3 again"),
        (lambda text: text[text.index("10\t") :], "the 12 images that the header"),
    ],
)
def test_reports_damaged_index(directory, transform, message, monkeypatch):
    monkeypatch.setattr(records, "_BLOCK_CHARS", 30)
    rewrite_index(directory, transform)
    with pytest.raises(DArFaceError, match=message):
        RecordIO(directory)


def test_rejects_truncated_record_file_on_open(directory):
    (directory / "train.rec").write_bytes((directory / "train.rec").read_bytes()[:9000])
    with pytest.raises(DArFaceError, match="at least 15,944 bytes, received one of 9,000"):
        RecordIO(directory)


def test_rejects_oversized_index(directory, monkeypatch):
    monkeypatch.setattr(records, "MAX_INDEX_BYTES", 100)
    with pytest.raises(DArFaceError, match="at most 100 bytes"):
        RecordIO(directory)


def test_reads_other_records_when_one_is_damaged(directory):
    rewrite_index(directory, lambda text: text.replace("1184", "1188"))
    source = RecordIO(directory)
    with pytest.raises(DArFaceError, match="key 2: expected a record at byte 1,188"):
        source.read(1)
    assert source.read(3)[1] == 1
    assert source.max_label() == (3, True)


@pytest.mark.parametrize("first_key", [1, 2**40])
def test_accepts_nonzero_first_key(tmp_path, first_key):
    write_records(tmp_path, [(first_key + index, index, IMAGE) for index in range(3)])
    assert read_items(RecordIO(tmp_path)) == [(IMAGE, 0), (IMAGE, 1), (IMAGE, 2)]


@pytest.mark.parametrize("label", [0.5, float("nan"), float("inf")])
def test_rejects_non_integer_label(tmp_path, label):
    with pytest.raises(DArFaceError, match="an integer label"):
        RecordIO(write_records(tmp_path, [(0, label, IMAGE)])).read(0)


def test_reports_images_excluded_by_header(tmp_path, caplog):
    write_records(tmp_path, [(0, [3, 3], b""), *((key, 0, IMAGE) for key in (1, 2, 3))])
    assert len(RecordIO(tmp_path)) == 2
    assert "from key 3 on" in caplog.text


@pytest.mark.parametrize("count", [2**24, 2**24 + 2])
def test_counts_images_exactly_above_float32_precision(tmp_path, monkeypatch, count):
    assert int(np.float32(count + 1)) != count + 1
    write_records(tmp_path, [(0, [count + 1, count + 4], b""), (1, 0, IMAGE), (2, [1, 2], b"")])
    header, image, identity = read_index(tmp_path / "train.idx")[1].astype(np.uint8)
    offsets = np.full(count + 4, image)
    offsets[0] = header
    offsets[count + 1 :] = identity
    monkeypatch.setattr(recordio, "read_index", lambda path: (np.arange(count + 4, dtype=np.int32), offsets))
    assert len(RecordIO(tmp_path)) == count


def test_marks_sampled_max_label_as_inexact(tmp_path, monkeypatch):
    monkeypatch.setattr(recordio, "SCAN_ALL_BELOW", 4)
    monkeypatch.setattr(recordio, "SAMPLE_SIZE", 2)
    source = RecordIO(write_records(tmp_path, [(key, label, IMAGE) for key, label in enumerate([0, 9, 1, 2])]))
    assert source.max_label() == (2, False)
    assert source.max_label(exact=True) == (9, True)


@given(st.lists(st.lists(st.just(MAGIC) | st.binary(max_size=5)).map(b"".join), min_size=1, max_size=4))
def test_round_trips_framed_records(tmp_path_factory, raw_records):
    path = tmp_path_factory.getbasetemp() / "framed.rec"
    path.write_bytes(b"".join(map(frame_record, raw_records)))
    file = RecordFile(path)
    offset = 0
    for record in raw_records:
        actual, offset = file.read(offset, "record")
        assert actual == record
    assert offset == file.size


@given(st.lists(st.tuples(st.integers(0, 2**63 - 1), st.integers(0, 2**63 - 1)), min_size=1))
def test_round_trips_index(tmp_path_factory, entries):
    path = tmp_path_factory.getbasetemp() / "any.idx"
    path.write_text("".join(f"{key}\t{offset}\n" for key, offset in entries))
    keys, offsets = read_index(path)
    assert list(zip(keys.tolist(), offsets.tolist())) == entries
