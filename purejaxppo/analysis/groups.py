"""Rows that count as the seeds of one method: their score, and their curve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from purejaxppo.analysis import curves as lines
from purejaxppo.analysis.comparison import FOLDER, RUN, Level, Row
from purejaxppo.analysis.statistics import Estimate, estimate
from purejaxppo.analysis.tables import RunTables, Series
from purejaxppo.analysis.wording import clean_name


class Band(NamedTuple):
    steps: np.ndarray
    seconds: np.ndarray
    estimate: Estimate


@dataclass(frozen=True, eq=False)
class Group:
    rows: Sequence[Row]
    level: Level  # what tells it from the others
    label: str
    key: str  # unlike the label, it stays the same when other runs come and go
    intervals: str

    @property
    def run(self) -> RunTables:
        """The first of its runs."""
        return self.rows[0].run

    @cached_property
    def runs(self) -> list[str]:
        return list(dict.fromkeys(row.run.name for row in self.rows))

    @cached_property
    def members(self) -> tuple[int, ...]:
        return tuple(row.position for row in self.rows)

    @cached_property
    def seeds(self) -> int:
        return len({row.sample for row in self.rows})

    @cached_property
    def diverged(self) -> int:
        return sum(row.diverged for row in self.rows)

    @cached_property
    def scores(self) -> np.ndarray:
        """One for each seed, or none if any lacks one: the rest would flatter the method."""
        values = np.array([row.score for row in self.rows])
        if self.diverged or np.isnan(values).any():
            return np.zeros(0)
        return lines.mean_by(values[:, None], [row.sample for row in self.rows])[:, 0]

    def score(self, statistic: str) -> list[float]:
        """The value, and the ends of its interval."""
        return [float(x[0]) for x in estimate(self.scores[:, None], statistic, self.intervals)]

    def band(
        self, curves: Sequence[lines.Curves], series: Series, statistic: str, intervals: bool = True
    ) -> Band | None:
        """A diverged member counts only in a group that has no other, which gets no interval."""
        logged = [row for row in self.rows if series in curves[row.position].values]
        sound = [row for row in logged if not row.diverged]
        rows = sound or logged
        if not rows:
            return None
        own = [curves[row.position] for row in rows]
        steps, seconds, values = lines.by_seed(own, [row.sample for row in rows], series)
        kind = self.intervals if intervals and sound else None
        return Band(steps, seconds, estimate(values, statistic, kind))


def describe(level: Level, names: Mapping[str, str] | None = None) -> str:
    """Such as "sweep, lr = 0.001". `names` may rename it all, one part, or one part's value."""
    names, parts, renamed = names or {}, [], []
    for setting, text in level:
        part = text if setting in (RUN, FOLDER) else f"{setting} = {text}"
        parts.append(part)
        renamed.append(names.get(clean_name(part), names.get(clean_name(text), part)))
    return names.get(clean_name(", ".join(parts)), ", ".join(dict.fromkeys(renamed)))
