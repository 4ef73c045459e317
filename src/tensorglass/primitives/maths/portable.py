"""The C library's real functions, without branches, for a machine such as a GPU that has no C library.

All compute in f64, with Taylor series after range reduction. `tests/primitives/test_accuracy.py` measures each one's
error in ulps, against the bound that `docs/numerics.md` gives.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Kind
from tensorglass.primitives.maths import portable_complex, powers, sines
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
"""A number beyond which sqrt(x**2 + 1) and sqrt(x**2 - 1) both round to x."""


def in_place_of_libm(name: str, *operands: Scalar) -> Scalar:
    """The expansion of a call to the C function `name`, such as `sin` or `csqrt`."""
    dtype = operands[0].dtype
    if dtype.kind is Kind.COMPLEX:
        return portable_complex.FUNCTIONS[name](*operands)
    if name in _BY_PRECISION:
        return _BY_PRECISION[name](*operands).to(dtype)
    return _FUNCTIONS[name](*(x.to(dtypes.f64) for x in operands)).to(dtype)


def _fma(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
    """a * b + c, always rounded once. `multiply_add` may round twice, on a machine where that is faster."""
    return instruction("llvm.fma", a, b, c)


def _is_negative(x: Scalar) -> Scalar:
    """Whether the sign bit of an f64 is set, as it is for -0."""
    return x.view(dtypes.s64) < 0


# Trigonometric functions


def _sine(turns: Scalar, rest: Scalar) -> Scalar:
    """sin(turns * pi / 2 + rest): by the quadrant, plus or minus the sine or the cosine of the small rest."""
    square = rest * rest
    odd = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 10)]
    even = [(-1) ** n / math.factorial(2 * n) for n in range(1, 10)]
    sine = with_sign_of(multiply_add(polynomial(square, odd) * square, rest, rest), rest)
    cosine = multiply_add(polynomial(square, even), square, 1)
    value = select((turns & 1).equals(0), sine, cosine)
    return select((turns & 2).equals(0), value, -value)


def _cosine(turns: Scalar, rest: Scalar) -> Scalar:
    return _sine(turns + 1, rest)


def _tan(x: Scalar) -> Scalar:
    if x.dtype is dtypes.f32:
        return sines.unrounded_sine(x) / sines.unrounded_cosine(x)
    turns, rest = quarter_turns(x)
    return _sine(turns, rest) / _cosine(turns, rest)


def _atan2(y: Scalar, x: Scalar) -> Scalar:
    """The angle of a point, by reflecting it into the first octant, where the slope is from 0 to 1."""
    is_steep = abs(y) > abs(x)
    small = select(is_steep, abs(x), abs(y))
    large = select(is_steep, abs(y), abs(x))
    ratio = select(small.equals(large), 1, small / large)  # two infinities have the slope 1
    slope = select(small.equals(0) & large.equals(0), 0, ratio)

    # atan(t) = pi / 4 + atan((t - 1) / (t + 1)) keeps the argument of the series within 1/2.
    is_far = slope > 0.5
    slope = select(is_far, (slope - 1) / (slope + 1), slope)
    square = slope * slope
    series = polynomial(square, [(-1) ** n / (2 * n + 1) for n in range(1, 26)])
    angle = multiply_add(series * square, slope, slope) + select(is_far, x.like(math.pi / 4), 0)

    angle = select(is_steep, math.pi / 2 - angle, angle)
    angle = select(_is_negative(x), math.pi - angle, angle)
    return with_sign_of(angle, y)


def _other_side(x: Scalar) -> Scalar:
    """sqrt(1 - x**2), factored so that it stays accurate near 1."""
    return ((1 - x) * (x + 1)).apply("sqrt")


# Hyperbolic functions


def _half_exponential(x: Scalar) -> Scalar:
    """exp(x) / 2, in two factors, since exp(x) may overflow where its half does not."""
    root = exp(x / 2)
    return root / 2 * root


def _sinh(x: Scalar) -> Scalar:
    grown = expm1(abs(x))
    near = (grown + grown / (grown + 1)) / 2
    return with_sign_of(select(abs(x) > 700, _half_exponential(abs(x)), near), x)


def _cosh(x: Scalar) -> Scalar:
    grown = exp(abs(x))
    return select(abs(x) > 700, _half_exponential(abs(x)), (grown + 1 / grown) / 2)


def _asinh(x: Scalar) -> Scalar:
    size = abs(x)
    square = x * x
    near = log1p(size + square / ((square + 1).apply("sqrt") + 1))
    return with_sign_of(select(size > _LARGE, log(size) + math.log(2), near), x)


def _acosh(x: Scalar) -> Scalar:
    above = select(x < 1, np.nan, x - 1)
    near = log1p(above + (above * (above + 2)).apply("sqrt"))
    return select(x > _LARGE, log(x) + math.log(2), near)


def _atanh(x: Scalar) -> Scalar:
    return with_sign_of(log1p(abs(x) * 2 / (1 - abs(x))) / 2, x)


# Roots and powers


def _cbrt(x: Scalar) -> Scalar:
    """The cube root, as exp(log(x) / 3) refined by one step of Newton's method."""
    guess = exp(log(abs(x)) / 3)
    root = guess - (guess - abs(x) / (guess * guess)) / 3
    return select((abs(x) > 0) & (abs(x) < np.inf), with_sign_of(root, x), x)


def _hypot(a: Scalar, b: Scalar) -> Scalar:
    """sqrt(a**2 + b**2), scaled by a power of two so that the squares neither overflow nor underflow."""
    large = abs(a).apply("maximum", abs(b))
    scale = select(large > 2.0**500, 2.0**-600, select(large < 2.0**-500, a.like(2.0**600), 1))
    squares = _fma(a * scale, a * scale, (b * scale) * (b * scale))
    length = squares.apply("sqrt") / scale
    return select(abs(a).equals(np.inf) | abs(b).equals(np.inf), np.inf, length)


def _fast_two_sum(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """The rounded sum and its exact error, by Dekker's method. `a` must be the larger in magnitude, or 0."""
    total = a + b
    return total, b - (total - a)


def _two_product(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """The rounded product and its exact error."""
    product = a * b
    return product, _fma(a, b, -product)


def _precise_log(x: Scalar) -> tuple[Scalar, Scalar]:
    """log(x) as a double-double: a high and a low float, whose sum has more precision than either.

    With x = 2**n * (1 + f) and s = f / (2 + f), it is n ln 2 + 2 s + 2/3 s**3 + 2/5 s**5 + ...
    The first three terms carry their rounding errors along, and the others are too small to need that.
    """
    whole, fraction = logarithm_parts(x)
    divisor, divisor_error = _fast_two_sum(fraction.like(2), fraction)
    ratio = fraction / divisor
    ratio_error = (_fma(-ratio, divisor, fraction) - ratio * divisor_error) / divisor

    square, square_error = _two_product(ratio, ratio)
    cube, cube_error = _two_product(square, ratio)
    third = cube / 3
    third_error = (_fma(third, x.like(-3), cube) + cube_error + square_error * ratio) / 3

    high, first_error = _fast_two_sum(whole * LN2_HIGH, ratio * 2)
    high, second_error = _fast_two_sum(high, third * 2)
    tail = polynomial(square, [2 / (2 * n + 5) for n in range(12)]) * square * cube
    atanh_error = ratio_error / (1 - square) + third_error  # the slope of atanh is 1 / (1 - s**2)
    errors = first_error + second_error + whole * LN2_LOW + atanh_error * 2
    return _fast_two_sum(high, tail + errors)


def _precise_power(x: Scalar, y: Scalar) -> Scalar:
    """exp(y log x) in double-double arithmetic, for a finite and positive base.

    It is rounded once, so a power that is a float itself, such as 3**6, is exact.
    """
    log_high, log_low = _precise_log(x)
    exponent, product_error = _two_product(y, log_high)

    # Cody-Waite reduction: exponent = whole * ln 2 + rest.
    whole = (exponent / math.log(2)).apply("round-nearest-even")
    rest_high = _fma(whole, x.like(-LN2_HIGH), exponent)
    rest_low = product_error + y * log_low - whole * LN2_LOW
    rest, rest_error = _fast_two_sum(rest_high, rest_low)

    # exp(rest) = (1 + rest) + tail.
    tail = polynomial(rest, [1 / math.factorial(power) for power in range(2, 16)]) * rest * rest
    head, head_error = _fast_two_sum(x.like(1), rest)
    errors = head_error + rest_error * (head + tail)
    power = scaled(head + (tail + errors), whole.to(dtypes.s64))
    return select(abs(exponent) < 750, power, exp(exponent))


def _pow(x: Scalar, y: Scalar) -> Scalar:
    """x**y for f64, with the special cases of C's `pow`."""
    is_ordinary = (abs(x) > 0) & (abs(x) < np.inf)
    size = select(is_ordinary, _precise_power(abs(x), y), exp(y * log(abs(x))))
    return powers.with_special_cases(size, x, y)


# The remainder and the error function


def _fmod(x: Scalar, y: Scalar) -> Scalar:
    """The exact remainder of x / y, in a fixed number of steps.

    With x = a * 2**n and y = b * 2**m for integers a and b, it is (a * 2**(n - m) mod b) * 2**m. The power of two comes
    from modular exponentiation by squaring.
    """
    info = np.finfo(x.dtype.numpy)

    def unpacked(value: Scalar) -> tuple[Scalar, Scalar]:
        """The integer significand and the biased exponent, which is 1 for a subnormal."""
        bits = abs(value).view(dtypes.signed(value.dtype.bits)).to(dtypes.s64)
        exponent = (bits >> info.nmant).apply("maximum", 1)
        return bits - ((exponent - 1) << info.nmant), exponent

    (a, n), (b, m) = unpacked(x), unpacked(y)
    inverse = 1 / b.to(dtypes.f64)

    def reduced(value: Scalar, guess: Scalar) -> Scalar:
        """`value` modulo b, of either sign, by Barrett reduction from `guess`, which is `value` as a float.

        `value` may have wrapped around. That does no harm, since the remainder fits.
        """
        for _ in range(2):
            quotient = (guess * inverse).apply("round-nearest-even").to(dtypes.s64)
            value = value - quotient * b
            guess = value.to(dtypes.f64)
        return value

    power = a.like(1)
    for bit in reversed(range(info.nexp)):
        factor = power << (((n - m) >> bit) & 1)  # doubled where this bit of the exponent is set
        power = reduced(power * factor, power.to(dtypes.f64) * factor.to(dtypes.f64))
    rest = reduced(a * power, a.to(dtypes.f64) * power.to(dtypes.f64))
    unit = (m << info.nmant).to(dtypes.signed(x.dtype.bits)).view(x.dtype)
    size = select(rest < 0, rest + b, rest).to(x.dtype) * 2.0**-info.nmant * unit
    is_defined = (abs(x) < np.inf) & (abs(y) > 0)
    return select(abs(x) < abs(y), x, select(is_defined, with_sign_of(size, x), np.nan))


def _erf(x: Scalar) -> Scalar:
    """The error function: a series of positive terms below 2, and Laplace's continued fraction for erfc above."""
    size = select(abs(x) > 6, 6, abs(x))
    square = size * size
    weight = exp(-square) * (2 / math.sqrt(math.pi))
    series = polynomial(square, [2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(32)])
    near = weight * series * size

    # From its tail inwards, and as a ratio, so that there is only one division.
    numerator, denominator = size, size.like(1)
    for n in range(60, 0, -1):
        numerator, denominator = multiply_add(size, numerator, denominator * (n / 2)), numerator
    far = 1 - weight * denominator / numerator / 2
    return with_sign_of(select(size < 2, near, far), x)


_BY_PRECISION: Mapping[str, Callable[..., Scalar]] = {"tan": _tan, "fmod": _fmod}
"""The functions that take their operands in the original dtype, since they do less work for f32."""
_FUNCTIONS: Mapping[str, Callable[..., Scalar]] = {
    "sin": lambda x: _sine(*quarter_turns(x)),
    "cos": lambda x: _cosine(*quarter_turns(x)),
    "pow": _pow,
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
"""The functions that take their operands as f64."""
