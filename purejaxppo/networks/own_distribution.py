"""A user's distrax distribution in the place of ours."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnasium.spaces import Box

from purejaxppo.config import PyTree, UsageError, blaming
from purejaxppo.environments import spaces
from purejaxppo.networks.actions import ActionSpace, output_size
from purejaxppo.networks.distributions import FORBIDDEN_LOGIT, as_key, key_noise

_SAMPLES = 16  # for an entropy or a KL that has no formula
_MARGIN = 1e-6  # an action at a bound is moved inwards by this share of the Box's width


class OwnDistribution(struct.PyTreeNode):
    """The policy in a batch of states, with the methods of `ActionDistribution`.

    The user's function makes a distrax distribution from one state's outputs. So each method is
    written for one such distribution, and `_in_each_state` maps it over the batch.
    """

    outputs: jax.Array  # those of the actor's head, [..., num_outputs]
    space: "OwnActionSpace" = struct.field(pytree_node=False)

    def sample(self, noise: list[jax.Array]) -> PyTree:
        def sample(distribution: Any, key_data: jax.Array) -> PyTree:
            return self._as_action(distribution.sample(seed=as_key(key_data)))

        return self._in_each_state(sample, noise[0])

    def mode(self) -> PyTree:
        return self._in_each_state(lambda distribution: self._as_action(_mode(distribution)))

    def log_prob(self, action: PyTree) -> jax.Array:
        return self._in_each_state(self._log_prob, action)

    def entropy(self) -> jax.Array:
        """By the distribution's own formula, or else estimated from samples."""

        def entropy(distribution: Any) -> jax.Array:
            def surprise(action: PyTree) -> jax.Array:
                return -self._log_prob(distribution, action)

            try:
                return _sum_of_leaves(distribution.entropy())
            except NotImplementedError:
                return self._expectation(distribution, surprise)

        return self._in_each_state(entropy)

    def kl_divergence(self, other: Self) -> jax.Array:
        """By the distribution's own formula, or else estimated from samples."""

        def kl(old: Any, other_outputs: jax.Array) -> jax.Array:
            new = self.space.function(other_outputs)

            def estimate(action: PyTree) -> jax.Array:
                return _kl_estimate(self._log_prob(old, action), self._log_prob(new, action))

            try:
                return _sum_of_leaves(old.kl_divergence(new))
            except NotImplementedError:
                return self._expectation(old, estimate)

        return self._in_each_state(kl, other.outputs)

    def distance_beyond_bounds(self) -> float:
        """It is 0, since nothing is known of the user's distribution."""
        return 0.0

    def _in_each_state(self, method: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """Call `method(distribution, *arguments)` for each state of the batch."""

        def in_one_state(outputs: jax.Array, *arguments: PyTree) -> PyTree:
            return method(self.space.function(outputs), *arguments)

        mapped: Callable[..., PyTree] = in_one_state
        for _ in range(self.outputs.ndim - 1):
            mapped = jax.vmap(mapped)
        with blaming(f"The distribution {self.space.label}"):
            return mapped(self.outputs, *arguments)

    def _as_action(self, value: PyTree) -> PyTree:
        """Put a value of the distribution into the action's own containers, shapes and dtypes."""
        leaves = jax.tree.leaves(value)
        if [leaf.size for leaf in leaves] != [np.prod(part.shape) for part in self.space.parts]:
            raise UsageError(
                f"from {self.outputs.shape[-1]} outputs it gives values of shape "
                f"{[leaf.shape for leaf in leaves]}, but the action is {self.space.tree}. Change "
                "the function, or set distribution_outputs."
            )
        return self.space.unflatten([leaf.ravel().astype(jnp.float32) for leaf in leaves])

    def _log_prob(self, distribution: Any, action: PyTree) -> jax.Array:
        """log π(action) under one state's `distribution`, summed over the action's elements."""
        # The distribution expects a value in the containers, shapes and dtypes of its own samples.
        example = jax.eval_shape(lambda: distribution.sample(seed=jax.random.key(0)))
        example_leaves, structure = jax.tree.flatten(example)
        flat = self.space.flatten(action)
        leaves = []
        for part, elements, like in zip(self.space.parts, flat, example_leaves, strict=True):
            leaves.append(_away_from_bounds(part, elements).reshape(like.shape).astype(like.dtype))
        return _sum_of_leaves(distribution.log_prob(jax.tree.unflatten(structure, leaves)))

    def _expectation(self, distribution: Any, term: Callable[[PyTree], jax.Array]) -> jax.Array:
        """The mean of `term(action)` over a few actions drawn from the distribution."""
        # No random key is at hand. The bits of the distribution's mode serve as a seed, so that
        # different states draw different samples, and their errors average out.
        seed: Any = 0
        for leaf in jax.tree.leaves(_mode(distribution)):
            leaf = jax.lax.stop_gradient(leaf).astype(jnp.float32)
            seed += jax.lax.bitcast_convert_type(leaf, jnp.uint32).sum()

        def sampled_term(key: jax.Array) -> jax.Array:
            return term(self._as_action(distribution.sample(seed=key)))

        keys = jax.random.split(jax.random.key(seed), _SAMPLES)
        return jax.vmap(sampled_term)(keys).mean()


class OwnActionSpace(ActionSpace):
    """An action space whose distribution comes from the user's function.

    Args:
        tree: The action space, as a pytree of parts.
        function: From one state's outputs [num_outputs] to a distrax distribution over the action.
        outputs: How many outputs the function takes. Without it, two for each element of a Box are
            tried first, and then one.
    """

    def __init__(self, tree: PyTree, function: Callable[..., Any], outputs: int | None) -> None:
        super().__init__(tree)
        self.function = function
        self.label = getattr(function, "__name__", repr(function))
        self.num_stds = 0
        self.has_std = False
        self.is_plain = False

        box_elements = sum(output_size(part) for part in self.parts if isinstance(part, Box))
        widths = [outputs] if outputs else [self.num_outputs + box_elements, self.num_outputs]
        errors = []
        for width in widths:
            self.num_outputs = width
            try:
                jax.eval_shape(self._try_every_method)
                return
            except UsageError as error:
                errors.append(error)
        raise errors[0]

    def distribution(self, outputs: jax.Array, log_std: jax.Array, mask: PyTree = None) -> Any:
        """The user's distribution for these outputs, in which `mask` rules out choices."""
        if mask is not None:
            if self.has_box or self.num_outputs != sum(self.sizes):
                raise UsageError(
                    f"With an action_mask, the distribution {self.label} needs discrete actions "
                    "and one output for each choice, which the mask can forbid."
                )
            masks = self.part_masks(mask, outputs.shape[:-1])
            all_allowed = jnp.ones_like(outputs, bool)
            allowed = []
            for flags, size in zip(masks, self.sizes, strict=True):
                allowed.append(all_allowed[..., :size] if flags is None else flags)
            outputs = jnp.where(jnp.concatenate(allowed, axis=-1), outputs, FORBIDDEN_LOGIT)
        return OwnDistribution(outputs, self)

    def noise(self, key: jax.Array, leading: tuple[int, ...]) -> list[jax.Array]:
        return [key_noise(key, leading)]

    def _try_every_method(self) -> PyTree:
        """Call each method once, to raise an error if `num_outputs` doesn't suit the function."""
        policy = OwnDistribution(jnp.zeros(self.num_outputs, jnp.float32), self)
        action = policy.sample(self.noise(jax.random.key(0), ()))
        return (
            policy.mode(),
            policy.log_prob(action),
            policy.entropy(),
            policy.kl_divergence(policy),
        )


def _mode(distribution: Any) -> PyTree:
    """The mode, or else the inner distribution's mode transformed, or else the mean."""
    try:
        return distribution.mode()
    except NotImplementedError:
        if not hasattr(distribution, "distribution"):
            return distribution.mean()
        inner_mode = _mode(distribution.distribution)
        if hasattr(distribution, "bijector"):
            return distribution.bijector.forward(inner_mode)
        return inner_mode


def _away_from_bounds(part: Any, value: jax.Array) -> jax.Array:
    """Move a value inwards from a bound, to which a sample may round. The density there is NaN."""
    if not isinstance(part, Box):
        return value
    low, high = spaces.finite_range(part)
    low = low.ravel().astype(np.float32)
    high = high.ravel().astype(np.float32)
    margin = _MARGIN * (high - low)
    is_within = (value >= low) & (value <= high)
    return jnp.where(is_within, jnp.clip(value, low + margin, high - margin), value)


def _kl_estimate(old_log_prob: jax.Array, log_prob: jax.Array) -> jax.Array:
    """r − 1 − log r, of the probability ratio r. Its mean under the old policy is the KL."""
    return jnp.expm1(log_prob - old_log_prob) - (log_prob - old_log_prob)


def _sum_of_leaves(terms: PyTree) -> jax.Array:
    return jnp.asarray(sum(x.sum() for x in jax.tree.leaves(terms)), jnp.float32)
