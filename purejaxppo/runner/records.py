"""What a run records of each group of members, and the check that nothing has changed since.

A record has the group's `members`, the `fingerprints` of its environments and of the user's code by
setting, its `networks` by policy, `is_joint` for several agents, and each member's
`seconds_per_step`.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from purejaxppo.config import UsageError, algorithms
from purejaxppo.environments.fingerprint import environment_fingerprint
from purejaxppo.environments.randomized import RandomizedVectorEnv
from purejaxppo.environments.timing import seconds_per_step
from purejaxppo.environments.vector import VectorEnv
from purejaxppo.experiment.groups import MemberGroup
from purejaxppo.fingerprints import Fingerprint, differences
from purejaxppo.fingerprints.functions import digest_of
from purejaxppo.fingerprints.objects import entry_of, without_changing_data
from purejaxppo.fingerprints.settings import (
    FOR_TRAINING,
    algorithm_fingerprint,
    holds_code,
    setting_fingerprint,
)
from purejaxppo.runner.evaluation import Evaluation
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.trainer.layouts import differences as layout_differences
from purejaxppo.trainer.policy_description import describe_network

Fingerprints = dict[str, Fingerprint]  # by setting
_MOST_DIFFERENCES = 5
_PERIOD_DRAWS = 16
_UNRECORDED = "unrecorded"  # stands for what trained the steps of an older format


class Fingerprinter:
    """It looks at each environment once, however many groups use it."""

    def __init__(self) -> None:
        self._by_env: dict[int, tuple[Any, Fingerprint]] = {}

    def of_training(self, group: MemberGroup) -> Fingerprints:
        return {"env": self._of_env(group.trainer.fixed_envs)} | code_fingerprints(group)

    def of_evaluations(self, evaluations: Mapping[str, Evaluation]) -> Fingerprints:
        found = {}
        for name, evaluation in evaluations.items():
            if evaluation.is_rebuilt:
                setting = f"eval_sets.{name}" if name else "eval_env"
                found[setting] = self._of_env(evaluation.envs)
        return found

    def _of_env(self, envs: VectorEnv) -> Fingerprint:
        if id(envs.env) not in self._by_env:
            self._by_env[id(envs.env)] = envs.env, environment_fingerprint(envs)
        return self._by_env[id(envs.env)][1]


def code_fingerprints(group: MemberGroup) -> Fingerprints:
    """Of each setting that holds code of the user's own, a trained policy, or a file's data."""
    trainer, found = group.trainer, {}
    values = dict(vars(trainer.config))
    algorithm, opponent = values.pop("algorithm"), values.pop("opponent")
    if algorithm not in algorithms.BUILT_IN:
        found["algorithm"] = algorithm_fingerprint(
            algorithm, algorithms.load(algorithm), FOR_TRAINING
        )
    if opponent != "random":
        found["opponent"] = setting_fingerprint(trainer.opponents.fixed_policy)
    for policy, own in values.pop("policies").items():
        values |= {f"policies.{policy}.{name}": value for name, value in own.items()}
    for name, value in values.items():
        if holds_code(value):
            found[name] = setting_fingerprint(value)
    for policy, team in trainer.teams.items():
        for name, data in team.extensions.data.items():
            own = found.setdefault("extensions", {"name": "", "code": {}, "data": {}})
            own["data"][f"{name} of {policy}" if len(trainer.teams) > 1 else name] = entry_of(data)
    return found


def check_unchanged(folder: Path, stored: Fingerprints | None, now: Fingerprints) -> None:
    """A run or a study of an older format has no record, and passes."""
    stored = stored or {}
    for setting in sorted(stored.keys() & now.keys()):
        found = differences(stored[setting] | {"earlier": []}, now[setting])
        if not found:
            continue
        if len(found) > _MOST_DIFFERENCES:
            found[_MOST_DIFFERENCES:] = [f"{len(found) - _MOST_DIFFERENCES} more"]
        is_task = setting in ("env", "eval_env") or setting.startswith("eval_sets.")
        what = f"The task has changed: {setting}" if is_task else setting
        raise UsageError(
            f"{what} isn't what {folder} was trained with. What differs: "
            f"{', '.join(found)}. Restore it, or start a new run in another folder. To use this "
            "run with the change, add --use-edits, or use_edits=True in pj.resume or pj.load."
        )


def check_layouts(directory: RunDirectory, group: MemberGroup) -> None:
    """Even an edit that the user takes mustn't change what the weights mean."""
    now = group.layouts()
    for name, old in (directory.layouts(group.members[0].index) or {}).items():
        for part, was, has in layout_differences(old, now.get(name, old)):
            raise UsageError(
                f"The run doesn't fit the code as it is now: {part} was {str(was)[:200]}, and is "
                f"{str(has)[:200]}. Restore the spaces that it was trained with."
            )


def without_counters(group: MemberGroup, before: Fingerprints) -> Fingerprints:
    """`before` is from before the group was traced, which shows what counts or caches its calls."""
    steady = dict(before)
    for setting, after in code_fingerprints(group).items():
        steady[setting] = without_changing_data(before[setting], after)
    return steady


def make_record(
    directory: RunDirectory, group: MemberGroup, before: Fingerprints, has_trained: bool
) -> dict[str, Any]:
    fingerprints = without_counters(group, before)
    if has_trained:
        stored = directory.fingerprints(group.members[0].index)
        fingerprints = {name: _continued(stored, name, now) for name, now in fingerprints.items()}
    return networks_record(group) | {"fingerprints": fingerprints}


def networks_record(group: MemberGroup) -> dict[str, Any]:
    """The part of a record that its policies are built from."""
    trainer, networks = group.trainer, {}
    for name, team in trainer.teams.items():
        networks[name] = describe_network(team.model, team.agents, team.config.normalize_reward)
    return {
        "members": [member.index for member in group.members],
        "is_joint": trainer.envs.is_multi_agent,
        "networks": networks,
        "seconds_per_step": _periods(group),
    }


def _periods(group: MemberGroup) -> list[float | None]:
    """Each member's, at the end of any schedule. One that `randomize` draws has no single value."""
    trainer, periods = group.trainer, []
    for row in range(len(group.members)):
        _, hyper, params = group.inputs_of(row)
        params = trainer.schedule.final_params(params, hyper.completed(trainer.config.algorithm))
        periods.append(seconds_per_step(trainer.env, params))
    if periods[-1] is not None and isinstance(trainer.envs, RandomizedVectorEnv):
        for seed in jnp.arange(2 * _PERIOD_DRAWS, dtype=jnp.uint32).reshape(-1, 2):
            if seconds_per_step(trainer.env, trainer.envs.drawn(seed, params)) != periods[-1]:
                return [None] * len(periods)
    return periods


def _continued(stored: Fingerprints | None, setting: str, now: Fingerprint) -> Fingerprint:
    """A run that has trained with two versions is like no run that has trained with one."""
    if stored is None:
        return now | {"earlier": [_UNRECORDED]} if now["code"] else now
    old = stored.get(setting, now)
    if not differences(old | {"earlier": []}, now):
        return old
    return now | {"earlier": [*old.get("earlier", []), digest_of(json.dumps(old))]}
