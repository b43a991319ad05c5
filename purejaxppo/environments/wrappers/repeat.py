"""`action_repeat`: one step of the policy is several of the environment."""

from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree
from purejaxppo.environments import info
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.episodes import any_of
from purejaxppo.environments.vector import VectorEnv


class Clock(NamedTuple):
    """Tracks each episode by the environment's steps, since it may end amid an action's repeats."""

    steps: jax.Array  # how many the environment has taken
    present: dict[str, jax.Array]  # by agent


def first_clock(envs: VectorEnv, count: int) -> Clock:
    """The clock of `count` episodes that have just begun."""
    return Clock(jnp.zeros(count, jnp.int32), dict.fromkeys(envs.agents, jnp.ones(count, bool)))


def step_through(
    envs: VectorEnv, key: jax.Array, state: PyTree, clock: Clock, actions: PyTree, params: PyTree
) -> tuple[PyTree, Clock, TimeStep]:
    """Apply `actions` [repeats, copies, ...] in turn, and report them as one step.

    A copy whose episode ends on the way takes none of the remaining actions.
    """
    limit = envs.time_limit(params)

    def one_step(carry: tuple[PyTree, Clock], inputs: Any) -> tuple[Any, Any]:
        state, clock = carry
        key, actions = inputs
        active = any_of(clock.present.values())
        state, result = envs.step_where(active, key, state, actions, params)
        steps = clock.steps + active
        may_continue = jnp.ones_like(active) if limit is None else steps < limit
        idle = envs.was_idle(state)
        if idle is not None:
            may_continue &= ~idle
        present = {}
        for agent, was_present in clock.present.items():
            could_stay = was_present & may_continue
            present[agent] = could_stay & ~(result.terminated[agent] | result.truncated[agent])
        return (state, Clock(steps, present)), (result, clock.present)

    repeats = len(jax.tree.leaves(actions)[0])
    keys = jax.random.split(key, repeats)
    scan: Any = _unrolled_scan if envs.on_host else jax.lax.scan
    (state, clock), (results, present) = scan(one_step, (state, clock), (keys, actions))
    return state, clock, _as_one_step(results, present)


def _as_one_step(results: TimeStep, present: dict[str, jax.Array]) -> TimeStep:
    """Merge the results of the repeats. All arrays come as [repeats, copies, ...].

    An agent's reward is the sum over the repeats in which it was `present`. Its observation and
    its endings are those of the last such repeat.
    """
    active = any_of(present.values())

    def last(taken: jax.Array, tree: PyTree) -> PyTree:
        """For each copy, the values at its last repeat in which `taken` is true."""
        last_repeat = jnp.maximum(taken.sum(0) - 1, 0)
        copies = len(last_repeat)
        return jax.tree.map(lambda x: x[last_repeat, jnp.arange(copies)], tree)

    def total(taken: jax.Array, tree: PyTree) -> PyTree:
        """For each copy, the sum over its repeats in which `taken` is true."""
        return jax.tree.map(lambda x: jnp.where(taken, x, 0).sum(0), tree)

    def by_agent(reduce: Any, values: dict[str, PyTree]) -> dict[str, PyTree]:
        return {agent: reduce(present[agent], value) for agent, value in values.items()}

    additions_to_sums = jax.vmap(info.additions_to_sums, axis_size=len(active))(dict(results.info))
    sums = {f"{name}/sum": value for name, value in total(active, additions_to_sums).items()}
    return TimeStep(
        obs=by_agent(last, results.obs),
        reward=by_agent(total, results.reward),
        terminated=by_agent(last, results.terminated),
        truncated=by_agent(last, results.truncated),
        info=last(active, dict(results.info)) | sums,
    )


def _unrolled_scan(step: Any, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
    """`jax.lax.scan` as a Python loop, which allows the carry to change its type.

    The state of simulators on the host has another type after a step than before the first.
    """
    outputs = []
    for i in range(len(jax.tree.leaves(inputs)[0])):
        carry, output = step(carry, jax.tree.map(itemgetter(i), inputs))
        outputs.append(output)
    return carry, jax.tree.map(lambda *leaves: jnp.stack(leaves), *outputs)
