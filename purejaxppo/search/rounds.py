"""Training trials side by side, a quarter of the way at a time.

Each member carries its own iteration, so a new trial can take the place of a stopped one beside
others that are further on, in the same compiled program.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from contextlib import closing

import jax
import numpy as np

from purejaxppo.config import UsageError
from purejaxppo.experiment import sweeps
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.experiment.groups import MemberGroup, Trainers, check_extras, check_sweep
from purejaxppo.experiment.members import Member
from purejaxppo.runner import restore
from purejaxppo.runner.batch import MemberBatch
from purejaxppo.runner.programs import Programs
from purejaxppo.runs.checkpoints import Arrays

_ROUNDS = 4
_POINTS_TRIED_FIRST = 32


@dataclasses.dataclass
class RunningTrial:
    """`arrays` has a row for each seed, once it has trained."""

    members: list[Member]
    rounds_done: int = 0
    arrays: Arrays | None = None
    refusal: str | None = None  # why it can't train

    @property
    def rounds(self) -> int:
        return min(_ROUNDS, self.members[0].config.iterations)


class Rounds:
    def __init__(
        self, experiment: Experiment, trials_at_once: int, prng_impl: str | None = None
    ) -> None:
        self._experiment, self._trials_at_once = experiment, trials_at_once
        self._options = experiment.options.for_playing()
        self._trainers = Trainers(prng_impl, experiment.options.ranking)
        self._programs: dict[Hashable, Programs] = {}

    def check(self) -> None:
        """Some point of the sweep must work, and each of its settings must matter."""
        trials, errors = [], []
        for seed in range(_POINTS_TRIED_FIRST):
            try:
                trials.append(self.new_trial(seed, *sweeps.draw(self._experiment.sweep, 1, seed)))
            except UsageError as error:
                errors.append(error)
        if not trials:
            raise errors[0]
        groups = self._trainers.group([each.members[0] for each in trials])
        check_sweep(groups)
        for group in groups:
            try:
                Programs(group, self._options, size=1).refuse_the_impossible()
            except UsageError as error:
                errors.insert(0, error)
                continue
            # Only this group is traced, so it must speak for the code of all.
            if len(groups) == 1:
                check_extras([group])
            return
        raise errors[0]

    def new_trial(self, number: int, point: sweeps.Point) -> RunningTrial:
        """Raises UsageError where the point's settings don't go together."""
        members = self._experiment.members_at([point], first=number * len(self._experiment.seeds))
        self._trainers.group(members[:1])
        return RunningTrial(members)

    def play(self, trials: Sequence[RunningTrial]) -> list[float]:
        """Train each one round further. A score is the mean over seeds: NaN if any diverged.

        Higher is better, so it is negated where `rank_by` wants the lowest.
        """
        states = {
            member.index: {name: x[row, None] for name, x in each.arrays.items()}
            for each in trials
            for row, member in enumerate(each.members)
            if each.arrays
        }
        scores: dict[int, float] = {}
        refusals: dict[int, str] = {}
        for group in self._trainers.group([m for each in trials for m in each.members]):
            try:
                programs = self._programs_for(group)
            except UsageError as error:
                refusals |= {member.index: str(error) for member in group.members}
                continue
            for start in range(0, len(group.members), programs.size):
                rows = range(start, min(start + programs.size, len(group.members)))
                members = [group.members[row].index for row in rows]
                saved = [
                    restore.complete(states[member], programs.abstract_state, group, [row])
                    if member in states
                    else {}
                    for member, row in zip(members, rows, strict=True)
                ]
                with closing(MemberBatch(programs, group.inputs, rows)) as batch:
                    returns, arrays = _train_round(batch, saved)
                for row, member in enumerate(members):
                    scores[member] = returns[row]
                    states[member] = {name: x[row, None] for name, x in arrays.items()}
        for each in trials:
            each.refusal = refusals.get(each.members[0].index)
            if not each.refusal:
                own = [states[member.index] for member in each.members]
                each.arrays = {
                    name: np.concatenate([state[name] for state in own]) for name in own[0]
                }
                each.rounds_done += 1
        return [
            float(np.mean([scores.get(m.index, np.nan) for m in each.members])) for each in trials
        ]

    def _programs_for(self, group: MemberGroup) -> Programs:
        """For the next power of two of trials, which bounds both idle slots and compilations."""
        seeds = len(self._experiment.seeds)
        trials = len(group.members) // seeds
        size = seeds * min(2 ** (trials - 1).bit_length(), max(self._trials_at_once, trials))
        leaves, structure = jax.tree.flatten(group.inputs)
        key = group.trainer, size, structure, tuple(x.dtype for x in leaves)
        if key not in self._programs:
            self._programs[key] = Programs(group, self._options, size).fitted(size)
        return self._programs[key]


def _train_round(
    batch: MemberBatch, states: Sequence[Mapping[str, np.ndarray]]
) -> tuple[np.ndarray, Arrays]:
    if any(states):
        arrays = batch.arrays()
        for row, state in enumerate(states):
            for name in state.keys() & arrays.keys():
                arrays[name][row] = state[name][0]
        batch.load(arrays)
    iterations = batch.programs.trainer.config.iterations
    batch.train(iterations // min(_ROUNDS, iterations))
    scores = batch.scores()
    return np.where(batch.host_stats["diverged"], np.nan, scores), batch.arrays()
