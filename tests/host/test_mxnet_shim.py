"""The mxnet shim, against files that the real mxnet wrote."""

import importlib
import os
import pickle
import subprocess
import sys
from hashlib import sha256

import numpy as np
import pytest

from darface_plugin.data import decode_image, load_pairs
from darface_plugin.errors import DArFaceError
from darface_plugin.host.compat import launcher
from tests.data.sets import FORMATS, RECORDIO_SETS, encode_image, load_expected, make_image


@pytest.fixture
def isolated_imports(monkeypatch):
    """Removes mxnet from `sys.modules` for the test, and restores it and `sys.path` afterwards."""

    def unload_mxnet():
        module_names = [name for name in sys.modules if name.partition(".")[0] == "mxnet"]
        return {name: sys.modules.pop(name) for name in module_names}

    monkeypatch.setattr(sys, "path", list(sys.path))
    original_modules = unload_mxnet()
    yield
    unload_mxnet()
    sys.modules.update(original_modules)


@pytest.fixture
def mx(isolated_imports):
    sys.path.insert(0, str(launcher.SHIM_DIRECTORY))
    return importlib.import_module("mxnet")


def open_records(mx, directory, flag="r"):
    return mx.recordio.MXIndexedRecordIO(str(directory / "train.idx"), str(directory / "train.rec"), flag)


def write_fake_mxnet(directory, code):
    (directory / "mxnet").mkdir()
    (directory / "mxnet" / "__init__.py").write_text(f"from . import recordio\n{code}")
    (directory / "mxnet" / "recordio.py").touch()


@pytest.mark.parametrize("code, expects_shim", [("", False), ("raise AttributeError('bool')", True)])
def test_shim_replaces_mxnet_only_if_its_import_fails(isolated_imports, tmp_path, code, expects_shim):
    write_fake_mxnet(tmp_path, code)
    sys.path.insert(0, str(tmp_path))
    assert launcher.install_shims() == expects_shim
    assert launcher.install_shims() == expects_shim  # A second call changes nothing.
    assert hasattr(importlib.import_module("mxnet.recordio"), "unpack") == expects_shim


@pytest.mark.parametrize("name", RECORDIO_SETS)
def test_shim_reads_and_writes_the_same_bytes_as_mxnet(mx, tmp_path, name):
    expected_records = load_expected(name)["records"]
    reader = open_records(mx, FORMATS / name)
    reader = pickle.loads(pickle.dumps(reader))  # A spawned loader worker receives it this way.
    writer = open_records(mx, tmp_path, "w")
    assert reader.idx == {record["key"]: record["offset"] for record in expected_records}
    for key, record in zip(reader.keys, expected_records):
        header, payload = mx.recordio.unpack(reader.read_idx(np.int64(key)))
        assert (header.flag, header.id, header.id2) == (record["flag"], record["id"], record["id2"])
        label = header.label.tolist() if header.flag else header.label
        assert label == record["label"]
        if payload:
            pixels = mx.image.imdecode(payload).asnumpy()
            assert sha256(pixels.tobytes()).hexdigest() == record["rgb_sha256"]
        writer.write_idx(key, mx.recordio.pack(header, payload))
    writer.close()
    assert (tmp_path / "train.rec").read_bytes() == (FORMATS / name / "train.rec").read_bytes()
    assert (tmp_path / "train.idx").read_text() == (FORMATS / name / "train.idx").read_text()
    sequential_reader = mx.recordio.MXRecordIO(str(tmp_path / "train.rec"), "r")
    assert list(iter(sequential_reader.read, None)) == [reader.read_idx(key) for key in reader.keys]


def test_invalid_key_image_and_attribute_raise_specific_errors(mx):
    for key in (-1, 12, 2**40):
        with pytest.raises(KeyError):
            open_records(mx, FORMATS / "b_im2rec").read_idx(key)
    with pytest.raises(DArFaceError, match="do not decode"):
        mx.image.imdecode(b"not an image")
    with pytest.raises(AttributeError, match=r"mxnet\.mod: .*shim"):
        mx.mod.Module()


def test_image_and_array_operations(mx):
    rgb = make_image(0)[:56]
    image = mx.image.imdecode(np.frombuffer(encode_image(rgb), np.uint8)[:, None])
    np.testing.assert_array_equal(image.asnumpy(), rgb)
    np.testing.assert_array_equal(mx.image.imdecode(encode_image(rgb), to_rgb=0).asnumpy(), rgb[..., ::-1])
    grayscale = mx.image.imdecode(encode_image(rgb), flag=0).asnumpy()
    np.testing.assert_allclose(grayscale, rgb @ [[0.299], [0.587], [0.114]], atol=1.1)
    np.testing.assert_array_equal(mx.image.resize_short(image, 28, 0).asnumpy(), rgb[::2, ::2])
    mirrored = mx.ndarray.flip(data=mx.nd.transpose(image, axes=(2, 0, 1)), axis=2).asnumpy()
    np.testing.assert_array_equal(mirrored, rgb[:, ::-1].transpose(2, 0, 1))
    assert mirrored.flags.c_contiguous
    assert mirrored.dtype == np.uint8
    assert type(mirrored) is np.ndarray
    np.testing.assert_array_equal(mx.nd.slice_axis(image, axis=1, begin=20, end=40).asnumpy(), rgb[:, 20:40])
    assert mx.nd.array(rgb).dtype == np.float32
    header, unpacked = mx.recordio.unpack_img(mx.recordio.pack_img((0, 3, 1, 0), rgb, 9, ".png"))
    assert header.label == 3
    assert np.array_equal(unpacked, rgb)


FORK_DATASET = """
import mxnet as mx

class LabelDataset(mx.gluon.data.Dataset):
    def __init__(self, directory):
        self.records = mx.recordio.MXIndexedRecordIO(directory + "/train.idx", directory + "/train.rec", "r")

    def __getitem__(self, index):
        return int(mx.recordio.unpack(self.records.read_idx(self.records.keys[index]))[0].label)
"""
SPAWN_SCRIPT = """
import multiprocessing, sys
from darface_plugin.host.compat import launcher
launcher.install_shims()
from dataset import LabelDataset
with multiprocessing.get_context("spawn").Pool(1) as pool:
    print(pool.map_async(LabelDataset(sys.argv[1]).__getitem__, range(12)).get(300))
"""


def run_python(code, *args, cwd):
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    result = subprocess.run([sys.executable, "-c", code, *args], cwd=cwd, env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode().strip()


def test_fork_dataset_runs_in_spawned_worker_when_installed_mxnet_is_broken(tmp_path):
    write_fake_mxnet(tmp_path, "raise AttributeError('bool')")
    (tmp_path / "dataset.py").write_text(FORK_DATASET)
    assert run_python(SPAWN_SCRIPT, FORMATS / "b_im2rec", cwd=tmp_path) == str(load_expected("b_im2rec")["labels"])


LOAD_BIN_SCRIPT = """
import sys, numpy
from darface_plugin.host.compat import launcher
launcher.install_shims()
from eval.verification import load_bin
numpy.save(sys.argv[2], [views.numpy() for views in load_bin(sys.argv[1], (112, 112))[0]])
"""


@pytest.mark.upstream
def test_host_loads_pair_file_through_shim(tmp_path, upstream):
    path = FORMATS / "g_bin" / "py2str_p2.bin"
    run_python(LOAD_BIN_SCRIPT, path, tmp_path / "views.npy", cwd=upstream)
    images = np.stack([decode_image(data, "image") for data in load_pairs(path).images]).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(np.load(tmp_path / "views.npy"), [images, images[..., ::-1]])
