"""A member's policy, from a run's manifest and those of its arrays that the policy needs."""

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

_LEARNER_FIELD = re.compile(rf"\.({'|'.join(x.name for x in dataclasses.fields(LearnerState))})\.")


class StoredPolicies:
    """`experiment` is called only for a network or an algorithm of the user's own, which then runs.

    A run of an older format has no record of its spaces, so its environment is built to get them.
    """

    def __init__(self, directory: RunDirectory, experiment: Callable[[], Experiment]) -> None:
        self._directory, self._experiment = directory, experiment
        self._trainers: Trainers | None = None

    def policy(self, member: int, best: bool, step: int | None) -> Policy | JointPolicy:
        arrays, _ = playing_arrays(self._directory, [member], best, step)
        record, by_policy = self.record(member), {}
        for name in record["networks"]:
            own = transfer.under(f"state.learners.{name}", arrays)
            by_policy[name] = {part: x[0] for part, x in own.items()}
        stored = StoredPolicy(record["is_joint"], record["networks"], by_policy)
        if not any(stored.own_code().values()):
            return build_policies(stored, {})
        experiment = self._experiment()
        config = experiment.members[member].config
        code = {name: {**vars(config), **config.policies.get(name, {})} for name in stored.networks}
        return build_policies(stored, code, experiment.use_edits)

    def record(self, member: int) -> dict[str, Any]:
        if (record := self._directory.record(member)) is not None:
            return record
        experiment = self._experiment()
        own = without_extensions(experiment.members[member])
        refuse_missing_objects(own.settings())
        self._trainers = self._trainers or Trainers(self._directory.prng_impl, strict=False)
        [group] = self._trainers.group([own])
        records.check_layouts(self._directory, group)
        return records.networks_record(group)


def playing_arrays(
    directory: RunDirectory, members: Sequence[int], best: bool, step: int | None
) -> tuple[Arrays, list[int]]:
    """The members' last, best or kept state, without what only training reads, and its steps."""
    if step is not None:
        if best:
            raise UsageError("best and step each choose a policy. Drop one of them.")
        return directory.policies.load(members, step), [int(step)] * len(members)
    iteration, arrays = directory.newest(members, _is_for_playing)
    if not best:
        own = directory.settings_of(members[0])
        return arrays, [iteration * int(own["num_envs"] * own["rollout_steps"])] * len(members)
    if "host.best_steps" not in arrays:
        raise UsageError("There is no best policy: a run keeps one once eval_every evaluates.")
    arrays |= transfer.with_prefix("state", transfer.under("best", arrays))
    return arrays, arrays["host.best_steps"].tolist()


def without_extensions(member: Member) -> Member:
    """They only train, so a policy plays without their code and without its teacher."""
    own = {
        name: {key: x for key, x in values.items() if key != "extensions"}
        for name, values in member.config.policies.items()
    }
    without = {"extensions": ()} if member.config.extensions else {}
    return dataclasses.replace(member, config=member.config.replace(policies=own, **without))


def _is_for_playing(name: str) -> bool:
    if name.startswith("state.learners."):
        # A policy's own name comes first, and may have dots.
        field = _LEARNER_FIELD.search(name, len("state.learners."))
        return field is None or field[1] in POLICY_PARTS
    return not name.startswith(tuple(f"state.{x}." for x in (*TrainState.BY_ENV, "past_selves")))
