"""The commands `compare`, `report` and `dashboard`."""

import argparse
import os
import re
from collections.abc import Callable
from typing import Any

from purejaxppo.cli import flags
from purejaxppo.cli.output import print_sheet, quiet_stdout


class _Rename(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, option: Any = None) -> None:
        # A method's own name has " = " in it, and so may its new one.
        parts = re.split(r"(?<! )=(?! )", value, maxsplit=1)
        if len(parts) < 2:
            parser.error(f"--name {value} needs the form OLD=NEW, without spaces beside that =")
        namespace.names = (namespace.names or {}) | {parts[0]: parts[1]}


def add_commands(command: Callable[..., argparse.ArgumentParser]) -> None:
    page = command("report", report, "Write runs as one HTML file that works offline.")
    page.add_argument("--out", metavar="FILE", help="[report.html, in the folder of a lone run]")
    page.add_argument("--no-replay", dest="replay", action="store_false", help="Play nothing.")

    server = command("dashboard", dashboard, "Serve that page, and follow runs live.")
    flags.add_flag(server, "port", metavar="N", help="On 127.0.0.1; 0 finds a free one. [8350]")
    for viewer in page, server:
        viewer.add_argument(
            "--run-code", action="store_true", help="For a replay, execute code that a run names."
        )

    table = command("compare", compare, "Print or save a table or figure of runs.")
    table.add_argument(
        "--show", default="ranking", metavar="NAME",
        help="In each environment: ranking, runs, seeds, curves, beats or schedule. Over all "
        "tasks: aggregates, profiles, improvement, tasks or scores. [ranking]",
    )  # fmt: skip
    table.add_argument("--out", metavar="FILE", help=".csv, .tex, .pdf, .svg or .png.")
    for name, text in [
        ("by", "What tells methods apart: settings, run, folder or nothing."),
        ("env", "The environments to keep."),
    ]:
        table.add_argument(f"--{name}", type=_names, metavar="A,B", help=text)
    table.add_argument("--statistic", default="mean", metavar="mean|iqm", help="[mean]")
    table.add_argument(
        "--metric", default="episode_return", metavar="NAME", help="Of curves. [episode_return]"
    )
    text = "Of several studies across tasks, the number of one, or a part of its name."
    flags.add_flag(table, "study", type=str, metavar="NAME", help=text)
    for viewer in page, server, table:
        text = "A run, a folder of runs, or a CSV file of method, task, seed, score and maybe step."
        viewer.add_argument("runs", nargs="+", metavar="RUN", help=text)
        text = "bootstrap is rliable's, and too narrow with few seeds. [student]"
        flags.add_flag(viewer, "intervals", type=str, metavar="student|bootstrap", help=text)
        text = "The metric that scores members. A - before it makes the lowest the best."
        flags.add_flag(viewer, "rank_by", type=str, metavar="NAME", help=text)
        text = "A CSV file of task, low and high: the scores that count as 0 and 1."
        flags.add_flag(viewer, "baselines", type=str, metavar="FILE", help=text)
        text = "Rename a method, a run or a value, as in mine.py=Ours. It may recur."
        viewer.add_argument("--name", dest="names", action=_Rename, metavar="OLD=NEW", help=text)
        text = "Runs of releases up to 0.2 that name the same file or class had the same code."
        viewer.add_argument("--same-code", action="store_true", help=text)


def compare(runs: list[str], show: str, metric: str, out: str | None, **choices: Any) -> None:
    from purejaxppo.api.compare import compare

    results = compare(runs, **choices)
    if out is None:
        print_sheet(results.table(show, metric=metric))
    else:
        print(results.save(show, out, metric=metric))


def report(runs: list[str], out: str | None, replay: bool, run_code: bool, **scoring: Any) -> None:
    from purejaxppo.viz.page.report import write_report

    keep_off_accelerators()
    with quiet_stdout():
        path = write_report(runs, out, replay, run_code, **scoring)
    print(path)


def dashboard(runs: list[str], run_code: bool, port: int = 8350, **scoring: Any) -> None:
    from purejaxppo.viz.page.dashboard import Dashboard

    keep_off_accelerators()
    if hasattr(os, "nice"):
        os.nice(5)  # training comes first, but any lower and a replay would take minutes
    with Dashboard(runs, port, run_code, **scoring) as server:
        print(f"http://127.0.0.1:{server.server_port}/", flush=True)
        server.serve_forever()


def keep_off_accelerators() -> None:
    """One episode needs none, and JAX would claim memory that a run may be training in."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")  # or pygame complains of no sound card


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]
