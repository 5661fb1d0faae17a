"""The deformations of a batch of views, with one namespace for all their parameters (the paper's psi).

A batch holds the global views, followed by the local views. An image passes through the local deformation, the global
warp, the user's extra deformations and the loss of resolution, in that order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor

from darface_plugin.errors import make_input_error
from darface_plugin.method import warps
from darface_plugin.method.config import DArFaceConfig
from darface_plugin.method.deformations import (
    Deformation,
    GlobalWarp,
    LocalWarp,
    PaperLocalWarp,
    Parameters,
    ResolutionLoss,
    SearchRange,
    Warp,
)
from darface_plugin.method.tensors import disable_autocast, promote_to_float32

# Each built-in deformation has fixed columns in a draw, so that switching one off leaves the others' samples unchanged.
GLOBAL_COLUMN = 0
LOCAL_COLUMN = 4
RESOLUTION_COLUMN = 15
BUILT_IN_COLUMN_COUNT = 16


class Stage(NamedTuple):
    """One deformation of the pipeline."""

    deformation: Deformation
    group: str
    """The views that it acts on: "global", "local" or "all"."""
    first_column: int
    """The first column of its samples in a draw."""
    keys: dict[str, str]
    """The key of each of its parameters among those of all stages."""

    def select_parameters(self, parameters: Parameters) -> Parameters:
        return {name: parameters[key] for name, key in self.keys.items()}

    def rename_parameters(self, own_parameters: Parameters) -> Parameters:
        return {key: own_parameters[name] for name, key in self.keys.items()}

    def select_rows(self, rows: Tensor, local_count: int) -> Tensor:
        """Return the part of `rows`, which has one row per view, that belongs to this stage's views."""
        global_count = len(rows) - local_count
        return {"global": rows[:global_count], "local": rows[global_count:], "all": rows}[self.group]


class Pipeline:
    """Samples, bounds and renders the parameters of the views. A draw is a table (N, `column_count`) from U[0, 1).

    Attributes:
        stages: Every deformation. The built-in ones come first.
        ranges: The range of each parameter, by key. The key is its name or, if that is taken, `Class.name`.
        column_count: The width of a draw.
    """

    def __init__(
        self, config: DArFaceConfig, extra_deformations: Sequence[Deformation], local_deformation: Deformation | None
    ) -> None:
        self.stages: list[Stage] = []
        self.ranges: dict[str, SearchRange] = {}
        self.column_count = BUILT_IN_COLUMN_COUNT
        global_warp = GlobalWarp(
            config.global_spread,
            config.global_step,
            config.global_limit,
            rotation=config.global_rotation,
            scale=config.global_scale,
            shift=config.global_shift,
        )
        self._global_warp = global_warp
        self._global_stage = self._add_stage(global_warp, "all" if config.local_pose else "global", GLOBAL_COLUMN)
        last_stages = []
        if config.resolution:
            resolution_loss = ResolutionLoss(*config.resolution, config.resolution_step)
            last_stages.append(self._add_stage(resolution_loss, "all", RESOLUTION_COLUMN))
        if local_deformation is not None:
            self._local_stage = self._add_stage(local_deformation, "local")
        elif config.local_warp == "paper":
            self._local_stage = self._add_stage(PaperLocalWarp(), "local", LOCAL_COLUMN)
        else:
            self._local_stage = self._add_stage(
                LocalWarp(config.control_pixels, config.bump_pixels), "local", LOCAL_COLUMN
            )
        self._final_stages = [self._add_stage(deformation, "all") for deformation in extra_deformations] + last_stages

    def split_draw(self, draw: Tensor, local_count: int) -> Parameters:
        """Return the samples of each parameter."""
        samples: Parameters = {}
        for stage in self.stages:
            keys = list(stage.keys.values())
            sizes = [self.ranges[key].size for key in keys]
            columns = stage.select_rows(draw, local_count).narrow(1, stage.first_column, sum(sizes))
            samples.update(zip(keys, columns.split(sizes, dim=1)))
        return samples

    def initialize_parameters(self, draw: Tensor, local_count: int) -> Parameters:
        """Return initial values within the ranges."""
        samples = self.split_draw(draw, local_count)
        parameters = {}
        for stage in self.stages:
            initial_values = stage.deformation.initialize_parameters(stage.select_parameters(samples))
            parameters.update(stage.rename_parameters(initial_values))
        return {key: parameters[key].clamp(bounds.low, bounds.high) for key, bounds in self.ranges.items()}

    def take_step(self, parameters: Parameters, draw: Tensor, local_count: int, gradients: Parameters) -> Parameters:
        """Take one projected sign step. Where a gradient is missing, zero or NaN, its sign comes from `draw`."""
        samples = self.split_draw(draw, local_count)
        updated = {}
        for key, bounds in self.ranges.items():
            signs = (samples[key] - 0.5).sign()
            if key in gradients:
                signs = torch.where(gradients[key].abs() > 0, gradients[key].sign(), signs)
            updated[key] = parameters[key].add(signs, alpha=bounds.step).clamp_(bounds.low, bounds.high)
        return updated

    def scale_parameters(self, parameters: Parameters, strength: Tensor | float) -> Parameters:
        """Return the values at the curriculum's `strength`."""
        scaled = {}
        for stage in self.stages:
            own_parameters = stage.deformation.scale_parameters(stage.select_parameters(parameters), strength)
            scaled.update(stage.rename_parameters(own_parameters))
        return scaled

    def render_views(self, images: Tensor, parameters: Parameters, local_count: int) -> Tensor:
        """Render RGB views in at least float32. The result is differentiable in `parameters`."""
        with disable_autocast(images):
            views = self._warp_images(promote_to_float32(images), parameters, local_count)
            for stage in self._final_stages:
                views = _apply_deformation(stage.deformation, views, stage.select_parameters(parameters))
            return views.to(images.dtype)

    def _warp_images(self, images: Tensor, parameters: Parameters, local_count: int) -> Tensor:
        group_sizes = [len(images) - local_count, local_count]
        grid = warps.make_pixel_grid(images)
        positions = self._global_warp.compute_source_positions(grid, self._global_stage.select_parameters(parameters))
        if not local_count:
            return warps.sample_bilinear(images, positions)
        if self._global_stage.group == "all":
            positions, grid = positions.split(group_sizes)

        deformation = self._local_stage.deformation
        local_parameters = self._local_stage.select_parameters(parameters)
        if isinstance(deformation, Warp) and type(deformation).forward is Warp.forward:
            grid = deformation.compute_source_positions(grid, local_parameters)
        else:
            global_images, local_images = images.split(group_sizes)
            local_images = _apply_deformation(deformation, local_images.clone(), local_parameters)
            images = torch.cat([global_images, local_images])
        return warps.sample_bilinear(images, torch.cat([positions, grid.expand(local_count, -1, -1, -1)]))

    def _add_stage(self, deformation: Deformation, group: str, first_column: int | None = None) -> Stage:
        _check_deformation(deformation)
        if first_column is None:
            first_column = self.column_count
            self.column_count += sum(bounds.size for bounds in deformation.ranges.values())
        keys = {}
        for name, bounds in deformation.ranges.items():
            key = name
            while key in self.ranges:
                key = f"{type(deformation).__name__}.{key}"
            keys[name] = key
            self.ranges[key] = bounds
        self.stages.append(Stage(deformation, group, first_column, keys))
        return self.stages[-1]


def _apply_deformation(deformation: Deformation, images: Tensor, parameters: Parameters) -> Tensor:
    """Call `deformation`. If it is not differentiable, the gradient of its result passes straight to `images`."""
    needs_gradient = images.requires_grad or any(values.requires_grad for values in parameters.values())
    if not needs_gradient:
        return _check_views(deformation, deformation(images, parameters), images)
    if deformation.is_differentiable:
        try:
            views = _check_views(deformation, deformation(images.clone(), parameters), images)
            if views.requires_grad:
                return views
        except RuntimeError:  # Such as `Tensor.numpy`. An error that is unrelated to autograd recurs below.
            pass
    detached_parameters = {name: values.detach() for name, values in parameters.items()}
    views = _apply_deformation(deformation, images.detach().clone(), detached_parameters)
    deformation.is_differentiable = False
    return views.detach() + (images - images.detach())


def _check_views(deformation: Deformation, views: object, images: Tensor) -> Tensor:
    if not isinstance(views, Tensor) or views.shape != images.shape or not views.is_floating_point():
        received = f"{views.dtype} of shape {tuple(views.shape)}" if isinstance(views, Tensor) else type(views).__name__
        remedy = "Each parameter has the shape (N, size): index it with [:, :, None, None] to combine it with images."
        expected = f"a floating-point tensor of shape {tuple(images.shape)}"
        raise make_input_error(f"{type(deformation).__name__}.forward", expected, received, remedy)
    return views.to(images)


def _check_deformation(deformation: object) -> None:
    if not isinstance(deformation, Deformation):
        remedy = "Subclass darface_plugin.Deformation, and pass an instance."
        raise make_input_error("A deformation", "a Deformation", repr(deformation), remedy)
    ranges = getattr(deformation, "ranges", None)
    if not ranges or not hasattr(ranges, "values") or not all(map(_is_valid_range, ranges.values())):
        expected = "a SearchRange for each parameter, with finite low <= high, step >= 0 and size >= 1"
        remedy = 'Write ranges = {"offset": SearchRange(low=-0.4, high=0.4, step=0.2)}.'
        raise make_input_error(f"{type(deformation).__name__}.ranges", expected, repr(ranges), remedy)


def _is_valid_range(bounds: object) -> bool:
    if not isinstance(bounds, SearchRange):
        return False
    is_finite = all(isinstance(value, Real) and math.isfinite(value) for value in bounds)
    has_size = isinstance(bounds.size, Integral) and bounds.size >= 1
    return is_finite and has_size and bounds.low <= bounds.high and bounds.step >= 0
