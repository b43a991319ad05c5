"""One gradient step, with the guard against numbers that aren't finite.

`over_rows(name, function, rows)` returns `function()`, as one fast compiled kernel where it can.
`name` is its label in `purejaxppo benchmark`. `rows` are the arrays whose first axis is the batch,
and with None the compiler finds those itself.
"""

from collections.abc import Callable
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
    """Take one step of the optimiser at the rate `hyper.lr`, with the gradient's norm clipped.

    A step whose gradient or metrics aren't finite is dropped.

    Args:
        learner: The policy, whose setting `optimizer` it uses.
        loss: `loss(params)` returns one number to minimise, and a dict of metrics.
        params: Any pytree of float32 arrays.
        opt_state: From `learner.init_optimizer(params)`, or `state.opt_state` for `state.params`.
        hyper: The hyperparameters.

    Returns:
        The new parameters, the new `opt_state`, and the metrics. Those include `grad_norm`, and
        `lost_share`, which is 1 for a dropped step and otherwise 0.
    """
    vector = as_vector(params)
    _, unravel = ravel_pytree(params)
    grads, metrics = over_rows("the gradient", lambda: grad_with_aux(loss)(params), rows=None)
    # If the member is split over several devices, average over them.
    grads, metrics = jax.lax.pmean((as_vector(grads), metrics), learner.axis_name)
    metrics = metrics | {"grad_norm": norm(grads)}
    optimizer = flat_optimizer(learner.config.optimizer, params, hyper.lr)
    vector, opt_state, is_finite = descend(optimizer, hyper, vector, opt_state, grads, metrics)
    return unravel(vector), opt_state, metrics | {"lost_share": 1.0 - is_finite}


def train_if(
    is_due: jax.Array, train: Callable[[], tuple[LearnerState, Metrics]], state: LearnerState
) -> tuple[LearnerState, Metrics]:
    """Train only if a condition holds, such as that a replay buffer is full enough.

    Under `vmap`, a plain `jax.lax.cond` would always run `train`. This skips it until at least one
    member is due.

    Args:
        is_due: The condition, as one flag.
        train: Takes no arguments, and returns the new state and its metrics.
        state: The state to keep if training isn't due.

    Returns:
        The result of `train()`, or else `state` with NaN for each metric.
    """
    train = jax.jit(train)  # so that it is traced once, though it is used twice
    _, metric_shapes = jax.eval_shape(train)
    no_metrics = {}
    for name, shape in metric_shapes.items():
        no_metrics[name] = ratio_or_nan(jnp.zeros((), shape.dtype), count=0)
    untrained = (state, no_metrics)

    def train_due_members() -> tuple[LearnerState, Metrics]:
        return jax.tree.map(lambda new, old: jnp.where(is_due, new, old), train(), untrained)

    # Under `vmap`, `any_row` gives one flag for all members: whether any of them is due.
    return jax.lax.cond(any_row(is_due), train_due_members, lambda: untrained)


def descend(
    optimizer: optax.GradientTransformation,
    hyper: Hyper,
    params: jax.Array,
    opt_state: optax.OptState,
    grads: jax.Array,
    metrics: Metrics,
    is_wanted: Any = True,
) -> tuple[jax.Array, optax.OptState, jax.Array]:
    """Clip the gradient's norm to `hyper.max_grad_norm`, and take one step of the optimiser.

    Args:
        optimizer: From `flat_optimizer`.
        hyper: The hyperparameters.
        params: All parameters as one vector.
        opt_state: The optimiser's state.
        grads: Their gradient, as a vector of the same length.
        metrics: The loss's metrics, with `grad_norm`. If any isn't finite, the step is dropped.
        is_wanted: If it is false, the step is dropped too.

    Returns:
        The new `params`, the new `opt_state`, and whether the metrics were finite.
    """
    is_finite = jnp.isfinite(sum(metrics.values())) | is_debugging()

    def step() -> tuple[jax.Array, optax.OptState]:
        clipped = grads * jnp.minimum(1.0, hyper.max_grad_norm / metrics["grad_norm"])
        updates, new_opt_state = optimizer.update(clipped, opt_state, params)
        after = (params + updates, new_opt_state)
        before = (params, opt_state)
        # A compiled loop can't break, so a step that mustn't be taken is computed and dropped.
        return optax.tree.where(is_wanted & is_finite, after, before)

    new_params, new_opt_state = over_rows("the optimiser", step, rows=params)
    return new_params, new_opt_state, is_finite
