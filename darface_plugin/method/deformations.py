"""The parameters of a batch of views (the paper's psi): their initial values, their bounds, and rendering.

A batch holds the global views, followed by the local views. The parameters are:

    pose (4): The angle in radians, the scale minus 1, and the shift right and up in half-widths. For the global
        views, or with `local_pose` for all.
    control (6), bump (2), centre (2), sigma (1): For local views with `local_warp="bump"`. The offsets of the control
        points, and the displacement, centre and width of the bump, in pixels.
    pattern (6), alpha (1), sigma (1): For local views with `local_warp="paper"`. The offsets of the control points are
        alpha * pattern.
    log_side (1): For all views, if `resolution` is set. The logarithm of the reduced side in pixels.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from darface_plugin.method import warps
from darface_plugin.method.config import DArFaceConfig
from darface_plugin.method.resolution import reduce_resolution
from darface_plugin.method.sampling import scale_uniform, split_samples, uniform_to_normal
from darface_plugin.method.tensors import FACE_SIZE, disable_autocast, promote_to_float32

DEFORMATION_LAYOUT = {"pose": 4, "local": 11, "log_side": 1}
LOCAL_LAYOUTS = {
    "bump": {"control": 6, "bump": 2, "centre": 2, "sigma": 1},
    "paper": {"pattern": 6, "alpha": 1, "sigma": 1, "unused": 3},
}
MAX_BUMP_OFFSET = 32.0  # Pixels from the image centre along each axis, which covers the eyes and the mouth.
BUMP_SIGMA_RANGE = (10.0, 20.0)

Parameters = dict[str, Tensor]


class SearchRange(NamedTuple):
    """The bounds of a searched parameter, and the size of one sign step."""

    low: float
    high: float
    step: float


def get_search_ranges(config: DArFaceConfig) -> dict[str, SearchRange]:
    """Return the range of each parameter that the search updates."""
    ranges = {"pose": SearchRange(-config.global_limit, config.global_limit, config.global_step)}
    if config.local_warp == "paper":
        ranges["alpha"] = SearchRange(0.05, 0.25, 0.1)
        ranges["sigma"] = SearchRange(20.0, 35.0, 0.1)
    else:
        ranges["control"] = SearchRange(-config.control_pixels, config.control_pixels, config.control_pixels / 2)
        ranges["bump"] = SearchRange(-config.bump_pixels, config.bump_pixels, config.bump_pixels / 2)
    if config.resolution:
        min_side, max_side = config.resolution
        ranges["log_side"] = SearchRange(math.log(min_side), math.log(max_side), config.resolution_step)
    return ranges


def assign_samples(config: DArFaceConfig, samples: Tensor, local_count: int) -> Parameters:
    """Split a table with DEFORMATION_LAYOUT by parameter. The last `local_count` views are local."""
    global_count = len(samples) - local_count
    columns = split_samples(samples, DEFORMATION_LAYOUT)
    assigned = {"pose": columns["pose"] if config.local_pose else columns["pose"][:global_count]}
    assigned.update(split_samples(columns["local"][global_count:], LOCAL_LAYOUTS[config.local_warp]))
    assigned.pop("unused", None)
    if config.resolution:
        assigned["log_side"] = columns["log_side"]
    return assigned


def initialize_parameters(config: DArFaceConfig, samples: Parameters) -> Parameters:
    """Map the result of `assign_samples` to initial values within the search ranges."""
    ranges = get_search_ranges(config)
    parameters = {"pose": uniform_to_normal(samples["pose"], 0, config.global_spread)}
    if config.local_warp == "paper":
        parameters["pattern"] = scale_uniform(samples["pattern"], -1, 1)
        parameters["alpha"] = uniform_to_normal(samples["alpha"], 1, 0.1)
        parameters["sigma"] = uniform_to_normal(samples["sigma"], 10, 5)
    else:
        for name in ("control", "bump"):
            parameters[name] = scale_uniform(samples[name], -ranges[name].step, ranges[name].step)
        parameters["centre"] = scale_uniform(samples["centre"], -MAX_BUMP_OFFSET, MAX_BUMP_OFFSET)
        parameters["sigma"] = scale_uniform(samples["sigma"], *BUMP_SIGMA_RANGE)
    if config.resolution:
        parameters["log_side"] = scale_uniform(samples["log_side"], ranges["log_side"].low, ranges["log_side"].high)
    for name, bounds in ranges.items():
        parameters[name] = parameters[name].clamp(bounds.low, bounds.high)
    return parameters


def scale_parameters(parameters: Parameters, strength: Tensor | float) -> Parameters:
    """Scale the global warp, and the logarithm of the resolution loss, by `strength` (0 to 1)."""
    scaled = {**parameters, "pose": parameters["pose"] * strength}
    if "log_side" in parameters:
        scaled["log_side"] = (parameters["log_side"] - math.log(FACE_SIZE)) * strength + math.log(FACE_SIZE)
    return scaled


def compute_source_positions(images: Tensor, parameters: Parameters) -> Tensor:
    """Return the source position (N, 2, H, W) of each pixel of each view."""
    side = min(images.shape[-2:])
    pixel_scale = side / FACE_SIZE
    pose = parameters["pose"]
    sigma = parameters["sigma"][:, 0] * pixel_scale
    local_count = len(sigma)

    grid = warps.make_pixel_grid(images)
    global_positions = warps.apply_global_warp(
        grid, angle=pose[:, 0], scale=1 + pose[:, 1], shift=pose[:, 2:] * (side / 2)
    )
    if len(pose) == len(images):  # The local views have a pose too.
        global_positions, grid = global_positions.split([len(images) - local_count, local_count])

    if "alpha" in parameters:
        alpha = parameters["alpha"] * pixel_scale
        grid = warps.apply_control_point_warp(grid, (alpha * parameters["pattern"]).unflatten(1, (3, 2)))
        local_positions = warps.apply_gaussian_warp(grid, alpha[:, 0] * pixel_scale, sigma)
    else:
        grid = warps.apply_control_point_warp(grid, (parameters["control"] * pixel_scale).unflatten(1, (3, 2)))
        displacement = parameters["bump"] * pixel_scale
        local_positions = warps.apply_bump_warp(grid, displacement, parameters["centre"] * pixel_scale, sigma)
    return torch.cat([global_positions, local_positions])


def render_views(images: Tensor, parameters: Parameters) -> Tensor:
    """Render the views in at least float32. The result is differentiable in `parameters`."""
    with disable_autocast(images):
        views = promote_to_float32(images)
        views = warps.sample_bilinear(views, compute_source_positions(views, parameters))
        if "log_side" in parameters:
            views = reduce_resolution(views, parameters["log_side"][:, 0].exp() / FACE_SIZE)
        return views.to(images.dtype)
