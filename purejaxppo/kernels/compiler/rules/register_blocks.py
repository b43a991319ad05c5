"""Register blocking: the inner loops of every product that isn't unrolled.

Computing one result at a time takes two loads for each multiplication, and the loads then set the
speed. So a block of results stays in registers while all terms are added to it. A block of 3 × 4
results takes only 3 + 4 loads for its 12 multiplications.

The functions here write the machine code for total[i, j] = Σ over term of left[i, term] · right[j,
term]. A *register* holds one vector of `lanes` numbers inside the processor, and a `Value` stands
for such a vector. A block's *height* runs along i, and its *width* along j.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from purejaxppo.kernels.compiler.cpu.code import Index, MutableValue
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import Value

# An index into the axes that a product sums over.
Term = Sequence[Index]

_MAX_BLOCK_SIDE = 12
# The cost model takes a factor to be this long, if only the running kernel knows its length.
_TYPICAL_LENGTH = 48


class Factor(NamedTuple):
    """One side of a matrix product.

    Attributes:
        length: The size of its free axis.
        read: `read(i, term)` writes the code that loads an element, for any i below `length`.
        is_uniform: An element is one number for all lanes, so it needs only one register.
    """

    length: Index
    read: Callable[[Index, Term], Value]
    is_uniform: bool


def multiply(
    tile: Tile,
    left: Factor,
    right: Factor,
    loop_over_terms: Callable[[], Iterator[Term]],
    write_result: Callable[[Index, Index, Value], None],
    zero: Value,
) -> None:
    """Write the code for total[i, j] = Σ over term of left[i, term] · right[j, term].

    Args:
        loop_over_terms: Writes a loop over the terms, as `Code.indices` does.
        write_result: It is called as `write_result(i, j, total)` when a total is complete.
        zero: What each total starts from. It gives their type and their lanes.
    """
    height, width = _choose_block_shape(tile, left, right, zero.lanes)
    for j_block in _loop_over_blocks(tile, right.length, width):
        for i_block in _loop_over_blocks(tile, left.length, height):
            totals = {}
            for row, column in itertools.product(range(len(i_block)), range(len(j_block))):
                totals[row, column] = MutableValue(zero)
            for term in loop_over_terms():
                _add_term(totals, left, i_block, right, j_block, term)
            for (row, column), total in totals.items():
                write_result(i_block[row], j_block[column], total.get())


def _add_term(
    totals: dict[tuple[int, int], MutableValue],
    left: Factor,
    i_block: list[Index],
    right: Factor,
    j_block: list[Index],
    term: Term,
) -> None:
    """Add one term to each total of a block.

    All elements of the block's shorter side are held in registers. Those of the longer side are
    loaded one at a time, so that they need only one more.
    """
    if len(i_block) <= len(j_block):
        left_elements = [left.read(i, term) for i in i_block]
        for column, j in enumerate(j_block):
            right_element = right.read(j, term)
            for row, left_element in enumerate(left_elements):
                total = totals[row, column]
                total.set(total.get() + left_element * right_element)
    else:
        right_elements = [right.read(j, term) for j in j_block]
        for row, i in enumerate(i_block):
            left_element = left.read(i, term)
            for column, right_element in enumerate(right_elements):
                total = totals[row, column]
                total.set(total.get() + right_element * left_element)


def _loop_over_blocks(tile: Tile, length: Index, side: int) -> Iterator[list[Index]]:
    """Write a loop over blocks of `side` indices below `length`, and then cover the remainder."""
    end_of_blocks = length - length % side
    for start in tile.code.loop(end_of_blocks, step=side):
        yield [start + i for i in range(side)]
    if isinstance(length, Value):
        for i in tile.code.loop(length, start=end_of_blocks):
            yield [i]
    elif length % side != 0:
        yield list(range(length - length % side, length))


def _choose_block_shape(tile: Tile, left: Factor, right: Factor, lanes: int) -> tuple[int, int]:
    """Of the heights and widths that fit in the registers, the fastest by a simple cost model."""
    registers_per_total = max(lanes // tile.processor.floats, 1)
    left_registers = 1 if left.is_uniform else registers_per_total
    right_registers = 1 if right.is_uniform else registers_per_total

    def registers_needed(height: int, width: int) -> int:
        for_totals = height * width * registers_per_total
        if height <= width:
            return for_totals + height * left_registers + right_registers
        return for_totals + width * right_registers + left_registers

    def cycles_per_term(height: int, width: int) -> float:
        """A core starts 2 multiplications and 2 loads a cycle. An addition takes 4 cycles."""
        multiplications = height * width * registers_per_total
        loads = height * left_registers + width * right_registers
        # The last part prefers the shape with fewer loads, where two would otherwise be equal.
        return max(multiplications / 2, loads / 2, 4) + loads / 8

    def cycles_for_all_blocks(shape: tuple[int, int]) -> float:
        cycles = []
        for count_down, height in _count_blocks(left.length, shape[0]):
            for count_across, width in _count_blocks(right.length, shape[1]):
                cycles.append(count_down * count_across * cycles_per_term(height, width))
        return sum(cycles)

    fitting_shapes = []
    for height, width in itertools.product(range(1, _MAX_BLOCK_SIDE + 1), repeat=2):
        if registers_needed(height, width) <= tile.processor.registers:
            fitting_shapes.append((height, width))
    return min(fitting_shapes, key=cycles_for_all_blocks)


def _count_blocks(length: Index, side: int) -> list[tuple[float, int]]:
    """The blocks that `_loop_over_blocks` makes, as pairs of how many there are and their side."""
    if isinstance(length, Value):
        mean_remainder = (side - 1) / 2
        return [(_TYPICAL_LENGTH / side, side), (mean_remainder, 1)]
    full_blocks, remainder = divmod(length, side)
    if remainder == 0:
        return [(full_blocks, side)]
    return [(full_blocks, side), (1, remainder)]
