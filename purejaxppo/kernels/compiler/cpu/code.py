"""The text of one LLVM function as it is written: its instructions, loops and branches."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from purejaxppo.kernels.compiler.cpu.values import INT64, Value, literal, type_name, where
from purejaxppo.kernels.compiler.program import DeclinedError

T = TypeVar("T")
Index = int | Value

_MOST_INSTRUCTIONS = 400_000  # LLVM would take minutes


@dataclass
class Span:
    """Where a loop ends. Memory that it reads from outside must last until then."""

    end: int = 0


class Code:
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.lines: list[str] = []
        self.entry: list[str] = []  # lines that come before all others
        self.declarations: dict[str, str] = {}
        self.open_loops: list[Span] = []
        self._numbers = itertools.count()
        # Results that are sure to have been computed on the way to the current line.
        self._known: ChainMap[Hashable, Any] = ChainMap()

    def new_name(self) -> str:
        return f"%v{next(self._numbers)}"

    def constant(self, number: Any, dtype: np.dtype, lanes: int) -> Value:
        number = dtype.type(number)
        name = f"splat ({type_name(dtype)} {literal(number)})" if lanes else literal(number)
        return Value(self, name, dtype, lanes, number)

    def lane_numbers(self, dtype: np.dtype, lanes: int) -> Value:
        numbers = ", ".join(f"{type_name(dtype)} {lane}" for lane in range(lanes))
        return Value(self, f"<{numbers}>", dtype, lanes)

    def index(self, index: Index) -> Value:
        return index if isinstance(index, Value) else self.constant(index, INT64, 0)

    def effect(self, text: str, dtype: np.dtype, lanes: int) -> Value:
        """An instruction that must run each time, such as a load."""
        name = self.new_name()
        self.lines.append(f"{name} = {text}")
        if len(self.lines) > _MOST_INSTRUCTIONS:
            raise DeclinedError("it is too long to compile")
        return Value(self, name, dtype, lanes)

    def emit(self, text: str, dtype: np.dtype, lanes: int) -> Value:
        """An instruction without effects, which is written only once."""
        return self.once((text, dtype), lambda: self.effect(text, dtype, lanes))

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        for scope in self._known.maps:
            if key in scope:
                return scope[key]
        self._known[key] = result = compute()
        return result

    def forget(self) -> None:
        """For code that will run before all that has been written so far."""
        self._known = ChainMap()

    def call(self, function: str, operands: Sequence[Value], dtype: np.dtype, lanes: int) -> Value:
        result = type_name(dtype, lanes)
        types = ", ".join(type_name(x.dtype, x.lanes) for x in operands)
        self.declarations[function] = f"declare {result} @{function}({types})"
        text = f"call {result} @{function}({', '.join(map(str, operands))})"
        return self.emit(text, dtype, lanes)

    def loop(self, stop: Index, start: Index = 0, step: int = 1) -> Iterator[Index]:
        """Like `range`, but the body of the `for` runs once, and writes the loop's body."""
        if isinstance(start, int) and isinstance(stop, int) and stop <= start + step:
            yield from range(start, stop, step)
            return
        counter = Cell(self.index(start))
        with self.when(self.index(start) < stop), self.repeat(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)

    def runs(self, count: int, width: int) -> Iterator[Index]:
        """Where each run of `width` begins, to cover `count`."""
        for number in self.loop(-(-count // width)):
            yield start_of_run(number, count, width)

    def indices(self, shape: Sequence[int], unrolled: bool = False) -> Iterator[tuple[Index, ...]]:
        """Like `np.ndindex`, with a loop for each axis unless it is `unrolled`."""
        if unrolled or not shape:
            yield from itertools.product(*map(range, shape))
            return
        for first in self.loop(shape[0]):
            for rest in self.indices(shape[1:]):
                yield first, *rest

    @contextmanager
    def repeat(self, goes_on: Callable[[], Value]) -> Iterator[None]:
        """A loop whose test comes after its body."""
        body, after, span = self.new_name(), self.new_name(), Span()
        self.lines += [f"br label {body}", f"{body[1:]}:"]
        self.open_loops.append(span)
        with self.scope():
            yield
            condition = goes_on()
        self.lines += [f"br {condition}, label {body}, label {after}", f"{after[1:]}:"]
        self.open_loops.pop()
        span.end = len(self.lines)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        if condition.constant:
            yield
            return
        body, after = self.new_name(), self.new_name()
        self.lines += [f"br {condition}, label {body}, label {after}", f"{body[1:]}:"]
        with self.scope():
            yield
        self.lines += [f"br label {after}", f"{after[1:]}:"]

    @contextmanager
    def scope(self) -> Iterator[None]:
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents


def start_of_run(number: Index, count: int, width: int) -> Index:
    """The last run reaches back into the one before it, so that none passes the end."""
    start, last = number * width, count - width
    if isinstance(start, int):
        return min(start, last)
    return where(start > last, last, start) if count % width else start


class Cell:
    """A value that a loop or a branch can change. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._first, self._name = first, first.code.new_name()
        self._type = type_name(first.dtype, first.lanes)
        first.code.entry.append(f"{self._name} = alloca {self._type}")
        self.set(first)

    def get(self) -> Value:
        first = self._first
        return first.code.effect(f"load {self._type}, ptr {self._name}", first.dtype, first.lanes)

    def set(self, value: Value) -> None:
        value.code.lines.append(f"store {value}, ptr {self._name}")
