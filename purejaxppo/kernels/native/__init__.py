"""A dense layer with its LayerNorm and activation, as one call into C++ each way.

XLA's CPU products were made for large matrices, and each step around them is another pass over
memory. The plain reference is in `kernels/dense.py`, and gives any derivative but an update's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.kernels import hardware, target
from purejaxppo.kernels.native import build

# By their numbers in layer.h.
ACTIVATIONS = {
    None: 0, "tanh": 1, "relu": 2, "leaky_relu": 3, "elu": 4, "silu": 5, "swish": 5, "gelu": 6,
}  # fmt: skip
_FIRST_THAT_READS_ITS_INPUT = ACTIVATIONS["silu"]

Reference = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def is_available() -> bool:
    """A machine with an accelerator builds nothing, though it traces the CPU's branch too."""
    return jax.default_backend() == "cpu" and build.registered() is not None


def cores_of_a_device() -> int:
    """The devices of a `shard_map` share the cores."""
    devices = max(jax.sharding.get_abstract_mesh().size // jax.process_count(), 1)
    return max(hardware.count_cores() // devices, 1)


def layer(
    reference: Reference,
    activation: str | None,
    x: jax.Array,
    kernel: jax.Array,
    vectors: jax.Array,
) -> jax.Array:
    """`reference(x, kernel, vectors)`, for `x` [rows, inputs] of float32 or bytes.

    `vectors` stacks the bias and any LayerNorm's scale and shift.
    """
    kind = ACTIVATIONS[activation]
    if target.current().in_gradient:
        return _trained(reference, kind, x, kernel, vectors)
    return _forward(reference, kind, False, x, kernel, vectors)[0]


def _call(name: str, kind: int, shapes: Sequence[tuple[int, ...]], *arrays: jax.Array) -> Any:
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    call = jax.ffi.ffi_call(f"{build.registered()}_{name}", results, vmap_method="expand_dims")
    return tuple(call(*arrays, activation=np.int64(kind), cores=np.int64(cores_of_a_device())))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _forward(reference: Reference, kind: int, for_backward: bool, *given: jax.Array) -> Any:
    """The result, and what else the backward pass reads."""
    x, kernel, vectors = given
    has_norm, rows, width = len(vectors) > 1, len(x), kernel.shape[1]
    keeps_sums = for_backward and (has_norm or kind >= _FIRST_THAT_READS_ITS_INPUT)
    shapes = [(rows, width), (rows, width * keeps_sums), (rows, int(for_backward and has_norm))]
    return _call("Forward", kind, shapes, *given)


@_forward.defjvp
def _(reference: Reference, kind: int, for_backward: bool, given: Any, tangents: Any) -> Any:
    y, *kept = _forward(reference, kind, for_backward, *given)
    return (y, *kept), (jax.jvp(reference, given, tangents)[1], *map(jnp.zeros_like, kept))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _backward(reference: Reference, kind: int, of_x: bool, given: Any, kept: Any) -> Any:
    """The gradients of x, kernel and vectors. `given` has those three, and that of y."""
    x, kernel, vectors, _ = given
    shapes = [(len(x), x.shape[1] * of_x), kernel.shape, vectors.shape]
    return _call("Backward", kind, shapes, *given, *kept)


@_backward.defjvp
def _(reference: Reference, kind: int, of_x: bool, primals: Any, tangents: Any) -> Any:
    def plain(x: jax.Array, kernel: jax.Array, vectors: jax.Array, grad: jax.Array) -> Any:
        by_x, *by_weights = jax.vjp(reference, x.astype(jnp.float32), kernel, vectors)[1](grad)
        return by_x if of_x else by_x[:, :0], *by_weights

    return _backward(reference, kind, of_x, *primals), jax.jvp(plain, primals[0], tangents[0])[1]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _trained(reference: Reference, kind: int, *given: jax.Array) -> jax.Array:
    return _forward(reference, kind, False, *given)[0]


def _keep(reference: Reference, kind: int, *primals: Any) -> Any:
    given = [each.value for each in primals]
    kept = _forward(reference, kind, True, *given)
    # An observation needs no gradient. That must be told by a structure, and not by a value.
    return kept[0], (given, kept, () if primals[0].perturbed else None)


def _pull_back(reference: Reference, kind: int, saved: Any, grad: Any) -> Any:
    given, kept, of_x = saved
    if isinstance(grad, jax.custom_derivatives.SymbolicZero):
        return None, None, None
    by_x, *by_weights = _backward(reference, kind, of_x is not None, (*given, grad), kept)
    return None if of_x is None else by_x, *by_weights


_trained.defvjp(_keep, _pull_back, symbolic_zeros=True)
