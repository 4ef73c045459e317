"""Sorting, by merging ever longer runs. It is always stable, and ends whatever the comparator says."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import Array, Kind
from tensorglass.ir.loops import Buffer
from tensorglass.ir.nests import Role
from tensorglass.ir.sizes import Index, Size
from tensorglass.ir.types import TensorType, Type
from tensorglass.primitives.attributes import AXES, FUNCTION, HINT, INTEGER, Attribute, Form
from tensorglass.primitives.context import Evaluation, OpContext, one_or_tuple
from tensorglass.primitives.elementwise.comparison import in_total_order
from tensorglass.primitives.elementwise.definition import computable
from tensorglass.primitives.op import Category, define
from tensorglass.primitives.scalar import Scalar, at_most, constant, index_scalar, scalar_op, select
from tensorglass.primitives.scope import Scope, fetch

_LONG_ROW, _FEW_ROWS, _LATE_LEVELS = 1024, 4, 5
_MOST_KEPT = 16
"""For a larger k, sorting is quicker."""


def _sort_type(ctx: OpContext) -> Type:
    operands = ctx.tensors
    ctx.need(bool(operands), "at least one operand")
    ctx.need(len(ctx["dimensions"]) == 1, "exactly one axis in dimensions")
    ctx.need_axes(ctx["dimensions"], operands[0].rank, "dimensions")
    for operand in operands:
        ctx.need_equal(operand.shape, operands[0].shape, "operands of equal shapes")
    pairs = [TensorType(operand.dtype) for operand in operands for _ in range(2)]
    ctx.need_signature(ctx["to_apply"], pairs, TensorType(dtypes.pred))
    return one_or_tuple(operands)


def _merge_runs(ctx: Evaluation, rows: Sequence[Array], width: int) -> Array:
    """The order that merges each pair of sorted runs. All pairs advance together, an element a step."""
    length = rows[0].shape[-1]
    starts = np.arange(0, length, 2 * width)
    middles, ends = np.minimum(starts + width, length), np.minimum(starts + 2 * width, length)
    left, right = (np.broadcast_to(at, (*rows[0].shape[:-1], len(starts))) for at in (starts, middles))
    taken = []
    for _ in range(min(2 * width, length)):
        heads = [np.take_along_axis(row, np.minimum(at, length - 1), -1) for row in rows for at in (right, left)]
        takes_right = (right < ends) & ((left >= middles) | ctx.map(ctx["to_apply"], *heads)[0])
        taken.append(np.where(takes_right, right, left))
        left, right = left + ~takes_right, right + takes_right
    return np.stack(taken, -1).reshape(*left.shape[:-1], len(starts) * len(taken))[..., :length]


def _sort(ctx: Evaluation, *values: Array) -> Any:
    (axis,) = ctx["dimensions"]
    rows = [np.moveaxis(value, axis, -1) for value in values]
    for level in range(max(rows[0].shape[-1] - 1, 0).bit_length()):
        order = _merge_runs(ctx, rows, 1 << level)
        rows = [np.take_along_axis(row, order, -1) for row in rows]
    results = tuple(np.moveaxis(row, -1, axis) for row in rows)
    return results[0] if len(results) == 1 else results


def _levels(length: Size) -> Size:
    return sizes.bit_length(length - 1)


def _sorted_order(scope: Scope, axis: int, precedes: Callable[..., Scalar]) -> Buffer:
    """For each row, two permutations. Each level of merging reads one and writes the other."""
    shape = scope.tensors[0].shape
    length, others = shape[axis], shape[:axis] + shape[axis + 1 :]
    last = length - 1
    orders = scope.nest.draft.temporary(dtypes.s64, (*others, 2, length))

    def number(index: Size) -> Scalar:
        return index_scalar(index).to(dtypes.s64)

    def merge(first: int, levels: Size, stretch: Size, count: int) -> None:
        """Some levels, within each of `count` stretches of a row."""
        lefts = scope.nest.draft.temporary(dtypes.s64, (*others, count))
        with scope.earlier_nest() as nest:
            row, part, (level, place) = nest.axes(others), nest.axis(count), nest.axes([levels, stretch], Role.ORDERED)
            level, place = level + first, place + part * stretch
            here, width, exists = number(place), number(1) << number(level), at_most(place + 1, length)
            start = here & -(width * 2)
            middle, end = ((start + width * runs).apply("minimum", number(length)) for runs in (1, 2))
            # What has not come from the left run has come from the right one.
            left = select(here.equals(start), start, fetch(lefts, (*row, part)))
            right = middle + (here - left)
            heads = [fetch(orders, (*row, level % 2, at.clamped(last))) for at in (right, left)]
            sources = [(*row[:axis], head.clamped(last), *row[axis:]) for head in heads]
            keys = [scope.read(operand, source) for operand in range(len(scope.tensors)) for source in sources]
            takes_right = (right < end) & ((left >= middle) | precedes(*keys))
            nest.write(orders, (*row, (level + 1) % 2, place), select(takes_right, *heads), exists)
            nest.write(lefts, (*row, part), select(takes_right, left, left + 1))

    with scope.earlier_nest() as nest:
        row, place = nest.axes(others), nest.axis(length)
        nest.write(orders, (*row, 0, place), number(place))
    # With few rows, it is the stretches of a row that fill vectors and threads.
    is_lone = isinstance(length, int) and length >= _LONG_ROW and sizes.estimate(sizes.product(others)) < _FEW_ROWS
    early = sizes.estimate(_levels(length)) - _LATE_LEVELS if is_lone else 0
    if early:
        merge(0, early, 1 << early, sizes.estimate(sizes.ceiling_divide(length, 1 << early)))
    merge(early, _levels(length) - early, length, 1)
    return orders


def _sorted(scope: Scope, index: Index, axis: int, precedes: Callable[..., Scalar]) -> tuple[list[Scalar], Scalar]:
    """The element of each operand that ends up at an index, and the position that they came from."""
    before, after, length = index[:axis], index[axis + 1 :], scope.tensors[0].shape[axis]
    origin = fetch(_sorted_order(scope, axis, precedes), (*before, *after, _levels(length) % 2, index[axis]))
    source = *before, origin.clamped(length - 1), *after
    return [scope.read(operand, source) for operand in range(len(scope.tensors))], origin


def _sort_element(scope: Scope, index: Index) -> list[Scalar]:
    return _sorted(scope, index, scope["dimensions"][0], lambda *keys: scope.apply(scope["to_apply"], *keys)[0])[0]


define(
    "sort",
    "Sort the operands together along an axis, by a function that says whether one element precedes another.",
    Category.MULTI_NEST,
    arity=None,
    attributes={"dimensions": AXES, "to_apply": FUNCTION, "is_stable": HINT},
    infer=_sort_type,
    reference=_sort,
    element=_sort_element,
    weight=10,
    steps=lambda ctx: _levels(ctx.tensors[0].shape[ctx["dimensions"][0]]),
    rereads=True,
    flops=lambda ctx, wanted: ctx.whole(0).elements * ctx.steps() * ctx.flops_of(ctx["to_apply"]),
)


def _top_type(ctx: OpContext) -> Type:
    (operand,), count = ctx.tensors, ctx["k"]
    ctx.need_kind(operand, ctx.op.kinds)
    ctx.need(operand.rank > 0 and count >= 0, "an axis to choose along, and a k of 0 or more")
    ctx.need_at_most(count, operand.shape[-1], f"at least k={count} elements in the last axis of {operand}")
    return one_or_tuple(TensorType(dtype, (*operand.shape[:-1], count)) for dtype in (operand.dtype, dtypes.s32))


def _top(ctx: Evaluation, value: Array) -> Any:
    keys = in_total_order(value) if ctx.tensors[0].dtype.is_float else computable(value)
    order = np.argsort(~keys if ctx["largest"] else keys, kind="stable")[..., : ctx["k"]]
    return np.take_along_axis(value, order, -1), order.astype(np.int32)


def _top_element(scope: Scope, index: Index) -> list[Scalar]:
    def precedes(a: Scalar, b: Scalar) -> Scalar:
        return scalar_op("compare", dtypes.pred, a, b, direction="GT" if scope["largest"] else "LT", type="TOTALORDER")

    if scope["k"] <= _MOST_KEPT:
        origin = fetch(_best_positions(scope, precedes), index)
        return [scope.read(0, (*index[:-1], origin.clamped(scope.tensors[0].shape[-1] - 1))), origin]
    (value,), origin = _sorted(scope, index, len(index) - 1, precedes)
    return [value, origin.to(dtypes.s32)]


def _best_positions(scope: Scope, precedes: Callable[..., Scalar]) -> Buffer:
    """One pass over each row, in which each element is inserted among the best so far."""
    *others, length = scope.tensors[0].shape
    count, dtype = scope["k"], scope.tensors[0].dtype
    best = scope.nest.draft.temporary(dtypes.s32, (*others, count))
    with scope.earlier_nest() as nest:
        row = nest.axes(others)

        def insert(at: Index, totals: Sequence[Scalar]) -> list[Scalar]:
            new, kept = (scope.read(0, (*row, *at)), index_scalar(at[0]).to(dtypes.s32)), list[Scalar]()
            above = new
            for value, position in zip(totals[::2], totals[1::2], strict=True):
                yields = (position < 0) | precedes(new[0], value)
                kept += select(yields, above[0], value), select(yields, above[1], position)
                above = select(yields, value, new[0]), select(yields, position, new[1])
            return kept

        totals = nest.fold([length], [constant(0, dtype), constant(-1, dtypes.s32)] * count, insert)
        for place, position in enumerate(totals[1::2]):
            nest.write(best, (*row, place), position)
    return best


define(
    "topk",
    "The k greatest or least of the last axis in order, and their positions. Of equal ones, the first comes first.",
    Category.MULTI_NEST,
    arity=1,
    kinds=Kind.ORDERED,
    attributes={"k": INTEGER, "largest": Attribute(Form.FLAG, True)},
    infer=_top_type,
    reference=_top,
    element=_top_element,
    weight=10,
    steps=lambda ctx: _levels(ctx.tensors[0].shape[-1]),
    rereads=True,
    flops=lambda ctx, wanted: ctx.whole(0).elements * ctx.steps(),
)
