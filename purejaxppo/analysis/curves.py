"""Metrics as curves of a bounded length, for members and for groups of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from purejaxppo.analysis.tables import RunTables, Series

RETURN, SPEED = "episode_return", "steps_per_second"
MOST_POINTS = 400
_BY_EPISODE = (RETURN, "episode_length")


class Curves(NamedTuple):
    """One member's. All arrays are [points], and NaN only before a first value or after a last."""

    steps: np.ndarray
    seconds: np.ndarray
    values: dict[Series, np.ndarray]


def member_curves(run: RunTables, metrics: Iterable[str], points: int) -> list[Curves]:
    """A point is the mean of a stretch of iterations, or of the episodes that ended in it."""
    table, members = run.metrics, len(run.summary)
    member = np.searchsorted(run.summary.member, table["member"])
    rows = np.bincount(member, minlength=members)
    lengths = np.minimum(rows, points)
    starts = np.concatenate([[0], np.cumsum(lengths)])
    position = np.arange(len(member)) - (np.cumsum(rows) - rows)[member]
    cell = starts[member] + position * lengths[member] // np.maximum(rows[member], 1)
    last_rows = np.searchsorted(cell, np.arange(starts[-1]), side="right") - 1

    def mean(values: np.ndarray, weights: np.ndarray | float = 1.0) -> np.ndarray:
        weights = np.where(np.isfinite(values), weights, 0.0)
        totals = np.bincount(cell, np.where(weights > 0, values, 0.0) * weights, starts[-1])
        counts = np.bincount(cell, weights, starts[-1])
        return np.divide(totals, counts, out=np.full(len(totals), np.nan), where=counts > 0)

    def column(name: str) -> np.ndarray:
        return table[name].to_numpy(float, na_value=np.nan)

    steps, seconds, found = column("step"), column("seconds"), {}
    for metric in metrics:
        for policy, name in run.columns_of(metric).items():
            episodes = run.columns.get(("episodes", policy))
            if episodes and (metric in _BY_EPISODE or metric.startswith("info/")):
                found[metric, policy] = mean(column(name), column(episodes))
            elif metric.startswith("pbt_"):  # it jumps, so a mean is a value that it never had
                found[metric, policy] = column(name)[last_rows]
            else:
                found[metric, policy] = mean(column(name))
    if SPEED in metrics:
        took, done = (np.where(position > 0, np.diff(x, prepend=0), x) for x in (seconds, steps))
        found[SPEED, ""] = mean(done / np.where(took > 0, took, np.nan), took)

    steps, seconds = mean(steps), mean(seconds)
    return [
        Curves(
            steps[own], seconds[own], _bridged(steps[own], {k: x[own] for k, x in found.items()})
        )
        for own in map(slice, starts[:-1], starts[1:])
    ]


def with_total(curves: Curves, agents: Mapping[str, int]) -> Curves:
    """Adds the return summed over agents, which is what a score is. `agents` is by policy."""
    counts = {(RETURN, policy): count for policy, count in agents.items() if count}
    if not counts or counts.keys() - curves.values.keys():
        return curves
    total = np.sum([curves.values[series] * count for series, count in counts.items()], axis=0)
    return curves._replace(values=curves.values | {(RETURN, ""): total})


def by_seed(
    curves: Sequence[Curves], seeds: Sequence[int], series: Series
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Steps [points], mean seconds [points] and values [seeds, points], on the longest's steps.

    Members with one seed aren't independent, so they count once, by their mean.
    """
    steps = max((each.steps for each in curves), key=lambda x: (x[-1], len(x)))

    def on_grid(each: Curves, values: np.ndarray) -> np.ndarray:
        if each.steps.tobytes() == steps.tobytes():  # many times quicker than array_equal
            return values
        return np.interp(steps, each.steps, values, left=np.nan, right=np.nan)

    values = np.array([on_grid(each, each.values[series]) for each in curves])
    seconds = np.array([on_grid(each, each.seconds) for each in curves])
    seconds = np.fmax.accumulate(mean_by(seconds, [0] * len(curves))[0])
    return steps, seconds, mean_by(values, seeds)


def mean_by(values: np.ndarray, keys: Sequence[int]) -> np.ndarray:
    """The mean of the rows [rows, points] with each key, leaving NaN out."""
    distinct, index = np.unique(keys, return_inverse=True)
    if len(distinct) == len(keys):
        return values
    totals, counts = np.zeros((2, len(distinct), values.shape[1]))
    np.add.at(totals, index, np.nan_to_num(values))
    np.add.at(counts, index, ~np.isnan(values))
    return np.divide(totals, counts, out=np.full_like(totals, np.nan), where=counts > 0)


def _bridged(steps: np.ndarray, curves: dict[Series, np.ndarray]) -> dict[Series, np.ndarray]:
    """A straight line crosses each stretch in which no episode ended, or nothing was evaluated."""
    bridged = {}
    for series, values in curves.items():
        known = ~np.isnan(values)
        if known.any():
            bridged[series] = (
                values
                if known.all()
                else np.interp(steps, steps[known], values[known], left=np.nan, right=np.nan)
            )
    return bridged
