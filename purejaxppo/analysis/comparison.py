"""The members of one environment side by side: how they differ, group and score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from purejaxppo.analysis import curves as lines
from purejaxppo.analysis.scores import choose_scoring
from purejaxppo.analysis.statistics import Estimate, estimate
from purejaxppo.analysis.tables import RunTables, Series
from purejaxppo.config import ADJUSTABLE, OPTION_FIELDS, SETTINGS, settings
from purejaxppo.experiment.files import storable

EVERYTHING, NOTHING, RUN, FOLDER = "all settings", "nothing", "run", "folder"
_NOT_COMPARED = (
    "seed", "seeds", "sweep", "samples", "sample_seed", "eval_every", "rank_by", *ADJUSTABLE,
)  # fmt: skip
_STORED_DEFAULTS = settings.plain(
    storable({name: x.default for name, x in (SETTINGS | OPTION_FIELDS).items()})
)
_MOST_LEVELS, _RANGES = 12, 5
_MOST_NAMED = 4


class Band(NamedTuple):
    steps: np.ndarray
    seconds: np.ndarray
    estimate: Estimate


@dataclass(frozen=True, eq=False)
class Group:
    """Statistics are over `counted`: the members that have a score and didn't diverge."""

    key: str  # unlike the label, the same whichever other runs are compared
    label: str
    members: tuple[int, ...]
    counted: tuple[int, ...]
    diverged: int
    is_pbt: bool
    scores: np.ndarray  # one for each seed

    def score(self, statistic: str) -> list[float]:
        found = estimate(self.scores[:, None], statistic, intervals=not self.is_pbt)
        return [float(x[0]) for x in found]


class EnvComparison:
    """`members` and the tables of settings have a row for each member of each run.

    Groups name those rows. `settings` has the columns of `all_settings` in which members differ.
    """

    def __init__(self, runs: Sequence[RunTables], rank_by: str | None = None) -> None:
        self.runs, self.env, self.scoring = runs, runs[0].env, choose_scoring(runs, rank_by)
        self.members = pd.concat(map(self._member_rows, range(len(runs))), ignore_index=True)
        self.all_settings = pd.concat(map(_settings_rows, runs), ignore_index=True)
        self.settings = self.all_settings.loc[:, self.all_settings.map(as_text).nunique() > 1]
        self.levels = {name: _levels(values) for name, values in self.settings.items()}
        self._columns = {name: values.to_numpy() for name, values in self.members.items()}

    def groupings(self) -> list[str]:
        is_filed = 1 < self.members.folder.nunique() < len(self.runs)
        names = [RUN] * (len(self.runs) > 1) + [FOLDER] * is_filed + list(self.levels)
        return [EVERYTHING, *names, NOTHING] if names else [EVERYTHING]

    def values(self, name: str) -> pd.Series:
        """Each member's run, folder, or value of a setting."""
        if name in (RUN, FOLDER):
            return self.members["run_name" if name == RUN else name]
        return self.all_settings.get(name, pd.Series(np.nan, self.members.index))

    def groups(self, *by: str) -> list[Group]:
        """The members that agree in each of `by`, in the order of their first."""
        if by == (EVERYTHING,):
            keys, labels = self._columns["key"], self._columns["label"]
        elif by == (NOTHING,):
            keys = labels = np.full(len(self.members), "all members")
        else:
            keys = labels = np.array(describe({name: self.level(name) for name in by}), object)
        parts = sorted(self.members.groupby(keys).indices.values(), key=lambda rows: rows[0])
        return [self._group(str(keys[rows[0]]), str(labels[rows[0]]), rows) for rows in parts]

    def level(self, name: str) -> pd.Series:
        return self.levels[name] if name in self.levels else self.values(name).map(as_text)

    def band(
        self, group: Group, curves: Sequence[lines.Curves], series: Series,
        statistic: str, intervals: bool = True,
    ) -> Band | None:  # fmt: skip
        """A diverged member counts only in a group that has no other, which gets no interval."""
        rows = [row for row in group.members if series in curves[row].values]
        finite = [row for row in rows if not self._columns["diverged"][row]]
        rows, intervals = finite or rows, intervals and bool(finite) and not group.is_pbt
        if not rows:
            return None
        seeds = self._columns["seed"][rows].tolist()
        steps, seconds, values = lines.by_seed([curves[row] for row in rows], seeds, series)
        return Band(steps, seconds, estimate(values, statistic, intervals))

    def curves(self, metrics: Sequence[str], points: int) -> list[lines.Curves]:
        return [
            lines.with_total(each, run.agents_of(row))
            for run in self.runs
            for row, each in enumerate(lines.member_curves(run, metrics, points))
        ]

    def metrics(self) -> list[str]:
        """All that can be drawn."""
        logged = (metric for run in self.runs for metric, _ in run.columns)
        axes = ("member", "seed", "step", "seconds")
        return [*dict.fromkeys(name for name in logged if name not in axes), lines.SPEED]

    def _group(self, key: str, label: str, rows: np.ndarray) -> Group:
        score, diverged, is_pbt, seed = (
            self._columns[name][rows] for name in ("score", "diverged", "is_pbt", "seed")
        )
        kept = ~np.isnan(score) & ~diverged
        scores = lines.mean_by(score[kept, None], seed[kept].tolist())[:, 0]
        members, counted = (tuple(each.tolist()) for each in (rows, rows[kept]))
        return Group(key, label, members, counted, int(diverged.sum()), bool(is_pbt.any()), scores)

    def _member_rows(self, index: int) -> pd.DataFrame:
        run = self.runs[index]
        swept = {name: run.summary[name].map(as_text) for name in run.swept if not run.is_pbt}
        choices = describe(swept) or [""] * len(run.summary)
        keys = [f"{run.name}, {choice}" if choice else run.name for choice in choices]
        return run.summary[["member", "seed", "diverged"]].assign(
            run=index,
            run_name=run.name,
            folder=run.folder,
            key=keys,
            label=choices if swept and len(self.runs) == 1 else keys,
            is_pbt=run.is_pbt,
            score=self.scoring.of(run),
        )


def describe(texts: dict[str, pd.Series]) -> list[str]:
    """For each member, such as "lr = 0.001, clip = 0.2"."""
    return [
        ", ".join(x if name in (RUN, FOLDER) else f"{name} = {x}" for name, x in row.items())
        for row in pd.DataFrame(texts).to_dict("records")
    ]


def describe_scores(environments: Sequence[EnvComparison]) -> list[str]:
    """What a score is, and where that differs, in which environments."""
    kinds = dict[str, list[str]]()
    for each in environments:
        kinds.setdefault(each.scoring.sentence, []).append(each.env)
    return [x if len(kinds) == 1 else f"{listed(envs)}: {x}" for x, envs in kinds.items()]


def listed(names: Sequence[str]) -> str:
    """Such as "a, b, c, d and 3 more"."""
    more = len(names) - _MOST_NAMED
    *others, last = [*names[:_MOST_NAMED], *[f"{more} more"] * (more > 0)]
    return f"{', '.join(others)} and {last}" if others else last


def as_text(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float):
        is_whole = value.is_integer() and abs(value) < 1e15
        return "–" if np.isnan(value) else str(int(value)) if is_whole else f"{value:.5g}"
    return str(value)


def as_numbers(values: pd.Series) -> pd.Series | None:
    """A setting's values, if all are finite numbers."""
    return values.astype(float) if values.map(_is_number).all() else None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _settings_rows(run: RunTables) -> pd.DataFrame:
    # A run from before a setting existed behaved as its default does.
    known = _STORED_DEFAULTS | dict(run.settings)
    fixed = settings.dotted({k: v for k, v in known.items() if k not in _NOT_COMPARED})
    columns = {name: str(x) if isinstance(x, list) else x for name, x in fixed.items()}
    columns |= {name: "PBT" if run.is_pbt else run.summary[name].tolist() for name in run.swept}
    return pd.DataFrame(columns, index=run.summary.index, dtype=object)


def _levels(values: pd.Series) -> pd.Series:
    """Each member's value as an ordered category. Many numbers are pooled into a few ranges."""
    texts, numbers = values.map(as_text), values[values.map(_is_number)].astype(float)
    if numbers.nunique() > _MOST_LEVELS:
        parts = numbers.groupby(pd.qcut(numbers, _RANGES, labels=False, duplicates="drop"))
        low, high = (parts.transform(end).map(as_text) for end in ("min", "max"))
        texts[numbers.index] = low + " to " + high
    order = pd.concat([texts[numbers.sort_values().index], texts])
    return texts.astype(pd.CategoricalDtype(order.unique(), ordered=True))
