"""Views and other ops that move elements to places that are known beforehand."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from tensorglass.importers.aten.promotion import Value, as_tensor, converted, with_axis
from tensorglass.importers.aten.registry import op
from tensorglass.importers.aten.storage import inverse
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Shape, Size
from tensorglass.ir.types import TensorType
from tensorglass.primitives.context import other_axes
from tensorglass.tracing.library import indexing
from tensorglass.tracing.tracer import Traced, Tracer, concatenate, select, stack

op("clone", "alias", "detach", "lift_fresh", "lift_fresh_copy", "prims::clone", "prims::view_of")(lambda x: x)
op("permute", "prims::transpose")(lambda x, axes: x.transpose(x.axes(axes)))
op("unsqueeze")(Traced.unsqueeze)
op("flip", "prims::rev")(lambda x, axes: with_axis(x).flip(*axes))
op("select.int")(indexing.at)
op("slice.Tensor")(
    lambda x, axis, start, end, step: indexing.slice_range(x, axis, start, end, x.tracer.assume.exact(step))
)
op("view_as_real")(lambda x: stack([x.apply("real"), x.apply("imag")], -1))
op("view_as_complex")(lambda x: indexing.at(x, -1, 0).apply("complex", indexing.at(x, -1, 1)))


@op("view.default", "_unsafe_view", "prims::reshape")
def _view(x: Traced, shape: Shape) -> Traced:
    rest = sizes.product(extent for extent in shape if extent != -1)
    return x.reshape(x.size // rest if extent == -1 else extent for extent in shape)


@op("view.dtype", "prims::view_of_dtype")
def _view_as_dtype(x: Traced, _: str, *, result: TensorType) -> Traced:
    old, new = x.dtype.bytes, result.dtype.bytes
    if dtypes.pred in (x.dtype, result.dtype):
        raise Error("the bits of booleans cannot be viewed")
    whole = x.shape if old == new else (*x.shape[:-1], x.shape[-1] * old // new)
    shape = (*x.shape, old // new) if old > new else whole
    x = x.reshape([*whole, new // old]) if old < new else x
    return x.primitive("bitcast-convert", type=TensorType(result.dtype, shape)).reshape(whole)


@op("expand")
def _expand(x: Traced, shape: Shape, *, implicit: bool) -> Traced:
    return x.stretch(x.shape[axis - len(shape)] if extent == -1 else extent for axis, extent in enumerate(shape))


@op("prims::broadcast_in_dim")
def _broadcast(x: Traced, shape: Shape, axes: Sequence[int]) -> Traced:
    return x.unsqueeze(*other_axes(len(shape), axes)).stretch(shape)


@op("squeeze", "prims::squeeze")
def _squeeze(x: Traced, axes: Sequence[int] | int | None = None, *, result: TensorType) -> Traced:
    """PyTorch has settled whether each symbolic size is 1."""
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
    """An empty vector may be joined to anything."""
    kept = [converted(x, result.dtype) for x in parts if x.shape != (0,)]
    return concatenate(kept, axis) if kept else parts[0]


@op("repeat")
def _repeat(x: Traced, counts: Shape) -> Traced:
    pairs = list(zip(counts, (1,) * (len(counts) - x.rank) + x.shape, strict=True))
    spread = x.reshape(n for _, extent in pairs for n in (1, extent)).stretch(n for pair in pairs for n in pair)
    return spread.reshape(count * extent for count, extent in pairs)


@op("constant_pad_nd")
def _pad(x: Traced, amounts: Shape, value: Value) -> Traced:
    widths = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    return x.pad([*[(0, 0)] * (x.rank - len(widths)), *widths], as_tensor(x.tracer, value, x.dtype))


@op("slice_scatter")
def _slice_scatter(x: Traced, part: Traced, axis: int, start: Size | None, end: Size | None, step: Size) -> Traced:
    assume, extent = x.tracer.assume, x.shape[axis := x.axis(axis)]
    step, count = assume.exact(step), part.shape[axis]
    if assume.equal(count, 0):
        return x
    first = indexing.slice_range(x, axis, None, start or 0).shape[axis]
    placed = (first, extent - first - (count - 1) * step - 1, step - 1)
    padding = tuple(placed if other == axis else (0, 0, 0) for other in range(x.rank))

    def spread(values: Traced) -> Traced:
        return values.primitive("pad", values.like(0), padding=padding)

    return select(spread(x.tracer.full(part.shape, True, dtypes.pred)), spread(converted(part, x.dtype)), x)


@op("select_scatter")
def _select_scatter(x: Traced, part: Traced, axis: int, index: Size) -> Traced:
    places = x.tracer.iota(x.shape, axis := x.axis(axis))
    position = indexing.checked_indices(x.tracer.number(index), x.shape[axis])
    return select(places.equals(position), converted(part, x.dtype).unsqueeze(axis), x)


def _diagonal_indices(x: Traced, offset: int, axes: Sequence[int]) -> list[Traced]:
    assume, starts = x.tracer.assume, (max(-offset, 0), max(offset, 0))
    length = assume.minimum(*(x.shape[axis] - start for axis, start in zip(axes, starts, strict=True)))
    return [x.tracer.iota([assume.maximum(length, 0)]) + start for start in starts]


@op("diagonal")
def _diagonal(x: Traced, offset: int, *axes: int) -> Traced:
    return indexing.gather(x, x.axes(axes), _diagonal_indices(x, offset, axes), x.rank - 2)


@op("diagonal_scatter")
def _diagonal_scatter(x: Traced, part: Traced, offset: int, *axes: int) -> Traced:
    return indexing.scatter(x, x.axes(axes), _diagonal_indices(x, offset, axes), converted(part, x.dtype).move(-1, 0))


@op("unfold")
def _unfold(x: Traced, axis: int, length: int, step: int) -> Traced:
    if not x.rank:
        return x.stretch([length])
    shape = (x.shape[axis := x.axis(axis)] - length) // step + 1, length
    return indexing.gather(x, [axis], [_strided(x.tracer, shape, (step, 1), 0)], axis).move(axis + 1, -1)


def _strided(tracer: Tracer, shape: Shape, strides: Shape, offset: Size) -> Traced:
    steps = (tracer.iota(shape, axis) * stride for axis, stride in enumerate(strides))
    return sum(steps, tracer.full(shape, offset, dtypes.s64))


def _in_storage(x: Traced, shape: Shape, strides: Shape, offset: Size | None) -> Traced:
    tracer = x.tracer
    last = sizes.total([offset or 0, *((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))])
    is_inside = tracer.assume.fits(0, offset or 0) and tracer.assume.fits(last + 1, x.size)
    if not (is_inside or tracer.assume.equal(sizes.product(shape), 0)):
        raise Error("it reaches memory outside the tensor")
    return _strided(tracer, shape, strides, offset or 0)


@op("as_strided", "prims::as_strided")
def _as_strided(x: Traced, shape: Shape, strides: Shape, offset: Size | None, *, order: Sequence[int] = ()) -> Traced:
    """`order` lists the axes from the outermost in memory."""
    storage = x.transpose(order).reshape([x.size])
    return indexing.gather(storage, [0], [_in_storage(x, shape, strides, offset)])


@op("as_strided_scatter", "prims::as_strided_scatter")
def _as_strided_scatter(
    x: Traced, part: Traced, shape: Shape, strides: Shape, offset: Size | None, *, order: Sequence[int] = ()
) -> Traced:
    stored = x.transpose(order)
    storage = indexing.scatter(stored.reshape([x.size]), [0], [_in_storage(x, shape, strides, offset)], part)
    return storage.reshape(stored.shape).transpose(inverse(order))
