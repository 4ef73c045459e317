"""Writing at indices that come from data. These ops update their first operands in place."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, Kind
from tensorglass.ir.loops import Buffer
from tensorglass.ir.nests import Role
from tensorglass.ir.nodes import post_order
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import TensorType, Type
from tensorglass.primitives import scalar
from tensorglass.primitives.attributes import FUNCTION, HINT, INTEGER, OPTIONAL_AXES
from tensorglass.primitives.context import Evaluation, OpContext, one_or_tuple, pick
from tensorglass.primitives.costing import CostContext
from tensorglass.primitives.footprints import NOTHING, Footprint
from tensorglass.primitives.gathering import (
    Addressing,
    as_positions,
    index_in_window,
    need_starts,
    need_window_fits,
    window_footprint,
    window_slices,
)
from tensorglass.primitives.op import Category, define
from tensorglass.primitives.scope import Scope, fetch


def _update_slice_type(ctx: OpContext) -> TensorType:
    need_starts(ctx, 2)
    operand, update = ctx.tensors[:2]
    ctx.need(update.dtype is operand.dtype, f"equal dtypes, but they are {operand.dtype} and {update.dtype}")
    need_window_fits(ctx, update.shape, operand)
    return operand


def _update_slice(ctx: Evaluation, operand: Array, update: Array, *starts: Array) -> Array:
    result = operand.copy()
    result[window_slices(starts, update.shape, operand.shape)] = update
    return result


def _fill_update_slice(scope: Scope, results: Sequence[Buffer]) -> None:
    window = scope.tensors[1].shape
    with scope.earlier_nest() as nest:
        index = nest.axes(window)
        nest.write(results[0], index_in_window(scope, 2, index, window), scope.read(1, index))


define(
    "dynamic-update-slice",
    "The first operand with the second written over it. The start is clamped so that all of it fits.",
    Category.MULTI_NEST,
    arity=None,
    infer=_update_slice_type,
    reference=_update_slice,
    fill=_fill_update_slice,
    updates=lambda ctx: 1,
    flops=0,
    reads=lambda ctx, wanted: [NOTHING],
    reads_sparsely=True,
    writes=lambda ctx: window_footprint(ctx, 2, ctx.whole(1), ctx.shape_of(1)),
)


_SCATTER_AXES = (
    "update_window_dims",
    "inserted_window_dims",
    "scatter_dims_to_operand_dims",
    "input_batching_dims",
    "scatter_indices_batching_dims",
)


def _count(ctx: OpContext) -> int:
    """The number of tensors that are updated. They are followed by the indices, and then by as many updates."""
    return len(ctx.node.operands) // 2


def _addressing(ctx: OpContext) -> Addressing:
    return Addressing(ctx, ctx.tensors[_count(ctx)], _SCATTER_AXES)


def _window(addressing: Addressing) -> list[Size]:
    """The shape of the part of the operand that one vector of indices updates."""
    updates = addressing.ctx.tensors[-1]
    extents = dict(zip(addressing.spanned, pick(updates.shape, addressing.window_axes), strict=True))
    return [extents.get(axis, 1) for axis in range(addressing.operand.rank)]


def _scatter_type(ctx: OpContext) -> Type:
    count = _count(ctx)
    ctx.need(count > 0 and len(ctx.tensors) % 2 == 1, "some tensors, their indices, and as many updates")
    operands = ctx.tensors[:count]
    updates = ctx.tensors[count + 1 :]
    addressing = _addressing(ctx)
    addressing.verify()
    ctx.need(updates[-1].rank == addressing.rank, f"updates of rank {addressing.rank}, not {updates[-1]}")
    window = _window(addressing)
    shape = addressing.operand.shape
    for axis in addressing.spanned:
        ctx.need_at_most(window[axis], shape[axis], f"windows that fit in {list(shape)}, not {window}")
    slices = addressing.slices_shape(pick(window, addressing.spanned))
    for operand, update in zip(operands, updates, strict=True):
        ctx.need_equal(operand.shape, shape, "operands of equal shapes")
        ctx.need_type(update, TensorType(operand.dtype, slices), "the update")
    scalars = [TensorType(operand.dtype) for operand in operands]
    ctx.need_signature(ctx["to_apply"], scalars * 2, one_or_tuple(scalars))
    return one_or_tuple(operands)


def combine_at(ctx: Evaluation, combiner: Any, results: Sequence[Array], at: Array, updates: Sequence[Array]) -> None:
    """Combine flat updates into flat positions of the results. Updates of one position apply in order."""
    waiting = np.arange(len(at))
    while len(waiting):
        # Each round applies the first waiting update of every position.
        positions, first = np.unique(at[waiting], return_index=True)
        arguments = [result.reshape(-1)[positions] for result in results]
        arguments += [update[waiting[first]] for update in updates]
        for result, combined in zip(results, ctx.map(combiner, *arguments), strict=True):
            result.reshape(-1)[positions] = combined
        waiting = np.delete(waiting, first)


def _scatter(ctx: Evaluation, *values: Array) -> Any:
    count = _count(ctx)
    addressing = _addressing(ctx)
    results = [value.copy() for value in values[:count]]
    updates = values[count + 1 :]
    shape = results[0].shape
    window = _window(addressing)
    starts, offsets = addressing.locate(np.indices(updates[0].shape, sparse=True))
    fits = np.full(updates[0].shape, results[0].size > 0)
    for axis, at in starts.items():
        start = as_positions(values[count])[at]
        fits &= (start >= 0) & (start <= shape[axis] - window[axis])
        offsets[axis] = offsets[axis] + start
    positions = np.zeros(fits.shape, np.int64)
    for offset, extent in zip(offsets, shape, strict=True):
        positions = positions * extent + offset
    combine_at(ctx, ctx["to_apply"], results, positions[fits], [update[fits] for update in updates])
    return results[0] if count == 1 else tuple(results)


def _independent_axes(addressing: Addressing) -> set[int]:
    """The axes of the updates along which no two elements can land on the same one."""
    spans = zip(addressing.window_axes, addressing.spanned, strict=True)
    batches = zip(addressing.picking_axes, addressing.index_axes, strict=True)
    unindexed = {axis for axis, along in spans if along not in addressing.indexed}
    batching = {axis for axis, along in batches if along in addressing.index_batching}
    return unindexed | batching


def _fill_scatter(scope: Scope, results: Sequence[Buffer]) -> None:
    count = _count(scope)
    addressing = _addressing(scope)
    shape = addressing.operand.shape
    window = _window(addressing)
    free = _independent_axes(addressing)
    with scope.earlier_nest() as nest:
        extents = enumerate(scope.tensors[-1].shape)
        index = [nest.axis(extent, Role.FREE if axis in free else Role.ORDERED) for axis, extent in extents]
        starts, offsets = addressing.locate(index)
        # An axis that may be empty has no element to clamp to.
        fits = scalar.all_of(*(scalar.at_most(1, shape[axis]) for axis in addressing.dropped))
        for axis, at in starts.items():
            start = scope.read(count, at)
            last = shape[axis] - window[axis]
            wide = start.to(dtypes.unsigned(64) if start.dtype.kind is Kind.UNSIGNED else dtypes.s64)
            fits = scalar.all_of(fits, wide >= 0, wide <= scalar.index_scalar(last).to(wide.dtype))
            offsets[axis] += start.clamped(last)
        current = [fetch(result, offsets, fits) for result in results]
        updates = [scope.read(count + 1 + number, index) for number in range(count)]
        for result, value in zip(results, scope.apply(scope["to_apply"], *current, *updates), strict=True):
            nest.write(result, offsets, value, fits)


def _scatter_writes(ctx: CostContext) -> Footprint:
    indices = ctx.node.operands[_count(ctx)]
    written, _ = _addressing(ctx).footprints(ctx, ctx.whole(-1), indices)
    return written


def _scatter_reads(ctx: CostContext, wanted: Footprint) -> list[Footprint]:
    """An old value is read only where it is overwritten, and only if the combiner looks at it."""
    combiner = ctx["to_apply"]
    used = set(post_order([combiner.result]))
    return [_scatter_writes(ctx) if old in used else NOTHING for old in combiner.parameters[: _count(ctx)]]


define(
    "scatter",
    "Combine a window of updates into the operands for each vector of indices. "
    "A window that does not wholly fit is dropped.",
    Category.MULTI_NEST,
    arity=None,
    attributes={
        **dict.fromkeys(_SCATTER_AXES, OPTIONAL_AXES),
        "index_vector_dim": INTEGER,
        "to_apply": FUNCTION,
        "indices_are_sorted": HINT,
        "unique_indices": HINT,
    },
    infer=_scatter_type,
    reference=_scatter,
    fill=_fill_scatter,
    updates=_count,
    flops=lambda ctx, wanted: ctx.whole(-1).elements * ctx.flops_of(ctx["to_apply"]),
    reads=_scatter_reads,
    reads_sparsely=True,
    writes=_scatter_writes,
)
