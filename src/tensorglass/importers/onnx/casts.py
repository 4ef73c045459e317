"""Changing the element type, by value or by bits."""

import math

import ml_dtypes

from tensorglass.importers.onnx.registry import op
from tensorglass.importers.onnx.tensors import STRING, dtype_of
from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import DType, Kind
from tensorglass.ir.errors import Error
from tensorglass.ir.types import TensorType
from tensorglass.tracing.tracer import Traced, select

_POWERS_OF_TWO = dtypes.DTYPES["f8e8m0fnu"]
_CARRIES = {"down": 0, "nearest": 1 << 51, "up": (1 << 52) - 1}
"""What to add to the bits of an f64, so that its exponent is that of the rounded number."""


def numeric(number: int) -> DType:
    if (dtype := dtype_of(number)) is STRING:
        raise Error("strings are not supported")
    return dtype


def saturated(x: Traced, dtype: DType) -> Traced:
    """As a narrow float, where all that is too large becomes the greatest finite value."""
    greatest = float(ml_dtypes.finfo(dtype.numpy).max)
    wide = x if x.dtype is dtypes.f64 else x.to(dtypes.f32)  # f32 in between would round an f64 twice
    return wide.maximum(-greatest).minimum(greatest).to(dtype)


def _cast(x: Traced, dtype: DType, version: int, saturate: int, round_mode: str) -> Traced:
    if x.dtype is dtype:
        return x
    if dtype is _POWERS_OF_TWO:
        return _power_of_two(x.to(dtypes.f64), round_mode, saturate)
    if saturate and dtype.is_float and dtype.bits == 8:
        if version < 24 and dtype.name.endswith("fnuz") and x.dtype.is_float:  # where infinity became NaN
            x = select(x.apply("is-finite"), x.widened(), math.nan)
        return saturated(x, dtype)
    if x.dtype.is_float and dtype.kind in Kind.INTEGER and dtype.bits < 32:
        return _short_integer(x.to(dtypes.s32), dtype)
    return x.to(dtype)


def _short_integer(whole: Traced, dtype: DType) -> Traced:
    """The standard leaves overflow open. As in NumPy and ml_dtypes, it wraps for whole bytes and else gives 0."""
    least, greatest = dtype.range
    return (whole if dtype.bits >= 8 else select((whole >= least) & (whole <= greatest), whole, 0)).to(dtype)


def _power_of_two(x: Traced, round_mode: str, saturate: int) -> Traced:
    if round_mode not in _CARRIES:
        raise Error(f"round_mode must be up, down or nearest, not {round_mode}")
    size = abs(x)
    inside = size.maximum(2.0**-127).minimum(2.0**127)
    exponent = (bits_as(inside, dtypes.s64) + _CARRIES[round_mode]).apply("shift-right-logical", 52) - 1023
    is_nan = size.differs(size if saturate else inside)
    return bits_as(select(is_nan, 255, exponent + 127).to(dtypes.u8), _POWERS_OF_TWO)


def bits_as(x: Traced, dtype: DType) -> Traced:
    return x.primitive("bitcast-convert", type=TensorType(dtype, x.shape))


@op("Cast", since=6)
def _cast_to(x: Traced, *, to: int, saturate: int = 1, round_mode: str = "up", version: int) -> Traced:
    return _cast(x, numeric(to), version, saturate, round_mode)


@op("CastLike")
def _cast_like(x: Traced, model: Traced, *, saturate: int = 1, round_mode: str = "up", version: int) -> Traced:
    return _cast(x, model.dtype, version, saturate, round_mode)


@op("BitCast")
def _bit_cast(x: Traced, *, to: int) -> Traced:
    source, target = (dtypes.u8 if dtype is dtypes.pred else dtype for dtype in (x.dtype, numeric(to)))
    if source.bits != target.bits:
        raise Error(f"{numeric(to)} has another number of bits")
    return bits_as(x.to(source), target).to(numeric(to))
