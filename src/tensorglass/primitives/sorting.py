"""Sort and top-k, by a bottom-up merge sort. It is always stable, and ends whatever the comparator says."""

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
from tensorglass.primitives.op import Category, define, every_operand
from tensorglass.primitives.scalar import Scalar, at_most, constant, index_scalar, scalar_op, select
from tensorglass.primitives.scope import Scope, fetch

_LONG_ROW = 1024
_FEW_ROWS = 4
_LATE_LEVELS = 5
"""A few long rows are first sorted in independent stretches, which leaves this many levels for whole rows."""
_MOST_KEPT = 16
"""The largest k for which top-k uses insertion. For a larger one, sorting is quicker."""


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
    middles = np.minimum(starts + width, length)
    ends = np.minimum(starts + 2 * width, length)
    left, right = (np.broadcast_to(at, (*rows[0].shape[:-1], len(starts))) for at in (starts, middles))
    taken = []
    for _ in range(min(2 * width, length)):
        heads = [np.take_along_axis(row, np.minimum(at, length - 1), -1) for row in rows for at in (right, left)]
        takes_right = (right < ends) & ((left >= middles) | ctx.map(ctx["to_apply"], *heads)[0])
        taken.append(np.where(takes_right, right, left))
        left = left + ~takes_right
        right = right + takes_right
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
    """The rounds of merging that a row takes."""
    return sizes.bit_length(length - 1)


def _sorted_order(scope: Scope, axis: int, precedes: Callable[..., Scalar]) -> Buffer:
    """Emit a merge sort, and return its two permutations a row. Each level reads one and writes the other."""
    shape = scope.tensors[0].shape
    length = shape[axis]
    others = shape[:axis] + shape[axis + 1 :]
    last = length - 1
    orders = scope.nest.draft.temporary(dtypes.s64, (*others, 2, length))

    def number(index: Size) -> Scalar:
        return index_scalar(index).to(dtypes.s64)

    def merge(first: int, levels: Size, stretch: Size, count: int) -> None:
        """Emit some levels of merging, from `first` on, within each of `count` stretches of a row."""
        lefts = scope.nest.draft.temporary(dtypes.s64, (*others, count))
        with scope.earlier_nest() as nest:
            row = nest.axes(others)
            part = nest.axis(count)
            level, place = nest.axes([levels, stretch], Role.ORDERED)
            level += first
            place += part * stretch
            here = number(place)
            width = number(1) << number(level)
            exists = at_most(place + 1, length)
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
        row = nest.axes(others)
        place = nest.axis(length)
        nest.write(orders, (*row, 0, place), number(place))
    # With few rows, it is the stretches of a row that fill vectors and threads.
    is_long = isinstance(length, int) and length >= _LONG_ROW
    early = 0
    if is_long and sizes.estimate(sizes.product(others)) < _FEW_ROWS:
        early = sizes.estimate(_levels(length)) - _LATE_LEVELS
        stretch = 1 << early
        merge(0, early, stretch, sizes.estimate(sizes.ceiling_divide(length, stretch)))
    merge(early, _levels(length) - early, length, 1)
    return orders


def _sorted(scope: Scope, index: Index, axis: int, precedes: Callable[..., Scalar]) -> tuple[list[Scalar], Scalar]:
    """The element of each operand that ends up at an index, and the position that they came from."""
    before, after = index[:axis], index[axis + 1 :]
    length = scope.tensors[0].shape[axis]
    orders = _sorted_order(scope, axis, precedes)
    origin = fetch(orders, (*before, *after, _levels(length) % 2, index[axis]))
    source = *before, origin.clamped(length - 1), *after
    return [scope.read(operand, source) for operand in range(len(scope.tensors))], origin


def _sort_element(scope: Scope, index: Index) -> list[Scalar]:
    def precedes(*keys: Scalar) -> Scalar:
        return scope.apply(scope["to_apply"], *keys)[0]

    (axis,) = scope["dimensions"]
    elements, _ = _sorted(scope, index, axis, precedes)
    return elements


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
    rereads=every_operand,
    flops=lambda ctx, wanted: ctx.whole(0).elements * ctx.steps() * ctx.flops_of(ctx["to_apply"]),
)


def _top_type(ctx: OpContext) -> Type:
    (operand,) = ctx.tensors
    count = ctx["k"]
    ctx.need_kind(operand, ctx.op.kinds)
    ctx.need(operand.rank > 0 and count >= 0, "an axis to choose along, and a k of 0 or more")
    ctx.need_at_most(count, operand.shape[-1], f"at least k={count} elements in the last axis of {operand}")
    return one_or_tuple(TensorType(dtype, (*operand.shape[:-1], count)) for dtype in (operand.dtype, dtypes.s32))


def _top(ctx: Evaluation, value: Array) -> Any:
    keys = in_total_order(value) if ctx.tensors[0].dtype.is_float else computable(value)
    order = np.argsort(~keys if ctx["largest"] else keys, kind="stable")[..., : ctx["k"]]
    return np.take_along_axis(value, order, -1), order.astype(np.int32)


def _top_element(scope: Scope, index: Index) -> list[Scalar]:
    direction = "GT" if scope["largest"] else "LT"

    def precedes(a: Scalar, b: Scalar) -> Scalar:
        return scalar_op("compare", dtypes.pred, a, b, direction=direction, type="TOTALORDER")

    if scope["k"] <= _MOST_KEPT:
        origin = fetch(_best_positions(scope, precedes), index)
        return [scope.read(0, (*index[:-1], origin.clamped(scope.tensors[0].shape[-1] - 1))), origin]
    (value,), origin = _sorted(scope, index, len(index) - 1, precedes)
    return [value, origin.to(dtypes.s32)]


def _best_positions(scope: Scope, precedes: Callable[..., Scalar]) -> Buffer:
    """The positions of each row's best k, from one pass that inserts each element among the best so far."""
    *others, length = scope.tensors[0].shape
    count = scope["k"]
    dtype = scope.tensors[0].dtype
    best = scope.nest.draft.temporary(dtypes.s32, (*others, count))
    with scope.earlier_nest() as nest:
        row = nest.axes(others)

        def insert(at: Index, totals: Sequence[Scalar]) -> list[Scalar]:
            """The totals are a value and a position for each place. A position of -1 is an empty place."""
            new_value = scope.read(0, (*row, *at))
            new_position = index_scalar(at[0]).to(dtypes.s32)
            # A place that yields takes what the one above gave up, or the new element if that one kept its own.
            incoming_value, incoming_position = new_value, new_position
            kept = []
            for value, position in zip(totals[::2], totals[1::2], strict=True):
                yields = (position < 0) | precedes(new_value, value)
                kept.append(select(yields, incoming_value, value))
                kept.append(select(yields, incoming_position, position))
                incoming_value = select(yields, value, new_value)
                incoming_position = select(yields, position, new_position)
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
    rereads=every_operand,
    flops=lambda ctx, wanted: ctx.whole(0).elements * ctx.steps(),
)
