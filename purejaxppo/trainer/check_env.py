"""Tells an environment's author what is wrong with it, leaf by leaf."""

from collections.abc import Iterator
from typing import Any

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


class _WideVectorEnv(JaxVectorEnv):
    """Keeps small whole numbers as int32, so that 300 shows up and doesn't wrap round to 44."""

    def _spaces(self, name: str) -> dict[str, PyTree]:
        def widen(part: Any) -> Any:
            dtype = np.dtype(part.dtype)
            is_narrow = isinstance(part, Box) and dtype.kind in "iu" and dtype.itemsize < 4
            return Box(part.low, part.high, part.shape, np.int32) if is_narrow else part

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
    envs = envs if envs.on_host else _WideVectorEnv(envs.env)
    steps = settings.whole(1)("steps", steps)
    faults: dict[str, str] = {}
    for moment, (obs, rewards, acting) in enumerate(_play(envs, steps, jax.random.key(seed))):
        when = "after reset" if rewards is None else f"at step {(moment + 1) // 2}"
        for agent in envs.agents:
            for leaf, fault in _faults(envs, agent, obs, rewards, acting):
                faults.setdefault(leaf, f"{leaf} {fault} (first seen {when}).")
    if faults:
        raise UsageError("\n".join(faults.values()))


def _play(envs: VectorEnv, steps: int, key: jax.Array) -> Iterator[tuple[PyTree, PyTree, PyTree]]:
    """Observations, rewards and who must act next: after the reset, each step and each restart."""
    params = strongly_typed(envs.default_params)
    count = (envs.env.size or 1) if envs.on_host else _COPIES  # there may be only one simulator

    @jax.jit
    def play_step(key: jax.Array, before: episodes.Episodes) -> tuple[episodes.Episodes, PyTree]:
        step_key, reset_key, *keys = jax.random.split(key, 2 + len(envs.agents))
        actions = {
            agent: _random_action(own_key, envs.action_spaces[agent], before.obs[agent], count)
            for agent, own_key in zip(envs.agents, keys, strict=True)
        }
        after, outcomes = episodes.step(envs, before, actions, step_key, params)
        seen = after.obs, {agent: each.reward for agent, each in outcomes.items()}, after.present
        return episodes.restart(envs, after, lambda: envs.reset(reset_key, params, count)), seen

    under_way = jax.jit(lambda: episodes.begin(envs, key, params, count))()
    starts = under_way.obs
    for step in range(steps):
        # An agent that has left is shown zeros, which are no fault of the environment's.
        obs = {a: select(x, under_way.obs[a], starts[a]) for a, x in under_way.present.items()}
        yield jax.device_get((obs, None, under_way.present))
        under_way, seen = play_step(jax.random.fold_in(key, step), under_way)
        yield jax.device_get(seen)
    envs.release_all()


def _random_action(key: jax.Array, tree: PyTree, obs: PyTree, count: int) -> PyTree:
    actions = ActionSpace(tree)
    outputs = jnp.zeros((count, actions.num_outputs))
    uniform = actions.distribution(outputs, jnp.zeros(actions.num_stds), sort_inputs(obs).mask)
    return actions.clip(uniform.sample(actions.noise(key, (count,))))


def _faults(
    envs: VectorEnv, agent: str, obs: PyTree, rewards: PyTree, acting: PyTree
) -> Iterator[tuple[str, str]]:
    owner = f".{agent}" if envs.is_multi_agent else ""
    values = spaces.named_parts(obs[agent])
    for path, part in spaces.named_parts(envs.obs_spaces[agent]).items():
        value = values[path]
        low, high = spaces.bounds(part)
        wrong = np.argwhere(~(np.isfinite(value) & (value >= low) & (value <= high)))
        if len(wrong):
            copy, *rest = wrong[0].tolist()
            at = tuple(rest)
            place = f" at index {rest}" if rest else ""
            yield (
                f"obs{owner}.{path}".rstrip("."),
                f"is {value[copy][at]!s}{place}, but must be finite and from {low[at]!s} to "
                f"{high[at]!s}",
            )
    if rewards is not None and not np.isfinite(rewards[agent]).all():
        yield f"reward{owner}", "is not finite"
    mask = sort_inputs(obs[agent]).mask
    if mask is not None:
        stuck = ActionSpace(envs.action_spaces[agent]).nothing_allowed(mask, acting[agent].shape)
        if (stuck & acting[agent]).any():
            yield f"obs{owner}.{spaces.MASK_KEY}", "allows no action"
