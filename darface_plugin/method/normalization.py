"""Conversion of the package's images, which are RGB in [-1, 1], to a network's input, and the choice of its output.

It takes tensors and NumPy arrays. Only tensors make it import torch, which takes longer than a small evaluation.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar, Union

import numpy as np

from darface_plugin._utils.validators import NumberValidator, SequenceValidator, Validator
from darface_plugin.errors import make_input_error

if TYPE_CHECKING:
    from torch import Tensor

FACE_SIZE = 112  # Settings in pixels refer to a face of this size, and scale with the images.
COMMON_EMBEDDING_SIZES = (64, 128, 192, 256, 384, 512, 768, 1024, 2048)
_MIN_PARALLEL_COSINE = 0.999

Batch = TypeVar("Batch", "Tensor", np.ndarray)
Channels = Union[float, Sequence[float]]
"""One value for all channels, or one per channel."""


def _make_channel_validator(scalar: Validator) -> Validator:
    triple = SequenceValidator(scalar, "", 3)
    return Validator(f"one or three times {scalar.expected}", lambda x: scalar.accepts(x) or triple.accepts(x))


MEAN_VALIDATOR = _make_channel_validator(NumberValidator(0, 255))
STD_VALIDATOR = _make_channel_validator(NumberValidator(1e-3, 256))
MIN_GREY_LEVEL_RANGE = 16  # A batch of faces with a smaller range has another scale than the one declared.


class Normalization(NamedTuple):
    """A network's input is (grey level - `mean`) / `std`. Both are in the order of the network's channels."""

    mean: tuple[float, ...] = (127.5,) * 3
    std: tuple[float, ...] = (127.5,) * 3
    bgr: bool = False

    @classmethod
    def from_mean_std(
        cls, mean: Channels | None = None, std: Channels | None = None, bgr: bool = False
    ) -> Normalization:
        """Validate values in grey levels. If `std` is below 1, as in torchvision, both are on a scale of 0 to 1.

        >>> Normalization.from_mean_std(0.5, 0.5) == Normalization()
        True
        """
        mean = 127.5 if mean is None else mean
        std = 127.5 if std is None else std
        MEAN_VALIDATOR.check("mean", mean, "ImageNet's is 0.485,0.456,0.406.")
        STD_VALIDATOR.check("std", std, "ImageNet's is 0.229,0.224,0.225.")
        means = list(mean) if isinstance(mean, Sequence) else [mean] * 3
        stds = list(std) if isinstance(std, Sequence) else [std] * 3

        is_unit_scale = max(stds) < 1
        scales_differ = max(means) > 1 if is_unit_scale else 0 < max(means) < 1
        if scales_differ:
            remedy = "Give both in grey levels, or both from 0 to 1."
            raise make_input_error("mean", "the scale of std", repr(mean), remedy)
        factor = 255 if is_unit_scale else 1
        return cls(tuple(value * factor for value in means), tuple(value * factor for value in stds), bgr)

    def apply(self, images: Batch) -> Batch:
        """Convert RGB in [-1, 1] to the network's input."""
        coefficients = [(127.5 / std, (127.5 - mean) / std) for mean, std in zip(self.mean, self.std)]
        return _apply_channel_affine(_reverse_channels(images) if self.bgr else images, coefficients)

    def invert(self, inputs: Batch) -> Batch:
        """Convert the network's input to RGB in [-1, 1]."""
        coefficients = [(std / 127.5, mean / 127.5 - 1) for mean, std in zip(self.mean, self.std)]
        images = _apply_channel_affine(inputs, coefficients)
        return _reverse_channels(images) if self.bgr else images


def _reverse_channels(images: Batch) -> Batch:
    return images[:, ::-1].copy() if isinstance(images, np.ndarray) else images.flip(1)


def _apply_channel_affine(images: Batch, coefficients: list[tuple[float, float]]) -> Batch:
    """Apply a (gain, offset) to each channel. They stay Python numbers, which need no copy to the device."""
    if all(math.isclose(gain, 1) and abs(offset) < 1e-9 for gain, offset in coefficients):
        return images
    if isinstance(images, np.ndarray):
        gains, offsets = np.array(coefficients, images.dtype).T[:, :, None, None]
        return images * gains + offsets

    import torch

    channels = [channel * gain + offset for channel, (gain, offset) in zip(images.unbind(1), coefficients)]
    return torch.stack(channels, dim=1)


def check_pixel_range(inputs: Tensor, mean: Channels | None, std: Channels | None) -> None:
    """Raise a DArFaceError if the values of `inputs` contradict `mean` and `std`. This causes a host sync."""
    normalization = Normalization.from_mean_std(mean, std)
    images = normalization.invert(inputs)
    low = float(inputs.min())
    high = float(inputs.max())
    is_default = mean is None and std is None
    is_out_of_range = float(images.abs().max()) > 1.5
    is_too_narrow = not is_default and 0 < high - low < MIN_GREY_LEVEL_RANGE / max(normalization.std)
    is_zero_mean = min(normalization.mean) > max(normalization.std) / 2
    is_zero_to_one = is_zero_mean and 0 <= low < 0.2 < high
    if not (is_out_of_range or is_too_narrow or is_zero_to_one):
        return

    if 0 <= low < high <= 1.5:
        suggestion = "pixel_mean=0 and pixel_std=255"
    elif low >= 0 and high > 10:
        suggestion = "pixel_mean=0 and pixel_std=1"
    elif max(-low, high) <= 1.01:
        suggestion = "pixel_mean=127.5 and pixel_std=127.5"
    else:
        suggestion = "pixel_mean=(0.485, 0.456, 0.406) and pixel_std=(0.229, 0.224, 0.225) for ImageNet's"
    expected = "values from -1 to 1" if is_default else f"a mean of {mean} and a std of {std}"
    received = f"values from {low:.3g} to {high:.3g}"
    raise make_input_error("images", expected, received, f"Specify their normalization: set {suggestion}.")


def find_embedding_index(matrices: Sequence[Batch]) -> int | None:
    """Return the index of the embeddings among float32 outputs of shape (N, D), or None if that is ambiguous.

    Outputs of a common embedding size are preferred. Raw and L2-normalized versions of one embedding give the same
    cosines, so they are not ambiguous.
    """
    common_indices = [index for index, matrix in enumerate(matrices) if matrix.shape[1] in COMMON_EMBEDDING_SIZES]
    indices = common_indices or range(len(matrices))
    if indices and all(_are_parallel(matrices[index], matrices[indices[0]]) for index in indices[1:]):
        return indices[0]
    return None


def _are_parallel(first: Batch, second: Batch) -> bool:
    if first.shape != second.shape:
        return False
    norm_products = (first**2).sum(1) ** 0.5 * (second**2).sum(1) ** 0.5
    return bool(((first * second).sum(1) > _MIN_PARALLEL_COSINE * norm_products).all())
