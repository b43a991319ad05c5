"""Atari games in ALE's vector environment, which does the standard preprocessing in C++."""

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
_OURS = {
    "num_envs": "Set num_envs itself.",
    "autoreset_mode": "The trainer restarts the games.",
    **dict.fromkeys(
        ("episodic_life", "life_loss_info"),
        "Returns would be those of single lives. The atari extension ends only learning at them.",
    ),
}


class AtariSource(VectorSource):
    def __init__(self, build: Callable[..., Any], first: Any, is_sole: bool = False) -> None:
        super().__init__(build, first, is_sole)
        self.has_time_limit = True
        self.frames_a_second = _FRAMES_A_SECOND / getattr(build, "keywords", {}).get("frameskip", 4)

    def wrap(self, envs: Any) -> Vector:
        return _Games(self, envs)

    def for_video(self) -> "AtariSource":
        return self


class _SizedSource(AtariSource):
    """`build` takes the number of games."""

    def __init__(self, build: Callable[..., Any]) -> None:
        super().__init__(build, build(1))
        self.size = None

    def open(self, count: int) -> Vector:
        return self.wrap(self.build(count))


class _Games(Vector):
    def reset_all(self, seeds: Sequence[int]) -> tuple[Any, Any]:
        return self.envs.reset(seed=np.array(seeds))

    def resets_rows(self) -> bool:
        return self.envs is self.envs.unwrapped

    def close(self) -> None:
        """ALE's own `close` frees nothing, and it reports at exit whatever is still alive."""
        super().close()
        if not self.source.is_sole:
            vars(self.envs.unwrapped).pop("ale", None)

    def render(self) -> np.ndarray:
        """ALE's vector environment doesn't draw, so this is the agent's newest frame."""
        frame = self.obs[0, -1]
        return frame if frame.ndim == 3 else np.stack([frame] * 3, -1)


def from_function(build: Callable[..., Any], first: Any) -> AtariSource:
    """ALE keeps its options to itself, so they are read on their way in."""
    interface, faults = ale_py.ALEVectorInterface, []

    def checking(**options: Any) -> Any:
        faults.extend(_faults(options))
        return interface(**options)

    vars(ale_py)["ALEVectorInterface"] = checking
    try:
        source = AtariSource(build, build())
    finally:
        vars(ale_py)["ALEVectorInterface"] = interface
    source.faults = [*faults, *source.faults]
    return source


def adapt(envs: Any) -> AtariSource:
    source = AtariSource(lambda: envs, envs, is_sole=True)
    source.faults = [
        "An AtariVectorEnv doesn't show whether it clips rewards, as it does by default, so its "
        "scores may be false. Pass ale/NAME, or a function that builds it with "
        "reward_clipping=False."
    ]
    return source


def _faults(options: Mapping[str, Any]) -> list[str]:
    chosen = filter(options.get, ("reward_clipping", "episodic_life", "life_loss_info"))
    return [partial_games_fault(f"{option}=True") for option in chosen]


def make(name: str, /, **options: Any) -> AtariSource:
    if name not in roms.get_all_rom_ids():
        raise unknown_name("Atari game", name, roms.get_all_rom_ids())
    for option in options.keys() & _OURS.keys():
        raise UsageError(f"ale/{name} takes no option {option}. {_OURS[option]}")
    check_options(partial(AtariVectorEnv, name, 1), options, f"ale/{name}")
    options.setdefault("reward_clipping", False)
    source = _SizedSource(partial(AtariVectorEnv, name, **options))
    source.faults = _faults(options)
    return source
