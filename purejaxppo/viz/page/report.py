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

_USUAL_REPLAYS = 3
_MOST_REPLAYS = 8


def write_report(
    given: Sequence[sources.Source], out: Folder | None, replay: bool, run_code: bool, **rules: Any
) -> Path:
    """Write one HTML file that needs no server, and return its path.

    Args:
        given: Runs, folders of runs, and tables of outside scores.
        out: The file. If None, it is report.html, in the run's folder if there is only one run.
        replay: Whether to play an episode of the best runs.
        run_code: Whether a replay may run the user's code that a run names.
        **rules: How to compare the runs, as `sources.read_rules` takes it.
    """
    folders, tables = sources.sort_sources(given)
    directories = sources.find_directories(folders)
    chosen_rules = sources.read_rules(**rules)
    if out is not None:
        path = local_path(out)
    elif len(directories) == 1:
        [directory] = directories.values()
        path = directory.path / "report.html"
    else:
        path = Path("report.html")
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"A report's name must end in .html, which {path} doesn't.")

    runs = sources.read_runs(directories, chosen_rules)
    compared = sources.environments(runs, read_outside(tables), chosen_rules)
    sources.check_names(compared, chosen_rules.names)
    offered = {}
    for comparison in compared:
        offered[comparison.env] = [run.name for run in comparison.runs]
    content = page_content(offered, compared)
    content["env"] = max(compared, key=lambda comparison: len(comparison.rows)).env
    share = 1 / len(compared)
    content["pages"] = [environment_content(comparison, share) for comparison in compared]
    if content["hasTasks"]:
        content["tasks"] = tasks_content(compared, chosen_rules.baselines)
    if replay:
        _add_replays(content["pages"], directories, Previews(run_code))
    write_output(path, build_page(content))
    return path


def _add_replays(
    pages: list[dict[str, Any]], directories: Mapping[str, RunDirectory], previews: Previews
) -> None:
    """Give a few of the best runs in `pages` a replay, which is a video of one episode.

    Each replay costs a compilation. Every environment's best run comes before any second best.
    """
    runs = []
    for same_rank in zip_longest(*(page["runs"] for page in pages)):
        for run in same_rank:
            if run is not None and run["name"] in directories:
                runs.append(run)
    count = min(max(len(pages), _USUAL_REPLAYS), _MOST_REPLAYS)
    for run in runs[:count]:
        run["replay"] = previews.make(directories[run["name"]], run["best"])
