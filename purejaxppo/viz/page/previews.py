"""The replay, a short video of one episode. Unless asked to, it runs no code that a run names."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from purejaxppo.analysis.comparison import as_text
from purejaxppo.analysis.tables import env_sources
from purejaxppo.config import UsageError
from purejaxppo.experiment import definition
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.viz.video.encoding import MEDIA_TYPES, data_url

if TYPE_CHECKING:
    from purejaxppo.runner.saved import SavedMembers

_SECONDS = 10
_LARGEST_SAVED_VIDEO = 3e6  # in bytes


def identity(directory: RunDirectory) -> str:
    """A text that stays the same while a run trains, and differs for a new run in its folder."""
    return str((directory.path / "experiment.toml").stat().st_mtime_ns)


class Previews:
    """Makes short replays. Only with `run_code` does it run the user's code that a run names."""

    def __init__(self, run_code: bool) -> None:
        self._run_code = run_code
        # These are kept so that each run compiles once. The key tells if the run has been replaced.
        self._saved: dict[Path, tuple[str, SavedMembers]] = {}

    def make(self, directory: RunDirectory, member: int) -> dict[str, Any]:
        """A replay's `text`, its `image` if there is one, and its `member` if that is known."""
        try:
            return self._play(directory, member)
        except UsageError as error:
            return _saved_video(directory.path) or {"text": str(error)}
        # The curves matter more than the replay, whatever an environment's code may raise.
        except Exception as error:
            return {"text": f"The replay failed with {type(error).__name__}: {error}"}

    def _play(self, directory: RunDirectory, member: int) -> dict[str, Any]:
        """Record one episode of the member, or of another if it has no checkpoint yet."""
        experiment = definition.reopen(
            directory.path, directory.manifest["experiment"], {}, self._run_code
        )
        member = _member_with_checkpoint(directory, member)
        from purejaxppo.viz.video import replay  # here, since it imports JAX

        saved = self._saved_members(directory, experiment)
        trainer, state, steps = saved.state(member, best=False)
        evaluation = saved.evaluation(member)
        played = replay.record(trainer, state, evaluation, ".webp", seconds=_SECONDS)
        who = _describe_member(directory, experiment, member)
        how = "playing greedily" if evaluation.greedy else "sampling its actions"
        return {
            "member": member,
            "image": data_url(played.content, ".webp"),
            "text": f"{who} after {steps:,} steps, {how} for up to {_SECONDS} seconds.",
        }

    def _saved_members(self, directory: RunDirectory, experiment: Experiment) -> "SavedMembers":
        """The object that rebuilds the run's members. It is reused until the run is replaced."""
        from purejaxppo.runner.saved import SavedMembers

        key = repr((identity(directory), experiment.table()))
        cached_key, saved = self._saved.get(directory.path, (None, None))
        if saved is None or cached_key != key:
            saved = SavedMembers(directory, experiment, self._run_code)
            self._saved[directory.path] = key, saved
        return saved


def _member_with_checkpoint(directory: RunDirectory, preferred: int) -> int:
    """The preferred member, or else the first one in the same environment that can be played."""
    envs = env_sources(directory)
    for member in (preferred, *range(directory.size)):
        if envs[member] == envs[preferred] and directory.checkpoints.stored([member]):
            return member
    raise UsageError("There is no checkpoint to play yet.")


def _describe_member(directory: RunDirectory, experiment: Experiment, member: int) -> str:
    labels = []
    # With population-based training, a member no longer has the swept values that it began with.
    if not experiment.options.pbt_every:
        for name in experiment.sweep:
            labels.append(f"{name} = {as_text(directory.labels[name][member])}")
    labels.append(f"seed {directory.labels['seed'][member]}")
    return f"Member {member} ({', '.join(labels)})"


def _saved_video(folder: Path) -> dict[str, str] | None:
    """The newest small GIF or WebP that was saved in the run's folder, if there is one."""
    images = []
    for path in folder.glob("videos/*"):
        is_image = MEDIA_TYPES.get(path.suffix, "").startswith("image/")
        if not is_image or not path.resolve().is_relative_to(folder.resolve()):
            continue
        if path.stat().st_size < _LARGEST_SAVED_VIDEO:
            images.append(path)
    if not images:
        return None
    newest = max(images, key=lambda path: path.stat().st_mtime)
    return {
        "image": data_url(newest.read_bytes(), newest.suffix),
        "text": f"Saved as {newest.name}.",
    }
