"""A model's input and output: choosing and verifying its preprocessing, and selecting its embeddings."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from darface_plugin.data.built_in import load_built_in_images
from darface_plugin.data.images import to_model_array
from darface_plugin.errors import make_input_error
from darface_plugin.method.normalization import Channels, Normalization
from darface_plugin.models.metadata import ModelMetadata

EmbedInputs = Callable[[np.ndarray], np.ndarray]
"""Maps preprocessed float32 images (N, 3, 112, 112) to float32 embeddings (N, D)."""

COMMON_NORMALIZATIONS = (
    Normalization(),
    Normalization.from_mean_std(0, 1),
    Normalization.from_mean_std(0, 255),
    Normalization.from_mean_std(127.5, 1),
    Normalization.from_mean_std((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
)

# Separability is d' of the genuine and impostor cosines. Published models reach about 4 to 6 with their own
# preprocessing, and at most 2.1 with a scale that is wrong by a factor of 127.5. Untrained networks reach about 1.
CONCLUSIVE_SEPARABILITY = 5.0
"""At or above this, the preprocessing is accepted without testing any other."""
MIN_INFORMATIVE_SEPARABILITY = 3.0
"""A model that stays below this with every preprocessing is too weak for the check."""
MIN_SEPARABILITY_RATIO = 0.7
"""A preprocessing is rejected below this fraction of the best separability."""
SUGGESTION_RATIO = 0.9
"""The error suggests each preprocessing that reaches this fraction of the best separability."""
MIN_COSINE_STD = 0.01
"""The floor of the denominator of d', so that almost identical embeddings do not count as separated."""


class Preprocessing(NamedTuple):
    """A model's normalization, and a phrase that says where it comes from."""

    normalization: Normalization
    source: str

    def format_description(self, model_path: object, device: object, notes: Sequence[str]) -> str:
        """Return one line with the model, its preprocessing and its device, and an indented line for each note."""
        summary = f"{model_path}: {format_normalization(self.normalization)} ({self.source}); device {device}"
        return "\n  ".join([summary, *notes])


class CosineStatistics(NamedTuple):
    """A model's cosines on genuine (same identity) and impostor pairs of the built-in faces."""

    genuine_mean: float
    impostor_mean: float
    impostor_max: float
    separability: float


def resolve_preprocessing(
    mean: Channels | None,
    std: Channels | None,
    bgr: bool | None,
    metadata: ModelMetadata | None,
    infer_from_graph: Callable[[], Normalization | None] = lambda: None,
) -> Preprocessing:
    """Take the preprocessing from the first source that has one: the arguments, `metadata`, the graph, the default.

    `mean` and `std` are resolved together, and `bgr` separately.
    """
    if mean is not None or std is not None:
        normalization = Normalization.from_mean_std(mean, std)
        source = "given"
    elif metadata:
        normalization = metadata.normalization
        source = "stored in the file"
    elif inferred := infer_from_graph():
        normalization = inferred
        source = "inferred from the graph"
    else:
        normalization = Normalization()
        source = "default"
    if bgr is None:
        bgr = metadata is not None and metadata.normalization.bgr
    elif source != "given":
        source += ", channel order given"
    normalization = normalization._replace(bgr=bgr)
    if metadata and format_normalization(metadata.normalization) != format_normalization(normalization):
        source += f"; the file stores {format_normalization(metadata.normalization)}"
    return Preprocessing(normalization, source)


def verify_preprocessing(
    embed_inputs: EmbedInputs, normalization: Normalization, model_path: str | os.PathLike[str] | None = None
) -> CosineStatistics:
    """Raise a DArFaceError if a common normalization separates the built-in faces much better than `normalization`.

    Return the statistics with `normalization`. The built-in faces are grey, so the channel order is not verified.
    With `model_path`, the error also shows the options for one of several models.
    """
    statistics = measure_cosines(embed_inputs, normalization)
    if statistics.separability >= CONCLUSIVE_SEPARABILITY:
        return statistics
    alternatives = {
        alternative: measure_cosines(embed_inputs, alternative).separability
        for alternative in COMMON_NORMALIZATIONS
        if alternative != normalization
    }
    best_separability = max(alternatives.values())
    is_comparable = statistics.separability >= MIN_SEPARABILITY_RATIO * best_separability
    if is_comparable or best_separability < MIN_INFORMATIVE_SEPARABILITY:
        return statistics

    ranking = sorted(alternatives, key=alternatives.__getitem__, reverse=True)
    suggestions = [
        f"{_format_options(alternative)} (separability {alternatives[alternative]:.1f})"
        for alternative in ranking
        if alternatives[alternative] >= SUGGESTION_RATIO * best_separability
    ]
    remedy = f"Pass {' or '.join(suggestions)}."
    if model_path:
        remedy += f" For one of several models, write {_format_options(ranking[0], prefix=f'{model_path}=')}."
    raise make_input_error(
        str(model_path or "The model"),
        "the preprocessing that the model was trained with",
        f"{format_normalization(normalization)}, with which its separability on the built-in faces is only "
        f"{statistics.separability:.1f}",
        remedy,
    )


def measure_cosines(embed_inputs: EmbedInputs, normalization: Normalization) -> CosineStatistics:
    """Embed 20 of the built-in faces with `normalization`, and summarize the cosines of all pairs."""
    images, labels = _load_verification_faces()
    embeddings = embed_inputs(normalization.apply(to_model_array(images))).astype(np.float64)
    first, second = np.triu_indices(len(images), 1)
    is_genuine = labels[first] == labels[second]
    with np.errstate(invalid="ignore"):  # The embeddings may be infinite.
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True).clip(min=1e-12)
    cosines = (embeddings[first] * embeddings[second]).sum(1)
    genuine = cosines[is_genuine]
    impostor = cosines[~is_genuine]
    pooled_std = np.sqrt((genuine.var(ddof=1) + impostor.var(ddof=1)) / 2)
    separability = float((genuine.mean() - impostor.mean()) / np.maximum(pooled_std, MIN_COSINE_STD))
    return CosineStatistics(
        genuine_mean=float(genuine.mean()),
        impostor_mean=float(impostor.mean()),
        impostor_max=float(impostor.max()),
        separability=separability if math.isfinite(separability) else 0.0,
    )


def format_normalization(normalization: Normalization) -> str:
    """Format a normalization as in `mean 127.5, std 127.5, RGB`."""
    channel_order = "BGR" if normalization.bgr else "RGB"
    return f"mean {_format_channels(normalization.mean)}, std {_format_channels(normalization.std)}, {channel_order}"


def _format_options(normalization: Normalization, prefix: str = "") -> str:
    return f"--mean {prefix}{_format_channels(normalization.mean)} --std {prefix}{_format_channels(normalization.std)}"


def _format_channels(values: Sequence[float]) -> str:
    distinct_values = values[:1] if len(set(values)) == 1 else values
    return ",".join(f"{value:g}" for value in distinct_values)


@functools.cache
def _load_verification_faces() -> tuple[np.ndarray, np.ndarray]:
    """Return two uint8 images of each of ten identities, the second of them mirrored, and their labels."""
    images, labels = load_built_in_images(r"s(01|05|09|13|17|21|25|29|33|37)/0[16]\.jpg")
    images[1::2] = images[1::2, :, ::-1]
    return images, labels
