"""The figures of cross-play and of a tournament.

In cross-play, each trained policy is a partner of every other. In a tournament, it is an opponent.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import EngFormatter

from purejaxppo.viz.figure import NO_MATH, add_legend, new_figure, style_axes
from purejaxppo.viz.style import COLOURS

_MOST_WITH_NUMBERS = 12  # a heat map with more rows has no room for a number in each cell
_RATING = "Rating, with 95% interval"


def draw_matrix(
    matrix: pd.DataFrame, title: str, metric: str, agents: Sequence[str], ax: Any
) -> Any:
    """Draw the scores of cross-play as a heat map, and return the figure.

    Args:
        matrix: A square table of scores, with a row and a column for each player.
        title: The heading.
        metric: What the scores measure.
        agents: The agents that a row's player controls. A column's player controls the rest.
        ax: The axes to draw on, or None for a new figure.
    """
    count = len(matrix)
    names = matrix.index.tolist()
    if ax is None:
        side = min(2.2 + 0.45 * count, 12) + 0.06 * max(len(name) for name in names)
        ax = new_figure((side + 1, side)).add_subplot()
    image = ax.imshow(matrix.to_numpy(), cmap="viridis")
    ax.figure.colorbar(image, ax=ax).set_label(metric, **NO_MATH)
    font_size = min(9, 500 / count)
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(count), names, fontsize=font_size, **slant, **NO_MATH)
    ax.set_yticks(range(count), names, fontsize=font_size, **NO_MATH)
    ax.set_xlabel("Plays the rest")
    ax.set_ylabel(f"Plays {', '.join(agents)}", **NO_MATH)
    ax.set_title(title, fontsize=10)
    if count > _MOST_WITH_NUMBERS:
        return ax.figure
    for (row, column), value in np.ndenumerate(matrix):
        colour = "white" if image.norm(value) < 0.6 else "black"
        text = f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
        ax.text(column, row, text, color=colour, ha="center", va="center", fontsize=8.5)
    return ax.figure


def draw_ratings(ratings: pd.DataFrame, ax: Any) -> Any:
    """Draw a tournament's ratings on `ax`, or on a new figure if that is None. Returns the figure.

    If a member played with several checkpoints, the ratings are curves over training.
    """
    has_series = ratings.duplicated(["run", "member"]).any() and ratings.step.notna().all()
    if ax is None:
        height = 3.6 if has_series else 1 + 0.25 * len(ratings)
        ax = new_figure((6.4, height)).add_subplot()
    if has_series:
        _draw_over_steps(ratings, ax)
    else:
        _draw_in_order(ratings, ax)
    style_axes(ax)
    return ax.figure


def _draw_in_order(ratings: pd.DataFrame, ax: Any) -> None:
    """Draw each policy's rating and interval on a row of its own, with the best at the top."""
    rows = range(len(ratings))
    ax.errorbar(ratings.rating, rows, xerr=ratings.high - ratings.rating, fmt="o", c=COLOURS[0])
    ax.set_yticks(rows, ratings.index, fontsize=9, **NO_MATH)
    ax.set_ylim(len(ratings) - 0.5, -0.5)
    ax.set_xlabel(_RATING)


def _draw_over_steps(ratings: pd.DataFrame, ax: Any) -> None:
    """Draw a line for each member. If there are several runs, a run's members share a colour."""
    has_several_runs = ratings.run.nunique() > 1
    colours = itertools.cycle(COLOURS)
    legend: dict[str, Any] = {}
    for (run, _), rows in ratings.sort_values("step").groupby(["run", "member"]):
        name_without_step = rows.index[0].rpartition(" at ")[0]
        name = run if has_several_runs else name_without_step
        colour = legend[name].get_color() if name in legend else next(colours)
        [line] = ax.plot(rows.step, rows.rating, marker="o", markersize=3.5, color=colour)
        legend[name] = line
        ax.vlines(rows.step, rows.low, rows.high, color=colour, alpha=0.6)
    if len(legend) <= len(COLOURS):
        add_legend(ax, legend, loc="best")
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.set(xlabel="Environment steps", ylabel=_RATING, xlim=(0, None))
