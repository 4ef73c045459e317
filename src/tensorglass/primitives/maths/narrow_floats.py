"""Conversion to and from floats of fewer than 32 bits, by integer arithmetic on their bits.

So they need no support from the machine. A *code* is the bit pattern of a narrow float, as an unsigned integer. Each
format's special codes are learnt from ml_dtypes. `tests/primitives/test_special_values.py` checks the rounding.
"""

from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, DType, Kind
from tensorglass.primitives.scalar import Scalar, constant, select

_F32_MANTISSA_BITS = 23
_F32_MIN_EXPONENT = -126
_F32_EXPONENT_MASK = 0xFF << _F32_MANTISSA_BITS
_F32_NAN = 0x7FC00000


@dataclass(frozen=True)
class _Encoding:
    """How a narrow float format lays out its bits, and which special values it has."""

    mantissa_bits: int
    min_exponent: int
    """The exponent of the smallest normal number."""
    sign: int
    """The mask of the sign bit, or 0 if there is none."""
    greatest: int
    """The code of the greatest finite number."""
    overflow: int
    """The code that infinity becomes: infinity, NaN or the greatest number, whichever the format has first."""
    nan: int
    """The code that NaN becomes."""
    negative_zero: int
    """The code that -0 becomes. It is 0 in the formats that use the sign bit alone for NaN."""
    has_infinity: bool
    has_zero: bool


@cache
def _encoding(dtype: DType) -> _Encoding:
    def rounded(value: float) -> Array:
        with np.errstate(all="ignore"):
            return np.array(value, np.float32).astype(dtype.numpy)

    def code(value: float) -> int:
        return int(rounded(value).view(f"u{dtype.bytes}"))

    info = ml_dtypes.finfo(dtype.numpy)
    is_signed = float(info.min) < 0
    return _Encoding(
        mantissa_bits=info.nmant,
        min_exponent=info.minexp,
        sign=1 << (dtype.bits - 1) if is_signed else 0,
        greatest=code(float(info.max)),
        overflow=code(np.inf),
        nan=code(np.nan),
        negative_zero=code(-0.0),
        has_infinity=float(rounded(np.inf)) == np.inf,
        has_zero=float(rounded(0)) == 0,
    )


def rounded_to(value: Array, dtype: DType) -> Array:
    """An array rounded to a narrow float, as `narrow` does it. A format without NaN turns any NaN into -0."""
    form = _encoding(dtype)
    lacks_nan = form.sign and form.nan == form.negative_zero
    if lacks_nan:
        value = np.where(np.isnan(value), -0.0, value)
    return value.astype(dtype.numpy)


def widen(x: Scalar) -> Scalar:
    """A narrow float as an f32, which is exact."""
    form = _encoding(x.dtype)
    code = x.view(dtypes.unsigned(8 * x.dtype.bytes)).to(dtypes.unsigned(32))
    if x.dtype is dtypes.bf16:  # the upper half of an f32
        return (code << 16).view(dtypes.f32)

    magnitude = code & (form.sign - 1) if form.sign else code
    aligned = magnitude << (_F32_MANTISSA_BITS - form.mantissa_bits)
    if form.has_zero:
        # Multiplying moves the exponent to the new bias, and normalises subnormals on the way.
        rebiased = aligned.view(dtypes.f32) * 2.0 ** (form.min_exponent - _F32_MIN_EXPONENT)
        bits = rebiased.view(code.dtype)
    else:
        bits = select(code.equals(0), 1 << 22, aligned)  # e8m0, whose least value is a subnormal of f32

    not_finite = aligned | _F32_EXPONENT_MASK if form.has_infinity else code.like(_F32_NAN)
    bits = select(magnitude > form.greatest, not_finite, bits)
    if form.sign and not form.negative_zero:
        bits = select(code.equals(form.sign), _F32_NAN, bits)
    sign = (code & form.sign) << (32 - x.dtype.bits)
    return (bits | sign).view(dtypes.f32)


def narrow(x: Scalar, target: DType) -> Scalar:
    """An integer, an f32 or an f64 as a narrow float, correctly rounded: to nearest, with ties to even."""
    form = _encoding(target)
    x = _rounded_to_odd(x)
    magnitude = _rounded_magnitude(x, target, form)
    is_negative = x.view(dtypes.signed(x.dtype.bits)) < 0
    if form.sign:
        has_sign = is_negative if form.negative_zero else is_negative & ~magnitude.equals(0)
        magnitude = select(x.is_nan(), form.nan, magnitude)
        code = select(has_sign, magnitude | form.sign, magnitude)
    else:
        is_out_of_domain = x < 0 if form.has_zero else x <= 0
        code = select(x.is_nan() | is_out_of_domain, form.nan, magnitude)
    return code.to(dtypes.unsigned(8 * target.bytes)).view(target)


def _rounded_to_odd(x: Scalar) -> Scalar:
    """A number as an f32, rounded to odd: if it is inexact, to the neighbour whose last bit is set.

    This avoids double rounding. That neighbour is never a tie of a narrower format, nor across one, so rounding it
    again gives what rounding the number directly would.
    """
    if x.dtype is dtypes.f32 or x.dtype.bits <= 16:
        return x.to(dtypes.f32)
    if x.dtype.kind in Kind.INTEGER and x.dtype.bits == 64:
        # An f64 may have no room for the lowest 11 bits, so the next one becomes a sticky bit for them.
        sticky = (x | ((x & 0x7FF) + 0x7FF)) & ~0x7FF
        fits = (x < 2**53) & (x > -(2**53)) if x.dtype.kind is Kind.SIGNED else x < 2**53
        x = select(fits, x, sticky)
    exact = x.to(dtypes.f64)
    nearest = exact.to(dtypes.f32)
    bits = nearest.view(dtypes.unsigned(32))
    rounded = nearest.to(dtypes.f64)
    truncated = select(abs(rounded) > abs(exact), bits - 1, bits)
    return select(rounded.equals(exact), bits, truncated | 1).view(dtypes.f32)


def shift_right_to_even(bits: Scalar, count: int) -> Scalar:
    """An unsigned integer divided by 2**count, rounded to nearest with ties to even.

    On the bits of a float this rounds the mantissa, and a carry rightly raises the exponent.
    """
    lowest_kept = (bits >> count) & 1
    just_under_half = (1 << (count - 1)) - 1
    return (bits + lowest_kept + just_under_half) >> count


def _rounded_magnitude(x: Scalar, target: DType, form: _Encoding) -> Scalar:
    """The code of `abs(x)` in the target format, for an f32 that is not NaN."""
    bits = abs(x).view(dtypes.unsigned(32))
    dropped = _F32_MANTISSA_BITS - form.mantissa_bits
    if not form.has_zero:  # with no mantissa there is no even side, and ties go up
        half = 1 << (dropped - 1)
        code = ((bits + half) >> dropped).apply("minimum", form.overflow)
        return select(bits < 3 << (dropped - 2), 0, code)  # the least value is a subnormal of f32

    rounded = shift_right_to_even(bits, dropped)
    if target is dtypes.bf16:  # it has the exponents of f32
        return rounded
    rebiased = rounded - ((form.min_exponent - _F32_MIN_EXPONENT) << form.mantissa_bits)
    normal = select(rebiased > form.greatest, form.overflow, rebiased)
    # Beside this number, floats are spaced like the narrow subnormals, so adding it rounds to them.
    magic = constant(2.0 ** (form.min_exponent + dropped), x.dtype)
    subnormal = (abs(x) + magic).view(bits.dtype) - magic.view(bits.dtype)
    return select(abs(x) < 2.0**form.min_exponent, subnormal, normal)
