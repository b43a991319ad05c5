"""`obs_noise`: Gaussian noise on what the actor sees."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from purejaxppo.config import PyTree, UsageError, unknown_name
from purejaxppo.config.ranges import read_range
from purejaxppo.environments import spaces
from purejaxppo.environments.params import with_parts
from purejaxppo.environments.vector import VectorEnv


class Noise:
    """Parts go by their whole paths here, which begin with the agent."""

    def __init__(self, setting: Any, envs: VectorEnv) -> None:
        self._parts = spaces.named_parts(envs.obs_spaces)
        self._stds = _by_part(setting, envs)
        for path, std in self._stds.items():
            shape = self._parts[path].shape
            if isinstance(std, tuple) and np.shape(std) != shape[len(shape) - np.ndim(std) :]:
                raise UsageError(
                    f"A list in obs_noise has a number for each element, but its shape is "
                    f"{np.shape(std)}, and the observation's {shape}. To draw the noise for each "
                    'episode, give a range such as "0..0.1".'
                )

    def begin(self, key: jax.Array, count: int) -> dict[str, jax.Array]:
        """The deviations that each copy's episode draws from a range."""
        drawn = {}
        for i, (path, std) in enumerate(self._stds.items()):
            if isinstance(std, str):
                share = jax.random.uniform(jax.random.fold_in(key, i), (count,), jnp.float32)
                low, high, log, _ = read_range("obs_noise", std)
                drawn[path] = low * (high / low) ** share if log else low + share * (high - low)
        return drawn

    def add(self, key: jax.Array, drawn: dict[str, jax.Array], obs: PyTree) -> PyTree:
        clean, noisy = spaces.named_parts(obs), {}
        for i, (path, std) in enumerate(self._stds.items()):
            part, x = self._parts[path], clean[path]
            std = drawn[path].reshape(-1, *[1] * len(part.shape)) if path in drawn else std
            std = jnp.broadcast_to(jnp.asarray(std, jnp.float32), x.shape)
            value = x + std * jax.random.normal(jax.random.fold_in(key, i), x.shape, jnp.float32)
            if not _is_continuous(part):
                low, high = (jnp.broadcast_to(bound, x.shape) for bound in spaces.bounds(part))
                value = jnp.clip(jnp.round(value), low, high)
            noisy[path] = value.astype(x.dtype)
        return with_parts(obs, noisy)


def _by_part(setting: Any, envs: VectorEnv) -> dict[str, Any]:
    seen = {agent: spaces.sensed(tree) for agent, tree in envs.obs_spaces.items()}
    boxes = {path: x for path, x in spaces.named_parts(seen).items() if isinstance(x, Box)}
    if not boxes:
        raise UsageError("obs_noise needs a Box among what the actor sees, but there is none.")
    if not isinstance(setting, Mapping):
        continuous = [path for path, part in boxes.items() if _is_continuous(part)]
        return dict.fromkeys(continuous or boxes, setting)

    covered: dict[str, list[str]] = {}  # by each name that the table may use
    for path in boxes:
        for words in (path.split(".")[1:], path.split("."))[: 1 + envs.is_multi_agent]:
            for depth in range(len(words)):
                covered.setdefault(".".join(words[: depth + 1]), []).append(path)
    for name in setting.keys() - covered.keys():
        raise unknown_name("observed Box in obs_noise:", name, covered)
    widest_first = sorted(setting, key=lambda name: (-len(covered[name]), name))
    stds = {path: setting[name] for name in widest_first for path in covered[name]}
    return dict(sorted(stds.items()))


def _is_continuous(part: Any) -> bool:
    return spaces.is_real(part) and not isinstance(part, spaces.Flags)
