"""A model file's format, and the record of its preprocessing, origin and footage that `export` and `finetune` store."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

from darface_plugin._utils.files import atomic_write, check_destination
from darface_plugin._utils.imports import import_extra
from darface_plugin.data.source import hash_file, open_file
from darface_plugin.errors import DArFaceError, make_input_error
from darface_plugin.method.normalization import Normalization

METADATA_KEY = "darface"
_FACE_HASH_LENGTH = 16

_CONVERT_REMEDY = "Convert it to ONNX."
_SAVE_REMEDY = "Save its weights with torch.save(model.state_dict(), path), or export it to ONNX."
# Each unsupported format has a description and a remedy.
_FORMATS_BY_MAGIC = {
    (b"version https://git-lfs",): ("a Git LFS pointer", "Fetch the file itself with git lfs pull."),
    (b"<!doctype", b"<html"): ("a web page", "Download the file itself."),
    (b"\x89hdf",): ("an HDF5 file, as Keras writes", _CONVERT_REMEDY),
    (b"\x1f\x8b",): ("a gzip archive", "Unpack it."),
    (b"\x12\x01\0\0\0\0\0\0",): ("mxnet parameters", _CONVERT_REMEDY),
}
_PYTORCH_FILE = ("a PyTorch file", "Change its extension to .pt.")
# The first match applies: a TorchScript archive also contains data.pkl.
_FORMATS_BY_MEMBER_SUFFIX = {
    "/constants.pkl": ("a TorchScript archive", _SAVE_REMEDY),
    "archive_format": ("a torch.export archive", _SAVE_REMEDY),
    "/data.pkl": _PYTORCH_FILE,
    ".npy": ("a NumPy archive", _SAVE_REMEDY),
    ".h5": ("a Keras model", _CONVERT_REMEDY),
}
_FRAMEWORKS_BY_EXTENSION = {
    ".caffemodel": "Caffe",
    ".dat": "dlib",
    ".engine": "TensorRT",
    ".mlmodel": "Core ML",
    ".ort": "onnxruntime's ORT",
    ".param": "ncnn",
    ".pb": "TensorFlow",
    ".pdparams": "Paddle",
    ".rknn": "RKNN",
    ".tflite": "TensorFlow Lite",
    ".trt": "TensorRT",
    ".xml": "OpenVINO",
}


def is_onnx(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` has the extension .onnx, in any letter case."""
    return Path(path).suffix.lower() == ".onnx"


def is_safetensors(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` has the extension .safetensors, in any letter case."""
    return Path(path).suffix.lower() == ".safetensors"


def check_model_format(path: str | os.PathLike[str]) -> None:
    """Raise a DArFaceError that names the format of `path` if it is a recognizable but unsupported one."""
    unsupported_format = _identify_by_content(path)
    framework = _FRAMEWORKS_BY_EXTENSION.get(Path(path).suffix.lower())
    if framework and not unsupported_format:
        unsupported_format = (f"a model in {framework} format", _CONVERT_REMEDY)
    if unsupported_format:
        raise make_input_error(str(path), "PyTorch weights, safetensors or ONNX", *unsupported_format)


def _identify_by_content(path: str | os.PathLike[str]) -> tuple[str, str] | None:
    """Identify an unsupported format by its magic number, or an intact zip archive by the names of its members."""
    descriptor, _ = open_file(path)
    with open(descriptor, "rb") as file:
        header = file.read(64).lower().lstrip()
    if not header.startswith(b"pk"):
        return next((value for magics, value in _FORMATS_BY_MAGIC.items() if header.startswith(magics)), None)
    try:
        with zipfile.ZipFile(path) as archive:
            member_names = archive.namelist()
    except zipfile.BadZipFile:
        return None
    for suffix, archive_format in _FORMATS_BY_MEMBER_SUFFIX.items():
        if any(name.endswith(suffix) for name in member_names):
            return None if archive_format is _PYTORCH_FILE and not is_onnx(path) else archive_format
    return "a zip archive", "Unpack it, and pass the model file that it contains."


class FootageRecord(NamedTuple):
    """The footage that a model was fine-tuned on: each video's SHA-256, and `compute_face_hash` of each face."""

    video_hashes: frozenset[str] = frozenset()
    face_hashes: frozenset[str] = frozenset()


class ModelMetadata(NamedTuple):
    """A model's preprocessing, the command that wrote the file, the SHA-256 of its input model, and its footage."""

    normalization: Normalization
    command: str
    source_sha256: str
    footage: FootageRecord = FootageRecord()

    def to_json(self) -> str:
        """Serialize the record. `mean` and `std` are in grey levels."""
        record = {**self.normalization._asdict(), "command": self.command, "source_sha256": self.source_sha256}
        if self.footage.face_hashes:
            record["footage"] = {name: sorted(hashes) for name, hashes in self.footage._asdict().items()}
        return json.dumps(record)

    def add_footage(self, footage: FootageRecord) -> ModelMetadata:
        """Return a copy that also records `footage`."""
        video_hashes = self.footage.video_hashes | footage.video_hashes
        face_hashes = self.footage.face_hashes | footage.face_hashes
        return self._replace(footage=FootageRecord(video_hashes, face_hashes))


def make_metadata(normalization: Normalization, command: str, source_path: Path) -> ModelMetadata:
    """Build the record of a file that `command` derives from the model in `source_path`, whose footage it inherits."""
    metadata = ModelMetadata(normalization, command, hash_file(source_path))
    source_metadata = read_metadata(source_path)
    return metadata.add_footage(source_metadata.footage) if source_metadata else metadata


def compute_face_hash(path: Path) -> str:
    """Return the first 16 hexadecimal digits of an image file's SHA-256, which a renamed copy keeps."""
    return hash_file(path)[:_FACE_HASH_LENGTH]


def read_metadata(path: str | os.PathLike[str]) -> ModelMetadata | None:
    """Read the record in a model file of any supported format, or return None if it has none."""
    if is_onnx(path):
        onnx = import_extra("onnx", "onnx", "Reading an ONNX model")
        return get_onnx_metadata(onnx.load(os.fspath(path), format="protobuf", load_external_data=False), path)
    if is_safetensors(path):
        with safetensors.safe_open(path, "pt") as file:
            return _parse_metadata(file.metadata(), path)

    from darface_plugin.models.tensor_files import load_without_code  # Deferred: it imports torch.

    state = load_without_code(path, tensors=False).content
    metadata_by_module = getattr(state, "_metadata", None)
    return _parse_metadata(metadata_by_module.get("") if isinstance(metadata_by_module, dict) else None, path)


def get_onnx_metadata(proto: Any, path: str | os.PathLike[str]) -> ModelMetadata | None:
    """Return the record in an ONNX ModelProto that was read from `path`, or None if it has none."""
    return _parse_metadata({entry.key: entry.value for entry in proto.metadata_props}, path)


def check_output_path(option: str, path: Path, source_path: Path, metadata: ModelMetadata, overwrite: bool) -> None:
    """Check that `path` is writable, and that writing a model with `metadata` to it replaces no unrelated file.

    Without `overwrite`, an existing file must have been written by the same command from the same source model.
    """
    check_destination(option, path, [source_path])
    if overwrite or not path.exists():
        return
    try:
        existing = read_metadata(path) if path.is_file() else None
    except Exception:  # A file that is not a readable model is unrelated, whatever its parser raises.
        existing = None
    if existing and existing.command == metadata.command and existing.source_sha256 == metadata.source_sha256:
        return
    expected = f"a new file, or one that darface {metadata.command} wrote from this {source_path.name}"
    remedy = "Choose another name, or pass --overwrite to replace it."
    raise make_input_error(option, expected, f"the unrelated file {path}", remedy)


def write_onnx_file(proto: Any, path: Path, metadata: ModelMetadata | None) -> None:
    """Add `metadata` to the `metadata_props` of an ONNX ModelProto, in place, and write the model atomically."""
    if metadata:
        existing_entries = [entry for entry in proto.metadata_props if entry.key == METADATA_KEY]
        entry = existing_entries[0] if existing_entries else proto.metadata_props.add(key=METADATA_KEY)
        entry.value = metadata.to_json()
    with atomic_write(path) as file:
        file.write(proto.SerializeToString())


def _parse_metadata(entries: object, path: str | os.PathLike[str]) -> ModelMetadata | None:
    if not isinstance(entries, Mapping) or METADATA_KEY not in entries:
        return None
    try:
        record = json.loads(entries[METADATA_KEY])
        normalization = Normalization.from_mean_std(record["mean"], record["std"], record["bgr"] is True)
        footage = FootageRecord()
        if "footage" in record:
            footage = FootageRecord(*(frozenset(record["footage"][name]) for name in FootageRecord._fields))
        return ModelMetadata(normalization, str(record["command"]), str(record["source_sha256"]), footage)
    except (DArFaceError, ValueError, TypeError, KeyError, RecursionError) as error:
        expected = f"a valid {METADATA_KEY!r} metadata entry"
        raise make_input_error(str(path), expected, repr(error), "Remove the entry, or write the file again.") from None
