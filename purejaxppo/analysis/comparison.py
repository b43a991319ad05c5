"""One environment's scores as one table, with a row for each method, task, seed and step.

A method is one of the things compared, such as an algorithm or a value of `lr`. A task is the
environment with its options. An outside run is a user's table of scores from another library or a
paper. A choice is one combination of a run's swept values, which all its seeds share.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from purejaxppo.analysis import outside, scores
from purejaxppo.analysis.curves import SPEED, Curves, member_curves, with_total
from purejaxppo.analysis.scores import Scoring
from purejaxppo.analysis.statistics import STUDENT
from purejaxppo.analysis.tables import RunTables
from purejaxppo.analysis.wording import ABSENT, as_text, listed, unique
from purejaxppo.config import ADJUSTABLE, OPTION_FIELDS, SETTINGS, settings
from purejaxppo.experiment.files import storable

# The argument `by` of `pj.compare` names settings, or one of these three.
NOTHING = "nothing"
RUN = "run"
FOLDER = "folder"

ALGORITHM = "algorithm"
TOTAL_STEPS = "total_steps"

# A difference in one of these doesn't make another method.
_NOT_COMPARED = {
    "planned_steps",
    "seed",
    "seeds",
    "sweep",
    "samples",
    "sample_seed",
    "algorithms",
    "eval_every",
    "eval_episodes",
    "rank_by",
    *ADJUSTABLE,
}
_DEFAULTS = {name: declared.default for name, declared in (SETTINGS | OPTION_FIELDS).items()}
_STORED_DEFAULTS = settings.plain(storable(_DEFAULTS))
# A finished run gets a remark if it has logged less than this share of its `total_steps`.
_NEARLY_ALL_STEPS = 0.98

# Some settings' names, each with its value as text, such as (("lr", "0.001"), ("clip", "0.2")).
Level = tuple[tuple[str, str], ...]
_Item = TypeVar("_Item")


class Row(NamedTuple):
    """One member's score at one step. It depends on no other run."""

    run: RunTables
    position: int  # The member's row in the comparison's `members`.
    seed: int | str
    # Members with an equal `sample` aren't independent, and count as one seed. They have the same
    # seed, or they copied each other in population-based training.
    sample: int
    texts: Mapping[str, str]  # Its run, its folder and its settings, as text.
    steps: int | None  # None if an outside table doesn't say.
    is_finished: bool
    scoring: Scoring
    score: float
    diverged: bool
    remark: str  # What a reader should know about this score, or "".

    @property
    def has_score(self) -> bool:
        """Whether the score counts. That of a member that diverged doesn't."""
        return not self.diverged and not math.isnan(self.score)

    def text(self, name: str) -> str:
        """The value of the setting `name` as text, or a dash if the member has no such setting."""
        return self.texts.get(name, ABSENT)

    def level(self, names: Iterable[str]) -> Level:
        """The member's values of the settings `names`."""
        return tuple((name, self.text(name)) for name in names)


class EnvComparison:
    """The runs and the outside scores of one environment.

    Args:
        runs: The runs, and the outside methods in the form of runs.
        rank_by: The metric that scores a member. By default, each run's own choice.
        intervals: The kind of confidence interval, which is one of `statistics.INTERVALS`.
        names: The user's other names for methods, runs or settings' values.
        notes: Further sentences to show below the tables.

    Attributes:
        members: A row for each member of each run, and for each outside seed.
        values: Each member's settings, in the same order.
        starts: For each run, the row of its first member in `members`.
        varied: The settings that the user varied, and not those that follow from the algorithm.
        rows: The scores. A run's member has one. An outside curve has one at each step where a
            run or another curve ends.
    """

    def __init__(
        self,
        runs: Sequence[RunTables],
        rank_by: str | None = None,
        intervals: str = STUDENT,
        names: Mapping[str, str] | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self.runs = runs
        self.env = runs[0].env
        self.intervals = intervals
        self.names = names or {}

        version_notes = []
        members = []
        self.starts: dict[RunTables, int] = {}
        start = 0
        for run in runs:
            version_notes += run.identity.notes
            members.append(run.summary[["member", "seed", "diverged"]].assign(run=run.name))
            self.starts[run] = start
            start += len(run.summary)
        self.notes = [*unique(version_notes), *notes]
        self.members = pd.concat(members, ignore_index=True)
        self.values = pd.concat([_settings_of(run) for run in runs], ignore_index=True)

        texts = _as_texts(self.values)
        self.rows: list[Row] = []
        for run in runs:
            if not run.is_outside:
                self.rows += _rows_of_run(run, self.starts[run], texts, rank_by)
        self.varied = varied_settings(self.rows)
        self._add_outside_rows(rank_by)

    def values_of(self, run: RunTables) -> pd.DataFrame:
        """The rows of `values` that belong to `run`, numbered as in its summary."""
        start = self.starts[run]
        return self.values.iloc[start : start + len(run.summary)].reset_index(drop=True)

    def curves(self, metrics: Sequence[str], points: int) -> list[Curves]:
        """Each member's curves of `metrics`, with at most `points` points."""
        all_curves = []
        for run in self.runs:
            for row, curves in enumerate(member_curves(run, metrics, points)):
                all_curves.append(with_total(curves, run.agents_of(row)))
        return all_curves

    def metrics(self) -> list[str]:
        """The names of all metrics that can be drawn."""
        logged = []
        for run in self.runs:
            for metric, _ in run.columns:
                if metric not in ("member", "seed", "step", "seconds"):
                    logged.append(metric)
        return [*unique(logged), SPEED]

    def _add_outside_rows(self, rank_by: str | None) -> None:
        """Add the outside runs' scores to `rows`, read at each step where a run or curve ends."""
        outside_runs = [run for run in self.runs if run.is_outside]
        ends = {row.steps for row in self.rows if row.is_finished}
        ends |= {outside.last_step(run) for run in outside_runs}
        known_ends = sorted(step for step in ends if step is not None)

        scoring = scores.asked_scoring(rank_by)
        for run in outside_runs:
            self.notes += outside.notes_on_short_curves(run)
            if run.metrics.empty:
                self.rows += _outside_rows(run, self.starts[run], None, scoring)
            else:
                for step in known_ends:
                    self.rows += _outside_rows(run, self.starts[run], step, scoring)


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """Put the `items` with an equal `key` into one list, in the order in which they first come."""
    groups: dict[Hashable, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def differing(rows: Sequence[Row], names: Iterable[str]) -> list[str]:
    """Those of the settings `names` that have more than one value among the `rows`."""
    different = []
    for name in names:
        texts = {row.text(name) for row in rows}
        if len(texts) > 1:
            different.append(name)
    return different


def one_row_per_choice(rows: Iterable[Row]) -> list[Row]:
    """One of the `rows` for each choice of settings in each run."""
    # The seeds of one choice share one `texts` object, so its id tells the choices apart quickly.
    by_choice = {id(row.texts): row for row in rows}
    return list(by_choice.values())


def varied_settings(rows: Sequence[Row]) -> list[str]:
    """The settings that the user varied among the `rows`.

    Each algorithm has settings and defaults of its own. So a setting counts only if it differs
    within one algorithm, or if it defines the task.
    """
    if not rows:
        return []
    choices = one_row_per_choice(rows)
    names = [name for name in rows[0].texts if name not in (RUN, FOLDER)]
    task_settings = [name for name in names if defines_task(name)]
    varied = set(differing(choices, [ALGORITHM, *task_settings]))
    for same_algorithm in grouped(choices, lambda row: row.text(ALGORITHM)):
        varied.update(differing(same_algorithm, names))
    return [name for name in names if name in varied]


def defines_task(setting: str) -> bool:
    """Whether another value of `setting` makes another task, whose scores don't compare."""
    if setting == "opponent":  # The evaluation plays against it.
        return True
    return setting.startswith(("env_options", "env_params", "eval_env", "eval_max_steps"))


def is_number(value: Any) -> bool:
    """Whether `value` is a finite int or float, and not a bool."""
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _as_texts(values: pd.DataFrame) -> list[dict[str, str]]:
    """For each row of `values`, its cells as text by the names of their columns."""
    rows: list[dict[str, str]] = [{} for _ in range(len(values))]
    for name, column in values.items():
        # Most cells hold the same object as the cell above, so its text is used again.
        previous = None
        text = ABSENT
        for row, value in zip(rows, column.tolist(), strict=True):
            if value is not previous:
                previous = value
                text = as_text(value)
            row[name] = text
    return rows


def _settings_of(run: RunTables) -> pd.DataFrame:
    """A row for each member, and a column for each setting that is compared."""
    if run.is_outside:
        return pd.DataFrame(index=run.summary.index)
    fixed = {algorithm: _fixed_settings(run, algorithm) for algorithm in set(run.algorithms)}
    table = pd.DataFrame([fixed[algorithm] for algorithm in run.algorithms], dtype=object)
    for name in run.swept:
        table[name] = "PBT" if run.is_pbt else run.summary[name].astype(object)
    table[ALGORITHM] = run.algorithms

    # A setting that holds code is shown by the label of the code's version.
    for name, labels in run.identity.labels.items():
        values = table.get(name, [None] * len(table))
        pairs = zip(run.summary.member, values, strict=True)
        table[name] = [labels.get(member, value) for member, value in pairs]
    return table


def _fixed_settings(run: RunTables, algorithm: str) -> dict[str, Any]:
    """The compared settings that all of a run's members with this algorithm share."""
    # A run from before a setting existed behaved as its default does.
    shared = _STORED_DEFAULTS | dict(run.settings)
    table_name = re.sub(r"\W", "_", algorithm)
    for_algorithm = shared.get("algorithms", {}).get(table_name, {})

    fixed = {}
    for table in (shared, for_algorithm):
        compared = {name: value for name, value in table.items() if name not in _NOT_COMPARED}
        for name, value in settings.dotted(compared).items():
            fixed[name] = str(value) if isinstance(value, list) else value
    return fixed


def _outside_rows(run: RunTables, start: int, step: int | None, scoring: Scoring) -> list[Row]:
    """A row for each seed of an outside method, read at `step`."""
    seed_scores, remark = outside.read_at(run, step)
    rows = []
    for index, seed in enumerate(run.summary.seed):
        row = Row(
            run=run,
            position=start + index,
            seed=seed,
            sample=index,
            texts={RUN: run.name},
            steps=step,
            is_finished=True,
            scoring=scoring,
            score=seed_scores[index],
            diverged=False,
            remark=remark,
        )
        rows.append(row)
    return rows


class _Choice(NamedTuple):
    """The seeds of one choice of settings. They are all scored at one step, and in one way."""

    indices: list[int]  # Their rows in the run's summary.
    texts: Mapping[str, str]
    logged_steps: int  # The last step that all of them have logged.
    steps: int  # The step that tables show. Once they have finished, it is `total_steps`.
    is_finished: bool
    is_final: bool  # Whether the scores come from the final evaluation.
    remark: str


def _rows_of_run(
    run: RunTables, start: int, texts: Sequence[dict[str, str]], rank_by: str | None
) -> list[Row]:
    """A row for each member. `texts` is for all runs, and this run's part begins at `start`."""
    scoring = scores.scoring_of(run, rank_by)
    final_scores = scores.final_scores(run, scoring.metric)
    choices = _choices_of(run, texts[start : start + len(run.summary)], final_scores, scoring)
    member_scores = _member_scores(run, choices, final_scores, scoring.metric)

    seeds = run.summary.seed.tolist()
    diverged = run.summary.diverged.tolist()
    # The members of a population copy each other, so together they are one sample.
    samples = [min(seeds)] * len(seeds) if run.is_pbt else seeds
    rows = []
    for choice in choices:
        choice_scoring = replace(scoring, is_final=choice.is_final)
        for index in choice.indices:
            row = Row(
                run=run,
                position=start + index,
                seed=seeds[index],
                sample=samples[index],
                texts=choice.texts,
                steps=choice.steps,
                is_finished=choice.is_finished,
                scoring=choice_scoring,
                score=member_scores[index],
                diverged=diverged[index],
                remark=choice.remark,
            )
            rows.append(row)
    return rows


def _member_scores(
    run: RunTables, choices: Sequence[_Choice], final_scores: np.ndarray, metric: str
) -> np.ndarray:
    """Each member's final score, or else its score at the end of its training curve."""
    is_final = np.zeros(len(final_scores), bool)
    last_steps = np.zeros(len(final_scores))
    for choice in choices:
        is_final[choice.indices] = choice.is_final
        last_steps[choice.indices] = choice.logged_steps
    if is_final.all():
        return final_scores
    return np.where(is_final, final_scores, scores.training_scores(run, metric, last_steps))


def _choices_of(
    run: RunTables, texts: Sequence[dict[str, str]], final_scores: np.ndarray, scoring: Scoring
) -> list[_Choice]:
    """Group a run's members by their swept values, and decide at which step each is scored."""
    steps = run.metrics.groupby("member").step.agg(["min", "max"])
    steps = steps.reindex(run.summary.member).fillna(0).astype(int)
    rollout_steps = steps["min"].to_numpy()  # A member first logs after one rollout.
    reached = steps["max"].to_numpy()
    diverged = run.summary.diverged.to_numpy(bool)
    seeds = run.summary.seed.to_numpy()
    is_evaluated = run.option("eval_episodes") != 0 and scoring.metric.startswith("eval_")

    def swept_values(index: int) -> tuple[str, ...]:
        return tuple(texts[index][name] for name in run.grid)

    choices = []
    for indices in grouped(range(len(texts)), swept_values):
        healthy = [index for index in indices if not diverged[index]]
        logged = int(reached[healthy].min() if healthy else reached[indices].max())
        planned = int(texts[indices[0]][TOTAL_STEPS])
        # Training ends when no further whole rollout fits into `total_steps`.
        is_finished = bool(planned - logged < max(rollout_steps[indices].max(), 1))
        if healthy:
            is_final = not np.isnan(final_scores[healthy]).any()
        else:
            is_final = is_finished and is_evaluated

        remark = ""
        if healthy and logged < reached[healthy].max():
            behind = listed(f"seed {seeds[index]}" for index in healthy if reached[index] == logged)
            remark = f"“{run.name}” is read at {logged:,} steps, the last of its {behind}."
        elif is_finished and logged < _NEARLY_ALL_STEPS * planned:
            remark = f"“{run.name}” ended with its last whole rollout, at {logged:,} steps."

        choice = _Choice(
            indices=indices,
            texts=texts[indices[0]] | {RUN: run.name, FOLDER: run.folder},
            logged_steps=logged,
            steps=planned if is_finished else logged,
            is_finished=is_finished,
            is_final=is_final,
            remark=remark,
        )
        choices.append(choice)
    return choices
