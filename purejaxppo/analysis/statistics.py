"""Estimates over seeds, as Agarwal et al. 2021 (arXiv:2108.13264) advise."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import stats

STATISTICS = {"mean": 0.0, "iqm": 0.25}  # the share of seeds cut from each end
RESAMPLES = 2000
_POINTS_IN_CACHE, _MANY_SEEDS = 32, 50


class Estimate(NamedTuple):
    """A value with its 95% interval, which is NaN where there is a single seed."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def estimate(by_seed: np.ndarray, statistic: str, intervals: bool = True) -> Estimate:
    """`by_seed` is [seeds, points]. Each point uses the seeds that aren't NaN there."""
    ordered, counts = np.sort(by_seed, axis=0), np.sum(~np.isnan(by_seed), axis=0)
    found = np.full((3, by_seed.shape[1]), np.nan)
    for count in np.unique(counts[counts > 0]):
        values, cut = ordered[:count, counts == count], STATISTICS[statistic]
        found[0, counts == count] = _trimmed(values, int(cut * count)).mean(axis=0)
        if intervals and count > 1:
            found[1:, counts == count] = _percentile_bootstrap(values, int(cut * count))
    return Estimate(*found)


def probability_of_beating(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """That a random seed of the first scores above one of the second. A tie counts half.

    This is Mann and Whitney's U / nm, along the last axis.
    """
    n, m = first.shape[-1], second.shape[-1]
    ranks = stats.rankdata(np.concatenate([first, second], axis=-1), axis=-1)[..., :n]
    return (ranks.mean(axis=-1) - (n + 1) / 2) / m


def _trimmed(ordered: np.ndarray, cut: int) -> np.ndarray:
    return ordered[cut : len(ordered) - cut]


def _percentile_bootstrap(ordered: np.ndarray, cut: int) -> np.ndarray:
    """What `scipy.stats.bootstrap` gives, quickly enough for every point of every curve.

    Resampling ranks, and not values, lets all points share the draws as one matrix product.
    """
    weights, places = _resamples(len(ordered), cut), np.array([0.025, 0.975]) * (RESAMPLES - 1)
    below, ends = places.astype(int), []
    for start in range(0, ordered.shape[1], _POINTS_IN_CACHE):
        part = ordered.T[start : start + _POINTS_IN_CACHE]
        # On a busy machine, BLAS waits longer for its threads than a small product takes.
        means = (
            np.einsum("ps,sd->pd", part, weights) if len(ordered) < _MANY_SEEDS else part @ weights
        )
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
