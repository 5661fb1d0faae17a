"""The interface of a searchable deformation, and the built-in ones (DArFace, Eq. 3-10).

Lengths in pixels refer to a 112 px face, and scale with the shorter side of the images.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from darface_plugin.method import warps
from darface_plugin.method.normalization import FACE_SIZE
from darface_plugin.method.resolution import reduce_resolution
from darface_plugin.method.sampling import scale_uniform, uniform_to_normal

Parameters = dict[str, Tensor]
"""One tensor (N, size) for each name in a deformation's `ranges`."""


class SearchRange(NamedTuple):
    """The domain of one parameter.

    Attributes:
        low: The lower bound.
        high: The upper bound.
        step: The size of one sign step. With 0, a candidate keeps its initial value.
        size: The number of values for each image.
    """

    low: float
    high: float
    step: float
    size: int = 1


class Deformation(nn.Module):
    """A change of an image, with parameters that the search chooses. A subclass needs only `ranges` and `forward`.

    `forward` must be a function of its arguments alone: resuming and CUDA graphs both depend on that. For a random
    value, add a range whose `step` is 0.

    Attributes:
        ranges: The SearchRange of each parameter, by name.
        is_differentiable: If False, a gradient step treats `forward` as the identity, and moves its parameters in a
            random direction. It becomes False if `forward` detaches its inputs or rejects ones that require a gradient.
        varies_between_candidates: If False, all candidates of an image share the parameters.

    Examples:
        >>> class Brightness(Deformation):
        ...     ranges = {"offset": SearchRange(low=-0.4, high=0.4, step=0.2)}
        ...
        ...     def forward(self, images, parameters):
        ...         return images + parameters["offset"][:, :, None, None]
    """

    ranges: Mapping[str, SearchRange]
    is_differentiable = True
    varies_between_candidates = True

    def forward(self, images: Tensor, parameters: Parameters) -> Tensor:
        """Deform a batch.

        Args:
            images: RGB images (N, 3, H, W) in [-1, 1].
            parameters: One tensor (N, size) for each name in `ranges`.

        Returns:
            Images of the same shape.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, images, parameters).")

    def initialize_parameters(self, samples: Parameters) -> Parameters:
        """Choose the values from which the search starts. By default they are uniform within their ranges.

        Args:
            samples: Samples from U[0, 1), in the shapes of the parameters.

        Returns:
            The initial values, which the search then clamps to their ranges.
        """
        return {name: scale_uniform(samples[name], bounds.low, bounds.high) for name, bounds in self.ranges.items()}

    def scale_parameters(self, parameters: Parameters, strength: Tensor | float) -> Parameters:
        """Weaken the deformation for the curriculum. By default the parameters are scaled towards 0.

        Args:
            parameters: The values at full strength.
            strength: A scalar from 0 to 1.

        Returns:
            The values that `forward` receives.
        """
        return {name: values * strength for name, values in parameters.items()}

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows."""
        return ", ".join(f"{name}={tuple(bounds)}" for name, bounds in self.ranges.items())


class Warp(Deformation):
    """A deformation that moves pixels. A local and a global warp are composed, so an image is interpolated once."""

    def compute_source_positions(self, positions: Tensor, parameters: Parameters) -> Tensor:
        """Map each output pixel to the position that it is read from.

        Args:
            positions: (N or 1, 2, H, W), in pixels from the image centre. The axes point right and up.
            parameters: One tensor (N, size) for each name in `ranges`.

        Returns:
            The source positions (N, 2, H, W). Those outside the image are black.
        """
        raise NotImplementedError(f"{type(self).__name__} must define compute_source_positions.")

    def forward(self, images: Tensor, parameters: Parameters) -> Tensor:
        """Return `images`, interpolated bilinearly at the source positions."""
        return warps.sample_bilinear(images, self.compute_source_positions(warps.make_pixel_grid(images), parameters))


class GlobalWarp(Warp):
    """Eq. 3: an anticlockwise rotation by `angle` radians, a zoom by 1 + `scale`, and a `shift` right and up.

    The shift is in half-widths. The initial distribution is that of ARoFace (Saadabadi et al., ECCV 2024).

    Args:
        spread: The standard deviation of each initial value.
        step: The size of a sign step.
        limit: The bound on each magnitude.
        rotation: If False, `angle` is 0.
        scale: If False, `scale` is 0.
        shift: If False, `shift` is 0.
    """

    def __init__(
        self,
        spread: float = 0.05,
        step: float = 0.06,
        limit: float = 0.3,
        *,
        rotation: bool = True,
        scale: bool = True,
        shift: bool = True,
    ) -> None:
        super().__init__()
        self.spread = spread

        def make_range(is_enabled: bool, size: int) -> SearchRange:
            return SearchRange(-limit, limit, step, size) if is_enabled else SearchRange(0, 0, 0, size)

        self.ranges = {"angle": make_range(rotation, 1), "scale": make_range(scale, 1), "shift": make_range(shift, 2)}

    def initialize_parameters(self, samples: Parameters) -> Parameters:
        """Return normally distributed values."""
        return {name: uniform_to_normal(values, 0, self.spread) for name, values in samples.items()}

    def compute_source_positions(self, positions: Tensor, parameters: Parameters) -> Tensor:
        """Return the positions under the inverse of the similarity transform."""
        shift = parameters["shift"] * (min(positions.shape[-2:]) / 2)
        return warps.apply_global_warp(positions, parameters["angle"][:, 0], 1 + parameters["scale"][:, 0], shift)


class LocalWarp(Warp):
    """Eq. 7-10 made local: offsets of three `control` points, and a `bump` with a `centre` and a width `sigma`.

    Args:
        control_pixels: The maximum offset of a control point along each axis.
        bump_pixels: The maximum displacement of the bump along each axis.
    """

    def __init__(self, control_pixels: float = 3.5, bump_pixels: float = 3.5) -> None:
        super().__init__()
        self.ranges = {
            "control": SearchRange(-control_pixels, control_pixels, control_pixels / 2, size=6),
            "bump": SearchRange(-bump_pixels, bump_pixels, bump_pixels / 2, size=2),
            "centre": SearchRange(-32.0, 32.0, 0, size=2),  # This covers the eyes and the mouth.
            "sigma": SearchRange(10.0, 20.0, 0),
        }

    def initialize_parameters(self, samples: Parameters) -> Parameters:
        """Return uniform values. The displacements start within half of their bounds."""
        parameters = super().initialize_parameters(samples)
        return {**parameters, "control": parameters["control"] / 2, "bump": parameters["bump"] / 2}

    def scale_parameters(self, parameters: Parameters, strength: Tensor | float) -> Parameters:
        """Return `parameters` unchanged: this warp is small enough for an untrained network."""
        return parameters

    def compute_source_positions(self, positions: Tensor, parameters: Parameters) -> Tensor:
        """Return the positions after the affine map and the bump."""
        pixel_scale = min(positions.shape[-2:]) / FACE_SIZE
        scaled = {name: values * pixel_scale for name, values in parameters.items()}
        positions = warps.apply_control_point_warp(positions, scaled["control"].unflatten(1, (3, 2)))
        return warps.apply_bump_warp(positions, scaled["bump"], scaled["centre"], scaled["sigma"][:, 0])


class PaperLocalWarp(Warp):
    """Eq. 7-10 as printed. The control points move by `alpha` * `pattern`, and the Gaussian has the width `sigma`."""

    def __init__(self) -> None:
        super().__init__()
        self.ranges = {
            "pattern": SearchRange(-1, 1, 0, size=6),
            "alpha": SearchRange(0.05, 0.25, 0.1),
            "sigma": SearchRange(20.0, 35.0, 0.1),
        }

    def initialize_parameters(self, samples: Parameters) -> Parameters:
        """Return the paper's initial values, which mostly lie outside its bounds."""
        return {
            "pattern": scale_uniform(samples["pattern"], -1, 1),
            "alpha": uniform_to_normal(samples["alpha"], 1, 0.1),
            "sigma": uniform_to_normal(samples["sigma"], 10, 5),
        }

    def scale_parameters(self, parameters: Parameters, strength: Tensor | float) -> Parameters:
        """Return `parameters` unchanged: this warp is small enough for an untrained network."""
        return parameters

    def compute_source_positions(self, positions: Tensor, parameters: Parameters) -> Tensor:
        """Return the positions after the affine map and the Gaussian warp."""
        pixel_scale = min(positions.shape[-2:]) / FACE_SIZE
        alpha = parameters["alpha"] * pixel_scale
        positions = warps.apply_control_point_warp(positions, (alpha * parameters["pattern"]).unflatten(1, (3, 2)))
        return warps.apply_gaussian_warp(positions, alpha[:, 0] * pixel_scale, parameters["sigma"][:, 0] * pixel_scale)


class ResolutionLoss(Deformation):
    """Downsamples by area to a side of exp(`log_side`) pixels, and upsamples linearly.

    Args:
        min_side: The smallest side.
        max_side: The largest side.
        step: The size of a sign step on `log_side`.
    """

    varies_between_candidates = False  # Otherwise the smallest candidate nearly always has the highest loss.

    def __init__(self, min_side: float = 10, max_side: float = 56, step: float = 0.1) -> None:
        super().__init__()
        self.ranges = {"log_side": SearchRange(math.log(min_side), math.log(max_side), step)}

    def scale_parameters(self, parameters: Parameters, strength: Tensor | float) -> Parameters:
        """Return a side that approaches the full resolution as `strength` approaches 0."""
        return {"log_side": (parameters["log_side"] - math.log(FACE_SIZE)) * strength + math.log(FACE_SIZE)}

    def forward(self, images: Tensor, parameters: Parameters) -> Tensor:
        """Return `images` at their own size, with the detail of the reduced side."""
        return reduce_resolution(images, parameters["log_side"][:, 0].exp() / FACE_SIZE)
