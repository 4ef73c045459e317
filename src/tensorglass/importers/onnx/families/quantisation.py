"""Linear quantisation, and products of quantised tensors, which are summed in s32."""

from typing import Any

from tensorglass.importers.onnx.arguments import numeric_dtype
from tensorglass.importers.onnx.families.casts import saturated
from tensorglass.importers.onnx.families.convolution import conv
from tensorglass.importers.onnx.half_precision import typed_like
from tensorglass.importers.onnx.registry import op
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import DType, Kind
from tensorglass.ir.errors import Error
from tensorglass.tracing.library import linalg
from tensorglass.tracing.library.movement import need_shape, repeat_each
from tensorglass.tracing.tracer import Traced, select


def _per_element(values: Traced, x: Traced, axis: int, block_size: int = 0) -> Traced:
    """Scales or zero points shaped to broadcast to `x`, from per-tensor, per-axis or blocked ones."""
    if block_size < 0:
        raise Error("block_size cannot be negative")
    if values.rank <= 1 and x.tracer.assume.equal(values.size, 1):
        return values.reshape(())
    axis = x.axis(axis)
    extent = x.shape[axis]
    if not block_size:
        values = need_shape(values, [extent], "a scale or a zero point")
        return values.reshape([extent, *[1] * (x.rank - axis - 1)])
    shape = [*x.shape[:axis], sizes.ceiling_divide(extent, block_size), *x.shape[axis + 1 :]]
    values = need_shape(values, shape, "a scale or a zero point")
    whole_blocks = [*shape[:axis], shape[axis] * block_size, *shape[axis + 1 :]]
    return repeat_each(values, axis, block_size).reshape(whole_blocks).slice(axis, 0, extent)


def _to_quantised(steps: Traced, zero: Traced | None, dtype: DType, saturate: int = 1) -> Traced:
    """Values that have been divided by their scale, rounded, shifted by the zero point and saturated."""
    steps = steps.widened()
    if not dtype.is_float:
        steps = steps.apply("round-nearest-even")
    if zero is not None:
        steps += zero.to(steps.dtype)
    if dtype.is_float and (saturate or dtype.bits < 8):
        return saturated(steps, dtype)
    return steps.to(dtype)


def _arithmetic_dtype(dtype: DType) -> DType:
    """The dtype in which to compute with a scale, which may be stored as an integer or a bare exponent."""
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
    dtype = dtypes.u8 if zero is None else zero.dtype
    if output_dtype:
        dtype = numeric_dtype(output_dtype)
    if zero is not None and zero.dtype is not dtype:
        raise Error(f"its zero point must be {dtype}, as its output is")
    working = _arithmetic_dtype(numeric_dtype(precision) if precision else scale.dtype)
    steps = x.to(working) / _per_element(scale, x, axis, block_size).to(working)
    if zero is not None:
        zero = _per_element(zero, x, axis, block_size)
    return _to_quantised(steps, zero, dtype, saturate)


@op("DequantizeLinear")
def _dequantise(
    x: Traced, scale: Traced, zero: Traced | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Traced:
    steps = x.to(dtypes.f32)
    if zero is not None:
        steps -= _per_element(zero.to(dtypes.f32), x, axis, block_size)
    result = steps * _per_element(scale.to(dtypes.f32), x, axis, block_size)
    dtype = numeric_dtype(output_dtype) if output_dtype else _arithmetic_dtype(scale.dtype)
    return typed_like(result, scale) if dtype is scale.dtype is dtypes.f16 else result.to(dtype)


@op("DynamicQuantizeLinear")
def _quantise_by_range(x: Traced) -> list[Traced]:
    """Quantise to u8 over the range of the data. Unlike the standard's body, it copes with all zeros."""
    least = x.reduce("minimum").minimum(0)
    greatest = x.reduce("maximum").maximum(0)
    scale = select(least.equals(greatest), 1, (greatest - least) / 255)
    zero = _to_quantised(-least / scale, None, dtypes.u8)
    return [_to_quantised(x / scale, zero, dtypes.u8), scale, zero]


def _centred(x: Traced, zero: Traced | None) -> Traced:
    """`x` less its zero point, exactly: as s32, or as f32 for an 8-bit float."""
    dtype = dtypes.s32 if x.dtype.kind in Kind.INTEGER else dtypes.f32
    if zero is None:
        return x.to(dtype)
    return x.to(dtype) - zero.to(dtype).stretch(x.shape)


def _for_rows(values: Traced, matrix: Traced) -> Traced:
    return _per_element(values, matrix, -2) if values.rank <= 1 else values


def _for_columns(values: Traced, matrix: Traced) -> Traced:
    return _per_element(values, matrix, -1) if values.rank <= 1 else values


@op("MatMulInteger")
def _integer_matmul(a: Traced, b: Traced, a_zero: Traced | None = None, b_zero: Traced | None = None) -> Traced:
    a = _centred(a, None if a_zero is None else _for_rows(a_zero, a))
    b = _centred(b, None if b_zero is None else _for_columns(b_zero, b))
    if a.dtype is not b.dtype:
        a, b = a.to(dtypes.f32), b.to(dtypes.f32)
    return linalg.matmul(a, b)


@op("ConvInteger")
def _integer_conv(
    x: Traced, w: Traced, x_zero: Traced | None = None, w_zero: Traced | None = None, **attributes: Any
) -> Traced:
    x = _centred(x, None if x_zero is None else x_zero.reshape(()))
    w = _centred(w, None if w_zero is None else _per_element(w_zero, w, 0))
    return conv(x, w, **attributes)


def _requantised(total: Traced, a_scale: Traced, b_scale: Traced, scale: Traced, zero: Traced) -> Traced:
    """Quantise a sum of products of two quantised tensors to the scale and the zero point of the result."""
    factor = a_scale.to(dtypes.f32) * b_scale.to(dtypes.f32) / scale.to(dtypes.f32)
    return _to_quantised(total.to(dtypes.f32) * factor.stretch(total.shape), zero.stretch(total.shape), zero.dtype)


@op("QLinearMatMul")
def _quantised_matmul(*inputs: Traced) -> Traced:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    total = _integer_matmul(a, b, a_zero, b_zero)
    row_scales = _for_rows(a_scale, a)
    column_scales = _for_columns(b_scale, b)
    # The product with a vector lacks the axis that the vector lacks.
    if b.rank == 1 and row_scales.rank:
        row_scales = row_scales.squeeze(-1)
    if a.rank == 1 and column_scales.rank > 1:
        column_scales = column_scales.squeeze(-2)
    return _requantised(total, row_scales, column_scales, scale.reshape(()), zero.reshape(()))


@op("QLinearConv")
def _quantised_conv(*inputs: Traced, **attributes: Any) -> Traced:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *biases = inputs
    total = _integer_conv(x, w, x_zero, w_zero, **attributes)
    if biases and biases[0] is not None:
        total += _per_element(biases[0], total, 1)
    channel_scales = _per_element(w_scale, total, 1)
    return _requantised(total, x_scale.reshape(()), channel_scales, scale.reshape(()), zero.reshape(()))
