"""The policies that `keep_every` keeps: `MEMBER/STEP.npz`, each whole or absent."""

import io
from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from purejaxppo.config import UsageError, settings
from purejaxppo.config.writing import write_file, writing
from purejaxppo.runs.checkpoints import Arrays, read_arrays, write_arrays

_MOST_STEPS_LISTED = 24


class KeptPolicies:
    """A file for each member, since the batches that members train in may change on a resume."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def steps(self, member: int) -> list[int]:
        files = (self._folder / str(member)).glob("*.npz")
        return sorted(int(file.stem) for file in files if file.stem.isdecimal())

    def save(self, members: Sequence[int], step: int, arrays: Arrays) -> None:
        """`arrays` have a row for each of `members`."""
        for row, member in enumerate(members):
            content = io.BytesIO()
            write_arrays(content, {name: x[row] for name, x in arrays.items()})
            write_file(self._path(member, step), content.getvalue())

    def load(self, members: Sequence[int], step: int) -> Arrays:
        each = [self._read(member, step) for member in members]
        return {name: np.stack([own[name] for own in each]) for name in each[0]}

    def require(self, member: int, step: int) -> Path:
        step = settings.whole(0, 2**63 - 1)("step", step)
        if (path := self._path(member, step)).is_file():
            return path
        steps, who = [*map(str, self.steps(member))], f"Member {member} of {self._folder.parent}"
        if not steps:
            raise UsageError(f"{who} has kept no policies. Train with keep_every, or drop step.")
        if len(steps) > _MOST_STEPS_LISTED:
            steps[_MOST_STEPS_LISTED - 2 : -2] = ["..."]
        raise UsageError(f"{who} kept no policy at step {step}. It has: {', '.join(steps)}.")

    def rewind(self, steps: np.ndarray) -> None:
        """Drop each member's policies beyond `steps` [members], which will be trained again."""
        for member, last in enumerate(steps) if self._folder.is_dir() else ():
            with writing(self._folder):
                for step in (step for step in self.steps(member) if step > last):
                    self._path(member, step).unlink()

    def _read(self, member: int, step: int) -> Arrays:
        path = self.require(member, step)
        try:
            return read_arrays(path)
        except (OSError, EOFError, ValueError, BadZipFile) as error:
            raise UsageError(f"{path} is damaged. Choose another step.") from error

    def _path(self, member: int, step: int) -> Path:
        return self._folder / str(member) / f"{step}.npz"
