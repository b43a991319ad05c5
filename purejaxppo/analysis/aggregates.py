"""Statistics over tasks, from Agarwal et al. 2021 (arXiv:2108.13264), as rliable has them.

Each takes one array [..., seeds] of normalised scores for each task. Every task weighs the same,
however many seeds it has.
"""

from collections.abc import Sequence

import numpy as np

from purejaxppo.analysis.statistics import probability_of_beating

Tasks = Sequence[np.ndarray]


def interquartile_mean(tasks: Tasks) -> np.ndarray:
    """The mean of all scores but the lowest and highest quarters, which are rounded down."""
    pooled = np.concatenate(tasks, axis=-1)
    weights = np.concatenate([np.full(x.shape[-1], 1 / x.shape[-1] / len(tasks)) for x in tasks])
    order, cut = pooled.argsort(axis=-1), pooled.shape[-1] // 4 / pooled.shape[-1]
    up_to = np.clip(weights[order].cumsum(axis=-1), cut, 1 - cut)
    kept = np.diff(up_to, axis=-1, prepend=cut)
    return np.average(np.take_along_axis(pooled, order, axis=-1), axis=-1, weights=kept)


def median(tasks: Tasks) -> np.ndarray:
    return np.median([x.mean(axis=-1) for x in tasks], axis=0)


def mean(tasks: Tasks) -> np.ndarray:
    return np.mean([x.mean(axis=-1) for x in tasks], axis=0)


def optimality_gap(tasks: Tasks) -> np.ndarray:
    """How far scores fall short of 1."""
    return 1 - mean([np.minimum(x, 1) for x in tasks])


AGGREGATES = {
    "iqm": interquartile_mean, "median": median, "mean": mean, "optimality_gap": optimality_gap,
}  # fmt: skip


def profile(tasks: Tasks, thresholds: np.ndarray) -> np.ndarray:
    """The share of seeds that score above each threshold: [thresholds, ...]."""
    return np.mean([np.less.outer(thresholds, x).mean(axis=-1) for x in tasks], axis=0)


def improvement(both: Tasks) -> np.ndarray:
    """That a seed of one method beats one of another on a random task.

    `both` has the first method's tasks, and then the second's.
    """
    count = len(both) // 2
    return np.mean([*map(probability_of_beating, both[:count], both[count:])], axis=0)
