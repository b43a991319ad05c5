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
_INSIDE = 1e-6  # of the Box's width


class OwnDistribution(struct.PyTreeNode):
    """As `ActionDistribution`. The user's function sees one sample's outputs at a time."""

    outputs: jax.Array
    space: "OwnActionSpace" = struct.field(pytree_node=False)

    def sample(self, noise: list[jax.Array]) -> PyTree:
        return self._each(lambda own, data: self._action(own.sample(seed=as_key(data))), noise[0])

    def mode(self) -> PyTree:
        return self._each(lambda own: self._action(_mode(own)))

    def log_prob(self, action: PyTree) -> jax.Array:
        return self._each(self._log_prob, action)

    def entropy(self) -> jax.Array:
        def entropy(own: Any) -> jax.Array:
            try:
                return _total(own.entropy())
            except NotImplementedError:
                return self._mean_of(own, lambda action: -self._log_prob(own, action))

        return self._each(entropy)

    def kl_divergence(self, other: Self) -> jax.Array:
        def kl(own: Any, outputs: jax.Array) -> jax.Array:
            new = self.space.function(outputs)
            try:
                return _total(own.kl_divergence(new))
            except NotImplementedError:
                return self._mean_of(
                    own, lambda a: _kl_term(*(self._log_prob(x, a) for x in (own, new)))
                )

        return self._each(kl, other.outputs)

    def distance_beyond_bounds(self) -> float:
        return 0.0

    def _each(self, method: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        def one(outputs: jax.Array, *arguments: PyTree) -> PyTree:
            return method(self.space.function(outputs), *arguments)

        mapped: Callable[..., PyTree] = one
        for _ in self.outputs.shape[:-1]:
            mapped = jax.vmap(mapped)
        with blaming(f"The distribution {self.space.label}"):
            return mapped(self.outputs, *arguments)

    def _action(self, value: PyTree) -> PyTree:
        """A value of the distribution, in the action's own containers, shapes and dtypes."""
        leaves, parts = jax.tree.leaves(value), self.space.parts
        if [x.size for x in leaves] != [np.prod(part.shape) for part in parts]:
            raise UsageError(
                f"from {self.outputs.shape[-1]} outputs it gives values of shape "
                f"{[x.shape for x in leaves]}, but the action is {self.space.tree}. Change the "
                "function, or set distribution_outputs."
            )
        flat = [x.ravel().astype(jnp.float32) for x in leaves]
        return self.space.unflatten(flat)

    def _log_prob(self, own: Any, action: PyTree) -> jax.Array:
        like = jax.eval_shape(lambda: own.sample(seed=jax.random.key(0)))
        triples = zip(
            self.space.parts, self.space.flatten(action), jax.tree.leaves(like), strict=True
        )
        value = [_inside(part, x).reshape(y.shape).astype(y.dtype) for part, x, y in triples]
        return _total(own.log_prob(jax.tree.unflatten(jax.tree.structure(like), value)))

    def _mean_of(self, own: Any, term: Callable[[PyTree], jax.Array]) -> jax.Array:
        """Over samples whose key comes from the distribution, so that no two share their error."""
        bits = (jax.lax.stop_gradient(x).astype(jnp.float32) for x in jax.tree.leaves(_mode(own)))
        seed = sum(jax.lax.bitcast_convert_type(x, jnp.uint32).sum() for x in bits)
        keys = jax.random.split(jax.random.key(seed), _SAMPLES)
        return jax.vmap(lambda key: term(self._action(own.sample(seed=key))))(keys).mean()


class OwnActionSpace(ActionSpace):
    """`function` maps outputs [num_outputs] to a distribution over the whole action."""

    def __init__(self, tree: PyTree, function: Callable[..., Any], outputs: int | None) -> None:
        super().__init__(tree)
        self.function, self.label = function, getattr(function, "__name__", repr(function))
        self.num_stds, self.has_std, self.is_plain = 0, False, False
        usual = self.num_outputs
        doubled = usual + sum(output_size(x) for x in self.parts if isinstance(x, Box))
        errors = []
        for self.num_outputs in [outputs] if outputs else [doubled, usual]:
            try:
                jax.eval_shape(self._try_every_method)
                return
            except UsageError as error:
                errors.append(error)
        raise errors[0]

    def distribution(self, outputs: jax.Array, log_std: jax.Array, mask: PyTree = None) -> Any:
        if mask is not None:
            if self.has_box or self.num_outputs != sum(self.sizes):
                raise UsageError(
                    f"With an action_mask, the distribution {self.label} needs discrete actions "
                    "and one output for each choice, which the mask can forbid."
                )
            masks = zip(self.part_masks(mask, outputs.shape[:-1]), self.sizes, strict=True)
            everything = jnp.ones_like(outputs, bool)
            allowed = [everything[..., :size] if x is None else x for x, size in masks]
            outputs = jnp.where(jnp.concatenate(allowed, axis=-1), outputs, FORBIDDEN_LOGIT)
        return OwnDistribution(outputs, self)

    def noise(self, key: jax.Array, leading: tuple[int, ...]) -> list[jax.Array]:
        return [key_noise(key, leading)]

    def _try_every_method(self) -> PyTree:
        own = OwnDistribution(jnp.zeros(self.num_outputs, jnp.float32), self)
        action = own.sample(self.noise(jax.random.key(0), ()))
        return own.mode(), own.log_prob(action), own.entropy(), own.kl_divergence(own)


def _mode(own: Any) -> PyTree:
    """The mode, or else the inner distribution's mode transformed, or else the mean."""
    try:
        return own.mode()
    except NotImplementedError:
        if not hasattr(own, "distribution"):
            return own.mean()
        inner = _mode(own.distribution)
        return own.bijector.forward(inner) if hasattr(own, "bijector") else inner


def _inside(part: Any, value: jax.Array) -> jax.Array:
    """A squashed sample may round to a bound, where distrax's density is NaN."""
    if not isinstance(part, Box):
        return value
    low, high = (x.ravel().astype(np.float32) for x in spaces.finite_range(part))
    margin = _INSIDE * (high - low)
    is_near = (value >= low) & (value <= high)
    return jnp.where(is_near, jnp.clip(value, low + margin, high - margin), value)


def _kl_term(old_log_prob: jax.Array, log_prob: jax.Array) -> jax.Array:
    """Its mean under the old distribution is the KL, and it is never below 0."""
    return jnp.expm1(log_prob - old_log_prob) - (log_prob - old_log_prob)


def _total(terms: PyTree) -> jax.Array:
    return jnp.asarray(sum(x.sum() for x in jax.tree.leaves(terms)), jnp.float32)
