import os
import pickle
from hashlib import sha256

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from darface_plugin.data import load_pairs
from darface_plugin.errors import DArFaceError
from tests.data.sets import FORMATS, PAIR_FILES, load_expected


@pytest.fixture(scope="module")
def load_from_bytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("pairs") / "lfw.bin"

    def write_and_load(data):
        path.write_bytes(data)
        return load_pairs(path)

    return write_and_load


@pytest.mark.parametrize("name", PAIR_FILES)
def test_loads_each_pickle_format(name):
    pairs = load_pairs(FORMATS / "g_bin" / name)
    reference = load_expected("g_bin")[name]
    assert [sha256(image).hexdigest() for image in pairs.images] == reference["sha256"]
    assert pairs.same.dtype == bool
    assert pairs.same.tolist() == reference["labels"]


@given(
    st.lists(st.tuples(st.binary(), st.binary(), st.booleans()), min_size=1, max_size=4),
    st.sampled_from([bytes, lambda data: np.frombuffer(data, np.uint8).copy()]),
    st.sampled_from([list, tuple, lambda items: np.array([*items, None], object)[:-1]]),
    st.sampled_from([list, np.array, lambda same: list(np.array(same)), lambda same: np.array(same, ">i4")]),
    st.integers(0, 5),
)
def test_loads_any_container_type_and_protocol(load_from_bytes, triples, image_type, images_type, same_type, protocol):
    images = [image for first, second, _ in triples for image in (first, second)]
    same = [is_same for _, _, is_same in triples]
    content = (images_type([image_type(image) for image in images]), same_type(same))
    pairs = load_from_bytes(pickle.dumps(content, protocol))
    assert (pairs.images, pairs.same.tolist()) == (images, same)


def test_does_not_run_code_from_file(load_from_bytes, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(DArFaceError, match=r"would run \w+\.mkdir"):
        load_from_bytes(pickle.dumps(([DirectoryCreator(), b""], [True])))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content, message",
    [
        (([b"a"] * 3, [True]), "3 images and 1 booleans"),
        (([], []), "0 images"),
        (([b"a", b"b"], [-1]), "neither true nor false"),
        ((["a.jpg", "b.jpg"], [True]), "str in place of an encoded image"),
        (([np.zeros((4, 4, 3), np.uint8)] * 2, [True]), "not an encoded image"),
        ({"images": []}, "a dict"),
        (7, "int in place of a list"),
    ],
)
def test_reports_invalid_content(load_from_bytes, content, message):
    with pytest.raises(DArFaceError, match=rf"lfw\.bin: .*{message}"):
        load_from_bytes(pickle.dumps(content))


def test_does_not_allocate_declared_sizes(load_from_bytes):
    with pytest.raises(DArFaceError, match="a damaged reference"):
        load_from_bytes(b"\x80\x02]r" + (2**26).to_bytes(4, "little") + b".")
    with pytest.raises(DArFaceError, match="expected 1099511627776 bytes"):
        load_from_bytes(b"\x80\x04\x8e" + (2**40).to_bytes(8, "little") + b".")
