"""Checks of the training data, the validation data, and the settings that depend on them."""

from __future__ import annotations

import ast
import os
from pathlib import Path

from darface_plugin._utils import distributed
from darface_plugin._utils.validators import check_label
from darface_plugin.data import load_pairs
from darface_plugin.data.framing import check_aligned
from darface_plugin.data.images import read_face
from darface_plugin.data.loader import TOLERATED_DAMAGE_COUNT
from darface_plugin.data.source import sample_indices
from darface_plugin.errors import DArFaceError, Findings, make_input_error
from darface_plugin.evaluation.pairs import check_pair_images, check_pairs
from darface_plugin.host.checkpoint.classes import check_classes
from darface_plugin.host.plan.resolution import DEFAULT_IMAGE_SIZE, Plan
from darface_plugin.host.scripts import parse_source

NUM_IMAGE_TOLERANCE = 0.01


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
    if plan.published_parts.loader and not plan.is_resume and plan.image_size == DEFAULT_IMAGE_SIZE:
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
    for node in ast.walk(parse_source(plan.source)):
        if not (isinstance(node, ast.Call) and ast.unparse(node.func) == "CallBackVerification"):
            continue
        keywords = {keyword.arg: keyword.value for keyword in node.keywords}
        argument = node.args[1] if len(node.args) > 1 else keywords.get("rec_prefix")
        if isinstance(argument, ast.Attribute):
            return plan.cfg.get(argument.attr)
        if isinstance(argument, ast.Constant):
            return argument.value
    return None
