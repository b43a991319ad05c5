"""Writing a plan's kernel as one function of LLVM IR. In Python, that function would be:

def tiles(arguments, results, member, task, scratch, first, end):
    prepare()  # It sets the sums to 0, for example.
    run the plan's prologue
    for tile in range(first, end):
        load the tile's rows from the arguments
        run the plan's other operations
        store the tile's rows in the results
    finish the sums

The *kernel* is our machine code, and *IR* is the text from which the compiler LLVM makes it. A
`Plan` lists its operations. It takes a *tile* of a few *rows* (environments or samples) at a time,
with each in one *lane* of a vector. A *task* is a range of one member's tiles. The arguments and
results are in the memory of XLA, which runs JAX's programs. *Scratch* is one thread's working
memory.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from purejaxppo.kernels.compiler.analysis.plan import Plan
from purejaxppo.kernels.compiler.analysis.tiling import choose_lanes, work_per_row
from purejaxppo.kernels.compiler.cpu import memory
from purejaxppo.kernels.compiler.cpu.arrays import Array, Shape, Strided, row_major
from purejaxppo.kernels.compiler.cpu.code import Code, Index
from purejaxppo.kernels.compiler.cpu.memory import Buffer
from purejaxppo.kernels.compiler.cpu.processor import Processor
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.transposition import load_rows, store_rows
from purejaxppo.kernels.compiler.cpu.values import INT64, Value
from purejaxppo.kernels.compiler.interpreter import Interpreter
from purejaxppo.kernels.compiler.program import Variable

_SIGNATURE = (
    "define internal void @tiles(ptr %arguments, ptr %results, i64 %member, i64 %task, "
    "ptr %scratch, i64 %first, i64 %end) nounwind noinline #0 {"
)


@dataclass
class Kernel:
    """The function `@tiles`, and what its caller must know about it.

    One call of it is a task: a range of the tiles of one member. Each argument has a leading axis
    of members, which has size 1 if all members share it. Its results are `outputs` and then `sums`.

    Attributes:
        text: The function's IR.
        outputs: The results that aren't sums. Each has a leading axis of members.
        sums: The sums over the rows. Each has a leading axis of tasks. The dict gives the shape in
            which one is stored, and the transposition that turns that into what JAX expects.
        scratch_bytes: How much scratch memory each thread needs.
        tiles: How many tiles each member has.
        work_per_tile: About how many instructions one tile takes.
    """

    text: str
    outputs: list[Variable]
    sums: dict[Variable, tuple[Shape, Sequence[int]]]
    scratch_bytes: int
    tiles: int
    work_per_tile: int


def write_kernel(plan: Plan, processor: Processor, cores: int) -> Kernel:
    """Write the IR of the plan's kernel, with tiles that suit the processor and its cores."""
    code = Code(choose_lanes(plan, processor, cores))
    tile = Tile(code, processor, plan.rows, plan.unroll_limit)
    interpreter = Interpreter(tile, plan)
    outputs = [variable for variable in plan.kernel.outputs if variable not in plan.sums]
    arguments = _buffers_for(code, plan.kernel.inputs)
    results = _buffers_for(code, outputs)

    # The rules say what must be prepared only while their code is written. So that part is written
    # last, and the kernel begins by jumping to it.
    code.lines += ["br label %prepare", "prepared:"]
    with np.errstate(all="ignore"):  # Constant folding may overflow, just as the kernel would.
        _write_tiles(plan, tile, interpreter, arguments, results)
    for write in tile.after_all_tiles:
        write()
    code.lines += ["ret void", "prepare:"]
    code.forget_results()
    for write in tile.before_all_tiles:
        write()
    code.lines.append("br label %prepared")

    # Positions start at 1, since argument 0 and result 0 belong to the handler.
    for position, buffer in enumerate(arguments.values(), start=1):
        _define_address(buffer, "%arguments", position, "%member")
    for position, buffer in enumerate(results.values(), start=1):
        _define_address(buffer, "%results", position, "%member")
    sums = {}
    for position, (variable, row_sum) in enumerate(interpreter.sums.items(), len(results) + 1):
        _define_address(row_sum.buffer, "%results", position, "%task")
        sums[variable] = (row_sum.shape, row_sum.permutation)
    scratch_bytes = _allocate_scratch(tile)

    vectors_per_element = max(code.lanes // processor.floats, 1)
    return Kernel(
        text="\n".join([*code.declarations.values(), _SIGNATURE, *code.entry, *code.lines, "}"]),
        outputs=outputs,
        sums=sums,
        scratch_bytes=scratch_bytes,
        tiles=math.ceil(plan.rows / code.lanes),
        work_per_tile=work_per_row(plan) * vectors_per_element,
    )


def _buffers_for(code: Code, variables: list[Variable]) -> dict[Variable, Buffer]:
    return {variable: Buffer(code, variable.dtype, variable.size) for variable in variables}


def _write_tiles(
    plan: Plan,
    tile: Tile,
    interpreter: Interpreter,
    arguments: dict[Variable, Buffer],
    results: dict[Variable, Buffer],
) -> None:
    """Write the prologue, and then the loop over this task's tiles."""
    for variable, buffer in arguments.items():
        if variable.row_axis is None:
            strides = row_major(variable.shape)
            interpreter.env[variable] = Strided(variable.shape, variable.dtype, buffer, strides)
    interpreter.interpret(plan.prologue)

    first_tile = Value(tile.code, "%first", INT64, 0)
    end_of_tiles = Value(tile.code, "%end", INT64, 0)
    for tile_number in tile.code.loop(end_of_tiles, start=first_tile):
        tile.begin(tile_number)
        for variable, buffer in arguments.items():
            if variable.row_axis is not None:
                interpreter.env[variable] = _load_tile(tile, variable, buffer)
        interpreter.interpret(plan.kernel.operations[len(plan.prologue) :])
        arrays = interpreter.outputs(plan.kernel)
        for (variable, buffer), array in zip(results.items(), arrays, strict=True):
            if variable.row_axis is None:
                _store_uniform(tile, variable, array, buffer)
            else:
                _store_tile(tile, variable, array, buffer)


def _load_tile(tile: Tile, variable: Variable, buffer: Buffer) -> Strided:
    """The tile's rows of an argument, with one row in each lane."""
    matrix = _view_without_transposing(tile, variable, buffer)
    if matrix is None:
        outer, inner = _sizes_around_rows(tile, variable)
        matrix = tile.empty((outer, inner), variable.dtype)
        for i, row_starts in _loop_over_outer(tile, outer, inner):
            load_rows(tile, buffer, row_starts, matrix.at(i))
    return tile.reshape(matrix, variable.row_shape(tile.rows))


def _store_tile(tile: Tile, variable: Variable, array: Array, buffer: Buffer) -> None:
    """Write the tile's rows of a result."""
    outer, inner = _sizes_around_rows(tile, variable)
    matrix = tile.reshape(array, (outer, inner))
    target = _view_without_transposing(tile, variable, buffer)
    if target is not None:
        tile.copy(matrix, target)
        return
    if outer > 1:
        matrix = tile.in_memory(matrix)  # A loop's counter will index it.
    for i, row_starts in _loop_over_outer(tile, outer, inner):
        store_rows(tile, matrix.at(i), buffer, row_starts)


def _store_uniform(tile: Tile, variable: Variable, array: Array, buffer: Buffer) -> None:
    """Write a result that has no rows. Every lane of every tile holds the same numbers."""
    flat = tile.indexable(tile.reshape(array, (variable.size,)))
    for i in tile.code.loop(variable.size):
        buffer.store(i, flat.read([i]).lane(0))


def _sizes_around_rows(tile: Tile, variable: Variable) -> tuple[int, int]:
    """`outer` and `inner`, such that the array is [outer, rows, inner] in XLA's memory."""
    assert variable.row_axis is not None
    later_axes = variable.shape[variable.row_axis.axis + 1 :]
    inner = variable.row_axis.inner * math.prod(later_axes)
    outer = variable.size // max(tile.rows * inner, 1)
    return outer, inner


def _view_without_transposing(tile: Tile, variable: Variable, buffer: Buffer) -> Strided | None:
    """The tile's rows as a view [outer, inner] of XLA's memory, or None if they must be transposed.

    A view needs the lanes to be side by side: the rows are the last axis, or a tile has one row.
    """
    outer, inner = _sizes_around_rows(tile, variable)
    if (inner > 1 and tile.lanes > 1) or tile.rows < tile.lanes:
        return None
    strides = (tile.rows * inner, 1)
    offset = tile.first_row * inner
    return Strided((outer, inner), variable.dtype, buffer, strides, offset, tile.lanes)


def _loop_over_outer(tile: Tile, outer: int, inner: int) -> Iterator[tuple[Index, Value]]:
    """Write a loop over `outer`. Yield its counter, and where each lane's row starts in memory."""
    for i in tile.code.loop(outer):
        start = tile.code.index(i * tile.rows * inner)
        yield i, tile.row * inner + start.splat(tile.lanes)


def _define_address(buffer: Buffer, xla_buffers: str, position: int, index: str) -> None:
    """Write the line of IR that points `buffer` at the array `xla_buffers[position][index]`."""
    size = buffer.size * buffer.dtype.itemsize
    call = f"call ptr @data(ptr {xla_buffers}, i64 {position}, i64 {index}, i64 {size})"
    buffer.code.entry.append(f"{buffer.name} = {call}")


def _allocate_scratch(tile: Tile) -> int:
    """Give each of the tile's buffers its address in scratch memory, and return the bytes used."""
    offsets = []
    end = 0
    for buffer in tile.persistent_buffers:
        offsets.append(end)
        end += memory.size_in_bytes(buffer)
    temporary_offsets, end = memory.allocate(tile.temporary_buffers, start=end)
    offsets += temporary_offsets

    buffers = tile.persistent_buffers + tile.temporary_buffers
    for buffer, offset in zip(buffers, offsets, strict=True):
        tile.code.entry.append(f"{buffer.name} = getelementptr i8, ptr %scratch, i64 {offset}")
    return end
