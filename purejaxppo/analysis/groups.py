"""Members that count as seeds of one method: their score, and their curve."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from purejaxppo.analysis import curves as lines
from purejaxppo.analysis import matching
from purejaxppo.analysis.comparison import FOLDER, RUN, SAME_STEPS, Choice, EnvComparison
from purejaxppo.analysis.matching import Level
from purejaxppo.analysis.statistics import Estimate, estimate
from purejaxppo.analysis.tables import Series


class Band(NamedTuple):
    steps: np.ndarray
    seconds: np.ndarray
    estimate: Estimate


@dataclass(frozen=True, eq=False)
class Group:
    comparison: EnvComparison
    level: Level
    label: str
    choices: Sequence[Choice]
    members: tuple[int, ...]
    member_scores: np.ndarray

    @property
    def key(self) -> str:
        """Unlike the label, it is the same whichever other runs there are."""
        first = self.choices[0]
        return describe((*matching.level(first, [RUN, *first.swept]), *self.level))

    @property
    def is_pbt(self) -> bool:
        return self.choices[0].run.is_pbt

    @property
    def is_outside(self) -> bool:
        return self.choices[0].run.is_outside

    @cached_property
    def diverged(self) -> int:
        return int(self.column("diverged").sum())

    @cached_property
    def is_counted(self) -> np.ndarray:
        """Statistics are over the members that have a score and didn't diverge."""
        return ~np.isnan(self.member_scores) & ~self.column("diverged")

    @cached_property
    def scores(self) -> np.ndarray:
        """One for each seed."""
        samples = self.column("sample")[self.is_counted].tolist()
        return lines.mean_by(self.member_scores[self.is_counted, None], samples)[:, 0]

    def column(self, name: str) -> np.ndarray:
        return self.comparison.columns[name][list(self.members)]

    def score(self, statistic: str) -> list[float]:
        found = estimate(self.scores[:, None], statistic, self.comparison.intervals)
        return [float(x[0]) for x in found]

    def band(
        self, curves: Sequence[lines.Curves], series: Series, statistic: str, intervals: bool = True
    ) -> Band | None:
        """A diverged member counts only in a group that has no other, which gets no interval."""
        columns = self.comparison.columns
        rows = [row for row in self.members if series in curves[row].values]
        sound = [row for row in rows if not columns["diverged"][row]]
        if not (rows := sound or rows):
            return None
        samples = columns["sample"][rows].tolist()
        steps, seconds, values = lines.by_seed([curves[row] for row in rows], samples, series)
        kind = self.comparison.intervals if intervals and sound else None
        return Band(steps, seconds, estimate(values, statistic, kind))

    def read_at(self, steps: int, length: int) -> "Group | None":
        """Outside scores at the end of a run of ours, unless a seed's curve has no point there."""
        run, scores = self.choices[0].run, self.member_scores.copy()
        for member, own in run.metrics.groupby("member"):
            first, last = own.step.iloc[[0, -1]]
            if last < SAME_STEPS * steps or SAME_STEPS * first > length:
                return None
            if SAME_STEPS * last > length:
                scores[member] = np.interp(length, own.step, own.iloc[:, -1])
        return replace(self, member_scores=scores)


def make_group(
    comparison: EnvComparison,
    level: Level,
    choices: Sequence[Choice],
    rows: Sequence[int] | None = None,
    label: str = "",
) -> Group:
    rows = sorted([row for each in choices for row in each.rows] if rows is None else rows)
    label = label or describe(level) or "all members"
    return Group(comparison, level, label, choices, tuple(rows), comparison.columns["score"][rows])


def describe(level: Level) -> str:
    """Such as "sweep, lr = 0.001, gamma = 0.9"."""
    parts = (text if name in (RUN, FOLDER) else f"{name} = {text}" for name, text in level)
    return ", ".join(dict.fromkeys(parts))
