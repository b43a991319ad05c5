"""The commands `compare`, `report` and `dashboard`."""

import argparse
import os
import re
from typing import Any

from purejaxppo.cli.flags import AddCommand, add_flag, comma_separated
from purejaxppo.cli.output import print_sheet, stdout_to_stderr


class _Rename(argparse.Action):
    """Collects each `--name OLD=NEW` in the dict `names`."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: Any = None) -> None:
        # A method's name may be such as "lr = 0.001", so only an = without spaces separates.
        parts = re.split(r"(?<! )=(?! )", value, maxsplit=1)
        if len(parts) < 2:
            parser.error(f"--name {value} needs the form OLD=NEW, without spaces beside that =")
        old, new = parts
        if namespace.names is None:
            namespace.names = {}
        namespace.names[old] = new


def add_commands(add_command: AddCommand) -> None:
    """Declare the three commands, with their flags."""
    _add_report(add_command)
    _add_dashboard(add_command)
    _add_compare(add_command)


def _add_report(add_command: AddCommand) -> None:
    parser = add_command("report", report, "Write runs as one HTML file that works offline.")
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="The file to write. [report.html, in the run's folder if there is only one run]",
    )
    parser.add_argument(
        "--no-replay", dest="replay", action="store_false", help="Leave out replays of episodes."
    )
    _add_run_code(parser)
    _add_runs_and_scoring(parser)


def _add_dashboard(add_command: AddCommand) -> None:
    summary = "Serve the report as a web page that follows runs while they train."
    parser = add_command("dashboard", dashboard, summary)
    add_flag(parser, "port", metavar="N", help="The port on 127.0.0.1. 0 finds a free one. [8350]")
    _add_run_code(parser)
    _add_runs_and_scoring(parser)


def _add_compare(add_command: AddCommand) -> None:
    parser = add_command("compare", compare, "Print or save a table or figure of runs.")
    parser.add_argument(
        "--show",
        default="ranking",
        metavar="NAME",
        help="Which table or figure. In each environment: ranking, runs, seeds, curves, beats or "
        "schedule. Over all tasks: aggregates, profiles, improvement, tasks or scores. [ranking]",
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="Save it as a table (.csv or .tex) or a figure (.pdf, .svg or .png).",
    )
    parser.add_argument(
        "--by",
        type=comma_separated,
        metavar="A,B",
        help="What tells methods apart: the names of settings, run, folder or nothing.",
    )
    parser.add_argument(
        "--env", type=comma_separated, metavar="A,B", help="The environments to keep."
    )
    parser.add_argument(
        "--statistic",
        default="mean",
        metavar="mean|iqm",
        help="How seeds are combined. iqm is the interquartile mean. [mean]",
    )
    parser.add_argument(
        "--metric",
        default="episode_return",
        metavar="NAME",
        help="The metric that curves shows. [episode_return]",
    )
    add_flag(
        parser,
        "study",
        type=str,
        metavar="NAME",
        help="If the runs hold several studies across tasks, keep the one with this number, or "
        "with this in its name.",
    )
    _add_runs_and_scoring(parser)


def _add_run_code(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--run-code", action="store_true", help="For a replay, execute code that a run names."
    )


def _add_runs_and_scoring(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="A run, a folder of runs, or a CSV file with the columns method, task, seed, score "
        "and optionally step.",
    )
    add_flag(
        parser,
        "intervals",
        type=str,
        metavar="student|bootstrap",
        help="How confidence intervals are computed. bootstrap is rliable's way, and is too narrow "
        "with few seeds. [student]",
    )
    add_flag(
        parser,
        "rank_by",
        type=str,
        metavar="NAME",
        help="The metric that scores members. A - before it makes the lowest the best.",
    )
    add_flag(
        parser,
        "baselines",
        type=str,
        metavar="FILE",
        help="A CSV file with the columns task, low and high: the scores that count as 0 and 1.",
    )
    parser.add_argument(
        "--name",
        dest="names",
        action=_Rename,
        metavar="OLD=NEW",
        help="Rename a method, a run or a value, as in mine.py=Ours. You may repeat this flag.",
    )
    parser.add_argument(
        "--same-code",
        action="store_true",
        help="Assume that runs of releases up to 0.2 had the same code, if they name the same "
        "file or class.",
    )


def compare(runs: list[str], show: str, metric: str, out: str | None, **choices: Any) -> None:
    """Print the table `show` of `pj.compare(runs, **choices)`, or save it if `out` names a file."""
    from purejaxppo.api.compare import compare

    results = compare(runs, **choices)
    if out is None:
        print_sheet(results.table(show, metric=metric))
    else:
        print(results.save(show, out, metric=metric))


def report(runs: list[str], out: str | None, replay: bool, run_code: bool, **scoring: Any) -> None:
    """Write `runs` as an HTML file, and print its path."""
    from purejaxppo.viz.page.report import write_report

    keep_off_accelerators()
    with stdout_to_stderr():
        path = write_report(runs, out, replay, run_code, **scoring)
    print(path)


def dashboard(runs: list[str], run_code: bool, port: int = 8350, **scoring: Any) -> None:
    """Serve the report of `runs` until the user interrupts it."""
    from purejaxppo.viz.page.dashboard import Dashboard

    keep_off_accelerators()
    if hasattr(os, "nice"):
        # Training gets the CPU first. With a still lower priority, a replay would take minutes.
        os.nice(5)
    with Dashboard(runs, port, run_code, **scoring) as server:
        print(f"http://127.0.0.1:{server.server_port}/", flush=True)
        server.serve_forever()


def keep_off_accelerators() -> None:
    """Make JAX use the CPU alone. On a GPU, it would claim memory that a training run may need."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")  # Otherwise pygame asks for a sound card.
