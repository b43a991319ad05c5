"""The studies over several tasks that some runs hold. All are found, and none is chosen.

A *task* is an environment with its options and parameters. A *study* is a set of methods, each
with a score on each of its tasks, from one leaderboard for each task.

A method is one of the things compared, and `by` names the settings that tell methods apart. A
leaderboard ranks the scores on one task after equal steps, with a group of seeds for each method.
An outside method is a user's table of scores from another library or a paper.
A variant is the settings that set a task apart from its plain environment, as text such as
"env_params.gravity = 5".
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, combinations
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
from purejaxppo.analysis.tables import RunTables
from purejaxppo.analysis.wording import as_steps, listed, quoted, unique
from purejaxppo.config import UsageError

Environments = Sequence[EnvComparison]
_MOST_NAMED = 12  # A note names at most this many runs, methods or tasks.


class Entry(NamedTuple):
    """One task's leaderboard."""

    env: str
    task: str
    board: Leaderboard
    groups: dict[str, Group]  # By method.


class Study(NamedTuple):
    """Some methods, each with a score on each of some tasks."""

    by: Sequence[str]  # What tells the methods apart.
    entries: list[Entry]  # One for each task.
    is_one_run: bool = False  # Whether it is a single run's sweep over tasks and methods.
    suffix: str = ""  # A number, if another study would have the same name.

    @property
    def methods(self) -> list[str]:
        """The methods' names."""
        return list(self.entries[0].groups)

    @property
    def groups(self) -> list[Group]:
        """Each method's seeds on each task."""
        return list(chain.from_iterable(entry.groups.values() for entry in self.entries))

    @property
    def runs(self) -> list[str]:
        """The names of its runs, without the outside methods."""
        names = []
        for group in self.groups:
            if not group.run.is_outside:
                names += group.runs
        return unique(names)

    @property
    def is_finished(self) -> bool:
        """Whether training has ended on every task."""
        return all(entry.board.first.is_finished for entry in self.entries)

    @property
    def name(self) -> str:
        """The study's title, such as "“sweep” by lr, on 3 tasks after 2,048 steps"."""
        name = f"{quoted(self.runs, 3)} by {listed(self.by)}" if self.runs else "Outside scores"
        name += f", on {len(self.entries)} tasks"
        steps = set()
        for entry in self.entries:
            steps |= entry.board.steps
        if steps:
            name += f" after {as_steps(steps)}"
        if not self.is_finished:
            name += " (unfinished)"
        return name + self.suffix


def find_studies(environments: Environments, by: Sequence[str]) -> list[Study]:
    """All studies, the finished and longest first.

    Args:
        environments: The scores in each environment.
        by: What tells methods apart. If it is empty, they may differ in whatever the user varied.

    Raises:
        UsageError: No method has scores on two tasks.
    """
    studies = _studies_of_runs(environments, by)
    if not studies:
        studies = _studies(environments, [RUN], runs=set(), outside_alone=True)
    if not studies:
        raise _no_study_error(environments, by)

    numbered = []
    name_counts = Counter[str]()
    for study in sorted(_without_redundant(studies), key=_study_order):
        name_counts[study.name] += 1
        if name_counts[study.name] > 1:
            study = study._replace(suffix=f" ({name_counts[study.name]})")
        numbered.append(study)
    return numbered


def left_out(environments: Environments, study: Study) -> list[str]:
    """Notes on the tasks, methods and runs that the `study` lacks, and on its leaderboards."""
    tasks = {entry.task for entry in study.entries}
    missing_tasks = [task for task in _all_tasks(environments) if task not in tasks]

    used = set(chain.from_iterable(group.runs for group in study.groups))
    unused = [run for run in all_runs(environments) if run.name not in used]
    missing_runs = [run.name for run in unused if not run.is_outside]
    missing_methods = [run.name for run in unused if run.is_outside]
    for entry in study.entries:
        for group in entry.board.groups:
            if group not in entry.groups.values():
                missing_methods.append(group.label)

    notes = []
    if missing_tasks:
        names = quoted(missing_tasks, _MOST_NAMED)
        notes.append(f"Left out, since not every method has a score there: {names}.")
    if missing_methods:
        names = quoted(missing_methods, _MOST_NAMED)
        notes.append(f"Left out, for lack of a score on every task: {names}.")
    if missing_runs:
        notes.append(f"These runs aren't in this study: {quoted(missing_runs, _MOST_NAMED)}.")
    return notes + _notes_on_tasks(study) + environment_notes(environments)


def all_runs(environments: Environments) -> list[RunTables]:
    """The runs of all `environments`. One that sweeps `env` comes once for each."""
    return list(chain.from_iterable(comparison.runs for comparison in environments))


def environment_notes(environments: Environments) -> list[str]:
    """The notes of all `environments`, each once."""
    return unique(chain.from_iterable(comparison.notes for comparison in environments))


def name_of_all(environments: Environments) -> str:
    """The name of the only one of the `environments`, or else a count such as "3 environments"."""
    if len(environments) == 1:
        return environments[0].env
    return f"{len(environments)} environments"


def task_name(env: str, variant: str) -> str:
    """A task's name, such as "Ant, env_params.gravity = 5", or `env` if `variant` is empty."""
    return f"{env}, {variant}" if variant else env


def _study_order(study: Study) -> tuple[bool, int, int, int]:
    """A sort key that puts finished studies first, and then those that trained longest."""
    steps = [max(entry.board.steps, default=0) for entry in study.entries]
    return not study.is_finished, -min(steps), max(steps), -len(study.entries)


def _notes_on_tasks(study: Study) -> list[str]:
    """The notes of the study's leaderboards. One that holds on only some tasks names those."""
    tasks_by_note: dict[str, list[str]] = {}
    for entry in study.entries:
        task_notes = [entry.board.sentence, *entry.board.notes]
        for method, group in entry.groups.items():
            if len(group.runs) > 1:
                runs = quoted(group.runs, _MOST_NAMED)
                task_notes.append(f"“{method}” pools the seeds of {runs}.")
        for note in task_notes:
            tasks_by_note.setdefault(note, []).append(entry.task)

    notes = []
    for note, tasks in tasks_by_note.items():
        if len(tasks) == len(study.entries):
            notes.append(note)
        else:
            notes.append(f"{listed(tasks)}: {note}")
    return notes


def _all_tasks(environments: Environments) -> list[str]:
    names = []
    for comparison in environments:
        for board in split(comparison, by=[]).boards:
            names.append(task_name(comparison.env, board.variant))
    return unique(names)


def _studies_of_runs(environments: Environments, by: Sequence[str]) -> list[Study]:
    """The studies from every way to tell the runs' methods apart. Some may repeat others."""
    runs = {run.name for run in all_runs(environments) if not run.is_outside}
    sweeps = _sweeps_over_tasks(environments)

    # A run that sweeps both tasks and methods is a study by itself.
    studies = []
    other_runs = set(runs)
    for run, swept in sweeps.items():
        if set(by) <= set(swept):
            for study in _studies(environments, by or swept, {run}):
                studies.append(study._replace(is_one_run=True))
            other_runs.remove(run)

    if by:
        studies += _studies(environments, by, other_runs)
        studies += _studies(environments, by, runs)
        return studies

    # Other runs may have taken a sweep to further tasks.
    for names in unique(tuple(swept) for swept in sweeps.values()):
        studies += _studies(environments, names, runs)
    studies += _studies_by_settings(environments, other_runs)
    folders = {run.folder for run in all_runs(environments) if run.folder}
    if len(folders) > 1:
        studies += _studies(environments, [FOLDER], runs)
    studies += _studies(environments, [RUN], runs)
    return studies


def _sweeps_over_tasks(environments: Environments) -> dict[str, list[str]]:
    """The runs that hold several tasks and several methods, with the settings of those methods."""
    env_counts = Counter(run.name for run in all_runs(environments))
    sweeps = {}
    for run in all_runs(environments):
        method_settings = [name for name in run.varied if not defines_task(name)]
        has_variants = any(defines_task(name) for name in run.varied)
        if method_settings and (env_counts[run.name] > 1 or has_variants):
            sweeps[run.name] = method_settings
    return sweeps


def _studies_by_settings(environments: Environments, runs: set[str]) -> list[Study]:
    """The studies whose methods differ in the settings that the runs vary on several tasks.

    A setting that has one value on each task doesn't make a method: it was tuned for the task.
    """
    task_counts = Counter[str]()
    for comparison in environments:
        task_settings = [name for name in comparison.varied if defines_task(name)]
        rows = [row for row in comparison.rows if row.run.name in runs and not row.run.is_outside]
        for same_task in grouped(rows, partial(Row.level, names=task_settings)):
            task_counts.update(varied_settings(same_task))
    names = sorted(name for name, count in task_counts.items() if count > 1 and name != TOTAL_STEPS)

    studies = _studies(environments, names, runs) if names else []
    compares_methods = any(len(study.methods) > 1 for study in studies)
    if len(names) > 1 and not compares_methods:
        for name in names:
            studies += _studies(environments, [name], runs)
    return studies + _studies(environments, [ALGORITHM], runs)


def _studies(
    environments: Environments, by: Sequence[str], runs: set[str], outside_alone: bool = False
) -> list[Study]:
    """The studies in which the methods of `runs` differ in `by`.

    The runs' methods decide which tasks a study has, so an outside method never takes a task away.
    With `outside_alone`, the outside methods decide.
    """
    entries = list(_entries(environments, by, runs))
    studies = []
    for methods in _sets_of_methods(entries, outside_alone):
        with_all_methods = [entry for entry in entries if methods <= entry.groups.keys()]
        by_task = grouped(with_all_methods, lambda entry: entry.task)
        if len(by_task) > 1:
            for chosen in _choices_of_boards(by_task):
                studies.append(_study_of_shared_methods(by, chosen))
    return studies


def _entries(environments: Environments, by: Sequence[str], runs: set[str]) -> Iterator[Entry]:
    """Yield an `Entry` for each leaderboard with a score. It keeps only complete groups.

    A group is complete if each of its seeds has a score or has diverged.
    """
    for comparison in environments:
        for board in split(comparison, by, runs).boards:
            if board.objection or not any(row.has_score for row in board.rows):
                continue
            groups = {}
            for group in board.groups:
                if all(row.has_score or row.diverged for row in group.rows):
                    groups[group.label] = group
            yield Entry(comparison.env, task_name(comparison.env, board.variant), board, groups)


def _sets_of_methods(entries: list[Entry], outside_alone: bool) -> list[frozenset[str]]:
    """The methods of each leaderboard, and those that any two share. The largest set is first."""
    of_boards = set()
    for entry in entries:
        methods = []
        for method, group in entry.groups.items():
            if group.run.is_outside == outside_alone:
                methods.append(method)
        of_boards.add(frozenset(methods))
    shared = {first & second for first, second in combinations(of_boards, 2)}
    candidates = [methods for methods in of_boards | shared if methods]
    return sorted(candidates, key=lambda methods: (-len(methods), sorted(methods)))


def _choices_of_boards(by_task: list[list[Entry]]) -> Iterator[list[Entry]]:
    """The ways to take one leaderboard of each task. A task's longest comes first in its list.

    Each budget of steps gives one way, and so does each repeat with that budget. Tasks may also
    have budgets of their own, so the longest leaderboards of all tasks give another way.
    """
    budgets = unique(frozenset(entry.board.steps) for entry in chain.from_iterable(by_task))
    # For each budget and each task, these are the task's leaderboards with that budget.
    by_budget = []
    for budget in budgets:
        by_budget.append([_with_budget(entries, budget) for entries in by_task])
    has_common_budget = any(all(matches_by_task) for matches_by_task in by_budget)

    for matches_by_task in by_budget:
        options = []
        for entries, matches in zip(by_task, matches_by_task, strict=True):
            if matches:
                options.append(matches)
            elif not has_common_budget:
                options.append(entries[:1])
        if len(options) < 2:
            continue
        for repeat in range(max(len(matches) for matches in options)):
            # A task with fewer repeats gives its first leaderboard again.
            yield [matches[repeat] if repeat < len(matches) else matches[0] for matches in options]
    yield [entries[0] for entries in by_task]


def _with_budget(entries: list[Entry], budget: frozenset[int]) -> list[Entry]:
    """The entries whose leaderboards are scored at exactly the steps in `budget`."""
    return [entry for entry in entries if entry.board.steps == budget]


def _study_of_shared_methods(by: Sequence[str], entries: list[Entry]) -> Study:
    """A study of these tasks, with only the methods that all of them have."""
    methods = []
    for method in entries[0].groups:
        if all(method in entry.groups for entry in entries):
            methods.append(method)
    kept = []
    for entry in entries:
        groups = {method: entry.groups[method] for method in methods}
        kept.append(entry._replace(groups=groups))
    return Study(by, kept)


def _without_redundant(studies: list[Study]) -> list[Study]:
    """Drop each study whose scores are all in another, unless it is one run's own sweep."""
    by_scores: dict[frozenset[object], Study] = {}
    compared_runs = set()
    for study in studies:
        by_scores.setdefault(_score_keys(study), study)
        if len(study.methods) > 1:
            for group in study.groups:
                compared_runs.update(group.runs)

    kept = []
    for scores, study in by_scores.items():
        is_part_of_another = any(scores < other for other in by_scores)
        if is_part_of_another and not study.is_one_run:
            continue
        # A study of one method compares nothing. If others do, it needs a reason to be shown.
        if len(study.methods) == 1 and compared_runs and not _is_new_method(study, compared_runs):
            continue
        kept.append(study)
    return kept


def _score_keys(study: Study) -> frozenset[object]:
    """A key for each score in the study: its task, its members and its step."""
    keys = []
    for entry in study.entries:
        for group in entry.groups.values():
            keys.append((entry.task, group.members, group.rows[0].steps))
    return frozenset(keys)


def _is_new_method(study: Study, compared_runs: set[str]) -> bool:
    """Whether a study's only method is compared nowhere, and has equal settings on all tasks."""
    if not compared_runs.isdisjoint(study.groups[0].runs):
        return False
    varied = varied_settings([group.rows[0] for group in study.groups])
    return all(name in ("env", TOTAL_STEPS) or defines_task(name) for name in varied)


def _no_study_error(environments: Environments, by: Sequence[str]) -> UsageError:
    """The error that explains why the runs hold no study."""
    if by:
        sentences = [f"No methods that differ in {listed(by)} have scores on two tasks."]
    else:
        sentences = ["No method has scores on two tasks."]
    for comparison in environments:
        boards, notes, _ = split(comparison, by)
        objections = unique(board.objection for board in boards if board.objection)
        for note in objections + notes:
            sentences.append(f"{comparison.env}: {note}")
    sentences += environment_notes(environments)
    sentences.append("Train the same methods in another environment, or file each in a folder.")
    return UsageError(" ".join(sentences))
