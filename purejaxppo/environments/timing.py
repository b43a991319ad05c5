"""An environment's period: how many seconds of simulated time one step takes.

A wrapper may repeat each action, and that can't be seen from outside. So we give a period only if
the environment declares it, or if we know both its class and all the wrappers around it.
"""

import inspect
import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.envs import classic_control

from purejaxppo.config import PyTree, UsageError

_NAME = "seconds_per_step"
# A Gymnasium wrapper that has the `step` of one of these steps its environment exactly once.
_STEP_ONCE = (
    gymnasium.Wrapper,
    gymnasium.ActionWrapper,
    gymnasium.ObservationWrapper,
    gymnasium.RewardWrapper,
    wrappers.FrameStackObservation,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.TimeAwareObservation,
    wrappers.TimeLimit,
)
# The packages whose own environments advance by their attribute `dt` in each step.
_ADVANCE_BY_DT = (
    "gymnasium.envs.classic_control.acrobot",
    "gymnasium.envs.classic_control.pendulum",
    "gymnasium.envs.mujoco",
    "jaxmarl.environments.jaxnav",
    "jaxmarl.environments.mpe",
)


def seconds_per_step(env: Any, params: PyTree) -> float | None:
    """The period that an `Env` or an adapter declares for these parameters, or None."""
    if not declares_period(env):
        return None
    declared = getattr(env, _NAME)
    if callable(declared):
        declared = declared(params)
    if declared is None:
        return None
    seconds = np.asarray(declared)
    if seconds.shape != () or seconds.dtype.kind not in "iuf" or not 0 < seconds < math.inf:
        raise UsageError(
            f"{type(env).__name__}.{_NAME} must be a positive number or None, or a method that "
            f"takes params and returns one. It gave {declared!r}."
        )
    # Rounding to 6 digits undoes the error of float32, in which 0.05 is 0.05000000075.
    return float(f"{float(seconds):.6g}")


def declares_period(env: Any) -> bool:
    """Whether `env` itself has `seconds_per_step`.

    A wrapper's `__getattr__` may forward the inner environment's, which doesn't count.
    """
    missing = object()
    return inspect.getattr_static(env, _NAME, missing) is not missing


def is_from(env: Any, *packages: str) -> bool:
    """Whether `env`'s own class, and not just a base class, is defined in one of these packages."""
    module = type(env).__module__
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def library_seconds(env: Any, params: PyTree) -> float | None:
    """The period of another library's object: what it declares, or what is known of its class."""
    if declares_period(env):
        return seconds_per_step(env, params)
    if isinstance(env, gymnasium.Wrapper):
        steps_once = any(type(env).step is known.step for known in _STEP_ONCE)
        return library_seconds(env.env, params) if steps_once else None
    if type(env) is gymnasium.vector.SyncVectorEnv:
        periods = {library_seconds(copy, params) for copy in env.envs}
        return periods.pop() if len(periods) == 1 else None
    if type(env) is classic_control.CartPoleEnv:
        return env.tau
    if is_from(env, "purejaxppo.environments.adapters.pettingzoo"):
        return library_seconds(env.parallel, params)
    if is_from(env, *_ADVANCE_BY_DT):
        return getattr(env, "dt", None)
    return None
