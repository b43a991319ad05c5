"""Training a run's members in batches, from wherever its checkpoints stand."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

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
from purejaxppo.runs.checkpoints import Arrays, Checkpoint
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.runs.trackers import check_trackers


class _Job(NamedTuple):
    group: MemberGroup
    programs: Programs
    members: list[int]

    def batch(self, arrays: Arrays | None) -> MemberBatch:
        return MemberBatch(
            self.programs, self.group.inputs, self.group.rows_of(self.members), arrays
        )

    def resume(self, arrays: Arrays) -> MemberBatch:
        rows = self.group.rows_of(self.members)
        return self.batch(restore.complete(arrays, self.programs.abstract_state, self.group, rows))


class Training:
    """Construction finds every mistake that it can without compiling, and writes nothing."""

    def __init__(
        self,
        experiment: Experiment,
        directory: RunDirectory,
        scheduler: Scheduler | None,
        strict: bool = True,
    ) -> None:
        self._directory, self._options, self._scheduler = directory, experiment.options, scheduler
        self._planned_steps = directory.option("total_steps")  # before this launch
        check_trackers(self._options)
        refuse_missing_objects(experiment.table())
        self._prng_impl = directory.prng_impl
        self._given = GivenPolicies(directory.path)
        self._has_begun = bool(directory.manifest["launches"])
        # Without `use_edits`, the record makes sure that a run which has begun is unchanged.
        self._is_unchanged = self._has_begun and not experiment.use_edits
        trainers = Trainers(
            self._prng_impl,
            self._options.ranking,
            strict=strict and not self._is_unchanged,
            get_policy=self._given.get,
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
        self._steps = np.zeros(directory.size, np.int64)
        self._restored: set[int] = set()
        self._unfinished = [self._find_unfinished(group) for group in self._groups]
        self._starts: dict[int, Arrays] = {}  # from `init_from`, by member
        for group, programs, parts in self._to_do():
            programs.refuse_the_impossible()
            if self._options.init_from and any(part[0] not in self._restored for part in parts):
                self._starts |= starting_arrays(self._options, group)

    def _trace(self, group: MemberGroup, fingerprinter: records.Fingerprinter) -> None:
        """Add the group's programs and its record, once it has passed the stored one."""
        directory, member = self._directory, group.members[0].index
        records.check_layouts(directory, group)
        fingerprints = fingerprinter.of_training(group)
        programs = Programs(
            group, self._options, scheduler=self._scheduler, available=self._devices
        )
        fingerprints |= fingerprinter.of_evaluations(programs.evaluations)
        if self._is_unchanged:
            records.check_unchanged(directory.path, directory.fingerprints(member), fingerprints)
        self.programs.append(programs)
        self._records.append(records.make_record(directory, group, fingerprints, self._has_begun))

    def run(
        self, show_progress: bool | None, callback: Callback | None, begin: Callable[[], None]
    ) -> None:
        """`begin` is called once nothing can be refused any more."""
        total = sum(
            len(group.members) * group.trainer.config.iterations * group.trainer.config.batch_steps
            for group in self._groups
        )
        with closing(Progress(total, int(self._steps.sum()), show_progress)) as progress:
            progress.say("compiling" if self._to_do() else "finished before")
            jobs = [job for to_do in self._to_do() for job in self._in_batches(*to_do)]
            types = {
                name: x
                for each in self.programs
                for name, x in column_types(each, self._scheduler).items()
            }
            recorder = Recorder(self._directory, self._options, types)
            compile_seconds = sum(each.compile_seconds for each in {job.programs for job in jobs})
            processes.highest([0])  # all have read the folder before the first changes it
            with processes.together():
                begin()
                if processes.is_writer():
                    self._given.keep()
                self._directory.manifest["agents"] = self._count_agents()
                self._directory.manifest["records"] = self._records
                self._directory.manifest.pop("layouts", None)
                self._directory.manifest["prng_impl"] = self._prng_impl
                unfinished = [member for job in jobs for member in job.members]
                recorder.begin(self._steps, unfinished, compile_seconds, self._devices)
            self._save_warm_starts(jobs, recorder)

            checkpoints = self._directory.checkpoints
            if not processes.is_writer():  # to see what the first has just saved
                checkpoints = self._directory.read_checkpoints()
            for job in jobs:
                saved = checkpoints.load(job.members)
                iteration = saved.iteration if saved else 0
                members = [job.group.members[row] for row in job.group.rows_of(job.members)]
                with (
                    closing(
                        job.resume(self._with_progress(saved, job.group))
                        if saved
                        else job.batch(None)
                    ) as batch,
                    recorder.tracking(members),
                ):
                    del saved
                    Loop(batch, job.members, iteration, recorder, self._scheduler).train(
                        progress, callback
                    )

    def _with_progress(self, saved: Checkpoint, group: MemberGroup) -> Arrays:
        config = group.trainer.config
        planned = (self._planned_steps or config.total_steps) // config.batch_steps
        return migrate.with_progress(saved.arrays, planned)

    def _count_agents(self) -> dict[str, list[int]]:
        """How many agents follow each policy [members], which readers can't ask the environment."""
        counts: dict[str, list[int]] = defaultdict(lambda: [0] * self._directory.size)
        for group in self._groups:
            for name, team in (
                group.trainer.teams.items() if group.trainer.envs.is_multi_agent else ()
            ):
                for member in group.members:
                    counts[name][member.index] = len(team.agents)
        return dict(counts)

    def _save_warm_starts(self, jobs: list[_Job], recorder: Recorder) -> None:
        """Saved at once, the run no longer depends on the one that it started from."""
        for job in jobs:
            if self._starts and job.members[0] not in self._restored:
                own = [self._starts[member] for member in job.members]
                with closing(
                    job.batch({n: np.stack([x[n] for x in own]) for n in own[0]})
                ) as first:
                    arrays = first.arrays()
                with processes.together():
                    recorder.save(job.members, Checkpoint(0, arrays))
                del arrays  # it holds the large arrays on the devices

    def _to_do(self) -> list[tuple[MemberGroup, Programs, list[list[int]]]]:
        everything = zip(self._groups, self.programs, self._unfinished, strict=True)
        return [(group, programs, parts) for group, programs, parts in everything if parts]

    def _find_unfinished(self, group: MemberGroup) -> list[list[int]]:
        """Those of the group that have work left, in parts that stand at the same iteration."""
        checkpoints, config, unfinished = self._directory.checkpoints, group.trainer.config, []
        for members in checkpoints.together([member.index for member in group.members]):
            outcomes = [self._directory.summary["members"][member] for member in members]
            saved, stored = checkpoints.load(members), checkpoints.stored(members)
            # Before a first checkpoint comes the start. Any more is too much to give up unasked.
            if saved is None and len(stored) != 1 and (stored or outcomes[0]["steps"]):
                checkpoints.require(members)
            self._restored.update(members if saved else ())
            iteration = saved.iteration if saved else 0
            self._steps[members] = steps = iteration * config.batch_steps
            if iteration > config.iterations:
                raise UsageError(
                    f"total_steps = {config.total_steps}, but the run has already trained {steps}."
                )
            is_summed_up = all("eval_return" in x and x["steps"] == steps for x in outcomes)
            if iteration < config.iterations or not is_summed_up:
                unfinished.append(members)
        return unfinished

    def _in_batches(
        self, group: MemberGroup, programs: Programs, parts: list[list[int]]
    ) -> list[_Job]:
        """The size doesn't depend on what is left, so a resumed run has the same programs."""
        programs = programs.fitted(len(group.members))
        batches = self._directory.checkpoints.together([member.index for member in group.members])
        largest = max(map(len, batches))
        if largest < programs.size:  # it was begun with less memory
            programs = programs.resized(largest).fitted(largest)
        return [
            _Job(group, programs, members[start : start + programs.size])
            for members in parts
            for start in range(0, len(members), programs.size)
        ]
