"""The scalar meaning of a dot-product instruction, which the schedule step `tensorize` puts into kernels."""

from typing import Any

import numpy as np

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, DType, Kind
from tensorglass.ir.types import TensorType
from tensorglass.primitives.context import Evaluation, OpContext
from tensorglass.primitives.elementwise.definition import computable, pointwise
from tensorglass.primitives.scalar import Scalar


def fits_s16(dtype: DType) -> bool:
    """Whether every value of a dtype is an s16, as a factor of `dot-pairs` must be."""
    return dtype is dtypes.s16 or (dtype.kind in Kind.INTEGER and dtype.bits < 16)


def _type(ctx: OpContext) -> TensorType:
    a0, a1, b0, b1, total = ctx.tensors
    ctx.need(total.dtype is dtypes.s32, f"a sum of s32, not {total.dtype}")
    for first, second in (a0, a1), (b0, b1):
        ctx.need(first.dtype is second.dtype, f"pairs of one dtype, not {first.dtype} and {second.dtype}")
        ctx.need(fits_s16(first.dtype), f"factors that fit s16, not {first.dtype}")
    for factor in a0, a1, b0, b1:
        ctx.need_equal(factor.shape, total.shape, "equal shapes")
    return TensorType(total.dtype, total.shape)


def _formula(a0: Any, a1: Any, b0: Any, b1: Any, total: Any) -> Any:
    return a0 * b0 + a1 * b1 + total


def _reference(ctx: Evaluation, *values: Array) -> Array:
    return np.asarray(_formula(*(computable(value).astype(np.int32) for value in values)))


def _expansion(ctx: OpContext, *operands: Scalar) -> Scalar:
    result: Scalar = _formula(*(operand.to(dtypes.s32) for operand in operands))
    return result


pointwise(
    "dot-pairs",
    "a0 * b0 + a1 * b1 + c in s32, of (a0, a1, b0, b1, c), whose factors fit s16. Only schedules use it.",
    arity=5,
    kinds=Kind.INTEGER,
    infer=_type,
    reference=_reference,
    native=_expansion,
    weight=2,
)
