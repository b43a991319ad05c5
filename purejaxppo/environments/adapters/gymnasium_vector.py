"""Gymnasium's vector environments, in each of their three modes of autoreset."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import wait
from signal import Signals
from typing import Any

import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from purejaxppo.config import PyTree, UsageError
from purejaxppo.environments import spaces
from purejaxppo.environments.adapters import gymnasium as single
from purejaxppo.environments.host import values
from purejaxppo.environments.host.own_numbers import OwnNumbers
from purejaxppo.environments.host.simulators import HostAdapter, Stepped

# What ALE and EnvPool count for themselves.
_COUNTERS = ("env_id", "players/env_id", "frame_number", "episode_frame_number", "elapsed_step")


class VectorSource(HostAdapter):
    """A way to build a vector environment, or the user's one. `first` is tried out."""

    def __init__(self, build: Callable[..., Any], first: Any, is_sole: bool = False) -> None:
        self.build, self.unwrapped, self.is_sole, self.size = build, first, is_sole, first.num_envs
        if getattr(first.unwrapped, "batch_size", None) not in (None, first.num_envs):
            raise UsageError("PPO steps all simulators together, so leave batch_size out.")
        self.observation_space = first.single_observation_space
        self.action_space = first.single_action_space
        self.obs_tree = spaces.as_tree(self.observation_space, "observation_space")
        self.frames_a_second = first.metadata.get("render_fps")
        self.has_time_limit = _has_time_limit(first)
        self.faults = _wrapper_faults(first)

        self.numbers, self.is_masked = OwnNumbers(), False
        _, info = first.reset()
        self.asks_for_masks = spaces.MASK_KEY not in info and _has_mask_method(first)
        masks = self.masks(first, info)
        mask = None if masks is None else masks[0]
        self.faults += values.mask_faults(self.observation_space, self.action_space, mask)
        if values.takes_mask(self.observation_space, self.action_space, mask):
            self.observation_space = values.with_mask_space(
                self.observation_space, self.action_space
            )
            self.is_masked = True
        self.refuses_masks = not values.shows_mask(self.observation_space)
        tried = self.wrap(first)
        self.restarts_one = tried.restarts_one
        self.try_out(tried, values.RandomActions(self.action_space))

    def open(self, count: int) -> "Vector":
        return self.wrap(self.build())

    def examples(self) -> Iterator[Any]:
        for seed in range(2):
            with closing(self.open(1)) as vector:
                values.play_briefly(vector, values.RandomActions(self.action_space), seed)
                yield vector.envs

    def wrap(self, envs: Any) -> "Vector":
        return Vector(self, envs)

    def masks(self, envs: Any, info: Any) -> Any:
        if self.asks_for_masks:
            return envs.unwrapped.call("action_masks")
        return info.get(spaces.MASK_KEY)

    def for_video(self) -> HostAdapter:
        if self.unwrapped.render_mode == "rgb_array":
            return self
        if not single.takes_render_mode(self.build):
            raise UsageError(f'{self.unwrapped} can\'t be drawn without render_mode="rgb_array".')
        build = partial(self.build, render_mode="rgb_array")
        return type(self)(build, build())


class Vector:
    """`Simulators`. Where a row can't be reset alone, its step after an ending is `idle`."""

    can_wait = False

    def __init__(self, source: VectorSource, envs: Any) -> None:
        self.source, self.envs, self.size = source, envs, envs.num_envs
        self._action_tree = spaces.as_tree(source.action_space, "action_space")
        # Some classes share one `metadata` among their instances.
        in_metadata = envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(envs.unwrapped, "autoreset_mode", in_metadata))
        self._waiting = self._ended = np.zeros(self.size, bool)

    def reset(self, seeds: Sequence[int]) -> PyTree:
        self._waiting = self._ended = np.zeros(self.size, bool)
        self.obs = self._observed(*self._ask(self.reset_all, seeds))
        return self.obs

    def step(self, actions: PyTree, playing: np.ndarray | None) -> Stepped:
        obs, reward, terminated, truncated, info = self._ask(
            self.envs.step, values.in_own_dtypes(self._action_tree, actions)
        )
        terminated, truncated = (np.array(x, bool).reshape(-1) for x in (terminated, truncated))
        # The next step of a row that had ended is its restart. One that was given up plays on.
        idle, self._waiting = self._waiting, self._waiting & ~self._ended
        restarts, self._ended = self._ended, terminated | truncated
        self.obs = final = self._observed(obs, info)
        numbers = self._numbers(info)
        reward = np.array(reward, np.float32).reshape(self.size)
        self._check_mode(info, terminated, truncated, reward[idle & restarts])
        if self._mode is AutoresetMode.SAME_STEP and self._ended.any():
            if "final_obs" in info:
                final = self._with_final_obs(info["final_obs"])
            if "final_info" in info:
                last = self._numbers(info["final_info"])
                numbers = _merged(self._ended, last, self._numbers(info))
        return Stepped(final, reward, terminated, truncated, idle, numbers)

    def restart(self, rows: np.ndarray) -> PyTree:
        if self._mode is AutoresetMode.SAME_STEP:
            self._waiting, rows = self._waiting & ~self._ended, rows & ~self._ended
        if not rows.any():
            return self.obs
        if self.restarts_one:
            self.obs = _merged(rows, self._observed(*self._ask(self.reset_rows, rows)), self.obs)
        else:
            self._waiting = self._waiting | rows
        return self.obs

    @property
    def restarts_one(self) -> bool:
        return self._mode is AutoresetMode.DISABLED or self.resets_rows()

    def render(self) -> Any:
        return self.envs.render()[0]

    def close(self) -> None:
        if not self.source.is_sole:
            with suppress(UsageError):  # a dead worker has nothing left to lose
                self._ask(self.envs.close)

    def reset_all(self, seeds: Sequence[int]) -> tuple[Any, Any]:
        takes_list = isinstance(self.envs.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        return self.envs.reset(seed=list(seeds) if takes_list else seeds[0])

    def resets_rows(self) -> bool:
        """Others ignore `reset_mask`, and wrappers may expect the step after an ending."""
        is_async = isinstance(self.envs, AsyncVectorEnv)
        # Without shared memory, Gymnasium's workers would reset a second time.
        return self.envs.shared_memory if is_async else isinstance(self.envs, SyncVectorEnv)

    def reset_rows(self, rows: np.ndarray) -> tuple[Any, Any]:
        return self.envs.reset(options={"reset_mask": rows.copy()})

    def _ask(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except BaseException as error:
            if isinstance(self.envs.unwrapped, AsyncVectorEnv):
                _end_workers(self.envs.unwrapped, error)
            raise

    def _check_mode(
        self, info: Any, terminated: np.ndarray, truncated: np.ndarray, on_restarts: np.ndarray
    ) -> None:
        """`on_restarts` has the rewards of the steps that should have been nothing but resets."""
        if self._mode is AutoresetMode.SAME_STEP:
            if "final_obs" not in info and (truncated & ~terminated).any():
                raise UsageError(
                    "An episode was truncated, but info has no final_obs, which its value is "
                    "bootstrapped from. With autoreset_mode SAME_STEP, give it there."
                )
            return
        has_final = "final_obs" in info or "final_observation" in info
        is_paid = on_restarts.any() and self.envs is self.envs.unwrapped  # a wrapper may add to it
        if has_final or is_paid:
            sign = (
                "gives a final observation in info"
                if has_final
                else "pays for the step after an ending"
            )
            self.source.report_fault(
                f"The vector environment's autoreset_mode is {self._mode.name}, but it {sign}. If "
                'it restarts within the step, set metadata["autoreset_mode"] to SAME_STEP.'
            )

    def _observed(self, obs: Any, info: Any) -> PyTree:
        obs = values.as_stored(self.source.obs_tree, obs)
        if not self.source.is_masked:
            if spaces.MASK_KEY in info and self.source.refuses_masks:
                self.source.report_fault(values.LATE_MASK)
            return obs
        flags = np.ones((self.size, *self.source.observation_space[spaces.MASK_KEY].shape), bool)
        masks, given = (
            self._ask(self.source.masks, self.envs, info),
            info.get(f"_{spaces.MASK_KEY}"),
        )
        for row in range(self.size) if masks is not None else ():
            if given is None or given[row]:
                flags[row] = values.flat_mask(masks[row])
        return values.with_mask(obs, flags)

    def _with_final_obs(self, finals: Any) -> PyTree:
        rows, obs = np.flatnonzero(self._ended), jax.tree.map(np.copy, self.obs)
        ended = values.stack(self.source.obs_tree, [finals[row] for row in rows])
        if self.source.is_masked:
            ended = values.with_mask(ended, 1)
        jax.tree.map(lambda all_rows, own: all_rows.__setitem__(rows, own), obs, ended)
        return obs

    def _numbers(self, info: Any) -> np.ndarray:
        flat = values.flat_numbers(info)
        columns = {
            n: x for n, x in flat.items() if np.shape(x) == (self.size,) and n not in _COUNTERS
        }
        self.source.numbers.note(columns)
        numbers = np.zeros((self.size, len(self.source.numbers.names)), np.float32)
        for i, name in enumerate(self.source.numbers.keys):
            numbers[:, i] = columns.get(name, 0)
        return numbers


def _merged(rows: np.ndarray, chosen: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(
        lambda a, b: np.where(rows.reshape(-1, *[1] * (b.ndim - 1)), a, b), chosen, other
    )


def _end_workers(envs: AsyncVectorEnv, error: BaseException) -> None:
    """After a failure Gymnasium's `close` waits for ever, for answers that it has already had."""
    is_cut_off = isinstance(error, EOFError | ConnectionError)
    if is_cut_off:
        by_sentinel = {worker.sentinel: worker for worker in envs.processes}
        for sentinel in wait(list(by_sentinel), timeout=1):
            by_sentinel[sentinel].join()  # its pipes close a moment before it has a status
    ended = {i: code for i, worker in enumerate(envs.processes) if (code := worker.exitcode)}
    for worker in envs.processes:
        worker.kill()
    envs.closed = True
    if is_cut_off:
        causes = [
            f"worker {i} " + (f"was killed by {Signals(-x).name}" if x < 0 else f"exited with {x}")
            for i, x in ended.items()
        ]
        raise UsageError(f"The vector environment's {', and '.join(causes) or 'workers are gone'}.")


def _wrapper_faults(vector: Any) -> list[str]:
    faults, envs = single.wrapper_faults(vector), vector.unwrapped
    if isinstance(envs, SyncVectorEnv):
        return faults + single.wrapper_faults(envs.envs[0])
    if not isinstance(envs, AsyncVectorEnv):
        return faults

    def has(attribute: str) -> bool:
        return envs.call("has_wrapper_attr", attribute)[0]

    for name, (_, statistics) in single.NORMALISERS.items():
        if has(statistics) and has("update_running_mean") and envs.call("update_running_mean")[0]:
            faults.append(single.normaliser_fault(name))
    if has("terminal_on_life_loss") and envs.call("terminal_on_life_loss")[0]:
        faults.append(single.partial_games_fault("terminal_on_life_loss"))
    return faults


def _has_mask_method(envs: Any) -> bool:
    if not isinstance(envs.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        return False
    return envs.unwrapped.call("has_wrapper_attr", "action_masks")[0]


def _has_time_limit(envs: Any) -> bool:
    if isinstance(envs.unwrapped, AsyncVectorEnv):
        return bool(getattr(envs.unwrapped.call("spec")[0], "max_episode_steps", None))
    return any(map(single.has_time_limit, (envs, *getattr(envs.unwrapped, "envs", ())[:1])))


def from_function(build: Callable[..., Any], first: Any) -> VectorSource:
    return VectorSource(build, first)


def adapt(envs: Any) -> VectorSource:
    return VectorSource(lambda: envs, envs, is_sole=True)
