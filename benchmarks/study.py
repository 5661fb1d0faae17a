"""The accuracy study of docs/results.md, with the demo's network and schedule.

    python benchmarks/study.py TRAIN EVAL STREET OUT [--rows off paper "darface search=False" ...] [--jobs N]

TRAIN has one subdirectory per identity. EVAL has other identities, in clean/, misaligned/ and surveillance/. STREET
has real camera faces, in gallery/ and probes/. A row is a recipe, followed by any of its settings and by `steps=N`,
`sample_rate=R` or `label_noise=P`, the fraction of training labels that are replaced at random. Each finished run is
stored in OUT and is not repeated.
"""

import argparse
import functools
import json
import multiprocessing
from pathlib import Path

import cv2
import numpy as np
import torch

from darface_plugin import DArFaceConfig
from darface_plugin._utils import distributed
from darface_plugin._utils.files import write_json
from darface_plugin._utils.overrides import parse_plugin_overrides
from darface_plugin.data import ImageFolder
from darface_plugin.data.images import read_face
from darface_plugin.data.template import TEMPLATE, align_face
from darface_plugin.evaluation.embedding import embed_images, make_downsampling_loader, module_embedder
from darface_plugin.evaluation.folder import FaceSet
from darface_plugin.evaluation.gallery import GallerySet, evaluate_gallery
from darface_plugin.evaluation.scores import normalize_rows
from darface_plugin.training.demo import classifier, data

LOW_QUALITY_CONDITIONS = ("16px", "misaligned", "surveillance")
MISALIGNMENT_COUNT = 4
TRACE_INTERVAL = 50
COLUMNS = ("clean", *LOW_QUALITY_CONDITIONS, "score", "jpeg", "occluded", "worst", "street", "street, all", "strength")


@functools.cache
def load_conditions(test_directory):
    """Return the labels of the test images, and the images under each condition."""
    faces = FaceSet.from_folder(test_directory)
    generator = np.random.default_rng(0)
    loaders = {**faces.conditions, "16px": make_downsampling_loader(faces.conditions["clean"], 16)}
    images = {name: np.stack([load(index) for index in range(len(faces))]) for name, load in loaders.items()}
    images["jpeg"] = np.stack([compress_jpeg(image, quality=5) for image in images["clean"]])
    images["occluded"] = images["clean"].copy()
    for image in images["occluded"]:
        top, left = generator.integers(14, 63, 2)
        image[top : top + 36, left : left + 36] = 128
    for index in range(MISALIGNMENT_COUNT):
        images[index] = np.stack([align_face(image, generator.normal(TEMPLATE, 5)) for image in images["clean"]])
    return faces.labels, images


def compress_jpeg(image, quality):
    _, encoded = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
    return cv2.imdecode(encoded, cv2.IMREAD_COLOR)[..., ::-1]


def compute_ranked_hits(probes, gallery, labels):
    """For each probe, return whether each other image has its identity, in order of decreasing similarity."""
    scores = normalize_rows(probes) @ normalize_rows(gallery).T
    np.fill_diagonal(scores, -np.inf)
    ranking = np.argsort(-scores, axis=1)[:, :-1]
    return labels[ranking] == labels[:, None]


def compute_embeddings(embed, images):
    return embed_images(embed, images.__getitem__, len(images), title="study").vectors


def measure_simulated(embed, test_directory):
    labels, images = load_conditions(test_directory)
    embeddings = {name: compute_embeddings(embed, batch) for name, batch in images.items()}
    hits = {name: compute_ranked_hits(probes, embeddings["clean"], labels)[:, 0] for name, probes in embeddings.items()}
    hits["worst"] = np.all([hits.pop(index) for index in range(MISALIGNMENT_COUNT)], axis=0)
    figures = {name: 100 * is_hit.mean() for name, is_hit in hits.items()}
    figures["score"] = np.mean([figures[name] for name in LOW_QUALITY_CONDITIONS])
    return figures


def measure_street(embed, street_directory):
    gallery_set = GallerySet.from_folders(street_directory / "gallery", street_directory / "probes")
    report = evaluate_gallery(embed, gallery_set, model="")
    gallery_map = next(row["value"] for row in report.rows if row["metric"] == "mAP")

    images = []
    identities = []
    for role in ("gallery", "probes"):
        source = ImageFolder(street_directory / role)
        for index in range(len(source)):
            image, label = read_face(source, index)
            images.append(image)
            identities.append(source.classes[label])
    embeddings = compute_embeddings(embed, images)
    hits = compute_ranked_hits(embeddings, embeddings, np.array(identities))
    hits = hits[hits.any(1)]
    precisions = hits.cumsum(1) / np.arange(1, hits.shape[1] + 1)
    average_precisions = (hits * precisions).sum(1) / hits.sum(1)
    return {"street": gallery_map, "street, all": 100 * average_precisions.mean()}


def corrupt_labels(faces, fraction):
    generator = torch.Generator().manual_seed(0)
    is_replaced = torch.rand(len(faces.labels), generator=generator) < fraction
    random_labels = torch.randint(int(faces.labels.max()) + 1, faces.labels.shape, generator=generator)
    return faces._replace(labels=torch.where(is_replaced, random_labels, faces.labels))


def run_job(args, job):
    row, seed = job
    path = args.out / f"{row} seed={seed}.json"
    if path.exists():
        return json.loads(path.read_text())
    torch.set_num_threads(args.threads)
    recipe, *items = row.split()
    settings = parse_plugin_overrides(items)
    faces = corrupt_labels(data.read_training_set(args.train), settings.pop("label_noise", 0))
    step_count = settings.pop("steps", 3000)
    sample_rate = settings.pop("sample_rate", 1.0)
    trace = []

    def record_metrics(darface):
        if darface.step % TRACE_INTERVAL == 0 or darface.step == step_count:
            trace.append({"step": darface.step, **darface.metrics})
            write_json(trace, path.with_suffix(".trace"))

    device = distributed.get_device()
    network, _ = classifier.train_classifier(
        faces,
        DArFaceConfig(recipe, **settings),
        steps=step_count,
        batch_size=128,
        seed=seed,
        device=device,
        title=path.stem,
        sample_rate=sample_rate,
        on_step=record_metrics,
    )
    embed = module_embedder(network, device)
    figures = {**measure_simulated(embed, args.eval), **measure_street(embed, args.street)}
    figures["strength"] = 100 * trace[-1].get("strength", np.nan)
    write_json(figures, path)
    return figures


def format_cell(values):
    spread = f" ± {np.std(values, ddof=1):.1f}" if len(values) > 1 else ""
    return f"{np.mean(values):.1f}{spread}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("train", "eval", "street", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rows", nargs="+", metavar="ROW", default=["off", "paper", "darface"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--jobs", type=int, default=1, help="concurrent runs")
    parser.add_argument("--threads", type=int, default=1, help="threads per run")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    print(f"| | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|", flush=True)
    jobs = [(row, seed) for row in args.rows for seed in args.seeds]
    with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
        results = pool.imap(functools.partial(run_job, args), jobs)
        for row in args.rows:
            runs = [next(results) for _ in args.seeds]
            cells = [format_cell([run[column] for run in runs]) for column in COLUMNS]
            print(f"| {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
