"""Validation during a run: the host's pair files after the last step, and `val_directory`."""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from torch import Tensor, nn

from darface_plugin._utils import distributed
from darface_plugin._utils.imports import import_opencv
from darface_plugin.errors import DArFaceError, make_input_error
from darface_plugin.evaluation.embedding import module_embedder
from darface_plugin.evaluation.folder import FaceSet, evaluate_folder
from darface_plugin.heads.adapter import HeadAdapter
from darface_plugin.host.checkpoint.state import RunState
from darface_plugin.host.plan.resolution import DEFAULT_IMAGE_SIZE
from darface_plugin.host.wandb_support import get_wandb_run
from darface_plugin.method.frozen import unwrap_module
from darface_plugin.models.loading import Embed
from darface_plugin.plugin.darface import DArFace
from darface_plugin.plugin.embeddings import EmbeddingSelector

logger = logging.getLogger("darface")


def decode_faces_at(size: tuple[int, ...]) -> contextlib.AbstractContextManager:
    """Within the block, the evaluation protocols read their images at `size`, a height and a width."""
    if size == DEFAULT_IMAGE_SIZE:
        return contextlib.nullcontext()
    cv2 = import_opencv()

    def resize_face(image: np.ndarray, default_side: int) -> np.ndarray:
        interpolation = cv2.INTER_AREA if len(image) > size[0] else cv2.INTER_CUBIC
        return cv2.resize(image, size[::-1], interpolation=interpolation)

    return mock.patch("darface_plugin.data.images.resize_face", resize_face)


class PairValidation:
    """Calls the script's CallBackVerification after the last step. The host calls it only every `verbose` steps."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._callback: Any = None
        self._last_validated_step: int | None = None

    def register_callback(self, original_init: Callable, callback: Any, *args: Any, **kwargs: Any) -> None:
        """Wrap `CallBackVerification.__init__`, and keep a reference to the callback."""
        original_init(callback, *args, **kwargs)
        self._callback = callback

    def record_call(self, original_call: Callable, *args: Any, **kwargs: Any) -> Any:
        """Wrap `CallBackVerification.__call__`, and remember the step."""
        if self._state.darface:
            self._last_validated_step = self._state.darface.step
        return original_call(*args, **kwargs)

    def validate_last_step(self) -> None:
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


class DirectoryValidation:
    """Evaluates `faces` as `darface eval --folder` does, and logs to the console, TensorBoard and Weights & Biases."""

    def __init__(self, faces: FaceSet, output_directory: Path) -> None:
        self._faces = faces
        self._backbone = nn.Sequential()
        self._selector: Any = None
        self._writer: Any = None
        if find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            # TensorBoard follows only the newest event file of a directory, so each writer has its own.
            self._writer = SummaryWriter(str(output_directory / "tensorboard" / "validation"))

    def set_model(self, stages: Sequence[nn.Module], head: nn.Module, embedding_selector: Callable | None) -> None:
        """Take the arguments of `DArFace.attach`, with the backbone as a list of stages."""
        self._backbone = nn.Sequential(*map(unwrap_module, stages))
        self._selector = EmbeddingSelector(self._backbone, HeadAdapter(head).embedding_widths, embedding_selector)
        self._selector.remove_hook()  # The plugin verifies the index.

    def validate_model(self, darface: DArFace, image_size: tuple[int, ...]) -> None:
        """Evaluate the model and log its metrics, in percent. A failure is logged and does not stop training."""
        step = darface.step
        try:
            with decode_faces_at(image_size):
                report = evaluate_folder(self._make_embedder(darface, image_size), self._faces, model=f"step {step}")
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

    def close(self) -> None:
        """Close the TensorBoard writer."""
        if self._writer is not None:
            self._writer.close()

    def _make_embedder(self, darface: DArFace, image_size: tuple[int, ...]) -> Embed:
        normalization = darface.config.make_normalization()
        run_backbone = module_embedder(self._backbone, distributed.get_device())
        self._selector.index = darface.state_dict()["embedding_index"]

        def embed_images(images: Tensor) -> Tensor:
            if images.shape[2:] != image_size:  # A downsampled condition arrives at the default size.
                images = nn.functional.interpolate(images, image_size, mode="bilinear")
            embeddings = self._selector(run_backbone(normalization.apply(images)))
            if self._selector.is_ambiguous:
                remedy = "Pass embedding_selector to DArFace.attach."
                raise make_input_error("The backbone's output", "one tensor of embeddings", "several", remedy)
            return embeddings

        return embed_images
