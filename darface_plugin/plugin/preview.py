"""A contact sheet of the views that a recipe produces."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from darface_plugin.data.folders import list_images
from darface_plugin.data.images import read_image, to_model_input, write_contact_sheet
from darface_plugin.errors import make_input_error
from darface_plugin.method.camera import CameraDamage
from darface_plugin.method.config import DArFaceConfig
from darface_plugin.method.deformer import AdversarialDeformer
from darface_plugin.method.quality import QualityAugment

MAX_COLUMN_COUNT = 12


def read_preview_images(paths: Sequence[Path], output_path: Path) -> tuple[Tensor, int]:
    """Return evenly spaced images in [-1, 1] and the number of images found. `output_path` must not be one of them."""
    files: list[Path] = []
    for path in paths:
        files.extend(list_images(path) if path.is_dir() else [path])
    if not files:
        received = f"none in {', '.join(map(str, paths))}"
        raise make_input_error("preview", "images", received, "Pass face images or a directory.")
    if output_path.exists() and any(file.exists() and output_path.samefile(file) for file in files):
        raise make_input_error("--out", "a new file", f"{output_path}, one of the images", "Choose another name.")
    indices = np.linspace(0, len(files) - 1, min(MAX_COLUMN_COUNT, len(files))).astype(int)
    images = np.stack([read_image(files[index]) for index in indices])
    return to_model_input(torch.from_numpy(images)), len(files)


def save_preview(images: Tensor, deformer: AdversarialDeformer, output_path: Path) -> None:
    """Write one column per image (RGB in [-1, 1]) and one row per kind of view, which is random."""
    config = deformer.config
    generator = torch.Generator().manual_seed(config.seed or 0)
    normalization = config.make_normalization()
    rows = {"clean": images}
    for name, local_count in _list_view_kinds(config, len(images)).items():
        views, _ = deformer.search(None, normalization.apply(images), torch.sum, local=local_count, generator=generator)
        rows[name] = normalization.invert(views)
    camera = config.make_camera_damage() if config.camera_views or config.camera_clean else CameraDamage()
    rows["camera"] = camera(images, generator)
    if config.quality_probability:
        rows["quality"] = QualityAugment(config.quality_probability, config.quality_side)(images, generator)
    write_rows(rows, output_path)


def save_search_preview(
    images: Tensor, config: DArFaceConfig, model: Callable[[Tensor], Tensor], output_path: Path
) -> dict[str, float]:
    """Write a random and a searched view of each image, with their cosines to it. Return each row's mean cosine.

    There are no labels, so the search lowers that cosine.
    """
    deformer = AdversarialDeformer(dataclasses.replace(config, pixel_mean=None, pixel_std=None, bgr=False))
    clean_embeddings = model(images)

    def compute_loss(embeddings: Tensor) -> Tensor:
        return -F.cosine_similarity(embeddings, clean_embeddings)

    rows = {"clean": images}
    cosines = {}
    for kind, local_count in _list_view_kinds(config, len(images)).items():
        for name, network in ((f"{kind}, random", None), (f"{kind}, searched", model)):
            generator = torch.Generator().manual_seed(config.seed or 0)
            rows[name], _ = deformer.search(network, images, compute_loss, local=local_count, generator=generator)
            cosines[name] = -compute_loss(model(rows[name]))
    captions = [[f"cosine {cosine:.2f}" for cosine in row] for row in cosines.values()]
    write_rows(rows, output_path, captions=[[], *captions])
    return {name: float(row.mean()) for name, row in cosines.items()}


def write_rows(rows: Mapping[str, Tensor], output_path: Path, captions: Sequence[Sequence[str]] = ()) -> None:
    """Write a contact sheet with one named row for each batch of RGB images in [-1, 1]."""
    pixels = [((images + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1).cpu() for images in rows.values()]
    write_contact_sheet(output_path, [list(row.numpy()) for row in pixels], row_names=list(rows), captions=captions)


def _list_view_kinds(config: DArFaceConfig, image_count: int) -> dict[str, int]:
    """Return each kind of view that the recipe has, with the deformer's argument `local` that makes it."""
    kinds = {"global": 0, "local": image_count}
    return {name: local_count for (name, local_count), ratio in zip(kinds.items(), config.ratios[1:]) if ratio}
