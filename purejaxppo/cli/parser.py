"""The commands and their flags."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from purejaxppo import __version__
from purejaxppo.cli import commands, flags, leagues, viewers
from purejaxppo.config import (
    OPTION_FIELDS,
    SETTINGS,
    UsageError,
    algorithms,
    settings_of,
    unknown_name,
)
from purejaxppo.config.options import FOR_PLAYING

_ENV_IDS = (
    "CartPole-v1, brax/hopper, jaxmarl/MPE_simple_spread_v3, playground/CartpoleBalance, "
    "gymnasium/Acrobot-v1 or file.py:Class"
)
_PLAYED_HELP = {
    "env_options": flags.ENV_HELP["env_options"],
    "env_params": "Play with other parameters, as in --env-params.gravity 20.",
    "max_steps": "Stop each episode after so many steps.",
}
_EXECUTES = "It executes the code that the run names, so use it only on a run that you trust."
_EXECUTES_NETWORK = (
    "It executes the run's code if the network or the algorithm is its own, or if the run is of "
    "format 3 or older. So use it only on a run that you trust."
)
_EXECUTES_EXPERIMENT = (
    "It executes the code that the experiment names, and that of a run which is its opponent or "
    "its teacher."
)
_MEMORY = {"max_memory_gb": OPTION_FIELDS["max_memory_gb"]}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")

    def flags(self) -> list[str]:
        return [*self._option_string_actions]


def parse(argv: Sequence[str]) -> Callable[[], None]:
    """The command that was typed, with its arguments bound."""
    argv = flags.join_negatives(argv)
    parser = _build_parser(argv)
    parsed, unknown = parser.parse_known_args(argv)
    arguments = vars(parsed)
    command, own_parser = arguments.pop("command", (parser.print_help, parser))
    if unknown:
        raise _stray(unknown[0], own_parser)
    return partial(command, **arguments)


def _build_parser(argv: Sequence[str]) -> _Parser:
    parser = _Parser(
        prog="purejaxppo",
        description="Reinforcement learning, compiled with JAX.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(
        name: str, function: Callable[..., None], text: str, more: str = ""
    ) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(
            name, help=text, description=f"{text} {more}", allow_abbrev=False
        )
        sub.set_defaults(command=(function, sub))
        return sub

    train = command(
        "train",
        commands.train,
        "Train seeds and sweeps, and save them as a run.",
        _EXECUTES_EXPERIMENT,
    )
    flags.add_flag(train, "seeds", metavar="N", help="How many seeds, or a list: 3,5,8. [1]")
    flags.add_flag(train, "seed", metavar="N", help="The first seed. [0]")
    _add_experiment(train, argv, OPTION_FIELDS)
    _add_launch(train)

    resume = command(
        "resume", commands.resume, "Continue a run or a study, or extend it.", _EXECUTES
    )
    flags.add_flag(resume, "total_steps", metavar="N", help="Extend a run to this many steps.")
    flags.add_flag(resume, "trials", metavar="N", help="Extend a study to this many trials.")
    free = {name: x for name, x in (OPTION_FIELDS | SETTINGS).items() if x.may_change}
    flags.add_fields(resume, {name: x for name, x in free.items() if name != "total_steps"})
    flags.add_json(resume)
    _add_launch(resume)
    _add_run(resume, argv)  # last, since it adds a flag for any other that names code

    evaluate = command(
        "eval", commands.evaluate, "Play new episodes with each member of a run.", _EXECUTES
    )
    flags.add_flag(evaluate, "episodes", metavar="N", help="Episodes for each member. [128]")
    flags.add_flag(
        evaluate, "seed", metavar="N", help="Chooses the episodes. 0 repeats the summary's. [1]"
    )
    flags.add_flag(evaluate, "eval_env", help="Play in another environment, with the same spaces.")
    for name, text in _PLAYED_HELP.items():
        flags.add_flag(evaluate, name, help=text)
        flags.add_flag(evaluate, f"eval_{name}", help=argparse.SUPPRESS)  # as `train` spells it
    flags.add_fields(evaluate, _MEMORY)
    flags.add_json(evaluate)
    _add_policy(evaluate, argv, one_member=False)

    export = command(
        "export", commands.export, "Write a policy for use without purejaxppo.", _EXECUTES_NETWORK
    )
    export.add_argument(
        "--out", required=True, metavar="FILE",
        help="The file to write. Its ending chooses the format: policy.jax or policy.onnx.",
    )  # fmt: skip
    flags.add_flag(export, "opset", metavar="N", help="The version of ONNX's operators. [23]")
    _add_policy(export, argv)

    debug = command(
        "debug", commands.debug, "Name the line that gave a run's first NaN or infinity.", _EXECUTES
    )
    flags.add_flag(debug, "member", metavar="N", help="A member's number. [the first to meet one]")
    _add_run(debug, argv)

    viewers.add_commands(command)
    _add_video(command, argv)
    leagues.add_commands(command)

    tune = command(
        "tune",
        commands.tune,
        "Search a sweep with Optuna, and check the winner.",
        _EXECUTES_EXPERIMENT,
    )
    flags.add_flag(tune, "trials", metavar="N", help="Choices of settings to try. [32]")
    flags.add_flag(tune, "batch", metavar="N", help="Trials that train side by side. [8]")
    flags.add_flag(tune, "seeds", metavar="N", help="Seeds for each trial, or a list. [3]")
    flags.add_flag(tune, "seed", metavar="N", help="The first of those seeds. [1000]")
    flags.add_flag(tune, "check_seeds", metavar="N", help="Fresh seeds for the winner. [8]")
    tune.add_argument("--no-prune", dest="prune", action="store_false", help="Stop no trial early.")
    _add_experiment(tune, argv, {name: OPTION_FIELDS[name] for name in FOR_PLAYING})

    benchmark = command(
        "benchmark",
        commands.benchmark,
        "Find the fastest settings for an experiment here.",
        _EXECUTES_EXPERIMENT,
    )
    flags.add_flag(benchmark, "seeds", metavar="N", help="How many seeds will train. [1]")
    sizing = {name: OPTION_FIELDS[name] for name in ("samples", "max_memory_gb")}
    _add_experiment(benchmark, argv, sizing, has_folder=False)

    presets = command("presets", commands.presets, "List the presets, or print one as a file.")
    presets.add_argument("name", nargs="?")

    listing = command(
        "algorithms", commands.algorithms, "List the algorithms, or print one to edit."
    )
    listing.add_argument("name", nargs="?")

    check = command("check-env", commands.check_env, "Test an environment with random actions.")
    check.add_argument("env", help=f"An id such as {_ENV_IDS}.")
    flags.add_flag(check, "steps", metavar="N", help="Steps to play in each of 8 copies. [200]")
    flags.add_flag(check, "seed", metavar="N", help="Chooses the episodes. [0]")
    flags.add_flag(check, "env_options", help=flags.ENV_HELP["env_options"])
    flags.add_dotted(check, argv)
    return parser


def _add_video(command: Callable[..., argparse.ArgumentParser], argv: Sequence[str]) -> None:
    video = command("video", commands.video, "Write one episode of a member as a video.", _EXECUTES)
    video.add_argument(
        "--out", metavar="FILE", help=".gif, .mp4 or .webp. [RUN/videos/member-N.gif]"
    )
    flags.add_flag(video, "seed", metavar="N", help="Chooses the episode. [0]")
    flags.add_flag(video, "steps", metavar="N", help="The most steps to play. [1000]")
    _add_policy(video, argv)


def _add_experiment(
    parser: argparse.ArgumentParser,
    argv: Sequence[str],
    options: Mapping[str, Any],
    has_folder: bool = True,
) -> None:
    parser.usage = "%(prog)s EXPERIMENT [--seeds N] [--sweep NAME=A,B] [--SETTING X]"
    parser.epilog = "Defaults are in brackets. Dots reach into a table: --policies.sender.lr 1e-3."
    parser.add_argument(
        "experiment", help=f"A preset, a TOML or YAML file, or an id such as {_ENV_IDS}."
    )
    parser.add_argument(
        "--sweep", action="extend", nargs="+", default=[], metavar="NAME=A,B",
        help="A setting's values, or a range to draw from: clip=0.1..0.3, lr=log:1e-4..1e-2.",
    )  # fmt: skip
    if has_folder:
        parser.usage += " [--out DIR]"
        parser.add_argument("--out", metavar="DIR", help="A new folder. [runs/NAME-DATE-TIME]")
        parser.add_argument(
            "--resume", action="store_true", help="Go on, if --out holds this same experiment."
        )
        _add_use_edits(parser)
    flags.add_json(parser)
    for name, text in flags.ENV_HELP.items():
        flags.add_flag(parser, name, help=text)
    if parser.prog.split()[-1] in argv[:1]:  # or there is no need to wait for their imports
        flags.add_settings(parser, flags.algorithms_in(argv))
    flags.add_fields(parser.add_argument_group("the run as a whole"), options)
    flags.add_dotted(parser, argv)


def _add_run(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument("run", help="The run's folder.")
    _add_use_edits(parser)
    parser.epilog = "If your code has moved, give its new place: --env new/place.py:Class."
    flags.add_moved_code(parser, argv if parser.prog.split()[-1] in argv[:1] else ())
    flags.add_dotted(parser, argv)


def _add_use_edits(parser: argparse.ArgumentParser) -> None:
    text = "Use your code and its data as they are now, even if they have changed since training."
    parser.add_argument("--use-edits", action="store_true", help=text)


def _add_policy(
    parser: argparse.ArgumentParser, argv: Sequence[str], one_member: bool = True
) -> None:
    if one_member:
        flags.add_flag(parser, "member", metavar="N", help="A member's number, or best. [0]")
    parser.add_argument("--best", action="store_true", help="Its best policy, not its last.")
    flags.add_flag(parser, "step", metavar="N", help="The policy that keep_every kept there.")
    flags.add_greedy(parser)
    _add_run(parser, argv)


def _add_launch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--report", action="store_true", help="End by writing report.html.")
    group = parser.add_argument_group("several processes, on one machine or many")
    group.add_argument(
        "--distributed", action="store_true", help="Join the other processes of a SLURM or TPU job."
    )
    flags.add_flag(
        group, "coordinator", type=str, metavar="HOST:PORT", help="Otherwise, process 0's address."
    )
    flags.add_flag(group, "processes", metavar="N", help="How many processes there are.")
    flags.add_flag(group, "process_id", metavar="N", help="This process's number, from 0.")


def _stray(word: str, parser: _Parser) -> UsageError:
    if not word.startswith("-"):
        return UsageError(f"Unexpected {word!r}. Join a list with commas, as in --hidden 64,64.")
    flag, declared = word.partition("=")[0], settings_of(algorithms.DEFAULT) | OPTION_FIELDS
    known = {x: declared.get(x[2:].replace("-", "_")) for x in parser.flags() if "_" not in x}
    if flag in known:
        return UsageError(f"{flag} goes after `{parser.prog}`.")
    if flag == "--env" and parser.prog.endswith("eval"):
        return UsageError("--env names code that has moved. To play another, use --eval-env.")
    declared |= {n: x for each in algorithms.BUILT_IN for n, x in settings_of(each).items()}
    if flag[2:].replace("-", "_") in (*declared, *flags.ENV_HELP, "seeds", "seed", "sweep"):
        if parser.prog.endswith("resume"):
            return UsageError(
                f"A run keeps its {flag}. To go on from its policy with other settings, start a "
                f"new run: purejaxppo train RUN/experiment.toml --init-from RUN {flag} ..."
            )
        return UsageError(f"`{parser.prog}` takes no {flag}: it goes with `purejaxppo train`.")
    return unknown_name("flag", flag, known)
