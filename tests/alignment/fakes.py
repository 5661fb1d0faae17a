"""A fake SCRFD session that detects coloured squares, and photos and videos that contain them."""

import math
from fractions import Fraction
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from darface_plugin.data import list_images, read_image
from darface_plugin.data.template import TEMPLATE

STRIDES = (8, 16, 32)
ANCHOR_COUNT = 2
MIN_FACE_SIDE = 8


class FakeSession:
    """Reports each square with a bright green channel as a face, in SCRFD's output format.

    Like the real detector, it gives a rotated face a lower score and upright landmarks, and a tiny face a low score.
    """

    def __init__(self, shape=(1, 3, "?", "?"), input_type="tensor(float)", is_batch_major=True, output_count=9):
        self.input = SimpleNamespace(name="input", shape=list(shape), type=input_type)
        self.is_batch_major = is_batch_major
        self.output_count = output_count
        self.call_count = 0
        self.max_call_count = math.inf

    def get_inputs(self):
        return [self.input]

    def get_outputs(self):
        return [None] * self.output_count

    def get_providers(self):
        return ["CPUExecutionProvider"]

    def run(self, output_names, inputs):
        self.call_count += 1
        if self.call_count > self.max_call_count:
            raise KeyboardInterrupt
        batch = inputs["input"]
        assert batch.dtype == (np.float16 if "16" in self.input.type else np.float32)
        assert all(expected in ("?", actual) for expected, actual in zip(self.input.shape, batch.shape))
        assert batch.shape[2] % 32 == batch.shape[3] % 32 == 0
        outputs = {}
        for width in (1, 4, 10):
            for stride in STRIDES:
                shape = (batch.shape[2] // stride, batch.shape[3] // stride, ANCHOR_COUNT, width)
                outputs[width, stride] = np.zeros(shape, batch.dtype)
        # Distances that vary, as real ones do, make the batch layout observable.
        outputs[4, 8][:] = np.random.default_rng(0).random(outputs[4, 8].shape)
        red, green, blue = batch[0].astype(np.float32)
        for left, top, width, height, area in cv2.connectedComponentsWithStats((green > 0).astype(np.uint8))[2][1:]:
            if width < MIN_FACE_SIDE // 2 or area < 0.9 * width * height:
                continue
            corner = (top + height // 4, left + width // 4)
            score = 0.9 if red[corner] < 0 and blue[corner] < 0 else 0.55
            origin = np.array([left, top]) - 0.5
            size = np.array([width, height])
            anchor = (origin + size / 2) // 8
            cell = (int(anchor[1]), int(anchor[0]), 1)
            outputs[1, 8][cell] = score if width >= MIN_FACE_SIDE else 0.1
            outputs[4, 8][cell] = [*(anchor - origin / 8), *((origin + size) / 8 - anchor)]
            outputs[10, 8][cell] = ((origin + (TEMPLATE + 0.5) * size / 112) / 8 - anchor).ravel()
        batch_axis = 0 if self.is_batch_major else 2
        return [np.stack([value] * len(batch), batch_axis).reshape(-1, key[0]) for key, value in outputs.items()]


def make_face(side, green=255):
    """Draw an RGB face with no red in its left half and no blue in its top half. `green` encodes the identity."""
    image = np.full((side, side, 3), (255, green, 255), np.uint8)
    image[:, : side // 2, 0] = 0
    image[: side // 2, :, 2] = 0
    return image


def make_photo(height, width, *face_sides, green=255):
    """Draw faces next to each other on black."""
    image = np.zeros((height, width, 3), np.uint8)
    left = width // 10
    for side in face_sides:
        image[height // 5 :, left:][:side, :side] = make_face(side, green)
        left += side + 30
    return image


def make_frame(*faces):
    """Draw a 160 x 96 frame with a 32 px face for each (left, top, green)."""
    frame = np.zeros((96, 160, 3), np.uint8)
    for left, top, green in faces:
        frame[top : top + 32, left : left + 32] = make_face(32, green)
    return frame


def make_distinct_frames(count, green=130):
    """Draw two motionless faces whose green channels differ from frame to frame, so that each has its own hash."""
    return [make_frame((8, 8, green + index), (100, 50, green + 60 + index)) for index in range(count)]


def write_video(path, frames, milliseconds=None, codec="ffv1", configure=None, rate=25, options=None):
    """Encode RGB `frames` at the given times, by default `rate` per second. `configure` receives the stream."""
    av = pytest.importorskip("av")
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width = frames[0].shape[:2]
    pixel_format = {"ffv1": "bgr0", "png": "rgb24"}.get(codec, "yuv420p")
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, options=options or {})
        context = stream.codec_context
        context.width = width
        context.height = height
        context.pix_fmt = pixel_format
        if milliseconds:
            context.time_base = Fraction(1, 1000)
        if configure:
            configure(stream)
        for index, rgb in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), format="rgb24")
            frame.time_base = Fraction(1, 1000)
            frame.pts = milliseconds[index] if milliseconds else 1000 * index // rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def list_image_names(directory):
    return sorted(path.relative_to(directory).as_posix() for path in list_images(directory))


def read_tree(directory):
    """Return the content of each file below `directory`, and None for each subdirectory."""
    paths = directory.rglob("*")
    return {path.relative_to(directory).as_posix(): path.read_bytes() if path.is_file() else None for path in paths}


def read_images(directory):
    """Return the content of each image that a command would read from `directory`."""
    return {name: (directory / name).read_bytes() for name in list_image_names(directory)}


def shows_face(path, green=255):
    """Return whether the file is the upright, aligned face of the identity `green`."""
    difference = np.abs(read_image(path, None).astype(int) - make_face(112, green))[8:-8, 8:-8]
    return difference.mean() < 12 and np.median(difference[..., 1]) < 10
