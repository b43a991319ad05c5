"""Jumanji environments. One policy gives the whole action, also where it moves several agents."""

import builtins
import copy
import io
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from PIL import Image

from purejaxppo.config import PyTree, UsageError, settings, unknown_name
from purejaxppo.environments.adapter import Adapter
from purejaxppo.environments.adapters.copies import NO_LIMIT, copy_with, without_wrappers
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.foreign_info import numeric_entries
from purejaxppo.environments.spaces import MASK_KEY

# In a notebook, the import would switch matplotlib to a back end that is seldom installed.
_in_ipython = vars(builtins).pop("__IPYTHON__", None)
try:
    import jumanji
    from jumanji import specs, viewer, wrappers
finally:
    if _in_ipython:
        vars(builtins)["__IPYTHON__"] = _in_ipython

# The trainer batches and resets environments itself.
_DROPPED_WRAPPERS = wrappers.VmapWrapper, wrappers.AutoResetWrapper, wrappers.VmapAutoResetWrapper


class JumanjiEnv(Adapter):
    """A Jumanji environment. Its observation is a Dict, and its reward is the sum over agents."""

    render_fps = 5

    def __init__(self, env: Any) -> None:
        self.unwrapped = env
        self.max_steps = getattr(env, "time_limit", None)
        self.observation_space = _space(env.observation_spec)
        self.action_space = _space(env.action_spec)
        self._joint_shape = None  # the choices of each element, if one Discrete stands for them all
        if isinstance(env.action_spec, specs.MultiDiscreteArray):
            self.action_space = spaces.MultiDiscrete(np.asarray(env.action_spec.num_values))
        if MASK_KEY in getattr(self.observation_space, "spaces", ()):
            shape = self.observation_space[MASK_KEY].shape
            self.observation_space[MASK_KEY] = spaces.MultiBinary(math.prod(shape))
            if len(shape) > 1 and shape == tuple(getattr(self.action_space, "nvec", ())):
                # The mask has a flag for each combination of the action's elements. A policy
                # that chose each element by itself couldn't obey it.
                self.action_space = spaces.Discrete(math.prod(shape))
                self._joint_shape = shape
            elif len(shape) == 2:  # a row for each agent
                self.action_space = spaces.MultiDiscrete([shape[1]] * shape[0])

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        # The library keeps the key in its state, so it gets the key as plain numbers.
        state, result = self.unwrapped.reset(jax.random.key_data(key))
        return state, _observe(self.observation_space, result.observation)

    def step(
        self, key: jax.Array, state: PyTree, action: jax.Array, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        env = self.unwrapped
        if self._joint_shape:
            action = jnp.stack(jnp.unravel_index(action, self._joint_shape))
        action = jnp.asarray(action, env.action_spec.dtype)
        after, result = env.step(state, action)
        # Most report their time limit as a termination. Without the limit, only real ends remain.
        unlimited = result
        if self.max_steps is not None:
            _, unlimited = copy_with(env, "_env", time_limit=NO_LIMIT).step(state, action)
        terminated = unlimited.last() & jnp.all(unlimited.discount == 0)
        obs = _observe(self.observation_space, result.observation)
        info = numeric_entries(result.extras)
        truncated = result.last() & ~terminated
        return after, TimeStep(obs, jnp.sum(result.reward), terminated, truncated, info)

    def render(self, state: PyTree, params: PyTree) -> Image.Image:
        """A picture of the state. A copy of Jumanji's viewer saves it, so no window opens."""
        env = self.unwrapped.unwrapped
        attributes = vars(env)
        names = [
            name for name in attributes if isinstance(attributes[name], viewer.MatplotlibViewer)
        ]
        if not names:
            raise UsageError(f"{type(env).__name__} can't be drawn: it has no matplotlib viewer.")
        picture = io.BytesIO()
        saving_viewer: Any = copy.copy(attributes[names[0]])
        saving_viewer._get_fig_ax = partial(saving_viewer._get_fig_ax, show=False)
        saving_viewer._display = lambda figure: figure.savefig(picture, dpi=48, format="png")
        copy_with(env, **{names[0]: saving_viewer}).render(jax.tree.map(jnp.asarray, state))
        saving_viewer.close()
        return Image.open(picture)


def _space(spec: Any, name: str = "") -> Any:
    """The Gymnasium space for one of Jumanji's specs. `name` is its key in the observation."""
    if not isinstance(spec, specs.Array):
        return spaces.Dict({key: _space(part, key) for key, part in spec._specs.items()})
    if isinstance(spec, specs.DiscreteArray) and name != "step_count":  # a count isn't a category
        return spaces.Discrete(int(spec.num_values))
    if not isinstance(spec, specs.BoundedArray):
        return spaces.Box(-np.inf, np.inf, spec.shape, np.float32)
    low = np.broadcast_to(np.asarray(spec.minimum), spec.shape)
    high = np.broadcast_to(np.asarray(spec.maximum), spec.shape)
    dtype: Any = {"b": np.int8, "f": np.float32}.get(np.dtype(spec.dtype).kind, np.int32)
    return spaces.Box(low.astype(dtype), high.astype(dtype), spec.shape, dtype)


def _observe(space: Any, obs: Any) -> PyTree:
    """Jumanji's observation object as nested dicts of arrays, in the shapes of `space`."""
    if isinstance(space, spaces.Dict):
        return {key: _observe(part, getattr(obs, key)) for key, part in space.items()}
    return jnp.reshape(obs, space.shape)


def adapt(env: Any) -> JumanjiEnv:
    """An adapter for a Jumanji environment that the user has built."""
    return JumanjiEnv(without_wrappers(env, _DROPPED_WRAPPERS, "_env"))


def make(name: str, /, **options: Any) -> JumanjiEnv:
    """The environment `jumanji/NAME`. `options` go to `jumanji.make`."""
    if name not in jumanji.registered_environments():
        raise unknown_name("Jumanji environment", name, sorted(jumanji.registered_environments()))
    settings.optional(settings.whole(1))("time_limit", options.get("time_limit"))
    try:
        env = jumanji.make(name, **options)
    except (TypeError, ValueError, OSError) as error:  # Sokoban downloads its levels
        raise UsageError(f"Can't build jumanji/{name}: {error}") from error
    return JumanjiEnv(env)
