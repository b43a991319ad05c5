"""JaxMARL environments, through `step_env`, since `step` resets and hides the last observation."""

import contextlib
import io
import sys
import warnings
from collections.abc import Mapping
from functools import cached_property
from importlib import import_module
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import spaces as gym_spaces

from purejaxppo.config import PyTree, UsageError, unknown_name
from purejaxppo.environments.adapter import Adapter, ids_by_name
from purejaxppo.environments.adapters.copies import NO_LIMIT, copy_with
from purejaxppo.environments.adapters.foreign_spaces import as_gymnasium_space, unbounded_like
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.foreign_info import numeric_entries
from purejaxppo.environments.spaces import CRITIC_KEY, MASK_KEY

# Importing JaxMARL sets `sys.stdout` and `sys.stderr` to the process's original streams, which a
# notebook doesn't show. It also prints notices, and standard output may be carrying JSON. So the
# notices are discarded, and the streams are put back afterwards.
_streams = {name: vars(sys)[name] for name in ("stdout", "__stdout__", "stderr")}
vars(sys).update(stdout=io.StringIO(), __stdout__=io.StringIO())
try:
    import jaxmarl
    from jaxmarl.environments.overcooked.layouts import overcooked_layouts
    from jaxmarl.environments.overcooked_v2.layouts import overcooked_v2_layouts
    from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO
finally:
    vars(sys).update(_streams)

# By environment: an option that takes an object, and those objects by name.
_NAMED_OPTIONS = {
    "overcooked": ("layout", overcooked_layouts),
    "overcooked_v2": ("layout", overcooked_v2_layouts),
    "SMAX": ("scenario", MAP_NAME_TO_SCENARIO),
    "HeuristicEnemySMAX": ("scenario", MAP_NAME_TO_SCENARIO),
    "LearnedPolicyEnemySMAX": ("scenario", MAP_NAME_TO_SCENARIO),
}


class JaxMarlEnv(Adapter):
    """A JaxMARL environment. Its state is JaxMARL's state and the number of steps taken.

    It has no `max_steps`, since JaxMARL's environments end their own episodes.
    """

    def __init__(self, env: Any) -> None:
        self.unwrapped = env
        self._ids = ids_by_name(env.agents)  # the STORM environments number their agents
        self.agents = list(self._ids)
        self.action_space = {
            agent: as_gymnasium_space(env.action_space(agent_id))
            for agent, agent_id in self._ids.items()
        }
        _, obs = jax.eval_shape(lambda: self.reset(jax.random.key(0), None))
        self.observation_space = {agent: self.space_of(obs[agent]) for agent in self.agents}

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        obs, state = self.unwrapped.reset(key)
        return (state, 0), self.observe(obs, state)

    def step(
        self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        before, steps = state
        action_by_id = {agent_id: action[agent] for agent, agent_id in self._ids.items()}
        obs, after, rewards, dones, info = self.unwrapped.step_env(key, before, action_by_id)
        steps += 1

        # JaxMARL's `done` includes the time limit. The same step without a limit tells whether the
        # task ended too. Where that can't be taken, an ending at the limit counts as a truncation.
        out_of_time = dones["__all__"] & (steps >= getattr(self.unwrapped, "max_steps", jnp.inf))
        terminated = {agent: ended & ~out_of_time for agent, ended in self._ended(dones).items()}
        if self.unlimited is not None:
            _, _, _, unlimited_dones, _ = self.unlimited.step_env(key, before, action_by_id)
            terminated = self._ended(unlimited_dones)

        obs = self.observe(obs, after)
        info = jax.tree.map(self._by_agent_if_possible, numeric_entries(info))
        return (after, steps), TimeStep(obs, self._by_agent(rewards), terminated, out_of_time, info)

    @cached_property
    def unlimited(self) -> Any:
        """A copy with no time limit, or None if the limit can't be taken off."""
        can_lift = "max_steps" in vars(self.unwrapped) and "step_env" not in vars(self.unwrapped)
        return copy_with(self.unwrapped, max_steps=NO_LIMIT) if can_lift else None

    def observe(self, obs: Any, state: PyTree) -> dict[str, PyTree]:
        """Each agent's observation, with the world's state and its legal moves if there are any."""
        env = self.unwrapped
        extras: dict[str, Any] = {}  # by key in the observation, and then by agent
        if isinstance(obs, Mapping) and "world_state" in obs:
            extras[CRITIC_KEY] = dict.fromkeys(self.agents, obs["world_state"])
        obs_by_agent = self._by_agent(obs)
        if isinstance(self.action_space[self.agents[0]], gym_spaces.Discrete):
            with contextlib.suppress(NotImplementedError):
                get_legal_moves = getattr(env, "get_legal_moves", env.get_avail_actions)
                legal = self._by_agent(get_legal_moves(state))
                extras[MASK_KEY] = jax.tree.map(lambda flags: flags != 0, legal)
        if not extras:
            return obs_by_agent

        observations = {}
        for agent in self.agents:
            observations[agent] = {"obs": obs_by_agent[agent]}
            for name, by_agent in extras.items():
                observations[agent][name] = by_agent[agent]
        return observations

    def space_of(self, example: PyTree) -> gym_spaces.Space:
        """The space of an observation like `example`. JaxMARL's declared ones are often wrong."""
        space: Any = unbounded_like(example)
        if isinstance(example, dict) and MASK_KEY in example:
            space[MASK_KEY] = gym_spaces.MultiBinary(example[MASK_KEY].shape)
        return space

    def _by_agent(self, values: Any) -> dict[str, PyTree]:
        """A dict by agent, from a tuple, a dict by id, or arrays with a row for each agent."""
        if isinstance(values, tuple):
            return dict(zip(self.agents, values, strict=True))
        if isinstance(values, Mapping) and all(key in values for key in self._ids.values()):
            return {agent: values[agent_id] for agent, agent_id in self._ids.items()}
        return {agent: jax.tree.map(itemgetter(i), values) for i, agent in enumerate(self.agents)}

    def _ended(self, dones: Mapping[Any, jax.Array]) -> dict[str, jax.Array]:
        """For each agent, whether it is done by itself or the whole episode is."""
        return {
            agent: dones.get(agent_id, False) | dones["__all__"]
            for agent, agent_id in self._ids.items()
        }

    def _by_agent_if_possible(self, entry: Any) -> Any:
        """An entry of `info` as a dict by agent if it has one number for each, or else as it is."""
        return self._by_agent(entry) if jnp.shape(entry) == (len(self.agents),) else entry


def adapt(env: Any) -> JaxMarlEnv:
    """An adapter for a JaxMARL environment. Some, such as Overcooked, have a special subclass."""
    if not hasattr(type(env), "step_env"):
        raise UsageError("Pass the JaxMARL environment unwrapped: its step_env is needed.")
    # That module imports this one, so it can't be imported at the top.
    families = import_module("purejaxppo.environments.adapters.jaxmarl_families").FAMILIES
    for base in type(env).__mro__:
        packages = base.__module__.split(".")  # as in jaxmarl.environments.FAMILY
        if len(packages) > 2 and packages[2] in families:
            return families[packages[2]](env)
    return JaxMarlEnv(env)


def make(name: str, /, **options: Any) -> JaxMarlEnv:
    """The environment `jaxmarl/NAME`. A layout or a scenario may be given by its name."""
    if name not in jaxmarl.registered_envs:
        raise unknown_name("JaxMARL environment", name, jaxmarl.registered_envs)
    option, choices = _NAMED_OPTIONS.get(name, ("", {}))
    chosen = options.get(option)
    if isinstance(chosen, str):
        if chosen not in choices:
            raise unknown_name(f"{option} of jaxmarl/{name}:", chosen, choices)
        options[option] = choices[chosen]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Brax System|MABrax is|OvercookedV2 is")
            env = jaxmarl.make(name, **options)
    except (TypeError, ValueError, ImportError, AttributeError, AssertionError) as error:
        raise UsageError(f"Can't build jaxmarl/{name}: {error}") from error
    return adapt(env)
