"""Copies of an environment that was given as an instance, and not as a way to build one."""

import copy
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

import gymnasium
from gymnasium.utils import EzPickle
from gymnasium.utils.env_checker import data_equivalence

_STEPS_COMPARED = 200


def copier(env: gymnasium.Env) -> Callable[[], gymnasium.Env] | None:
    """A function that gives faithful copies, if there is one."""
    # What holds a socket, a lock or a C++ object fails in a way of its own.
    with suppress(Exception):
        _by_attributes(env)
        return partial(_by_attributes, env)
    with suppress(Exception), closing(copy.deepcopy(env)) as rebuilt:
        if data_equivalence(_play(env), _play(rebuilt), exact=True):
            return partial(copy.deepcopy, env)
    return None


def _by_attributes(env: gymnasium.Env) -> gymnasium.Env:
    """`EzPickle` would call the constructor again, and so lose every edit made since."""
    core, copied = env.unwrapped, dict[int, Any]()
    if isinstance(core, EzPickle):
        copied[id(core)] = twin = object.__new__(type(core))
        vars(twin).update(copy.deepcopy(vars(core), copied))
    return copy.deepcopy(env, copied)


def _play(env: gymnasium.Env) -> list[Any]:
    env.action_space.seed(0)
    seen: list[Any] = [env.reset(seed=0)[0]]
    for _ in range(_STEPS_COMPARED):
        obs, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        seen.append((obs, reward))
        if terminated or truncated:
            break
    return seen
