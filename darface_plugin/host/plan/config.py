"""The settings of a run in three layers (the host's base config, the user's config file and `--set`), and on a resume.

Each layer is a flat dict, with the plugin's settings under `darface.KEY`.
"""

from __future__ import annotations

import copy
import os
import runpy
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from easydict import EasyDict

from darface_plugin._utils.host_directory import import_from_host
from darface_plugin._utils.overrides import parse_value
from darface_plugin.errors import DArFaceError, Findings, is_probable_typo, make_input_error, make_unknown_name_error
from darface_plugin.host.checkpoint.record import EXTENSION_KEYS, FORMAT_1_DEFAULTS, FORMAT_1_RECIPE, Record
from darface_plugin.host.scripts import HostCode
from darface_plugin.host.serialization import convert_numpy_scalars, describe_object, to_storable_settings
from darface_plugin.method.config import RECIPES, DArFaceConfig
from darface_plugin.method.settings import AMBIGUOUS_NAMES, extract_settings, merge_settings
from darface_plugin.plugin.options import check_extensions

PLUGIN_PREFIX = "darface."
DERIVED_KEYS = ("num_classes", "num_image")
INTERVAL_KEYS = ("frequent", "verbose")
"""The steps between two log lines, and between two validations. 0 means never."""
DEFAULTS: dict[str, Any] = {
    "rec": None,
    "num_classes": None,
    "num_image": None,
    "num_epoch": None,
    "warmup_epoch": 0,
    "init_from": None,
    "val_targets": [],
    "val_directory": None,
    "checkpoint_interval_minutes": 30,
    "allow_resume_changes": [],
    "notes": None,  # train_v2.py passes it to wandb.init.
    **dict.fromkeys(EXTENSION_KEYS),
}
"""Values for the keys that the host's base config omits."""

_PATH_KEYS = ("rec", "output", "init_from", "val_directory")
_TEXT_KEYS = (*_PATH_KEYS, "notes")
_UNREAD = "which neither the host's code nor darface-plugin reads"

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


class Layers(NamedTuple):
    """The sources of settings, in increasing order of priority."""

    base: Mapping[str, Any]
    file: Mapping[str, Any]
    overrides: Mapping[str, Any]


def read_layers(
    config_path: Path, host: Path, overrides: Mapping[str, str], code: HostCode, findings: Findings
) -> Layers:
    """Read and flatten the three layers. A setting that would have no effect is reported in `findings`."""
    base_config = {**DEFAULTS, **import_from_host(host, "configs.base").config, "save_all_states": True}
    file_config = _read_config_file(config_path)
    if "darface" in file_config:
        base_config.pop("darface", None)
    computed_keys = code.written_keys - set(base_config)
    host_keys = {*DEFAULTS, "output", "resume", *code.read_keys} - computed_keys - {"darface"}
    known_keys = host_keys | set(DArFaceConfig.get_field_names())
    file = _flatten_config(file_config, host_keys)
    base = _flatten_config(base_config, host_keys | set(AMBIGUOUS_NAMES).intersection(get_plugin_settings(file)))

    for key, value in file.items():
        if key in host_keys or key.startswith(PLUGIN_PREFIX):
            continue
        with findings.collect_problems():
            if key in base and base[key] != value:
                expected = f"{base[key]!r}, as the host's code does not read it"
                raise make_input_error(key, expected, value, "Edit the script.")
            if key not in base and key not in code.written_keys and is_probable_typo(key, known_keys):
                raise make_unknown_name_error("setting", key, known_keys)
            findings.notes.append(f"{config_path.name} sets {key}, {_UNREAD}.")

    file_values = {**base, **file}
    parsed_overrides = {}
    for name, text in overrides.items():
        key = PLUGIN_PREFIX + name if name in known_keys - host_keys else name
        with findings.collect_problems():
            if key not in host_keys and not key.startswith(PLUGIN_PREFIX):
                if key not in file_values:
                    raise make_unknown_name_error("setting", key, known_keys)
                raise make_input_error(f"--set {key}", "a setting with an effect", f"one {_UNREAD}", "Edit the script.")
            is_text = key in _TEXT_KEYS or isinstance(file_values.get(key), str)
            parsed_overrides[key] = _normalize_value(key, parse_value(text, is_text))

    recipe_key = f"{PLUGIN_PREFIX}recipe"
    overrides_recipe = parsed_overrides.get(recipe_key) not in (None, file_values.get(recipe_key))
    if overrides_recipe and all(PLUGIN_PREFIX + key in file_values for key in RECIPES["paper"]):
        findings.problems.append(f"--set recipe would have no effect, as {config_path.name} sets all of its values.")
    return Layers(base, file, parsed_overrides)


def extract_extensions(layers: Layers, code: HostCode, findings: Findings) -> tuple[Layers, dict[str, Any]]:
    """Return `layers` with a description in place of each object of EXTENSION_KEYS, and those objects.

    The deformer's own settings count as settings of the config file.
    """
    settings = {**layers.base, **layers.file, **layers.overrides}
    # A fork may have a plain setting of its own under one of these names.
    keys = [key for key in EXTENSION_KEYS if callable(settings[key]) or key not in code.read_keys]
    extensions = {key: settings[key] for key in keys if settings[key] is not None}
    file = dict(layers.file)
    with findings.collect_problems():
        check_extensions(extensions.get("deformer"), extensions.get("consistency_loss"))
        if "deformer" in extensions:
            deformer_settings = extensions["deformer"].explicit_settings
            file.update({PLUGIN_PREFIX + name: value for name, value in deformer_settings.items()})
            merge_settings(get_plugin_settings(settings), deformer_settings, "the deformer")

    def describe_extensions(layer: Mapping[str, Any]) -> dict[str, Any]:
        return {**layer, **{key: describe_object(layer[key]) for key in keys if callable(layer.get(key))}}

    return Layers(describe_extensions(layers.base), describe_extensions(file), layers.overrides), extensions


def get_plugin_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the plugin's part of the flat `settings`, without the prefix."""
    return {key.removeprefix(PLUGIN_PREFIX): value for key, value in settings.items() if key.startswith(PLUGIN_PREFIX)}


def register_config_module(settings: Mapping[str, Any], config_path: Path, extensions: Mapping[str, Any]) -> str:
    """Put the flat `settings` into `sys.modules`, and return the path under which the host's `get_config` finds them.

    `get_config` imports only from the package `configs`. It gets a copy of `settings`, and `extensions` as they are.
    """
    name = "base_config" if config_path.stem == "base" else config_path.stem
    host_settings = {key: value for key, value in settings.items() if not key.startswith(PLUGIN_PREFIX)}
    module = ModuleType(f"configs.{name}")
    vars(module)["config"] = EasyDict(copy.deepcopy(host_settings), **extensions, darface=get_plugin_settings(settings))
    sys.modules[module.__name__] = module
    return f"configs/{name}.py"


def build_host_config(settings: Mapping[str, Any], config_path: Path, host: Path) -> dict[str, Any]:
    """Return what the host's `get_config` makes of `settings`. It fills in `output`, and a fork's may do more."""
    get_config = import_from_host(host, "utils.utils_config").get_config
    host_config = get_config(register_config_module(settings, config_path, {}))
    return copy.deepcopy(dict(host_config))


def _flatten_config(config: Mapping[str, Any], host_keys: set[str]) -> dict[str, Any]:
    """Move the plugin's settings, whether nested or at the top level, to keys with PLUGIN_PREFIX."""
    candidates = {key: value for key, value in config.items() if key not in host_keys}
    plugin_settings = extract_settings(candidates, is_config=True)
    flat_config = {PLUGIN_PREFIX + key: value for key, value in plugin_settings.items()}
    for key, value in config.items():
        is_plugin_setting = key == "darface" or (
            key in plugin_settings and key not in (*AMBIGUOUS_NAMES, "global_step")
        )
        if key in host_keys or not is_plugin_setting:
            flat_config[key] = value
    return {key: _normalize_value(key, value) for key, value in flat_config.items()}


def _normalize_value(key: str, value: Any) -> Any:
    if key in _PATH_KEYS and isinstance(value, (str, os.PathLike)):
        return os.path.expanduser(value)
    if isinstance(value, np.ndarray) and (key == "margin_list" or key.startswith(PLUGIN_PREFIX)):
        return value.tolist()  # A fork's own arrays stay arrays.
    return convert_numpy_scalars(value)


def _read_config_file(path: Path) -> Mapping[str, Any]:
    remedy = "Start from a file in the host's configs/."
    try:
        config = runpy.run_path(str(path), run_name="configs.job").get("config")
    except DArFaceError:
        raise
    except Exception as error:
        received = f"{type(error).__name__}: {error}"
        raise make_input_error(str(path), "a Python file that runs", received, remedy) from error
    if not isinstance(config, Mapping):
        raise make_input_error(str(path), "a mapping named `config`", type(config).__name__, remedy)
    return config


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
