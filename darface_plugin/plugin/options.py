"""The arguments of `DArFace.attach`: their validation, and the options that it reads from `cfg`."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from darface_plugin._utils.validators import NumberValidator
from darface_plugin.errors import DArFaceError, make_input_error
from darface_plugin.heads.adapter import HeadAdapter
from darface_plugin.method.config import VALIDATORS, DArFaceConfig
from darface_plugin.method.deformer import AdversarialDeformer
from darface_plugin.method.networks import unwrap_module
from darface_plugin.method.settings import extract_settings, merge_settings
from darface_plugin.plugin.curriculum import DEFAULT_RAMP_STEP_COUNT, Curriculum
from darface_plugin.plugin.objective import ConsistencyLoss

DEFAULT_LOG_INTERVAL = 100

attached_heads: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class AttachOptions(NamedTuple):
    """The validated options of a run. The fields have the names of a host config's keys."""

    darface: DArFaceConfig
    deformer: AdversarialDeformer
    consistency_loss: ConsistencyLoss | None
    seed: int
    total_step: int | None
    frequent: int
    output: Path | None
    init_from: Any


def resolve_options(
    cfg: Any, total_steps: int | None, deformer: AdversarialDeformer | None, consistency_loss: ConsistencyLoss | None
) -> AttachOptions:
    """Read the options. An argument takes precedence over the key of `cfg` that has its meaning."""

    def get_value(name: str, default: Any = None, argument: Any = None) -> Any:
        value = cfg.get(name) if isinstance(cfg, Mapping) else getattr(cfg, name, None)
        return next((option for option in (argument, value) if option is not None), default)

    deformer = get_value("deformer", AdversarialDeformer(), deformer)
    consistency_loss = get_value("consistency_loss", None, consistency_loss)
    check_extensions(deformer, consistency_loss)
    assert deformer is not None
    config = merge_settings(extract_settings(cfg), deformer.explicit_settings, "the deformer")
    VALIDATORS["total_steps"].check("total_steps", total_steps, "Pass the number of steps of the whole run.")
    step_count = config.total_steps or get_value("total_step", None, total_steps)
    log_interval = get_value("frequent", DEFAULT_LOG_INTERVAL)
    NumberValidator(0).check("frequent", log_interval, "Give the number of steps between log lines, or 0 for none.")
    output = get_value("output")
    return AttachOptions(
        darface=config,
        deformer=deformer,
        consistency_loss=consistency_loss,
        seed=get_value("seed", torch.initial_seed(), config.seed),
        total_step=int(step_count) if step_count else None,
        frequent=int(log_interval),
        output=Path(output) if output else None,
        init_from=get_value("init_from"),
    )


def check_extensions(deformer: object, consistency_loss: object) -> None:
    """Raise a DArFaceError unless each argument is None or is usable in training."""
    if consistency_loss is not None and (not callable(consistency_loss) or isinstance(consistency_loss, type)):
        remedy = "Pass a function or a module that maps (f_global, f_local) to a scalar."
        raise make_input_error("consistency_loss", "a function", repr(consistency_loss), remedy)
    if deformer is None:
        return
    if not isinstance(deformer, AdversarialDeformer):
        remedy = "Pass AdversarialDeformer(extra_deformations=[...])."
        raise make_input_error("deformer", "an AdversarialDeformer", repr(deformer), remedy)
    try:
        inspect.signature(deformer.search).bind("network", "images", "loss", local=0, generator=None, step=None)
    except TypeError as error:
        remedy = "Define it as search(self, network, images, loss, **options), and pass the options on to super()."
        subject = f"{type(deformer).__name__}.search"
        raise make_input_error(subject, "a method that takes `local`, `generator` and `step`", error, remedy) from None


def get_stages(backbone: nn.Module | Sequence[nn.Module]) -> list[nn.Module]:
    """Return the modules of `backbone` in order, without their DDP wrappers."""
    stages: list[Any] = list(backbone) if isinstance(backbone, (list, tuple)) else [backbone]
    for stage in stages:
        _check_is_module("backbone", stage)
    return [unwrap_module(stage) for stage in stages]


def make_adapter(head: nn.Module, config: DArFaceConfig) -> HeadAdapter:
    _check_is_module("head", head)
    adapter = HeadAdapter(head)
    if adapter.head in attached_heads:
        raise DArFaceError("`head` already has a DArFace instance attached. Call `detach()` on it first.")
    if config.margin == "adaface" and not adapter.is_adaface:
        remedy = 'Train with `darface train`, or build the head as MarginHead(..., margin="adaface").'
        raise make_input_error(
            "darface.margin", "an AdaFace head", f"{type(head).__name__} with another margin", remedy
        )
    return adapter


def make_curriculum(config: DArFaceConfig, step_count: int | None, is_trained: bool) -> Curriculum:
    """Return the configured curriculum. A network that `is_trained` starts at full strength."""
    if is_trained:
        return Curriculum(follows_progress=False, ramp_step_count=0)
    ramp_step_count = config.ramp * step_count if step_count else DEFAULT_RAMP_STEP_COUNT * (config.ramp > 0)
    return Curriculum(follows_progress=config.curriculum == "progress", ramp_step_count=ramp_step_count)


def _check_is_module(name: str, value: object) -> None:
    if not isinstance(value, nn.Module):
        raise make_input_error(name, "a torch.nn.Module", type(value).__name__, "Call attach(backbone, head, cfg).")
