"""One run of the host's training script. The training loop remains the host's."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from darface_plugin._utils import distributed
from darface_plugin._utils.files import write_json
from darface_plugin._utils.host_directory import import_from_host
from darface_plugin.data import FaceLoader
from darface_plugin.errors import make_input_error
from darface_plugin.host import replacements, wandb_support
from darface_plugin.host.checkpoint import files
from darface_plugin.host.checkpoint.record import EXTENSION_KEYS
from darface_plugin.host.checkpoint.state import RunState, get_steps_per_epoch
from darface_plugin.host.checkpointer import Checkpointer, DivergenceMonitor, PreemptedExit, StepCheckpointer
from darface_plugin.host.compat.launcher import use_command_line
from darface_plugin.host.compat.repairs import Scheduler, Substitution, apply_substitutions
from darface_plugin.host.instrumentation import execute_script, instrument_script
from darface_plugin.host.plan.config import INTERVAL_KEYS, register_config_module
from darface_plugin.host.plan.resolution import DEFAULT_IMAGE_SIZE, Plan
from darface_plugin.host.serialization import convert_numpy_scalars, describe_object, make_secret_filter, remove_secrets
from darface_plugin.method.config import DArFaceConfig
from darface_plugin.method.networks import unwrap_module
from darface_plugin.method.settings import extract_settings, merge_settings
from darface_plugin.models.weights import load_weights
from darface_plugin.plugin.darface import DArFace

logger = logging.getLogger("darface")

_PLUGIN_HOST_KEYS = ("seed", "total_step", "frequent", "output")


class Run:
    """Executes a Plan. The script calls this object, as instrumentation.py describes."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._state = RunState(plan.cfg, plan.image_size)
        self._script_cfg = dict(plan.cfg)
        self._disabled_intervals = {key: 0 for key in INTERVAL_KEYS if plan.job_settings.get(key) == 0}
        self._loader: Any = None
        self._torchrun_pid = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._has_started = False
        self._has_step_checkpoints = plan.step_checkpoint_obstacle is None
        self._validation = replacements.Validation(self._state, plan.validation_faces)
        self.checkpointer = Checkpointer(plan, self._state)
        self.step_checkpointer = StepCheckpointer(self.checkpointer, plan.cfg["checkpoint_interval_minutes"])

    def train(self) -> None:
        """Execute the script, inside `use_host_environment`, which removes the config module and log filter."""
        plan = self._plan
        logging.getLogger().addFilter(make_secret_filter(plan.cfg))
        # The host divides by each interval, so it gets one that no run reaches in place of 0.
        script_settings = {**plan.job_settings, **dict.fromkeys(self._disabled_intervals, sys.maxsize)}
        arguments = plan.build_command_line(register_config_module(script_settings, plan.config_path, plan.extensions))
        tree = instrument_script(plan.source, step_checkpoints=self._has_step_checkpoints)
        preemption = None
        with contextlib.ExitStack() as stack:
            if self._has_step_checkpoints:
                stack.enter_context(self.step_checkpointer.handle_signals())
            if distributed.is_main_process():
                stack.enter_context(files.lock_output_directory(plan.output_directory))
            stack.enter_context(self._validation.open_writer(plan.output_directory))
            stack.enter_context(use_command_line(plan.script, arguments))
            stack.enter_context(apply_substitutions(self._iter_substitutions()))
            try:
                execute_script(tree, plan.source, plan.script, self)
            except PreemptedExit as error:  # All ranks stop together, so the process group can shut down normally.
                preemption = error
            if self._state.darface:
                if not preemption:
                    self._validation.validate_pairs_at_last_step()
                    self._validation.validate_directory()
                self._state.darface.detach()
            wandb_support.finish_wandb_run()
        if preemption:
            raise preemption

    def attach_plugin(self, backbone: Any, head: nn.Module, cfg: Any = None, **options: Any) -> DArFace:
        """Take the place of the script's `DArFace.attach`: load `init_from`, attach, and restore any checkpoint."""
        plan = self._plan
        state = self._state
        if distributed.all_reduce_max(plan.is_resume) and not plan.is_resume:
            subject = str(plan.output_directory)
            raise make_input_error(subject, "a checkpoint, as other ranks have", "none", files.RESTART_REMEDY)
        plugin_config = self._merge_script_settings(cfg)
        total_step = get_steps_per_epoch(plan.cfg) * plan.cfg["num_epoch"]
        script_cfg = cfg if isinstance(cfg, Mapping) else {}
        self._script_cfg = {**plan.cfg, "total_step": total_step, **script_cfg, **self._disabled_intervals}
        extensions = dict(plan.extensions)
        extensions.update({key: script_cfg[key] for key in EXTENSION_KEYS if callable(script_cfg.get(key))})
        self._script_cfg.update({key: describe_object(extension) for key, extension in extensions.items()})
        stages = backbone if isinstance(backbone, (list, tuple)) else [backbone]
        state.backbone = unwrap_module(stages[0])
        state.head = unwrap_module(head)
        if state.image_size != DEFAULT_IMAGE_SIZE and isinstance(self._loader, FaceLoader):
            state.image_size = replacements.fit_loader_to_backbone(self._loader, state.backbone, state.image_size)

        init_from = plan.cfg["init_from"]
        if init_from and not plan.is_resume:
            load_weights(state.backbone, init_from)
            logger.info("Starting from the weights in %s.", init_from)
        if init_from and plugin_config.anchor_weight:
            state.anchor = copy.deepcopy(state.backbone)
            options["anchor"] = state.anchor
        host_settings = {key: self._script_cfg.get(key) for key in _PLUGIN_HOST_KEYS}
        state.darface = DArFace.attach(
            backbone, head, {**host_settings, **extensions, "darface": plugin_config}, **options
        )
        self.checkpointer.divergence_monitor = DivergenceMonitor(head, plan.cfg["num_classes"])
        self._validation.set_model(stages, head, options.get("embedding_selector"))

        has_checkpoint = bool(files.list_checkpoints(plan.output_directory))
        if not plan.is_resume:
            state.darface.step = 0
        elif plan.published_parts.checkpoints and distributed.all_reduce_max(has_checkpoint):
            self.checkpointer.restore_checkpoint(can_skip_batches=self._has_step_checkpoints)
        elif state.anchor:
            load_weights(state.anchor, init_from)
        return state.darface

    def augment_batch(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Take the place of the script's `owner.augment(...)`. If `owner` is the plugin, a training step begins."""
        if owner is self._state.darface:
            self._start_step(*args, **kwargs)
        return owner.augment(*args, **kwargs)

    def _start_step(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        if not self._has_started:
            self._has_started = True
            self._state.image_size = tuple(images.shape[-2:])
            self._start_training()
        if self._torchrun_pid not in (None, os.getppid()):
            # torchrun has died without stopping its workers, as it does on SIGUSR1.
            signal.raise_signal(signal.SIGTERM)
        finished_step_count = self._state.darface.step
        validation_interval = self._plan.cfg.get("verbose")
        if finished_step_count and validation_interval and finished_step_count % validation_interval == 0:
            self._validation.validate_directory()
        if self.checkpointer.divergence_monitor:
            self.checkpointer.divergence_monitor.record_labels(labels)

    def _start_training(self) -> None:
        """Run the checks that need the script's whole setup. A run that fails them leaves the saved files unchanged."""
        plan = self._plan
        self.checkpointer.check_script_has_resumed()
        if distributed.get_rank() > 0:
            return
        if plan.cfg.get("using_wandb") and "wandb.init" in plan.source:
            wandb_support.check_wandb_started()
        resolved_config = remove_secrets({**self._script_cfg, "darface": self._state.darface.config.to_dict()})
        write_json(convert_numpy_scalars(resolved_config), plan.output_directory / files.RESOLVED_CONFIG_FILE)

    def _make_loader(self, get_dataloader: Callable, *args: Any, **kwargs: Any) -> Any:
        loader = replacements.make_loader(self._plan, get_dataloader, *args, **kwargs)
        if self._loader is None:
            self._loader = loader
        return loader

    def _merge_script_settings(self, cfg: Any) -> DArFaceConfig:
        """Combine the Plan's plugin settings with those that the script itself passes to `attach`."""
        plan_config = self._plan.plugin_config
        is_host_config = isinstance(cfg, Mapping) and "darface" in cfg
        script_settings = extract_settings({"darface": cfg["darface"]} if is_host_config else cfg)
        merged_config = merge_settings(plan_config.explicit_settings, script_settings, "the script")
        published_parts = self._plan.published_parts
        if plan_config.tune and not merged_config.tune and (published_parts.backbones or published_parts.head):
            remedy = "The backbone and the head are built before that line, so also pass --set darface.tune=False."
            raise make_input_error("darface.tune", "False in the config", "False in the script's attach only", remedy)
        return merged_config

    def _iter_substitutions(self) -> Iterator[Substitution]:
        """Yield every substitution beyond those of `darface run`, which are in compat/repairs.py."""
        plan = self._plan
        scaler_class = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
        yield Substitution(torch, "save", self.checkpointer.save_file, (plan.host, plan.script.parent))
        yield Substitution(Scheduler, "__init__", self._state.register_scheduler)
        yield Substitution(scaler_class, "__init__", self._state.register_scaler)
        if plan.cfg.get("using_wandb") or "\nimport wandb" in plan.source:
            yield from wandb_support.iterate_wandb_substitutions()

        for (module_name, attribute_path), wrapper in self._get_host_wrappers().items():
            if module_name not in plan.code.modules:
                continue
            module = import_from_host(plan.host, module_name)
            class_name, _, name = attribute_path.rpartition(".")
            if hasattr(module, class_name or name):
                yield Substitution(getattr(module, class_name) if class_name else module, name, wrapper)

    def _get_host_wrappers(self) -> dict[tuple[str, str], Callable[..., Any]]:
        """Map the module and attribute of each host function that is wrapped or replaced to its wrapper."""
        published_parts = self._plan.published_parts
        plugin_config = self._plan.plugin_config
        use_adaface = plugin_config.margin == "adaface"
        wrappers: dict[tuple[str, str], Callable[..., Any]] = {
            ("dataset", "get_dataloader"): self._make_loader,
            ("utils.utils_callbacks", "CallBackVerification.__init__"): self._validation.register_callback,
            ("utils.utils_callbacks", "CallBackVerification.__call__"): self._validation.record_call,
        }
        if published_parts.validation:
            wrappers["eval.verification", "load_bin"] = replacements.load_pair_file
            wrappers["eval.verification", "test"] = partial(replacements.evaluate_pair_file, self._state)
        if published_parts.backbones and plugin_config.tune:
            wrappers["backbones", "get_model"] = replacements.make_tuned_backbone
        if published_parts.head and (plugin_config.tune or use_adaface):
            wrappers["partial_fc_v2", "PartialFC_V2"] = partial(replacements.make_margin_head, use_adaface)
        return wrappers
