"""Playing a rollout or an evaluation again, to catch the call that gave a NaN or an infinity.

Such a call is called *bad*, and so is that number. A *copy* is one of the environments that step
side by side.
"""

import copy
import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config import PyTree
from purejaxppo.core.state import TrainState
from purejaxppo.environments.games import Seat
from purejaxppo.environments.spaces import named_parts
from purejaxppo.environments.vector import JaxVectorEnv, VectorEnv
from purejaxppo.kernels.keys import without_key_type
from purejaxppo.kernels.target import compiling_for
from purejaxppo.trainer.evaluation import Scores
from purejaxppo.trainer.guards import LARGEST_REWARD
from purejaxppo.trainer.iteration import Iteration
from purejaxppo.trainer.trainer import Trainer

_RESETS_TRIED = 4096


class BadCall(NamedTuple):
    """One copy's call of the environment's `step` or `reset`.

    Attributes:
        method: Which of the two it was.
        field: The part of its result that wasn't finite, such as `obs.speed`.
        arguments: Its `key` and `params`, and for a step its `state` and `actions`.
    """

    method: str
    field: str
    arguments: dict[str, PyTree]


def can_replay(envs: VectorEnv) -> bool:
    """Whether a single call of this environment can be played again.

    A simulator on the host has a state that we can't save. A game's step depends on its opponent.
    """
    return not envs.on_host and not isinstance(envs.env, Seat)


def for_replay(trainer: Trainer, state: TrainState) -> TrainState:
    """`state` with only what a rollout reads. If no replay is possible, every field is None."""
    if not can_replay(trainer.envs):
        return state.replace(**dict.fromkeys(vars(state)))
    learners = {}
    for name, learner in state.learners.items():
        learners[name] = learner.replace(opt_state=None, algorithm=None)
    return state.replace(learners=learners)


class RolloutSearch:
    """Searches an iteration's rollout for a bad call. It compiles once for all members.

    `devices` is the number of devices among which each member's environments were split.
    """

    def __init__(self, trainer: Trainer, devices: int) -> None:
        self._watcher = _Watcher(trainer.envs)
        self._devices = devices
        iteration = Iteration(self._watcher.envs, trainer.teams, trainer.config, trainer.refuse)
        self._replay = jax.jit(iteration.replay_rollout)

    def __call__(self, state: TrainState) -> BadCall | None:
        """The environment's first bad call in the iteration that begins at `state`, if any."""
        for device in range(self._devices):
            if self._devices > 1:
                replay = partial(
                    self._replay, _state_on_device(state, device, self._devices), device
                )
            else:
                replay = partial(self._replay, state, None)
            call = self._watcher.first_during(replay, state.env_params)
            if call is not None:
                return call
        return None


def search_evaluation(
    envs: VectorEnv, play: Callable[[VectorEnv], Scores], params: PyTree
) -> BadCall | None:
    """The first bad call while `play` scores a policy, in environments like `envs`."""
    watcher = _Watcher(envs)

    def lost_episodes() -> jax.Array:
        return jnp.isnan(sum(play(watcher.envs).returns.values()))

    return watcher.first_during(jax.jit(lost_episodes), params)


class _Watcher:
    """Records bad calls. Its `envs` are a copy of the given ones that reports every step to it."""

    def __init__(self, envs: VectorEnv) -> None:
        assert isinstance(envs, JaxVectorEnv)
        self.envs = copy.copy(envs)
        self.envs.watch = self._watch
        self._calls: dict[int, BadCall] = {}  # each copy's first bad call, earliest first

    def first_during(self, play: Callable[[], jax.Array], params: PyTree) -> BadCall | None:
        """Run `play`, and return the first bad call that did harm.

        `play` returns which copies lost a step to a bad number. In the others, any such number
        was harmless, for example because it came after the episode had ended.
        """
        self._calls = {}
        with compiling_for(None):
            has_lost = np.asarray(play())
        jax.effects_barrier()
        if not has_lost.any():
            return None
        harmful = [call for row, call in self._calls.items() if has_lost[row]]
        if not harmful:
            return self._find_bad_reset(params)
        first = harmful[0]
        if _has_nan(first.arguments["state"]):  # no step made that NaN, so perhaps a reset did
            return self._find_bad_reset(params) or first
        return first

    def _watch(self, arguments: dict[str, PyTree], results: dict[str, PyTree]) -> None:
        """Send one step's arguments and results out of the compiled program, to be checked."""
        arguments, results = jax.tree.map(without_key_type, (arguments, results))
        jax.debug.callback(self._record_bad_calls, arguments, results, ordered=True)

    def _record_bad_calls(self, arguments: dict[str, PyTree], results: dict[str, PyTree]) -> None:
        """Keep this step's call for each copy in which it is the first to give a bad number."""
        arguments, results = jax.tree.map(np.asarray, (arguments, results))
        for row, field in _bad_fields(results, arguments["state"], self.envs).items():
            if row not in self._calls:
                by_copy = {name: arguments[name] for name in ("key", "state", "actions")}
                of_this_copy = jax.tree.map(operator.itemgetter(row), by_copy)
                of_this_copy["params"] = arguments["params"]
                self._calls[row] = BadCall("step", field, of_this_copy)

    def _find_bad_reset(self, params: PyTree) -> BadCall | None:
        """Try many new resets for a bad one. The actual one may have come before the replay."""
        keys = jax.random.split(jax.random.key(0), _RESETS_TRIED)
        state, obs = jax.jit(self.envs.reset_with)(keys, params)
        results = {"obs": obs, "state": self.envs.unpacked(state, len(keys))}
        fields = _bad_fields(results, None, self.envs)
        if not fields:
            return None
        row = min(fields)
        return BadCall("reset", fields[row], {"key": without_key_type(keys[row]), "params": params})


def _bad_fields(
    results: dict[str, PyTree], state_before: PyTree, envs: JaxVectorEnv
) -> dict[int, str]:
    """For each copy whose results have a bad number, the name of the first part that has one."""
    shown = envs.as_users_see(results)
    before = {}
    if state_before is not None:
        before = named_parts(envs.as_users_see({"state": state_before}))
    fields: dict[int, str] = {}
    for name, array in named_parts(shown).items():
        if not jnp.issubdtype(array.dtype, jnp.floating):
            continue
        values = np.asarray(array).reshape(len(array), -1)
        if name.startswith("state"):
            # A state may hold infinities, or NaN for what isn't known yet. Only a new NaN counts.
            is_bad = np.isnan(values)
            if name in before:
                is_bad &= ~np.isnan(np.asarray(before[name]).reshape(values.shape))
        elif name.startswith("reward"):
            is_bad = ~(np.abs(values) < LARGEST_REWARD)
        else:
            is_bad = ~np.isfinite(values)
        for row in np.flatnonzero(is_bad.any(axis=1)):
            fields.setdefault(int(row), name)
    return dict(sorted(fields.items()))


def _has_nan(tree: PyTree) -> bool:
    floats = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return any(np.isnan(leaf).any() for leaf in floats)


def _state_on_device(state: TrainState, device: int, devices: int) -> TrainState:
    """`state` with the environments that one device had."""
    by_env = {name: getattr(state, name) for name in TrainState.BY_ENV}
    return state.replace(**jax.tree.map(lambda x: jnp.split(x, devices)[device], by_env))
