"""The state that the host's checkpoint omits, and that a resumed run needs in order to equal an uninterrupted one."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from darface_plugin.host.checkpoint.files import FORMAT_VERSION, STATE_KEY
from darface_plugin.host.checkpoint.schedule import describe_schedule
from darface_plugin.host.checkpoint.shards import Shard
from darface_plugin.models.weights import apply_weights, read_weights


@dataclass
class RunState:
    """The stateful objects of the training script, collected as the script creates them."""

    cfg: Mapping[str, Any]
    image_size: tuple[int, ...]
    """The height and width of the training images."""
    darface: Any = None
    backbone: nn.Module = field(default_factory=nn.Module)
    head: nn.Module = field(default_factory=nn.Module)
    schedulers: list[Any] = field(default_factory=list)
    anchor: nn.Module | None = None
    """The model that a fine-tuning run started from."""
    scaler: Any = None
    _saved_scaler_state: dict[str, Any] | None = None

    def register_scheduler(self, original_init: Callable, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        """Wrap `LRScheduler.__init__`, and keep a reference to the scheduler."""
        original_init(scheduler, *args, **kwargs)
        self.schedulers.append(scheduler)

    def register_scaler(self, original_init: Callable, scaler: Any, *args: Any, **kwargs: Any) -> None:
        """Wrap `GradScaler.__init__`. The host creates its scaler after it has loaded the checkpoint."""
        original_init(scaler, *args, **kwargs)
        self.scaler = scaler
        if self._saved_scaler_state:
            scaler.load_state_dict(self._saved_scaler_state)

    def capture_state(self) -> dict[str, Any]:
        """Return the state as tensors and plain Python values, which `torch.load(weights_only=True)` accepts."""
        # A save can fall between two optimizer updates.
        accumulates_gradients = self.cfg.get("gradient_acc", 1) > 1
        gradients = [parameter.grad for parameter in self._list_parameters()] if accumulates_gradients else []
        return {
            "format": FORMAT_VERSION,
            "step": int(self.darface.step),
            "plugin": self.darface.state_dict(),
            "schedule": describe_schedule(self.cfg),
            "scaler": self.scaler.state_dict() if self.scaler else {},
            "anchor": self.anchor.state_dict() if self.anchor else None,
            "random": get_random_state(),
            "gradients": gradients,
            "gradients_scaled": self._uses_gradient_scaling(),
        }

    def restore_state(self, shard: Shard, output_directory: Path) -> None:
        """Restore the weights and the result of `capture_state`, which the host's own checkpoints lack."""
        checkpoint = shard.checkpoint
        description = f"checkpoint in {output_directory}"
        apply_weights(self.backbone, checkpoint["state_dict_backbone"], f"The {description}")
        apply_weights(self.head, checkpoint["state_dict_softmax_fc"], f"The head of the {description}")

        saved_state = checkpoint.get(STATE_KEY, {})
        step = saved_state.get("step", checkpoint["global_step"])
        self.darface.load_state_dict(saved_state.get("plugin", {"step": step}))
        if self.anchor:
            anchor_weights = saved_state.get("anchor") or read_weights(self.cfg["init_from"])
            apply_weights(self.anchor, anchor_weights, "The anchor model")
        self._saved_scaler_state = saved_state.get("scaler")
        if self.scaler and self._saved_scaler_state:
            self.scaler.load_state_dict(self._saved_scaler_state)

        if saved_state and not shard.is_resharded:
            set_random_state(saved_state["random"])
            if saved_state["gradients_scaled"] == self._uses_gradient_scaling():
                self._restore_gradients(saved_state["gradients"])

    def _restore_gradients(self, gradients: list[torch.Tensor | None]) -> None:
        for parameter, gradient in zip(self._list_parameters(), gradients):
            if gradient is not None and gradient.shape == parameter.shape:
                parameter.grad = torch.empty_like(parameter).copy_(gradient)

    def _uses_gradient_scaling(self) -> bool:
        return bool(self.cfg.get("fp16")) and torch.cuda.is_available()

    def _list_parameters(self) -> list[nn.Parameter]:
        return [*self.backbone.parameters(), *self.head.parameters()]


def get_random_state() -> dict[str, Any]:
    """Return the state of the global random generators of Python, NumPy, torch and the current CUDA device."""
    algorithm, keys, *other_fields = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (algorithm, np.asarray(keys).tolist(), *other_fields),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_available() else None,
    }


def set_random_state(state: dict[str, Any]) -> None:
    """Restore the result of `get_random_state`."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if not torch.cuda.is_available() or state["cuda"] is None:
        return
    if len(state["cuda"]) == len(torch.cuda.get_rng_state()):  # The size differs between torch versions.
        torch.cuda.set_rng_state(state["cuda"])
