"""Metrics as curves of a bounded length, for members and for groups of them.

A series is the pair of a metric's name and a policy's name, which identifies one curve.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from purejaxppo.analysis.tables import RunTables, Series

RETURN = "episode_return"
SPEED = "steps_per_second"
MOST_POINTS = 400


class Curves(NamedTuple):
    """One member's curves.

    All arrays have shape [points]. They are NaN only before their first value or after their last.
    """

    steps: np.ndarray
    seconds: np.ndarray
    values: dict[Series, np.ndarray]


def member_curves(run: RunTables, metrics: Iterable[str], points: int) -> list[Curves]:
    """Each member's curves, in the order of the run's summary.

    Args:
        run: The run.
        metrics: The metrics to make curves of. One that the run doesn't log is left out.
        points: The most points that a curve may have. A point is the mean of some consecutive
            iterations, or of the episodes that ended in them.
    """
    bins = _Bins(run, points)
    binned = {}
    for metric in metrics:
        for policy, name in run.columns_of(metric).items():
            values = _column_as_floats(run, name)
            episodes = run.columns.get(("episodes", policy))
            if episodes and _is_mean_over_episodes(metric):
                binned[metric, policy] = bins.mean(values, weights=_column_as_floats(run, episodes))
            elif metric.startswith("pbt_"):
                # These values jump, so their mean would be a value that the member never had.
                binned[metric, policy] = bins.last(values)
            else:
                binned[metric, policy] = bins.mean(values)

    steps = _column_as_floats(run, "step")
    seconds = _column_as_floats(run, "seconds")
    if SPEED in metrics:
        durations = bins.increase(seconds)
        speeds = bins.increase(steps) / np.where(durations > 0, durations, np.nan)
        binned[SPEED, ""] = bins.mean(speeds, weights=durations)

    mean_steps = bins.mean(steps)
    mean_seconds = bins.mean(seconds)
    curves = []
    for start, end in pairwise(bins.starts):
        member_steps = mean_steps[start:end]
        member_values = {series: values[start:end] for series, values in binned.items()}
        filled = _fill_gaps(member_steps, member_values)
        curves.append(Curves(member_steps, mean_seconds[start:end], filled))
    return curves


def with_total(curves: Curves, agents: Mapping[str, int]) -> Curves:
    """Add the curve of the return summed over all agents, which is what a score is.

    Args:
        curves: One member's curves, with a return for each policy.
        agents: How many agents follow each policy.
    """
    returns = []
    for policy, count in agents.items():
        if count == 0:
            continue
        if (RETURN, policy) not in curves.values:
            return curves
        returns.append(count * curves.values[RETURN, policy])
    if not returns:
        return curves
    total = np.sum(returns, axis=0)
    return curves._replace(values=curves.values | {(RETURN, ""): total})


def by_seed(
    curves: Sequence[Curves], seeds: Sequence[int], series: Series
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Put one curve of several members on the steps of the longest.

    Args:
        curves: Each member's curves.
        seeds: Each member's seed. Members with the same seed aren't independent, so they count
            once, by their mean.
        series: Which curve to take.

    Returns:
        The steps [points], the mean seconds [points] and the values [seeds, points].
    """
    longest = max(curves, key=lambda member: (member.steps[-1], len(member.steps)))
    steps = longest.steps

    def resample(member: Curves, values: np.ndarray) -> np.ndarray:
        """Interpolate one member's `values` onto `steps`. They are NaN beyond its own steps."""
        # Comparing bytes is many times quicker than np.array_equal.
        if member.steps.tobytes() == steps.tobytes():
            return values
        return np.interp(steps, member.steps, values, left=np.nan, right=np.nan)

    values = np.array([resample(member, member.values[series]) for member in curves])
    seconds = np.array([resample(member, member.seconds) for member in curves])
    [mean_seconds] = mean_by(seconds, keys=[0] * len(curves))
    # The mean time could fall where a slow member's curve ends, but an axis must not go back.
    mean_seconds = np.fmax.accumulate(mean_seconds)
    return steps, mean_seconds, mean_by(values, seeds)


def mean_by(values: np.ndarray, keys: Sequence[int]) -> np.ndarray:
    """Average the rows of `values` [rows, points] that have equal `keys` [rows], ignoring NaN."""
    distinct, key_of_row = np.unique(keys, return_inverse=True)
    if len(distinct) == len(keys):
        return values
    totals = np.zeros((len(distinct), values.shape[1]))
    counts = np.zeros_like(totals)
    np.add.at(totals, key_of_row, np.nan_to_num(values))
    np.add.at(counts, key_of_row, ~np.isnan(values))
    return np.divide(totals, counts, out=np.full_like(totals, np.nan), where=counts > 0)


class _Bins:
    """Cuts each member's rows of metrics into at most `points` bins of consecutive iterations.

    The bins of all members are numbered in one sequence, so one NumPy call reduces a whole column.
    Each method takes a column of the run's metrics, with shape [rows].

    Attributes:
        starts: Each member's first bin, and then the number of all bins: [members + 1].
    """

    def __init__(self, run: RunTables, points: int) -> None:
        member = np.searchsorted(run.summary.member, run.metrics["member"])  # [rows]
        row_counts = np.bincount(member, minlength=len(run.summary))  # [members]
        bin_counts = np.minimum(row_counts, points)  # [members]
        first_rows = np.cumsum(row_counts) - row_counts  # [members]
        self.starts = np.concatenate([[0], np.cumsum(bin_counts)])
        self._count = self.starts[-1]

        self._iteration = np.arange(len(member)) - first_rows[member]
        bin_in_member = self._iteration * bin_counts[member] // row_counts[member]
        self._bin_of_row = self.starts[member] + bin_in_member

    def mean(self, values: np.ndarray, weights: np.ndarray | float = 1.0) -> np.ndarray:
        """The weighted mean of each bin's finite values, or NaN if it has none: [bins]."""
        weights = np.where(np.isfinite(values), weights, 0.0)
        weighted = np.where(weights > 0, values, 0.0) * weights
        totals = np.bincount(self._bin_of_row, weighted, minlength=self._count)
        total_weights = np.bincount(self._bin_of_row, weights, minlength=self._count)
        means = np.full(len(totals), np.nan)
        return np.divide(totals, total_weights, out=means, where=total_weights > 0)

    def last(self, values: np.ndarray) -> np.ndarray:
        """Each bin's last value: [bins]."""
        last_rows = np.searchsorted(self._bin_of_row, np.arange(self._count), side="right") - 1
        return values[last_rows]

    def increase(self, totals: np.ndarray) -> np.ndarray:
        """How much each iteration added to its member's running total: [rows]."""
        return np.where(self._iteration > 0, np.diff(totals, prepend=0), totals)


def _column_as_floats(run: RunTables, name: str) -> np.ndarray:
    return run.metrics[name].to_numpy(float, na_value=np.nan)


def _is_mean_over_episodes(metric: str) -> bool:
    return metric in (RETURN, "episode_length") or metric.startswith("info/")


def _fill_gaps(steps: np.ndarray, curves: dict[Series, np.ndarray]) -> dict[Series, np.ndarray]:
    """Interpolate where no episode ended or nothing was evaluated, and drop empty curves."""
    filled = {}
    for series, values in curves.items():
        known = ~np.isnan(values)
        if not known.any():
            continue
        if not known.all():
            values = np.interp(steps, steps[known], values[known], left=np.nan, right=np.nan)
        filled[series] = values
    return filled
