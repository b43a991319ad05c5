"""From the words that were typed to the command's function and its arguments."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from purejaxppo import __version__
from purejaxppo.cli import arguments, flags, leagues, viewers
from purejaxppo.config import OPTION_FIELDS, UsageError, algorithms, settings_of, unknown_name


class _Parser(argparse.ArgumentParser):
    """A parser that raises a `UsageError` for a mistake, where argparse's would exit."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")

    def flags(self) -> list[str]:
        """Every flag that this parser knows, such as `--seeds`."""
        return list(self._option_string_actions)


def parse(argv: Sequence[str]) -> Callable[[], None]:
    """The function of the command that `argv` names, with its arguments bound."""
    argv = flags.attach_negative_values(argv)
    parser = _build_parser(argv)
    parsed, unknown_words = parser.parse_known_args(argv)
    given = vars(parsed)
    # Without a command, the help is printed.
    function, command_parser = given.pop("command", (parser.print_help, parser))
    if unknown_words:
        raise _unknown_word_error(unknown_words[0], command_parser)
    return partial(function, **given)


def _build_parser(argv: Sequence[str]) -> _Parser:
    """The parser of all commands. It needs `argv`, since some flags exist only once typed."""
    parser = _Parser(
        prog="purejaxppo",
        description="Reinforcement learning, compiled with JAX.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add_command(
        name: str, function: Callable[..., None], summary: str, details: str = ""
    ) -> argparse.ArgumentParser:
        """Declare a command that calls `function`, and return the parser for its flags."""
        command_parser = subparsers.add_parser(
            name, help=summary, description=f"{summary} {details}", allow_abbrev=False
        )
        command_parser.set_defaults(command=(function, command_parser))
        return command_parser

    # The help lists the commands in this order.
    arguments.add_train(add_command, argv)
    arguments.add_resume(add_command, argv)
    arguments.add_eval(add_command, argv)
    arguments.add_export(add_command, argv)
    arguments.add_debug(add_command, argv)
    viewers.add_commands(add_command)
    arguments.add_video(add_command, argv)
    leagues.add_commands(add_command)
    arguments.add_tune(add_command, argv)
    arguments.add_benchmark(add_command, argv)
    arguments.add_listings(add_command)
    arguments.add_check_env(add_command, argv)
    return parser


def _unknown_word_error(word: str, parser: _Parser) -> UsageError:
    """The error for a word that the command doesn't take, with advice on the likely mistake."""
    if not word.startswith("-"):
        return UsageError(f"Unexpected {word!r}. Join a list with commas, as in --hidden 64,64.")
    flag = word.partition("=")[0]

    # A flag's declaration has other libraries' names for it, from which a suggestion is made.
    declarations = settings_of(algorithms.DEFAULT) | OPTION_FIELDS
    known_flags = {}
    for known in parser.flags():
        if "_" not in known:
            known_flags[known] = declarations.get(_setting_of_flag(known))

    if flag in known_flags:
        return UsageError(f"{flag} goes after `{parser.prog}`.")
    if flag == "--env" and parser.prog.endswith("eval"):
        return UsageError("--env names code that has moved. To play another, use --eval-env.")
    if _setting_of_flag(flag) not in _training_settings():
        return unknown_name("flag", flag, known_flags)
    if parser.prog.endswith("resume"):
        return UsageError(
            f"A run keeps its {flag}. To go on from its policy with other settings, start a "
            f"new run: purejaxppo train RUN/experiment.toml --init-from RUN {flag} ..."
        )
    return UsageError(f"`{parser.prog}` takes no {flag}: it goes with `purejaxppo train`.")


def _setting_of_flag(flag: str) -> str:
    return flag[2:].replace("-", "_")


def _training_settings() -> set[str]:
    """The name of every setting that `purejaxppo train` takes for a built-in algorithm."""
    names = {"seeds", "seed", "sweep", *flags.ENV_HELP, *OPTION_FIELDS}
    for algorithm in algorithms.BUILT_IN:
        names.update(settings_of(algorithm))
    return names
