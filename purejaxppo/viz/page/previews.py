"""The replay that a page shows. Unless asked to, it runs no code that a run names."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from purejaxppo.analysis.comparison import as_text
from purejaxppo.analysis.tables import env_sources
from purejaxppo.config import UsageError
from purejaxppo.experiment import definition
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.viz.video.encoding import MEDIA_TYPES, data_address

if TYPE_CHECKING:
    from purejaxppo.runner.saved import SavedMembers

_SECONDS = 10
_LARGEST_SAVED_VIDEO = 3e6


def identity(directory: RunDirectory) -> str:
    """Tells a run from an earlier one of the same name, and stays as it trains."""
    return str((directory.path / "experiment.toml").stat().st_mtime_ns)


class Previews:
    def __init__(self, run_code: bool) -> None:
        self._run_code = run_code
        # Kept, so that each run compiles once. The text says which run the folder then held.
        self._saved: dict[Path, tuple[str, SavedMembers]] = {}

    def make(self, directory: RunDirectory, member: int) -> dict[str, Any]:
        """`text`, an `image` if there is one, and the `member` in it if that is known."""
        try:
            return self._play(directory, member)
        except UsageError as error:
            return _saved_video(directory.path) or {"text": str(error)}
        # The curves matter more than the replay, whatever an environment's code may raise.
        except Exception as error:
            return {"text": f"The replay failed with {type(error).__name__}: {error}"}

    def _play(self, directory: RunDirectory, member: int) -> dict[str, Any]:
        experiment = definition.reopen(
            directory.path, directory.manifest["experiment"], {}, self._run_code
        )
        envs = env_sources(directory)
        has_checkpoint = (
            each
            for each in (member, *range(directory.size))
            if envs[each] == envs[member] and directory.checkpoints.stored([each])
        )
        if (member := next(has_checkpoint, -1)) < 0:
            raise UsageError("There is no checkpoint to play yet.")
        from purejaxppo.runner.saved import SavedMembers
        from purejaxppo.viz.video import replay

        key = repr((identity(directory), experiment.table()))
        if self._saved.get(directory.path, [None])[0] != key:
            self._saved[directory.path] = key, SavedMembers(directory, experiment, self._run_code)
        saved = self._saved[directory.path][1]
        (trainer, state, steps), evaluation = (
            saved.state(member, best=False),
            saved.evaluation(member),
        )
        played = replay.record(trainer, state, evaluation, ".webp", seconds=_SECONDS)
        # A population's members have left the settings that they began with.
        swept = [] if experiment.options.pbt_every else experiment.sweep
        labels = [f"{name} = {as_text(directory.labels[name][member])}" for name in swept]
        labels.append(f"seed {directory.labels['seed'][member]}")
        who = f"Member {member} ({', '.join(labels)})"
        how = "playing greedily" if evaluation.greedy else "sampling its actions"
        return {
            "member": member,
            "image": data_address(played.content, ".webp"),
            "text": f"{who} after {steps:,} steps, {how} for up to {_SECONDS} seconds.",
        }


def _saved_video(folder: Path) -> dict[str, str] | None:
    images = [
        path
        for path in folder.glob("videos/*")
        if MEDIA_TYPES.get(path.suffix, "").startswith("image/")
        and path.resolve().is_relative_to(folder.resolve())
        and path.stat().st_size < _LARGEST_SAVED_VIDEO
    ]
    if not images:
        return None
    newest = max(images, key=lambda path: path.stat().st_mtime)
    return {
        "image": data_address(newest.read_bytes(), newest.suffix),
        "text": f"Saved as {newest.name}.",
    }
