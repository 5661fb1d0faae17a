"""Small synthetic benchmarks on disk, a model with a closed-form embedding, and brute-force reference metrics."""

import pickle

import cv2
import numpy as np
import scipy.io
from torch.nn import functional

from darface_plugin.alignment.manifest import HEADER, MANIFEST_NAME, ManifestRow, Status, encode_rows
from darface_plugin.data.images import write_image
from darface_plugin.data.source import hash_file
from darface_plugin.data.template import TEMPLATE

FRAME_RATE = 10


def draw_faces(people=8, images_per_identity=4, seed=0):
    """Return labels, and smooth images that `embed_cell_means` matches to their identity about half the time."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(people), images_per_identity)
    identity_cells = 18 * rng.normal(size=(people, 7, 7, 3))
    cells = 128 + identity_cells[labels] + 36 * rng.normal(size=(len(labels), 7, 7, 3))
    return labels, np.stack([cv2.resize(cell.clip(0, 255).astype(np.uint8), (112, 112)) for cell in cells])


def embed_cell_means(images):
    """Return the means of 16-pixel cells in the left part of each image, so that the mirror changes the result."""
    return functional.avg_pool2d(images[..., :80], 16).flatten(1)


def compute_reference_vectors(images):
    """Return `embed_cell_means` of each image plus that of its mirror, in NumPy and float64."""
    pixels = np.asarray(images) / 127.5 - 1
    summed = pixels[:, :, :80] + pixels[:, :, ::-1][:, :, :80]
    return summed.reshape(-1, 7, 16, 5, 16, 3).mean((2, 4)).transpose(0, 3, 1, 2).reshape(len(summed), -1)


def compute_cosines(left, right):
    left = np.asarray(left, float)
    right = np.asarray(right, float)
    return left @ right.T / np.outer(np.linalg.norm(left, axis=1), np.linalg.norm(right, axis=1))


def sort_hits(scores, is_genuine):
    """For each probe with a mate, return whether each gallery entry is a mate, in descending order of score."""
    return [hits[np.argsort(-probe_scores)] for probe_scores, hits in zip(scores, is_genuine) if hits.any()]


def compute_rank_percent(scores, is_genuine, rank):
    return 100 * np.mean([hits[:rank].any() for hits in sort_hits(scores, is_genuine)])


def compute_trapezoid_precision(hits):
    precisions = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    previous_precisions = np.concatenate([[1], precisions[:-1]])
    return ((previous_precisions + precisions) / 2)[hits].mean()


def compute_tar_percent(genuine_scores, impostor_scores, far):
    thresholds = [score for score in [*genuine_scores, np.inf] if np.mean(impostor_scores >= score) <= far]
    return 100 * np.mean(genuine_scores >= min(thresholds))


def get_figures(report):
    """Return the values of a report by condition and metric."""
    return {(row["condition"], row["metric"]): row["value"] for row in report.rows}


def write_identities(root, labels, images, extension="png"):
    for index, (label, image) in enumerate(zip(labels, images)):
        write_image(root / f"person {label:03}" / f"{index:04}.{extension}", image)
    return root


def write_pairs(path, labels, images, pair_count=60):
    """Write a pair file in which every other pair is genuine, and return the two image indices of each pair."""
    rng = np.random.default_rng(0)
    is_genuine = [index % 2 == 0 for index in range(pair_count)]
    image_indices = []
    for is_genuine_pair, first in zip(is_genuine, rng.integers(len(labels), size=pair_count)):
        candidates = np.flatnonzero((labels == labels[first]) == is_genuine_pair)
        image_indices.append((first, rng.choice(candidates[candidates != first])))
    encoded_images = [cv2.imencode(".png", image[..., ::-1])[1].tobytes() for image in images]
    path.write_bytes(pickle.dumps(([encoded_images[index] for index in np.ravel(image_indices)], is_genuine)))
    return np.array(image_indices)


def write_tracks(root, labels, images, start_frames, widths, video_name="cam1", content_hash="a1"):
    """Append a video to an output directory of `darface align`, and return each face's frame index.

    Each label is one track. It starts at `start_frames[label]`, and has one written face in every third frame.
    """
    frame_indices = np.asarray(start_frames)[labels] + 3 * (np.arange(len(labels)) - np.searchsorted(labels, labels))
    rows = []
    for label, image, frame_index, width in zip(labels.tolist(), images, frame_indices.tolist(), widths):
        output_file = f"{video_name}/track_{label + 1:04}/frame_{frame_index:06}.png"
        write_image(root / output_file, image, sync=False)
        face = ManifestRow("/videos", f"{video_name}.mp4", content_hash, track=label + 1, box=(5, 5, 5 + width, 99))
        rows.append(face._replace(frame_index=frame_index, timestamp=frame_index / FRAME_RATE, output_file=output_file))
        rows[-1] = rows[-1]._replace(output_hash=hash_file(root / output_file))
        for skipped in (frame_index + 1, frame_index + 2):
            rows.append(face._replace(frame_index=skipped, timestamp=skipped / FRAME_RATE, status=Status.SKIPPED))
    manifest = root / MANIFEST_NAME
    manifest.write_bytes((manifest.read_bytes() if manifest.exists() else HEADER) + encode_rows(rows))
    return frame_indices


def write_protocol(path, kind, names, ids):
    name_cells = np.array(names, object)[:, None]
    scipy.io.savemat(path, {f"{kind}_set": name_cells, f"{kind}_ids": np.array(ids)[:, None]}, do_compression=True)


def write_tinyface(root, labels, images, aligned_images=None):
    """Write TinyFace's layout, and return the indices of the probes, matches and distractors (the last two labels)."""
    indices = np.arange(len(labels))
    is_enrolled = labels < labels.max() - 1
    probes = indices[is_enrolled & (indices % 2 == 0)]
    matches = indices[is_enrolled & (indices % 2 == 1)]
    distractors = indices[~is_enrolled]
    official_directory = root / "tinyface" / "Testing_Set"
    for name, subset in {"Probe": probes, "Gallery_Match": matches, "Gallery_Distractor": distractors}.items():
        for index in subset:
            stem = f"{labels[index]}_{index}"
            write_image(official_directory / name / f"{stem}.bmp", images[index])
            if aligned_images is not None:
                write_image(root / "aligned_pad_0.1_pad_high" / name / f"{stem}.png", aligned_images[index])
    for prefix, kind, subset in (("probe", "probe", probes), ("gallery_match", "gallery", matches)):
        names = [f"{labels[index]}_{index}.jpg" for index in subset]
        ids = labels[subset].astype(np.uint16) + 1
        write_protocol(official_directory / f"{prefix}_img_ID_pairs.mat", kind, names, ids)
    return probes, matches, distractors


def write_ijb(root, labels, images, name="ijbc", distortion=0.0):
    """Write IJB's layout, and return each image's template id, media id and detector score.

    The first image of an identity is a gallery template, and the others form probe templates of up to three images.
    Each face is translated by whole pixels into a larger crop. `distortion` also rotates and scales it.
    """
    rng = np.random.default_rng(0)
    index_in_identity = np.arange(len(labels)) - np.searchsorted(labels, labels)
    is_gallery = index_in_identity == 0
    templates = 7 + 100 * labels + (index_in_identity + 2) // 3
    media = (index_in_identity + 1) // 2
    scores = rng.uniform(0.1, 1, len(labels)).round(3)
    lines = {"face_tid_mid.txt": [], "name_5pts_score.txt": [], "template_pair_label.txt": []}
    for index, image in enumerate(images):
        file_name = f"{index + 1}.png"
        matrix = cv2.getRotationMatrix2D((56, 56), 20 * distortion * rng.normal(), 1 + 0.2 * distortion * rng.random())
        matrix[:, 2] += rng.integers(10, 40, 2)
        write_image(root / "loose_crop" / file_name, cv2.warpAffine(image, matrix, (160, 170)))
        landmarks = TEMPLATE @ matrix[:, :2].T + matrix[:, 2] + distortion * rng.normal(size=(5, 2))
        coordinates = " ".join(f"{coordinate:.4f}" for coordinate in landmarks.flat)
        lines["face_tid_mid.txt"].append(f"{file_name} {templates[index]} {media[index]}")
        lines["name_5pts_score.txt"].append(f"{file_name} {coordinates} {scores[index]}")

    for gallery_template in templates[is_gallery]:
        for probe_template in np.unique(templates[~is_gallery]):
            is_genuine = gallery_template // 100 == probe_template // 100
            lines["template_pair_label.txt"].append(f"{gallery_template} {probe_template} {int(is_genuine)}")
    letter = "G" if name == "ijbc" else "S"
    for subset_name, is_member in {
        f"gallery_{letter}1": is_gallery & (labels % 2 == 0),
        f"gallery_{letter}2": is_gallery & (labels % 2 == 1),
        "probe_mixed": ~is_gallery,
    }.items():
        rows = [f"{templates[index]},{labels[index] + 50},img/{index}.jpg" for index in np.flatnonzero(is_member)]
        lines[f"1N_{subset_name}.csv"] = ["TEMPLATE_ID,SUBJECT_ID,FILENAME", *rows]
    (root / "meta").mkdir()
    for file_name, file_lines in lines.items():
        (root / "meta" / f"{name}_{file_name}").write_text("\n".join(file_lines) + "\n")
    return templates, media, scores
