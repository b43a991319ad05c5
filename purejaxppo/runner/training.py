"""Training all of a run's members, batch by batch, from wherever their checkpoints stand.

A group is the members that share one `Trainer`, and so can share compiled code. A batch is those of
them that train at once, and are saved together. A launch is one start or one resumption of a run. A
group's record is its entry in `run.json`, which says what environment and code it trained with.
"""

from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from purejaxppo.config import UsageError
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.experiment.files import refuse_missing_objects
from purejaxppo.experiment.groups import (
    MemberGroup,
    Trainers,
    check_extras,
    check_sweep,
    check_swept_extras,
)
from purejaxppo.runner import devices, processes, records, restore
from purejaxppo.runner.batch import MemberBatch
from purejaxppo.runner.given_policies import GivenPolicies
from purejaxppo.runner.loop import Callback, Loop, column_types
from purejaxppo.runner.programs import Programs
from purejaxppo.runner.progress import Progress
from purejaxppo.runner.recorder import Recorder
from purejaxppo.runner.scheduler import Scheduler
from purejaxppo.runner.warm_start import starting_arrays
from purejaxppo.runs import migrate
from purejaxppo.runs.checkpoints import Arrays, Checkpoint, Checkpoints, stack_members
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.runs.trackers import check_trackers


class _UnfinishedGroup(NamedTuple):
    """A group with work left, and its programs, which are traced but not yet compiled."""

    group: MemberGroup
    programs: Programs
    batches: list[list[int]]  # Its unfinished members, in lists that were saved together.


class _Job(NamedTuple):
    """Members that will train as one batch, and the programs compiled for that batch."""

    group: MemberGroup
    programs: Programs
    members: list[int]

    @property
    def rows(self) -> list[int]:
        """Each member's position in the group."""
        return self.group.rows_of(self.members)

    def make_batch(self, arrays: Arrays | None) -> MemberBatch:
        return MemberBatch(self.programs, self.group.inputs, self.rows, arrays)


class Training:
    """One launch of a run.

    Construction finds every mistake that can be found without compiling, and writes nothing. `run`
    then compiles and trains.

    Args:
        experiment: What to train.
        directory: The run's folder, which may hold checkpoints from an earlier launch.
        scheduler: What changes members during training, if anything does.
        strict: If False, the settings that `Trainer.refuse` would refuse are allowed.
    """

    def __init__(
        self,
        experiment: Experiment,
        directory: RunDirectory,
        scheduler: Scheduler | None,
        strict: bool = True,
    ) -> None:
        self._directory = directory
        self._options = experiment.options
        self._scheduler = scheduler
        # This is the stored value, which this launch may be about to change.
        self._previous_total_steps = directory.option("total_steps")
        check_trackers(self._options)
        refuse_missing_objects(experiment.table())
        self._prng_impl = directory.prng_impl
        self._given_policies = GivenPolicies(directory.path)
        self._is_resumed = bool(directory.manifest["launches"])
        # A resumed run is checked against its record. Its settings passed the checks of the version
        # that began it, so it is spared any checks that were added since.
        self._must_be_unchanged = self._is_resumed and not experiment.use_edits

        trainers = Trainers(
            self._prng_impl,
            self._options.ranking,
            strict=strict and not self._must_be_unchanged,
            get_policy=self._given_policies.get,
        )
        self._groups = trainers.group(experiment.members)
        check_sweep(self._groups)
        check_swept_extras(self._groups, experiment.sweep)

        self._devices = devices.choose()
        self.programs: list[Programs] = []
        self._records: list[dict[str, Any]] = []
        fingerprinter = records.Fingerprinter()
        for group in self._groups:
            self._trace(group, fingerprinter)
        check_extras(self._groups)

        self._saved_steps = np.zeros(directory.size, np.int64)
        self._members_with_checkpoint: set[int] = set()
        self._unfinished: list[_UnfinishedGroup] = []
        for group, programs in zip(self._groups, self.programs, strict=True):
            batches = self._find_unfinished(group)
            if batches:
                self._unfinished.append(_UnfinishedGroup(group, programs, batches))

        self._warm_starts: dict[int, Arrays] = {}  # The weights from `init_from`, by member.
        for group, programs, batches in self._unfinished:
            programs.refuse_the_impossible()
            has_new_members = any(not self._has_checkpoint(members) for members in batches)
            if self._options.init_from and has_new_members:
                self._warm_starts |= starting_arrays(self._options, group)

    def run(
        self, show_progress: bool | None, callback: Callback | None, begin: Callable[[], None]
    ) -> None:
        """Compile, and then train each unfinished batch in turn.

        Args:
            show_progress: Whether to show a progress bar. None shows one if someone is watching.
            callback: It gets the new rows of metrics as they come, and may return True to end that
                batch.
            begin: It is called before the first write, once nothing can be refused any more.
        """
        steps_done = int(self._saved_steps.sum())
        with closing(Progress(self._count_total_steps(), steps_done, show_progress)) as progress:
            progress.say("compiling" if self._unfinished else "already finished")
            jobs: list[_Job] = []
            for unfinished in self._unfinished:
                jobs += self._compile_jobs(unfinished)
            recorder = Recorder(self._directory, self._options, self._column_types())

            processes.barrier()  # All processes have read the folder before the first changes it.
            with processes.synchronized():
                begin()
                self._record_launch(jobs, recorder)
            for job in jobs:
                if self._warm_starts and not self._has_checkpoint(job.members):
                    self._save_warm_start(job, recorder)

            checkpoints = self._directory.checkpoints
            if not processes.is_writer():
                # The folder is listed again, to find what the first process has just saved.
                checkpoints = self._directory.read_checkpoints()
            for job in jobs:
                self._train_job(job, checkpoints, recorder, progress, callback)

    def _trace(self, group: MemberGroup, fingerprinter: records.Fingerprinter) -> None:
        """Trace the group's programs, check it against its stored record, and make the new one."""
        directory = self._directory
        records.check_layouts(directory, group)
        fingerprints = fingerprinter.of_training(group)
        programs = Programs(
            group, self._options, scheduler=self._scheduler, available=self._devices
        )
        fingerprints |= fingerprinter.of_evaluations(programs.evaluations)
        if self._must_be_unchanged:
            stored = directory.fingerprints(group.members[0].index)
            records.check_unchanged(directory.path, stored, fingerprints)
        self.programs.append(programs)
        self._records.append(records.make_record(directory, group, fingerprints, self._is_resumed))

    def _find_unfinished(self, group: MemberGroup) -> list[list[int]]:
        """The group's members that have work left, in lists that were saved together.

        It also notes how far each member's checkpoint has come.
        """
        config = group.trainer.config
        unfinished = []
        for members in self._saved_batches(group):
            outcomes = [self._directory.summary["members"][member] for member in members]
            has_trained = bool(outcomes[0].get("steps"))
            iteration = self._saved_iteration(members, has_trained)
            if iteration is None:
                iteration = 0
            else:
                self._members_with_checkpoint.update(members)
            steps = iteration * config.batch_steps
            self._saved_steps[members] = steps
            if iteration > config.iterations:
                raise UsageError(
                    f"total_steps = {config.total_steps}, but the run has already trained {steps}."
                )
            # A launch may have ended between its last checkpoint and its final evaluation.
            is_evaluated = all(
                "eval_return" in outcome and outcome["steps"] == steps for outcome in outcomes
            )
            if iteration < config.iterations or not is_evaluated:
                unfinished.append(members)
        return unfinished

    def _saved_iteration(self, members: list[int], has_trained: bool) -> int | None:
        """The iteration of the members' newest undamaged checkpoint, or None to start afresh."""
        checkpoints = self._directory.checkpoints
        checkpoint = checkpoints.load(members)
        if checkpoint is not None:
            return checkpoint.iteration
        # If the first and only checkpoint is damaged, starting again is just one step back. If
        # more were lost, it would discard training that the user may still be able to recover.
        damaged = len(checkpoints.stored(members))
        if damaged > 1 or (damaged == 0 and has_trained):
            checkpoints.require(members)  # This raises the error that says what is missing.
        return None

    def _saved_batches(self, group: MemberGroup) -> list[list[int]]:
        """The numbers of the group's members, split by the batch in which each was last saved."""
        return self._directory.checkpoints.together([member.index for member in group.members])

    def _has_checkpoint(self, batch_members: list[int]) -> bool:
        """Whether these members, which are saved together, had a checkpoint before this launch."""
        return batch_members[0] in self._members_with_checkpoint

    def _count_total_steps(self) -> int:
        total = 0
        for group in self._groups:
            config = group.trainer.config
            total += len(group.members) * config.iterations * config.batch_steps
        return total

    def _column_types(self) -> dict[str, DTypeLike]:
        """The name and dtype of each metric that any group logs."""
        types: dict[str, DTypeLike] = {}
        for programs in self.programs:
            types |= column_types(programs, self._scheduler)
        return types

    def _compile_jobs(self, unfinished: _UnfinishedGroup) -> list[_Job]:
        """Compile the group's programs, and cut its unfinished members into batches that fit."""
        # The size depends on the whole group, and not on which members are left. So a resumed run
        # has the same programs as before, and computes the same numbers.
        group = unfinished.group
        programs = unfinished.programs.fitted(len(group.members))
        largest_saved = max(len(members) for members in self._saved_batches(group))
        if largest_saved < programs.size:
            # The run was begun with less memory, and its batches can't be merged.
            programs = programs.resized(largest_saved).fitted(largest_saved)
        jobs = []
        for members in unfinished.batches:
            for start in range(0, len(members), programs.size):
                jobs.append(_Job(group, programs, members[start : start + programs.size]))
        return jobs

    def _record_launch(self, jobs: list[_Job], recorder: Recorder) -> None:
        """Store this launch in the run's folder, with the records and any opponents or teachers."""
        if processes.is_writer():
            self._given_policies.keep()
        manifest = self._directory.manifest
        manifest["agents"] = self._count_agents()
        manifest["records"] = self._records
        manifest.pop("layouts", None)  # Older formats had this in place of the records.
        manifest["prng_impl"] = self._prng_impl

        unfinished_members: list[int] = []
        for job in jobs:
            unfinished_members += job.members
        distinct_programs = {job.programs for job in jobs}
        compile_seconds = sum(programs.compile_seconds for programs in distinct_programs)
        recorder.begin(self._saved_steps, unfinished_members, compile_seconds, self._devices)

    def _count_agents(self) -> dict[str, list[int]]:
        """For each policy, how many agents follow it in each member.

        It is stored so that a reader of the run needn't build the environment to find out.
        """
        counts: dict[str, list[int]] = {}
        for group in self._groups:
            if not group.trainer.envs.is_multi_agent:
                continue
            for policy, team in group.trainer.teams.items():
                by_member = counts.setdefault(policy, [0] * self._directory.size)
                for member in group.members:
                    by_member[member.index] = len(team.agents)
        return counts

    def _save_warm_start(self, job: _Job, recorder: Recorder) -> None:
        """Save iteration 0 with the weights of `init_from`, so that resuming doesn't need it."""
        weights = stack_members([self._warm_starts[member] for member in job.members])
        with closing(job.make_batch(weights)) as batch:
            arrays = batch.arrays()
        with processes.synchronized():
            recorder.save(job.members, Checkpoint(0, arrays))

    def _train_job(
        self,
        job: _Job,
        checkpoints: Checkpoints,
        recorder: Recorder,
        progress: Progress,
        callback: Callback | None,
    ) -> None:
        """Train one batch to its end, from its newest checkpoint if it has one."""
        batch, iteration = self._start_or_resume(job, checkpoints)
        with closing(batch):
            members = [job.group.members[row] for row in job.rows]
            with recorder.tracking(members):
                loop = Loop(batch, job.members, iteration, recorder, self._scheduler)
                loop.train(progress, callback)

    def _start_or_resume(self, job: _Job, checkpoints: Checkpoints) -> tuple[MemberBatch, int]:
        """Build the job's batch, from its checkpoint if any, and return it with its iteration.

        The host's copy of the checkpoint is freed on return.
        """
        checkpoint = checkpoints.load(job.members)
        if checkpoint is None:
            return job.make_batch(None), 0
        # Older formats don't store how far the schedules had come, so that is worked out.
        config = job.group.trainer.config
        planned_steps = self._previous_total_steps or config.total_steps
        arrays = migrate.with_progress(checkpoint.arrays, planned_steps // config.batch_steps)
        arrays = restore.complete(arrays, job.programs.abstract_state, job.group, job.rows)
        return job.make_batch(arrays), checkpoint.iteration
