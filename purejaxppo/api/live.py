"""A run's learning curve in a notebook, drawn anew while it trains."""

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

from purejaxppo.api.results import Run

_LEAST_PAUSE = 2.0  # seconds: rows reach the folder no more often
_PAUSE_TO_DRAWING = 20  # so that drawing takes at most a twentieth of the time


def in_notebook() -> bool:
    """In a terminal's IPython there is no kernel, and so nowhere to show a picture."""
    return "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class LiveCurve:
    """It shows `Run.plot` of the folder, so a resumed run's curve has its beginning."""

    def __init__(self, read_run: Callable[[], Run]) -> None:
        self._read_run, self._has_failed = read_run, False
        self._output: Any = None  # the cell's one picture
        self._due = time.perf_counter() + _LEAST_PAUSE

    def draw_if_due(self) -> None:
        if (started := time.perf_counter()) >= self._due:
            is_first = self._output is None  # its time is mostly that of imports
            self.draw()
            now = time.perf_counter()
            pause = 0 if is_first else _PAUSE_TO_DRAWING * (now - started)
            self._due = now + max(pause, _LEAST_PAUSE)

    def draw(self) -> None:
        try:
            if not self._has_failed and len((run := self._read_run()).metrics):
                self._show(run)
        except Exception as error:  # a picture is never worth a run
            self._has_failed = True
            warnings.warn(
                f"The live curve failed, and training goes on without it: {error}",
                RuntimeWarning,
                stacklevel=2,
            )

    def _show(self, run: Run) -> None:
        from IPython.display import Image, display

        from purejaxppo.viz.figure import as_picture

        picture = Image(as_picture(run.plot(), "png", dpi=100))
        if self._output is None:
            self._output = display(picture, display_id=True)
        else:
            self._output.update(picture)
