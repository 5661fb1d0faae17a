"""The demo's study: trains and evaluates one network for each recipe and seed, and summarizes the results."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from rich import box
from rich.table import Table
from rich.text import Text

from darface_plugin._utils import distributed
from darface_plugin._utils.files import atomic_write, make_writable_directory, write_json
from darface_plugin.data.images import to_model_input
from darface_plugin.errors import make_input_error
from darface_plugin.evaluation.embedding import module_embedder
from darface_plugin.evaluation.folder import CLEAN, FaceSet, evaluate_folder
from darface_plugin.evaluation.layout import compute_digest
from darface_plugin.evaluation.report import create_console
from darface_plugin.method.config import DArFaceConfig
from darface_plugin.method.deformer import AdversarialDeformer
from darface_plugin.models.weights import to_plain_state_dict
from darface_plugin.plugin.preview import save_preview
from darface_plugin.training import loop
from darface_plugin.training.demo import classifier, data

LOW_QUALITY = "low quality"
"""The name of an additional condition: the mean of all conditions but `clean`."""

Rank1Results = dict[str, dict[str, np.ndarray]]
"""`results[recipe][condition]` holds the rank-1 accuracy of each seed, in percent."""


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

    results = group_rank1_by_recipe(result_rows)
    test_set_name = f"the identities in {test_directory}" if test_directory else "identities not seen in training"
    save_plot(results, test_set_name, output_directory / "results.png")
    console.print(build_table(results, test_set_name))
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


def group_rank1_by_recipe(rows: Sequence[Mapping[str, Any]]) -> Rank1Results:
    """Group the rank-1 values in the evaluation's JSON `rows` by recipe and condition, and add `LOW_QUALITY`."""
    grouped_values: dict[str, dict[str, list[float]]] = {}
    for row in rows:
        if row["metric"] == "rank1":
            values_by_condition = grouped_values.setdefault(row["model"], {})
            values_by_condition.setdefault(row["condition"], []).append(row["value"])

    results = {}
    for recipe, values_by_condition in grouped_values.items():
        results[recipe] = {condition: np.array(values) for condition, values in values_by_condition.items()}
        degraded_values = [values for condition, values in values_by_condition.items() if condition != CLEAN]
        results[recipe][LOW_QUALITY] = np.mean(degraded_values, axis=0)
    return results


def build_table(results: Rank1Results, test_set_name: str) -> Table:
    """Build a table with one row per recipe and one column per condition."""
    table = Table("Recipe", title=Text(f"Rank-1 (%) on {test_set_name}"), box=box.SIMPLE_HEAD, pad_edge=False)
    for condition in _get_conditions(results):
        table.add_column(Text(condition), justify="right", overflow="fold")
    for recipe, values_by_condition in results.items():
        cells = [_format_cell(values) for values in values_by_condition.values()]
        table.add_row(Text(recipe), *cells)
    return table


def save_plot(results: Rank1Results, test_set_name: str, path: Path) -> None:
    """Save a bar chart of the means and deviations over seeds, with one group of bars per condition."""
    conditions = _get_conditions(results)
    recipe_count = len(results)
    figure_width = 1.5 + 0.08 * max(map(len, results)) + 0.35 * len(conditions) * (recipe_count + 1)
    figure = Figure(figsize=(figure_width, 3.6), dpi=120, layout="constrained")
    axes = figure.add_subplot(ylabel="Rank-1 (%)", ylim=(0, 108))
    axes.set_title(f"On {test_set_name}", parse_math=False)
    group_positions = np.arange(len(conditions))
    bar_width = 0.8 / recipe_count
    for recipe_index, (recipe, values_by_condition) in enumerate(results.items()):
        means = [values.mean() for values in values_by_condition.values()]
        deviations = [values.std(ddof=1) for values in values_by_condition.values() if len(values) > 1]
        positions = group_positions + recipe_index * bar_width
        bars = axes.bar(positions, means, bar_width, yerr=deviations or None, label=recipe)
        axes.bar_label(bars, fmt="%.0f", fontsize=8)
    group_centers = group_positions + bar_width * (recipe_count - 1) / 2
    axes.set_xticks(group_centers, conditions, parse_math=False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path)


def _get_conditions(results: Rank1Results) -> list[str]:
    """Return the names of the conditions, which are the same for every recipe."""
    return list(next(iter(results.values())))


def _format_cell(values: np.ndarray) -> str:
    """Format the mean of `values`, and their standard deviation if there are several."""
    if len(values) == 1:
        return f"{values.mean():.1f}"
    return f"{values.mean():.1f} +-{values.std(ddof=1):.1f}"
