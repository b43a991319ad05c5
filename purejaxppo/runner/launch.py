"""Starting and resuming a run in its folder, for the command and for Python alike."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from purejaxppo.config import UsageError, algorithms, local_path, settings
from purejaxppo.config.options import is_given_policy, is_run
from purejaxppo.experiment import definition, rerun
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.runner import processes
from purejaxppo.runs import files
from purejaxppo.runs.directory import MANIFEST, RunDirectory

if TYPE_CHECKING:
    from purejaxppo.runner.loop import Callback
    from purejaxppo.runner.scheduler import Scheduler


class Launch(NamedTuple):
    """A run whose folder this process, or the first of several, holds for writing."""

    experiment: Experiment
    directory: RunDirectory

    def train(
        self,
        scheduler: "Scheduler | None",
        progress: bool | None = None,
        callback: "Callback | None" = None,
        announce: Callable[[str], None] = lambda path: None,
        strict: bool = True,
    ) -> None:
        """`announce` is told the devices and kernels in use, once the settings have passed."""
        # These are slow to import, and the folder comes first.
        from purejaxppo.runner import advice
        from purejaxppo.runner.training import Training

        training = Training(self.experiment, self.directory, scheduler, strict)
        if processes.is_writer():
            announce(advice.describe_path(training.programs))
            for sentence in advice.warnings_for(self.experiment.members, training.programs):
                warnings.warn(sentence, RuntimeWarning, stacklevel=4)
        training.run(progress if processes.is_writer() else False, callback, self._keep_changes)

    def _keep_changes(self) -> None:
        described = definition.describe(self.experiment)
        is_changed = described != self.directory.manifest["experiment"]
        if processes.is_writer() and (
            is_changed or definition.has_edits(self.experiment, self.directory.path)
        ):
            definition.keep(self.experiment, self.directory.path)
            self.directory.manifest["experiment"] = described
            self.directory.save_manifest()


class Rerun(NamedTuple):
    """What a launch does with a folder that has been begun."""

    resume: bool = False
    use_edits: bool = False

    def goes_on(self, out: files.Folder | None, manifest: str) -> bool:
        settings.switch("use_edits", self.use_edits)
        if not settings.switch("resume", self.resume):
            if self.use_edits:
                raise UsageError("use_edits has no effect without resume. Set that too.")
            return False
        if out is None:
            raise UsageError("resume needs a folder to look for the run in. Name it with out.")
        # All have looked before the first one writes there.
        return bool(processes.highest([(local_path(out) / manifest).exists()])[0])


def launching(
    experiment: Experiment, out: files.Folder | None, name: str, again: Rerun
) -> AbstractContextManager[Launch]:
    """Start the experiment, or if `again` allows it, go on with it where `out` holds it."""

    def same_experiment(directory: RunDirectory) -> Experiment:
        described = directory.manifest["experiment"]
        return rerun.continued(experiment, directory.path, described, again.use_edits)

    if again.goes_on(out, MANIFEST) and out is not None:
        return _holding(out, same_experiment)
    return starting(experiment, out, name)


@contextmanager
def starting(experiment: Experiment, out: files.Folder | None, name: str) -> Iterator[Launch]:
    experiment = _with_the_sources_scaling(experiment)
    members = experiment.members
    labels = {"member": [m.index for m in members], "seed": [m.seed for m in members]}
    labels |= {name: [m.swept[name] for m in members] for name in experiment.sweep}
    manifest = {
        "format": files.FORMAT,
        "launches": [],
        "experiment": definition.describe(experiment),
        "members": settings.plain(labels),
        "diagnostics": algorithms.diagnostics(experiment.algorithms),
    }
    if out is None and jax.distributed.is_initialized():
        raise UsageError("Several processes need one folder that all can read. Name it with out.")
    with ExitStack() as held:
        with processes.together():
            path = held.enter_context(files.claimed(out, name)) if processes.is_writer() else out
            assert path is not None
            directory = RunDirectory(path, manifest)
            if processes.is_writer():
                definition.keep(experiment, directory.path)
                directory.save_manifest()
        yield Launch(experiment, directory)


def resuming(path: files.Folder, changes: Mapping[str, Any]) -> AbstractContextManager[Launch]:
    return _holding(path, lambda directory: reopened(directory, changes))


@contextmanager
def _holding(
    path: files.Folder, experiment_of: Callable[[RunDirectory], Experiment]
) -> Iterator[Launch]:
    with ExitStack() as held:
        with processes.together():
            path = RunDirectory(path).path
            if processes.is_writer():
                held.enter_context(files.locked(path))
        directory = RunDirectory(path)  # as its last writer left it
        yield Launch(experiment_of(directory), directory)


def reopened(directory: RunDirectory, changes: Mapping[str, Any]) -> Experiment:
    return definition.reopen(directory.path, directory.manifest["experiment"], changes)


def _with_the_sources_scaling(experiment: Experiment) -> Experiment:
    """The weights of `init_from` need the rules that they were trained with."""
    init_from = experiment.options.init_from
    if not init_from or "scaling" in experiment.sweep:
        return experiment
    if is_given_policy(init_from):
        from purejaxppo.trainer.policy import scaling_of

        rules = scaling_of(init_from)
    elif not is_run(init_from):
        from purejaxppo.trainer.policy_file import read_policy

        rules = next(iter(read_policy(Path(init_from)).networks.values()))["settings"]["scaling"]
    else:
        rules = RunDirectory(init_from).option("scaling")
    return (
        dataclasses.replace(experiment, settings=experiment.settings | {"scaling": rules})
        if rules
        else experiment
    )
