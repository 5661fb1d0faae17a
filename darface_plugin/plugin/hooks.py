"""Hooks on the user's modules that do not prevent pickling or copying them."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle


class PicklableHook:
    """Wraps `function`. A copy of the module gets a hook that does nothing and that loads without this package."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __reduce__(self) -> tuple:
        # Logging at level NOTSET is a no-op from the standard library that accepts any arguments.
        return partial, (logging.getLogger("darface").log, logging.NOTSET, "")


def register_argument_hook(module: nn.Module, function: Callable[[tuple, dict], tuple]) -> RemovableHandle:
    """Call `function(args, kwargs)` before each call of `module`. Its result replaces `args`.

    Before torch 2, a hook cannot see keyword arguments, so `kwargs` is empty.
    """
    if torch.__version__ < "2":
        return module.register_forward_pre_hook(PicklableHook(lambda _, args: function(args, {})))
    hook = PicklableHook(lambda _, args, kwargs: (function(args, kwargs), kwargs))
    return module.register_forward_pre_hook(hook, with_kwargs=True)


def register_metadata_hooks(
    module: nn.Module, on_save: Callable[[dict], None], on_load: Callable[[dict], None]
) -> list[RemovableHandle]:
    """Pass the module's entry in `state_dict()._metadata` to `on_save` and, in `load_state_dict`, to `on_load`.

    torch.save keeps that attribute, so it stores state without adding a key that a strict load would reject.
    """
    return [
        module._register_state_dict_hook(PicklableHook(lambda _, state, prefix, metadata: on_save(metadata))),
        module._register_load_state_dict_pre_hook(PicklableHook(lambda state, prefix, metadata, *_: on_load(metadata))),
    ]
