"""Saving and restoring the checkpoints of one run: after an epoch, on a timer and on a signal, unless it diverged."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from darface_plugin._utils import distributed
from darface_plugin._utils.files import atomic_write, write_json
from darface_plugin._utils.validators import check_label
from darface_plugin.data import FaceLoader
from darface_plugin.errors import make_input_error
from darface_plugin.host.checkpoint import files
from darface_plugin.host.checkpoint import state as run_state
from darface_plugin.host.checkpoint.record import RECORD_FILE, Record, describe_classes
from darface_plugin.host.checkpoint.state import RunState
from darface_plugin.host.plan.config import PLUGIN_PREFIX
from darface_plugin.host.plan.resolution import NO_STEP_CHECKPOINTS, Plan
from darface_plugin.host.serialization import to_storable_settings
from darface_plugin.method.networks import iter_tensors
from darface_plugin.models.weights import to_plain_state_dict
from darface_plugin.plugin.batch_norm import count_trained_batches
from darface_plugin.plugin.hooks import PicklableHook

logger = logging.getLogger("darface")


_SAVE_REQUEST = 1
"""The ranks agree on the maximum of their requests: 0 for none, this value, or a signal number, which is larger."""

MAX_NONFINITE_STEPS = 20
"""The limit on consecutive non-finite losses. It is also the interval of the check, which waits for the GPU."""

MAX_NONFINITE_STEPS_AT_SAVE = 2
"""A single overflow is normal under fp16."""

_DIVERGENCE_REMEDY = "Nothing was overwritten. Lower lr or set fp16=False, and continue with --set resume=True."


class Checkpointer:
    """Adds the RunState and the Record to the script's checkpoints, and restores them.

    Attributes:
        start_batch: The index of the first batch to train on in this epoch. It is above 0 only after a resume.
        start_random_state: The state that the global random generators must have at that batch, or None.
        last_save_time: The value of `time.monotonic` at the last save.
    """

    def __init__(self, plan: Plan, state: RunState) -> None:
        self._plan = plan
        self._state = state
        self._classes = describe_classes(plan.data) if plan.data else {}
        self._restored_shard: files.Shard | None = None
        self._rebuilt_step: int | None = None
        self.divergence_monitor: DivergenceMonitor | None = None
        self.start_batch = 0
        self.start_random_state: dict[str, Any] | None = None
        self.last_save_time = time.monotonic()

    def is_checkpoint_path(self, file: Any) -> bool:
        """Return whether `file` is this rank's checkpoint in the host's layout."""
        if not self._plan.published_parts.checkpoints or not isinstance(file, (str, os.PathLike)):
            return False
        checkpoint_path = files.get_checkpoint_path(self._plan.output_directory, distributed.get_rank())
        return Path(file).resolve() == checkpoint_path.resolve()

    def save_file(self, original_save: Callable, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        """Wrap the host's `torch.save`: write atomically, and refuse the state of a diverged run."""
        if not isinstance(f, (str, os.PathLike)):
            original_save(obj, f, *args, **kwargs)
            return
        if self.is_checkpoint_path(f):
            self.write_checkpoint(obj, epoch_image_count=0)
            return
        self._check_before_save(obj)
        output_directory = self._plan.output_directory
        if Path(f).resolve() == (output_directory / files.MODEL_FILE).resolve() and isinstance(obj, dict):
            obj = to_plain_state_dict(obj)
        elif distributed.is_main_process():
            write_json(self._build_record(), output_directory / RECORD_FILE)
        with atomic_write(f) as file:
            original_save(obj, file, *args, **kwargs)

    def write_checkpoint(self, host_state: Mapping[str, Any], *, epoch_image_count: int) -> None:
        """Write the script's `host_state` together with this package's state. Every rank must call this."""
        self._check_before_save(host_state)
        saved_state = self._state.capture_state()
        saved_state["record"] = json.dumps(self._build_record())
        saved_state["epoch_image_count"] = epoch_image_count
        files.write_checkpoint({**host_state, files.STATE_KEY: saved_state}, self._plan.output_directory)
        self.last_save_time = time.monotonic()

    def restore_checkpoint(self, *, can_skip_batches: bool) -> None:
        """Read this rank's shard, and restore all that the script's own resume omits. Every rank must call this."""
        cfg = self._plan.cfg
        shard = files.read_shard(self._plan.output_directory, self._state.head, cfg["num_classes"])
        self._state.restore_state(shard, self._plan.output_directory)
        self._restored_shard = shard

        progress = files.Progress.from_checkpoint(shard.checkpoint)
        steps_per_epoch = run_state.get_steps_per_epoch(cfg)
        repeats_epoch = progress.image_count > 0 and not can_skip_batches
        if progress.image_count and can_skip_batches:
            # An epoch's image order does not depend on the total batch size, which may have changed.
            self.start_batch = min(progress.image_count // run_state.get_total_batch_size(cfg), steps_per_epoch - 1)
            self.start_random_state = run_state.get_random_state()
        if repeats_epoch or self._get_saved_schedule(shard) != run_state.describe_schedule(cfg):
            self._rebuilt_step = progress.epoch * steps_per_epoch + self.start_batch

        logger.info("Resuming after %s%s.", progress, ", on a new number of ranks" if shard.is_resharded else "")
        if repeats_epoch:
            logger.warning("This script or loader cannot skip batches, so the interrupted epoch starts again.")

    def load_checkpoint(self, f: Any, *args: Any, **kwargs: Any) -> Any:
        """Replace the script's `torch.load`: return the checkpoint that `restore_checkpoint` has read."""
        if not (self._plan.is_resume and self.is_checkpoint_path(f)):
            return torch.load(f, *args, **kwargs)
        shard = self._restored_shard
        if shard is None:
            expected = "DArFace.attach before the checkpoint is read"
            remedy = "Move the attach line above the script's `if cfg.resume`."
            raise make_input_error("Resume", expected, "the opposite order", remedy)
        self._restored_shard = None
        self._adapt_to_schedule(shard)
        shard.checkpoint.pop(files.STATE_KEY, None)
        return shard.checkpoint

    def check_script_has_resumed(self) -> None:
        """At the first step, raise a DArFaceError if the script has ignored the saved state."""
        if not self._plan.is_resume:
            return
        shard = self._restored_shard
        self._restored_shard = None
        if shard is None:
            has_resumed = count_trained_batches(dict(self._state.backbone.named_buffers()), default=1) > 0
        else:
            # The script has not called `load_checkpoint`, but another of its modules may have read the file.
            saved_position = shard.checkpoint.get("state_lr_scheduler", {}).get("last_epoch")
            has_resumed = any(scheduler.last_epoch == saved_position for scheduler in self._state.schedulers)
            is_changed = shard.is_resharded or (self._get_saved_schedule(shard) and self._rebuilt_step is not None)
            if has_resumed and is_changed:
                remedy = "Call torch.load in the script itself, or keep the number of ranks and the schedule."
                raise make_input_error("resume", "an unchanged run", "a checkpoint that must be adapted", remedy)
        if not has_resumed:
            remedy = "Add an `if cfg.resume` block like that of train_v2.py."
            raise make_input_error("resume", "a script that loads its checkpoint", "one that starts at step 1", remedy)

    def _adapt_to_schedule(self, shard: files.Shard) -> None:
        """Edit the checkpoint so that the script, after loading it, follows the current config."""
        if len(self._state.schedulers) != 1:
            saved_schedule = self._get_saved_schedule(shard)
            if saved_schedule and self._rebuilt_step is not None:
                remedy = "This script's scheduler cannot be rebuilt, so resume with that run's values and loader."
                raise make_input_error("Schedule", saved_schedule, run_state.describe_schedule(self._plan.cfg), remedy)
            return
        (scheduler,) = self._state.schedulers
        step = self._rebuilt_step
        if step is not None:
            run_state.rebuild_schedule(shard.checkpoint, scheduler, step)
            self._state.darface.step = step
            rate = scheduler.optimizer.param_groups[0]["lr"]
            logger.info("Rebuilt the schedule from the config: step %d, learning rate %g.", step, rate)
        run_state.update_hyperparameters(shard.checkpoint, scheduler.optimizer, keep_saved_lr=step is None)

    @staticmethod
    def _get_saved_schedule(shard: files.Shard) -> dict[str, float] | None:
        """The host's own checkpoints have none."""
        return shard.checkpoint.get(files.STATE_KEY, {}).get("schedule")

    def _check_before_save(self, obj: Any) -> None:
        if self.divergence_monitor and isinstance(obj, Mapping):
            self.divergence_monitor.check_before_save(obj)

    def _build_record(self) -> dict[str, Any]:
        plan = self._plan
        plugin_config = self._state.darface.config if self._state.darface else plan.plugin_config
        plugin_settings = {PLUGIN_PREFIX + key: value for key, value in plugin_config.to_dict().items()}
        settings = {**plan.requested_settings, **plugin_settings, "num_classes": plan.cfg["num_classes"]}
        record = Record(
            settings=to_storable_settings(settings),
            base=to_storable_settings(plan.layers.base),
            file=to_storable_settings(plan.layers.file),
            classes=self._classes,
            image_size=plan.image_size,
        )
        return vars(record)


class PreemptedExit(SystemExit):
    """Unwinds the script after a signal. The exit code is 128 plus the signal number, as in a shell."""


class StepCheckpointer:
    """Decides before each step whether to save. instrumentation.py shows how the script calls it."""

    def __init__(self, checkpointer: Checkpointer, interval_minutes: float | None) -> None:
        self._checkpointer = checkpointer
        self._interval_seconds = 60 * (interval_minutes or 0)
        self._stop_signals = (signal.SIGTERM, signal.SIGUSR1)
        self._received_signal = 0
        self._agreed_request = 0
        self._is_save_block_verified = False
        self._unavailable_reason: str | None = None
        self._total_batch_size = 0
        self._batch_index = -1
        self._first_batch_index = 0

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Within the block, a stop signal takes effect before the next step instead of ending the process."""
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # Other threads cannot set handlers.
                for stop_signal in self._stop_signals:
                    previous_handler = signal.signal(stop_signal, self._record_signal)
                    stack.callback(signal.signal, stop_signal, previous_handler or signal.SIG_DFL)
            yield

    def start_epoch(self, loader: Any) -> None:
        """Make `loader` start at the first batch that the run has not trained on."""
        checkpointer = self._checkpointer
        if not isinstance(loader, FaceLoader):
            self._unavailable_reason = "the script's loader cannot skip batches"
            return
        self._first_batch_index = checkpointer.start_batch = min(checkpointer.start_batch, len(loader) - 1)
        self._batch_index = self._first_batch_index - 1
        self._total_batch_size = loader.sampler.batch_size * loader.sampler.world_size
        loader.sampler.start_batch = self._first_batch_index
        loader.worker_ignored_signals = self._stop_signals

    def start_step(self) -> bool:
        """Return whether the script must build its checkpoint and call `save_checkpoint`. Every rank must call this."""
        checkpointer = self._checkpointer
        self._batch_index += 1
        checkpointer.start_batch = 0
        if checkpointer.start_random_state is not None:
            # Creating the loader's iterator drew a seed, which the interrupted run had drawn before its save.
            run_state.set_random_state(checkpointer.start_random_state)
            checkpointer.start_random_state = None

        is_due = 0 < self._interval_seconds <= time.monotonic() - checkpointer.last_save_time
        request = self._received_signal or (_SAVE_REQUEST if is_due and not self._unavailable_reason else 0)
        self._agreed_request = distributed.all_reduce_max(request) if distributed.get_world_size() > 1 else request
        return self._agreed_request > 0 or not self._is_save_block_verified

    def save_checkpoint(self, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        """Take the place of `torch.save` in the script's save block. After a signal, raise PreemptedExit."""
        if not self._is_save_block_verified:
            self._verify_save_block(obj, f)
        # At an epoch's first step, the checkpoint on disk is already current.
        has_unsaved_steps = self._batch_index > self._first_batch_index
        if self._agreed_request and has_unsaved_steps and not self._unavailable_reason:
            # The script's `epoch` counts the current epoch as finished.
            host_state = {**obj, "epoch": obj["epoch"] - 1}
            image_count = self._batch_index * self._total_batch_size
            self._checkpointer.write_checkpoint(host_state, epoch_image_count=image_count)
            logger.info("Saved a checkpoint at step %d.", obj["global_step"])

        if self._agreed_request > _SAVE_REQUEST:
            distributed.wait_for_all_ranks()  # A launcher kills the other ranks as soon as one has exited.
            signal_name = signal.Signals(self._agreed_request).name
            logger.info("Stopping on %s. Continue with --set resume=True.", signal_name)
            raise PreemptedExit(128 + self._agreed_request)

    def _verify_save_block(self, obj: Any, file: Any) -> None:
        """At the first step, check what the static analysis of the script cannot."""
        self._is_save_block_verified = True
        has_host_keys = isinstance(obj, dict) and files.HOST_CHECKPOINT_KEYS.issubset(obj)
        if not (has_host_keys and self._checkpointer.is_checkpoint_path(file)):
            self._unavailable_reason = "the script has its own checkpoint files"
        if self._unavailable_reason and distributed.get_rank() == 0:
            logger.warning(NO_STEP_CHECKPOINTS.format(self._unavailable_reason))

    def _record_signal(self, signal_number: int, frame: Any) -> None:
        self._received_signal = signal_number


class DivergenceMonitor:
    """Accumulates its counters on the device, and reads them every MAX_NONFINITE_STEPS steps and before each save."""

    def __init__(self, head: nn.Module, num_classes: int) -> None:
        self._num_classes = num_classes
        self._step_count = 0
        self._nonfinite_step_count: Any = 0
        self._invalid_label: Any = 0  # 0 is always a valid label, so it means that there is no invalid one.
        head.register_forward_hook(PicklableHook(self._record_head_output))

    def record_labels(self, labels: Tensor) -> None:
        """Remember a label outside [0, num_classes) until the next check."""
        labels = labels.flatten()
        invalid_labels = labels * ((labels < 0) | (labels >= self._num_classes))
        largest_invalid = invalid_labels.gather(0, invalid_labels.abs().argmax(0, keepdim=True))
        self._invalid_label = largest_invalid + self._invalid_label * (largest_invalid == 0)

    def check_before_save(self, state: Mapping[str, Any]) -> None:
        """Raise a DArFaceError unless `state` is fit to replace the previous save."""
        self._check_counters(MAX_NONFINITE_STEPS_AT_SAVE)
        for name, tensor in _iter_named_tensors(state):
            # Recipe `off` does not repair BatchNorm after an overflow, but only rank 0's statistics reach model.pt.
            if distributed.get_rank() > 0 and name.endswith(("running_mean", "running_var")):
                continue
            if not torch.isfinite(tensor).all():
                raise make_input_error(
                    "State to be saved", "finite values", f"NaN or infinity in {name}", _DIVERGENCE_REMEDY
                )

    def _record_head_output(self, head: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        loss_or_logits = next(iter_tensors(output)).detach()
        is_nonfinite = ~loss_or_logits.max().isfinite()
        self._nonfinite_step_count = (self._nonfinite_step_count + 1) * is_nonfinite
        self._step_count += 1
        if self._step_count == 1 or self._step_count % MAX_NONFINITE_STEPS == 0:
            self._check_counters(MAX_NONFINITE_STEPS)

    def _check_counters(self, max_nonfinite_steps: int) -> None:
        check_label("Training data", int(self._invalid_label), self._num_classes)
        step_count = int(self._nonfinite_step_count)
        if step_count >= max_nonfinite_steps:
            received = f"NaN or infinity for the last {step_count} steps"
            raise make_input_error("Loss", "a finite value", received, _DIVERGENCE_REMEDY)


def _iter_named_tensors(state: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in state.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping):
            yield from _iter_named_tensors(value, f"{prefix}{key}/")
