"""The compiler's form of a traced function: a list of operations, with all calls inlined."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

# A threefry key is two words of 32 bits. As one number, it is sliced and selected like any other.
KEY = np.dtype(np.uint64)


class DeclinedError(Exception):
    """The compiler has no tested way to run a function. The message says why."""


class RowAxis(NamedTuple):
    """Where an array holds the rows. Index i along `axis` belongs to row (i // inner) % rows.

    `inner` is above 1 after a reshape such as [rows, steps] to [rows × steps].
    """

    axis: int
    inner: int = 1


@dataclass(eq=False)
class Variable:
    shape: tuple[int, ...]
    dtype: Any
    constant: np.ndarray | None = None
    row_axis: RowAxis | None = None
    is_key: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def shape_of_a_row(self, rows: int) -> tuple[int, ...]:
        """The shape that it would have if there were only one row."""
        shape = list(self.shape)
        if self.row_axis:
            shape[self.row_axis.axis] //= rows
        return tuple(shape)


@dataclass(eq=False)
class Operation:
    """One of JAX's primitives. `in_jax` computes it from arrays, if it runs outside the kernel."""

    name: str
    inputs: list[Variable]
    outputs: list[Variable]
    params: dict[str, Any]
    in_jax: Callable[..., Any]
    bodies: list["Block"] = field(default_factory=list)  # of a loop or of branches


@dataclass(eq=False)
class Block:
    """A function, or the body of a loop or a branch. A body may read the variables around it."""

    inputs: list[Variable]
    operations: list[Operation]
    outputs: list[Variable]

    def walk(self) -> Iterator[Operation]:
        """All operations, with those of a body before the one that holds it."""
        for operation in self.operations:
            for body in operation.bodies:
                yield from body.walk()
            yield operation

    def prune(self) -> set[Variable]:
        """Drop the operations that no output needs. Returns the variables read from outside."""
        needed, kept = set(self.outputs), []
        for operation in reversed(self.operations):
            if needed.isdisjoint(operation.outputs):
                continue
            kept.append(operation)
            needed.difference_update(operation.outputs)
            needed.update(operation.inputs)
            for body in operation.bodies:
                needed.update(body.prune())
        self.operations = kept[::-1]
        return needed.difference(self.inputs)


def loop_parts(operation: Operation) -> tuple[list[Variable], list[Variable]]:
    """The first carry of a loop, and the arrays that a scan steps through."""
    given = operation.inputs[len(operation.inputs) - len(operation.bodies[0].inputs) :]
    carried = operation.params["carried"]
    return given[:carried], given[carried:]
