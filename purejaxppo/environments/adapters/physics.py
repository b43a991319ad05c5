"""What brax and MuJoCo Playground share: a model, and a state with `obs`, `reward` and `done`.

The model describes the simulated bodies, joints and motors. The environment's parameters are
factors that multiply parts of it, such as all the masses.
"""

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

# Under this key, `params` has the leaves of the model that a randomiser changed, by their index.
_DRAWN = "drawn"
_BRAX_WRAPPERS = "brax.envs.wrappers.training"


class PhysicsEnv(Adapter):
    """An environment whose parameters are factors on its model, such as `mass`.

    Where `params` is None, the model is used as it is, and stays a constant of the program.

    Args:
        env: The library's environment.
        max_steps: The time limit, or None if a wrapper of `env` has one.
        model: Its physics model, or None if it has none.
        factors: The default parameters.
    """

    model_attribute: str  # where the library's environments keep their model

    def __init__(
        self, env: Any, max_steps: int | None, model: Any, factors: dict[str, float] | None
    ) -> None:
        self.unwrapped = env
        self.model = model
        self.default_params = factors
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
        """`model` with `factors` applied."""
        raise NotImplementedError

    def built_in_task_seconds(self, env: Any) -> float | None:
        """The seconds of one step, if `env` is one of the library's own tasks, with no wrapper."""
        raise NotImplementedError

    def seconds_per_step(self, params: PyTree) -> float | None:
        env = self.unwrapped
        repeats = 1
        # Of brax's own wrappers, only `EpisodeWrapper` steps more than once.
        while timing.is_from(env, _BRAX_WRAPPERS) and not timing.declares_period(env):
            repeats *= vars(env).get("action_repeat", 1)
            env = env.env
        if timing.declares_period(env):
            seconds = timing.seconds_per_step(env, params)
        else:
            seconds = self.built_in_task_seconds(env)
        return None if seconds is None else repeats * seconds

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        # Some environments keep the key in their state, and expect it as raw numbers.
        state = self._reset(jax.random.key_data(key), params)
        return state, observe(state)

    def step(
        self, key: jax.Array, state: PyTree, action: jax.Array, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        state, info = step_with_info(
            self.env_for(params), state, lambda env, state: env.step(state, action)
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
        model = jax.tree.unflatten(structure, [drawn.get(i, leaf) for i, leaf in enumerate(leaves)])
        return copy_with(self.unwrapped, **{self.model_attribute: self.scaled(model, params)})

    def randomizer(self, function: Callable[..., Any]) -> Callable[[jax.Array, PyTree], PyTree]:
        """Convert the user's `randomize` function to the form `f(key, params) -> params`.

        It may have that form already, or the form of brax and Playground: `f(model, rngs) ->
        (models, in_axes)`.
        """
        if self.model is None:
            return function
        arguments = list(inspect.signature(function).parameters)

        def draw(key: jax.Array, params: PyTree) -> PyTree:
            rngs = jax.random.key_data(key)[None]  # a batch of one key
            if "rng" in arguments:
                models, in_axes = function(self.model, rng=rngs)
            else:
                models, in_axes = function(self.model, rngs)
            return {**params, _DRAWN: _changed_leaves(self.model, models, in_axes)}

        # Both forms take two arguments, so only a call tells them apart.
        try:
            jax.eval_shape(lambda: draw(jax.random.key(0), self.default_params))
        except Exception as error:
            if arguments and arguments[0].endswith(("model", "sys", "system")):
                raise UsageError(
                    f"randomize = {getattr(function, '__name__', function)} must take the model "
                    f"and a batch of keys, and return the batched model and its in_axes: {error!r}"
                ) from error
            return function
        return draw


def _changed_leaves(model: Any, batch_of_one: Any, in_axes: Any) -> dict[int, Any]:
    """The leaves in which a batch of one model differs from `model`, by index and unbatched."""
    structure: Any = jax.tree.structure(model)
    new_leaves = structure.flatten_up_to(batch_of_one)
    axes = structure.flatten_up_to(in_axes)
    changed = {}
    for i, old in enumerate(jax.tree.leaves(model)):
        new = new_leaves[i]
        if new is not old:
            changed[i] = new if axes[i] is None else new.squeeze(axes[i])
    return changed


def observe(state: Any) -> PyTree:
    """The state's observation. What Playground calls `privileged_state` goes to the critic."""
    if not isinstance(state.obs, dict):
        return state.obs
    obs = {}
    for name, value in state.obs.items():
        obs[CRITIC_KEY if name == "privileged_state" else name] = value
    return obs
