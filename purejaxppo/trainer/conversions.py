"""Changing a trained actor's weights for other bounds of its actions, or another deviation."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium.spaces import Box

from purejaxppo.config import PyTree
from purejaxppo.environments import spaces
from purejaxppo.environments.params import with_parts
from purejaxppo.networks import Model
from purejaxppo.networks.actions import centre_and_half_width
from purejaxppo.trainer.layouts import Layout

Arrays = dict[str, Any]  # by their paths in a `Policy`
_KERNEL, _BIAS, _LOG_STD = "params.actor_head.kernel", "params.actor_head.bias", "params.log_std"
_FITTING_STEPS, _FITTING_BATCH, _FITTING_RATE = 2000, 256, 1e-3


def can_change_bounds(arrays: Arrays, model: Model) -> bool:
    """A distribution of the user's own doesn't say what its outputs mean."""
    is_known = model.actions.is_plain or model.config.distribution in (
        "normal",
        "tanh_normal",
        "beta",
    )
    return _BIAS in arrays and is_known


def with_action_bounds(arrays: Arrays, model: Model, old: Layout, new: Layout) -> Arrays:
    """An actor that takes the same actions in the `new` Box as it took in the `old` one.

    Its outputs are in half-widths of the Box, from the centre. For a Gaussian, other bounds are
    therefore a linear change. A distribution that is squashed into the Box has to be fitted.
    """
    factor, shift = _linear_change(old, new)
    converted = dict(arrays)
    if model.actions.kind != "beta":
        means, deviations = _columns(model)
        converted[_KERNEL], converted[_BIAS] = np.array(arrays[_KERNEL]), np.array(arrays[_BIAS])
        converted[_KERNEL][:, means] *= factor
        converted[_BIAS][means] = converted[_BIAS][means] * factor + shift
        if model.actions.num_stds:
            converted[_LOG_STD] = arrays[_LOG_STD] + np.log(factor)
        else:
            converted[_BIAS][deviations] += np.log(factor)
    if model.actions.kind == "normal":
        return converted
    return converted | _fitted_actor(model, arrays, converted, factor, shift)


def with_initial_std(arrays: Arrays, model: Model) -> Arrays:
    """An actor whose deviation is the `initial_std` of `model` again, in every state."""
    if model.actions.num_stds:
        log_std = math.log(model.config.initial_std)
        return arrays | {_LOG_STD: np.full(model.actions.num_stds, log_std, np.float32)}
    deviations = _columns(model)[1]
    kernel, bias = np.array(arrays[_KERNEL]), np.array(arrays[_BIAS])
    kernel[:, deviations], bias[deviations] = 0, 0
    return arrays | {_KERNEL: kernel, _BIAS: bias}


def with_same_std(arrays: Arrays, model: Model, old_initial_std: float) -> Arrays:
    """Where the network gives the deviation, it gives a factor on `initial_std`."""
    if model.actions.num_stds or old_initial_std == model.config.initial_std:
        return arrays
    bias = np.array(arrays[_BIAS])
    bias[_columns(model)[1]] += math.log(old_initial_std / model.config.initial_std)
    return arrays | {_BIAS: bias}


def _linear_change(old: Layout, new: Layout) -> tuple[np.ndarray, np.ndarray]:
    """For each element of a Box: z in the old half-widths is factor · z + shift in the new."""
    factors, shifts = [], []
    for was, now in zip(old["action"].values(), new["action"].values(), strict=True):
        if "centre" in now:
            factors += [*np.divide(was["half_width"], now["half_width"])]
            shifts += [*np.subtract(was["centre"], now["centre"]) / now["half_width"]]
    return np.array(factors, np.float32), np.array(shifts, np.float32)


def _columns(model: Model) -> tuple[list[int], list[int]]:
    """Which of the head's outputs are the means of Box elements, and which their deviations."""
    means: list[int] = []
    deviations: list[int] = []
    start = 0
    for part, size in zip(model.actions.parts, model.actions.sizes, strict=True):
        if isinstance(part, Box):
            middle = start + math.prod(part.shape)
            means += range(start, middle)
            deviations += range(middle, start + size)
        start += size
    return means, deviations


def _fitted_actor(
    model: Model, old: Arrays, start: Arrays, factor: np.ndarray, shift: np.ndarray
) -> Arrays:
    """By regression on the old actor's actions, over inputs like those that it was trained on."""

    def params_of(arrays: Arrays) -> PyTree:
        return with_parts({"params": model.param_shapes}, arrays)["params"]

    def behaviour(params: PyTree, key: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        """The mode and a sample of the Box elements, in half-widths. And the logits of choices."""
        input_key, noise_key = jax.random.split(key)
        first = jnp.ones((_FITTING_BATCH, 1), bool)
        carry = model.blank_carry(_FITTING_BATCH)
        policy = model.apply(params, carry, _random_inputs(model, input_key), first).distribution
        actions = [policy.mode()]
        if model.actions.kind == "tanh_normal":
            actions.append(policy.sample(model.actions.noise(noise_key, first.shape)))
        boxes = jnp.stack([jnp.concatenate([*_box_parts(model, x)], -1) for x in actions])
        return boxes, [part.logits for part in policy.parts if hasattr(part, "logits")]

    def loss(params: PyTree, key: jax.Array) -> jax.Array:
        boxes, logits = behaviour(params, key)
        old_boxes, old_logits = behaviour(params_of(old), key)
        error = jnp.mean((boxes - jnp.clip(factor * old_boxes + shift, -1, 1)) ** 2)
        for ours, theirs in zip(logits, old_logits, strict=True):
            error += jnp.mean((jax.nn.softmax(ours) - jax.nn.softmax(theirs)) ** 2)
        return error

    optimizer = optax.adam(optax.cosine_decay_schedule(_FITTING_RATE, _FITTING_STEPS))

    def step(carry: PyTree, key: jax.Array) -> tuple[PyTree, None]:
        params, opt_state = carry
        updates, opt_state = optimizer.update(jax.grad(loss)(params, key), opt_state)
        return (optax.apply_updates(params, updates), opt_state), None

    params, keys = params_of(start), jax.random.split(jax.random.key(0), _FITTING_STEPS)
    (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), keys)
    return spaces.named_parts({"params": params})


def _box_parts(model: Model, action: PyTree) -> Iterator[jax.Array]:
    for part, value in zip(model.actions.parts, model.actions.flatten(action), strict=True):
        if isinstance(part, Box):
            centre, half_width = centre_and_half_width(part)
            yield (value - centre) / half_width


def _random_inputs(model: Model, key: jax.Array) -> Any:
    """A standardised part is drawn from a Gaussian, and any other evenly within its bounds."""
    parts, structure = jax.tree.flatten(model.spaces)
    flags, drawn = jax.tree.leaves(model.normalised_parts()), []
    for number, (part, is_standardised) in enumerate(zip(parts, flags, strict=True)):
        own_key, shape = jax.random.fold_in(key, number), (_FITTING_BATCH, 1, *part.shape)
        if is_standardised:
            drawn.append(1.5 * jax.random.normal(own_key, shape))  # wider, to cover the tails
            continue
        low, high = spaces.finite_range(part)
        values = low + (high - low) * jax.random.uniform(own_key, shape)
        values = values if spaces.is_real(part) else jnp.round(values)
        drawn.append(values.astype(spaces.dtype_of(part)))
    return jax.tree.unflatten(structure, drawn)
