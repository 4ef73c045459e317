"""Reductions along axes and over windows, and the gradient of pooling."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import Array
from tensorglass.ir.indexing import flatten
from tensorglass.ir.loops import Buffer
from tensorglass.ir.nodes import Function
from tensorglass.ir.sizes import Index, Shape
from tensorglass.ir.types import TensorType, Type, tensors_in
from tensorglass.primitives import scalar
from tensorglass.primitives.attributes import AXES, FUNCTION
from tensorglass.primitives.context import Evaluation, OpContext, one_or_tuple, other_axes, pick, place
from tensorglass.primitives.costing import CostContext
from tensorglass.primitives.elementwise.conversion import convert
from tensorglass.primitives.footprints import Footprint
from tensorglass.primitives.movement import pad, unpadded
from tensorglass.primitives.op import OPS, Category, define, every_operand
from tensorglass.primitives.scalar import Scalar
from tensorglass.primitives.scattering import combine_at
from tensorglass.primitives.scope import Scope, fetch
from tensorglass.primitives.windows import WINDOW, WindowGeometry


def operator_of(function: Function) -> str | None:
    """The op that a combiner consists of, if that op is associative and commutative."""
    result = function.result
    is_binary = len(function.parameters) == len(result.operands) == 2
    is_one_op = is_binary and set(result.operands) == set(function.parameters)
    if is_one_op and result.op in OPS and OPS[result.op].identity:
        return result.op
    return None


def _count(ctx: OpContext) -> int:
    """The number of tensors that are reduced together. As many initial values follow them."""
    return len(ctx.node.operands) // 2


def _folded_type(ctx: OpContext, shape_from: Callable[[TensorType], Shape]) -> Type:
    count = _count(ctx)
    ctx.need(count > 0 and len(ctx.tensors) % 2 == 0, "some tensors and as many initial values")
    operands = ctx.tensors[:count]
    scalars = [TensorType(operand.dtype) for operand in operands]
    for operand, initial, expected in zip(operands, ctx.tensors[count:], scalars, strict=True):
        ctx.need_equal(operand.shape, operands[0].shape, "operands of equal shapes")
        ctx.need_type(initial, expected, "the initial value")
    ctx.need_signature(ctx["to_apply"], scalars * 2, one_or_tuple(scalars))
    return one_or_tuple(TensorType(operand.dtype, shape_from(operands[0])) for operand in operands)


def _fold(ctx: Evaluation, initial: Sequence[Array], terms: Iterable[Sequence[Array]]) -> Any:
    """Fold terms that each hold one element for every element of the result."""
    shape: Any = next(tensors_in(ctx.node.type)).shape
    function = ctx["to_apply"]
    totals = [np.broadcast_to(value, shape) for value in initial]
    operator = operator_of(function)
    if ctx.tensors[0].dtype.is_float and operator in ("add", "multiply"):
        combine = getattr(np, operator)
        wide = totals[0].astype(np.float64)
        for (term,) in terms:
            wide = combine(wide, term.astype(np.float64))
        return convert(np.asarray(wide), ctx.tensors[0].dtype)
    for values in terms:
        totals = list(ctx.map(function, *totals, *values))
    return totals[0] if len(totals) == 1 else tuple(totals)


def _fold_elements(scope: Scope, shape: Shape, terms: Callable[[Index], list[Scalar]]) -> Sequence[Scalar]:
    function = scope["to_apply"]
    count = _count(scope)
    initial = [scope.read(count + number, ()) for number in range(count)]
    if operator := operator_of(function):
        return [scope.nest.reduce(shape, operator, initial[0], lambda index: terms(index)[0])]
    return scope.nest.fold(shape, initial, lambda index, totals: scope.apply(function, *totals, *terms(index)))


def _fold_flops(ctx: CostContext, wanted: Footprint) -> int:
    return wanted.elements * ctx.steps() * ctx.flops_of(ctx["to_apply"])


def _reduce_type(ctx: OpContext) -> Type:
    def kept(operand: TensorType) -> Shape:
        ctx.need_axes(ctx["dimensions"], operand.rank, "dimensions")
        return pick(operand.shape, other_axes(operand.rank, ctx["dimensions"]))

    return _folded_type(ctx, kept)


def _reduce(ctx: Evaluation, *values: Array) -> Any:
    count = _count(ctx)
    axes = sorted(ctx["dimensions"])
    kept = other_axes(values[0].ndim, axes)
    shape = math.prod(pick(values[0].shape, axes)), *pick(values[0].shape, kept)
    operands = [value.transpose(axes + kept).reshape(shape) for value in values[:count]]
    operator = operator_of(ctx["to_apply"])
    if ctx.tensors[0].dtype.is_float and operator in ("add", "multiply"):
        first = values[1].astype(np.float64)[()]
        total = getattr(np, operator).reduce(operands[0].astype(np.float64), initial=first)
        return convert(np.asarray(total), ctx.tensors[0].dtype)
    while operator and len(operands[0]) > 1:
        # Any order will do, and halving takes far fewer steps than one term at a time.
        half = len(operands[0]) // 2
        (pairs,) = ctx.map(ctx["to_apply"], operands[0][:half], operands[0][half : 2 * half])
        operands = [np.concatenate([pairs, operands[0][2 * half :]])]
    return _fold(ctx, values[count:], zip(*operands, strict=True))


def _reduce_element(scope: Scope, index: Index) -> Sequence[Scalar]:
    shape = scope.tensors[0].shape
    axes = sorted(scope["dimensions"])

    def terms(inner: Index) -> list[Scalar]:
        source = place((axes, inner), (other_axes(len(shape), axes), index))
        return [scope.read(number, source) for number in range(_count(scope))]

    return _fold_elements(scope, pick(shape, axes), terms)


def _reduce_reads(ctx: CostContext, wanted: Footprint) -> list[Footprint]:
    axes = list(ctx.whole(0).axes)
    for axis, positions in zip(other_axes(len(axes), ctx["dimensions"]), wanted.axes, strict=True):
        axes[axis] = positions
    return [wanted.mapped(axes, ctx.steps())] * _count(ctx)


define(
    "reduce",
    "Fold some axes away. Several tensors can be folded together, as argmax does.",
    Category.REDUCTION,
    arity=None,
    attributes={"dimensions": AXES, "to_apply": FUNCTION},
    infer=_reduce_type,
    peers=(0, None),
    reference=_reduce,
    element=_reduce_element,
    steps=lambda ctx: sizes.product(pick(ctx.tensors[0].shape, ctx["dimensions"])),
    flops=_fold_flops,
    reads=_reduce_reads,
)


def _window_positions(ctx: OpContext, operand: TensorType) -> Shape:
    window = WindowGeometry(ctx)
    window.verify(operand.rank)
    return window.positions(operand.shape)


def _reduce_window(ctx: Evaluation, *values: Array) -> Any:
    count = _count(ctx)
    window = WindowGeometry(ctx)
    positions: Any = window.positions(values[0].shape)
    padded = [pad(values[number], values[count + number], window.padding) for number in range(count)]
    slides = [(term for _, term in window.slide(value, positions)) for value in padded]
    return _fold(ctx, values[count:], zip(*slides, strict=True))


def _reduce_window_element(scope: Scope, index: Index) -> Sequence[Scalar]:
    count = _count(scope)
    window = WindowGeometry(scope)

    def terms(offset: Index) -> list[Scalar]:
        source, inside = unpadded(window.reach(index, offset), scope.tensors[0].shape, window.padding)
        return [scalar.where(inside, scope.read(n, source, inside), scope.read(count + n, ())) for n in range(count)]

    return _fold_elements(scope, window.shape, terms)


def _reduce_window_reads(ctx: CostContext, wanted: Footprint) -> list[Footprint]:
    covered = WindowGeometry(ctx).covered(ctx, wanted.axes, ctx.shape_of(0))
    return [wanted.mapped(covered, ctx.steps())] * _count(ctx)


define(
    "reduce-window",
    "Fold each position of a sliding window. Padding holds the initial value.",
    Category.REDUCTION,
    arity=None,
    attributes={"window": WINDOW, "to_apply": FUNCTION},
    infer=lambda ctx: _folded_type(ctx, lambda operand: _window_positions(ctx, operand)),
    peers=(0, None),
    reference=_reduce_window,
    element=_reduce_window_element,
    steps=lambda ctx: sizes.product(WindowGeometry(ctx).shape),
    rereads=every_operand,
    flops=_fold_flops,
    reads=_reduce_window_reads,
    reads_sparsely=True,
)


def _select_and_scatter_type(ctx: OpContext) -> TensorType:
    operand, source, initial = ctx.tensors
    element = TensorType(operand.dtype)
    result = TensorType(source.dtype)
    ctx.need_equal(source.shape, _window_positions(ctx, operand), "one source element for each window")
    dilations = ctx["window"].get("lhs_dilate", ()) + ctx["window"].get("rhs_dilate", ())
    ctx.need(all(dilation == 1 for dilation in dilations), "a window without dilation")
    ctx.need_type(initial, result, "the initial value")
    ctx.need_signature(ctx["select"], [element, element], TensorType(dtypes.pred))
    ctx.need_signature(ctx["scatter"], [result, result], result)
    return TensorType(source.dtype, operand.shape)


def _select_and_scatter(ctx: Evaluation, operand: Array, source: Array, initial: Array) -> Array:
    window = WindowGeometry(ctx)
    positions = pad(np.arange(operand.size).reshape(operand.shape), -1, window.padding)
    flat = np.append(operand.reshape(-1), np.zeros(1, operand.dtype))  # -1 reads the extra element
    best = np.full(source.shape, -1)
    for _, candidate in window.slide(positions, source.shape):
        (stays,) = ctx.map(ctx["select"], flat[best], flat[candidate])
        best = np.where((candidate >= 0) & ((best < 0) | ~stays), candidate, best)
    result = np.full(operand.shape, initial, source.dtype)
    combine_at(ctx, ctx["scatter"], [result], best[best >= 0], [source[best >= 0]])
    return result


def _selections(scope: Scope, window: WindowGeometry) -> Buffer:
    """For each window, the offset in it of the selected element, or -1 if it holds only padding."""
    operand, source, _ = scope.tensors
    none = scalar.constant(-1, dtypes.s32)
    selections = scope.nest.draft.temporary(dtypes.s32, source.shape)
    with scope.earlier_nest() as nest:
        position = nest.axes(source.shape)

        def update(offset: Index, totals: Sequence[Scalar]) -> list[Scalar]:
            best, value = totals
            at, inside = unpadded(window.reach(position, offset), operand.shape, window.padding)
            candidate = scope.read(0, at, inside)
            wins = (best < 0) | ~scope.apply(scope["select"], value, candidate)[0]
            if inside:
                wins = wins & inside
            number = scalar.index_scalar(flatten(offset, window.shape)).to(dtypes.s32)
            return [scalar.select(wins, number, best), scalar.select(wins, candidate, value)]

        best, _ = nest.fold(window.shape, [none, scalar.constant(0, operand.dtype)], update)
        nest.write(selections, position, best)
    return selections


def _select_and_scatter_element(scope: Scope, index: Index) -> Scalar:
    """Each element asks the windows over it whether they chose it, so that no two writes collide."""
    window = WindowGeometry(scope)
    positions = scope.tensors[1].shape
    if 0 in positions:
        return scope.read(2, ())
    selections = _selections(scope, window)
    overlaps = [sizes.ceiling_divide(size, step) for size, step in zip(window.shape, window.strides, strict=True)]

    def update(which: Index, totals: Sequence[Scalar]) -> list[Scalar]:
        position, offset, conditions = [], [], []
        for axis, step in enumerate(window.strides):
            low, _, _ = window.padding[axis]
            padded = index[axis] + low
            back = overlaps[axis] - 1 - which[axis]  # from the last window that covers the element
            position.append(padded // step - back)
            offset.append(padded % step + back * step)
            conditions += [scalar.at_most(0, position[-1]), scalar.at_most(position[-1] + 1, positions[axis])]
            conditions.append(scalar.at_most(offset[-1] + 1, window.shape[axis]))
        covers = scalar.all_of(*conditions)
        number = scalar.index_scalar(flatten(offset, window.shape)).to(dtypes.s32)
        chosen = scalar.all_of(covers, fetch(selections, position, covers).equals(number))
        (combined,) = scope.apply(scope["scatter"], totals[0], scope.read(1, position, covers))
        return [scalar.where(chosen, combined, totals[0])]

    return scope.nest.fold(overlaps, [scope.read(2, ())], update)[0]


define(
    "select-and-scatter",
    "Select an element of each window, and combine a source element into its place: the gradient of pooling.",
    Category.MULTI_NEST,
    arity=3,
    attributes={"window": WINDOW, "select": FUNCTION, "scatter": FUNCTION},
    infer=_select_and_scatter_type,
    reference=_select_and_scatter,
    element=_select_and_scatter_element,
    rereads=every_operand,
    flops=lambda ctx, wanted: ctx.whole(1).elements * math.prod(map(ctx.size, WindowGeometry(ctx).shape)),
)
