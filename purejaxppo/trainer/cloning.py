"""Behaviour cloning: a policy that is fitted to the actions of demonstrations.

A *window* is a stretch of consecutive steps of one episode. A *carry* is a recurrent network's
memory. A `Team` holds what is fixed about one policy, such as its network and its settings.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium.spaces import Box

from purejaxppo.config import Hyper, PyTree, UsageError, algorithms, settings
from purejaxppo.core.demonstrations import Demonstrations, read_demonstrations
from purejaxppo.core.gae import gae
from purejaxppo.core.normalisers import (
    Moments,
    discounted_returns,
    normalise_obs,
    reward_scale,
    start_obs_stats,
    update_obs_stats,
)
from purejaxppo.environments import spaces
from purejaxppo.kernels.rows import over_rows
from purejaxppo.kernels.target import for_each_platform, grad_with_aux
from purejaxppo.networks import ActionDistribution, ActionSpace, Inputs, Model, sort_inputs
from purejaxppo.networks.actions import centre_and_half_width
from purejaxppo.trainer import checks
from purejaxppo.trainer.policy import Policy
from purejaxppo.trainer.teams import Team
from purejaxppo.trainer.trainer import Trainer

# The memory and the critic's targets depend on the weights, so they are computed this many times.
_ROUNDS = 20
_SQUASHED_EDGE = 0.99  # a squashed distribution can't reach its bounds


class _Steps(NamedTuple):
    """Every leaf is [episodes, steps, ...]. Shorter episodes are padded with their last step."""

    obs: PyTree
    action: PyTree
    reward: Any  # None where no critic is fitted
    terminated: Any
    ended: Any
    valid: Any


class _Windows(NamedTuple):
    """What the loss reads. Every leaf is [windows, steps, ...], and the carry's [windows, ...]."""

    carry: PyTree
    inputs: Inputs
    action: PyTree
    target: Any
    valid: jax.Array


def clone(
    trainer: Trainer,
    episodes: Any,
    *,
    key: jax.Array | None = None,
    hyper: Hyper | None = None,
    updates: int = 20_000,
    batch_size: int = 256,
    lr: float = 3e-3,
    least_std: float = 0.2,
) -> Policy:
    """A policy that acts as the demonstrations do, for `init_from`, `Trainer.init` and `save`.

    The actor maximises the likelihood of their actions. The normaliser is fitted to their
    observations, and where they have rewards, PPO's critic to their discounted returns.

    Args:
        trainer: Its network and its spaces are the policy's. Its environment isn't stepped.
        episodes: A list as from `Run.episodes`, or a file, as `load_episodes` takes. It needs
            `obs` and `action`.
        key: Decides the first weights and the batches. Without it, `jax.random.key(0)`.
        hyper: The hyperparameters that training will go on with. The critic depends on `gamma`.
        updates: How many gradient steps to take.
        batch_size: The steps of demonstrations in each.
        lr: Adam's first learning rate. It falls to 0.
        least_std: Noise on the demonstrated Box actions, in half-widths of the Box, and so about
            the least deviation that the policy learns. Training needs some to go on from there.
    """
    if not isinstance(trainer, Trainer):
        raise UsageError(f"trainer must be a pj.Trainer, not a {type(trainer).__name__}.")
    checks.check_type("hyper", hyper, Hyper)
    hyper = (hyper or Hyper()).completed(trainer.config.algorithm)
    key = jax.random.key(0) if key is None else checks.as_key(key)
    fit = partial(
        _fit,
        updates=settings.whole(1)("updates", updates),
        batch_size=settings.whole(1, 2**20)("batch_size", batch_size),
        lr=settings.positive("lr", lr),
        least_std=settings.non_negative("least_std", least_std),
    )
    team = _team_to_clone(trainer)
    model = team.model
    data = read_demonstrations(episodes, trainer.env.observation_space, trainer.env.action_space)
    _check_masks(model, data)

    # Without the observation's `critic` part, or without a critic, only the actor is fitted.
    lacks_critic_part = isinstance(data.obs, dict) and data.obs.get(spaces.CRITIC_KEY, ()) is None
    if lacks_critic_part:
        blank = spaces.zeros(model.raw_obs_space[spaces.CRITIC_KEY], data.terminated.shape)
        data = data._replace(obs=data.obs | {spaces.CRITIC_KEY: blank})
    if lacks_critic_part or _output_shapes(model).value is None:
        data = data._replace(reward=None)

    steps = _by_episode(data, team.config.window_length)
    # A window that begins with padding is all padding, and is never drawn.
    windows = np.flatnonzero(steps.valid[:, :: team.config.window_length])
    fit_team = jax.jit(for_each_platform(trainer.choosing_kernels()(partial(fit, team))))
    params, obs_stats, return_stats = fit_team(steps, windows, hyper.gamma, key)
    arrays = jax.tree.leaves((params, obs_stats, return_stats))
    if not all(jnp.isfinite(array).all() for array in arrays):
        raise UsageError(
            "Cloning gave weights that aren't finite. Lower lr, and check the scale of the "
            "demonstrations, and that the policy's distribution can give their actions."
        )
    obs_stats = _with_training_counts(obs_stats, model, lacks_critic_part)
    return Policy(params, obs_stats, return_stats, model, team.agents)


def _team_to_clone(trainer: Trainer) -> Team:
    """The trainer's only `Team`. It is refused unless it has one agent and an actor to fit."""
    if trainer.envs.is_multi_agent:
        agents = ", ".join(trainer.envs.agents)
        raise UsageError(f"pj.clone is for one agent, but this environment has {agents}.")
    [team] = trainer.teams.values()
    if team.config.central_critic:
        raise UsageError("pj.clone is for one agent, which needs no central_critic. Drop that.")
    name = algorithms.label(team.config.algorithm)
    if "actor" not in team.model.heads:
        raise UsageError(f"pj.clone fits a head named actor, and {name} has none. Clone with PPO.")
    if not hasattr(_output_shapes(team.model).distribution, "log_prob"):
        raise UsageError(f"pj.clone needs an action's likelihood, which {name} doesn't give.")
    return team


def _output_shapes(model: Model) -> Any:
    """The shapes of what the network gives."""
    inputs = spaces.zeros(model.spaces, (1, 1))
    first = jnp.ones((1, 1), bool)
    return jax.eval_shape(model.apply, model.param_shapes, model.blank_carry(1), inputs, first)


def _check_masks(model: Model, data: Demonstrations) -> None:
    """Refuse a demonstrated action that the mask forbids, since its likelihood is always 0."""
    mask = sort_inputs(data.obs).mask
    if mask is None:
        return
    masks = model.actions.part_masks(mask, data.terminated.shape)
    parts = spaces.named_parts({"action": model.actions.tree})
    values = jax.tree.leaves(data.action)
    for (name, part), chosen, allowed in zip(parts.items(), values, masks, strict=True):
        if allowed is None:
            continue
        space = ActionSpace(part)
        is_forbidden = space.chosen(~allowed, chosen) > 0
        is_forbidden &= ~space.nothing_allowed(allowed, is_forbidden.shape)
        if is_forbidden.any():
            raise UsageError(
                f"{name} in the demonstrations is one that obs.{spaces.MASK_KEY} forbids, at step "
                f"{is_forbidden.argmax():,}. A mask is true for the actions that are allowed."
            )


def _by_episode(data: Demonstrations, window: int) -> _Steps:
    """Arrange the steps as [episodes, steps], padded to a whole number of windows."""
    ended = data.terminated | data.truncated
    last_steps = np.flatnonzero(ended)
    first_steps = np.concatenate([[0], last_steps[:-1] + 1])
    longest = (last_steps - first_steps).max() + 1
    padded_length = math.ceil(longest / window) * window

    indices = first_steps[:, None] + np.arange(padded_length)
    valid = indices <= last_steps[:, None]
    indices = np.minimum(indices, last_steps[:, None])
    steps = _Steps(data.obs, data.action, data.reward, data.terminated, ended, valid=None)
    steps = jax.tree.map(lambda x: np.asarray(x)[indices], steps)
    return steps._replace(valid=valid)


def _fit(
    team: Team,
    steps: _Steps,
    windows: jax.Array,
    gamma: Any,
    key: jax.Array,
    *,
    updates: int,
    batch_size: int,
    lr: float,
    least_std: float,
) -> tuple[PyTree, Inputs, Moments]:
    """Fit the normalisers to `steps`, and then the network. The keywords are those of `clone`.

    Args:
        team: The policy whose network is fitted.
        steps: The demonstrations.
        windows: The numbers of those windows that aren't all padding.
        gamma: The discount, for the critic's targets.
        key: Decides the first weights, the batches and the noise.

    Returns:
        The weights, and the normalisers of the observations and of the returns.
    """
    model = team.model
    length = team.config.window_length
    inputs = sort_inputs(_with_history(model, steps.obs, steps.action))
    obs_stats = update_obs_stats(start_obs_stats(model), inputs, steps.valid)
    inputs = normalise_obs(obs_stats, inputs)

    return_stats = Moments.start(rules=model.rules)
    if steps.reward is not None:
        start = jnp.zeros(len(steps.valid))
        _, returns = discounted_returns(start, steps.reward.T, steps.ended.T, gamma)
        return_stats = return_stats.update(returns, steps.valid.T)
        steps = steps._replace(reward=steps.reward / reward_scale(return_stats))
    if not team.config.bootstrap_truncation:
        steps = steps._replace(terminated=steps.ended)

    rounds = min(_ROUNDS, updates)
    updates_per_round = math.ceil(updates / rounds)
    windows_per_batch = math.ceil(batch_size / length)
    schedule = optax.cosine_decay_schedule(lr, updates)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    def one_round(state: Any, key: jax.Array) -> tuple[Any, None]:
        params, _ = state
        carries, values = _memories_and_values(model, params, inputs, length)
        targets = None if steps.reward is None else _returns(steps, values, gamma)
        by_step = inputs, steps.action, targets, steps.valid
        by_window = jax.tree.map(lambda x: x.reshape(-1, length, *x.shape[2:]), by_step)
        samples = _Windows(carries, *by_window)

        def update(state: Any, key: jax.Array) -> tuple[Any, None]:
            params, opt_state = state
            batch_key, noise_key = jax.random.split(key)
            chosen = jax.random.choice(batch_key, windows, (windows_per_batch,))
            batch = jax.tree.map(lambda x: x[chosen], samples)
            noise = _draw_noise(noise_key, model.actions, batch.valid.shape, least_std)
            gradient = partial(grad_with_aux(_loss), params, model, batch, noise)
            # This is `gradient()`, as one fast compiled kernel where that is possible.
            grads, _ = over_rows("the gradient", gradient, rows=None)
            changes, opt_state = optimizer.update(grads, opt_state)
            return (optax.apply_updates(params, changes), opt_state), None

        return jax.lax.scan(update, state, jax.random.split(key, updates_per_round))

    init_key, train_key = jax.random.split(key)
    params = model.init(init_key)
    state = params, optimizer.init(params)
    (params, _), _ = jax.lax.scan(one_round, state, jax.random.split(train_key, rounds))
    return params, obs_stats, return_stats


def _with_history(model: Model, obs: PyTree, action: PyTree) -> PyTree:
    """The observations [episodes, steps, ...], stacked with earlier ones if `history` is set."""
    history = model.history
    if history is None:
        return obs

    def show(past: PyTree, step: PyTree) -> tuple[PyTree, PyTree]:
        obs, action, next_obs = step
        return history.push(past, action, next_obs), history.shown(past, obs)

    def one_episode(obs: PyTree, action: PyTree) -> PyTree:
        past = history.begin(jax.tree.map(lambda x: x[0], obs))
        next_obs = jax.tree.map(lambda x: jnp.roll(x, -1, axis=0), obs)
        _, shown = jax.lax.scan(show, past, (obs, action, next_obs))
        return shown

    return jax.vmap(one_episode)(obs, action)


def _memories_and_values(
    model: Model, params: PyTree, inputs: Inputs, length: int
) -> tuple[PyTree, Any]:
    """Run the network over whole episodes, in windows of `length` steps.

    Returns:
        The memory before each window [windows, ...], and the values [episodes, steps], which are
        None if the network has no critic.
    """
    episodes = len(jax.tree.leaves(inputs)[0])

    def read_window(carry: PyTree, window: Inputs) -> tuple[PyTree, Any]:
        outputs = model.apply(params, carry, window, jnp.zeros((episodes, length), bool))
        return outputs.carry, (carry, outputs.value)

    def cut_into_windows(array: jax.Array) -> jax.Array:
        """[episodes, steps, ...] becomes [windows of an episode, episodes, length, ...]."""
        return array.reshape(episodes, -1, length, *array.shape[2:]).swapaxes(0, 1)

    first_carry = model.blank_carry(episodes)
    _, by_window = jax.lax.scan(read_window, first_carry, jax.tree.map(cut_into_windows, inputs))
    carries, values = jax.tree.map(lambda x: x.swapaxes(0, 1), by_window)
    carries = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), carries)
    if values is not None:
        values = values.reshape(episodes, -1)
    return carries, values


def _returns(steps: _Steps, values: jax.Array, gamma: Any) -> jax.Array:
    """Discounted returns [episodes, steps].

    A truncated episode bootstraps from the value of its last step, since it has no later one.
    """
    next_values = jnp.where(steps.ended, values, jnp.roll(values, -1, axis=1))
    # With λ = 1, GAE's targets are the discounted returns. It takes the steps as its first axis.
    _, returns = gae(
        steps.reward.T,
        values.T,
        next_values.T,
        steps.terminated.T,
        steps.ended.T,
        gamma=gamma,
        gae_lambda=1.0,
    )
    return returns.T


def _draw_noise(
    key: jax.Array, actions: ActionSpace, leading: tuple[int, ...], std: float
) -> list[jax.Array]:
    """Gaussian noise for each part of a batch of actions, [*leading, elements]."""
    noise = []
    for number, part in enumerate(actions.parts):
        shape = (*leading, math.prod(part.shape))
        noise.append(std * jax.random.normal(jax.random.fold_in(key, number), shape, jnp.float32))
    return noise


def _loss(
    params: PyTree, model: Model, batch: _Windows, noise: list[jax.Array]
) -> tuple[jax.Array, None]:
    """−log π(a + noise | s) + ½(V(s) − return)², as a mean in which padding counts as 0."""
    outputs = model.apply(params, batch.carry, batch.inputs, jnp.zeros_like(batch.valid))
    policy = outputs.distribution
    losses = jnp.zeros(batch.valid.shape)
    # The noise is used with both signs (antithetic sampling). So it widens the policy, but cancels
    # in the gradient of the mean.
    for sign in (1, -1):
        action = _with_noise(policy, batch.action, [sign * part for part in noise])
        losses -= 0.5 * policy.log_prob(action)
    if batch.target is not None:
        losses += 0.5 * (outputs.value - batch.target) ** 2
    return jnp.where(batch.valid, losses, 0.0).mean(), None


def _with_noise(policy: Any, action: PyTree, noise: list[jax.Array]) -> PyTree:
    """The action with `noise` added to its Box parts. A noise of 1 is half the Box's width."""
    if not isinstance(policy, ActionDistribution):  # a user's own may not give a noisy action
        return action
    values = policy.space.flatten(action)
    for number, part in enumerate(policy.space.parts):
        if not isinstance(part, Box):
            continue
        value = values[number]
        box_centre, box_half_width = centre_and_half_width(part)
        centre = jnp.broadcast_to(box_centre, value.shape)
        half_width = jnp.broadcast_to(box_half_width, value.shape)
        unit = (value - centre) / half_width
        if policy.space.kind == "normal":
            unit += noise[number]
        else:  # it is bounded, so the noise goes inside a tanh
            unsquashed = jnp.arctanh(unit.clip(-_SQUASHED_EDGE, _SQUASHED_EDGE))
            unit = jnp.tanh(unsquashed + noise[number])
        values[number] = centre + half_width * unit
    return policy.space.unflatten(values)


def _with_training_counts(obs_stats: Inputs, model: Model, lacks_critic_part: bool) -> Inputs:
    """The normaliser, with larger sample counts, so that training moves it only slowly.

    The network was fitted to these statistics, so 2^24 is added to their counts. A part that the
    data lacks gets the count 1, since training never updates statistics whose count is 0.
    """

    def with_more_steps(stats: PyTree, high: int, low: int) -> PyTree:
        """`stats` with high · 2^24 + low added to each count, which is stored as [high, low]."""
        more = jnp.array([high, low], jnp.int32)
        return jax.tree.map(
            lambda x: x.replace(count=x.count + more),
            stats,
            is_leaf=lambda x: isinstance(x, Moments),
        )

    obs_stats = with_more_steps(obs_stats, high=1, low=0)
    if lacks_critic_part:
        critic_stats = with_more_steps(start_obs_stats(model).critic, high=0, low=1)
        return obs_stats._replace(critic=critic_stats)
    return obs_stats
