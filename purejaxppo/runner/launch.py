"""Starting and resuming a run in its folder, for the command and for Python alike.

A launch is one start or one resumption of a run. The manifest is the file `run.json`, which says
what the run trains. Of several processes, only the first writes to the folder.
"""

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
    """A run that is ready to train. This process, or the first of several, holds its lock."""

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
        """Train every member that has steps left.

        Args:
            scheduler: What changes members during training, as population-based training does.
            progress: Whether to show a progress bar. None shows one in a terminal or a notebook.
            callback: It gets each chunk's rows of metrics, and may return True to end that batch.
            announce: It gets a description of the devices and kernels, once the checks have passed.
            strict: If False, the settings that `Trainer.refuse` would refuse are allowed.
        """
        # These are slow to import, so they wait until the run's folder exists.
        from purejaxppo.runner import advice
        from purejaxppo.runner.training import Training

        training = Training(self.experiment, self.directory, scheduler, strict)
        if processes.is_writer():
            announce(advice.describe_hardware(training.programs))
            for sentence in advice.warnings_for(self.experiment.members, training.programs):
                warnings.warn(sentence, RuntimeWarning, stacklevel=4)
        show_progress = progress if processes.is_writer() else False
        training.run(show_progress, callback, self._save_changed_experiment)

    def _save_changed_experiment(self) -> None:
        """Store the experiment again, if its settings or its code were changed on resuming."""
        described = definition.describe(self.experiment)
        if not processes.is_writer():
            return
        has_new_settings = described != self.directory.manifest["experiment"]
        if has_new_settings or definition.has_edits(self.experiment, self.directory.path):
            definition.keep(self.experiment, self.directory.path)
            self.directory.manifest["experiment"] = described
            self.directory.save_manifest()


class Rerun(NamedTuple):
    """The user's choice of what happens if the folder `out` already holds a run or a study."""

    resume: bool = False  # Continue it, instead of refusing the folder.
    use_edits: bool = False  # Continue it even if the task or the code has been edited since.

    def goes_on(self, out: files.Folder | None, manifest: str) -> bool:
        """Whether to continue the run or study in `out`, and not to start a new one.

        That is so if `resume` is set and `out` has a file with the name `manifest`.
        """
        settings.switch("use_edits", self.use_edits)
        if not settings.switch("resume", self.resume):
            if self.use_edits:
                raise UsageError("use_edits has no effect without resume. Set that too.")
            return False
        if out is None:
            raise UsageError("resume needs a folder to look for the run in. Name it with out.")
        exists = (local_path(out) / manifest).exists()
        # This also waits until all processes have looked, before the first one writes there.
        return bool(processes.all_reduce_max(exists))


def launching(
    experiment: Experiment, out: files.Folder | None, name: str, again: Rerun
) -> AbstractContextManager[Launch]:
    """Resume the run in `out` if there is one and `again` allows it, or else start a new run."""

    def continued_experiment(directory: RunDirectory) -> Experiment:
        described = directory.manifest["experiment"]
        return rerun.continued(experiment, directory.path, described, again.use_edits)

    if again.goes_on(out, MANIFEST):
        assert out is not None
        return _locking_existing_run(out, continued_experiment)
    return starting(experiment, out, name)


@contextmanager
def starting(experiment: Experiment, out: files.Folder | None, name: str) -> Iterator[Launch]:
    """Make the folder of a new run, and keep it locked within the `with` block.

    Args:
        experiment: What the run trains.
        out: The folder, which must be new or empty. With None, one is made under `runs`.
        name: The start of that folder's name, if `out` is None.
    """
    experiment = _inherit_scaling(experiment)
    manifest = _new_manifest(experiment)
    if out is None and jax.distributed.is_initialized():
        raise UsageError("Several processes need one folder that all can read. Name it with out.")
    with ExitStack() as stack:
        with processes.synchronized():
            if processes.is_writer():
                path = stack.enter_context(files.claimed(out, name))
                directory = RunDirectory(path, manifest)
                definition.keep(experiment, directory.path)
                directory.save_manifest()
            else:
                assert out is not None
                directory = RunDirectory(out, manifest)
        yield Launch(experiment, directory)


def resuming(path: files.Folder, changes: Mapping[str, Any]) -> AbstractContextManager[Launch]:
    """Reopen the run at `path` with `changes` to its settings, and lock it within the block."""
    return _locking_existing_run(path, lambda directory: reopened(directory, changes))


def reopened(directory: RunDirectory, changes: Mapping[str, Any]) -> Experiment:
    """The experiment that a run has stored, with `changes` to its settings."""
    return definition.reopen(directory.path, directory.manifest["experiment"], changes)


@contextmanager
def _locking_existing_run(
    path: files.Folder, experiment_of: Callable[[RunDirectory], Experiment]
) -> Iterator[Launch]:
    """Lock the run at `path` within the block, and yield it with `experiment_of(directory)`."""
    with ExitStack() as stack:
        with processes.synchronized():
            path = RunDirectory(path).path  # This refuses a folder that holds no run.
            if processes.is_writer():
                stack.enter_context(files.locked(path))
        # It is read again, since another process may have written to it until it was locked.
        directory = RunDirectory(path)
        yield Launch(experiment_of(directory), directory)


def _new_manifest(experiment: Experiment) -> dict[str, Any]:
    """The content of a new run's `run.json`: its settings, and each member's seed and values."""
    members = experiment.members
    labels = {
        "member": [member.index for member in members],
        "seed": [member.seed for member in members],
    }
    for name in experiment.sweep:
        labels[name] = [member.swept[name] for member in members]
    return {
        "format": files.FORMAT,
        "launches": [],
        "experiment": definition.describe(experiment),
        "members": settings.plain(labels),
        "diagnostics": algorithms.diagnostics(experiment.algorithms),
    }


def _inherit_scaling(experiment: Experiment) -> Experiment:
    """Take the setting `scaling` from `init_from`, whose weights expect inputs scaled that way."""
    init_from = experiment.options.init_from
    if not init_from or "scaling" in experiment.sweep:
        return experiment
    if is_given_policy(init_from):
        from purejaxppo.trainer.policy import scaling_of

        scaling = scaling_of(init_from)
    elif is_run(init_from):
        scaling = RunDirectory(init_from).option("scaling")
    else:
        from purejaxppo.trainer.policy_file import read_policy

        networks = read_policy(Path(init_from)).networks
        first_network = next(iter(networks.values()))
        scaling = first_network["settings"]["scaling"]
    if not scaling:
        return experiment
    return dataclasses.replace(experiment, settings=experiment.settings | {"scaling": scaling})
