"""The C library's functions from plain instructions, for a machine that has no C library. They have no branches.

All compute in f64. `docs/numerics.md` gives their error bounds, and the tests hold them to those.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Kind
from tensorglass.primitives.maths import portable_complex
from tensorglass.primitives.maths.approximations import (
    LN2_HIGH,
    LN2_LOW,
    exp,
    expm1,
    log,
    log1p,
    logarithm_parts,
    polynomial,
    scaled,
    with_sign_of,
)
from tensorglass.primitives.maths.quarter_turns import quarter_turns
from tensorglass.primitives.scalar import Scalar, instruction, multiply_add, select

_LARGE = 2.0**28
"""Beyond it, adding 1 to a square changes nothing."""


def in_place_of_libm(name: str, *operands: Scalar) -> Scalar:
    dtype = operands[0].dtype
    if dtype.kind is Kind.COMPLEX:
        return portable_complex.FUNCTIONS[name](*operands)
    if name in _BY_PRECISION:
        return _BY_PRECISION[name](*operands).to(dtype)
    return _FUNCTIONS[name](*(x.to(dtypes.f64) for x in operands)).to(dtype)


def _exactly(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
    """a * b + c, rounded once."""
    return instruction("llvm.fma", a, b, c)


def _is_negative(x: Scalar) -> Scalar:
    return x.view(dtypes.s64) < 0


def _sine(turns: Scalar, rest: Scalar, terms: int) -> Scalar:
    """Of so many quarter turns and a small rest."""
    square = rest * rest
    odd, even = ([(-1) ** n / math.factorial(2 * n + start) for n in range(1, terms)] for start in (1, 0))
    sine = with_sign_of(multiply_add(polynomial(square, odd) * square, rest, rest), rest)
    value = select((turns & 1).equals(0), sine, multiply_add(polynomial(square, even), square, 1))
    return select((turns & 2).equals(0), value, -value)


def _circular(x: Scalar) -> tuple[Scalar, Scalar]:
    """The sine and the cosine."""
    (turns, rest), terms = quarter_turns(x), 6 if x.dtype is dtypes.f32 else 10
    return _sine(turns, rest, terms), _sine(turns + 1, rest, terms)


def _atan2(y: Scalar, x: Scalar) -> Scalar:
    is_steep = abs(y) > abs(x)
    small, large = select(is_steep, abs(x), abs(y)), select(is_steep, abs(y), abs(x))
    slope = select(small.equals(0) & large.equals(0), 0, select(small.equals(large), 1, small / large))
    is_far = slope > 0.5
    slope = select(is_far, (slope - 1) / (slope + 1), slope)
    series = polynomial(square := slope * slope, [(-1) ** n / (2 * n + 1) for n in range(1, 26)])
    angle = multiply_add(series * square, slope, slope) + select(is_far, x.like(math.pi / 4), 0)
    angle = select(is_steep, math.pi / 2 - angle, angle)
    return with_sign_of(select(_is_negative(x), math.pi - angle, angle), y)


def _other_side(x: Scalar) -> Scalar:
    return ((1 - x) * (x + 1)).apply("sqrt")


def _half_exponential(x: Scalar) -> Scalar:
    """In two factors, since exp(x) may overflow where its half does not."""
    root = exp(x / 2)
    return root / 2 * root


def _sinh(x: Scalar) -> Scalar:
    grown = expm1(abs(x))
    return with_sign_of(select(abs(x) > 700, _half_exponential(abs(x)), (grown + grown / (grown + 1)) / 2), x)


def _cosh(x: Scalar) -> Scalar:
    grown = exp(abs(x))
    return select(abs(x) > 700, _half_exponential(abs(x)), (grown + 1 / grown) / 2)


def _asinh(x: Scalar) -> Scalar:
    size, square = abs(x), x * x
    near = log1p(size + square / ((square + 1).apply("sqrt") + 1))
    return with_sign_of(select(size > _LARGE, log(size) + math.log(2), near), x)


def _acosh(x: Scalar) -> Scalar:
    above = select(x < 1, np.nan, x - 1)
    return select(x > _LARGE, log(x) + math.log(2), log1p(above + (above * (above + 2)).apply("sqrt")))


def _atanh(x: Scalar) -> Scalar:
    return with_sign_of(log1p(abs(x) * 2 / (1 - abs(x))) / 2, x)


def _cbrt(x: Scalar) -> Scalar:
    guess = exp(log(abs(x)) / 3)
    root = guess - (guess - abs(x) / (guess * guess)) / 3
    return select((abs(x) > 0) & (abs(x) < np.inf), with_sign_of(root, x), x)


def _hypot(a: Scalar, b: Scalar) -> Scalar:
    large = abs(a).apply("maximum", abs(b))
    scale = select(large > 2.0**500, 2.0**-600, select(large < 2.0**-500, a.like(2.0**600), 1))
    length = _exactly(a * scale, a * scale, (b * scale) * (b * scale)).apply("sqrt") / scale
    return select(abs(a).equals(np.inf) | abs(b).equals(np.inf), np.inf, length)


def _sum(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """And what rounding took from it, where `a` is the larger or is 0."""
    total = a + b
    return total, b - (total - a)


def _product(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """And what rounding took from it."""
    product = a * b
    return product, _exactly(a, b, -product)


def _precise_log(x: Scalar) -> tuple[Scalar, Scalar]:
    """As the sum of two floats, from 2 atanh(s) = 2 s + 2/3 s**3 + ..."""
    whole, fraction = logarithm_parts(x)
    divisor, lost = _sum(fraction.like(2), fraction)
    ratio = fraction / divisor
    more = (_exactly(-ratio, divisor, fraction) - ratio * lost) / divisor
    square, square_lost = _product(ratio, ratio)
    cube, cube_lost = _product(square, ratio)
    third = cube / 3
    third_lost = (_exactly(third, x.like(-3), cube) + cube_lost + square_lost * ratio) / 3
    high, first = _sum(whole * LN2_HIGH, ratio * 2)
    high, second = _sum(high, third * 2)
    series = polynomial(square, [2 / (2 * n + 5) for n in range(12)]) * square * cube
    return _sum(high, series + (first + second + whole * LN2_LOW + (more / (1 - square) + third_lost) * 2))


def _precise_power(x: Scalar, y: Scalar) -> Scalar:
    """For a finite and positive base. It is rounded once, so a power that is a float itself, such as 3**6, is exact."""
    high, low = _precise_log(x)
    exponent, lost = _product(y, high)
    whole = (exponent / math.log(2)).apply("round-nearest-even")
    rest, lost = _sum(_exactly(whole, x.like(-LN2_HIGH), exponent), lost + y * low - whole * LN2_LOW)
    series = polynomial(rest, [1 / math.factorial(power) for power in range(2, 16)]) * rest * rest
    near, more = _sum(x.like(1), rest)
    power = scaled(near + (series + (more + lost * (near + series))), whole.to(dtypes.s64))
    return select(abs(exponent) < 750, power, exp(exponent))


def _pow(x: Scalar, y: Scalar) -> Scalar:
    is_double, x, y = x.dtype is dtypes.f64, x.to(dtypes.f64), y.to(dtypes.f64)
    is_ordinary, size = (abs(x) > 0) & (abs(x) < np.inf), exp(y * log(abs(x)))
    size = select(is_ordinary, _precise_power(abs(x), y), size) if is_double else size
    size = select(y.equals(0) | x.equals(1) | (x.equals(-1) & ~y.is_nan()), 1, size)
    is_whole = y.apply("floor").equals(y)
    is_odd = is_whole & ~(y / 2).apply("floor").equals(y / 2)
    return select(is_ordinary & (x < 0) & ~is_whole, np.nan, select(is_odd, with_sign_of(size, x), size))


def _fmod(x: Scalar, y: Scalar) -> Scalar:
    """Exact. With x = a * 2**n and y = b * 2**m, it takes a * 2**(n - m) modulo b, by squaring."""
    info = np.finfo(x.dtype.numpy)

    def unpacked(value: Scalar) -> tuple[Scalar, Scalar]:
        bits = abs(value).view(dtypes.signed(value.dtype.bits)).to(dtypes.s64)
        exponent = (bits >> info.nmant).apply("maximum", 1)
        return bits - (exponent - 1 << info.nmant), exponent

    (a, n), (b, m) = unpacked(x), unpacked(y)
    inverse = 1 / b.to(dtypes.f64)

    def reduced(value: Scalar, guess: Scalar) -> Scalar:
        """The integers may wrap, since what is left of them is small."""
        for _ in range(2):
            value = value - (guess * inverse).apply("round-nearest-even").to(dtypes.s64) * b
            guess = value.to(dtypes.f64)
        return value

    power = a.like(1)
    for bit in reversed(range(info.nexp)):
        twice = power << (n - m >> bit & 1)
        power = reduced(power * twice, power.to(dtypes.f64) * twice.to(dtypes.f64))
    rest = reduced(a * power, a.to(dtypes.f64) * power.to(dtypes.f64))
    unit = (m << info.nmant).to(dtypes.signed(x.dtype.bits)).view(x.dtype)
    size = select(rest < 0, rest + b, rest).to(x.dtype) * 2.0**-info.nmant * unit
    return select(abs(x) < abs(y), x, select((abs(x) < np.inf) & (abs(y) > 0), with_sign_of(size, x), np.nan))


def _erf(x: Scalar) -> Scalar:
    """A series of positive terms near 0, and beyond it the continued fraction for erfc."""
    size = select(abs(x) > 6, 6, abs(x))
    square = size * size
    weight = exp(-square) * (2 / math.sqrt(math.pi))
    series = polynomial(square, [2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(32)])
    above, below = size, size.like(1)
    for n in range(60, 0, -1):
        above, below = multiply_add(size, above, below * (n / 2)), above
    return with_sign_of(select(size < 2, weight * series * size, 1 - weight * below / above / 2), x)


_BY_PRECISION: Mapping[str, Callable[..., Scalar]] = {
    "sin": lambda x: _circular(x)[0],
    "cos": lambda x: _circular(x)[1],
    "tan": lambda x: Scalar.__truediv__(*_circular(x)),
    "pow": _pow,
    "fmod": _fmod,
}
"""These do less work for f32."""
_FUNCTIONS: Mapping[str, Callable[..., Scalar]] = {
    "atan2": _atan2,
    "asin": lambda x: _atan2(x, _other_side(x)),
    "acos": lambda x: _atan2(_other_side(x), x),
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "cbrt": _cbrt,
    "hypot": _hypot,
    "erf": _erf,
}
