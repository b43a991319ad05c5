"""The policies that the option `keep_every` saves during training, as `MEMBER/STEP.npz`."""

import io
from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from purejaxppo.config import UsageError, settings
from purejaxppo.config.writing import write_file, writing
from purejaxppo.runs.checkpoints import Arrays, read_arrays, stack_members, write_arrays

_MAX_STEPS_LISTED = 24


class KeptPolicies:
    """Reads and writes the files of the policies that `keep_every` saves.

    Each file holds one member, because resuming may change which members train together.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def steps(self, member: int) -> list[int]:
        """The steps at which this member's policy was kept, in ascending order."""
        files = (self._folder / str(member)).glob("*.npz")
        return sorted(int(file.stem) for file in files if file.stem.isdecimal())

    def save(self, members: Sequence[int], step: int, arrays: Arrays) -> None:
        """Write a file for each of `members`, from `arrays` [members, ...]."""
        for row, member in enumerate(members):
            content = io.BytesIO()
            write_arrays(content, {name: array[row] for name, array in arrays.items()})
            write_file(self._path(member, step), content.getvalue())

    def load(self, members: Sequence[int], step: int) -> Arrays:
        """The arrays [members, ...] of the policies that were kept at `step`."""
        return stack_members([self._read(member, step) for member in members])

    def require(self, member: int, step: int) -> Path:
        """Return the policy's file, or raise a `UsageError` that lists the steps that have one."""
        step = settings.whole(0, 2**63 - 1)("step", step)
        path = self._path(member, step)
        if path.is_file():
            return path
        who = f"Member {member} of {self._folder.parent}"
        steps = [str(kept_step) for kept_step in self.steps(member)]
        if not steps:
            raise UsageError(f"{who} has kept no policies. Train with keep_every, or drop step.")
        if len(steps) > _MAX_STEPS_LISTED:
            steps = [*steps[: _MAX_STEPS_LISTED - 2], "...", *steps[-2:]]
        raise UsageError(f"{who} kept no policy at step {step}. It has: {', '.join(steps)}.")

    def rewind(self, steps: np.ndarray) -> None:
        """Delete each member's policies beyond `steps` [members], which will be trained again."""
        if not self._folder.is_dir():
            return
        with writing(self._folder):
            for member, last_step in enumerate(steps):
                for step in self.steps(member):
                    if step > last_step:
                        self._path(member, step).unlink()

    def _read(self, member: int, step: int) -> Arrays:
        path = self.require(member, step)
        try:
            return read_arrays(path)
        except (OSError, EOFError, ValueError, BadZipFile) as error:
            raise UsageError(f"{path} is damaged. Choose another step.") from error

    def _path(self, member: int, step: int) -> Path:
        return self._folder / str(member) / f"{step}.npz"
