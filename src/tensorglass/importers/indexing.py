"""Reading and writing at indices, as both ONNX and PyTorch do. An index that is out of range is an error."""

from collections.abc import Sequence

from tensorglass.importers.assumptions import Guard
from tensorglass.importers.context import Context
from tensorglass.importers.traced import Traced, select, stack, together
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.primitives.context import other_axes
from tensorglass.tracing.reductions import combiner


def fits(context: Context, a: Size, b: Size) -> bool:
    """`a <= b`, for a check that a valid program passes: until a call gives the sizes, it is taken to hold."""
    assume = context.assume
    if assume.hints is not None or sizes.at_most(a, b) or sizes.at_most(b + 1, a):
        return assume.at_most(a, b)
    return assume.made.setdefault(Guard(a - b, False), True)


def need_shape(x: Traced, shape: Sequence[Size], name: str) -> Traced:
    """The same tensor, with its sizes written as those of `shape`."""
    equal = x.context.assume.equal
    if x.rank != len(shape) or not all(equal(a, b, guess=True) for a, b in zip(x.shape, shape, strict=True)):
        raise Error(f"{name} must have the shape {list(shape)}")
    return x.reshape(shape)


def positions(indices: Traced, extent: Size, from_end: bool = True) -> Traced:
    """As s64, counted from the front. With `from_end`, negative ones are allowed."""
    if indices.dtype.kind not in Kind.INTEGER:
        raise Error(f"indices must be integers, not {indices.dtype}")
    context, indices = indices.context, indices.to(dtypes.s64)
    complaint = f"an index is out of range for an axis of size {extent}"
    if (known := indices.known()) is not None and known.size:
        least, greatest = int(known.min()), int(known.max())
        if least >= 0 and context.assume.at_most(greatest + 1, extent):
            return indices
    indices = select(indices < 0, indices + extent, indices) if from_end else indices
    return context.require(indices, (indices >= 0) & (indices < extent), complaint)


def ranged(x: Traced, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> Traced:
    """What Python's `start:stop:step` gives along one axis."""
    assume, extent = x.context.assume, x.shape[axis := x.axis(axis)]
    if not step:
        raise Error("a step cannot be 0")

    def bound(position: Size | None, default: Size) -> Size:
        if position is None:
            return default
        if isinstance(position, int) and abs(position) >= 2**62:  # how exporters write "to the end"
            return extent if (position > 0) == (step > 0) else 0
        position = position if assume.at_most(0, position) else position + extent
        return assume.minimum(assume.maximum(position if step > 0 else extent - 1 - position, 0), extent)

    first = bound(start, 0)
    x = x if step > 0 else x.surface("flip", axis=(axis,))
    return x.slice(axis, first, assume.maximum(bound(stop, extent), first), abs(step))


def at(x: Traced, axis: int, index: Size) -> Traced:
    """The part at one position, without that axis."""
    assume, extent = x.context.assume, x.shape[axis := x.axis(axis)]
    position = index if assume.at_most(0, index) else index + extent
    if not (assume.at_most(0, position) and assume.at_most(position + 1, extent)):
        raise Error(f"the index {index} is out of range for an axis of size {extent}")
    return x.slice(axis, position, position + 1).reshape(x.shape[:axis] + x.shape[axis + 1 :])


def part_at(x: Traced, number: Traced) -> Traced:
    """`x[number]`, for a scalar that is in range."""
    if x.context.assume.equal(x.shape[0], 0):
        return x.context.full(x.shape[1:], 0, x.dtype)
    corner = [number, *[number.like(0)] * (x.rank - 1)]
    return x.primitive("dynamic-slice", *corner, dynamic_slice_sizes=(1, *x.shape[1:])).reshape(x.shape[1:])


def with_part_at(x: Traced, part: Traced, number: Traced) -> Traced:
    return x.primitive("dynamic-update-slice", part.unsqueeze(0), number, *[number.like(0)] * part.rank)


def gather(x: Traced, axes: Sequence[int], indices: Sequence[Traced], first: int = 0) -> Traced:
    """Index some axes, with indices that broadcast together and are in range. Their axes go in from `first`."""
    indices = together(*indices)
    rank, kept = indices[0].rank, other_axes(x.rank, axes)
    if any(x.context.assume.equal(x.shape[axis], 0) for axis in axes):
        rest = [x.shape[axis] for axis in kept]
        empty = x.context.full([*rest[:first], *indices[0].shape, *rest[first:]], 0, x.dtype)
        return x.context.require(empty, x.context.number(indices[0].size).equals(0), "an empty axis is indexed")
    return x.primitive(
        "gather",
        stack(indices, rank) if len(axes) > 1 else indices[0],
        offset_dims=tuple(other_axes(len(kept) + rank, range(first, first + rank))),
        collapsed_slice_dims=tuple(sorted(axes)),
        start_index_map=tuple(axes),
        index_vector_dim=rank,
        slice_sizes=tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape)),
    )


def take(x: Traced, indices: Traced, axis: int, from_end: bool = True) -> Traced:
    """The axes of the indices take the place of one axis."""
    axis = x.axis(axis)
    if indices.size == 1 and indices.dtype.kind in Kind.INTEGER and x.context.known.value(indices.node) is not None:
        (index,) = indices.sizes()
        if from_end or x.context.assume.at_most(0, index):
            return at(x, axis, index).reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    return gather(x, [axis], [positions(indices, x.shape[axis], from_end)], axis)


def _along(x: Traced, indices: Traced, axis: int, from_end: bool) -> list[Traced]:
    """An index for every axis, of which all but one are the element's own position."""
    if indices.rank != x.rank:
        raise Error("the indices need as many axes as the data")
    if not all(x.context.assume.at_most(indices.shape[other], x.shape[other]) for other in other_axes(x.rank, [axis])):
        raise Error("the indices are larger than the data")
    chosen = positions(indices, x.shape[axis], from_end)
    return [chosen if other == axis else x.context.iota(indices.shape, other) for other in range(x.rank)]


def take_along(x: Traced, indices: Traced, axis: int, from_end: bool = True) -> Traced:
    """The result has the shape of the indices, each of which replaces its own position on one axis."""
    others = tuple(other_axes(x.rank, [axis := x.axis(axis)]))
    chosen = _along(x, indices, axis, from_end)
    if x.context.assume.equal(indices.size, 0) or x.context.assume.equal(x.size, 0):
        return gather(x, range(x.rank), chosen)
    for other in others:
        x = x.slice(other, 0, indices.shape[other])
    batching = {"operand_batching_dims": others, "start_indices_batching_dims": others}
    addressing = {"collapsed_slice_dims": (axis,), "start_index_map": (axis,), "index_vector_dim": x.rank}
    return x.primitive("gather", chosen[axis], slice_sizes=(1,) * x.rank, **batching, **addressing)


def scatter(
    x: Traced, axes: Sequence[int], indices: Sequence[Traced], updates: Traced, op: str | None = None
) -> Traced:
    """The inverse of `gather` from axis 0. Updates are combined by a primitive or "mean", or else the last wins."""
    if op == "mean":
        return _scatter_mean(x, axes, indices, updates)
    indices = together(*indices)
    rank, rest = indices[0].rank, [x.shape[axis] for axis in other_axes(x.rank, axes)]
    return x.primitive(
        "scatter",
        stack(indices, rank) if len(axes) > 1 else indices[0],
        updates.stretch([*indices[0].shape, *rest]),
        update_window_dims=tuple(range(rank, rank + len(rest))),
        inserted_window_dims=tuple(sorted(axes)),
        scatter_dims_to_operand_dims=tuple(axes),
        index_vector_dim=rank,
        to_apply=combiner(op, x.dtype),
    )


def _scatter_mean(x: Traced, axes: Sequence[int], indices: Sequence[Traced], updates: Traced) -> Traced:
    """Of each element and its updates. Summing shares of it cannot overflow. Integers round down."""
    if x.dtype.kind not in Kind.INTEGER | Kind.FLOAT:
        raise Error(f"{x.dtype} has no mean")
    wide = dtypes.f64 if x.dtype.is_float else x.dtype if x.dtype.bits == 64 else dtypes.s64
    own, updates, one = x.to(wide), updates.to(wide), x.context.number(1, wide)
    counts = scatter(one.stretch(x.shape), axes, indices, one, "add")
    sharers = gather(counts, axes, indices)
    shares = scatter(own / counts, axes, indices, updates / sharers, "add")
    if x.dtype.is_float:
        total = scatter(own, axes, indices, updates, "add")
        return select(total.apply("is-finite"), total / counts, shares).to(x.dtype)
    rest = scatter(own.apply("remainder", counts), axes, indices, updates.apply("remainder", sharers), "add")
    return (shares + rest / counts - (rest.apply("remainder", counts) < 0).to(wide)).to(x.dtype)


def put_along(
    x: Traced, indices: Traced, updates: Traced, axis: int, op: str | None = None, from_end: bool = True
) -> Traced:
    """The inverse of `take_along`."""
    return scatter(x, range(x.rank), _along(x, indices, x.axis(axis), from_end), updates, op)
