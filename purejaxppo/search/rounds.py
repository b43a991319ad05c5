"""Training the trials of a search side by side, in *rounds* of a quarter of their steps.

A trial is one choice of settings, and has one member for each seed. Each member's state has its
own iteration count. So a new trial can replace a stopped one in the same compiled program, beside
others that are further on. Between rounds, the trials are on disk.

A point is one value for each swept setting. A group is the members that can share compiled code,
and a batch is those of them that train at once, each in a slot. A fingerprint is a set of hashes
that shows whether the environment or the user's code has changed.
"""

import dataclasses
import shutil
from collections.abc import Hashable, Mapping, Sequence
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
    """A trial that hasn't ended.

    Its checkpoints are numbered by round. Each seed has its own, since a trial's seeds may train
    in different batches.
    """

    members: list[Member]
    folder: Path
    rounds_done: int = 0
    refusal: str | None = None  # why it can't train

    @cached_property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder)

    @property
    def rounds(self) -> int:
        """How many rounds it takes to finish."""
        return min(_ROUNDS, self.members[0].config.iterations)

    def go_on_from(self, most_rounds: int | None) -> None:
        """Resume at the last round, up to `most_rounds`, of which every seed has a checkpoint."""
        done = self.rounds if most_rounds is None else most_rounds
        while done > 0 and not self._has_saved(done):
            done -= 1
        self.rounds_done = done
        self.checkpoints.set_damaged_aside()
        if done == 0:
            # Only the newest checkpoints are kept. If a seed still had some from later rounds,
            # the one from the first round would be deleted as the oldest.
            shutil.rmtree(self.folder, ignore_errors=True)
            self.checkpoints = Checkpoints(self.folder)

    def saved(self, seed: int) -> StateArrays:
        """One seed's state after the last round that was done."""
        checkpoint = self.checkpoints.load([seed], latest=self.rounds_done)
        if checkpoint is None or checkpoint.iteration != self.rounds_done:
            raise UsageError("A trial's last checkpoint is lost or damaged. Resume the study.")
        return checkpoint.arrays

    def _has_saved(self, rounds_done: int) -> bool:
        """Whether every seed has an undamaged checkpoint from the round `rounds_done`."""
        for seed in range(len(self.members)):
            checkpoint = self.checkpoints.load([seed], latest=rounds_done)
            if checkpoint is None or checkpoint.iteration != rounds_done:
                return False
        return True


_TrialSeed = tuple[RunningTrial, int]  # a member's trial, and which of its seeds the member is


class Rounds:
    """Trains and scores trials. It keeps the compiled programs from one round to the next."""

    def __init__(
        self, experiment: Experiment, trials_at_once: int, trainers: Trainers | None = None
    ) -> None:
        self._experiment = experiment
        self._trials_at_once = trials_at_once
        self._options = experiment.options.for_playing()
        self._trainers = trainers or Trainers(ranking=experiment.options.ranking)
        self._programs: dict[Hashable, Programs] = {}

    def check(self) -> list[Fingerprints]:
        """Raise an error unless some point of the sweep can train, and each swept setting matters.

        It tries the same points every time, and returns the fingerprints of their groups.
        """
        first_members = []
        errors = []
        for seed in range(_POINTS_TRIED_FIRST):
            try:
                (point,) = sweeps.draw(self._experiment.sweep, 1, seed)
                first_members.append(self._members(seed, point)[0])
            except UsageError as error:
                errors.append(error)
        if not first_members:
            raise errors[0]

        groups = self._trainers.group(first_members)
        check_sweep(groups)
        check_swept_extras(groups, self._experiment.sweep)
        fingerprinter = Fingerprinter()
        fingerprints = [fingerprinter.of_training(group) for group in groups]
        for number, group in enumerate(groups):
            try:
                programs = Programs(group, self._options, size=1)
                programs.refuse_the_impossible()
            except UsageError as error:
                errors.insert(0, error)
                continue
            # Only this group has been traced, and another might read a setting that it doesn't.
            if len(groups) == 1:
                check_extras([group])
            fingerprints[number] |= fingerprinter.of_evaluations(programs.evaluations)
            return [
                without_counters(group, fingerprint)
                for group, fingerprint in zip(groups, fingerprints, strict=True)
            ]
        raise errors[0]

    def new_trial(self, number: int, point: sweeps.Point, folder: Path) -> RunningTrial:
        """A trial of the settings in `point`, which keeps its checkpoints in `folder`."""
        return RunningTrial(self._members(number, point), folder)

    def play(self, trials: Sequence[RunningTrial]) -> list[float]:
        """Train each trial one round further, and return its score.

        A score is the mean over the seeds, and NaN if any diverged. Higher is always better, so
        it is negated where `rank_by` asks for the lowest.
        """
        members = []
        owners: dict[int, _TrialSeed] = {}  # this and the next two are by the member's index
        scores: dict[int, float] = {}
        refusals: dict[int, str] = {}
        for trial in trials:
            for seed, member in enumerate(trial.members):
                members.append(member)
                owners[member.index] = trial, seed

        for group in self._trainers.group(members):
            try:
                programs = self._programs_for(group)
            except UsageError as error:
                refusals |= {member.index: str(error) for member in group.members}
                continue
            scores |= _play_group(programs, group, owners)

        trial_scores = []
        for trial in trials:
            trial.refusal = refusals.get(trial.members[0].index)
            if not trial.refusal:
                trial.rounds_done += 1
            by_seed = [scores.get(member.index, np.nan) for member in trial.members]
            trial_scores.append(float(np.mean(by_seed)))
        return trial_scores

    def _members(self, number: int, point: sweeps.Point) -> list[Member]:
        """A trial's members. It raises UsageError if the point's settings don't go together."""
        members = self._experiment.members_at([point], first=number * len(self._experiment.seeds))
        self._trainers.group(members[:1])  # building its trainer checks the settings
        return members

    def _programs_for(self, group: MemberGroup) -> Programs:
        """The programs for this group's trials.

        Their size is rounded up to a power of two of trials. So few sizes are ever compiled, and
        less than half of the slots are idle.
        """
        seeds = len(self._experiment.seeds)
        trials = len(group.members) // seeds
        power_of_two = 2 ** (trials - 1).bit_length()
        most_trials = max(self._trials_at_once, trials)
        size = seeds * min(power_of_two, most_trials)
        leaves, structure = jax.tree.flatten(group.inputs)
        key = group.trainer, size, structure, tuple(leaf.dtype for leaf in leaves)
        if key not in self._programs:
            self._programs[key] = Programs(group, self._options, size).fitted(size)
        return self._programs[key]


def _play_group(
    programs: Programs, group: MemberGroup, owners: Mapping[int, _TrialSeed]
) -> dict[int, float]:
    """Train a group for one round, a batch at a time. Return the scores by the member's index."""
    scores: dict[int, float] = {}
    for start in range(0, len(group.members), programs.size):
        rows = range(start, min(start + programs.size, len(group.members)))
        indices = [group.members[row].index for row in rows]
        owner_by_slot = [owners[index] for index in indices]
        with closing(MemberBatch(programs, group.inputs, rows)) as batch:
            _restore(batch, group, rows, owner_by_slot)
            scores.update(zip(indices, _train_round(batch), strict=True))
            _save(batch, owner_by_slot)
    return scores


def _restore(
    batch: MemberBatch, group: MemberGroup, rows: Sequence[int], owners: Sequence[_TrialSeed]
) -> None:
    """Load the checkpoints of those members of the batch that have trained before."""
    abstract_state = batch.programs.abstract_state
    saved = {}
    for slot, (trial, seed) in enumerate(owners):
        if trial.rounds_done > 0:
            saved[slot] = restore.complete(trial.saved(seed), abstract_state, group, [rows[slot]])
    if not saved:
        return
    states = list(saved.values())
    joined = {}
    for name in states[0]:
        if all(name in state for state in states):
            joined[name] = large_arrays.concatenate([state[name] for state in states])
    batch.restore(list(saved), joined)


def _train_round(batch: MemberBatch) -> np.ndarray:
    """Train the batch for one round, and return each member's score, or NaN if it diverged."""
    iterations = batch.programs.trainer.config.iterations
    batch.train(iterations // min(_ROUNDS, iterations))
    return np.where(batch.host_stats["diverged"], np.nan, batch.scores())


def _save(batch: MemberBatch, owners: Sequence[_TrialSeed]) -> None:
    """Save each member that has more rounds to come."""
    arrays = batch.arrays()
    for slot, (trial, seed) in enumerate(owners):
        done = trial.rounds_done + 1
        if done < trial.rounds:
            state = {name: array[[slot]] for name, array in arrays.items()}
            trial.checkpoints.save([seed], Checkpoint(done, state))
