"""The settings of a resumed run."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from darface_plugin.errors import Findings, make_input_error
from darface_plugin.host.checkpoint.record import EXTENSION_KEYS, FORMAT_1_DEFAULTS, FORMAT_1_RECIPE, Record
from darface_plugin.host.plan.config import PLUGIN_PREFIX, Layers
from darface_plugin.host.serialization import to_storable_settings

_INVOCATION_KEYS = ("resume", "output", "allow_resume_changes")
"""These never come from the checkpoint."""

CHANGEABLE_KEYS = {
    *_INVOCATION_KEYS,
    # The schedule.
    *("batch_size", "gradient_acc", "lr", "num_image", "num_epoch", "warmup_epoch"),
    # The machine's resources.
    *("fp16", "sample_rate", "dali", "num_workers", "darface.tune"),
    # Paths, checkpoints and validation.
    *("rec", "init_from", "save_all_states", "checkpoint_interval_minutes", "val_targets", "val_directory", "verbose"),
    # Logging.
    *("frequent", "using_wandb", "notes", "suffix_run_name", "save_artifacts"),
    *("wandb_key", "wandb_entity", "wandb_project", "wandb_log_all", "wandb_resume"),
}
"""The settings that a resume may change. A fork's own must be listed in `allow_resume_changes`."""


def merge_saved_settings(
    layers: Layers, record: Record, read_keys: Collection[str], findings: Findings
) -> dict[str, Any]:
    """Return the settings of `record` with the requested changes. A change that is not allowed is a problem."""
    settings = {**layers.base, **layers.file, **layers.overrides}
    current_values = to_storable_settings(settings)
    requested_keys = _find_requested_keys(layers, record, current_values)
    allowed_keys = settings["allow_resume_changes"]
    changeable_keys = CHANGEABLE_KEYS.union(map(str, allowed_keys) if isinstance(allowed_keys, (list, tuple)) else ())

    if uncompared_keys := (settings.keys() & read_keys) - current_values.keys() - changeable_keys:
        findings.notes.append(
            f"The checkpoint stores neither secrets nor Python objects, so these settings are not compared with it: "
            f"{', '.join(sorted(uncompared_keys))}."
        )
    is_format_1_without_record = record.settings == FORMAT_1_DEFAULTS
    if is_format_1_without_record and settings.get(f"{PLUGIN_PREFIX}recipe", "darface") == "darface":
        settings = {**FORMAT_1_RECIPE, **settings}

    # A key that a complete record lacks was not set in that run.
    unset_values = dict.fromkeys(requested_keys.intersection(read_keys)) if record.base else {}
    for key, saved_value in {**unset_values, **record.settings}.items():
        is_used = key in settings or key in read_keys or key.startswith(PLUGIN_PREFIX)
        is_unchanged = key in current_values and current_values[key] == saved_value
        if not is_used or is_unchanged:
            continue
        if key not in requested_keys:
            settings[key] = saved_value
        elif key in current_values and key not in changeable_keys:
            findings.problems.append(_describe_forbidden_change(key, saved_value, current_values[key]))
            settings[key] = saved_value

    # The file may move, but a run cannot switch between fine-tuning and training from scratch.
    saved_init_from = record.settings.get("init_from", settings["init_from"])
    if bool(saved_init_from) != bool(settings["init_from"]):
        settings["init_from"] = saved_init_from
    return settings


def _find_requested_keys(layers: Layers, record: Record, current_values: Mapping[str, Any]) -> set[str]:
    """Return the keys whose current value takes priority over the saved one.

    A config file requests a value only if it was edited since the save. Otherwise an earlier `--set` still holds.
    """
    saved_file_values = {**(record.base or to_storable_settings(layers.base)), **record.file}
    file_keys = (layers.base.keys() - record.file.keys()) | layers.file.keys()
    edited_keys = {key for key in file_keys if current_values.get(key) != saved_file_values.get(key)}
    # An extension cannot be restored from its description, so omitting one requests its removal.
    requested_keys = {*edited_keys, *layers.overrides, *_INVOCATION_KEYS, *EXTENSION_KEYS}
    if not record.base:  # The record does not say what the file contained.
        requested_keys.update(layers.file)
    if current_values["num_classes"] is None:
        requested_keys.discard("num_classes")
    return requested_keys


def _describe_forbidden_change(key: str, saved_value: Any, current_value: Any) -> str:
    remedy = (
        "Omit it to resume that run, or start a new run with --set output=DIR. "
        f"""If the change is intended, add --set "allow_resume_changes=['{key}']"."""
    )
    return str(make_input_error(key, f"{saved_value!r}, as in the checkpoint", repr(current_value), remedy))
