"""The compiler's intermediate representation. It is a jaxpr with every call inlined.

| In a jaxpr | Here |
|---|---|
| `Var` or `Literal` | `Variable` |
| `JaxprEqn` | `Operation` |
| `Jaxpr` | `Block` |

Unlike JAX's classes, these can be changed in place, and they record which axis holds the rows.

A jaxpr is JAX's list of the basic operations (*primitives*) in a traced function. The *rows* are
the environments or samples, for each of which the function does the same work.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

# The dtype of a random key. A threefry key is two words of 32 bits. Held as one number, it can be
# sliced and selected like any other.
KEY = np.dtype(np.uint64)


class DeclinedError(Exception):
    """The compiler can't compile a function, which must run in plain JAX. The message says why."""


class RowAxis(NamedTuple):
    """Where an array holds the rows. Index i along `axis` belongs to row (i // inner) % rows.

    `inner` is 1 unless a reshape has merged the rows with later axes. After [rows, steps] is
    reshaped to [rows × steps], it is the number of steps.
    """

    axis: int
    inner: int = 1


@dataclass(eq=False)
class Variable:
    """An array of the traced function.

    Attributes:
        shape: Its shape in JAX, with all the rows.
        constant: Its contents, if those are known while compiling.
        row_axis: Where it holds the rows, or None if it is the same for all rows.
        is_key: Whether it holds random keys. Its dtype is then `KEY`.
    """

    shape: tuple[int, ...]
    dtype: Any
    constant: np.ndarray | None = None
    row_axis: RowAxis | None = None
    is_key: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def row_shape(self, rows: int) -> tuple[int, ...]:
        """The shape that it would have if there were one row, and not `rows`."""
        shape = list(self.shape)
        if self.row_axis is not None:
            shape[self.row_axis.axis] //= rows
        return tuple(shape)


@dataclass(eq=False)
class Operation:
    """One application of a JAX primitive.

    Attributes:
        name: The primitive's name, such as "dot_general".
        params: The primitive's parameters. A loop has `num_carry`, the number of arrays that it
            carries from one step to the next. A scan also has `length` and `reverse`.
        run_in_jax: Computes the outputs from JAX's arrays, in case it runs outside the kernel.
        bodies: A scan's body, a while loop's body and then its test, or the branches of a cond.
    """

    name: str
    inputs: list[Variable]
    outputs: list[Variable]
    params: dict[str, Any]
    run_in_jax: Callable[..., Any]
    bodies: list["Block"] = field(default_factory=list)


@dataclass(eq=False)
class Block:
    """A function, or the body of a loop or a branch. A body may read the variables around it."""

    inputs: list[Variable]
    operations: list[Operation]
    outputs: list[Variable]

    def walk(self) -> Iterator[Operation]:
        """All its operations at any depth. Those of a body come before the one that holds it."""
        for operation in self.operations:
            for body in operation.bodies:
                yield from body.walk()
            yield operation

    def eliminate_dead_code(self) -> set[Variable]:
        """Drop the operations that no output needs.

        Returns:
            Its free variables: those that it still reads, but that are defined outside it.
        """
        needed = set(self.outputs)
        kept = []
        for operation in reversed(self.operations):
            if needed.isdisjoint(operation.outputs):
                continue
            kept.append(operation)
            needed.difference_update(operation.outputs)
            needed.update(operation.inputs)
            for body in operation.bodies:
                needed.update(body.eliminate_dead_code())
        self.operations = kept[::-1]
        return needed.difference(self.inputs)


def loop_inputs(loop: Operation) -> tuple[list[Variable], list[Variable]]:
    """A loop's initial carry, and the arrays that it steps through: `init` and `xs` in a scan."""
    # Any inputs before these are constants, which the body reads from outside.
    num_consts = len(loop.inputs) - len(loop.bodies[0].inputs)
    end_of_carry = num_consts + loop.params["num_carry"]
    return loop.inputs[num_consts:end_of_carry], loop.inputs[end_of_carry:]
