"""The paper's warps (Eq. 3-10), as pure differentiable functions.

Positions are the paper's centred coordinates, in pixels: u points right, v points up, and (0, 0) is the centre of the
image. A warp maps the positions of the output pixels, with shape (N or 1, 2, H, W), to their source positions.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from darface_plugin.method.tensors import BLACK

CONTROL_POINT_DISTANCE = 1 / 3  # From the centre along each axis, as a fraction of the shorter side.


def make_pixel_grid(images: Tensor) -> Tensor:
    """Return the position of every pixel, (1, 2, H, W).

    >>> make_pixel_grid(torch.zeros(1, 3, 3, 5))[0, :, 0, 0]  # top left
    tensor([-2.,  1.])
    """
    height, width = images.shape[-2:]
    u = torch.arange(width, dtype=images.dtype, device=images.device) - (width - 1) / 2
    v = (height - 1) / 2 - torch.arange(height, dtype=images.dtype, device=images.device)
    return torch.stack(torch.meshgrid(u, v, indexing="xy"))[None]


def sample_bilinear(images: Tensor, positions: Tensor) -> Tensor:
    """Eq. 4-6: interpolate `images` at `positions` (N, 2, H, W). Positions outside the image are black."""
    height, width = images.shape[-2:]
    # On a canvas whose sides are powers of two, grid_sample's scaling to [-1, 1] and back is exact, so the zero warp
    # is the exact identity.
    canvas_height = 1 << (height + 1).bit_length()
    canvas_width = 1 << (width + 1).bit_length()
    canvas = F.pad(images, (1, canvas_width - width - 1, 1, canvas_height - height - 1), value=BLACK)
    u, v = positions.unbind(1)
    x = (u + (width + 2 - canvas_width) / 2) * (2 / canvas_width)
    y = (v - (height + 2 - canvas_height) / 2) * (-2 / canvas_height)
    grid = torch.stack([x, y], dim=-1)
    return F.grid_sample(canvas, grid, mode="bilinear", padding_mode="border", align_corners=False)


def apply_global_warp(positions: Tensor, angle: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Eq. 3: rotate anticlockwise by `angle` (N,) radians, scale by `scale` (N,), then translate by `shift` (N, 2).

    The warp is invertible if `scale` is positive.
    """
    cos = angle.cos() / scale
    sin = angle.sin() / scale
    u_axis = torch.stack([cos, -sin], dim=1)
    v_axis = torch.stack([sin, cos], dim=1)
    origin = -(u_axis * shift[:, :1] + v_axis * shift[:, 1:])
    return _apply_affine(positions, u_axis, v_axis, origin)


def apply_control_point_warp(positions: Tensor, offsets: Tensor) -> Tensor:
    """Eq. 7-8: apply the affine map that moves three control points by `offsets` (N, 3, 2) pixels.

    The points are (-r, r), (r, r) and (0, -r), where r is a third of the shorter side. The warp is invertible if
    every offset is below r / 2.
    """
    distance = min(positions.shape[-2:]) * CONTROL_POINT_DISTANCE
    left, right, bottom = offsets.unbind(1)
    top = (left + right) / 2
    u_axis = (right - left) / (2 * distance)
    v_axis = (top - bottom) / (2 * distance)
    return positions + _apply_affine(positions, u_axis, v_axis, (top + bottom) / 2)


def apply_gaussian_warp(positions: Tensor, alpha: Tensor, sigma: Tensor) -> Tensor:
    """Eq. 9-10 as printed: add to each coordinate `alpha` (N,) times its density under N(0, `sigma` (N,)).

    `alpha` is in square pixels and `sigma` in pixels.
    """
    alpha = alpha[:, None, None, None]
    sigma = sigma[:, None, None, None]
    amplitude = alpha / (math.sqrt(2 * math.pi) * sigma)
    return positions + amplitude * torch.exp(positions.square() / (-2 * sigma.square()))


def apply_bump_warp(positions: Tensor, displacement: Tensor, centre: Tensor, sigma: Tensor) -> Tensor:
    """Eq. 9-10 made local: add `displacement` (N, 2), weighted by a Gaussian of width `sigma` (N,) at `centre` (N, 2).

    All are in pixels. The warp is invertible if the displacement is shorter than 1.64 `sigma`.
    """
    squared_distance = (positions - centre[..., None, None]).square().sum(1, keepdim=True)
    weight = torch.exp(squared_distance / (-2 * sigma.square())[:, None, None, None])
    return positions + displacement[..., None, None] * weight


def _apply_affine(positions: Tensor, u_axis: Tensor, v_axis: Tensor, origin: Tensor) -> Tensor:
    u, v = positions.split(1, dim=1)
    return origin[..., None, None].addcmul(u_axis[..., None, None], u).addcmul(v_axis[..., None, None], v)
