"""The studies over several tasks that some runs hold. All are found, and none is chosen.

A *task* is an environment with its options and parameters. A *study* is a set of methods, each
with a score on each of its tasks, from one leaderboard for each task.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

from purejaxppo.analysis.comparison import (
    ALGORITHM,
    FOLDER,
    RUN,
    TOTAL_STEPS,
    EnvComparison,
    Row,
    defines_task,
    grouped,
    varied_settings,
)
from purejaxppo.analysis.groups import Group
from purejaxppo.analysis.leaderboards import Leaderboard, split
from purejaxppo.analysis.wording import as_steps, listed, quoted
from purejaxppo.config import UsageError

Environments = Sequence[EnvComparison]


class Entry(NamedTuple):
    """One task's leaderboard."""

    env: str
    task: str
    board: Leaderboard
    groups: dict[str, Group]  # by method


class Study(NamedTuple):
    by: Sequence[str]
    entries: list[Entry]
    is_one_run: bool = False
    suffix: str = ""  # tells it from another study that would have its name

    @property
    def methods(self) -> list[str]:
        return list(self.entries[0].groups)

    @property
    def groups(self) -> list[Group]:
        return [group for entry in self.entries for group in entry.groups.values()]

    @property
    def runs(self) -> list[str]:
        """Ours."""
        ours = [group for group in self.groups if not group.run.is_outside]
        return list(dict.fromkeys(run for group in ours for run in group.runs))

    @property
    def name(self) -> str:
        """Such as "“sweep” by lr, on 3 tasks after 2,048 steps"."""
        name = f"{quoted(self.runs, 3)} by {listed(self.by)}" if self.runs else "Outside scores"
        name += f", on {len(self.entries)} tasks"
        steps = set().union(*(entry.board.steps for entry in self.entries))
        if steps:
            name += f" after {as_steps(steps)}"
        if not all(entry.board.first.is_finished for entry in self.entries):
            name += " (unfinished)"
        return name + self.suffix


def find_studies(environments: Environments, by: Sequence[str]) -> list[Study]:
    """Finished and long ones come first. Without `by`, methods differ in what the user varied."""
    runs = {run.name for each in environments for run in each.runs if not run.is_outside}
    studies, rest, sweeps = [], set(runs), _sweeps_over_tasks(environments)
    for run, swept in sweeps.items():
        if set(by) <= set(swept):
            found = _studies(environments, by or swept, {run})
            studies += [study._replace(is_one_run=True) for study in found]
            rest.remove(run)
    if by:
        studies += _studies(environments, by, rest) + _studies(environments, by, runs)
    else:
        # Other runs may have taken a sweep to further tasks.
        for names in dict.fromkeys(map(tuple, sweeps.values())):
            studies += _studies(environments, names, runs)
        studies += _studies_by_settings(environments, rest)
        if len({run.folder for each in environments for run in each.runs} - {""}) > 1:
            studies += _studies(environments, [FOLDER], runs)
        studies += _studies(environments, [RUN], runs)
    if not studies:
        studies = _studies(environments, [RUN], set(), outside_alone=True)
    if not studies:
        raise _no_study(environments, by)

    def order(study: Study) -> tuple[bool, int, int, int]:
        boards = [entry.board for entry in study.entries]
        steps = [max(board.steps, default=0) for board in boards]
        is_finished = all(board.first.is_finished for board in boards)
        return not is_finished, -min(steps), max(steps), -len(boards)

    named, uses = [], Counter[str]()
    for study in sorted(_distinct(studies), key=order):
        uses[study.name] += 1
        suffix = f" ({uses[study.name]})" if uses[study.name] > 1 else ""
        named.append(study._replace(suffix=suffix))
    return named


def left_out(environments: Environments, study: Study) -> list[str]:
    """Sentences about all that a study doesn't hold, and about its tasks' leaderboards."""
    notes = []
    tasks = {entry.task for entry in study.entries}
    missing = [task for task in _tasks(environments) if task not in tasks]
    if missing:
        notes.append(f"Left out, since not every method has a score there: {quoted(missing, 12)}.")
    used = {run for group in study.groups for run in group.runs}
    unused = [run for each in environments for run in each.runs if run.name not in used]
    methods = [run.name for run in unused if run.is_outside]
    for entry in study.entries:
        methods += [x.label for x in entry.board.groups if x not in entry.groups.values()]
    if methods:
        notes.append(f"Left out, for lack of a score on every task: {quoted(methods, 12)}.")
    runs = [run.name for run in unused if not run.is_outside]
    if runs:
        notes.append(f"These runs aren't in this study: {quoted(runs, 12)}.")

    tasks_by_note: dict[str, list[str]] = {}
    for entry in study.entries:
        for note in entry.board.sentence, *entry.board.notes:
            tasks_by_note.setdefault(note, []).append(entry.task)
        for method, group in entry.groups.items():
            if len(group.runs) > 1:
                note = f"“{method}” pools the seeds of {quoted(group.runs, 12)}."
                tasks_by_note.setdefault(note, []).append(entry.task)
    for note, own in tasks_by_note.items():
        notes.append(note if len(own) == len(tasks) else f"{listed(own)}: {note}")
    return notes + list(dict.fromkeys(note for each in environments for note in each.notes))


def _task_name(env: str, variant: str) -> str:
    return f"{env}, {variant}" if variant else env


def _tasks(environments: Environments) -> list[str]:
    names = [
        _task_name(x.env, board.variant) for x in environments for board in split(x, []).boards
    ]
    return list(dict.fromkeys(names))


def _sweeps_over_tasks(environments: Environments) -> dict[str, list[str]]:
    """The runs that hold several tasks and several methods, with the settings of those methods."""
    envs, found = Counter(run.name for each in environments for run in each.runs), {}
    for each in environments:
        for run in each.runs:
            swept = [name for name in run.varied if not defines_task(name)]
            if swept and (envs[run.name] > 1 or len(swept) < len(run.varied)):
                found[run.name] = swept
    return found


def _studies_by_settings(environments: Environments, runs: set[str]) -> list[Study]:
    """By the settings that these runs vary on several tasks. Others may be tuned for each task."""
    varied = Counter[str]()
    for each in environments:
        task = [name for name in each.varied if defines_task(name)]
        rows = [row for row in each.rows if row.run.name in runs and not row.run.is_outside]
        for own in grouped(rows, partial(Row.level, names=task)):
            varied.update(varied_settings(own))
    names = sorted(name for name, tasks in varied.items() if tasks > 1 and name != TOTAL_STEPS)
    studies = _studies(environments, names, runs) if names else []
    if len(names) > 1 and not any(len(study.methods) > 1 for study in studies):
        for name in names:
            studies += _studies(environments, [name], runs)
    return studies + _studies(environments, [ALGORITHM], runs)


def _studies(
    environments: Environments, by: Sequence[str], runs: set[str], outside_alone: bool = False
) -> list[Study]:
    """Our methods decide the tasks, so that an outside method can take none away."""
    entries = list(_entries(environments, by, runs))
    sets = set()
    for entry in entries:
        sets.add(frozenset(x for x, g in entry.groups.items() if g.run.is_outside == outside_alone))
    sets |= {first & second for first, second in combinations(sets, 2)}
    studies = []
    for methods in sorted(sets - {frozenset()}, key=lambda x: (-len(x), sorted(x))):
        able = [entry for entry in entries if methods <= entry.groups.keys()]
        by_task = grouped(able, lambda entry: entry.task)
        if len(by_task) > 1:
            studies += [_shared_methods(by, chosen) for chosen in _alternatives(by_task)]
    return studies


def _entries(environments: Environments, by: Sequence[str], runs: set[str]) -> Iterator[Entry]:
    def is_scored(group: Group) -> bool:
        return all(row.diverged or not math.isnan(row.score) for row in group.rows)

    for each in environments:
        for board in split(each, by, runs).boards:
            has_score = any(not (row.diverged or math.isnan(row.score)) for row in board.rows)
            if has_score and not board.objection:
                groups = {group.label: group for group in board.groups if is_scored(group)}
                yield Entry(each.env, _task_name(each.env, board.variant), board, groups)


def _alternatives(by_task: list[list[Entry]]) -> Iterator[list[Entry]]:
    """The ways to take one leaderboard of each task. A task's longest comes first in its list.

    Each number of steps gives one, and so does each repeat at that number. Tasks may also have
    budgets of their own, so the longest of each task give another.
    """
    at_steps: list[dict[frozenset[int], list[Entry]]] = []
    for entries in by_task:
        parts = grouped(entries, lambda entry: frozenset(entry.board.steps))
        at_steps.append({frozenset(own[0].board.steps): own for own in parts})
    budgets = list(dict.fromkeys(steps for own in at_steps for steps in own))
    has_one_budget = any(all(steps in own for own in at_steps) for steps in budgets)
    for steps in budgets:
        options = [own[steps] for own in at_steps if steps in own]
        if not has_one_budget:
            options = [own.get(steps, x[:1]) for own, x in zip(at_steps, by_task, strict=True)]
        if len(options) > 1:
            for repeat in range(max(map(len, options))):
                yield [own[repeat] if repeat < len(own) else own[0] for own in options]
    yield [entries[0] for entries in by_task]


def _shared_methods(by: Sequence[str], entries: list[Entry]) -> Study:
    methods = [x for x in entries[0].groups if all(x in entry.groups for entry in entries)]
    kept = [entry._replace(groups={x: entry.groups[x] for x in methods}) for entry in entries]
    return Study(by, kept)


def _distinct(studies: list[Study]) -> list[Study]:
    """Without those whose every score is in another, unless they are a run's own."""

    def scores(study: Study) -> frozenset[object]:
        return frozenset(
            (entry.task, group.members, group.rows[0].steps)
            for entry in study.entries
            for group in entry.groups.values()
        )

    first: dict[frozenset[object], Study] = {}
    for study in studies:
        first.setdefault(scores(study), study)
    compared = {run for x in studies if len(x.methods) > 1 for g in x.groups for run in g.runs}
    kept = []
    for own, study in first.items():
        is_contained = any(own < other for other in first) and not study.is_one_run
        # One method compares nothing. Beside real studies, it must at least be new, and be one.
        is_idle = len(study.methods) == 1 and bool(compared)
        if is_idle and compared.isdisjoint(study.groups[0].runs):
            names = varied_settings([group.rows[0] for group in study.groups])
            is_idle = any(x not in ("env", TOTAL_STEPS) and not defines_task(x) for x in names)
        if not (is_contained or is_idle):
            kept.append(study)
    return kept


def _no_study(environments: Environments, by: Sequence[str]) -> UsageError:
    sentences = ["No method has scores on two tasks."]
    if by:
        sentences = [f"No methods that differ in {listed(by)} have scores on two tasks."]
    for each in environments:
        found = split(each, by)
        objections = dict.fromkeys(board.objection for board in found.boards if board.objection)
        sentences += [f"{each.env}: {note}" for note in (*objections, *found.notes)]
    sentences += dict.fromkeys(note for each in environments for note in each.notes)
    sentences.append("Train the same methods in another environment, or file each in a folder.")
    return UsageError(" ".join(sentences))
