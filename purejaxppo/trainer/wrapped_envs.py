"""Environments as the policies meet them: with delay, repeats, noise and history.

An action is delayed and then repeated. What comes back gets noise, and then joins the history.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.vector import Start, VectorEnv, select
from purejaxppo.environments.wrappers.delay import Delay, Pending
from purejaxppo.environments.wrappers.noise import Noise
from purejaxppo.environments.wrappers.repeat import Clock, first_clock, step_through
from purejaxppo.networks.history import Past
from purejaxppo.trainer.teams import Team


class Kept(NamedTuple):
    """What the wrappers keep of each copy's episode. One that isn't used keeps nothing."""

    pending: Pending | None
    clock: Clock | None
    noise: dict[str, jax.Array]  # the deviations that were drawn, by part
    past: dict[str, Past]  # by agent
    noiseless_obs: dict[str, PyTree] | None = None  # by agent, for an extension that asks


class WrappedState(NamedTuple):
    inner: PyTree
    kept: Kept
    seed: jax.Array | None = None  # on the host, between a step and the restart that it may need


class WrappedEnvs(VectorEnv):
    def __init__(self, inner: VectorEnv, teams: Mapping[str, Team]) -> None:
        super().__init__(inner.env)
        self._inner, self.on_host, self.info_types = inner, inner.on_host, inner.info_types
        config = next(iter(teams.values())).config
        self._repeats = config.action_repeat
        delay, noise = config.action_delay, config.obs_noise
        self._delay = Delay(delay, inner.action_spaces) if delay else None
        self._noise = Noise(noise, inner) if noise else None
        is_asked = any(team.extensions.read_noiseless_obs for team in teams.values())
        self._keeps_noiseless = bool(noise) and is_asked
        models = {agent: team.model for team in teams.values() for agent in team.agents}
        self._histories = {agent: x.history for agent, x in models.items() if x.history}
        self.obs_spaces = {agent: x.obs_space for agent, x in models.items()}

    def time_limit(self, params: PyTree) -> Any:
        limit = self._inner.time_limit(params)
        return None if limit is None else -(-limit // self._repeats)

    def reset(self, key: jax.Array, params: PyTree, count: int) -> Start:
        inner_key, own_key = jax.random.split(key)
        return self._begin(own_key, *self._inner.reset(inner_key, params, count))

    def reset_to(self, levels: jax.Array, key: jax.Array, params: PyTree) -> Start:
        return self._begin(key, *self._inner.reset_to(levels, key, params))

    def step(
        self, key: jax.Array, state: WrappedState, actions: PyTree, params: PyTree
    ) -> tuple[WrappedState, TimeStep]:
        step_key, noise_key, restart_key = jax.random.split(key, 3)
        inner, (pending, clock, noise, past, _), _ = state
        if self._delay and pending:
            pending, arriving = self._delay.send(pending, actions, self._repeats)
        else:
            arriving = jax.tree.map(lambda x: x[None].repeat(self._repeats, 0), actions)
        if clock:
            inner, clock, result = step_through(
                self._inner, step_key, inner, clock, arriving, params
            )
        else:
            arriving = jax.tree.map(lambda x: x[0], arriving)
            inner, result = self._inner.step(step_key, inner, arriving, params)

        obs = self._noise.add(noise_key, noise, result.obs) if self._noise else result.obs
        past = {a: x.push(past[a], actions[a], obs[a]) for a, x in self._histories.items()}
        seed = jax.random.bits(restart_key, dtype=jnp.uint32) if self.on_host else None
        noiseless = result.obs if self._keeps_noiseless else None
        state = WrappedState(inner, Kept(pending, clock, noise, past, noiseless), seed)
        return state, result._replace(obs=self._shown(past, obs))

    def restart(self, current: Start, ended: jax.Array, draw_start: Callable[[], Start]) -> Start:
        if not self.on_host:
            return super().restart(current, ended, draw_start)
        state, obs = current
        started = self._inner.restart((state.inner, None), ended, draw_start)
        fresh, first_obs = self._begin(jax.random.key(state.seed), *started)
        kept, obs = select(ended, (fresh.kept, first_obs), (state.kept, obs))
        return WrappedState(fresh.inner, kept), obs

    def was_idle(self, state: WrappedState) -> jax.Array | None:
        return self._inner.was_idle(state.inner)

    def release(self, state: WrappedState) -> None:
        self._inner.release(state.inner)

    def unwrapped(self, state: WrappedState, obs: PyTree) -> Start:
        return state.inner, obs | {a: x.newest(obs[a]) for a, x in self._histories.items()}

    def _begin(self, key: jax.Array, inner: PyTree, obs: PyTree) -> tuple[WrappedState, PyTree]:
        delay_key, std_key, noise_key = jax.random.split(key, 3)
        count = len(jax.tree.leaves(obs)[0])
        noise = self._noise.begin(std_key, count) if self._noise else {}
        noiseless = obs if self._keeps_noiseless else None
        obs = self._noise.add(noise_key, noise, obs) if self._noise else obs
        kept = Kept(
            pending=self._delay.begin(delay_key, count) if self._delay else None,
            clock=first_clock(self, count) if self._repeats > 1 else None,
            noise=noise,
            past={agent: x.begin(obs[agent]) for agent, x in self._histories.items()},
            noiseless_obs=noiseless,
        )
        return WrappedState(inner, kept), self._shown(kept.past, obs)

    def _shown(self, past: dict[str, Past], obs: PyTree) -> PyTree:
        return obs | {a: x.shown(past[a], obs[a]) for a, x in self._histories.items()}


def noiseless_obs(state: PyTree) -> dict[str, PyTree] | None:
    """By agent, the present observation before its noise, if this state of `wrapped` keeps it."""
    return state.kept.noiseless_obs if isinstance(state, WrappedState) else None


def wrapped(envs: VectorEnv, teams: Mapping[str, Team]) -> VectorEnv:
    """`envs` itself, where the settings ask for no wrapper."""
    config = next(iter(teams.values())).config
    asked = config.history > 1, config.action_repeat > 1, config.action_delay, config.obs_noise
    return WrappedEnvs(envs, teams) if any(asked) else envs
