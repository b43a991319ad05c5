"""Settings as command-line flags, and the text typed after them as values."""

import argparse
import contextlib
import dataclasses
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from purejaxppo.config import SETTINGS, UsageError, algorithms, local_path, settings, settings_of
from purejaxppo.config.config import batch_defaults
from purejaxppo.config.declarations import Setting
from purejaxppo.config.ranges import is_range
from purejaxppo.config.references import names_code
from purejaxppo.experiment.files import YAML_SUFFIXES, read_file

# It takes a command's name, its function, a summary and further help, and returns its parser.
AddCommand = Callable[..., argparse.ArgumentParser]

ENV_HELP = {
    "env": "The environment's id. As a flag, it replaces the experiment's.",
    "env_options": "Arguments that build the environment, as in --env-options.backend spring.",
    "env_params": "The environment's parameters, as in --env-params.gravity 5.",
}
_DEFAULTS_NOTE = (
    "The defaults here and among the hyperparameters are PPO's. The other algorithms have their "
    "own, which the manual lists in docs/settings.md."
)


def add_flag(group: Any, name: str, **options: Any) -> None:
    """Add the flag for `name`, which may be typed with hyphens or with underscores.

    A flag that isn't typed is absent from the parsed arguments. So the default comes from the
    experiment, or from the function that the command calls.

    Args:
        group: A parser, or a group of its arguments.
        name: The name under which the command gets the value, such as `num_envs`.
        **options: Further arguments of argparse's `add_argument`, such as `help`.
    """
    usual = {"type": read_value, "metavar": "X", "dest": name, "default": argparse.SUPPRESS}
    options = usual | options
    group.add_argument(f"--{name.replace('_', '-')}", **options)
    if "_" in name:
        hidden = options | {"help": argparse.SUPPRESS}
        group.add_argument(f"--{name}", **hidden)


def add_json(parser: argparse.ArgumentParser) -> None:
    """Add `--json`, which the command gets as `as_json`."""
    parser.add_argument(
        "--json", dest="as_json", action="store_true", help="Print the result as one JSON object."
    )


def add_greedy(
    parser: argparse.ArgumentParser, otherwise: str = "a policy acts as in the run's evaluation"
) -> None:
    """Add `--sample` and `--greedy`. The command gets `greedy` as False, True or None.

    Args:
        parser: The command's parser.
        otherwise: For the help, what happens if neither flag is typed.
    """
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--sample",
        dest="greedy",
        action="store_const",
        const=False,
        help="Sample each action from the policy.",
    )
    group.add_argument(
        "--greedy",
        dest="greedy",
        action="store_const",
        const=True,
        help=f"Take the deterministic action. Without this or --sample, {otherwise}.",
    )


def add_settings(parser: argparse.ArgumentParser, algorithm_names: Sequence[str]) -> None:
    """Add a flag for each shared setting, and then for each of these algorithms' own."""
    of_config = {}
    of_hyper = {}
    for name, field in shared_settings("automatic").items():
        if field.is_traced:
            of_hyper[name] = field
        else:
            of_config[name] = field
    group = parser.add_argument_group("settings that shape the program", _DEFAULTS_NOTE)
    add_fields(group, of_config)
    group = parser.add_argument_group("hyperparameters, which are cheap to sweep")
    add_fields(group, of_hyper)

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
    """Add a flag to `group` for each declared setting in `fields`, with its help and default."""
    for name, field in fields.items():
        text = field.help
        default = shown_default(field.default)
        if default:
            text += f" [{default}]"
        text = text.replace("%", "%%")  # argparse would read a single % as a format.

        if field.parse is settings.switch:
            add_flag(group, name, nargs="?", const=True, metavar="true|false", help=text)
            group.add_argument(
                f"--no-{name.replace('_', '-')}",
                dest=name,
                action="store_false",
                default=argparse.SUPPRESS,
                help=argparse.SUPPRESS,
            )
        elif name == "init_from":
            add_flag(group, name, type=str, help=text)  # A folder named 2026 isn't a number.
        else:
            add_flag(group, name, help=text)


def shown_default(default: Any) -> str:
    """A default as the user would type it. An unset or empty one gives empty text."""
    if default is None or default in ({}, ()):
        return ""
    if isinstance(default, tuple):
        return ",".join(str(item) for item in default)
    return str(default).lower()


def algorithms_in(argv: Sequence[str]) -> list[str]:
    """The algorithms whose settings need flags.

    Those are the built-in ones, and any file that a flag, a sweep or an experiment file names.
    """
    words = _split_at_equals(argv)
    named = []
    for word, next_word in pairwise(words):
        if word.lstrip("-") == "algorithm":
            named += comma_separated(next_word)
    for word in words:
        if word.lower().endswith((".toml", *YAML_SUFFIXES)):
            # A file that can't be read is reported later, when the experiment is planned.
            with contextlib.suppress(UsageError):
                table = read_file(local_path(word))
                named += settings.values_in(table.get("algorithm"))
                named += settings.values_in(settings.dotted(table).get("sweep.algorithm"))

    found = list(algorithms.BUILT_IN)
    for name in named:
        if str(name).endswith(".py"):
            found.append(algorithms.parse("algorithm", name))
    return list(dict.fromkeys(found))


def add_moved_code(parser: Any, argv: Sequence[str]) -> None:
    """Add each unknown flag in `argv` whose value names code, such as `--env new/place.py:Env`.

    With such a flag, the user tells a stored run where its code has moved.
    """
    for flag, value in pairwise(_split_at_equals(argv)):
        is_new_flag = re.fullmatch(r"--[\w-]+", flag) and flag not in parser.flags()
        if is_new_flag and names_code(value):
            add_flag(parser, _setting_name(flag.removeprefix("--")), help=argparse.SUPPRESS)


def add_dotted(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """Add each flag in `argv` such as --policies.sender.lr, since those can't be listed ahead."""
    typed = [word.partition("=")[0] for word in argv]
    for flag in dict.fromkeys(typed):
        if re.fullmatch(r"--[\w-]+\.\S+", flag):
            parser.add_argument(
                flag,
                dest=_setting_name(flag.removeprefix("--")),
                type=read_value,
                default=argparse.SUPPRESS,
                help=argparse.SUPPRESS,
            )


def attach_negative_values(argv: Sequence[str]) -> list[str]:
    """Turn `--lr -1e-3` into `--lr=-1e-3`. Otherwise argparse would take -1e-3 for a flag."""
    joined: list[str] = []
    for word in argv:
        if joined and _is_negative_value(word, flag=joined[-1]):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _is_negative_value(word: str, flag: str) -> bool:
    """Whether `word` is a value for `flag` that begins with a minus, and not another flag."""
    if not re.fullmatch(r"--[^=]+", flag):
        return False
    if flag in ("--rank-by", "--rank_by"):
        return re.match(r"-\w\w", word) is not None  # It is a metric, such as -info/cost.
    return re.match(r"-(\.?\d|inf)", word) is not None


def read_value(text: str) -> Any:
    """Read a value as TOML does, except that text needs no quotes and a list no brackets."""
    text = text.strip()
    for spelling in (text, f"[{text}]"):
        with contextlib.suppress(ValueError, RecursionError):
            return tomllib.loads(f"value = {spelling}")["value"]
    with contextlib.suppress(ValueError):
        return float(text)  # TOML refuses some numbers, such as .5.
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text == "None":
        return "none"
    return text


def read_sweep(entries: Sequence[str]) -> dict[str, Any]:
    """Turn the entries of `--sweep`, such as `clip=0.1,0.2`, into lists or ranges by name."""
    sweep: dict[str, Any] = {}
    for entry in entries:
        if "=" not in entry:
            raise settings.invalid("sweep", entry, "a name and its values, as in clip=0.1,0.2")
        typed_name, text = entry.split("=", 1)
        name = _setting_name(typed_name.strip())
        if name in sweep:
            raise UsageError(f"{name} is swept twice. List all its values in one --sweep.")
        sweep[name] = text if is_range(text) else _read_list(text)
    return sweep


def _read_list(text: str) -> list[Any]:
    """The values in text such as `0.1,0.2` or `relu,tanh`."""
    values = read_value(f"[{text}]")
    if isinstance(values, list):
        return values
    # It isn't valid TOML, as when words have no quotes.
    return [read_value(part) for part in text.split(",")]


def comma_separated(text: str) -> list[str]:
    """The names in text such as "a, b"."""
    return [name.strip() for name in text.split(",")]


def _split_at_equals(argv: Sequence[str]) -> list[str]:
    """The words of `argv`, with `--lr=1` as the two words `--lr` and `1`."""
    words = []
    for word in argv:
        words += word.split("=", 1)
    return words


def _setting_name(typed: str) -> str:
    """Replace hyphens with underscores, except in the parts of a dotted name that users chose."""
    parts = typed.split(".")
    parts[0] = parts[0].replace("-", "_")
    # In policies.red-1.entropy-coef, the second part is the user's, and the third is a setting.
    if parts[0] in ("policies", "algorithms", "eval_sets") and len(parts) > 2:
        parts[2] = parts[2].replace("-", "_")
    return ".".join(parts)
