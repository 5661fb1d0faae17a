"""The SCRFD face detector in insightface's ONNX format: its detections, inference, and the default model file.

Guo et al., "Sample and Computation Redistribution for Efficient Face Detection", 2021, arXiv:2105.04714.
"""

from __future__ import annotations

import http.client
import itertools
import math
import shutil
import sys
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from darface_plugin._utils.files import make_writable_directory
from darface_plugin._utils.imports import import_opencv
from darface_plugin.errors import DArFaceError, make_input_error
from darface_plugin.models.onnx.sessions import open_session

cv2 = import_opencv()

MAX_TILE_SIDE = 1280  # A larger image is split into tiles, which bounds the memory of one call.
MAX_TILE_OVERLAP = 128

_STRIDES_BY_OUTPUT_COUNT = {9: (8, 16, 32), 15: (8, 16, 32, 64, 128)}
_INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_OUTPUT_WIDTHS = (1, 4, 10)  # The values for each anchor: a score, distances to the box's sides, landmark offsets.
_SIDE_MULTIPLE = 32

DUPLICATE_IOU = 0.4  # The threshold of insightface's non-maximum suppression.

MODELS_DIRECTORY = Path("~/.insightface/models")
DEFAULT_PACK = "buffalo_l"  # The default of insightface's FaceAnalysis.
DEFAULT_PACK_URL = f"https://github.com/deepinsight/insightface/releases/download/model-zoo/{DEFAULT_PACK}.zip"
DOWNLOAD_TIMEOUT_SECONDS = 60

# antelopev2's detector is scrfd_10g_bnkps.onnx, and its archive adds a directory level.
_DETECTOR_PATTERNS = ("*/det_*.onnx", "*/scrfd_*.onnx", "*/*/det_*.onnx", "*/*/scrfd_*.onnx")


class Face(NamedTuple):
    """One detection, in pixels of some image. Pixel centres have integer coordinates.

    Attributes:
        box: (left, top, right, bottom), of shape (4,).
        landmarks: The (x, y) of the eyes, the nose and the mouth corners, of shape (5, 2).
        score: The detector's confidence, from 0 to 1.
    """

    box: np.ndarray
    landmarks: np.ndarray
    score: float

    @property
    def size(self) -> np.ndarray:
        """The width and height of the box."""
        return self.box[2:] - self.box[:2]

    @property
    def area(self) -> float:
        """The area of the box."""
        return float(self.size.prod())

    @property
    def centre(self) -> np.ndarray:
        """The (x, y) of the centre of the box."""
        return (self.box[:2] + self.box[2:]) / 2

    def translate(self, offset: np.ndarray | float) -> Face:
        """Return the face moved by the (x, y) `offset`."""
        corners = self.box.reshape(2, 2) + offset
        return Face(corners.ravel(), self.landmarks + offset, self.score)

    def rescale(self, factor: np.ndarray | float) -> Face:
        """Return the face in the image that `cv2.resize` gives for the (x, y) scale `factor`."""
        corners = (self.box.reshape(2, 2) + 0.5) * factor - 0.5
        return Face(corners.ravel(), (self.landmarks + 0.5) * factor - 0.5, self.score)

    def transform(self, matrix: np.ndarray) -> Face:
        """Return the face under a (2, 3) affine `matrix` that rotates by a multiple of 90 degrees."""
        corners = self.box.reshape(2, 2) @ matrix[:, :2].T + matrix[:, 2]
        landmarks = self.landmarks @ matrix[:, :2].T + matrix[:, 2]
        return Face(np.sort(corners, axis=0).ravel(), landmarks, self.score)


def compute_iou(boxes: ArrayLike, other_boxes: ArrayLike) -> np.ndarray:
    """Return the intersection over union of each pair, of shape (len(boxes), len(other_boxes))."""
    first = np.asarray(boxes, float).reshape(-1, 1, 4)
    second = np.asarray(other_boxes, float).reshape(1, -1, 4)
    overlap_size = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    intersection = overlap_size.clip(min=0).prod(-1)
    first_area = (first[..., 2:] - first[..., :2]).prod(-1)
    second_area = (second[..., 2:] - second[..., :2]).prod(-1)
    return intersection / np.maximum(first_area + second_area - intersection, 1e-9)


def suppress_duplicates(faces: Iterable[Face]) -> list[Face]:
    """Apply non-maximum suppression. An earlier face of `faces` takes precedence over a later one."""
    candidates = list(faces)
    boxes = np.array([face.box for face in candidates])
    is_suppressed = np.zeros(len(candidates), bool)
    kept = []
    for index, face in enumerate(candidates):
        if not is_suppressed[index]:
            kept.append(face)
            is_suppressed |= compute_iou(face.box, boxes)[0] > DUPLICATE_IOU
    return kept


def sort_by_score(faces: Iterable[Face]) -> list[Face]:
    """Return `faces` with the most confident first."""
    return sorted(faces, key=lambda face: -face.score)


class Scrfd:
    """A detector with a fixed or dynamic batch and image size, and float32 or float16 input.

    Threads may share an instance. Each call uses one core.

    Attributes:
        device: "cpu" or "cuda".
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._session = open_session(path)
        self.device = "cuda" if "CUDAExecutionProvider" in self._session.get_providers() else "cpu"
        inputs = self._session.get_inputs()
        output_count = len(self._session.get_outputs())
        if output_count not in _STRIDES_BY_OUTPUT_COUNT or len(inputs) != 1:
            raise self._make_model_error(f"a model with {len(inputs)} inputs and {output_count} outputs")
        fixed_shape = [length if isinstance(length, int) and length > 0 else None for length in inputs[0].shape]
        if inputs[0].type not in _INPUT_DTYPES or len(fixed_shape) != 4 or fixed_shape[1] not in (3, None):
            raise self._make_model_error(f"a model whose input is {inputs[0].type} of shape {inputs[0].shape}")
        self._input_name = inputs[0].name
        self._input_dtype = _INPUT_DTYPES[inputs[0].type]
        self._strides = _STRIDES_BY_OUTPUT_COUNT[output_count]
        self._anchor_count = 2 if output_count == 9 else 1
        self._batch_size = fixed_shape[0] or 1
        self._fixed_height, self._fixed_width = fixed_shape[2:]
        self._is_batch_major = self._check_output_layout()

    def detect(self, bgr: np.ndarray, threshold: float) -> list[Face]:
        """Return the faces of `bgr` that score `threshold` or more, most confident first. It is not resized."""
        height, width = bgr.shape[:2]
        row_spans = _split_axis(height, self._fixed_height or MAX_TILE_SIDE)
        column_spans = _split_axis(width, self._fixed_width or MAX_TILE_SIDE)
        faces = []
        for (top, bottom), (left, right) in itertools.product(row_spans, column_spans):
            for face_in_tile in self._detect_in_tile(bgr[top:bottom, left:right], threshold):
                face = face_in_tile.translate(np.array([left, top]))
                # A face that an inner edge cuts is whole in the neighbouring tile.
                is_cut_in_x = (left > 0 and face.box[0] < left + 2) or (right < width and face.box[2] > right - 2)
                is_cut_in_y = (top > 0 and face.box[1] < top + 2) or (bottom < height and face.box[3] > bottom - 2)
                if not is_cut_in_x and not is_cut_in_y:
                    faces.append(face)
        return suppress_duplicates(sort_by_score(faces))

    def _detect_in_tile(self, bgr: np.ndarray, threshold: float) -> list[Face]:
        """Run the network once, and decode the anchors that score `threshold` or more."""
        batch = self._make_batch(bgr)
        outputs = self._run(batch)
        faces: list[Face] = []
        for level, stride in enumerate(self._strides):
            level_outputs = zip(outputs[level :: len(self._strides)], _OUTPUT_WIDTHS)
            scores, distances, offsets = (self._select_first_image(*output) for output in level_outputs)
            indices = np.flatnonzero(scores >= threshold)
            rows, columns = np.divmod(indices // self._anchor_count, math.ceil(batch.shape[3] / stride))
            anchors = np.column_stack([columns, rows]).astype(float)
            boxes = np.hstack([anchors - distances[indices, :2], anchors + distances[indices, 2:]]) * stride
            landmarks = (anchors[:, None] + offsets[indices].reshape(-1, 5, 2)) * stride
            faces += map(Face, boxes, landmarks, scores[indices, 0].tolist())
        return faces

    def _make_batch(self, bgr: np.ndarray) -> np.ndarray:
        """Pad `bgr` with black to a valid input size, and normalise it as insightface does."""
        height, width = bgr.shape[:2]
        bottom = (self._fixed_height or _SIDE_MULTIPLE * math.ceil(height / _SIDE_MULTIPLE)) - height
        right = (self._fixed_width or _SIDE_MULTIPLE * math.ceil(width / _SIDE_MULTIPLE)) - width
        padded = cv2.copyMakeBorder(bgr, 0, bottom, 0, right, cv2.BORDER_CONSTANT)
        batch = np.empty((self._batch_size, 3, *padded.shape[:2]), np.float32)
        for channel, plane in enumerate(reversed(cv2.split(padded))):
            np.subtract(plane, np.float32(127.5), out=batch[:, channel], dtype=np.float32)
        batch *= 1 / 128
        return batch.astype(self._input_dtype, copy=False)

    def _run(self, batch: np.ndarray) -> list[np.ndarray]:
        try:
            return self._session.run(None, {self._input_name: batch})
        except Exception as error:  # onnxruntime's errors share no base class.
            cause = " ".join(str(error).split())[:200]
            raise self._make_model_error(f"a model that fails on an input of shape {batch.shape} ({cause})") from error

    def _select_first_image(self, output: np.ndarray, width: int) -> np.ndarray:
        """Return the (anchor, `width`) values of the first image of the batch."""
        if self._is_batch_major:
            return output.reshape(self._batch_size, -1, width)[0]
        return output.reshape(-1, self._batch_size, self._anchor_count * width)[:, 0].reshape(-1, width)

    def _check_output_layout(self) -> bool:
        """Check the output sizes on a test image. Return whether the batch is their first axis.

        insightface exports either (image, cell, anchor) or (cell, image, anchor), and may flatten both. All images of
        the test batch are equal, so the layout is the one in which their outputs are equal.
        """
        shape = (self._fixed_height or 64, self._fixed_width or 96, 3)
        batch = self._make_batch(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
        outputs = self._run(batch)
        for output, (width, stride) in zip(outputs, itertools.product(_OUTPUT_WIDTHS, self._strides)):
            cell_count = math.ceil(batch.shape[2] / stride) * math.ceil(batch.shape[3] / stride)
            if np.size(output) != self._batch_size * cell_count * self._anchor_count * width:
                raise self._make_model_error(f"a model with an output of shape {np.shape(output)} for {batch.shape}")
        distances = outputs[len(self._strides)]
        batch_major = distances.reshape(self._batch_size, -1)
        if np.allclose(batch_major, batch_major[:1], atol=1e-2):
            return True
        cell_major = distances.reshape(-1, self._batch_size, self._anchor_count * 4)
        if np.allclose(cell_major, cell_major[:, :1], atol=1e-2):
            return False
        raise self._make_model_error(f"a model with an unknown output layout for its batch of {self._batch_size}")

    def _make_model_error(self, received: str) -> DetectorError:
        expected = "an SCRFD detector with five landmarks and a float32 or float16 NCHW input"
        remedy = "Use one from an insightface pack, such as det_10g.onnx."
        return DetectorError(str(make_input_error(str(self._path), expected, received, remedy)))


class DetectorError(DArFaceError):
    """The detector is unusable. Unlike an error in one source file, this stops the run."""


def _split_axis(length: int, max_tile_length: int) -> list[tuple[int, int]]:
    """Return the (start, stop) of the fewest equal, overlapping tiles that cover `length` pixels."""
    if length <= max_tile_length:
        return [(0, length)]
    overlap = min(MAX_TILE_OVERLAP, max_tile_length // 3)
    tile_count = math.ceil((length - overlap) / (max_tile_length - overlap))
    step = math.ceil((length - overlap) / tile_count)
    return [(index * step, min(length, (index + 1) * step + overlap)) for index in range(tile_count)]


def find_default_detector() -> Path:
    """Return the detector of an installed pack, preferably `DEFAULT_PACK`. Download that pack if there is none."""
    models_directory = MODELS_DIRECTORY.expanduser()
    if not _list_detectors(models_directory):
        _download_default_pack(models_directory)
    return _list_detectors(models_directory)[0]


def _list_detectors(models_directory: Path) -> list[Path]:
    paths = [path for pattern in _DETECTOR_PATTERNS for path in models_directory.glob(pattern)]
    visible_paths = [path for path in paths if not path.parent.name.startswith(".")]
    return sorted(visible_paths, key=lambda path: (path.parent.name != DEFAULT_PACK, path))


def _download_default_pack(models_directory: Path) -> None:
    """Install all models of the pack at once, because insightface treats any existing pack directory as complete."""
    print(f"Downloading {DEFAULT_PACK_URL}. Its models are for non-commercial research only.", file=sys.stderr)
    make_writable_directory(models_directory)
    try:
        with tempfile.TemporaryDirectory(dir=models_directory, prefix=".") as temporary_directory:
            archive_path = Path(temporary_directory, "pack.zip")
            response = urllib.request.urlopen(DEFAULT_PACK_URL, timeout=DOWNLOAD_TIMEOUT_SECONDS)
            with response, archive_path.open("wb") as archive_file:
                shutil.copyfileobj(response, archive_file)
            pack_directory = Path(temporary_directory, ".pack")
            _extract_models(archive_path, pack_directory)
            pack_directory.rename(models_directory / DEFAULT_PACK)
    except (OSError, http.client.HTTPException, zipfile.BadZipFile, zlib.error) as error:
        received = f"a failed download ({str(error)[:200]})"
        raise make_input_error(
            "Detector", f"insightface's {DEFAULT_PACK}", received, "Pass --detector FILE."
        ) from error


def _extract_models(archive_path: Path, pack_directory: Path) -> None:
    """Extract the ONNX files of the archive, without their directories."""
    pack_directory.mkdir()
    with zipfile.ZipFile(archive_path) as archive:
        for member_name in archive.namelist():
            file_name = Path(PurePosixPath(member_name).name).name
            if file_name.endswith(".onnx"):
                with archive.open(member_name) as member, (pack_directory / file_name).open("wb") as file:
                    shutil.copyfileobj(member, file)
    if not any(pack_directory.glob("det_*.onnx")):
        raise zipfile.BadZipFile("the archive contains no detector")
