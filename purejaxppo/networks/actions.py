"""From a network's outputs to a distribution over a whole action space.

A *part* is one array of an action, and an *element* is one number of a part. A Box's *half-width*
is the distance from its centre to its bounds. `leading` is the shape of a batch.
"""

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

# A squashed action never quite reaches a bound, so within this many half-widths counts as at it.
_NEAR_A_BOUND = 0.001


class ActionDistribution(struct.PyTreeNode):
    """The policy π(· | s) in a batch of states [...].

    An action may have several parts, as in a Dict, and each part may have several elements. All
    elements are independent, so log-probabilities, entropies and KLs are sums over them.

    Attributes:
        parts: A distribution for each part: a `Categorical`, `Normal`, `TanhNormal` or `Beta`.
    """

    parts: tuple[Any, ...]
    space: "ActionSpace" = struct.field(pytree_node=False)

    def sample(self, noise: list[jax.Array]) -> PyTree:
        """An action, from the noise of `ActionSpace.noise`. Box parts aren't clipped yet."""
        samples = []
        for part, part_noise in zip(self.parts, noise, strict=True):
            samples.append(part.sample(part_noise))
        return self.space.unflatten(samples)

    def mode(self) -> PyTree:
        """The action of a deterministic policy: the likeliest choice, or a Gaussian's centre."""
        return self.space.unflatten([part.mode() for part in self.parts])

    def log_prob(self, action: PyTree) -> jax.Array:
        """log π(action | s) in each state, [...]."""
        log_probs = []
        for part, elements in zip(self.parts, self.space.flatten(action), strict=True):
            log_probs.append(part.log_prob(elements))
        return _sum_over_elements(log_probs)

    def entropy(self) -> jax.Array:
        """−E[log π(a | s)] in each state, [...]."""
        return _sum_over_elements([part.entropy() for part in self.parts])

    def kl_divergence(self, other: Self) -> jax.Array:
        """The exact KL(self ‖ other) in each state, [...]."""
        divergences = []
        for part, other_part in zip(self.parts, other.parts, strict=True):
            divergences.append(part.kl_divergence(other_part))
        return _sum_over_elements(divergences)

    def distance_beyond_bounds(self) -> jax.Array | float:
        """How far the Gaussians' means lie outside their Box, in standard deviations, [...].

        It is 0 within the Box, and for the distributions that can't leave it. In this unit, its
        gradient grows like the policy gradient as the deviation shrinks, and so is never drowned.
        """
        distances = []
        for part, box in zip(self.parts, self.space.parts, strict=True):
            if isinstance(part, Normal):
                low, high, _ = _limits(box, part.mean.shape)
                beyond = jax.nn.relu(part.mean - high) + jax.nn.relu(low - part.mean)
                distances.append(beyond / jax.lax.stop_gradient(part.std))
        return _sum_over_elements(distances) if distances else 0.0


class ActionSpace:
    """An action space as the network sees it. An algorithm gets one as `learner.actions`.

    The actor's head gives one vector, with the outputs of each part after those of the part before.
    A discrete element takes a logit for each choice. An element of a Box takes a mean, or two
    outputs if it has a Beta distribution or a deviation that depends on the state.

    Args:
        tree: The action space, as a pytree of parts.
        kind: The distribution of Box parts: "normal", "tanh_normal" or "beta".
        initial_std: If it is given, the deviation depends on the state, and starts near this.

    Attributes:
        num_outputs: The width that the actor's head needs.
        num_stds: The length of the learned vector `log_std`, which doesn't depend on the state.
        has_box: Whether any part is a Box.
        has_choices: Whether any part is discrete.
    """

    def __init__(
        self, tree: PyTree, kind: str = "normal", initial_std: float | None = None
    ) -> None:
        self.tree = tree
        self.kind = kind
        self._initial_std = initial_std
        self.parts, self.structure = jax.tree.flatten(tree)

        boxes = [part for part in self.parts if isinstance(part, Box)]
        self.has_box = len(boxes) > 0
        self.has_choices = len(boxes) < len(self.parts)
        self.has_std = self.has_box and kind != "beta"
        # The outputs of a plain space are nothing but logits and the means of unsquashed Gaussians.
        self.is_plain = not self.has_box or (kind == "normal" and not initial_std)

        has_two_outputs_per_element = kind == "beta" or bool(initial_std)
        self.sizes: list[int] = []  # how many outputs each part takes
        self.num_stds = 0
        for part in self.parts:
            size = output_size(part)
            if isinstance(part, Box) and has_two_outputs_per_element:
                size *= 2
            elif isinstance(part, Box):
                self.num_stds += size
            self.sizes.append(size)
        self.num_outputs = sum(self.sizes)

        if kind != "normal":
            for box in boxes:
                _check_bounded(box, kind)

    def distribution(
        self, outputs: jax.Array, log_std: jax.Array, mask: PyTree = None
    ) -> ActionDistribution:
        """The policy that the actor's outputs stand for.

        Args:
            outputs: Those of the actor's head, [..., num_outputs].
            log_std: The logarithm of each Gaussian's standard deviation, [num_stds].
            mask: The observation's `action_mask`, if it has one.
        """
        masks = self.part_masks(mask, outputs.shape[:-1])
        outputs_by_part = _split(outputs, self.sizes)
        parts: list[Any] = []
        for part, part_outputs, allowed in zip(self.parts, outputs_by_part, masks, strict=True):
            if isinstance(part, Box):
                # Each Box takes its entries from the front of `log_std`, and leaves the rest.
                count = part_outputs.shape[-1] if self.num_stds else 0
                part_log_std, log_std = jnp.split(log_std, [count])
                parts.append(self._box_distribution(part, part_outputs, part_log_std))
            else:
                parts.append(_categorical(part, part_outputs, allowed))
        return ActionDistribution(tuple(parts), self)

    def noise(self, key: jax.Array, leading: tuple[int, ...]) -> list[jax.Array]:
        """The random numbers with which a distribution samples actions [*leading, ...].

        They don't depend on the policy, so a whole rollout's can be drawn before it begins.
        """
        noise = []
        for part, part_key in zip(self.parts, consecutive_keys(key, len(self.parts)), strict=True):
            shape = (*leading, math.prod(part.shape))
            if isinstance(part, Box) and self.kind == "beta":
                noise.append(key_noise(part_key, shape))
            elif isinstance(part, Box):
                noise.append(jax.random.normal(part_key, shape, jnp.float32))
            else:
                most_choices = int(spaces.choice_counts(part).max())
                noise.append(jax.random.gumbel(part_key, (*shape, most_choices), jnp.float32))
        return noise

    def flatten(self, action: PyTree) -> list[jax.Array]:
        """Each part of an action as an array [..., elements], with choices counted from 0."""
        flat = []
        for part, value in zip(self.parts, jax.tree.leaves(action), strict=True):
            leading = value.shape[: value.ndim - len(part.shape)]
            value = value.reshape(*leading, -1)
            if not isinstance(part, Box):
                value = value.astype(jnp.int32) - _lowest_choice(part, value.shape)
            flat.append(value)
        return flat

    def unflatten(self, flat: list[jax.Array]) -> PyTree:
        """Undo `flatten`, which gives an action in the containers and shapes of its space."""
        values = []
        for part, value in zip(self.parts, flat, strict=True):
            if not isinstance(part, Box):
                value = (value + _lowest_choice(part, value.shape)).astype(spaces.dtype_of(part))
            values.append(value.reshape(value.shape[:-1] + part.shape))
        return jax.tree.unflatten(self.structure, values)

    def as_vectors(self, action: PyTree) -> jax.Array:
        """Turn actions into vectors [..., n] that a network can read, such as a critic's.

        A choice becomes one-hot. A Box is clipped, and scaled so that its bounds are at ±1.
        """
        vectors = []
        for part, value in zip(self.parts, self.flatten(self.clip(action)), strict=True):
            if isinstance(part, Box):
                centre, half_width = _broadcast_centre_and_half_width(part, value.shape)
                vectors.append((value - centre) / half_width)
            else:
                for element, choices in enumerate(spaces.choice_counts(part)):
                    vectors.append(jax.nn.one_hot(value[..., element], choices, dtype=jnp.float32))
        return jnp.concatenate(vectors, axis=-1)

    def from_vectors(self, vectors: jax.Array) -> PyTree:
        """Turn vectors [..., elements] with the bounds at ±1 into actions of Box parts alone."""
        sizes = [output_size(part) for part in self.parts]
        flat = []
        for part, values in zip(self.parts, _split(vectors, sizes), strict=True):
            centre, half_width = _broadcast_centre_and_half_width(part, values.shape)
            flat.append(centre + half_width * values)
        return self.unflatten(flat)

    def chosen(self, outputs: jax.Array, action: PyTree) -> jax.Array:
        """Pick the output of a discrete action from `outputs` [..., num_outputs], as for Q(s, a).

        For an action of several elements, it gives the sum of their outputs. The result is [...].
        """
        return sum_last(outputs * self.as_vectors(action))

    def clip(self, action: PyTree) -> PyTree:
        """The action as the environment gets it, with each Box part clipped to its bounds."""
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
        if not flags:
            return None
        return jnp.concatenate(flags, axis=-1).mean(-1, dtype=jnp.float32)

    def part_masks(self, mask: PyTree, leading: tuple[int, ...]) -> list[jax.Array | None]:
        """Split an `action_mask` into flags [*leading, choices], or None, for each part."""
        return _split_mask(self.tree, mask, leading, f"obs.{spaces.MASK_KEY}")

    def nothing_allowed(self, mask: PyTree, leading: tuple[int, ...]) -> jax.Array:
        """Flags [*leading] for where a mask forbids every choice of some element."""
        is_stuck = jnp.zeros(leading, bool)
        for part, allowed in zip(self.parts, self.part_masks(mask, leading), strict=True):
            if allowed is not None:
                has_a_choice = _by_element(part, allowed).any(-1)  # [*leading, elements]
                is_stuck |= (~has_a_choice).any(-1)
        return is_stuck

    def _box_distribution(self, part: Box, outputs: jax.Array, log_std: jax.Array) -> Any:
        """The distribution of one Box part, from its own outputs and its entries of `log_std`."""
        shape = (*outputs.shape[:-1], output_size(part))
        centre, half_width = _broadcast_centre_and_half_width(part, shape)
        if self.kind == "beta":
            alpha, beta = jnp.split(1 + jax.nn.softplus(outputs), 2, axis=-1)
            return Beta(alpha, beta, centre, half_width)

        mean = outputs
        if self._initial_std:
            mean, log_std_change = jnp.split(outputs, 2, axis=-1)
            initial = math.log(self._initial_std)
            # The range is widened if need be, so that the deviation can move both ways at first.
            low = min(LOG_STD_RANGE[0], initial - 1)
            high = max(LOG_STD_RANGE[1], initial + 1)
            log_std = jnp.clip(initial + log_std_change, low, high)
        std = jnp.broadcast_to(jnp.exp(log_std), shape)
        if self.kind == "tanh_normal":
            return TanhNormal(Normal(mean, std), centre, half_width)
        return Normal(mean=centre + half_width * mean, std=half_width * std)


def output_size(part: Any) -> int:
    """The number of a Box's elements, or of all the choices of a discrete part's elements."""
    if isinstance(part, Box):
        return math.prod(part.shape)
    return int(spaces.choice_counts(part).sum())


def centre_and_half_width(part: Box) -> tuple[np.ndarray, np.ndarray]:
    """The middle of each element's range, and its distance to the bounds, each [elements].

    An action is centre + half-width · output, so that any Box is as easy to learn as [−1, 1].
    """
    low, high = spaces.finite_range(part)
    low = low.ravel().astype(np.float32)
    high = high.ravel().astype(np.float32)
    return (low + high) / 2, (high - low) / 2


def _broadcast_centre_and_half_width(
    part: Box, shape: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    centre, half_width = centre_and_half_width(part)
    return jnp.broadcast_to(centre, shape), jnp.broadcast_to(half_width, shape)


def _limits(part: Box, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each element's lower bound, upper bound and half-width, in `shape` [..., elements]."""
    low, high = spaces.bounds(part)
    _, half_width = centre_and_half_width(part)
    return (
        jnp.broadcast_to(low.ravel().astype(np.float32), shape),
        jnp.broadcast_to(high.ravel().astype(np.float32), shape),
        jnp.broadcast_to(half_width, shape),
    )


def _check_bounded(part: Box, kind: str) -> None:
    if not np.array_equal(spaces.finite_range(part), spaces.bounds(part)):
        raise UsageError(
            f"distribution = {kind!r} needs finite bounds, each low below its high, but "
            f"the action is {part}. Bound it, or train PPO with 'normal'."
        )


def _lowest_choice(part: Any, shape: tuple[int, ...]) -> jax.Array:
    """The number that each element's choices start at, in `shape` [..., elements]."""
    low, _ = spaces.bounds(part)
    return jnp.broadcast_to(low.ravel().astype(np.int32), shape)


def _split(x: jax.Array, sizes: list[int]) -> list[jax.Array]:
    """Cut the last axis into pieces of these sizes."""
    return jnp.split(x, np.cumsum(sizes)[:-1], axis=-1)


def _sum_over_elements(terms_by_part: list[jax.Array]) -> jax.Array:
    return sum_last(jnp.concatenate(terms_by_part, axis=-1))


def _categorical(part: Any, outputs: jax.Array, allowed: jax.Array | None) -> Categorical:
    """The distribution of one discrete part, from its logits and its flags of `allowed` choices."""
    logits = _by_element(part, outputs)
    if allowed is not None:
        allowed = _by_element(part, allowed)
        # Something must be chosen, so a mask that allows nothing is ignored here. The trainer
        # counts such masks with `nothing_allowed`.
        allowed |= ~allowed.any(-1, keepdims=True)
        logits = jnp.where(allowed, logits, FORBIDDEN_LOGIT)
    return Categorical(logits)


def _by_element(part: Any, flat: jax.Array) -> jax.Array:
    """Turn logits or flags [..., all choices] into [..., elements, most choices].

    An element with fewer choices than the others is padded with forbidden ones.
    """
    counts = spaces.choice_counts(part)
    if counts.min() == counts.max():
        return flat.reshape(*flat.shape[:-1], len(counts), counts[0])
    exists = np.arange(counts.max()) < counts[:, None]  # [elements, most choices]
    index_in_flat = np.cumsum(exists).reshape(exists.shape) - 1
    padded = flat[..., index_in_flat]
    is_choice = jnp.broadcast_to(exists, padded.shape)
    if flat.dtype == bool:
        return padded & is_choice  # onnxruntime has no `where` for flags
    return jnp.where(is_choice, padded, FORBIDDEN_LOGIT)


def _clip(part: Any, value: jax.Array) -> jax.Array:
    """One part of an action, clipped to its Box, and rounded if that holds whole numbers."""
    if not isinstance(part, Box):
        return value
    if not spaces.is_real(part):
        value = jnp.round(value)
    low = part.low.astype(np.float32)
    high = part.high.astype(np.float32)
    # As float32, a bound such as 0.3 may lie just outside a float64 Box, so it is moved inwards.
    low = np.where(low < part.low, np.nextafter(low, high), low)
    high = np.where(high > part.high, np.nextafter(high, low), high)
    value = jnp.clip(value, jnp.broadcast_to(low, value.shape), jnp.broadcast_to(high, value.shape))
    return value.astype(spaces.dtype_of(part))


def _split_mask(tree: PyTree, mask: PyTree, leading: tuple[int, ...], path: str) -> list[Any]:
    """Give each part of the action space `tree` its flags. `path` names the mask in messages."""
    parts = jax.tree.leaves(tree)
    if mask is None:
        return [None] * len(parts)

    # A Dict of masks goes with a Dict of actions by name, and may leave parts out.
    if isinstance(tree, dict) and isinstance(mask, dict):
        for name in mask:
            if name not in tree:
                raise unknown_name(f"action part in {path}:", name, tree)
        masks = []
        for name in sorted(tree):
            masks += _split_mask(tree[name], mask.get(name), leading, f"{path}.{name}")
        return masks

    # Any other mask holds the flags of all discrete parts, one part after another.
    pieces = [piece.reshape(*leading, -1) != 0 for piece in jax.tree.leaves(mask)]
    flags = jnp.concatenate(pieces, axis=-1)
    sizes = [0 if isinstance(part, Box) else output_size(part) for part in parts]
    if flags.shape[-1] != sum(sizes):
        raise UsageError(
            f"{path} has {flags.shape[-1]} flags, but needs {sum(sizes)}: one for each choice of "
            f"each discrete element of {tree}."
        )
    masks = []
    for part_flags, size in zip(_split(flags, sizes), sizes, strict=True):
        masks.append(part_flags if size > 0 else None)
    return masks
