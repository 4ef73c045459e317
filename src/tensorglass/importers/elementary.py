"""Elementwise functions that take several primitives to get right."""

import math
import operator
from functools import reduce

from tensorglass.importers.traced import Operand, Traced, select, together
from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import DType, Kind
from tensorglass.ir.errors import Error

_MOST_FACTORS = 4
"""Each multiplication rounds, so a higher power is more accurate as the primitive."""


def wide_float(x: Traced) -> Traced:
    """In f32 or wider. Integers are refused, since they would truncate each coefficient that they meet."""
    if not x.dtype.is_float:
        raise Error(f"it needs floats, not {x.dtype}")
    return x.widened()


def scaled(x: Traced, factor: float) -> Traced:
    if factor == 1:
        return x
    if x.dtype.is_float or (factor % 1 == 0 and x.dtype.range[0] <= factor <= x.dtype.range[1]):
        return x * factor
    return (x.to(dtypes.f64) * factor).to(x.dtype)


def power(base: Traced, exponent: Operand) -> Traced:
    """In the dtype of the base, whatever that of the exponent."""
    if not isinstance(exponent, Traced):
        exponent = base.context.number(exponent, dtypes.f64 if isinstance(exponent, float) else dtypes.s64)
    known = exponent.known() if exponent.size == 1 else None
    if known is not None and (simple := _simple_power(base.widened(), float(known.item()))) is not None:
        return together(simple.to(base.dtype), exponent)[0]
    dtype = _dtype_for_power(base.widened().dtype, exponent.widened().dtype)
    if known is not None and base.dtype.is_float and abs(float(known.item())) < 2**24:
        dtype = base.widened().dtype
    return base.to(dtype).apply("power", exponent.to(dtype)).to(base.dtype)


def _dtype_for_power(base: DType, exponent: DType) -> DType:
    """One that holds both: an exponent that is rounded may turn from odd to even."""
    if base is exponent:
        return base
    return dtypes.f64 if base.is_float or exponent.is_float else dtypes.s64


def _simple_power(x: Traced, exponent: float) -> Traced | None:
    if exponent in range(1, _MOST_FACTORS + 1):
        return reduce(operator.mul, [x] * int(exponent))
    if x.dtype.is_float and exponent == -1:
        return 1 / x
    if x.dtype.is_float and abs(exponent) == 0.5:  # a power, unlike a root, ignores the sign of zero and infinity
        return select(x.equals(-math.inf), math.inf, x + 0.0).apply("sqrt" if exponent > 0 else "rsqrt")
    return None


def remainder(a: Traced, b: Operand) -> Traced:
    """With the sign of the divisor, as in Python, even if it is zero."""
    a, b = together(a, a.like(b))
    if a.dtype.kind is Kind.UNSIGNED:
        return a.apply("remainder", b)
    return a.surface("remainder", b)


def softplus(x: Traced) -> Traced:
    """log(1 + exp(x)), which neither overflows for large x nor becomes zero for very negative x."""
    wide = wide_float(x)
    return (wide.maximum(0) + (-abs(wide)).apply("exponential").apply("log-plus-one")).to(x.dtype)


def log_add_exp(a: Traced, b: Traced) -> Traced:
    gap = select(a.equals(b), 0, -abs(a - b))  # equal infinities have no difference
    return a.maximum(b) + gap.apply("exponential").apply("log-plus-one")
