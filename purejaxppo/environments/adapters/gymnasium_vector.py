"""Gymnasium's vector environments, in each of their three modes of autoreset.

| Mode | When an episode ends |
|---|---|
| `SAME_STEP` | That step resets the row. The final observation is in `info["final_obs"]`. |
| `NEXT_STEP` | The row's next step ignores its action, and resets it. |
| `DISABLED` | The caller resets the row. |

A *row* is one copy in the vector environment. A *fault* is a message that says why training would
go wrong. The *trial* is an episode of random actions, played before training.
"""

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
from purejaxppo.environments.host.info_columns import InfoColumns
from purejaxppo.environments.host.simulators import HostAdapter, HostStep

# ALE and EnvPool put these counters in `info`. They aren't worth logging.
_COUNTERS = ("env_id", "players/env_id", "frame_number", "episode_frame_number", "elapsed_step")


class VectorSource(HostAdapter):
    """Builds vector environments. Its arguments are like those of `GymnasiumEnv`."""

    def __init__(
        self, build: Callable[..., Any], first: Any, is_users_instance: bool = False
    ) -> None:
        self.build = build
        self.unwrapped = first
        self.is_users_instance = is_users_instance
        self.size = first.num_envs
        if getattr(first.unwrapped, "batch_size", None) not in (None, first.num_envs):
            raise UsageError("PPO steps all simulators together, so leave batch_size out.")
        self.observation_space = first.single_observation_space
        self.action_space = first.single_action_space
        self.obs_tree = spaces.as_tree(self.observation_space, "observation_space")
        self.frames_a_second = first.metadata.get("render_fps")
        self.has_time_limit = _has_time_limit(first)
        self.faults = _wrapper_faults(first)

        self.numbers = InfoColumns()
        self.is_masked = False
        _, info = first.reset()
        self.asks_for_masks = spaces.MASK_KEY not in info and _has_mask_method(first)
        masks = self.masks(first, info)
        mask = None if masks is None else masks[0]
        self.faults += values.mask_faults(self.observation_space, self.action_space, mask)
        if values.should_add_mask(self.observation_space, self.action_space, mask):
            self.observation_space = values.with_mask_space(
                self.observation_space, self.action_space
            )
            self.is_masked = True
        self.refuses_masks = not values.has_mask(self.observation_space)
        trial = self.wrap(first)
        self.restarts_one = trial.restarts_one
        self.play_trial(trial, values.RandomActions(self.action_space))

    def open(self, count: int) -> "Vector":
        return self.wrap(self.build())

    def examples(self) -> Iterator[Any]:
        """Yield two vector environments that have played a few steps, each with another seed."""
        for seed in range(2):
            with closing(self.open(1)) as vector:
                values.play_briefly(vector, values.RandomActions(self.action_space), seed)
                yield vector.envs

    def wrap(self, envs: Any) -> "Vector":
        """`envs` with the methods that the trainer calls, such as `step` and `restart`."""
        return Vector(self, envs)

    def masks(self, envs: Any, info: Any) -> Any:
        """Each row's action mask, or None if there are none."""
        if self.asks_for_masks:
            return envs.unwrapped.call("action_masks")
        return info.get(spaces.MASK_KEY)

    def for_video(self) -> HostAdapter:
        """An adapter for the same environment, whose copies can draw themselves as RGB arrays."""
        if self.unwrapped.render_mode == "rgb_array":
            return self
        if not single.takes_render_mode(self.build):
            raise UsageError(f'{self.unwrapped} can\'t be drawn without render_mode="rgb_array".')
        build = partial(self.build, render_mode="rgb_array")
        return type(self)(build, build())


class Vector:
    """A vector environment, with the methods of `host.simulators.Simulators`.

    Where possible, `restart` resets the ended rows at once. Otherwise they wait for the vector
    environment's own reset, and their steps until then are `idle`.
    """

    can_wait = False

    def __init__(self, source: VectorSource, envs: Any) -> None:
        self.source = source
        self.envs = envs
        self.size = envs.num_envs
        self._action_tree = spaces.as_tree(source.action_space, "action_space")
        # The attribute comes first, since some classes share one `metadata` among their instances.
        in_metadata = envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(envs.unwrapped, "autoreset_mode", in_metadata))
        self._ended = np.zeros(self.size, bool)  # the last step ended the row's episode
        self._waiting = np.zeros(self.size, bool)  # the row needs a reset that we can't force

    def reset(self, seeds: Sequence[int]) -> PyTree:
        self._ended = np.zeros(self.size, bool)
        self._waiting = np.zeros(self.size, bool)
        obs, info = self._call(self.reset_all, seeds)
        self.obs = self._observed(obs, info)
        return self.obs

    def step(self, actions: PyTree, playing: np.ndarray | None) -> HostStep:
        """Step all rows. Where an episode ends, the result has its true final observation."""
        actions = values.in_simulators_dtypes(self._action_tree, actions)
        obs, reward, terminated, truncated, info = self._call(self.envs.step, actions)
        terminated = np.array(terminated, bool).reshape(-1)
        truncated = np.array(truncated, bool).reshape(-1)

        # A waiting row whose episode had ended was reset by this step. One whose episode only the
        # trainer has given up goes on waiting, until the simulator ends that episode too.
        idle = self._waiting
        was_reset = idle & self._ended
        self._waiting = idle & ~self._ended
        self._ended = terminated | truncated

        self.obs = self._observed(obs, info)
        info_columns = self._info_columns(info)
        reward = np.array(reward, np.float32).reshape(self.size)
        self._check_autoreset_mode(info, terminated, truncated, reward[was_reset])

        final_obs = self.obs
        if self._mode is AutoresetMode.SAME_STEP and self._ended.any():
            if "final_obs" in info:
                final_obs = self._with_final_obs(info["final_obs"])
            if "final_info" in info:
                final_columns = self._info_columns(info["final_info"])
                info_columns = _select(self._ended, final_columns, self._info_columns(info))
        return HostStep(final_obs, reward, terminated, truncated, idle, info_columns)

    def restart(self, rows: np.ndarray) -> PyTree:
        """Begin a new episode in each marked row, and return the observations of all rows.

        A row that can't be reset alone is marked as waiting for the environment's own reset.
        """
        if self._mode is AutoresetMode.SAME_STEP:
            # The step has already reset the rows that it ended.
            self._waiting = self._waiting & ~self._ended
            rows = rows & ~self._ended
        if not rows.any():
            return self.obs
        if self.restarts_one:
            obs, info = self._call(self.reset_rows, rows)
            self.obs = _select(rows, self._observed(obs, info), self.obs)
        else:
            self._waiting = self._waiting | rows
        return self.obs

    @property
    def restarts_one(self) -> bool:
        """Whether some rows can be reset while the others go on."""
        return self._mode is AutoresetMode.DISABLED or self.can_reset_rows()

    def render(self) -> Any:
        return self.envs.render()[0]

    def close(self) -> None:
        if not self.source.is_users_instance:
            with suppress(UsageError):  # a dead worker has nothing left to lose
                self._call(self.envs.close)

    def reset_all(self, seeds: Sequence[int]) -> tuple[Any, Any]:
        """Seed and reset every row, and return `(obs, info)`."""
        takes_list = isinstance(self.envs.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        return self.envs.reset(seed=list(seeds) if takes_list else seeds[0])

    def can_reset_rows(self) -> bool:
        """Whether `reset_rows` works although autoreset is on.

        It does in Gymnasium's own two classes, unwrapped. Other classes ignore `reset_mask`, and
        a wrapper may rely on the step that follows an ending.
        """
        if isinstance(self.envs, AsyncVectorEnv):
            # Without shared memory, Gymnasium's workers would reset a second time.
            return self.envs.shared_memory
        return isinstance(self.envs, SyncVectorEnv)

    def reset_rows(self, rows: np.ndarray) -> tuple[Any, Any]:
        """Reset the marked rows, and return `(obs, info)` for all rows."""
        return self.envs.reset(options={"reset_mask": rows.copy()})

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a method of the vector environment. If that fails, end its worker processes."""
        try:
            return method(*arguments)
        except BaseException as error:
            if isinstance(self.envs.unwrapped, AsyncVectorEnv):
                _end_workers(self.envs.unwrapped, error)
            raise

    def _check_autoreset_mode(
        self, info: Any, terminated: np.ndarray, truncated: np.ndarray, reset_rewards: np.ndarray
    ) -> None:
        """Check that a step agrees with the mode of autoreset that the environment declares.

        `reset_rewards` are the rewards of the rows that this step should only have reset.
        """
        if self._mode is AutoresetMode.SAME_STEP:
            if "final_obs" not in info and (truncated & ~terminated).any():
                raise UsageError(
                    "An episode was truncated, but info has no final_obs, which its value is "
                    "bootstrapped from. With autoreset_mode SAME_STEP, give it there."
                )
            return
        if "final_obs" in info or "final_observation" in info:
            evidence = "gives a final observation in info"
        elif reset_rewards.any() and self.envs is self.envs.unwrapped:  # a wrapper may add reward
            evidence = "pays for the step after an ending"
        else:
            return
        self.source.report_fault(
            f"The vector environment's autoreset_mode is {self._mode.name}, but it {evidence}. If "
            'it restarts within the step, set metadata["autoreset_mode"] to SAME_STEP.'
        )

    def _observed(self, obs: Any, info: Any) -> PyTree:
        """A copy of the observations, with their action masks if they have any."""
        obs = values.as_stored(self.source.obs_tree, obs)
        if not self.source.is_masked:
            if spaces.MASK_KEY in info and self.source.refuses_masks:
                self.source.report_fault(values.MASK_MISSING_FROM_RESET)
            return obs
        flags = np.ones((self.size, *self.source.observation_space[spaces.MASK_KEY].shape), bool)
        masks = self._call(self.source.masks, self.envs, info)
        if masks is not None:
            row_has_mask = info.get(f"_{spaces.MASK_KEY}")
            for row in range(self.size):
                if row_has_mask is None or row_has_mask[row]:
                    flags[row] = values.flat_mask(masks[row])
        return values.with_mask(obs, flags)

    def _with_final_obs(self, final_obs_by_row: Any) -> PyTree:
        """The latest observations, with the final one in each row whose episode has ended."""
        rows = np.flatnonzero(self._ended)
        final_obs = values.stack(self.source.obs_tree, [final_obs_by_row[row] for row in rows])
        if self.source.is_masked:
            final_obs = values.with_mask(final_obs, 1)  # no action is taken there, so allow all

        def replace_rows(latest: np.ndarray, final: np.ndarray) -> np.ndarray:
            replaced = np.copy(latest)
            replaced[rows] = final
            return replaced

        return jax.tree.map(replace_rows, self.obs, final_obs)

    def _info_columns(self, info: Any) -> np.ndarray:
        """An array [rows, logged names], with zeros for a name that this `info` lacks."""
        by_name = {}
        for name, value in values.flat_numbers(info).items():
            if np.shape(value) == (self.size,) and name not in _COUNTERS:
                by_name[name] = value
        self.source.numbers.note(by_name)
        columns = np.zeros((self.size, len(self.source.numbers.names)), np.float32)
        for i, name in enumerate(self.source.numbers.keys):
            columns[:, i] = by_name.get(name, 0)
        return columns


def _select(rows: np.ndarray, chosen: PyTree, other: PyTree) -> PyTree:
    """Take the marked rows from `chosen` and the rest from `other`, in NumPy."""

    def select_leaf(chosen_leaf: np.ndarray, other_leaf: np.ndarray) -> np.ndarray:
        new_axes = (1,) * (other_leaf.ndim - 1)
        return np.where(rows.reshape(-1, *new_axes), chosen_leaf, other_leaf)

    return jax.tree.map(select_leaf, chosen, other)


def _end_workers(envs: AsyncVectorEnv, error: BaseException) -> None:
    """Kill the worker processes after `error`. If a worker's death caused it, say how that died.

    Gymnasium's own `close` would wait for ever, for answers that it has already received.
    """
    has_lost_a_worker = isinstance(error, EOFError | ConnectionError)
    if has_lost_a_worker:
        by_sentinel = {worker.sentinel: worker for worker in envs.processes}
        for sentinel in wait(list(by_sentinel), timeout=1):
            by_sentinel[sentinel].join()  # its pipes close a moment before it has a status
    exit_codes = [worker.exitcode for worker in envs.processes]
    for worker in envs.processes:
        worker.kill()
    envs.closed = True
    if not has_lost_a_worker:
        return

    causes = []
    for i, code in enumerate(exit_codes):
        if not code:  # it was still running, or it ended normally
            continue
        if code < 0:
            causes.append(f"worker {i} was killed by {Signals(-code).name}")
        else:
            causes.append(f"worker {i} exited with {code}")
    cause = ", and ".join(causes) if causes else "workers are gone"
    raise UsageError(f"The vector environment's {cause}.")


def _wrapper_faults(vector: Any) -> list[str]:
    """The faults of the vector environment's own wrappers, and of those around its first copy."""
    faults = single.wrapper_faults(vector)
    envs = vector.unwrapped
    if isinstance(envs, SyncVectorEnv):
        return faults + single.wrapper_faults(envs.envs[0])
    if not isinstance(envs, AsyncVectorEnv):
        return faults

    # The copies are in other processes, so their wrappers can be told only by their attributes.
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
    if single.has_time_limit(envs):
        return True
    copies = getattr(envs.unwrapped, "envs", [])
    return len(copies) > 0 and single.has_time_limit(copies[0])


def from_function(build: Callable[..., Any], first: Any) -> VectorSource:
    """An adapter for a function that builds vector environments. It has built `first`."""
    return VectorSource(build, first)


def adapt(envs: Any) -> VectorSource:
    """An adapter for the one vector environment that the user has built."""
    return VectorSource(lambda: envs, envs, is_users_instance=True)
