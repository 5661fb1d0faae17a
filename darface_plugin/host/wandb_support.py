"""Making the host's Weights & Biases logging work. `wandb` is imported only if `using_wandb` is set."""

from __future__ import annotations

import importlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from darface_plugin.errors import make_input_error
from darface_plugin.host.compat.repairs import Substitution
from darface_plugin.host.serialization import remove_secrets

logger = logging.getLogger("darface")

PLACEHOLDERS = {"wandb_key": "X" * 40, "wandb_entity": "entity", "wandb_project": "project"}
"""The values in the host's configs/base.py."""


def clear_wandb_placeholders(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with None for each placeholder, so that wandb uses its environment and its stored login."""
    cleared_settings = dict(settings)
    for key, placeholder in PLACEHOLDERS.items():
        if settings.get(key) == placeholder:
            cleared_settings[key] = None
    return cleared_settings


def iterate_wandb_substitutions() -> Iterator[Substitution]:
    """Keep secrets out of the uploaded config, and keep a failure of wandb from ending the run before it can save.

    A scheduler sends SIGTERM to every process of a job, so wandb's service process exits during the last step.
    """
    wandb = importlib.import_module("wandb")
    has_warned = False

    def update_without_secrets(original_update: Callable, config: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        public_values = remove_secrets(values) if isinstance(values, Mapping) else values
        return original_update(config, public_values, *args, **kwargs)

    def call_without_raising(original: Callable, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_warned
        try:
            return original(*args, **kwargs)
        except Exception as error:  # The type depends on wandb's version, and on when its service exited.
            if not has_warned:
                logger.warning("Weights & Biases failed in %s, so its log is incomplete: %r", original.__name__, error)
            has_warned = True

    yield Substitution(wandb.Config, "update", update_without_secrets)
    yield Substitution(wandb, "teardown", call_without_raising)
    for method_name in ("log", "log_artifact", "finish"):
        yield Substitution(wandb.sdk.wandb_run.Run, method_name, call_without_raising)


def finish_wandb_run() -> None:
    """End the script's run, and wandb's service, whose exit handler would otherwise raise if it is dead."""
    if wandb_run := get_wandb_run():
        wandb_run.finish()
        sys.modules["wandb"].teardown()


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
