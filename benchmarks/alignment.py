"""`darface align` against the scripts that an insightface user would write.

    python benchmarks/alignment.py PACK [--video FILE] [--crops DIRECTORY] [--portraits DIRECTORY] [--tracks DIRECTORY]
    python benchmarks/alignment.py PACK --manifest-hours 3

PACK is a directory with insightface's det_*.onnx and w600k_*.onnx. Each time is that of a whole process. Linux only.
"""

import argparse
import hashlib
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from darface_plugin.alignment.manifest import HEADER, MANIFEST_NAME, ManifestRow, Status, encode_rows, read_manifest
from darface_plugin.alignment.scrfd import compute_iou
from darface_plugin.data import list_images
from darface_plugin.data.source import sample_indices
from darface_plugin.models.onnx.sessions import open_session

BASELINE_SETUP = """
import sys, cv2, pathlib
from insightface.app import FaceAnalysis
from insightface.utils.face_align import norm_crop
root, source, out = map(pathlib.Path, sys.argv[1:])
app = FaceAnalysis("pack", str(root), allowed_modules=["detection"], providers=["CPUExecutionProvider"])
app.prepare(-1)
out.mkdir()
"""
BASELINE_PHOTO_LOOP = """
for path in sorted(source.iterdir()):
    image = cv2.imread(str(path))
    if faces := app.get(image):
        face = max(faces, key=lambda face: (face.bbox[2:] - face.bbox[:2]).prod())
        cv2.imwrite(str(out / f"{path.stem}.png"), norm_crop(image, face.kps))
"""
BASELINE_VIDEO_LOOP = """
capture = cv2.VideoCapture(str(source))
with open(out / "boxes.txt", "w") as file:
    for frame_index in range(sys.maxsize):
        has_frame, frame = capture.read()
        if not has_frame:
            break
        for face in app.get(frame):
            print(frame_index, *face.bbox, file=file)
"""
READ_TRACKS = "import sys, darface_plugin.evaluation.track_set as module; module.TrackSet.from_folder(sys.argv[1])"
MIN_CLEAR_FACE_SCORE = 0.7
MIN_PART_FACE_COUNT = 2


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float


def measure_process(*command):
    """Run `command`, and return its cost. Finding no face is not an error."""
    start_time = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        output = process.stdout.read().decode()
        _, exit_status, usage = os.wait4(process.pid, 0)
    assert exit_status == 0 or "with faces, received none" in output, output
    return Cost(time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000)


def run_both(root, source, baseline_loop, options=()):
    """Align `source` into `root/plugin` and `root/baseline`, and return a description of the costs."""
    for name in ("plugin", "baseline"):
        shutil.rmtree(root / name, ignore_errors=True)
    detector_path = root / "models" / "pack" / "det.onnx"
    baseline = measure_process(sys.executable, "-c", BASELINE_SETUP + baseline_loop, root, source, root / "baseline")
    command = [sys.executable, "-m", "darface_plugin", "align", source, root / "plugin", "--detector", detector_path]
    cost = measure_process(*command, *options)
    speed_up = f"{baseline.seconds / cost.seconds:.1f}x as fast ({baseline.cpu_seconds / cost.cpu_seconds:.1f}x by CPU)"
    return f"{cost.seconds:.1f} s, {speed_up}, {cost.peak_megabytes:.0f} MB peak"


def embed_face(session, path):
    batch = cv2.dnn.blobFromImage(cv2.imread(str(path)), 1 / 127.5, mean=(127.5,) * 3, swapRB=True)
    return normalize_vector(session.run(None, {session.get_inputs()[0].name: batch})[0][0])


def normalize_vector(vector):
    return vector / np.linalg.norm(vector)


def make_large_photo(crop, seed, has_face=True):
    """Return 12 megapixels of smooth colours and noise, with `crop` at 200 to 1,400 px."""
    rng = np.random.default_rng(seed)
    image = cv2.resize(rng.integers(60, 200, (9, 12, 3), np.uint8), (4000, 3000), interpolation=cv2.INTER_CUBIC)
    side = rng.integers(200, 1400)
    top, left = rng.integers(100, 1500, 2)
    if has_face:
        image[top : top + side, left : left + side] = cv2.resize(crop, (side, side))
    return cv2.add(image, rng.integers(0, 8, image.shape, np.uint8))


def shrink_crop(crop, seed, side):
    return cv2.resize(crop, (side, side), interpolation=cv2.INTER_AREA)


def compare_photos(root, session, title, paths, count, transform, extension, options=()):
    """Compare speed, recall and embeddings on `count` of the images `paths`, after `transform(image, seed)`."""
    source = Path(tempfile.mkdtemp(dir=root))
    indices = sample_indices(len(paths), count)
    for index in indices:
        cv2.imwrite(str(source / f"{index}{extension}"), transform(cv2.imread(str(paths[index])), index))
    costs = run_both(root, source, BASELINE_PHOTO_LOOP, options)
    names = {path.name for path in list_images(root / "plugin")}
    baseline_names = {path.name for path in list_images(root / "baseline")}
    cosines = []
    for name in sorted(names & baseline_names):
        cosines.append(embed_face(session, root / "plugin" / name) @ embed_face(session, root / "baseline" / name))
    recall = f"Found {len(names)} against {len(baseline_names)}."
    print(f"{len(indices)} {title}: {costs}. {recall} Mean cosine {np.mean(cosines or [np.nan]):.3f}.", flush=True)


def compare_video(root, video_path):
    """Compare speed, and count the baseline's detections that `darface align` has too."""
    costs = run_both(root, video_path, BASELINE_VIDEO_LOOP)
    boxes_by_frame = defaultdict(list)
    for row in read_manifest(root / "plugin"):
        if row.box:
            boxes_by_frame[row.frame_index].append(row.box)
    face_count = sum(len(boxes) for boxes in boxes_by_frame.values())
    baseline_faces = np.loadtxt(root / "baseline" / "boxes.txt", ndmin=2)
    shared_count = sum((compute_iou(face[1:], boxes_by_frame[int(face[0])]) > 0.5).any() for face in baseline_faces)
    recall = f"Found {face_count:,} faces, including {shared_count:,} of the baseline's {len(baseline_faces):,}."
    print(f"{video_path.name}: {costs}. {recall}", flush=True)


def check_track_purity(session, tracks_directory):
    """Look for a change of identity within each track, in the embeddings of its clear faces.

    A track is cut at each position, and the mean embeddings of the two parts are compared. For reference, the same is
    done for two tracks that share a frame, and so normally show different identities, joined as if they were one track.
    """
    embeddings = defaultdict(list)
    frame_indices = defaultdict(set)
    face_rows = [row for row in read_manifest(tracks_directory) if row.track]
    for row in sorted(face_rows, key=lambda row: row.frame_index):
        key = (row.source_file, row.track)
        frame_indices[key].add((row.source_file, row.frame_index))
        if row.output_file and row.detector_score >= MIN_CLEAR_FACE_SCORE:
            embeddings[key].append(embed_face(session, tracks_directory / row.output_file))
    keys = [key for key in embeddings if len(embeddings[key]) >= 2 * MIN_PART_FACE_COUNT]
    cosines = {key: compute_lowest_split_cosine(embeddings[key]) for key in keys}
    merged_cosines = []
    for first, second in itertools.combinations(keys, 2):
        if frame_indices[first] & frame_indices[second]:
            merged_cosines.append(compute_lowest_split_cosine(embeddings[first] + embeddings[second]))
    lowest_key = min(cosines, key=cosines.get)
    print(f"{len(keys)} of {len(frame_indices)} tracks checked. Lowest cosine {cosines[lowest_key]:.2f}: {lowest_key}.")
    percentiles = np.percentile(merged_cosines, [50, 95, 100]).round(2)
    print(f"{len(merged_cosines)} merged pairs. Median, 95th percentile and maximum cosine: {percentiles}.")


def compute_lowest_split_cosine(embeddings):
    cosines = []
    for index in range(MIN_PART_FACE_COUNT, len(embeddings) - MIN_PART_FACE_COUNT + 1):
        cosines.append(normalize_vector(sum(embeddings[:index])) @ normalize_vector(sum(embeddings[index:])))
    return min(cosines)


def write_long_manifest(directory, hours):
    """Write the output for a video of 25 fps with three faces in each frame, in tracks of 4 s with 20 written faces.

    The images are empty files, because reading the tracks does not decode them.
    """
    directory.mkdir()
    video_row = ManifestRow("/recordings", "cam1.mp4", "a1" * 32, box=(10, 10, 50, 60), detector_score=0.8)
    video_row = video_row._replace(settings="version=2 detector=5e4447f50245 size=auto frames_per_track=20")
    with (directory / MANIFEST_NAME).open("wb") as file:
        file.write(HEADER)
        for track_index in range(round(hours * 3600 / 4) * 3):
            track_name = f"cam1/track_{track_index + 1:04}"
            (directory / track_name).mkdir(parents=True)
            for frame_index in range(track_index // 3 * 100, track_index // 3 * 100 + 100):
                row = video_row._replace(frame_index=frame_index, timestamp=frame_index / 25, track=track_index + 1)
                if frame_index % 5:
                    row = row._replace(status=Status.SKIPPED)
                else:
                    name = f"{track_name}/frame_{frame_index:06}.png"
                    row = row._replace(output_file=name, output_hash=hashlib.sha256().hexdigest())
                    (directory / name).touch()
                file.write(encode_rows([row]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pack", type=Path)
    parser.add_argument("--video", type=Path, help="a video with faces")
    parser.add_argument("--crops", type=Path, help="unaligned, tight crops of faces")
    parser.add_argument("--portraits", type=Path, help="sharp, frontal crops, from which large photos are made")
    parser.add_argument("--tracks", type=Path, help="an output directory of `darface align`, to check track purity")
    parser.add_argument("--count", type=int, default=300, help="the number of crops; a tenth as many large photos")
    parser.add_argument("--manifest-hours", type=float, help="measure the memory for the tracks of so much video")
    arguments = parser.parse_args()
    session = open_session(min(arguments.pack.glob("w600k_*.onnx")))
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        (root / "models" / "pack").mkdir(parents=True)
        shutil.copy(min(arguments.pack.glob("det_*.onnx")), root / "models" / "pack" / "det.onnx")
        if arguments.manifest_hours:
            write_long_manifest(root / "tracks", arguments.manifest_hours)
            cost = measure_process(sys.executable, "-c", READ_TRACKS, root / "tracks")
            print(f"Reading the tracks: {cost.peak_megabytes:.0f} MB peak, {cost.cpu_seconds:.0f} s of CPU time.")
        if arguments.video:
            compare_video(root, arguments.video)
        if arguments.crops:
            compare = partial(compare_photos, root, session, paths=list_images(arguments.crops), count=arguments.count)
            compare("crops", transform=lambda crop, seed: crop, extension=".jpg")
            for side in (16, 12):
                compare(f"crops of {side} px", transform=partial(shrink_crop, side=side), extension=".png")
        if arguments.portraits:
            paths = list_images(arguments.portraits)
            count = max(2, arguments.count // 10)
            compare = partial(compare_photos, root, session, paths=paths, count=count, extension=".jpg")
            compare("large photos", transform=make_large_photo)
            compare = partial(compare, transform=partial(make_large_photo, has_face=False))
            compare("large photos with no face")
            compare("of those, at insightface's detection size", options=["--detection-size", 640])
    if arguments.tracks:
        check_track_purity(session, arguments.tracks)


if __name__ == "__main__":
    main()
