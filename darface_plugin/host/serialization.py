"""Preparing a config's values for logs and stored files, which hold neither credentials nor Python objects."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from easydict import EasyDict
from torch import Tensor, nn

from darface_plugin.method.deformations import Deformation
from darface_plugin.method.deformer import AdversarialDeformer

MIN_MASKED_LENGTH = 8
"""Masking a shorter string would also alter unrelated log text."""

MAX_DESCRIPTION_DEPTH = 8

_SECRET_NAME = re.compile(r"(^|_)(key|apikey|token|secret|password|passwd|credentials?)(_|$)", re.IGNORECASE)


def remove_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `settings` without the strings that have a name such as `wandb_key`, at any depth."""
    public_settings = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            public_settings[str(key)] = remove_secrets(value)
        elif not _is_secret(key, value):
            public_settings[str(key)] = value
    return public_settings


def make_secret_filter(settings: Mapping[str, Any]) -> Callable[[logging.LogRecord], bool]:
    """Return a logging filter that masks the secrets of `settings`. The host logs its whole config."""
    secrets = [secret for secret in _iter_secrets(settings) if len(secret) >= MIN_MASKED_LENGTH]

    def mask_secrets(record: logging.LogRecord) -> bool:
        for secret in secrets:
            message = record.getMessage()
            if secret in message:
                record.msg = message.replace(secret, "(hidden)")
                record.args = ()
        return True

    return mask_secrets


def to_storable_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` after a JSON round trip, without secrets and without values that JSON cannot represent."""
    storable_settings = {}
    for key, value in remove_secrets(settings).items():
        with contextlib.suppress(TypeError, ValueError):
            storable_settings[key] = json.loads(json.dumps(convert_numpy_scalars(value)))
    return storable_settings


def convert_numpy_scalars(value: Any) -> Any:
    """Return `value` with Python numbers for its NumPy scalars, at any depth. No stored file can hold the latter."""
    if type(value) in (list, tuple):
        return type(value)(map(convert_numpy_scalars, value))
    if type(value) in (dict, EasyDict):
        return type(value)({key: convert_numpy_scalars(item) for key, item in value.items()})
    return value.item() if isinstance(value, np.generic) else value


def describe_object(value: Any, depth: int = 0) -> str:
    """Return the name and the plain attributes of a function or module, as text that is equal in every process.

    The text has no address, and none of the code or the tensor values.
    """
    value = convert_numpy_scalars(value)
    if value is None or isinstance(value, (str, int, float)):
        return repr(value)
    if isinstance(value, (Tensor, np.ndarray)):
        return f"array{list(value.shape)}"
    name = getattr(value, "__qualname__", type(value).__qualname__)
    if depth == MAX_DESCRIPTION_DEPTH:
        return name
    if isinstance(value, (list, tuple, nn.ModuleList)):
        return f"[{', '.join(describe_object(item, depth + 1) for item in value)}]"
    attributes = sorted(remove_secrets(_get_attributes(value)).items())
    return f"{name}({', '.join(f'{key}={describe_object(item, depth + 1)}' for key, item in attributes)})"


def _get_attributes(value: Any) -> Mapping[str, Any]:
    """Return what distinguishes `value` from other objects with its name."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, **value.keywords}
    if inspect.isfunction(value):
        attributes = dict(inspect.getclosurevars(value).nonlocals)
        if value.__defaults__:
            attributes["defaults"] = value.__defaults__
        if value.__name__ == "<lambda>":
            attributes.update(names=value.__code__.co_names, constants=value.__code__.co_consts)
        return attributes
    if not isinstance(value, nn.Module):
        return getattr(value, "__dict__", {}) if callable(value) and not inspect.isclass(value) else {}
    # A deformer's own attributes follow from the settings, which are recorded separately.
    inherited = vars(AdversarialDeformer() if isinstance(value, AdversarialDeformer) else nn.Module())
    attributes = {key: item for key, item in vars(value).items() if key not in inherited}
    if isinstance(value, Deformation):
        attributes["ranges"] = value.ranges
    return {**attributes, **dict(value.named_children())}


def _is_secret(key: object, value: object) -> bool:
    return isinstance(value, str) and bool(_SECRET_NAME.search(str(key)))


def _iter_secrets(settings: Mapping[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _iter_secrets(value)
        elif _is_secret(key, value):
            yield value
