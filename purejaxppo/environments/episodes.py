"""Stepping environments through episodes: time limits, agents that leave, and restarts.

Training, evaluation, videos and `check_env` all play through `begin`, `step` and `restart`.

With several agents, one *leaves* when it is terminated or truncated, and is *present* until then.
With `stagger`, each first episode is cut short by a different `head_start`.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from purejaxppo.config import PyTree
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.info import Info, additions_to_sums, of_agent, scalars
from purejaxppo.environments.vector import Start, VectorEnv, select

# It takes the observations before a step, the step's result and which agents are present. It marks
# the environments whose step is broken, for example because it gave a NaN.
FindBroken = Callable[[dict[str, PyTree], TimeStep, dict[str, jax.Array]], jax.Array]


class Episodes(struct.PyTreeNode):
    """The episodes under way. Every leaf has a leading axis of environments."""

    env_state: PyTree
    obs: dict[str, PyTree]  # by agent
    steps: jax.Array  # taken so far in this episode
    head_start: jax.Array | None  # with `stagger`, steps taken off a first episode's time limit
    returns: dict[str, jax.Array]  # by agent: raw reward so far
    present: dict[str, jax.Array]  # by agent: hasn't left this episode
    info_sums: Info  # so far, of the scalars in `info`
    level: jax.Array | None = None  # the seed of its `reset`, where an extension chooses those


class Outcome(NamedTuple):
    """What a step gave one agent, in each environment."""

    next_obs: PyTree  # before any restart
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    valid: jax.Array  # the agent was present, and the step wasn't broken
    finished: jax.Array  # the episode ended here, and not because `stagger` cut it short
    episode_return: jax.Array  # so far, with this step
    episode_length: jax.Array
    broken: jax.Array
    info: dict[str, jax.Array]


def begin(
    envs: VectorEnv,
    key: jax.Array,
    params: PyTree,
    count: int,
    stagger: bool = False,
    levels: jax.Array | None = None,
) -> Episodes:
    """Begin an episode in each of `count` environments.

    Args:
        envs: The environments.
        key: For their resets.
        params: The environment's parameters, which all copies share.
        count: The number of environments.
        stagger: Cut each first episode short by a different amount, so that the environments
            don't all reach their time limit at the same step.
        levels: The seed of each environment's reset, of shape [count], if the caller chooses them.
    """
    if levels is None:
        env_state, obs = envs.reset(key, params, count)
    else:
        env_state, obs = envs.reset_to(levels, key, params)
    head_start = None
    if stagger:
        head_start = jnp.arange(count) / count * envs.time_limit(params)
    logged_info = scalars(envs.info_types, leading=0)
    return Episodes(
        env_state=env_state,
        obs=obs,
        steps=jnp.zeros(count, jnp.int32),
        head_start=head_start,
        returns={agent: jnp.zeros(count, jnp.float32) for agent in envs.agents},
        present={agent: jnp.ones(count, bool) for agent in envs.agents},
        info_sums=jax.tree.map(lambda _: jnp.zeros(count, jnp.float32), logged_info),
        level=levels,
    )


@jax.named_scope("environment")
def step(
    envs: VectorEnv,
    episodes: Episodes,
    actions: PyTree,
    key: jax.Array,
    params: PyTree,
    find_broken: FindBroken | None = None,
) -> tuple[Episodes, dict[str, Outcome]]:
    """Take one step in every environment. An episode that ends stays ended until `restart`.

    Args:
        envs: The environments.
        episodes: The episodes before the step.
        actions: By agent, with a leading axis of environments.
        key: For the environments' randomness.
        params: The environment's parameters.
        find_broken: Marks the steps that can't be trusted. Such a step ends its episode, and is
            not `valid`, so nothing is learned from it.

    Returns:
        The episodes after the step, and each agent's outcome.
    """
    env_state, result = envs.step(key, episodes.env_state, actions, params)
    steps = episodes.steps + 1
    limit = envs.time_limit(params)
    out_of_time = False if limit is None else steps >= limit
    cut_short = False if episodes.head_start is None else steps + episodes.head_start >= limit
    # A lone agent is always present; saying so lets the compiler drop the bookkeeping.
    always = jnp.ones_like(steps, bool)
    present = episodes.present if len(envs.agents) > 1 else dict.fromkeys(envs.agents, always)
    broken = find_broken(episodes.obs, result, present) if find_broken else ~always
    idle = envs.was_idle(env_state)
    if idle is not None:
        # The simulator spent this step on a reset, so no agent acted in it.
        present = {agent: is_present & ~idle for agent, is_present in present.items()}
        broken = broken & ~idle

    outcomes = {}
    for agent in envs.agents:
        valid = present[agent] & ~broken
        reward = jnp.where(valid, result.reward[agent], 0.0)
        terminated = result.terminated[agent] | ~valid
        outcomes[agent] = Outcome(
            next_obs=result.obs[agent],
            reward=reward,
            terminated=terminated,
            truncated=(result.truncated[agent] | out_of_time | cut_short) & ~terminated,
            valid=valid,
            finished=valid & (terminated | result.truncated[agent] | out_of_time),
            episode_return=episodes.returns[agent] + reward,
            episode_length=steps,
            broken=broken,
            info=of_agent(dict(result.info), agent),
        )

    returns = {}
    still_present = {}
    for agent, outcome in outcomes.items():
        returns[agent] = outcome.episode_return
        still_present[agent] = ~(outcome.terminated | outcome.truncated)
    stepped = episodes.replace(
        env_state=env_state,
        obs=result.obs,
        steps=steps,
        returns=returns,
        present=still_present,
        info_sums=jax.tree.map(jnp.add, episodes.info_sums, additions_to_sums(dict(result.info))),
    )
    return stepped, outcomes


@jax.named_scope("environment")
def restart(envs: VectorEnv, episodes: Episodes, draw_start: Callable[[], Start]) -> Episodes:
    """Begin a new episode in each environment that all agents have left.

    `draw_start` gives a new state and a first observation for every environment, and only those
    of the ended ones are used. It is a function so that it can be skipped when none has ended.
    """
    ended = has_ended(episodes)
    env_state, obs = envs.restart((episodes.env_state, episodes.obs), ended, draw_start)
    present = {agent: jnp.ones_like(ended) for agent in envs.agents}
    if len(envs.agents) > 1:
        present = {agent: episodes.present[agent] | ended for agent in present}
        obs = {agent: blank(~present[agent], obs[agent]) for agent in obs}
    counters = episodes.steps, episodes.head_start, episodes.returns, episodes.info_sums
    steps, head_start, returns, info_sums = jax.tree.map(lambda x: jnp.where(ended, 0, x), counters)
    return Episodes(env_state, obs, steps, head_start, returns, present, info_sums, episodes.level)


def info_metrics(
    stepped: Episodes, outcomes: dict[str, Outcome], agents: Sequence[str]
) -> dict[str, jax.Array]:
    """The metrics that each episode would log if it ended at this step.

    `info/NAME` is the last value of an entry of `info`, and `info/NAME/sum` is its sum over the
    episode. Each is a mean over `agents`, and has the shape [environments].
    """
    metrics = {}
    for name in stepped.info_sums:
        last = [outcomes[agent].info[name].astype(jnp.float32) for agent in agents]
        sums = [of_agent(stepped.info_sums, agent)[name] for agent in agents]
        metrics[f"info/{name}"] = jnp.stack(last).mean(0)
        metrics[f"info/{name}/sum"] = jnp.stack(sums).mean(0)
    return metrics


def has_ended(episodes: Episodes) -> jax.Array:
    """Whether all agents have left, for each environment."""
    return ~any_of(episodes.present.values())


def blank(gone: jax.Array, obs: PyTree) -> PyTree:
    """Zero the observations of agents that are `gone`, since they may hold anything, even NaN."""
    return select(gone, jax.tree.map(jnp.zeros_like, obs), obs)


def any_of(flags: Iterable[jax.Array]) -> jax.Array:
    """The elementwise "or" of several arrays."""
    return reduce(jnp.logical_or, flags)
