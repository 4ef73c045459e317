"""Changing the element type, by value or by bits."""

import math

import ml_dtypes

from tensorglass.importers.onnx.arguments import numeric_dtype
from tensorglass.importers.onnx.registry import op
from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import DType, Kind
from tensorglass.ir.errors import Error
from tensorglass.ir.types import TensorType
from tensorglass.tracing.tracer import Traced, select

_E8M0 = dtypes.DTYPES["f8e8m0fnu"]
"""A float that is only an exponent, biased by 127. Its 255 is NaN."""
_CARRIES = {"down": 0, "nearest": 1 << 51, "up": (1 << 52) - 1}
"""What to add to the bits of an f64, so that its exponent is that of the rounded number."""


def saturated(x: Traced, dtype: DType) -> Traced:
    """Convert to a narrow float, with the greatest finite value for all that is too large."""
    greatest = float(ml_dtypes.finfo(dtype.numpy).max)
    wide = x if x.dtype is dtypes.f64 else x.to(dtypes.f32)  # f32 in between would round an f64 twice
    return wide.maximum(-greatest).minimum(greatest).to(dtype)


def _cast(x: Traced, dtype: DType, version: int, saturate: int, round_mode: str) -> Traced:
    if x.dtype is dtype:
        return x
    if dtype is _E8M0:
        return _to_e8m0(x.to(dtypes.f64), round_mode, saturate)
    if saturate and dtype.is_float and dtype.bits == 8:
        # Before version 24, an infinity became NaN in the formats that have none.
        if version < 24 and dtype.name.endswith("fnuz") and x.dtype.is_float:
            x = select(x.apply("is-finite"), x.widened(), math.nan)
        return saturated(x, dtype)
    if x.dtype.is_float and dtype.kind in Kind.INTEGER and dtype.bits < 32:
        return _to_short_integer(x.to(dtypes.s32), dtype)
    return x.to(dtype)


def _to_short_integer(whole: Traced, dtype: DType) -> Traced:
    """Narrow an s32. The standard leaves overflow open: as in ml_dtypes, whole bytes wrap, and fewer bits give 0."""
    if dtype.bits < 8:
        least, greatest = dtype.range
        whole = select((whole >= least) & (whole <= greatest), whole, 0)
    return whole.to(dtype)


def _to_e8m0(x: Traced, round_mode: str, saturate: int) -> Traced:
    if round_mode not in _CARRIES:
        raise Error(f"round_mode must be up, down or nearest, not {round_mode}")
    magnitude = abs(x)
    clamped = magnitude.maximum(2.0**-127).minimum(2.0**127)
    bits = _bitcast(clamped, dtypes.s64) + _CARRIES[round_mode]
    exponent = bits.apply("shift-right-logical", 52) - 1023
    # Without saturation, a magnitude that is out of range becomes NaN too.
    is_nan = magnitude.differs(magnitude if saturate else clamped)
    return _bitcast(select(is_nan, 255, exponent + 127).to(dtypes.u8), _E8M0)


def _bitcast(x: Traced, dtype: DType) -> Traced:
    return x.primitive("bitcast-convert", type=TensorType(dtype, x.shape))


@op("Cast", since=6)
def _cast_to(x: Traced, *, to: int, saturate: int = 1, round_mode: str = "up", version: int) -> Traced:
    return _cast(x, numeric_dtype(to), version, saturate, round_mode)


@op("CastLike")
def _cast_like(x: Traced, model: Traced, *, saturate: int = 1, round_mode: str = "up", version: int) -> Traced:
    return _cast(x, model.dtype, version, saturate, round_mode)


@op("BitCast")
def _bit_cast(x: Traced, *, to: int) -> Traced:
    dtype = numeric_dtype(to)
    source, target = _stored_as(x.dtype), _stored_as(dtype)
    if source.bits != target.bits:
        raise Error(f"{dtype} has another number of bits")
    return _bitcast(x.to(source), target).to(dtype)


def _stored_as(dtype: DType) -> DType:
    return dtypes.u8 if dtype is dtypes.pred else dtype
