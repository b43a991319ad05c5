"""Which scores are ranked together, and which count as seeds of one method.

A leaderboard has one task, one step and one kind of score. `by` names the settings that the user
wants to compare. Without `by`, each choice of settings in each run is a group of its own.

With `by`, members that differ in other settings may be *pooled* into one group. That is fair only
over a *balanced design*, in which every group was tried with the same values of those settings.
For example, a full grid of `lr` and `clip` can be compared by `lr`, with all values of `clip` in
each group.

A task is an environment with its options, and a method is one of the things compared. A row is one
member's score, and a group is the rows that count as the seeds of one method. A level is some
settings' names with their values. An outside method is a user's table of scores from another
library or a paper. A verdict is the sentence that says which group won.
A variant is the settings that set a task apart from its plain environment, as text such as
"env_params.gravity = 5".
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, combinations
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
    one_row_per_choice,
)
from purejaxppo.analysis.groups import Group, describe
from purejaxppo.analysis.scores import Scoring
from purejaxppo.analysis.wording import ABSENT, as_steps, counted, listed, quoted, unique

# A setting with more than 12 distinct values is cut into 5 bins.
_MOST_VALUES = 12
_BINS = 5
# To explain why runs don't match, about this many choices of settings are examined.
_MOST_EXAMINED = 30


@dataclass(eq=False)
class Leaderboard:
    """Groups whose scores can be compared with each other."""

    groups: list[Group]
    variant: str = ""  # The environment's variant, such as "env_params.gravity = 5".
    notes: list[str] = field(default_factory=list)
    objection: str = ""  # If the groups get scores but no ranks and no verdict, this says why.
    name: str = ""  # Such as "after 20,480 steps (unfinished)".

    @property
    def rows(self) -> list[Row]:
        """The rows of all its groups."""
        return list(chain.from_iterable(group.rows for group in self.groups))

    @property
    def first(self) -> Row:
        """Its first row."""
        return self.groups[0].rows[0]

    @property
    def scoring(self) -> Scoring:
        """The kind of score that all its rows have."""
        return self.first.scoring

    @property
    def steps(self) -> set[int]:
        """The steps at which it is scored. There are several only if `total_steps` is compared."""
        return {row.steps for row in self.rows if row.steps is not None}

    @property
    def runs(self) -> list[str]:
        """The names of its runs, without the outside methods."""
        return unique(row.run.name for row in self.rows if not row.run.is_outside)

    @property
    def sentence(self) -> str:
        """A sentence that says what a score is."""
        return self.scoring.sentence(unique(row.run for row in self.rows))


class Split(NamedTuple):
    """One environment's scores, sorted into leaderboards."""

    boards: list[Leaderboard]
    notes: list[str]  # What was left out, and why.
    objection: str = ""  # If no runs differ in `by` alone, this says so, and nothing is ranked.


def split(comparison: EnvComparison, by: Sequence[str], runs: set[str] | None = None) -> Split:
    """Sort an environment's scores into leaderboards, the finished and longest first.

    Args:
        comparison: The environment's scores.
        by: What tells groups apart: settings, `RUN`, `FOLDER` or `NOTHING`. It may be empty.
        runs: The names of the runs to keep. By default, all. Outside methods are always kept.
    """
    rows = [row for row in comparison.rows if not row.run.is_outside]
    if runs is not None:
        rows = [row for row in rows if row.run.name in runs]

    grouping = _Grouping(comparison, by)
    boards = grouping.boards(rows)
    if boards or not rows:
        notes = grouping.notes_on_unused(rows, boards)
        objection = ""
    else:
        notes = []
        objection = grouping.why_nothing_matches(rows)
        boards = _Grouping(comparison, by=[]).boards(rows)
        for board in boards:
            board.objection = objection

    boards.sort(key=_board_order)
    boards += _add_outside(comparison, boards)
    name_counts = Counter[str]()
    for board in boards:
        board.notes += unique(row.remark for row in board.rows if row.remark)
        name = _board_name(board, names_runs=bool(by))
        name_counts[name] += 1
        board.name = name if name_counts[name] == 1 else f"{name} ({name_counts[name]})"
    return Split(boards, notes, objection)


def _board_order(board: Leaderboard) -> tuple[bool, int, int]:
    """A sort key that puts finished boards first, and then those with most steps and rows."""
    return not board.first.is_finished, -max(board.steps), -len(board.rows)


class _Grouping:
    """Sorts the rows of runs into leaderboards and groups, for one choice of `by`."""

    def __init__(self, comparison: EnvComparison, by: Sequence[str]) -> None:
        self._comparison = comparison
        self._is_by_given = bool(by)
        self._is_by_settings = not any(name in (RUN, FOLDER, NOTHING) for name in by)
        self._by = [name for name in by if name != NOTHING]

        # These two lists have the settings that vary, but that the user doesn't compare.
        self._task_settings = []
        self._other_settings = []
        for name in comparison.varied:
            if name in by or name == TOTAL_STEPS:
                continue
            if defines_task(name):
                self._task_settings.append(name)
            else:
                self._other_settings.append(name)

    def boards(self, rows: list[Row]) -> list[Leaderboard]:
        """The leaderboards of these rows. A row may be in several, or in none."""
        all_boards = []
        for comparable in grouped(rows, self._conditions):
            if not self._is_by_given:
                boards = [self._board_by_choice(comparable)]
            elif self._is_by_settings:
                boards = self._boards_by_settings(comparable)
            else:
                boards = [self._board_of_methods(comparable)]
            for board in boards:
                board.variant = self._variant(comparable[0])
            all_boards += boards
        return all_boards

    def _conditions(self, row: Row) -> Hashable:
        """What must be equal for two scores to compare: the task, the step and the scoring."""
        steps = None if TOTAL_STEPS in self._by and row.is_finished else row.steps
        return row.level(self._task_settings), steps, row.is_finished, row.scoring

    def _variant(self, row: Row) -> str:
        """The row's settings that define its task, as text such as "env_params.gravity = 5"."""
        given = [name for name in self._task_settings if row.text(name) not in (ABSENT, "none")]
        return describe(row.level(given))

    def _board_by_choice(self, rows: list[Row]) -> Leaderboard:
        """A leaderboard with a group for each choice of settings in each run."""
        groups = []
        for seeds in grouped(rows, lambda row: (row.run, row.level(row.run.grid))):
            names = seeds[0].run.grid
            if len(self._comparison.runs) > 1 or not names:
                names = [RUN, *names]
            groups.append(self._group(seeds, seeds[0].level(names)))
        return Leaderboard(groups)

    def _board_of_methods(self, rows: list[Row]) -> Leaderboard:
        """A leaderboard that compares by `by`, where each method may have settings of its own.

        Nothing is pooled over other settings: each choice of them within a method is a group.
        """
        groups = []
        in_labels = set(self._by)
        for method in grouped(
            rows, lambda row: (row.level(self._by), self._other_swept_settings(row))
        ):
            varied = differing(method, self._other_settings)
            names = unique([*self._by, *self._other_swept_settings(method[0]), *varied])
            in_labels.update(names)
            for seeds in grouped(method, partial(Row.level, names=names)):
                groups.append(self._group(seeds, seeds[0].level(names)))
        return Leaderboard(groups, notes=self._notes_on_differences(rows, in_labels))

    def _other_swept_settings(self, row: Row) -> tuple[str, ...]:
        """The settings besides `by` that the row's run sweeps. Runs pool only if they agree."""
        if not self._by:  # By "nothing", it doesn't matter which run a seed comes from.
            return ()
        return tuple(name for name in self._other_settings if name in row.run.varied)

    def _notes_on_differences(self, rows: list[Row], mentioned: set[str]) -> list[str]:
        """A note on the settings that differ among the rows, and aren't `mentioned` elsewhere."""
        different = differing(one_row_per_choice(rows), self._comparison.values)
        names = [name for name in different if name not in mentioned]
        if not names:
            return []
        return [f"The methods also differ in {listed(names, 8)}."]

    def _boards_by_settings(self, rows: list[Row]) -> list[Leaderboard]:
        """The leaderboards when `by` names settings.

        Each run that sweeps those settings gets a leaderboard. The other runs are put together
        where they differ in those settings alone. But if `by` names the algorithm, the other runs
        all share one leaderboard, since each algorithm may need settings of its own.
        """
        from_sweeps = []
        rest = []
        for row in rows:
            if any(row.text(name) == ABSENT for name in self._by):
                continue
            if all(name in row.run.varied for name in self._by):
                from_sweeps.append(row)
            else:
                rest.append(row)

        boards = self._boards_of_sweeps(from_sweeps)
        if rest and ALGORITHM in self._by:
            return [*boards, self._board_of_methods(rest)]
        # Runs that sweep the same settings are put together first, so that an unrelated sweep
        # which happens to fit doesn't change their leaderboard.
        for same_sweep in grouped(rest, self._other_swept_settings):
            boards += self._matched_boards(same_sweep)
        # The rows that are left over may come from runs that sweep different settings.
        left_over = _unused_rows(rest, boards)
        return boards + self._matched_boards(left_over)

    def _boards_of_sweeps(self, rows: list[Row]) -> list[Leaderboard]:
        """A leaderboard for each run, and one more for runs that repeat the same sweep."""

        def design(sweep: list[Row]) -> Hashable:
            return frozenset(row.level([*self._by, *self._other_settings]) for row in sweep)

        sweeps = grouped(rows, lambda row: row.run)
        boards = [self._pooled_board(sweep) for sweep in sweeps]
        for repeats in grouped(sweeps, design):
            if len(repeats) > 1:
                together = list(chain.from_iterable(repeats))
                boards.append(self._pooled_board(together, key_suffix=", pooled"))
        return boards

    def _matched_boards(self, rows: list[Row]) -> list[Leaderboard]:
        """Leaderboards that each pool a balanced design found among the rows.

        Choices of the other settings are pooled if they were tried with the same values of `by`,
        and with the same seeds.
        """

        def design(choice: list[Row]) -> Hashable:
            return frozenset((row.level(self._by), row.sample) for row in choice)

        boards = []
        choices = grouped(rows, lambda row: row.level(self._other_settings))
        for balanced in grouped(choices, design):
            if differing(balanced[0], self._by):
                boards.append(self._pooled_board(list(chain.from_iterable(balanced))))
        return boards

    def _pooled_board(self, rows: list[Row], key_suffix: str = "") -> Leaderboard:
        """A leaderboard with a group for each value of `by`, and a verdict only if balanced."""
        bins = self._bins(rows)

        def binned_level(row: Row) -> Level:
            return tuple((name, bins.get((name, text), text)) for name, text in row.level(self._by))

        parts = grouped(rows, binned_level)
        groups = [self._group(part, binned_level(part[0]), key_suffix) for part in parts]
        board = Leaderboard(groups)

        pooled = self._pooled_settings(rows, parts)
        designs = set()
        for part in parts:
            designs.add(frozenset(row.level(pooled) for row in part))
        if len(designs) > 1:
            board.objection = f"No verdict: the rows also differ in {listed(pooled)}."
        elif pooled:
            runs = quoted(board.runs)
            board.notes.append(f"In {runs}, each row pools the same values of {listed(pooled)}.")
        if ALGORITHM in self._by:
            board.notes += self._notes_on_differences(rows, {*self._by, *pooled})
        return board

    def _pooled_settings(self, rows: list[Row], parts: list[list[Row]]) -> list[str]:
        """The other settings that must be balanced among the `parts`, which divide the `rows`."""
        if ALGORITHM not in self._by:
            return differing(rows, self._other_settings)
        # Algorithms may have settings of their own, so only differences within a group count.
        within_parts = set()
        for part in parts:
            within_parts.update(differing(part, self._other_settings))
        return [name for name in self._other_settings if name in within_parts]

    def _bins(self, rows: list[Row]) -> dict[tuple[str, str], str]:
        """For a setting with too many values, each value's bin, such as "0.1 to 0.2".

        The keys are pairs of the setting's name and the value as text.
        """
        bins = {}
        for name in self._by:
            values = self._comparison.values[name].to_numpy()
            by_text = pd.Series({row.text(name): values[row.position] for row in rows})
            if len(by_text) <= _MOST_VALUES or not by_text.map(is_number).all():
                continue
            by_text = by_text.astype(float).sort_values()
            for _, in_bin in by_text.groupby(pd.qcut(by_text, _BINS, labels=False)):
                texts = in_bin.index
                for text in texts:
                    bins[name, text] = f"{texts[0]} to {texts[-1]}"
        return bins

    def _group(self, rows: list[Row], level: Level, key_suffix: str = "") -> Group:
        """The `Group` of these rows, labelled by the settings in `level`."""
        first = rows[0]
        label = describe(level or first.level([ALGORITHM]), self._comparison.names)
        key = describe(first.level([RUN, *first.run.grid])) + key_suffix
        return Group(rows, level, label, key, self._comparison.intervals)

    def notes_on_unused(self, rows: list[Row], boards: list[Leaderboard]) -> list[str]:
        """For each run with rows that are in none of the `boards`, a sentence on why."""
        used = list(chain.from_iterable(board.rows for board in boards))
        notes = []
        for unused in grouped(_unused_rows(rows, boards), lambda row: row.run):
            run = unused[0].run
            who = f"“{run.name}”"
            if len(unused) < len(run.summary):
                who = f"{counted(len(unused), 'member')} of {who}"

            differences = [self._differences(unused[0], other) for other in _example_rows(used)]
            fewest = min(differences, key=len)
            if fewest:
                reason = f"of a difference in {listed(fewest)}"
            else:
                reason = f"nothing else differs from it in {listed(self._by)} alone"
            notes.append(f"Left out: {who}, because {reason}.")
        return notes

    def why_nothing_matches(self, rows: list[Row]) -> str:
        """A sentence on why these rows give no leaderboard."""
        asked = listed(self._by)
        if not differing(rows, self._by):
            return f"No verdict: no runs differ in {asked}."
        differences = []
        for first, second in combinations(_example_rows(rows), 2):
            if first.level(self._by) != second.level(self._by):
                differences.append(self._differences(first, second))
        fewest = min(differences, key=len, default=[])
        others = listed(fewest, 8) if fewest else "other settings"
        return f"No verdict: the runs that differ in {asked} also differ in {others}."

    def _differences(self, first: Row, second: Row) -> list[str]:
        """The names of what two rows differ in, apart from `by`."""
        names = differing([first, second], [*self._task_settings, *self._other_settings])
        if first.steps != second.steps:
            names.append("steps")
        elif first.scoring != second.scoring:
            names.append("the kind of score")
        return names


def _unused_rows(rows: list[Row], boards: Iterable[Leaderboard]) -> list[Row]:
    """The rows that are in none of the leaderboards."""
    used: set[int] = set()
    for board in boards:
        used.update(row.position for row in board.rows)
    return [row for row in rows if row.position not in used]


def _example_rows(rows: list[Row]) -> list[Row]:
    """A row for each of the first few choices of settings in each run."""
    by_run = grouped(one_row_per_choice(rows), lambda row: row.run)
    per_run = max(_MOST_EXAMINED // len(by_run), 1)
    examples = []
    for choices in by_run:
        examples += choices[:per_run]
    return examples


def _add_outside(comparison: EnvComparison, boards: list[Leaderboard]) -> list[Leaderboard]:
    """Add each outside method to the `boards` at whose step it has a score.

    Returns:
        A new leaderboard for each step at which an outside curve ends, if none of `boards` fits.
    """
    groups = _outside_groups(comparison)
    new_boards: list[Leaderboard] = []
    # Scores without steps come last, since they can join a leaderboard of any step.
    for group in sorted(groups, key=lambda group: group.rows[0].steps or -1, reverse=True):
        is_end_of_curve = group.rows[0].steps == outside.last_step(group.run)
        if is_end_of_curve and not any(_fits_board(group, board) for board in boards + new_boards):
            new_boards.append(Leaderboard([group], variant=group.run.facts["variant"]))

    for board in boards + new_boards:
        for group in groups:
            if group in board.groups or not _fits_board(group, board):
                continue
            if len(group.scores) > 0:
                board.groups.append(group)
            else:
                board.notes.append(group.rows[0].remark)
    return new_boards


def _outside_groups(comparison: EnvComparison) -> list[Group]:
    """A group for each outside method at each step where it was read."""
    rows = [row for row in comparison.rows if row.run.is_outside]
    groups = []
    for seeds in grouped(rows, lambda row: (row.run, row.steps)):
        run = seeds[0].run
        level = seeds[0].level([RUN])
        label = describe(level, comparison.names)
        key = f"{run.name} {run.facts['variant']}"
        groups.append(Group(seeds, level, label, key, comparison.intervals))
    return groups


def _fits_board(group: Group, board: Leaderboard) -> bool:
    """Whether an outside group has the leaderboard's task, metric and step."""
    row = group.rows[0]
    return (
        board.first.is_finished
        and board.variant == row.run.facts["variant"]
        and replace(board.scoring, is_final=True) == row.scoring
        and (row.steps is None or board.steps == {row.steps})
    )


def _board_name(board: Leaderboard, names_runs: bool) -> str:
    """A leaderboard's name, such as "after 20,480 steps (unfinished), in “sweep”"."""
    name = f"after {as_steps(board.steps)}"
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
