"""The pool as the compiled program sees it. An environment's state is a ticket for its share."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config import PyTree, UsageError
from purejaxppo.environments import spaces
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.host.callback import call_host
from purejaxppo.environments.host.pool import Pool
from purejaxppo.environments.host.simulators import HostAdapter, Stepped
from purejaxppo.environments.vector import SOLE_AGENT, Start, VectorEnv, select
from purejaxppo.kernels.batching import any_row

_TICKET = jax.ShapeDtypeStruct((3,), jnp.int32)


class _AfterStep(NamedTuple):
    """The state between `step` and `restart`. The host has already restarted what it ended."""

    ticket: jax.Array
    obs: PyTree  # to go on from
    restarted: jax.Array
    idle: jax.Array


class HostVectorEnv(VectorEnv):
    """Each step is one callback, however many members there are."""

    on_host = True

    def __init__(self, env: HostAdapter) -> None:
        super().__init__(env)
        self.info_types = dict.fromkeys(env.info_names, jax.ShapeDtypeStruct((), jnp.float32))
        self.pool = Pool(env)
        weakref.finalize(self, self.pool.close)

    def most_members(self, count: int) -> int | None:
        return self.env.size // count if self.env.is_sole else None

    def check_room(self, count: int, members: int = 1) -> None:
        needed = count * members if self.env.is_sole else count
        if needed > (self.env.size or needed):
            raise UsageError(self.env.too_few(needed))

    def reset(self, key: jax.Array, params: PyTree, count: int) -> Start:
        return self._reset(partial(self.pool.reset, count=count, once=False), key, count)

    def step(
        self, key: jax.Array, state: PyTree, actions: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        return self._step(state, actions)

    def step_where(
        self, active: jax.Array, key: jax.Array, state: PyTree, actions: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        after, result = self._step(state, actions, active)
        if isinstance(state, _AfterStep):
            idle = jnp.where(active, after.idle, state.idle)
            after = after._replace(restarted=after.restarted | ~active, idle=idle)
        return after, result

    def was_idle(self, state: PyTree) -> jax.Array:
        return state.idle

    def restart(self, current: Start, ended: jax.Array, draw_start: Callable[[], Start]) -> Start:
        """The simulators draw their own starts. Only a broken step needs a second callback."""
        state, _ = current
        count = len(ended)

        def restart_rows(loop: Any) -> Any:
            ticket, obs, rows = loop
            shapes = _TICKET, self._obs_shapes(count)
            ticket, fresh = self._call(self.pool.restart, shapes, count, ticket, rows)
            return ticket, select(rows, fresh, obs), jnp.zeros_like(rows)

        # It runs once or never. `vmap` takes a callback in a loop, but not in a branch.
        ticket, obs, _ = jax.lax.while_loop(
            lambda loop: any_row(loop[2]),
            restart_rows,
            (state.ticket, state.obs, ended & ~state.restarted),
        )
        return ticket, self._keyed(obs)

    def render(self, state: PyTree) -> np.ndarray:
        return self.pool.render(np.asarray(_ticket(state)))

    def renamed(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        return self.env.numbers.renamed(metrics)

    def release_all(self) -> None:
        self.pool.close()

    def _step(self, state: PyTree, actions: PyTree, *active: jax.Array) -> tuple[Any, TimeStep]:
        count = len(jax.tree.leaves(actions)[0])
        flags: Any = jax.ShapeDtypeStruct((count, *self.env.agent_axis), bool)
        rewards: Any = jax.ShapeDtypeStruct(flags.shape, jnp.float32)
        idle: Any = jax.ShapeDtypeStruct((count,), bool)
        info: Any = jax.ShapeDtypeStruct((count, len(self.info_types)), jnp.float32)
        obs = self._obs_shapes(count)
        shapes = _TICKET, Stepped(obs, rewards, flags, flags, idle, info), obs
        ticket, stepped, obs = self._call(
            self._step_pool, shapes, count, _ticket(state), self._as_theirs(actions), *active
        )
        columns = (
            dict(zip(self.agents, x.reshape(count, -1).T, strict=True)) for x in stepped[1:4]
        )
        info = dict(zip(self.info_types, stepped.info.T, strict=True))
        result = TimeStep(self._keyed(stepped.obs), *columns)._replace(info=info)
        return _AfterStep(ticket, obs, stepped.ended | stepped.idle, stepped.idle), result

    def _step_pool(self, *given: PyTree) -> PyTree:
        return self.pool.step(*given)

    def _keyed(self, obs: PyTree) -> dict[str, PyTree]:
        return obs if self.is_multi_agent else {SOLE_AGENT: obs}

    def _as_theirs(self, by_agent: dict[str, PyTree]) -> PyTree:
        return by_agent if self.is_multi_agent else by_agent[SOLE_AGENT]

    def _reset(self, function: Callable[..., Any], key: jax.Array, count: int, *more: Any) -> Start:
        seed = jax.random.randint(key, (), 0, 2**31 - 1, jnp.int32)
        ticket, obs = self._call(function, (_TICKET, self._obs_shapes(count)), count, seed, *more)
        return ticket, self._keyed(obs)

    def _call(self, function: Callable[..., Any], shapes: PyTree, count: int, *args: Any) -> PyTree:
        return call_host(function, shapes, *args, check=partial(self.check_room, count))

    def _obs_shapes(self, count: int) -> PyTree:
        return jax.eval_shape(lambda: spaces.zeros(self._as_theirs(self.obs_spaces), (count,)))


class Watcher:
    """Is told how a `Round` goes. Arrays are [members, simulators]."""

    def began(self, number: int, members: int) -> None: ...

    def stepped(self, playing: np.ndarray) -> None: ...

    def ended(self, is_last: bool, playing: np.ndarray) -> None: ...


class Round(HostVectorEnv):
    """The same pool, for playing one episode in each simulator. They stay open between rounds.

    `member` is any scalar that has the members' axes, so that each gets a share at `reset`.
    """

    def __init__(
        self, envs: HostVectorEnv, watcher: Watcher, number: Any = 0, rounds: int = 1,
        member: Any = 0,
    ) -> None:  # fmt: skip
        vars(self).update(vars(envs))
        self._envs = envs  # its end would close the pool
        self._watcher, self._rounds, self._traced = watcher, rounds, [number, member]

    def reset(self, key: jax.Array, params: PyTree, count: int) -> Start:
        pool, watcher = self.pool, self._watcher

        def begin(seeds: np.ndarray, number: np.ndarray, _: Any) -> PyTree:
            watcher.began(int(number[0]), len(seeds))
            return pool.reset(seeds, count, once=True)

        return self._reset(begin, key, count, *self._traced)

    def restart(self, current: Start, ended: jax.Array, draw_start: Callable[[], Start]) -> Start:
        state, _ = current
        return state.ticket, self._keyed(state.obs)

    def release(self, state: PyTree) -> None:
        pool, watcher, rounds = self.pool, self._watcher, self._rounds

        def end(tickets: np.ndarray, number: np.ndarray) -> np.ndarray:
            is_last, playing = number[0] == rounds - 1, pool.still_playing(tickets)
            pool.release(tickets, park=not is_last)
            watcher.ended(is_last, playing)
            return tickets

        self._call(end, _TICKET, 0, _ticket(state), self._traced[0])

    def _step_pool(self, *given: PyTree) -> PyTree:
        results = self.pool.step(*given)
        self._watcher.stepped(self.pool.still_playing(results[0]))
        return results


def _ticket(state: PyTree) -> jax.Array:
    return state.ticket if isinstance(state, _AfterStep) else state
