"""Estimates over seeds, with intervals that hold for as few as three.

A point is one position along a curve. A trimmed mean leaves out the lowest and the highest seeds.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

# Each statistic is a trimmed mean. This is the share of seeds that it cuts from each end.
STATISTICS = {"mean": 0.0, "iqm": 0.25}

STUDENT = "student"
# Agarwal et al. 2021 (arXiv:2108.13264) use this interval. With few seeds, it is too narrow.
BOOTSTRAP = "bootstrap"
INTERVALS = (STUDENT, BOOTSTRAP)

RESAMPLES = 2000
# With one degree of freedom, Student's interval reaches 12.7 standard errors, and says nothing.
FEWEST_DEGREES = 2
# The resampled means of this many points fit into the processor's cache.
_POINTS_AT_ONCE = 32


class Estimate(NamedTuple):
    """A value with its 95% interval, which is NaN where there are too few seeds."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def interval_columns(name: str) -> list[str]:
    """The names of the three columns in which a table holds the estimate `name`."""
    return [name, f"{name}_low", f"{name}_high"]


def estimate(by_seed: np.ndarray, statistic: str, intervals: str | None = STUDENT) -> Estimate:
    """A statistic over seeds at each point, with its 95% interval. All three are [points].

    Args:
        by_seed: The values: [seeds, points]. Each point uses the seeds that aren't NaN there.
        statistic: One of `STATISTICS`.
        intervals: One of `INTERVALS`, or None to compute no interval.
    """
    ordered = np.sort(by_seed, axis=0)  # NaN comes last.
    seed_counts = np.sum(~np.isnan(by_seed), axis=0)
    value, low, high = np.full((3, by_seed.shape[1]), np.nan)
    for seeds in np.unique(seed_counts[seed_counts > 0]):
        points = seed_counts == seeds
        known = ordered[:seeds, points]
        drop_per_end = int(STATISTICS[statistic] * seeds)
        value[points] = _without_extremes(known, drop_per_end).mean(axis=0)
        if intervals and seeds > 1:
            interval = _yuen_interval if intervals == STUDENT else _percentile_bootstrap
            low[points], high[points] = interval(known, drop_per_end)
    return Estimate(value, low, high)


def student_interval(
    value: np.ndarray, variance: np.ndarray, degrees: np.ndarray | int
) -> np.ndarray:
    """The two ends of Student's 95% interval: [2, ...].

    Args:
        value: The estimate: [...].
        variance: The variance of the estimate, which is its squared standard error: [...].
        degrees: The degrees of freedom.
    """
    half_width = special.stdtrit(degrees, 0.975) * np.sqrt(variance)
    return np.array([value - half_width, value + half_width])


def probability_of_beating(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The probability that a random seed of `first` [..., n] beats one of `second` [..., m].

    A tie counts half. This is Mann and Whitney's U / nm, with shape [...].
    """
    first = first[..., :, None]
    second = second[..., None, :]
    wins = (first > second).mean(axis=(-2, -1))
    wins_or_ties = (first >= second).mean(axis=(-2, -1))
    return (wins + wins_or_ties) / 2


def _without_extremes(ordered: np.ndarray, drop_per_end: int) -> np.ndarray:
    """The sorted seeds without the `drop_per_end` lowest and the `drop_per_end` highest."""
    return ordered[drop_per_end : len(ordered) - drop_per_end]


def _yuen_interval(ordered: np.ndarray, drop_per_end: int) -> np.ndarray:
    """Student's interval [2, points] of the trimmed mean of `ordered` [seeds, points].

    As in Yuen's test, the variance comes from the winsorised seeds: each of the `drop_per_end`
    lowest and highest seeds counts as the nearest one that is kept.
    """
    kept = _without_extremes(ordered, drop_per_end)
    degrees = len(kept) - 1
    if degrees < FEWEST_DEGREES:
        return np.full((2, ordered.shape[1]), np.nan)
    winsorised = ordered.clip(kept[0], kept[-1])
    sum_of_squares = winsorised.var(axis=0) * len(ordered)
    variance_of_mean = sum_of_squares / len(kept) / degrees
    return student_interval(kept.mean(axis=0), variance_of_mean, degrees)


def _percentile_bootstrap(ordered: np.ndarray, drop_per_end: int) -> np.ndarray:
    """What `scipy.stats.bootstrap` gives, quickly enough for every point of every curve.

    A resample draws ranks, which are positions in the sorted seeds. Its trimmed mean is then a
    weighted sum of the sorted seeds. The weights are the same at every point, so one matrix
    product gives all the means.

    Args:
        ordered: The values, sorted along the seeds: [seeds, points].
        drop_per_end: How many seeds the trimmed mean leaves out at each end.

    Returns:
        The low and the high end of the 95% interval: [2, points].
    """
    weights = _resample_weights(len(ordered), drop_per_end)
    # Each percentile lies between two of the sorted means.
    positions = np.array([0.025, 0.975]) * (RESAMPLES - 1)
    below = positions.astype(int)
    fraction = positions % 1

    ends = []
    for start in range(0, ordered.shape[1], _POINTS_AT_ONCE):
        means = ordered.T[start : start + _POINTS_AT_ONCE] @ weights  # [points, resamples]
        means.sort()  # Sorting is several times quicker than np.quantile.
        lower = means[:, below]
        upper = means[:, below + 1]
        ends.append(lower + (upper - lower) * fraction)
    return np.concatenate(ends).T


@lru_cache(16)
def _resample_weights(seeds: int, drop_per_end: int) -> np.ndarray:
    """Each sorted seed's weight in the trimmed mean of each resample: [seeds, resamples]."""
    ranks = np.random.default_rng(0).integers(seeds, size=(RESAMPLES, seeds))
    kept = _without_extremes(np.sort(ranks).T, drop_per_end)
    weights = np.zeros((seeds, RESAMPLES))
    np.add.at(weights, (kept, np.arange(RESAMPLES)), 1 / len(kept))
    return weights
