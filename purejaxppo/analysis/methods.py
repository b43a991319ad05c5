"""The methods that can be compared over several tasks, and the study that each task gives.

A *task* is an environment with its options and parameters. A *method* is a level that recurs.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple

from purejaxppo.analysis.comparison import (
    ALGORITHM,
    FOLDER,
    RUN,
    EnvComparison,
    defines_task,
)
from purejaxppo.analysis.groups import Group, describe
from purejaxppo.analysis.studies import Study, split
from purejaxppo.analysis.wording import listed, quoted
from purejaxppo.config import UsageError

Environments = Sequence[EnvComparison]


class Methods(NamedTuple):
    by: Sequence[str]
    groups: dict[str, dict[str, Group]]  # by task and then by method, with none missing
    notes: list[str]
    intervals: str

    @property
    def own(self) -> int:
        """How many aren't from outside."""
        return sum(not group.is_outside for group in next(iter(self.groups.values())).values())


class _Entry(NamedTuple):
    task: str
    study: Study
    groups: dict[str, Group]


def find_methods(environments: Environments, by: Sequence[str]) -> Methods:
    """The most methods and tasks such that each method has a score on each task."""
    splits = {each: split(each, by) for each in environments}
    entries = [*_entries({each: own.studies for each, own in splits.items()}, by)]
    left_out = [
        f"{each.env}: {note}"
        for each, own in splits.items()
        for note in own.notes
        if note not in each.notes
    ]
    remarks = [*dict.fromkeys(note for each in environments for note in each.notes)]
    sets = {frozenset(entry.groups) for entry in entries}
    sets |= {first & second for first, second in combinations(sets, 2)}
    options = [_having(entries, methods) for methods in sorted(sets, key=sorted) if methods]
    if not (options := [option for option in options if len(option) > 1]):
        raise UsageError(
            " ".join(
                [
                    f"No methods that differ in {listed(by)} have scores on two tasks.",
                    *left_out,
                    *remarks,
                    "Train the same methods in another environment, or tell them apart by another "
                    "setting, by run or by folder.",
                ]
            )
        )
    kept = max(options, key=_worth)
    notes = [*_explain(kept, entries), *left_out, *remarks]
    return Methods(by, {x.task: x.groups for x in kept}, notes, environments[0].intervals)


def method_choices(environments: Environments) -> list[Methods]:
    """The ways to tell methods apart that give a comparison, the likeliest first."""
    varied = Counter(name for each in environments for name in each.settings)
    recurring = sorted(
        name
        for name, count in varied.items()
        if count >= min(len(environments), 2) and not defines_task(name)
    )
    sweeps = [
        [name for name in recurring if name in run.swept]
        for each in environments
        for run in each.runs
    ]
    found = []
    for ways in [*sweeps, *([name] for name in recurring), recurring], [[FOLDER], [RUN]]:
        own = []
        for by in dict.fromkeys(map(tuple, filter(None, ways))):
            with suppress(UsageError):
                own.append(find_methods(environments, by))
        own = [each for each in own if each.own > 1 and _recurs(each)]
        found += sorted(own, key=lambda each: -len(each.groups))
    if found:
        return found
    # One method of ours, alone or beside outside scores.
    for name in ALGORITHM, RUN:
        with suppress(UsageError):
            found.append(find_methods(environments, [name]))
    return [max(found or [find_methods(environments, [ALGORITHM])], key=lambda x: len(x.groups))]


def _recurs(found: Methods) -> bool:
    """Whether it is more than the variants of one level, or what fewer settings would tell."""
    groups = [x for x in next(iter(found.groups.values())).values() if not x.is_outside]
    return all(len({dict(group.level)[name] for group in groups}) > 1 for name in found.by)


def _entries(studies: dict[EnvComparison, list[Study]], by: Sequence[str]) -> Iterator[_Entry]:
    homes = Counter(run.name for each in studies for run in each.runs if not run.is_outside)
    is_filed = [*by] == [RUN] and len(studies) > 1 and {*homes.values()} == {1}

    def method(group: Group) -> str:
        if is_filed and not group.is_outside:  # as ENVIRONMENT/METHOD
            (_, run), *others = group.level
            return describe(((RUN, run.rpartition("/")[2]), *others))
        return group.label

    for each, own in studies.items():
        for study in own:
            if study.is_fair and any(len(group.scores) for group in study.groups):
                groups = {method(x): x for x in study.groups if len(x.scores) or x.diverged}
                yield _Entry(", ".join(filter(None, [each.env, study.variant])), study, groups)


def _having(entries: Sequence[_Entry], methods: frozenset[str]) -> list[_Entry]:
    """For each task, a study with all the methods: that of the runs which span the most tasks."""
    able = [entry for entry in entries if methods <= entry.groups.keys()]
    spans = Counter(entry.study.first.run.name for entry in able)
    best: dict[str, _Entry] = {}
    for entry in sorted(
        able, key=lambda x: (not x.study.first.is_finished, -spans[x.study.first.run.name])
    ):
        groups = {name: group for name, group in entry.groups.items() if name in methods}
        best.setdefault(entry.task, entry._replace(groups=groups))
    return [best[task] for task in dict.fromkeys(entry.task for entry in able)]


def _worth(option: Sequence[_Entry]) -> tuple[bool, bool, int, int]:
    groups = option[0].groups.values()
    has_own = not all(group.is_outside for group in groups)
    return has_own, len(groups) > 1, len(groups) * len(option), len(option)


def _explain(kept: Sequence[_Entry], entries: Sequence[_Entry]) -> Iterator[str]:
    tasks_by_note: dict[str, list[str]] = {}
    for entry in kept:
        for note in entry.study.sentence, *entry.study.notes:
            tasks_by_note.setdefault(note, []).append(entry.task)
    for note, tasks in tasks_by_note.items():
        yield note if len(tasks) == len(kept) else f"{listed(tasks)}: {note}"
    if unfinished := [entry.task for entry in kept if not entry.study.first.is_finished]:
        yield f"Training is unfinished on {listed(unfinished)}."
    studies, methods = {entry.task: entry.study for entry in kept}, kept[0].groups.keys()
    if left := [entry.task for entry in entries if entry.task not in studies]:
        yield f"Left out, for want of a score by every method: {quoted(left)}."
    if left := [name for entry in entries for name in entry.groups if name not in methods]:
        yield f"Left out, for want of a score after equal steps on every task: {quoted(left)}."
    for entry in entries:
        if (
            studies.get(entry.task, entry.study) is not entry.study
            and methods & entry.groups.keys()
        ):
            yield f"{entry.task}: Left out, as another study: {entry.study.name}."
