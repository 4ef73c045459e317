"""Converting to and from floats of fewer than 32 bits, with integer arithmetic on their bits.

So they need no support from the machine. Each format's special codes are learnt from ml_dtypes.
"""

from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, DType, Kind
from tensorglass.primitives.scalar import Scalar, constant, select


@dataclass(frozen=True)
class _Format:
    mantissa: int
    least_exponent: int
    """That of the smallest normal number."""
    sign: int
    """The sign bit, or 0 if there is none."""
    greatest: int
    """This and the rest are codes."""
    overflow: int
    nan: int
    negative_zero: int
    has_infinity: bool
    has_zero: bool


@cache
def _format(dtype: DType) -> _Format:
    def rounded(value: float) -> Array:
        with np.errstate(all="ignore"):
            return np.array(value, np.float32).astype(dtype.numpy)

    def code(value: float) -> int:
        return int(rounded(value).view(f"u{dtype.bytes}"))

    info = ml_dtypes.finfo(dtype.numpy)
    sign = 1 << dtype.bits - 1 if float(info.min) < 0 else 0
    codes = code(float(info.max)), code(np.inf), code(np.nan), code(-0.0)
    return _Format(info.nmant, info.minexp, sign, *codes, float(rounded(np.inf)) == np.inf, float(rounded(0)) == 0)


def rounded_to(value: Array, dtype: DType) -> Array:
    """What `narrow` gives, in NumPy. A format without NaN turns it into -0, whichever sign it had."""
    form = _format(dtype)
    lacks_nan = form.sign and form.nan == form.negative_zero
    return (np.where(np.isnan(value), -0.0, value) if lacks_nan else value).astype(dtype.numpy)


def widen(x: Scalar) -> Scalar:
    """As f32."""
    form, bits = _format(x.dtype), x.view(dtypes.unsigned(8 * x.dtype.bytes)).to(dtypes.unsigned(32))
    if x.dtype is dtypes.bf16:
        return (bits << 16).view(dtypes.f32)
    magnitude = bits & form.sign - 1 if form.sign else bits
    moved = magnitude << 23 - form.mantissa
    if form.has_zero:
        # Multiplying moves the exponent to the new bias, and normalises subnormals on the way.
        value = (moved.view(dtypes.f32) * 2.0 ** (form.least_exponent + 126)).view(bits.dtype)
    else:
        value = select(bits.equals(0), 1 << 22, moved)  # e8m0, whose least value is a subnormal of f32
    special = moved | 0xFF << 23 if form.has_infinity else bits.like(0x7FC00000)
    value = select(magnitude > form.greatest, special, value)
    if form.sign and not form.negative_zero:
        value = select(bits.equals(form.sign), 0x7FC00000, value)
    return (value | (bits & form.sign) << 32 - x.dtype.bits).view(dtypes.f32)


def narrow(x: Scalar, target: DType) -> Scalar:
    """An integer, an f32 or an f64, rounded once, to nearest even."""
    form, x = _format(target), _rounded_to_odd(x)
    magnitude = _rounded_magnitude(x, target, form)
    is_negative = x.view(dtypes.signed(x.dtype.bits)) < 0
    if form.sign:
        has_sign = is_negative if form.negative_zero else is_negative & ~magnitude.equals(0)
        magnitude = select(x.is_nan(), form.nan, magnitude)
        code = select(has_sign, magnitude | form.sign, magnitude)
    else:
        code = select(x.is_nan() | ((x < 0) if form.has_zero else (x <= 0)), form.nan, magnitude)
    return code.to(dtypes.unsigned(8 * target.bytes)).view(target)


def _rounded_to_odd(x: Scalar) -> Scalar:
    """As f32, where a value that lies between two takes the one whose last bit is set.

    That one is never a tie of a narrower format, nor across one, so rounding it again is as good as rounding once.
    """
    if x.dtype is dtypes.f32 or x.dtype.bits <= 16:
        return x.to(dtypes.f32)
    if x.dtype.kind in Kind.INTEGER and x.dtype.bits == 64:
        # An f64 may have no room for the lowest 11 bits, so the next one records whether any of them is set.
        sticky = (x | (x & 0x7FF) + 0x7FF) & ~0x7FF
        fits = (x < 2**53) & (x > -(2**53)) if x.dtype.kind is Kind.SIGNED else x < 2**53
        x = select(fits, x, sticky)
    exact = x.to(dtypes.f64)
    nearest = exact.to(dtypes.f32)
    bits, rounded = nearest.view(dtypes.unsigned(32)), nearest.to(dtypes.f64)
    truncated = select(abs(rounded) > abs(exact), bits - 1, bits)
    return select(rounded.equals(exact), bits, truncated | 1).view(dtypes.f32)


def _rounded_magnitude(x: Scalar, target: DType, form: _Format) -> Scalar:
    wide, bits = np.finfo(x.dtype.numpy), abs(x).view(dtypes.unsigned(x.dtype.bits))
    dropped = wide.nmant - form.mantissa
    if not form.has_zero:  # with no mantissa there is no even side, and ties go up
        code = (bits + (1 << dropped - 1) >> dropped).apply("minimum", form.overflow)
        return select(bits < 3 << dropped - 2, 0, code)  # the least value is a subnormal of f32
    rounded = bits + (bits >> dropped & 1) + ((1 << dropped - 1) - 1) >> dropped
    if target is dtypes.bf16:
        return rounded
    normal = rounded - (form.least_exponent - wide.minexp << form.mantissa)
    # Beside this number, floats are spaced like the narrow subnormals, so adding it rounds to them.
    magic = constant(2.0 ** (form.least_exponent + dropped), x.dtype)
    subnormal = (abs(x) + magic).view(bits.dtype) - magic.view(bits.dtype)
    return select(abs(x) < 2.0**form.least_exponent, subnormal, select(normal > form.greatest, form.overflow, normal))
