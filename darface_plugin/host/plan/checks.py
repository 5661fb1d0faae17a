"""Running every check that is possible before a run starts, so that all problems are reported at once."""

from __future__ import annotations

import math
import os
from collections.abc import Callable

import torch

from darface_plugin._utils import distributed
from darface_plugin._utils.validators import BOOLEAN, TEXT, NumberValidator, SequenceValidator, Validator
from darface_plugin.errors import Findings, make_input_error
from darface_plugin.host.checkpoint import files
from darface_plugin.host.plan import data_checks, environment_checks, model_checks
from darface_plugin.host.plan.config import DERIVED_KEYS, INTERVAL_KEYS
from darface_plugin.host.plan.resolution import Plan

_COUNT_KEYS = ("batch_size", "embedding_size", "num_epoch", "gradient_acc", *DERIVED_KEYS)
_VALIDATORS: dict[str, Validator] = {
    **dict.fromkeys(_COUNT_KEYS, NumberValidator(1, integer=True)),
    **dict.fromkeys(("num_workers", "seed", *INTERVAL_KEYS), NumberValidator(integer=True)),
    **dict.fromkeys(("lr", "weight_decay", "interclass_filtering_threshold"), NumberValidator()),
    **dict.fromkeys(("fp16", "resume", "save_all_states", "dali", "using_wandb"), BOOLEAN),
    **dict.fromkeys(("rec", "output", "network"), TEXT),
    **dict.fromkeys(("init_from", "val_directory"), TEXT.allow_none()),
    "checkpoint_interval_minutes": NumberValidator().allow_none(),
    "warmup_epoch": NumberValidator(-math.inf),
    "sample_rate": NumberValidator(0, 1),
    "margin_list": SequenceValidator(NumberValidator(-math.inf), "three numbers", 3),
    "val_targets": SequenceValidator(TEXT, "a list of names, such as ['lfw']"),
    "allow_resume_changes": SequenceValidator(TEXT, "a list of names, such as ['log_dir']"),
}

Check = Callable[[Plan, Findings], None]


def check_plan(plan: Plan) -> Findings:
    """Return all problems and notes. A check runs only if the settings that it depends on are valid."""
    checks: list[tuple[Check, tuple[str, ...]]] = [
        (environment_checks.check_packages, ()),
        (environment_checks.check_script_arguments, ()),
        (environment_checks.check_devices, ()),
        (environment_checks.check_process_group, ()),
        (model_checks.check_head, ()),
        (model_checks.check_optimizer, ()),
        (data_checks.check_images, ()),
        (model_checks.check_network, ("network", "embedding_size", "init_from")),
        (model_checks.check_margins, ("margin_list",)),
        (data_checks.check_labels, ("num_classes",)),
        (data_checks.check_dataset_size, ("num_image",)),
        (data_checks.check_batch_split, ("batch_size",)),
        (data_checks.check_schedule, ("batch_size", "num_image", "num_epoch", "warmup_epoch")),
        (data_checks.check_val_targets, ("val_targets",)),
        (_check_output_directory, ("output", "num_epoch", "init_from")),
    ]
    findings = Findings(list(plan.problems), list(plan.notes))
    valid_keys = _validate_settings(plan, findings)
    for check, required_keys in checks:
        if valid_keys.issuperset(required_keys):
            with findings.collect_problems(), torch.random.fork_rng(devices=[]):
                check(plan, findings)
    return findings


def _validate_settings(plan: Plan, findings: Findings) -> set[str]:
    """Check the type and range of each host setting, and return the keys of the valid ones."""
    skipped_keys: tuple[str, ...] = ()
    if not plan.published_parts.loader:
        skipped_keys = ("rec",)  # A fork's loader may accept any value.
    elif plan.data is None and TEXT.accepts(plan.cfg["rec"]) and plan.cfg["rec"] != "synthetic":
        skipped_keys = DERIVED_KEYS  # The failure to open `rec` is already reported.

    valid_keys = set()
    for key, validator in _VALIDATORS.items():
        if key in plan.cfg and key not in skipped_keys:
            with findings.collect_problems():
                validator.check(key, plan.cfg[key], f"Set it in the config, or with --set {key}=VALUE.")
                valid_keys.add(key)
    return valid_keys


def _check_output_directory(plan: Plan, findings: Findings) -> None:
    """Check that `output` is writable, and that the run would overwrite no earlier result."""
    directory = plan.output_directory
    remedy = "Choose another with --set output=DIR."
    existing_ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK | os.X_OK)):
        raise make_input_error("output", "a writable directory", existing_ancestor, remedy)

    expected = "a directory that holds no run"
    model_path = directory / files.MODEL_FILE
    if plan.saved_record:
        has_rank_0_checkpoint = plan.published_parts.checkpoints and files.get_checkpoint_path(directory, 0).exists()
        if has_rank_0_checkpoint and distributed.is_main_process():
            files.check_resume_is_lossless(directory, plan.cfg["num_epoch"])
        if "darface.recipe" not in plan.saved_record.settings:
            findings.notes.append("The checkpoint records no settings, so specify those of its run.")
    elif files.has_saved_state(directory, plan.cfg["init_from"]):
        remedy += " To continue that run, add --set resume=True."
        raise make_input_error("output", expected, f"{directory}, which has a checkpoint", remedy)
    elif model_path.exists():
        remedy += f" To start from that model, add --set init_from={model_path}."
        raise make_input_error("output", expected, f"{directory}, with a model.pt and no checkpoint", remedy)
