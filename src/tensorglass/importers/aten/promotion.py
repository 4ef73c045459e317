"""PyTorch's rules for mixing dtypes and numbers, and for axes of scalars."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from tensorglass.importers.aten.registry import op
from tensorglass.importers.aten.tensors import TORCH_DTYPES, dtype_of
from tensorglass.importers.context import Context
from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, DType, Kind
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Polynomial
from tensorglass.ir.types import TensorType
from tensorglass.tracing.tracer import Traced, Tracer

Value: TypeAlias = Traced | Polynomial | float | Array
"""A tensor or a number. An array holds a complex number."""


def converted(x: Traced, dtype: DType) -> Traced:
    """A float wraps into a short integer, where the primitive would saturate."""
    if x.dtype is dtype:
        return x
    if dtype is dtypes.pred:
        return x.differs(0)
    is_short = x.dtype.is_float and dtype.kind in Kind.INTEGER and dtype.bits < 32
    return (x.to(dtypes.s64) if is_short else x).to(dtype)


def as_tensor(tracer: Tracer, value: Value, dtype: DType) -> Traced:
    if isinstance(value, Traced):
        return converted(value, dtype)
    if isinstance(value, Polynomial):
        return converted(tracer.number(value), dtype)
    return tracer.constant(value, dtype) if dtype.kind in Kind.INEXACT else converted(tracer.constant(value), dtype)


def check_fits(value: Any, dtype: DType) -> None:
    """Refuse a number that PyTorch will not fill a tensor with. A negative one may wrap into an unsigned dtype."""
    if not isinstance(value, int | float):
        return
    if dtype.kind in Kind.INTEGER:
        least, greatest = dtype.range
        fits = (least or -greatest) <= value <= greatest
    else:
        fits = not dtype.is_float or not math.isfinite(value) or abs(value) <= torch.finfo(TORCH_DTYPES[dtype]).max
    if not fits:
        raise Error(f"the value {value} cannot be converted to {dtype} without overflow")


def for_arithmetic(tracer: Tracer, value: Value, dtype: DType) -> Traced:
    """Narrow floats become f32, and a scalar is not rounded on the way."""
    if isinstance(value, Traced) and value.rank:
        return converted(value, dtype).widened()
    return as_tensor(tracer, value, dtypes.f32 if dtype.is_narrow_float else dtype)


def common_dtype(a: Value, b: Value) -> DType:
    def example(value: Value) -> Any:
        if isinstance(value, Traced):
            return torch.empty([1] * min(value.rank, 1), dtype=TORCH_DTYPES[value.dtype], device="meta")
        return 1 if isinstance(value, Polynomial) else value if isinstance(value, int | float) else 1j

    return dtype_of(torch.result_type(example(a), example(b)))


def promoting(*names: str) -> Callable[[Callable[..., Traced]], Callable[..., Traced]]:
    """Define an op whose arguments by position all come as tensors, ready for arithmetic in the dtype of its result."""

    def define(compute: Callable[..., Traced]) -> Callable[..., Traced]:
        @op(*names)
        def expand(*values: Value | None, context: Context, result: TensorType, **named: Any) -> Traced:
            return compute(*(x if x is None else for_arithmetic(context, x, result.dtype) for x in values), **named)

        return compute

    return define


def with_axis(x: Traced) -> Traced:
    """PyTorch lets a scalar be used along the axis 0 or -1."""
    return x if x.rank else x.reshape([1])


def chosen_axes(x: Traced, axes: Sequence[int] | int | None) -> tuple[int, ...]:
    """Those of a reduction, for which none means all."""
    return x.axes(([axes] if isinstance(axes, int) else axes or None) if x.rank else None)
