"""Making the host's Weights & Biases logging work. `wandb` is imported only if `using_wandb` is set."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

from darface_plugin.errors import make_input_error
from darface_plugin.host.compat.substitution import Substitution
from darface_plugin.host.redaction import remove_secrets

PLACEHOLDERS = {"wandb_key": "X" * 40, "wandb_entity": "entity", "wandb_project": "project"}
"""The values in the host's configs/base.py."""


def clear_wandb_placeholders(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with None for each placeholder, so that wandb uses its environment and its stored login."""
    cleared_settings = dict(settings)
    for key, placeholder in PLACEHOLDERS.items():
        if settings.get(key) == placeholder:
            cleared_settings[key] = None
    return cleared_settings


def make_config_substitution() -> Substitution:
    """Return a substitution that keeps secrets out of the config, which the host uploads with its `wandb_key`."""
    wandb = importlib.import_module("wandb")

    def update_without_secrets(original_update: Callable, config: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        public_values = remove_secrets(values) if isinstance(values, Mapping) else values
        return original_update(config, public_values, *args, **kwargs)

    return Substitution(wandb.Config, "update", update_without_secrets)


def get_wandb_run() -> Any:
    """Return the run that the script has started in this process, or None."""
    return getattr(sys.modules.get("wandb"), "run", None)


def check_wandb_started() -> None:
    """Raise a DArFaceError if there is no run. The host catches a failure of `wandb.init` and trains without a log."""
    if get_wandb_run() is None:
        raise make_input_error(
            "using_wandb",
            "a Weights & Biases run",
            "none, because wandb.init failed with the error above",
            "Run `wandb login` or set WANDB_API_KEY, and check wandb_entity. Without network access, set "
            "WANDB_MODE=offline.",
        )
