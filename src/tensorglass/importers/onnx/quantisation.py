"""Linear quantisation, and products of quantised tensors, which are summed in s32."""

from typing import Any

from tensorglass.importers.onnx.casts import numeric, saturated
from tensorglass.importers.onnx.convolution import conv
from tensorglass.importers.onnx.registry import op
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import DType, Kind
from tensorglass.ir.errors import Error
from tensorglass.tracing.library import indexing, linalg
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.tracer import Traced, select


def _spread(values: Traced, x: Traced, axis: int, block_size: int = 0) -> Traced:
    """A scale or a zero point for each element of `x`, from one for all, for each slice or for each block."""
    if block_size < 0:
        raise Error("block_size cannot be negative")
    if values.rank <= 1 and x.tracer.assume.equal(values.size, 1):
        return values.reshape(())
    extent = x.shape[axis := x.axis(axis)]
    if not block_size:
        values = need_shape(values, [extent], "a scale or a zero point")
        return values.reshape([extent, *[1] * (x.rank - axis - 1)])
    shape = [*x.shape[:axis], sizes.ceiling_divide(extent, block_size), *x.shape[axis + 1 :]]
    values = need_shape(values, shape, "a scale or a zero point")
    return indexing.gather(values, [axis], [x.tracer.iota([extent]) / block_size], axis)


def _rounded(steps: Traced, zero: Traced | None, dtype: DType, saturate: int = 1) -> Traced:
    steps = steps.widened() if dtype.is_float else steps.widened().apply("round-nearest-even")
    steps = steps if zero is None else steps + zero.to(steps.dtype)
    return saturated(steps, dtype) if dtype.is_float and (saturate or dtype.bits < 8) else steps.to(dtype)


def _computable(dtype: DType) -> DType:
    """Scales may be stored as integers or as bare exponents."""
    return dtype if dtype.is_float and dtype.bits >= 16 else dtypes.f32


@op("QuantizeLinear")
def _quantise(
    x: Traced,
    scale: Traced,
    zero: Traced | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    saturate: int = 1,
    output_dtype: int = 0,
    precision: int = 0,
) -> Traced:
    dtype = numeric(output_dtype) if output_dtype else dtypes.u8 if zero is None else zero.dtype
    if zero is not None and zero.dtype is not dtype:
        raise Error(f"its zero point must be {dtype}, as its output is")
    exact = _computable(numeric(precision) if precision else scale.dtype)
    steps = x.to(exact) / _spread(scale, x, axis, block_size).to(exact)
    return _rounded(steps, None if zero is None else _spread(zero, x, axis, block_size), dtype, saturate)


@op("DequantizeLinear")
def _dequantise(
    x: Traced, scale: Traced, zero: Traced | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Traced:
    steps = x.to(dtypes.f32)
    steps = steps if zero is None else steps - _spread(zero, x, axis, block_size).to(dtypes.f32)
    result = steps * _spread(scale, x, axis, block_size).to(dtypes.f32)
    return result.to(numeric(output_dtype) if output_dtype else _computable(scale.dtype))


@op("DynamicQuantizeLinear")
def _quantise_by_range(x: Traced) -> list[Traced]:
    """Unlike the standard's body, it does not divide by zero when all elements are zero."""
    least, greatest = x.reduce("minimum").minimum(0), x.reduce("maximum").maximum(0)
    scale = select(least.equals(greatest), 1, (greatest - least) / 255)
    zero = _rounded(-least / scale, None, dtypes.u8)
    return [_rounded(x / scale, zero, dtypes.u8), scale, zero]


def _centred(x: Traced, zero: Traced | None) -> Traced:
    """Exactly: as s32, or as f32 if it is an 8-bit float."""
    dtype = dtypes.s32 if x.dtype.kind in Kind.INTEGER else dtypes.f32
    return x.to(dtype) if zero is None else x.to(dtype) - zero.to(dtype).stretch(x.shape)


def _for_rows(values: Traced, matrix: Traced) -> Traced:
    return _spread(values, matrix, -2) if values.rank <= 1 else values


def _for_columns(values: Traced, matrix: Traced) -> Traced:
    return _spread(values, matrix, -1) if values.rank <= 1 else values


@op("MatMulInteger")
def _matmul(a: Traced, b: Traced, a_zero: Traced | None = None, b_zero: Traced | None = None) -> Traced:
    a = _centred(a, None if a_zero is None else _for_rows(a_zero, a))
    b = _centred(b, None if b_zero is None else _for_columns(b_zero, b))
    return linalg.matmul(*((a, b) if a.dtype is b.dtype else (a.to(dtypes.f32), b.to(dtypes.f32))))


@op("ConvInteger")
def _conv(x: Traced, w: Traced, x_zero: Traced | None = None, w_zero: Traced | None = None, **sliding: Any) -> Traced:
    x = _centred(x, None if x_zero is None else x_zero.reshape(()))
    return conv(x, _centred(w, None if w_zero is None else _spread(w_zero, w, 0)), **sliding)


def _requantised(total: Traced, first: Traced, second: Traced, scale: Traced, zero: Traced) -> Traced:
    """From a sum of products, the scales of its two factors, and the scale and the zero point of the result."""
    factor = first.to(dtypes.f32) * second.to(dtypes.f32) / scale.to(dtypes.f32)
    return _rounded(total.to(dtypes.f32) * factor.stretch(total.shape), zero.stretch(total.shape), zero.dtype)


@op("QLinearMatMul")
def _quantised_matmul(*inputs: Traced) -> Traced:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    total = _matmul(a, b, a_zero, b_zero)
    rows, columns = _for_rows(a_scale, a), _for_columns(b_scale, b)
    rows = rows.squeeze(-1) if b.rank == 1 and rows.rank else rows  # the product lacks the axis that a vector does
    columns = columns.squeeze(-2) if a.rank == 1 and columns.rank > 1 else columns
    return _requantised(total, rows, columns, scale.reshape(()), zero.reshape(()))


@op("QLinearConv")
def _quantised_conv(*inputs: Traced, **sliding: Any) -> Traced:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *biases = inputs
    total = _conv(x, w, x_zero, w_zero, **sliding)
    for bias in (bias for bias in biases if bias is not None):
        total += _spread(bias, total, 1)
    return _requantised(total, x_scale.reshape(()), _spread(w_scale, total, 1), scale.reshape(()), zero.reshape(()))
