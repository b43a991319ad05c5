"""The `purejaxppo` command. Heavy imports wait until a command needs them."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from purejaxppo import __version__, flags
from purejaxppo.config import SETTINGS
from purejaxppo.errors import UsageError, unknown_name
from purejaxppo.population.members import assign
from purejaxppo.presets import PRESETS, describe_preset
from purejaxppo.runner.experiment import plan_members

_ENV_IDS = (
    "CartPole-v1, brax/hopper, jaxmarl/MPE_simple_spread_v3, playground/CartpoleBalance, "
    "gymnasium/Acrobot-v1 or file.py:Class"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> int:
    argv = flags.join_negatives(sys.argv[1:] if argv is None else argv)
    try:
        parser = _build_parser(argv)
        parsed, unknown = parser.parse_known_args(argv)
        if unknown:
            raise _stray(unknown[0])
        given = vars(parsed)
        given.pop("command", lambda: parser.print_help())(**given)
    except UsageError as error:
        print(f"purejaxppo: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("purejaxppo: interrupted", file=sys.stderr, flush=True)
        os._exit(130)  # XLA's threads may still be at work, and would abort a normal exit
    return 0


def _train(experiment: str, as_json: bool, sweep: list[str], **changes: Any) -> None:
    from purejaxppo.runner import machine

    members = plan_members(experiment, changes | {"sweep": flags.read_sweep(sweep)})
    machine.configure(members)
    # Whatever an environment prints must not end up in the results.
    with contextlib.redirect_stdout(sys.stderr):
        from purejaxppo.runner.run import prepare, train

        loops = prepare(members)
        used = max((loop.placement.mesh.devices.ravel() for loop in loops), key=len)
        count = f"{len(members)} member{'s' * (len(members) > 1)}"
        print(f"Training {count} on {machine.describe_devices(list(used))}.")
        run = train(loops, show_progress=None)
        for result in run._results:
            for sentence, _ in result.troubles():
                print(f"Warning: {sentence}")

    if as_json:
        timing = {"steps_per_second": run.steps_per_second, "compile_seconds": run.compile_seconds}
        print(json.dumps({"members": [result.record() for result in run._results]} | timing))
    else:
        print(run.summary.to_string(index=False, float_format="{:.5g}".format))
        print(f"{run.steps_per_second:,.0f} steps/s; compiled in {run.compile_seconds:.1f} s.")


def _presets(name: str | None) -> None:
    if name is None:
        width = max(map(len, PRESETS))
        print("\n".join(f"{each:{width}}  {describe_preset(each)}" for each in PRESETS))
    elif name in PRESETS:
        print(PRESETS[name].read_text(encoding="utf-8"), end="")
    else:
        raise unknown_name("preset", name, PRESETS)


def _check_env(env: str, steps: int = 200, seed: int = 0, **changes: Any) -> None:
    from purejaxppo import PPO, Config, check_env, make, settings

    given: dict[str, Any] = {}
    for name, value in changes.items():
        given = assign(given, name, value)
    built = make(env, **settings.table("env_options", given.pop("env_options", {})))
    for name in given:
        raise UsageError(f"check-env takes no {name}. See purejaxppo check-env --help.")
    check_env(built, steps=steps, seed=seed)
    print(f"{env} passed {steps} steps. The default network for it:")
    print(PPO(built, Config()).describe())


def _build_parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="purejaxppo", description="PPO, compiled.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, function: Any, text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        sub.set_defaults(command=function)
        return sub

    train = command("train", _train, "Train seeds and sweeps, and print each member's return.")
    train.usage = "%(prog)s EXPERIMENT [--seeds N] [--sweep NAME=A,B] [--SETTING X] [--json]"
    train.epilog = "Defaults are in brackets. Dots reach into a table: --policies.sender.lr 1e-3."
    train.add_argument("experiment", help=f"A preset, a TOML file, or an id such as {_ENV_IDS}.")
    flags.add_flag(train, "seeds", metavar="N", help="How many seeds, or a list: 3,5,8. [1]")
    flags.add_flag(train, "seed", metavar="N", help="The first seed. [0]")
    train.add_argument(
        "--sweep", action="extend", nargs="+", default=[], metavar="NAME=A,B",
        help="Train each of these values of a setting. Several make a grid.",
    )  # fmt: skip
    train.add_argument("--json", dest="as_json", action="store_true", help="Print one JSON object.")
    for name, text in flags.ENV_HELP.items():
        flags.add_flag(train, name, help=text)
    flags.add_settings(train)
    flags.add_dotted(train, argv)

    presets = command("presets", _presets, "List the presets, or print one as an experiment file.")
    presets.add_argument("name", nargs="?")

    check = command("check-env", _check_env, "Play random actions, and report what is wrong.")
    check.add_argument("env", help=f"An id such as {_ENV_IDS}.")
    flags.add_flag(check, "steps", metavar="N", help="Steps to play in each of 8 copies. [200]")
    flags.add_flag(check, "seed", metavar="N", help="[0]")
    flags.add_flag(check, "env_options", help=flags.ENV_HELP["env_options"])
    flags.add_dotted(check, argv)
    return parser


def _stray(word: str) -> UsageError:
    if not word.startswith("-"):
        return UsageError(f"Unexpected {word!r}. Join a list with commas, as in --hidden 64,64.")
    names = [*SETTINGS, *flags.ENV_HELP, "seeds", "seed", "sweep", "json"]
    known = [f"--{name.replace('_', '-')}" for name in names]
    flag = word.partition("=")[0]
    if flag in known:
        return UsageError(f"{flag} goes after `purejaxppo train EXPERIMENT`.")
    return unknown_name("flag", flag, known)
