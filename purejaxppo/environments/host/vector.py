"""The `VectorEnv` for simulators on the host, which run outside the compiled program.

A compiled program can hold only arrays, so a `Pool` on the host holds the simulators. In place of
their state, the program carries a *ticket*: three integers that tell the pool which simulators are
this member's, as a cloakroom ticket does for a coat. Each call hands it in and gets a new one.

A *callback* is a call from the compiled program to Python. A copy is *idle* in a step if its
simulator ignored the action, as it does while it resets itself.
"""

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
from purejaxppo.environments.host.simulators import HostAdapter, HostStep
from purejaxppo.environments.vector import SOLE_AGENT, Start, VectorEnv, select
from purejaxppo.kernels.batching import any_row

_TICKET = jax.ShapeDtypeStruct((3,), jnp.int32)


class _AfterStep(NamedTuple):
    """The state between `step` and `restart`. The host has already restarted what it ended."""

    ticket: jax.Array
    obs: PyTree  # to act on next: a new episode's first observation, where one has ended
    restarted: jax.Array  # [copies]: the host has begun a new episode
    idle: jax.Array  # [copies]: the simulator ignored the action


class HostVectorEnv(VectorEnv):
    """Copies of a simulator on the host. Each step is one callback, for all members together."""

    on_host = True

    def __init__(self, env: HostAdapter) -> None:
        super().__init__(env)
        self.info_types = dict.fromkeys(env.info_names, jax.ShapeDtypeStruct((), jnp.float32))
        self.pool = Pool(env)
        weakref.finalize(self, self.pool.close)

    def most_members(self, count: int) -> int | None:
        """How many members can each have `count` simulators at once, or None for no limit."""
        return self.env.size // count if self.env.is_users_instance else None

    def check_room(self, count: int, members: int = 1) -> None:
        """Raise an error if there aren't enough simulators for each member to have `count`."""
        needed = count
        if self.env.is_users_instance:  # The user built the simulators, so all members share them.
            needed = count * members
        # `size` is None if any number of simulators can be built.
        if self.env.size and needed > self.env.size:
            raise UsageError(self.env.too_few_message(needed))

    def reset(self, key: jax.Array, params: PyTree, count: int) -> Start:
        return self._reset(partial(self.pool.reset, count=count, once=False), key, count)

    def step(
        self, key: jax.Array, state: PyTree, actions: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        return self._step(state, actions)

    def step_where(
        self, active: jax.Array, key: jax.Array, state: PyTree, actions: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        """Step only the `active` copies. The others stay at the start of a new episode."""
        after, result = self._step(state, actions, active)
        if isinstance(state, _AfterStep):
            idle = jnp.where(active, after.idle, state.idle)
            after = after._replace(restarted=after.restarted | ~active, idle=idle)
        return after, result

    def was_idle(self, state: PyTree) -> jax.Array:
        return state.idle

    def restart(self, current: Start, ended: jax.Array, draw_start: Callable[[], Start]) -> Start:
        """Begin new episodes in the copies that have `ended`. Return the ticket and observations.

        The host has already restarted the episodes that its simulators ended. So only one that the
        trainer has ended, as after a NaN, needs another callback.
        """
        state, _ = current
        count = len(ended)

        def any_to_restart(carry: Any) -> jax.Array:
            _, _, rows = carry
            return any_row(rows)

        def restart_rows(carry: Any) -> Any:
            ticket, obs, rows = carry
            shapes = _TICKET, self._obs_shapes(count)
            ticket, first_obs = self._call(self.pool.restart, shapes, count, ticket, rows)
            return ticket, select(rows, first_obs, obs), jnp.zeros_like(rows)

        # This loop runs once or not at all. It stands in for `lax.cond`, in which `vmap` doesn't
        # allow a callback.
        carry = state.ticket, state.obs, ended & ~state.restarted
        ticket, obs, _ = jax.lax.while_loop(any_to_restart, restart_rows, carry)
        return ticket, self._with_agent_key(obs)

    def render(self, state: PyTree) -> np.ndarray:
        """A picture of the first simulator."""
        return self.pool.render(np.asarray(_ticket_in(state)))

    def renamed(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """`metrics` with the real names of `info`'s numbers, in place of their placeholders."""
        return self.env.numbers.renamed(metrics)

    def release_all(self) -> None:
        self.pool.close()

    def _step(self, state: PyTree, actions: PyTree, *active: jax.Array) -> tuple[Any, TimeStep]:
        """Step the simulators by one callback. `active`, if given, marks the copies to step."""
        count = len(jax.tree.leaves(actions)[0])
        shapes = self._step_shapes(count)
        ticket, stepped, obs = self._call(
            self._step_pool,
            shapes,
            count,
            _ticket_in(state),
            self._without_agent_key(actions),
            *active,
        )

        def by_agent(columns: jax.Array) -> dict[str, jax.Array]:
            return dict(zip(self.agents, columns.reshape(count, -1).T, strict=True))

        info = dict(zip(self.info_types, stepped.info.T, strict=True))
        result = TimeStep(
            obs=self._with_agent_key(stepped.obs),
            reward=by_agent(stepped.reward),
            terminated=by_agent(stepped.terminated),
            truncated=by_agent(stepped.truncated),
            info=info,
        )
        restarted = stepped.ended | stepped.idle
        return _AfterStep(ticket, obs, restarted, stepped.idle), result

    def _step_shapes(self, count: int) -> PyTree:
        """The shapes and dtypes of what `Pool.step` returns for a member with `count` simulators.

        It returns the new ticket, the step's results, and the observations to act on next. Where an
        episode has ended, the results hold its last observation, and not the next episode's first.
        """
        array: Any = jax.ShapeDtypeStruct
        by_agent = (count, *self.env.agent_axis)
        obs = self._obs_shapes(count)
        stepped = HostStep(
            obs=obs,
            reward=array(by_agent, jnp.float32),
            terminated=array(by_agent, bool),
            truncated=array(by_agent, bool),
            idle=array((count,), bool),
            info=array((count, len(self.info_types)), jnp.float32),
        )
        return _TICKET, stepped, obs

    def _step_pool(self, *arguments: PyTree) -> PyTree:
        return self.pool.step(*arguments)

    def _with_agent_key(self, obs: PyTree) -> dict[str, PyTree]:
        """The observations as a dict by agent, even if there is only one agent."""
        return obs if self.is_multi_agent else {SOLE_AGENT: obs}

    def _without_agent_key(self, by_agent: dict[str, PyTree]) -> PyTree:
        """A dict by agent as the simulator wants it: with one agent, only that agent's value."""
        return by_agent if self.is_multi_agent else by_agent[SOLE_AGENT]

    def _reset(self, function: Callable[..., Any], key: jax.Array, count: int, *more: Any) -> Start:
        """Call `function(seeds, *more)` on the host, to get a ticket and the first observations."""
        seed = jax.random.randint(key, (), 0, 2**31 - 1, jnp.int32)
        ticket, obs = self._call(function, (_TICKET, self._obs_shapes(count)), count, seed, *more)
        return ticket, self._with_agent_key(obs)

    def _call(self, function: Callable[..., Any], shapes: PyTree, count: int, *args: Any) -> PyTree:
        """Call `function(*args)` on the host, after checking that there are enough simulators."""
        return call_host(function, shapes, *args, check=partial(self.check_room, count))

    def _obs_shapes(self, count: int) -> PyTree:
        return jax.eval_shape(
            lambda: spaces.zeros(self._without_agent_key(self.obs_spaces), (count,))
        )


class Watcher:
    """The base class of objects that follow an evaluation's progress, one `Round` at a time.

    `playing` has the shape [members, simulators].
    """

    def began(self, number: int, members: int) -> None:
        """The round of this number has begun."""

    def stepped(self, playing: np.ndarray) -> None:
        """The simulators have taken a step, and those that are `playing` haven't finished."""

    def ended(self, is_last: bool, playing: np.ndarray) -> None:
        """The round is over. Any episode that is still `playing` was cut short."""


class Round(HostVectorEnv):
    """One round of an evaluation, in which each simulator plays a single episode.

    Args:
        envs: The round uses their pool. Its simulators stay open until the last round.
        watcher: It is told of the progress.
        number: Which round this is, from 0. It may be traced.
        rounds: How many rounds there are.
        member: Any traced scalar that differs between members. Passing it to the host makes `vmap`
            give each member simulators of its own, even if all have the same key.
    """

    def __init__(
        self,
        envs: HostVectorEnv,
        watcher: Watcher,
        number: Any = 0,
        rounds: int = 1,
        member: Any = 0,
    ) -> None:
        vars(self).update(vars(envs))  # the same spaces and the same pool
        self._envs = envs  # the pool is closed when `envs` is garbage-collected
        self._watcher = watcher
        self._number = number
        self._rounds = rounds
        self._member = member

    def reset(self, key: jax.Array, params: PyTree, count: int) -> Start:
        pool = self.pool
        watcher = self._watcher

        def begin(seeds: np.ndarray, number: np.ndarray, member: np.ndarray) -> PyTree:
            watcher.began(int(number[0]), len(seeds))
            return pool.reset(seeds, count, once=True)

        return self._reset(begin, key, count, self._number, self._member)

    def restart(self, current: Start, ended: jax.Array, draw_start: Callable[[], Start]) -> Start:
        """Begin no new episode, since each simulator plays only one. Return the latest state."""
        state, _ = current
        return state.ticket, self._with_agent_key(state.obs)

    def release(self, state: PyTree) -> None:
        """End the round. The simulators stay open for the next one, unless it was the last."""
        pool = self.pool
        watcher = self._watcher
        rounds = self._rounds

        def end(tickets: np.ndarray, number: np.ndarray) -> np.ndarray:
            is_last = number[0] == rounds - 1
            playing = pool.still_playing(tickets)
            pool.release(tickets, park=not is_last)
            watcher.ended(is_last, playing)
            return tickets

        self._call(end, _TICKET, 0, _ticket_in(state), self._number)

    def _step_pool(self, *arguments: PyTree) -> PyTree:
        tickets, stepped, obs = self.pool.step(*arguments)
        self._watcher.stepped(self.pool.still_playing(tickets))
        return tickets, stepped, obs


def _ticket_in(state: PyTree) -> jax.Array:
    return state.ticket if isinstance(state, _AfterStep) else state
