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
from purejaxppo.environments.adapter import Adapter
from purejaxppo.environments.adapters.copies import NO_LIMIT, copy_with
from purejaxppo.environments.adapters.foreign_spaces import convert, unbounded_like
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.foreign_info import numbers
from purejaxppo.environments.spaces import CRITIC_KEY, MASK_KEY

# On import, JaxMARL points both streams at the process's own, which cuts a notebook off from
# them, and then prints notices where there may be JSON.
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
    """It has no `max_steps`, since JaxMARL's environments end their own episodes."""

    def __init__(self, env: Any) -> None:
        self.unwrapped = env
        # STORM numbers its agents.
        self._ids = {a if isinstance(a, str) else f"agent_{a}": a for a in env.agents}
        self.agents = list(self._ids)
        self.action_space = {a: convert(env.action_space(own)) for a, own in self._ids.items()}
        _, obs = jax.eval_shape(lambda: self.reset(jax.random.key(0), None))
        self.observation_space = {agent: self.space_of(obs[agent]) for agent in self.agents}

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        obs, state = self.unwrapped.reset(key)
        return (state, 0), self.observe(obs, state)

    def step(
        self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        before, steps = state
        action = {own: action[agent] for agent, own in self._ids.items()}
        obs, after, rewards, dones, info = self.unwrapped.step_env(key, before, action)
        steps += 1
        # JaxMARL has one `done`, which includes the time limit.
        out_of_time = dones["__all__"] & (steps >= getattr(self.unwrapped, "max_steps", jnp.inf))
        terminated = {agent: ended & ~out_of_time for agent, ended in self._ended(dones).items()}
        if self.unlimited is not None:
            terminated = self._ended(self.unlimited.step_env(key, before, action)[3])
        obs, info = self.observe(obs, after), jax.tree.map(self._split, numbers(info))
        return (after, steps), TimeStep(obs, self._by_agent(rewards), terminated, out_of_time, info)

    @cached_property
    def unlimited(self) -> Any:
        """A twin with no time limit, which ends only where the task does."""
        can_lift = "max_steps" in vars(self.unwrapped) and "step_env" not in vars(self.unwrapped)
        return copy_with(self.unwrapped, max_steps=NO_LIMIT) if can_lift else None

    def observe(self, obs: Any, state: PyTree) -> dict[str, PyTree]:
        extras: dict[str, Any] = {}
        if isinstance(obs, Mapping) and "world_state" in obs:
            extras[CRITIC_KEY] = dict.fromkeys(self.agents, obs["world_state"])
        env, own = self.unwrapped, self._by_agent(obs)
        if isinstance(self.action_space[self.agents[0]], gym_spaces.Discrete):
            with contextlib.suppress(NotImplementedError):
                legal = self._by_agent(
                    getattr(env, "get_legal_moves", env.get_avail_actions)(state)
                )
                extras[MASK_KEY] = jax.tree.map(lambda flags: flags != 0, legal)
        if not extras:
            return own
        return {a: {"obs": own[a]} | {k: v[a] for k, v in extras.items()} for a in self.agents}

    def space_of(self, example: PyTree) -> gym_spaces.Space:
        """JaxMARL's declared shapes and bounds are often wrong, so go by what it emits."""
        space: Any = unbounded_like(example)
        if isinstance(example, dict) and MASK_KEY in example:
            space[MASK_KEY] = gym_spaces.MultiBinary(example[MASK_KEY].shape)
        return space

    def _by_agent(self, values: Any) -> dict[str, PyTree]:
        """STORM gives tuples, and arrays with a row for each agent, also within dicts."""
        if isinstance(values, tuple):
            return dict(zip(self.agents, values, strict=True))
        if isinstance(values, Mapping) and all(own in values for own in self._ids.values()):
            return {agent: values[own] for agent, own in self._ids.items()}
        return {a: jax.tree.map(itemgetter(i), values) for i, a in enumerate(self.agents)}

    def _ended(self, dones: Mapping[Any, jax.Array]) -> dict[str, jax.Array]:
        return {a: dones.get(own, False) | dones["__all__"] for a, own in self._ids.items()}

    def _split(self, entry: Any) -> Any:
        return self._by_agent(entry) if jnp.shape(entry) == (len(self.agents),) else entry


def adapt(env: Any) -> JaxMarlEnv:
    if not hasattr(type(env), "step_env"):
        raise UsageError("Pass the JaxMARL environment unwrapped: its step_env is needed.")
    families = import_module("purejaxppo.environments.adapters.jaxmarl_families").FAMILIES
    homes = [part for base in type(env).__mro__ for part in base.__module__.split(".")[2:3]]
    return next((families[home] for home in homes if home in families), JaxMarlEnv)(env)


def make(name: str, /, **options: Any) -> JaxMarlEnv:
    if name not in jaxmarl.registered_envs:
        raise unknown_name("JaxMARL environment", name, jaxmarl.registered_envs)
    option, choices = _NAMED_OPTIONS.get(name, ("", {}))
    if isinstance(chosen := options.get(option), str):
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
