"""The progress bar, on standard error."""

import shutil
import sys
from collections.abc import Mapping

import numpy as np
from tqdm import tqdm

_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {desc}"
_MAX_POLICIES_SHOWN = 2


def is_watched() -> bool:
    """Whether a person is likely to see the output, in a terminal or a notebook."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


class Progress:
    """A bar with the latest return, the speed and the time left.

    Args:
        total_steps: The steps of the whole run, summed over its members.
        done: How many of those were trained before this launch.
        show: Whether to draw the bar. None draws it in a terminal or a notebook.
    """

    def __init__(self, total_steps: int, done: int, show: bool | None) -> None:
        if show is None:
            show = is_watched()
        self.is_shown = show
        columns, rows = shutil.get_terminal_size()
        self._bar = tqdm(
            total=total_steps,
            initial=done,
            disable=not show,
            bar_format=_BAR_FORMAT,
            ncols=columns - 1,
            nrows=rows,
        )
        # The speed is measured over this launch alone.
        self._timed_steps = 0
        self._timed_seconds = 0.0
        self._returns: dict[str, float] = {}

    def say(self, text: str) -> None:
        """Show `text` beside the bar."""
        self._bar.set_description_str(text)

    def update(self, steps: int, seconds: float, metrics: Mapping[str, np.ndarray]) -> None:
        """Advance the bar by `steps`, which took `seconds`. `metrics`: [members, iterations]."""
        for name, values in metrics.items():
            if name.endswith("episode_return") and np.isfinite(values).any():
                self._returns[name.replace("episode_return", "return")] = np.nanmean(values)
        if self._bar.disable:
            return
        self._bar.n += steps
        self._timed_steps += steps
        self._timed_seconds += seconds
        speed = self._timed_steps / self._timed_seconds
        seconds_left = (self._bar.total - self._bar.n) / speed

        shown_returns = list(self._returns.items())[:_MAX_POLICIES_SHOWN]
        texts = [f"{name} {value:.4g}" for name, value in shown_returns]
        texts.append(f"{tqdm.format_sizeof(speed)} steps/s")
        texts.append(f"{tqdm.format_interval(seconds_left)} left")
        self.say(", ".join(texts))

    def close(self) -> None:
        """End the bar's line. It is safe to call this twice."""
        self._bar.close()
