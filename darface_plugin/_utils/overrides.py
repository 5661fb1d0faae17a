"""Settings given as `--set KEY=VALUE`."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from typing import Any

from darface_plugin.errors import make_input_error

_VARIANT_TOKEN = re.compile(r"(?:[^\s,(\[]|[(\[][^)\]]*[)\]]?)+")  # Commas and spaces in brackets do not separate.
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


def parse_variants(text: str) -> dict[str, dict[str, Any]]:
    """Parse a list of recipes, each followed by any KEY=VALUE settings of its own. Return the settings by name.

    >>> parse_variants("off, darface resolution=(8, 40)")
    {'off': {'recipe': 'off'}, 'darface resolution=(8,40)': {'recipe': 'darface', 'resolution': (8, 40)}}
    """
    token_lists: list[list[str]] = []
    for token in _VARIANT_TOKEN.findall(re.sub(r"\s*=\s*", "=", text)):
        if "=" not in token:
            token_lists.append([token])
        elif token_lists and not token.startswith(("recipe=", "darface.recipe=")):
            token_lists[-1].append("".join(token.split()))
        else:
            raise make_input_error("--recipes", "a recipe's name", repr(token), 'Write "off,darface search=False".')
    return {" ".join(tokens): {"recipe": tokens[0], **parse_plugin_overrides(tokens[1:])} for tokens in token_lists}
