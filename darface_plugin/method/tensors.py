"""Validation of image and label tensors, and precision helpers."""

from __future__ import annotations

import torch
from torch import Tensor

from darface_plugin.errors import make_input_error

BLACK = -1.0
MIN_IMAGE_SIDE = 8
MAX_IMAGE_SIDE = 1024


def check_images(images: Tensor) -> None:
    """Check that `images` is a floating-point batch (N, 3, H, W). No value is read, so there is no host sync."""
    if not isinstance(images, Tensor):
        raise make_input_error("images", "a torch.Tensor", type(images).__name__, "Convert them with torch.as_tensor.")
    shape = tuple(images.shape)
    if len(shape) != 4 or shape[1] != 3 or shape[0] == 0:
        remedy = "Pass a batch of RGB images, channels first: permute(0, 3, 1, 2) converts channels-last ones."
        raise make_input_error("images", "shape (N, 3, H, W)", shape, remedy)
    if not all(MIN_IMAGE_SIDE <= side <= MAX_IMAGE_SIDE for side in shape[2:]):
        expected = f"sides of {MIN_IMAGE_SIDE} to {MAX_IMAGE_SIDE} px"
        raise make_input_error("images", expected, shape, "Pass aligned face crops.")
    if not images.is_floating_point():
        raise make_input_error("images", "floats in [-1, 1]", images.dtype, "Convert with images.float() / 127.5 - 1.")


def check_labels(labels: Tensor, batch_size: int) -> None:
    """Check that `labels` has shape (`batch_size`,) or (`batch_size`, 1)."""
    if not isinstance(labels, Tensor):
        raise make_input_error("labels", "a torch.Tensor", type(labels).__name__, "Convert them with torch.as_tensor.")
    if labels.shape not in ((batch_size,), (batch_size, 1)):
        remedy = "Pass one class index for each image."
        raise make_input_error("labels", f"shape ({batch_size},)", tuple(labels.shape), remedy)


def promote_to_float32(tensor: Tensor) -> Tensor:
    """Convert half precision to float32, and leave float32 and float64 unchanged."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def disable_autocast(tensor: Tensor) -> torch.autocast:
    """Return a context that disables autocast on the device of `tensor`."""
    return torch.autocast(tensor.device.type, enabled=False)
