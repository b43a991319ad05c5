"""One gradient step, with the guard against numbers that aren't finite."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from purejaxppo.config import Hyper, PyTree
from purejaxppo.core.learner import Learner
from purejaxppo.core.optimizers import flat_optimizer
from purejaxppo.core.state import LearnerState, Metrics
from purejaxppo.core.statistics import is_debugging, ratio_or_nan
from purejaxppo.kernels.accelerators.short_axes import norm
from purejaxppo.kernels.batching import any_row
from purejaxppo.kernels.flattening import as_vector
from purejaxppo.kernels.rows import over_rows
from purejaxppo.kernels.target import grad_with_aux


def gradient_step(
    learner: Learner,
    loss: Callable[[PyTree], tuple[jax.Array, Metrics]],
    params: PyTree,
    opt_state: optax.OptState,
    hyper: Hyper,
) -> tuple[PyTree, optax.OptState, Metrics]:
    """One step of the optimiser at the rate `hyper.lr`, with the gradient's norm clipped.

    A step whose gradient or metrics aren't finite is dropped.

    Args:
        learner: The policy, whose `optimizer` it uses.
        loss: From `params` to one number, and a dict of metrics.
        params: Any pytree of float32 arrays.
        opt_state: From `learner.init_optimizer(params)`, or `state.opt_state` for `state.params`.
        hyper: The hyperparameters.

    Returns:
        The new parameters and state, and the metrics with `grad_norm` and `lost_share`, which is 1
        for a dropped step.
    """
    vector, unravel = as_vector(params), ravel_pytree(params)[1]
    grads, metrics = over_rows("the gradient", lambda: grad_with_aux(loss)(params), rows=None)
    grads, metrics = jax.lax.pmean((as_vector(grads), metrics), learner.axis_name)
    metrics = metrics | {"grad_norm": norm(grads)}
    optimizer = flat_optimizer(learner.config.optimizer, params, hyper.lr)
    vector, opt_state, is_finite = descend(optimizer, hyper, vector, opt_state, grads, metrics)
    return unravel(vector), opt_state, metrics | {"lost_share": 1.0 - is_finite}


def train_if(
    is_due: jax.Array, train: Callable[[], tuple[LearnerState, Metrics]], state: LearnerState
) -> tuple[LearnerState, Metrics]:
    """`train()` where it is due, and otherwise `state`, with NaN for each metric.

    Under `vmap`, `jax.lax.cond` would always do the work. This waits until a member needs it.
    """
    train = jax.jit(train)  # so that it is traced once
    metrics = jax.eval_shape(train)[1]
    idle = state, {name: ratio_or_nan(jnp.zeros((), x.dtype), 0) for name, x in metrics.items()}
    chosen = partial(jax.tree.map, lambda new, old: jnp.where(is_due, new, old))
    return jax.lax.cond(any_row(is_due), lambda: chosen(train(), idle), lambda: idle)


def descend(
    optimizer: optax.GradientTransformation,
    hyper: Hyper,
    params: jax.Array,
    opt_state: optax.OptState,
    grads: jax.Array,
    metrics: Metrics,
    is_wanted: Any = True,
) -> tuple[jax.Array, optax.OptState, jax.Array]:
    """On parameters as one vector. Also says whether the gradient and the metrics were finite.

    A compiled loop can't break, so a step that mustn't be taken is computed and dropped.
    """
    is_finite = jnp.isfinite(sum(metrics.values())) | is_debugging()

    def step() -> tuple[jax.Array, optax.OptState]:
        clipped = grads * jnp.minimum(1.0, hyper.max_grad_norm / metrics["grad_norm"])
        updates, moved = optimizer.update(clipped, opt_state, params)
        after, before = (params + updates, moved), (params, opt_state)
        return optax.tree.where(is_wanted & is_finite, after, before)

    return *over_rows("the optimiser", step, rows=params), is_finite
