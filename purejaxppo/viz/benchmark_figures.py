"""A comparison over tasks, as matplotlib figures.

Each function takes the axes `ax` to draw on, or None for a new figure, and returns the figure.
A `Benchmark` holds the scores of several methods on several tasks, normalised so that they compare.
"""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from purejaxppo.analysis.benchmark import MOST_DRAWN, Benchmark
from purejaxppo.analysis.titles import AGGREGATE_TITLES
from purejaxppo.config import UsageError
from purejaxppo.viz.figure import NO_MATH, NOTE_COLOUR, add_legend_below, new_figure, style_axes
from purejaxppo.viz.style import COLOURS


def aggregates(benchmark: Benchmark, ax: Any) -> Any:
    """A panel for each aggregate statistic. Given axes show only the interquartile mean."""
    table = benchmark.aggregates[:MOST_DRAWN]
    labels = [_wrapped(method) for method in table.method]
    x_label = f"Normalised score over {_scope(benchmark)}"
    if ax is None:
        figure = new_figure((10, _height(labels, rows=len(labels))))
        axes = figure.subplots(1, len(AGGREGATE_TITLES), sharey=True, gridspec_kw={"wspace": 0.1})
        figure.supxlabel(x_label, fontsize=10)
    else:
        axes = [ax]
        ax.set_xlabel(x_label)
    for panel_ax, (column, title) in zip(axes, AGGREGATE_TITLES.items(), strict=False):
        _draw_intervals(panel_ax, table, column, labels, COLOURS)
        panel_ax.set_title(title, fontsize=10)
    return axes[0].figure


def profiles(benchmark: Benchmark, ax: Any) -> Any:
    """Performance profiles: for each score, the share of a method's seeds that are above it."""
    if ax is None:
        ax = new_figure((6.4, 3.8)).subplots()
    lines = {}
    by_method = benchmark.profiles.groupby("method", sort=False)
    for colour, (method, rows) in zip(COLOURS, by_method, strict=False):
        [line] = ax.plot(rows.threshold, rows.share, color=colour, linewidth=1.8)
        lines[method] = line
        ax.fill_between(
            rows.threshold, rows.share_low, rows.share_high, color=colour, alpha=0.15, linewidth=0
        )
    ax.set_title(f"Over {_scope(benchmark)}", loc="right", fontsize=8, color=NOTE_COLOUR)
    ax.set(xlabel="Normalised score τ", ylabel="Share of seeds above τ", ylim=(-0.02, 1.02))
    ax.margins(x=0)
    style_axes(ax)
    add_legend_below(ax, lines, characters=85)
    return ax.figure


def improvement(benchmark: Benchmark, ax: Any) -> Any:
    """The probability of improvement (Agarwal et al. 2021) for each pair of methods."""
    table = benchmark.improvement
    if table.empty:
        raise UsageError("This takes two methods with two seeds on each task. Add runs.")
    left_labels = [_wrapped(method) for method in table["method"]]
    right_labels = [_wrapped(method) for method in table["other"]]
    if ax is None:
        height = _height(left_labels + right_labels, rows=len(table))
        ax = new_figure((7.5, height)).subplots()
    colours = [COLOURS[benchmark.methods.index(method)] for method in table.method]
    _draw_intervals(ax, table, "probability", left_labels, colours)
    ax.axvline(0.5, color=NOTE_COLOUR, linewidth=0.8, linestyle="--")
    ax.set(xlim=(-0.02, 1.02), xticks=[0, 0.25, 0.5, 0.75, 1])
    ax.set_xlabel(f"P(X beats Y) over {_scope(benchmark)}")

    right_axis = ax.secondary_yaxis("right")
    right_axis.set_yticks(range(len(table)), right_labels, **NO_MATH)
    right_axis.tick_params(length=0)
    right_axis.spines["right"].set_visible(False)
    ax.text(-0.01, 1, "X", transform=ax.transAxes, ha="right", va="bottom", fontweight="bold")
    ax.text(1.01, 1, "Y", transform=ax.transAxes, ha="left", va="bottom", fontweight="bold")
    return ax.figure


FIGURES = {"aggregates": aggregates, "profiles": profiles, "improvement": improvement}


def _draw_intervals(
    ax: Any, table: pd.DataFrame, column: str, labels: Sequence[str], colours: Sequence[str]
) -> None:
    """Draw each row's interval as a bar, with a black mark at its value in `column`."""
    rows = np.arange(len(table))
    low, high = table[f"{column}_low"], table[f"{column}_high"]
    bars = ax.barh(rows, high - low, height=0.6, left=low, color=colours[: len(table)], alpha=0.7)
    for bar in bars:
        bar.sticky_edges.x.clear()  # otherwise the axis would begin right at a bar's edge
    ax.vlines(table[column], rows - 0.3, rows + 0.3, color="black")
    ax.set_yticks(rows, labels, **NO_MATH)
    ax.set_ylim(len(table) - 0.4, -0.6)
    ax.xaxis.set_major_locator(MaxNLocator(4))
    style_axes(ax)
    ax.set_axisbelow(True)
    ax.grid(False, axis="y")
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)


def _scope(benchmark: Benchmark) -> str:
    """Words for what a figure covers, such as "3 tasks, with 95% intervals"."""
    count = len(benchmark.methods)
    has_intervals = benchmark.aggregates.iqm_low.notna().any()
    scope = f"{len(benchmark.task_names)} tasks"
    if has_intervals:
        scope += ", with 95% intervals"
    if count > MOST_DRAWN:
        scope += f"; best {MOST_DRAWN} of {count}"
    return scope


def _wrapped(label: str) -> str:
    """Break a long label into lines at its commas, so that a setting stays with its value."""
    if len(label) <= 28:
        return label
    return ",\n".join(textwrap.fill(part, 36) for part in label.split(", "))


def _height(labels: Sequence[str], rows: int) -> float:
    """The inches that a figure needs if each row has room for the tallest label."""
    lines = max(label.count("\n") for label in labels) + 1
    return 1.0 + rows * (0.17 * lines + 0.17)
