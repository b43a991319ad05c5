"""The text of one LLVM function while it is being written: its instructions, loops and branches.

Python's `for` and `with` write the kernel's loops and branches. This writes a loop that doubles
100 numbers:

    for i in code.loop(100):
        buffer.store(i, buffer.load(i, lanes=0) * 2)

The body of that `for` runs once, and `i` is a `Value` that stands for the loop's counter.

LLVM is the compiler that turns this text, its *IR*, into machine code. The function is called the
*kernel*. A `Value` names one of its results: a vector of `lanes` numbers, or a scalar if that is 0.
An instruction is *pure* if the same inputs always give the same result. The instruction `br`
jumps to a *label*, which names a line. With a condition, it jumps to the first of two labels if
that is true, and otherwise to the second.
"""

import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from purejaxppo.kernels.compiler.cpu.values import INT64, Value, literal, type_name, where
from purejaxppo.kernels.compiler.program import DeclinedError

T = TypeVar("T")

# An index is an `int` if it is known now, and a scalar `Value` if only the running kernel knows it.
Index = int | Value

# LLVM would take minutes to compile a longer function.
_MAX_INSTRUCTIONS = 400_000


@dataclass
class Loop:
    """Records the line at which a loop ends. A buffer that the loop uses must live until then."""

    end: int = 0


class Code:
    """A builder of one function's IR.

    Attributes:
        lanes: The number of rows in a tile, and so the length of most vectors.
        lines: The function's body so far.
        entry: Lines that go ahead of the body, such as those that find each buffer's address.
        declarations: The declaration of each function that the body calls, by name.
        open_loops: The loops around the current line, outermost first.
    """

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.lines: list[str] = []
        self.entry: list[str] = []
        self.declarations: dict[str, str] = {}
        self.open_loops: list[Loop] = []
        self._name_counter = itertools.count()
        # The results that every path to the current line has computed, so that they can be used
        # again. There is one mapping for each loop or branch that is open.
        self._available: ChainMap[Hashable, Any] = ChainMap()

    def new_name(self) -> str:
        """An unused name for a result or a label in the IR, such as `%v7`."""
        return f"%v{next(self._name_counter)}"

    def constant(self, number: Any, dtype: np.dtype, lanes: int) -> Value:
        """A value that holds `number` in every lane. It needs no instruction."""
        number = dtype.type(number)
        name = f"splat ({type_name(dtype)} {literal(number)})" if lanes else literal(number)
        return Value(self, name, dtype, lanes, number)

    def lane_numbers(self, dtype: np.dtype, lanes: int) -> Value:
        """The vector [0, 1, ..., lanes − 1]."""
        numbers = ", ".join(f"{type_name(dtype)} {lane}" for lane in range(lanes))
        return Value(self, f"<{numbers}>", dtype, lanes)

    def index(self, index: Index) -> Value:
        """The index as a `Value`, even if it is an `int`."""
        return index if isinstance(index, Value) else self.constant(index, INT64, 0)

    def emit_always(self, text: str, dtype: np.dtype, lanes: int) -> Value:
        """Append an instruction that may give another result each time, such as a load."""
        name = self.new_name()
        self.lines.append(f"{name} = {text}")
        if len(self.lines) > _MAX_INSTRUCTIONS:
            raise DeclinedError("it is too long to compile")
        return Value(self, name, dtype, lanes)

    def emit(self, text: str, dtype: np.dtype, lanes: int) -> Value:
        """Append a pure instruction, unless the result of the same instruction is available."""
        return self.once((text, dtype), lambda: self.emit_always(text, dtype, lanes))

    def once(self, key: Hashable, write: Callable[[], T]) -> T:
        """`write()`, or what it returned for the same `key` before, if that is still available.

        This is common subexpression elimination.
        """
        for scope in self._available.maps:
            if key in scope:
                return scope[key]
        result = write()
        self._available[key] = result
        return result

    def forget_results(self) -> None:
        """Stop reusing the results of the instructions that have been written so far.

        Call this before writing code that will run ahead of all that is written so far.
        """
        self._available = ChainMap()

    def call(self, function: str, operands: Sequence[Value], dtype: np.dtype, lanes: int) -> Value:
        """Call a pure function of LLVM or of the C library. Its result has `dtype` and `lanes`."""
        result_type = type_name(dtype, lanes)
        operand_types = ", ".join(type_name(operand.dtype, operand.lanes) for operand in operands)
        self.declarations[function] = f"declare {result_type} @{function}({operand_types})"
        arguments = ", ".join(str(operand) for operand in operands)
        return self.emit(f"call {result_type} @{function}({arguments})", dtype, lanes)

    def loop(self, stop: Index, start: Index = 0, step: int = 1) -> Iterator[Index]:
        """Write a loop over `range(start, stop, step)`. This yields the loop's counter, once."""
        if isinstance(start, int) and isinstance(stop, int) and stop <= start + step:
            # There is one iteration at most, so the kernel needs no loop.
            yield from range(start, stop, step)
            return
        counter = MutableValue(self.index(start))
        with self.when(self.index(start) < stop), self.do_while(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)

    def chunks(self, length: int, width: int) -> Iterator[Index]:
        """Write a loop over chunks of `width` that cover `length`. This yields a chunk's start.

        The last chunk may overlap the one before it, as `chunk_start` explains.
        """
        for chunk in self.loop(math.ceil(length / width)):
            yield chunk_start(chunk, length, width)

    def indices(self, shape: Sequence[int], unrolled: bool = False) -> Iterator[tuple[Index, ...]]:
        """Write one loop for each axis, and yield their counters.

        If `unrolled`, write no loop, and yield every index as `np.ndindex` does.
        """
        if unrolled or not shape:
            ranges = [range(size) for size in shape]
            yield from itertools.product(*ranges)
            return
        for first in self.loop(shape[0]):
            for rest in self.indices(shape[1:]):
                yield first, *rest

    @contextmanager
    def do_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Write a loop that runs its body, and runs it again if `condition()` is then true."""
        body = self.new_name()
        after = self.new_name()
        loop = Loop()
        self.lines += [f"br label {body}", _label(body)]
        self.open_loops.append(loop)
        with self._scope():
            yield
            should_repeat = condition()
        self.lines += [f"br {should_repeat}, label {body}, label {after}", _label(after)]
        self.open_loops.pop()
        loop.end = len(self.lines)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Write an `if`: the code inside runs only if the scalar `condition` is true."""
        if condition.constant:
            yield
            return
        body = self.new_name()
        after = self.new_name()
        self.lines += [f"br {condition}, label {body}, label {after}", _label(body)]
        with self._scope():
            yield
        self.lines += [f"br label {after}", _label(after)]

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """Inside this, new results are remembered for reuse. At its end, they are forgotten.

        A result of a loop's or a branch's body isn't available after it: it may not have run.
        """
        self._available = self._available.new_child()
        yield
        self._available = self._available.parents


def _label(name: str) -> str:
    """The line of IR that marks a place called `name`, to which a branch can jump."""
    return name.removeprefix("%") + ":"


def chunk_start(chunk: Index, length: int, width: int) -> Index:
    """Where chunk number `chunk` starts, when chunks of `width` cover `length` elements.

    The last chunk is moved back so that it doesn't pass the end. With a length of 10 and a width of
    4, the chunks start at 0, 4 and 6.
    """
    start = chunk * width
    last_start = length - width
    if isinstance(start, int):
        return min(start, last_start)
    if length % width == 0:
        return start
    return where(start > last_start, last_start, start)


class MutableValue:
    """A local variable of the kernel, which a loop or a branch can change.

    LLVM assigns each name only once, so this is written as a slot on the stack. LLVM's optimiser
    then moves it into a register.
    """

    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        self._dtype = initial.dtype
        self._lanes = initial.lanes
        self._name = self._code.new_name()
        self._type = type_name(initial.dtype, initial.lanes)
        self._code.entry.append(f"{self._name} = alloca {self._type}")
        self.set(initial)

    def get(self) -> Value:
        """Write an instruction that reads the variable, and return its result."""
        text = f"load {self._type}, ptr {self._name}"
        return self._code.emit_always(text, self._dtype, self._lanes)

    def set(self, value: Value) -> None:
        """Write an instruction that assigns `value` to the variable."""
        self._code.lines.append(f"store {value}, ptr {self._name}")
