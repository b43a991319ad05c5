"""The commands `cross-play` and `tournament`."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from purejaxppo.cli import flags
from purejaxppo.cli.flags import AddCommand, add_flag
from purejaxppo.cli.output import stdout_to_stderr
from purejaxppo.config import UsageError, local_path, settings
from purejaxppo.config.writing import write_output

if TYPE_CHECKING:
    import pandas as pd

_SUFFIXES = (".csv", ".pdf", ".svg", ".png")
_EXECUTES = "It executes the code that the runs name."


def add_commands(add_command: AddCommand) -> None:
    """Declare both commands, with their flags."""
    summary = "Score each of the runs' policies as a partner of each other one."
    parser = add_command("cross-play", cross_play, summary, _EXECUTES)
    add_flag(parser, "episodes", metavar="N", help="How many episodes each pairing plays. [64]")
    add_flag(
        parser,
        "metric",
        type=str,
        metavar="NAME",
        help="The score, which is return or info/NAME. [return]",
    )
    flags.add_greedy(parser)
    _add_shared_flags(parser, default_steps="last")

    summary = "Rate the runs' policies by games between them."
    parser = add_command("tournament", tournament, summary, _EXECUTES)
    add_flag(parser, "games", metavar="N", help="How many games each pair plays in each seat. [32]")
    flags.add_greedy(parser, otherwise="actions are sampled")
    _add_shared_flags(parser, default_steps="kept")


def _add_shared_flags(parser: argparse.ArgumentParser, default_steps: str) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="A run's folder, or a policy's file."
    )
    add_flag(parser, "members", metavar="A,B", help="The numbers of the members, or best. [all]")
    add_flag(
        parser,
        "steps",
        metavar="A,B",
        help="Which policies of each member play: last, kept for all that keep_every kept, or a "
        f"list of such steps. [{default_steps}]",
    )
    add_flag(
        parser,
        "agents",
        type=lambda text: text.split(","),
        metavar="A,B",
        help="The agents that make up one side. [the first]",
    )
    add_flag(parser, "seed", metavar="N", help="The seed of the episodes. [0]")
    flags.add_json(parser)
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="Also write the result as a table (.csv) or a figure (.pdf, .svg or .png).",
    )


def cross_play(runs: list[str], out: str | None, as_json: bool, **choices: Any) -> None:
    """Print the result of `pj.cross_play(runs, **choices)`, and save it if `out` names a file."""
    path = _output_path(out)
    _configure_jax()
    with stdout_to_stderr():
        from purejaxppo.api import leagues

        result = leagues.cross_play(runs, **choices)
    if as_json:
        record = {
            "metric": result.metric,
            "self_play": result.self_play,
            "cross_play": result.cross_play,
            "gap": result.gap,
            "names": result.matrix.index.tolist(),
            "matrix": result.matrix.to_numpy().tolist(),
        }
        print(json.dumps(settings.plain(record)))
    else:
        print(result)
    if path is not None:
        _save(path, result.matrix.rename_axis("name"), result.plot)


def tournament(
    runs: list[str], out: str | None, as_json: bool, greedy: bool | None, **choices: Any
) -> None:
    """Print the result of `pj.tournament(runs, **choices)`, and save it if `out` names a file."""
    path = _output_path(out)
    _configure_jax()
    with stdout_to_stderr():
        from purejaxppo.api import leagues

        result = leagues.tournament(runs, greedy=bool(greedy), **choices)
    if as_json:
        record = {
            "ratings": result.ratings.reset_index().to_dict("records"),
            "names": result.wins.index.tolist(),
            "wins": result.wins.to_numpy().tolist(),
            "draws": result.draws.to_numpy().tolist(),
        }
        print(json.dumps(settings.plain(record)))
    else:
        print(result)
    if path is not None:
        _save(path, result.ratings, result.plot)


def _output_path(out: str | None) -> Path | None:
    """The path of `--out`. It is checked first, so that a wrong ending wastes no games."""
    if out is None:
        return None
    path = local_path(out)
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"{path} must end in {', '.join(_SUFFIXES)}.")
    return path


def _configure_jax() -> None:
    from purejaxppo.runner import machine

    machine.configure()


def _save(path: Path, table: "pd.DataFrame", draw: Callable[[], Any]) -> None:
    """Write the `table`, or the figure that `draw` returns, as the ending of `path` asks."""
    suffix = path.suffix.lower()
    if suffix == ".csv":
        from purejaxppo.analysis import formats

        write_output(path, formats.BYTE_ORDER_MARK + formats.as_csv(table.reset_index()))
    else:
        from purejaxppo.viz.figure import as_picture

        write_output(path, as_picture(draw(), suffix.removeprefix(".")))
