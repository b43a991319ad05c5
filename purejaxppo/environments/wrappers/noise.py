"""`obs_noise`: Gaussian noise on what the actor sees.

A *part* of an observation is one of its arrays, and its *path* is its dotted name. A Box is
Gymnasium's space for an array of numbers.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from purejaxppo.config import PyTree, UsageError, unknown_name
from purejaxppo.config.ranges import read_range
from purejaxppo.environments import spaces
from purejaxppo.environments.params import scale_to_range, with_parts
from purejaxppo.environments.vector import VectorEnv


class Noise:
    """Adds noise to observations. `setting` is the value of `obs_noise`.

    Each part of the observation goes by its whole path, such as `agent.arm.angle`. Its standard
    deviation is a number, a tuple with one for each element, or a range to draw from.
    """

    def __init__(self, setting: Any, envs: VectorEnv) -> None:
        self._parts = spaces.named_parts(envs.obs_spaces)
        self._stds = _stds_by_path(setting, envs)
        for path, std in self._stds.items():
            if not isinstance(std, tuple):
                continue
            shape = self._parts[path].shape
            last_axes = shape[len(shape) - np.ndim(std) :]
            if np.shape(std) != last_axes:
                raise UsageError(
                    f"A list in obs_noise has a number for each element, but its shape is "
                    f"{np.shape(std)}, and the observation's {shape}. To draw the noise for each "
                    'episode, give a range such as "0..0.1".'
                )

    def begin(self, key: jax.Array, count: int) -> dict[str, jax.Array]:
        """For each part that has a range, draw the standard deviations of `count` episodes."""
        drawn = {}
        for i, (path, std) in enumerate(self._stds.items()):
            if isinstance(std, str):
                uniform = jax.random.uniform(jax.random.fold_in(key, i), (count,), jnp.float32)
                low, high, is_log, _ = read_range("obs_noise", std)
                drawn[path] = scale_to_range(uniform, low, high, is_log)
        return drawn

    def add(self, key: jax.Array, drawn: dict[str, jax.Array], obs: PyTree) -> PyTree:
        """`obs` [copies, ...] with noise. `drawn` is what `begin` gave for these episodes."""
        clean_parts = spaces.named_parts(obs)
        noisy_parts = {}
        for i, (path, std) in enumerate(self._stds.items()):
            space = self._parts[path]
            clean = clean_parts[path]
            if path in drawn:
                new_axes = (1,) * len(space.shape)
                std = drawn[path].reshape(-1, *new_axes)
            std = jnp.broadcast_to(jnp.asarray(std, jnp.float32), clean.shape)
            normal = jax.random.normal(jax.random.fold_in(key, i), clean.shape, jnp.float32)
            noisy = clean + std * normal
            if not _is_continuous(space):
                low, high = (jnp.broadcast_to(bound, clean.shape) for bound in spaces.bounds(space))
                noisy = jnp.clip(jnp.round(noisy), low, high)
            noisy_parts[path] = noisy.astype(clean.dtype)
        return with_parts(obs, noisy_parts)


def _stds_by_path(setting: Any, envs: VectorEnv) -> dict[str, Any]:
    """The entry of `setting` that applies to each Box that gets noise."""
    seen = {agent: spaces.sensed(tree) for agent, tree in envs.obs_spaces.items()}
    boxes = {path: part for path, part in spaces.named_parts(seen).items() if isinstance(part, Box)}
    if not boxes:
        raise UsageError("obs_noise needs a Box among what the actor sees, but there is none.")
    if not isinstance(setting, Mapping):
        # Boxes of whole numbers, such as images, get noise only if there is no other kind.
        continuous = [path for path, part in boxes.items() if _is_continuous(part)]
        return dict.fromkeys(continuous or boxes, setting)

    paths_by_name: dict[str, list[str]] = {}
    for path in boxes:
        for name in _names_covering(path, envs.is_multi_agent):
            paths_by_name.setdefault(name, []).append(path)
    for name in setting:
        if name not in paths_by_name:
            raise unknown_name("observed Box in obs_noise:", name, paths_by_name)
    # A name that covers fewer parts comes later, so that it overrides a wider one.
    widest_first = sorted(setting, key=lambda name: (-len(paths_by_name[name]), name))
    stds = {}
    for name in widest_first:
        for path in paths_by_name[name]:
            stds[path] = setting[name]
    return dict(sorted(stds.items()))


def _names_covering(path: str, is_multi_agent: bool) -> list[str]:
    """The names by which `obs_noise` can refer to a part.

    A path begins with the agent's name, even if there is only one agent. For `left.arm.angle`, the
    agent is `left`, and the names are `arm` and `arm.angle`. With several agents, they are also
    `left`, `left.arm` and `left.arm.angle`.
    """
    words = path.split(".")
    names = [".".join(words[1:end]) for end in range(2, len(words) + 1)]
    if is_multi_agent:
        names += [".".join(words[:end]) for end in range(1, len(words) + 1)]
    return names


def _is_continuous(part: Any) -> bool:
    """Whether the part holds floats that can take any value, and not only 0 and 1."""
    return spaces.is_real(part) and not isinstance(part, spaces.Flags)
