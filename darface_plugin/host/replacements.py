"""This package's loader, validation, backbone tuning and head, with the signatures of the host's published functions.

Each function is the wrapper of a Substitution, so it also receives the host's original.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from darface_plugin._utils import distributed
from darface_plugin.data import FaceLoader, Pairs, load_pairs, open_source
from darface_plugin.data.images import FACE_SIZE
from darface_plugin.evaluation.embedding import module_embedder
from darface_plugin.evaluation.pairs import compute_pair_accuracy
from darface_plugin.heads.margin_head import MarginHead
from darface_plugin.host.checkpoint.schedule import get_total_batch_size
from darface_plugin.host.checkpoint.state import RunState
from darface_plugin.host.plan.data_checks import check_num_image
from darface_plugin.host.plan.resolution import DEFAULT_IMAGE_SIZE, Plan
from darface_plugin.host.validation import decode_faces_at
from darface_plugin.method.frozen import freeze_network
from darface_plugin.speed.backbones import tune_backbone

logger = logging.getLogger("darface")


def make_loader(plan: Plan, get_dataloader: Callable, *args: Any, **kwargs: Any) -> Any:
    """Replace `dataset.get_dataloader`. A fork's own loader is kept, and its length is checked against `num_image`."""
    bound_call = inspect.signature(get_dataloader).bind(*args, **kwargs)
    bound_call.apply_defaults()
    arguments = bound_call.arguments
    cfg = plan.cfg
    if plan.published_parts.loader and not arguments["dali"] and arguments["root_dir"] != "synthetic":
        root_directory = arguments["root_dir"]
        height, width = plan.image_size
        return FaceLoader(
            plan.data if plan.data and root_directory == cfg["rec"] else open_source(root_directory),
            arguments["batch_size"],
            num_classes=cfg["num_classes"],
            device=distributed.get_device(),
            rank=distributed.get_rank(),
            world_size=distributed.get_world_size(),
            seed=arguments["seed"],
            num_workers=arguments["num_workers"],
            size=height if height == width else None,  # type: ignore[arg-type]  # None keeps the stored size.
        )

    host_loader = get_dataloader(*args, **kwargs)
    if not plan.published_parts.loader and cfg["rec"] != "synthetic" and isinstance(host_loader, Sized):
        try:
            batch_count = len(host_loader)
        except TypeError:  # A DataLoader over an IterableDataset has no length.
            return host_loader
        total_batch_size = get_total_batch_size(cfg)
        image_count = batch_count * total_batch_size
        check_num_image(cfg["num_image"], image_count, "the loader's batches", tolerance=2 * total_batch_size - 1)
    return host_loader


def fit_loader_to_backbone(loader: Any, backbone: nn.Module, stored_size: tuple[int, ...]) -> tuple[int, ...]:
    """Make the FaceLoader resize to the default size if `backbone` accepts only that, and return the size in use."""

    def accepts_size(size: tuple[int, ...]) -> bool:
        try:
            with torch.no_grad(), freeze_network(backbone):
                backbone(torch.zeros(2, 3, *size, device=loader.device))
        except Exception:  # A fork may reject a size with an assertion, or with any other error.
            return False
        return True

    if accepts_size(stored_size) or not accepts_size(DEFAULT_IMAGE_SIZE):
        return stored_size
    logger.info("The backbone rejects images of %d x %d, so they are resized to %d px.", *stored_size, FACE_SIZE)
    loader.dataset.image_size = FACE_SIZE
    return DEFAULT_IMAGE_SIZE


def load_pair_file(original: Callable, path: str, image_size: tuple[int, ...]) -> tuple[str, Pairs, tuple[int, ...]]:
    """Replace `verification.load_bin`. The images stay encoded."""
    return Path(path).name, load_pairs(path), tuple(image_size)


def evaluate_pair_file(
    state: RunState, original: Callable, data_set: tuple, backbone: nn.Module, *args: Any, **kwargs: Any
) -> tuple:
    """Replace `verification.test`. Only the results that the host's callback logs are computed."""
    name, pairs, script_size = data_set
    # The callback passes the default size unless the script chooses one.
    with decode_faces_at(state.image_size if script_size == DEFAULT_IMAGE_SIZE else script_size):
        result = compute_pair_accuracy(module_embedder(backbone, distributed.get_device()), pairs, title=name)
    return 0.0, 0.0, result.accuracy, result.std, result.mean_norm, []


def make_tuned_backbone(get_model: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    """Replace `backbones.get_model`."""
    return tune_backbone(get_model(*args, **kwargs))


def make_margin_head(
    use_adaface: bool,
    original: Callable[..., nn.Module],
    margin_loss: Any,
    embedding_size: int,
    num_classes: int,
    sample_rate: float = 1.0,
    fp16: bool = False,
) -> nn.Module:
    """Replace `PartialFC_V2` with a MarginHead that has the same margin, or AdaFace's."""
    if fp16 and not use_adaface:  # MarginHead computes in float32, as the head of train_v2.py does.
        with mock.patch("partial_fc_v2.PartialFC_V2", original):  # Its `super` call refers to the class by name.
            return original(margin_loss, embedding_size, num_classes, sample_rate, fp16)
    if use_adaface:
        margin_name = "adaface"
        margin_value = None
    elif margin_loss.m3 > 0:
        margin_name = "cosface"
        margin_value = margin_loss.m3
    else:
        margin_name = "arcface"
        margin_value = margin_loss.m2
    threshold = margin_loss.interclass_filtering_threshold
    sample_rate = min(sample_rate, 1)
    return MarginHead(embedding_size, num_classes, margin_name, margin_loss.s, margin_value, sample_rate, threshold)
