"""Gathers and scatters: reading and writing at indices and masks that are data."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tensorglass.importers.aten.promotion import Value, as_tensor, check_fits, common_dtype, converted, with_axis
from tensorglass.importers.aten.registry import op
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.sizes import Shape, Size
from tensorglass.primitives.context import other_axes, pick
from tensorglass.tracing.library import indexing, maths, ordering, reductions
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.tracer import Traced, broadcast_together, select

Key = Sequence[Traced | None]
_COMBINERS = {"sum": "add", "add": "add", "mean": "add", "prod": "multiply", "multiply": "multiply"}
_COMBINERS |= {"amax": "maximum", "amin": "minimum"}

op("take")(lambda x, indices: indexing.take(x.reshape([x.size]), indices, 0))
op("index_select")(lambda x, axis, indices: indexing.take(with_axis(x), with_axis(indices), axis, from_end=False))
op("nonzero")(lambda x: ordering.nonzero(x, 1))


def _is_mask(index: Traced) -> bool:
    return index.dtype in (dtypes.pred, dtypes.u8)


def _resolved(x: Traced, key: Key) -> tuple[list[int], list[Traced], int]:
    """An advanced index as the axes that are indexed, their indices, and the axis of the result where those go."""
    indices: list[Traced | None] = []
    for index in key:
        axis = len(indices)
        if index is None:
            indices.append(None)
        elif _is_mask(index):
            mask = need_shape(index, x.shape[axis : axis + index.rank], "the mask")
            flat = ordering.true_positions(converted(mask, dtypes.pred).reshape([mask.size]))
            indices += ordering.unravel(flat, mask.shape)
        else:
            indices.append(indexing.checked_indices(index, x.shape[axis]))
    by_axis = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes = list(by_axis)
    are_adjacent = axes[-1] - axes[0] == len(axes) - 1
    first = axes[0] if are_adjacent else 0  # NumPy's rule
    return axes, broadcast_together(*by_axis.values()), first


@op("index.Tensor", "_unsafe_index.Tensor")
def _index(x: Traced, key: Key) -> Traced:
    return indexing.gather(x, *_resolved(x, key))


@op("masked_select")
def _masked_select(x: Traced, mask: Traced) -> Traced:
    x, mask = broadcast_together(with_axis(x), mask)
    return _index(x, [mask])


@op("index_put", "_unsafe_index_put")
def _index_put(x: Traced, key: Key, values: Traced, accumulate: bool) -> Traced:
    values = converted(values, x.dtype)
    *skipped, last = key
    if last is not None and _is_mask(last) and values.size == 1 and all(index is None for index in skipped):
        # One value under a mask is a `select`. That needs no count of the mask, and so no graph break.
        trailing = [1] * (x.rank - len(skipped) - last.rank)
        mask = converted(last, dtypes.pred).reshape([*last.shape, *trailing])
        value = values.reshape(())
        return select(mask, x + value if accumulate else value, x)
    if not x.rank:
        return _index_put(with_axis(x), key, values, accumulate)

    # The values broadcast to the shape of `x[key]`, but a scatter wants the axes of the indices first.
    axes, indices, first = _resolved(x, key)
    rest = pick(x.shape, other_axes(x.rank, axes))
    shape = *rest[:first], *indices[0].shape, *rest[first:]
    updates = values.squeeze(*range(values.rank - len(shape))).stretch(shape)
    index_axes = range(first, first + indices[0].rank)
    updates = updates.transpose([*index_axes, *other_axes(updates.rank, index_axes)])
    return indexing.scatter(x, axes, indices, updates, "add" if accumulate else None)


@op("gather")
def _gather(x: Traced, axis: int, indices: Traced, *, sparse_grad: bool) -> Traced:
    if indices.size == 0:
        return x.tracer.full(indices.shape, 0, x.dtype)
    return indexing.take_along(with_axis(x), with_axis(indices), axis, from_end=False)


@op("scatter")
def _scatter(x: Traced, axis: int, indices: Traced, source: Value, reduce: str | None = None) -> Traced:
    if indices.size == 0:
        return x
    x, indices = with_axis(x), with_axis(indices)
    updates = as_tensor(x.tracer, source, x.dtype)
    for other in range(updates.rank):  # the source may be larger than the indices
        updates = updates.slice(other, 0, indices.shape[other])
    combiner = _COMBINERS[reduce] if reduce else None
    return indexing.put_along(x.widened(), indices, updates.widened(), axis, combiner, from_end=False)


op("scatter_add")(partial(_scatter, reduce="add"))


@op("scatter_reduce.two")
def _scatter_reduce(
    x: Traced, axis: int, indices: Traced, source: Traced, reduce: str, *, include_self: bool
) -> Traced:
    if not include_self:
        identity = x.tracer.full([0], 0, x.dtype).reduce(_COMBINERS[reduce])
        x = _scatter(x, axis, indices, identity)
    total = _scatter(x, axis, indices, source, reduce)
    if reduce != "mean":
        return total
    counts = _scatter(x.tracer.full(x.shape, int(include_self), total.dtype), axis, indices, 1, "add")
    counts = select(counts.equals(0), 1, counts)
    return maths.floor_divide(total, counts) if x.dtype.kind in Kind.INTEGER else total / counts


@op("index_reduce")
def _index_reduce(x: Traced, axis: int, indices: Traced, source: Traced, reduce: str, **named: Any) -> Traced:
    source = with_axis(source)
    spread = with_axis(indices).unsqueeze(*other_axes(source.rank, [source.axis(axis)])).stretch(source.shape)
    return _scatter_reduce(x, axis, spread, source, reduce, **named)


@op("index_fill")
def _index_fill(x: Traced, axis: int, indices: Traced, value: Value) -> Traced:
    """Fill some slices. The indices may be negative, unlike those of `index_copy`, which PyTorch decomposes this to."""
    check_fits(value, x.dtype)
    x = with_axis(x)
    axis = x.axis(axis)
    positions = indexing.checked_indices(with_axis(indices), x.shape[axis])
    return indexing.scatter(x, [axis], [positions], as_tensor(x.tracer, value, x.dtype))


@op("masked_scatter")
def _masked_scatter(x: Traced, mask: Traced, source: Traced) -> Traced:
    x, mask = broadcast_together(x, mask)
    places = ordering.running_count(mask.reshape([mask.size])).reshape(x.shape)
    places = x.tracer.require(places, ~mask | (places < source.size), "the source has fewer elements than the mask")
    padded = source.reshape([source.size]).pad([(0, 1)])
    return select(mask, indexing.gather(padded, [0], [places]), x)


@op("repeat_interleave.Tensor")
def _repeat_positions(counts: Traced, *, output_size: Size | None) -> Traced:
    """Each position in `counts`, as many times as its count says."""
    tracer = counts.tracer
    counts = counts.to(dtypes.s64)
    counts = tracer.require(counts, counts >= 0, "a number of repeats is negative")
    length = counts.sum().sizes()[0] if output_size is None else output_size
    counts = tracer.require(counts, counts.sum().equals(length), "output_size is not the sum of the repeats")
    return group_numbers(reductions.cumulative("add", counts, 0), length)


def group_numbers(starts: Traced, length: Size) -> Traced:
    """For each position, how many groups have started by then."""
    marks = indexing.scatter(starts.tracer.full([length], 0, dtypes.s64), [0], [starts], starts.like(1), "add")
    return reductions.cumulative("add", marks, 0)


@op("searchsorted")
def _search_sorted(
    ordered: Traced, values: Value, *, out_int32: bool, right: bool, side: str | None, sorter: Traced | None
) -> Traced:
    """The insertion point of each value, as a count of the elements before it. So their order does not matter."""
    dtype = common_dtype(ordered, values)
    values = as_tensor(ordered.tracer, values, dtype).unsqueeze(-1)
    ordered = converted(ordered, dtype)
    if sorter is not None:
        is_inside = (sorter >= 0) & (sorter < ordered.shape[-1])
        ordered = ordered.tracer.require(ordered, is_inside, "an index in the sorter is out of range")
    if ordered.rank > 1:
        ordered = ordered.unsqueeze(-2)
    is_after = ordered > values if right or side == "right" else ordered >= values
    return (~is_after).to(dtypes.s64).sum([-1])


@op("bucketize")
def _bucketize(values: Value, ordered: Traced, *, out_int32: bool, right: bool) -> Traced:
    return _search_sorted(ordered, values, out_int32=out_int32, right=right, side=None, sorter=None)


@op("put")
def _put(x: Traced, indices: Traced, values: Traced, accumulate: bool) -> Traced:
    flat, indices, values = (tensor.reshape([tensor.size]) for tensor in (x, indices, values))
    return _index_put(flat, [indices], values, accumulate).reshape(x.shape)


@op("masked_scatter_backward")
def _masked_scatter_backward(gradient: Traced, mask: Traced, shape: Shape) -> Traced:
    gradient, mask = (x.reshape([x.size]) for x in broadcast_together(gradient, mask))
    zeros = gradient.like(0).stretch([sizes.product(shape)])
    places = select(mask, ordering.running_count(mask), zeros.size)  # one past the end is dropped
    return indexing.scatter(zeros, [0], [places], gradient).reshape(shape)
