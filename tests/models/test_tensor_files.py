"""Reading files that `torch.save` wrote, without executing code from them."""

import io
import pickle
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from darface_plugin.models.tensor_files import load_without_code


class DirectoryCreator:
    """Creates the directory `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


@pytest.mark.parametrize("zip_format", [True, False])
def test_reads_tensors_and_parameters_in_both_formats(tmp_path, zip_format):
    state = {
        "tensor": torch.arange(3),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "epoch": 4,
        "view": torch.rand(4, 5).T[1:],
        "empty": torch.empty(0),
        "bfloat16": torch.rand(3).bfloat16(),
        "flag": torch.tensor(True),
    }
    torch.save(state, tmp_path / "model.pt", _use_new_zipfile_serialization=zip_format)
    torch.testing.assert_close(load_without_code(tmp_path / "model.pt").content, state)


@pytest.mark.parametrize("file_format", ["zip", "pickle", "tar"])
def test_executes_no_code(tmp_path, file_format):
    path = tmp_path / "model.pt"
    payload = DirectoryCreator(tmp_path / "created")
    if file_format == "tar":
        content = pickle.dumps(payload)
        member = tarfile.TarInfo("storages")
        member.size = len(content)
        with tarfile.open(path, "w") as archive:
            archive.addfile(member, io.BytesIO(content))
    else:
        torch.save(payload, path, _use_new_zipfile_serialization=file_format == "zip")
    with suppress(pickle.UnpicklingError, LookupError, ValueError):
        assert load_without_code(path).unknown_globals
    assert not payload.path.exists()


@pytest.mark.parametrize(
    ("original_bytes", "corrupt_bytes"),
    [(b"K\x07t", b"K\x09t"), (b"K\x07t", b"J\xff\xff\xff\x7ft"), (b"K\x07\x85", b"K\x70\x85"), (b".", b"K\x01b.")],
    ids=["storage longer than its data", "huge storage", "view past its storage", "state set on a tensor"],
)
def test_rejects_out_of_bounds_tensors(tmp_path, original_bytes, corrupt_bytes):
    torch.save(torch.zeros(7), tmp_path / "valid.pt")
    with zipfile.ZipFile(tmp_path / "valid.pt") as valid, zipfile.ZipFile(tmp_path / "corrupt.pt", "w") as corrupt:
        for name in valid.namelist():
            content = valid.read(name)
            if name.endswith(".pkl"):
                content = corrupt_bytes.join(content.rsplit(original_bytes, 1))
            corrupt.writestr(name, content)
    with pytest.raises((pickle.UnpicklingError, RuntimeError)):
        load_without_code(tmp_path / "corrupt.pt")
