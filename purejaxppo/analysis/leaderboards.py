"""Which scores are ranked together, and which count as seeds of one method.

A leaderboard has one task, one step and one kind of score. Without `by`, nothing is pooled. With
`by`, other settings are pooled only over a balanced design, where each group has the same values.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from typing import NamedTuple

import pandas as pd

from purejaxppo.analysis import outside
from purejaxppo.analysis.comparison import (
    ALGORITHM,
    FOLDER,
    NOTHING,
    RUN,
    TOTAL_STEPS,
    EnvComparison,
    Level,
    Row,
    defines_task,
    differing,
    grouped,
    is_number,
)
from purejaxppo.analysis.groups import Group, describe
from purejaxppo.analysis.scores import Scoring
from purejaxppo.analysis.wording import ABSENT, as_steps, counted, listed, quoted

_MOST_VALUES, _BINS = 12, 5  # a setting with more than 12 distinct values is cut into 5 bins
_MOST_EXAMINED = 30  # choices of settings, to explain why none match


@dataclass(eq=False)
class Leaderboard:
    groups: list[Group]
    variant: str = ""  # of the environment, such as "env_params.gravity = 5"
    notes: list[str] = field(default_factory=list)
    objection: str = ""  # why its groups get scores, but no ranks and no verdict
    name: str = ""  # such as "after 20,480 steps (unfinished)"

    @property
    def rows(self) -> list[Row]:
        return [row for group in self.groups for row in group.rows]

    @property
    def first(self) -> Row:
        return self.groups[0].rows[0]

    @property
    def scoring(self) -> Scoring:
        return self.first.scoring

    @property
    def steps(self) -> set[int]:
        """There is one, unless `total_steps` is what is compared."""
        return {row.steps for row in self.rows if row.steps is not None}

    @property
    def runs(self) -> list[str]:
        """Ours."""
        return list(dict.fromkeys(row.run.name for row in self.rows if not row.run.is_outside))

    @property
    def sentence(self) -> str:
        """What a score is."""
        return self.scoring.sentence(list(dict.fromkeys(row.run for row in self.rows)))


class Split(NamedTuple):
    boards: list[Leaderboard]
    notes: list[str]  # what was left out, and why
    objection: str = ""  # if no runs differ as `by` asks. Then nothing is pooled or ranked.


def split(comparison: EnvComparison, by: Sequence[str], runs: set[str] | None = None) -> Split:
    """Tell groups apart by these settings, by run or by folder. `runs` keeps only some of ours."""
    rows = [row for row in comparison.rows if not row.run.is_outside]
    if runs is not None:
        rows = [row for row in rows if row.run.name in runs]
    grouping = _Grouping(comparison, by)
    boards, notes, objection = grouping.boards(rows), [], ""
    if boards or not rows:
        notes = grouping.left_out(rows, boards)
    else:
        objection = grouping.mismatch(rows)
        boards = _Grouping(comparison, []).boards(rows)
        for board in boards:
            board.objection = objection

    boards.sort(key=lambda x: (not x.first.is_finished, -max(x.steps), -len(x.rows)))
    boards += _add_outside(comparison, boards)
    uses = Counter[str]()
    for board in boards:
        board.notes += dict.fromkeys(row.remark for row in board.rows if row.remark)
        name = _name(board, names_runs=bool(by))
        uses[name] += 1
        board.name = name if uses[name] == 1 else f"{name} ({uses[name]})"
    return Split(boards, notes, objection)


class _Grouping:
    def __init__(self, comparison: EnvComparison, by: Sequence[str]) -> None:
        self._comparison, self._is_asked = comparison, bool(by)
        self._by = [name for name in by if name != NOTHING]
        self._by_method = bool({RUN, FOLDER, NOTHING} & set(by))
        free = [name for name in comparison.varied if name not in by]
        self._task = [name for name in free if defines_task(name)]
        self._others = [name for name in free if name not in (*self._task, TOTAL_STEPS)]

    def boards(self, rows: list[Row]) -> list[Leaderboard]:
        boards = []
        for alike in grouped(rows, self._terms):
            if not self._is_asked:
                own = [self._unpooled(alike)]
            elif self._by_method:
                own = [self._whole_methods(alike)]
            else:
                own = self._by_settings(alike)
            task = [x for x in alike[0].level(self._task) if x[1] not in (ABSENT, "none")]
            for board in own:
                board.variant = describe(tuple(task))
            boards += own
        return boards

    def _terms(self, row: Row) -> Hashable:
        """What must be equal before any two scores compare."""
        steps = None if TOTAL_STEPS in self._by and row.is_finished else row.steps
        return row.level(self._task), steps, row.is_finished, row.scoring

    def _unpooled(self, rows: list[Row]) -> Leaderboard:
        groups = []
        for own in grouped(rows, lambda row: (row.run, row.level(row.run.grid))):
            names = own[0].run.grid
            if len(self._comparison.runs) > 1 or not names:
                names = [RUN, *names]
            groups.append(self._group(own, own[0].level(names)))
        return Leaderboard(groups)

    def _whole_methods(self, rows: list[Row]) -> Leaderboard:
        """Each method comes with its settings. If it has several choices of them, each is a row."""
        groups, named = [], set(self._by)
        for method in grouped(rows, lambda row: (row.level(self._by), self._swept(row))):
            names = [*self._by, *self._swept(method[0]), *differing(method, self._others)]
            names = list(dict.fromkeys(names))
            named.update(names)
            for own in grouped(method, partial(Row.level, names=names)):
                groups.append(self._group(own, own[0].level(names)))
        return Leaderboard(groups, notes=self._also_different(rows, named))

    def _swept(self, row: Row) -> tuple[str, ...]:
        """Runs that sweep different settings are pooled only by "nothing"."""
        return tuple(name for name in self._others if name in row.run.varied and self._by)

    def _also_different(self, rows: list[Row], named: set[str]) -> list[str]:
        one_of_each = list({id(row.texts): row for row in rows}.values())
        names = [
            name for name in differing(one_of_each, self._comparison.values) if name not in named
        ]
        return [f"The methods also differ in {listed(names, 8)}."] if names else []

    def _by_settings(self, rows: list[Row]) -> list[Leaderboard]:
        """Each run that sweeps the settings answers by itself, and the other runs together."""
        rows = [row for row in rows if ABSENT not in dict(row.level(self._by)).values()]
        swept = [row for row in rows if set(self._by) <= set(row.run.varied)]
        rest = [row for row in rows if not set(self._by) <= set(row.run.varied)]
        sweeps = grouped(swept, lambda row: row.run)
        boards = [self._pooled(sweep) for sweep in sweeps]

        def design(sweep: list[Row]) -> Hashable:
            return frozenset(row.level([*self._by, *self._others]) for row in sweep)

        for repeats in grouped(sweeps, design):
            if len(repeats) > 1:
                together = [row for sweep in repeats for row in sweep]
                boards.append(self._pooled(together, key_suffix=", pooled"))
        if rest and ALGORITHM in self._by:
            return [*boards, self._whole_methods(rest)]
        # Runs of one design match first, so that a sweep that happens to fit changes nothing.
        for alike in grouped(rest, self._swept):
            boards += self._matched(alike)
        used = {row.position for board in boards for row in board.rows}
        return boards + self._matched([row for row in rest if row.position not in used])

    def _matched(self, rows: list[Row]) -> list[Leaderboard]:
        """Choices of the other settings are pooled if they were tried with the same groups."""

        def tried(choice: list[Row]) -> Hashable:
            return frozenset((row.level(self._by), row.sample) for row in choice)

        boards = []
        choices = grouped(rows, lambda row: row.level(self._others))
        for balanced in grouped(choices, tried):
            if differing(balanced[0], self._by):
                boards.append(self._pooled([row for choice in balanced for row in choice]))
        return boards

    def _pooled(self, rows: list[Row], key_suffix: str = "") -> Leaderboard:
        bins = self._bins(rows)

        def level(row: Row) -> Level:
            return tuple((name, bins.get((name, text), text)) for name, text in row.level(self._by))

        parts = grouped(rows, level)
        board = Leaderboard([self._group(own, level(own[0]), key_suffix) for own in parts])
        pooled = [name for name in self._others if any(differing(own, [name]) for own in parts)]
        if ALGORITHM not in self._by:  # which brings settings of its own
            pooled = differing(rows, self._others)
        designs = {frozenset(row.level(pooled) for row in own) for own in parts}
        if len(designs) > 1:
            board.objection = f"No verdict: the rows also differ in {listed(pooled)}."
        elif pooled:
            where = quoted(board.runs)
            board.notes.append(f"In {where}, each row pools the same values of {listed(pooled)}.")
        if ALGORITHM in self._by:
            board.notes += self._also_different(rows, {*self._by, *pooled})
        return board

    def _bins(self, rows: list[Row]) -> dict[tuple[str, str], str]:
        """By a setting and its value, a range such as "0.1 to 0.2"."""
        found = {}
        for name in self._by:
            values = self._comparison.values[name].to_numpy()
            numbers = pd.Series({row.text(name): values[row.position] for row in rows})
            if len(numbers) > _MOST_VALUES and numbers.map(is_number).all():
                numbers = numbers.astype(float).sort_values()
                for _, own in numbers.groupby(pd.qcut(numbers, _BINS, labels=False)):
                    for text in own.index:
                        found[name, text] = f"{own.index[0]} to {own.index[-1]}"
        return found

    def _group(self, rows: list[Row], level: Level, key_suffix: str = "") -> Group:
        first = rows[0]
        label = describe(level or first.level([ALGORITHM]), self._comparison.names)
        key = describe(first.level([RUN, *first.run.grid])) + key_suffix
        return Group(rows, level, label, key, self._comparison.intervals)

    def left_out(self, rows: list[Row], boards: list[Leaderboard]) -> list[str]:
        used = [row for board in boards for row in board.rows]
        positions, notes = {row.position for row in used}, []
        unused = [row for row in rows if row.position not in positions]
        for own in grouped(unused, lambda row: row.run):
            who = f"“{own[0].run.name}”"
            if len(own) < len(own[0].run.summary):
                who = f"{counted(len(own), 'member')} of {who}"
            ways = min((self._differences(own[0], other) for other in _choices(used)), key=len)
            reason = f"of a difference in {listed(ways)}"
            if not ways:
                reason = f"nothing else differs from it in {listed(self._by)} alone"
            notes.append(f"Left out: {who}, because {reason}.")
        return notes

    def mismatch(self, rows: list[Row]) -> str:
        asked, ways = listed(self._by), []
        for first, second in combinations(_choices(rows), 2):
            if first.level(self._by) != second.level(self._by):
                ways.append(self._differences(first, second))
        if not differing(rows, self._by):
            return f"No verdict: no runs differ in {asked}."
        closest = min(ways, key=len, default=[]) or ["other settings"]
        return f"No verdict: the runs that differ in {asked} also differ in {listed(closest, 8)}."

    def _differences(self, first: Row, second: Row) -> list[str]:
        names = differing([first, second], [*self._task, *self._others])
        if first.steps != second.steps:
            names.append("steps")
        elif first.scoring != second.scoring:
            names.append("the kind of score")
        return names


def _choices(rows: list[Row]) -> list[Row]:
    """A row of each choice of settings, taken from the runs in turn."""
    by_run = grouped({id(row.texts): row for row in rows}.values(), lambda row: row.run)
    each = max(_MOST_EXAMINED // len(by_run), 1)
    return [row for own in by_run for row in own[:each]]


def _add_outside(comparison: EnvComparison, boards: list[Leaderboard]) -> list[Leaderboard]:
    """Add each outside method wherever it has a score. Gives the leaderboards that this begins."""
    rows = [row for row in comparison.rows if row.run.is_outside]
    groups = []
    for own in grouped(rows, lambda row: (row.run, row.steps)):
        level, key = own[0].level([RUN]), f"{own[0].run.name} {own[0].run.facts['variant']}"
        label = describe(level, comparison.names)
        groups.append(Group(own, level, label, key, comparison.intervals))

    # Where a curve ends, there is a leaderboard. Scores without steps join any.
    begun: list[Leaderboard] = []
    for group in sorted(groups, key=lambda group: -(group.rows[0].steps or -1)):
        is_last = group.rows[0].steps == outside.last_step(group.run)
        if is_last and not any(_fits(group, board) for board in boards + begun):
            begun.append(Leaderboard([group], group.run.facts["variant"]))
    for board in boards + begun:
        for group in groups:
            if group in board.groups or not _fits(group, board):
                continue
            if len(group.scores):
                board.groups.append(group)
            else:
                board.notes.append(group.rows[0].remark)
    return begun


def _fits(group: Group, board: Leaderboard) -> bool:
    row = group.rows[0]
    return (
        board.first.is_finished
        and board.variant == row.run.facts["variant"]
        and replace(board.scoring, is_final=True) == row.scoring
        and (row.steps is None or board.steps == {row.steps})
    )


def _name(board: Leaderboard, names_runs: bool) -> str:
    """Such as "with env_params.gravity = 5 after 20,480 steps (unfinished), in “sweep”"."""
    name = f"after {as_steps(board.steps)}" if board.steps else "after an unknown number of steps"
    if board.variant:
        name = f"with {board.variant} {name}"
    remarks = []
    if not board.first.is_finished:
        remarks.append("unfinished")
    elif not board.scoring.is_final:
        remarks.append("scored in training")
    if board.scoring.title != "score":
        remarks.append(f"by {board.scoring.title}")
    if remarks:
        name += f" ({', '.join(remarks)})"
    if names_runs and board.runs:
        name += f", in {quoted(board.runs)}"
    return name
