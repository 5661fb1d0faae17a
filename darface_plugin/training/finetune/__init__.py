"""Fine-tuning a trained model for small faces, without labels and within its original embedding space."""

from __future__ import annotations

import copy
import os
from dataclasses import fields
from typing import NamedTuple

import torch
from torch import Tensor, nn

from darface_plugin._utils import distributed
from darface_plugin.errors import make_input_error
from darface_plugin.evaluation.embedding import module_embedder
from darface_plugin.method.networks import NormalizedNetwork, unwrap_module
from darface_plugin.method.networks import select_embeddings as select_embeddings
from darface_plugin.method.normalization import Channels, Normalization
from darface_plugin.models.loading import Embed
from darface_plugin.models.networks import make_input_embedder
from darface_plugin.models.preprocessing import verify_preprocessing
from darface_plugin.speed.backbones import make_tuned_copy
from darface_plugin.training.finetune.comparison import (
    Comparison,
    add_impostor_pairs,
    compare_models,
    compute_unit_embeddings,
)
from darface_plugin.training.finetune.footage import Footage, read_footage
from darface_plugin.training.finetune.images import MAX_TRAINING_COUNT, read_image_sample, split_by_identity
from darface_plugin.training.finetune.tuning import FinetuneConfig, train_network


class FinetuneResult(NamedTuple):
    """The result of `finetune`.

    Attributes:
        network: The fine-tuned copy, of the original's class and on the original's device.
        comparison: The figures of both networks. Check that `comparison.harm` is None before using `network`.
    """

    network: nn.Module
    comparison: Comparison


def finetune(
    network: nn.Module,
    faces: str | os.PathLike[str],
    *,
    footage: str | os.PathLike[str] | Footage | None = None,
    mean: Channels | None = None,
    std: Channels | None = None,
    bgr: bool = False,
    aligned: bool = False,
    device: torch.device | str | None = None,
    steps: int = FinetuneConfig.steps,
    batch_size: int = FinetuneConfig.batch_size,
    lr: float = FinetuneConfig.lr,
    blend: float | None = FinetuneConfig.blend,
    seed: int = FinetuneConfig.seed,
    rehearsal_weight: float = FinetuneConfig.rehearsal_weight,
    footage_weight: float = FinetuneConfig.footage_weight,
    side: tuple[float, float] | None = FinetuneConfig.side,
    blur: float = FinetuneConfig.blur,
    colour: float = FinetuneConfig.colour,
    noise: float = FinetuneConfig.noise,
    quality: tuple[float, float] = FinetuneConfig.quality,
) -> FinetuneResult:
    """Fine-tune a copy of `network` for small faces, and compare it with the original on held-out identities.

    Args:
        network: A trained module that maps images (N, 3, 112, 112) to embeddings (N, D). It is not modified.
        faces: A directory of sharp, aligned faces, flat or nested, or a RecordIO directory. Labels are ignored.
        footage: Unlabelled tracks from the target cameras: an output directory of `darface align`, or a directory with
            one subdirectory per track. A fifth of the tracks is held out.
        mean: The value that the network expects to be subtracted from pixels, as in `load_model`. By default 127.5.
        std: The value that it expects them to be divided by, as in `load_model`. By default 127.5.
        bgr: Whether the network takes BGR.
        aligned: Skip the check that the faces are aligned.
        device: The device to train on, by default a GPU if there is one.
        steps: The number of optimizer steps.
        batch_size: The number of images in a step, at least 8.
        lr: Adam's peak learning rate, as a fraction of each tensor's standard deviation.
        blend: The fraction of each weight's change that the result keeps. By default from 0.3 at 250 training images
            to 0.45 at 3,000, plus up to 0.4 with footage.
        seed: The seed of the batch order and the damage.
        rehearsal_weight: The weight of the loss that keeps the embeddings of unusual poses and lighting.
        footage_weight: The weight of the loss on the footage.
        side: The range of simulated sensor pixels across a 112 px crop. By default it is estimated from the footage,
            or else (14, 36).
        blur: The largest standard deviation of the simulated blur, in sensor pixels.
        colour: The strength of the simulated darkening, desaturation and colour cast. 0 disables them.
        noise: The largest standard deviation of the simulated sensor noise, in grey levels.
        quality: The range of the simulated JPEG quality.

    Returns:
        The fine-tuned network and the comparison.

    Raises:
        DArFaceError: If a setting is invalid, the preprocessing fails verification, the embeddings are not finite,
            `faces` is unaligned, is blurry or has too few distinct faces or identities,
            or `footage` has too few tracks.
    """
    arguments = locals()
    config = FinetuneConfig(**{field.name: arguments[field.name] for field in fields(FinetuneConfig)})
    normalization = Normalization.from_mean_std(mean, std, bgr)
    device = torch.device(device or distributed.get_device())
    original = unwrap_module(network)
    old_module, layout = make_tuned_copy(original, device)
    # The default Normalization is the identity, so `old_embed_inputs` takes images that are already preprocessed.
    old_embed_inputs = make_input_embedder(NormalizedNetwork(old_module, Normalization(), layout=layout), device)
    old_embed = module_embedder(NormalizedNetwork(old_module, normalization, layout=layout), device)
    statistics = verify_preprocessing(old_embed_inputs, normalization)

    if footage is not None and not isinstance(footage, Footage):
        footage = read_footage(footage, aligned=aligned)
    held_out_tracks = add_impostor_pairs(footage.held_out_tracks) if footage else None
    max_training_count = min(MAX_TRAINING_COUNT, steps * batch_size)
    images = read_image_sample(faces, max_training_count, aligned=aligned)
    anchors = _compute_anchors(old_embed, images, "Embedding the images")
    training_indices, held_out_indices = split_by_identity(anchors, statistics, faces)
    held_out_images = images[held_out_indices]
    images = images[training_indices]
    anchors = anchors[training_indices]
    blend = config.resolve_blend(len(images), len(footage.track_sizes) if footage else 0)
    if len(images) < max_training_count:
        mirrored_images = images[: max_training_count - len(images)].flip(2)
        images = torch.cat([images, mirrored_images])
        anchors = torch.cat([anchors, _compute_anchors(old_embed, mirrored_images, "Embedding the mirrored images")])

    new_module, layout = make_tuned_copy(original, device)
    new_network = NormalizedNetwork(new_module, normalization, layout=layout)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        train_network(new_network, images.to(device), anchors.to(device), config, blend, footage)
    new_embed = module_embedder(new_network, device)
    comparison = compare_models(old_embed, new_embed, held_out_images, anchors, held_out_tracks)
    result = copy.deepcopy(original)
    result.load_state_dict(new_module.state_dict())
    return FinetuneResult(result, comparison)


def _compute_anchors(embed: Embed, images: Tensor, progress_title: str) -> Tensor:
    anchors = compute_unit_embeddings(embed, images, progress_title)
    if not anchors.isfinite().all():
        remedy = "Check the file, and its mean and std."
        raise make_input_error("The model", "finite embeddings", "NaN or infinity", remedy)
    return anchors
