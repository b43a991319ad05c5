"""Numbers in the kernel. Arithmetic on them writes LLVM's instructions, or folds constants.

A value has one number in each of its `lanes`, and usually a lane is a row. With 0 lanes it is a
single number, such as a loop's index. Integers wrap around, and floats follow IEEE 754.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

BOOL, FLOAT = np.dtype(bool), np.dtype(np.float32)
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)

# NumPy's function for constants, and LLVM's instruction for floats, signed and unsigned integers.
_INSTRUCTIONS: dict[str, tuple[Any, str, str, str]] = {
    "+": (np.add, "fadd contract", "add", "add"),
    "-": (np.subtract, "fsub contract", "sub", "sub"),
    "*": (np.multiply, "fmul contract", "mul", "mul"),
    "/": (None, "fdiv", "sdiv", "udiv"),
    "%": (None, "frem", "srem", "urem"),
    "&": (np.bitwise_and, "", "and", "and"),
    "|": (np.bitwise_or, "", "or", "or"),
    "^": (np.bitwise_xor, "", "xor", "xor"),
    "<<": (np.left_shift, "", "shl", "shl"),
    ">>": (np.right_shift, "", "ashr", "lshr"),
    "==": (np.equal, "fcmp oeq", "icmp eq", "icmp eq"),
    "!=": (np.not_equal, "fcmp une", "icmp ne", "icmp ne"),
    "<": (np.less, "fcmp olt", "icmp slt", "icmp ult"),
    "<=": (np.less_equal, "fcmp ole", "icmp sle", "icmp ule"),
    ">": (np.greater, "fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": (np.greater_equal, "fcmp oge", "icmp sge", "icmp uge"),
}
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")


def type_name(dtype: np.dtype, lanes: int = 0) -> str:
    name = {"f": "float", "b": "i1"}.get(dtype.kind) or f"i{8 * dtype.itemsize}"
    return f"<{lanes} x {name}>" if lanes else name


def literal(number: np.generic) -> str:
    if number.dtype == FLOAT:  # LLVM wants the bits of the equal double
        return "0x" + struct.pack(">d", float(number.item())).hex()
    return str(number.item()).lower()


def _operator(symbol: str, is_reflected: bool = False) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        other = self.like(other)
        return other.apply(symbol, self) if is_reflected else self.apply(symbol, other)

    return method


class Value:
    """`code` is the `Code` that its instructions are written into."""

    __slots__ = ("code", "constant", "dtype", "lanes", "name")

    def __init__(
        self, code: Any, name: str, dtype: np.dtype, lanes: int, constant: Any = None
    ) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes
        self.constant = constant  # what every lane holds, if that is known

    def __str__(self) -> str:
        return f"{type_name(self.dtype, self.lanes)} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A value isn't known until the kernel runs. Use where or code.when.")

    __add__, __radd__ = _operator("+"), _operator("+", is_reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", is_reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", is_reflected=True)
    __mod__, __lshift__, __rshift__ = _operator("%"), _operator("<<"), _operator(">>")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")
    equals, differs = _operator("=="), _operator("!=")

    def __neg__(self) -> "Value":
        if self.dtype != FLOAT:
            return 0 - self
        if self.constant is not None:
            return self.like(-self.constant)
        return self.code.emit(f"fneg {self}", FLOAT, self.lanes)

    def __invert__(self) -> "Value":
        return self ^ ~self.dtype.type(0)

    def like(self, number: Any) -> "Value":
        if isinstance(number, Value):
            return number
        return self.code.constant(number, self.dtype, self.lanes)

    def apply(self, symbol: str, other: "Value") -> "Value":
        """The caller must avoid dividing integers by 0, and shifting by their width or more."""
        fold, *instructions = _INSTRUCTIONS[symbol]
        dtype = BOOL if symbol in _COMPARISONS else self.dtype
        if self.constant is not None and other.constant is not None:
            if fold:
                return self.code.constant(fold(self.constant, other.constant), dtype, self.lanes)
            if symbol == "%" and dtype != FLOAT:
                return self.like(np.fmod(self.constant, other.constant))
        for known, unknown in (self, other), (other, self):
            # Adding 0.0 would change −0.0, and 0 times NaN isn't 0, so neither is left out.
            if symbol == "*" and known.constant == 1:
                return unknown
            if symbol == "+" and known.constant == 0 and dtype != FLOAT:
                return unknown
        instruction = instructions[{"f": 0, "i": 1}.get(self.dtype.kind, 2)]
        return self.code.emit(f"{instruction} {self}, {other.name}", dtype, self.lanes)

    def to(self, dtype: Any) -> "Value":
        """As `astype`. A float must be in the integer's range."""
        source, dtype = self.dtype, np.dtype(dtype)
        if dtype == source:
            return self
        if dtype == BOOL:
            return self.differs(0)
        if self.constant is not None:
            return self.code.constant(self.constant.astype(dtype), dtype, self.lanes)
        if source == FLOAT:
            instruction = "fptosi" if dtype.kind == "i" else "fptoui"
        elif dtype == FLOAT:
            instruction = "sitofp" if source.kind == "i" else "uitofp"
        elif source == BOOL or source.itemsize < dtype.itemsize:
            instruction = "sext" if source.kind == "i" else "zext"
        else:
            instruction = "trunc" if source.itemsize > dtype.itemsize else "bitcast"
        text = f"{instruction} {self} to {type_name(dtype, self.lanes)}"
        return self.code.emit(text, dtype, self.lanes)

    def bits_as(self, dtype: Any) -> "Value":
        text = f"bitcast {self} to {type_name(np.dtype(dtype), self.lanes)}"
        return self.code.emit(text, np.dtype(dtype), self.lanes)

    def splat(self, lanes: int) -> "Value":
        """A single number in every lane."""
        vector = type_name(self.dtype, 1)
        one = self.code.emit(f"insertelement {vector} poison, {self}, i32 0", self.dtype, 1)
        return shuffle(one, one, [0] * lanes)

    def lane(self, index: Any) -> "Value":
        return self.code.emit(f"extractelement {self}, {self.code.index(index)}", self.dtype, 0)

    def any(self) -> "Value":
        """Whether a flag is set in any lane."""
        return self.code.call(f"llvm.vector.reduce.or.v{self.lanes}i1", [self], BOOL, 0)


def where(condition: Value, if_true: Any, if_false: Any) -> Value:
    if isinstance(if_true, Value):
        if_false = if_true.like(if_false)
    else:
        if_true = if_false.like(if_true)
    if condition.constant is not None:
        return if_true if condition.constant else if_false
    text = f"select {condition}, {if_true}, {if_false}"
    return condition.code.emit(text, if_true.dtype, if_true.lanes)


def clip(x: Value, low: Any, high: Any) -> Value:
    """A NaN stays."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def intrinsic(name: str, *operands: Value) -> Value:
    """One of LLVM's functions of floats, such as "sqrt"."""
    first = operands[0]
    return first.code.call(f"llvm.{name}.v{first.lanes}f32", operands, FLOAT, first.lanes)


def shuffle(first: Value, second: Value, lanes: Any) -> Value:
    """The given lanes of the two, laid end to end."""
    mask = ", ".join(f"i32 {lane}" for lane in lanes)
    text = f"shufflevector {first}, {second}, <{len(lanes)} x i32> <{mask}>"
    return first.code.emit(text, first.dtype, len(lanes))


def joined(vectors: Sequence[Value]) -> Value:
    """A power of 2 of vectors, laid end to end."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    first, second = joined(vectors[:half]), joined(vectors[half:])
    if first.constant is not None and first.name == second.name:
        return first.code.constant(first.constant, first.dtype, 2 * first.lanes)
    return shuffle(first, second, range(2 * first.lanes))


def pieces(vector: Value, lanes: int) -> list[Value]:
    """The reverse of `joined`."""
    if vector.lanes == lanes:
        return [vector]
    return [shuffle(vector, vector, range(i, i + lanes)) for i in range(0, vector.lanes, lanes)]


def folded(vector: Value, lanes: int, combine: Callable[[Value, Value], Value]) -> Value:
    """Its halves combined, until only `lanes` are left."""
    while vector.lanes > lanes:
        vector = combine(*pieces(vector, vector.lanes // 2))
    return vector
