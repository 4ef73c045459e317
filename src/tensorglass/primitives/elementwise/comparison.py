"""Comparison and selection: `compare`, `select` and `clamp`."""

from typing import Any

import numpy as np

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, DType, Kind
from tensorglass.ir.types import TensorType
from tensorglass.primitives.attributes import Attribute, Form
from tensorglass.primitives.context import Evaluation, OpContext
from tensorglass.primitives.elementwise.arithmetic import maximum, minimum
from tensorglass.primitives.elementwise.definition import common_type, computable, pointwise
from tensorglass.primitives.maths import complex_numbers
from tensorglass.primitives.scalar import Scalar, instruction, select

_DIRECTIONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


def _is_total(ctx: OpContext) -> bool:
    return ctx["type"] == "TOTALORDER" and ctx.node.operands[0].dtype.is_float


def in_total_order(floats: Array) -> Array:
    """Integer keys that sort as IEEE 754's total order does: -NaN < -inf < -0 < +0 < inf < NaN.

    The bits of positive floats are in that order already. Those of negative ones need all but the sign flipped.
    """
    if floats.itemsize == 1:  # these formats differ in where they keep the sign and NaN
        floats = computable(floats)
    bits = floats.view(f"i{floats.itemsize}")
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _compare(ctx: Evaluation, *values: Array) -> Any:
    key = in_total_order if _is_total(ctx) else computable
    a, b = map(key, values)
    direction = _DIRECTIONS[ctx["direction"]]
    if a.dtype.kind == "c" and ctx["direction"] not in ("EQ", "NE"):
        return np.where(a.real == b.real, direction(a.imag, b.imag), direction(a.real, b.real))
    return direction(a, b)


def _total_order_key(x: Scalar) -> Scalar:
    """What `in_total_order` gives, in native code."""
    bits = x.view(dtypes.signed(x.dtype.bits))
    all_but_sign = bits.dtype.range[1]
    return select(bits < 0, bits ^ all_but_sign, bits)


def _compare_instruction(dtype: DType, direction: str) -> str:
    if dtype.is_float:
        # An ordered comparison is false for NaN, and an unordered one is true.
        return "fcmp une" if direction == "ne" else f"fcmp o{direction}"
    if direction in ("eq", "ne"):
        return f"icmp {direction}"
    return f"icmp s{direction}" if dtype.kind is Kind.SIGNED else f"icmp u{direction}"


def _expand_compare(ctx: OpContext, a: Scalar, b: Scalar) -> Scalar:
    if a.dtype.kind is Kind.COMPLEX:
        return complex_numbers.compare(a, b, ctx["direction"])
    compares_own_bits = _is_total(ctx) and a.dtype.bytes > 1
    if a.dtype.is_narrow_float and not compares_own_bits:
        a, b = a.to(dtypes.f32), b.to(dtypes.f32)
    if _is_total(ctx):
        a, b = _total_order_key(a), _total_order_key(b)
    return instruction(_compare_instruction(a.dtype, ctx["direction"].lower()), a, b, to=dtypes.pred)


pointwise(
    "compare",
    "Compare in a direction. NaN is unequal to everything, unless the type is TOTALORDER.",
    arity=2,
    attributes={
        "direction": Attribute(Form.WORD, choices=tuple(_DIRECTIONS)),
        "type": Attribute(Form.WORD, None, ("FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED")),
    },
    infer=lambda ctx: TensorType(dtypes.pred, common_type(ctx).shape),
    reference=_compare,
    native=_expand_compare,
)


def _need_like(ctx: OpContext, operand: TensorType, model: TensorType, what: str) -> None:
    """Require that an operand has the model's type, or is a scalar of its dtype."""
    ctx.need_type(operand, model if operand.rank else TensorType(model.dtype), what)


def _select_type(ctx: OpContext) -> TensorType:
    condition, chosen, otherwise = ctx.tensors
    ctx.need_type(otherwise, chosen, "the second choice")
    _need_like(ctx, condition, TensorType(dtypes.pred, chosen.shape), "the condition")
    return chosen


pointwise(
    "select",
    "The second operand where the first is true, and otherwise the third.",
    arity=3,
    infer=_select_type,
    peers=(1, None),
    reference=lambda ctx, *values: np.where(*values),
    native=lambda ctx, *operands: instruction("select", *operands),
)


def _clamp(ctx: Evaluation, *values: Array) -> Array:
    low, x, high = map(computable, values)
    return minimum(maximum(x, low), high).astype(ctx.result.dtype.numpy)


def _clamp_type(ctx: OpContext) -> TensorType:
    low, operand, high = ctx.tensors
    _need_like(ctx, low, operand, "the lower bound")
    _need_like(ctx, high, operand, "the upper bound")
    return operand


pointwise(
    "clamp",
    "minimum(maximum(x, low), high), of the operands low, x and high.",
    arity=3,
    infer=_clamp_type,
    reference=_clamp,
    native=lambda ctx, low, x, high: x.apply("maximum", low).apply("minimum", high),
    weight=2,
)
