"""Members that can share one compiled program, with the inputs that tell them apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from purejaxppo import settings, spaces
from purejaxppo.adapters import adapt, make
from purejaxppo.algorithm.objectives import BUILT_IN
from purejaxppo.algorithm.ppo import PPO
from purejaxppo.algorithm.teams import Team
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
        env_key = _key(member.env), _key(member.env_options)
        if env_key not in envs:
            envs[env_key] = _build_env(member.env, member.env_options)
        key = env_key, _key(vars(member.config)), jax.tree.structure(member.hyper)
        if key not in groups:
            groups[key] = Group(PPO(envs[env_key], member.config))
        group = groups[key]
        for path, value in jax.tree.leaves_with_path(member.hyper):
            if np.ndim(value):
                name = jax.tree_util.keystr(path, simple=True, separator=".")
                raise settings.invalid(name, value, "one number, or a sweep for several")
        env_params = _changed(group.ppo._envs.default_params, member.env_params)
        if member.env_params:
            _check_action_space(group.ppo.env, env_params, member)
        group.members.append(member)
        group.inputs.append((np.uint32(member.seed), member.hyper, env_params))
    for name in members[0].swept:
        if not any(_has_effect(name, group) for group in groups.values()):
            raise UsageError(
                f"A sweep over {name} would change nothing: with these settings no policy uses it, "
                "or each has its own value in policies."
            )
    return list(groups.values())


def _key(value: Any) -> Any:
    """Something to look `value` up by. Arrays, and modules that hold lists, go by identity."""
    if isinstance(value, Mapping):
        return frozenset((name, _key(entry)) for name, entry in value.items())
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value


def _check_action_space(env: Any, params: PyTree, member: Member) -> None:
    if hasattr(env, "_action_space_with") and env._action_space_with(params) != env.action_space:
        raise UsageError(
            f"env_params {dict(member.env_params)} would change the action space, which is fixed "
            "when the environment is built. Use env_options instead."
        )


def _has_effect(name: str, group: Group) -> bool:
    """Whether some policy of the group reads the setting with this dotted name."""
    teams, own = list(group.ppo._teams.values()), group.members[0]
    if name.startswith("policies.") and name.count(".") > 1:
        _, policy, name = name.split(".", 2)
        return _reads(group.ppo._teams[policy], name)
    return any(
        _reads(team, name)
        for team in teams
        if name
        not in {**own.config.policies.get(team.name, {}), **own.hyper.policies.get(team.name, {})}
    )


def _reads(team: Team, name: str) -> bool:
    config, own_objective = team.config, team.objective not in BUILT_IN.values()
    has_dense_layers = config.network is None or team.model.spaces.private is not None
    conditions = {
        "kl_rule": team.adapts_kl,
        "kl_coef": team.adapts_kl or own_objective,
        "kl_target": team.adapts_kl or own_objective or config.kl_stop or config.kl_lr,
        "reward_clip": config.normalize_reward,
        "memory_size": config.memory,
        "initial_std": team.model.actions.num_stds,
        "hidden": has_dense_layers,
        "activation": has_dense_layers,
    }
    return bool(conditions.get(name, True))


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
