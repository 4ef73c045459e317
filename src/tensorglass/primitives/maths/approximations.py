"""Exponentials, logarithms and erf for f32 and f64, without branches or tables, so that they vectorise.

Each reduces its argument to a small range, evaluates a polynomial there, and undoes the reduction. The polynomials
are truncated Taylor series, but for erf's, which are Chebyshev interpolants. `tests/primitives/test_accuracy.py`
measures each function's error in ulps, against the bound that `docs/numerics.md` gives.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from tensorglass.ir import dtypes
from tensorglass.primitives.scalar import Scalar, instruction, multiply_add, select

# ln 2 in two parts, for Cody-Waite reduction. The first is short, so its product with any exponent is exact.
LN2_HIGH = 22713 / 32768
LN2_LOW = 1.4286068203094173e-06


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """A polynomial in `x` by Horner's rule. The coefficients go from the constant term upwards."""
    value = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = multiply_add(value, x, coefficient)
    return value


def chebyshev_fit(function: Callable[[float], float], degree: int, start: float, end: float) -> list[float]:
    """The coefficients of a `polynomial` for a function on an interval, by Chebyshev interpolation.

    That is close to minimax. The function is never evaluated at the ends, nor for an odd degree in the middle.
    """
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (start, end))
    return [float(coefficient) for coefficient in series.convert(kind=np.polynomial.Polynomial).coef]


def capped(x: Scalar, limit: float) -> Scalar:
    """The smaller of `x` and `limit`. NaN passes through."""
    return select(x > limit, limit, x)


def with_sign_of(magnitude: Scalar, x: Scalar) -> Scalar:
    """C's `copysign(magnitude, x)`."""
    return instruction("llvm.copysign", magnitude, x)


def power_of_two(exponent: Scalar, model: Scalar) -> Scalar:
    """2**exponent in the dtype of `model`, built from its bits. It must be a normal number."""
    info = np.finfo(model.dtype.numpy)
    bias = info.maxexp - 1
    return ((exponent + bias) << info.nmant).view(model.dtype)


def scaled(x: Scalar, exponent: Scalar) -> Scalar:
    """x * 2**exponent, as C's `ldexp`. Scaling in two steps reaches both the subnormals and infinity."""
    return x * power_of_two(exponent >> 1, x) * power_of_two(exponent - (exponent >> 1), x)


def _reduce_by_ln2(x: Scalar) -> tuple[Scalar, Scalar]:
    """Cody-Waite range reduction: an integer n and a float r, with x = n ln 2 + r and |r| <= ln 2 / 2."""
    integer = dtypes.signed(x.dtype.bits)
    # Floats near this number are whole, so adding it rounds, and leaves the integer in the low bits.
    magic = x.like(1.5 * 2.0 ** np.finfo(x.dtype.numpy).nmant)
    shifted = multiply_add(x, 1 / math.log(2), magic)
    exponent = shifted.view(integer) - magic.view(integer)
    whole = shifted - magic
    return exponent, multiply_add(whole, -LN2_LOW, multiply_add(whole, -LN2_HIGH, x))


def _split_exponential(x: Scalar) -> tuple[Scalar, Scalar]:
    """An integer n and a small q such that exp(x) = 2**n * (1 + q), where q is the Taylor series of exp(r) - 1.

    Leaving the 1 out lets `expm1` and `tanh` keep their accuracy near 0.
    """
    exponent, rest = _reduce_by_ln2(x)
    degree = 7 if x.dtype is dtypes.f32 else 13
    series = polynomial(rest, [1 / math.factorial(power) for power in range(2, degree + 1)])
    return exponent, multiply_add(series, rest * rest, rest)


def _overflow_threshold(x: Scalar) -> float:
    """A little above the logarithm of the greatest float."""
    return (np.finfo(x.dtype.numpy).maxexp + 0.25) * math.log(2)


def exp(x: Scalar) -> Scalar:
    """e**x, as 2**n * (1 + q). Results that are subnormal are computed, not flushed to zero."""
    info = np.finfo(x.dtype.numpy)
    # Masked softmax is full of these, and computing with subnormals on the way to 0 would be slow.
    vanishes = x < (info.minexp - info.nmant - 1) * math.log(2)
    exponent, fraction = _split_exponential(select(vanishes, 0, capped(x, _overflow_threshold(x))))
    # Scaling in two steps reaches both the subnormals and infinity.
    first = power_of_two(exponent >> 1, x)
    second = power_of_two(exponent - (exponent >> 1), x)
    return select(vanishes, 0, multiply_add(fraction, first, first) * second)


def softmax_weight(x: Scalar) -> Scalar:
    """e**x for x <= 0, in half the instructions of `exp`. A NaN gives 0, as does a result well below the normal ones.

    Its relative error grows with -x, so it is as accurate only beside the weight of 1 that each row of a softmax has.
    """
    info = np.finfo(x.dtype.numpy)
    bias = info.maxexp - 1
    lowest = -bias * math.log(2)
    raised = select(x > lowest, x, lowest)
    # Adding this rounds x / ln 2 to a whole n, and leaves n + bias in the low bits. Those are 0 for the lowest x.
    magic = x.like(1.5 * 2.0**info.nmant + bias)
    shifted = multiply_add(raised, 1 / math.log(2), magic)
    fraction = multiply_add(raised, 1 / math.log(2), magic - shifted)
    scale = (shifted.view(dtypes.signed(x.dtype.bits)) << info.nmant).view(x.dtype)
    return polynomial(fraction, _exp2_fit(5 if x.dtype is dtypes.f32 else 11)) * scale


@cache
def _exp2_fit(degree: int) -> list[float]:
    return chebyshev_fit(lambda fraction: 2**fraction, degree, -0.5, 0.5)


def _exp_in_range(x: Scalar) -> Scalar:
    """e**x, if that is a normal number."""
    exponent, rest = _reduce_by_ln2(x)
    near_one = polynomial(rest, [1, *_expm1_over_x_fit(5 if x.dtype is dtypes.f32 else 11)])
    bits = near_one.view(exponent.dtype) + (exponent << np.finfo(x.dtype.numpy).nmant)
    return bits.view(x.dtype)


@cache
def _expm1_over_x_fit(degree: int) -> list[float]:
    reach = math.log(2) / 2
    return chebyshev_fit(lambda r: math.expm1(r) / r, degree, -reach, reach)


def expm1(x: Scalar) -> Scalar:
    """exp(x) - 1, as 2**n * q + (2**n - 1), in which nothing cancels near 0."""
    bounded = capped(select(x < -40, -40, x), _overflow_threshold(x))
    exponent, fraction = _split_exponential(bounded)
    # Half the scale, since the whole may overflow where the result does not.
    half = power_of_two(exponent - 1, x)
    return select(abs(x) < 1e-20, x, multiply_add(fraction, half, half - 0.5) * 2)


def tanh(x: Scalar) -> Scalar:
    """tanh(x), as t / (t + 2) with t = expm1(2|x|). Beyond 20 it rounds to 1."""
    exponent, fraction = _split_exponential(capped(abs(x), 20) * 2)
    scale = power_of_two(exponent, x)
    grown = multiply_add(fraction, scale, scale - 1)
    return with_sign_of(grown / (grown + 2), x)


def logistic(x: Scalar) -> Scalar:
    """1 / (1 + exp(-x)), from exp(-|x|), which cannot overflow."""
    small = exp(-abs(x))
    return select(x < 0, small, 1) / (small + 1)


def logarithm_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """The range reduction for logarithms: floats n and f with x = 2**n * (1 + f) and sqrt(1/2) <= 1 + f < sqrt(2)."""
    info = np.finfo(x.dtype.numpy)
    integer = dtypes.signed(x.dtype.bits)
    is_subnormal = x < float(info.smallest_normal)
    bits = select(is_subnormal, x * 2.0**info.nmant, x).view(integer)
    # Subtracting the bits of sqrt(1/2) borrows from the exponent just when the mantissa is below that of sqrt(2).
    exponent = (bits - x.like(math.sqrt(0.5)).view(integer)) >> info.nmant
    fraction = (bits - (exponent << info.nmant)).view(x.dtype) - 1
    whole = select(is_subnormal, exponent - info.nmant, exponent)
    return whole.to(dtypes.s32).to(x.dtype), fraction


def log(x: Scalar) -> Scalar:
    """The natural logarithm, as n ln 2 + log(1 + f), by the series of atanh. Small terms are added first."""
    whole, fraction = logarithm_parts(x)
    # log(1 + f) = 2 atanh(s) = f - s * (f - 2/3 s**2 - 2/5 s**4 - ...), where s = f / (2 + f).
    ratio = fraction / (fraction + 2)
    square = ratio * ratio
    terms = 4 if x.dtype is dtypes.f32 else 10
    series = polynomial(square, [2 / (2 * k + 3) for k in range(terms)])
    small = multiply_add(ratio, multiply_add(series, square, -fraction), whole * LN2_LOW)
    value = multiply_add(whole, LN2_HIGH, small + fraction)
    special = select(x.equals(0), -np.inf, select(x < 0, np.nan, x))
    return select((x > 0) & (x < np.inf), value, special)


def log1p(x: Scalar) -> Scalar:
    """log(1 + x), as the logarithm of the rounded sum with a first-order correction."""
    rounded = x + 1
    # What the addition lost, times the slope of the logarithm.
    correction = select((rounded > 0) & (rounded < np.inf), (x - (rounded - 1)) / rounded, 0)
    return select(rounded.equals(1), x, log(rounded) + correction)


@cache
def _erf_fits() -> tuple[list[float], list[float]]:
    """The coefficients of the two polynomials of `erf`.

    The first is erf(x) / x - 1 in x**2, for x up to 1. The second is log(erfc(x)) in x - 1, for x from 1 to 4.
    """
    near = chebyshev_fit(lambda square: math.erf(square**0.5) / square**0.5 - 1, 6, 0, 1)
    far = chebyshev_fit(lambda offset: math.log(math.erfc(offset + 1)), 8, 0, 3)
    return near, far


def erf(x: Scalar) -> Scalar:
    """The error function: two polynomials for f32, where it rounds to 1 beyond 4, and the C library's for f64."""
    if x.dtype is dtypes.f64:
        return instruction("libm.erf", x)
    near, far = _erf_fits()
    inner = multiply_add(polynomial(x * x, near), x, x)
    outer = 1 - _exp_in_range(polynomial(capped(abs(x), 4) - 1, far))
    return select(abs(x) >= 1, with_sign_of(outer, x), inner)
