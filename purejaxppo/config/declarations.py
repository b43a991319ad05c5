"""A setting's declaration, which flags, files, sweeps, checks and the manual all derive from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from purejaxppo.config.settings import Parser, Table


@dataclass(frozen=True)
class Setting:
    """All that is known of one setting.

    Attributes:
        default: Its value unless one is given.
        parse: Checks a given value, and returns it in its standard form.
        help: What `--help` and the manual say about it.
        is_traced: It is a hyperparameter, which `vmap` and sweeps vary without compiling again.
        is_run_wide: A single policy can't have its own value, since all share the environments.
        is_table: Its value can be a table, whose entries a dotted name such as `extra.beta` sets.
        is_near_one: What matters is its distance from 1, as for a discount factor.
        is_for_games: It applies only to games that are played in turns.
        is_stored_only: Only the files of stored runs hold it, and users aren't shown it.
        may_change: It may be changed when a run is resumed.
        changes_meaning: Trained weights mean something else with another value of it, though
            they keep their shapes.
        is_first_value: It is the initial value of something learned, so `init_from` replaces it.
        needs: The setting without which it has no effect.
        implies: For some of its values, the defaults that other settings then have.
        aliases: Its names in other libraries, so that an error can point to it.
        search: What `tune` tries when it is given no sweep.
    """

    default: Any
    parse: Parser
    help: str
    is_traced: bool = False
    is_run_wide: bool = False
    is_table: bool = False
    is_near_one: bool = False
    is_for_games: bool = False
    is_stored_only: bool = False
    may_change: bool = False
    changes_meaning: bool = False
    is_first_value: bool = False
    needs: str | None = None
    implies: Mapping[str, Mapping[str, Any]] = Table()
    aliases: tuple[str, ...] = ()
    search: Any = None

    def __get__(self, instance: Any, owner: type) -> Any:
        """Read on a class, a setting is this declaration. Read on an instance, it is the default.

        An instance that has a value of its own holds that as an attribute, so this isn't called.
        """
        if instance is None:
            return self
        if self.is_traced and instance.algorithm is None:
            # The default depends on the algorithm. This error makes Python ask `Hyper.__getattr__`.
            raise AttributeError
        return self.default


def setting(default: Any, parse: Parser, help: str, **traits: Any) -> Any:
    """Declare a setting that shapes the program. Each distinct value is compiled once.

    Args:
        default: Its value unless one is given.
        parse: Checks a value: `whole(1)`, `switch`, `choice(names)`, `code(names)`, `positive`...
        help: One sentence, for `--help` and the manual.
        **traits: The further fields of `Setting`.
    """
    return Setting(default, parse, help, **traits)


def hyperparameter(default: Any, parse: Parser, help: str, **traits: Any) -> Any:
    """Declare a number that can vary without compiling again, as in a sweep or a schedule.

    Population-based training can vary it too. The arguments are those of `setting`.
    """
    return Setting(default, parse, help, is_traced=True, **traits)


class Settings:
    """The base of classes whose attributes are declared settings. An instance is read-only."""

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        """The declarations of this class and of its bases, by name."""
        declarations = {}
        for base in reversed(cls.__mro__):
            for name, attribute in vars(base).items():
                if isinstance(attribute, Setting):
                    declarations[name] = attribute
        return declarations

    @classmethod
    def unchecked(cls, values: Mapping[str, Any]) -> Self:
        """An instance with exactly these values, which are neither parsed nor completed."""
        instance = object.__new__(cls)
        vars(instance).update(values)
        return instance

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("Settings are read-only: use replace().")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(vars(self).items()))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"
