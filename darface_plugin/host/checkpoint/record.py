"""The record that identifies a run: its settings, without secrets, and a description of its classes."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from darface_plugin.data import ImageFolder, Source
from darface_plugin.data.source import read_file, sample_indices
from darface_plugin.errors import DArFaceError, make_input_error
from darface_plugin.host.checkpoint.files import RESOLVED_CONFIG_FILE, STATE_KEY, list_checkpoints, read_checkpoint
from darface_plugin.method.config import EARLIER_DEFAULTS
from darface_plugin.method.normalization import FACE_SIZE

RECORD_FILE = "run_record.json"
"""Holds the record when a fork writes checkpoints under its own file names."""

EXTENSION_KEYS = ("deformer", "consistency_loss")
"""The config keys whose values are Python objects for `attach`. A record holds their descriptions."""

FORMAT_1_RECIPE: dict[str, Any] = {
    "darface.ratios": (0.75, 0.15, 0.1),
    "darface.quality_probability": 0.2,
    "darface.quality_side": 12,
    "darface.quality_on_views": False,
    "darface.search": True,
    "darface.search_steps": 1,
    "darface.global_spread": 0.05,
    "darface.global_step": 0.06,
    "darface.global_limit": 0.3,
    "darface.local_warp": "bump",
    "darface.local_pose": True,
    "darface.control_pixels": 3.5,
    "darface.bump_pixels": 3.5,
    "darface.resolution": (10, 56),
    "darface.resolution_step": 0.1,
    "darface.ramp": 0.3,
    "darface.contrastive_weight": 0.7,
    "darface.weighting": "mean",
    "darface.view_weight": 2.0,
}
"""The values that recipe `darface` had in format 1, whose checkpoints do not record them."""

FORMAT_1_DEFAULTS: dict[str, Any] = {
    "darface.anchor_weight": 0,
    "darface.camera_views": 0,
    "darface.camera_clean": 0,
    "darface.curriculum": "steps",
    **{f"darface.{name}": value for name, value in EARLIER_DEFAULTS.items()},
    **dict.fromkeys(EXTENSION_KEYS),
}
"""For each setting that was added after format 1, the value that reproduces the behaviour without it."""

MISSING_SETTING_DEFAULTS: dict[str, Any] = {
    "darface.local_pose": False,
    "darface.view_weight": 1,
    "darface.quality_side": None,
    **FORMAT_1_DEFAULTS,
}
"""The same for every plugin setting that a record may lack."""

MAX_RECORD_BYTES = 2**31

_DERIVED_KEYS = ("num_image", "total_batch_size", "warmup_step", "total_step")

MIN_MATCHING_FRACTION = 0.25
DIGEST_LENGTH = 16

_CLASSES_REMEDY = "Resume with that run's data, or start a new run with --set output=DIR --set init_from=MODEL."


@dataclass(frozen=True)
class Record:
    """Each dict is flat, and is empty if it is unknown. The field names are stored keys."""

    settings: dict[str, Any] = field(default_factory=dict)
    """The values that the run trained with."""
    base: dict[str, Any] = field(default_factory=dict)
    """The values in the host's configs/base.py."""
    file: dict[str, Any] = field(default_factory=dict)
    """The values in the user's config file."""
    classes: dict[str, Any] = field(default_factory=dict)
    """The result of `describe_classes`."""
    image_size: Sequence[int] = (FACE_SIZE, FACE_SIZE)
    """The Plan's height and width. Releases that did not record them resized every image to this default."""


def read_record(output_directory: Path, has_stock_checkpoints: bool) -> Record:
    """Read the record from the checkpoint, or from the JSON files if the checkpoint has none."""
    checkpoint_paths = list_checkpoints(output_directory) if has_stock_checkpoints else {}
    saved_state = {}
    if checkpoint_paths:
        path = checkpoint_paths[min(checkpoint_paths)]  # Without a shared file system, this may not be rank 0's.
        saved_state = read_checkpoint(path, tensors=False).get(STATE_KEY, {})
    try:
        if "record" in saved_state:
            fields = json.loads(saved_state["record"])
        elif (path := output_directory / RECORD_FILE).exists():
            fields = json.loads(read_file(path, MAX_RECORD_BYTES))
        elif (path := output_directory / RESOLVED_CONFIG_FILE).exists():
            fields = {"settings": _read_resolved_config(path)}
        else:
            return Record(dict(FORMAT_1_DEFAULTS) if saved_state else {})
        fields["settings"] = {**MISSING_SETTING_DEFAULTS, **fields["settings"]}
        return Record(**fields)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        remedy = "Restore the file, or delete it and specify the settings."
        raise make_input_error(str(path), "the settings of a run", repr(error), remedy) from None


def _read_resolved_config(path: Path) -> dict[str, Any]:
    """Return the flattened settings in a resolved_config.json, without derived values and object reprs."""
    settings = json.loads(read_file(path, MAX_RECORD_BYTES))
    for key, value in settings.pop("darface").items():
        settings[f"darface.{key}"] = value
    return {key: value for key, value in settings.items() if key not in _DERIVED_KEYS and not _is_repr(value)}


def _is_repr(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"<.*>|[\w.]+\(.*\)", value, re.DOTALL))


class _ImageDigest(NamedTuple):
    """One sampled image. A checkpoint stores it as a list, in this order."""

    image_index: int
    digest: str
    label: int


def describe_classes(data: Source) -> dict[str, Any]:
    """Return the class names, if `data` has any, and the index, digest and label of a sample of its images."""
    sample = list(_compute_digests(data, sample_indices(len(data))))
    return {"names": getattr(data, "classes", None), "sample": sample}


def check_classes(data: Source, description: Mapping[str, Any]) -> None:
    """Raise a DArFaceError unless `data` has the classes of `description`, a result of `describe_classes`.

    Images may have been added, removed or repaired, if MIN_MATCHING_FRACTION of the sample remains with its labels.
    """
    if description["names"] and isinstance(data, ImageFolder):
        for label, (saved_name, current_name) in enumerate(zip_longest(description["names"], data.classes)):
            if saved_name != current_name:
                saved = f"{saved_name!r}, as in the checkpoint"
                raise make_input_error(f"Class {label} of rec", saved, repr(current_name), _CLASSES_REMEDY)

    sample = [_ImageDigest(*entry) for entry in description["sample"]]
    expected = {(image.digest, image.label) for image in sample}
    found = _find_sampled_images(data, sample)
    current_labels = dict(found)
    for digest, saved_label in expected - found:
        if digest in current_labels:
            received = f"an image of class {saved_label} in class {current_labels[digest]}"
            raise make_input_error("Classes of rec", "those of the checkpoint", received, _CLASSES_REMEDY)

    match_count = len(expected & found)
    if match_count < MIN_MATCHING_FRACTION * len(expected):
        received = f"{match_count} of {len(expected)} sampled images"
        raise make_input_error("rec", "the images that the checkpoint was trained on", received, _CLASSES_REMEDY)


def _find_sampled_images(data: Source, sample: Sequence[_ImageDigest]) -> set[tuple[str, int]]:
    """Return the digest and current label of the sampled images. It scans `data` only if one has changed index."""
    saved_indices = [image.image_index for image in sample if image.image_index < len(data)]
    found = {(image.digest, image.label) for image in _compute_digests(data, saved_indices)}
    if all((image.digest, image.label) in found for image in sample):
        return found

    candidate_indices: Iterable[int] = range(len(data))
    if isinstance(data, ImageFolder):
        sampled_labels = [image.label for image in sample]
        candidate_indices = np.flatnonzero(np.isin(data.labels, sampled_labels)).tolist()
    sampled_digests = {image.digest for image in sample}
    candidates = _compute_digests(data, candidate_indices)
    return {(image.digest, image.label) for image in candidates if image.digest in sampled_digests}


def _compute_digests(data: Source, indices: Iterable[int]) -> Iterator[_ImageDigest]:
    """Yield the digest of each readable image among `indices`."""
    for index in indices:
        try:
            encoded, label = data.read(index)
        except DArFaceError:
            continue
        yield _ImageDigest(index, hashlib.sha256(encoded).hexdigest()[:DIGEST_LENGTH], label)
