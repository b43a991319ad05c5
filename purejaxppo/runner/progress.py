"""The progress bar, on standard error."""

import shutil
import sys
from collections.abc import Mapping

import numpy as np
from tqdm import tqdm

_LAYOUT = "{percentage:3.0f}%|{bar}| {desc}"
_MOST_POLICIES_SHOWN = 2


def is_watched() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


class Progress:
    """Return, speed and time left. By default it shows in a terminal or a notebook alone."""

    def __init__(self, total_steps: int, done: int, show: bool | None) -> None:
        if show is None:
            show = is_watched()
        self.is_shown = show
        columns, rows = shutil.get_terminal_size()
        self._bar = tqdm(
            total=total_steps, initial=done, disable=not show, bar_format=_LAYOUT,
            ncols=columns - 1, nrows=rows,
        )  # fmt: skip
        self._steps, self._seconds = 0, 0.0
        self._returns: dict[str, float] = {}

    def say(self, text: str) -> None:
        self._bar.set_description_str(text)

    def update(self, steps: int, seconds: float, metrics: Mapping[str, np.ndarray]) -> None:
        """`metrics` are [members, iterations], from the latest `steps`, which took `seconds`."""
        for name, returns in metrics.items():
            if name.endswith("episode_return") and np.isfinite(returns).any():
                self._returns[name.replace("episode_return", "return")] = np.nanmean(returns)
        if self._bar.disable:
            return
        self._bar.n += steps
        self._steps, self._seconds = self._steps + steps, self._seconds + seconds
        speed = self._steps / self._seconds
        left = (self._bar.total - self._bar.n) / speed
        shown = list(self._returns.items())[:_MOST_POLICIES_SHOWN]
        parts = [f"{name} {value:.4g}" for name, value in shown]
        parts += [f"{tqdm.format_sizeof(speed)} steps/s", f"{tqdm.format_interval(left)} left"]
        self.say(", ".join(parts))

    def close(self) -> None:
        self._bar.close()
