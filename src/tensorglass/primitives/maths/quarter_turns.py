"""An angle of any size as whole quarter turns and a small rest, by Payne and Hanek's method."""

import math
from functools import cache

import numpy as np

from tensorglass.ir import dtypes
from tensorglass.primitives.scalar import Scalar, instruction, select

_WORDS = 21


@cache
def _words() -> list[int]:
    """The bits of 1 / 2 pi, 64 at a time, beginning with the 64 before the point."""
    one = 1 << 64 * (_WORDS + 1)

    def inverse_tangent(divisor: int) -> int:
        return sum((-1) ** n * (one // ((2 * n + 1) * divisor ** (2 * n + 1))) for n in range(400))

    pi = 16 * inverse_tangent(5) - 4 * inverse_tangent(239)  # Machin's formula
    bits = (one << 64 * (_WORDS - 1)) // (2 * pi)
    return [bits >> 64 * position & (2**64 - 1) for position in reversed(range(_WORDS))]


def _window(start: Scalar, count: int, highest: int) -> list[Scalar]:
    """Some words of those bits from any bit on, up to the `highest`. A kernel has no tables, so each is selected."""
    number, shift, words = start >> 6, start & 63, []
    for more in range(count + 1):
        word = start.like(_words()[more])
        for candidate in range(1, highest // 64 + 1):
            word = select(number.equals(candidate), _words()[candidate + more], word)
        words.append(word)
    return [words[at] << shift | words[at + 1] >> 64 - shift for at in range(count)]


def quarter_turns(x: Scalar) -> tuple[Scalar, Scalar]:
    """The turns are right modulo 4. The rest is an f64 of at most pi / 4, or NaN."""
    info, wide = np.finfo(x.dtype.numpy), x.to(dtypes.f64)
    bits = abs(x).view(dtypes.unsigned(x.dtype.bits)).to(dtypes.unsigned(64))
    digits = bits & 2**info.nmant - 1 | 2**info.nmant
    # The earlier bits would give whole turns.
    bias = info.maxexp - 1 + info.nmant - 64
    first, *others = _window((bits >> info.nmant) - bias, 2 if x.dtype is dtypes.f32 else 3, 2**info.nexp - 1 - bias)
    high, low = digits * first + instruction("umulhi", digits, others[0]), digits * others[0]
    if others[1:]:
        carried = low + instruction("umulhi", digits, others[1])
        high, low = high + (carried < low).to(dtypes.unsigned(64)), carried
    turns = (high + 2**61 >> 62).to(dtypes.s32)
    # Both halves are signed, so that neither cancels the other.
    upper, lower = ((high << 2 | low >> 62) + (low >> 61 & 1)).view(dtypes.s64), (low << 2).view(dtypes.s64)
    rest = (upper.to(dtypes.f64) + lower.to(dtypes.f64) * 2.0**-64) * (math.pi / 2 * 2.0**-64)
    is_small, is_negative = abs(wide) < math.pi / 4, wide < 0
    rest = select(abs(wide) < np.inf, select(is_negative, -rest, rest), np.nan)
    return select(is_small, 0, select(is_negative, -turns, turns)), select(is_small, wide, rest)
