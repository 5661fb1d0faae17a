"""The FPIR that `darface eval --gallery` states for its lookup threshold, against the FPIR on held-out identities.

    python benchmarks/lookup_threshold.py MODEL GALLERY PROBES [--fpir RATE]

Each trial enrols a random sample of the identities, and sets the threshold from their probes alone. The probes of all
other identities then give the actual FPIR. Both rates are means over the trials.
"""

import argparse

import numpy as np

from darface_plugin.evaluation.embedding import embed_images
from darface_plugin.evaluation.gallery import GallerySet
from darface_plugin.evaluation.lookup import score_gallery
from darface_plugin.evaluation.report import Subject
from darface_plugin.evaluation.scores import normalize_rows
from darface_plugin.models import load_model

GALLERY_SIZES = (2, 3, 5, 20, 50, 100)
TRIAL_COUNT = 200


def print_fpirs(probes, gallery, probe_labels, gallery_labels, **options):
    identities = np.intersect1d(probe_labels, gallery_labels)
    scores = normalize_rows(probes) @ normalize_rows(gallery).T
    rng = np.random.default_rng(0)
    for gallery_size in (size for size in GALLERY_SIZES if size < len(identities)):
        rates = []
        for _ in range(TRIAL_COUNT):
            enrolled = rng.choice(identities, gallery_size, replace=False)
            is_mated = np.isin(probe_labels, enrolled)
            is_enrolled = np.isin(gallery_labels, enrolled)
            inputs = probes[is_mated], gallery[is_enrolled], probe_labels[is_mated], gallery_labels[is_enrolled]
            threshold = score_gallery(Subject("", "gallery", ""), *inputs, intervals=False, **options).threshold
            held_out_scores = scores[~is_mated][:, is_enrolled].max(1)
            rates.append((threshold.fpir, np.mean(held_out_scores >= threshold.cosine)))
        stated_fpir, actual_fpir = np.mean(rates, axis=0)
        print(f"{gallery_size} identities: stated {stated_fpir:.1%}, actual {actual_fpir:.1%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("gallery")
    parser.add_argument("probes")
    parser.add_argument("--fpir", type=float, default=0.01, help="the target FPIR, as a fraction")
    arguments = parser.parse_args()
    model = load_model(arguments.model)
    faces = GallerySet.from_folders(arguments.gallery, arguments.probes)
    probes = embed_images(model, faces.probes, len(faces.probe_labels), title="probes").vectors
    print_fpirs(probes, faces.embed_gallery(model), faces.probe_labels, faces.gallery_labels, fpir=arguments.fpir)


if __name__ == "__main__":
    main()
