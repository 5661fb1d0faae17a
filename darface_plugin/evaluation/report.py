"""Evaluation results: rows for the table and for JSON, curves for the plots, and notes."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean, stdev
from typing import Any, Literal, NamedTuple

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from darface_plugin._utils.files import write_json as write_json
from darface_plugin.evaluation.intervals import (
    MIN_FALSE_ACCEPT_COUNT,
    MIN_IDENTITY_COUNT,
    Jackknife,
    compute_margin_of_error,
    jackknife_mean,
    jackknife_rate,
)
from darface_plugin.evaluation.scores import Roc

RANKS = (1, 5, 20)
FARS = {f"1e-{power}": float(f"1e-{power}") for power in range(1, 7)}
TAR_AT_FAR = "tar@far"
TPIR_AT_FPIR = "tpir@fpir"
ROC_POINT_COUNT = 200
BELOW_EVERY_COSINE = -2.0
PROTOCOLS_WITH_PRINTED_THRESHOLDS = ("gallery", "tracks")
REDIRECTED_WIDTH = 100_000
SEED_SUFFIX = re.compile(r"(?<=.)_seed\d+(?=(\.\w+)?$)")

Row = dict[str, Any]
"""One result: `model`, `protocol`, `condition`, `metric` and `value` in percent. docs/evaluation.md lists the rest."""


class Subject(NamedTuple):
    """The model, protocol and condition that a row or a curve describes."""

    model: str
    protocol: str
    condition: str

    def __str__(self) -> str:
        return ", ".join(self)


class Curve(NamedTuple):
    """TAR against FAR (`roc`), or the identification rate against rank (`cmc`) or warp size. `y` is in percent."""

    subject: Subject
    kind: Literal["roc", "cmc", "robustness"]
    x: np.ndarray
    y: np.ndarray


class PairIdentities(NamedTuple):
    """The identities behind a ROC, which its confidence intervals need."""

    genuine_labels: np.ndarray
    compute_impostor_shares: Callable[[Sequence[float]], np.ndarray]
    """Maps thresholds to the fraction of the accepted impostors that involve each label: (thresholds, labels)."""


@dataclass
class Report:
    """The results of one or more models on one or more protocols.

    Attributes:
        rows: One dictionary per model, protocol, condition and metric.
        curves: The ROC, CMC and robustness curves.
        notes: Sentences that describe the data and the limits of the results.
        jackknives: By model, protocol, condition and metric, the input of `add_differences`. None means that the
            sample is too small for an interval.
    """

    rows: list[Row] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    jackknives: dict[tuple[str, ...], Jackknife | None] = field(default_factory=dict)

    def add_row(self, subject: Subject, metric: str, fraction: float, fields: Mapping[str, Any] | None = None) -> None:
        """Add a row whose value is `fraction` in percent, with any further `fields`."""
        self.rows.append({**subject._asdict(), "metric": metric, "value": 100 * float(fraction), **(fields or {})})

    def add_mean(self, subject: Subject, metric: str, outcomes: np.ndarray, labels: np.ndarray | None) -> None:
        """Add the mean of `outcomes`. Its confidence interval needs `labels`, the identity of each outcome."""
        self.add_row(subject, metric, outcomes.mean())
        if labels is not None:
            compact_labels = np.unique(labels, return_inverse=True)[1]
            self.jackknives[(*subject, metric)] = jackknife_mean(outcomes, compact_labels)

    def add_ranks(self, subject: Subject, ranks: np.ndarray, labels: np.ndarray | None = None) -> None:
        """Add the rank-k rows and the CMC curve, from the rank of each probe's best mate."""
        for rank in RANKS:
            self.add_mean(subject, f"rank{rank}", ranks <= rank, labels)
        curve_ranks = np.arange(1, max(RANKS) + 1)
        rates = np.searchsorted(np.sort(ranks), curve_ranks, "right") / len(ranks)
        self.curves.append(Curve(subject, "cmc", curve_ranks, 100 * rates))

    def add_roc(
        self, subject: Subject, roc: Roc, genuine_scores: np.ndarray, identities: PairIdentities | None = None
    ) -> None:
        """Add the ROC curve, and the TAR at each FAR that the number of impostor pairs resolves."""
        fars = get_resolved_fars(roc.impostor_count)
        self.add_rates(subject, TAR_AT_FAR, fars, roc, genuine_scores, identities)
        self.add_roc_curve(subject, roc, 1 / roc.impostor_count)
        self.add_resolution_note(subject, roc.impostor_count, "impostor pairs", "a FAR")

    def add_roc_curve(self, subject: Subject, roc: Roc, min_far: float) -> None:
        """Add the ROC curve from `min_far` to 1."""
        fars = np.geomspace(min_far, 1, ROC_POINT_COUNT)
        tars = np.array([roc.get_tar(far) for far in fars])
        self.curves.append(Curve(subject, "roc", fars, 100 * tars))

    def add_rates(
        self,
        subject: Subject,
        metric_prefix: str,
        fars: Mapping[str, float],
        roc: Roc,
        genuine_scores: np.ndarray,
        identities: PairIdentities | None,
    ) -> None:
        """Add the true accept rate and its threshold at each of `fars`. Confidence intervals need `identities`."""
        metrics = [f"{metric_prefix}={name}" for name in fars]
        thresholds = [roc.get_threshold(far) for far in fars.values()]
        for metric, threshold in zip(metrics, thresholds):
            self.add_row(subject, metric, float(np.mean(genuine_scores >= threshold)), {"threshold": threshold})
        if identities is None:
            return
        impostor_shares, *shares_by_far = identities.compute_impostor_shares([BELOW_EVERY_COSINE, *thresholds])
        for metric, far, threshold, false_accept_shares in zip(metrics, fars.values(), thresholds, shares_by_far):
            self.jackknives[(*subject, metric)] = jackknife_rate(
                genuine_scores >= threshold,
                identities.genuine_labels,
                roc=roc,
                far=far,
                false_accept_shares=false_accept_shares,
                impostor_shares=impostor_shares,
            )

    def add_resolution_note(self, subject: Subject, impostor_count: int, impostor_name: str, rate_name: str) -> None:
        """Add a note that names the highest false rate which `impostor_count` does not resolve, if there is one."""
        unresolved = [name for name in FARS if name not in get_resolved_fars(impostor_count)]
        if unresolved:
            self.add_note(
                f"{subject.protocol}: {impostor_count:,} {impostor_name} cannot resolve {rate_name} of "
                f"{unresolved[0]} or less, so those results are omitted."
            )

    def add_differences(self) -> None:
        """Add to each row of a later model its `difference` from the first model and, if possible, an `interval`."""
        baselines: dict[tuple[str, ...], Row] = {}
        for row in self.rows:
            key = (row["protocol"], row["condition"], row["metric"])
            baseline = baselines.setdefault(key, row)
            if baseline is row:
                continue
            row["difference"] = row["value"] - baseline["value"]
            if (row["model"], *key) not in self.jackknives:
                continue
            jackknife = self.jackknives[(row["model"], *key)]
            baseline_jackknife = self.jackknives.get((baseline["model"], *key))
            if jackknife is None or baseline_jackknife is None:
                self.add_note(
                    f"A result has no interval if it depends on fewer than {MIN_IDENTITY_COUNT} identities or "
                    f"{MIN_FALSE_ACCEPT_COUNT} false accepts. Its difference may be chance."
                )
                continue
            margin = 100 * compute_margin_of_error(baseline_jackknife, jackknife)
            row["interval"] = [max(row["difference"] - margin, -100.0), min(row["difference"] + margin, 100.0)]
            self.add_note(f"[low, high] is the 95% interval of the difference from {baseline['model']}.")

    def add_note(self, text: str) -> None:
        """Add `text` to the notes, unless it is already there."""
        if text not in self.notes:
            self.notes.append(text)

    def extend(self, other: Report) -> None:
        """Append the results of `other`, the report of another model or protocol, which is not modified."""
        self.rows += [dict(row) for row in other.rows]
        self.curves += other.curves
        self.jackknives.update(other.jackknives)
        for text in other.notes:
            self.add_note(text)


def get_resolved_fars(impostor_count: int) -> dict[str, float]:
    """Return the standard FARs that allow at least one false accept, by name, as in `{"1e-1": 0.1}`."""
    return {name: far for name, far in FARS.items() if far >= 1 / impostor_count}


def summarize_seeds(rows: Sequence[Mapping[str, Any]]) -> list[Row]:
    """Average the rows that differ only in `seed`, or in the number of a model named like `NAME_seed0`.

    Args:
        rows: The `rows` of a report.

    Returns:
        One row per NAME, protocol, condition and metric, with the mean `value`, the `seed_count` and, for several
        seeds, the sample standard `deviation`. Models that have no seed are omitted.
    """
    groups: dict[tuple[Subject, str], list[float]] = {}
    for row in rows:
        name, is_seeded = SEED_SUFFIX.subn("", row["model"])
        subject = Subject(name, row["protocol"], row["condition"])
        if is_seeded or "seed" in row:
            groups.setdefault((subject, row["metric"]), []).append(row["value"])
    summary = []
    for (subject, metric), values in groups.items():
        summary.append({**subject._asdict(), "metric": metric, "value": fmean(values), "seed_count": len(values)})
        if len(values) > 1:
            summary[-1]["deviation"] = stdev(values)
    return summary


def create_console() -> Console:
    """Return a console that prints text literally. In a pipe or file it wraps no line, so no table cell is split."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = REDIRECTED_WIDTH
    return console


def table(rows: Sequence[Mapping[str, Any]]) -> Table:
    """Build a table with one line per metric and one column per model.

    Args:
        rows: The `rows` of a report. Rows that differ only in `seed` are averaged.

    Returns:
        A table for `rich.print`.
    """
    models = list(dict.fromkeys(row["model"] for row in rows))
    lines: dict[tuple[str, str, str], dict[str, Mapping[str, Any]]] = {}
    averaged_rows = summarize_seeds([row for row in rows if "seed" in row])
    for row in [*rows, *averaged_rows]:
        lines.setdefault((row["protocol"], row["condition"], row["metric"]), {})[row["model"]] = row

    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("Protocol", "Condition", "Metric (%)"):
        result.add_column(heading, overflow="fold")
    for model in models:
        result.add_column(Text(model), justify="right", overflow="fold")
    for _, section_keys in groupby(lines, lambda key: key[:2]):
        for key in section_keys:
            cells = [_format_cell(lines[key].get(model)) for model in models]
            result.add_row(*map(Text, key), *cells)
        result.add_section()
    return result


def _format_cell(row: Mapping[str, Any] | None) -> str:
    """Return the value of `row` as text, with any deviation, threshold and interval."""
    if row is None:
        return "-"
    text = f"{row['value']:.2f}"
    if "deviation" in row:
        text += f" ± {row['deviation']:.2f}"
    if "threshold" in row and row["protocol"] in PROTOCOLS_WITH_PRINTED_THRESHOLDS:
        text += f" at cos {row['threshold']:.4f}"
    if "interval" in row:
        low, high = row["interval"]
        text += f"\n{row['difference']:+.2f} [{low:+.1f}, {high:+.1f}]"
    return text
