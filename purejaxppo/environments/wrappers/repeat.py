"""`action_repeat`: one step of the policy is several of the environment."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree
from purejaxppo.environments import info
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.episodes import any_of
from purejaxppo.environments.vector import VectorEnv


class Clock(NamedTuple):
    """What tells that an episode has ended between two of the policy's steps."""

    steps: jax.Array  # the environment's own
    present: dict[str, jax.Array]  # by agent


def first_clock(envs: VectorEnv, count: int) -> Clock:
    return Clock(jnp.zeros(count, jnp.int32), dict.fromkeys(envs.agents, jnp.ones(count, bool)))


def step_through(
    envs: VectorEnv, key: jax.Array, state: PyTree, clock: Clock, actions: PyTree, params: PyTree
) -> tuple[PyTree, Clock, TimeStep]:
    """Apply `actions` [repeats, copies, ...] in turn, as one step. Copies stop where they end."""
    limit = envs.time_limit(params)

    def one_step(carry: tuple[PyTree, Clock], given: Any) -> tuple[Any, Any]:
        (state, clock), (key, actions) = carry, given
        active = any_of(clock.present.values())
        state, result = envs.step_where(active, key, state, actions, params)
        steps = clock.steps + active
        goes_on = jnp.ones_like(active) if limit is None else steps < limit
        if (idle := envs.was_idle(state)) is not None:
            goes_on &= ~idle
        present = {
            agent: was & goes_on & ~(result.terminated[agent] | result.truncated[agent])
            for agent, was in clock.present.items()
        }
        return (state, Clock(steps, present)), (result, clock.present)

    keys = jax.random.split(key, len(jax.tree.leaves(actions)[0]))
    scan: Any = _unrolled_scan if envs.on_host else jax.lax.scan
    (state, clock), (results, present) = scan(one_step, (state, clock), (keys, actions))
    return state, clock, _as_one(results, present)


def _as_one(results: TimeStep, present: dict[str, jax.Array]) -> TimeStep:
    """Each agent's rewards and `info` sums over the steps that it took. Of the rest, its last."""
    active = any_of(present.values())

    def last(taken: jax.Array, tree: PyTree) -> PyTree:
        step = jnp.maximum(taken.sum(0) - 1, 0)
        return jax.tree.map(lambda x: x[step, jnp.arange(len(step))], tree)

    def total(taken: jax.Array, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: jnp.where(taken, x, 0).sum(0), tree)

    def by_agent(reduce: Any, values: dict[str, PyTree]) -> dict[str, PyTree]:
        return {agent: reduce(present[agent], x) for agent, x in values.items()}

    sums = total(active, jax.vmap(info.additions, axis_size=len(active))(dict(results.info)))
    return TimeStep(
        obs=by_agent(last, results.obs),
        reward=by_agent(total, results.reward),
        terminated=by_agent(last, results.terminated),
        truncated=by_agent(last, results.truncated),
        info=last(active, dict(results.info)) | {f"{name}/sum": x for name, x in sums.items()},
    )


def _unrolled_scan(step: Any, carry: PyTree, xs: PyTree) -> tuple[PyTree, PyTree]:
    """On the host, the state has another type after a step than before the first."""
    ys = []
    for i in range(len(jax.tree.leaves(xs)[0])):
        carry, y = step(carry, jax.tree.map(lambda x, i=i: x[i], xs))
        ys.append(y)
    return carry, jax.tree.map(lambda *each: jnp.stack(each), *ys)
