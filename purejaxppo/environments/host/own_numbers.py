"""Which numbers a simulator's `info` holds. A compiled program must know their count beforehand."""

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


class OwnNumbers:
    """Collects names during a trial. Those that come later take spare columns, if it has any.

    `names` are the columns as the program knows them, and `keys` are their names in `info`.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self.keys: list[str] = []
        self.is_trying = True
        self._seen: set[str] = set()

    def note(self, scalars: Iterable[str], others: Iterable[str] = ()) -> None:
        """The names in one `info`: those of single numbers, and those of arrays."""
        others = set(others)
        new = set(scalars) - self._seen - others
        self._seen |= new | others
        if self.is_trying:
            self.names[:] = self.keys[:] = sorted({*self.names, *new} - others)
            return
        for name in sorted(new - set(self.keys)):
            if free := [i for i, key in enumerate(self.keys) if _SPARE.fullmatch(key)]:
                self.keys[free[0]] = name
            else:
                warnings.warn(
                    f"{name} in info isn't logged, since a trial episode of random actions didn't "
                    "show it, and the program has no room left. Give it at every step.",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def make_room(self, expected: Iterable[str]) -> None:
        """For a run, whose table can gain columns: add the `expected` names, and spare ones."""
        spares = (f"<spare {i}>" for i in range(_SPARES))
        more = [name for name in (*expected, *spares) if name not in self.names]
        self.names += more
        self.keys += more

    def renamed(self, metrics: Mapping[str, T]) -> dict[str, T]:
        """With each spare column under the name that took it, or else left out."""
        key_of = dict(zip(self.names, self.keys, strict=True))
        named = {_SPARE.sub(lambda found: key_of[found[0]], name): x for name, x in metrics.items()}
        return {name: x for name, x in named.items() if not _SPARE.search(name)}

    def try_out(self, simulators: Simulators, actions: Callable[[PyTree, int], PyTree]) -> None:
        """Play until an episode ends, since a number such as `is_success` may come only then."""
        try:
            obs = simulators.reset(list(range(simulators.size)))
            for _ in range(_LONGEST_TRIAL):
                stepped = simulators.step(actions(obs, simulators.size), None)
                obs = stepped.obs
                if stepped.ended.any():
                    break
        finally:
            self.is_trying = False
            simulators.close()
