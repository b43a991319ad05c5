"""One environment's scores as one table, with a row for each method, task, seed and step."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from purejaxppo.analysis import curves as lines
from purejaxppo.analysis import outside, scores
from purejaxppo.analysis.scores import Scoring
from purejaxppo.analysis.statistics import STUDENT
from purejaxppo.analysis.tables import RunTables
from purejaxppo.analysis.wording import ABSENT, as_text, listed
from purejaxppo.config import ADJUSTABLE, OPTION_FIELDS, SETTINGS, settings
from purejaxppo.experiment.files import storable

NOTHING, RUN, FOLDER = "nothing", "run", "folder"
ALGORITHM, TOTAL_STEPS = "algorithm", "total_steps"
_NOT_COMPARED = {"planned_steps", "seed", "seeds", "sweep", "samples", "sample_seed", "algorithms"}
_NOT_COMPARED |= {"eval_every", "eval_episodes", "rank_by", *ADJUSTABLE}
_STORED_DEFAULTS = settings.plain(
    storable({name: x.default for name, x in (SETTINGS | OPTION_FIELDS).items()})
)

Level = tuple[tuple[str, str], ...]  # settings' names, with their values as text
_Item = TypeVar("_Item")


class Row(NamedTuple):
    """One member's score at one step. It depends on no other run."""

    run: RunTables
    position: int  # of the member, in the comparison's `members`
    seed: int | str
    sample: int  # members with an equal one aren't independent, and count as one seed
    texts: Mapping[str, str]  # its run, its folder and its settings
    steps: int | None  # None if an outside table doesn't say
    is_finished: bool
    scoring: Scoring
    score: float
    diverged: bool
    remark: str  # what a reader should know about this score

    def text(self, name: str) -> str:
        return self.texts.get(name, ABSENT)

    def level(self, names: Iterable[str]) -> Level:
        return tuple((name, self.text(name)) for name in names)


class EnvComparison:
    """The runs and the outside scores of one environment.

    Attributes:
        members: A row for each member of each run, and for each outside seed.
        values: Each member's settings.
        varied: The settings that the user varied, and not those that follow from the algorithm.
        rows: The scores. A member of ours has one, and an outside curve one at each step where
            a run or another curve ends.
    """

    def __init__(
        self,
        runs: Sequence[RunTables],
        rank_by: str | None = None,
        intervals: str = STUDENT,
        names: Mapping[str, str] | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self.runs, self.env, self.intervals, self.names = runs, runs[0].env, intervals, names or {}
        self.notes = list(dict.fromkeys([x for run in runs for x in run.identity.notes]))
        self.notes += notes
        parts = [run.summary[["member", "seed", "diverged"]].assign(run=run.name) for run in runs]
        self.members = pd.concat(parts, ignore_index=True)
        self.values = pd.concat([_settings_of(run) for run in runs], ignore_index=True)

        all_texts = _as_texts(self.values)
        starts = np.cumsum([0] + [len(run.summary) for run in runs]).tolist()
        self.starts = dict(zip(runs, starts, strict=False))  # of each run's members
        self.rows: list[Row] = []
        for run in runs:
            if not run.is_outside:
                self.rows += _own_rows(run, self.starts[run], all_texts, rank_by)
        self.varied = varied_settings(self.rows)
        self.rows += self._outside_rows(rank_by)

    def curves(self, metrics: Sequence[str], points: int) -> list[lines.Curves]:
        """Each member's."""
        found = []
        for run in self.runs:
            for row, each in enumerate(lines.member_curves(run, metrics, points)):
                found.append(lines.with_total(each, run.agents_of(row)))
        return found

    def metrics(self) -> list[str]:
        """All that can be drawn."""
        logged = (metric for run in self.runs for metric, _ in run.columns)
        axes = ("member", "seed", "step", "seconds")
        return [*dict.fromkeys(name for name in logged if name not in axes), lines.SPEED]

    def _outside_rows(self, rank_by: str | None) -> list[Row]:
        theirs = [run for run in self.runs if run.is_outside]
        ends = {row.steps for row in self.rows if row.is_finished}
        ends |= {outside.last_step(run) for run in theirs}
        scoring, rows = scores.asked_scoring(rank_by), []
        for run in theirs:
            self.notes += outside.short_seeds(run)
            for step in [None] if run.metrics.empty else sorted(x for x in ends if x is not None):
                found, remark = outside.read_at(run, step)
                for i, seed in enumerate(run.summary.seed):
                    row = Row(
                        run=run,
                        position=self.starts[run] + i,
                        seed=seed,
                        sample=i,
                        texts={RUN: run.name},
                        steps=step,
                        is_finished=True,
                        scoring=scoring,
                        score=found[i],
                        diverged=False,
                        remark=remark,
                    )
                    rows.append(row)
        return rows


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    found: dict[Hashable, list[_Item]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return list(found.values())


def differing(rows: Sequence[Row], names: Iterable[str]) -> list[str]:
    return [name for name in names if len({row.text(name) for row in rows}) > 1]


def varied_settings(rows: Sequence[Row]) -> list[str]:
    """Each algorithm has settings and defaults of its own, which the user didn't vary."""
    one_of_each = list({id(row.texts): row for row in rows}.values())
    names = [name for name in (rows[0].texts if rows else ()) if name not in (RUN, FOLDER)]
    found = set(differing(one_of_each, [ALGORITHM, *filter(defines_task, names)]))
    for own in grouped(one_of_each, lambda row: row.text(ALGORITHM)):
        found.update(differing(own, names))
    return [name for name in names if name in found]


def defines_task(setting: str) -> bool:
    prefixes = "env_options", "env_params", "eval_env", "eval_max_steps"
    return setting.startswith(prefixes) or setting == "opponent"  # whom evaluation plays against


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _as_texts(values: pd.DataFrame) -> list[dict[str, str]]:
    """Each row by its columns' names. Most cells hold the very object of the cell above."""
    rows: list[dict[str, str]] = [{} for _ in range(len(values))]
    for name, column in values.items():
        above, text = None, ABSENT
        for row, value in zip(rows, column.tolist(), strict=True):
            if value is not above:
                above, text = value, as_text(value)
            row[name] = text
    return rows


def _settings_of(run: RunTables) -> pd.DataFrame:
    if run.is_outside:
        return pd.DataFrame(index=run.summary.index)
    # A run from before a setting existed behaved as its default does.
    known = _STORED_DEFAULTS | dict(run.settings)
    shared = settings.dotted({k: v for k, v in known.items() if k not in _NOT_COMPARED})
    fixed = {}
    for name in set(run.algorithms):
        own = known.get("algorithms", {}).get(re.sub(r"\W", "_", name), {})
        values = (shared | settings.dotted(own)).items()
        fixed[name] = {key: str(x) if isinstance(x, list) else x for key, x in values}
    table = pd.DataFrame([fixed[name] for name in run.algorithms], dtype=object)
    for name in run.swept:
        table[name] = "PBT" if run.is_pbt else run.summary[name].astype(object)
    table[ALGORITHM] = run.algorithms
    for name, labels in run.identity.labels.items():
        before = table.get(name, [None] * len(table))
        table[name] = [
            labels.get(x, old) for x, old in zip(run.summary.member, before, strict=True)
        ]
    return table


class _Reading(NamedTuple):
    """How the seeds of one choice of settings are scored: all at one step, and in one way."""

    indices: list[int]  # in the run's summary
    texts: Mapping[str, str]
    logged: int  # the last step that all have logged
    steps: int  # for a finished run, its total_steps
    is_finished: bool
    is_final: bool
    remark: str


def _own_rows(
    run: RunTables, start: int, texts: Sequence[dict[str, str]], rank_by: str | None
) -> Iterator[Row]:
    scoring = scores.scoring_of(run, rank_by)
    final = scores.final_scores(run, scoring.metric)
    readings = list(_readings(run, texts[start : start + len(run.summary)], final, scoring))
    in_training = final
    if not all(each.is_final for each in readings):
        limits = np.zeros(len(final))
        for each in readings:
            limits[each.indices] = each.logged
        in_training = scores.training_scores(run, scoring.metric, limits)

    seeds, diverged = run.summary.seed.tolist(), run.summary.diverged.tolist()
    for each in readings:
        kind = replace(scoring, is_final=each.is_final)
        for i in each.indices:
            yield Row(
                run=run,
                position=start + i,
                seed=seeds[i],
                sample=min(seeds) if run.is_pbt else seeds[i],  # a population's members mix
                texts=each.texts,
                steps=each.steps,
                is_finished=each.is_finished,
                scoring=kind,
                score=final[i] if each.is_final else in_training[i],
                diverged=diverged[i],
                remark=each.remark,
            )


def _readings(
    run: RunTables, texts: Sequence[dict[str, str]], final: np.ndarray, scoring: Scoring
) -> Iterator[_Reading]:
    steps = run.metrics.groupby("member").step.agg(["min", "max"])
    rollout, reached = steps.reindex(run.summary.member).fillna(0).astype(int).to_numpy().T
    diverged, seeds = run.summary.diverged.to_numpy(bool), run.summary.seed.to_numpy()
    is_evaluated = run.option("eval_episodes") != 0 and scoring.metric.startswith("eval_")

    for own in grouped(range(len(texts)), lambda i: tuple(texts[i][name] for name in run.grid)):
        sound = [i for i in own if not diverged[i]]
        logged = int(reached[sound].min() if sound else reached[own].max())
        planned = int(texts[own[0]][TOTAL_STEPS])
        is_finished = bool(planned - logged < max(rollout[own].max(), 1))
        is_final = not np.isnan(final[sound]).any() if sound else is_finished and is_evaluated
        remark = ""
        if sound and logged < reached[sound].max():
            behind = listed(f"seed {seeds[i]}" for i in sound if reached[i] == logged)
            remark = f"“{run.name}” is read at {logged:,} steps, the last of its {behind}."
        elif is_finished and logged < 0.98 * planned:
            remark = f"“{run.name}” ended with its last whole rollout, at {logged:,} steps."
        own_texts = texts[own[0]] | {RUN: run.name, FOLDER: run.folder}
        steps = planned if is_finished else logged
        yield _Reading(own, own_texts, logged, steps, is_finished, is_final, remark)
