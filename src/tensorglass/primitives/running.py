"""Running totals. HLO writes them as windows over all that comes before, which takes quadratic time."""

from collections.abc import Sequence

import numpy as np

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, DType
from tensorglass.ir.loops import Buffer
from tensorglass.ir.nests import Role
from tensorglass.ir.nodes import Node, parameter
from tensorglass.ir.types import TensorType
from tensorglass.primitives.attributes import INTEGER, Attribute, Form
from tensorglass.primitives.context import Evaluation, OpContext
from tensorglass.primitives.elementwise.conversion import convert
from tensorglass.primitives.op import OPS, Category, define
from tensorglass.primitives.scope import Scope, fetch

OPERATORS = ("add", "multiply", "maximum", "minimum")


def _type(ctx: OpContext) -> TensorType:
    operand, initial = ctx.tensors
    ctx.need_type(initial, TensorType(operand.dtype), "the initial value")
    ctx.need_axes([ctx["dimension"]], operand.rank, "dimension")
    ctx.need_kind(operand, ctx.op.kinds)
    return TensorType(operand.dtype, operand.shape)


def _carried(ctx: OpContext) -> DType:
    """A long sum cannot be cut into blocks here, so it is kept in f64."""
    dtype = ctx.tensors[0].dtype
    return dtypes.f64 if dtype.is_float and ctx["operator"] == "add" else dtypes.f32 if dtype.is_narrow_float else dtype


def _reference(ctx: Evaluation, value: Array, initial: Array) -> Array:
    dtype, axis = _carried(ctx), ctx["dimension"]
    combine = OpContext(Node(ctx["operator"], (parameter(0, TensorType(dtype)),) * 2, type=TensorType(dtype)))
    results, total = np.empty(value.shape, dtype.numpy), convert(initial, dtype)
    for result, term in zip(
        np.moveaxis(results[..., None], axis, 0), np.moveaxis(value[..., None], axis, 0), strict=True
    ):
        result[...] = total = OPS[ctx["operator"]].reference(combine, total, convert(term, dtype))
    return convert(results, ctx.result.dtype)


def _fill(scope: Scope, results: Sequence[Buffer]) -> None:
    dtype, shape, axis = _carried(scope), scope.result.shape, scope["dimension"]
    others = shape[:axis] + shape[axis + 1 :]
    totals = scope.nest.draft.temporary(dtype, others, "totals")
    with scope.earlier_nest() as nest:
        nest.write(totals, nest.axes(others), scope.read(1, ()).to(dtype))
    with scope.earlier_nest() as nest:
        index = [nest.axis(extent, Role.ORDERED if at == axis else Role.FREE) for at, extent in enumerate(shape)]
        row = index[:axis] + index[axis + 1 :]
        total = fetch(totals, row).apply(scope["operator"], scope.read(0, index).to(dtype))
        nest.write(totals, row, total)
        nest.write(results[0], index, total.to(scope.result.dtype))


define(
    "cumulate",
    "Each element combined with an initial value and all before it along one axis. HLO has no such op.",
    Category.MULTI_NEST,
    arity=2,
    kinds=dtypes.Kind.ORDERED,
    attributes={"dimension": INTEGER, "operator": Attribute(Form.WORD, choices=OPERATORS)},
    infer=_type,
    peers=(0, None),
    reference=_reference,
    fill=_fill,
    weight=1,
    flops=1,
)
