"""Tensors that are made from numbers. Those that PyTorch leaves uninitialised are zeros."""

import math
from typing import Any

from tensorglass.importers.aten.promotion import Value, as_tensor, check_fits, converted, for_arithmetic
from tensorglass.importers.aten.registry import op
from tensorglass.importers.context import Context
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import DType, Kind
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Polynomial, Shape, Size
from tensorglass.ir.types import TensorType
from tensorglass.tracing.library.ranges import float_range_length, integer_range_length
from tensorglass.tracing.tracer import Traced, Tracer, select


@op("full", "prims::full")
def _full(shape: Shape, value: Value, *, context: Context, result: TensorType) -> Traced:
    if not all(context.assume.at_most(0, extent) for extent in shape):
        raise Error(f"{list(shape)} has a negative size")
    return _filled(context, shape, value, result.dtype)


def _filled(tracer: Tracer, shape: Shape, value: Value, dtype: DType) -> Traced:
    if not (dtype.is_narrow_float and sizes.product(shape) == 1):  # PyTorch lets a lone element round to infinity
        check_fits(value, dtype)
    return as_tensor(tracer, value, dtype).stretch(shape)


@op("full_like", "fill", "copy", "prims::fill")
def _full_like(x: Traced, value: Value, *, result: TensorType) -> Traced:
    return _filled(x.tracer, x.shape, value, result.dtype)


@op("empty", "empty_strided", "empty_permuted", "prims::empty_strided", "prims::empty_permuted", "_efficientzerotensor")
def _empty(shape: Shape, *_: Any, context: Context, result: TensorType) -> Traced:
    return _full(shape, 0, context=context, result=result)


op("scalar_tensor", "prims::scalar_tensor")(lambda value, context, result: as_tensor(context, value, result.dtype))
op("sym_size.int")(lambda x, axis: x.tracer.number(x.shape[axis]))


@op("arange.start_step")
def _range(start: Value, end: Value, step: Value, *, context: Context, result: TensorType) -> Traced:
    """`arange`. PyTorch truncates the bounds before it counts the elements for s64, but after for other integers."""
    bounds = [_truncated(x) if result.dtype is dtypes.s64 else x for x in (start, end, step)]
    return _progression(context, start, step, _length(context, *bounds), result.dtype)


@op("range.step")
def _closed_range(start: Value, end: Value, step: Value, *, context: Context, result: TensorType) -> Traced:
    return _progression(context, start, step, result.shape[0], result.dtype)


def _truncated(bound: Value) -> Value:
    if isinstance(bound, Traced):
        return bound.to(dtypes.s64)
    return int(bound) if isinstance(bound, float) else bound


def _progression(context: Context, start: Value, step: Value, length: Size, dtype: DType) -> Traced:
    wide = dtypes.s64 if dtype.kind in Kind.INTEGER else dtypes.f64
    return as_tensor(context, start, wide) + context.iota([length], dtype=wide) * as_tensor(context, step, wide)


def _length(context: Context, *bounds: Value) -> Size:
    """The length of a range, whose bounds may be sizes, floats, or tensors that break the graph."""
    start, end, step = (x.sizes()[0] if isinstance(x, Traced) and not x.dtype.is_float else x for x in bounds)
    if isinstance(start, int | Polynomial) and isinstance(end, int | Polynomial) and isinstance(step, int | Polynomial):
        return integer_range_length(context, end - start, step)
    if isinstance(start, int | float) and isinstance(end, int | float) and isinstance(step, int | float):
        return math.ceil((end - start) / step)
    first, last, stride = (as_tensor(context, x, dtypes.f64) for x in bounds)
    return float_range_length(first, last, stride)


@op("linspace")
def _evenly_spaced(start: Value, end: Value, count: Size, *, context: Context, result: TensorType) -> Traced:
    """`linspace`. Each half counts from its own end, so both ends are exact. For integers, the ends are truncated."""
    wide = dtypes.c128 if result.dtype.kind is Kind.COMPLEX else dtypes.f64
    first, last = (for_arithmetic(context, x, result.dtype).to(wide) for x in (start, end))
    places = context.iota([count])
    gaps = context.number(count - 1)
    step = (last - first) / gaps.maximum(1).to(wide)
    is_early = places < context.number(count // 2)
    origin = select(is_early, first, last)
    steps = select(is_early, places, places - gaps).to(wide)
    # Fused, as in PyTorch's kernel, since one more rounding can change which integer a value truncates to.
    values = steps.apply("multiply-add", step, origin) if wide.is_float else steps * step + origin
    return converted(select(places.equals(0), first, values), result.dtype)


@op("prims::iota")
def _iota(length: Size, *, start: Size, step: Size, context: Context) -> Traced:
    return context.iota([length]) * step + start
