"""`pj.compare`: runs side by side, as the tables and figures of a paper.

A method is one of the things compared, such as an algorithm. A task is an environment with its
options, and a study is a set of methods that all have scores on the same tasks. Outside scores come
from another library or a paper.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import pandas as pd

from purejaxppo.analysis import formats, sheets, sources
from purejaxppo.analysis.benchmark import Benchmark
from purejaxppo.analysis.comparison import FOLDER, NOTHING, RUN
from purejaxppo.analysis.latex import as_latex
from purejaxppo.analysis.methods import Environments, Study, find_studies
from purejaxppo.analysis.outside import OutsideTable, read_outside
from purejaxppo.analysis.statistics import STATISTICS
from purejaxppo.analysis.tables import RunTables
from purejaxppo.analysis.wording import clean_name
from purejaxppo.api.results import Run
from purejaxppo.config import UsageError, local_path, settings, unknown_name
from purejaxppo.config.writing import write_output
from purejaxppo.runs.files import Folder
from purejaxppo.viz.overview import as_html

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Runs: TypeAlias = Run | sources.Source | Iterable[Run | sources.Source]
_TABLES = ("ranking", "runs", "seeds", "curves", "beats", "schedule", *sheets.ACROSS_TASKS)
_PICTURES = (".pdf", ".svg", ".png")


def compare(
    runs: Runs | Mapping[str, Runs],
    *,
    by: str | Sequence[str] | None = None,
    env: str | Sequence[str] | None = None,
    statistic: str = "mean",
    rank_by: str | None = None,
    baselines: Mapping[str, tuple[float, float]] | Folder | None = None,
    intervals: str = "student",
    names: Mapping[str, str] | None = None,
    study: int | str | None = None,
    same_code: bool = False,
) -> "Comparison":
    """Compare runs within each environment, and methods over all of them.

    Scores are ranked together only if they are from one task and one step. A method's score pools
    the values of another setting only if the design is balanced, so that every method was tried
    with the same values. It executes nothing that the runs name.

    Example:
        ```python
        results = pj.compare({"PPO": "runs/clip", "PPO-KL": "runs/kl"})
        results.table("aggregates")
        results.save("profiles", "profiles.pdf")
        ```

    Args:
        runs: A `Run`, a run's folder, a folder of runs, a table of outside scores, or a list of
            those. A table is a DataFrame or a CSV file with the columns `method`, `task`, `seed`,
            `score`, and for curves `step`. A mapping gives each method a name and its runs.
        by: What tells methods apart: one or more settings, `"run"`, `"folder"` (the
            one that holds a run) or `"nothing"`, which pools the runs that differ only in their
            seeds. Without it, a method is one choice of all settings in one run.
        env: The environments to keep. Without it, all.
        statistic: How an environment's seeds are combined: `"mean"`, or `"iqm"` for the
            interquartile mean.
        rank_by: The metric that scores a member, with a leading `-` if the lowest is best.
            Without it, the runs' own `rank_by`, or else the return.
        baselines: For each task, the scores that count as 0 and as 1, or a CSV file with the
            columns `task`, `low` and `high`. Without it, the worst and the best member's.
        intervals: How confidence intervals are computed. `"student"` is valid with as few as 3
            seeds. `"bootstrap"` is rliable's percentile bootstrap, which is too narrow with so few.
        names: Other names for methods, runs or settings' values, as in `{"mine.py": "Ours"}`.
        study: Where the runs hold several studies across tasks, the number of the one to keep,
            or a part of its name. Without it, a table has them all.
        same_code: Vouch that runs of releases up to 0.2, which recorded only the name of your
            code, trained with the same code as the other runs that name it.

    Returns:
        The comparison, of the runs as they stand now.

    Raises:
        UsageError: A path holds no run, a table can't be read, or a name is unknown.
    """
    rules = sources.read_rules(rank_by, baselines, intervals, names, same_code)
    statistic = settings.choice(list(STATISTICS))("statistic", statistic)
    if isinstance(runs, Mapping) and len(runs) > 0:
        tables, outside = _read_methods(runs, rules)
        if by is None:
            by = FOLDER
    else:
        folders, outside = sources.sort_sources(_as_sources(runs))
        tables = sources.read_runs(sources.find_directories(folders), rules)

    environments = sources.environments(tables, read_outside(outside), rules)
    sources.check_names(environments, rules.names)
    kept = _keep_environments(environments, env)
    return Comparison(kept, _grouping(by, kept), statistic, rules.baselines, study)


def _read_methods(
    runs_by_method: Mapping[str, Runs], rules: sources.Rules
) -> tuple[list[RunTables], list[OutsideTable]]:
    """Read each run as if it were in a folder with its method's name."""
    directories = {}
    method_by_run = {}
    outside = []
    for given_name, runs in runs_by_method.items():
        method = clean_name(str(given_name))
        folders, outside_tables = sources.sort_sources(_as_sources(runs))
        outside += outside_tables
        for run_name, directory in sources.find_directories(folders).items():
            name = f"{method}/{run_name}"
            if name in directories:  # The method's name was given in two spellings.
                name = f"{method}/{directory.path}"
            directories[name] = directory
            method_by_run[name] = method

    tables = []
    for run in sources.read_runs(directories, rules):
        tables.append(replace(run, folder=method_by_run[run.name]))
    return tables, outside


def _keep_environments(environments: Environments, env: Any) -> Environments:
    """The environments that `env` names, each with all its versions, or all if it names none."""
    by_name = {environment.env: environment for environment in environments}
    wanted_names = _checked_names("environment", env, by_name)
    if not wanted_names:
        wanted_names = list(by_name)
    kept = {}
    for wanted in wanted_names:
        for name, environment in by_name.items():
            if name == wanted or name.startswith(f"{wanted} (version "):
                kept[name] = environment
    return list(kept.values())


def _grouping(by: Any, environments: Environments) -> list[str]:
    """The argument `by` of `compare`, checked, as a list of names that tell methods apart."""
    if by in (NOTHING, [NOTHING]):
        return [NOTHING]
    known = [RUN, FOLDER]
    for environment in environments:
        known.extend(environment.values)
    return _checked_names("setting", by, known)


class Comparison:
    """Runs side by side, as `compare` returns them. Its tables and figures go by name:

    | Name | A row for each | Figure |
    |---|---|---|
    | `ranking` | Method, with its score, and its `study` where not all methods compare | |
    | `runs` | Run | |
    | `seeds` | Method, task, seed and step, with its score | |
    | `curves` | Environment, method, policy and point of a learning curve | Yes |
    | `beats` | Pair of a ranking's best 10 methods | |
    | `schedule` | Point of the schedule that population-based training found | |
    | `aggregates` | Method, with its interquartile mean and other statistics over tasks | Yes |
    | `profiles` | Method and threshold of a performance profile | Yes |
    | `improvement` | Pair of methods, with the probability of improvement | Yes |
    | `tasks` | Task and method, with its mean score, raw and normalised | |
    | `scores` | Task, method and seed | |

    The 95% interval of a column `X` is in `X_low` and `X_high`.
    """

    def __init__(
        self,
        environments: Environments,
        by: list[str],
        statistic: str,
        baselines: Any,
        study: int | str | None = None,
    ) -> None:
        self._environments = environments
        self._by = by
        self._statistic = statistic
        self._baselines = baselines
        self._study = study

    def table(self, name: str = "ranking", *, metric: str = "episode_return") -> pd.DataFrame:
        """One of the tables.

        Args:
            name: Which one.
            metric: What `curves` shows: any metric that the runs log.

        Returns:
            The table. Its `attrs["caption"]` says what it shows and who won, and `attrs["notes"]`
            lists what was left out.
        """
        sheet = self._sheet(name, metric)
        sheet.table.attrs["caption"] = " ".join([sheet.caption, *sheet.verdicts])
        sheet.table.attrs["notes"] = list(sheet.notes)
        return sheet.table

    def plot(
        self, name: str = "curves", *, metric: str = "episode_return", ax: "Axes | None" = None
    ) -> "Figure":
        """Draw `curves`, `aggregates`, `profiles` or `improvement`, for at most the best 8.

        Args:
            name: Which figure.
            metric: What `curves` shows: any metric that the runs log.
            ax: Matplotlib axes to draw on. They have room for the curves of one environment, or
                for the interquartile mean alone of the aggregates. Without them, a new figure is
                made.

        Returns:
            The Matplotlib figure.
        """
        from purejaxppo.viz.benchmark_figures import FIGURES
        from purejaxppo.viz.figure import Choices, draw

        if name == "curves":
            methods: list[str] = []
            # If the runs make a study, each method gets the colour that it has in other figures.
            with suppress(UsageError):
                methods = self._benchmarks[0].methods
            choices = Choices(metric, self._curves_by, self._statistic)
            return draw(self._environments, choices, ax, methods)
        if name in _TABLES and name not in FIGURES:
            raise UsageError(f"{name} is a table. The figures are curves, {', '.join(FIGURES)}.")
        name = settings.choice(["curves", *FIGURES])("figure", name)
        if len(self._studies) > 1:
            raise UsageError(f"A figure shows one study. {_how_to_choose(self._studies)}")
        draw_study = FIGURES[name]
        return draw_study(self._benchmarks[0], ax)

    def save(self, name: str, path: Folder, *, metric: str = "episode_return") -> Path:
        """Write a table or a figure to a file.

        Args:
            name: Which one.
            path: Its ending chooses the form: `.csv` or `.tex` for a table, and `.pdf`, `.svg`
                or `.png` for a figure.
            metric: What `curves` shows: any metric that the runs log.

        Returns:
            The file's path.
        """
        path = local_path(path)
        suffix = path.suffix.lower()
        if suffix == ".csv":
            table = self._sheet(name, metric).table
            write_output(path, formats.BYTE_ORDER_MARK + formats.as_csv(table))
        elif suffix == ".tex":
            latex = as_latex(self._sheet(name, metric))
            write_output(path, latex.text())
        elif suffix in _PICTURES:
            from purejaxppo.viz.figure import as_picture

            figure = self.plot(name, metric=metric)
            write_output(path, as_picture(figure, suffix.removeprefix(".")))
        else:
            raise UsageError(f"{path} must end in .csv, .tex, {', '.join(_PICTURES)}.")
        return path

    @cached_property
    def _studies(self) -> list[Study]:
        """The studies across tasks that the argument `study` keeps."""
        studies = find_studies(self._environments, self._by)
        if self._study is None:
            return studies
        asked = str(self._study)
        if asked.isdecimal():
            kept = [study for number, study in enumerate(studies, 1) if number == int(asked)]
        else:
            kept = [study for study in studies if asked in study.name]
        if not kept:
            raise UsageError(f"There is no study {self._study!r}. {_how_to_choose(studies)}")
        return kept

    @cached_property
    def _benchmarks(self) -> list[Benchmark]:
        return [Benchmark(self._environments, study, self._baselines) for study in self._studies]

    @cached_property
    def _curves_by(self) -> Sequence[str]:
        """The names of the settings whose values each get a learning curve.

        A study's methods have the same names on every task, which makes a better legend. So the
        study's grouping is used, if it puts the same members together.
        """
        if len(self._environments) > 1:
            with suppress(UsageError):  # The runs may make no study.
                study_by = self._studies[0].by
                if self._member_groups(study_by) == self._member_groups(self._by):
                    return study_by
        return self._by

    def _member_groups(self, by: Sequence[str]) -> list[set[tuple[int, ...]]]:
        """For each environment, the groups of members that `by` makes."""
        groups = []
        for ranked in self._ranked(by):
            groups.append({group.members for group in ranked.labelled().values()})
        return groups

    def _ranked(self, by: Sequence[str]) -> list[sheets.Ranked]:
        return sheets.rank_all(self._environments, by, self._statistic)

    def _sheet(self, name: str, metric: str) -> formats.Sheet:
        """The table called `name`, with its caption and notes. `metric` is for the curves."""
        match settings.choice(_TABLES)("table", name):
            case "ranking":
                return sheets.ranking(self._ranked(self._by), self._by, self._statistic)
            case "runs":
                return sheets.runs(self._environments)
            case "seeds":
                return sheets.seeds(self._environments)
            case "curves":
                return sheets.curves(self._ranked(self._curves_by), self._statistic, metric)
            case "beats":
                return sheets.odds(self._ranked(self._by))
            case "schedule":
                return sheets.schedule(self._environments)
            case _:
                return sheets.across_tasks(self._benchmarks, name)

    def _repr_html_(self) -> str:
        return as_html("Ranking", self._environments, self._by, self._statistic)

    def __repr__(self) -> str:
        table = self.table()
        cells = formats.as_cells(table).to_string(index=False, max_rows=40)
        return f"{cells}\n{formats.words_below(table)}"


def _how_to_choose(studies: Sequence[Study]) -> str:
    """A sentence for an error, which lists the studies and says how to choose one."""
    numbered = "; ".join(f"{number}: {study.name}" for number, study in enumerate(studies, 1))
    return f"Choose one with study= or --study, by its number or a part of its name. {numbered}."


def _as_sources(runs: Any) -> list[sources.Source]:
    """One source or several as a list, in which each `Run` is replaced by its folder."""
    if isinstance(runs, str | pd.DataFrame) or not isinstance(runs, Iterable):
        runs = [runs]
    return [source.path if isinstance(source, Run) else source for source in runs]


def _checked_names(noun: str, given: Any, known: Iterable[str]) -> list[str]:
    """None, one name or several as a list without repeats. An error calls a name a `noun`."""
    if given is None:
        return []
    names = given if settings.is_sequence(given) else [given]
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise unknown_name(noun, name, known)
    return list(dict.fromkeys(names))
