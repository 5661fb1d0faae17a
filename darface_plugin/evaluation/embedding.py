"""Embedding images with the host's preprocessing: RGB in [-1, 1], and the sum of the image and its mirror."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from darface_plugin._utils.imports import import_opencv
from darface_plugin._utils.parallel import get_core_count, track_progress
from darface_plugin.data.framing import check_aligned
from darface_plugin.data.images import read_image, to_model_array
from darface_plugin.errors import make_input_error
from darface_plugin.method.normalization import FACE_SIZE
from darface_plugin.models.loading import Embed, LoadedModel

if TYPE_CHECKING:  # Evaluating an ONNX model does not import torch.
    import torch
    from torch import nn

BATCH_SIZE = 32
MAX_DECODING_THREAD_COUNT = 8

ImageLoader = Callable[[int], np.ndarray]
"""Maps an index to one uint8 RGB image (112, 112, 3). It is called from several threads."""


class Embeddings(NamedTuple):
    """The embeddings of N images."""

    vectors: np.ndarray
    """Float32 (N, D): the raw embedding of each image plus that of its mirror."""
    norms: np.ndarray
    """(N,): the mean norm of those two embeddings."""


def module_embedder(module: nn.Module, device: torch.device | str) -> Embed:
    """Wrap a network as the `embed` argument of the protocols.

    Args:
        module: Maps images (N, 3, 112, 112) in [-1, 1] to embeddings (N, D). It is moved to `device`.
        device: The device on which the network runs.

    Returns:
        A function that runs `module` in eval mode without gradients, and restores its modes after each call.
    """
    from darface_plugin.models.networks import run_frozen_network

    module.to(device)
    return lambda images: run_frozen_network(module, images, device)


def make_file_loader(paths: Sequence[Path], directory: Path, *, aligned: bool) -> ImageLoader:
    """Return a loader of `paths`. Unless `aligned`, raise a DArFaceError about `directory` if they are unaligned."""
    if not aligned:
        check_aligned(lambda index: read_image(paths[index], None), len(paths), str(directory))
    return lambda index: read_image(paths[index])


def make_downsampling_loader(load_image: ImageLoader, side: int) -> ImageLoader:
    """Return a loader that downsamples by area to `side` pixels, and then upsamples bilinearly to 112 x 112."""
    cv2 = import_opencv()

    def load_downsampled(index: int) -> np.ndarray:
        downsampled = cv2.resize(load_image(index), (side, side), interpolation=cv2.INTER_AREA)
        return cv2.resize(downsampled, (FACE_SIZE, FACE_SIZE), interpolation=cv2.INTER_LINEAR)

    return load_downsampled


def name_downsample_conditions(downsample: Sequence[int]) -> dict[str, int]:
    """Return the sides by condition name, as in `{"16px": 16}`. Raise a DArFaceError unless each is from 1 to 111."""
    for side in downsample:
        if not isinstance(side, int) or not 1 <= side < FACE_SIZE:
            expected = f"sides from 1 to {FACE_SIZE - 1} pixels"
            raise make_input_error("downsample", expected, side, "The paper uses 8 and 16.")
    return {f"{side}px": side for side in downsample}


def embed_images(
    embed: Embed, load_image: ImageLoader, count: int, *, title: str, progress: bool = False
) -> Embeddings:
    """Embed images and their mirrors, with two batches in memory at a time.

    Args:
        embed: The model.
        load_image: Loads the images 0 to `count` - 1.
        count: The number of images.
        title: Names the images in the progress bar and in error messages.
        progress: Report progress on standard error.

    Returns:
        The embeddings and their norms.

    Raises:
        DArFaceError: If the model's output has the wrong shape, or an embedding is NaN, infinite or zero.
    """
    starts = range(0, count, BATCH_SIZE)
    batches: Iterator[tuple[int, np.ndarray]] = zip(starts, _iterate_batches(load_image, count))
    if progress:
        batches = track_progress(batches, title, len(starts), "batch ")

    vectors = np.empty((0, 0), np.float32)
    norms = np.empty(count)
    for start, images in batches:
        view_embeddings = _embed_array(embed, images, title).reshape(2, len(images) // 2, -1)
        with np.errstate(all="ignore"):
            summed = view_embeddings.sum(0)
        is_invalid = ~(np.isfinite(summed).all(1) & summed.any(1))
        if is_invalid.any():
            raise make_input_error(
                f"Embeddings of {title}",
                "finite values that are not all zero",
                f"NaN, infinity or zeros for image {start + is_invalid.argmax() + 1} of {count}",
                "The model has diverged or is untrained. Use another checkpoint.",
            )
        if start == 0:
            vectors = np.empty((count, summed.shape[1]), np.float32)
        vectors[start : start + BATCH_SIZE] = summed
        norms[start : start + BATCH_SIZE] = np.linalg.norm(view_embeddings.astype(np.float64), axis=2).mean(0)
    return Embeddings(vectors, norms)


def pool_embeddings(vectors: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    """Sum the raw embeddings (N, D) of each group, numbered from 0, which weights each direction by its norm."""
    pooled = np.zeros((group_indices.max() + 1, vectors.shape[1]), vectors.dtype)
    np.add.at(pooled, group_indices, vectors)
    return pooled


def _iterate_batches(load_image: ImageLoader, count: int) -> Iterator[np.ndarray]:
    """Yield batches of model inputs, followed by their mirrors. Threads prepare the next batch meanwhile."""

    def load_views(index: int) -> np.ndarray:
        image = load_image(index)
        return to_model_array(np.stack([image, image[:, ::-1]]))

    with ThreadPoolExecutor(min(MAX_DECODING_THREAD_COUNT, get_core_count())) as pool:
        pending_views = pool.map(load_views, range(min(BATCH_SIZE, count)))
        for next_start in range(BATCH_SIZE, count + BATCH_SIZE, BATCH_SIZE):
            views = np.stack(list(pending_views), axis=1)
            pending_views = pool.map(load_views, range(next_start, min(next_start + BATCH_SIZE, count)))
            yield views.reshape(-1, *views.shape[2:])


def _embed_array(embed: Embed, images: np.ndarray, title: str) -> np.ndarray:
    """Return the float32 embeddings (N, D) of `images`."""
    if isinstance(embed, LoadedModel):
        output: np.ndarray | None = embed.embed_array(images)
    else:
        import torch

        tensor = embed(torch.from_numpy(images))
        output = tensor.detach().to("cpu", torch.float32).numpy() if isinstance(tensor, torch.Tensor) else None
    if output is None or output.ndim != 2 or len(output) != len(images):
        received = type(tensor).__name__ if output is None else output.shape
        remedy = "Use a model that returns one embedding for each image."
        raise make_input_error(f"Embeddings of {title}", f"a tensor of shape ({len(images)}, D)", received, remedy)
    return output
