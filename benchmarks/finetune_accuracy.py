"""The fine-tuning table of docs/results.md: the gain on tiny faces, and the forgetting on hard poses.

    python benchmarks/finetune_accuracy.py STREET CCTV OLD_MODEL NEW_MODEL...

STREET and CCTV have gallery/ and probes/. STREET is also evaluated with everything outside an ellipse around the face
set to grey, which hides hair and collars. The CCTV gallery is enrolled by OLD_MODEL, with and without mirror images.
"""

import argparse
from pathlib import Path

import torch

from darface_plugin.evaluation.gallery import GallerySet, evaluate_gallery
from darface_plugin.evaluation.report import Report, create_console, table
from darface_plugin.models import load_model

ELLIPSE_CENTRE = (56, 68)
ELLIPSE_RADII = (36, 42)


def mask_surroundings(embed):
    x, y = torch.meshgrid(torch.arange(112), torch.arange(112), indexing="xy")
    distance = torch.hypot((x - ELLIPSE_CENTRE[0]) / ELLIPSE_RADII[0], (y - ELLIPSE_CENTRE[1]) / ELLIPSE_RADII[1])
    return lambda images: embed(images * (distance <= 1))


def omit_mirror(embed):
    """The protocols pass the images followed by their mirrors."""
    return lambda images: embed(images[: len(images) // 2]).repeat(2, 1)


def keep_unchanged(embed):
    return embed


# For each condition: the set, the change to each model, and the metric.
CONDITIONS = {
    "street": ("street", keep_unchanged, "mAP"),
    "street, masked": ("street", mask_surroundings, "mAP"),
    "cctv": ("cctv", keep_unchanged, "rank1"),
    "cctv, no mirror": ("cctv", omit_mirror, "rank1"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("street", type=Path)
    parser.add_argument("cctv", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=CONDITIONS)
    arguments = parser.parse_args()
    models = [load_model(path) for path in arguments.models]
    for condition in arguments.conditions:
        set_name, wrap, metric = CONDITIONS[condition]
        directory = getattr(arguments, set_name)
        faces = GallerySet.from_folders(directory / "gallery", directory / "probes")
        enrolled = faces.embed_gallery(wrap(models[0])) if set_name == "cctv" else None
        report = Report()
        for model in models:
            report.extend(evaluate_gallery(wrap(model), faces, model=model.path.stem, enrolled=enrolled))
        report.add_differences()
        rows = [{**row, "protocol": condition} for row in report.rows if row["metric"] == metric]
        create_console().print(table(rows))


if __name__ == "__main__":
    main()
