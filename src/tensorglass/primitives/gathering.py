"""Reading at indices that come from data. They are clamped so that the whole slice is in bounds."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorglass.ir import sizes
from tensorglass.ir.dtypes import Array, Kind
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Index, Shape, Size
from tensorglass.ir.types import TensorType
from tensorglass.primitives.attributes import HINT, INTEGER, OPTIONAL_AXES, Attribute, Form
from tensorglass.primitives.context import Evaluation, OpContext, other_axes, pick, place
from tensorglass.primitives.costing import CostContext
from tensorglass.primitives.elementwise.definition import computable
from tensorglass.primitives.footprints import Footprint, Progression
from tensorglass.primitives.op import Category, define, every_operand
from tensorglass.primitives.scalar import Scalar
from tensorglass.primitives.scope import Scope


def need_window_fits(ctx: OpContext, window: Sequence[Size], operand: TensorType) -> None:
    """Require a slice of this shape to fit in the operand."""
    ctx.need_each(window, operand.rank, "a slice size")
    what = f"a slice that fits in {operand}, but it has the shape {list(window)}"
    for size, extent in zip(window, operand.shape, strict=True):
        ctx.need_at_most(0, size, what)
        ctx.need_at_most(size, extent, what)


def need_starts(ctx: OpContext, first: int) -> None:
    """Require the operands from `first` on to be the starts of a slice of the first operand."""
    ctx.need(len(ctx.tensors) >= first, f"at least {first} operands")
    ctx.need_operands(first + ctx.tensors[0].rank, ", with a start for each axis")
    for start in ctx.tensors[first:]:
        ctx.need(start.rank == 0 and start.dtype.kind in Kind.INTEGER, f"integer scalars as starts, not {start}")


def window_slices(starts: Sequence[Array], window: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    """The NumPy key of a dynamic slice, with its starts clamped."""
    key = []
    for start, size, extent in zip(starts, window, shape, strict=True):
        clamped = min(max(int(start), 0), extent - size)
        key.append(slice(clamped, clamped + size))
    return tuple(key)


def index_in_window(scope: Scope, first: int, index: Index, window: Shape) -> Index:
    """The index in the first operand of an element of a dynamic slice of it."""
    shape = scope.tensors[0].shape
    starts = (scope.read(first + axis, ()).clamped(shape[axis] - window[axis]) for axis in range(len(index)))
    return tuple(offset + start for offset, start in zip(index, starts, strict=True))


def window_footprint(ctx: CostContext, first: int, wanted: Footprint, window: Sequence[int]) -> Footprint:
    """The footprint in the first operand of a part of a dynamic slice, whose starts are the operands from `first`."""
    axes = []
    for axis, size, extent in zip(wanted.axes, window, ctx.shape_of(0), strict=True):
        axes.append(axis if size == extent else _anywhere(extent, axis.touched))
    return wanted.mapped(axes)._replace(picked_by=(ctx.node.operands[first:], wanted))


def _anywhere(extent: int, touched: int) -> Progression:
    return Progression.between(0, extent - 1, 1, touched)


def _dynamic_slice_type(ctx: OpContext) -> TensorType:
    need_starts(ctx, 1)
    need_window_fits(ctx, ctx["dynamic_slice_sizes"], ctx.tensors[0])
    return TensorType(ctx.tensors[0].dtype, ctx["dynamic_slice_sizes"])


define(
    "dynamic-slice",
    "A slice of a fixed shape that starts where the other operands say.",
    Category.VIEW,
    arity=None,
    attributes={"dynamic_slice_sizes": Attribute(Form.SIZES)},
    infer=_dynamic_slice_type,
    reference=lambda ctx, value, *starts: value[window_slices(starts, ctx.shape, value.shape)],
    element=lambda scope, index: scope.read(0, index_in_window(scope, 1, index, scope.result.shape)),
    reads=lambda ctx, wanted: [window_footprint(ctx, 1, wanted, ctx.shape)],
    reads_sparsely=True,
)


class Addressing:
    """How gather and scatter relate three tensors: an operand, its indices, and the slices.

    Each axis of the slices either runs along a window of the operand, or picks a vector of indices,
    which says where that window starts. The two ops have the same five lists of axes, under the `names` of each.
    """

    def __init__(self, ctx: OpContext, indices: TensorType, names: Sequence[str]) -> None:
        self.ctx = ctx
        self.indices = indices
        self.names = names
        self.operand = ctx.tensors[0]
        self.vector_axis: int = ctx["index_vector_dim"]
        self.window_axes, self.dropped, self.indexed, self.batching, self.index_batching = (ctx[name] for name in names)
        self.spanned = other_axes(self.operand.rank, self.dropped, self.batching)
        """The axes of the operand that the window axes of the slices run along."""
        self.index_axes = other_axes(indices.rank, [self.vector_axis])
        self.rank = len(self.index_axes) + len(self.window_axes)
        self.picking_axes = other_axes(self.rank, self.window_axes)
        """The axes of the slices that pick a vector of indices. They correspond to `index_axes`."""

    def verify(self) -> None:
        ctx, operand, indices = self.ctx, self.operand, self.indices
        window, dropped, indexed, batching, index_batching = self.names
        ctx.need(indices.dtype.kind in Kind.INTEGER, f"integer indices, not {indices.dtype}")
        ctx.need(0 <= self.vector_axis <= indices.rank, f"index_vector_dim to be at most {indices.rank}")
        ctx.need_axes(self.window_axes, self.rank, window)
        ctx.need(list(self.window_axes) == sorted(self.window_axes), f"{window} in ascending order")
        ctx.need_axes(self.dropped + self.batching, operand.rank, f"{dropped} and {batching}")
        ctx.need_axes(self.indexed + self.batching, operand.rank, f"{indexed} and {batching}")
        ctx.need_axes(self.index_batching, indices.rank, index_batching)
        ctx.need(self.vector_axis not in self.index_batching, f"index_vector_dim outside {index_batching}")
        ctx.need_each(self.window_axes, len(self.spanned), f"an entry of {window}")
        length = indices.shape[self.vector_axis] if self.vector_axis < indices.rank else 1
        ctx.need_equal([length], [len(self.indexed)], f"index vectors as long as {indexed}")
        batch_sizes = pick(operand.shape, self.batching), pick(indices.shape, self.index_batching)
        ctx.need_equal(*batch_sizes, "equal sizes on the batching axes")

    def slices_shape(self, window: Sequence[Size]) -> Shape:
        """The shape of a gather's result or a scatter's updates, from the sizes along the window axes."""
        picking = pick(self.indices.shape, self.index_axes)
        return place((self.picking_axes, picking), (self.window_axes, window))

    def locate(self, index: Sequence[Any]) -> tuple[dict[int, tuple[Any, ...]], list[Any]]:
        """For an index in the slices: where each indexed axis finds its start, and the offset on every axis.

        The index may hold sizes, NumPy arrays or progressions.
        """
        picked = pick(index, self.picking_axes)
        offsets: list[Any] = [0] * self.operand.rank
        for axis, i in zip(self.spanned, pick(index, self.window_axes), strict=True):
            offsets[axis] = i
        for axis, index_axis in zip(self.batching, self.index_batching, strict=True):
            offsets[axis] = picked[self.index_axes.index(index_axis)]
        if self.vector_axis >= self.indices.rank:  # each vector is a single index, and has no axis
            return dict.fromkeys(self.indexed, picked), offsets
        before, after = picked[: self.vector_axis], picked[self.vector_axis :]
        starts = {axis: (*before, component, *after) for component, axis in enumerate(self.indexed)}
        return starts, offsets

    def footprints(self, ctx: CostContext, slices: Footprint, indices: Node) -> tuple[Footprint, Footprint]:
        """The parts of the operand and of the indices that a part of the slices touches, if no two windows overlap."""
        picked = pick(slices.axes, self.picking_axes)
        windows = math.prod(axis.touched for axis in picked)
        _, offsets = self.locate(slices.axes)
        axes = [offset or Progression.whole(1) for offset in offsets]
        for axis in self.indexed:
            axes[axis] = _anywhere(ctx.shape_of(0)[axis], windows * axes[axis].touched)
        in_operand = slices.mapped(axes)._replace(picked_by=(indices, slices))
        index_axes = list(picked)
        if self.vector_axis < self.indices.rank:
            index_axes.insert(self.vector_axis, Progression.whole(len(self.indexed)))
        return in_operand, slices.mapped(index_axes, len(self.indexed))


def as_positions(indices: Array) -> Array:
    """Indices as s64, with the huge unsigned ones still out of range."""
    if indices.dtype == np.uint64:
        indices = np.asarray(np.minimum(indices, 2**62))
    return computable(indices).astype(np.int64)


_GATHER_AXES = (
    "offset_dims",
    "collapsed_slice_dims",
    "start_index_map",
    "operand_batching_dims",
    "start_indices_batching_dims",
)


def _addressing(ctx: OpContext) -> Addressing:
    return Addressing(ctx, ctx.tensors[1], _GATHER_AXES)


def _gather_type(ctx: OpContext) -> TensorType:
    addressing = _addressing(ctx)
    window = ctx["slice_sizes"]
    addressing.verify()
    need_window_fits(ctx, window, addressing.operand)
    for axis in addressing.dropped + addressing.batching:
        ctx.need_at_most(window[axis], 1, f"a slice size of at most 1 on axis {axis}, which it collapses")
    shape = addressing.slices_shape(pick(window, addressing.spanned))
    for axis in addressing.dropped:
        if window[axis] != 1 and 0 not in shape:
            ctx.need_at_most(1, addressing.operand.shape[axis], f"an element to read on axis {axis}")
    return TensorType(addressing.operand.dtype, shape)


def _last_start(ctx: OpContext, axis: int) -> Any:
    return ctx.tensors[0].shape[axis] - sizes.maximum(ctx["slice_sizes"][axis], 1)


def _gather(ctx: Evaluation, operand: Array, indices: Array) -> Array:
    if 0 in ctx.shape:
        return np.zeros(ctx.shape, operand.dtype)
    starts, offsets = _addressing(ctx).locate(np.indices(ctx.shape, sparse=True))
    for axis, at in starts.items():
        offsets[axis] = offsets[axis] + np.clip(as_positions(indices)[at], 0, _last_start(ctx, axis))
    return np.broadcast_to(operand[tuple(offsets)], ctx.shape)


def _gather_element(scope: Scope, index: Index) -> Scalar:
    starts, offsets = _addressing(scope).locate(index)
    for axis, at in starts.items():
        offsets[axis] += scope.read(1, at).clamped(_last_start(scope, axis))
    return scope.read(0, offsets)


define(
    "gather",
    "A slice of the first operand for each vector of indices in the second.",
    Category.VIEW,
    arity=2,
    attributes={
        **dict.fromkeys(_GATHER_AXES, OPTIONAL_AXES),
        "index_vector_dim": INTEGER,
        "slice_sizes": Attribute(Form.SIZES),
        "indices_are_sorted": HINT,
    },
    infer=_gather_type,
    reference=_gather,
    element=_gather_element,
    weight=4,
    rereads=every_operand,
    reads=lambda ctx, wanted: _addressing(ctx).footprints(ctx, wanted, ctx.node.operands[1]),
    reads_sparsely=True,
)
