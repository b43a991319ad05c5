"""How many rows a tile has, and how many threads share the tiles.

These choices affect speed. They change a result only by rounding, through the order of its sums.

The *rows* are the environments or samples. The *kernel*, our machine code, takes a *tile* of a few
rows at a time, with each row in one *lane* of the processor's vectors. `processor.floats` is how
many lanes one vector has. A `Plan` lists the kernel's operations.
"""

import math
from collections.abc import Iterator

from purejaxppo.kernels.compiler.analysis.plan import LONG_FUNCTION, Plan
from purejaxppo.kernels.compiler.cpu.processor import Processor
from purejaxppo.kernels.compiler.program import Block, Operation, Variable

_PRODUCTS = ("dot_general", "conv_general_dilated")
_MIN_LANES = 4
# Waking a thread and adding up its sums takes about as long as this many instructions.
_WORK_FOR_A_THREAD = 30_000
# A function with fewer operations than this is short.
_SHORT_FUNCTION = 100
# A tile is halved if its size makes the busiest core take this many times as many rows.
_MAX_IMBALANCE = 1.15


def choose_lanes(plan: Plan, processor: Processor, cores: int) -> int:
    """The number of rows in a tile. It is a power of 2."""
    threads = choose_threads(plan.rows * work_per_row(plan) // processor.floats, cores)
    operations = list(_operations_with_repeats(plan.kernel))
    products = [(operation, n) for operation, n in operations if operation.name in _PRODUCTS]

    lanes = processor.floats
    if products and len(operations) < LONG_FUNCTION:
        # This is a network. With one row in a tile, its vectors run along the features instead.
        has_too_few_rows = plan.rows <= lanes * threads // 2
        if has_too_few_rows or _multiplies_mostly_matrices(products, plan.rows):
            return 1
        lanes = max(2 * lanes, 16)  # Each weight that is loaded then serves several vectors.
    elif len(operations) < _SHORT_FUNCTION:
        # Each operation would wait for the one before it, unless several vectors take turns.
        lanes *= 4

    def rows_per_thread(lanes: int) -> int:
        tiles = math.ceil(plan.rows / lanes)
        return math.ceil(tiles / threads) * lanes

    while lanes > processor.floats:
        if rows_per_thread(lanes) <= _MAX_IMBALANCE * rows_per_thread(lanes // 2):
            break
        lanes //= 2
    while lanes > _MIN_LANES and plan.rows <= lanes // 2:
        lanes //= 2
    return lanes


def choose_threads(instructions: int, cores: int) -> int:
    """The number of threads n that minimises the time instructions / n + n · _WORK_FOR_A_THREAD."""
    best = math.isqrt(instructions // _WORK_FOR_A_THREAD)
    return min(max(best, 1), cores)


def work_per_row(plan: Plan) -> int:
    """A rough count of the instructions that the kernel runs for one row."""
    operations = _operations_with_repeats(plan.kernel)
    return sum(repeats * _work(operation, plan.rows) for operation, repeats in operations)


def _operations_with_repeats(block: Block, repeats: int = 1) -> Iterator[tuple[Operation, int]]:
    """Each operation that isn't a loop or a branch, and how often the scans around it run it."""
    for operation in block.operations:
        for body in operation.bodies:
            yield from _operations_with_repeats(body, repeats * operation.params.get("length", 1))
        if not operation.bodies:
            yield operation, repeats


def _work(operation: Operation, rows: int) -> int:
    """For one row, a product's number of multiplications, or the size of any other result."""
    output = operation.outputs[-1]
    if operation.name in _PRODUCTS:
        # [m, k] @ [k, n] gives [m, n]. The three sizes multiply to the square of m·k·n.
        sizes = [_size_per_row(variable, rows) for variable in [*operation.inputs, output]]
        return math.isqrt(math.prod(sizes))
    if operation.outputs[0].row_axis is None:
        return 0
    return _size_per_row(output, rows)


def _multiplies_mostly_matrices(products: list[tuple[Operation, int]], rows: int) -> bool:
    """Whether each row multiplies matrices by matrices, as attention does, for 90% of the work.

    The other products have a vector for a factor, as a dense layer has for each row. So each
    element of their larger factor is used only a few times.
    """
    total_work = 0
    work_with_vectors = 0
    for product, repeats in products:
        work = _work(product, rows)
        total_work += repeats * work
        larger_factor = max(_size_per_row(factor, rows) for factor in product.inputs)
        if work < 8 * larger_factor:
            work_with_vectors += repeats * work
    return work_with_vectors < total_work / 10


def _size_per_row(variable: Variable, rows: int) -> int:
    return math.prod(variable.row_shape(rows))
