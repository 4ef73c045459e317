"""Prefix scans, such as cumulative sums. HLO writes them as windows over all before, which takes quadratic time."""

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
from tensorglass.primitives.op import Category, define
from tensorglass.primitives.scope import Scope, fetch

OPERATORS = ("add", "multiply", "maximum", "minimum")


def _type(ctx: OpContext) -> TensorType:
    operand, initial = ctx.tensors
    ctx.need_type(initial, TensorType(operand.dtype), "the initial value")
    ctx.need_axes([ctx["dimension"]], operand.rank, "dimension")
    ctx.need_kind(operand, ctx.op.kinds)
    return TensorType(operand.dtype, operand.shape)


def _accumulator_dtype(ctx: OpContext) -> DType:
    """What the running total is kept in. A long sum cannot be cut into blocks here, so it needs f64."""
    dtype = ctx.tensors[0].dtype
    if dtype.is_float and ctx["operator"] == "add":
        return dtypes.f64
    return dtypes.f32 if dtype.is_narrow_float else dtype


def _reference(ctx: Evaluation, value: Array, initial: Array) -> Array:
    dtype = _accumulator_dtype(ctx)
    operand = parameter(0, TensorType(dtype))
    step = OpContext(Node(ctx["operator"], (operand, operand), type=TensorType(dtype)))
    results = np.empty(value.shape, dtype.numpy)
    # The extra axis keeps each slice an array that can be written, even for a vector.
    result_slices = np.moveaxis(results[..., None], ctx["dimension"], 0)
    term_slices = np.moveaxis(value[..., None], ctx["dimension"], 0)
    total = convert(initial, dtype)
    for result, term in zip(result_slices, term_slices, strict=True):
        total = step.op.reference(step, total, convert(term, dtype))
        result[...] = total
    return convert(results, ctx.result.dtype)


def _fill(scope: Scope, results: Sequence[Buffer]) -> None:
    dtype = _accumulator_dtype(scope)
    shape = scope.result.shape
    axis = scope["dimension"]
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
