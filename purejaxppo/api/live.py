"""A run's learning curve in a notebook, drawn anew while it trains."""

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

from purejaxppo.api.results import Run

_LEAST_PAUSE = 2.0  # In seconds. New rows of metrics aren't written more often than this.
_PAUSE_TO_DRAWING = 20  # A pause is this many times as long as the drawing before it took.


def in_notebook() -> bool:
    """Whether pictures can be shown. IPython in a terminal has no kernel, and can't show them."""
    if "ipykernel" not in sys.modules:
        return False
    return hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class LiveCurve:
    """One picture in a notebook's cell, which shows `Run.plot` of a run that is training.

    Args:
        read_run: Reads the run from its folder, so a resumed run's curve has its beginning too.
    """

    def __init__(self, read_run: Callable[[], Run]) -> None:
        self._read_run = read_run
        self._has_failed = False
        self._output: Any = None  # IPython's handle on the picture, once it has been shown.
        self._next_draw_time = time.perf_counter() + _LEAST_PAUSE

    def draw_if_due(self) -> None:
        """Draw the curve, unless the pause after the last drawing hasn't ended."""
        started = time.perf_counter()
        if started < self._next_draw_time:
            return
        is_first = self._output is None
        self.draw()
        finished = time.perf_counter()
        pause = _LEAST_PAUSE
        if not is_first:  # The first drawing is slow only because it imports Matplotlib.
            pause = max(pause, _PAUSE_TO_DRAWING * (finished - started))
        self._next_draw_time = finished + pause

    def draw(self) -> None:
        """Draw the curve now, if the run has any metrics yet."""
        if self._has_failed:
            return
        try:
            run = self._read_run()
            if len(run.metrics) > 0:
                self._show(run)
        except Exception as error:  # No failure to draw may end the training.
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
