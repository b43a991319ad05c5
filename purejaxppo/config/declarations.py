"""A setting's declaration, which flags, files, sweeps, checks and the manual all derive from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from purejaxppo.config.settings import Parser, Table


@dataclass(frozen=True)
class Setting:
    default: Any
    parse: Parser  # checks and tidies a value
    help: str
    is_traced: bool = False  # a hyperparameter: a number that `vmap` and sweeps vary for free
    is_run_wide: bool = False  # all policies act in the same environments, and so share it
    is_table: bool = False  # a dotted name reaches into it
    is_near_one: bool = False  # what matters is its distance from 1, which sets a horizon
    is_for_games: bool = False
    is_stored_only: bool = False  # only the files of older runs hold it
    may_change: bool = False  # when a run is resumed
    changes_meaning: bool = False  # of trained weights, though not their shapes
    is_first_value: bool = False  # of something learned, which `init_from` would hand down
    needs: str | None = None  # the setting without which it has no effect
    implies: Mapping[str, Mapping[str, Any]] = Table()  # by its value: other settings' defaults
    aliases: tuple[str, ...] = ()  # other libraries' names, which errors translate
    search: Any = None  # what `tune` tries when it is given no sweep

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else self.default


def setting(default: Any, parse: Parser, help: str, **traits: Any) -> Any:
    """Declare what shapes the program, so that each value compiles once.

    Args:
        default: Its value unless one is given.
        parse: Checks a value: `whole(1)`, `switch`, `choice(names)`, `code(names)`, `positive`...
        help: One sentence, for `--help` and the manual.
        **traits: The further fields of `Setting`.
    """
    return Setting(default, parse, help, **traits)


def hyperparameter(default: Any, parse: Parser, help: str, **traits: Any) -> Any:
    """Declare a number that sweeps, schedules and PBT vary without compiling again."""
    return Setting(default, parse, help, is_traced=True, **traits)


class Settings:
    """Values that can't be changed, as attributes."""

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        named = (item for base in reversed(cls.__mro__) for item in vars(base).items())
        return {name: each for name, each in named if isinstance(each, Setting)}

    @classmethod
    def unchecked(cls, values: Mapping[str, Any]) -> Self:
        made = object.__new__(cls)
        vars(made).update(values)
        return made

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("Settings are read-only: use replace().")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(vars(self).items()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={x!r}' for k, x in vars(self).items())})"
