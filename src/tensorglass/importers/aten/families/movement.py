"""Views and other ops that move elements to places that are known beforehand."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from tensorglass.importers.aten.promotion import Value, as_tensor, converted, with_axis
from tensorglass.importers.aten.registry import op
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Shape, Size
from tensorglass.ir.types import TensorType
from tensorglass.primitives.context import inverse_order, other_axes
from tensorglass.tracing.library import indexing
from tensorglass.tracing.tracer import Traced, Tracer, concatenate, select, stack

op("clone", "alias", "detach", "lift_fresh", "lift_fresh_copy", "prims::clone", "prims::view_of")(lambda x: x)
op("permute", "prims::transpose")(lambda x, axes: x.transpose(x.axes(axes)))
op("unsqueeze")(Traced.unsqueeze)
op("flip", "prims::rev")(lambda x, axes: with_axis(x).flip(*axes))
op("select.int")(indexing.at)
op("view_as_real")(lambda x: stack([x.apply("real"), x.apply("imag")], -1))
op("view_as_complex")(lambda x: indexing.at(x, -1, 0).apply("complex", indexing.at(x, -1, 1)))


@op("slice.Tensor")
def _slice(x: Traced, axis: int, start: Size | None, end: Size | None, step: Size) -> Traced:
    return indexing.slice_range(x, axis, start, end, x.tracer.assume.exact(step))


@op("view.default", "_unsafe_view", "prims::reshape")
def _view(x: Traced, shape: Shape) -> Traced:
    rest = sizes.product(extent for extent in shape if extent != -1)
    return x.reshape(x.size // rest if extent == -1 else extent for extent in shape)


@op("view.dtype", "prims::view_of_dtype")
def _view_as_dtype(x: Traced, _: str, *, result: TensorType) -> Traced:
    """The same bits in another dtype. PyTorch scales the last axis, where `bitcast-convert` adds or removes one."""
    if dtypes.pred in (x.dtype, result.dtype):
        raise Error("the bits of booleans cannot be viewed")

    def bitcast(source: Traced, shape: Shape) -> Traced:
        return source.primitive("bitcast-convert", type=TensorType(result.dtype, shape))

    old, new = x.dtype.bytes, result.dtype.bytes
    if old == new:
        return bitcast(x, x.shape)
    shape = (*x.shape[:-1], x.shape[-1] * old // new)
    if old > new:
        return bitcast(x, (*x.shape, old // new)).reshape(shape)
    return bitcast(x.reshape([*shape, new // old]), shape)


@op("expand")
def _expand(x: Traced, shape: Shape, *, implicit: bool) -> Traced:
    return x.stretch(x.shape[axis - len(shape)] if extent == -1 else extent for axis, extent in enumerate(shape))


@op("prims::broadcast_in_dim")
def _broadcast(x: Traced, shape: Shape, axes: Sequence[int]) -> Traced:
    return x.unsqueeze(*other_axes(len(shape), axes)).stretch(shape)


@op("squeeze", "prims::squeeze")
def _squeeze(x: Traced, axes: Sequence[int] | int | None = None, *, result: TensorType) -> Traced:
    """Drop the chosen axes of size 1. The rank of `result` tells whether PyTorch took a symbolic size to be 1."""
    chosen = with_axis(x).axes([axes] if isinstance(axes, int) else axes)
    ones = [axis for axis in range(x.rank) if axis in chosen and x.shape[axis] == 1]
    if x.rank - len(ones) > result.rank:
        ones = [axis for axis in chosen if x.tracer.assume.equal(x.shape[axis], 1, guess=True)]
    return x.squeeze(*ones)


@op("prims::split_dim")
def _split_axis(x: Traced, axis: int, outer: Size) -> Traced:
    return x.reshape([*x.shape[:axis], outer, x.shape[axis] // outer, *x.shape[axis + 1 :]])


@op("prims::collapse_view", "prims::collapse")
def _collapse(x: Traced, first: int, last: int) -> Traced:
    return x.reshape([*x.shape[:first], sizes.product(x.shape[first : last + 1]), *x.shape[last + 1 :]])


@op("split_with_sizes")
def _split(x: Traced, lengths: Shape, axis: int) -> list[Traced]:
    ends = list(accumulate([0, *lengths]))
    if not x.tracer.assume.equal(ends[-1], x.shape[axis], guess=True):
        raise Error(f"the parts {list(lengths)} do not add up to {x.shape[axis]}")
    return [x.slice(x.axis(axis), start, end) for start, end in pairwise(ends)]


@op("cat", "prims::cat")
def _concatenate(parts: Sequence[Traced], axis: int, *, result: TensorType) -> Traced:
    """A concatenation, in which an empty vector may be joined to tensors of any rank."""
    kept = [converted(x, result.dtype) for x in parts if x.shape != (0,)]
    return concatenate(kept, axis) if kept else parts[0]


@op("repeat")
def _repeat(x: Traced, counts: Shape) -> Traced:
    """Tile a tensor: each axis gets a new one before it, which is broadcast and then merged with it."""
    extents = (1,) * (len(counts) - x.rank) + x.shape
    pairs = list(zip(counts, extents, strict=True))
    interleaved = x.reshape(size for extent in extents for size in (1, extent))
    tiled = interleaved.stretch(size for pair in pairs for size in pair)
    return tiled.reshape(count * extent for count, extent in pairs)


@op("constant_pad_nd")
def _pad(x: Traced, amounts: Shape, value: Value) -> Traced:
    widths = list(zip(amounts[::2], amounts[1::2], strict=True))  # from the last axis
    widths += [(0, 0)] * (x.rank - len(widths))
    return x.pad(widths[::-1], as_tensor(x.tracer, value, x.dtype))


@op("slice_scatter")
def _slice_scatter(x: Traced, part: Traced, axis: int, start: Size | None, end: Size | None, step: Size) -> Traced:
    """`x` with a slice replaced by `part`, which is padded to the shape of `x` and selected by a mask."""
    axis = x.axis(axis)
    step = x.tracer.assume.exact(step)
    count = part.shape[axis]
    if x.tracer.assume.equal(count, 0):
        return x
    first = indexing.slice_range(x, axis, None, start or 0).shape[axis]
    last = first + (count - 1) * step
    placed = (first, x.shape[axis] - last - 1, step - 1)
    padding = tuple(placed if other == axis else (0, 0, 0) for other in range(x.rank))

    def spread(values: Traced) -> Traced:
        return values.primitive("pad", values.like(0), padding=padding)

    is_in_slice = spread(x.tracer.full(part.shape, True, dtypes.pred))
    return select(is_in_slice, spread(converted(part, x.dtype)), x)


@op("select_scatter")
def _select_scatter(x: Traced, part: Traced, axis: int, index: Size) -> Traced:
    axis = x.axis(axis)
    places = x.tracer.iota(x.shape, axis)
    position = indexing.checked_indices(x.tracer.number(index), x.shape[axis])
    return select(places.equals(position), converted(part, x.dtype).unsqueeze(axis), x)


def _diagonal_indices(x: Traced, offset: int, axes: Sequence[int]) -> list[Traced]:
    assume = x.tracer.assume
    starts = max(-offset, 0), max(offset, 0)
    length = assume.minimum(*(x.shape[axis] - start for axis, start in zip(axes, starts, strict=True)))
    return [x.tracer.iota([assume.maximum(length, 0)]) + start for start in starts]


@op("diagonal")
def _diagonal(x: Traced, offset: int, *axes: int) -> Traced:
    return indexing.gather(x, x.axes(axes), _diagonal_indices(x, offset, axes), x.rank - 2)


@op("diagonal_scatter")
def _diagonal_scatter(x: Traced, part: Traced, offset: int, *axes: int) -> Traced:
    updates = converted(part, x.dtype).move(-1, 0)
    return indexing.scatter(x, x.axes(axes), _diagonal_indices(x, offset, axes), updates)


@op("unfold")
def _unfold(x: Traced, axis: int, length: int, step: int) -> Traced:
    if not x.rank:
        return x.stretch([length])
    axis = x.axis(axis)
    count = (x.shape[axis] - length) // step + 1
    places = _strided(x.tracer, (count, length), (step, 1), 0)
    return indexing.gather(x, [axis], [places], axis).move(axis + 1, -1)


def _strided(tracer: Tracer, shape: Shape, strides: Shape, offset: Size) -> Traced:
    """The position in flat storage of each element of a strided view."""
    steps = (tracer.iota(shape, axis) * stride for axis, stride in enumerate(strides))
    return sum(steps, tracer.full(shape, offset, dtypes.s64))


def _in_storage(x: Traced, shape: Shape, strides: Shape, offset: Size | None) -> Traced:
    """`_strided`, for a view that must stay inside the storage of `x`."""
    assume = x.tracer.assume
    first = offset or 0
    last = first + sizes.total((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    is_inside = assume.fits(0, first) and assume.fits(last + 1, x.size)
    if not (is_inside or assume.equal(sizes.product(shape), 0)):
        raise Error("it reaches memory outside the tensor")
    return _strided(x.tracer, shape, strides, first)


@op("as_strided", "prims::as_strided")
def _as_strided(x: Traced, shape: Shape, strides: Shape, offset: Size | None, *, order: Sequence[int] = ()) -> Traced:
    """A strided view of the storage of `x`, whose axes `order` lists from the outermost in memory."""
    storage = x.transpose(order).reshape([x.size])
    return indexing.gather(storage, [0], [_in_storage(x, shape, strides, offset)])


@op("as_strided_scatter", "prims::as_strided_scatter")
def _as_strided_scatter(
    x: Traced, part: Traced, shape: Shape, strides: Shape, offset: Size | None, *, order: Sequence[int] = ()
) -> Traced:
    stored = x.transpose(order)
    storage = indexing.scatter(stored.reshape([x.size]), [0], [_in_storage(x, shape, strides, offset)], part)
    return storage.reshape(stored.shape).transpose(inverse_order(order))
