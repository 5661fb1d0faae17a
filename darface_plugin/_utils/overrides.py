"""Settings given as `--set KEY=VALUE`."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import Any

from darface_plugin.errors import make_input_error

KEYWORD_VALUES = {"true": True, "false": False, "none": None}


def split_overrides(items: Iterable[str] | None) -> dict[str, str]:
    """Split each KEY=VALUE item. The values stay unparsed."""
    overrides = {}
    for item in items or ():
        key, equals, text = (part.strip() for part in item.partition("="))
        if not key or not equals:
            raise make_input_error("--set", "KEY=VALUE", repr(item), "Write it as in --set darface.recipe=paper.")
        overrides[key] = text
    return overrides


def parse_value(text: str, is_text: bool = False) -> Any:
    """Parse `text` as a Python literal, or return it unchanged. With `is_text`, 2027_01_04 and 1e3 stay strings.

    >>> parse_value("1e3"), parse_value("1e3", is_text=True), parse_value("None", is_text=True)
    (1000.0, '1e3', None)
    """
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        value = KEYWORD_VALUES.get(text.lower(), text)
    is_quoted_or_list = text.startswith(("'", '"', "["))
    if is_text and value is not None and not is_quoted_or_list:
        return text
    return value


def parse_plugin_overrides(items: Iterable[str] | None) -> dict[str, Any]:
    """Parse overrides for a command that has only plugin settings. The prefix `darface.` is optional."""
    return {key.removeprefix("darface."): parse_value(text) for key, text in split_overrides(items).items()}
