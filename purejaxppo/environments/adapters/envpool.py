"""EnvPool's environments, through their Gymnasium interface.

A *pool* is EnvPool's batch of copies of one environment, and a *row* is one copy. A *source* is an
adapter that builds pools.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import envpool
import jax
import numpy as np

from purejaxppo.config import UsageError, unknown_name
from purejaxppo.environments.adapters.copies import NO_LIMIT
from purejaxppo.environments.adapters.gymnasium import partial_games_fault
from purejaxppo.environments.adapters.gymnasium_vector import Vector, VectorSource


class EnvPoolSource(VectorSource):
    """Builds EnvPool's pools, whose size and seeds the user has fixed."""

    def __init__(
        self, build: Callable[..., Any], first: Any, is_users_instance: bool = False
    ) -> None:
        config = first.unwrapped.config
        if config["max_num_players"] > 1 or first.unwrapped.is_async:
            raise UsageError("EnvPool must step together, with one player: leave out batch_size.")
        super().__init__(build, first, is_users_instance)
        harmful = [option for option in ("episodic_life", "reward_clip") if config.get(option)]
        self.faults = [partial_games_fault(option) for option in harmful]
        self.has_time_limit = config["max_episode_steps"] < NO_LIMIT

    def wrap(self, envs: Any) -> Vector:
        return _Pool(self, envs)


class _NamedSource(EnvPoolSource):
    """A source for an `envpool/NAME` id, for which we choose the number of copies and the seeds."""

    def __init__(self, build: Callable[..., Any], first: Any) -> None:
        super().__init__(build, first)
        self.size = None

    def open(self, count: int) -> Vector:
        return _SeededPool(self, self.build(num_envs=count))


class _Pool(Vector):
    def reset_all(self, seeds: Sequence[int]) -> tuple[Any, Any]:
        return self.envs.reset()  # its seeds were fixed when it was built

    def can_reset_rows(self) -> bool:
        return self.envs is self.envs.unwrapped

    def reset_rows(self, rows: np.ndarray) -> tuple[Any, Any]:
        """Reset the marked rows, and return `(obs, info)` for all rows.

        EnvPool returns only the rows that it has reset, so this puts each in its place. The other
        rows get a copy of the first result, which the caller ignores.
        """
        obs, info = super().reset_rows(rows)
        index_of_row = np.zeros(self.size, int)
        index_of_row[info["env_id"]] = np.arange(rows.sum())
        return jax.tree.map(lambda x: x[index_of_row], (obs, info))


class _SeededPool(_Pool):
    """EnvPool takes seeds only when a pool is built, so seeding it means building it again."""

    def reset_all(self, seeds: Sequence[int]) -> tuple[Any, Any]:
        self.envs.close()
        self.envs = self.source.build(num_envs=self.size, env_seed=list(seeds))
        return self.envs.reset()


def from_function(build: Callable[..., Any], first: Any) -> EnvPoolSource:
    """An adapter for a function that builds pools. `first` is one that it has built."""
    return EnvPoolSource(build, first)


def adapt(envs: Any) -> EnvPoolSource:
    """An adapter for the one pool that the user has built."""
    return EnvPoolSource(lambda: envs, envs, is_users_instance=True)


def make(name: str, /, **options: Any) -> EnvPoolSource:
    """The task `envpool/NAME`. `options` go to `envpool.make_gymnasium`."""
    if name not in envpool.list_all_envs():
        raise unknown_name("EnvPool environment", name, envpool.list_all_envs())
    for option in ("num_envs", "seed", "env_seed"):
        if option in options:
            raise UsageError(f"envpool/{name} takes no option {option}: the trainer sets it.")
    build = partial(envpool.make_gymnasium, name, **options)
    try:
        first = build(num_envs=1)
    except (TypeError, ValueError, AssertionError) as error:
        raise UsageError(f"Can't build envpool/{name}: {error}") from error
    return _NamedSource(build, first)
