"""`run_epochs` through the fused kernels, which trace the same loss and the same gradient step."""

from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config import Hyper, PyTree, UsageError
from purejaxppo.core import LearnerState, Metrics
from purejaxppo.core.minibatches import MinibatchInfo, Windows
from purejaxppo.core.normalisers import normalise_obs
from purejaxppo.core.update import Epochs
from purejaxppo.environments import spaces
from purejaxppo.kernels.fused.backend import narrowest_safe_type
from purejaxppo.kernels.fused.distributions import PaddedCategoricals, PaddedElements
from purejaxppo.kernels.fused.epochs import all_epochs
from purejaxppo.kernels.fused.gradient import Data, Network, minibatch_gradient
from purejaxppo.kernels.fused.layers import Layer
from purejaxppo.kernels.keys import consecutive_keys
from purejaxppo.networks import Model, Outputs
from purejaxppo.networks.actions import centre_and_half_width
from purejaxppo.networks.distributions import FORBIDDEN_LOGIT, Normal


def kernel_a_minibatch(
    epochs: Epochs, members: int, state: LearnerState, windows: Windows, hyper: Hyper, key: Any
) -> tuple[LearnerState, Metrics]:
    """The gradient is one kernel. XLA sums it over devices, clips it and runs the optimiser."""
    network, data = _network(epochs), _data(epochs.learner.model, state, windows, members)

    def gradient(params: jax.Array, minibatch: MinibatchInfo) -> tuple[Any, ...]:
        scalars = hyper, _statistics(minibatch)
        return *minibatch_gradient(network, params, data, minibatch.windows, scalars, members), {}

    return epochs.run(state, windows, hyper, key, gradient)


@jax.named_scope("epochs")
def kernel_for_all_epochs(
    epochs: Epochs, members: int, state: LearnerState, windows: Windows, hyper: Hyper, key: Any
) -> tuple[LearnerState, Metrics]:
    """The optimiser runs in the kernel too, so it must treat every parameter alike."""
    keys = consecutive_keys(key, epochs.learner.config.epochs)
    by_epoch = jax.vmap(partial(epochs.shuffle, windows))(keys)
    minibatches = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), by_epoch)
    hypers = jax.tree.map(lambda x: jnp.broadcast_to(x, minibatches.num_valid.shape), hyper)
    carry = all_epochs(
        _network(epochs),
        epochs.start(state),
        _data(epochs.learner.model, state, windows, members),
        minibatches.windows,
        (hypers, _statistics(minibatches)),
        partial(epochs.step, None),
    )
    return epochs.finish(state, carry)


def _statistics(minibatch: Any) -> MinibatchInfo:
    return minibatch._replace(windows=None)


def _network(epochs: Epochs) -> Network:
    model, config = epochs.learner.model, epochs.learner.config
    shapes = spaces.named_parts(model.param_shapes)
    # `ravel_pytree` lays the leaves end to end in this order.
    begins = dict(
        zip(shapes, accumulate((x.size for x in shapes.values()), initial=0), strict=False)
    )

    def layer(name: str, norm: str = "") -> Layer:
        places = f"{name}.kernel", f"{name}.bias", f"{norm}.scale", f"{norm}.bias"
        return Layer(*shapes[f"{name}.kernel"].shape, *map(begins.get, places))

    def trunk(role: str) -> tuple[Layer, ...]:
        return tuple(layer(f"{role}_{i}", f"{role}_norm_{i}") for i in range(len(config.hidden)))

    return Network(
        actor=trunk("actor"),
        critic=None if config.shared else trunk("critic"),
        actor_head=layer("actor_head"),
        critic_head=layer("critic_head"),
        log_std=begins.get("log_std"),
        activation=model.network.activation,
        loss=partial(_loss, epochs),
        num_metrics=len(epochs.metric_names),
    )


def _data(model: Model, state: LearnerState, windows: Windows, members: int) -> Data:
    """Windows of one step as rows, with all that concerns the action in the columns of the head."""
    windows = jax.tree.map(lambda x: x[:, 0], windows._replace(carry=None))
    samples = windows.samples
    if narrowest_safe_type(members * len(windows.valid)) != jnp.uint8:  # `valid` is in bytes
        raise UsageError(
            'kernels = "fused" takes up to 2^31 samples on a device. Set max_memory_gb.'
        )
    inputs = normalise_obs(state.obs_stats, windows.inputs)
    actor: Any = model.network.body.apply({}, inputs.actor)
    critic = actor
    if model.network.critic_obs_encoder:
        own: Any = model.network.critic_obs_encoder.apply({}, inputs.critic)
        critic = jnp.hstack([actor, own])
    elif _holds_binary_features(model, inputs.actor):
        actor = critic = actor.astype(narrowest_safe_type(members * actor.size))

    actions, old = model.actions.flatten(samples.action), samples.distribution.parts
    if model.actions.num_stds:
        scales = map(centre_and_half_width, model.actions.parts)
        columns: PyTree = tuple(jnp.hstack(each) for each in zip(*scales, strict=True))
        old_outputs = jax.tree.map(lambda *xs: jnp.hstack(xs), *old)
    else:
        exists = [
            np.arange(counts.max()) < counts[:, None]
            for counts in map(spaces.choice_counts, model.actions.parts)
        ]
        pairs = zip(actions, exists, strict=True)
        actions = [jax.nn.one_hot(x, at.shape[1], dtype=jnp.float32)[:, at] for x, at in pairs]
        old_outputs = jnp.hstack([x.logits[:, at] for x, at in zip(old, exists, strict=True)])
        columns = None
    samples = samples._replace(action=jnp.hstack(actions), distribution=old_outputs)
    return Data(actor, critic, (samples, windows.valid), columns)


def _holds_binary_features(model: Model, obs: PyTree) -> bool:
    """As narrowed observations do, which are 0 or 1."""
    pairs = zip(jax.tree.leaves(model.spaces.actor), jax.tree.leaves(obs), strict=True)
    return all(spaces.is_real(part) and not spaces.is_real(x) for part, x in pairs)


def _loss(
    epochs: Epochs,
    outputs: jax.Array,
    log_std: jax.Array | None,
    value: jax.Array,
    rows: Any,
    columns: PyTree,
    scalars: tuple[Hyper, MinibatchInfo],
) -> tuple[jax.Array, list[jax.Array]]:
    (hyper, minibatch), (samples, valid) = scalars, rows
    actions, old = epochs.learner.actions, samples.distribution
    new: Any
    if log_std is None:
        counts = tuple(n for part in actions.parts for n in spaces.choice_counts(part).tolist())
        is_allowed = old > FORBIDDEN_LOGIT / 2  # the rollout's logits still show its masks
        new = PaddedCategoricals(jnp.where(is_allowed, outputs, FORBIDDEN_LOGIT), counts)
        old = PaddedCategoricals(old, counts)
    else:
        centre, half_width = (x[None] for x in columns)
        std = jnp.broadcast_to(half_width * jnp.exp(log_std)[None], outputs.shape)
        new = PaddedElements(Normal(centre + half_width * outputs, std), actions.num_outputs)
        old = PaddedElements(old, actions.num_outputs)
    samples = minibatch.standardise(samples._replace(distribution=old))
    losses, metrics = epochs.loss(None, Outputs(None, new, value, value, {}), samples, hyper)
    weight = valid / jnp.maximum(minibatch.num_valid, 1)
    return weight * losses, [weight * metrics[name] for name in epochs.metric_names]
