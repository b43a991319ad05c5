"""brax environments.

They are stepped without brax's auto-reset, which begins every episode at the same state and loses
an episode's final observation.
"""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import jax

from purejaxppo.config import PyTree, UsageError, settings, unknown_name
from purejaxppo.environments import timing
from purejaxppo.environments.adapters import mujoco_model
from purejaxppo.environments.adapters.copies import without_wrappers
from purejaxppo.environments.adapters.physics import PhysicsEnv
from purejaxppo.environments.env import TimeStep

# MJX prints notices on import, and standard output may be carrying JSON.
with contextlib.redirect_stdout(sys.stderr):
    from brax import envs
    from brax.envs.wrappers import training

_BACKENDS = ("positional", "spring", "generalized", "mjx")
_EPISODE_STEPS = 1000


class BraxEnv(PhysicsEnv):
    """A brax task, on any of its back ends."""

    model_attribute = "sys"

    def __init__(self, env: Any, max_steps: int | None) -> None:
        model = getattr(env.unwrapped, "sys", None)
        self._rescales_masses = model is not None and env.backend in ("positional", "spring")
        factors = None
        if model is not None:
            factors = mujoco_model.default_factors(
                model.mj_model, honours_condim=env.backend == "mjx"
            )
        if self._rescales_masses:
            model = _with_effective_masses(model)
        super().__init__(env, max_steps, model, factors)

    def scaled(self, model: Any, factors: Mapping[str, Any]) -> Any:
        """`model` with its masses, friction and motor gains multiplied by `factors`.

        It scales the arrays of MJX (MuJoCo in JAX), and also the copies of them that brax's other
        physics back ends read.
        """
        mass = factors["mass"]
        gain = factors["gain"]
        link = model.link
        dof = model.dof
        actuator = model.actuator
        return mujoco_model.scaled(model, model.mj_model, factors).tree_replace(
            {
                "link.inertia.mass": link.inertia.mass * mass,
                "link.inertia.i": link.inertia.i * mass,
                "link.invweight": link.invweight / mass,
                "dof.armature": dof.armature * mass,
                "dof.invweight": dof.invweight / mass,
                "actuator.gain": actuator.gain * gain,
                "actuator.bias_q": actuator.bias_q * gain,
                "actuator.bias_qd": actuator.bias_qd * gain,
            }
        )

    def built_in_task_seconds(self, env: Any) -> float | None:
        is_built_in = env is env.unwrapped and timing.is_from(env, "brax.envs")
        return float(env.dt) if is_built_in and self.model is not None else None

    def step(
        self, key: jax.Array, state: PyTree, action: jax.Array, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        if self._rescales_masses and params is not None:
            # The state has the masses of the episode's start, which a schedule may have changed.
            mass = self.env_for(params).sys.link.inertia.mass
            state = state.tree_replace({"pipeline_state.mass": mass})
        return super().step(key, state, action, params)


def _with_effective_masses(system: Any) -> Any:
    """A model with the same dynamics, in which a factor on the masses has its full effect.

    The positional and spring back ends raise each mass to a power, often 0, which would undo the
    factor. This applies that power beforehand, and sets it to 1.
    """
    inertia = system.link.inertia
    with jax.ensure_compile_time_eval():
        changes = {
            "link.inertia.mass": inertia.mass ** (1 - system.spring_mass_scale),
            "link.inertia.i": inertia.i ** (1 - system.spring_inertia_scale),
        }
    return system.tree_replace(changes | {"spring_mass_scale": 0.0, "spring_inertia_scale": 0.0})


def without_batching_wrappers(env: Any, resetting: type, randomizing: type) -> Any:
    """`env` without the wrappers that batch or reset it, since the trainer does that.

    Args:
        env: An environment of brax or of Playground.
        resetting: The library's auto-reset wrapper.
        randomizing: The library's wrapper for domain randomisation, which is refused.
    """
    layer = env
    while layer is not env.unwrapped:
        if isinstance(layer, randomizing):
            raise UsageError(
                f"{type(layer).__name__} fixes the number of environments. Leave it out, and "
                "give its function as the setting randomize."
            )
        layer = layer.env
    return without_wrappers(env, (training.VmapWrapper, training.EvalWrapper, resetting))


def adapt(env: Any) -> PhysicsEnv:
    """An adapter for a brax environment that the user has built."""
    if hasattr(env.unwrapped, "mjx_model"):  # Playground also uses brax's wrappers
        return import_module("purejaxppo.environments.adapters.playground").adapt(env)
    env = without_batching_wrappers(
        env, training.AutoResetWrapper, training.DomainRandomizationVmapWrapper
    )
    return BraxEnv(env, None if hasattr(env, "episode_length") else _EPISODE_STEPS)


def make(
    name: str, /, *, backend: str = "positional", max_steps: int = _EPISODE_STEPS, **options: Any
) -> BraxEnv:
    """The task `brax/NAME`. `options` go to its constructor."""
    registry = envs._envs  # brax has no public list
    if name not in registry:
        raise unknown_name("brax environment", name, registry)
    if name == "swimmer":
        raise UsageError("brax's swimmer doesn't run on this JAX. Try playground/SwimmerSwimmer6.")
    settings.choice(_BACKENDS)("backend", backend)
    known = {*inspect.signature(registry[name]).parameters, "n_frames", "debug", "max_steps"}
    for option in options:
        if option not in known:
            raise unknown_name(f"option of brax/{name}:", option, sorted(known - {"kwargs"}))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Brax System, piplines and environments are not")
        env = envs.get_environment(name, backend=backend, **options)
    return BraxEnv(env, max_steps)
