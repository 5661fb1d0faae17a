"""Resolving a config into the Plan of a training run: its script, settings and data."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from darface_plugin._utils import distributed
from darface_plugin._utils.host_directory import find_file, find_script
from darface_plugin.data import Source, open_source
from darface_plugin.data.images import read_face
from darface_plugin.data.source import sample_indices
from darface_plugin.errors import DArFaceError, Findings, make_input_error
from darface_plugin.evaluation.folder import FaceSet
from darface_plugin.host import scripts
from darface_plugin.host.checkpoint.files import has_saved_state
from darface_plugin.host.checkpoint.record import Record, read_record
from darface_plugin.host.instrumentation import UnsupportedLoopError, find_epoch_loop
from darface_plugin.host.patcher import add_lines
from darface_plugin.host.plan import config
from darface_plugin.host.wandb_support import clear_wandb_placeholders
from darface_plugin.method.config import DArFaceConfig
from darface_plugin.method.normalization import FACE_SIZE

DEFAULT_IMAGE_SIZE = (FACE_SIZE, FACE_SIZE)
NO_STEP_CHECKPOINTS = "The run cannot save within an epoch, on a timer or on a signal, because {}."
FINE_TUNING_LR = {"sgd": 1e-3, "adamw": 1e-5}
SCRATCH_LR = {"sgd": 0.1, "adamw": 1e-3}
"""The rates that the host's configs/base.py gives for each optimizer."""


@dataclass(frozen=True)
class Plan:
    """Everything that is known about a run before it starts."""

    host: Path
    script: Path
    source: str
    """The script's text, with the three lines."""
    code: scripts.HostCode
    published_parts: scripts.PublishedParts
    config_path: Path
    layers: config.Layers
    requested_settings: Mapping[str, Any]
    """All layers merged, and on a resume merged with the saved settings."""
    job_settings: Mapping[str, Any]
    """The input of the host's `get_config`: `requested_settings` with the derived values."""
    cfg: Mapping[str, Any]
    """The output of the host's `get_config`."""
    plugin_config: DArFaceConfig
    extensions: Mapping[str, Any]
    """The config's `deformer` and `consistency_loss`, if it has them. The settings hold their descriptions."""
    data: Source | None
    image_size: tuple[int, ...]
    """The height and width at which this package's loader yields `data`, if the backbone accepts them."""
    validation_faces: FaceSet | None
    """The images in `val_directory`, on the main process only."""
    saved_record: Record | None
    """The record of the run that this one resumes, or None for a new run."""
    script_arguments: tuple[str, ...]
    world_size: int
    findings: Findings
    """Its problems are what could not be resolved. The corresponding field holds a default."""

    @property
    def output_directory(self) -> Path:
        """The directory for the run's files."""
        return Path(self.cfg["output"])

    @property
    def is_resume(self) -> bool:
        """Whether the run continues from saved state."""
        return self.saved_record is not None

    @property
    def step_checkpoint_obstacle(self) -> str | None:
        """Why the run cannot save within an epoch, or None if it can."""
        if not self.cfg["save_all_states"]:
            return "save_all_states is False"
        if not self.published_parts.checkpoints:
            return "the script has its own checkpoint files"
        if not self.published_parts.loader or self.cfg.get("dali") or self.cfg["rec"] == "synthetic":
            return "a fork's loader, DALI and the synthetic dataset cannot skip batches"
        try:
            find_epoch_loop(scripts.parse_source(self.source))
        except UnsupportedLoopError as error:
            return str(error)
        return None

    def build_command_line(self, config_argument: str) -> list[str]:
        """Return the script's `sys.argv[1:]`."""
        config_option = scripts.find_config_option(self.source)
        config_arguments = [config_option, config_argument] if config_option else [config_argument]
        return [*config_arguments, *self.script_arguments]


def resolve_plan(
    config_file: Path,
    overrides: Mapping[str, str],
    script: Path | None,
    host: Path,
    script_arguments: Sequence[str] = (),
) -> Plan:
    """Build the Plan. Call this inside `use_host_environment`. It writes no file."""
    findings = Findings([], [])
    script = find_script(script, host)
    config_path = find_file("Config", config_file, host)
    source = scripts.read_script(script)[0]
    code = scripts.scan_host_code(script, host)
    published_parts = scripts.find_published_parts(host, source)
    with findings.collect_problems():
        source = add_lines(source)

    layers, extensions = config.extract_extensions(
        config.read_layers(config_path, host, overrides, code, findings), code, findings
    )
    requested = {**layers.base, **layers.file, **layers.overrides}
    output = config.build_host_config(requested, config_path, host)["output"]
    saved_record = None
    if requested.get("resume") == 1 and isinstance(output, str):
        if has_saved_state(Path(output), requested["init_from"]):
            saved_record = Record()
            with findings.collect_problems():
                saved_record = read_record(Path(output), published_parts.checkpoints)
            requested = config.merge_saved_settings(layers, saved_record, code.read_keys, findings)
        else:
            requested["resume"] = False
            findings.notes.append(f"{output} has no checkpoint yet, so the run starts from the beginning.")

    if saved_record is None and "lr" not in {*layers.file, *layers.overrides}:
        with findings.collect_problems():
            requested.update(_choose_default_lr(requested, layers.base, findings))

    plugin_config = DArFaceConfig()
    with findings.collect_problems():
        plugin_config = DArFaceConfig.from_mapping(config.get_plugin_settings(requested))

    data = _open_training_data(config.build_host_config(requested, config_path, host)["rec"], published_parts, findings)
    image_size: Sequence[int] = DEFAULT_IMAGE_SIZE
    if saved_record and saved_record.settings:
        image_size = saved_record.image_size
    elif data and not (published_parts.backbones and "get_model(" in source):  # Those are built for the default.
        image_size = _find_stored_size(data)
    validation_faces = _open_validation_faces(requested["val_directory"], findings)
    job_settings = {
        **clear_wandb_placeholders(requested),
        **_derive_dataset_sizes(requested, data, findings),
        "output": requested.get("output") or output,
        "val_targets": _remove_bin_suffixes(requested["val_targets"]),
    }
    return Plan(
        host=host,
        script=script,
        source=source,
        code=code,
        published_parts=published_parts,
        config_path=config_path,
        layers=config.Layers(*map(MappingProxyType, layers)),
        requested_settings=MappingProxyType(requested),
        job_settings=MappingProxyType(job_settings),
        cfg=MappingProxyType(config.build_host_config(job_settings, config_path, host)),
        plugin_config=plugin_config,
        extensions=MappingProxyType(extensions),
        data=data,
        image_size=tuple(image_size),
        validation_faces=validation_faces,
        saved_record=saved_record,
        script_arguments=tuple(script_arguments),
        world_size=int(os.environ.get("WORLD_SIZE", 1)),
        findings=findings,
    )


def _choose_default_lr(settings: Mapping[str, Any], base: Mapping[str, Any], findings: Findings) -> dict[str, float]:
    """Return the setting that replaces the base config's `lr`, if that is meant for another kind of run."""
    optimizer = str(settings.get("optimizer", "sgd"))
    if settings["init_from"]:
        lr = FINE_TUNING_LR.get(optimizer, min(FINE_TUNING_LR.values()))
        findings.notes.append(f"lr is {lr}, as the run starts from a trained model.")
        return {"lr": lr}
    has_sgd_rate = optimizer == "adamw" and base.get("lr") == SCRATCH_LR["sgd"]
    if optimizer == base.get("optimizer", optimizer) and not has_sgd_rate:
        return {}
    if optimizer not in SCRATCH_LR:
        remedy = "That of configs/base.py is for another optimizer. Set it with --set lr=VALUE."
        raise make_input_error("lr", f"a value for optimizer {optimizer!r}", "none", remedy)
    findings.notes.append(f"lr is {SCRATCH_LR[optimizer]}, the host's value for {optimizer}.")
    return {"lr": SCRATCH_LR[optimizer]}


def _find_stored_size(data: Source) -> Sequence[int]:
    """Return the height and width that most of a sample of `data` has, or the default if there is no majority."""
    indices = sample_indices(len(data))
    size_counts: Counter[Sequence[int]] = Counter()
    for index in indices:
        with contextlib.suppress(DArFaceError):  # `check_images` reports damaged images.
            size_counts[read_face(data, index, None)[0].shape[:2]] += 1
    return next((size for size, count in size_counts.items() if 2 * count > len(indices)), DEFAULT_IMAGE_SIZE)


def _open_training_data(rec: object, published_parts: scripts.PublishedParts, findings: Findings) -> Source | None:
    """Open `rec`. A failure is a problem only for the published loader, since a fork's may read other formats."""
    if isinstance(rec, str) and rec != "synthetic":
        with findings.collect_problems() if published_parts.loader else contextlib.suppress(DArFaceError):
            return open_source(rec)
    return None


def _open_validation_faces(val_directory: object, findings: Findings) -> FaceSet | None:
    if val_directory and isinstance(val_directory, str) and distributed.is_main_process():
        try:
            return FaceSet.from_folder(val_directory)
        except DArFaceError as error:
            findings.problems.append(f"val_directory: {error}")
    return None


def _derive_dataset_sizes(requested: Mapping[str, Any], data: Source | None, findings: Findings) -> dict[str, int]:
    """Return the values of those config.DERIVED_KEYS that the settings leave at None."""
    derived = {}
    for key in config.DERIVED_KEYS:
        if not data or requested[key] is not None:
            continue
        with findings.collect_problems():
            if key == "num_image":
                derived[key] = len(data)
            else:
                derived[key] = data.max_label(exact=not data.is_sorted()).value + 1
            findings.notes.append(f"{key} is {derived[key]}, from the data.")
    return derived


def _remove_bin_suffixes(val_targets: Any) -> Any:
    """The host appends `.bin` to each name. An invalid value is returned unchanged, for `check_plan` to report."""
    if not isinstance(val_targets, (list, tuple)):
        return val_targets
    return [name.removesuffix(".bin") if isinstance(name, str) else name for name in val_targets]
