"""ROC, CMC and robustness plots."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from darface_plugin._utils.files import atomic_write
from darface_plugin.evaluation.report import RANKS, Curve

AXIS_LABELS = {
    "roc": ("False accept rate", "True accept rate (%)"),
    "cmc": ("Rank", "Identification rate (%)"),
    "robustness": ("Warp size (radians, change of scale, half-widths)", "Rank-1 (%)"),
}
MAX_COLUMN_COUNT = 3


def draw_curves(curves: Sequence[Curve]) -> Figure:
    """Draw `curves` of one kind, with one panel per protocol and condition, and one line per model."""
    kind = curves[0].kind
    x_label, y_label = AXIS_LABELS[kind]
    models = list(dict.fromkeys(curve.subject.model for curve in curves))
    panels: dict[tuple[str, str], list[Curve]] = {}
    for curve in curves:
        panels.setdefault((curve.subject.protocol, curve.subject.condition), []).append(curve)

    column_count = 2 if len(panels) == 4 else min(len(panels), MAX_COLUMN_COUNT)
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure(figsize=(4.6 * column_count, 3.6 * row_count), dpi=120, layout="constrained")
    for panel_number, ((protocol, condition), panel_curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(row_count, column_count, panel_number, xlabel=x_label, ylabel=y_label)
        lines = [axes.plot(curve.x, curve.y, f"C{models.index(curve.subject.model)}")[0] for curve in panel_curves]
        # Model names are set afterwards: `legend` hides a label that starts with "_", and parses "$" as mathtext.
        legend = axes.legend(lines, ["model"] * len(lines), loc="best")
        for text, curve in zip(legend.get_texts(), panel_curves):
            text.set(text=curve.subject.model, parse_math=False)
        axes.set_title(f"{kind.upper()}: {protocol}, {condition}", parse_math=False)
        axes.grid(alpha=0.3)
        if kind == "roc":
            axes.set_xscale("log")
        elif kind == "cmc":
            axes.set_xticks(RANKS)
        else:
            axes.set(xticks=panel_curves[0].x, ylim=(0, 101))
    return figure


def write_plots(curves: Sequence[Curve], folder: str | os.PathLike[str]) -> list[Path]:
    """Write `roc.png`, `cmc.png` and `robustness.png`, each if there is a curve of its kind.

    Args:
        curves: The `curves` of a report.
        folder: An existing output directory.

    Returns:
        The paths of the files written.

    Raises:
        DArFaceError: If a file cannot be written.
    """
    paths = []
    for kind in dict.fromkeys(curve.kind for curve in curves):
        encoded = io.BytesIO()
        draw_curves([curve for curve in curves if curve.kind == kind]).savefig(encoded, format="png")
        path = Path(folder, f"{kind}.png")
        with atomic_write(path) as file:
            file.write(encoded.getvalue())
        paths.append(path)
    return paths
