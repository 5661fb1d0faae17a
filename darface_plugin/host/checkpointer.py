"""Saving and restoring the checkpoints of one run."""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from darface_plugin._utils import distributed
from darface_plugin._utils.files import atomic_write, write_json
from darface_plugin.errors import make_input_error
from darface_plugin.host.checkpoint import files, schedule
from darface_plugin.host.checkpoint.classes import describe_classes
from darface_plugin.host.checkpoint.record import RECORD_FILE, Record
from darface_plugin.host.checkpoint.shards import Shard, read_shard
from darface_plugin.host.checkpoint.state import RunState, get_random_state
from darface_plugin.host.divergence import DivergenceMonitor
from darface_plugin.host.plan.config import PLUGIN_PREFIX
from darface_plugin.host.plan.resolution import Plan
from darface_plugin.host.serialization import to_storable_settings
from darface_plugin.models.weights import to_plain_state_dict
from darface_plugin.plugin.batch_norm import count_trained_batches

logger = logging.getLogger("darface")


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
        self._restored_shard: Shard | None = None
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
        run_state = self._state.capture_state()
        run_state["record"] = json.dumps(self._build_record())
        run_state["epoch_image_count"] = epoch_image_count
        files.write_checkpoint({**host_state, files.STATE_KEY: run_state}, self._plan.output_directory)
        self.last_save_time = time.monotonic()

    def restore_checkpoint(self, *, can_skip_batches: bool) -> None:
        """Read this rank's shard, and restore all that the script's own resume omits. Every rank must call this."""
        cfg = self._plan.cfg
        shard = read_shard(self._plan.output_directory, self._state.head, cfg["num_classes"])
        self._state.restore_state(shard, self._plan.output_directory)
        self._restored_shard = shard

        progress = files.Progress.from_checkpoint(shard.checkpoint)
        steps_per_epoch = schedule.get_steps_per_epoch(cfg)
        repeats_epoch = progress.image_count > 0 and not can_skip_batches
        if progress.image_count and can_skip_batches:
            # An epoch's image order does not depend on the total batch size, which may have changed.
            self.start_batch = min(progress.image_count // schedule.get_total_batch_size(cfg), steps_per_epoch - 1)
            self.start_random_state = get_random_state()
        if repeats_epoch or self._get_saved_schedule(shard) != schedule.describe_schedule(cfg):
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

    def _adapt_to_schedule(self, shard: Shard) -> None:
        """Edit the checkpoint so that the script, after loading it, follows the current config."""
        if len(self._state.schedulers) != 1:
            saved_schedule = self._get_saved_schedule(shard)
            if saved_schedule and self._rebuilt_step is not None:
                remedy = "This script's scheduler cannot be rebuilt, so resume with that run's values and loader."
                raise make_input_error("Schedule", saved_schedule, schedule.describe_schedule(self._plan.cfg), remedy)
            return
        (scheduler,) = self._state.schedulers
        step = self._rebuilt_step
        if step is not None:
            schedule.rebuild_schedule(shard.checkpoint, scheduler, step)
            self._state.darface.step = step
            rate = scheduler.optimizer.param_groups[0]["lr"]
            logger.info("Rebuilt the schedule from the config: step %d, learning rate %g.", step, rate)
        schedule.update_hyperparameters(shard.checkpoint, scheduler.optimizer, keep_saved_lr=step is None)

    @staticmethod
    def _get_saved_schedule(shard: Shard) -> dict[str, float] | None:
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
