"""Reading and writing a network's weights as a PyTorch or safetensors file, without executing code from it."""

from __future__ import annotations

import copy
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from darface_plugin._utils.files import atomic_write
from darface_plugin.errors import make_input_error
from darface_plugin.models.metadata import METADATA_KEY, ModelMetadata, check_model_format, is_onnx, is_safetensors
from darface_plugin.models.tensor_files import Placeholder, TensorFile, load_without_code

_WRAPPER_PREFIX = re.compile(r"(?<![^.])(module|_orig_mod)\.")
"""The key components that DistributedDataParallel and `torch.compile` insert."""
_SAVE_REMEDY = "Save it with torch.save(backbone.state_dict(), path)."
_MAX_LISTED_KEYS = 3


def read_weights(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Read every tensor in a file onto the CPU. The keys of nested dicts, such as `state_dict`, become prefixes."""
    check_model_format(path)
    if is_onnx(path):
        raise make_input_error(str(path), "PyTorch weights", "an ONNX model", "To train that, use darface finetune.")
    try:
        tensor_file = TensorFile(load_file(path), []) if is_safetensors(path) else load_without_code(path)
    except Exception as error:  # A corrupt pickle can raise almost any exception type.
        received = "a damaged file, or one of an unknown format"
        raise make_input_error(str(path), "a state dict", received, _SAVE_REMEDY) from error
    weights = _flatten_tensors(tensor_file.content)
    if not weights:
        unknown_globals = tensor_file.unknown_globals
        received = f"other objects, such as a pickled {unknown_globals[0]}" if unknown_globals else "no named tensors"
        raise make_input_error(str(path), "a state dict", received, _SAVE_REMEDY)
    return _strip_wrapper_prefixes(weights)


def select_network_weights(
    weights: Mapping[str, Tensor], expected_keys: Collection[str], source: object
) -> dict[str, Tensor]:
    """Return the tensors under the prefix that most of `expected_keys` have in `weights`, with that prefix removed.

    A typical prefix is `state_dict.model.`. `source` names the file in the error for two equally likely prefixes.
    """
    expected_keys = set(expected_keys)
    prefix_counts: Counter[str] = Counter()
    for key in weights:
        for boundary in re.finditer(r"^|\.", key):
            if key[boundary.end() :] in expected_keys:
                prefix_counts[key[: boundary.end()]] += 1
    ranking = prefix_counts.most_common(2)
    if len(ranking) == 2 and ranking[0][1] == ranking[1][1]:
        received = f"one under {ranking[0][0]!r} and one under {ranking[1][0]!r}"
        raise make_input_error(str(source), "one network", received, _SAVE_REMEDY)
    prefix = ranking[0][0] if ranking else ""
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


def apply_weights(module: nn.Module, weights: Mapping[str, Tensor], source: str | os.PathLike[str]) -> None:
    """Load `weights` into `module` strictly, except that BatchNorm's counters are optional.

    On a mismatch, raise a DArFaceError that names `source` and the keys, and leave `module` unchanged.
    """
    module_state = module.state_dict()
    expected = _strip_wrapper_prefixes(module_state)
    received = {key: value for key, value in expected.items() if key.endswith("num_batches_tracked")}
    received.update(select_network_weights(_strip_wrapper_prefixes(weights), expected, source))
    mismatches = _describe_mismatches(expected, received)
    if mismatches:
        raise make_input_error(
            str(source),
            f"the {len(expected)} tensors of this {type(module).__name__}",
            "; ".join(mismatches),
            "Choose the network and embedding size that the file was trained with.",
        )
    module.load_state_dict({key: received[stripped_key] for key, stripped_key in zip(module_state, expected)})


def load_weights(module: nn.Module, path: str | os.PathLike[str]) -> None:
    """Read the weights in `path` and load them into `module` with `apply_weights`."""
    apply_weights(module, read_weights(path), path)


def to_plain_state_dict(state: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the state dict whose tensors are on the CPU and in the contiguous memory format."""
    plain_state = copy.copy(state)
    for key, value in state.items():
        if isinstance(value, Tensor):
            plain_state[key] = value.cpu().clone(memory_format=torch.contiguous_format)
    return plain_state


def write_weights_file(module: nn.Module, path: Path, metadata: ModelMetadata) -> None:
    """Write the state dict of `module` atomically, with `metadata`, in the format that the extension selects."""
    state: Any = to_plain_state_dict(module.state_dict())
    entries = {METADATA_KEY: metadata.to_json()}
    with atomic_write(path) as file:
        if is_safetensors(path):
            file.write(save(state, entries))
        else:
            # `_metadata` holds a dict for each submodule. It is not a key, so strict loading is unaffected.
            state._metadata[""].update(entries)
            torch.save(state, file)


def _flatten_tensors(content: Any) -> dict[str, Tensor]:
    """Collect the tensors of nested dicts under dotted keys, in order. The dicts may contain cycles."""
    tensors = {}
    visited_ids = set()
    stack = [("", content)]
    while stack:
        prefix, value = stack.pop()
        if isinstance(value, Tensor) and prefix:
            tensors[prefix.removesuffix(".")] = value
        elif isinstance(value, dict) and not isinstance(value, Placeholder) and id(value) not in visited_ids:
            visited_ids.add(id(value))
            stack += [(f"{prefix}{key}.", item) for key, item in reversed(value.items()) if isinstance(key, str)]
    return tensors


def _strip_wrapper_prefixes(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {_WRAPPER_PREFIX.sub("", key): value for key, value in state.items()}


def _describe_mismatches(expected: Mapping[str, Tensor], received: Mapping[str, Tensor]) -> list[str]:
    """Return one phrase for each type of mismatch that occurs, with a count and the first keys."""
    keys_by_mismatch = {
        "missing": [key for key in expected if key not in received],
        "unexpected": [key for key in received if key not in expected],
        "of another shape": [
            f"{key} is {tuple(received[key].shape)}, not {tuple(value.shape)}"
            for key, value in expected.items()
            if key in received and received[key].shape != value.shape
        ],
    }
    return [f"{len(keys)} {mismatch} ({_format_keys(keys)})" for mismatch, keys in keys_by_mismatch.items() if keys]


def _format_keys(keys: list[str]) -> str:
    ellipsis = ", ..." if len(keys) > _MAX_LISTED_KEYS else ""
    return ", ".join(keys[:_MAX_LISTED_KEYS]) + ellipsis
