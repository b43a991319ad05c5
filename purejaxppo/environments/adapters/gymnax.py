"""gymnax environments, and third-party ones written for either of its `step` signatures."""

import dataclasses
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config import PyTree, UsageError, unknown_name
from purejaxppo.config.settings import invalid
from purejaxppo.environments import timing
from purejaxppo.environments.adapter import Adapter
from purejaxppo.environments.adapters.deferred import deferring
from purejaxppo.environments.adapters.foreign_spaces import convert
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.foreign_info import numbers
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
    def __init__(self, env: Any, params: PyTree = None) -> None:
        self.unwrapped = env
        self.default_params = env.default_params if params is None else params
        obs, _ = jax.eval_shape(lambda: env.reset(jax.random.key(0), self.default_params))
        self.observation_space = convert(env.observation_space(self.default_params), obs)
        self.action_space = self.action_space_for(self.default_params)
        limit = self.max_steps_for(self.default_params)
        self.max_steps = None if limit is None else int(limit)
        # Only where `step` is the stock one is it safe to go round it and its wasted reset.
        self._has_stock_step = getattr(type(env), "step", None) is Environment.step
        self._is_built_in = type(env).__module__.startswith("gymnax.environments.")
        if type(env).__module__.startswith("gymnax.environments.minatar."):
            self.observation_space = Flags(0.0, 1.0, self.observation_space.shape)
        if self.max_steps == 1 and not self._is_built_in:
            self._refuse_an_inherited_limit()

    def _refuse_an_inherited_limit(self) -> None:
        """gymnax's base parameters have a limit of 1, which only a bandit can mean."""
        params = self.default_params
        owners = (each for each in type(params).__mro__ if _LIMIT in inspect.get_annotations(each))
        if next(owners, None) is not EnvParams:
            return
        env, key = self.unwrapped, jax.random.key(0)
        action = zeros(as_tree(self.action_space, "action_space"))
        step = env.step_env if self._has_stock_step else env.step
        if not jax.jit(lambda: step(key, env.reset(key, params)[1], action, params)[3])():
            raise UsageError(
                f"{type(params).__name__} inherits {_LIMIT} = 1 from gymnax, so every episode of "
                f"{type(env).__name__} would be cut after one step. Give the real limit, as in "
                f"(env, env.default_params.replace({_LIMIT}=1000)), or declare it in the class."
            )

    def max_steps_for(self, params: PyTree) -> Any:
        """The limit is one of the parameters, so it may differ between members."""
        return getattr(params, _LIMIT, None)

    def action_space_for(self, params: PyTree) -> Any:
        return convert(self.unwrapped.action_space(params))

    def seconds_per_step(self, params: PyTree) -> float | None:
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
        env = self.unwrapped
        if isinstance(env, Environment) and env.supports_transition_gradients:
            env = env.with_transition_gradients()  # or `learner.simulator`'s gradients would be 0
        if type(params) is cartpole.EnvParams:
            params = _derive_cartpole_params(params)
        step = env.step_env if self._has_stock_step else env.step
        obs, next_state, reward, done, *rest = step(key, state, action, params)
        reward, info = jnp.squeeze(reward), numbers(rest[-1])
        if len(rest) == 2 and "final_observation" in rest[1]:
            return next_state, TimeStep(rest[1]["final_observation"], reward, done, rest[0], info)

        truncated = rest[0] if len(rest) == 2 else False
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


def _derive_cartpole_params(params: Any) -> Any:
    """gymnax stores two derived values, so a new mass alone would change nothing."""
    stock = cartpole.EnvParams()
    derived = {
        "total_mass": params.masscart + params.masspole,
        "polemass_length": params.masspole * params.length,
    }
    for name, value in derived.items():
        given = getattr(params, name)
        derived[name] = jnp.where(given == getattr(stock, name), value, given)
    return params.replace(**derived)


def adapt(env: Any, params: PyTree = None) -> GymnaxEnv:
    return GymnaxEnv(env, params)


def make(name: str, /, **options: Any) -> GymnaxEnv:
    """An option is an argument of the constructor, or else a field of the parameters."""
    if name not in gymnax.registered_envs:
        raise unknown_name("environment", name, gymnax.registered_envs)
    try:
        env, params = gymnax.make(name)
    except OSError as error:
        raise UsageError(f"{name} couldn't load its data: {error}") from error

    arguments = inspect.signature(type(env)).parameters
    param_names = [each.name for each in dataclasses.fields(params)]
    for option in options.keys() - arguments.keys() - set(param_names):
        raise unknown_name(f"option of {name}:", option, [*arguments, *param_names])
    if options.keys() & arguments.keys():
        env, params = gymnax.make(name, **{k: v for k, v in options.items() if k in arguments})
    changes = {k: v for k, v in options.items() if k not in arguments}
    for option, value in changes.items():
        if np.asarray(value).dtype.kind not in "biuf" and not isinstance(
            getattr(params, option), str
        ):
            raise invalid(f"env_options.{option}", value, "a number")
    return GymnaxEnv(env, dataclasses.replace(params, **changes))
