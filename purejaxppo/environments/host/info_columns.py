"""Which numbers of a simulator's `info` are logged.

A compiled program needs arrays of a fixed shape, so `info` reaches it as a fixed number of columns.
Their names are found by playing a trial episode before anything is compiled.

A few *spare* columns, named like `<spare 0>`, are kept for numbers that first appear in training.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from purejaxppo.config import PyTree
from purejaxppo.environments.host.simulators import Simulators

T = TypeVar("T")

_LONGEST_TRIAL = 1000
_SPARES = 4
_SPARE = re.compile(r"<spare \d+>")


class InfoColumns:
    """The names of the columns. A number that first appears after the trial takes a spare one.

    Attributes:
        names: The columns' names as the compiled program knows them, such as `<spare 0>`.
        keys: For each column, the entry of `info` that fills it.
        is_in_trial: Whether the trial is still to end, so that columns can be added.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self.keys: list[str] = []
        self.is_in_trial = True
        self._seen: set[str] = set()

    def note(self, scalars: Iterable[str], arrays: Iterable[str] = ()) -> None:
        """Give a column to each new name in one step's `info`, or warn if no spare is left.

        `scalars` and `arrays` are the names of its entries. A name that was ever an array's isn't
        logged.
        """
        arrays = set(arrays)
        new = set(scalars) - self._seen - arrays
        self._seen |= new | arrays
        if self.is_in_trial:
            # The lists change in place, since the adapter holds `names` too.
            self.names[:] = sorted({*self.names, *new} - arrays)
            self.keys[:] = self.names
            return
        for name in sorted(new - set(self.keys)):
            free = [i for i, key in enumerate(self.keys) if _SPARE.fullmatch(key)]
            if free:
                self.keys[free[0]] = name
            else:
                warnings.warn(
                    f"{name} in info isn't logged, since a trial episode of random actions didn't "
                    "show it, and the program has no room left. Give it at every step.",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def make_room(self, expected: Iterable[str]) -> None:
        """Add columns for the `expected` names, and spare ones for names that come later."""
        spares = (f"<spare {i}>" for i in range(_SPARES))
        more = [name for name in (*expected, *spares) if name not in self.names]
        self.names += more
        self.keys += more

    def renamed(self, metrics: Mapping[str, T]) -> dict[str, T]:
        """`metrics` with each `<spare N>` replaced by its real name. Unused spares are dropped."""
        key_of = dict(zip(self.names, self.keys, strict=True))
        renamed = {}
        for name, value in metrics.items():
            new_name = _SPARE.sub(lambda match: key_of[match[0]], name)
            if not _SPARE.search(new_name):
                renamed[new_name] = value
        return renamed

    def play_trial(self, simulators: Simulators, actions: Callable[[PyTree, int], PyTree]) -> None:
        """Play the trial episode, in which the simulators report the names in their `info`.

        It plays until an episode ends, since a number such as `is_success` may come only then.
        """
        try:
            obs = simulators.reset(list(range(simulators.size)))
            for _ in range(_LONGEST_TRIAL):
                stepped = simulators.step(actions(obs, simulators.size), None)
                obs = stepped.obs
                if stepped.ended.any():
                    break
        finally:
            self.is_in_trial = False
            simulators.close()
