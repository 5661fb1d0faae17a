"""Enrol a gallery, pool the frames of one person, and match them, with insightface's FaceAnalysis.

    python examples/enrol_and_match.py badges/ frames/ --pack robust --threshold 0.31

badges/ has one photo per identity, named after it. frames/ has camera images of one person. Take --threshold from the
`lookup_tpir` row of `darface eval MODEL --gallery ... --probes ... --fuse`, which embeds and pools in the same way.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
from insightface.app import FaceAnalysis
from insightface.utils.face_align import norm_crop

IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp", ".webp")


def list_images(directory):
    return sorted(path for path in directory.glob("[!.]*") if path.suffix.lower() in IMAGE_EXTENSIONS)


def embed_largest_face(app, path):
    """Return the raw embedding of the largest face plus that of its mirror, or None if there is no face."""
    image = cv2.imread(str(path))
    if image is None:
        raise ValueError(f"{path} cannot be decoded.")
    boxes, landmarks = app.det_model.detect(image)
    if len(boxes) == 0:
        print(f"No face in {path}")
        return None
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    face = norm_crop(image, landmarks[areas.argmax()])
    return app.models["recognition"].get_feat([face, cv2.flip(face, 1)]).sum(axis=0)


def enrol_gallery(app, directory):
    """Return a list of (identity, unit embedding), with one entry per photo that has a face."""
    gallery = []
    for path in list_images(directory):
        embedding = embed_largest_face(app, path)
        if embedding is not None:
            gallery.append((path.stem, embedding / np.linalg.norm(embedding)))
    if not gallery:
        raise ValueError(f"No image in {directory} has a face.")
    return gallery


def pool_frames(app, directory):
    """Return one unit embedding for all frames. Summing raw embeddings gives low-quality frames less weight."""
    embeddings = [embed_largest_face(app, path) for path in list_images(directory)]
    embeddings = [embedding for embedding in embeddings if embedding is not None]
    if not embeddings:
        raise ValueError(f"No image in {directory} has a face.")
    pooled = np.sum(embeddings, axis=0)
    return pooled / np.linalg.norm(pooled)


def match_probe(probe, gallery, threshold):
    """Return the best identity and its cosine. The identity is None if the cosine is below `threshold`."""
    scores = np.stack([embedding for _, embedding in gallery]) @ probe
    best_index = scores.argmax()
    identity = gallery[best_index][0] if scores[best_index] >= threshold else None
    return identity, float(scores[best_index])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("badges", type=Path)
    parser.add_argument("frames", type=Path)
    parser.add_argument("--pack", required=True, help="a directory in ROOT/models, with a detector and a recogniser")
    parser.add_argument("--root", default="~/.insightface", help="insightface's root directory")
    parser.add_argument("--threshold", type=float, required=True, help="the lowest cosine to accept")
    options = parser.parse_args(arguments)

    app = FaceAnalysis(name=options.pack, root=options.root, allowed_modules=["detection", "recognition"])
    app.prepare(ctx_id=0, det_size=(640, 640))
    gallery = enrol_gallery(app, options.badges)
    identity, score = match_probe(pool_frames(app, options.frames), gallery, options.threshold)
    print(f"{identity or 'Not enrolled'} (cosine {score:.4f})")
    return identity, score


if __name__ == "__main__":
    main()
