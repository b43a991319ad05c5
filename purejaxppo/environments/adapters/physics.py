"""What brax and MuJoCo Playground share: a model, and a state with `obs`, `reward` and `done`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from gymnasium import spaces as gym_spaces

from purejaxppo.config import PyTree, UsageError, settings
from purejaxppo.environments import timing
from purejaxppo.environments.adapter import Adapter
from purejaxppo.environments.adapters.copies import copy_with
from purejaxppo.environments.adapters.foreign_spaces import unbounded_like
from purejaxppo.environments.adapters.repeats import step_with_info
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.spaces import CRITIC_KEY
from purejaxppo.environments.vector import strongly_typed
from purejaxppo.kernels.target import as_written

_DRAWN = "drawn"  # in `params`: the model's leaves that a randomiser changed, by their number


class PhysicsEnv(Adapter):
    """Its parameters are factors on the model. With None for them, the model stays a constant."""

    model_attribute: str  # where the library's environments keep their model

    def __init__(
        self, env: Any, max_steps: int | None, model: Any, factors: dict[str, float] | None
    ) -> None:
        self.unwrapped, self.model, self.default_params = env, model, factors
        self.max_steps = settings.optional(settings.whole(1))("max_steps", max_steps)
        # Under jit, the slow tracing of the physics happens once.
        self._reset = jax.jit(lambda rng, params: self.env_for(params).reset(rng))
        with as_written():
            self.state_types, obs = jax.eval_shape(
                lambda: PhysicsEnv.reset(self, jax.random.key(0), strongly_typed(factors))
            )
        self.observation_space = unbounded_like(obs)
        # Control costs are charged on the action as given, so it must be clipped to this.
        self.action_space = gym_spaces.Box(-1.0, 1.0, (env.action_size,), np.float32)

    def scaled(self, model: Any, factors: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def stock_seconds(self, env: Any) -> float | None:
        """The seconds of one step, if `env` is one of the library's own tasks, with no wrapper."""
        raise NotImplementedError

    def seconds_per_step(self, params: PyTree) -> float | None:
        env, repeats = self.unwrapped, 1
        # Of brax's own wrappers, only `EpisodeWrapper` steps more than once.
        while timing.is_from(env, "brax.envs.wrappers.training") and not timing.declares_period(
            env
        ):
            repeats *= vars(env).get("action_repeat", 1)
            env = env.env
        if timing.declares_period(env):
            seconds = timing.seconds_per_step(env, params)
        else:
            seconds = self.stock_seconds(env)
        return None if seconds is None else repeats * seconds

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        # Some environments keep the key in their state, and expect it as raw numbers.
        state = self._reset(jax.random.key_data(key), params)
        return state, observe(state)

    def step(
        self, key: jax.Array, state: PyTree, action: jax.Array, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        state, info = step_with_info(
            self.env_for(params), state, lambda env, x: env.step(x, action)
        )
        truncated = state.info.get("truncation", 0) > 0  # set by brax's EpisodeWrapper
        terminated = jax.numpy.where(truncated, False, state.done > 0)
        return state, TimeStep(observe(state), state.reward, terminated, truncated, info)

    def env_for(self, params: PyTree) -> Any:
        """A copy of the library's environment, with the model that `params` describes."""
        if params is None:
            return self.unwrapped
        leaves, structure = jax.tree.flatten(self.model)
        drawn = params.get(_DRAWN, {})
        model = jax.tree.unflatten(structure, [drawn.get(i, x) for i, x in enumerate(leaves)])
        return copy_with(self.unwrapped, **{self.model_attribute: self.scaled(model, params)})

    def randomizer(self, function: Callable[..., Any]) -> Callable[[jax.Array, PyTree], PyTree]:
        """Also takes these libraries' own form: `f(model, rngs) -> (models, in_axes)`."""
        if self.model is None:
            return function
        arguments = list(inspect.signature(function).parameters)

        def draw(key: jax.Array, params: PyTree) -> PyTree:
            rngs = jax.random.key_data(key)[None]
            by_name = "rng" in arguments
            models, axes = function(self.model, rng=rngs) if by_name else function(self.model, rngs)
            stock = jax.tree.leaves(self.model)
            structure: Any = jax.tree.structure(self.model)
            parts = zip(stock, *map(structure.flatten_up_to, (models, axes)), strict=True)
            drawn = {
                i: new if axis is None else new.squeeze(axis)
                for i, (old, new, axis) in enumerate(parts)
                if new is not old
            }
            return {**params, _DRAWN: drawn}

        try:
            jax.eval_shape(lambda: draw(jax.random.key(0), self.default_params))
        # Both forms take two arguments, so only a call tells them apart.
        except Exception as error:
            if arguments and arguments[0].endswith(("model", "sys", "system")):
                raise UsageError(
                    f"randomize = {getattr(function, '__name__', function)} must take the model "
                    f"and a batch of keys, and return the batched model and its in_axes: {error!r}"
                ) from error
            return function
        return draw


def observe(state: Any) -> PyTree:
    if not isinstance(state.obs, dict):
        return state.obs
    return {CRITIC_KEY if k == "privileged_state" else k: v for k, v in state.obs.items()}
