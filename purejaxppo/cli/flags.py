"""Settings as command-line flags, and the text typed after them as values."""

import argparse
import contextlib
import re
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any

from purejaxppo.config import CONFIG_FIELDS, HYPER_FIELDS, OPTION_FIELDS, UsageError
from purejaxppo.config import settings as kind
from purejaxppo.config.ranges import is_range

ENV_HELP = {
    "env": "The environment's id. As a flag, it replaces the experiment's.",
    "env_options": "Arguments that build the environment, as in --env-options.backend spring.",
    "env_params": "Its traced parameters, as in --env-params.gravity 5.",
}
SETTING_NAMES = (*CONFIG_FIELDS, *HYPER_FIELDS, *OPTION_FIELDS, *ENV_HELP, "seeds", "seed", "sweep")
_WORDS = {"true": True, "false": False}


def add_flag(group: Any, name: str, **how: Any) -> None:
    """A flag that is absent from the result unless given, spelled with hyphens or underscores."""
    how = {"type": read_value, "metavar": "X", "dest": name, "default": argparse.SUPPRESS} | how
    group.add_argument(f"--{name.replace('_', '-')}", **how)
    if "_" in name:
        group.add_argument(f"--{name}", **how | {"help": argparse.SUPPRESS})


def add_settings(parser: argparse.ArgumentParser) -> None:
    titles = "settings that shape the program", "numbers, which a sweep varies in one compilation"
    for title, fields in zip(titles, (CONFIG_FIELDS, HYPER_FIELDS), strict=True):
        add_fields(parser.add_argument_group(title), fields)


def add_fields(group: Any, fields: Mapping[str, Any]) -> None:
    for name, each in fields.items():
        default = shown_default(each.default_factory())
        text = f"{each.metadata['help']} {default and f'[{default}]'}"
        if each.metadata["parse"] is kind.switch:
            add_flag(group, name, nargs="?", const=True, metavar="true|false", help=text)
            hidden: Any = {"action": "store_false", "default": argparse.SUPPRESS}
            group.add_argument(
                f"--no-{name.replace('_', '-')}", dest=name, help=argparse.SUPPRESS, **hidden
            )
        else:
            # A folder named 2026 is still text.
            add_flag(group, name, help=text, type=str if name == "init_from" else read_value)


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
    ours = [0, 2] if parts[0] == "policies" else [0]
    return ".".join(part.replace("-", "_") if i in ours else part for i, part in enumerate(parts))


def shown_default(default: Any) -> str:
    if default is None or default == {}:
        return ""
    return ",".join(map(str, default)) if isinstance(default, tuple) else str(default).lower()
