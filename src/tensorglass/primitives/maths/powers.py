"""Powers of f32, without branches or tables, so that they vectorise. f64 is left to the C library.

x**y is 2**(y log2 x), computed in f64 and rounded once. So a power that is an f32 itself, such as 3**5, is exact.
"""

import math
from functools import cache

import numpy as np

from tensorglass.ir import dtypes
from tensorglass.primitives.maths.approximations import (
    capped,
    chebyshev_fit,
    logarithm_parts,
    polynomial,
    power_of_two,
    with_sign_of,
)
from tensorglass.primitives.scalar import Scalar, instruction, multiply_add, select

_GREATEST_EXPONENT = 200
"""2 to this power is infinite as an f32 and its reciprocal is 0, while both are normal in f64."""


@cache
def _log2_fit() -> list[float]:
    """The coefficients of log2(1 + f) / s in s**2, where s = f / (2 + f) and 1 + f is from sqrt(1/2) to sqrt(2)."""
    greatest = (math.sqrt(2) - 1) / (math.sqrt(2) + 1)
    return chebyshev_fit(lambda square: 2 / math.log(2) * math.atanh(square**0.5) / square**0.5, 5, 0, greatest**2)


@cache
def _exp2_fit() -> list[float]:
    """The coefficients of 2**r, for |r| up to 1/2. The first is exactly 1, so that whole exponents have no error."""
    return [1, *chebyshev_fit(lambda rest: math.expm1(rest * math.log(2)) / rest, 7, -0.5, 0.5)]


def _log2(x: Scalar) -> Scalar:
    """log2 |x| as an f64, for an f32. The range reduction is exact in f32, where a vector has twice the lanes."""
    size = abs(x)
    whole, fraction = logarithm_parts(size)
    # The fraction is finite whatever x is, so the whole part can carry the special values.
    whole = select(size.equals(0), -np.inf, select(size < np.inf, whole, size))
    fraction = fraction.to(dtypes.f64)
    ratio = fraction / (fraction + 2)
    return multiply_add(polynomial(ratio * ratio, _log2_fit()), ratio, whole.to(dtypes.f64))


def _exp2(x: Scalar) -> Scalar:
    """2**x as an f32, for an f64."""
    bounded = capped(select(x < -_GREATEST_EXPONENT, -_GREATEST_EXPONENT, x), _GREATEST_EXPONENT)
    # Floats near this number are whole, so adding it rounds, and leaves the integer in the low bits.
    magic = x.like(1.5 * 2.0**52)
    shifted = bounded + magic
    exponent = shifted.view(dtypes.s64) - magic.view(dtypes.s64)
    rest = bounded - (shifted - magic)
    return (polynomial(rest, _exp2_fit()) * power_of_two(exponent, x)).to(dtypes.f32)


def with_special_cases(size: Scalar, x: Scalar, y: Scalar) -> Scalar:
    """x**y as C's `pow` defines it, from `size`, which is exp(y log |x|)."""
    size = select(y.equals(0) | abs(x).equals(1), 1, size)  # where y log |x| may be 0 times infinity, or NaN
    is_whole = y.apply("floor").equals(y)
    is_odd = is_whole & ~(y / 2).apply("floor").equals(y / 2)
    signed = select(is_odd, with_sign_of(size, x), size)
    return select((x < 0) & (x > -np.inf) & ~is_whole, np.nan, signed)


def power(x: Scalar, y: Scalar) -> Scalar:
    """x**y for f32 or f64."""
    if x.dtype is dtypes.f64:
        return instruction("libm.pow", x, y)
    return with_special_cases(_exp2(y.to(dtypes.f64) * _log2(x)), x, y)
