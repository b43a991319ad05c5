"""Statistics over tasks, from Agarwal et al. 2021 (arXiv:2108.13264), as rliable has them.

Each function takes `tasks`: for each task, an array [..., seeds] of normalised scores. It returns
an array [...]. Every task has the same weight, however many seeds it has.
"""

from collections.abc import Sequence

import numpy as np

from purejaxppo.analysis.statistics import probability_of_beating

Tasks = Sequence[np.ndarray]


def interquartile_mean(tasks: Tasks) -> np.ndarray:
    """The mean of all scores but the lowest and highest quarters, which are rounded down."""
    weights_by_task = []
    for scores in tasks:
        seeds = scores.shape[-1]
        weights_by_task.append(np.full(seeds, 1 / seeds / len(tasks)))
    weights = np.concatenate(weights_by_task)
    pooled = np.concatenate(tasks, axis=-1)

    count = pooled.shape[-1]
    trimmed_share = (count // 4) / count
    order = pooled.argsort(axis=-1)
    # Each score keeps the part of its weight that lies between the two trimmed ends.
    cumulative = np.clip(weights[order].cumsum(axis=-1), trimmed_share, 1 - trimmed_share)
    kept_weights = np.diff(cumulative, axis=-1, prepend=trimmed_share)
    ordered = np.take_along_axis(pooled, order, axis=-1)
    return np.average(ordered, axis=-1, weights=kept_weights)


def median(tasks: Tasks) -> np.ndarray:
    """The median over tasks of each task's mean score."""
    return np.median([scores.mean(axis=-1) for scores in tasks], axis=0)


def mean(tasks: Tasks) -> np.ndarray:
    """The mean over tasks of each task's mean score."""
    return np.mean([scores.mean(axis=-1) for scores in tasks], axis=0)


def optimality_gap(tasks: Tasks) -> np.ndarray:
    """How far scores fall short of 1, on average. A score above 1 counts as 1."""
    return 1 - mean([np.minimum(scores, 1) for scores in tasks])


AGGREGATES = {
    "iqm": interquartile_mean,
    "median": median,
    "mean": mean,
    "optimality_gap": optimality_gap,
}


def profile(tasks: Tasks, thresholds: np.ndarray) -> np.ndarray:
    """The share of seeds that score above each of `thresholds`: [thresholds, ...]."""
    shares = [np.less.outer(thresholds, scores).mean(axis=-1) for scores in tasks]
    return np.mean(shares, axis=0)


def improvement(both: Tasks) -> np.ndarray:
    """The probability that a seed of one method beats a seed of another on a random task.

    Args:
        both: The first method's tasks, and then the second's in the same order. They are one
            list because the bootstrap resamples each array of a list by itself.
    """
    task_count = len(both) // 2
    probabilities = []
    for first, second in zip(both[:task_count], both[task_count:], strict=True):
        probabilities.append(probability_of_beating(first, second))
    return np.mean(probabilities, axis=0)
