"""The members of one environment side by side: their settings, their steps and their scores."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from purejaxppo.analysis import curves as lines
from purejaxppo.analysis.scores import Scoring, asked_scoring, score_members
from purejaxppo.analysis.statistics import STUDENT
from purejaxppo.analysis.tables import RunTables
from purejaxppo.analysis.wording import ABSENT, as_text
from purejaxppo.config import ADJUSTABLE, OPTION_FIELDS, SETTINGS, settings
from purejaxppo.experiment.files import storable

EVERYTHING, NOTHING, RUN, FOLDER = "all settings", "nothing", "run", "folder"
ALGORITHM, TOTAL_STEPS = "algorithm", "total_steps"
SAME_STEPS = 0.98  # a run with this share of another's steps counts as equally long
_NOT_COMPARED = (
    "seed", "seeds", "sweep", "samples", "sample_seed", "eval_every", "eval_episodes", "rank_by",
    "algorithms", *ADJUSTABLE,
)  # fmt: skip
_STORED_DEFAULTS = settings.plain(
    storable({name: x.default for name, x in (SETTINGS | OPTION_FIELDS).items()})
)


@dataclass(frozen=True, eq=False)
class Choice:
    """The members of one run that differ in nothing but the seed, or a whole population."""

    run: RunTables
    rows: list[int]
    texts: dict[str, str]  # its run, its folder and its settings
    swept: list[str]
    scoring: Scoring
    steps: int
    length: int  # once it has finished, its steps before they were rounded to whole rollouts
    is_finished: bool

    def text(self, name: str) -> str:
        return self.texts.get(name, ABSENT)


class EnvComparison:
    """`members` and the tables of settings have a row for each member of each run.

    `settings` has the columns of `all_settings` in which the members of our own runs differ.
    """

    def __init__(
        self,
        runs: Sequence[RunTables],
        rank_by: str | None = None,
        intervals: str = STUDENT,
        notes: Sequence[str] = (),
    ) -> None:
        self.runs, self.env, self.intervals, self.notes = runs, runs[0].env, intervals, notes
        self.asked = asked_scoring(rank_by)
        parts = [_member_rows(run, index, rank_by) for index, run in enumerate(runs)]
        self.members = pd.concat(parts, ignore_index=True)
        self.all_settings = pd.concat(map(_settings_rows, runs), ignore_index=True)
        texts = self.all_settings.map(as_text)
        self.settings = self.all_settings.loc[:, texts[~self.members.is_outside].nunique() > 1]
        self.columns = {name: x.to_numpy(copy=True) for name, x in self.members.items()}
        self._texts = texts.to_dict("records")
        choices = [*map(self._choice, self._rows_of_choices())]
        self.choices = [each for each in choices if not each.run.is_outside]
        self.outside = [each for each in choices if each.run.is_outside]
        self.lengths = _equal_lengths(self.choices)

    def groupings(self) -> list[str]:
        own = {choice.run for choice in self.choices}
        is_filed = 1 < len({run.folder for run in own}) < len(own)
        names = [RUN] * (len(own) > 1) + [FOLDER] * is_filed + [*self.settings]
        return [EVERYTHING, *names, *[NOTHING] * (len(own) > 1)]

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

    def _rows_of_choices(self) -> Iterable[list[int]]:
        found: dict[object, list[int]] = {}
        for row, index in enumerate(self.columns["run"]):
            swept = [self._texts[row][name] for name in self.runs[index].swept]
            found.setdefault((index, *swept), []).append(row)
        return found.values()

    def _choice(self, rows: list[int]) -> Choice:
        """Where its seeds train in turn, those that lag behind the others get no score yet."""
        columns, run = self.columns, self.runs[self.columns["run"][rows[0]]]

        def progress(row: int) -> tuple[bool, int]:
            return columns["scoring"][row].is_final, columns["steps"][row]

        sound = [row for row in rows if not columns["diverged"][row]]
        first = (min if run.is_outside else max)(sound or rows, key=progress)
        lagging = [row for row in rows if progress(row) != progress(first) and not run.is_outside]
        columns["score"][lagging] = np.nan
        scoring, steps = columns["scoring"][first], int(columns["steps"][first])
        planned = self.all_settings[TOTAL_STEPS].iat[first] if not run.is_outside else steps
        is_finished = bool(0 <= planned - steps < max(columns["rollout"][first], 1))
        texts = self._texts[first] | {RUN: run.name, FOLDER: run.folder}
        swept = [] if run.is_pbt else run.swept
        length = int(planned) if is_finished else steps
        return Choice(run, rows, texts, swept, scoring, steps, length, is_finished)


def defines_task(setting: str) -> bool:
    prefixes = "env_options", "env_params", "eval_env", "eval_max_steps"
    return setting == "env" or setting.startswith(prefixes)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _member_rows(run: RunTables, index: int, rank_by: str | None) -> pd.DataFrame:
    scorings, scores = score_members(run, rank_by)
    by_member = run.metrics.groupby("member").step
    logged = by_member.agg(["min", "max"]).reindex(run.summary.member).fillna(0).astype(int)
    seeds = run.summary.member if run.is_outside else run.summary.seed
    return run.summary[["member", "seed", "diverged"]].assign(
        run=index,
        run_name=run.name,
        is_outside=run.is_outside,
        # A population's members copy each other, so together they are one sample.
        sample=seeds.min() if run.is_pbt else seeds,
        rollout=logged["min"].to_numpy(),
        steps=logged["max"].to_numpy(),
        scoring=scorings,
        score=scores,
    )


def _settings_rows(run: RunTables) -> pd.DataFrame:
    if run.is_outside:
        return pd.DataFrame(index=run.summary.index)
    # A run from before a setting existed behaved as its default does.
    known = _STORED_DEFAULTS | dict(run.settings)
    shared = settings.dotted({k: v for k, v in known.items() if k not in _NOT_COMPARED})
    fixed = {}
    for name in {*run.algorithms}:
        own = known.get("algorithms", {}).get(re.sub(r"\W", "_", name), {})
        values = (shared | settings.dotted(own)).items()
        fixed[name] = {key: str(x) if isinstance(x, list) else x for key, x in values}
    table = pd.DataFrame([fixed[name] for name in run.algorithms], dtype=object)
    swept = {name: "PBT" if run.is_pbt else run.summary[name].astype(object) for name in run.swept}
    return table.assign(**swept | {ALGORITHM: run.algorithms})


def _equal_lengths(choices: Sequence[Choice]) -> dict[Choice, int]:
    """A number for each choice, which is the same for those that have trained equally long."""
    distinct = sorted({(each.steps, each.length) for each in choices})
    steps, lengths = np.reshape(distinct, (-1, 2, 1)).swapaxes(0, 1)
    is_close = np.minimum(steps, steps.T) >= SAME_STEPS * np.maximum(steps, steps.T)
    _, numbers = connected_components(is_close | (lengths == lengths.T))
    return {each: numbers[distinct.index((each.steps, each.length))] for each in choices}
