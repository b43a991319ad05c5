"""The figures of cross-play and of a tournament."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import EngFormatter

from purejaxppo.viz.figure import PLAIN, add_legend, dress, new_figure
from purejaxppo.viz.style import COLOURS

_MOST_WITH_NUMBERS = 12  # rows of a heat map
_RATING = "Rating, with 95% interval"


def draw_matrix(
    matrix: pd.DataFrame, title: str, metric: str, agents: Sequence[str], ax: Any
) -> Any:
    count, names = len(matrix), matrix.index.tolist()
    if ax is None:
        side = min(2.2 + 0.45 * count, 12) + 0.06 * max(map(len, names))
        ax = new_figure((side + 1, side)).add_subplot()
    image = ax.imshow(matrix.to_numpy(), cmap="viridis")
    ax.figure.colorbar(image, ax=ax).set_label(metric, **PLAIN)
    size = min(9, 500 / count)
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(count), names, fontsize=size, **slant, **PLAIN)
    ax.set_yticks(range(count), names, fontsize=size, **PLAIN)
    ax.set_xlabel("Plays the rest")
    ax.set_ylabel(f"Plays {', '.join(agents)}", **PLAIN)
    ax.set_title(title, fontsize=10)
    if count > _MOST_WITH_NUMBERS:
        return ax.figure
    for (row, column), value in np.ndenumerate(matrix):
        ink = "white" if image.norm(value) < 0.6 else "black"
        text = f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
        ax.text(column, row, text, color=ink, ha="center", va="center", fontsize=8.5)
    return ax.figure


def draw_ratings(ratings: pd.DataFrame, ax: Any) -> Any:
    has_series = ratings.duplicated(["run", "member"]).any() and ratings.step.notna().all()
    if ax is None:
        ax = new_figure((6.4, 3.6 if has_series else 1 + 0.25 * len(ratings))).add_subplot()
    (_over_steps if has_series else _in_order)(ratings, ax)
    dress(ax)
    return ax.figure


def _in_order(ratings: pd.DataFrame, ax: Any) -> None:
    places = range(len(ratings))
    ax.errorbar(ratings.rating, places, xerr=ratings.high - ratings.rating, fmt="o", c=COLOURS[0])
    ax.set_yticks(places, ratings.index, fontsize=9, **PLAIN)
    ax.set_ylim(len(ratings) - 0.5, -0.5)
    ax.set_xlabel(_RATING)


def _over_steps(ratings: pd.DataFrame, ax: Any) -> None:
    """A line for each member. Of several runs, each has one colour."""
    has_runs, colours = ratings.run.nunique() > 1, itertools.cycle(COLOURS)
    legend: dict[str, Any] = {}
    for (run, _), own in ratings.sort_values("step").groupby(["run", "member"]):
        name = run if has_runs else own.index[0].rpartition(" at ")[0]
        colour = legend[name].get_color() if name in legend else next(colours)
        [legend[name]] = ax.plot(own.step, own.rating, marker="o", markersize=3.5, color=colour)
        ax.vlines(own.step, own.low, own.high, color=colour, alpha=0.6)
    if len(legend) <= len(COLOURS):
        add_legend(ax, legend, loc="best")
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.set(xlabel="Environment steps", ylabel=_RATING, xlim=(0, None))
