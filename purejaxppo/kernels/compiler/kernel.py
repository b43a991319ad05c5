"""A plan's kernel as LLVM's text: its arguments, its loop over tiles, and its results."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from purejaxppo.kernels.compiler.analysis.plan import Plan
from purejaxppo.kernels.compiler.analysis.tiling import choose_lanes, count_work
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


@dataclass
class Kernel:
    """The function `@tiles`, with what its caller must know.

    It takes XLA's arguments and results, a member, a task, a thread's scratch memory, and a range
    of tiles. Each argument has a leading axis of members, or of 1 if they share it. Each of
    `outputs` has one of members, and each of `sums` one of tasks.
    """

    text: str
    outputs: list[Variable]
    sums: dict[Variable, tuple[Shape, Sequence[int]]]  # each as it is stored, and its axes' order
    scratch_bytes: int
    tiles: int
    work: int  # about how many instructions a tile takes


def write_kernel(plan: Plan, processor: Processor, cores: int) -> Kernel:
    code = Code(choose_lanes(plan, processor, cores))
    tile = Tile(code, processor, plan.rows, plan.largest_unrolled)
    interpreter = Interpreter(tile, plan)
    arguments = [Buffer(code, x.dtype, x.size) for x in plan.kernel.inputs]
    outputs = [x for x in plan.kernel.outputs if x not in plan.sums]
    results = [Buffer(code, x.dtype, x.size) for x in outputs]

    # Only the tiles' code shows what must come before it, so that part is written last.
    code.lines += ["br label %prepare", "prepared:"]
    first, end = Value(code, "%first", INT64, 0), Value(code, "%end", INT64, 0)
    with np.errstate(all="ignore"):
        given = dict(zip(plan.kernel.inputs, arguments, strict=True))
        interpreter.arrays |= {x: _load(tile, x, given[x]) for x in given if not x.row_axis}
        interpreter.write(plan.kernel.operations[: plan.prologue])
        for number in code.loop(end, start=first):
            tile.begin(number)
            interpreter.arrays |= {x: _load(tile, x, given[x]) for x in given if x.row_axis}
            interpreter.write(plan.kernel.operations[plan.prologue :])
            arrays = interpreter.outputs(plan.kernel)
            for variable, array, buffer in zip(outputs, arrays, results, strict=True):
                _store(tile, variable, array, buffer)
    for write in tile.after_all_tiles:
        write()
    code.lines += ["ret void", "prepare:"]
    code.forget()
    for write in tile.before_all_tiles:
        write()
    code.lines.append("br label %prepared")

    for i, buffer in enumerate(arguments):
        code.entry.append(_address(buffer, "%arguments", i + 1, "%member"))
    for i, buffer in enumerate(results):
        code.entry.append(_address(buffer, "%results", i + 1, "%member"))
    for i, each in enumerate(interpreter.sums.values()):
        code.entry.append(_address(each.buffer, "%results", len(results) + i + 1, "%task"))
    scratch_bytes = _share_out_scratch(tile)
    head = (
        "define internal void @tiles(ptr %arguments, ptr %results, i64 %member, i64 %task, "
        "ptr %scratch, i64 %first, i64 %end) nounwind noinline #0 {"
    )
    text = "\n".join([*code.declarations.values(), head, *code.entry, *code.lines, "}"])
    tiles = math.ceil(plan.rows / code.lanes)
    work = count_work(plan) * max(code.lanes // processor.floats, 1)
    sums = {x: (each.shape, each.order) for x, each in interpreter.sums.items()}
    return Kernel(text, outputs, sums, scratch_bytes, tiles, work)


def _load(tile: Tile, variable: Variable, buffer: Buffer) -> Strided:
    """An argument as the tile sees it."""
    shape = variable.shape_of_a_row(tile.rows)
    if not variable.row_axis:
        return Strided(shape, variable.dtype, buffer, row_major(shape))
    outer, inner = _around_rows(tile, variable)
    if in_place := _rows_side_by_side(tile, variable, buffer):
        return tile.reshape(in_place, shape)
    array = tile.empty((outer, inner), variable.dtype)
    for i, starts in _row_starts(tile, outer, inner):
        load_rows(tile, buffer, starts, array.at(i))
    return tile.reshape(array, shape)


def _store(tile: Tile, variable: Variable, array: Array, buffer: Buffer) -> None:
    if not variable.row_axis:  # every lane of every tile has the same
        array = tile.for_loops(tile.reshape(array, (variable.size,)))
        for i in tile.code.loop(variable.size):
            buffer.store(i, array.read([i]).lane(0))
        return
    outer, inner = _around_rows(tile, variable)
    matrix = tile.reshape(array, (outer, inner))
    if in_place := _rows_side_by_side(tile, variable, buffer):
        tile.copy(matrix, in_place)
        return
    matrix = tile.in_memory(matrix) if outer > 1 else matrix
    for i, starts in _row_starts(tile, outer, inner):
        store_rows(tile, matrix.at(i), buffer, starts)


def _around_rows(tile: Tile, variable: Variable) -> tuple[int, int]:
    """In XLA's memory the array is [outer, rows, inner]."""
    assert variable.row_axis
    inner = variable.row_axis.inner * math.prod(variable.shape[variable.row_axis.axis + 1 :])
    return variable.size // max(tile.rows * inner, 1), inner


def _rows_side_by_side(tile: Tile, variable: Variable, buffer: Buffer) -> Strided | None:
    """No transposition is needed if the rows are the last axis, or a tile has only one."""
    outer, inner = _around_rows(tile, variable)
    if (inner > 1 and tile.lanes > 1) or tile.rows < tile.lanes:
        return None
    strides, start = (tile.rows * inner, 1), tile.first_row * inner
    return Strided((outer, inner), variable.dtype, buffer, strides, start, tile.lanes)


def _row_starts(tile: Tile, outer: int, inner: int) -> Iterator[tuple[Index, Value]]:
    for i in tile.code.loop(outer):
        start = tile.code.index(i * tile.rows * inner)
        yield i, tile.row * inner + start.splat(tile.lanes)


def _address(buffer: Buffer, among: str, position: int, index: str) -> str:
    size = buffer.size * buffer.dtype.itemsize
    return f"{buffer.name} = call ptr @data(ptr {among}, i64 {position}, i64 {index}, i64 {size})"


def _share_out_scratch(tile: Tile) -> int:
    offsets: Sequence[int] = np.cumsum([0, *map(memory.size_in_bytes, tile.lasting)]).tolist()
    shared, end = memory.lay_out(tile.temporaries, start=offsets[-1])
    for buffer, offset in zip(
        tile.lasting + tile.temporaries, [*offsets[:-1], *shared], strict=True
    ):
        tile.code.entry.append(f"{buffer.name} = getelementptr i8, ptr %scratch, i64 {offset}")
    return end
