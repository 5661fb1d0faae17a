"""Reading the plugin's settings from a mapping or from a host config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from darface_plugin.errors import DArFaceError, is_probable_typo, make_input_error, make_unknown_name_error
from darface_plugin.method.config import DArFaceConfig, check_setting, make_not_a_mapping_error

ATTACH_KEYS = ("darface", "seed", "total_step", "init_from", "frequent", "output")
"""The keys that `attach` reads from a host config, besides the settings."""

HOST_CONFIG_MARKERS = ("darface", "network", "rec", "batch_size", "lr", "num_classes", "num_epoch", "embedding_size")
"""A mapping with one of these keys is a host config, and may have keys that are not settings."""


def extract_settings(cfg: Any, *, is_config: bool = False) -> dict[str, Any]:
    """Read the plugin's explicit settings from a DArFaceConfig, a mapping of settings or a host config.

    `cfg` is a host config if `is_config` is set, if it is not a mapping, or if it has one of HOST_CONFIG_MARKERS.
    There, the settings are those under `darface`, and any top-level keys that are not the fork's own. In any other
    mapping, an unknown key is an error.

    Returns:
        The settings by name. DArFaceConfig validates their values.

    Raises:
        DArFaceError: If a key is unknown, or the recipe is given twice with different values.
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
        if name not in cfg or (is_config and not _is_plugin_setting(name, cfg[name])):
            continue
        if settings.setdefault(name, cfg[name]) != cfg[name] and name == "recipe":
            received = f"{cfg[name]!r}, and {settings[name]!r} in darface"
            raise make_input_error(name, "one value", received, "Specify it once.")
    return settings


def _is_plugin_setting(name: str, value: Any) -> bool:
    """Tell a top-level setting from a fork's own key of the same name, such as `margin` or `global_step`."""
    if name == "global_step":
        return False
    try:
        check_setting(name, value)
    except DArFaceError:
        # An invalid value under a name that is specific to the plugin is the user's error, and must be reported.
        return name == "recipe" or ("_" in name and name != "total_steps")
    return True
