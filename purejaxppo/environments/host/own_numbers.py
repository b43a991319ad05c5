"""Which numbers a simulator's `info` holds. A compiled program must know that beforehand."""

import warnings
from collections.abc import Iterable

import numpy as np

from purejaxppo.environments.host.simulators import Simulators
from purejaxppo.environments.host.values import RandomActions

_LONGEST_TRIAL = 1000


class OwnNumbers:
    """Collects names during a trial, and holds them fixed after it."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.is_trying = True
        self._seen: set[str] = set()

    def note(self, scalars: Iterable[str], others: Iterable[str] = ()) -> None:
        """The names in one `info`: those of single numbers, and those of arrays."""
        others = set(others)
        new = set(scalars) - self._seen - others
        self._seen |= new | others
        if self.is_trying:
            self.names = sorted({*self.names, *new} - others)
        elif new:
            warnings.warn(
                f"{', '.join(sorted(new))} in info isn't logged, since a trial episode of random "
                "actions didn't show it. Give it at every step.",
                RuntimeWarning,
                stacklevel=1,
            )

    def try_out(self, simulators: Simulators, actions: RandomActions) -> None:
        """Play until an episode ends, since a number such as `is_success` may come only then."""
        try:
            obs = simulators.reset(list(range(simulators.size)))
            for _ in range(_LONGEST_TRIAL):
                stepped = simulators.step(actions(obs, simulators.size), None)
                obs = stepped.obs
                if np.any(stepped.terminated | stepped.truncated):
                    break
        finally:
            self.is_trying = False
            simulators.close()
