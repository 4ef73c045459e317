"""The sine and cosine of any f32, without branches or tables, so that they vectorise. f64 is left to the C library.

They compute in f64 and round once. The range reduction is Payne-Hanek's, done in floats: 1 / (2 pi) is split into
pieces so short that their products with an f32 are exact. Whole turns can then be dropped from each product without
error, however large the angle is.
"""

import math
from fractions import Fraction
from functools import cache

from tensorglass.ir import dtypes
from tensorglass.primitives.maths.approximations import chebyshev_fit, polynomial
from tensorglass.primitives.maths.quarter_turns import turns_per_radian
from tensorglass.primitives.scalar import Scalar, instruction, multiply_add, select

_PIECE_BITS = 53 - 24
"""The bits that a factor may have for its product with an f32 to be exact in f64."""
_SHORT_PIECES = 5
"""Enough pieces that what they leave of the constant, times the greatest f32, is below 2**-24 turns."""
_LARGE_PIECES = 3
"""The pieces whose products may be too large to add up. The others give at most 2**36 turns."""


@cache
def _pieces() -> list[float]:
    """Floats whose sum is 1 / (2 pi), from the largest down. All but the last are short."""
    left = turns_per_radian()
    pieces = []
    for _ in range(_SHORT_PIECES):
        mantissa, exponent = math.frexp(left)
        piece = math.ldexp(round(mantissa * 2**_PIECE_BITS), exponent - _PIECE_BITS)
        pieces.append(piece)
        left -= Fraction(piece)
    return [*pieces, float(left)]


@cache
def _sine_fit() -> list[float]:
    """The coefficients of sin(2 pi t) / t in t**2, for t up to a little more than a quarter turn."""
    return chebyshev_fit(lambda square: math.sin(math.tau * square**0.5) / square**0.5, 5, 0, 0.2501**2)


def _shifted_sine(x: Scalar, phase: float) -> Scalar:
    """sin(x + 2 pi phase) as an f64, for an f32 angle. It is NaN if the angle is not finite."""
    angle = x.to(dtypes.f64)
    large_pieces, small_pieces = _pieces()[:_LARGE_PIECES], _pieces()[_LARGE_PIECES:]
    products = [angle * piece for piece in large_pieces]
    fractions = [product - product.apply("round-nearest-even") for product in products]

    # A rough sum is enough to find the nearest zero of the function. There is one every half turn.
    turns = multiply_add(angle, sum(small_pieces), sum(fractions[1:], fractions[0]))
    # Floats near this number are multiples of 1/2, so adding it rounds, and leaves the half turns in the low bits.
    magic = 1.5 * 2.0**51
    shifted = (turns + phase if phase else turns) + magic
    nearest_zero = shifted - magic - phase

    # The distance from that zero. With the largest terms first, each sum is exact for as long as they cancel.
    rest = sum(fractions, -nearest_zero)
    for piece in small_pieces:
        rest = multiply_add(angle, piece, rest)

    value = polynomial(rest * rest, _sine_fit()) * rest
    sign = shifted.view(dtypes.s64) << 63  # each half turn negates the sine
    return (value.view(dtypes.s64) ^ sign).view(dtypes.f64)


def unrounded_sine(x: Scalar) -> Scalar:
    """The sine of an f32 as an f64, of which about 35 bits are right."""
    return select(x.equals(0), x.to(dtypes.f64), _shifted_sine(x, 0))  # the reduction loses the sign of -0


def unrounded_cosine(x: Scalar) -> Scalar:
    """The cosine of an f32 as an f64, of which about 35 bits are right."""
    return _shifted_sine(x, 0.25)


def sine(x: Scalar) -> Scalar:
    """The sine of an f32 or an f64."""
    return instruction("libm.sin", x) if x.dtype is dtypes.f64 else unrounded_sine(x).to(x.dtype)


def cosine(x: Scalar) -> Scalar:
    """The cosine of an f32 or an f64."""
    return instruction("libm.cos", x) if x.dtype is dtypes.f64 else unrounded_cosine(x).to(x.dtype)
