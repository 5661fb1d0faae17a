"""This package's loader, validation, backbone tuning and head, in place of the host's published ones.

A function that replaces one of the host's is the wrapper of a Substitution, so it also receives the original.
"""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Callable, Sequence, Sized
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from darface_plugin._utils import distributed
from darface_plugin._utils.imports import import_opencv
from darface_plugin.data import FaceLoader, Pairs, load_pairs, open_source
from darface_plugin.errors import DArFaceError, make_input_error
from darface_plugin.evaluation.embedding import module_embedder
from darface_plugin.evaluation.folder import FaceSet, evaluate_folder
from darface_plugin.evaluation.pairs import compute_pair_accuracy
from darface_plugin.heads.adapter import HeadAdapter
from darface_plugin.heads.margin_head import MarginHead
from darface_plugin.host.checkpoint.state import RunState, get_total_batch_size
from darface_plugin.host.plan.checks import check_num_image
from darface_plugin.host.plan.resolution import DEFAULT_IMAGE_SIZE, Plan
from darface_plugin.host.wandb_support import get_wandb_run
from darface_plugin.method.networks import freeze_network, unwrap_module
from darface_plugin.method.normalization import FACE_SIZE
from darface_plugin.plugin.verification import EmbeddingSelector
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


def decode_faces_at(size: tuple[int, ...]) -> contextlib.AbstractContextManager:
    """Within the block, the evaluation protocols read their images at `size`, a height and a width."""
    if size == DEFAULT_IMAGE_SIZE:
        return contextlib.nullcontext()
    cv2 = import_opencv()

    def resize_face(image: np.ndarray, default_side: int) -> np.ndarray:
        interpolation = cv2.INTER_AREA if len(image) > size[0] else cv2.INTER_CUBIC
        return cv2.resize(image, size[::-1], interpolation=interpolation)

    return mock.patch("darface_plugin.data.images.resize_face", resize_face)


class Validation:
    """Evaluates `val_directory`, and calls the script's CallBackVerification once more after the last step."""

    def __init__(self, state: RunState, faces: FaceSet | None) -> None:
        self._state = state
        self._faces = faces
        self._callback: Any = None
        self._last_validated_step: int | None = None
        self._backbone = nn.Sequential()
        self._selector: Any = None
        self._writer: Any = None

    def register_callback(self, original_init: Callable, callback: Any, *args: Any, **kwargs: Any) -> None:
        """Wrap `CallBackVerification.__init__`, and keep a reference to the callback."""
        original_init(callback, *args, **kwargs)
        self._callback = callback

    def record_call(self, original_call: Callable, *args: Any, **kwargs: Any) -> Any:
        """Wrap `CallBackVerification.__call__`, and remember the step."""
        if self._state.darface:
            self._last_validated_step = self._state.darface.step
        return original_call(*args, **kwargs)

    def validate_pairs_at_last_step(self) -> None:
        """Call the callback, unless the script has already done so at this step."""
        state = self._state
        if not self._callback or not state.cfg["val_targets"] or self._last_validated_step == state.darface.step:
            return
        device = distributed.get_device()
        backbone = state.backbone.to(device)
        try:
            inspect.signature(self._callback).bind(state.darface.step, backbone)
        except TypeError:
            logger.warning("The last step is not validated, as this CallBackVerification takes other arguments.")
            return
        # The host's evaluation passes CPU images, and relies on DDP to move them.
        with backbone.register_forward_pre_hook(lambda _, inputs: (inputs[0].to(device), *inputs[1:])):
            self._callback(state.darface.step, backbone)
        if writer := getattr(self._callback, "summary_writer", None):
            writer.flush()

    def open_writer(self, output_directory: Path) -> contextlib.AbstractContextManager:
        """Start logging the results of `val_directory` to TensorBoard, until the returned context exits."""
        if self._faces and find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            # TensorBoard follows only the newest event file of a directory, so each writer has its own.
            self._writer = SummaryWriter(str(output_directory / "tensorboard" / "validation"))
        return self._writer or contextlib.nullcontext()

    def set_model(self, stages: Sequence[nn.Module], head: nn.Module, embedding_selector: Callable | None) -> None:
        """Take the arguments of `DArFace.attach`, with the backbone as a list of stages."""
        if self._faces:
            self._backbone = nn.Sequential(*map(unwrap_module, stages))
            self._selector = EmbeddingSelector(self._backbone, HeadAdapter(head).embedding_widths, embedding_selector)
            self._selector.remove_hook()  # The plugin verifies the index.

    def validate_directory(self) -> None:
        """Log the metrics of `darface eval --folder`, in percent. A failure is logged and does not stop training."""
        if not self._faces:
            return
        step = self._state.darface.step
        self._selector.index = self._state.darface.state_dict()["embedding_index"]
        try:
            with decode_faces_at(self._state.image_size):
                report = evaluate_folder(self._embed_images, self._faces, model=f"step {step}")
        except DArFaceError as error:
            logger.warning("Validation at step %d was skipped. %s", step, error)
            return

        for condition, rows in groupby(report.rows, key=lambda row: row["condition"]):
            summary = "   ".join(f"{row['metric']} {row['value']:.2f}" for row in rows)
            logger.info("Validation step %d   %s   %s", step, condition, summary)
        metrics = {f"val/{row['condition']}/{row['metric']}": row["value"] for row in report.rows}
        if self._writer is not None:
            for name, value in metrics.items():
                self._writer.add_scalar(name, value, step)
            self._writer.flush()
        if wandb_run := get_wandb_run():
            wandb_run.log({**metrics, "Process/Step": step})  # The host logs its step under that name.

    def _embed_images(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self._state.image_size:  # A downsampled condition arrives at the default size.
            images = nn.functional.interpolate(images, self._state.image_size, mode="bilinear")
        inputs = self._state.darface.config.make_normalization().apply(images)
        embeddings = self._selector(module_embedder(self._backbone, distributed.get_device())(inputs))
        if self._selector.is_ambiguous:
            remedy = "Pass embedding_selector to DArFace.attach."
            raise make_input_error("The backbone's output", "one tensor of embeddings", "several", remedy)
        return embeddings
