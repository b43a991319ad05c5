"""Training trials side by side, a quarter of the way at a time.

Each member carries its own iteration, so a new trial can take the place of a stopped one beside
others that are further on, in the same compiled program. Between rounds, trials are on disk.
"""

import dataclasses
import shutil
from collections.abc import Hashable, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path

import jax
import numpy as np

from purejaxppo.config import UsageError
from purejaxppo.experiment import sweeps
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.experiment.groups import (
    MemberGroup,
    Trainers,
    check_extras,
    check_sweep,
    check_swept_extras,
)
from purejaxppo.experiment.members import Member
from purejaxppo.runner import restore
from purejaxppo.runner.batch import MemberBatch
from purejaxppo.runner.programs import Programs
from purejaxppo.runner.records import Fingerprinter, Fingerprints, without_counters
from purejaxppo.runs import large_arrays
from purejaxppo.runs.checkpoints import Checkpoint, Checkpoints, StateArrays

_ROUNDS = 4
_POINTS_TRIED_FIRST = 32


@dataclasses.dataclass
class RunningTrial:
    """Each seed has its own checkpoints, by round, since they may train in different batches."""

    members: list[Member]
    folder: Path
    rounds_done: int = 0
    refusal: str | None = None  # why it can't train

    @cached_property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder)

    @property
    def rounds(self) -> int:
        return min(_ROUNDS, self.members[0].config.iterations)

    def go_on_from(self, most_rounds: int | None) -> None:
        """The last round, up to `most_rounds`, that every seed has a sound checkpoint of."""
        done = self.rounds if most_rounds is None else most_rounds
        while done > 0 and not self._has_saved(done):
            done -= 1
        self.rounds_done = done
        self.checkpoints.set_damaged_aside()
        if done == 0:  # later rounds that some seeds still have would displace the first
            shutil.rmtree(self.folder, ignore_errors=True)
            self.checkpoints = Checkpoints(self.folder)

    def saved(self, seed: int) -> StateArrays:
        found = self.checkpoints.load([seed], latest=self.rounds_done)
        if found is None or found.iteration != self.rounds_done:
            raise UsageError("A trial's last checkpoint is lost or damaged. Resume the study.")
        return found.arrays

    def _has_saved(self, rounds_done: int) -> bool:
        for seed in range(len(self.members)):
            found = self.checkpoints.load([seed], latest=rounds_done)
            if found is None or found.iteration != rounds_done:
                return False
        return True


class Rounds:
    def __init__(
        self, experiment: Experiment, trials_at_once: int, trainers: Trainers | None = None
    ) -> None:
        self._experiment, self._trials_at_once = experiment, trials_at_once
        self._options = experiment.options.for_playing()
        self._trainers = trainers or Trainers(ranking=experiment.options.ranking)
        self._programs: dict[Hashable, Programs] = {}

    def check(self) -> list[Fingerprints]:
        """Some point of the sweep must work, and each of its settings must matter.

        It gives the fingerprints of the groups that it has tried, which are always the same ones.
        """
        trials, errors = [], []
        for seed in range(_POINTS_TRIED_FIRST):
            try:
                trials.append(self._members(seed, *sweeps.draw(self._experiment.sweep, 1, seed)))
            except UsageError as error:
                errors.append(error)
        if not trials:
            raise errors[0]
        groups = self._trainers.group([members[0] for members in trials])
        check_sweep(groups)
        check_swept_extras(groups, self._experiment.sweep)
        fingerprinter = Fingerprinter()
        found = [fingerprinter.of_training(group) for group in groups]
        for number, group in enumerate(groups):
            try:
                programs = Programs(group, self._options, size=1)
                programs.refuse_the_impossible()
            except UsageError as error:
                errors.insert(0, error)
                continue
            # Only this group is traced, so it must speak for the code of all.
            if len(groups) == 1:
                check_extras([group])
            found[number] |= fingerprinter.of_evaluations(programs.evaluations)
            return [without_counters(*pair) for pair in zip(groups, found, strict=True)]
        raise errors[0]

    def new_trial(self, number: int, point: sweeps.Point, folder: Path) -> RunningTrial:
        """`folder` is for its checkpoints."""
        return RunningTrial(self._members(number, point), folder)

    def play(self, trials: Sequence[RunningTrial]) -> list[float]:
        """Train each one round further. A score is the mean over seeds: NaN if any diverged.

        Higher is better, so it is negated where `rank_by` wants the lowest.
        """
        places: dict[int, tuple[RunningTrial, int]] = {}  # by member: its trial, and which seed
        for trial in trials:
            for seed, member in enumerate(trial.members):
                places[member.index] = trial, seed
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
                with closing(MemberBatch(programs, group.inputs, rows)) as batch:
                    own = [places[member] for member in members]
                    _restore(batch, group, rows, own)
                    scores |= zip(members, _train_round(batch), strict=True)
                    _save(batch, own)
        for each in trials:
            each.refusal = refusals.get(each.members[0].index)
            if not each.refusal:
                each.rounds_done += 1
        return [
            float(np.mean([scores.get(m.index, np.nan) for m in each.members])) for each in trials
        ]

    def _members(self, number: int, point: sweeps.Point) -> list[Member]:
        """Raises UsageError where the point's settings don't go together."""
        members = self._experiment.members_at([point], first=number * len(self._experiment.seeds))
        self._trainers.group(members[:1])
        return members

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


def _restore(
    batch: MemberBatch,
    group: MemberGroup,
    rows: Sequence[int],
    places: Sequence[tuple[RunningTrial, int]],
) -> None:
    """Those of the batch that have trained before go on from their checkpoints."""
    abstract_state, saved = batch.programs.abstract_state, {}
    for slot, (trial, seed) in enumerate(places):
        if trial.rounds_done > 0:
            saved[slot] = restore.complete(trial.saved(seed), abstract_state, group, [rows[slot]])
    if saved:
        together = {}
        for name in set.intersection(*map(set, saved.values())):
            together[name] = large_arrays.concatenate([each[name] for each in saved.values()])
        batch.restore(list(saved), together)


def _train_round(batch: MemberBatch) -> np.ndarray:
    iterations = batch.programs.trainer.config.iterations
    batch.train(iterations // min(_ROUNDS, iterations))
    return np.where(batch.host_stats["diverged"], np.nan, batch.scores())


def _save(batch: MemberBatch, places: Sequence[tuple[RunningTrial, int]]) -> None:
    arrays = batch.arrays()
    for slot, (trial, seed) in enumerate(places):
        done = trial.rounds_done + 1
        if done < trial.rounds:
            own = {name: x[[slot]] for name, x in arrays.items()}
            trial.checkpoints.save([seed], Checkpoint(done, own))
