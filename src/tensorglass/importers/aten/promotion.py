"""PyTorch's rules for type promotion, and for the axes of scalars."""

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
    """A tensor in another dtype, by PyTorch's rules: a float wraps into a short integer, and does not saturate."""
    if x.dtype is dtype:
        return x
    if dtype is dtypes.pred:
        return x.differs(0)
    if x.dtype.is_float and dtype.kind in Kind.INTEGER and dtype.bits < 32:
        x = x.to(dtypes.s64)
    return x.to(dtype)


def as_tensor(tracer: Tracer, value: Value, dtype: DType) -> Traced:
    """A tensor or a number as a tensor of some dtype."""
    if isinstance(value, Traced):
        return converted(value, dtype)
    if isinstance(value, Polynomial):
        return converted(tracer.number(value), dtype)
    if dtype.kind in Kind.INEXACT:
        return tracer.constant(value, dtype)
    return converted(tracer.constant(value), dtype)


def check_fits(value: Any, dtype: DType) -> None:
    """Refuse a number that PyTorch will not fill a tensor with. A negative one may wrap into an unsigned dtype."""
    if not isinstance(value, int | float):
        return
    if dtype.kind in Kind.INTEGER:
        least, greatest = dtype.range
        fits = (least or -greatest) <= value <= greatest
    elif dtype.is_float and math.isfinite(value):
        fits = abs(value) <= torch.finfo(TORCH_DTYPES[dtype]).max
    else:
        fits = True
    if not fits:
        raise Error(f"the value {value} cannot be converted to {dtype} without overflow")


def for_arithmetic(tracer: Tracer, value: Value, dtype: DType) -> Traced:
    """An operand in the dtype that PyTorch computes in. Narrow floats become f32, and a scalar is not rounded first."""
    if isinstance(value, Traced) and value.rank:
        return converted(value, dtype).widened()
    return as_tensor(tracer, value, dtypes.f32 if dtype.is_narrow_float else dtype)


def common_dtype(a: Value, b: Value) -> DType:
    """The dtype to which PyTorch promotes two operands."""

    def example(value: Value) -> Any:
        if isinstance(value, Traced):
            return torch.empty([1] * min(value.rank, 1), dtype=TORCH_DTYPES[value.dtype], device="meta")
        if isinstance(value, Polynomial):
            return 1
        return value if isinstance(value, int | float) else 1j

    return dtype_of(torch.result_type(example(a), example(b)))


def promoting(*names: str) -> Callable[[Callable[..., Traced]], Callable[..., Traced]]:
    """Like `op`, but every positional argument comes as a tensor, promoted for arithmetic in the result's dtype."""

    def define(compute: Callable[..., Traced]) -> Callable[..., Traced]:
        @op(*names)
        def expand(*values: Value | None, context: Context, result: TensorType, **named: Any) -> Traced:
            operands = [None if x is None else for_arithmetic(context, x, result.dtype) for x in values]
            return compute(*operands, **named)

        return compute

    return define


def with_axis(x: Traced) -> Traced:
    """A tensor with at least one axis, since PyTorch lets a scalar be used along the axis 0 or -1."""
    return x if x.rank else x.reshape([1])


def chosen_axes(x: Traced, axes: Sequence[int] | int | None) -> tuple[int, ...]:
    """The axes that a reduction folds. An empty list means all of them, as None does."""
    if not x.rank:
        return ()
    if isinstance(axes, int):
        return x.axes([axes])
    return x.axes(axes or None)
