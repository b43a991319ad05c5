"""What a run records of each group of members, and the check that nothing has changed since.

A group is the members that share one `Trainer`. A fingerprint is a set of hashes of an environment
or of the user's code, which changes when they do. A layout says what a network's inputs and outputs
stand for. A group's record is a dict in the run's `run.json`, with these keys:

- `members`: the numbers of its members.
- `fingerprints`: the fingerprint of each setting that holds an environment or the user's code.
- `networks`: a description of each policy's network.
- `is_joint`: whether the environment has several agents.
- `seconds_per_step`: for each member, the simulated time of one step, if that is known.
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

Fingerprints = dict[str, Fingerprint]  # The key is the setting's name.
_MAX_DIFFERENCES_LISTED = 5
_RANDOMIZED_DRAWS = 16  # This many draws are tried, to see if `randomize` changes a step's time.
_UNRECORDED = "unrecorded"  # This stands for the code that trained a run of an older format.


class Fingerprinter:
    """Takes fingerprints, and examines each environment only once, however many groups use it."""

    def __init__(self) -> None:
        # The key is the environment's id. The environment is kept too, so that its id isn't reused.
        self._cache: dict[int, tuple[Any, Fingerprint]] = {}

    def of_training(self, group: MemberGroup) -> Fingerprints:
        """The fingerprints of the group's environment, and of the user's code in its settings."""
        return {"env": self._of_env(group.trainer.fixed_envs)} | code_fingerprints(group)

    def of_evaluations(self, evaluations: Mapping[str, Evaluation]) -> Fingerprints:
        """The fingerprint of each evaluation's environment, where that isn't training's."""
        fingerprints = {}
        for name, evaluation in evaluations.items():
            if evaluation.is_rebuilt:
                setting = f"eval_sets.{name}" if name else "eval_env"
                fingerprints[setting] = self._of_env(evaluation.envs)
        return fingerprints

    def _of_env(self, envs: VectorEnv) -> Fingerprint:
        if id(envs.env) not in self._cache:
            self._cache[id(envs.env)] = (envs.env, environment_fingerprint(envs))
        _, fingerprint = self._cache[id(envs.env)]
        return fingerprint


def code_fingerprints(group: MemberGroup) -> Fingerprints:
    """The fingerprint of each setting that holds the user's code, a policy, or a file's data."""
    trainer = group.trainer
    fingerprints = {}
    values = dict(vars(trainer.config))

    algorithm = values.pop("algorithm")
    if algorithm not in algorithms.BUILT_IN:
        module = algorithms.load(algorithm)
        fingerprints["algorithm"] = algorithm_fingerprint(algorithm, module, FOR_TRAINING)
    opponent = values.pop("opponent")
    if opponent != "random":
        fingerprints["opponent"] = setting_fingerprint(trainer.opponents.fixed_policy)

    settings_by_policy = values.pop("policies")
    for policy, policy_settings in settings_by_policy.items():
        for name, value in policy_settings.items():
            values[f"policies.{policy}.{name}"] = value
    for name, value in values.items():
        if holds_code(value):
            fingerprints[name] = setting_fingerprint(value)

    for policy, team in trainer.teams.items():
        for name, data in team.extensions.data.items():
            label = f"{name} of {policy}" if len(trainer.teams) > 1 else name
            fingerprints.setdefault("extensions", {"name": "", "code": {}, "data": {}})
            fingerprints["extensions"]["data"][label] = entry_of(data)
    return fingerprints


def check_unchanged(folder: Path, stored: Fingerprints | None, now: Fingerprints) -> None:
    """Raise a `UsageError` if a setting's fingerprint differs from the one in the record.

    A run or a study of an older format has no record. Then `stored` is None, and it passes.
    """
    if not stored:
        return
    for setting in sorted(stored.keys() & now.keys()):
        changes = _changes_since(stored[setting], now[setting])
        if not changes:
            continue
        left_out = len(changes) - _MAX_DIFFERENCES_LISTED
        if left_out > 0:
            changes = [*changes[:_MAX_DIFFERENCES_LISTED], f"{left_out} more"]
        is_task = setting in ("env", "eval_env") or setting.startswith("eval_sets.")
        what = f"The task has changed: {setting}" if is_task else setting
        raise UsageError(
            f"{what} isn't what {folder} was trained with. What differs: "
            f"{', '.join(changes)}. Restore it, or start a new run in another folder. To use this "
            "run with the change, add --use-edits, or use_edits=True in pj.resume or pj.load."
        )


def check_layouts(directory: RunDirectory, group: MemberGroup) -> None:
    """Raise a `UsageError` if a network's inputs or outputs stand for something else than before.

    `use_edits` doesn't lift this check, since the stored weights would lose their meaning.
    """
    current_layouts = group.layouts()
    stored_layouts = directory.layouts(group.members[0].index) or {}
    for policy, stored in stored_layouts.items():
        changes = list(layout_differences(stored, current_layouts.get(policy, stored)))
        if changes:
            part, before, now = changes[0]
            raise UsageError(
                f"The run doesn't fit the code as it is now: {part} was {str(before)[:200]}, and "
                f"is {str(now)[:200]}. Restore the spaces that it was trained with."
            )


def without_counters(group: MemberGroup, before: Fingerprints) -> Fingerprints:
    """The fingerprints from `before` the group was traced, without the data that tracing changed.

    Such data, like a count of calls or a cache, would make unchanged code look edited.
    """
    fingerprints = dict(before)
    for setting, after in code_fingerprints(group).items():
        fingerprints[setting] = without_changing_data(before[setting], after)
    return fingerprints


def make_record(
    directory: RunDirectory, group: MemberGroup, before: Fingerprints, has_trained: bool
) -> dict[str, Any]:
    """The record to store for a group, each time that the run is started or resumed.

    Args:
        directory: The run, which may hold a record from an earlier launch.
        group: The group, after it has been traced.
        before: Its fingerprints from before it was traced.
        has_trained: Whether the run is being resumed.
    """
    fingerprints = without_counters(group, before)
    if has_trained:
        stored = directory.fingerprints(group.members[0].index)
        for setting, current in fingerprints.items():
            fingerprints[setting] = _with_history(stored, setting, current)
    return networks_record(group) | {"fingerprints": fingerprints}


def networks_record(group: MemberGroup) -> dict[str, Any]:
    """A record without its fingerprints. That is enough to build the group's policies."""
    networks = {}
    for name, team in group.trainer.teams.items():
        networks[name] = describe_network(team.model, team.agents, team.config.normalize_reward)
    return {
        "members": [member.index for member in group.members],
        "is_joint": group.trainer.envs.is_multi_agent,
        "networks": networks,
        "seconds_per_step": _seconds_per_step_by_member(group),
    }


def _seconds_per_step_by_member(group: MemberGroup) -> list[float | None]:
    """The simulated seconds of one step for each member, at the end of any schedule.

    Each is None if it is unknown, or if the setting `randomize` varies it.
    """
    trainer = group.trainer
    seconds = []
    for row in range(len(group.members)):
        _, hyper, params = group.inputs_of(row)
        params = trainer.schedule.final_params(params, hyper.completed(trainer.config.algorithm))
        seconds.append(seconds_per_step(trainer.env, params))

    # All members randomise the same parameters, so it is enough to try the last one's.
    if seconds[-1] is not None and isinstance(trainer.envs, RandomizedVectorEnv):
        seeds = jnp.arange(2 * _RANDOMIZED_DRAWS, dtype=jnp.uint32).reshape(-1, 2)
        for seed in seeds:
            drawn_params = trainer.envs.drawn(seed, params)
            if seconds_per_step(trainer.env, drawn_params) != seconds[-1]:
                return [None] * len(seconds)
    return seconds


def _with_history(stored: Fingerprints | None, setting: str, current: Fingerprint) -> Fingerprint:
    """The fingerprint to record on resuming. Its list `earlier` names the versions before it.

    That list keeps a run whose code was edited half-way from looking like a run that had the new
    code all along.
    """
    if stored is None:
        if current["code"]:
            return current | {"earlier": [_UNRECORDED]}
        return current
    previous = stored.get(setting, current)
    if not _changes_since(previous, current):
        return previous
    earlier = [*previous.get("earlier", []), digest_of(json.dumps(previous))]
    return current | {"earlier": earlier}


def _changes_since(stored: Fingerprint, current: Fingerprint) -> list[str]:
    """What differs between two fingerprints, apart from the list of earlier versions."""
    return differences(stored | {"earlier": []}, current)
