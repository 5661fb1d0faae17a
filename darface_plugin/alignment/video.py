"""Video decoding with PyAV."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from darface_plugin._utils.imports import import_extra, import_opencv
from darface_plugin.alignment.detection import rotate_image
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
_RAW_DEMUXERS = ("h264", "hevc", "m4v", "mpegvideo")  # Their `average_rate` is 25, whatever the stream states.
_MAX_TRAILING_PACKET_COUNT = 3  # Damage that starts within so many packets of the end is a truncation.
_INCOMPLETE_REMEDY = "If it is still being written, run the command again when it is complete."

_YCGCO_COLORSPACE = 8  # The code points of ITU-T H.273, which FFmpeg uses too.
_BT601_COLORSPACE = 5
_FULL_COLOR_RANGE = 2
_YCGCO_TO_BGR = np.array([[1, -1, -1], [1, 1, 0], [1, -1, 1]], np.float32)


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
        failure: After the last frame, a description of the first damage that decoding met, or "".
    """

    def __init__(self, container: Any, stream: Any, aspect_ratio: float | None) -> None:
        self._container = container
        self._stream = stream
        self._aspect_ratio = aspect_ratio
        frame_rate = None if container.format.name in _RAW_DEMUXERS else stream.average_rate
        self._frame_interval = 1 / float(frame_rate or stream.guessed_rate or DEFAULT_FRAME_RATE)
        self._declared_seconds = self._read_declared_seconds()
        self._end_seconds = 0.0
        self._damage = ""
        self._damaged_packet_count = 0  # The packets after the first damage.
        estimated_seconds = self._declared_seconds or (container.duration or 0) / import_av().time_base
        self.frame_count: int = stream.frames or round(estimated_seconds / self._frame_interval)
        self.failure = ""

    def iterate_frames(self, start_index: int = 0) -> Iterator[Frame]:
        """Yield the frames from `start_index` on. Earlier ones are decoded too, so that indices are exact."""
        codec = self._stream.codec_context
        stream_pixel_aspect = pixel_aspect = self._stream.sample_aspect_ratio
        first_time = None
        timestamp = -self._frame_interval
        frame_index = None
        for frame_index, av_frame in enumerate(self._decode_packets()):
            if frame_index == 0:
                first_pixel_aspect = codec.sample_aspect_ratio
                is_mirrored = _is_mirrored(av_frame)
            # The codec is a few frames ahead of its output, and its pixel aspect ratio changes only at a key frame.
            if av_frame.key_frame:
                has_changed = codec.sample_aspect_ratio != first_pixel_aspect
                pixel_aspect = codec.sample_aspect_ratio if has_changed else stream_pixel_aspect
            if av_frame.time is None:
                timestamp += self._frame_interval
            else:
                first_time = av_frame.time if first_time is None else first_time
                timestamp = av_frame.time - first_time
            if av_frame.is_corrupt:
                self._record_damage(f"frame {frame_index:,} is corrupt")
            if frame_index >= start_index:
                yield Frame(frame_index, timestamp, self._render_frame(av_frame, float(pixel_aspect or 1), is_mirrored))
        if frame_index is None:
            self._record_damage("no frame decodes")
        elif self._end_seconds < self._declared_seconds - max(MAX_MISSING_SECONDS, 2 * self._frame_interval):
            self._record_damage(f"it ends after {self._end_seconds:.1f} of {self._declared_seconds:.1f} s")
        if self._damaged_packet_count > _MAX_TRAILING_PACKET_COUNT:
            self.failure = f"a damaged video: {self._damage}"
        elif self._damage:
            self.failure = f"an incomplete video: {self._damage}. {_INCOMPLETE_REMEDY}"

    def _decode_packets(self) -> Iterator[Any]:
        """Yield PyAV's frames, and record decoding errors instead of raising them."""
        av = import_av()
        self._stream.codec_context.options = {"err_detect": "explode", "max_pixels": str(MAX_PIXELS)}
        try:
            for packet in self._container.demux(self._stream):
                self._damaged_packet_count += bool(self._damage)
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
        if self._container.format.name == "asf" and len(self._container.streams) > 1:
            return 0  # Each stream of a WMV file gets the duration of the longest one.
        if self._stream.duration:
            return float(self._stream.duration * self._stream.time_base)
        start_seconds = float((self._stream.start_time or 0) * self._stream.time_base)
        with contextlib.suppress(KeyError, ValueError):  # Matroska stores a stream's end time as a tag.
            hours, minutes, seconds = map(float, self._stream.metadata["DURATION"].split(":"))
            return 3600 * hours + 60 * minutes + seconds - start_seconds
        return 0

    def _render_frame(self, av_frame: Any, pixel_aspect: float, is_mirrored: bool) -> np.ndarray:
        """Return the BGR pixels as they are displayed: square, and mirrored and rotated by the display matrix."""
        bgr = _convert_to_bgr(av_frame)
        if self._aspect_ratio:
            pixel_aspect = self._aspect_ratio * av_frame.height / av_frame.width
        if pixel_aspect != 1 and 0.25 <= pixel_aspect <= 4:
            bgr = cv2.resize(bgr, None, fx=max(1, pixel_aspect), fy=max(1, 1 / pixel_aspect))
        # FFmpeg takes `rotation` from the matrix's first row, which leaves a mirror as a prior vertical flip.
        return rotate_image(bgr[::-1] if is_mirrored else bgr, round(av_frame.rotation / 90) % 4)

    def _record_damage(self, description: str) -> None:
        self._damage = self._damage or description


def _is_mirrored(av_frame: Any) -> bool:
    """Return whether the frame has a display matrix with a negative determinant."""
    matrix = av_frame.side_data.get("DISPLAYMATRIX")
    return matrix is not None and np.linalg.det(np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]) < 0


def _convert_to_bgr(av_frame: Any) -> np.ndarray:
    """Convert a frame's colours. FFmpeg has no YCgCo conversion: it fails or applies BT.601, by version."""
    try:
        if av_frame.colorspace != _YCGCO_COLORSPACE:
            return av_frame.to_ndarray(format="bgr24")
        av_frame.colorspace = _BT601_COLORSPACE  # Then only the chroma is resampled.
        planar_format = "yuvj444p" if av_frame.format.name.startswith("yuvj") else "yuv444p"  # Keeps the range.
        pixels = av_frame.to_ndarray(format=planar_format).transpose(1, 2, 0).astype(np.float32)
    except (import_av().FFmpegError, OSError, ValueError):
        received = f"{av_frame.format.name} with the colour matrix {av_frame.colorspace} of ITU-T H.273"
        raise make_input_error("", "frames that FFmpeg converts to RGB", received, "Re-encode it as BT.709.") from None
    black_level, gain = (0, 1) if av_frame.color_range == _FULL_COLOR_RANGE else (16, 255 / 219)
    pixels -= (black_level, 128, 128)
    return cv2.transform(pixels, gain * _YCGCO_TO_BGR).round().clip(0, 255).astype(np.uint8)


@contextlib.contextmanager
def open_video(path: Path, aspect_ratio: float | None = None) -> Iterator[VideoReader]:
    """Yield a reader for the file `path`. Raises DArFaceError if it is unreadable or has no video stream.

    `aspect_ratio` is the displayed width over height of a frame before rotation. It overrides what the file declares.
    """
    av = import_av()
    descriptor, _ = open_file(path)
    with open(descriptor, "rb") as file:
        open_container = functools.partial(av.open, file, container_options={"format_whitelist": _DEMUXERS})
        try:
            try:
                container = open_container()
            except UnicodeError:  # A tag in another encoding. Newer PyAV versions accept it, and lack this option.
                file.seek(0)
                container = open_container(metadata_errors="replace")
        except (av.FFmpegError, OSError) as error:
            file.seek(4)
            cause = "an MP4 without the index that is written last" if file.read(4) == b"ftyp" else error.strerror
            raise make_input_error("", "a video", f"a file that does not open ({cause})", _INCOMPLETE_REMEDY) from None
        with container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise make_input_error("", "a video", "a file without a decodable video stream", _INCOMPLETE_REMEDY)
            yield VideoReader(container, stream, aspect_ratio)
