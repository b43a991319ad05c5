"""A member's policy, built from a run's `run.json` and arrays, without its environment.

A record is the entry of `run.json` that describes the networks of a group of members with the same
structure. To play is to act in the environment without learning.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

from purejaxppo.config import UsageError
from purejaxppo.core.state import LearnerState, TrainState
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.experiment.files import refuse_missing_objects
from purejaxppo.experiment.groups import Trainers
from purejaxppo.experiment.members import Member
from purejaxppo.runner import records, transfer
from purejaxppo.runs.checkpoints import Arrays
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.trainer.loading import build_policies
from purejaxppo.trainer.policy import POLICY_PARTS, JointPolicy, Policy
from purejaxppo.trainer.policy_file import StoredPolicy

_LEARNER_FIELDS = [field.name for field in dataclasses.fields(LearnerState)]
# This finds the name of such a field between two dots, as in `.params.`.
_LEARNER_FIELD_PATTERN = re.compile(rf"\.({'|'.join(_LEARNER_FIELDS)})\.")


class StoredPolicies:
    """Builds the policies of a run's members.

    Args:
        directory: The run's folder.
        experiment: A function that reopens the run's experiment, which may run the user's code. It
            is called only for a network or an algorithm of the user's own, or for a run of an older
            format. Those have no record of their spaces, so their environment has to be built.
    """

    def __init__(self, directory: RunDirectory, experiment: Callable[[], Experiment]) -> None:
        self._directory = directory
        self._reopen_experiment = experiment
        self._trainers: Trainers | None = None

    def policy(self, member: int, best: bool, step: int | None) -> Policy | JointPolicy:
        """The member's last policy, or its `best`, or the one that `keep_every` saved at `step`."""
        arrays, _ = playing_arrays(self._directory, [member], best, step)
        record = self.record(member)
        arrays_by_policy = {}
        for policy in record["networks"]:
            learner_arrays = transfer.under(f"state.learners.{policy}", arrays)
            arrays_by_policy[policy] = {name: array[0] for name, array in learner_arrays.items()}
        stored = StoredPolicy(record["is_joint"], record["networks"], arrays_by_policy)
        if not any(stored.own_code().values()):
            return build_policies(stored, {})

        experiment = self._reopen_experiment()
        config = experiment.members[member].config
        settings_by_policy = {}
        for policy in stored.networks:
            settings_by_policy[policy] = {**vars(config), **config.policies.get(policy, {})}
        return build_policies(stored, settings_by_policy, experiment.use_edits)

    def record(self, member: int) -> dict[str, Any]:
        """The record that describes the member's networks. For an older format, it is rebuilt."""
        record = self._directory.record(member)
        if record is not None:
            return record
        experiment = self._reopen_experiment()
        for_playing = without_extensions(experiment.members[member])
        refuse_missing_objects(for_playing.settings())
        if self._trainers is None:
            self._trainers = Trainers(self._directory.prng_impl, strict=False)
        [group] = self._trainers.group([for_playing])
        records.check_layouts(self._directory, group)
        return records.networks_record(group)


def playing_arrays(
    directory: RunDirectory, members: Sequence[int], best: bool, step: int | None
) -> tuple[Arrays, list[int]]:
    """Read the arrays that some members need in order to act, such as their weights.

    Args:
        directory: The run's folder.
        members: Members that trained in one batch.
        best: Whether to read the best policies that `eval_every` saw, and not the last.
        step: The step at which `keep_every` kept the policies to read, if any.

    Returns:
        The arrays [members, ...], and for each member the steps that its policy had trained.
    """
    if step is not None:
        if best:
            raise UsageError("best and step each choose a policy. Drop one of them.")
        return directory.policies.load(members, step), [int(step)] * len(members)

    iteration, arrays = directory.newest(members, _is_for_playing)
    if not best:
        settings = directory.settings_of(members[0])
        steps = iteration * int(settings["num_envs"] * settings["rollout_steps"])
        return arrays, [steps] * len(members)
    if "host.best_steps" not in arrays:
        raise UsageError("There is no best policy: a run keeps one once eval_every evaluates.")
    arrays |= transfer.with_prefix("state", transfer.under("best", arrays))
    return arrays, arrays["host.best_steps"].tolist()


def without_extensions(member: Member) -> Member:
    """The member without its extensions.

    They take part only in training. So a policy can play without their code or their teacher.
    """
    policies = {}
    for policy, policy_settings in member.config.policies.items():
        policies[policy] = dict(policy_settings)
        policies[policy].pop("extensions", None)
    changes: dict[str, Any] = {"policies": policies}
    if member.config.extensions:
        changes["extensions"] = ()
    return dataclasses.replace(member, config=member.config.replace(**changes))


def _is_for_playing(name: str) -> bool:
    """Whether playing needs the array that a checkpoint stores under this name."""
    if name.startswith("state.learners."):
        # The policy's name comes next, and may itself have dots. So the field is searched for.
        match = _LEARNER_FIELD_PATTERN.search(name, pos=len("state.learners."))
        return match is None or match[1] in POLICY_PARTS
    training_fields = (*TrainState.BY_ENV, "past_selves")
    return not any(name.startswith(f"state.{field}.") for field in training_fields)
