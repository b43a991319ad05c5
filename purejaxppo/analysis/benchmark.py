"""Methods compared over several tasks, by their normalised scores."""

from functools import cached_property
from itertools import combinations, product

import numpy as np
import pandas as pd

from purejaxppo.analysis import aggregates, stratified
from purejaxppo.analysis.baselines import Baselines
from purejaxppo.analysis.formats import number_format
from purejaxppo.analysis.methods import Entry, Environments, Study, left_out
from purejaxppo.analysis.ranking import Standing
from purejaxppo.analysis.statistics import Estimate, estimate
from purejaxppo.analysis.wording import counted
from purejaxppo.config import UsageError

MOST_DRAWN = 8  # as many as there are colours to tell apart
_THRESHOLDS = 101


class Benchmark:
    """`scores` has a row for each task, method and seed."""

    def __init__(
        self, environments: Environments, study: Study, baselines: Baselines | None = None
    ) -> None:
        self.study, self.name, self.intervals = study, study.name, environments[0].intervals
        self.task_names = [entry.task for entry in study.entries]
        self.scope = f"By the interquartile mean over {len(self.task_names)} tasks"
        self.notes = left_out(environments, study)
        ends = "the worst and the best score of any seed in the study"
        if baselines is not None:
            ends = "the low and the high baseline"
        self.normalisation = f"On each task, 0 and 1 are {ends}."
        members = pd.concat(self._normalised(entry, baselines) for entry in study.entries)
        units = members.groupby(["task", "method", "sample"], sort=False)
        columns = {"seed": "first", "score": "mean", "normalised": "mean", "diverged": "any"}
        self.scores = units.agg(columns).reset_index().drop(columns="sample")
        self._references = members.groupby("task")[["low", "high"]].first()
        self._by_method = {
            method: [np.sort(x.normalised) for _, x in own.groupby("task")]
            for method, own in self.scores.groupby("method", sort=False)
        }
        self.methods = sorted(
            self._by_method, key=lambda x: -aggregates.interquartile_mean(self._by_method[x])
        )
        if members.diverged.any():
            self.notes.append(
                f"{counted(int(members.diverged.sum()), 'seed')} diverged. Such a seed counts as "
                "its task's worst score, and at most as 0."
            )
        if any(group.run.is_pbt for group in study.groups):
            self.notes.append("A population counts as one seed, by its mean.")

    @cached_property
    def standings(self) -> list[Standing]:
        """By the interquartile mean, which Agarwal et al. recommend."""
        as_number, found = number_format(self.aggregates.iqm), []
        for row in self.aggregates.itertuples():
            groups = [entry.groups[row.method] for entry in self.study.entries]
            runs = list(dict.fromkeys(run for group in groups for run in group.runs))
            steps = {x.rows[0].steps for x in groups if x.rows[0].steps is not None}
            seeds = min(group.seeds for group in groups)
            numbers = row.iqm, row.iqm_low, row.iqm_high
            found.append(Standing(row.method, runs, steps, seeds, *numbers, as_number(row.iqm)))
        return found

    @cached_property
    def aggregates(self) -> pd.DataFrame:
        table = pd.DataFrame({"method": self.methods})
        for name in aggregates.AGGREGATES:
            found = [
                stratified.aggregate(name, self._by_method[x], self.intervals) for x in table.method
            ]
            table = table.assign(**_columns(name, Estimate(*np.transpose(found))))
        return table

    @cached_property
    def profiles(self) -> pd.DataFrame:
        scores = self.scores.normalised
        thresholds = np.linspace(min(scores.min(), 0), max(scores.max(), 1), _THRESHOLDS)
        parts = (
            {"method": x, "threshold": thresholds}
            | _columns("share", stratified.profile(self._by_method[x], thresholds, self.intervals))
            for x in self.methods[:MOST_DRAWN]
        )
        return pd.concat(map(pd.DataFrame, parts), ignore_index=True)

    @cached_property
    def improvement(self) -> pd.DataFrame:
        rows = []
        for pair in combinations(filter(self._has_seeds, self.methods[:MOST_DRAWN]), 2):
            first, second = (self._by_method[method] for method in pair)
            rows.append([*pair, *stratified.improvement(first, second, self.intervals)])
        names = ["method", "other", "probability", "probability_low", "probability_high"]
        return pd.DataFrame(rows, columns=names).astype(dict.fromkeys(names[2:], float))

    @cached_property
    def tasks(self) -> pd.DataFrame:
        rows, parts = [], self.scores.groupby(["task", "method"])
        for task, method in product(self.task_names, self.methods):
            own = parts.get_group((task, method))
            found = estimate(own[["score", "normalised"]].to_numpy(), "mean", self.intervals)
            score, normalised = (Estimate(*x) for x in np.transpose(found))
            low, high = self._references.loc[task]
            row = {"task": task, "method": method, "seeds": len(own)}
            row |= _columns("score", score) | _columns("normalised", normalised)
            rows.append(row | {"score_of_0": low, "score_of_1": high})
        return pd.DataFrame(rows)

    def _has_seeds(self, method: str) -> bool:
        return min(map(len, self._by_method[method])) > 1

    def _normalised(self, entry: Entry, baselines: Baselines | None) -> pd.DataFrame:
        rows = []
        for method, group in entry.groups.items():
            for row in group.rows:
                rows.append((method, row.seed, row.sample, row.score, row.diverged))
        members = pd.DataFrame(rows, columns=["method", "seed", "sample", "score", "diverged"])
        env, task, sign = entry.env, entry.task, entry.board.scoring.sign
        scores = members.score.mask(members.diverged)
        low, high = (scores.min(), scores.max()) if sign > 0 else (scores.max(), scores.min())
        # Leaving a diverged seed out would flatter its method.
        scores = scores.fillna(low)
        if baselines is not None:
            if task not in baselines and env not in baselines:
                raise UsageError(f"The baselines lack {task}. Add its low and high scores.")
            low, high = baselines[task if task in baselines else env]
            scores = scores.mask(members.diverged & (sign * scores > sign * low), low)
        if low == high:
            self.notes.append(f"All scores on {task} are equal, and count as 0.5.")
        normalised = (scores - low) / (high - low) if low != high else 0.5 * ~members.diverged
        return members.assign(task=task, score=scores, normalised=normalised, low=low, high=high)


def _columns(name: str, found: Estimate) -> dict[str, np.ndarray]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), found, strict=True))
