"""An environment's members, parted into studies. Within a study, like is compared with like."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import NamedTuple

import pandas as pd

from purejaxppo.analysis.comparison import (
    EVERYTHING,
    RUN,
    TOTAL_STEPS,
    Choice,
    EnvComparison,
    is_number,
)
from purejaxppo.analysis.groups import Group, describe, make_group
from purejaxppo.analysis.matching import Context, Level, Matching, grouped, is_drawn, level, terms
from purejaxppo.analysis.scores import Scoring
from purejaxppo.analysis.wording import ABSENT, counted, listed, quoted

_MOST_LEVELS, _RANGES = 12, 5
_MOST_REASONS, _MOST_SIDES = 5, 30


@dataclass(eq=False)
class Study:
    """Groups on one task, after equal steps, with one kind of score."""

    groups: list[Group]
    variant: str  # of the environment, such as "env_params.gravity = 5"
    notes: list[str] = field(default_factory=list)
    is_fair: bool = True  # or else it gets scores, and no ranks
    name: str = ""

    @property
    def choices(self) -> list[Choice]:
        return [choice for group in self.groups for choice in group.choices]

    @property
    def first(self) -> Choice:
        return self.groups[0].choices[0]

    @property
    def scoring(self) -> Scoring:
        return self.first.scoring

    @property
    def sentence(self) -> str:
        """What a score is."""
        runs = [*dict.fromkeys(choice.run for choice in self.choices)]
        stepless = quoted(run.name for run in runs if run.is_outside and run.metrics.empty)
        doubt = f" For {stepless}, the table doesn't say after how many steps." * bool(stepless)
        return self.scoring.sentence(runs) + doubt


class Split(NamedTuple):
    studies: list[Study]
    notes: list[str]  # what was left out, and why
    is_matched: bool = True  # or else no members compare as was asked, and each choice is a group


def split(comparison: EnvComparison, by: Sequence[str]) -> Split:
    """Tell groups apart by these settings, by run, by folder, or by everything."""
    if [*by] == [EVERYTHING] or not comparison.choices:
        studies = _of_choices(comparison)
        return _finished(comparison, Split(studies, []), names_runs=False)
    matching = Matching(comparison, by)
    studies = [_pooled(comparison, each, by, matching.others) for each in matching.studies]
    if studies:
        notes = _left_out(comparison, studies, by)
        return _finished(comparison, Split(studies, notes), names_runs=True)
    studies = _of_choices(comparison)
    for study in studies:
        study.is_fair = False
    return _finished(comparison, Split(studies, [_no_match(comparison, by)], False), False)


def _of_choices(comparison: EnvComparison) -> list[Study]:
    def group(choice: Choice) -> Group:
        own = level(choice, choice.swept)
        is_named = len(comparison.runs) > 1 or not own
        label = describe(((RUN, choice.run.name),) * is_named + own)
        return make_group(comparison, own, [choice], label=label)

    parts = grouped(comparison.choices, lambda x: (terms(comparison, x, ()), x.run.is_pbt))
    return [Study([*map(group, own)], _variant(comparison, own[0], ())) for own in parts]


def _pooled(
    comparison: EnvComparison, contexts: list[Context], by: Sequence[str], others: Sequence[str]
) -> Study:
    ranges = _ranges(comparison, [x for own in contexts[0].values() for x in own], by)
    found: dict[Level, tuple[list[Choice], list[int]]] = {}
    samples = comparison.columns["sample"]
    for context in contexts:
        seeds = {
            own: sorted({samples[r] for x in xs for r in x.rows}) for own, xs in context.items()
        }
        # More seeds in one context would give it more weight in that level than in the others.
        most = min(map(len, seeds.values())) if len(contexts) > 1 else None
        for own, choices in context.items():
            pooled, rows = found.setdefault(tuple(ranges.get(x, x) for x in own), ([], []))
            kept = {*seeds[own][:most]}
            pooled += choices
            rows += [row for choice in choices for row in choice.rows if samples[row] in kept]
    groups = [make_group(comparison, own, *parts) for own, parts in found.items()]
    study = Study(groups, _variant(comparison, groups[0].choices[0], by))
    named = {name for group in groups for name, _ in group.level}
    varied = [name for name in others if name not in named and _differ(study.choices, name)]
    within = [name for name in varied if any(_differ(group.choices, name) for group in groups)]
    if is_drawn(study.first, by):
        study.is_fair = False
        study.notes.append(
            f"The values of {listed(within or varied)} were drawn at random, so they balance "
            "only on average, and there is no verdict."
        )
        return study
    if within:
        study.notes.append(f"Each group pools the same values of {listed(within)}.")
    if between := [name for name in varied if name not in within]:
        study.notes.append(f"The groups also differ in {listed(between, 8)}.")
    return study


def _ranges(
    comparison: EnvComparison, choices: Sequence[Choice], by: Sequence[str]
) -> dict[tuple[str, str], tuple[str, str]]:
    """Many numbers are pooled into a few ranges."""
    found: dict[tuple[str, str], tuple[str, str]] = {}
    for name in {*by} & {*comparison.settings}:
        values = comparison.settings[name].to_numpy()
        numbers = pd.Series({x.text(name): values[x.rows[0]] for x in choices})
        if len(numbers) > _MOST_LEVELS and numbers.map(is_number).all():
            numbers = numbers.astype(float).sort_values()
            for _, own in numbers.groupby(pd.qcut(numbers, _RANGES, labels=False)):
                found |= {
                    (name, x): (name, f"{own.index[0]} to {own.index[-1]}") for x in own.index
                }
    return found


def _variant(comparison: EnvComparison, choice: Choice, by: Sequence[str]) -> str:
    task = terms(comparison, choice, by).task
    return describe(tuple(each for each in task if each[1] not in (ABSENT, "none")))


def _differ(choices: Sequence[Choice], name: str) -> bool:
    return len({choice.text(name) for choice in choices}) > 1


def _differences(comparison: EnvComparison, *sides: Sequence[Choice]) -> list[str]:
    """The ways in which the first side has something that the second lacks."""
    names = [name for name in comparison.settings if name != TOTAL_STEPS]
    first, second = (
        {name: {x.text(name) for x in side} for name in names}
        | {"steps": {comparison.lengths[x] for x in side}}
        | {"the kind of score": {x.scoring for x in side}}
        for side in sides
    )
    return [name for name in first if first[name] - second[name]]


def _no_match(comparison: EnvComparison, by: Sequence[str]) -> str:
    asked = listed(by)
    sides = grouped(comparison.choices, lambda x: (x.run.name, level(x, by)))
    pairs = [
        (a, b)
        for a, b in combinations(sides[:_MOST_SIDES], 2)
        if level(a[0], by) != level(b[0], by)
    ]
    if not pairs:
        return f"No members differ in {asked}, so there is no verdict."
    ways = ({*_differences(comparison, a, b), *_differences(comparison, b, a)} for a, b in pairs)
    names = sorted(min(ways, key=len) - {*by})
    reason = f": the closest also differ in {listed(names, 8)}" * bool(names)
    return f"No members differ in {asked} alone{reason}. So there is no verdict."


def _left_out(comparison: EnvComparison, studies: list[Study], by: Sequence[str]) -> list[str]:
    used = {row for study in studies for group in study.groups for row in group.members}
    reasons: dict[str, list[str]] = {}
    left = [choice for choice in comparison.choices if {*choice.rows} - used]
    for own in grouped(left, lambda x: x.run.name):
        run, count = own[0].run, sum(len({*choice.rows} - used) for choice in own)
        ways = (_differences(comparison, own, study.choices) for study in studies)
        names = min(([name for name in each if name not in by] for each in ways), key=len)
        reason = f"differing in {listed(names)}" if names else "unmatched in the other groups"
        part = f"{counted(count, 'member')} of " * (count < len(run.summary))
        reasons.setdefault("a population" if run.is_pbt else reason, []).append(
            f"{part}“{run.name}”"
        )
    parts = [f"{listed(runs)} ({reason})" for reason, runs in reasons.items()]
    return [f"Left out: {listed(parts, _MOST_REASONS)}."] * bool(parts)


def _finished(comparison: EnvComparison, found: Split, names_runs: bool) -> Split:
    """With the outside scores, and with names, the largest finished study first."""
    studies, notes = found.studies, found.notes
    studies.sort(key=lambda x: (not x.first.is_finished, x.first.run.is_pbt, -len(x.choices)))
    _add_outside(comparison, studies)
    names = Counter[str]()
    for study in studies:
        name = _name(study, names_runs)
        names[name] += 1
        study.name = name + f" ({names[name]})" * (names[name] > 1)
    if len(studies) > 1:
        kinds: dict[str, set[object]] = {
            "the task": {study.variant for study in studies},
            "steps": {comparison.lengths.get(x.first, -x.first.steps - 1) for x in studies},
            "the kind of score": {study.scoring for study in studies},
        }
        ways = listed(kind for kind, own in kinds.items() if len(own) > 1) or "other settings"
        notes.insert(0, f"{len(studies)} studies are ranked apart, since they differ in {ways}.")
    return found._replace(notes=[*notes, *comparison.notes])


def _name(study: Study, names_runs: bool) -> str:
    """Such as "“sweep” after 20,480 steps (unfinished)"."""
    first, own = study.first, [choice for choice in study.choices if not choice.run.is_outside]
    steps = sorted({choice.length for choice in own or [first]})
    words = [quoted((x.run.name for x in own), 3) * names_runs, study.variant]
    if own or first.steps:
        words += ["after", f"{steps[0]:,} to" * (len(steps) > 1), counted(steps[-1], "step")]
    kinds = {
        "from outside": not own,
        "unfinished": not first.is_finished,
        "scored in training": first.is_finished and not first.scoring.is_final,
        "population-based": first.run.is_pbt,
        f"by {first.scoring.title}": first.scoring.title != "score",
    }
    if remarks := ", ".join(kind for kind, holds in kinds.items() if holds):
        words.append(f"({remarks})")
    return " ".join(filter(None, words))


def _add_outside(comparison: EnvComparison, studies: list[Study]) -> None:
    """Each method joins every finished study that it has scores for, or else begins one."""
    # The shortest curve comes first, since longer ones can be read where it ends.
    for choice in sorted(comparison.outside, key=lambda x: (not x.steps, x.steps)):
        group = make_group(comparison, ((RUN, choice.run.name),), [choice])
        variant, has_joined = choice.run.facts["variant"], False
        for study in studies:
            host = study.first
            is_open = host.is_finished and not host.run.is_pbt and study.variant == variant
            is_same = replace(host.scoring, is_final=True) == choice.scoring
            if is_open and is_same and (guest := group.read_at(host.steps, host.length)):
                study.groups.append(guest)
                has_joined = True
        if not has_joined:
            studies.append(Study([group], variant))
