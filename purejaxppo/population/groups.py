"""Members that can share one compiled program, with the inputs that tell them apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from purejaxppo import settings, spaces
from purejaxppo.adapters import adapt, make
from purejaxppo.algorithm.ppo import PPO
from purejaxppo.env import PyTree
from purejaxppo.errors import UsageError, unknown_name
from purejaxppo.population.members import Member


@dataclass
class Group:
    ppo: PPO
    members: list[Member] = field(default_factory=list)
    inputs: list[PyTree] = field(default_factory=list)  # each member's seed, hyper and env_params


def form_groups(members: Sequence[Member]) -> list[Group]:
    """Build and check every trainer, so that no mistake waits for an earlier group to finish."""
    envs: dict[Any, Any] = {}
    groups: dict[Any, Group] = {}
    for member in members:
        env_key = member.env if isinstance(member.env, str) else id(member.env), member.env_options
        if env_key not in envs:
            envs[env_key] = _build_env(member.env, member.env_options)
        key = env_key, member.config, jax.tree.structure(member.hyper)
        if key not in groups:
            groups[key] = Group(PPO(envs[env_key], member.config))
        group = groups[key]
        for path, value in jax.tree.leaves_with_path(member.hyper):
            if np.ndim(value):
                name = jax.tree_util.keystr(path, simple=True, separator=".")
                raise settings.invalid(name, value, "one number, or a sweep for several")
        env_params = _changed(group.ppo._envs.default_params, member.env_params)
        group.members.append(member)
        group.inputs.append((np.uint32(member.seed), member.hyper, env_params))
    return list(groups.values())


def _build_env(env: Any, options: Mapping[str, Any]) -> Any:
    if isinstance(env, str):
        return make(env, **options)
    if options:
        raise UsageError("env_options can't change an environment that is already built.")
    return adapt(env)


def _changed(defaults: PyTree, changes: Mapping[str, Any]) -> PyTree:
    params = spaces.named_parts(defaults)
    for name, value in changes.items():
        if name not in params:
            raise unknown_name("parameter in env_params:", name, params)
        old, new = np.asarray(params[name]), np.asarray(value)
        if new.dtype.kind not in "biuf" or new.shape != old.shape or np.isnan(new).any():
            wanted = f"numbers of shape {old.shape}" if old.shape else "a number"
            raise settings.invalid(f"env_params.{name}", value, wanted)
        # A default written as a whole number, such as `gravity = 10`, may still become 9.8.
        keeps_type = old.dtype.kind == "f" or np.all(new % 1 == 0)
        params[name] = new.astype(old.dtype) if keeps_type else new
    return jax.tree.unflatten(jax.tree.structure(defaults), params.values())
