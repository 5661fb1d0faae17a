"""Reading the plugin's settings from a mapping or from a host config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from darface_plugin.errors import DArFaceError, is_probable_typo, make_input_error, make_unknown_name_error
from darface_plugin.method.config import DArFaceConfig, make_not_a_mapping_error

ATTACH_KEYS = ("darface", "seed", "total_step", "init_from", "frequent", "output", "deformer", "consistency_loss")
"""The keys that `attach` reads from a host config, besides the settings."""

HOST_CONFIG_MARKERS = ("darface", "network", "rec", "batch_size", "lr", "num_classes", "num_epoch", "embedding_size")
"""A mapping with one of these keys is a host config, and may have keys that are not settings."""


AMBIGUOUS_NAMES = ("ratios", "search", "resolution", "curriculum", "ramp", "weighting", "bgr", "margin", "tune")
"""Settings whose names a fork may use for its own purposes. A host config can give them only under `darface`."""


def extract_settings(cfg: Any, *, is_config: bool = False) -> dict[str, Any]:
    """Read the plugin's explicit settings from a DArFaceConfig, a mapping of settings or a host config.

    `cfg` is a host config if `is_config` is set, if it is not a mapping, or if it has one of HOST_CONFIG_MARKERS.
    There, the settings are those under `darface`, and top-level keys whose names are specific to the plugin. In any
    other mapping, an unknown key is an error.

    Returns:
        The settings by name. DArFaceConfig validates their values.

    Raises:
        DArFaceError: If a key is unknown or ambiguous, or the recipe is given twice with different values.
    """
    if cfg is None:
        return {}
    if isinstance(cfg, DArFaceConfig):
        return dict(cfg.explicit_settings)
    if isinstance(cfg, str):
        raise make_input_error("cfg", "settings or the host's config", repr(cfg), f"Pass DArFaceConfig({cfg!r}).")
    setting_names = [name for name in DArFaceConfig.get_field_names() if name != "seed"]
    if not isinstance(cfg, Mapping):
        cfg = {name: getattr(cfg, name) for name in ("darface", *setting_names) if hasattr(cfg, name)}
        is_config = True
    is_config = is_config or any(marker in cfg for marker in HOST_CONFIG_MARKERS)

    for key in cfg:
        is_known = key in setting_names or key in ATTACH_KEYS
        if not is_known and (not is_config or is_probable_typo(str(key), ["darface", "recipe"])):
            error = make_unknown_name_error("DArFace setting", key, [*setting_names, "darface"])
            raise DArFaceError(f"{error} In a config with other keys, put the settings under the key 'darface'.")

    nested = cfg.get("darface") or {}
    if not isinstance(nested, (Mapping, DArFaceConfig)):
        raise make_not_a_mapping_error(nested)
    settings = dict(nested if isinstance(nested, Mapping) else nested.explicit_settings)
    for name in setting_names:
        if name in cfg and not (is_config and name in (*AMBIGUOUS_NAMES, "global_step")):
            settings.setdefault(name, cfg[name])
    if cfg.get("recipe", settings.get("recipe")) != settings.get("recipe"):
        received = f"{cfg['recipe']!r}, and {settings['recipe']!r} in darface"
        raise make_input_error("recipe", "one value", received, "Specify it once.")
    for name in AMBIGUOUS_NAMES:
        if name in cfg and name not in settings:
            _check_ambiguous_key(name, cfg[name], settings)
    return settings


def merge_settings(first: Mapping[str, Any], second: Mapping[str, Any], second_source: str) -> DArFaceConfig:
    """Return the config with the explicit settings of both mappings, which must not contradict each other."""
    first_config = DArFaceConfig(**first)
    second_config = DArFaceConfig(**second)
    for name in first.keys() & second.keys():
        if getattr(first_config, name) != getattr(second_config, name):
            received = f"{second[name]!r} from {second_source}"
            raise make_input_error(f"darface.{name}", repr(first[name]), received, "Set it only once.")
    return DArFaceConfig(**{**first, **second})


def _check_ambiguous_key(name: str, value: Any, settings: Mapping[str, Any]) -> None:
    """Refuse a top-level key that, read as a setting, would be valid and would change the run."""
    config = DArFaceConfig(**settings)
    try:
        changed_config = DArFaceConfig(**{**settings, name: value})
    except DArFaceError:
        return
    if changed_config != config:
        raise DArFaceError(
            f"The config's top-level key {name}={value!r} has the name of a DArFace setting. If it is that setting, "
            f"move it under the key 'darface'. If it is your own, also give {name!r} under 'darface', where its "
            f"default is {getattr(config, name)!r}."
        )
