"""One run of `darface align`: from photos and videos to a directory of aligned faces."""

from __future__ import annotations

import hashlib
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Optional

from darface_plugin._utils.devices import has_nvidia_driver
from darface_plugin._utils.parallel import map_in_threads, track_progress
from darface_plugin.alignment.detection import STANDARD_SIDE
from darface_plugin.alignment.faces import Face
from darface_plugin.alignment.manifest import ManifestRow, Status
from darface_plugin.alignment.options import AlignmentOptions
from darface_plugin.alignment.output import (
    OutputDirectory,
    ResumePoint,
    SourceKey,
    check_output_directory,
    encode_png,
    open_output_directory,
)
from darface_plugin.alignment.packs import find_default_detector
from darface_plugin.alignment.photos import NO_FACE_MESSAGE, align_photo
from darface_plugin.alignment.planning import format_settings, make_plan
from darface_plugin.alignment.scrfd import DetectorError, Scrfd
from darface_plugin.alignment.sources import SourceFile, hash_file, is_supported, list_output_keys, list_source
from darface_plugin.alignment.summary import Summary, summarize_run
from darface_plugin.alignment.tracks import TrackedFace, extract_tracks
from darface_plugin.alignment.video import Frame, import_av, open_video
from darface_plugin.data.images import MAX_FILE_BYTES
from darface_plugin.data.source import read_file
from darface_plugin.errors import DArFaceError
from darface_plugin.models.onnx.sessions import CUDA_REMEDY

ROTATED_TRACK_MESSAGE = "the face is not upright"
ROTATED_VIDEO_MESSAGE = "most faces are sideways or upside down: set the video's rotation, or re-encode it upright"
UNUSED_GPU_NOTE = f"The detector runs on the CPU, because this onnxruntime cannot use CUDA. {CUDA_REMEDY}"
PROGRESS_FRAME_INTERVAL = 1000
MIN_DETECTED_FACE_WIDTH = 16  # In the detector's input. Most narrower faces are missed.

Result = tuple[ManifestRow, Optional[bytes]]
"""A manifest row, and the PNG to write to its `output_file`."""


def align_source(source: Path, output_path: Path, detector_path: Path | None, options: AlignmentOptions) -> Summary:
    """Bring an output directory up to date with a source.

    Args:
        source: A directory of photos and videos, or one such file.
        output_path: A new directory, or the output directory of an earlier run.
        detector_path: An SCRFD model. None selects one from insightface's packs, and may download it.
        options: The options of the run.

    Returns:
        The counts and failures for the whole source, including files that an earlier run finished.

    Raises:
        DArFaceError: If the source is empty, the output directory or detector is unusable, or a name clashes with
            another source. A photo or video that cannot be decoded is recorded as a failure instead.
    """
    check_output_directory(output_path, source)
    listing = list_source(source)
    if any(file.is_video for file in listing.files):
        import_av()
    detector_path = detector_path or find_default_detector()
    detector = Scrfd(detector_path)
    detector_hash = hash_file(detector_path)
    print(f"Detector: {detector_path}. Device: {detector.device}.", file=sys.stderr)
    if detector.device == "cpu" and has_nvidia_driver():
        print(UNUSED_GPU_NOTE, file=sys.stderr)

    with open_output_directory(output_path) as output:
        plan = make_plan(listing, output, options, detector_hash)
        output.discard_results(plan.stale_keys, plan.resume_points)
        aligner = _Aligner(listing.directory, output, detector, detector_hash, options)
        aligner.align_photos([file for file in plan.pending_files if not file.is_video])
        for file in plan.pending_files:
            if file.is_video:
                key = SourceKey(str(listing.directory), file.name)
                aligner.align_video(file, plan.resume_points.get(key, ResumePoint()))
        output.finish()
        return summarize_run(listing, output)


class _Aligner:
    """Processes the pending files of one source, and records their results in the output directory."""

    def __init__(
        self, directory: Path, output: OutputDirectory, detector: Scrfd, detector_hash: str, options: AlignmentOptions
    ) -> None:
        self._directory = directory
        self._output = output
        self._detector = detector
        self._detector_hash = detector_hash
        self._options = options
        # Images that the manifest does not list: those of an earlier release, or ones that the user added or edited.
        self._untracked_names: dict[str, list[str]] = defaultdict(list)
        for name in output.list_untracked_images():
            for output_key in list_output_keys(name, options.all_faces):
                self._untracked_names[output_key].append(name)

    def align_photos(self, files: list[SourceFile]) -> None:
        """Align the photos `files` in parallel."""
        if not files:
            return
        all_results = track_progress(map_in_threads(self._process_photo, files), "Aligning photos", len(files))
        for results, file in zip(all_results, files):
            pngs_by_name = {row.output_file: png for row, png in results}
            for name in self._untracked_names.get(file.output_key, []):
                self._output.back_up_image(name, pngs_by_name.get(name))
            self._output.add_results(results)

    def align_video(self, file: SourceFile, resume_point: ResumePoint) -> None:
        """Align the video `file` from `resume_point` on, with its frames in parallel."""
        for name in self._untracked_names.get(file.output_key, []):
            self._output.back_up_image(name)
        for results in self._process_video(file, resume_point):
            self._output.add_results(results)

    def _process_photo(self, file: SourceFile) -> list[Result]:
        base_row = self._make_base_row(file)
        if not is_supported(file.name):
            return [(base_row._replace(status=Status.ERROR, message="an unsupported image format"), None)]
        try:
            data = read_file(self._directory / file.name, MAX_FILE_BYTES)
            base_row = base_row._replace(content_hash=hashlib.sha256(data).hexdigest())
            faces, images, failure = align_photo(self._detector, data, self._options)
        except DetectorError:
            raise
        except DArFaceError as error:
            return [(_make_error_row(base_row, error), None)]

        rows = [_add_face_columns(base_row, face) for face in faces]
        if failure:
            rows = [base_row._replace(status=Status.NO_FACE, message=failure)]
        results: list[Result] = []
        for face_number, (row, image) in enumerate(itertools.zip_longest(rows, images), 1):
            if image is None:
                results.append((row, None))
            else:
                name = file.make_photo_output_name(face_number if self._options.all_faces else None)
                status = Status.NO_FACE if failure else Status.ALIGNED
                results.append((row._replace(output_file=name, status=status), encode_png(image)))
        return results

    def _process_video(self, file: SourceFile, resume_point: ResumePoint) -> Iterator[list[Result]]:
        """Yield the results of a video as they become final. The last row marks the video as finished."""
        base_row = self._make_base_row(file)
        written_count = resume_point.output_count
        rotated_count = 0
        try:
            base_row = base_row._replace(content_hash=hash_file(self._directory / file.name))
            with open_video(self._directory / file.name) as video:
                frames = self._note_face_size_limit(file, video.iterate_frames(resume_point.frame_index))
                frames = _report_progress(frames, file.name, video.frame_count - resume_point.frame_index)
                for batch in extract_tracks(self._detector, frames, self._options, resume_point.track_number):
                    results = [_make_frame_result(base_row, file, face) for face in batch.faces]
                    written_count += sum(face.image is not None for face in batch.faces)
                    rotated_count += sum(face.is_rotated for face in batch.faces)
                    if batch.checkpoint_frame_index is not None:
                        checkpoint = base_row._replace(status=Status.CHECKPOINT)
                        results.append((checkpoint._replace(frame_index=batch.checkpoint_frame_index), None))
                    yield results
        except DetectorError:
            raise
        except DArFaceError as error:
            yield [(_make_error_row(base_row, error), None)]
            return

        if video.damage:
            last_row = base_row._replace(status=Status.ERROR, message=f"a damaged video: {video.damage}")
        elif rotated_count > written_count:
            last_row = base_row._replace(status=Status.ERROR, message=ROTATED_VIDEO_MESSAGE)
        elif not written_count:
            last_row = base_row._replace(status=Status.NO_FACE, message=NO_FACE_MESSAGE)
        else:
            last_row = base_row._replace(status=Status.END_OF_VIDEO)
        yield [(last_row, None)]

    def _note_face_size_limit(self, file: SourceFile, frames: Iterator[Frame]) -> Iterator[Frame]:
        """Yield `frames`. If the default detection size halves them or more, first print which faces that misses."""
        for frame in itertools.islice(frames, 1):
            longer_side = max(frame.bgr.shape[:2])
            if self._options.detection_size is None and longer_side >= 2 * STANDARD_SIDE:
                min_width = MIN_DETECTED_FACE_WIDTH * longer_side // STANDARD_SIDE
                remedy = f"To find them, pass --detection-size {longer_side}."
                print(f"{file.name!r}: most faces narrower than {min_width} px are missed. {remedy}", file=sys.stderr)
            yield frame
        yield from frames

    def _make_base_row(self, file: SourceFile) -> ManifestRow:
        settings = format_settings(file, self._options, self._detector_hash)
        return ManifestRow(str(self._directory), file.name, content_hash="", settings=settings)


def _report_progress(frames: Iterator[Frame], title: str, frame_count: int) -> Iterator[Frame]:
    """Yield `frames`, and report progress. `frame_count` is not positive if the length is unknown."""
    if frame_count > 0:
        yield from track_progress(frames, title, frame_count, unit="frame ")
        return
    for frame in frames:
        if frame.frame_index % PROGRESS_FRAME_INTERVAL == 0:
            print(f"{title}: frame {frame.frame_index:,}", file=sys.stderr)
        yield frame


def _make_frame_result(base_row: ManifestRow, file: SourceFile, tracked_face: TrackedFace) -> Result:
    row = _add_face_columns(base_row, tracked_face.face)._replace(
        frame_index=tracked_face.frame_index,
        timestamp=tracked_face.timestamp,
        track=tracked_face.track,
        message=ROTATED_TRACK_MESSAGE if tracked_face.is_rotated else "",
    )
    if tracked_face.image is None:
        return row, None
    name = file.make_frame_output_name(tracked_face.track, tracked_face.frame_index)
    return row._replace(output_file=name, status=Status.ALIGNED), encode_png(tracked_face.image)


def _add_face_columns(base_row: ManifestRow, face: Face) -> ManifestRow:
    """Return the row of a detection that has no output file."""
    return base_row._replace(box=tuple(face.box.tolist()), detector_score=face.score, status=Status.SKIPPED)


def _make_error_row(base_row: ManifestRow, error: DArFaceError) -> ManifestRow:
    return base_row._replace(status=Status.ERROR, message=str(error).removeprefix(": "))
