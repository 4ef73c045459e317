"""Elementwise functions that take several primitives to get right."""

import math
import operator
from functools import reduce

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import DType, Kind
from tensorglass.ir.errors import Error
from tensorglass.tracing.tracer import Operand, Traced, broadcast_together, select

_MOST_FACTORS = 4
"""Each multiplication rounds, so a higher power is more accurate as the primitive."""


def wide_float(x: Traced) -> Traced:
    """A float in f32 or wider. Integers are refused, since they would truncate each coefficient that they meet."""
    if not x.dtype.is_float:
        raise Error(f"it needs floats, not {x.dtype}")
    return x.widened()


def scaled(x: Traced, factor: float) -> Traced:
    """`x * factor` in the dtype of `x`, even for integers and a factor that is no value of theirs."""
    if factor == 1:
        return x
    if x.dtype.is_float or (factor % 1 == 0 and x.dtype.range[0] <= factor <= x.dtype.range[1]):
        return x * factor
    return (x.to(dtypes.f64) * factor).to(x.dtype)


def round_with(op: str, x: Traced) -> Traced:
    """Round to a whole number by "floor", "ceil" or "round-nearest-even". Integers stay as they are."""
    return x if x.dtype.kind in Kind.BITS else x.apply(op)


# Powers


def power(base: Traced, exponent: Operand) -> Traced:
    """`base ** exponent` in the dtype of the base, whatever that of the exponent."""
    if not isinstance(exponent, Traced):
        exponent = base.tracer.number(exponent, dtypes.f64 if isinstance(exponent, float) else dtypes.s64)
    wide = base.widened()
    dtype = _dtype_for_power(wide.dtype, exponent.widened().dtype)
    known = exponent.known() if exponent.size == 1 else None
    if known is not None:
        number = float(known.item())
        simple = _simple_power(wide, number)
        if simple is not None:
            return broadcast_together(simple.to(base.dtype), exponent)[0]
        if base.dtype.is_float and abs(number) < 2**24:
            dtype = wide.dtype
    return base.to(dtype).apply("power", exponent.to(dtype)).to(base.dtype)


def _dtype_for_power(base: DType, exponent: DType) -> DType:
    """A dtype that holds both, since an exponent that is rounded may turn from odd to even."""
    if base is exponent:
        return base
    return dtypes.f64 if base.is_float or exponent.is_float else dtypes.s64


def _simple_power(x: Traced, exponent: float) -> Traced | None:
    if exponent in range(1, _MOST_FACTORS + 1):
        return reduce(operator.mul, [x] * int(exponent))
    if x.dtype.is_float and exponent == -1:
        return 1 / x
    if x.dtype.is_float and abs(exponent) == 0.5:
        # A power, unlike a root, ignores the sign of zero and of infinity.
        radicand = select(x.equals(-math.inf), math.inf, x + 0.0)
        return radicand.apply("sqrt" if exponent > 0 else "rsqrt")
    return None


# Division that rounds down, as Python's does. HLO's rounds towards zero.


def _truncated_remainder(a: Traced, b: Traced) -> tuple[Traced, Traced]:
    """HLO's remainder, and where the quotient that rounds down is one less than HLO's."""
    rest = a.apply("remainder", b)
    signs_differ = (rest < 0) ^ (b < 0)
    return rest, rest.differs(0) & signs_differ


def remainder(a: Traced, b: Operand) -> Traced:
    """`a % b`, which has the sign of the divisor even if it is zero."""
    a, b = broadcast_together(a, a.like(b))
    if a.dtype.kind is Kind.UNSIGNED:
        return a.apply("remainder", b)
    rest, needs_correction = _truncated_remainder(a, b)
    if a.dtype.is_float:
        signed_zero = select(b < 0, a.like(-0.0), 0.0)
        rest = select(rest.equals(0), signed_zero, rest)
    return select(needs_correction, rest + b, rest)


def floor_divide(a: Traced, b: Traced) -> Traced:
    """`a // b`."""
    if a.dtype.is_float:
        return _floor_divide_floats(a.widened(), b.widened()).to(a.dtype)
    _, needs_correction = _truncated_remainder(a, b)
    return a / b - needs_correction.to(a.dtype)


def _floor_divide_floats(a: Traced, b: Traced) -> Traced:
    rest, needs_correction = _truncated_remainder(a, b)
    # Without its remainder the dividend is a whole multiple, so rounding cannot cross a whole number.
    nearly_whole = (a - rest) / b - needs_correction.to(a.dtype)
    below = nearly_whole.apply("floor")
    rounds_up = nearly_whole - below > 0.5
    whole = below + rounds_up.to(a.dtype)
    quotient = a / b
    with_signed_zero = select(whole.equals(0), quotient * 0, whole)
    return select(b.equals(0), quotient, with_signed_zero)


# Activations


def gelu(x: Traced) -> Traced:
    """`x` times the standard normal distribution function of `x`."""
    wide = x.widened()
    probability = ((wide * math.sqrt(0.5)).apply("erf") + 1) * 0.5
    return (wide * probability).to(x.dtype)


def softplus(x: Traced) -> Traced:
    """log(1 + exp(x)), which neither overflows for large x nor becomes zero for very negative x."""
    wide = wide_float(x)
    return (wide.maximum(0) + _log_one_plus_exp(-abs(wide))).to(x.dtype)


def log_add_exp(a: Traced, b: Traced) -> Traced:
    """log(exp(a) + exp(b)), without overflow."""
    gap = select(a.equals(b), 0, -abs(a - b))  # equal infinities have no difference
    return a.maximum(b) + _log_one_plus_exp(gap)


def _log_one_plus_exp(x: Traced) -> Traced:
    return x.apply("exponential").apply("log-plus-one")
