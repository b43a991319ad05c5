"""Gymnasium environments, which the host steps one after another."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from purejaxppo.config import PyTree, UsageError
from purejaxppo.environments import spaces
from purejaxppo.environments.host import values
from purejaxppo.environments.host.own_numbers import OwnNumbers
from purejaxppo.environments.host.randomness import GlobalGenerators, seed_own_generators
from purejaxppo.environments.host.simulators import HostAdapter, Stepped

# The setting that does each one's job, and the attribute that holds its statistics.
NORMALISERS = {
    "NormalizeObservation": ("normalize_obs", "obs_rms"),
    "NormalizeReward": ("normalize_reward", "return_rms"),
}
_NOT_WHOLE_GAMES = ("ClipReward", "ClipRewardEnv", "EpisodicLifeEnv")
_NUMBERS = float, int, np.number, np.bool_


class GymnasiumEnv(HostAdapter):
    """A way to build copies of one environment. Its own `TimeLimit` wrapper truncates it.

    `first` is one that `build` gave. It is tried out, and closed.
    """

    def __init__(
        self, build: Callable[..., gymnasium.Env], first: gymnasium.Env, is_sole: bool = False
    ) -> None:
        self.build, self.unwrapped, self.is_sole = build, first, is_sole
        self.size = 1 if is_sole else None
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self.obs_tree = spaces.as_tree(first.observation_space, "observation_space")
        self.frames_a_second = first.metadata.get("render_fps")
        self.has_time_limit = has_time_limit(first)

        with GlobalGenerators(0):
            obs, info = first.reset(seed=0)
        spaces.conform(self.obs_tree, obs, "reset's obs")
        mask = _own_mask(first, info)
        self.faults = wrapper_faults(first)
        self.faults += values.mask_faults(self.observation_space, self.action_space, mask)
        self.is_masked = values.takes_mask(self.observation_space, self.action_space, mask)
        if self.is_masked:
            self.observation_space = values.with_mask_space(
                first.observation_space, self.action_space
            )
        self.refuses_masks = not values.shows_mask(self.observation_space)
        self.numbers = OwnNumbers()
        self.try_out(_Copies(self, 1, [first]), self.random_actions())

    def random_actions(self) -> Callable[[PyTree, int], PyTree]:
        return values.RandomActions(self.action_space)

    def open(self, count: int) -> "_Copies":
        return _Copies(self, count, [])

    def examples(self) -> Iterator[Any]:
        for seed in range(2):
            with closing(self.open(1)) as copies:
                values.play_briefly(copies, self.random_actions(), seed)
                yield copies.envs[0]

    def for_video(self) -> "GymnasiumEnv":
        if self.unwrapped.render_mode == "rgb_array":
            return self
        can_draw = "rgb_array" in self.unwrapped.metadata.get("render_modes", ())
        if not (can_draw and takes_render_mode(self.build)):
            raise UsageError(f'{self.unwrapped} can\'t be drawn without render_mode="rgb_array".')
        return self.rebuilt(render_mode="rgb_array")

    def rebuilt(self, **options: Any) -> "GymnasiumEnv":
        return from_function(partial(self.build, **options))

    def too_few(self, needed: int) -> str:
        return (
            f"{self.unwrapped} is one simulator, and {needed} are needed. Pass its id, a function "
            "that builds it, as in pj.run(make_env), or a vector environment, or set num_envs = 1."
        )


class _Copies:
    """`Simulators` that are built at their first `reset`, when their seeds are known."""

    can_wait = True

    def __init__(self, source: GymnasiumEnv, size: int, envs: list[gymnasium.Env]) -> None:
        self._source, self.size, self.envs = source, size, envs
        self._action_tree = spaces.as_tree(source.action_space, "action_space")
        self._no, self._noted = np.zeros(size, bool), set[Any]()

    def reset(self, seeds: Sequence[int]) -> PyTree:
        self._generators = GlobalGenerators(seeds[0])
        with self._generators:
            while len(self.envs) < self.size:
                self.envs.append(self._source.build())
            if len({id(env.unwrapped) for env in self.envs}) < self.size:
                raise UsageError("The function must build a new environment at each call.")
            self._latest: list[Any] = []
            for env, seed in zip(self.envs, seeds, strict=True):
                seed_own_generators(env, seed)
                self._latest.append(self._as_step(*env.reset(seed=seed)))
            return self._observed()

    def step(self, actions: PyTree, playing: np.ndarray | None) -> Stepped:
        own = values.unstack(values.in_own_dtypes(self._action_tree, actions))
        with self._generators:
            for row in range(self.size) if playing is None else np.flatnonzero(playing).tolist():
                self._latest[row] = self.envs[row].step(own[row])
            obs = self._observed()
        _, rewards, terminated, truncated, infos = zip(*self._latest, strict=True)
        column = partial(_column, agent_axis=self._source.agent_axis)
        ends = column(terminated, "terminated", bool), column(truncated, "truncated", bool)
        for own_info in filter(None, infos):
            self._note(own_info)
        info = _info_columns(infos, self._source.numbers.keys)
        return Stepped(obs, column(rewards, "reward", np.float32), *ends, self._no, info)

    def restart(self, rows: np.ndarray) -> PyTree:
        with self._generators:
            for row in np.flatnonzero(rows):
                self._latest[row] = self._as_step(*self.envs[row].reset())
            return self._observed()

    def render(self) -> Any:
        return self.envs[0].render()

    def close(self) -> None:
        while self.envs and not self._source.is_sole:
            self.envs.pop().close()

    def _as_step(self, obs: Any, info: Any) -> tuple[Any, ...]:
        nothing = np.zeros(self._source.agent_axis, bool)
        return obs, nothing, nothing, nothing, info

    def _observed(self) -> PyTree:
        source = self._source
        obs = values.stack(source.obs_tree, [each[0] for each in self._latest])
        if not source.is_masked:
            return obs
        masks = np.ones((self.size, *source.observation_space[spaces.MASK_KEY].shape), np.int8)
        for row, (env, latest) in enumerate(zip(self.envs, self._latest, strict=True)):
            if (mask := _own_mask(env, latest[4])) is not None:
                masks[row] = values.flat_mask(mask)
        return values.with_mask(obs, masks)

    def _note(self, info: Any) -> None:
        names = _names_in(info)
        if names not in self._noted or self._source.numbers.is_trying:
            if spaces.MASK_KEY in info and self._source.refuses_masks:
                self._source.report_fault(values.LATE_MASK)
            flat = values.flat_numbers(info)
            self._noted.add(names)
            self._source.numbers.note(flat, [name for name, x in flat.items() if np.ndim(x)])


def _names_in(info: Any) -> tuple[Any, ...]:
    return *info, *(_names_in(x) for x in info.values() if type(x) is dict)


def _own_mask(env: gymnasium.Env, info: Any) -> Any:
    if spaces.MASK_KEY in info or not env.has_wrapper_attr("action_masks"):
        return info.get(spaces.MASK_KEY)
    return env.get_wrapper_attr("action_masks")()


def _column(entries: Sequence[Any], name: str, dtype: Any, agent_axis: Any) -> np.ndarray:
    try:
        return np.array(entries, dtype).reshape(len(entries), *agent_axis)
    except ValueError:  # some have shape (1,), or are no scalars at all
        if any(np.size(x) != 1 for x in entries):
            raise UsageError(f"step's {name} must be a scalar, not {entries[0]!r}.") from None
        return np.array([np.ravel(x)[0] for x in entries], dtype)


def _info_columns(infos: Sequence[Any], names: Sequence[str]) -> np.ndarray:
    """0 where a step doesn't give one as a number."""
    if "/" in "".join(names):
        infos = [values.flat_numbers(info) for info in infos]
    entries = [info.get(name) for info in infos for name in names]
    numbers = [x if isinstance(x, _NUMBERS) else _lone(x) for x in entries]
    return np.array(numbers, np.float32).reshape(len(infos), len(names))


def _lone(x: Any) -> Any:
    return x if getattr(x, "shape", None) == () else 0.0


def layers(env: Any) -> Iterator[Any]:
    """An environment or a vector of them, and then what each of its wrappers wraps."""
    yield env
    if env is not env.unwrapped:
        yield from layers(env.env)


def has_time_limit(env: Any) -> bool:
    in_frames = getattr(env.unwrapped.spec, "kwargs", {}).get("max_num_frames_per_episode")  # ALE's
    in_steps = getattr(env.spec, "max_episode_steps", None)
    return bool(in_frames or in_steps) or any(
        isinstance(x, wrappers.TimeLimit) for x in layers(env)
    )


def wrapper_faults(env: Any) -> list[str]:
    """Wrappers that a saved policy would lack, or that make returns other than a game's scores."""
    is_atari, faults = hasattr(env.unwrapped, "ale"), []
    for layer in layers(env):
        for name in {kind.__name__ for kind in type(layer).__mro__}:
            if name in NORMALISERS and getattr(layer, "update_running_mean", True):
                faults.append(normaliser_fault(name))
            if is_atari and (name in _NOT_WHOLE_GAMES or vars(layer).get("terminal_on_life_loss")):
                faults.append(partial_games_fault(type(layer).__name__))
    return faults


def normaliser_fault(name: str) -> str:
    return (
        f"The {name} wrapper keeps statistics that no checkpoint holds, so evaluation and the "
        f"saved policy wouldn't agree with training. Drop it: {NORMALISERS[name][0]}, which is on "
        "by default, does its job."
    )


def partial_games_fault(cause: str) -> str:
    return (
        f"With {cause}, returns wouldn't be the scores of whole games. Leave it out: the atari "
        "extension clips rewards and ends at a lost life, for learning alone."
    )


def takes_render_mode(build: Callable[..., Any]) -> bool:
    try:
        inspect.signature(build).bind(render_mode="rgb_array")
    except (TypeError, ValueError):
        return False
    return True


def from_function(build: Callable[..., Any], first: Any = None) -> GymnasiumEnv:
    return GymnasiumEnv(build, build() if first is None else first)


def adapt(env: gymnasium.Env) -> GymnasiumEnv:
    return GymnasiumEnv(lambda: env, env, is_sole=True)


def make(name: str, /, **options: Any) -> GymnasiumEnv:
    build = partial(gymnasium.make, name, **options)
    try:
        first = build()
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise UsageError(f"Can't build gymnasium/{name}: {error}") from error
    return GymnasiumEnv(build, first)
