"""Payne-Hanek range reduction: an f64 angle of any size as whole quarter turns and a small rest.

A float is an integer times a power of two. In its product with 1 / (2 pi), the early bits of that constant give only
whole turns, and the late ones give too little to matter. So it is enough to multiply the integer by a window of the
constant's bits, which the exponent selects. The result is the fraction of a turn, in 128-bit fixed point.
"""

import math
from fractions import Fraction
from functools import cache
from itertools import pairwise

import numpy as np

from tensorglass.ir import dtypes
from tensorglass.primitives.scalar import Scalar, instruction, select

_WORDS = 21
"""Enough 64-bit words of the constant for the window of the greatest f64."""


@cache
def turns_per_radian() -> Fraction:
    """1 / (2 pi), to more bits than any float needs."""
    one = 1 << 64 * (_WORDS + 1)

    def inverse_tangent(divisor: int) -> int:
        """atan(1 / divisor) in fixed point, by its Taylor series."""
        return sum((-1) ** n * (one // ((2 * n + 1) * divisor ** (2 * n + 1))) for n in range(400))

    pi = 16 * inverse_tangent(5) - 4 * inverse_tangent(239)  # Machin's formula
    return Fraction(one, 2 * pi)


@cache
def _words() -> list[int]:
    """The bits of 1 / (2 pi), 64 at a time, beginning with the 64 before the point."""
    bits = int(turns_per_radian() * 2 ** (64 * (_WORDS - 1)))
    return [(bits >> (64 * position)) & (2**64 - 1) for position in reversed(range(_WORDS))]


def _window(start: Scalar, count: int, highest: int) -> list[Scalar]:
    """`count` words of the constant, from the bit `start` on, which is at most `highest`.

    A kernel has no tables, so each lookup is a chain of selects.
    """
    first_word, shift = start >> 6, start & 63
    words = []
    for offset in range(count + 1):
        word = start.like(_words()[offset])
        for candidate in range(1, highest // 64 + 1):
            word = select(first_word.equals(candidate), _words()[candidate + offset], word)
        words.append(word)
    return [(word << shift) | (following >> (64 - shift)) for word, following in pairwise(words)]


def _fraction_of_turn(x: Scalar) -> tuple[Scalar, Scalar]:
    """The fractional part of |x| / (2 pi), as the high and the low word of a 128-bit fixed-point number."""
    info = np.finfo(np.float64)
    u64 = dtypes.unsigned(64)
    bits = abs(x).view(u64)
    significand = (bits & (2**info.nmant - 1)) | 2**info.nmant

    bias = info.maxexp - 1 + info.nmant - 64  # from the exponent's field to the first bit of the window
    window = _window((bits >> info.nmant) - bias, count=3, highest=2**info.nexp - 1 - bias)

    # Long multiplication. What overflows the high word is whole turns.
    high = significand * window[0] + instruction("umulhi", significand, window[1])
    low = significand * window[1]
    refined = low + instruction("umulhi", significand, window[2])
    carry = (refined < low).to(u64)
    return high + carry, refined


def quarter_turns(x: Scalar) -> tuple[Scalar, Scalar]:
    """An s32 n and an f64 r such that x = n * pi / 2 + r, with |r| <= pi / 4.

    Only n modulo 4 is right. For an angle that is not finite, r is NaN.
    """
    high, low = _fraction_of_turn(x)
    turns = ((high + 2**61) >> 62).to(dtypes.s32)  # the top two bits, rounded to nearest

    # The other bits are the rest, in quarter turns. Both halves are signed, so that neither cancels the other.
    borrow = (low >> 61) & 1
    upper = (((high << 2) | (low >> 62)) + borrow).view(dtypes.s64)
    lower = (low << 2).view(dtypes.s64)
    rest = (upper.to(dtypes.f64) + lower.to(dtypes.f64) * 2.0**-64) * (math.pi / 2 * 2.0**-64)

    is_negative = x < 0
    turns = select(is_negative, -turns, turns)
    rest = select(abs(x) < np.inf, select(is_negative, -rest, rest), np.nan)
    is_small = abs(x) < math.pi / 4
    return select(is_small, 0, turns), select(is_small, x, rest)
