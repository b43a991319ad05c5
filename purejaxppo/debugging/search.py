"""Playing a rollout or an evaluation again, to catch the call that gave a NaN or an infinity."""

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
    """A simulator on the host keeps its state to itself, and a game's step holds an opponent."""
    return not envs.on_host and not isinstance(envs.env, Seat)


def for_replay(trainer: Trainer, state: TrainState) -> TrainState:
    """The parts of `state` that a rollout reads, or none if it can't be played again."""
    if not can_replay(trainer.envs):
        return state.replace(**dict.fromkeys(vars(state)))
    learners = {}
    for name, learner in state.learners.items():
        learners[name] = learner.replace(opt_state=None, algorithm=None)
    return state.replace(learners=learners)


class RolloutSearch:
    """It compiles once for all of a trainer's members. Each had its environments on `devices`."""

    def __init__(self, trainer: Trainer, devices: int) -> None:
        self._watcher, self._devices = _Watcher(trainer.envs), devices
        iteration = Iteration(self._watcher.envs, trainer.teams, trainer.config, trainer.refuse)
        self._replay = jax.jit(iteration.replay_rollout)

    def __call__(self, state: TrainState) -> BadCall | None:
        """The environment's first bad call in the iteration that begins at `state`, if any."""
        for device in range(self._devices):
            own, index = state, None
            if self._devices > 1:
                own, index = _share_of(state, device, self._devices), device
            found = self._watcher.first_during(partial(self._replay, own, index), state.env_params)
            if found is not None:
                return found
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
    """Its `envs` are a copy of the given ones, which shows it every step."""

    def __init__(self, envs: VectorEnv) -> None:
        assert isinstance(envs, JaxVectorEnv)
        self.envs = copy.copy(envs)
        self.envs.watch = self._watch
        self._calls: dict[int, BadCall] = {}  # each copy's first, in the order of time

    def first_during(self, play: Callable[[], jax.Array], params: PyTree) -> BadCall | None:
        """`play` says which copies lost a step. Elsewhere, a bad number did no harm."""
        self._calls = {}
        with compiling_for(None):
            has_lost = np.asarray(play())
        jax.effects_barrier()
        if not has_lost.any():
            return None
        call = next((x for row, x in self._calls.items() if has_lost[row]), None)
        if call is None or _has_nan(call.arguments["state"]):
            return self._bad_reset(params) or call
        return call

    def _watch(self, arguments: dict[str, PyTree], results: dict[str, PyTree]) -> None:
        plain = jax.tree.map(without_key_type, (arguments, results))
        jax.debug.callback(self._see, *plain, ordered=True)

    def _see(self, arguments: dict[str, PyTree], results: dict[str, PyTree]) -> None:
        arguments, results = jax.tree.map(np.asarray, (arguments, results))
        for row, field in _bad_fields(results, arguments["state"], self.envs).items():
            if row not in self._calls:
                by_copy = {name: x for name, x in arguments.items() if name != "params"}
                own = jax.tree.map(operator.itemgetter(row), by_copy)
                self._calls[row] = BadCall("step", field, own | {"params": arguments["params"]})

    def _bad_reset(self, params: PyTree) -> BadCall | None:
        """The episode may have begun long before, so this tries new starts."""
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
    """By each copy whose results aren't sound, the name of the first such part."""
    shown = envs.as_users_see(results)
    before = {} if state_before is None else named_parts(envs.as_users_see({"state": state_before}))
    fields: dict[int, str] = {}
    for name, array in named_parts(shown).items():
        if not jnp.issubdtype(array.dtype, jnp.floating):
            continue
        values = np.asarray(array).reshape(len(array), -1)
        if name.startswith("state"):  # it may hold infinities, or NaN for what isn't known yet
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
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
    return any(np.isnan(x).any() for x in floats)


def _share_of(state: TrainState, device: int, devices: int) -> TrainState:
    """`state` with the environments that one device had."""
    by_env = {name: getattr(state, name) for name in TrainState.BY_ENV}
    return state.replace(**jax.tree.map(lambda x: jnp.split(x, devices)[device], by_env))
