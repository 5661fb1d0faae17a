"""The three quality augmentations that the paper takes from AdaFace (Kim, Jain and Liu, CVPR 2022)."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from darface_plugin.method.config import VALIDATORS
from darface_plugin.method.normalization import FACE_SIZE
from darface_plugin.method.resolution import INTERPOLATIONS, reduce_resolution, resize_round_trip
from darface_plugin.method.sampling import count_columns, sample_uniform, scale_uniform, split_samples
from darface_plugin.method.tensors import BLACK, check_images, disable_autocast, promote_to_float32

CROP_ATTEMPT_COUNT = 10
BRIGHTNESS, CONTRAST, SATURATION = range(3)

_SELECTION_LAYOUT = {"priority": 1, "rounding": 1}
STAGE_LAYOUTS = {
    "crop": {**_SELECTION_LAYOUT, "top": 1, "left": 1, "attempts": 2 * CROP_ATTEMPT_COUNT},
    "resolution": {**_SELECTION_LAYOUT, "scale": 1, "modes": 2},
    "photometric": {**_SELECTION_LAYOUT, "factors": 3, "order": 3},
}
QUALITY_LAYOUT = {name: count_columns(layout) for name, layout in STAGE_LAYOUTS.items()}

Samples = Mapping[str, Tensor]


def _apply_crop(images: Tensor, samples: Samples) -> Tensor:
    """Set everything outside a box to black. The box has 0.2 to 1 of the area, and an aspect ratio of 3/4 to 4/3.

    As in torchvision's RandomResizedCrop, the first attempt that fits is used, or else the whole image.

    Returns:
        The masked images, at their original size.
    """
    height, width = images.shape[-2:]
    area_samples, aspect_samples = samples["attempts"].unflatten(1, (CROP_ATTEMPT_COUNT, 2)).unbind(2)
    area = scale_uniform(area_samples, 0.2, 1) * (height * width)
    aspect = scale_uniform(aspect_samples, math.log(3 / 4), math.log(4 / 3)).exp()
    box_heights = (area / aspect).sqrt().round()
    box_widths = (area * aspect).sqrt().round()
    fits = (box_heights <= height) & (box_widths <= width)
    is_first_fit = fits & (fits.cumsum(1) == 1)

    def make_axis_mask(lengths: Tensor, size: int, position: Tensor) -> Tensor:
        length = size + ((lengths - size) * is_first_fit).sum(1, keepdim=True)
        offset = torch.arange(size, device=images.device) - (position * (size - length + 1)).floor()
        return (offset >= 0) & (offset < length)

    row_mask = make_axis_mask(box_heights, height, samples["top"])
    column_mask = make_axis_mask(box_widths, width, samples["left"])
    is_inside = row_mask[:, None, :, None] & column_mask[:, None, None, :]
    return images.masked_fill(~is_inside, BLACK)


def _apply_uniform_resize(images: Tensor, samples: Samples) -> Tensor:
    """Resize to 0.2 to 1 of the side and back, each way with one of five interpolations."""
    down_mode, up_mode = (samples["modes"] * len(INTERPOLATIONS)).long().unbind(1)
    scale = scale_uniform(samples["scale"][:, 0], 0.2, 1)
    return resize_round_trip(images, scale, down_mode, up_mode).clamp_(-1, 1)


def _apply_log_uniform_resize(images: Tensor, samples: Samples, min_side: float, strength: Tensor | float) -> Tensor:
    """Reduce the resolution to a side that is log-uniform from `min_side` to 112 at `strength` 1."""
    log_scale = samples["scale"][:, 0] * strength * math.log(min_side / FACE_SIZE)
    return reduce_resolution(images, log_scale.exp()).clamp_(-1, 1)


def apply_photometric_jitter(images: Tensor, samples: Samples, spread: float = 0.5) -> Tensor:
    """Scale brightness, contrast and saturation by 1 - `spread` to 1 + `spread` each, in random order."""
    order = samples["order"].argsort(1)[..., None, None, None]
    factors = scale_uniform(samples["factors"], 1 - spread, 1 + spread)[..., None, None, None].gather(1, order)
    for operation, factor in zip(order.unbind(1), factors.unbind(1)):
        red, green, blue = images.split(1, dim=1)
        greyscale = (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
        # Each operation blends the image with a reference: black, its mean grey level, or its greyscale version.
        constant = greyscale.mean((2, 3), keepdim=True).masked_fill(operation == BRIGHTNESS, BLACK)
        reference = torch.where(operation == SATURATION, greyscale, constant)
        images = (reference * (1 - factor)).addcmul(images, factor).clamp_(-1, 1)
    return images


class QualityAugment(nn.Module):
    """Applies a crop, a resolution loss and a photometric jitter, in that order.

    Args:
        probability: The probability with which each of the three is applied to an image.
        side: The smallest side of the resolution loss, in pixels of a 112 px face. The side is then log-uniform up
            to 112. None selects the paper's, which is uniform from 22.

    Raises:
        DArFaceError: If an argument is out of range.
    """

    def __init__(self, probability: float = 0.2, side: float | None = None) -> None:
        super().__init__()
        VALIDATORS["quality_probability"].check("probability", probability, "The paper uses 0.2.")
        VALIDATORS["quality_side"].check("side", side, "Recipe darface uses 12.")
        self.probability = probability
        self.side = side

    def forward(self, images: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Augment each image with newly sampled parameters.

        Args:
            images: RGB images (N, 3, H, W) in [-1, 1]. They are not modified.
            generator: The source of randomness, by default torch's global generator.

        Returns:
            The augmented images, with the shape and dtype of `images`.

        Raises:
            DArFaceError: If `images` is not a floating-point batch (N, 3, H, W).
        """
        check_images(images)
        return self.apply_samples(images, sample_uniform(len(images), QUALITY_LAYOUT, generator, images.device))

    def apply_samples(self, images: Tensor, samples: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        """Augment `images` deterministically, with static shapes.

        Args:
            images: As in `forward`.
            samples: A table from U[0, 1) with QUALITY_LAYOUT.
            strength: From 0 to 1. It scales the logarithm of the resolution loss, if `side` is set.

        Returns:
            The augmented images.
        """
        if self.probability == 0:
            return images
        stages: dict[str, Callable[[Tensor, Samples], Tensor]] = {
            "crop": _apply_crop,
            "resolution": _apply_uniform_resize,
            "photometric": apply_photometric_jitter,
        }
        if self.side is not None:
            stages["resolution"] = partial(_apply_log_uniform_resize, min_side=self.side, strength=strength)

        result = promote_to_float32(images).clone()
        # A fixed count keeps shapes static. The last selected image is augmented only with `last_probability`, which
        # makes the overall probability exact for any batch size.
        expected_count = self.probability * len(images)
        selected_count = math.ceil(expected_count)
        last_probability = expected_count - (selected_count - 1)
        with disable_autocast(images):
            for name, table in split_samples(samples.to(result.dtype), QUALITY_LAYOUT).items():
                selection = split_samples(table, STAGE_LAYOUTS[name])
                indices = selection["priority"][:, 0].argsort()[:selected_count]
                selected = result.index_select(0, indices)
                augmented = stages[name](selected, split_samples(table[indices], STAGE_LAYOUTS[name]))
                includes_last = selection["rounding"][0, 0] < last_probability
                augmented[-1] = torch.where(includes_last, augmented[-1], selected[-1])
                result.index_copy_(0, indices, augmented)
        return result.to(images.dtype)

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows."""
        return f"probability={self.probability}, side={self.side}"
