"""Tells an environment's author what is wrong with it, for each part of its observation."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from purejaxppo.config import PyTree, UsageError, settings
from purejaxppo.environments import episodes, spaces
from purejaxppo.environments.registry import adapt, vectorise
from purejaxppo.environments.vector import JaxVectorEnv, VectorEnv, select, strongly_typed
from purejaxppo.networks import sort_inputs
from purejaxppo.networks.actions import ActionSpace

_COPIES = 8


class _Moment(NamedTuple):
    """What the copies show after a reset or a step. The dicts are by agent, of [copies, ...]."""

    when: str  # for messages, such as "at step 3"
    obs: dict[str, PyTree]
    rewards: dict[str, np.ndarray] | None  # a reset gives none
    present: dict[str, np.ndarray]  # where the agent must act next


class _WideVectorEnv(JaxVectorEnv):
    """Keeps small whole numbers as int32, so that 300 shows up and doesn't wrap round to 44."""

    def _spaces(self, name: str) -> dict[str, PyTree]:
        """The spaces of this name, with an observation's small integer types widened to int32."""

        def widen(part: Any) -> Any:
            is_whole = np.issubdtype(part.dtype, np.integer)
            if isinstance(part, Box) and is_whole and np.dtype(part.dtype).itemsize < 4:
                return Box(part.low, part.high, part.shape, np.int32)
            return part

        tree = super()._spaces(name)
        return jax.tree.map(widen, tree) if name == "observation_space" else tree


def check_env(env: Any, *, steps: int = 200, seed: int = 0) -> None:
    """Play random legal actions in copies of `env`, and raise a `UsageError` for any fault.

    It finds wrong structures, shapes and dtypes, code that can't be jitted, observations outside
    their space, numbers that aren't finite, and masks that allow nothing.

    Args:
        env: An environment or its id, as `PPO` takes it.
        steps: How many steps each copy plays.
        seed: The seed of the starts and the actions.
    """
    envs = vectorise(adapt(env))
    if envs.faults:
        raise UsageError(envs.faults[0])
    if envs.on_host:
        copies = envs.env.size or 1  # it may be impossible to open a second simulator
    else:
        envs = _WideVectorEnv(envs.env)
        copies = _COPIES
    steps = settings.whole(1)("steps", steps)

    first_faults: dict[str, str] = {}  # by the name of what is wrong
    for moment in _play(envs, copies, steps, jax.random.key(seed)):
        for agent in envs.agents:
            for name, fault in _faults(envs, agent, moment).items():
                first_faults.setdefault(name, f"{name} {fault} (first seen {moment.when}).")
    if first_faults:
        raise UsageError("\n".join(first_faults.values()))


def _play(envs: VectorEnv, copies: int, steps: int, key: jax.Array) -> Iterator[_Moment]:
    """Play random actions, and yield what the copies show before each step and after it."""
    params = strongly_typed(envs.default_params)

    @jax.jit
    def play_step(key: jax.Array, before: episodes.Episodes) -> tuple[episodes.Episodes, PyTree]:
        step_key, reset_key, *action_keys = jax.random.split(key, 2 + len(envs.agents))
        actions = {}
        for agent, action_key in zip(envs.agents, action_keys, strict=True):
            space = envs.action_spaces[agent]
            actions[agent] = _random_action(action_key, space, before.obs[agent], copies)
        after, outcomes = episodes.step(envs, before, actions, step_key, params)
        rewards = {agent: outcome.reward for agent, outcome in outcomes.items()}
        restarted = episodes.restart(envs, after, lambda: envs.reset(reset_key, params, copies))
        return restarted, (after.obs, rewards, after.present)

    under_way = jax.jit(lambda: episodes.begin(envs, key, params, copies))()
    first_obs = under_way.obs
    for step in range(steps):
        # An agent that has left is shown zeros, which are no fault of the environment's.
        obs = {}
        for agent, is_present in under_way.present.items():
            obs[agent] = select(is_present, under_way.obs[agent], first_obs[agent])
        yield _Moment("after reset", jax.device_get(obs), None, jax.device_get(under_way.present))

        under_way, result = play_step(jax.random.fold_in(key, step), under_way)
        obs, rewards, present = jax.device_get(result)
        yield _Moment(f"at step {step + 1}", obs, rewards, present)
    envs.release_all()


def _random_action(key: jax.Array, space: PyTree, obs: PyTree, copies: int) -> PyTree:
    """What an untrained policy would do, [copies, ...]. It obeys any mask in `obs`."""
    actions = ActionSpace(space)
    outputs = jnp.zeros((copies, actions.num_outputs))
    distribution = actions.distribution(outputs, jnp.zeros(actions.num_stds), sort_inputs(obs).mask)
    return actions.clip(distribution.sample(actions.noise(key, (copies,))))


def _faults(envs: VectorEnv, agent: str, moment: _Moment) -> dict[str, str]:
    """What is wrong for one agent, as in {"reward": "is not finite"}."""
    faults = {}
    suffix = f".{agent}" if envs.is_multi_agent else ""
    obs = moment.obs[agent]
    values = spaces.named_parts(obs)
    for path, space in spaces.named_parts(envs.obs_spaces[agent]).items():
        fault = _out_of_bounds(values[path], space)
        if fault is not None:
            faults[f"obs{suffix}.{path}".rstrip(".")] = fault

    if moment.rewards is not None and not np.isfinite(moment.rewards[agent]).all():
        faults[f"reward{suffix}"] = "is not finite"

    mask = sort_inputs(obs).mask
    if mask is not None:
        is_present = moment.present[agent]
        is_stuck = ActionSpace(envs.action_spaces[agent]).nothing_allowed(mask, is_present.shape)
        if (is_stuck & is_present).any():
            faults.setdefault(f"obs{suffix}.{spaces.MASK_KEY}", "allows no action")
    return faults


def _out_of_bounds(values: np.ndarray, space: Any) -> str | None:
    """Describe the first of `values` [copies, ...] that is outside `space`, if there is one."""
    low, high = spaces.bounds(space)
    wrong = np.argwhere(~(np.isfinite(values) & (values >= low) & (values <= high)))
    if len(wrong) == 0:
        return None
    copy, *indices = wrong[0].tolist()
    index = tuple(indices)
    place = f" at index {indices}" if indices else ""
    return (
        f"is {values[copy][index]!s}{place}, but must be finite and from {low[index]!s} to "
        f"{high[index]!s}"
    )
