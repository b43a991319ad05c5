"""Settings as command-line flags, and the text typed after them as values."""

import argparse
import contextlib
import dataclasses
import re
import tomllib
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from purejaxppo.config import SETTINGS, UsageError, algorithms, local_path, settings_of
from purejaxppo.config import settings as kind
from purejaxppo.config.config import batch_defaults
from purejaxppo.config.declarations import Setting
from purejaxppo.config.ranges import is_range
from purejaxppo.config.references import names_code
from purejaxppo.config.settings import values_in
from purejaxppo.experiment.files import YAML_SUFFIXES, read_file

ENV_HELP = {
    "env": "The environment's id. As a flag, it replaces the experiment's.",
    "env_options": "Arguments that build the environment, as in --env-options.backend spring.",
    "env_params": "The environment's parameters, as in --env-params.gravity 5.",
}
_OF_PPO = (
    "The defaults here and among the hyperparameters are PPO's. The other algorithms have their "
    "own, which the manual lists in docs/settings.md."
)
_WORDS = {"true": True, "false": False}


def add_flag(group: Any, name: str, **how: Any) -> None:
    """A flag that is absent from the result unless given, spelled with hyphens or underscores."""
    how = {"type": read_value, "metavar": "X", "dest": name, "default": argparse.SUPPRESS} | how
    group.add_argument(f"--{name.replace('_', '-')}", **how)
    if "_" in name:
        group.add_argument(f"--{name}", **how | {"help": argparse.SUPPRESS})


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", dest="as_json", action="store_true", help="Print one JSON object."
    )


def add_greedy(
    parser: argparse.ArgumentParser, otherwise: str = "it acts as the run was evaluated"
) -> None:
    how = parser.add_mutually_exclusive_group()
    for flag, greedy, what in ("--sample", False, "Sampled"), ("--greedy", True, "Deterministic"):
        text = f"{what} actions. Without either flag, {otherwise}."
        how.add_argument(flag, dest="greedy", action="store_const", const=greedy, help=text)


def add_settings(parser: argparse.ArgumentParser, algorithm_names: Sequence[str]) -> None:
    """Add a flag for each shared setting, and then for each of these algorithms' own."""
    of_config = {}
    of_hyper = {}
    for name, field in shared_settings("automatic").items():
        if field.is_traced:
            of_hyper[name] = field
        else:
            of_config[name] = field
    add_fields(parser.add_argument_group("settings that shape the program", _OF_PPO), of_config)
    add_fields(parser.add_argument_group("hyperparameters, which are cheap to sweep"), of_hyper)

    # Two algorithms may each declare a setting of one name, but it can have only one flag.
    seen = set(SETTINGS)
    for algorithm in algorithm_names:
        own = {name: field for name, field in settings_of(algorithm).items() if name not in seen}
        add_fields(parser.add_argument_group(f"for {algorithms.label(algorithm)}"), own)
        seen.update(own)


def shared_settings(automatic: str) -> dict[str, Setting]:
    """The settings that all algorithms share, with PPO's defaults, to be shown to the user.

    Args:
        automatic: The text that stands for a default which PPO chooses from `total_steps`.
    """
    chosen_names = batch_defaults(algorithms.DEFAULT, {}).keys()
    shared = {}
    for name, field in settings_of(algorithms.DEFAULT).items():
        if name in chosen_names:
            field = dataclasses.replace(field, default=automatic)
        if name in SETTINGS and not field.is_stored_only:
            shared[name] = field
    return shared


def add_fields(group: Any, fields: Mapping[str, Setting]) -> None:
    for name, each in fields.items():
        default = shown_default(each.default)
        text = f"{each.help} {default and f'[{default}]'}".replace("%", "%%")
        if each.parse is kind.switch:
            add_flag(group, name, nargs="?", const=True, metavar="true|false", help=text)
            hidden: Any = {"action": "store_false", "default": argparse.SUPPRESS}
            group.add_argument(
                f"--no-{name.replace('_', '-')}", dest=name, help=argparse.SUPPRESS, **hidden
            )
        else:
            # A folder named 2026 is still text.
            add_flag(group, name, help=text, type=str if name == "init_from" else read_value)


def algorithms_in(argv: Sequence[str]) -> list[str]:
    """Ours, and the files that a flag, a sweep or an experiment file names."""
    words = [part for word in argv for part in word.split("=", 1)]
    typed = [x for before, x in pairwise(words) if before.lstrip("-") == "algorithm"]
    named = [part.strip() for text in typed for part in text.split(",")]
    for word in (x for x in words if x.lower().endswith((".toml", *YAML_SUFFIXES))):
        with contextlib.suppress(UsageError):  # planning will name the cause
            named += values_in(read_file(local_path(word)).get("algorithm"))
            named += values_in(kind.dotted(read_file(local_path(word))).get("sweep.algorithm"))
    files = (algorithms.parse("algorithm", x) for x in named if str(x).endswith(".py"))
    return [*dict.fromkeys([*algorithms.BUILT_IN, *files])]


def add_moved_code(parser: Any, argv: Sequence[str]) -> None:
    """Any setting that names code can name it again."""
    words = [part for word in argv for part in word.split("=", 1)]
    for flag, value in pairwise(words):
        if re.fullmatch(r"--[\w-]+", flag) and names_code(value) and flag not in parser.flags():
            add_flag(parser, _setting_name(flag[2:]), help=argparse.SUPPRESS)


def add_dotted(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """Flags such as --policies.sender.lr can't be listed ahead, so add those that were typed."""
    for flag in dict.fromkeys(word.partition("=")[0] for word in argv):
        if re.fullmatch(r"--[\w-]+\.\S+", flag):
            parser.add_argument(
                flag,
                dest=_setting_name(flag[2:]),
                type=read_value,
                default=argparse.SUPPRESS,
                help=argparse.SUPPRESS,
            )


def join_negatives(argv: Sequence[str]) -> list[str]:
    """argparse would take the -1e-3 of `--lr -1e-3` for a flag, and so `--rank-by -info/cost`."""
    joined: list[str] = []
    for word in argv:
        flag = joined[-1] if joined else ""
        negative = r"-\w\w" if flag in ("--rank-by", "--rank_by") else r"-(\.?\d|inf)"
        if re.match(negative, word) and re.fullmatch(r"--[^=]+", flag):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def read_value(text: str) -> Any:
    """A value as TOML writes it, except that text needs no quotes and a list no brackets."""
    text = text.strip()
    for spelling in (text, f"[{text}]"):
        with contextlib.suppress(ValueError, RecursionError):
            return tomllib.loads(f"value = {spelling}")["value"]
    with contextlib.suppress(ValueError):
        return float(text)
    return _WORDS.get(text.lower(), "none" if text == "None" else text)


def read_sweep(entries: Sequence[str]) -> dict[str, Any]:
    sweep: dict[str, Any] = {}
    for entry in entries:
        typed, equals, values = entry.partition("=")
        name = _setting_name(typed.strip())
        if not equals:
            raise kind.invalid("sweep", entry, "a name and its values, as in clip=0.1,0.2")
        if name in sweep:
            raise UsageError(f"{name} is swept twice. List all its values in one --sweep.")
        listed = read_value(f"[{values}]")
        listed = listed if isinstance(listed, list) else [*map(read_value, values.split(","))]
        sweep[name] = values if is_range(values) else listed
    return sweep


def _setting_name(typed: str) -> str:
    """Hyphens stand for underscores, except in the names that users chose."""
    parts = typed.split(".")
    ours = [0, 2] if parts[0].replace("-", "_") in ("policies", "algorithms", "eval_sets") else [0]
    return ".".join(part.replace("-", "_") if i in ours else part for i, part in enumerate(parts))


def shown_default(default: Any) -> str:
    if default is None or default in ({}, ()):
        return ""
    return ",".join(map(str, default)) if isinstance(default, tuple) else str(default).lower()
