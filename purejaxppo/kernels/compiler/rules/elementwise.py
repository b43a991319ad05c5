"""Rules for the primitives that work on each element alone. Each is a function of `Value`s.

Where LLVM leaves a result undefined, as for an integer divided by 0, a rule gives what XLA gives.
The table `ELEMENTWISE` is at the end of the file.

A *primitive* is one of JAX's basic operations, and its *rule* writes machine code for it. A `Value`
stands for a vector of numbers, one in each *lane*, and arithmetic on it writes instructions for the
compiler LLVM. An `intrinsic` is one of LLVM's built-in functions. XLA is JAX's own compiler.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from purejaxppo.kernels.compiler.cpu.values import BOOL, FLOAT, Value, clip, intrinsic, where
from purejaxppo.kernels.compiler.program import DeclinedError
from purejaxppo.kernels.compiler.rules import transcendental
from purejaxppo.kernels.compiler.rules.transcendental import call_c_library


def maximum(x: Value, y: Value) -> Value:
    """As `np.maximum`, so it is NaN if either operand is."""
    return intrinsic("maximum", x, y) if x.dtype == FLOAT else where(x > y, x, y)


def minimum(x: Value, y: Value) -> Value:
    """As `np.minimum`, so it is NaN if either operand is."""
    return intrinsic("minimum", x, y) if x.dtype == FLOAT else where(x < y, x, y)


def _abs(x: Value) -> Value:
    return intrinsic("fabs", x) if x.dtype == FLOAT else where(x < 0, -x, x)


def _sign(x: Value) -> Value:
    """1 for a positive number and −1 for a negative one. Zeros and NaN stay as they are."""
    result = where(x > 0, 1, x)
    if x.dtype.kind == "u":
        return result
    return where(x < 0, -1, result)


def _safe_divisor(x: Value, y: Value) -> Value:
    """`y`, with 1 wherever the integer division x / y would crash the process.

    That is where y is 0, and where the most negative integer is divided by −1, which overflows.
    """
    would_crash = y.equals(0)
    if x.dtype.kind == "i":
        would_crash |= y.equals(-1) & x.equals(np.iinfo(x.dtype).min)
    is_harmless_constant = y.constant is not None and y.constant not in (0, -1)
    if is_harmless_constant:
        return y
    return where(would_crash, 1, y)


def _div(x: Value, y: Value) -> Value:
    """x / y. As in XLA, an integer divided by 0 has all its bits set."""
    if x.dtype == FLOAT:
        return x / y
    all_ones = ~x.promote(0)
    return where(y.equals(0), all_ones, x / _safe_divisor(x, y))


def _rem(x: Value, y: Value) -> Value:
    """The remainder of x / y. As in XLA, that of an integer divided by 0 is the integer itself."""
    if x.dtype == FLOAT:
        return call_c_library("fmodf", x, y)
    return where(y.equals(0), x, x % _safe_divisor(x, y))


def _shift(shift: Callable[[Value, Value], Value], kind: str, x: Value, y: Value) -> Value:
    """Shift `x` by `y` bits. The "arithmetic" kind fills with the sign bit, and "logical" with 0.

    LLVM leaves a shift by the width or more undefined. In XLA it leaves only the filling.
    """
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    signed = np.dtype(f"i{x.dtype.itemsize}")
    last_bit = 8 * x.dtype.itemsize - 1
    is_too_far = y.astype(unsigned) > last_bit
    dtype = signed if kind == "arithmetic" else unsigned
    shifted = shift(x.astype(dtype), where(is_too_far, last_bit, y).astype(dtype))
    if kind == "logical":
        shifted = where(is_too_far, 0, shifted)
    return shifted.astype(x.dtype)


def _convert(x: Value, *, new_dtype: np.dtype) -> Value:
    """Cast `x`. A float beyond an integer's range becomes the nearest bound, and NaN becomes 0."""
    is_float_to_integer = x.dtype == FLOAT and new_dtype.kind in "iu"
    if not is_float_to_integer:
        return x.astype(new_dtype)
    bounds = np.iinfo(new_dtype)
    # float32 may not be able to hold the largest integer, but it can hold the power of 2 above it.
    too_large = np.float32(bounds.max + 1)
    largest_in_range = np.nextafter(too_large, np.float32(0))
    without_nan = where(x.equals(x), x, 0)
    in_range = clip(without_nan, bounds.min, largest_in_range)
    return where(x >= too_large, bounds.max, in_range.astype(new_dtype))


def _bitcast(x: Value, *, new_dtype: np.dtype) -> Value:
    """The bits of `x`, read as another dtype. It must have the same width, and not be boolean."""
    if x.dtype.itemsize != new_dtype.itemsize or BOOL in (x.dtype, new_dtype):
        raise DeclinedError(f"a bitcast from {x.dtype} to {new_dtype} has no rule")
    return x.bitcast(new_dtype)


def _select(which: Value, *cases: Value) -> Value:
    """`cases[which]` in each lane. `jnp.where` is this primitive with a boolean and two cases."""
    if which.dtype == BOOL:
        return where(which, cases[-1], cases[0])
    result = cases[0]
    for i in range(1, len(cases)):
        result = where(which > i - 1, cases[i], result)
    return result


def _integer_pow(x: Value, *, y: int) -> Value:
    """xʸ for an exponent that is known now, by repeated squaring."""
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y == 0:
        return x.promote(1)
    if y == 1:
        return x
    even_power = _integer_pow(x * x, y=y // 2)
    return even_power if y % 2 == 0 else x * even_power


def _pow(x: Value, y: Value) -> Value:
    """xʸ for any exponent. The C library is slow, so the commonest exponents avoid it."""
    if x.dtype != FLOAT:
        raise DeclinedError(f"pow of {x.dtype} has no rule")
    if y.constant in (0, 1, 2):
        return _integer_pow(x, y=int(y.constant))
    return call_c_library("powf", x, y.astype(FLOAT))


def _polygamma(order: Value, x: Value) -> Value:
    """The derivative of this `order` of the digamma function. Only the order 1 is supported."""
    if order.constant != 1:
        raise DeclinedError("polygamma has a rule only for the order 1")
    return transcendental.trigamma(x)


def _round(x: Value, *, rounding_method: Any) -> Value:
    """Round to a whole number. By the method, 2.5 becomes the even 2, or goes away from 0 to 3."""
    if rounding_method.name == "TO_NEAREST_EVEN":
        return intrinsic("roundeven", x)
    return intrinsic("round", x)


def _threefry(key_0: Value, key_1: Value, x: Value, y: Value) -> tuple[Value, Value]:
    """The hash behind JAX's random numbers: Threefry-2x32, with 5 groups of 4 rounds.

    Salmon et al. 2011, "Parallel random numbers".
    """
    keys = (key_0, key_1, key_0 ^ key_1 ^ 0x1BD11BDA)
    x = x + key_0
    y = y + key_1
    for group in range(1, 6):
        rotations = (13, 15, 26, 6) if group % 2 == 1 else (17, 29, 16, 24)
        for rotation in rotations:
            x = x + y
            rotated = (y << rotation) | (y >> (32 - rotation))
            y = x ^ rotated
        x = x + keys[group % 3]
        y = y + keys[(group + 1) % 3] + group
    return x, y


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    # Arithmetic. `add_any` is the addition that JAX's derivatives use.
    "abs": _abs,
    "add": operator.add,
    "add_any": operator.add,
    "div": _div,
    "integer_pow": _integer_pow,
    "max": maximum,
    "min": minimum,
    "mul": operator.mul,
    "neg": operator.neg,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "pow": _pow,
    "rem": _rem,
    "rsqrt": lambda x: 1 / intrinsic("sqrt", x),
    "sign": _sign,
    "sqrt": partial(intrinsic, "sqrt"),
    "square": lambda x: x * x,
    "sub": operator.sub,
    # Comparison and selection
    "eq": lambda x, y: x.equals(y),
    "ge": operator.ge,
    "gt": operator.gt,
    "is_finite": lambda x: _abs(x) < np.inf,
    "le": operator.le,
    "lt": operator.lt,
    "ne": lambda x, y: x.differs(y),
    "select_n": _select,
    # Rounding and conversion
    "bitcast_convert_type": _bitcast,
    "ceil": partial(intrinsic, "ceil"),
    "convert_element_type": _convert,
    "floor": partial(intrinsic, "floor"),
    "round": _round,
    # Bits
    "and": operator.and_,
    "not": operator.invert,
    "or": operator.or_,
    "shift_left": partial(_shift, operator.lshift, "logical"),
    "shift_right_arithmetic": partial(_shift, operator.rshift, "arithmetic"),
    "shift_right_logical": partial(_shift, operator.rshift, "logical"),
    "threefry2x32": _threefry,
    "xor": operator.xor,
    # Transcendental functions that are computed for all lanes at once
    "acos": transcendental.acos,
    "asin": transcendental.asin,
    "atan": lambda x: transcendental.atan2(x, x.promote(1)),
    "atan2": transcendental.atan2,
    "cos": transcendental.cos,
    "digamma": transcendental.digamma,
    "erf_inv": transcendental.erf_inv,
    "exp": transcendental.exp,
    "expm1": transcendental.expm1,
    "log": transcendental.log,
    "log1p": transcendental.log1p,
    "logistic": lambda x: 1 / (1 + transcendental.exp(-x)),
    "polygamma": _polygamma,
    "sin": transcendental.sin,
    "tanh": transcendental.tanh,
    # Rare functions, for which the C library is called once for each lane
    "acosh": partial(call_c_library, "acoshf"),
    "asinh": partial(call_c_library, "asinhf"),
    "atanh": partial(call_c_library, "atanhf"),
    "cbrt": partial(call_c_library, "cbrtf"),
    "cosh": partial(call_c_library, "coshf"),
    "erf": partial(call_c_library, "erff"),
    "erfc": partial(call_c_library, "erfcf"),
    "exp2": partial(call_c_library, "exp2f"),
    "lgamma": partial(call_c_library, "lgammaf"),
    "sinh": partial(call_c_library, "sinhf"),
    "tan": partial(call_c_library, "tanf"),
}
