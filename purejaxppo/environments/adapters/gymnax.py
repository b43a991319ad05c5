"""gymnax environments, and third-party ones written for either of its `step` signatures."""

import dataclasses
import inspect
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree, UsageError, unknown_name
from purejaxppo.config.settings import invalid
from purejaxppo.environments import timing
from purejaxppo.environments.adapter import Adapter
from purejaxppo.environments.adapters.deferred import deferring
from purejaxppo.environments.adapters.foreign_spaces import as_gymnasium_space
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.foreign_info import numeric_entries
from purejaxppo.environments.params import is_numeric
from purejaxppo.environments.spaces import Flags, as_tree, zeros

# gymnax imports seaborn only to draw Pong, at a cost of seconds and about 100 MB.
with deferring("seaborn"):
    import gymnax
    from gymnax.environments.classic_control import acrobot, cartpole, pendulum
    from gymnax.environments.environment import Environment, EnvParams
    from gymnax.environments.misc import reacher, swimmer

_LIMIT = "max_steps_in_episode"
# The parameter that holds the seconds of one step, for each of gymnax's classes that has one.
_PERIODS = {
    acrobot.Acrobot: "dt",
    cartpole.CartPole: "tau",
    pendulum.Pendulum: "dt",
    reacher.Reacher: "dt",
    swimmer.Swimmer: "dt",
}


class GymnaxEnv(Adapter):
    """A gymnax environment. `params` replace its default parameters."""

    def __init__(self, env: Any, params: PyTree = None) -> None:
        self.unwrapped = env
        self.default_params = env.default_params if params is None else params
        obs, _ = jax.eval_shape(lambda: env.reset(jax.random.key(0), self.default_params))
        self.observation_space = as_gymnasium_space(env.observation_space(self.default_params), obs)
        self.action_space = self.action_space_for(self.default_params)
        limit = self.max_steps_for(self.default_params)
        self.max_steps = None if limit is None else int(limit)
        # gymnax's own `step` calls `step_env` and also computes a reset, which we don't need.
        # Calling `step_env` directly is safe only if the class hasn't overridden `step`.
        self._has_stock_step = getattr(type(env), "step", None) is Environment.step
        self._is_built_in = type(env).__module__.startswith("gymnax.environments.")
        if type(env).__module__.startswith("gymnax.environments.minatar."):
            self.observation_space = Flags(0.0, 1.0, self.observation_space.shape)
        if self.max_steps == 1 and not self._is_built_in:
            self._refuse_an_inherited_limit()

    def _refuse_an_inherited_limit(self) -> None:
        """Raise an error if the time limit is 1 only because the parameters didn't set their own.

        gymnax's base parameters have a time limit of 1, which is right only for a bandit.
        """
        env = self.unwrapped
        params = self.default_params
        if _class_that_declares_limit(params) is not EnvParams:
            return
        key = jax.random.key(0)
        action = zeros(as_tree(self.action_space, "action_space"))
        step = env.step_env if self._has_stock_step else env.step

        @jax.jit
        def ends_after_one_step() -> jax.Array:
            _, state = env.reset(key, params)
            _, _, _, done, *_ = step(key, state, action, params)
            return done

        if not ends_after_one_step():
            raise UsageError(
                f"{type(params).__name__} inherits {_LIMIT} = 1 from gymnax, so every episode of "
                f"{type(env).__name__} would be cut after one step. Give the real limit, as in "
                f"(env, env.default_params.replace({_LIMIT}=1000)), or declare it in the class."
            )

    def max_steps_for(self, params: PyTree) -> Any:
        """The time limit in `params`, or None if they have none. It may differ between members."""
        return getattr(params, _LIMIT, None)

    def action_space_for(self, params: PyTree) -> Any:
        return as_gymnasium_space(self.unwrapped.action_space(params))

    def seconds_per_step(self, params: PyTree) -> float | None:
        """The simulated time of one step, or None if it isn't known."""
        env = self.unwrapped
        # Each of gymnax's own wrappers steps its environment once.
        while timing.is_from(env, "gymnax.wrappers.purerl") and not timing.declares_period(env):
            env = vars(env)["_env"]
        if type(env) in _PERIODS and not timing.declares_period(env):
            return getattr(params, _PERIODS[type(env)])
        return timing.seconds_per_step(env, params)

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        obs, state = self.unwrapped.reset(key, params)
        return state, obs

    def step(
        self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        """Take one step, and tell the task's end (terminated) from the time limit (truncated)."""
        env = self.unwrapped
        if isinstance(env, Environment) and env.supports_transition_gradients:
            env = env.with_transition_gradients()  # or `learner.simulator`'s gradients would be 0
        if type(params) is cartpole.EnvParams:
            params = _derive_cartpole_params(params)
        step = env.step_env if self._has_stock_step else env.step
        # The older signature ends with (done, info), and the newer with
        # (terminated, truncated, info).
        obs, next_state, reward, done, *rest = step(key, state, action, params)
        is_newer_signature = len(rest) == 2
        truncated = rest[0] if is_newer_signature else False
        raw_info = rest[-1]
        reward = jnp.squeeze(reward)
        info = numeric_entries(raw_info)
        if is_newer_signature and "final_observation" in raw_info:
            final_obs = raw_info["final_observation"]
            return next_state, TimeStep(final_obs, reward, done, truncated, info)
        if not self._is_built_in and self.max_steps is not None:
            # Older code folds the time limit into `done` and resets on it. The same step
            # without a limit tells the two ends apart, and shows the final observation.
            unlimited = dataclasses.replace(params, **{_LIMIT: jnp.iinfo(jnp.int32).max})
            final_obs, _, _, ends_anyway, *_ = step(key, state, action, unlimited)
            terminated = jnp.logical_and(done, ends_anyway)
            truncated = jnp.logical_or(truncated, jnp.logical_and(done, ~terminated))
            done = terminated
            if not self._has_stock_step:
                obs = jax.tree.map(lambda a, b: jnp.where(truncated, a, b), final_obs, obs)
        if self._has_stock_step and type(env).is_truncated is not Environment.is_truncated:
            truncated = jnp.logical_or(truncated, env.is_truncated(next_state, params))
        return next_state, TimeStep(obs, reward, done, truncated, info)


def _class_that_declares_limit(params: Any) -> type | None:
    """The class of `params`, or its nearest base, that has the field `max_steps_in_episode`."""
    for base in type(params).__mro__:
        if _LIMIT in inspect.get_annotations(base):
            return base
    return None


def _derive_cartpole_params(params: Any) -> Any:
    """Compute CartPole's two derived parameters again, unless the user has set them.

    gymnax stores them as plain fields, so a new mass or length alone would have no effect.
    """
    stock = cartpole.EnvParams()
    derived = {
        "total_mass": params.masscart + params.masspole,
        "polemass_length": params.masspole * params.length,
    }
    for name, value in derived.items():
        current = getattr(params, name)
        derived[name] = jnp.where(current == getattr(stock, name), value, current)
    return params.replace(**derived)


def adapt(env: Any, params: PyTree = None) -> GymnaxEnv:
    """An adapter for a gymnax environment that the user has built."""
    return GymnaxEnv(env, params)


def make(name: str, /, **options: Any) -> GymnaxEnv:
    """The environment `NAME`. Each option goes to its constructor, or else to its parameters."""
    if name not in gymnax.registered_envs:
        raise unknown_name("environment", name, gymnax.registered_envs)
    try:
        env, params = gymnax.make(name)
    except OSError as error:
        raise UsageError(f"{name} couldn't load its data: {error}") from error

    arguments = inspect.signature(type(env)).parameters
    param_names = [field.name for field in dataclasses.fields(params)]
    for_constructor = {}
    for_params = {}
    for option, value in options.items():
        if option in arguments:
            for_constructor[option] = value
        elif option in param_names:
            for_params[option] = value
        else:
            raise unknown_name(f"option of {name}:", option, [*arguments, *param_names])

    if for_constructor:
        env, params = gymnax.make(name, **for_constructor)
    for option, value in for_params.items():
        if not is_numeric(value) and not isinstance(getattr(params, option), str):
            raise invalid(f"env_options.{option}", value, "a number")
    return GymnaxEnv(env, dataclasses.replace(params, **for_params))
