"""From a network's outputs to a distribution over a whole action space."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnasium.spaces import Box

from purejaxppo.config import PyTree, UsageError, unknown_name
from purejaxppo.environments import spaces
from purejaxppo.kernels.accelerators.short_axes import sum_last
from purejaxppo.kernels.keys import consecutive_keys
from purejaxppo.networks.distributions import (
    FORBIDDEN_LOGIT,
    LOG_STD_RANGE,
    Beta,
    Categorical,
    Normal,
    TanhNormal,
    key_noise,
)

_NEAR_A_BOUND = 0.001  # in half-widths, since a squashed action never quite reaches one


class ActionDistribution(struct.PyTreeNode):
    """π(· | s): every element of every part of the action is independent of the others."""

    parts: tuple[Any, ...]  # one of those in distributions.py for each
    space: "ActionSpace" = struct.field(pytree_node=False)

    def sample(self, noise: list[jax.Array]) -> PyTree:
        """An action, from the noise of `ActionSpace.noise`. Box parts aren't clipped yet."""
        pairs = zip(self.parts, noise, strict=True)
        return self.space.unflatten([part.sample(own) for part, own in pairs])

    def mode(self) -> PyTree:
        return self.space.unflatten([part.mode() for part in self.parts])

    def log_prob(self, action: PyTree) -> jax.Array:
        pairs = zip(self.parts, self.space.flatten(action), strict=True)
        return _total([part.log_prob(elements) for part, elements in pairs])

    def entropy(self) -> jax.Array:
        return _total([part.entropy() for part in self.parts])

    def kl_divergence(self, other: Self) -> jax.Array:
        """The exact KL(self ‖ other)."""
        return _total([p.kl_divergence(q) for p, q in zip(self.parts, other.parts, strict=True)])

    def distance_beyond_bounds(self) -> jax.Array | float:
        """The distance from the Gaussians' means to their Box, in half-widths.

        It is 0 within the Box, and for the distributions that can't leave it.
        """
        distances = []
        for part, box in zip(self.parts, self.space.parts, strict=True):
            if isinstance(part, Normal):
                low, high, half_width = _limits(box, part.mean.shape)
                beyond = jax.nn.relu(part.mean - high) + jax.nn.relu(low - part.mean)
                distances.append(beyond / half_width)
        return _total(distances) if distances else 0.0


class ActionSpace:
    """An action space as the network sees it: a row of logits and means, part after part.

    `kind` is the distribution of Box parts. With `initial_std`, the outputs hold deviations too.
    """

    def __init__(
        self, tree: PyTree, kind: str = "normal", initial_std: float | None = None
    ) -> None:
        self.tree, self.kind, self._initial_std = tree, kind, initial_std
        self.parts, self.structure = jax.tree.flatten(tree)
        boxes = [part for part in self.parts if isinstance(part, Box)]
        self.has_box, self.has_std = bool(boxes), bool(boxes) and kind != "beta"
        self.has_choices = len(boxes) < len(self.parts)
        a_box_element = 2 if kind == "beta" or initial_std else 1
        self.sizes = [
            output_size(part) * (a_box_element if isinstance(part, Box) else 1)
            for part in self.parts
        ]
        self.num_outputs = sum(self.sizes)
        self.num_stds = sum(map(output_size, boxes)) if a_box_element == 1 else 0
        self.is_plain = not boxes or (kind == "normal" and not initial_std)
        for part in boxes if kind != "normal" else ():
            if not np.array_equal(spaces.finite_range(part), spaces.bounds(part)):
                raise UsageError(
                    f"distribution = {kind!r} needs finite bounds, each low below its high, but "
                    f"the action is {part}. Bound it, or train PPO with 'normal'."
                )

    def distribution(
        self, outputs: jax.Array, log_std: jax.Array, mask: PyTree = None
    ) -> ActionDistribution:
        """From `outputs` [..., num_outputs], `log_std` [num_stds] and an `action_mask`."""
        masks = self.part_masks(mask, outputs.shape[:-1])
        chunks = jnp.split(outputs, np.cumsum(self.sizes)[:-1], axis=-1)
        parts: list[Any] = []
        for part, chunk, allowed in zip(self.parts, chunks, masks, strict=True):
            if isinstance(part, Box):
                own, log_std = jnp.split(log_std, [chunk.shape[-1] if self.num_stds else 0])
                parts.append(self._over_box(part, chunk, own))
            else:
                parts.append(_categorical(part, chunk, allowed))
        return ActionDistribution(tuple(parts), self)

    def noise(self, key: jax.Array, leading: tuple[int, ...]) -> list[jax.Array]:
        """The randomness of sampling. It doesn't depend on the policy, so it is drawn in bulk."""
        drawn = []
        for part, own_key in zip(self.parts, consecutive_keys(key, len(self.parts)), strict=True):
            shape = (*leading, math.prod(part.shape))
            if isinstance(part, Box) and self.kind == "beta":
                drawn.append(key_noise(own_key, shape))
            elif isinstance(part, Box):
                drawn.append(jax.random.normal(own_key, shape, jnp.float32))
            else:
                widest = int(spaces.choice_counts(part).max())
                drawn.append(jax.random.gumbel(own_key, (*shape, widest), jnp.float32))
        return drawn

    def flatten(self, action: PyTree) -> list[jax.Array]:
        """Each part as [..., elements], with choices counted from 0."""
        flat = []
        for part, value in zip(self.parts, jax.tree.leaves(action), strict=True):
            value = value.reshape(*value.shape[: value.ndim - len(part.shape)], -1)
            is_box = isinstance(part, Box)
            flat.append(value if is_box else value.astype(jnp.int32) - _lowest(part, value))
        return flat

    def unflatten(self, flat: list[jax.Array]) -> PyTree:
        values = []
        for part, value in zip(self.parts, flat, strict=True):
            if not isinstance(part, Box):
                value = (value + _lowest(part, value)).astype(spaces.dtype_of(part))
            values.append(value.reshape(value.shape[:-1] + part.shape))
        return jax.tree.unflatten(self.structure, values)

    def as_vectors(self, action: PyTree) -> jax.Array:
        """The action that the environment gets, as a network's input."""
        vectors = []
        for part, value in zip(self.parts, self.flatten(self.clip(action)), strict=True):
            if isinstance(part, Box):
                centre, half = (
                    jnp.broadcast_to(x, value.shape) for x in centre_and_half_width(part)
                )
                vectors.append((value - centre) / half)
            else:
                counts = enumerate(spaces.choice_counts(part))
                vectors += [jax.nn.one_hot(value[..., i], n, dtype=jnp.float32) for i, n in counts]
        return jnp.concatenate(vectors, axis=-1)

    def from_vectors(self, vectors: jax.Array) -> PyTree:
        """The action for `vectors` [..., elements] with the bounds at ±1. All parts are Boxes."""
        sizes, flat = [output_size(part) for part in self.parts], []
        chunks = jnp.split(vectors, np.cumsum(sizes)[:-1], axis=-1)
        for part, chunk in zip(self.parts, chunks, strict=True):
            centre, half = (jnp.broadcast_to(x, chunk.shape) for x in centre_and_half_width(part))
            flat.append(centre + half * chunk)
        return self.unflatten(flat)

    def chosen(self, outputs: jax.Array, action: PyTree) -> jax.Array:
        """Of `outputs` [..., num_outputs], the sum of those that a discrete action picks."""
        return sum_last(outputs * self.as_vectors(action))

    def clip(self, action: PyTree) -> PyTree:
        """The action as the environment gets it."""
        return jax.tree.map(_clip, self.tree, action)

    def share_at_bounds(self, action: PyTree) -> jax.Array | None:
        """For each action, the share of its Box elements that lie at a bound or beyond.

        It is None unless some element has a bound.
        """
        flags = []
        for part, value in zip(self.parts, self.flatten(action), strict=True):
            if isinstance(part, Box) and (part.bounded_below.any() or part.bounded_above.any()):
                low, high, half_width = _limits(part, value.shape)
                margin = _NEAR_A_BOUND * half_width
                flags.append((value <= low + margin) | (value >= high - margin))
        return jnp.concatenate(flags, axis=-1).mean(-1, dtype=jnp.float32) if flags else None

    def part_masks(self, mask: PyTree, leading: tuple[int, ...]) -> list[jax.Array | None]:
        """For each part, its flags [..., outputs] from an `action_mask`, or None."""
        return _share_out(self.tree, mask, leading, f"obs.{spaces.MASK_KEY}")

    def nothing_allowed(self, mask: PyTree, leading: tuple[int, ...]) -> jax.Array:
        """Where a mask forbids every choice of some element."""
        empty = jnp.zeros(leading, bool)
        for part, allowed in zip(self.parts, self.part_masks(mask, leading), strict=True):
            if allowed is not None:
                empty |= (~_by_element(part, allowed).any(-1)).any(-1)
        return empty

    def _over_box(self, part: Box, outputs: jax.Array, log_std: jax.Array) -> Any:
        shape = *outputs.shape[:-1], output_size(part)
        centre, half_width = (jnp.broadcast_to(x, shape) for x in centre_and_half_width(part))
        if self.kind == "beta":
            alpha, beta = jnp.split(1 + jax.nn.softplus(outputs), 2, axis=-1)
            return Beta(alpha, beta, centre, half_width)
        if self._initial_std:
            outputs, change = jnp.split(outputs, 2, axis=-1)
            start, (low, high) = math.log(self._initial_std), LOG_STD_RANGE
            log_std = jnp.clip(start + change, min(low, start - 1), max(high, start + 1))
        std = jnp.broadcast_to(jnp.exp(log_std), shape)
        if self.kind == "tanh_normal":
            return TanhNormal(Normal(outputs, std), centre, half_width)
        return Normal(mean=centre + half_width * outputs, std=half_width * std)


def output_size(part: Any) -> int:
    return math.prod(part.shape) if isinstance(part, Box) else int(spaces.choice_counts(part).sum())


def _lowest(part: Any, like: jax.Array) -> jax.Array:
    return jnp.broadcast_to(spaces.bounds(part)[0].ravel().astype(np.int32), like.shape)


def _total(terms: list[jax.Array]) -> jax.Array:
    return sum_last(jnp.concatenate(terms, axis=-1))


def centre_and_half_width(part: Box) -> tuple[np.ndarray, np.ndarray]:
    """Outputs of −1 and 1 are the bounds, so that any Box is as easy to learn as [−1, 1]."""
    low, high = (bound.ravel().astype(np.float32) for bound in spaces.finite_range(part))
    return (low + high) / 2, (high - low) / 2


def _limits(part: Box, shape: tuple[int, ...]) -> list[jax.Array]:
    """Each element's lower bound, upper bound and half-width, in `shape` [..., elements]."""
    low, high = (bound.ravel().astype(np.float32) for bound in spaces.bounds(part))
    return [jnp.broadcast_to(x, shape) for x in (low, high, centre_and_half_width(part)[1])]


def _categorical(part: Any, outputs: jax.Array, allowed: jax.Array | None) -> Categorical:
    logits = _by_element(part, outputs)
    if allowed is not None:
        allowed = _by_element(part, allowed)
        # Something must be chosen: a mask that allows nothing is ignored, and counted elsewhere.
        allowed |= ~allowed.any(-1, keepdims=True)
        logits = jnp.where(allowed, logits, FORBIDDEN_LOGIT)
    return Categorical(logits)


def _by_element(part: Any, flat: jax.Array) -> jax.Array:
    """Logits or flags [..., all choices] as [..., elements, most choices]. Padding is forbidden."""
    counts = spaces.choice_counts(part)
    if counts.min() == counts.max():
        return flat.reshape(*flat.shape[:-1], len(counts), counts[0])
    exists = np.arange(counts.max()) < counts[:, None]
    padded = flat[..., np.cumsum(exists).reshape(exists.shape) - 1]
    is_choice = jnp.broadcast_to(exists, padded.shape)
    if flat.dtype == bool:
        return padded & is_choice  # onnxruntime has no `where` for flags
    return jnp.where(is_choice, padded, FORBIDDEN_LOGIT)


def _clip(part: Any, value: jax.Array) -> jax.Array:
    if not isinstance(part, Box):
        return value
    value = value if spaces.is_real(part) else jnp.round(value)
    low, high = (bound.astype(np.float32) for bound in spaces.bounds(part))
    # As float32, a bound such as 0.3 may lie just outside a float64 Box.
    low = np.where(low < part.low, np.nextafter(low, high), low)
    high = np.where(high > part.high, np.nextafter(high, low), high)
    bounds = (jnp.broadcast_to(x, value.shape) for x in (low, high))
    return jnp.clip(value, *bounds).astype(spaces.dtype_of(part))


def _share_out(tree: PyTree, mask: PyTree, leading: tuple[int, ...], path: str) -> list[Any]:
    parts = jax.tree.leaves(tree)
    if mask is None:
        return [None] * len(parts)
    if isinstance(tree, dict) and isinstance(mask, dict):
        for key in mask.keys() - tree.keys():
            raise unknown_name(f"action part in {path}:", key, tree)
        shares = (_share_out(tree[k], mask.get(k), leading, f"{path}.{k}") for k in sorted(tree))
        return [flags for share in shares for flags in share]

    flags = jnp.concatenate([x.reshape(*leading, -1) != 0 for x in jax.tree.leaves(mask)], axis=-1)
    sizes = [0 if isinstance(part, Box) else output_size(part) for part in parts]
    if flags.shape[-1] != sum(sizes):
        raise UsageError(
            f"{path} has {flags.shape[-1]} flags, but needs {sum(sizes)}: one for each choice of "
            f"each discrete element of {tree}."
        )
    chunks = jnp.split(flags, np.cumsum(sizes)[:-1], axis=-1)
    return [chunk if size else None for chunk, size in zip(chunks, sizes, strict=True)]
