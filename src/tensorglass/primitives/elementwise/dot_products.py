"""The scalar meaning of dot-product instructions, which multiply the narrow elements of 32-bit words and add them up.

The schedule step `tensorize` puts these ops into kernels, as does `block-dot`. `ir/targets.py` lists the instructions.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add, or_

import numpy as np

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, DType, Kind
from tensorglass.ir.types import TensorType
from tensorglass.primitives.attributes import HINT, INTEGER, Attribute, Form
from tensorglass.primitives.context import Evaluation, OpContext
from tensorglass.primitives.elementwise.definition import computable, pointwise, same_op_on_elements
from tensorglass.primitives.op import Category, define
from tensorglass.primitives.scalar import Scalar, constant, multiply_add, scalar_op

SATURATION_BOUND = 64
"""Two products of a u8 and a weight of at most this magnitude have a sum that fits s16."""
_FIELDS = {"s16": dtypes.s16, "bf16": dtypes.bf16, "s8": dtypes.s8, "u8": dtypes.u8, "u4": dtypes.u8}
"""What a word may hold, with the dtype of each of its fields. A u4 is the low half of a byte."""


def fits_s16(dtype: DType) -> bool:
    """Whether every value of a dtype is an s16."""
    return dtype is dtypes.s16 or (dtype.kind in Kind.INTEGER and dtype.bits < 16)


def field_for(dtype: DType, count: int) -> str | None:
    """What a word holds when `count` elements of a dtype are packed into it, or None if they do not fit."""
    if count == 2:
        return "s16" if fits_s16(dtype) else "bf16" if dtype is dtypes.bf16 else None
    return dtype.name if count == 4 and dtype in (dtypes.s8, dtypes.u8) else None


# Packing


def pack_word(parts: Sequence[Scalar]) -> Scalar:
    return scalar_op("pack-word", dtypes.u32, *parts)


def _packed_field(ctx: OpContext) -> DType:
    field = field_for(ctx.tensors[0].dtype, len(ctx.tensors)) if ctx.tensors else None
    if not field:
        raise ctx.error("needs two elements that fit s16 or are bf16, or four of 8 bits")
    return _FIELDS[field]


def _packed_type(ctx: OpContext) -> TensorType:
    _packed_field(ctx)
    for part in ctx.tensors:
        ctx.need_type(part, ctx.tensors[0], "each part")
    return TensorType(dtypes.u32, ctx.tensors[0].shape)


def _pack(ctx: Evaluation, *parts: Array) -> Array:
    fields = [computable(part).astype(_packed_field(ctx).numpy) for part in parts]
    return np.stack(fields, -1).view(np.uint32)[..., 0]


def _pack_by_shifting(ctx: OpContext, *parts: Scalar) -> Scalar:
    field = _packed_field(ctx)
    bits = (part.to(field).view(dtypes.unsigned(field.bits)).to(dtypes.u32) for part in parts)
    return reduce(or_, (each << (number * field.bits) for number, each in enumerate(bits)))


pointwise(
    "pack-word",
    "Two elements as the halves of a u32, or four as its bytes, lowest first. Only kernels use it.",
    arity=None,
    infer=_packed_type,
    reference=_pack,
    native=_pack_by_shifting,
    weight=0,
)


# Multiplying


def dot_words(
    left: Sequence[Scalar], right: Sequence[Scalar], total: Scalar, lhs: str, rhs: str, saturates: bool = False
) -> Scalar:
    """`total` plus the products of the fields of some words, whose kinds `lhs` and `rhs` name."""
    return scalar_op("dot-words", total.dtype, *left, *right, total, lhs=lhs, rhs=rhs, saturates=saturates)


def _dot_type(ctx: OpContext) -> TensorType:
    ctx.need(len(ctx.tensors) % 2 == 1 and len(ctx.tensors) > 1, "as many words on each side, and a sum")
    *words, total = ctx.tensors
    left, right = _FIELDS[ctx["lhs"]], _FIELDS[ctx["rhs"]]
    ctx.need(left.bits == right.bits and left.is_float == right.is_float, "fields that are alike on both sides")
    ctx.need(not ctx["saturates"] or (ctx["lhs"], ctx["rhs"]) == ("u8", "s8"), "u8 and s8, if it saturates")
    ctx.need_type(total, TensorType(dtypes.f32 if left.is_float else dtypes.s32, total.shape), "the sum")
    for word in words:
        ctx.need_type(word, TensorType(dtypes.u32, total.shape), "each word")
    return TensorType(total.dtype, total.shape)


def _dot(ctx: Evaluation, *values: Array) -> Array:
    *words, total = values

    def fields(side: Sequence[Array], kind: str) -> Array:
        unpacked = np.stack(side, -1).view(_FIELDS[kind].numpy).astype(total.dtype)
        return unpacked & 15 if kind == "u4" else unpacked

    half = len(words) // 2
    products = fields(words[:half], ctx["lhs"]) * fields(words[half:], ctx["rhs"])
    if ctx["saturates"]:
        products = (products[..., ::2] + products[..., 1::2]).clip(*dtypes.s16.range)
    return np.asarray(total + products.sum(-1, dtype=total.dtype))


def _dot_by_fields(ctx: OpContext, *operands: Scalar) -> Scalar:
    *words, total = operands

    def fields(side: Sequence[Scalar], kind: str) -> list[Scalar]:
        field = _FIELDS[kind]
        mask = 15 if kind == "u4" else 2**field.bits - 1
        bits = ((word >> shift) & mask for word in side for shift in range(0, 32, field.bits))
        return [each.to(dtypes.unsigned(field.bits)).view(field).to(total.dtype) for each in bits]

    half = len(words) // 2
    factors = list(zip(fields(words[:half], ctx["lhs"]), fields(words[half:], ctx["rhs"]), strict=True))
    if total.dtype.is_float:
        return reduce(lambda running, pair: multiply_add(pair[0], pair[1], running), factors, total)
    terms = [a * b for a, b in factors]
    if ctx["saturates"]:
        least, greatest = (constant(end, total.dtype) for end in dtypes.s16.range)
        pairs = (even + odd for even, odd in zip(terms[::2], terms[1::2], strict=True))
        terms = [pair.apply("maximum", least).apply("minimum", greatest) for pair in pairs]
    return reduce(add, terms, total)


_FIELD = Attribute(Form.WORD, choices=tuple(_FIELDS))
pointwise(
    "dot-words",
    "The last operand plus the products of the fields of (a..., b...), which are u32. Only kernels use it.",
    arity=None,
    attributes={"lhs": _FIELD, "rhs": _FIELD, "saturates": HINT},
    infer=_dot_type,
    reference=_dot,
    native=_dot_by_fields,
    weight=2,
)


def _bounded_type(ctx: OpContext) -> TensorType:
    (x,) = ctx.tensors
    ctx.need_kind(x, ctx.op.kinds)
    return TensorType(x.dtype, x.shape)


define(
    "assume-bounded",
    "The operand, with a promise that no magnitude exceeds the bound. If one does, sums of its products may saturate.",
    Category.VIEW,
    arity=1,
    kinds=Kind.INTEGER,
    attributes={"bound": INTEGER},
    infer=_bounded_type,
    reference=lambda ctx, x: x,
    element=same_op_on_elements,
    native=lambda ctx, x: x,
)
