"""`pj.compare`: runs side by side, as the tables and figures of a paper."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from purejaxppo.analysis import formats, sheets
from purejaxppo.analysis.baselines import read_baselines
from purejaxppo.analysis.benchmark import Benchmark, method_choices
from purejaxppo.analysis.comparison import EVERYTHING, FOLDER, NOTHING, RUN, EnvComparison
from purejaxppo.analysis.scores import check_rank_by
from purejaxppo.analysis.statistics import STATISTICS
from purejaxppo.analysis.tables import RunTables, by_environment, find_directories, read_tables
from purejaxppo.api.results import Run
from purejaxppo.config import UsageError, local_path, settings, unknown_name
from purejaxppo.runs.files import Folder, write_output
from purejaxppo.viz.overview import as_html

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Runs = Run | Folder | Iterable[Run | Folder]
_TABLES = ("ranking", "runs", "curves", "beats", "schedule", *sheets.ACROSS_TASKS)
_PICTURES = (".pdf", ".svg", ".png")


def compare(
    runs: Runs | Mapping[str, Runs],
    *,
    by: str | Sequence[str] | None = None,
    env: str | Sequence[str] | None = None,
    statistic: str = "mean",
    rank_by: str | None = None,
    baselines: Mapping[str, tuple[float, float]] | Folder | None = None,
) -> "Comparison":
    """Compare runs within each environment, and methods over all of them.

    It executes nothing that the runs name.

    Example:
        ```python
        results = pj.compare({"PPO": "runs/clip", "PPO-KL": "runs/kl"})
        results.table("aggregates")
        results.save("profiles", "profiles.pdf")
        ```

    Args:
        runs: A `Run`, a run's folder, a folder of runs, or a list of those. A mapping gives
            each method a name and its runs.
        by: What tells groups and methods apart: one or more settings, `"run"`, `"folder"` (the
            one that holds a run) or `"nothing"`. Without it, a group is one choice of all
            settings in one run, and a method is a choice of the settings that are varied alike
            in several environments.
        env: The environments to keep. Without it, all.
        statistic: How an environment's seeds are combined: `"mean"`, or `"iqm"` for the
            interquartile mean.
        rank_by: The metric that scores a member, with a leading `-` if the lowest is best.
            Without it, the runs' own `rank_by`, or else the return.
        baselines: For each task, the scores that count as 0 and as 1, or a CSV file with the
            columns `task`, `low` and `high`. Without it, the worst and the best member's.

    Returns:
        The comparison, of the runs as they stand now.

    Raises:
        UsageError: A path holds no run, or a name is unknown.
    """
    if isinstance(runs, Mapping):
        by = FOLDER if by is None else by
        tables = [
            replace(run, name=f"{method}/{run.name}", folder=str(method))
            for method, own in runs.items()
            for run in _read(own)
        ] or _read([])
    else:
        tables = _read(runs)
    parts = by_environment(tables)
    kept = _names("env", env, parts) or parts
    check_rank_by([run for name in kept for run in parts[name]], rank_by)
    environments = [EnvComparison(parts[name], rank_by) for name in kept]
    known = [RUN, FOLDER, *(name for each in environments for name in each.all_settings)]
    names = [NOTHING] if by in (NOTHING, [NOTHING]) else _names("by", by, known)
    statistic = settings.choice([*STATISTICS])("statistic", statistic)
    return Comparison(environments, names, statistic, read_baselines(baselines))


class Comparison:
    """Runs side by side, as `compare` returns them. Its tables and figures go by name:

    | Name | A row for each | Figure |
    |---|---|---|
    | `ranking` | Environment and group, with its score | |
    | `runs` | Run | |
    | `curves` | Environment, group, policy and point of a learning curve | Yes |
    | `beats` | Pair of an environment's best 10 groups | |
    | `schedule` | Point of the schedule that population-based training found | |
    | `aggregates` | Method, with its interquartile mean and other statistics over tasks | Yes |
    | `profiles` | Method and threshold of a performance profile | Yes |
    | `improvement` | Pair of methods, with the probability of improvement | Yes |
    | `tasks` | Task and method, with its mean score, raw and normalised | |
    | `scores` | Task, method and seed | |

    The 95% interval of a column `X` is in `X_low` and `X_high`.
    """

    def __init__(
        self, environments: sheets.Environments, by: list[str], statistic: str, baselines: Any
    ) -> None:
        self._environments, self._statistic, self._baselines = environments, statistic, baselines
        self._methods_by, self._by = by, by or [EVERYTHING]

    def table(self, name: str = "ranking", *, metric: str = "episode_return") -> pd.DataFrame:
        """One of the tables.

        Args:
            name: Which one.
            metric: What `curves` shows: any metric that the runs log.

        Returns:
            The table. Its `attrs["caption"]` says what it shows, and what was left out.
        """
        table, caption = self._sheet(name, metric)
        table.attrs["caption"] = caption
        return table

    def plot(
        self, name: str = "curves", *, metric: str = "episode_return", ax: "Axes | None" = None
    ) -> "Figure":
        """Draw `curves`, `aggregates`, `profiles` or `improvement`, for at most the best 8.

        Args:
            name: Which figure.
            metric: What `curves` shows: any metric that the runs log.
            ax: Matplotlib axes to draw on. They take the curves of one environment, and of
                the aggregates, the interquartile mean. Without them, a new figure is made.

        Returns:
            The Matplotlib figure.
        """
        from purejaxppo.viz.benchmark_figures import FIGURES
        from purejaxppo.viz.figure import Choices, draw

        if name == "curves":
            methods: list[str] = []
            with suppress(UsageError):  # where there are methods, each keeps its colour
                methods = self._benchmark.methods
            choices = Choices(metric, self._curves_by, self._statistic)
            return draw(self._environments, choices, ax, methods)
        if name in _TABLES and name not in FIGURES:
            raise UsageError(f"{name} is a table. The figures are curves, {', '.join(FIGURES)}.")
        return FIGURES[settings.choice(["curves", *FIGURES])("figure", name)](self._benchmark, ax)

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
            write_output(path, formats.as_latex(self._sheet(name, metric)))
        elif suffix in _PICTURES:
            import matplotlib.pyplot as plt

            figure, picture = self.plot(name, metric=metric), io.BytesIO()
            # Journals refuse matplotlib's usual Type 3 fonts.
            with plt.rc_context({"pdf.fonttype": 42}):
                figure.savefig(picture, format=suffix[1:], dpi=200)
            plt.close(figure)
            write_output(path, picture.getvalue())
        else:
            raise UsageError(f"{path} must end in .csv, .tex, {', '.join(_PICTURES)}.")
        return path

    @cached_property
    def _benchmark(self) -> Benchmark:
        return Benchmark(self._environments, self._methods_by, self._baselines)

    @cached_property
    def _curves_by(self) -> list[str]:
        """By method where that pools nothing, since its name is the same in every environment."""
        if self._methods_by or len(self._environments) == 1:
            return self._by
        by = method_choices(self._environments)[0]
        is_same = all(len(x.groups(*by)) == len(x.groups(EVERYTHING)) for x in self._environments)
        return by if is_same else self._by

    def _sheet(self, name: str, metric: str) -> formats.Sheet:
        grouped = self._environments, self._by, self._statistic
        match settings.choice(_TABLES)("table", name):
            case "ranking":
                return sheets.ranking(*grouped)
            case "runs":
                return sheets.runs(self._environments)
            case "curves":
                return sheets.curves(self._environments, self._curves_by, self._statistic, metric)
            case "beats":
                return sheets.odds(*grouped)
            case "schedule":
                return sheets.schedule(self._environments)
        return sheets.across_tasks(self._benchmark, name)

    def _repr_html_(self) -> str:
        return as_html("Ranking", self._environments, self._by, self._statistic)

    def __repr__(self) -> str:
        return formats.as_cells(self.table()).to_string(index=False, max_rows=40)


def _read(runs: Any) -> list[RunTables]:
    is_many = isinstance(runs, Iterable) and not isinstance(runs, str | os.PathLike)
    paths = [each.path if isinstance(each, Run) else each for each in (runs if is_many else [runs])]
    if not paths:
        raise UsageError("There are no runs to compare. Name a run, or a folder of runs.")
    return [read_tables(run, name) for name, run in find_directories(paths).items()]


def _names(argument: str, given: Any, known: Iterable[str]) -> list[str]:
    names = [] if given is None else given if settings.is_sequence(given) else [given]
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise unknown_name({"by": "setting", "env": "environment"}[argument], name, known)
    return list(dict.fromkeys(names))
