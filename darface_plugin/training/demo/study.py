"""The demo's study: trains and evaluates one network for each recipe and seed."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from darface_plugin._utils import distributed
from darface_plugin._utils.files import atomic_write, make_writable_directory, write_json
from darface_plugin.data.images import to_model_input
from darface_plugin.errors import make_input_error
from darface_plugin.evaluation.embedding import module_embedder
from darface_plugin.evaluation.folder import FaceSet, evaluate_folder
from darface_plugin.evaluation.layout import compute_digest
from darface_plugin.evaluation.report import create_console
from darface_plugin.method.config import DArFaceConfig
from darface_plugin.method.deformer import AdversarialDeformer
from darface_plugin.models.weights import to_plain_state_dict
from darface_plugin.plugin.preview import save_preview
from darface_plugin.training import loop
from darface_plugin.training.demo import classifier, data, summary


class StudyDefaults(NamedTuple):
    """The training length and batch size for one source of data."""

    step_count: int
    batch_size: int


BUILT_IN_DEFAULTS = StudyDefaults(step_count=300, batch_size=40)
USER_DATA_DEFAULTS = StudyDefaults(step_count=3000, batch_size=128)
BASELINE_SETTINGS = ("margin", "tune", "seed")  # The only overrides that apply to recipe `off`, the baseline.
PREVIEW_IMAGE_COUNT = 8
OUTPUT_FILE_PATTERNS = ("config.json", "results.json", "results.png", "preview.png", "*_seed*.pt")


def run_study(
    *,
    variants: Mapping[str, Mapping[str, Any]],
    overrides: Mapping[str, Any],
    training_directory: Path | None,
    test_directory: Path | None,
    step_count: int | None,
    seed_count: int,
    output_directory: Path | None,
) -> None:
    """Train and evaluate each recipe with each seed, print a summary, and save the results and models.

    Args:
        variants: The recipes to compare, as their own settings by name.
        overrides: `DArFaceConfig` settings for all recipes. Recipe `off` takes only the `BASELINE_SETTINGS`.
        training_directory: The training set, or None for the built-in faces.
        test_directory: The test set. It is required if and only if `training_directory` is given.
        step_count: The number of training steps, or None for the default.
        seed_count: The number of runs of each recipe.
        output_directory: The destination of all files, or None for a new `darface_demo` directory.

    Raises:
        DArFaceError: If an argument or an image is invalid. All are checked before training starts.
    """
    configs = _build_configs(variants, overrides)
    training_set, test_set = _load_datasets(training_directory, test_directory)
    defaults = USER_DATA_DEFAULTS if training_directory else BUILT_IN_DEFAULTS
    step_count = step_count or defaults.step_count
    batch_size = defaults.batch_size
    for config in configs.values():
        config.make_splitter().sizes(batch_size)  # Raises if the recipe's ratios do not fit the batch size.
    output_directory = output_directory or _choose_output_directory()
    _check_output_directory(output_directory)
    make_writable_directory(output_directory)

    device = distributed.get_device()
    precision = "bfloat16" if loop.uses_bfloat16(device) else "float32"
    image_count = len(training_set.labels)
    console = create_console()
    console.print(
        f"Training on {image_count:,} images of {training_set.identity_count:,} identities from "
        f"{training_directory or data.CREDIT}: {step_count:,} steps at batch size {batch_size} "
        f"on {device.type.upper()}, in {precision}."
    )
    recipe_settings = {recipe: config.to_dict() for recipe, config in configs.items()}
    settings = {"steps": step_count, "batch_size": batch_size, "recipes": recipe_settings}
    write_json(settings, output_directory / "config.json")
    preview_indices = torch.linspace(0, image_count - 1, PREVIEW_IMAGE_COUNT).long()
    preview_images = to_model_input(training_set.images[preview_indices])
    save_preview(preview_images, AdversarialDeformer(list(configs.values())[-1]), output_directory / "preview.png")

    sides = (16,) if test_directory else ()  # The built-in test set already has that condition.
    result_rows: list[dict[str, Any]] = []
    for seed in range(seed_count):
        for recipe, config in configs.items():
            title = f"{recipe}, seed {seed}"
            network, _ = classifier.train_classifier(
                training_set, config, steps=step_count, batch_size=batch_size, seed=seed, device=device, title=title
            )
            with atomic_write(output_directory / f"{_make_file_stem(recipe)}_seed{seed}.pt") as file:
                torch.save(to_plain_state_dict(network.state_dict()), file)
            report = evaluate_folder(module_embedder(network, device), test_set, model=recipe, downsample=sides)
            result_rows += [{**row, "seed": seed} for row in report.rows]
            write_json(result_rows, output_directory / "results.json")

    results = summary.group_rank1_by_recipe(result_rows)
    test_set_name = f"the identities in {test_directory}" if test_directory else "identities not seen in training"
    summary.save_plot(results, test_set_name, output_directory / "results.png")
    console.print(summary.build_table(results, test_set_name))
    console.print(f"Wrote results.json, results.png, preview.png and the models to {output_directory}", soft_wrap=True)


def _build_configs(variants: Mapping[str, Mapping[str, Any]], overrides: Mapping[str, Any]) -> dict[str, DArFaceConfig]:
    """Return the config of each variant. Its own settings take precedence over `overrides`."""
    if not variants or "recipe" in overrides:
        received = "--set recipe" if variants else "none"
        raise make_input_error("Recipes", "names in --recipes", received, "Write --recipes off,darface.")
    DArFaceConfig.from_mapping(overrides)  # Validates every override, even if the only recipe is `off`.
    baseline_overrides = {key: value for key, value in overrides.items() if key in BASELINE_SETTINGS}
    configs = {}
    for name, settings in variants.items():
        shared_settings = baseline_overrides if settings["recipe"] == "off" else overrides
        configs[name] = DArFaceConfig.from_mapping({**shared_settings, **settings})
    return configs


def _make_file_stem(variant_name: str) -> str:
    """Replace the characters that need quotes in a shell, or that separate a model from its value in `eval`."""
    return re.sub(r"[^\w.+-]", "_", variant_name.replace("=", "-"))


def _load_datasets(training_directory: Path | None, test_directory: Path | None) -> tuple[data.TrainingSet, FaceSet]:
    """Load the training and test sets, or the built-in ones if neither directory is given."""
    if not training_directory and not test_directory:
        return data.make_built_in_study()
    if not training_directory or not test_directory:
        received = "only --data" if training_directory else "only --eval"
        raise make_input_error("demo", "--data and --eval together", received, "Pass both, with disjoint identities.")
    training_set = data.read_training_set(training_directory)
    test_set = FaceSet.from_folder(test_directory)
    _check_no_shared_images(training_set, test_set)
    return training_set, test_set


def _check_no_shared_images(training_set: data.TrainingSet, test_set: FaceSet) -> None:
    """Raise if a test image is also a training image. This decodes every test image, so a corrupt one fails early."""
    training_digests = {compute_digest(image) for image in training_set.images.numpy()}
    shared_count = 0
    for load_image in test_set.conditions.values():
        shared_count += sum(compute_digest(load_image(index)) in training_digests for index in range(len(test_set)))
    if shared_count:
        received = f"{shared_count:,} images that are in --data too"
        raise make_input_error("--eval", "identities that are not trained on", received, "Split the set by identity.")


def _check_output_directory(directory: Path) -> None:
    """Raise if the study would overwrite a file in `directory` that an earlier demo did not write."""
    with suppress(OSError, ValueError, TypeError):
        settings = json.loads((directory / "config.json").read_bytes())
        if set(settings) == {"steps", "batch_size", "recipes"}:
            return
    for pattern in OUTPUT_FILE_PATTERNS:
        existing_path = next(directory.glob(pattern), None)
        if existing_path:
            expected = "a new directory, or that of an earlier demo"
            raise make_input_error("--out", expected, f"one that contains {existing_path}", "Choose another directory.")


def _choose_output_directory() -> Path:
    """Return the first of darface_demo, darface_demo_2, ... that does not exist."""
    directory = Path("darface_demo")
    suffixes = itertools.count(2)
    while directory.exists():
        directory = Path(f"darface_demo_{next(suffixes)}")
    return directory
