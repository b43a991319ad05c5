"""Runs on disk as the report's page."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from purejaxppo.analysis.baselines import read_baselines
from purejaxppo.analysis.comparison import EnvComparison
from purejaxppo.analysis.scores import check_rank_by
from purejaxppo.analysis.tables import by_environment, find_directories, read_tables
from purejaxppo.config import UsageError, local_path
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.runs.files import Folder, write_output
from purejaxppo.viz.page import build_page
from purejaxppo.viz.page.content import page_content, tasks_content
from purejaxppo.viz.page.environment import environment_content
from purejaxppo.viz.page.previews import Previews

_USUAL_REPLAYS, _MOST_REPLAYS = 3, 8


def write_report(
    paths: Sequence[Folder], out: Folder | None, replay: bool, run_code: bool,
    rank_by: str | None = None, baselines: Any = None,
) -> Path:  # fmt: skip
    directories, baselines = find_directories(paths), read_baselines(baselines)
    first, *others = directories.values()
    path = (Path() if others else first.path) / "report.html" if out is None else local_path(out)
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"A report's name must end in .html, which {path} doesn't.")
    runs = [read_tables(directory, name) for name, directory in directories.items()]
    check_rank_by(runs, rank_by)
    compared = [EnvComparison(own, rank_by) for own in by_environment(runs).values()]
    content = page_content({x.env: [run.name for run in x.runs] for x in compared}, compared)
    content["env"] = compared[0].env
    content["pages"] = [environment_content(each, share=1 / len(compared)) for each in compared]
    if content["hasTasks"]:
        content["tasks"] = tasks_content(compared, baselines)
    if replay:
        _add_replays(content["pages"], directories, Previews(run_code))
    write_output(path, build_page(content))
    return path


def _add_replays(
    pages: list[dict[str, Any]], directories: Mapping[str, RunDirectory], previews: Previews
) -> None:
    """Each takes a compilation, so the winner of every environment comes before any second."""
    by_rank = zip_longest(*(page["runs"] for page in pages))
    runs = [run for equals in by_rank for run in equals if run]
    for run in runs[: min(max(len(pages), _USUAL_REPLAYS), _MOST_REPLAYS)]:
        run["replay"] = previews.make(directories[run["name"]], run["best"])
