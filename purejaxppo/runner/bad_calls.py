"""While a run trains: keeping each member's first call that gave a NaN, for `purejaxppo debug`."""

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

# Each costs a rollout, and members that fail together seldom fail for different reasons.
_MOST_MEMBERS = 20


class BadCallKeeper:
    """For one batch of members. It costs nothing until one of them loses a step."""

    def __init__(self, directory: RunDirectory, programs: Programs, members: Sequence[int]) -> None:
        self._directory, self._programs, self._members = directory, programs, members
        self._seen: set[int] = set()

    def keep_new(self, batch: MemberBatch, metrics: Arrays, first_iteration: int) -> None:
        """After a chunk that began at `first_iteration`, with `metrics` [members, iterations]."""
        trainer = self._programs.trainer
        if not can_replay(trainer.envs):
            return
        lost = np.sum([metrics[f"{x}nonfinite_steps"] for x in trainer.metric_prefixes], axis=0)
        rows = [row for row in np.flatnonzero(lost.any(axis=1)).tolist() if row not in self._seen]
        rows = rows[: _MOST_MEMBERS - len(self._seen)]
        if not rows:
            return
        self._seen.update(rows)
        # Every process takes part in gathering.
        states = jax.tree.map(
            lambda x: processes.gather(without_key_type(x)), batch.before_nonfinite
        )
        for row in rows:
            member = self._members[row]
            if processes.is_writer() and self._directory.bad_calls.description(member) is None:
                own = jax.tree.map(operator.itemgetter(row), states)
                iteration = first_iteration + int(np.flatnonzero(lost[row])[0])
                self._keep(member, iteration, with_types(own, batch.before_nonfinite))

    def _keep(self, member: int, iteration: int, state: TrainState) -> None:
        with jax.default_prng_impl(self._directory.prng_impl):
            call = self._search(state)
        description: dict[str, Any] = {"iteration": iteration, "method": None, "field": None}
        arguments = {}
        if call is not None:
            description |= {"method": call.method, "field": call.field}
            arguments = {name: np.asarray(x) for name, x in named_parts(call.arguments).items()}
        self._directory.bad_calls.save(member, description, arguments)

    @cached_property
    def _search(self) -> RolloutSearch:
        return RolloutSearch(self._programs.trainer, self._programs.placement.mesh.shape["envs"])
