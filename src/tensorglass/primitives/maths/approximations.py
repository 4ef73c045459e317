"""Exponentials and logarithms for f32 and f64, without branches or tables, so that they vectorise.

`docs/numerics.md` gives their error bounds, and the tests hold them to those.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from tensorglass.ir import dtypes
from tensorglass.primitives.scalar import Scalar, instruction, multiply_add, select

# ln 2 in two parts. The first is short, so its product with any exponent is exact.
LN2_HIGH = 22713 / 32768
LN2_LOW = 1.4286068203094173e-06


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """The coefficients go from the constant upwards."""
    value = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = multiply_add(value, x, coefficient)
    return value


def _at_most(x: Scalar, limit: float) -> Scalar:
    return select(x > limit, limit, x)  # NaN passes through


def with_sign_of(magnitude: Scalar, x: Scalar) -> Scalar:
    return instruction("llvm.copysign", magnitude, x)


def _power_of_two(exponent: Scalar, model: Scalar) -> Scalar:
    info = np.finfo(model.dtype.numpy)
    return (exponent + (info.maxexp - 1) << info.nmant).view(model.dtype)


def scaled(x: Scalar, exponent: Scalar) -> Scalar:
    """By a power of 2. Two steps reach both the subnormals and infinity."""
    return x * _power_of_two(exponent >> 1, x) * _power_of_two(exponent - (exponent >> 1), x)


def _split_exponential(x: Scalar) -> tuple[Scalar, Scalar]:
    """An integer n and a small q such that exp(x) = 2**n * (1 + q)."""
    integer = dtypes.signed(x.dtype.bits)
    # Floats near this number are whole, so adding it rounds, and leaves the integer in the low bits.
    magic = x.like(1.5 * 2.0 ** np.finfo(x.dtype.numpy).nmant)
    shifted = multiply_add(x, 1 / math.log(2), magic)
    whole = shifted - magic
    rest = multiply_add(whole, -LN2_LOW, multiply_add(whole, -LN2_HIGH, x))
    degree = 7 if x.dtype is dtypes.f32 else 13
    series = polynomial(rest, [1 / math.factorial(power) for power in range(2, degree + 1)])
    return shifted.view(integer) - magic.view(integer), multiply_add(series, rest * rest, rest)


def _overflow_threshold(x: Scalar) -> float:
    """A little above the logarithm of the greatest float."""
    return (np.finfo(x.dtype.numpy).maxexp + 0.25) * math.log(2)


def exp(x: Scalar) -> Scalar:
    info = np.finfo(x.dtype.numpy)
    # Masked softmax is full of these, and computing with subnormals on the way to 0 would be slow.
    vanishes = x < (info.minexp - info.nmant - 1) * math.log(2)
    exponent, fraction = _split_exponential(select(vanishes, 0, _at_most(x, _overflow_threshold(x))))
    # Scaling in two steps reaches both the subnormals and infinity.
    first = _power_of_two(exponent >> 1, x)
    second = _power_of_two(exponent - (exponent >> 1), x)
    return select(vanishes, 0, multiply_add(fraction, first, first) * second)


def expm1(x: Scalar) -> Scalar:
    bounded = _at_most(select(x < -40, -40, x), _overflow_threshold(x))
    exponent, fraction = _split_exponential(bounded)
    # Half the scale, since the whole may overflow where the result does not.
    half = _power_of_two(exponent - 1, x)
    return select(abs(x) < 1e-20, x, multiply_add(fraction, half, half - 0.5) * 2)


def tanh(x: Scalar) -> Scalar:
    exponent, fraction = _split_exponential(_at_most(abs(x), 20) * 2)
    scale = _power_of_two(exponent, x)
    grown = multiply_add(fraction, scale, scale - 1)
    return with_sign_of(grown / (grown + 2), x)


def logistic(x: Scalar) -> Scalar:
    small = exp(-abs(x))
    return select(x < 0, small, 1) / (small + 1)


def logarithm_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """x = 2**whole * (1 + fraction), with 1 + fraction within a factor of the root of 2 from 1."""
    info, integer = np.finfo(x.dtype.numpy), dtypes.signed(x.dtype.bits)
    is_subnormal = x < float(info.smallest_normal)
    bits = select(is_subnormal, x * 2.0**info.nmant, x).view(integer)
    exponent = bits - x.like(math.sqrt(0.5)).view(integer) >> info.nmant
    fraction = (bits - (exponent << info.nmant)).view(x.dtype) - 1
    return select(is_subnormal, exponent - info.nmant, exponent).to(dtypes.s32).to(x.dtype), fraction


def log(x: Scalar) -> Scalar:
    whole, fraction = logarithm_parts(x)
    # log(1 + f) = 2 atanh(s) = f - s * (f - 2/3 s**2 - 2/5 s**4 - ...), where s = f / (2 + f).
    ratio = fraction / (fraction + 2)
    square = ratio * ratio
    series = polynomial(square, [2 / (2 * k + 3) for k in range(4 if x.dtype is dtypes.f32 else 10)])
    small = multiply_add(ratio, multiply_add(series, square, -fraction), whole * LN2_LOW)
    value = multiply_add(whole, LN2_HIGH, small + fraction)
    special = select(x.equals(0), -np.inf, select(x < 0, np.nan, x))
    return select((x > 0) & (x < np.inf), value, special)


def log1p(x: Scalar) -> Scalar:
    rounded = x + 1
    # What the addition lost, times the slope of the logarithm.
    correction = select((rounded > 0) & (rounded < np.inf), (x - (rounded - 1)) / rounded, 0)
    return select(rounded.equals(1), x, log(rounded) + correction)


@cache
def _erf_fits() -> tuple[list[float], list[float]]:
    """erf(x) / x - 1 as a polynomial in x**2 up to 1, and log(erfc(x)) as one in x - 1 up to 4."""

    def fit(function: object, degree: int, end: float) -> list[float]:
        series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (0, end))  # type: ignore[arg-type]
        return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef]

    near = fit(lambda square: math.erf(square**0.5) / square**0.5 - 1, 6, 1)
    return near, fit(lambda offset: math.log(math.erfc(offset + 1)), 8, 3)


def erf(x: Scalar) -> Scalar:
    if x.dtype is dtypes.f64:
        return instruction("libm.erf", x)
    near, far = _erf_fits()
    inner = multiply_add(polynomial(x * x, near), x, x)
    outer = 1 - exp(polynomial(_at_most(abs(x), 4) - 1, far))
    return select(abs(x) < 1, inner, with_sign_of(outer, x))
