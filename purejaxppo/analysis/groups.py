"""Rows that count as the seeds of one method: their score, and their curve.

A method is one of the things compared, such as an algorithm or a value of `lr`. A row is one
member's score. A leaderboard ranks the groups whose scores can be compared with each other.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from purejaxppo.analysis.comparison import FOLDER, RUN, Level, Row
from purejaxppo.analysis.curves import Curves, by_seed, mean_by
from purejaxppo.analysis.statistics import Estimate, estimate
from purejaxppo.analysis.tables import RunTables, Series
from purejaxppo.analysis.wording import clean_name, unique


class Band(NamedTuple):
    """A group's curve with its confidence interval. All arrays have shape [points]."""

    steps: np.ndarray
    seconds: np.ndarray
    estimate: Estimate


@dataclass(frozen=True, eq=False)
class Group:
    """The seeds of one method on one leaderboard."""

    rows: Sequence[Row]
    level: Level  # The settings that tell it from the other groups.
    label: str
    key: str  # Unlike the label, it stays the same when other runs come and go.
    intervals: str  # The kind of confidence interval.

    @property
    def run(self) -> RunTables:
        """The first of its runs."""
        return self.rows[0].run

    @cached_property
    def runs(self) -> list[str]:
        """The names of all its runs."""
        return unique(row.run.name for row in self.rows)

    @cached_property
    def members(self) -> tuple[int, ...]:
        """Its members' rows in the comparison's `members`."""
        return tuple(row.position for row in self.rows)

    @cached_property
    def seeds(self) -> int:
        """How many independent seeds it has."""
        return len({row.sample for row in self.rows})

    @cached_property
    def diverged(self) -> int:
        """How many of its members diverged."""
        return sum(row.diverged for row in self.rows)

    @cached_property
    def scores(self) -> np.ndarray:
        """Each seed's score: [seeds].

        It is empty if any seed has no score, since the others alone would favour the method.
        """
        values = np.array([row.score for row in self.rows])
        if self.diverged or np.isnan(values).any():
            return np.zeros(0)
        samples = [row.sample for row in self.rows]
        return mean_by(values[:, None], samples)[:, 0]

    def score(self, statistic: str) -> list[float]:
        """The `statistic` ("mean" or "iqm") of the scores, and the two ends of its interval."""
        value, low, high = estimate(self.scores[:, None], statistic, self.intervals)
        return [float(value[0]), float(low[0]), float(high[0])]

    def band(
        self, curves: Sequence[Curves], series: Series, statistic: str, intervals: bool = True
    ) -> Band | None:
        """The group's curve, or None if none of its members has logged it.

        Diverged members are left out. If all diverged, they are drawn without an interval.

        Args:
            curves: The curves of all the comparison's members.
            series: Which curve to take.
            statistic: How seeds are combined: "mean" or "iqm".
            intervals: Whether to compute the interval.
        """
        logged = [row for row in self.rows if series in curves[row.position].values]
        if not logged:
            return None
        healthy = [row for row in logged if not row.diverged]
        rows = healthy or logged
        member_curves = [curves[row.position] for row in rows]
        samples = [row.sample for row in rows]
        steps, seconds, values = by_seed(member_curves, samples, series)
        kind_of_interval = self.intervals if intervals and healthy else None
        return Band(steps, seconds, estimate(values, statistic, kind_of_interval))


def describe(level: Level, names: Mapping[str, str] | None = None) -> str:
    """A group's label from the settings that define it, such as "sweep, lr = 0.001".

    Args:
        level: The settings to name, with their values.
        names: The user's other names. Each may replace the whole label, one part such as
            "lr = 0.001", or the part that has a value such as "0.001".
    """
    names = names or {}
    parts = []
    renamed_parts = []
    for setting, text in level:
        part = text if setting in (RUN, FOLDER) else f"{setting} = {text}"
        parts.append(part)
        if clean_name(part) in names:
            renamed_parts.append(names[clean_name(part)])
        else:
            renamed_parts.append(names.get(clean_name(text), part))

    whole_label = clean_name(", ".join(parts))
    if whole_label in names:
        return names[whole_label]
    return ", ".join(unique(renamed_parts))
