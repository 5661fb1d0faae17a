"""One run of `darface align`: from photos and videos to a directory of aligned faces, and its summary."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Optional

from darface_plugin._utils.devices import has_nvidia_driver
from darface_plugin._utils.parallel import map_in_threads, track_progress
from darface_plugin.alignment import AlignmentOptions
from darface_plugin.alignment.detection import STANDARD_SIDE, detect_in_frame
from darface_plugin.alignment.manifest import NO_FACE_LIST, ManifestRow, Status
from darface_plugin.alignment.output import (
    BACKUP_DIRECTORY,
    MULTIPLE_FACES_LIST,
    OutputDirectory,
    ResumePoint,
    SourceKey,
    SourceRecord,
    check_output_directory,
    encode_png,
    open_output_directory,
)
from darface_plugin.alignment.photos import NO_FACE_MESSAGE, align_photo
from darface_plugin.alignment.planning import (
    Plan,
    SourceFile,
    SourceListing,
    format_settings,
    is_supported,
    list_output_keys,
    list_source,
)
from darface_plugin.alignment.scrfd import DetectorError, Face, Scrfd, find_default_detector
from darface_plugin.alignment.tracking import TrackedFace, extract_tracks
from darface_plugin.alignment.video import Frame, import_av, open_video
from darface_plugin.data.images import MAX_FILE_BYTES
from darface_plugin.data.source import hash_file, read_file
from darface_plugin.data.template import align_face
from darface_plugin.errors import DArFaceError
from darface_plugin.models.onnx.sessions import CUDA_REMEDY

ROTATED_TRACK_MESSAGE = "the face is not upright"
ROTATED_VIDEO_MESSAGE = "most faces are sideways or upside down: set the video's rotation, or re-encode it upright"
UNUSED_GPU_NOTE = f"The detector runs on the CPU, because this onnxruntime cannot use CUDA. {CUDA_REMEDY}"
PROGRESS_FRAME_INTERVAL = 1000
MIN_DETECTED_FACE_WIDTH = 16  # In the detector's input. Most narrower faces are missed.

Result = tuple[ManifestRow, Optional[bytes]]
"""A manifest row, and the PNG to write to its `output_file`."""

MAX_PRINTED_FAILURE_COUNT = 10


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
        aligner = _Aligner(listing.directory, output, detector, detector_hash, options)
        plan = Plan(listing, output, options, detector_hash, aligner.is_same_recording)
        aligner.execute_plan(plan)
        output.finish()
        if options.prune:
            output.prune()
        return summarize_run(listing, output, plan)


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

    def is_same_recording(self, file: SourceFile, record: SourceRecord) -> bool:
        """Return whether the video `file` reproduces the middle face of `record`, as it does if it has only grown."""
        if not record.outputs:
            return False
        name, output_hash = list(record.outputs.items())[len(record.outputs) // 2]
        path = self._directory / file.name
        with contextlib.suppress(DArFaceError), open_video(path, self._options.aspect_ratio) as video:
            for frame in itertools.islice(video.iterate_frames(int(re.findall(r"\d+", name)[-1])), 1):
                faces = detect_in_frame(self._detector, frame.bgr, self._options.detection_size or STANDARD_SIDE)
                pngs = [encode_png(align_face(frame.bgr, face.landmarks)) for face in faces]
                return any(hashlib.sha256(png).hexdigest() == output_hash for png in pngs)
        return False

    def execute_plan(self, plan: Plan) -> None:
        """Discard the stale results, and align the pending photos in parallel, and then each video."""
        output = self._output
        output.discard_results(plan.stale_keys, plan.resumed_keys, plan.new_keys)
        # The other images are those of an earlier release or an interrupted run, or ones that the user added or edited.
        moved_names, other_names = output.list_unlisted_images()
        other_names_by_key = defaultdict(list)
        for name in other_names:
            for output_key in list_output_keys(name, self._options.all_faces):
                other_names_by_key[output_key].append(name)

        photos = [file for file in plan.pending_files if not file.is_video]
        all_results = map_in_threads(self._process_photo, photos)
        for results, file in zip(track_progress(all_results, "Aligning photos", len(photos)), photos) if photos else []:
            for name in set(other_names_by_key[file.output_key]) - {row.output_file for row, _ in results}:
                output.back_up_image(name)
            output.add_results(results)

        last_tracks = _find_last_tracks(output, moved_names)
        for file, record in plan.pending_files.items():
            if not file.is_video:
                continue
            content_hash = plan.content_hashes.get(file.name) or hash_file(self._directory / file.name)
            base_row = self._make_base_row(file)._replace(content_hash=content_hash)
            resumed_record = output.records.get(SourceKey(*base_row[:3]))
            last_track = max(last_tracks[file.output_stem.lower()], resumed_record.track_count if resumed_record else 0)
            for name in other_names_by_key[file.output_key]:
                if int(re.findall(r"\d+", name)[-2]) > last_track:
                    output.back_up_image(name)
            resume_point = record.resume_point if record else ResumePoint()
            for results in self._process_video(file, base_row, resume_point, last_track + 1):
                output.add_results(results)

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

    def _process_video(
        self, file: SourceFile, base_row: ManifestRow, resume_point: ResumePoint, first_track: int
    ) -> Iterator[list[Result]]:
        """Yield the results of a video as they become final. The last row marks the video as finished."""
        checkpoint = base_row._replace(status=Status.CHECKPOINT)
        if resume_point.frame_index:
            yield [(checkpoint._replace(frame_index=resume_point.frame_index), None)]
        written_count = resume_point.output_count
        rotated_count = 0
        try:
            with open_video(self._directory / file.name, self._options.aspect_ratio) as video:
                frames = self._print_option_hints(file, video.iterate_frames(resume_point.frame_index))
                frames = _report_progress(frames, file.name, video.frame_count - resume_point.frame_index)
                for batch in extract_tracks(self._detector, frames, self._options, first_track):
                    results = [_make_frame_result(base_row, file, face) for face in batch.faces]
                    written_count += sum(face.image is not None for face in batch.faces)
                    rotated_count += sum(face.is_rotated for face in batch.faces)
                    if batch.checkpoint_frame_index is not None:
                        results.append((checkpoint._replace(frame_index=batch.checkpoint_frame_index), None))
                    yield results
        except DetectorError:
            raise
        except DArFaceError as error:
            yield [(_make_error_row(base_row, error), None)]
            return

        if video.failure:
            last_row = base_row._replace(status=Status.ERROR, message=video.failure)
        elif rotated_count > written_count:
            last_row = base_row._replace(status=Status.ERROR, message=ROTATED_VIDEO_MESSAGE)
        elif not written_count:
            last_row = base_row._replace(status=Status.NO_FACE, message=NO_FACE_MESSAGE)
        else:
            last_row = base_row._replace(status=Status.END_OF_VIDEO)
        yield [(last_row, None)]

    def _print_option_hints(self, file: SourceFile, frames: Iterator[Frame]) -> Iterator[Frame]:
        """Yield `frames`. First name the options that frames of their size probably need."""
        for frame in itertools.islice(frames, 1):
            height, width = frame.bgr.shape[:2]
            if self._options.aspect_ratio is None and 0.85 < width / height < 0.92:  # Half of 16:9, as in 960 x 1080.
                remedy = "If its faces look narrow, pass --aspect-ratio 16:9."
                print(f"{file.name!r} has frames of {width} x {height}. {remedy}", file=sys.stderr)
            longer_side = max(height, width)
            if self._options.detection_size is None and longer_side >= 2 * STANDARD_SIDE:
                min_width = MIN_DETECTED_FACE_WIDTH * longer_side // STANDARD_SIDE
                remedy = f"To find them, pass --detection-size {longer_side}."
                print(f"{file.name!r}: most faces narrower than {min_width} px are missed. {remedy}", file=sys.stderr)
            yield frame
        yield from frames

    def _make_base_row(self, file: SourceFile) -> ManifestRow:
        settings = format_settings(file, self._options, self._detector_hash)
        return ManifestRow(str(self._directory), file.name, content_hash="", settings=settings)


def _find_last_tracks(output: OutputDirectory, moved_names: list[str]) -> dict[str, int]:
    """Return the highest track number in use, by the lower-case directory of a video. It is 0 for a new one."""
    last_tracks: dict[str, int] = defaultdict(int)
    for name in moved_names + [name for name, _ in output.list_outputs()]:
        if match := re.fullmatch(r"(.+)/track_(\d+)/[^/]+", name.lower()):
            last_tracks[match[1]] = max(last_tracks[match[1]], int(match[2]))
    return last_tracks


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


class Summary(NamedTuple):
    """The outcome for one source.

    Attributes:
        output_count: The number of images in the output directory that come from the source.
        lines: The report for the user.
    """

    output_count: int
    lines: list[str]


def summarize_run(listing: SourceListing, output: OutputDirectory, plan: Plan) -> Summary:
    """Describe the state of `output` for the source `listing`, after `plan` was executed."""
    kept_records = {key: output.records[key] for key in plan.kept_keys}
    records = {
        key.name: record
        for key, record in output.records.items()
        if key.directory == str(listing.directory) and key not in kept_records
    }
    photo_records = [records[file.name] for file in listing.files if not file.is_video]
    video_records = [records[file.name] for file in listing.files if file.is_video]

    # Videos come first, so that many failed photos do not hide a damaged video.
    ordered_records = video_records + photo_records
    failures = [record.failure for record in ordered_records if record.failure]
    lines = [f"{row.source_file!r}: {row.message}" for row in failures[:MAX_PRINTED_FAILURE_COUNT]]
    if failures:
        lines.append(f"Files with no face or with an error: {len(failures):,}. See {output.path / NO_FACE_LIST}.")
    if listing.ignored_names:
        count = len(listing.ignored_names)
        lines.append(f"Ignored files of other types: {count:,}, such as {listing.ignored_names[0]!r}.")
    if plan.outdated_files:
        lines.append(
            "Files that keep their earlier options and output names, because you corrected their faces: "
            f"{len(plan.outdated_files):,}, such as {plan.outdated_files[0].name!r}. A new OUT has no corrections."
        )
    kept_names = [name for record in kept_records.values() for name in record.outputs]
    if kept_count := sum((output.path / name).exists() for name in kept_names):
        lines.append(f"Faces that were kept although their file is gone: {kept_count:,}. --prune deletes them.")
    lines += _describe_other_images(output)
    if photo_records:
        lines += _describe_photos(photo_records, output)
    if video_records:
        lines.append(_describe_videos(video_records))
    return Summary(kept_count + sum(len(record.outputs) for record in ordered_records), lines)


def _describe_photos(records: list[SourceRecord], output: OutputDirectory) -> list[str]:
    lines = []
    aligned_records = [record for record in records if not record.failure]
    crop_count = sum(len(record.outputs) for record in records if record.failure)
    if crop_count:
        lines.append(f"Photos with no face that are kept as centre crops: {crop_count:,}.")
    multiple_count = sum(record.face_count > len(record.outputs) for record in aligned_records)
    if multiple_count:
        lines.append(
            f"Photos with several faces: {multiple_count:,}. Only the largest was aligned. "
            f"See {output.path / MULTIPLE_FACES_LIST}, or pass --all-faces."
        )
    face_count = sum(len(record.outputs) for record in aligned_records)
    lines.append(f"Aligned {face_count:,} faces from {len(aligned_records):,} of {len(records):,} photos.")
    return lines


def _describe_videos(records: list[SourceRecord]) -> str:
    face_count = sum(record.face_count for record in records)
    written_count = sum(len(record.outputs) for record in records)
    track_count = sum(len({Path(name).parent for name in record.outputs}) for record in records)
    video_count = sum(bool(record.outputs) for record in records)
    return (
        f"Found {face_count:,} faces in {video_count:,} of {len(records):,} videos, "
        f"and kept {written_count:,} of them in {track_count:,} tracks."
    )


def _describe_other_images(output: OutputDirectory) -> list[str]:
    """Name the images that a fresh run would not produce, and that were kept because deleting them could lose data."""
    lines = []
    if output.pruned_count:
        lines.append(f"Images that --prune deleted: {output.pruned_count:,}.")
    if output.backup_paths:
        backup_directory = output.path / BACKUP_DIRECTORY
        lines.append(f"Images moved to {backup_directory}: {len(output.backup_paths):,}. --prune deletes them.")
    if corrected_count := sum(not (output.path / name).exists() for name, _ in output.list_outputs()):
        lines.append(f"Faces that you deleted or moved, and that were not written again: {corrected_count:,}.")
    if untracked_names := output.list_unlisted_images()[1]:
        lines.append(
            f"Images in {output.path} that are not in the manifest: {len(untracked_names):,}, such as "
            f"{untracked_names[0]!r}. Delete them if they are obsolete."
        )
    for directory in sorted({key.directory for key in output.records}):
        if not Path(directory).exists():
            lines.append(f"The faces of {directory!r} were kept, although that source no longer exists.")
    return lines
