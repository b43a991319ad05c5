"""Transcendental functions of float32 vectors, each accurate to a few units in the last place.

A processor has no instruction for these, and the C library takes one number at a time. Most are
computed in two steps. Range reduction uses an identity to bring the argument close to 0. There, a
short polynomial is accurate.

A `Value` stands for a vector with one number in each *lane*, and arithmetic on it writes machine
code. An `intrinsic` is a function that is built into the compiler LLVM.
"""

import math
from collections.abc import Sequence

import numpy as np

from purejaxppo.kernels.compiler.cpu.code import MutableValue
from purejaxppo.kernels.compiler.cpu.values import FLOAT, INT32, Value, clip, intrinsic, where

# A float32 is a sign bit, then 8 bits of exponent, then 23 bits of mantissa.
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
# A float this large has no bits left for a fraction. So adding it rounds a small float to an
# integer, which then stands in the lowest bits of the sum.
_ROUNDER = 1.5 * 2**_MANTISSA_BITS

# Each of these constants is the sum of its parts, which together are more precise than one float32.
_LOG_2_PARTS = (0.693359375, -2.12194440e-4)
_HALF_PI_PARTS = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)
# Beyond this angle, three parts of π/2 aren't precise enough.
_LARGEST_ANGLE = 1e5
# The asymptotic series of digamma and trigamma are accurate for arguments of at least this.
_GAMMA_STEPS = 6

# The coefficients of polynomials, highest power first. These five come from Taylor series.
_EXP_SERIES = [1 / math.factorial(k) for k in reversed(range(8))]
_SIN_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(5))]
_COS_SERIES = [(-1) ** k / math.factorial(2 * k) for k in reversed(range(6))]
_ATAN_SERIES = [(-1) ** k / (2 * k + 1) for k in reversed(range(8))]
_TWICE_ATANH_SERIES = [2 / (2 * k + 1) for k in reversed(range(5))]
# This is the rational approximation of tanh that XLA uses, so that the two agree.
_TANH_NUMERATOR = (
    -2.76076847742355e-16,
    2.00018790482477e-13,
    -8.60467152213735e-11,
    5.12229709037114e-08,
    1.48572235717979e-05,
    6.37261928875436e-04,
    4.89352455891786e-03,
)
_TANH_DENOMINATOR = (
    1.19825839466702e-06,
    1.18534705686654e-04,
    2.268434632439e-3,
    4.89352518554e-3,
)
_TANH_REACHES_1 = 7.99881172180175781
# Giles 2010, "Approximating the erfinv function".
_ERF_INV_CENTRE = (
    2.81022636e-08,
    3.43273939e-07,
    -3.5233877e-06,
    -4.39150654e-06,
    0.00021858087,
    -0.00125372503,
    -0.00417768164,
    0.246640727,
    1.50140941,
)
_ERF_INV_TAILS = (
    -0.000200214257,
    0.000100950558,
    0.00134934322,
    -0.00367342844,
    0.00573950773,
    -0.0076224613,
    0.00943887047,
    1.00167406,
    2.83297682,
)


def fma(x: Value, y: Value | float, z: Value | float) -> Value:
    """The fused multiply-add x·y + z, which rounds only once."""
    return intrinsic("fma", x, x.promote(y), x.promote(z))


def exp(x: Value) -> Value:
    """eˣ = 2ⁿ·eʳ, where the integer n makes r = x − n·log 2 small enough for Taylor's series."""
    x = clip(x, -104.0, 89.0)  # Beyond these bounds, the result is 0 or infinite in float32.
    n_as_float, n = _round_product(x, 1 / math.log(2))
    r = x
    for part in _LOG_2_PARTS:
        r = fma(n_as_float, -part, r)
    exp_r = _polynomial(r, _EXP_SERIES)
    # 2ⁿ itself may be out of float32's range, so it is applied as two factors.
    half_n = n >> 1
    return exp_r * _power_of_2(half_n) * _power_of_2(n - half_n)


def expm1(x: Value) -> Value:
    """eˣ − 1. Near 0 that subtraction would lose digits, so there it is tanh(x/2)·(eˣ + 1)."""
    exp_x = exp(x)
    is_near_zero = intrinsic("fabs", x) < 0.5
    return where(is_near_zero, tanh(x * 0.5) * (exp_x + 1), exp_x - 1)


def log(x: Value) -> Value:
    """log x = n·log 2 + log m, where x = 2ⁿ·m and m is between √½ and √2.

    Then log m = 2·atanh t, where t = (m − 1) / (m + 1) is small enough for Taylor's series.
    """
    bits = x.bitcast(INT32)
    n = (bits - np.float32(math.sqrt(0.5)).view(INT32)) >> _MANTISSA_BITS
    m = (bits - (n << _MANTISSA_BITS)).bitcast(FLOAT)
    t = (m - 1) / (m + 1)
    n_as_float = n.astype(FLOAT)
    log_m = t * _polynomial(t * t, _TWICE_ATANH_SERIES)
    result = fma(n_as_float, math.log(2), log_m)

    result = where(x.equals(math.inf), x, result)
    is_positive = x > 0
    if_not_positive = where(x.equals(0), x.promote(-math.inf), math.nan)
    return where(is_positive, result, if_not_positive)


def log1p(x: Value) -> Value:
    """log(1 + x). The quotient corrects for the rounding of 1 + x (Goldberg 1991)."""
    rounded = x + 1
    equals_x = rounded.equals(1) | x.equals(math.inf)
    return where(equals_x, x, log(rounded) * (x / (rounded - 1)))


def tanh(x: Value) -> Value:
    """A quotient of two polynomials, up to the point where tanh rounds to ±1."""
    x = clip(x, -_TANH_REACHES_1, _TANH_REACHES_1)
    return x * _polynomial(x * x, _TANH_NUMERATOR) / _polynomial(x * x, _TANH_DENOMINATOR)


def sin(x: Value) -> Value:
    """The sine. A zero is returned as it is, so that it keeps its sign."""
    return where(x.equals(0), x, _shifted_sine(x, quarter_turns=0, c_function="sinf"))


def cos(x: Value) -> Value:
    """cos x = sin(x + π/2)."""
    return _shifted_sine(x, quarter_turns=1, c_function="cosf")


def atan2(y: Value, x: Value) -> Value:
    """The angle of the point (x, y).

    Reflections and a rotation bring the angle within ±π/8, where the series of atan converges
    quickly. They are then undone in the reverse order.
    """
    abs_x = intrinsic("fabs", x)
    abs_y = intrinsic("fabs", y)
    is_steep = abs_y > abs_x
    smaller = where(is_steep, abs_x, abs_y)
    larger = where(is_steep, abs_y, abs_x)
    # A division would make 0/0 and inf/inf NaN. Those slopes must be 0 and 1.
    slope = where(smaller.equals(larger), (larger > 0).astype(FLOAT), smaller / larger)
    is_rotated = slope > math.tan(math.pi / 8)
    t = where(is_rotated, (slope - 1) / (slope + 1), slope)  # This rotates by −π/4.

    angle = t * _polynomial(t * t, _ATAN_SERIES)
    angle = where(is_rotated, angle + math.pi / 4, angle)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    x_has_minus_sign = x.bitcast(INT32) < 0  # Unlike `x < 0`, this is true for −0.
    angle = where(x_has_minus_sign, math.pi - angle, angle)
    return intrinsic("copysign", angle, y)


def asin(x: Value) -> Value:
    """The angle of the point (√(1 − x²), x)."""
    return atan2(x, intrinsic("sqrt", (1 - x) * (1 + x)))


def acos(x: Value) -> Value:
    """The angle of the point (x, √(1 − x²))."""
    return atan2(intrinsic("sqrt", (1 - x) * (1 + x)), x)


def erf_inv(x: Value) -> Value:
    """The inverse of the error function, with which JAX turns uniform numbers into normal ones."""
    w = -log1p(-(x * x))
    centre = _polynomial(w - 2.5, _ERF_INV_CENTRE)
    tails = _polynomial(intrinsic("sqrt", w) - 3, _ERF_INV_TAILS)
    is_infinite = intrinsic("fabs", x).equals(1)
    factor = where(w < 5, centre, tails)
    return x * where(is_infinite, math.inf, factor)


def digamma(x: Value) -> Value:
    """ψ(x), the derivative of log Γ(x). A beta distribution's entropy needs it.

    The recurrence ψ(y) = ψ(y + 1) − 1/y raises the argument until the asymptotic series holds.
    A negative x is reflected: ψ(x) = ψ(1 − x) − π·cot(πx).
    """
    y = where(x < 0, 1 - x, intrinsic("fabs", x))
    total = x.promote(0)
    for _ in range(_GAMMA_STEPS):
        next_y = y + 1
        total -= 1 / y
        y = next_y
    total += log(y) - 0.5 / y + _polynomial(1 / (y * y), [-1 / 252, 1 / 120, -1 / 12, 0])

    angle = (x - intrinsic("roundeven", x)) * math.pi
    total = where(x < 0, total - math.pi * cos(angle) / sin(angle), total)
    is_negative_integer = (x < 0) & angle.equals(0)
    return where(is_negative_integer, math.nan, total)


def trigamma(x: Value) -> Value:
    """ψ'(x). Each step is the derivative of the same step in `digamma`."""
    y = where(x < 0, 1 - x, x)
    total = x.promote(0)
    for _ in range(_GAMMA_STEPS):
        next_y = y + 1
        total += 1 / (y * y)
        y = next_y
    total += _polynomial(1 / y, [1 / 42, 0, -1 / 30, 0, 1 / 6, 1 / 2, 1, 0])

    sine = sin((x - intrinsic("roundeven", x)) * math.pi)
    return where(x < 0, math.pi**2 / (sine * sine) - total, total)


def call_c_library(name: str, *operands: Value) -> Value:
    """Call a function of the C library, such as "powf", once for each lane.

    This is slow, so it is only for rare functions and rare arguments.
    """
    code = operands[0].code
    lanes = operands[0].lanes

    def write_calls() -> Value:
        result = MutableValue(operands[0])
        for lane in code.loop(lanes):
            scalars = [operand.lane(lane) for operand in operands]
            number = code.call(name, scalars, FLOAT, 0)
            text = f"insertelement {result.get()}, {number}, {code.index(lane)}"
            result.set(code.emit(text, FLOAT, lanes))
        return result.get()

    operand_names = [operand.name for operand in operands]
    return code.once((name, *operand_names), write_calls)


def _shifted_sine(x: Value, quarter_turns: int, c_function: str) -> Value:
    """sin(x + quarter_turns·π/2). For a very large x, `c_function` computes it.

    With x = n·π/2 + r and r within ±π/4, it is sin r, cos r, −sin r or −cos r, by the quadrant.
    """

    def write_sine() -> Value:
        n_as_float, n = _round_product(x, 2 / math.pi)
        r = x
        for part in _HALF_PI_PARTS:
            r = fma(n_as_float, -part, r)
        quadrant = n + quarter_turns
        is_even_quadrant = (quadrant & 1).equals(0)
        sin_r = r * _polynomial(r * r, _SIN_SERIES)
        cos_r = _polynomial(r * r, _COS_SERIES)
        y = where(is_even_quadrant, sin_r, cos_r)
        is_first_half_turn = (quadrant & 2).equals(0)
        y = where(is_first_half_turn, y, -y)

        result = MutableValue(y)
        is_large = intrinsic("fabs", x) > _LARGEST_ANGLE
        with x.code.when(is_large.any()):
            result.set(where(is_large, call_c_library(c_function, x), y))
        return result.get()

    return x.code.once(("sine", quarter_turns, x.name), write_sine)


def _round_product(x: Value, factor: float) -> tuple[Value, Value]:
    """round(x·factor), both as a float and as an integer."""
    shifted = fma(x, factor, _ROUNDER)
    as_float = shifted - _ROUNDER
    as_integer = shifted.bitcast(INT32) - np.float32(_ROUNDER).view(INT32)
    return as_float, as_integer


def _power_of_2(n: Value) -> Value:
    """2ⁿ, made by writing the integer n into the exponent of a float."""
    return ((n + _EXPONENT_BIAS) << _MANTISSA_BITS).bitcast(FLOAT)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's method. The highest power's coefficient comes first."""
    total = x.promote(coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total
