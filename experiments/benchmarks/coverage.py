"""How often the 95% intervals hold the truth, on simulated scores.

python -m experiments.benchmarks.coverage
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from purejaxppo.analysis import aggregates, stratified
from purejaxppo.analysis.statistics import BOOTSTRAP, STATISTICS, STUDENT, Estimate, estimate

Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
SHAPES: dict[str, Draw] = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "skewed": lambda rng, shape: 1 - rng.exponential(size=shape),
    # Three seeds in ten fail.
    "two-peaked": lambda rng, shape: rng.normal(0.6, 0.2, shape) - 2 * (rng.random(shape) < 0.3),
}
SEEDS = 3, 5, 8
OVER_TASKS = (*aggregates.AGGREGATES, "profile", "improvement")
# Of each task's normalised scores.
_LEVELS, _SPREADS = np.array([[0.45], [0.6], [0.8]]), np.array([[0.1], [0.2], [0.15]])
_THRESHOLD, _LEAD = np.array(0.6), 0.1
_MANY = 200_000


def in_one_task(
    statistic: str, shape: str, seeds: int, trials: int, intervals: str = STUDENT
) -> tuple[float, float]:
    """The share of intervals that hold the truth, and their mean width over the least possible."""
    draw = partial(SHAPES[shape], np.random.default_rng(0))
    truth = estimate(draw((_MANY, 1)), statistic, None).value
    return _judge(estimate(draw((seeds, trials)), statistic, intervals), truth)


def over_tasks(
    name: str, shape: str, seeds: int, trials: int, intervals: str = STUDENT
) -> tuple[float, float]:
    """The like for a statistic over three tasks."""
    rng = np.random.default_rng(0)

    def draw(count: int) -> list[np.ndarray]:
        return [*_LEVELS + _SPREADS * SHAPES[shape](rng, (len(_LEVELS), count))]

    def trial() -> Estimate:
        if name == "profile":
            return stratified.profile(draw(seeds), _THRESHOLD, intervals)
        if name == "improvement":
            return stratified.improvement([x + _LEAD for x in draw(seeds)], draw(seeds), intervals)
        return stratified.aggregate(name, draw(seeds), intervals)

    truth: Any
    if name == "profile":
        truth = np.mean(np.array(draw(_MANY)) > _THRESHOLD)
    elif name == "improvement":
        truth = np.mean(np.array(draw(_MANY)) + _LEAD > draw(_MANY))
    else:
        truth = aggregates.AGGREGATES[name](draw(_MANY))
    return _judge(Estimate(*np.transpose([trial() for _ in range(trials)])), truth)


def _judge(found: Estimate, truth: np.ndarray) -> tuple[float, float]:
    # An oracle that knew the estimate's own distribution would need this width.
    least = np.ptp(np.quantile(found.value, [0.025, 0.975]))
    holds = (found.low <= truth) & (truth <= found.high)
    return float(holds.mean()), float(np.mean(found.high - found.low) / least)


def main() -> None:
    cases: list[tuple[Any, str, int]] = [(in_one_task, name, 10_000) for name in STATISTICS]
    cases += [(over_tasks, name, 1000) for name in OVER_TASKS]
    print(f"Percent held, with {SEEDS} seeds", *SHAPES, "normal, by the bootstrap", sep=" | ")
    for measure, name, trials in cases:
        columns = [(shape, trials, STUDENT) for shape in SHAPES]
        columns.append(("normal", trials // 5, BOOTSTRAP))  # which is slow
        cells = (
            ", ".join(f"{100 * measure(name, shape, n, *how)[0]:.0f}" for n in SEEDS)
            for shape, *how in columns
        )
        print(f"{name} {measure.__name__}", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
