"""The type rule, evaluation and lowering that elementwise ops share, so that each is defined in a few lines."""

import inspect
from collections.abc import Callable, Mapping
from functools import reduce
from types import FunctionType
from typing import Any

import numpy as np

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, DType, Kind
from tensorglass.ir.sizes import Index
from tensorglass.ir.types import TensorType
from tensorglass.primitives.attributes import FUNCTION, OPTIONAL_AXES
from tensorglass.primitives.context import Evaluation, OpContext
from tensorglass.primitives.maths.narrow_floats import rounded_to
from tensorglass.primitives.op import Category, Op, define
from tensorglass.primitives.scalar import Scalar, instruction, scalar_op
from tensorglass.primitives.scope import Scope

Recipe = str | Callable[..., Scalar]
"""The name of one `instruction`, or a function that builds the op from simpler ones."""


def elementwise(
    name: str,
    doc: str,
    reference: Callable[..., Any],
    native: Mapping[Kind, Recipe],
    *,
    arity: int = 1,
    result: Callable[[DType], DType] = lambda dtype: dtype,
    weight: int = 1,
    **fields: Any,
) -> Op:
    """Define an op on operands of one type, for the kinds of dtype that `native` has a recipe for.
    The NumPy `reference` is given floats as f64, and recipes are given narrow floats as f32. Either result is then
    rounded. A reference with a parameter `bits` is told the width of its operands. `result` maps the operands' dtype
    to the result's, and other `fields` go to the `Op` as they are.
    """
    wants_width = isinstance(reference, FunctionType) and "bits" in inspect.signature(reference).parameters

    def infer(ctx: OpContext) -> TensorType:
        operand = common_type(ctx)
        return TensorType(result(operand.dtype), operand.shape)

    def evaluate(ctx: Evaluation, *values: Array) -> Array:
        source, target = ctx.node.operands[0].dtype, ctx.result.dtype
        precise = {Kind.FLOAT: np.float64, Kind.COMPLEX: np.complex128}.get(source.kind)
        operands = [value.astype(precise) if precise else computable(value) for value in values]
        options = {"bits": source.bits} if wants_width else {}
        unrounded = np.asarray(reference(*operands, **options))
        if target.is_narrow_float:  # rounded twice, as in native code and in XLA
            return rounded_to(unrounded.astype(np.float32), target)
        return unrounded.astype(target.numpy)

    def expand(ctx: OpContext, *operands: Scalar) -> Scalar:
        dtype = operands[0].dtype
        if dtype.is_narrow_float:
            operands = tuple(operand.to(dtypes.f32) for operand in operands)
        recipe = next(recipe for kinds, recipe in native.items() if dtype.kind in kinds)
        value = instruction(recipe, *operands) if isinstance(recipe, str) else recipe(*operands)
        return value.to(ctx.result.dtype)

    kinds = reduce(Kind.__or__, native)
    return pointwise(
        name,
        doc,
        arity=arity,
        kinds=kinds,
        infer=infer,
        reference=evaluate,
        native=expand,
        weight=weight,
        **fields,
    )


def pointwise(name: str, doc: str, *, weight: int = 1, **fields: Any) -> Op:
    """Define an elementwise op that brings its own type rule, reference and expansion."""
    fields.setdefault("element", same_op_on_elements)
    fields.setdefault("peers", (0, None))
    return define(name, doc, Category.ELEMENTWISE, weight=weight, **fields)


def computable(value: Array) -> Array:
    """The same values in a dtype that NumPy itself can compute with, rather than one from ml_dtypes."""
    dtype = dtypes.FROM_NUMPY[value.dtype]
    if dtype.is_narrow_float:
        return value.astype(np.float32)
    if dtype.kind in Kind.INTEGER:
        letter = "i" if dtype.kind is Kind.SIGNED else "u"
        return value.astype(f"{letter}{dtype.bytes}", copy=False)
    return value


def common_type(ctx: OpContext) -> TensorType:
    """The type of all the operands. It is an error if they differ, or if the op is not defined on their dtype."""
    first, *others = ctx.tensors
    ctx.need_kind(first, ctx.op.kinds)
    for other in others:
        ctx.need(other.dtype is first.dtype, f"equal dtypes, but they are {first.dtype} and {other.dtype}")
        ctx.need_equal(first.shape, other.shape, "equal shapes")
    return first


def same_op_on_elements(scope: Scope, index: Index) -> Scalar:
    """One element of an elementwise op's result: the same op, on the operands' elements at that index."""
    # A few ops, such as clamp, also take a scalar in place of a tensor.
    operands = [scope.read(number, index if type.rank else ()) for number, type in enumerate(scope.tensors)]
    attributes = {name: value for name, value in scope.node.attributes.items() if name in scope.op.attributes}
    return scalar_op(scope.op.name, scope.result.dtype, *operands, **attributes)


def _map_type(ctx: OpContext) -> TensorType:
    ctx.need(bool(ctx.tensors), "at least one operand")
    for operand in ctx.tensors:
        ctx.need_equal(operand.shape, ctx.tensors[0].shape, "operands of equal shapes")
    result = ctx.known(ctx.need_arguments(ctx["to_apply"], [TensorType(x.dtype) for x in ctx.tensors]))
    if not isinstance(result, TensorType) or result.rank:
        raise ctx.error(f"needs its function to return a scalar, not {result}")
    return TensorType(result.dtype, ctx.tensors[0].shape)


def _map_element(scope: Scope, index: Index) -> Scalar:
    return scope.apply(scope["to_apply"], *(scope.read(number, index) for number in range(len(scope.tensors))))[0]


pointwise(
    "map",
    "A function of scalars, applied to each position of the operands.",
    arity=None,
    attributes={"dimensions": OPTIONAL_AXES, "to_apply": FUNCTION},
    infer=_map_type,
    reference=lambda ctx, *values: ctx.map(ctx["to_apply"], *np.broadcast_arrays(*values))[0],
    element=_map_element,
    peers=(0, 0),
    weight=8,
)
