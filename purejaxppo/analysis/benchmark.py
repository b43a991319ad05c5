"""Methods compared over several tasks, by their normalised scores."""

from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd

from purejaxppo.analysis import aggregates, stratified
from purejaxppo.analysis.baselines import Baselines
from purejaxppo.analysis.groups import Group
from purejaxppo.analysis.methods import Methods
from purejaxppo.analysis.statistics import Estimate, estimate
from purejaxppo.analysis.wording import counted
from purejaxppo.config import UsageError

MOST_DRAWN = 8  # as many as there are colours to tell apart
_THRESHOLDS = 101


class Benchmark:
    """`scores` has a row for each task, method and seed."""

    def __init__(self, found: Methods, baselines: Baselines | None = None) -> None:
        self.by, self.tasks, self.notes = found.by, [*found.groups], [*found.notes]
        self.notes.append(
            "On each task, 0 and 1 are the worst and the best score of these members."
            if baselines is None
            else "On each task, 0 and 1 are the baselines' low and high scores."
        )
        self.intervals = found.intervals
        members = pd.concat(self._normalised(*item, baselines) for item in found.groups.items())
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
        if diverged := int(members.diverged.sum()):
            self.notes.append(
                f"For {counted(diverged, 'diverged member')}, the task's worst score counts, "
                "and at most 0."
            )
        if members.is_pbt.any():
            self.notes.append("A population counts as one seed, by its mean.")
        if not all(map(self._has_seeds, self.methods)):
            self.notes.append("With one seed on a task, a method gets no interval and no verdict.")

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
    def by_task(self) -> pd.DataFrame:
        rows, parts = [], self.scores.groupby(["task", "method"])
        for task, method in ((t, m) for t in self.tasks for m in self.methods):
            own = parts.get_group((task, method))
            found = estimate(own[["score", "normalised"]].to_numpy(), "mean", self.intervals)
            score, normalised = (Estimate(*x) for x in np.transpose(found))
            low, high = self._references.loc[task]
            rows.append(
                {"task": task, "method": method, "seeds": len(own)}
                | _columns("score", score) | _columns("normalised", normalised)
                | {"score_of_0": low, "score_of_1": high}
            )  # fmt: skip
        return pd.DataFrame(rows)

    def _has_seeds(self, method: str) -> bool:
        return min(map(len, self._by_method[method])) > 1

    def _normalised(
        self, task: str, groups: dict[str, Group], baselines: Baselines | None
    ) -> pd.DataFrame:
        members = pd.concat([_members(*item) for item in groups.items()], ignore_index=True)
        first = next(iter(groups.values()))
        env, sign = first.comparison.env, first.choices[0].scoring.sign
        scores = members.score.mask(members.diverged)
        low, high = (scores.min(), scores.max())[::sign]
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


def _members(method: str, group: Group) -> pd.DataFrame:
    table = pd.DataFrame({name: group.column(name) for name in ("seed", "sample", "diverged")})
    table = table.assign(method=method, score=group.member_scores, is_pbt=group.is_pbt)
    return table[group.is_counted | table.diverged]


def _columns(name: str, found: Estimate) -> dict[str, np.ndarray]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), found, strict=True))
