"""Runs on disk as the report's page."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from purejaxppo.analysis import sources
from purejaxppo.analysis.outside import read_outside
from purejaxppo.config import UsageError, local_path
from purejaxppo.config.writing import write_output
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.runs.files import Folder
from purejaxppo.viz.page import build_page
from purejaxppo.viz.page.content import page_content
from purejaxppo.viz.page.environment import environment_content
from purejaxppo.viz.page.previews import Previews
from purejaxppo.viz.page.tasks import tasks_content

_USUAL_REPLAYS, _MOST_REPLAYS = 3, 8


def write_report(
    given: Sequence[sources.Source], out: Folder | None, replay: bool, run_code: bool, **rules: Any
) -> Path:
    folders, tables = sources.sort_sources(given)
    directories, chosen = sources.find_directories(folders), sources.read_rules(**rules)
    home = next(iter(directories.values())).path if len(directories) == 1 else Path()
    path = home / "report.html" if out is None else local_path(out)
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"A report's name must end in .html, which {path} doesn't.")
    runs = sources.read_runs(directories, chosen)
    compared = sources.environments(runs, read_outside(tables), chosen)
    sources.check_names(compared, chosen.names)
    content = page_content({x.env: [run.name for run in x.runs] for x in compared}, compared)
    content["env"] = max(compared, key=lambda each: len(each.rows)).env
    content["pages"] = [environment_content(each, share=1 / len(compared)) for each in compared]
    if content["hasTasks"]:
        content["tasks"] = tasks_content(compared, chosen.baselines)
    if replay:
        _add_replays(content["pages"], directories, Previews(run_code))
    write_output(path, build_page(content))
    return path


def _add_replays(
    pages: list[dict[str, Any]], directories: Mapping[str, RunDirectory], previews: Previews
) -> None:
    """Each takes a compilation, so the winner of every environment comes before any second."""
    by_rank = zip_longest(*(page["runs"] for page in pages))
    runs = [run for equals in by_rank for run in equals if run and run["name"] in directories]
    for run in runs[: min(max(len(pages), _USUAL_REPLAYS), _MOST_REPLAYS)]:
        run["replay"] = previews.make(directories[run["name"]], run["best"])
