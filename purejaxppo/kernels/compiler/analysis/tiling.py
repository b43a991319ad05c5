"""How many rows a tile takes, and how many threads share the tiles. Both change only rounding."""

import math
from collections.abc import Iterator

from purejaxppo.kernels.compiler.analysis.plan import LONG_FUNCTION, Plan
from purejaxppo.kernels.compiler.cpu.processor import Processor
from purejaxppo.kernels.compiler.program import Block, Operation

_PRODUCTS = ("dot_general", "conv_general_dilated")
_FEWEST_LANES = 4
_WORK_FOR_A_THREAD = 30_000  # instructions that take as long as waking it and adding its sums
# In a short function each operation waits for the last, unless several vectors take turns.
_SHORT_FUNCTION = 100


def choose_lanes(plan: Plan, processor: Processor, cores: int) -> int:
    cores = threads_for(plan.rows * count_work(plan) // processor.floats, cores)
    operations = list(_with_steps(plan.kernel))
    products = [(x, steps) for x, steps in operations if x.name in _PRODUCTS]
    lanes = processor.floats
    if products and len(operations) < LONG_FUNCTION:
        # With one row in a tile, vectors run along its features. That is better if the rows can't
        # fill the lanes, or if each row multiplies whole matrices, as attention does.
        work = sum(steps * _work(x, plan.rows) for x, steps in products)
        of_vectors = sum(
            steps * _work(x, plan.rows) for x, steps in products if _has_vector(x, plan.rows)
        )
        if plan.rows <= lanes * cores // 2 or of_vectors < work / 10:
            return 1
        lanes = max(2 * lanes, 16)
    elif len(operations) < _SHORT_FUNCTION:
        lanes *= 4

    def rows_of_a_core(lanes: int) -> int:
        return math.ceil(math.ceil(plan.rows / lanes) / cores) * lanes

    while lanes > processor.floats and rows_of_a_core(lanes) > 1.15 * rows_of_a_core(lanes // 2):
        lanes //= 2
    while lanes > _FEWEST_LANES and plan.rows <= lanes // 2:
        lanes //= 2
    return lanes


def threads_for(instructions: int, cores: int) -> int:
    """With n threads, a call takes as long as instructions / n + n · _WORK_FOR_A_THREAD."""
    return min(max(math.isqrt(instructions // _WORK_FOR_A_THREAD), 1), cores)


def count_work(plan: Plan) -> int:
    """The elements and multiplications of one row."""
    return sum(steps * _work(x, plan.rows) for x, steps in _with_steps(plan.kernel))


def _with_steps(block: Block, steps: int = 1) -> Iterator[tuple[Operation, int]]:
    """Each operation that isn't a loop or a branch, and how often it runs."""
    for operation in block.operations:
        for body in operation.bodies:
            yield from _with_steps(body, steps * operation.params.get("length", 1))
        if not operation.bodies:
            yield operation, steps


def _sizes(operation: Operation, rows: int) -> list[int]:
    return [math.prod(x.shape_of_a_row(rows)) for x in operation.inputs + operation.outputs]


def _work(operation: Operation, rows: int) -> int:
    """A product of [m, k] and [k, n] takes m·k·n multiplications."""
    if operation.name in _PRODUCTS:
        return math.isqrt(math.prod(_sizes(operation, rows)))
    return _sizes(operation, rows)[-1] if operation.outputs[0].row_axis else 0


def _has_vector(product: Operation, rows: int) -> bool:
    """Whether a factor's elements each serve only a few multiplications."""
    return _work(product, rows) < 8 * max(_sizes(product, rows)[:2])
