"""The optimiser named in `Config`, as a function of the learning rate."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from purejaxppo.config import Number, PyTree, UsageError, unknown_name
from purejaxppo.environments.spaces import named_parts

MakeOptimizer = Callable[[Number], optax.GradientTransformation]

# Stable-Baselines3 and CleanRL use this value, where optax's default is 1e-8.
_ADAM_EPSILON = 1e-5
# This is too small to change a step. It keeps a meta-gradient finite where a gradient is exactly 0.
_ADAM_ROOT_EPSILON = 1e-30
# These divide each step by the gradient's running size plus ε. They all get Adam's ε, so that a
# sweep over them compares the methods and not optax's defaults.
_ADAM_FAMILY = (
    "acprop",
    "adabelief",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "adan",
    "ademamix",
    "adopt",
    "amsgrad",
    "dadapt_adamw",
    "lamb",
    "momo_adam",
    "nadam",
    "nadamw",
    "novograd",
    "optimistic_adam",
    "optimistic_adam_v2",
    "prodigy",
    "radam",
    "schedule_free_adamw",
    "simplified_ademamix",
    "yogi",
)
# These treat every number alike, so they can run once on the vector and not once for each layer.
_ELEMENTWISE = ("adam", "adamw", "rmsprop", "sgd")


def flat_optimizer(choice: Any, params: PyTree, lr: Number) -> optax.GradientTransformation:
    """An optimiser whose parameters, gradients and updates are each one flat vector.

    Each update builds it anew with that update's learning rate, so its state holds no rate.

    Args:
        choice: The setting `optimizer`: a name from optax, or a function of the learning rate.
        params: Parameters in the structure that the vector stands for.
        lr: The learning rate, which may be traced.
    """
    make_optimizer = _optimizer_factory(choice)
    inner = make_optimizer(lr)
    if choice in _ELEMENTWISE:
        return inner
    if _is_ensemble(params):
        inner = _for_each_network(inner)
    _, unravel = ravel_pytree(optax.tree.zeros_like(params))

    def init(params: Any) -> optax.OptState:
        return inner.init(unravel(params))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = inner.update(unravel(grads), state, unravel(params))
        vector, _ = ravel_pytree(updates)
        return vector, state

    return optax.GradientTransformation(init, update)


def check_optimizer(choice: Any, shapes: PyTree) -> None:
    """Refuse an optimiser that `flat_optimizer` can't run on parameters of these shapes."""
    make = _optimizer_factory(choice)
    if choice in _ELEMENTWISE:
        return
    params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    state = make(1.0).init(params)
    state_at_other_rate = make(0.5).init(params)
    are_equal = jax.tree.map(lambda a, b: jnp.all(a == b), state, state_at_other_rate)
    if not jax.tree.all(are_equal):
        raise UsageError(
            "optimizer keeps the learning rate in its state, where lr and its schedule can't "
            "reach it. Leave out inject_hyperparams: the rate is traced already."
        )
    try:
        jax.eval_shape(make(1.0).update, params, state, params)
    except (TypeError, ValueError) as error:
        raise UsageError(f"optimizer = {choice!r} needs more than gradients: {error}") from error


def _is_ensemble(params: PyTree) -> bool:
    """Whether `params` are several networks stacked along a first axis, as SAC's critics are.

    A Flax layer's bias is a vector. Where every bias is a matrix, and all arrays have the same
    first axis, that axis was added by stacking.
    """
    parts = named_parts(params)
    biases = [x for path, x in parts.items() if path.rpartition(".")[2] == "bias"]
    first_axes = {x.shape[:1] for x in parts.values()}
    return len(biases) > 0 and all(x.ndim > 1 for x in biases) and len(first_axes) == 1


class EnsembleState(NamedTuple):
    """An optimiser's state for each network of an ensemble, stacked as their parameters are."""

    by_network: optax.OptState
    has_begun: jax.Array


def _for_each_network(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Run `inner` on each of the stacked networks alone, so that it sees weights as matrices."""

    def init(params: PyTree) -> EnsembleState:
        return EnsembleState(jax.vmap(inner.init)(params), jnp.array(False))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, EnsembleState]:
        # A run that was stored without this state gets a new one, made from untrained networks.
        # Some optimisers keep a copy of the parameters, so it is made again from the real ones.
        before = optax.tree.where(state.has_begun, state.by_network, init(params).by_network)
        updates, after = jax.vmap(inner.update)(grads, before, params)
        return updates, EnsembleState(after, jnp.array(True))

    return optax.GradientTransformation(init, update)


def _optimizer_factory(choice: Any) -> MakeOptimizer:
    """The function from a learning rate to the optimiser that the setting names."""
    make = _optax_factory(choice) if isinstance(choice, str) else choice
    if not isinstance(make(1.0), optax.GradientTransformation):
        raise UsageError(f"optimizer = {choice!r} must return an optax GradientTransformation.")
    return make


def _optax_factory(name: str) -> MakeOptimizer:
    """optax's optimiser of this name, as a function of the learning rate, and with our ε."""
    offered = vars(optax.contrib) | vars(optax)
    if name not in offered or not _needs_only_a_rate(offered[name]):
        known = [other for other, make in offered.items() if _needs_only_a_rate(make)]
        raise unknown_name("optimizer", name, known)
    make = offered[name]
    if name not in _ADAM_FAMILY:
        return make
    root_epsilon = inspect.signature(make).parameters.get("eps_root")
    if root_epsilon is not None and root_epsilon.default == 0:
        return partial(make, eps=_ADAM_EPSILON, eps_root=_ADAM_ROOT_EPSILON)
    return partial(make, eps=_ADAM_EPSILON)


def _needs_only_a_rate(function: Any) -> bool:
    """Whether `function` takes `learning_rate` first, and has defaults for all other arguments."""
    if not (inspect.isfunction(function) or isinstance(function, partial)):
        return False
    parameters = inspect.signature(function).parameters
    required = set()
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty:
            required.add(name)
    return list(parameters)[:1] == ["learning_rate"] and required <= {"learning_rate"}
