"""The checks of what users hand the trainer. Each raises a `UsageError` before any compilation."""

from collections.abc import Mapping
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
    """Check that these agents can follow the policy `name` with these settings."""
    _check_same_spaces(name, agents, "observation", envs.obs_spaces)
    _check_same_spaces(name, agents, "action", envs.action_spaces)
    has_limit = envs.time_limit(envs.default_params) is not None
    if config.stagger and not (has_limit and config.bootstrap_truncation):
        raise UsageError(
            "stagger shortens time limits, so it needs bootstrap_truncation and a JAX "
            "environment with max_steps. Turn it off."
        )
    if envs.on_host:
        _check_host_settings(envs, config)
    _check_wrappers(envs, config)
    if config.memory is None and config.window not in (None, 1):
        raise UsageError(f"window = {config.window} has no effect without memory: set memory.")
    if "minibatches" in settings_of(config.algorithm):
        _check_minibatches(config, config.num_envs * len(agents))


def why_it_cannot_learn(config: Config, model: Model, agents: tuple[str, ...]) -> list[str]:
    """A message for each reason why one policy couldn't learn. A frozen policy has none."""
    if config.frozen:
        return []
    reasons = []
    # One of several agents may well have nothing to choose, while the others learn.
    if agents == (SOLE_AGENT,) and all(_has_one_value(part) for part in model.actions.parts):
        reasons.append(
            f"The action space {model.actions.tree} allows one action alone, so there is nothing "
            "to learn. Widen its bounds. In a MuJoCo model, give each actuator a ctrlrange."
        )
    algorithm = algorithms.load(config.algorithm)
    if hasattr(algorithm, "why_it_cannot_learn"):
        reasons += algorithm.why_it_cannot_learn(config, len(agents))
    return reasons


def check_hyper(hyper: Hyper, policies: list[str]) -> None:
    """Check that `hyper` holds single numbers, and names no policy that isn't in `policies`."""
    for name in hyper.policies:
        if name not in policies:
            raise unknown_name("policy in Hyper.policies:", name, policies)
    for path, value in jax.tree.leaves_with_path(hyper):
        if jnp.ndim(value) > 0:
            raise UsageError(
                f"hyper{jax.tree_util.keystr(path)} has shape {jnp.shape(value)}, but must be "
                "one number. To try several, use jax.vmap or a sweep."
            )


def check_type(name: str, value: Any, kind: type) -> None:
    """Check that the argument `name` is None or an instance of `kind`."""
    if not (value is None or isinstance(value, kind)):
        raise UsageError(f"{name} must be a pj.{kind.__name__}, not a {type(value).__name__}.")


def as_key(key: Any) -> jax.Array:
    """One key as from `jax.random.key`. It may be given in the older form of `PRNGKey` too."""
    if getattr(key, "dtype", None) == jnp.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    is_key = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not is_key or key.ndim > 0:
        raise UsageError("key must be one key, as from jax.random.key(0). For several, use vmap.")
    return key


def check_one_member(state: TrainState) -> None:
    """Refuse a state that holds several members side by side, as `vmap` returns them."""
    if state.iteration.ndim > 0:
        raise UsageError(
            f"This state holds {state.iteration.size} members. Use jax.vmap, or pick one with "
            "jax.tree.map(lambda x: x[0], state)."
        )


def check_within_the_run(state: TrainState, config: Config) -> None:
    """Refuse a step after the last iteration. Under `jit` or `vmap`, nothing is checked."""
    if isinstance(state.iteration, jax.core.Tracer) or jnp.ndim(state.iteration) > 0:
        return
    if int(jax.device_get(state.iteration)) >= config.iterations:
        raise UsageError(
            f"This state has trained all of total_steps = {config.total_steps:,}, and its learning "
            "rate has been annealed to 0. Raise total_steps, or set anneal_lr = False."
        )


def _check_same_spaces(
    policy: str, agents: tuple[str, ...], kind: str, by_agent: Mapping[str, Any]
) -> None:
    first = agents[0]
    for agent in agents:
        if by_agent[agent] != by_agent[first]:
            raise UsageError(
                f"{first} and {agent} can't share the policy {policy!r}: their {kind} "
                f"spaces are {by_agent[first]} and {by_agent[agent]}. Change policy_of."
            )


def _check_host_settings(envs: VectorEnv, config: Config) -> None:
    """Refuse the settings that simulators on the host can't follow."""
    if config.reset_pool:
        raise UsageError("reset_pool copies states, so it needs a JAX environment. Leave it out.")
    if config.randomize:
        raise UsageError("randomize draws env_params, so it needs a JAX environment. Leave it out.")
    if config.action_repeat > 1 and not envs.env.restarts_one:
        raise UsageError(
            "action_repeat must restart single copies, which this vector environment can't. Give "
            "an id or a function that builds one copy, or use the simulator's own frame skip."
        )


def _check_wrappers(envs: VectorEnv, config: Config) -> None:
    """Refuse an `action_repeat`, `action_delay` or `obs_noise` that the environment can't take."""
    repeats = config.action_repeat > 1
    if isinstance(envs.env, Seat) and (repeats or config.action_delay):
        name = "action_repeat" if repeats else "action_delay"
        raise UsageError(f"{name} would make illegal moves in a game in turns. Leave it out.")
    if config.obs_noise:
        Noise(config.obs_noise, envs)  # building it checks the setting against the spaces


def _check_minibatches(config: Config, rows: int) -> None:
    """Refuse minibatches of unequal sizes, or of one sample, which has no variance to scale by."""
    windows = count_windows(config, rows)
    length = config.window_length
    if windows * length == 1:
        raise UsageError("A rollout of one sample can't be trained on: raise num_envs.")
    most_minibatches = windows if length > 1 else windows // 2
    if windows % config.minibatches == 0 and config.minibatches <= most_minibatches:
        return

    divisors = [number for number in range(1, most_minibatches + 1) if windows % number == 0]
    divisors.sort(key=lambda number: abs(number - config.minibatches))
    nearest = ", ".join(str(number) for number in sorted(divisors[:6]))
    unit = "samples" if length == 1 else f"windows of {length} steps"
    raise UsageError(
        f"minibatches = {config.minibatches} can't split the rollout's {windows} {unit} into "
        f"equal parts of more than one sample. Values that work: {nearest}."
    )


def _has_one_value(space: Any) -> bool:
    low, high = spaces.bounds(space)
    return np.array_equal(low, high)
