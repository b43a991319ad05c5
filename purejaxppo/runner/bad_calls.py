"""Saving each member's first call of the environment that gave a NaN, for `purejaxppo debug`.

A step is lost if the environment gives a NaN or an infinity in it. A batch is the members that
train at once, and a chunk is the iterations that they train in one call of the compiled program.
"""

import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from purejaxppo.core.state import TrainState
from purejaxppo.debugging.search import RolloutSearch, can_replay
from purejaxppo.environments.spaces import named_parts
from purejaxppo.kernels.keys import with_types, without_key_type
from purejaxppo.runner import processes
from purejaxppo.runner.batch import MemberBatch
from purejaxppo.runner.programs import Programs
from purejaxppo.runs.checkpoints import Arrays
from purejaxppo.runs.directory import RunDirectory

# Each search costs a rollout, and members that fail together seldom fail for different reasons.
_MAX_MEMBERS_SEARCHED = 20


class BadCallKeeper:
    """Saves the bad calls of one batch of members. It costs nothing until a step is lost.

    It then plays that member's rollout again to find the call, and saves it in the run's folder.
    """

    def __init__(self, directory: RunDirectory, programs: Programs, members: Sequence[int]) -> None:
        self._directory = directory
        self._programs = programs
        self._members = members
        self._searched_rows: set[int] = set()

    def keep_new(self, batch: MemberBatch, metrics: Arrays, first_iteration: int) -> None:
        """Save the bad call of each member whose first lost step was in the chunk just trained.

        Args:
            batch: The members, just after that chunk.
            metrics: The chunk's metrics, each of shape [members, iterations].
            first_iteration: The iteration at which the chunk began.
        """
        trainer = self._programs.trainer
        if not can_replay(trainer.envs):
            return
        by_policy = [metrics[f"{prefix}nonfinite_steps"] for prefix in trainer.metric_prefixes]
        lost_steps = np.sum(by_policy, axis=0)
        failing_rows = np.flatnonzero(lost_steps.any(axis=1)).tolist()
        new_rows = [row for row in failing_rows if row not in self._searched_rows]
        new_rows = new_rows[: _MAX_MEMBERS_SEARCHED - len(self._searched_rows)]
        if not new_rows:
            return
        self._searched_rows.update(new_rows)

        # Every process must take part in gathering, though only the first one writes.
        states = jax.tree.map(
            lambda leaf: processes.gather(without_key_type(leaf)), batch.before_nonfinite
        )
        if not processes.is_writer():
            return
        for row in new_rows:
            member = self._members[row]
            if self._directory.bad_calls.description(member) is not None:
                continue  # An earlier launch has saved this member's first bad call.
            state = jax.tree.map(operator.itemgetter(row), states)
            iteration = first_iteration + int(np.flatnonzero(lost_steps[row])[0])
            self._find_and_save(member, iteration, with_types(state, batch.before_nonfinite))

    def _find_and_save(self, member: int, iteration: int, state: TrainState) -> None:
        """Play one rollout again from `state`, and save its first call that wasn't finite."""
        with jax.default_prng_impl(self._directory.prng_impl):
            call = self._find_bad_call(state)
        description: dict[str, Any] = {"iteration": iteration, "method": None, "field": None}
        arguments = {}
        if call is not None:
            description |= {"method": call.method, "field": call.field}
            for name, argument in named_parts(call.arguments).items():
                arguments[name] = np.asarray(argument)
        self._directory.bad_calls.save(member, description, arguments)

    @cached_property
    def _find_bad_call(self) -> RolloutSearch:
        return RolloutSearch(self._programs.trainer, self._programs.placement.mesh.shape["envs"])
