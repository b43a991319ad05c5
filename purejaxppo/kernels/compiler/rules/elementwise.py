"""The primitives that work on each element alone, as functions of `Value`s.

Where LLVM leaves a result undefined, as for a division by 0, these give what XLA gives.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from purejaxppo.kernels.compiler.cpu.values import BOOL, FLOAT, Value, clip, intrinsic, where
from purejaxppo.kernels.compiler.program import DeclinedError
from purejaxppo.kernels.compiler.rules import functions
from purejaxppo.kernels.compiler.rules.functions import from_c_library


def maximum(x: Value, y: Value) -> Value:
    return intrinsic("maximum", x, y) if x.dtype == FLOAT else where(x > y, x, y)


def minimum(x: Value, y: Value) -> Value:
    return intrinsic("minimum", x, y) if x.dtype == FLOAT else where(x < y, x, y)


def _abs(x: Value) -> Value:
    return intrinsic("fabs", x) if x.dtype == FLOAT else where(x < 0, -x, x)


def _sign(x: Value) -> Value:
    """Zeros and NaN stay as they are."""
    positive = where(x > 0, 1, x)
    return positive if x.dtype.kind == "u" else where(x < 0, -1, positive)


def _safe_divisor(x: Value, y: Value) -> Value:
    """1 in place of those on which a processor would trap."""
    traps = y.equals(0)
    if x.dtype.kind == "i":
        traps |= y.equals(-1) & x.equals(np.iinfo(x.dtype).min)
    return y if y.constant not in (None, 0, -1) else where(traps, 1, y)


def _div(x: Value, y: Value) -> Value:
    if x.dtype == FLOAT:
        return x / y
    return where(y.equals(0), ~x.like(0), x / _safe_divisor(x, y))


def _rem(x: Value, y: Value) -> Value:
    if x.dtype == FLOAT:
        return from_c_library("fmodf", x, y)
    return where(y.equals(0), x, x % _safe_divisor(x, y))


def _shift(direction: Any, kind: str, x: Value, y: Value) -> Value:
    """Shifting by the width or more leaves zeros, or copies of the sign."""
    size, last_bit = x.dtype.itemsize, 8 * x.dtype.itemsize - 1
    is_too_far = y.to(f"u{size}") > last_bit
    shifted = direction(x.to(f"{kind}{size}"), where(is_too_far, last_bit, y).to(f"{kind}{size}"))
    return (shifted if kind == "i" else where(is_too_far, 0, shifted)).to(x.dtype)


def _convert(x: Value, *, new_dtype: np.dtype) -> Value:
    """A float beyond an integer's range becomes its nearest bound, and NaN becomes 0."""
    if x.dtype != FLOAT or new_dtype.kind not in "iu":
        return x.to(new_dtype)
    bounds = np.iinfo(new_dtype)
    too_large = np.float32(bounds.max + 1)
    inside = clip(where(x.equals(x), x, 0), bounds.min, np.nextafter(too_large, np.float32(0)))
    return where(x >= too_large, bounds.max, inside.to(new_dtype))


def _bitcast(x: Value, *, new_dtype: np.dtype) -> Value:
    if x.dtype.itemsize != new_dtype.itemsize or BOOL in (x.dtype, new_dtype):
        raise DeclinedError(f"a bitcast from {x.dtype} to {new_dtype} has no rule")
    return x.bits_as(new_dtype)


def _select(which: Value, *cases: Value) -> Value:
    if which.dtype == BOOL:
        return where(which, cases[-1], cases[0])
    result = cases[0]
    for i, case in enumerate(cases[1:]):
        result = where(which > i, case, result)
    return result


def _integer_pow(x: Value, *, y: int) -> Value:
    """By repeated squaring."""
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y < 2:
        return x if y else x.like(1)
    even = _integer_pow(x * x, y=y // 2)
    return x * even if y % 2 else even


def _pow(x: Value, y: Value) -> Value:
    if x.dtype != FLOAT:
        raise DeclinedError(f"pow of {x.dtype} has no rule")
    if y.constant in (0, 1, 2):
        return _integer_pow(x, y=int(y.constant))
    return from_c_library("powf", x, y.to(FLOAT))


def _polygamma(order: Value, x: Value) -> Value:
    if order.constant != 1:
        raise DeclinedError("polygamma has a rule only for the order 1")
    return functions.trigamma(x)


def _round(x: Value, *, rounding_method: Any) -> Value:
    return intrinsic("roundeven" if rounding_method.name == "TO_NEAREST_EVEN" else "round", x)


def _threefry(key_0: Value, key_1: Value, x: Value, y: Value) -> tuple[Value, Value]:
    """Threefry-2x32 with 20 rounds. Salmon et al. 2011, "Parallel random numbers"."""
    keys = key_0, key_1, key_0 ^ key_1 ^ 0x1BD11BDA
    x, y = x + key_0, y + key_1
    for injection in range(1, 6):
        for distance in (13, 15, 26, 6) if injection % 2 else (17, 29, 16, 24):
            x = x + y
            y = x ^ ((y << distance) | (y >> (32 - distance)))
        x, y = x + keys[injection % 3], y + keys[(injection + 1) % 3] + injection
    return x, y


def _unary(function: Callable[..., Value], *fixed: Any) -> Callable[[Value], Value]:
    return lambda x: function(*fixed, x)


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "abs": _abs,
    "acos": functions.acos,
    "add": operator.add,
    "add_any": operator.add,
    "and": operator.and_,
    "asin": functions.asin,
    "atan": lambda x: functions.atan2(x, x.like(1)),
    "atan2": functions.atan2,
    "bitcast_convert_type": _bitcast,
    "convert_element_type": _convert,
    "cos": functions.cos,
    "digamma": functions.digamma,
    "div": _div,
    "eq": lambda x, y: x.equals(y),
    "erf_inv": functions.erf_inv,
    "exp": functions.exp,
    "expm1": functions.expm1,
    "ge": operator.ge,
    "gt": operator.gt,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: _abs(x) < np.inf,
    "le": operator.le,
    "log": functions.log,
    "log1p": functions.log1p,
    "logistic": lambda x: 1 / (1 + functions.exp(-x)),
    "lt": operator.lt,
    "max": maximum,
    "min": minimum,
    "mul": operator.mul,
    "ne": lambda x, y: x.differs(y),
    "neg": operator.neg,
    "not": operator.invert,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "or": operator.or_,
    "polygamma": _polygamma,
    "pow": _pow,
    "rem": _rem,
    "round": _round,
    "rsqrt": lambda x: 1 / intrinsic("sqrt", x),
    "select_n": _select,
    "shift_left": partial(_shift, operator.lshift, "u"),
    "shift_right_arithmetic": partial(_shift, operator.rshift, "i"),
    "shift_right_logical": partial(_shift, operator.rshift, "u"),
    "sign": _sign,
    "sin": functions.sin,
    "square": lambda x: x * x,
    "sub": operator.sub,
    "tanh": functions.tanh,
    "threefry2x32": _threefry,
    "xor": operator.xor,
}
for _name in "ceil", "floor", "sqrt":
    ELEMENTWISE[_name] = _unary(intrinsic, _name)
_RARE = "acosh", "asinh", "atanh", "cbrt", "cosh", "erf", "erfc", "exp2", "lgamma", "sinh", "tan"
for _name in _RARE:
    ELEMENTWISE[_name] = _unary(from_c_library, f"{_name}f")
