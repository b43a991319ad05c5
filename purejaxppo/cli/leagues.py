"""The commands `cross-play` and `tournament`."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from purejaxppo.cli import flags
from purejaxppo.cli.output import quiet_stdout
from purejaxppo.config import UsageError, local_path, settings
from purejaxppo.config.writing import write_output

if TYPE_CHECKING:
    import pandas as pd

_ENDINGS = (".csv", ".pdf", ".svg", ".png")
_EXECUTES = "It executes the code that the runs name."


def add_commands(command: Callable[..., argparse.ArgumentParser]) -> None:
    text = f"Pair runs' policies as partners, each with each. {_EXECUTES}"
    partners = command("cross-play", cross_play, text)
    flags.add_flag(partners, "episodes", metavar="N", help="For each pairing. [64]")
    flags.add_flag(partners, "metric", type=str, metavar="NAME", help="Or info/NAME. [return]")
    text = f"Rate runs' policies by games between them. {_EXECUTES}"
    opponents = command("tournament", tournament, text)
    flags.add_flag(opponents, "games", metavar="N", help="For each pair, in each seat. [32]")
    flags.add_greedy(partners)
    flags.add_greedy(opponents, otherwise="they are sampled")
    for parser, steps in (partners, "last"), (opponents, "kept"):
        parser.add_argument(
            "runs", nargs="+", metavar="RUN", help="A run's folder, or a policy's file."
        )
        flags.add_flag(parser, "members", metavar="A,B", help="Numbers, or best. [all]")
        flags.add_flag(parser, "steps", metavar="A,B", help=f"Steps, kept or last. [{steps}]")
        text = "The agents of one side. [the first]"
        flags.add_flag(parser, "agents", type=lambda x: x.split(","), metavar="A,B", help=text)
        flags.add_flag(parser, "seed", metavar="N", help="Chooses the episodes. [0]")
        flags.add_json(parser)
        parser.add_argument("--out", metavar="FILE", help=f"Also write {', '.join(_ENDINGS)}.")


def cross_play(runs: list[str], out: str | None, as_json: bool, **choices: Any) -> None:
    path = _prepare(out)
    with quiet_stdout():
        from purejaxppo.api import leagues

        result = leagues.cross_play(runs, **choices)
    record = {name: getattr(result, name) for name in ("metric", "self_play", "cross_play", "gap")}
    record |= {"names": result.matrix.index.tolist(), "matrix": result.matrix.to_numpy().tolist()}
    print(json.dumps(settings.plain(record)) if as_json else result)
    if path:
        _save(path, result.matrix.rename_axis("name"), result.plot)


def tournament(
    runs: list[str], out: str | None, as_json: bool, greedy: bool | None, **choices: Any
) -> None:
    path = _prepare(out)
    with quiet_stdout():
        from purejaxppo.api import leagues

        result = leagues.tournament(runs, greedy=bool(greedy), **choices)
    record = {
        "ratings": result.ratings.reset_index().to_dict("records"),
        "names": result.wins.index.tolist(),
        "wins": result.wins.to_numpy().tolist(),
        "draws": result.draws.to_numpy().tolist(),
    }
    print(json.dumps(settings.plain(record)) if as_json else result)
    if path:
        _save(path, result.ratings, result.plot)


def _prepare(out: str | None) -> Path | None:
    """A wrong ending shows before the games are played."""
    path = None if out is None else local_path(out)
    if path and path.suffix.lower() not in _ENDINGS:
        raise UsageError(f"{path} must end in {', '.join(_ENDINGS)}.")
    from purejaxppo.runner import machine

    machine.configure()
    return path


def _save(path: Path, table: "pd.DataFrame", draw: Callable[[], Any]) -> None:
    from purejaxppo.analysis import formats

    ending = path.suffix.lower()
    if ending == ".csv":
        return write_output(path, formats.BYTE_ORDER_MARK + formats.as_csv(table.reset_index()))
    from purejaxppo.viz.figure import as_picture

    return write_output(path, as_picture(draw(), ending[1:]))
