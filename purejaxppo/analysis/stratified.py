"""95% intervals of the statistics over tasks. The tasks are fixed, and only their seeds vary.

In each function, `tasks` has an array [seeds] of normalised scores for each task, and `intervals`
is one of `statistics.INTERVALS`. If a task has only one seed, its noise is unknown, so there is no
interval.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import special, stats

from purejaxppo.analysis import aggregates
from purejaxppo.analysis.aggregates import Tasks
from purejaxppo.analysis.statistics import (
    BOOTSTRAP,
    FEWEST_DEGREES,
    RESAMPLES,
    Estimate,
    student_interval,
)

_Statistic = Callable[[Tasks], np.ndarray]
_RESAMPLES_AT_ONCE = 100
# The interval of a probability is found by trying each of these as the true one.
_CANDIDATES = np.linspace(0, 1, 2001)
_Z_95 = special.ndtri(0.975)  # 1.96: 95% of a Gaussian is within this many standard deviations


def aggregate(name: str, tasks: Tasks, intervals: str) -> Estimate:
    """The statistic `name`, which is one of `aggregates.AGGREGATES`."""
    statistic = aggregates.AGGREGATES[name]
    value, low, high = _estimate(statistic, tasks, intervals, partial(_welch, statistic))
    if name == "optimality_gap":  # A gap can't be negative.
        low = np.maximum(low, 0)
    return Estimate(value, low, high)


def profile(tasks: Tasks, thresholds: np.ndarray, intervals: str) -> Estimate:
    """The share of seeds that score above each of `thresholds`: [thresholds]."""
    statistic = partial(aggregates.profile, thresholds=thresholds)
    return _estimate(statistic, tasks, intervals, _wilson)


def improvement(first: Tasks, second: Tasks, intervals: str) -> Estimate:
    """The probability that a seed of the method `first` beats one of `second` on a random task."""
    return _estimate(aggregates.improvement, [*first, *second], intervals, _newcombe)


def _estimate(
    statistic: _Statistic,
    tasks: Tasks,
    intervals: str,
    analytic_interval: Callable[[np.ndarray, Tasks], np.ndarray],
) -> Estimate:
    """The `statistic` of the tasks' scores, with its interval.

    Unless the bootstrap is asked for, `analytic_interval(value, tasks)` gives the two ends.
    """
    value = statistic(tasks)
    if any(len(scores) < 2 for scores in tasks):
        low, high = np.full((2, *value.shape), np.nan)
    elif intervals == BOOTSTRAP:
        low, high = _bootstrap(statistic, tasks)
    else:
        low, high = analytic_interval(value, tasks)
    return Estimate(value, low, high)


def _bootstrap(statistic: _Statistic, tasks: Tasks) -> tuple[np.ndarray, np.ndarray]:
    """The percentile bootstrap, in which each task's seeds are resampled by themselves."""
    result = stats.bootstrap(
        tasks,
        lambda *resampled, axis: statistic(resampled),
        n_resamples=RESAMPLES,
        batch=_RESAMPLES_AT_ONCE,
        method="percentile",
        rng=0,
    )
    return result.confidence_interval


def _welch(statistic: _Statistic, value: np.ndarray, tasks: Tasks) -> np.ndarray:
    """Student's interval, with each task's part of the variance from a jackknife of its seeds.

    For the mean, this is exactly Welch and Satterthwaite's interval.
    """
    degrees = np.array([len(scores) - 1 for scores in tasks])
    variances = np.array([_jackknife(statistic, tasks, task) for task in range(len(tasks))])
    if variances.any():
        pooled_degrees = variances.sum() ** 2 / (variances**2 / degrees).sum()
    else:
        pooled_degrees = degrees.sum()
    if round(pooled_degrees, 6) < FEWEST_DEGREES:
        return np.full(2, np.nan)
    return student_interval(value, np.asarray(variances.sum()), pooled_degrees)


def _jackknife(statistic: _Statistic, tasks: Tasks, task: int) -> float:
    """The variance that one task's seeds give the statistic, from leaving out each in turn."""
    seeds = len(tasks[task])
    without_one = np.array([np.delete(tasks[task], seed) for seed in range(seeds)])
    samples = [without_one]
    for other, scores in enumerate(tasks):
        if other != task:
            samples.append(np.broadcast_to(scores, (seeds, len(scores))))
    return (seeds - 1) * statistic(samples).var()


def _wilson(share: np.ndarray, tasks: Tasks) -> np.ndarray:
    """Wilson's 95% interval for the `share` of seeds that score above a threshold."""
    weight = sum(1 / len(scores) for scores in tasks) / len(tasks) ** 2
    variances = _CANDIDATES * (1 - _CANDIDATES) * weight
    return _probability_interval(share, variances)


def _newcombe(probability: np.ndarray, both: Tasks) -> np.ndarray:
    """Newcombe's 95% interval for the `probability` that a seed of one method beats another's.

    `both` has the first method's tasks, and then the second's. The variance is Hanley and McNeil's.
    """
    task_count = len(both) // 2
    seeds = np.array([len(scores) for scores in both])
    n = seeds[:task_count, None]  # The first method's seeds: [tasks, 1].
    m = seeds[task_count:, None]
    p = _CANDIDATES
    correlation = (1 - p) / (2 - p) + p / (1 + p)  # Two pairs that share a seed are correlated.
    by_task = p * (1 - p) * (1 + ((n + m) / 2 - 1) * correlation) / (n * m)
    return _probability_interval(probability, by_task.sum(axis=0) / task_count**2)


def _probability_interval(observed: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The 95% interval [2, ...] of an `observed` probability, by trying each possible true one.

    Its ends are the least and the greatest of `_CANDIDATES` within 1.96 standard errors of
    `observed`.

    Each candidate has its own entry in `variances`. So the interval has a width even when a few
    seeds all agree.
    """
    distances = np.abs(np.subtract.outer(observed, _CANDIDATES))
    fits = distances <= _Z_95 * np.sqrt(variances)
    # argmax finds the first that fits. In reverse order, the candidates are 1 − _CANDIDATES.
    low = _CANDIDATES[fits.argmax(axis=-1)]
    high = 1 - _CANDIDATES[fits[..., ::-1].argmax(axis=-1)]
    return np.array([low, high])
