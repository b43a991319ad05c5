"""`run_epochs` through the fused kernels, which trace the same loss and the same gradient step."""

from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config import Hyper, PyTree, UsageError
from purejaxppo.environments import spaces
from purejaxppo.kernels.fused.backend import narrowest_safe_type
from purejaxppo.kernels.fused.distributions import PaddedCategoricals, PaddedElements
from purejaxppo.kernels.fused.epochs import all_epochs
from purejaxppo.kernels.fused.gradient import Data, Network, minibatch_gradient
from purejaxppo.kernels.fused.layers import Layer
from purejaxppo.kernels.keys import consecutive_keys
from purejaxppo.networks.actions import centre_and_half_width
from purejaxppo.networks.distributions import FORBIDDEN_LOGIT, Normal
from purejaxppo.networks.model import Model
from purejaxppo.ppo import update
from purejaxppo.ppo.learner import Learner
from purejaxppo.ppo.loss import LossMetrics, sample_losses
from purejaxppo.ppo.minibatches import MinibatchInfo, Samples, shuffle_into_minibatches
from purejaxppo.ppo.normalisers import normalise_obs
from purejaxppo.ppo.state import LearnerState, Metrics


def kernel_a_minibatch(
    learner: Learner,
    state: LearnerState,
    samples: Samples,
    hyper: Hyper,
    key: jax.Array,
    members: int,
) -> tuple[LearnerState, Metrics]:
    """The gradient is one kernel. XLA sums it over devices, clips it and runs the optimiser."""
    network, data = _network(learner), _data(learner.model, state, samples, members)

    def gradient(params: jax.Array, minibatch: MinibatchInfo) -> tuple[jax.Array, Any]:
        scalars = hyper, _statistics(minibatch)
        grads, metrics = minibatch_gradient(
            network, params, data, minibatch.windows, scalars, members
        )
        return grads, (LossMetrics(*metrics), {})

    return update.run_epochs(learner, state, samples, hyper, key, lambda *_: gradient)


@jax.named_scope("epochs")
def kernel_for_all_epochs(
    learner: Learner,
    state: LearnerState,
    samples: Samples,
    hyper: Hyper,
    key: jax.Array,
    members: int,
) -> tuple[LearnerState, Metrics]:
    """The optimiser runs in the kernel too, so it must treat every parameter alike."""
    by_epoch = jax.vmap(partial(shuffle_into_minibatches, learner, samples))(
        consecutive_keys(key, learner.config.epochs)
    )
    minibatches = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), by_epoch)
    hypers = jax.tree.map(lambda x: jnp.broadcast_to(x, minibatches.num_valid.shape), hyper)

    def apply_gradient(
        carry: update.UpdateState, grads: jax.Array, norm: jax.Array, metrics: Any, scalars: PyTree
    ) -> update.UpdateState:
        hyper, minibatch = scalars
        metrics = LossMetrics(*metrics)
        return update.apply_gradient(learner, hyper, carry, grads, norm, metrics, minibatch)

    carry = all_epochs(
        _network(learner),
        update.start_update(state),
        _data(learner.model, state, samples, members),
        minibatches.windows,
        (hypers, _statistics(minibatches)),
        apply_gradient,
    )
    return update.finish_update(state, carry)


def _statistics(minibatch: Any) -> MinibatchInfo:
    return minibatch._replace(windows=None)


def _network(learner: Learner) -> Network:
    model, config = learner.model, learner.config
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
        loss=partial(_loss, learner),
        num_metrics=len(LossMetrics._fields),
    )


def _data(model: Model, state: LearnerState, samples: Samples, members: int) -> Data:
    """Windows of one step as rows, with all that concerns the action in the columns of the head."""
    samples = jax.tree.map(lambda x: x[:, 0], samples._replace(carry=None))
    if narrowest_safe_type(members * len(samples.valid)) != jnp.uint8:  # `valid` is in bytes
        raise UsageError(
            'kernels = "fused" takes up to 2^31 samples on a device. Set max_memory_gb.'
        )
    inputs = normalise_obs(state.obs_stats, samples.inputs)
    actor: Any = model.network.body.apply({}, inputs.actor)
    critic = actor
    if model.network.critic_obs_encoder:
        own: Any = model.network.critic_obs_encoder.apply({}, inputs.critic)
        critic = jnp.hstack([actor, own])
    elif _holds_binary_features(model, inputs.actor):
        actor = critic = actor.astype(narrowest_safe_type(members * actor.size))

    actions, old = model.actions.flatten(samples.action), samples.old_distribution.parts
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
    rows = samples._replace(
        inputs=None, first=None, action=jnp.hstack(actions), old_distribution=old_outputs
    )
    return Data(actor, critic, rows, columns)


def _holds_binary_features(model: Model, obs: PyTree) -> bool:
    """As narrowed observations do, which are 0 or 1."""
    pairs = zip(jax.tree.leaves(model.spaces.actor), jax.tree.leaves(obs), strict=True)
    return all(spaces.is_real(part) and not spaces.is_real(x) for part, x in pairs)


def _loss(
    learner: Learner,
    outputs: jax.Array,
    log_std: jax.Array | None,
    value: jax.Array,
    samples: Any,
    columns: PyTree,
    scalars: tuple[Hyper, MinibatchInfo],
) -> tuple[jax.Array, list[jax.Array]]:
    (hyper, minibatch), actions, old = scalars, learner.model.actions, samples.old_distribution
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
    samples = samples._replace(old_distribution=old)
    losses, metrics = sample_losses(learner, new, value, samples, minibatch, hyper)
    weight = samples.valid / jnp.maximum(minibatch.num_valid, 1)
    return weight * losses, [weight * x for x in metrics]
