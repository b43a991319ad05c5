"""The optimiser named in `Config`, as a function of the learning rate."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from purejaxppo.config import Number, PyTree, UsageError, unknown_name

MakeOptimizer = Callable[[Number], optax.GradientTransformation]

# As in Stable-Baselines3 and CleanRL; optax's own default is 1e-8.
_ADAM_EPSILON = 1e-5
# Too small to change a step. It keeps a meta-gradient finite where a gradient is exactly 0.
_ADAM_ROOT_EPSILON = 1e-30
# These treat every number alike, so they can run once on the vector and not once for each layer.
_ELEMENTWISE = ("adam", "adamw", "rmsprop", "sgd")


def flat_optimizer(choice: Any, params: PyTree, lr: Number) -> optax.GradientTransformation:
    """The optimiser for parameters like `params`, laid end to end in one vector.

    It is rebuilt around a traced rate at each update, so no rate hides in its state.
    """
    inner = _find(choice)(lr)
    if choice in _ELEMENTWISE:
        return inner
    _, unravel = ravel_pytree(optax.tree.zeros_like(params))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = inner.update(unravel(grads), state, unravel(params))
        return ravel_pytree(updates)[0], state

    return optax.GradientTransformation(lambda params: inner.init(unravel(params)), update)


def check_optimizer(choice: Any, shapes: PyTree) -> None:
    make = _find(choice)
    if choice in _ELEMENTWISE:
        return
    params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    state, other = (make(lr).init(params) for lr in (1.0, 0.5))
    if not all(jax.tree.leaves(jax.tree.map(lambda a, b: jax.numpy.all(a == b), state, other))):
        raise UsageError(
            "optimizer keeps the learning rate in its state, where lr and its schedule can't "
            "reach it. Leave out inject_hyperparams: the rate is traced already."
        )
    try:
        jax.eval_shape(make(1.0).update, params, state, params)
    except (TypeError, ValueError) as error:
        raise UsageError(f"optimizer = {choice!r} needs more than gradients: {error}") from error


def _find(choice: Any) -> MakeOptimizer:
    if choice == "adam":
        return lambda lr: optax.adam(lr, eps=_ADAM_EPSILON, eps_root=_ADAM_ROOT_EPSILON)
    if isinstance(choice, str):
        known = {name: make for name, make in (vars(optax.contrib) | vars(optax)).items()
                 if inspect.isfunction(make) and _needs_only_a_rate(make)}  # fmt: skip
        if choice not in known:
            raise unknown_name("optimizer", choice, known)
        choice = known[choice]
    if not isinstance(choice(1.0), optax.GradientTransformation):
        raise UsageError(f"optimizer = {choice!r} must return an optax GradientTransformation.")
    return choice


def _needs_only_a_rate(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters
    required = {name for name, each in parameters.items() if each.default is each.empty}
    return list(parameters)[:1] == ["learning_rate"] and required <= {"learning_rate"}
