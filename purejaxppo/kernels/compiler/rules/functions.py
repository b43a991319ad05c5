"""Transcendental functions on vectors of float32, each within a few units in the last place."""

import math

import numpy as np

from purejaxppo.kernels.compiler.cpu.code import Cell
from purejaxppo.kernels.compiler.cpu.values import FLOAT, INT32, Value, clip, intrinsic, where

# Adding this rounds a float to a whole number, which then stands in its lowest bits.
_ROUNDER = 1.5 * 2**23
_LOG_2 = 0.693359375, -2.12194440e-4  # in two parts, of which the first multiplies exactly
_HALF_PI = 1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15
_GAMMA_STEPS = 6
_LARGEST_ANGLE = 1e5  # beyond it, three parts of π/2 are too few

# Coefficients, highest power first. tanh's are the rational fit that XLA uses, so the two agree.
_TANH_NUMERATOR = (
    -2.76076847742355e-16,
    2.00018790482477e-13,
    -8.60467152213735e-11,
    5.12229709037114e-08,
    1.48572235717979e-05,
    6.37261928875436e-04,
    4.89352455891786e-03,
)
_TANH_DENOMINATOR = 1.19825839466702e-06, 1.18534705686654e-04, 2.268434632439e-3, 4.89352518554e-3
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
    """x·y + z, rounded once."""
    return intrinsic("fma", x, x.like(y), x.like(z))


def exp(x: Value) -> Value:
    """eˣ = 2ⁿ·eʳ, with r = x − n·log 2 small enough for Taylor's series."""
    x = clip(x, -104.0, 89.0)
    n, whole = _nearest_whole(x, 1 / math.log(2))
    r = fma(n, -_LOG_2[1], fma(n, -_LOG_2[0], x))
    series = _polynomial(r, [1 / math.factorial(k) for k in range(7, -1, -1)])
    # 2ⁿ may not be a float itself, but each of its square roots is.
    half = whole >> 1
    return series * _power_of_2(half) * _power_of_2(whole - half)


def expm1(x: Value) -> Value:
    power = exp(x)
    return where(intrinsic("fabs", x) < 0.5, tanh(x * 0.5) * (power + 1), power - 1)


def log(x: Value) -> Value:
    """With x = 2ⁿ·m and m near 1, log m = 2·atanh((m − 1) / (m + 1))."""
    bits = x.bits_as(INT32)
    n = (bits - np.float32(math.sqrt(0.5)).view(INT32)) >> 23
    m = (bits - (n << 23)).bits_as(FLOAT)
    t = (m - 1) / (m + 1)
    result = fma(n.to(FLOAT), math.log(2), t * _polynomial(t * t, [2 / 9, 2 / 7, 2 / 5, 2 / 3, 2]))
    result = where(x.equals(math.inf), x, result)
    return where(x > 0, result, where(x.equals(0), x.like(-math.inf), math.nan))


def log1p(x: Value) -> Value:
    """The quotient makes up for the rounding of 1 + x (Goldberg 1991)."""
    rounded = x + 1
    return where(rounded.equals(1) | x.equals(math.inf), x, log(rounded) * (x / (rounded - 1)))


def tanh(x: Value) -> Value:
    x = clip(x, -_TANH_REACHES_1, _TANH_REACHES_1)
    return x * _polynomial(x * x, _TANH_NUMERATOR) / _polynomial(x * x, _TANH_DENOMINATOR)


def sin(x: Value) -> Value:
    return where(x.equals(0), x, _sine(x, 0, "sinf"))


def cos(x: Value) -> Value:
    return _sine(x, 1, "cosf")


def atan2(y: Value, x: Value) -> Value:
    """Reflections bring the angle within ±π/8, where the series of atan converges quickly."""
    across, up = intrinsic("fabs", x), intrinsic("fabs", y)
    is_steep = up > across
    short, long = where(is_steep, across, up), where(is_steep, up, across)
    slope = where(short.equals(long), (long > 0).to(FLOAT), short / long)  # 0/0 and inf/inf too
    is_past_eighth = slope > math.tan(math.pi / 8)
    t = where(is_past_eighth, (slope - 1) / (slope + 1), slope)
    angle = t * _polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(7, -1, -1)])
    angle = where(is_past_eighth, angle + math.pi / 4, angle)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where(x.bits_as(INT32) < 0, math.pi - angle, angle)
    return intrinsic("copysign", angle, y)


def asin(x: Value) -> Value:
    return atan2(x, intrinsic("sqrt", (1 - x) * (1 + x)))


def acos(x: Value) -> Value:
    return atan2(intrinsic("sqrt", (1 - x) * (1 + x)), x)


def erf_inv(x: Value) -> Value:
    w = -log1p(-(x * x))
    centre = _polynomial(w - 2.5, _ERF_INV_CENTRE)
    tails = _polynomial(intrinsic("sqrt", w) - 3, _ERF_INV_TAILS)
    return x * where(intrinsic("fabs", x).equals(1), math.inf, where(w < 5, centre, tails))


def digamma(x: Value) -> Value:
    """ψ(x) = ψ(x + 1) − 1/x leads to where its series holds, and ψ(1 − x) − π·cot πx below 0."""
    y, total = where(x < 0, 1 - x, intrinsic("fabs", x)), x.like(0)
    for _ in range(_GAMMA_STEPS):
        y, total = y + 1, total - 1 / y
    total += log(y) - 0.5 / y + _polynomial(1 / (y * y), [-1 / 252, 1 / 120, -1 / 12, 0])
    angle = (x - intrinsic("roundeven", x)) * math.pi
    total = where(x < 0, total - math.pi * cos(angle) / sin(angle), total)
    return where((x < 0) & angle.equals(0), math.nan, total)


def trigamma(x: Value) -> Value:
    """The derivative of each step of `digamma`."""
    y, total = where(x < 0, 1 - x, x), x.like(0)
    for _ in range(_GAMMA_STEPS):
        y, total = y + 1, total + 1 / (y * y)
    total += _polynomial(1 / y, [1 / 42, 0, -1 / 30, 0, 1 / 6, 1 / 2, 1, 0])
    sine = sin((x - intrinsic("roundeven", x)) * math.pi)
    return where(x < 0, math.pi**2 / (sine * sine) - total, total)


def from_c_library(name: str, *operands: Value) -> Value:
    """One call for each lane. It is slow, so it is for rare functions and rare arguments."""
    code, lanes = operands[0].code, operands[0].lanes

    def call() -> Value:
        result = Cell(operands[0])
        for lane in code.loop(lanes):
            number = code.call(name, [x.lane(lane) for x in operands], FLOAT, 0)
            text = f"insertelement {result.get()}, {number}, {code.index(lane)}"
            result.set(code.emit(text, FLOAT, lanes))
        return result.get()

    return code.once((name, *(x.name for x in operands)), call)


def _sine(x: Value, quarter_turns: int, in_c_library: str) -> Value:
    """sin(x + quarter_turns·π/2), from the sine or the cosine of what is left of x within ±π/4."""

    def compute() -> Value:
        (n, whole), r = _nearest_whole(x, 2 / math.pi), x
        for part in _HALF_PI:
            r = fma(n, -part, r)
        odd = [(-1) ** k / math.factorial(2 * k + 1) for k in range(4, -1, -1)]
        even = [(-1) ** k / math.factorial(2 * k) for k in range(5, -1, -1)]
        quadrant = whole + quarter_turns
        y = where((quadrant & 1).equals(0), r * _polynomial(r * r, odd), _polynomial(r * r, even))
        y = where((quadrant & 2).equals(0), y, -y)
        result, is_large = Cell(y), intrinsic("fabs", x) > _LARGEST_ANGLE
        with x.code.when(is_large.any()):
            result.set(where(is_large, from_c_library(in_c_library, x), y))
        return result.get()

    return x.code.once(("sine", quarter_turns, x.name), compute)


def _nearest_whole(x: Value, factor: float) -> tuple[Value, Value]:
    """round(x·factor) as a float and as an integer."""
    shifted = fma(x, factor, _ROUNDER)
    return shifted - _ROUNDER, shifted.bits_as(INT32) - np.float32(_ROUNDER).view(INT32)


def _power_of_2(n: Value) -> Value:
    return ((n + 127) << 23).bits_as(FLOAT)


def _polynomial(x: Value, coefficients: tuple[float, ...] | list[float]) -> Value:
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total
