"""Numbers in the kernel. Arithmetic on them writes LLVM instructions.

A `Value` is to this compiler what a tracer is to JAX. `x + y` adds nothing now: it appends a line
such as `%v2 = add <8 x i32> %v0, %v1` to the kernel, and returns a `Value` named `%v2`. If both
operands are constants, the result is computed at once, which is called constant folding.

A value is a SIMD vector with one number in each of its `lanes`. Usually each lane belongs to one
row. A value with 0 lanes is a scalar, such as a loop's index. Integers wrap around, and floats
follow IEEE 754.

The *kernel* is the function that we are compiling, and LLVM turns its text (*IR*) into machine
code. A *row* is one environment or sample.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

BOOL = np.dtype(bool)
FLOAT = np.dtype(np.float32)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)


class _BinaryOperator(NamedTuple):
    """The NumPy function that folds two constants, if any, and LLVM's instruction for each type."""

    fold: Callable[[Any, Any], Any] | None
    for_floats: str
    for_signed: str
    for_unsigned: str


# "contract" lets LLVM fuse a multiplication and an addition into one instruction.
_BINARY_OPERATORS = {
    "+": _BinaryOperator(np.add, "fadd contract", "add", "add"),
    "-": _BinaryOperator(np.subtract, "fsub contract", "sub", "sub"),
    "*": _BinaryOperator(np.multiply, "fmul contract", "mul", "mul"),
    "/": _BinaryOperator(None, "fdiv", "sdiv", "udiv"),
    "%": _BinaryOperator(None, "frem", "srem", "urem"),
    "&": _BinaryOperator(np.bitwise_and, "", "and", "and"),
    "|": _BinaryOperator(np.bitwise_or, "", "or", "or"),
    "^": _BinaryOperator(np.bitwise_xor, "", "xor", "xor"),
    "<<": _BinaryOperator(np.left_shift, "", "shl", "shl"),
    ">>": _BinaryOperator(np.right_shift, "", "ashr", "lshr"),
    "==": _BinaryOperator(np.equal, "fcmp oeq", "icmp eq", "icmp eq"),
    "!=": _BinaryOperator(np.not_equal, "fcmp une", "icmp ne", "icmp ne"),
    "<": _BinaryOperator(np.less, "fcmp olt", "icmp slt", "icmp ult"),
    "<=": _BinaryOperator(np.less_equal, "fcmp ole", "icmp sle", "icmp ule"),
    ">": _BinaryOperator(np.greater, "fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": _BinaryOperator(np.greater_equal, "fcmp oge", "icmp sge", "icmp uge"),
}
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")


def type_name(dtype: np.dtype, lanes: int = 0) -> str:
    """LLVM's name for a type, such as `i32` for a scalar or `<8 x float>` for a vector."""
    if dtype.kind == "f":
        name = "float"
    elif dtype.kind == "b":
        name = "i1"
    else:
        name = f"i{8 * dtype.itemsize}"
    return f"<{lanes} x {name}>" if lanes else name


def literal(number: np.generic) -> str:
    """A constant as LLVM writes it. A float is written as the bits of the double that equals it."""
    if number.dtype == FLOAT:
        return "0x" + struct.pack(">d", float(number.item())).hex()
    return str(number.item()).lower()


def _operator(symbol: str, is_reflected: bool = False) -> Any:
    """The method for `value + other` and the like, or for `other + value` if it is reflected."""

    def method(self: "Value", other: Any) -> "Value":
        other = self.promote(other)
        if is_reflected:
            return other.apply(symbol, self)
        return self.apply(symbol, other)

    return method


class Value:
    """A scalar or a vector that the kernel will compute.

    Attributes:
        code: The `Code` that its instructions are written into.
        name: What the IR calls it, such as `%v7`. A constant's name is its literal.
        dtype: The type of each number.
        lanes: The length of the vector, or 0 for a scalar.
        constant: The number that every lane holds, or None if that isn't known yet.
    """

    __slots__ = ("code", "constant", "dtype", "lanes", "name")

    def __init__(
        self, code: Any, name: str, dtype: np.dtype, lanes: int, constant: Any = None
    ) -> None:
        self.code = code
        self.name = name
        self.dtype = dtype
        self.lanes = lanes
        self.constant = constant

    def __str__(self) -> str:
        """Its type and its name, which is how an instruction refers to an operand."""
        return f"{type_name(self.dtype, self.lanes)} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A value isn't known until the kernel runs. Use where or code.when.")

    __add__ = _operator("+")
    __sub__ = _operator("-")
    __mul__ = _operator("*")
    __truediv__ = _operator("/")
    __radd__ = _operator("+", is_reflected=True)
    __rsub__ = _operator("-", is_reflected=True)
    __rmul__ = _operator("*", is_reflected=True)
    __rtruediv__ = _operator("/", is_reflected=True)
    __mod__ = _operator("%")
    __lshift__ = _operator("<<")
    __rshift__ = _operator(">>")
    __and__ = _operator("&")
    __or__ = _operator("|")
    __xor__ = _operator("^")
    __lt__ = _operator("<")
    __le__ = _operator("<=")
    __gt__ = _operator(">")
    __ge__ = _operator(">=")
    # `==` keeps its Python meaning, so that the compiler can compare and hash values.
    equals = _operator("==")
    differs = _operator("!=")

    def __neg__(self) -> "Value":
        if self.dtype != FLOAT:
            return 0 - self
        if self.constant is not None:
            return self.promote(-self.constant)
        return self.code.emit(f"fneg {self}", FLOAT, self.lanes)

    def __invert__(self) -> "Value":
        all_ones = ~self.dtype.type(0)
        return self ^ all_ones

    def promote(self, number: Any) -> "Value":
        """`number` as a constant with this value's type and lanes. A `Value` stays as it is."""
        if isinstance(number, Value):
            return number
        return self.code.constant(number, self.dtype, self.lanes)

    def apply(self, symbol: str, other: "Value") -> "Value":
        """The binary operator `symbol`, such as "+", applied to this value and `other`.

        The caller must not divide an integer by 0, or shift it by its width or more, since LLVM
        leaves those results undefined.
        """
        operator = _BINARY_OPERATORS[symbol]
        dtype = BOOL if symbol in _COMPARISONS else self.dtype
        if self.constant is not None and other.constant is not None:
            if operator.fold is not None:
                number = operator.fold(self.constant, other.constant)
                return self.code.constant(number, dtype, self.lanes)
            if symbol == "%" and dtype != FLOAT:
                return self.promote(np.fmod(self.constant, other.constant))

        # x * 1 is x, and so is x + 0 for integers. For floats, x + 0 would turn −0 into +0.
        # x * 0 isn't simplified, since 0 times NaN is NaN.
        if symbol == "*" or (symbol == "+" and dtype != FLOAT):
            identity = 1 if symbol == "*" else 0
            if self.constant == identity:
                return other
            if other.constant == identity:
                return self

        if self.dtype.kind == "f":
            instruction = operator.for_floats
        elif self.dtype.kind == "i":
            instruction = operator.for_signed
        else:
            instruction = operator.for_unsigned
        return self.code.emit(f"{instruction} {self}, {other.name}", dtype, self.lanes)

    def astype(self, dtype: Any) -> "Value":
        """As in NumPy. A float that is converted to an integer must be within its range."""
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.differs(0)
        if self.constant is not None:
            return self.code.constant(self.constant.astype(dtype), dtype, self.lanes)
        text = f"{_cast_instruction(self.dtype, dtype)} {self} to {type_name(dtype, self.lanes)}"
        return self.code.emit(text, dtype, self.lanes)

    def bitcast(self, dtype: Any) -> "Value":
        """The same bits, read as another type of the same width."""
        dtype = np.dtype(dtype)
        text = f"bitcast {self} to {type_name(dtype, self.lanes)}"
        return self.code.emit(text, dtype, self.lanes)

    def splat(self, lanes: int) -> "Value":
        """A vector that holds this scalar in each of its `lanes`."""
        text = f"insertelement {type_name(self.dtype, 1)} poison, {self}, i32 0"
        one_lane = self.code.emit(text, self.dtype, 1)
        return shuffle(one_lane, one_lane, [0] * lanes)

    def lane(self, index: Any) -> "Value":
        """The scalar in one lane of this vector."""
        return self.code.emit(f"extractelement {self}, {self.code.index(index)}", self.dtype, 0)

    def any(self) -> "Value":
        """A scalar that says whether any lane of this vector of booleans is true."""
        return self.code.call(f"llvm.vector.reduce.or.v{self.lanes}i1", [self], BOOL, 0)


def _cast_instruction(source: np.dtype, target: np.dtype) -> str:
    """The name of LLVM's instruction that converts numbers from `source` to `target`."""
    if source == FLOAT:
        return "fptosi" if target.kind == "i" else "fptoui"
    if target == FLOAT:
        return "sitofp" if source.kind == "i" else "uitofp"
    if source == BOOL or source.itemsize < target.itemsize:
        return "sext" if source.kind == "i" else "zext"
    if source.itemsize > target.itemsize:
        return "trunc"
    return "bitcast"


def where(condition: Value, if_true: Any, if_false: Any) -> Value:
    """As `np.where`, lane by lane. One of the two choices may be a Python number."""
    if isinstance(if_true, Value):
        if_false = if_true.promote(if_false)
    else:
        if_true = if_false.promote(if_true)
    if condition.constant is not None:
        return if_true if condition.constant else if_false
    text = f"select {condition}, {if_true}, {if_false}"
    return condition.code.emit(text, if_true.dtype, if_true.lanes)


def clip(x: Value, low: Any, high: Any) -> Value:
    """As `np.clip`, so a NaN stays a NaN."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def intrinsic(name: str, *operands: Value) -> Value:
    """Call one of LLVM's built-in functions of floats, such as "sqrt"."""
    first = operands[0]
    return first.code.call(f"llvm.{name}.v{first.lanes}f32", operands, FLOAT, first.lanes)


def shuffle(first: Value, second: Value, lanes: Sequence[int]) -> Value:
    """`np.concatenate([first, second])[lanes]`, for two vectors of the same length."""
    mask = ", ".join(f"i32 {lane}" for lane in lanes)
    text = f"shufflevector {first}, {second}, <{len(lanes)} x i32> <{mask}>"
    return first.code.emit(text, first.dtype, len(lanes))


def join_vectors(vectors: Sequence[Value]) -> Value:
    """The vectors laid end to end as one. Their number must be a power of 2."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    first = join_vectors(vectors[:half])
    second = join_vectors(vectors[half:])
    if first.constant is not None and first.name == second.name:
        return first.code.constant(first.constant, first.dtype, 2 * first.lanes)
    return shuffle(first, second, range(2 * first.lanes))


def split_vector(vector: Value, lanes: int) -> list[Value]:
    """The vector cut into pieces of `lanes` each. This undoes `join_vectors`."""
    if vector.lanes == lanes:
        return [vector]
    starts = range(0, vector.lanes, lanes)
    return [shuffle(vector, vector, range(start, start + lanes)) for start in starts]


def reduce_lanes(vector: Value, lanes: int, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the vector's two halves, again and again, until only `lanes` are left."""
    while vector.lanes > lanes:
        first_half, second_half = split_vector(vector, vector.lanes // 2)
        vector = combine(first_half, second_half)
    return vector
