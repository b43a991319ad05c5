"""The checks of what users hand the trainer. Each raises a `UsageError` before any compilation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config import (
    Config,
    Hyper,
    UsageError,
    algorithms,
    settings_of,
    unknown_name,
)
from purejaxppo.core.minibatches import count_windows
from purejaxppo.core.state import TrainState
from purejaxppo.environments import spaces
from purejaxppo.environments.games import Seat
from purejaxppo.environments.vector import SOLE_AGENT, VectorEnv
from purejaxppo.environments.wrappers.noise import Noise
from purejaxppo.networks import Model


def check_team(name: str, agents: tuple[str, ...], envs: VectorEnv, config: Config) -> None:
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
    if config.reset_pool and envs.on_host:
        raise UsageError("reset_pool copies states, so it needs a JAX environment. Leave it out.")
    if config.randomize and envs.on_host:
        raise UsageError("randomize draws env_params, so it needs a JAX environment. Leave it out.")
    check_wrappers(envs, config)
    if config.memory is None and config.window not in (None, 1):
        raise UsageError(f"window = {config.window} has no effect without memory: set memory.")
    if "minibatches" in settings_of(config.algorithm):
        _check_minibatches(config, config.num_envs * len(agents))


def why_it_cannot_learn(config: Config, model: Model, agents: tuple[str, ...]) -> list[str]:
    """For one policy. There is no reason unless it is meant to learn."""
    if config.frozen:
        return []
    reasons = []
    parts = model.actions.parts
    # One of several agents may well have nothing to choose, while the others learn.
    if agents == (SOLE_AGENT,) and all(np.array_equal(*spaces.bounds(part)) for part in parts):
        reasons.append(
            f"The action space {model.actions.tree} allows one action alone, so there is nothing "
            "to learn. Widen its bounds. In a MuJoCo model, give each actuator a ctrlrange."
        )
    algorithm = algorithms.load(config.algorithm)
    if hasattr(algorithm, "why_it_cannot_learn"):
        reasons += algorithm.why_it_cannot_learn(config, len(agents))
    return reasons


def check_wrappers(envs: VectorEnv, config: Config) -> None:
    repeats = config.action_repeat > 1
    if isinstance(envs.env, Seat) and (repeats or config.action_delay):
        name = "action_repeat" if repeats else "action_delay"
        raise UsageError(f"{name} would make illegal moves in a game in turns. Leave it out.")
    if repeats and envs.on_host and not envs.env.restarts_one:
        raise UsageError(
            "action_repeat must restart single copies, which this vector environment can't. Give "
            "an id or a function that builds one copy, or use the simulator's own frame skip."
        )
    if config.obs_noise:
        Noise(config.obs_noise, envs)


def _check_minibatches(config: Config, rows: int) -> None:
    """Refuse a split that would drop samples, or leave one alone with no spread to measure."""
    windows, length = count_windows(config, rows), config.window_length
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
