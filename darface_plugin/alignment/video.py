"""Video decoding with PyAV."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from darface_plugin._utils.imports import import_extra, import_opencv
from darface_plugin.alignment.orientation import rotate_image
from darface_plugin.data.images import MAX_PIXELS
from darface_plugin.data.source import open_file
from darface_plugin.errors import make_input_error

cv2 = import_opencv()

VIDEO_EXTENSIONS = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv", ".mxf", ".gif"),
    *(".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".dav", ".mjpg", ".mjpeg", ".h264", ".264", ".h265", ".hevc"),
)
DEFAULT_FRAME_RATE = 25  # FFmpeg's own assumption for a stream without timing.
MAX_MISSING_SECONDS = 0.5  # A video that ends earlier than its header declares, by more than this, is truncated.

# Playlist formats are excluded, because they make FFmpeg open other files and URLs.
_DEMUXERS = "mov,matroska,avi,asf,flv,ogg,mxf,gif,mpeg,mpegts,mpegvideo,m4v,dhav,mjpeg,mpjpeg,jpeg_pipe,h264,hevc"


class Frame(NamedTuple):
    """One decoded frame.

    Attributes:
        frame_index: The zero-based position among the decoded frames.
        timestamp: The presentation time in seconds from the first frame.
        bgr: The pixels as they are displayed: upright, and with square pixels.
    """

    frame_index: int
    timestamp: float
    bgr: np.ndarray


def import_av() -> ModuleType:
    """Import PyAV, or raise a DArFaceError that says how to install it."""
    return import_extra("av", "onnx", "Reading video")


class VideoReader:
    """Decodes the main video stream of a file, continuing after damaged packets. Use `open_video` to create one.

    Attributes:
        frame_count: The estimated number of frames, or 0 if it is unknown.
        damage: A description of the first damage that decoding has met, or "".
    """

    def __init__(self, container: Any, stream: Any) -> None:
        self._container = container
        self._stream = stream
        self._frame_interval = 1 / float(stream.average_rate or stream.guessed_rate or DEFAULT_FRAME_RATE)
        self._declared_seconds = self._read_declared_seconds()
        self._end_seconds = 0.0
        estimated_seconds = self._declared_seconds or (container.duration or 0) / import_av().time_base
        self.frame_count: int = stream.frames or round(estimated_seconds / self._frame_interval)
        self.damage = ""

    def iterate_frames(self, start_index: int = 0) -> Iterator[Frame]:
        """Yield the frames from `start_index` on. Earlier ones are decoded too, so that indices are exact."""
        first_time = None
        timestamp = -self._frame_interval
        frame_index = None
        for frame_index, av_frame in enumerate(self._decode_packets()):
            if av_frame.time is None:
                timestamp += self._frame_interval
            else:
                first_time = av_frame.time if first_time is None else first_time
                timestamp = av_frame.time - first_time
            if av_frame.is_corrupt:
                self._record_damage(f"frame {frame_index:,} is corrupt")
            if frame_index >= start_index:
                yield Frame(frame_index, timestamp, self._convert_frame(av_frame))
        if frame_index is None:
            self._record_damage("no frame decodes")
        elif self._end_seconds < self._declared_seconds - max(MAX_MISSING_SECONDS, 2 * self._frame_interval):
            self._record_damage(f"it ends after {self._end_seconds:.1f} of {self._declared_seconds:.1f} s")

    def _decode_packets(self) -> Iterator[Any]:
        """Yield PyAV's frames, and record decoding errors instead of raising them."""
        av = import_av()
        self._stream.codec_context.options = {"err_detect": "explode", "max_pixels": str(MAX_PIXELS)}
        try:
            for packet in self._container.demux(self._stream):
                if packet.pts is not None or packet.dts is not None:
                    end_time = (packet.dts if packet.pts is None else packet.pts) + (packet.duration or 0)
                    end_seconds = float((end_time - (self._stream.start_time or 0)) * self._stream.time_base)
                    self._end_seconds = max(self._end_seconds, end_seconds)
                if packet.is_corrupt:
                    self._record_damage(f"a corrupt packet near {self._end_seconds:.1f} s")
                try:
                    yield from packet.decode()
                except av.FFmpegError as error:
                    self._record_damage(f"{error.strerror} near {self._end_seconds:.1f} s")
        except (av.FFmpegError, OSError) as error:
            self._record_damage(f"{error.strerror} after {self._end_seconds:.1f} s")

    def _read_declared_seconds(self) -> float:
        """Return the duration of the video stream according to the header, or 0 if it is unknown."""
        if self._container.format.name == "avi":  # FFmpeg shortens `duration` to match a truncated AVI file.
            return self._stream.frames * self._frame_interval
        if self._stream.duration:
            return float(self._stream.duration * self._stream.time_base)
        start_seconds = float((self._stream.start_time or 0) * self._stream.time_base)
        with contextlib.suppress(KeyError, ValueError):  # Matroska stores a stream's end time as a tag.
            hours, minutes, seconds = map(float, self._stream.metadata["DURATION"].split(":"))
            return 3600 * hours + 60 * minutes + seconds - start_seconds
        return 0

    def _convert_frame(self, av_frame: Any) -> np.ndarray:
        """Apply the stream's pixel aspect ratio and the frame's display rotation."""
        bgr = av_frame.to_ndarray(format="bgr24")
        aspect_ratio = float(self._stream.sample_aspect_ratio or 1)
        if aspect_ratio != 1 and 0.25 <= aspect_ratio <= 4:
            bgr = cv2.resize(bgr, None, fx=max(1, aspect_ratio), fy=max(1, 1 / aspect_ratio))
        return rotate_image(bgr, round(av_frame.rotation / 90) % 4)

    def _record_damage(self, description: str) -> None:
        self.damage = self.damage or description


@contextlib.contextmanager
def open_video(path: Path) -> Iterator[VideoReader]:
    """Yield a reader for the file `path`. Raises DArFaceError if it is unreadable or has no video stream."""
    av = import_av()
    descriptor, _ = open_file(path)
    remedy = "Replace or remove it."
    with open(descriptor, "rb") as file:
        try:
            container = av.open(file, container_options={"format_whitelist": _DEMUXERS})
        except (av.FFmpegError, OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise make_input_error("", "a video", f"a file that does not open ({cause})", remedy) from None
        with container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise make_input_error("", "a video", "a file without a decodable video stream", remedy)
            yield VideoReader(container, stream)
