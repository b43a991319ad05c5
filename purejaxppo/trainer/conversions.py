"""Changing a trained actor's weights for other bounds of its actions, or another `initial_std`.

`arrays` are a policy's weights by dotted path. The *head* is the actor's last layer. A Box's
*half-width* is the distance from its centre to its bounds. A `Layout` records those two.
"""

import math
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
_KERNEL = "params.actor_head.kernel"
_BIAS = "params.actor_head.bias"
_LOG_STD = "params.log_std"
_KNOWN_DISTRIBUTIONS = ("normal", "tanh_normal", "beta")

# For the regression in `_fitted_actor`.
_FITTING_STEPS = 2000
_FITTING_BATCH = 256
_FITTING_RATE = 1e-3


def can_change_bounds(arrays: Arrays, model: Model) -> bool:
    """Whether we know what the actor's outputs mean. With a user's own distribution, we don't."""
    is_known = model.actions.is_plain or model.config.distribution in _KNOWN_DISTRIBUTIONS
    return _BIAS in arrays and is_known


def with_action_bounds(arrays: Arrays, model: Model, old: Layout, new: Layout) -> Arrays:
    """An actor that takes the same actions in the `new` Box as it took in the `old` one.

    Its outputs are in half-widths of the Box, from the centre. For a Gaussian, other bounds are
    therefore a linear change. A distribution that is squashed into the Box has to be fitted.
    """
    factor, shift = _linear_change(old, new)
    converted = dict(arrays)
    if model.actions.kind != "beta":
        mean_columns, std_columns = _head_columns(model)
        kernel = np.array(arrays[_KERNEL])
        bias = np.array(arrays[_BIAS])
        kernel[:, mean_columns] *= factor
        bias[mean_columns] = bias[mean_columns] * factor + shift
        if model.actions.num_stds:  # the deviation is a parameter, and no output of the head
            converted[_LOG_STD] = arrays[_LOG_STD] + np.log(factor)
        else:
            bias[std_columns] += np.log(factor)
        converted[_KERNEL] = kernel
        converted[_BIAS] = bias
    if model.actions.kind == "normal":
        return converted
    return converted | _fitted_actor(model, arrays, converted, factor, shift)


def with_initial_std(arrays: Arrays, model: Model) -> Arrays:
    """An actor whose deviation is the `initial_std` of `model` again, in every state."""
    if model.actions.num_stds:
        log_std = math.log(model.config.initial_std)
        return arrays | {_LOG_STD: np.full(model.actions.num_stds, log_std, np.float32)}
    _, std_columns = _head_columns(model)
    kernel = np.array(arrays[_KERNEL])
    bias = np.array(arrays[_BIAS])
    kernel[:, std_columns] = 0
    bias[std_columns] = 0
    return arrays | {_KERNEL: kernel, _BIAS: bias}


def with_same_std(arrays: Arrays, model: Model, old_initial_std: float) -> Arrays:
    """An actor that keeps the deviation that it has learned, though `initial_std` has changed.

    If the deviation is an output of the head, it is a factor on `initial_std`, so the bias must
    make up for that change.
    """
    if model.actions.num_stds or old_initial_std == model.config.initial_std:
        return arrays
    _, std_columns = _head_columns(model)
    bias = np.array(arrays[_BIAS])
    bias[std_columns] += math.log(old_initial_std / model.config.initial_std)
    return arrays | {_BIAS: bias}


def _linear_change(old: Layout, new: Layout) -> tuple[np.ndarray, np.ndarray]:
    """The factor and the shift that turn an output z for the `old` Box into one for the `new`.

    The same action is factor · z + shift there. Both have an entry for each element of a Box.
    """
    factors: list[float] = []
    shifts: list[float] = []
    for old_part, new_part in zip(old["action"].values(), new["action"].values(), strict=True):
        if "centre" in new_part:  # only a Box has one
            half_width = new_part["half_width"]
            factors.extend(np.divide(old_part["half_width"], half_width))
            shifts.extend(np.subtract(old_part["centre"], new_part["centre"]) / half_width)
    return np.array(factors, np.float32), np.array(shifts, np.float32)


def _head_columns(model: Model) -> tuple[list[int], list[int]]:
    """Which of the head's outputs are the means of Box elements, and which their deviations."""
    mean_columns: list[int] = []
    std_columns: list[int] = []
    start = 0
    for part, size in zip(model.actions.parts, model.actions.sizes, strict=True):
        if isinstance(part, Box):
            middle = start + math.prod(part.shape)
            mean_columns.extend(range(start, middle))
            std_columns.extend(range(middle, start + size))
        start += size
    return mean_columns, std_columns


def _fitted_actor(
    model: Model, old: Arrays, start: Arrays, factor: np.ndarray, shift: np.ndarray
) -> Arrays:
    """Train an actor to imitate the old one, on random inputs like those that it was trained on.

    Args:
        model: The network, with the new bounds.
        old: The old actor's arrays.
        start: The arrays from which the new actor begins.
        factor: With `shift`, the result of `_linear_change`, [Box elements].
        shift: See `factor`.
    """

    def params_of(arrays: Arrays) -> PyTree:
        return with_parts({"params": model.param_shapes}, arrays)["params"]

    def loss(params: PyTree, key: jax.Array) -> jax.Array:
        boxes, logits = _behaviour(model, params, key)
        old_boxes, old_logits = _behaviour(model, params_of(old), key)
        error = jnp.mean((boxes - jnp.clip(factor * old_boxes + shift, -1, 1)) ** 2)
        for new_part, old_part in zip(logits, old_logits, strict=True):
            error += jnp.mean((jax.nn.softmax(new_part) - jax.nn.softmax(old_part)) ** 2)
        return error

    optimizer = optax.adam(optax.cosine_decay_schedule(_FITTING_RATE, _FITTING_STEPS))

    def step(carry: PyTree, key: jax.Array) -> tuple[PyTree, None]:
        params, opt_state = carry
        grads = jax.grad(loss)(params, key)
        updates, opt_state = optimizer.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state), None

    params = params_of(start)
    keys = jax.random.split(jax.random.key(0), _FITTING_STEPS)
    (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), keys)
    return spaces.named_parts({"params": params})


def _behaviour(model: Model, params: PyTree, key: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
    """What an actor does on a batch of random inputs.

    Returns:
        The Box elements of its mode, and for "tanh_normal" also of a sample, as
        [1 or 2, batch, 1, elements]. And the logits of each discrete part of the action.
    """
    input_key, noise_key = jax.random.split(key)
    first = jnp.ones((_FITTING_BATCH, 1), bool)
    carry = model.blank_carry(_FITTING_BATCH)
    policy = model.apply(params, carry, _random_inputs(model, input_key), first).distribution
    actions = [policy.mode()]
    if model.actions.kind == "tanh_normal":
        actions.append(policy.sample(model.actions.noise(noise_key, first.shape)))
    boxes = jnp.stack([_box_elements(model, action) for action in actions])
    logits = [part.logits for part in policy.parts if hasattr(part, "logits")]
    return boxes, logits


def _box_elements(model: Model, action: PyTree) -> jax.Array:
    """The action's Box parts side by side, in half-widths from the centre: [..., elements]."""
    elements = []
    for part, value in zip(model.actions.parts, model.actions.flatten(action), strict=True):
        if isinstance(part, Box):
            centre, half_width = centre_and_half_width(part)
            elements.append((value - centre) / half_width)
    return jnp.concatenate(elements, -1)


def _random_inputs(model: Model, key: jax.Array) -> Any:
    """Random observations: Gaussian for a normalised part, and else uniform within its bounds."""
    parts, structure = jax.tree.flatten(model.spaces)
    are_normalised = jax.tree.leaves(model.normalised_parts())
    inputs = []
    for number, (part, is_normalised) in enumerate(zip(parts, are_normalised, strict=True)):
        part_key = jax.random.fold_in(key, number)
        shape = (_FITTING_BATCH, 1, *part.shape)
        if is_normalised:
            inputs.append(1.5 * jax.random.normal(part_key, shape))  # wider, to cover the tails
            continue
        low, high = spaces.finite_range(part)
        values = low + (high - low) * jax.random.uniform(part_key, shape)
        if not spaces.is_real(part):
            values = jnp.round(values)
        inputs.append(values.astype(spaces.dtype_of(part)))
    return jax.tree.unflatten(structure, inputs)
