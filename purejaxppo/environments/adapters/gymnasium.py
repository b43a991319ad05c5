"""Gymnasium environments, which the host steps one after another.

A *source* is an adapter that builds simulators. A *row* is one copy of the environment. A *fault*
is a message that says why training would go wrong. The *trial* is an episode of random actions,
played before training to find faults and the names in `info`.
"""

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
from purejaxppo.environments.host.info_columns import InfoColumns
from purejaxppo.environments.host.randomness import GlobalGenerators, seed_held_generators
from purejaxppo.environments.host.simulators import HostAdapter, HostStep

# By normalising wrapper: the setting that does its job, and the attribute with its statistics.
NORMALISERS = {
    "NormalizeObservation": ("normalize_obs", "obs_rms"),
    "NormalizeReward": ("normalize_reward", "return_rms"),
}
_WRAPPERS_THAT_CHANGE_SCORES = ("ClipReward", "ClipRewardEnv", "EpisodicLifeEnv")
_NUMBERS = float, int, np.number, np.bool_

# Positions in what Gymnasium's `step` returns: (obs, reward, terminated, truncated, info).
_OBS = 0
_INFO = 4


class GymnasiumEnv(HostAdapter):
    """Builds copies of one environment. The time limit is that of its own `TimeLimit` wrapper.

    Args:
        build: A function that builds one copy.
        first: A copy that it has built. This plays a trial episode in it, and closes it.
        is_users_instance: `first` is the only copy, since the user built it. It isn't closed.
    """

    def __init__(
        self,
        build: Callable[..., gymnasium.Env],
        first: gymnasium.Env,
        is_users_instance: bool = False,
    ) -> None:
        self.build = build
        self.unwrapped = first
        self.is_users_instance = is_users_instance
        self.size = 1 if is_users_instance else None
        self.observation_space = first.observation_space
        self.action_space = first.action_space
        self.obs_tree = spaces.as_tree(first.observation_space, "observation_space")
        self.frames_a_second = first.metadata.get("render_fps")
        self.has_time_limit = has_time_limit(first)

        with GlobalGenerators(0):
            obs, info = first.reset(seed=0)
        spaces.conform(self.obs_tree, obs, "reset's obs")
        mask = _action_mask(first, info)
        self.faults = wrapper_faults(first)
        self.faults += values.mask_faults(self.observation_space, self.action_space, mask)
        self.is_masked = values.should_add_mask(self.observation_space, self.action_space, mask)
        if self.is_masked:
            self.observation_space = values.with_mask_space(
                first.observation_space, self.action_space
            )
        self.refuses_masks = not values.has_mask(self.observation_space)
        self.numbers = InfoColumns()
        self.play_trial(_Copies(self, 1, [first]), self.random_actions())

    def random_actions(self) -> Callable[[PyTree, int], PyTree]:
        """A function `f(obs, count)` that gives `count` copies each a random legal action."""
        return values.RandomActions(self.action_space)

    def open(self, count: int) -> "_Copies":
        return _Copies(self, count, [])

    def examples(self) -> Iterator[Any]:
        """Yield two copies that have played a few steps, each with another seed."""
        for seed in range(2):
            with closing(self.open(1)) as copies:
                values.play_briefly(copies, self.random_actions(), seed)
                yield copies.envs[0]

    def for_video(self) -> "GymnasiumEnv":
        """An adapter for the same environment, whose copies can draw themselves as RGB arrays."""
        if self.unwrapped.render_mode == "rgb_array":
            return self
        can_draw = "rgb_array" in self.unwrapped.metadata.get("render_modes", ())
        if not (can_draw and takes_render_mode(self.build)):
            raise UsageError(f'{self.unwrapped} can\'t be drawn without render_mode="rgb_array".')
        return self.rebuilt(render_mode="rgb_array")

    def rebuilt(self, **options: Any) -> "GymnasiumEnv":
        """An adapter whose copies are built with these further options."""
        return from_function(partial(self.build, **options))

    def too_few_message(self, needed: int) -> str:
        return (
            f"{self.unwrapped} is one simulator, and {needed} are needed. Pass its id, a function "
            "that builds it, as in pj.run(make_env), or a vector environment, or set num_envs = 1."
        )


class _Copies:
    """Copies that step in turn. They are built at the first `reset`, when their seeds are known."""

    can_wait = True

    def __init__(self, source: GymnasiumEnv, size: int, envs: list[gymnasium.Env]) -> None:
        self._source = source
        self.size = size
        self.envs = envs
        self._action_tree = spaces.as_tree(source.action_space, "action_space")
        self._none_idle = np.zeros(size, bool)
        self._name_sets_seen: set[Any] = set()  # each set of names that an `info` has had

    def reset(self, seeds: Sequence[int]) -> PyTree:
        self._generators = GlobalGenerators(seeds[0])
        with self._generators:
            while len(self.envs) < self.size:
                self.envs.append(self._source.build())
            if len({id(env.unwrapped) for env in self.envs}) < self.size:
                raise UsageError("The function must build a new environment at each call.")
            # For each copy, its latest (obs, reward, terminated, truncated, info).
            self._latest: list[Any] = []
            for env, seed in zip(self.envs, seeds, strict=True):
                seed_held_generators(env, seed)
                self._latest.append(self._as_step(*env.reset(seed=seed)))
            return self._observed()

    def step(self, actions: PyTree, playing: np.ndarray | None) -> HostStep:
        action_by_row = values.unstack(values.in_simulators_dtypes(self._action_tree, actions))
        rows = range(self.size) if playing is None else np.flatnonzero(playing).tolist()
        with self._generators:
            for row in rows:
                self._latest[row] = self.envs[row].step(action_by_row[row])
            obs = self._observed()

        _, rewards, terminations, truncations, infos = zip(*self._latest, strict=True)
        agent_axis = self._source.agent_axis
        terminated = _as_column(terminations, "terminated", bool, agent_axis)
        truncated = _as_column(truncations, "truncated", bool, agent_axis)
        for info in infos:
            if info:
                self._note_info_names(info)
        info_columns = _info_columns(infos, self._source.numbers.keys)
        reward = _as_column(rewards, "reward", np.float32, agent_axis)
        return HostStep(obs, reward, terminated, truncated, self._none_idle, info_columns)

    def restart(self, rows: np.ndarray) -> PyTree:
        with self._generators:
            for row in np.flatnonzero(rows):
                self._latest[row] = self._as_step(*self.envs[row].reset())
            return self._observed()

    def render(self) -> Any:
        return self.envs[0].render()

    def close(self) -> None:
        if self._source.is_users_instance:
            return
        while self.envs:
            self.envs.pop().close()

    def _as_step(self, obs: Any, info: Any) -> tuple[Any, ...]:
        """The result of a reset in the form of a step's, with no reward and no ending."""
        zeros = np.zeros(self._source.agent_axis, bool)
        return obs, zeros, zeros, zeros, info

    def _observed(self) -> PyTree:
        """The latest observations of all copies, with their action masks if they have any."""
        source = self._source
        obs = values.stack(source.obs_tree, [result[_OBS] for result in self._latest])
        if not source.is_masked:
            return obs
        masks = np.ones((self.size, *source.observation_space[spaces.MASK_KEY].shape), np.int8)
        for row, env in enumerate(self.envs):
            info = self._latest[row][_INFO]
            mask = _action_mask(env, info)
            if mask is not None:
                masks[row] = values.flat_mask(mask)
        return values.with_mask(obs, masks)

    def _note_info_names(self, info: Any) -> None:
        """Record the names of the numbers in `info`, so that they can be logged.

        For speed, after the trial this is done only once for each set of names.
        """
        names = _names_in(info)
        if names in self._name_sets_seen and not self._source.numbers.is_in_trial:
            return
        if spaces.MASK_KEY in info and self._source.refuses_masks:
            self._source.report_fault(values.MASK_MISSING_FROM_RESET)
        flat = values.flat_numbers(info)
        arrays = [name for name, value in flat.items() if np.ndim(value) > 0]
        self._name_sets_seen.add(names)
        self._source.numbers.note(flat, arrays)


def _names_in(info: Any) -> tuple[Any, ...]:
    """The keys of `info` and of the dicts within it, in a form that can be put in a set."""
    nested = [_names_in(value) for value in info.values() if type(value) is dict]
    return (*info, *nested)


def _action_mask(env: gymnasium.Env, info: Any) -> Any:
    """The mask from `info`, or else from the environment's `action_masks()`, or else None."""
    if spaces.MASK_KEY in info or not env.has_wrapper_attr("action_masks"):
        return info.get(spaces.MASK_KEY)
    return env.get_wrapper_attr("action_masks")()


def _as_column(entries: Sequence[Any], name: str, dtype: Any, agent_axis: Any) -> np.ndarray:
    """One array from the copies' rewards or endings. `name` is for the message."""
    try:
        return np.array(entries, dtype).reshape(len(entries), *agent_axis)
    except ValueError:  # some have shape (1,), or are no scalars at all
        if any(np.size(x) != 1 for x in entries):
            raise UsageError(f"step's {name} must be a scalar, not {entries[0]!r}.") from None
        return np.array([np.ravel(x)[0] for x in entries], dtype)


def _info_columns(infos: Sequence[Any], names: Sequence[str]) -> np.ndarray:
    """An array [copies, names]. An entry is 0 where a step doesn't give it as a single number."""
    if any("/" in name for name in names):  # such a name is that of a nested entry
        infos = [values.flat_numbers(info) for info in infos]
    entries = []
    for info in infos:
        for name in names:
            value = info.get(name)
            is_scalar = isinstance(value, _NUMBERS) or getattr(value, "shape", None) == ()
            entries.append(value if is_scalar else 0.0)
    return np.array(entries, np.float32).reshape(len(infos), len(names))


def wrapper_layers(env: Any) -> Iterator[Any]:
    """`env` itself, and then each thing that it wraps, down to the innermost environment."""
    yield env
    if env is not env.unwrapped:
        yield from wrapper_layers(env.env)


def has_time_limit(env: Any) -> bool:
    """Whether `env` is known to end its episodes after some number of steps."""
    options = getattr(env.unwrapped.spec, "kwargs", {})
    if options.get("max_num_frames_per_episode"):  # ALE counts frames
        return True
    if getattr(env.spec, "max_episode_steps", None):
        return True
    return any(isinstance(layer, wrappers.TimeLimit) for layer in wrapper_layers(env))


def wrapper_faults(env: Any) -> list[str]:
    """A message for each wrapper that a saved policy would lack, or that changes Atari's scores."""
    is_atari = hasattr(env.unwrapped, "ale")
    faults = []
    for layer in wrapper_layers(env):
        class_names = {base.__name__ for base in type(layer).__mro__}
        ends_at_lost_life = is_atari and vars(layer).get("terminal_on_life_loss")
        for name in class_names:
            if name in NORMALISERS and getattr(layer, "update_running_mean", True):
                faults.append(normaliser_fault(name))
            if ends_at_lost_life or (is_atari and name in _WRAPPERS_THAT_CHANGE_SCORES):
                faults.append(partial_games_fault(type(layer).__name__))
    return faults


def normaliser_fault(name: str) -> str:
    """The message for the normalising wrapper of this name."""
    setting, _ = NORMALISERS[name]
    return (
        f"The {name} wrapper keeps statistics that no checkpoint holds, so evaluation and the "
        f"saved policy wouldn't agree with training. Drop it: {setting}, which is on "
        "by default, does its job."
    )


def partial_games_fault(cause: str) -> str:
    """The message for a wrapper or an option that clips Atari's rewards or splits its games."""
    return (
        f"With {cause}, returns wouldn't be the scores of whole games. Leave it out: the atari "
        "extension clips rewards and ends at a lost life, for learning alone."
    )


def takes_render_mode(build: Callable[..., Any]) -> bool:
    """Whether `build` can be called with `render_mode` alone."""
    try:
        inspect.signature(build).bind(render_mode="rgb_array")
    except (TypeError, ValueError):
        return False
    return True


def from_function(build: Callable[..., Any], first: Any = None) -> GymnasiumEnv:
    """An adapter for a function that builds environments. `first` is one that it has built."""
    return GymnasiumEnv(build, build() if first is None else first)


def adapt(env: gymnasium.Env) -> GymnasiumEnv:
    """An adapter for the one environment that the user has built."""
    return GymnasiumEnv(lambda: env, env, is_users_instance=True)


def make(name: str, /, **options: Any) -> GymnasiumEnv:
    """The environment `gymnasium/NAME`. `options` go to `gymnasium.make`."""
    build = partial(gymnasium.make, name, **options)
    try:
        first = build()
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise UsageError(f"Can't build gymnasium/{name}: {error}") from error
    return GymnasiumEnv(build, first)
