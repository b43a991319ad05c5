"""Estimates over seeds, with intervals that hold for as few as three."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

STATISTICS = {"mean": 0.0, "iqm": 0.25}  # the share of seeds cut from each end
# The second is that of Agarwal et al. 2021 (arXiv:2108.13264), and too narrow with few seeds.
STUDENT, BOOTSTRAP = INTERVALS = "student", "bootstrap"
RESAMPLES = 2000
# With one degree of freedom, Student's interval reaches 12.7 standard errors, and says nothing.
FEWEST_DEGREES = 2
_POINTS_IN_CACHE = 32


class Estimate(NamedTuple):
    """A value with its 95% interval, which is NaN where there are too few seeds."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def estimate(by_seed: np.ndarray, statistic: str, intervals: str | None = STUDENT) -> Estimate:
    """`by_seed` is [seeds, points]. Each point uses the seeds that aren't NaN there."""
    ordered, counts = np.sort(by_seed, axis=0), np.sum(~np.isnan(by_seed), axis=0)
    found = np.full((3, by_seed.shape[1]), np.nan)
    for count in np.unique(counts[counts > 0]):
        values, cut = ordered[:count, counts == count], int(STATISTICS[statistic] * count)
        found[0, counts == count] = _trimmed(values, cut).mean(axis=0)
        if intervals and count > 1:
            interval = _student if intervals == STUDENT else _percentile_bootstrap
            found[1:, counts == count] = interval(values, cut)
    return Estimate(*found)


def around(value: np.ndarray, variance: np.ndarray, freedom: np.ndarray | int) -> np.ndarray:
    """The ends [2, ...] of Student's 95% interval, with so many degrees of freedom."""
    reach = special.stdtrit(freedom, 0.975) * np.sqrt(variance)
    return np.array([value - reach, value + reach])


def probability_of_beating(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """That a random seed of the first scores above one of the second. A tie counts half.

    This is Mann and Whitney's U / nm, along the last axis.
    """
    first, second = first[..., :, None], second[..., None, :]
    return ((first > second).mean(axis=(-2, -1)) + (first >= second).mean(axis=(-2, -1))) / 2


def _trimmed(ordered: np.ndarray, cut: int) -> np.ndarray:
    return ordered[cut : len(ordered) - cut]


def _student(ordered: np.ndarray, cut: int) -> np.ndarray:
    """For a trimmed mean, the variance comes from the winsorised seeds, as in Yuen's test."""
    kept = _trimmed(ordered, cut)
    if len(kept) - 1 < FEWEST_DEGREES:
        return np.full((2, ordered.shape[1]), np.nan)
    squares = ordered.clip(kept[0], kept[-1]).var(axis=0) * len(ordered)
    return around(kept.mean(axis=0), squares / len(kept) / (len(kept) - 1), len(kept) - 1)


def _percentile_bootstrap(ordered: np.ndarray, cut: int) -> np.ndarray:
    """What `scipy.stats.bootstrap` gives, quickly enough for every point of every curve.

    Resampling ranks, and not values, lets all points share the draws as one matrix product.
    """
    weights, places = _resamples(len(ordered), cut), np.array([0.025, 0.975]) * (RESAMPLES - 1)
    below, ends = places.astype(int), []
    for start in range(0, ordered.shape[1], _POINTS_IN_CACHE):
        means = ordered.T[start : start + _POINTS_IN_CACHE] @ weights
        means.sort()  # several times quicker than np.quantile
        ends.append(means[:, below] + (means[:, below + 1] - means[:, below]) * (places % 1))
    return np.concatenate(ends).T


@lru_cache(16)
def _resamples(seeds: int, cut: int) -> np.ndarray:
    """Each rank's weight in each draw: [seeds, draws]."""
    ranks = np.random.default_rng(0).integers(seeds, size=(RESAMPLES, seeds))
    kept, weights = _trimmed(np.sort(ranks).T, cut), np.zeros((seeds, RESAMPLES))
    np.add.at(weights, (kept, np.arange(RESAMPLES)), 1 / len(kept))
    return weights
