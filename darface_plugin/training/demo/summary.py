"""The table and the bar chart that summarize the demo's results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from rich import box
from rich.table import Table
from rich.text import Text

from darface_plugin.evaluation.folder import CLEAN

LOW_QUALITY = "low quality"
"""The name of an additional condition: the mean of all conditions but `clean`."""

Rank1Results = dict[str, dict[str, np.ndarray]]
"""`results[recipe][condition]` holds the rank-1 accuracy of each seed, in percent."""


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
