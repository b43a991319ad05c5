"""The page's plots."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from experiments.benchmarks.scores import GOALS
from experiments.manual.results import current_scores
from purejaxppo.analysis.statistics import estimate
from purejaxppo.viz.style import COLOURS

_COLUMNS = 4


def draw_all(folder: Path) -> None:
    _learning_curves().savefig(folder / "curves.png", dpi=100)


def _learning_curves() -> Figure:
    scores = current_scores()
    names = [name for name in GOALS if name in scores]
    rows = math.ceil(len(names) / _COLUMNS)
    figure = Figure((11, 2.3 * rows), layout="constrained")
    for place, name in enumerate(names):
        ax = figure.add_subplot(rows, _COLUMNS, place + 1)
        steps = scores[name]["curve_steps"]
        mean, low, high = estimate(np.array(scores[name]["curves"], float), "mean")
        ax.plot(steps, mean, color=COLOURS[0])
        ax.fill_between(steps, low, high, color=COLOURS[0], alpha=0.2, lw=0)
        ax.set_title(name, loc="left", fontsize=10)
        ax.set_xlim(left=0)
        _style(ax)
    figure.supxlabel("Environment steps", fontsize=10)
    figure.supylabel("Training return", fontsize=10)
    return figure


def _style(ax: Any) -> None:
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25, linewidth=0.6)
