"""`init_from` as a policy, or as a function that makes one, in place of a run."""

from collections.abc import Sequence

import jax
import numpy as np

from purejaxppo.config import Options, UsageError, blaming, resolve, unknown_name
from purejaxppo.environments.spaces import named_parts
from purejaxppo.experiment.files import is_object
from purejaxppo.experiment.groups import MemberGroup
from purejaxppo.ppo.state import TrainState
from purejaxppo.runs.checkpoints import Arrays
from purejaxppo.trainer.start import starting_weights


class GivenStart:
    """As `WarmStart`. All members of a group begin with the same weights."""

    def __init__(self, options: Options) -> None:
        if is_object(options.init_from):
            raise UsageError("The run stopped before it saved its start. Give init_from again.")
        self._source, self._policies = resolve(options.init_from), options.init_policies
        self._arrays: dict[int, Arrays] = {}

    def add(self, group: MemberGroup, abstract_state: TrainState) -> None:
        policy, groups = self._source, group.ppo.groups
        for name in set(self._policies or ()) - groups.keys():
            raise unknown_name("policy in init_policies:", name, groups)
        if callable(policy):
            with blaming(f"init_from = {getattr(policy, '__name__', 'a function')}"):
                policy = policy(group.ppo)
        weights = {
            name: starting_weights(policy, groups[name]) for name in self._policies or groups
        }
        arrays = jax.device_get(named_parts({"state": {"learners": weights}}))
        self._arrays |= {member.index: arrays for member in group.members}

    def arrays(self, members: Sequence[int]) -> Arrays:
        return {name: np.stack([x] * len(members)) for name, x in self._arrays[members[0]].items()}
