"""MuJoCo Playground environments.

They are stepped without Playground's auto-reset, which begins every episode at the same state and
loses an episode's final observation.

The physics runs on one of two back ends: MJX, which is MuJoCo in JAX, or MuJoCo Warp, for GPUs.
"""

import contextlib
import copy
import logging
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from purejaxppo.config import PyTree, UsageError, settings, unknown_name
from purejaxppo.environments import timing
from purejaxppo.environments.adapters import mujoco_model
from purejaxppo.environments.adapters.brax import without_batching_wrappers
from purejaxppo.environments.adapters.copies import copy_with
from purejaxppo.environments.adapters.physics import PhysicsEnv, observe
from purejaxppo.environments.env import TimeStep
from purejaxppo.kernels.batching import by_member_count
from purejaxppo.kernels.target import as_written

# MJX prints notices on import, and standard output may be carrying JSON.
with contextlib.redirect_stdout(sys.stderr):
    from brax.envs.wrappers.training import EpisodeWrapper
    from mujoco import mjx
    from mujoco.mjx.warp.types import DATA_NON_VMAP, DataWarp
    from mujoco_playground import registry, wrapper

# The sizes of Warp's buffers. These two are for all copies together, and `njmax` is for each.
_SHARED_SIZES = ("naconmax", "naccdmax")
_WARP_SIZES = (*_SHARED_SIZES, "njmax")
_ITERATION_WARNINGS = 0b11 << 9  # MuJoCo Warp's OverflowType.ITERATIONS and LS_ITERATIONS


class PlaygroundEnv(PhysicsEnv):
    """A Playground task on MJX's JAX back end."""

    model_attribute = "_mjx_model"

    def __init__(self, env: Any, max_steps: int | None) -> None:
        model = getattr(env.unwrapped, self.model_attribute, None)
        factors = None if model is None else mujoco_model.default_factors(env.mj_model)
        super().__init__(env, max_steps, model, factors)

    def scaled(self, model: Any, factors: Mapping[str, Any]) -> Any:
        return mujoco_model.scaled(model, self.unwrapped.mj_model, factors)

    def built_in_task_seconds(self, env: Any) -> float | None:
        is_built_in = env is env.unwrapped and timing.is_from(env, "mujoco_playground")
        # Its `dt` is what was asked for, which is rounded to whole substeps.
        return env.n_substeps * env.mj_model.opt.timestep if is_built_in else None


class WarpEnv(PlaygroundEnv):
    """A task on the MuJoCo Warp back end.

    Warp keeps one list of contacts for all copies, which can't be part of one copy's state. So the
    state is stored without it, and each step begins with an empty list, as it finds its contacts
    anew anyway. The task's `naconmax` is the list's length for one member. All members on a device
    share one list, so its length is multiplied by their number.
    """

    def __init__(self, env: Any, max_steps: int | None) -> None:
        sys.modules["warp"].config.log_level = logging.WARNING  # it lists kernels on stdout
        warnings = getattr(env.mjx_model.opt._impl, "warn_overflow", 0)
        if warnings:
            # Robots stop the solver early by design, and each copy would print that at each step.
            quiet = {"opt._impl.warn_overflow": warnings & ~_ITERATION_WARNINGS}
            env = copy_with(env, _mjx_model=env.mjx_model.tree_replace(quiet))
        super().__init__(env, max_steps)
        self._sizes = {name: getattr(self.state_types.data._impl, name) for name in _WARP_SIZES}

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        """Begin an episode, with room in Warp's list of contacts for all members on the device."""

        def for_members(members: int, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
            env = self.env_for(params)
            config = copy.deepcopy(self.unwrapped.unwrapped._config)
            sizes = {name: members * config[name] for name in _SHARED_SIZES if config.get(name)}
            config.update(sizes)
            # Some environments keep the key in their state, and expect it as raw numbers.
            state = copy_with(env, _config=config).reset(jax.random.key_data(key))
            return _without_contacts(state), observe(state)

        return _with_member_count(for_members)(key, _tied_to_key(params, key))

    def step(
        self, key: jax.Array, state: PyTree, action: jax.Array, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        """Give the state an empty list of contacts, take the step, and drop the list again."""

        def for_members(
            members: int, key: jax.Array, state: PyTree, action: jax.Array, params: PyTree
        ) -> Any:
            sizes = dict(self._sizes)
            for name in _SHARED_SIZES:
                sizes[name] *= members
            with jax.core.eval_context():
                new_data = mjx.make_data(self.unwrapped.mj_model, impl="warp", **sizes)
            # An array of zeros becomes an operation, and not a large constant of the program.
            blank = jax.tree.map(
                lambda x: x if x.any() else jnp.zeros_like(x), jax.device_get(new_data._impl)
            )
            state = _map_data(lambda stored_fields: blank.replace(**stored_fields), state)
            state, result = PlaygroundEnv.step(self, key, state, action, params)
            return _without_contacts(state), result

        return _with_member_count(for_members)(key, state, action, _tied_to_key(params, key))


def _with_member_count(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function(members, *args)` as `f(*args)`, counting the members from the `vmap`s."""
    return by_member_count(
        lambda members: as_written()(partial(function, members)), in_one_env=True
    )


def _without_contacts(state: PyTree) -> PyTree:
    """`state` with only those of Warp's fields that have a value for each copy, as a dict."""
    names = [field.name for field in DataWarp.fields() if field.name not in DATA_NON_VMAP]
    return _map_data(lambda inner: {name: getattr(inner, name) for name in names}, state)


def _map_data(change: Any, state: PyTree) -> PyTree:
    """Apply `change` to the back end's own fields in each `mjx.Data` within `state`."""

    def is_data(x: Any) -> bool:
        return isinstance(x, mjx.Data)

    return jax.tree.map(
        lambda x: x.replace(_impl=change(x._impl)) if is_data(x) else x, state, is_leaf=is_data
    )


def _tied_to_key(params: PyTree, key: jax.Array) -> PyTree:
    """`params`, made to depend on `key`, so that `vmap` gives each copy a model of its own.

    Given fewer models than copies, Warp assigns them in rotation. In a sweep, a member's copies
    would then get other members' models.
    """
    zero = 0 * jax.random.key_data(key)[0]
    return jax.tree.map(lambda x: x + zero.astype(jnp.result_type(x)), params)


def adapt(env: Any) -> PlaygroundEnv:
    """An adapter for a Playground environment that the user has built."""
    env = without_batching_wrappers(
        env, wrapper.BraxAutoResetWrapper, wrapper.BraxDomainRandomizationVmapWrapper
    )
    config = env.unwrapped._config  # Playground has no public view of it
    if config.get("vision"):
        raise UsageError(
            "Playground's cameras draw a fixed number of environments at once, and the trainer "
            "steps other numbers too. Set vision = false."
        )
    adapter_class = WarpEnv if env.mjx_model.impl == mjx.Impl.WARP else PlaygroundEnv
    if hasattr(env, "episode_length"):  # it has an EpisodeWrapper
        return adapter_class(env, None)
    repeat = config.get("action_repeat", 1)
    length = config.get("episode_length", 1000)
    if repeat > 1:
        return adapter_class(EpisodeWrapper(env, length, repeat), None)
    return adapter_class(env, length)


def make(name: str, /, *, impl: str = "jax", **options: Any) -> PlaygroundEnv:
    """The task `playground/NAME`. `options` override its configuration.

    `impl` is the back end: "jax", or "warp", which is slow anywhere but on CUDA.
    """
    if name not in registry.ALL_ENVS:
        raise unknown_name("Playground environment", name, registry.ALL_ENVS)
    known = registry.get_default_config(name)
    for option in options:
        if option.split(".")[0] not in known:
            raise unknown_name(f"option of playground/{name}:", option, known)
    # A nested dict would replace Playground's whole dict: one reward scale would drop the others.
    overrides = flatten_dict(options, sep=".")
    settings.choice(("jax", "warp"))("env_options.impl", impl)
    with contextlib.redirect_stdout(sys.stderr):
        try:
            env = registry.load(name, config_overrides={"impl": impl, **overrides})
        except (subprocess.CalledProcessError, FileNotFoundError) as error:
            raise UsageError(
                f"playground/{name} needs its robot's model, which Playground downloads once, "
                f"with git. That failed: {error}"
            ) from error
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"Can't build playground/{name}: {error}") from error
        return adapt(env)
