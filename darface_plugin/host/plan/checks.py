"""Running every check that is possible before a run starts, so that all problems are reported at once."""

from __future__ import annotations

import ast
import contextlib
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from darface_plugin._utils import distributed
from darface_plugin._utils.host_directory import find_host, import_from_host
from darface_plugin._utils.imports import format_pip_command
from darface_plugin._utils.validators import BOOLEAN, TEXT, NumberValidator, SequenceValidator, Validator, check_label
from darface_plugin.data import load_pairs
from darface_plugin.data.framing import check_aligned
from darface_plugin.data.images import read_face
from darface_plugin.data.loader import TOLERATED_DAMAGE_COUNT
from darface_plugin.data.source import sample_indices
from darface_plugin.errors import DArFaceError, Findings, make_input_error, make_unknown_name_error
from darface_plugin.evaluation.pairs import check_pair_images, check_pairs
from darface_plugin.host import scripts
from darface_plugin.host.checkpoint import files
from darface_plugin.host.checkpoint.record import check_classes
from darface_plugin.host.compat.launcher import use_host_environment
from darface_plugin.host.plan import resolution
from darface_plugin.host.plan.config import DERIVED_KEYS, INTERVAL_KEYS
from darface_plugin.host.plan.resolution import Plan
from darface_plugin.models.weights import load_weights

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

PROCESS_GROUP_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
"""If any of these is missing, the host runs as rank 0 of 1."""

NEUTRAL_MARGINS = (1.0, 0.0, 0.0)
ARCFACE_MARGINS = (1.0, 0.5, 0.0)

NUM_IMAGE_TOLERANCE = 0.01


@contextlib.contextmanager
def open_checked_plan(
    config: Path, overrides: Mapping[str, str], script: Path | None, host: Path | None, script_arguments: Sequence[str]
) -> Iterator[Plan]:
    """Enter the host's environment and yield the Plan, or raise one DArFaceError that lists every problem."""
    host = find_host(host)
    with use_host_environment(host):
        plan = resolution.resolve_plan(config, overrides, script, host, script_arguments)
        problems, notes = check_plan(plan)
        if not problems and plan.step_checkpoint_obstacle:
            notes.append(resolution.NO_STEP_CHECKPOINTS.format(plan.step_checkpoint_obstacle))
        if distributed.is_main_process():
            for note in notes:
                print(f"darface: {note}", flush=True)
        if problems:
            noun = "problem" if len(problems) == 1 else "problems"
            raise DArFaceError("\n- ".join([f"{len(problems)} {noun} with {plan.config_path}:", *problems]))
        yield plan


def check_plan(plan: Plan) -> Findings:
    """Return all problems and notes. A check runs only if the settings that it depends on are valid."""
    checks: list[tuple[Callable[[Plan, Findings], None], tuple[str, ...]]] = [
        (check_packages, ()),
        (check_script_arguments, ()),
        (check_devices, ()),
        (check_process_group, ()),
        (check_head, ()),
        (check_optimizer, ()),
        (check_images, ()),
        (check_network, ("network", "embedding_size", "init_from")),
        (check_margins, ("margin_list",)),
        (check_labels, ("num_classes",)),
        (check_dataset_size, ("num_image",)),
        (check_batch_split, ("batch_size",)),
        (check_schedule, ("batch_size", "num_image", "num_epoch", "warmup_epoch")),
        (check_val_targets, ("val_targets",)),
        (_check_output_directory, ("output", "num_epoch", "init_from")),
    ]
    findings = Findings(*map(list, plan.findings))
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


def check_packages(plan: Plan, findings: Findings) -> None:
    """Check that the packages which the script needs with these settings are installed."""
    packages = set(plan.code.packages)
    if plan.cfg.get("using_wandb"):
        packages.add("wandb")
    if "torch2onnx" in plan.source:
        packages.add("onnx")
    if missing := scripts.find_missing_packages(packages):
        expected = f"the packages that {plan.script.name} uses"
        remedy = f"Run: {format_pip_command(missing)}"
        raise make_input_error("Environment", expected, f"no {', '.join(missing)}", remedy)

    if plan.cfg.get("dali_aug") and not plan.cfg.get("dali") and plan.published_parts.loader:
        remedy = "Only DALI's loader has those augmentations."
        raise make_input_error("dali_aug", "dali=True with it", "dali=False", remedy)
    if plan.cfg.get("dali") and plan.cfg["rec"] != "synthetic":
        try:
            __import__("nvidia.dali")
        except ImportError:
            remedy = "Install it, or use --set dali=False."
            raise make_input_error("dali", "NVIDIA DALI", "no such package", remedy) from None


def check_script_arguments(plan: Plan, findings: Findings) -> None:
    """Check that the script receives each of its required options."""
    given_names = {argument.partition("=")[0] for argument in plan.build_command_line("")}
    for names, is_required in scripts.find_script_options(plan.source).items():
        if is_required and given_names.isdisjoint(names):
            remedy = f"Add it last: -- {names[-1]} VALUE"
            raise make_input_error(plan.script.name, f"its option {names[-1]}", "none", remedy)


def check_devices(plan: Plan, findings: Findings) -> None:
    """Check that each local process has a GPU of its own, if there are GPUs."""
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not torch.cuda.is_available():
        findings.notes.append("There is no GPU, so training is on the CPU, in float32.")
    elif process_count > torch.cuda.device_count():
        expected = f"at most {torch.cuda.device_count()}, one for each GPU"
        remedy = "Lower torchrun's --nproc_per_node."
        raise make_input_error("Processes on this machine", expected, process_count, remedy)


def check_process_group(plan: Plan, findings: Findings) -> None:
    """Refuse a launch of several tasks that would each train alone and write to the same directory."""
    variables = ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE"]
    # The shell of sbatch or salloc is a single process, although it has the SLURM_NTASKS of the whole allocation.
    is_slurm_task = "SLURM_PROCID" in os.environ and os.environ.get("ENVIRONMENT") != "BATCH"
    if is_slurm_task and "SLURM_STEP_NUM_TASKS" not in os.environ:
        variables.append("SLURM_NTASKS")
    counts = [(int(os.environ[name]), name) for name in variables if os.environ.get(name, "").isdigit()]
    task_count, variable = max(counts, default=(1, ""))

    missing_variables = [name for name in PROCESS_GROUP_VARIABLES if name not in os.environ]
    if missing_variables and task_count > 1:
        received = f"no {', '.join(missing_variables)}, so each would train alone as rank 0 of 1"
    elif plan.world_size < task_count:
        received = f"WORLD_SIZE={plan.world_size}, so they would train separate models"
    else:
        return
    raise make_input_error(
        "Launch",
        f"one process group for the {task_count} tasks of {variable}",
        received,
        "Start the tasks with torchrun, or set RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT "
        "as examples/train.slurm does.",
    )


def check_head(plan: Plan, findings: Findings) -> None:
    """Check that the head can be replaced, if `darface.margin` requires that."""
    margin = plan.plugin_config.margin
    if margin != "host" and not plan.published_parts.head:
        expected = "the published PartialFC_V2 and CombinedMarginLoss"
        raise make_input_error(f"margin={margin}", expected, "another head", "Use --set darface.margin=host.")


def check_optimizer(plan: Plan, findings: Findings) -> None:
    """Check that the script has a branch for `optimizer`."""
    supported_names = re.findall(r"""\.optimizer == ["'](\w+)["']""", plan.source)
    if supported_names and plan.cfg.get("optimizer") not in supported_names:
        raise make_unknown_name_error("optimizer", plan.cfg.get("optimizer"), supported_names)


def check_network(plan: Plan, findings: Findings) -> None:
    """Build the backbone, and load `init_from` into it."""
    cfg = plan.cfg
    backbones = import_from_host(plan.host, "backbones")
    try:
        backbone = backbones.get_model(cfg["network"], dropout=0.0, fp16=False, num_features=cfg["embedding_size"])
    except ImportError as error:
        subject = f"Network {cfg['network']}"
        raise make_input_error(subject, f"the package {error.name}", "none", "Install it.") from error
    except (ValueError, KeyError):
        remedy = "Choose one from the host's backbones/__init__.py, such as r50, r100 or mbf."
        raise make_input_error("network", "a name that the host knows", repr(cfg["network"]), remedy) from None
    except TypeError:
        return  # A fork's get_model has another signature.

    if cfg["init_from"] and not plan.is_resume:
        max_safe_lr = 10 * resolution.FINE_TUNING_LR.get(cfg.get("optimizer", ""), 1)
        if isinstance(cfg.get("lr"), float) and cfg["lr"] > max_safe_lr:
            findings.notes.append(f"lr is set to {cfg['lr']}, which may damage a trained model. Consider omitting it.")
        load_weights(backbone, cfg["init_from"])


def check_margins(plan: Plan, findings: Findings) -> None:
    """Call the host's CombinedMarginLoss, and check that each value of `margin_list` has an effect."""
    if (
        "CombinedMarginLoss(" not in ast.unparse(scripts.parse_source(plan.source))
        or plan.plugin_config.margin != "host"
    ):
        return
    margin_loss_class = import_from_host(plan.host, "losses").CombinedMarginLoss

    def compute_target_logit(margins: tuple[float, ...]) -> float | None:
        try:
            logits = margin_loss_class(64, *margins, 0)(torch.tensor([[0.5, 0.1]]), torch.tensor([[0]]))
            return logits[0, 0].item()
        except Exception:  # The host has a bare `raise` for unsupported margins.
            return None

    if compute_target_logit(ARCFACE_MARGINS) is None:
        return  # A fork's class has another signature.
    margins = tuple(plan.cfg["margin_list"])
    remedy = "Use (1.0, m, 0.0) for ArcFace or (1.0, 0.0, m) for CosFace."
    logit = compute_target_logit(margins)
    if logit is None:
        raise make_input_error("margin_list", "margins that the host accepts", margins, remedy)

    ignored_margins = []
    for index, neutral_margin in enumerate(NEUTRAL_MARGINS):
        neutralized = (*margins[:index], neutral_margin, *margins[index + 1 :])
        if neutralized != margins and compute_target_logit(neutralized) == logit:
            ignored_margins.append(str(margins[index]))
    if ignored_margins:
        received = f"{margins}, of which it would drop {' and '.join(ignored_margins)}"
        raise make_input_error("margin_list", "margins that the host applies", received, remedy)


def check_images(plan: Plan, findings: Findings) -> None:
    """Decode a sample of `rec`, and check its alignment or, on a resume, its classes."""
    data = plan.data
    rec = plan.cfg["rec"]
    if not plan.published_parts.loader:
        findings.notes.append("This host has its own loader, so its size and labels are checked during the run.")
    if data is None:
        return

    indices = sample_indices(len(data))
    labels = set()
    decode_errors = []
    for index in indices:
        try:
            labels.add(read_face(data, index)[1])
        except DArFaceError as error:
            decode_errors.append(str(error))
    summary = f"{len(decode_errors)} of {len(indices)} sampled images are damaged"
    if plan.published_parts.loader and (len(decode_errors) > TOLERATED_DAMAGE_COUNT or not labels):
        raise make_input_error(rec, "images that decode", f"a dataset in which {summary}", decode_errors[0])
    if decode_errors:
        findings.notes.append(f"{summary}. {decode_errors[0]}")

    if plan.published_parts.loader and len(labels) == 1:
        remedy = "Give each identity its own subdirectory or, in RecordIO, its own label."
        raise make_input_error(rec, "two or more identities", f"only the label {labels.pop()}", remedy)
    if plan.published_parts.loader and not plan.is_resume and plan.image_size == resolution.DEFAULT_IMAGE_SIZE:
        # Images that are not resized are accepted with any alignment, since a trainer may have chosen their own.
        check_aligned(lambda index: read_face(data, index, None)[0], len(data), rec, trust_face_size=True)
    if plan.saved_record and plan.saved_record.classes and distributed.is_main_process():
        check_classes(data, plan.saved_record.classes)


def check_labels(plan: Plan, findings: Findings) -> None:
    """Check `num_classes` against the labels and the number of ranks."""
    num_classes = plan.cfg["num_classes"]
    is_derived = plan.requested_settings["num_classes"] is None
    if plan.data and plan.published_parts.loader and not is_derived:
        check_label(plan.cfg["rec"], plan.data.max_label().value, num_classes)
    if plan.data and is_derived and num_classes > 2 * len(plan.data):
        received = f"{num_classes - 1:,} among {len(plan.data):,} images"
        remedy = "Most classes would be empty. Number them without gaps, or set num_classes."
        raise make_input_error(plan.cfg["rec"], "labels that count from 0", received, remedy)
    if num_classes < plan.world_size:
        raise make_input_error("num_classes", f"{plan.world_size}, one for each rank", num_classes, "Use fewer ranks.")


def check_dataset_size(plan: Plan, findings: Findings) -> None:
    """Check `num_image` against `rec`."""
    if plan.data and plan.published_parts.loader:
        check_num_image(plan.cfg["num_image"], len(plan.data), plan.cfg["rec"])


def check_num_image(num_image: int, image_count: int, source_name: str, tolerance: int = 0) -> None:
    """Raise a DArFaceError if `num_image` is further from `image_count` than `tolerance` and NUM_IMAGE_TOLERANCE."""
    if abs(num_image - image_count) > max(tolerance, NUM_IMAGE_TOLERANCE * image_count):
        effect = "reach 0 before the run ends" if num_image < image_count else "not finish its decay"
        remedy = f"The learning rate would {effect}. Correct it, or omit it to have it derived."
        raise make_input_error("num_image", f"{image_count}, the images in {source_name}", num_image, remedy)


def check_batch_split(plan: Plan, findings: Findings) -> None:
    """Check that a batch is large enough to be split into clean images and views."""
    plan.plugin_config.make_splitter().sizes(plan.cfg["batch_size"])


def check_schedule(plan: Plan, findings: Findings) -> None:
    """Check that an epoch has at least one step, and the run at least one optimizer step."""
    cfg = plan.cfg
    if cfg["warmup_epoch"] >= cfg["num_epoch"]:
        findings.notes.append(f"warmup_epoch is {cfg['warmup_epoch']}, so the learning rate never decays.")
    if cfg["batch_size"] * plan.world_size > cfg["num_image"]:
        expected = f"at most {cfg['num_image'] // plan.world_size}, one rank's share of {cfg['num_image']} images"
        raise make_input_error("batch_size", expected, cfg["batch_size"], "Lower it, or use fewer ranks.")
    step_count = cfg["num_image"] // (cfg["batch_size"] * plan.world_size) * cfg["num_epoch"]
    gradient_acc = cfg.get("gradient_acc")
    if "gradient_acc" in plan.code.read_keys and isinstance(gradient_acc, int) and gradient_acc > step_count:
        remedy = "The weights would never be updated. Lower it, or increase num_epoch."
        raise make_input_error("gradient_acc", f"at most the run's {step_count} steps", gradient_acc, remedy)


def check_val_targets(plan: Plan, findings: Findings) -> None:
    """Check that each pair file of `val_targets` exists, decodes, and would execute no code."""
    names = plan.cfg["val_targets"]
    directory = _find_pair_file_directory(plan)
    if not isinstance(directory, (str, os.PathLike)):
        if names:
            findings.notes.append(f"val_targets is not checked, as its directory is not evident in {plan.script.name}.")
        return
    for name in names:
        with findings.collect_problems():
            path = Path(directory, f"{name}.bin")
            if not path.exists():
                remedy = f"Add the file, or remove {name!r} from val_targets."
                raise make_input_error("val_targets", path, "no such file", remedy)
            if distributed.is_main_process():  # Also for a fork, whose own reader would unpickle it unrestricted.
                pairs = load_pairs(path)
                check_pairs(pairs, str(path))
                check_pair_images(pairs, str(path))


def _find_pair_file_directory(plan: Plan) -> object:
    """Return the script's `rec_prefix` for CallBackVerification: `cfg.rec`, another setting, or a constant."""
    for call in scripts.find_calls(scripts.parse_source(plan.source)):
        if scripts.get_called_name(call) == "CallBackVerification":
            keywords = {keyword.arg: keyword.value for keyword in call.keywords}
            argument = call.args[1] if len(call.args) > 1 else keywords.get("rec_prefix")
            if isinstance(argument, ast.Attribute):
                return plan.cfg.get(argument.attr)
            if isinstance(argument, ast.Constant):
                return argument.value
    return None
