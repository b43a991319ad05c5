"""Atari games in ALE's vector environment, which does the standard preprocessing in C++.

A *source* is an adapter that builds simulators. A *fault* is a message that says why training would
go wrong.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import ale_py
import numpy as np
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv

from purejaxppo.config import UsageError, check_options, unknown_name
from purejaxppo.environments.adapters.gymnasium import partial_games_fault
from purejaxppo.environments.adapters.gymnasium_vector import Vector, VectorSource

_FRAMES_A_SECOND = 60
_SINGLE_LIVES = (
    "Returns would be those of single lives. The atari extension ends an episode at a lost life "
    "for learning alone."
)
# The options that an id doesn't take, each with the reason.
_REFUSED_OPTIONS = {
    "num_envs": "Set num_envs itself.",
    "autoreset_mode": "The trainer restarts the games.",
    "episodic_life": _SINGLE_LIVES,
    "life_loss_info": _SINGLE_LIVES,
}


class AtariSource(VectorSource):
    """Builds ALE's vector environments."""

    def __init__(
        self, build: Callable[..., Any], first: Any, is_users_instance: bool = False
    ) -> None:
        super().__init__(build, first, is_users_instance)
        self.has_time_limit = True
        options = getattr(build, "keywords", {})  # where `build` is a `partial`
        self.frames_a_second = _FRAMES_A_SECOND / options.get("frameskip", 4)

    def wrap(self, envs: Any) -> Vector:
        return _Games(self, envs)

    def for_video(self) -> "AtariSource":
        return self


class _SizedSource(AtariSource):
    """A source for an id such as `ale/pong`. Its `build(count)` makes any number of games."""

    def __init__(self, build: Callable[..., Any]) -> None:
        super().__init__(build, build(1))
        self.size = None

    def open(self, count: int) -> Vector:
        return self.wrap(self.build(count))


class _Games(Vector):
    """Atari games that step together in one `AtariVectorEnv`."""

    def reset_all(self, seeds: Sequence[int]) -> tuple[Any, Any]:
        return self.envs.reset(seed=np.array(seeds))

    def can_reset_rows(self) -> bool:
        return self.envs is self.envs.unwrapped

    def close(self) -> None:
        """Close the games, and drop our reference to ALE's C++ object so that it is freed.

        ALE's own `close` frees nothing, and it reports at exit whatever is still alive.
        """
        super().close()
        if not self.source.is_users_instance:
            vars(self.envs.unwrapped).pop("ale", None)

    def render(self) -> np.ndarray:
        """The first game's newest observed frame, as RGB. ALE's vector environment can't draw."""
        frame = self.obs[0, -1]
        return frame if frame.ndim == 3 else np.stack([frame] * 3, -1)


def from_function(build: Callable[..., Any], first: Any) -> AtariSource:
    """An adapter for the user's function that builds an `AtariVectorEnv`.

    A built one doesn't show its options, such as whether it clips rewards. So this builds it once
    more, and meanwhile replaces the class in ALE that receives them.
    """
    interface = ale_py.ALEVectorInterface
    faults = []

    def check_options_and_build(**options: Any) -> Any:
        faults.extend(_faults_of_options(options))
        return interface(**options)

    vars(ale_py)["ALEVectorInterface"] = check_options_and_build
    try:
        source = AtariSource(build, build())
    finally:
        vars(ale_py)["ALEVectorInterface"] = interface
    source.faults = [*faults, *source.faults]
    return source


def adapt(envs: Any) -> AtariSource:
    """An adapter for an `AtariVectorEnv` that the user has built."""
    source = AtariSource(lambda: envs, envs, is_users_instance=True)
    source.faults = [
        "An AtariVectorEnv doesn't show whether it clips rewards, as it does by default, so its "
        "scores may be false. Pass ale/NAME, or a function that builds it with "
        "reward_clipping=False."
    ]
    return source


def _faults_of_options(options: Mapping[str, Any]) -> list[str]:
    """A message for each option that is on and makes returns differ from whole games' scores."""
    faults = []
    for option in ("reward_clipping", "episodic_life", "life_loss_info"):
        if options.get(option):
            faults.append(partial_games_fault(f"{option}=True"))
    return faults


def make(name: str, /, **options: Any) -> AtariSource:
    """The game `ale/NAME`. `options` go to `AtariVectorEnv`, and rewards aren't clipped."""
    if name not in roms.get_all_rom_ids():
        raise unknown_name("Atari game", name, roms.get_all_rom_ids())
    for option in options:
        if option in _REFUSED_OPTIONS:
            raise UsageError(f"ale/{name} takes no option {option}. {_REFUSED_OPTIONS[option]}")
    check_options(partial(AtariVectorEnv, name, 1), options, f"ale/{name}")
    options.setdefault("reward_clipping", False)
    source = _SizedSource(partial(AtariVectorEnv, name, **options))
    source.faults = _faults_of_options(options)
    return source
