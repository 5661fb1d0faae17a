"""A contact sheet of the views that a recipe produces."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from darface_plugin.data.folders import list_images
from darface_plugin.data.images import read_image, to_model_input, write_image
from darface_plugin.errors import make_input_error
from darface_plugin.method.camera import CameraDamage
from darface_plugin.method.config import DArFaceConfig
from darface_plugin.method.deformer import AdversarialDeformer
from darface_plugin.method.quality import QualityAugment

MAX_COLUMN_COUNT = 12
GAP_PIXELS = 4
CAPTION_WIDTH = 76


def preview_files(paths: Sequence[Path], config: DArFaceConfig, output_path: Path) -> tuple[int, int]:
    """Preview evenly spaced images from files and directories. Return the numbers of images shown and found."""
    images, found_count = read_preview_images(paths, output_path)
    save_preview(images, AdversarialDeformer(config), output_path)
    return len(images), found_count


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
        views = deformer(None, normalization.apply(images), torch.sum, local_count, generator)
        rows[name] = normalization.invert(views)
    camera = config.make_camera_damage() if config.camera_views or config.camera_clean else CameraDamage()
    rows["camera"] = camera(images, generator)
    if config.quality_probability:
        rows["quality"] = QualityAugment(config.quality_probability, config.quality_side)(images, generator)
    write_contact_sheet(rows, output_path)


def _list_view_kinds(config: DArFaceConfig, image_count: int) -> dict[str, int]:
    """Return each kind of view that the recipe has, with the deformer's argument `local` that makes it."""
    kinds = {"global": 0, "local": image_count}
    return {name: local_count for (name, local_count), ratio in zip(kinds.items(), config.ratios[1:]) if ratio}


def write_contact_sheet(rows: Mapping[str, Tensor], output_path: Path) -> None:
    """Write one captioned row for each batch of images in [-1, 1]. The batches have the same length."""
    write_image(output_path, np.concatenate([_render_row(caption, views) for caption, views in rows.items()]))


def _render_row(caption: str, images: Tensor) -> np.ndarray:
    """Return `images` side by side after `caption`, as uint8 RGB."""
    tiles = F.pad(images, (0, GAP_PIXELS, GAP_PIXELS // 2, GAP_PIXELS // 2), value=1)
    row = F.pad(torch.cat(list(tiles), dim=2), (CAPTION_WIDTH, 0), value=1).permute(1, 2, 0)
    pixels = ((row + 1) * 127.5).round().clamp(0, 255).byte().contiguous().cpu().numpy()
    image = Image.fromarray(pixels)
    ImageDraw.Draw(image).text((6, len(pixels) // 2 - 6), caption, fill="black")
    return np.asarray(image)
