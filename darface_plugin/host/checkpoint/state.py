"""What a resumed run needs beyond the host's checkpoint: the state that it omits, and the current schedule."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from darface_plugin._utils import distributed
from darface_plugin.errors import make_input_error
from darface_plugin.host.checkpoint.files import FORMAT_VERSION, STATE_KEY, Shard
from darface_plugin.models.weights import apply_weights, read_weights

_SCHEDULE_KEYS = ("lr", "num_image", "num_epoch", "warmup_epoch")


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


def get_total_batch_size(cfg: Mapping[str, Any]) -> int:
    """Return the number of images per step, over all ranks."""
    return int(cfg["batch_size"] * distributed.get_world_size())


def get_steps_per_epoch(cfg: Mapping[str, Any]) -> int:
    """Return the length of an epoch, as the host's schedule computes it."""
    return int(cfg["num_image"] // get_total_batch_size(cfg))


def describe_schedule(cfg: Mapping[str, Any]) -> dict[str, float]:
    """Return the values that determine the learning rate of each step."""
    values = {key: float(cfg.get(key, 0)) for key in _SCHEDULE_KEYS}
    return {"total_batch": get_total_batch_size(cfg), **values}


def rebuild_schedule(checkpoint: dict[str, Any], scheduler: Any, step: int) -> None:
    """Advance a new `scheduler` to `step`, and put its state into `checkpoint`.

    The host would load the saved schedule, which counts steps, and so train at rate 0 or never finish the decay.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns unless an optimizer step comes first.
        for _ in range(step):
            scheduler.step()
    checkpoint["global_step"] = step
    checkpoint["state_lr_scheduler"] = scheduler.state_dict()


def update_hyperparameters(checkpoint: dict[str, Any], optimizer: Any, *, keep_saved_lr: bool) -> None:
    """Overwrite the hyperparameters in the checkpoint's parameter groups with those of the new `optimizer`."""
    saved_groups = checkpoint["state_optimizer"]["param_groups"]
    if ("betas" in optimizer.param_groups[0]) != ("betas" in saved_groups[0]):
        remedy = "Resume with the same optimizer."
        raise make_input_error("optimizer", "that of the checkpoint", type(optimizer).__name__, remedy)
    preserved_keys = ("params", "lr") if keep_saved_lr else ("params",)
    for saved_group, current_group in zip(saved_groups, optimizer.param_groups):
        saved_group.update({key: value for key, value in current_group.items() if key not in preserved_keys})
