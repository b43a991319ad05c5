"""A comparison over tasks, as matplotlib figures."""

import textwrap
from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.ticker import MaxNLocator

from purejaxppo.analysis.benchmark import MOST_DRAWN, Benchmark
from purejaxppo.analysis.titles import AGGREGATE_TITLES
from purejaxppo.config import UsageError
from purejaxppo.viz.figure import PLAIN, add_legend_below, dress, new_figure
from purejaxppo.viz.style import COLOURS


def aggregates(benchmark: Benchmark, ax: Any) -> Any:
    """A panel for each statistic, or on given axes, the interquartile mean alone."""
    table = benchmark.aggregates[:MOST_DRAWN]
    labels = [_wrapped(method) for method in table.method]
    axes = [ax]
    if ax is None:
        figure, gaps = new_figure((10, _height(labels))), {"wspace": 0.1}
        axes = figure.subplots(1, len(AGGREGATE_TITLES), sharey=True, gridspec_kw=gaps)
    for own, (name, title) in zip(axes, AGGREGATE_TITLES.items(), strict=False):
        _intervals(own, table, name, labels, COLOURS)
        own.set_title(title, fontsize=10)
    label = f"Normalised score over {_scope(benchmark)}"
    if ax is None:
        axes[0].figure.supxlabel(label, fontsize=10)
    else:
        ax.set_xlabel(label)
    return axes[0].figure


def profiles(benchmark: Benchmark, ax: Any) -> Any:
    ax, lines = ax or new_figure((6.4, 3.8)).subplots(), {}
    parts = benchmark.profiles.groupby("method", sort=False)
    for colour, (method, own) in zip(COLOURS, parts, strict=False):
        [lines[method]] = ax.plot(own.threshold, own.share, color=colour, linewidth=1.8)
        ax.fill_between(
            own.threshold, own.share_low, own.share_high, color=colour, alpha=0.15, lw=0
        )
    ax.set_title(f"Over {_scope(benchmark)}", loc="right", fontsize=8, color="#555555")
    ax.set(xlabel="Normalised score τ", ylabel="Share of seeds above τ", ylim=(-0.02, 1.02))
    ax.margins(x=0)
    dress(ax)
    add_legend_below(ax, lines, 85)
    return ax.figure


def improvement(benchmark: Benchmark, ax: Any) -> Any:
    table = benchmark.improvement
    if table.empty:
        raise UsageError("This takes two methods with two seeds on each task. Add runs.")
    firsts, seconds = ([_wrapped(x) for x in table[name]] for name in ("method", "other"))
    ax = ax or new_figure((7.5, _height(firsts + seconds, len(table)))).subplots()
    colours = [COLOURS[benchmark.methods.index(method)] for method in table.method]
    _intervals(ax, table, "probability", firsts, colours)
    ax.axvline(0.5, color="#555555", linewidth=0.8, linestyle="--")
    ax.set(xlim=(-0.02, 1.02), xticks=[0, 0.25, 0.5, 0.75, 1])
    ax.set_xlabel(f"P(X beats Y) over {_scope(benchmark)}")
    others = ax.secondary_yaxis("right")
    others.set_yticks(range(len(table)), seconds, **PLAIN)
    others.tick_params(length=0)
    others.spines["right"].set_visible(False)
    for x, text, side in (-0.01, "X", "right"), (1.01, "Y", "left"):
        ax.text(x, 1, text, transform=ax.transAxes, ha=side, va="bottom", fontweight="bold")
    return ax.figure


FIGURES = {"aggregates": aggregates, "profiles": profiles, "improvement": improvement}


def _intervals(
    ax: Any, table: pd.DataFrame, name: str, labels: Sequence[str], colours: Sequence[str]
) -> None:
    rows, low, colours = range(len(table)), table[f"{name}_low"], colours[: len(table)]
    bars = ax.barh(rows, table[f"{name}_high"] - low, 0.6, low, color=colours, alpha=0.7)
    for bar in bars:
        bar.sticky_edges.x.clear()
    ax.vlines(table[name], [x - 0.3 for x in rows], [x + 0.3 for x in rows], color="black")
    ax.set_yticks(rows, labels, **PLAIN)
    ax.set_ylim(len(table) - 0.4, -0.6)
    ax.xaxis.set_major_locator(MaxNLocator(4))
    dress(ax)
    ax.set_axisbelow(True)
    ax.grid(False, axis="y")
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)


def _scope(benchmark: Benchmark) -> str:
    count, has_intervals = len(benchmark.methods), benchmark.aggregates.iqm_low.notna().any()
    scope = f"{len(benchmark.task_names)} tasks"
    if has_intervals:
        scope += ", with 95% intervals"
    if count > MOST_DRAWN:
        scope += f"; best {MOST_DRAWN} of {count}"
    return scope


def _wrapped(label: str) -> str:
    """Broken after a comma where there is one, so that a setting stays with its value."""
    if len(label) <= 28:
        return label
    return ",\n".join(textwrap.fill(part, 36) for part in label.split(", "))


def _height(labels: Sequence[str], rows: int | None = None) -> float:
    lines = max(label.count("\n") for label in labels) + 1
    return 1.0 + (rows or len(labels)) * (0.17 * lines + 0.17)
