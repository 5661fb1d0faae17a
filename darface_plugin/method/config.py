"""The settings and the recipes."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Mapping
from typing import Any

from darface_plugin._utils.validators import BOOLEAN, IntervalValidator, NumberValidator, Validator, convert_to_builtin
from darface_plugin.errors import DArFaceError, make_input_error, make_unknown_name_error
from darface_plugin.method import camera
from darface_plugin.method.normalization import FACE_SIZE, MEAN_VALIDATOR, STD_VALIDATOR, Channels, Normalization
from darface_plugin.method.splitter import BatchSplitter

_PAPER: dict[str, Any] = {
    "ratios": (0.75, 0.15, 0.10),
    "quality_probability": 0.2,
    "quality_side": None,
    "global_spread": 0.01,
    "local_warp": "paper",
    "local_pose": False,
    "resolution": None,
    "quality_on_views": True,
    "global_step": 0.1,
    "ramp": 0.0,
    "contrastive_weight": 0.7,
    "weighting": "sum",
    "anchor_weight": 0.0,
    "camera_views": 0.0,
    "camera_clean": 0.0,
}
_NO_VIEWS = {**_PAPER, "ratios": (1.0, 0.0, 0.0), "weighting": "mean"}
RECIPES: dict[str, dict[str, Any]] = {
    "darface": {},
    "paper": _PAPER,
    "aroface": {**_NO_VIEWS, "ratios": (0.75, 0.25, 0.0), "quality_probability": 0.0},
    "augment": _NO_VIEWS,
    "off": {**_NO_VIEWS, "quality_probability": 0.0, "tune": False},
}

EARLIER_DEFAULTS: dict[str, Any] = {
    "search_candidates": 1,
    "global_rotation": True,
    "global_scale": True,
    "global_shift": True,
}
"""The behaviour of releases up to 0.3.2, for the settings that their checkpoints do not record."""

CHOICES = {
    "recipe": tuple(RECIPES),
    "curriculum": ("progress", "steps"),
    "local_warp": ("bump", "paper"),
    "weighting": ("mean", "sum"),
    "margin": ("host", "adaface"),
}
_FRACTION = NumberValidator(0, 1)
# The limits on the warps keep them invertible: see warps.py.
VALIDATORS: dict[str, Validator] = {
    **dict.fromkeys(("quality_on_views", "search", "search_during_ramp", "local_pose", "tune", "bgr"), BOOLEAN),
    **dict.fromkeys(("global_rotation", "global_scale", "global_shift"), BOOLEAN),
    **dict.fromkeys(("quality_probability", "resolution_step", "ramp", "camera_views", "camera_clean"), _FRACTION),
    **dict.fromkeys(("global_spread", "global_step", "global_limit"), NumberValidator(0, 0.9)),
    "quality_side": NumberValidator(2, FACE_SIZE).allow_none(),
    "search_steps": NumberValidator(1, 100, integer=True),
    "search_candidates": NumberValidator(1, 256, integer=True),
    "control_pixels": NumberValidator(0, 14),
    "bump_pixels": NumberValidator(0, 8),
    "resolution": IntervalValidator(2, FACE_SIZE).allow_none(),
    "contrastive_weight": NumberValidator(),
    "anchor_weight": NumberValidator(),
    "camera_side": camera.VALIDATORS["side"],
    "pixel_mean": MEAN_VALIDATOR.allow_none(),
    "pixel_std": STD_VALIDATOR.allow_none(),
    "view_weight": NumberValidator(0.01, 100),
    "total_steps": NumberValidator(1, integer=True).allow_none(),
    "seed": NumberValidator(0, 2**63 - 1, integer=True).allow_none(),
}


@dataclasses.dataclass(frozen=True, init=False)
class DArFaceConfig:
    """A recipe's settings, overridden by any that are given as keyword arguments.

    The defaults are those of recipe `darface`. Lengths in pixels refer to a 112 px face, and scale with the images.

    Args:
        recipe: The base values: "darface", "paper", "aroface", "augment" or "off".
        ratios: The fractions of clean images, global views and local views in a batch.
        quality_probability: The probability of each of the crop, the resolution loss and the photometric jitter.
        quality_side: The smallest side of that resolution loss, in pixels. None selects the paper's distribution.
        quality_on_views: Whether the quality augmentations are also applied to the views.
        search: Whether the search takes gradient steps. If False, each step takes a random direction.
        search_candidates: The number of random views of each image, of which the search keeps the hardest. Any
            gradient steps start from that one.
        search_during_ramp: If False, directions are random until the ramp ends. It needs `curriculum="steps"`.
        search_steps: The number of sign steps, the paper's K.
        global_spread: The standard deviation of the initial angle (radians), scale and shift (half-widths).
        global_step: The size of their sign step.
        global_limit: The bound on their magnitude.
        global_rotation: If False, the global warp does not rotate.
        global_scale: If False, it does not scale.
        global_shift: If False, it does not shift.
        local_warp: "bump" for a displacement of one face region, or "paper" for Eq. 7-10 as printed.
        local_pose: Whether the local views also get a global warp.
        control_pixels: The maximum offset of a control point along each axis.
        bump_pixels: The maximum displacement of the bump along each axis.
        resolution: The minimum and maximum side that a view is downsampled to. None keeps the full resolution.
        resolution_step: The size of the sign step on the logarithm of that side.
        camera_views: The fraction of the views that get camera damage.
        camera_clean: The fraction of the clean images that get camera damage.
        camera_side: The minimum and maximum number of sensor pixels across a face.
        curriculum: What increases the strength of the augmentations from 0 to 1: "progress", the network's training
            accuracy, or "steps", the step count. Giving `ramp` or `search_during_ramp=False` selects "steps".
        ramp: With `curriculum="steps"`, the fraction of the run after which the strength is 1. 0 disables it.
        total_steps: The length of the run, for `ramp`. None uses the argument of `attach` or `cfg.total_step`.
        contrastive_weight: The weight of the contrastive term.
        weighting: "mean" for one mean over the batch, or "sum" for the clean images' mean plus the views' mean.
        view_weight: The weight of a view relative to a clean image, with `weighting="mean"`.
        anchor_weight: The weight of the anchor term, when training starts from a trained model.
        pixel_mean: The mean in (pixel - mean) / std, if the images are not in [-1, 1]. One value or three.
        pixel_std: The std in that formula. If it is below 1, both are on torchvision's scale of 0 to 1.
        bgr: Whether the images are BGR.
        margin: "host" for the config's `margin_list`, or "adaface".
        tune: Whether the speed optimizations are enabled.
        seed: The seed of the plugin's generator. None uses `cfg.seed`, or else `torch.initial_seed()`.

    Raises:
        DArFaceError: If a setting is unknown or out of range.

    Example:
        >>> DArFaceConfig(recipe="paper", contrastive_weight=0).weighting
        'sum'
    """

    _explicit: dataclasses.InitVar[Any] = None
    recipe: str = "darface"
    ratios: tuple[float, float, float] = (0.75, 0.15, 0.10)
    quality_probability: float = 0.3
    quality_side: float | None = 12
    quality_on_views: bool = False
    search: bool = True
    search_candidates: int = 1
    search_during_ramp: bool = True
    search_steps: int = 1
    global_spread: float = 0.05
    global_step: float = 0.06
    global_limit: float = 0.3
    global_rotation: bool = True
    global_scale: bool = True
    global_shift: bool = True
    local_warp: str = "bump"
    local_pose: bool = True
    control_pixels: float = 3.5
    bump_pixels: float = 3.5
    resolution: tuple[float, float] | None = (10, 56)
    resolution_step: float = 0.1
    camera_views: float = 0.5
    camera_clean: float = 0.15
    camera_side: tuple[float, float] = (16, 48)
    curriculum: str = "progress"
    ramp: float = 0.3
    total_steps: int | None = None
    contrastive_weight: float = 0.7
    weighting: str = "mean"
    view_weight: float = 1.0
    anchor_weight: float = 50.0
    pixel_mean: Channels | None = None
    pixel_std: Channels | None = None
    bgr: bool = False
    margin: str = "host"
    tune: bool = True
    seed: int | None = None

    def __init__(self, recipe: Any = dataclasses.MISSING, **settings: Any) -> None:
        if "_explicit" in settings:
            # `dataclasses.replace` passes its caller's changes, then `_explicit`, then every other field. Those fields
            # must not count as explicit, or a new recipe would have no effect.
            changes = itertools.takewhile(lambda item: item[0] != "_explicit", settings.items())
            settings = {**settings["_explicit"], **dict(changes)}
        if recipe is not dataclasses.MISSING:
            settings["recipe"] = recipe
        explicit = {name: convert_to_builtin(value) for name, value in settings.items()}
        for name, value in explicit.items():
            check_setting(name, value)

        values = {**RECIPES[explicit.get("recipe", "darface")], **explicit}
        delays_search = not values.get("search_during_ramp", True)
        if "ramp" in values or delays_search:
            values.setdefault("curriculum", "steps")
        if delays_search and values["curriculum"] == "progress":
            remedy = "The progress curriculum has no fixed last step. Set curriculum='steps'."
            raise make_input_error("darface.search_during_ramp", "True with curriculum='progress'", False, remedy)
        for name, value in {**values, "_explicit": explicit}.items():
            object.__setattr__(self, name, value)

    @classmethod
    def from_mapping(cls, settings: DArFaceConfig | Mapping[str, Any]) -> DArFaceConfig:
        """Build a config from a mapping that holds only settings.

        Args:
            settings: The mapping. A DArFaceConfig is returned as it is.

        Returns:
            The config.

        Raises:
            DArFaceError: If `settings` is not a mapping, or a setting is unknown or out of range.
        """
        if isinstance(settings, DArFaceConfig):
            return settings
        if not isinstance(settings, Mapping):
            raise make_not_a_mapping_error(settings)
        return cls(**{str(name): value for name, value in settings.items()})

    @classmethod
    def get_field_names(cls) -> list[str]:
        """Return the name of every setting."""
        return [field.name for field in dataclasses.fields(cls)]

    def to_dict(self) -> dict[str, Any]:
        """Return the resolved value of every setting."""
        return dataclasses.asdict(self)

    @property
    def explicit_settings(self) -> Mapping[str, Any]:
        """The settings that were given, as opposed to those that come from the recipe."""
        return vars(self)["_explicit"]

    @property
    def is_off(self) -> bool:
        """Whether these settings leave the batch and the loss unchanged."""
        return self.ratios[1] == 0 and self.quality_probability == 0 and self.camera_clean == 0

    @property
    def calls_network(self) -> bool:
        """Whether the search calls the network, as opposed to making random views."""
        return bool(self.search) or self.search_candidates > 1

    def get_changes(self) -> dict[str, Any]:
        """Return the settings that differ from the recipe's."""
        recipe_values = DArFaceConfig(self.recipe).to_dict()
        return {name: value for name, value in self.to_dict().items() if value != recipe_values[name]}

    def make_normalization(self) -> Normalization:
        """Return the normalization that `pixel_mean`, `pixel_std` and `bgr` describe."""
        return Normalization.from_mean_std(self.pixel_mean, self.pixel_std, self.bgr)

    def make_camera_damage(self) -> camera.CameraDamage:
        """Return the camera damage. It has no colour loss, which lowers clean accuracy when training from scratch."""
        return camera.CameraDamage(self.camera_side, blur=1.0, colour=0)

    def make_splitter(self) -> BatchSplitter:
        """Return the splitter for `ratios`."""
        return BatchSplitter(self.ratios)


def _make_signature() -> inspect.Signature:
    """List every field as a keyword argument. `__init__` takes `**settings` to see which of them were given."""
    parameters = []
    for field in dataclasses.fields(DArFaceConfig):
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if field.name == "recipe" else inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter(field.name, kind, default=field.default, annotation=field.type))
    return inspect.Signature(parameters)


DArFaceConfig.__signature__ = _make_signature()  # type: ignore[attr-defined]


def check_setting(name: str, value: Any) -> None:
    """Raise a DArFaceError if `name` is not a setting, or `value` is invalid for it."""
    if name == "ratios":
        BatchSplitter(value)
    elif name in VALIDATORS:
        VALIDATORS[name].check(f"darface.{name}", value, "Correct it, or omit it to use the recipe's value.")
    elif name not in CHOICES:
        raise make_unknown_name_error("DArFace setting", name, DArFaceConfig.get_field_names())
    elif value not in CHOICES[name]:
        raise make_unknown_name_error(name, value, CHOICES[name])


def make_not_a_mapping_error(value: object) -> DArFaceError:
    """Build the error for settings that are not a mapping."""
    return make_input_error("cfg.darface", "a mapping", repr(value), 'Write config.darface = {"recipe": "paper"}.')
