"""The checks of what users hand the trainer. Each raises a `UsageError` before any compilation."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import Config, Hyper, PyTree, UsageError, unknown_name
from purejaxppo.environments import spaces
from purejaxppo.environments.host.vector import HostVectorEnv
from purejaxppo.environments.vector import VectorEnv, same_structure
from purejaxppo.networks.model import Model
from purejaxppo.ppo.minibatches import count_windows, window_length
from purejaxppo.ppo.objectives import Objective, Terms
from purejaxppo.ppo.rollout import Rollout
from purejaxppo.ppo.state import TrainState


def check_group(name: str, agents: tuple[str, ...], envs: VectorEnv, config: Config) -> None:
    """Whether these agents can follow one policy with these settings."""
    for kind, by_agent in ("observation", envs.obs_spaces), ("action", envs.action_spaces):
        for agent in agents:
            if by_agent[agent] != by_agent[agents[0]]:
                raise UsageError(
                    f"{agents[0]} and {agent} can't share the policy {name!r}: their {kind} "
                    f"spaces are {by_agent[agents[0]]} and {by_agent[agent]}. Change policy_of."
                )
    has_limit = envs.time_limit(envs.default_params) is not None
    if config.stagger and not (has_limit and config.bootstrap_truncation):
        raise UsageError(
            "stagger shortens time limits, so it needs bootstrap_truncation and a JAX "
            "environment with max_steps. Turn it off."
        )
    if isinstance(envs, HostVectorEnv):
        envs.check_room(config.num_envs)
    if config.reset_pool and envs.on_host:
        raise UsageError("reset_pool copies states, so it needs a JAX environment. Leave it out.")
    if config.randomize and envs.on_host:
        raise UsageError("randomize draws env_params, so it needs a JAX environment. Leave it out.")
    if config.memory is None and config.window not in (None, 1):
        raise UsageError(f"window = {config.window} has no effect without memory: set memory.")
    _check_minibatches(config, config.num_envs * len(agents))


def _check_minibatches(config: Config, rows: int) -> None:
    """Refuse a split that would drop samples, or leave one alone with no spread to measure."""
    windows, length = count_windows(config, rows), window_length(config)
    most = windows if length > 1 or windows == 1 else windows // 2
    if windows * length > 1 and windows % config.minibatches == 0 and config.minibatches <= most:
        return
    if windows * length == 1:
        raise UsageError("A rollout of one sample can't be trained on: raise num_envs.")
    divisors = [n for n in range(1, most + 1) if windows % n == 0]
    nearest = sorted(sorted(divisors, key=lambda n: abs(n - config.minibatches))[:6])
    unit = "samples" if length == 1 else f"windows of {length} steps"
    raise UsageError(
        f"minibatches = {config.minibatches} can't split the rollout's {windows} {unit} into "
        f"equal parts of more than one sample. Values that work: {', '.join(map(str, nearest))}."
    )


def checked_objective(objective: Objective) -> Objective:
    def checked(terms: Terms, hyper: Hyper) -> jax.Array:
        losses = objective(terms, hyper)
        if jnp.shape(losses) != terms.ratio.shape:
            raise UsageError(
                f"objective returned shape {jnp.shape(losses)}, but must give one loss for each "
                f"sample, {terms.ratio.shape}. Leave the averaging to the trainer."
            )
        return losses

    return checked


def checked_postprocess(
    postprocess: Callable[..., Rollout] | None, model: Model
) -> Callable[[Rollout, Hyper], Rollout]:
    if postprocess is None:
        return lambda rollout, hyper: rollout
    wants_hyper = "hyper" in inspect.signature(postprocess).parameters

    def checked(stored: Rollout, hyper: Hyper) -> Rollout:
        rollout = as_given(model, stored)
        changed = postprocess(rollout, **({"hyper": hyper} if wants_hyper else {}))
        return changed_rollout("postprocess", stored, rollout, changed)

    return checked


def as_given(model: Model, samples: Any) -> Any:
    """A rollout or minibatch with its observations in their own dtypes, and not narrowed."""

    def widened(obs: PyTree) -> PyTree:
        return jax.tree.map(lambda part, x: x.astype(spaces.dtype_of(part)), model.obs_space, obs)

    replace = samples.replace if isinstance(samples, Rollout) else samples._replace
    return replace(obs=widened(samples.obs), next_obs=widened(samples.next_obs))


def changed_rollout(owner: str, stored: Rollout, shown: Rollout, changed: Any) -> Rollout:
    """What a user's function made of the rollout that it was `shown`."""

    def leaf(path: Any, stored: jax.Array, shown: jax.Array, new: Any) -> jax.Array:
        if jnp.shape(new) != shown.shape:
            raise UsageError(
                f"{owner} changed the shape of rollout{jax.tree_util.keystr(path)} "
                f"from {shown.shape} to {jnp.shape(new)}."
            )
        return stored if new is shown else jnp.asarray(new, shown.dtype)

    is_rollout = isinstance(changed, Rollout) and isinstance(changed.extra, dict)
    if not (is_rollout and same_structure(changed.replace(extra={}), shown.replace(extra={}))):
        raise UsageError(
            f"{owner} must return the rollout, as in rollout.replace(reward=...). "
            "Arrays of your own go into the dict rollout.extra."
        )
    for name, x in spaces.named_parts(changed.extra).items():
        if jnp.shape(x)[:2] != shown.valid.shape:
            raise UsageError(
                f"{owner} gave rollout.extra[{name!r}] the shape {jnp.shape(x)}, but it must "
                f"begin with the steps and rows, {shown.valid.shape}."
            )
    own = jax.tree.map_with_path(leaf, *(x.replace(extra={}) for x in (stored, shown, changed)))
    extra = stored.extra | jax.tree.map(jnp.asarray, changed.extra)
    return own.replace(reward=jnp.where(own.valid, own.reward, 0.0), extra=extra)


def check_hyper(hyper: Hyper, policies: list[str]) -> None:
    for name in hyper.policies.keys() - set(policies):
        raise unknown_name("policy in Hyper.policies:", name, policies)
    for path, value in jax.tree.leaves_with_path(hyper):
        if jnp.ndim(value):
            raise UsageError(
                f"hyper{jax.tree_util.keystr(path)} has shape {jnp.shape(value)}, but must be "
                "one number. To try several, use jax.vmap or a sweep."
            )


def check_type(name: str, value: Any, kind: type) -> None:
    if not (value is None or isinstance(value, kind)):
        raise UsageError(f"{name} must be a pj.{kind.__name__}, not a {type(value).__name__}.")


def as_key(key: Any) -> jax.Array:
    if getattr(key, "dtype", None) == jnp.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    is_key = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not is_key or key.ndim:
        raise UsageError("key must be one key, as from jax.random.key(0). For several, use vmap.")
    return key


def check_one_member(state: TrainState) -> None:
    if state.iteration.ndim:
        raise UsageError(
            f"This state holds {state.iteration.size} members. Use jax.vmap, or pick one with "
            "jax.tree.map(lambda x: x[0], state)."
        )


def check_within_the_run(state: TrainState, config: Config) -> None:
    is_known = not isinstance(state.iteration, jax.core.Tracer) and not jnp.ndim(state.iteration)
    if is_known and int(jax.device_get(state.iteration)) >= config.iterations:
        raise UsageError(
            f"This state has trained all of total_steps = {config.total_steps:,}, and its learning "
            "rate has been annealed to 0. Raise total_steps, or set anneal_lr = False."
        )
