"""Environments as the policies meet them: with delay, repeats, noise and history.

An action is delayed and then repeated. What comes back gets noise, and then joins the history.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.config import Config, PyTree
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.vector import Start, VectorEnv, select
from purejaxppo.environments.wrappers.delay import Delay, Pending
from purejaxppo.environments.wrappers.noise import Noise
from purejaxppo.environments.wrappers.repeat import Clock, first_clock, step_through
from purejaxppo.networks.history import Past
from purejaxppo.trainer.teams import Team


class WrapperState(NamedTuple):
    """What the wrappers remember of each copy's episode. An unused wrapper remembers nothing."""

    pending: Pending | None  # the actions that are being delayed
    clock: Clock | None  # for repeated actions
    noise: dict[str, jax.Array]  # the standard deviations that were drawn, by part
    past: dict[str, Past]  # the history, by agent
    noiseless_obs: dict[str, PyTree] | None = None  # by agent, for an extension that asks


class WrappedState(NamedTuple):
    inner: PyTree  # the state of the environments inside
    kept: WrapperState
    seed: jax.Array | None = None  # on the host, from a step to the restart that may follow it


class WrappedEnvs(VectorEnv):
    """The environments `inner`, inside the wrappers that the settings ask for."""

    def __init__(self, inner: VectorEnv, teams: Mapping[str, Team]) -> None:
        super().__init__(inner.env)
        self._inner = inner
        self.info_types = inner.info_types

        config = _shared_config(teams)
        self._repeats = config.action_repeat
        self._delay = None
        if config.action_delay:
            self._delay = Delay(config.action_delay, inner.action_spaces)
        self._noise = Noise(config.obs_noise, inner) if config.obs_noise else None
        wants_noiseless = any(team.extensions.read_noiseless_obs for team in teams.values())
        self._keeps_noiseless = bool(config.obs_noise) and wants_noiseless

        self._histories = {}
        self.obs_spaces = {}
        for team in teams.values():
            for agent in team.agents:
                self.obs_spaces[agent] = team.model.obs_space
                if team.model.history:
                    self._histories[agent] = team.model.history

    def time_limit(self, params: PyTree) -> Any:
        """The most steps in an episode, where an action with all its repeats is one step."""
        limit = self._inner.time_limit(params)
        if limit is None:
            return None
        return -(-limit // self._repeats)  # a division that rounds up

    def reset(self, key: jax.Array, params: PyTree, count: int) -> Start:
        inner_key, wrapper_key = jax.random.split(key)
        inner, obs = self._inner.reset(inner_key, params, count)
        return self._begin(wrapper_key, inner, obs)

    def reset_to(self, levels: jax.Array, key: jax.Array, params: PyTree) -> Start:
        """Begin an episode in each copy, with its entry of `levels` as the seed of its `reset`."""
        inner, obs = self._inner.reset_to(levels, key, params)
        return self._begin(key, inner, obs)

    def step(
        self, key: jax.Array, state: WrappedState, actions: PyTree, params: PyTree
    ) -> tuple[WrappedState, TimeStep]:
        """Delay and repeat the actions, and add noise and history to the next observations."""
        step_key, noise_key, restart_key = jax.random.split(key, 3)
        kept = state.kept

        # `arriving` is [repeats, copies, ...]: the action for each of the inner steps.
        pending = kept.pending
        if self._delay and pending:
            pending, arriving = self._delay.send(pending, actions, self._repeats)
        else:
            arriving = jax.tree.map(lambda x: x[None].repeat(self._repeats, 0), actions)

        clock = kept.clock
        if clock:
            inner, clock, result = step_through(
                self._inner, step_key, state.inner, clock, arriving, params
            )
        else:
            arriving = jax.tree.map(lambda x: x[0], arriving)
            inner, result = self._inner.step(step_key, state.inner, arriving, params)

        obs = result.obs
        if self._noise:
            obs = self._noise.add(noise_key, kept.noise, obs)
        past = {}
        for agent, history in self._histories.items():
            past[agent] = history.push(kept.past[agent], actions[agent], obs[agent])

        noiseless = result.obs if self._keeps_noiseless else None
        kept = WrapperState(pending, clock, kept.noise, past, noiseless)
        state = WrappedState(inner, kept, self._restart_seed(restart_key))
        return state, result._replace(obs=self._with_history(past, obs))

    def was_idle(self, state: WrappedState) -> jax.Array | None:
        """Which copies ignored their last action and began a new episode, or None if none can."""
        return self._inner.was_idle(state.inner)

    def release(self, state: WrappedState) -> None:
        self._inner.release(state.inner)

    def unwrapped(self, state: WrappedState, obs: PyTree) -> Start:
        """The state of the inner environments, and the observations without their history."""
        newest = {agent: history.newest(obs[agent]) for agent, history in self._histories.items()}
        return state.inner, obs | newest

    def _restart_seed(self, key: jax.Array) -> jax.Array | None:
        """The seed for the wrappers of a restart. It is None here, since `reset` has a key."""
        return None

    def _begin(self, key: jax.Array, inner: PyTree, obs: PyTree) -> tuple[WrappedState, PyTree]:
        """Wrap the state and the observations of episodes that have just begun."""
        delay_key, std_key, noise_key = jax.random.split(key, 3)
        count = len(jax.tree.leaves(obs)[0])
        noiseless = obs if self._keeps_noiseless else None
        noise = {}
        if self._noise:
            noise = self._noise.begin(std_key, count)
            obs = self._noise.add(noise_key, noise, obs)
        kept = WrapperState(
            pending=self._delay.begin(delay_key, count) if self._delay else None,
            clock=first_clock(self, count) if self._repeats > 1 else None,
            noise=noise,
            past={agent: history.begin(obs[agent]) for agent, history in self._histories.items()},
            noiseless_obs=noiseless,
        )
        return WrappedState(inner, kept), self._with_history(kept.past, obs)

    def _with_history(self, past: dict[str, Past], obs: PyTree) -> PyTree:
        shown = dict(obs)
        for agent, history in self._histories.items():
            shown[agent] = history.shown(past[agent], obs[agent])
        return shown


class WrappedHostEnvs(WrappedEnvs):
    """The same wrappers around simulators on the host, which restart themselves without `reset`."""

    on_host = True

    def restart(self, current: Start, ended: jax.Array, draw_start: Callable[[], Start]) -> Start:
        """Begin a new episode, with a new state of the wrappers, in each copy that has `ended`."""
        state, obs = current
        inner, inner_obs = self._inner.restart((state.inner, None), ended, draw_start)
        fresh, first_obs = self._begin(jax.random.key(state.seed), inner, inner_obs)
        kept, obs = select(ended, (fresh.kept, first_obs), (state.kept, obs))
        return WrappedState(inner, kept), obs

    def _restart_seed(self, key: jax.Array) -> jax.Array:
        """`restart` is given no key, so the step before it leaves a seed in the state."""
        return jax.random.bits(key, dtype=jnp.uint32)


def wrapped(envs: VectorEnv, teams: Mapping[str, Team]) -> VectorEnv:
    """`envs` inside the wrappers that the settings ask for, or `envs` itself if there are none."""
    config = _shared_config(teams)
    if config.history > 1 or config.action_repeat > 1 or config.action_delay or config.obs_noise:
        return WrappedHostEnvs(envs, teams) if envs.on_host else WrappedEnvs(envs, teams)
    return envs


def noiseless_obs(state: PyTree) -> dict[str, PyTree] | None:
    """Each agent's present observation before its noise, or None if `state` doesn't keep it."""
    return state.kept.noiseless_obs if isinstance(state, WrappedState) else None


def _shared_config(teams: Mapping[str, Team]) -> Config:
    """The first policy's settings. Those of the wrappers are the same for all policies."""
    return next(iter(teams.values())).config
