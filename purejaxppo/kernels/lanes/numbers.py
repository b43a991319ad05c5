"""A function of small arrays as C++ without loops: one statement for each number that it computes.

An array is held as the ids of its numbers, so slices, transposes and gathers at fixed places cost
nothing when it runs. Nor does arithmetic with the zeros and ones of a model's constants.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

Ids = np.ndarray
TYPES = {"float32": "float32", "int32": "int32", "bool": "int32"}


class UnsupportedError(Exception):
    """The function does something that has no statement."""


# Each operation's C++, and what computes it ahead where its operands are constants.
_ARITHMETIC: dict[str, tuple[str, Callable[..., Any]]] = {
    "add": ("{} + {}", np.add), "sub": ("{} - {}", np.subtract), "mul": ("{} * {}", np.multiply),
    "neg": ("-{}", np.negative), "abs": ("abs_of({})", np.abs), "sign": ("sign_of({})", np.sign),
    "max": ("max_of({}, {})", np.maximum), "min": ("min_of({}, {})", np.minimum),
}  # fmt: skip
_OF_FLOATS: dict[str, tuple[str, Callable[..., Any]]] = {
    "div": ("{} / {}", np.divide), "sqrt": ("sqrt_of({})", np.sqrt),
    "rsqrt": ("1.f / sqrt_of({})", lambda x: 1 / np.sqrt(x)), "floor": ("floor_of({})", np.floor),
    "exp": ("exp_of({})", np.exp), "log": ("log_of({})", np.log),
    "pow": ("pow_of({}, {})", np.power), "tanh": ("exact_tanh_of({})", np.tanh),
    "sin": ("sine({}, 0)", np.sin), "cos": ("sine({}, 1)", np.cos),
    "atan2": ("atan2_of({}, {})", np.arctan2), "atan": ("atan2_of({}, filled(1))", np.arctan),
    "asin": ("atan2_of({0}, other_leg({0}))", np.arcsin),
    "acos": ("atan2_of(other_leg({0}), {0})", np.arccos),
    "is_finite": ("abs_of({}) < INFINITY", np.isfinite),
}  # fmt: skip
_ORDER: dict[str, tuple[str, Callable[..., Any]]] = {
    "lt": ("{} < {}", np.less), "le": ("{} <= {}", np.less_equal),
    "gt": ("{} > {}", np.greater), "ge": ("{} >= {}", np.greater_equal),
}  # fmt: skip
_OF_ANY: dict[str, tuple[str, Callable[..., Any]]] = {
    "eq": ("{} == {}", np.equal), "ne": ("{} != {}", np.not_equal),
    "and": ("{} & {}", np.bitwise_and), "or": ("{} | {}", np.bitwise_or),
    "xor": ("{} ^ {}", np.bitwise_xor), "not": ("~{}", np.invert),
}  # fmt: skip
_OPERATIONS = {
    "float32": _OF_ANY | _ORDER | _ARITHMETIC | _OF_FLOATS,
    "int32": _OF_ANY | _ORDER | _ARITHMETIC,
    "bool": _OF_ANY,
}
ELEMENTWISE = frozenset(_OPERATIONS["float32"])
_CONVERSIONS = {
    ("bool", "int32"): "-{}",
    ("bool", "float32"): "{} ? filled(1) : Vector{{}}",
    ("int32", "float32"): "__builtin_convertvector({}, float32)",
    ("int32", "bool"): "{} != 0",
    ("float32", "bool"): "{} != 0",
}


class Number(NamedTuple):
    dtype: str
    template: str
    operands: tuple[int, ...] = ()


class Numbers:
    """All that a function computes, each once, in the order in which it came to them."""

    def __init__(self) -> None:
        self.all: list[Number] = []
        self.constants: dict[int, np.generic] = {}
        self._ids: dict[Number, int] = {}

    def define(self, dtype: str, template: str, *operands: int) -> int:
        if dtype not in TYPES:
            raise UnsupportedError(dtype)
        number = Number(dtype, template, operands)
        if number not in self._ids:
            self._ids[number] = len(self.all)
            self.all.append(number)
        return self._ids[number]

    def constant(self, value: Any) -> int:
        dtype = value.dtype.name
        bits = value.view(np.int32) if dtype == "float32" else -1 if value is np.True_ else value
        found = self.define(dtype, f"({TYPES.get(dtype)})(int32{{{{}}}} + int32_t({int(bits)}))")
        self.constants[found] = value
        return found

    def of_array(self, array: Any) -> Ids:
        array = np.asarray(array)
        return np.array([self.constant(x) for x in array.flat], np.int32).reshape(array.shape)

    def are_constant(self, ids: Ids) -> bool:
        return all(i in self.constants for i in ids.ravel().tolist())

    def values(self, ids: Ids, dtype: Any) -> np.ndarray:
        if not self.are_constant(ids):
            raise UnsupportedError("a place that differs between environments")
        return np.array([self.constants[i] for i in ids.ravel().tolist()], dtype).reshape(ids.shape)

    def apply(self, name: str, *operands: int) -> int:
        dtype, known = self.all[operands[0]].dtype, [self.constants.get(i) for i in operands]
        if name not in _OPERATIONS[dtype] or self.all[operands[-1]].dtype != dtype:
            raise UnsupportedError(name)
        template, compute = _OPERATIONS[dtype][name]
        if all(x is not None for x in known):
            with np.errstate(all="ignore"):
                return self.constant(compute(*known))
        if name in ("add", "mul"):
            for own, other, value in zip(operands, operands[::-1], known, strict=True):
                if value == (name == "mul"):
                    return other
                if value == 0:
                    return own
            operands = tuple(sorted(operands))
        if (name, known[-1]) in (("sub", 0), ("div", 1), ("pow", 1)):
            return operands[0]
        is_test = name in (*_ORDER, "eq", "ne", "is_finite")
        return self.define("bool" if is_test else dtype, template, *operands)

    def select(self, which: int, *choices: int) -> int:
        if which in self.constants:
            return choices[int(np.clip(self.constants[which], 0, len(choices) - 1))]
        which, chosen = self.convert("int32", which) if len(choices) > 2 else which, choices[0]
        for place, choice in enumerate(choices[1:], 1):
            template = f"{{}} >= {place}" if self.all[which].dtype == "int32" else "{}"
            if choice != chosen:
                dtype = self.all[choice].dtype
                chosen = self.define(dtype, f"{template} ? {{}} : {{}}", which, choice, chosen)
        return chosen

    def convert(self, dtype: str, operand: int) -> int:
        change = self.all[operand].dtype, dtype
        if change[0] == dtype:
            return operand
        if change not in _CONVERSIONS:
            raise UnsupportedError(f"{change}")
        if operand in self.constants:
            return self.constant(self.constants[operand].astype(dtype))
        return self.define(dtype, _CONVERSIONS[change], operand)

    def statements(self, results: Sequence[Ids]) -> Iterator[str]:
        """Each number comes just before its first use, so that few wait in memory."""
        written: set[int] = set()
        for index, ids in enumerate(results):
            for place, result in enumerate(ids.ravel().tolist()):
                waiting = [result]
                while waiting:
                    dtype, template, operands = self.all[last := waiting[-1]]
                    if lacking := [i for i in operands if i not in written]:
                        waiting.append(min(lacking))
                    elif waiting.pop() not in written:
                        written.add(last)
                        value = template.format(*(f"n{i}" for i in operands))
                        yield f"{TYPES[dtype]} n{last} = {value};"
                yield f"write(out[{index}], {place} * rows + row, n{result});"
