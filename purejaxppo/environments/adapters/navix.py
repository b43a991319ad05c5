"""Navix environments, through its `ToGymnax`, whose `done` hides the time limit."""

from typing import Any

import jax
import navix
import numpy as np
from navix.environments.wrappers import ToGymnax

from purejaxppo.config import PyTree, UsageError, unknown_name
from purejaxppo.environments.adapters.gymnax import GymnaxEnv
from purejaxppo.environments.env import TimeStep

_OBSERVATIONS = [
    "symbolic",
    "symbolic_first_person",
    "categorical",
    "categorical_first_person",
    "rgb",
    "rgb_first_person",
]


class NavixEnv(GymnaxEnv):
    """A Navix environment, which has been given gymnax's interface by `ToGymnax`."""

    render_fps = 5

    def step(
        self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        # Navix resets on the step after an ending, which is never taken.
        obs, state, reward, done, _ = self.unwrapped.step(key, state, action, params)
        terminated = state.timestep.step_type == navix.StepType.TERMINATION
        return state, TimeStep(obs, reward, terminated, done & ~terminated)

    def render(self, state: PyTree, params: PyTree) -> np.ndarray:
        return np.asarray(_draw(state.timestep.state))


_draw = jax.jit(navix.observations.rgb)


def adapt(env: Any, params: PyTree = None) -> NavixEnv:
    """An adapter for a Navix environment that the user has built."""
    return NavixEnv(env if isinstance(env, ToGymnax) else ToGymnax(env), params)


def make(name: str, /, **options: Any) -> NavixEnv:
    """The environment `navix/NAME`. The option `observation_fn` may be a function's name."""
    if name not in navix.registry():
        raise unknown_name("Navix environment", name, navix.registry())
    view = options.get("observation_fn")
    if isinstance(view, str):
        if view not in _OBSERVATIONS:
            raise unknown_name("observation_fn", view, _OBSERVATIONS)
        options["observation_fn"] = getattr(navix.observations, view)
    try:
        env = navix.make(name, **options)
    except (TypeError, ValueError) as error:
        raise UsageError(f"Can't build navix/{name}: {error}") from error
    return adapt(env)
