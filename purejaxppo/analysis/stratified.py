"""95% intervals of the statistics over tasks. The tasks are fixed, and only their seeds vary.

A task with one seed would pass for one without noise, so then there is no interval.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import special, stats

from purejaxppo.analysis import aggregates
from purejaxppo.analysis.aggregates import Tasks
from purejaxppo.analysis.statistics import BOOTSTRAP, FEWEST_DEGREES, RESAMPLES, Estimate, around

_Statistic = Callable[[Tasks], np.ndarray]
_RESAMPLES_AT_ONCE = 100
_SHARES = np.linspace(0, 1, 2001)


def aggregate(name: str, tasks: Tasks, intervals: str) -> Estimate:
    statistic = aggregates.AGGREGATES[name]
    value, low, high = _estimate(statistic, tasks, intervals, partial(_welch, statistic))
    return Estimate(value, np.maximum(low, 0) if name == "optimality_gap" else low, high)


def profile(tasks: Tasks, thresholds: np.ndarray, intervals: str) -> Estimate:
    statistic = partial(aggregates.profile, thresholds=thresholds)
    return _estimate(statistic, tasks, intervals, _wilson)


def improvement(first: Tasks, second: Tasks, intervals: str) -> Estimate:
    return _estimate(aggregates.improvement, [*first, *second], intervals, _newcombe)


def _estimate(
    statistic: _Statistic,
    tasks: Tasks,
    intervals: str,
    ends: Callable[[np.ndarray, Tasks], np.ndarray],
) -> Estimate:
    value = statistic(tasks)
    if min(map(len, tasks)) < 2:
        return Estimate(value, *np.full((2, *value.shape), np.nan))
    if intervals != BOOTSTRAP:
        return Estimate(value, *ends(value, tasks))
    result = stats.bootstrap(
        tasks, lambda *drawn, axis: statistic(drawn), n_resamples=RESAMPLES,
        batch=_RESAMPLES_AT_ONCE, method="percentile", rng=0,
    )  # fmt: skip
    return Estimate(value, *result.confidence_interval)


def _welch(statistic: _Statistic, value: np.ndarray, tasks: Tasks) -> np.ndarray:
    """Student's interval, with each task's part of the variance from a jackknife of its seeds.

    For the mean, this is exactly Welch and Satterthwaite's.
    """
    freedom, parts = np.array([len(x) - 1 for x in tasks]), np.zeros(len(tasks))
    for i, own in enumerate(tasks):
        others = [np.broadcast_to(x, (len(own), len(x))) for x in (*tasks[:i], *tasks[i + 1 :])]
        without_one = np.array([np.delete(own, seed) for seed in range(len(own))])
        parts[i] = freedom[i] * statistic([without_one, *others]).var()
    pooled = parts.sum() ** 2 / (parts**2 / freedom).sum() if parts.any() else freedom.sum()
    if round(pooled, 6) < FEWEST_DEGREES:
        return np.full(2, np.nan)
    return around(value, np.asarray(parts.sum()), pooled)


def _wilson(share: np.ndarray, tasks: Tasks) -> np.ndarray:
    """Wilson's interval of a share of seeds."""
    weight = sum(1 / len(x) for x in tasks) / len(tasks) ** 2
    return _plausible(share, _SHARES * (1 - _SHARES) * weight)


def _newcombe(probability: np.ndarray, both: Tasks) -> np.ndarray:
    """The like for Mann and Whitney's U, with the variance that Hanley and McNeil gave it."""
    n, m = np.reshape([*map(len, both)], (2, -1, 1))
    overlap = (1 - _SHARES) / (2 - _SHARES) + _SHARES / (1 + _SHARES)
    by_task = _SHARES * (1 - _SHARES) * (1 + ((n + m) / 2 - 1) * overlap) / (n * m)
    return _plausible(probability, by_task.sum(axis=0) / len(n) ** 2)


def _plausible(found: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The least and the greatest true share that could well have given the one that was found.

    Each has its own variance, so even a few seeds that all agree don't pass for certainty.
    """
    fits = np.abs(np.subtract.outer(found, _SHARES)) <= special.ndtri(0.975) * np.sqrt(variances)
    return np.array([_SHARES[fits.argmax(axis=-1)], 1 - _SHARES[fits[..., ::-1].argmax(axis=-1)]])
