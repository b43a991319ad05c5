"""A plan: a function in three parts, which run before the kernel, in it, and after it.

Before the kernel, JAX computes what is the same for every row and every step of a loop, such as a
transposed weight. After it, JAX computes what reads a sum over the rows, such as a gradient's norm.

The *kernel* is the machine code that we write. The *rows* are the environments or samples, and it
takes a *tile* of a few at a time. A *rule* writes the code for one kind of operation.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from purejaxppo.kernels.compiler.analysis.partition import Partitioner
from purejaxppo.kernels.compiler.analysis.rows import find_rows
from purejaxppo.kernels.compiler.program import Block, Operation, Variable

# A function with more operations than this is long, as a physics simulator is.
LONG_FUNCTION = 3000
# Unrolled code takes long to compile. It pays off in a simulator, whose thousands of operations
# mostly move a few numbers about.
_UNROLL_LIMIT = 24
_UNROLL_LIMIT_IF_LONG = 512


@dataclass
class Plan:
    """How to compute a function with one kernel.

    Attributes:
        rows: How many rows there are.
        unroll_limit: The size of the largest array that may be computed element by element.
        inputs: The arrays that the whole function reads.
        before: What JAX computes before the kernel.
        kernel: What the kernel computes. Its inputs are the kernel's arguments.
        prologue: The first of the kernel's operations, which run once, ahead of the first tile.
        after: What JAX computes after the kernel. Its outputs are those of the whole function.
        sums: The variables that are sums over the rows.
    """

    rows: int
    unroll_limit: int
    inputs: list[Variable]
    before: Block
    kernel: Block
    prologue: list[Operation]
    after: Block
    sums: set[Variable]


def make_plan(function: Block, with_rows: Sequence[Variable]) -> Plan:
    """Split a function into its three parts. Its inputs `with_rows` have the rows as first axis.

    Raises:
        DeclinedError: If the function mixes rows, or uses something that has no rule.
    """
    summing = find_rows(function, with_rows)
    is_long = len(list(function.walk())) > LONG_FUNCTION
    unroll_limit = _UNROLL_LIMIT_IF_LONG if is_long else _UNROLL_LIMIT
    partitioner = Partitioner(summing, unroll_limit)
    tile_operations = partitioner.partition(function)

    # Go from the last part to the first, so that each computes only what the later ones read.
    after = Block([], partitioner.after, function.outputs)
    read_after = after.eliminate_dead_code()

    kernel_outputs = [variable for variable in partitioner.in_kernel if variable in read_after]
    kernel = Block([], partitioner.prologue + tile_operations, kernel_outputs)
    read_by_kernel = kernel.eliminate_dead_code()
    # A set has no fixed order. With the function's order, it always compiles to the same code.
    for variable in _variables_in_order(function):
        if variable in read_by_kernel and not partitioner.is_small_constant(variable):
            kernel.inputs.append(variable)
    live_operations = set(kernel.operations)
    prologue = [operation for operation in partitioner.prologue if operation in live_operations]

    before_outputs = [*kernel.inputs, *read_after.difference(kernel_outputs)]
    before = Block(function.inputs, partitioner.before, before_outputs)
    before.eliminate_dead_code()

    return Plan(
        rows=with_rows[0].shape[0],
        unroll_limit=unroll_limit,
        inputs=function.inputs,
        before=before,
        kernel=kernel,
        prologue=prologue,
        after=after,
        sums={operation.outputs[0] for operation in summing},
    )


def _variables_in_order(function: Block) -> list[Variable]:
    """Each variable once, in the order in which the function first mentions it."""
    variables = list(function.inputs)
    for operation in function.walk():
        variables += operation.inputs + operation.outputs
        for body in operation.bodies:
            variables += body.outputs
    return list(dict.fromkeys(variables))
