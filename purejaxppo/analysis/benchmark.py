"""Methods compared over several tasks, by their normalised scores.

A task is an environment with its options. A method is one of the things compared, such as an
algorithm. A study is a set of methods that all have scores on the same tasks, and an entry holds
one task's scores.
"""

from functools import cached_property
from itertools import combinations, product

import numpy as np
import pandas as pd

from purejaxppo.analysis import aggregates, stratified
from purejaxppo.analysis.baselines import Baselines
from purejaxppo.analysis.formats import number_format
from purejaxppo.analysis.methods import Entry, Environments, Study, left_out
from purejaxppo.analysis.ranking import Standing
from purejaxppo.analysis.statistics import Estimate, estimate, interval_columns
from purejaxppo.analysis.wording import counted, unique
from purejaxppo.config import UsageError

MOST_DRAWN = 8  # A figure has this many colours that a reader can tell apart.
_THRESHOLDS = 101  # A performance profile has this many points.


class Benchmark:
    """The statistics of one study, over all its tasks.

    Args:
        environments: All the runs that are compared. The notes say which the study leaves out.
        study: The methods and the tasks.
        baselines: The scores that count as 0 and 1. By default, each task's worst and best.

    Attributes:
        scores: A row for each task, method and seed.
        methods: The methods' names, the one with the highest interquartile mean first.
        normalisation: A sentence that says what 0 and 1 stand for.
        scope: The first words of the sentence that says which method won.
    """

    def __init__(
        self, environments: Environments, study: Study, baselines: Baselines | None = None
    ) -> None:
        self.study = study
        self.name = study.name
        self.intervals = environments[0].intervals
        self.task_names = [entry.task for entry in study.entries]
        self.scope = f"By the interquartile mean over {len(self.task_names)} tasks"
        self.notes = left_out(environments, study)
        if baselines is None:
            ends = "the worst and the best score of any seed in the study"
        else:
            ends = "the low and the high baseline"
        self.normalisation = f"On each task, 0 and 1 are {ends}."

        members = pd.concat(self._normalised(entry, baselines) for entry in study.entries)
        self.scores = _mean_by_seed(members)
        self._low_and_high = members.groupby("task")[["low", "high"]].first()
        # Each method has an array [seeds] of normalised scores for each task.
        self._by_method: dict[str, aggregates.Tasks] = {}
        for method, rows in self.scores.groupby("method", sort=False):
            by_task = rows.groupby("task")
            self._by_method[method] = [np.sort(seeds.normalised) for _, seeds in by_task]
        self.methods = sorted(self._by_method, key=self._interquartile_mean, reverse=True)

        if members.diverged.any():
            self.notes.append(
                f"{counted(int(members.diverged.sum()), 'seed')} diverged. Such a seed counts as "
                "its task's worst score, and at most as 0."
            )
        if any(group.run.is_pbt for group in study.groups):
            self.notes.append("A population counts as one seed, by its mean.")

    @cached_property
    def standings(self) -> list[Standing]:
        """The methods ranked by the interquartile mean, which Agarwal et al. recommend."""
        as_number = number_format(self.aggregates.iqm)
        standings = []
        for row in self.aggregates.itertuples():
            groups = [entry.groups[row.method] for entry in self.study.entries]
            runs = []
            steps = set()
            for group in groups:
                runs += group.runs
                if group.rows[0].steps is not None:
                    steps.add(group.rows[0].steps)
            standing = Standing(
                label=row.method,
                runs=unique(runs),
                steps=steps,
                seeds=min(group.seeds for group in groups),
                score=row.iqm,
                low=row.iqm_low,
                high=row.iqm_high,
                text=as_number(row.iqm),
            )
            standings.append(standing)
        return standings

    @cached_property
    def aggregates(self) -> pd.DataFrame:
        """A row for each method, with each statistic over tasks and its interval."""
        table = pd.DataFrame({"method": self.methods})
        for name in aggregates.AGGREGATES:
            estimates = []
            for method in self.methods:
                tasks = self._by_method[method]
                estimates.append(stratified.aggregate(name, tasks, self.intervals))
            values, lows, highs = np.transpose(estimates)
            table = table.assign(**_as_columns(name, Estimate(values, lows, highs)))
        return table

    @cached_property
    def profiles(self) -> pd.DataFrame:
        """For each of the best methods and each threshold, the share of seeds above it."""
        scores = self.scores.normalised
        thresholds = np.linspace(min(scores.min(), 0), max(scores.max(), 1), _THRESHOLDS)
        parts = []
        for method in self.methods[:MOST_DRAWN]:
            share = stratified.profile(self._by_method[method], thresholds, self.intervals)
            columns = {"method": method, "threshold": thresholds, **_as_columns("share", share)}
            parts.append(pd.DataFrame(columns))
        return pd.concat(parts, ignore_index=True)

    @cached_property
    def improvement(self) -> pd.DataFrame:
        """For each pair of the best methods, the chance that a seed of one beats the other's."""
        methods = [name for name in self.methods[:MOST_DRAWN] if self._has_several_seeds(name)]
        rows = []
        for method, other in combinations(methods, 2):
            probability = stratified.improvement(
                self._by_method[method], self._by_method[other], self.intervals
            )
            rows.append([method, other, *probability])
        number_columns = interval_columns("probability")
        table = pd.DataFrame(rows, columns=["method", "other", *number_columns])
        return table.astype(dict.fromkeys(number_columns, float))

    @cached_property
    def tasks(self) -> pd.DataFrame:
        """For each task and method, the mean score as it was measured and once normalised."""
        by_task_and_method = self.scores.groupby(["task", "method"])
        rows = []
        for task, method in product(self.task_names, self.methods):
            seeds = by_task_and_method.get_group((task, method))
            both = estimate(seeds[["score", "normalised"]].to_numpy(), "mean", self.intervals)
            score, normalised = np.transpose(both)
            low, high = self._low_and_high.loc[task]
            row = {
                "task": task,
                "method": method,
                "seeds": len(seeds),
                **_as_columns("score", Estimate(*score)),
                **_as_columns("normalised", Estimate(*normalised)),
                "score_of_0": low,
                "score_of_1": high,
            }
            rows.append(row)
        return pd.DataFrame(rows)

    def _interquartile_mean(self, method: str) -> float:
        return float(aggregates.interquartile_mean(self._by_method[method]))

    def _has_several_seeds(self, method: str) -> bool:
        return all(len(scores) > 1 for scores in self._by_method[method])

    def _normalised(self, entry: Entry, baselines: Baselines | None) -> pd.DataFrame:
        """A row for each member on one task, with its score and its normalised score.

        The normalised score is 0 at `low` and 1 at `high`. Those two are the task's baselines, or
        without baselines, its worst and its best score.
        """
        members = _members_of(entry)
        sign = entry.board.scoring.sign
        scores = members.score.mask(members.diverged)
        if sign > 0:
            low, high = scores.min(), scores.max()
        else:
            low, high = scores.max(), scores.min()
        # A diverged seed gets the worst score, since leaving it out would favour its method.
        scores = scores.fillna(low)
        if baselines is not None:
            low, high = _baselines_of(entry, baselines)
            is_better_than_low = sign * scores > sign * low
            scores = scores.mask(members.diverged & is_better_than_low, low)

        if low == high:
            self.notes.append(f"All scores on {entry.task} are equal, and count as 0.5.")
            normalised = np.where(members.diverged, 0.0, 0.5)
        else:
            normalised = (scores - low) / (high - low)
        return members.assign(
            task=entry.task, score=scores, normalised=normalised, low=low, high=high
        )


def _members_of(entry: Entry) -> pd.DataFrame:
    """A table with the method, the seed and the score of each member on one task."""
    rows = []
    for method, group in entry.groups.items():
        for row in group.rows:
            rows.append((method, row.seed, row.sample, row.score, row.diverged))
    return pd.DataFrame(rows, columns=["method", "seed", "sample", "score", "diverged"])


def _baselines_of(entry: Entry, baselines: Baselines) -> tuple[float, float]:
    """The task's own baselines, or else those of its environment."""
    if entry.task in baselines:
        return baselines[entry.task]
    if entry.env in baselines:
        return baselines[entry.env]
    raise UsageError(f"The baselines lack {entry.task}. Add its low and high scores.")


def _mean_by_seed(members: pd.DataFrame) -> pd.DataFrame:
    """Average the members that aren't independent into one row.

    Such members have the same number in the column `sample`. It is the member's seed, except in
    population-based training. There the members copy each other, so they all share one number.
    """
    by_sample = members.groupby(["task", "method", "sample"], sort=False)
    reductions = {"seed": "first", "score": "mean", "normalised": "mean", "diverged": "any"}
    return by_sample.agg(reductions).reset_index().drop(columns="sample")


def _as_columns(name: str, values: Estimate) -> dict[str, np.ndarray]:
    """An estimate and its interval, as the columns `NAME`, `NAME_low` and `NAME_high`."""
    return dict(zip(interval_columns(name), values, strict=True))
