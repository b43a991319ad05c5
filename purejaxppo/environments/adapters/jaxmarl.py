"""JaxMARL environments, through `step_env`, since `step` resets and hides the last observation."""

import contextlib
import io
import sys
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from gymnasium import spaces as gym_spaces

from purejaxppo.config.errors import UsageError, unknown_name
from purejaxppo.config.types import PyTree
from purejaxppo.environments.adapter import Adapter
from purejaxppo.environments.adapters.foreign_info import numbers
from purejaxppo.environments.adapters.foreign_spaces import convert, unbounded_like
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.spaces import CRITIC_KEY, MASK_KEY

# On import, JaxMARL points both streams at the process's own, which cuts a notebook off from
# them, and then prints notices where there may be JSON.
with mock.patch.multiple(sys, stdout=io.StringIO(), __stdout__=io.StringIO(), stderr=sys.stderr):
    import jaxmarl


class JaxMarlEnv(Adapter):
    """It has no `max_steps`, since JaxMARL's environments end their own episodes."""

    def __init__(self, env: Any) -> None:
        if not hasattr(type(env), "step_env"):
            raise UsageError("Pass the JaxMARL environment unwrapped: its step_env is needed.")
        self.unwrapped = env
        self.agents = list(env.agents)
        # A dead SMAX unit still shares the team's rewards, so it must stay to the end.
        self._pays_the_dead = any(".smax." in base.__module__ for base in type(env).__mro__)
        self.action_space = {agent: convert(env.action_space(agent)) for agent in self.agents}
        _, obs = jax.eval_shape(lambda: self.reset(jax.random.key(0), None))
        self.observation_space = {agent: self._space(obs[agent]) for agent in self.agents}

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        obs, state = self.unwrapped.reset(key)
        return (state, 0), self._observe(obs, state)

    def step(
        self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        inner, steps = state
        obs, inner, rewards, dones, info = self.unwrapped.step_env(key, inner, action)
        steps += 1
        # JaxMARL has one `done`. An end at its `max_steps` is the time limit.
        out_of_time = dones["__all__"] & (steps >= getattr(self.unwrapped, "max_steps", jnp.inf))
        if self._pays_the_dead:
            dones = dict.fromkeys(dones, dones["__all__"])
        return (inner, steps), TimeStep(
            obs=self._observe(obs, inner),
            reward={agent: rewards[agent] for agent in self.agents},
            terminated={a: (dones[a] | dones["__all__"]) & ~out_of_time for a in self.agents},
            truncated=out_of_time,
            info=numbers(getattr(inner, "metrics", info)),
        )

    def _observe(self, obs: dict[str, Any], state: PyTree) -> dict[str, PyTree]:
        extras: dict[str, Any] = {}
        if "world_state" in obs:
            extras[CRITIC_KEY] = dict.fromkeys(self.agents, obs["world_state"])
        env = self.unwrapped
        if isinstance(self.action_space[self.agents[0]], gym_spaces.Discrete):
            with contextlib.suppress(NotImplementedError):
                legal = getattr(env, "get_legal_moves", env.get_avail_actions)
                extras[MASK_KEY] = jax.tree.map(lambda flags: flags != 0, legal(state))
        if not extras:
            return {agent: obs[agent] for agent in self.agents}
        return {a: {"obs": obs[a]} | {k: v[a] for k, v in extras.items()} for a in self.agents}

    def _space(self, example: PyTree) -> gym_spaces.Space:
        """JaxMARL's declared shapes and bounds are often wrong, so go by what it emits."""
        space: Any = unbounded_like(example)
        if isinstance(example, dict) and MASK_KEY in example:
            space[MASK_KEY] = gym_spaces.MultiBinary(example[MASK_KEY].shape)
        return space


def adapt(env: Any) -> JaxMarlEnv:
    return JaxMarlEnv(env)


def make(name: str, /, **options: Any) -> JaxMarlEnv:
    if name not in jaxmarl.registered_envs:
        raise unknown_name("JaxMARL environment", name, jaxmarl.registered_envs)
    try:
        env = jaxmarl.make(name, **options)
    except (TypeError, ValueError, ImportError) as error:
        raise UsageError(f"Can't build jaxmarl/{name}: {error}") from error
    return JaxMarlEnv(env)
