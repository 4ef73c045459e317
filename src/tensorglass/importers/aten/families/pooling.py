"""Pooling and its gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensorglass.importers.aten.families.convolution import covering, window_of
from tensorglass.importers.aten.registry import op
from tensorglass.ir import sizes
from tensorglass.ir.sizes import Shape, Size
from tensorglass.tracing.library import indexing, reductions, windows
from tensorglass.tracing.tracer import Traced, Tracer, select

Pool = Callable[..., Any]


def _pooling(*names: str) -> Callable[[Pool], Pool]:
    """Like `op`, for 2 and 3 spatial axes, with `{}` in a name for that number. It adds any missing batch axis."""

    def expand(pool: Pool, rank: int, x: Traced, *others: Any) -> Any:
        if x.rank == rank + 2:
            return pool(x, *others)
        batched = [value.unsqueeze(0) if isinstance(value, Traced) else value for value in (x, *others)]
        result = pool(*batched)
        if isinstance(result, Traced):
            return result.squeeze(0)
        return [part.squeeze(0) for part in result]

    def define(pool: Pool) -> Pool:
        for rank in 2, 3:
            op(*(name.format(rank) for name in names))(partial(expand, pool, rank))
        return pool

    return define


def _flat(x: Traced) -> Traced:
    return x.reshape([*x.shape[:2], sizes.product(x.shape[2:])])


def _places(x: Traced) -> Traced:
    """The position of each element in its own image."""
    return x.tracer.iota([sizes.product(x.shape[2:])]).reshape(x.shape[2:])


@_pooling("max_pool{}d_with_indices")
def _max_pool(x: Traced, shape: Shape, strides: Shape, pads: Shape, dilations: Shape, rounds_up: bool) -> list[Traced]:
    """The maxima and their positions. They come from two reductions, since inference never uses the positions."""
    window = window_of(x, shape, strides or shape, pads, dilations)
    if rounds_up:
        window = window.rounding_up()
    _, positions = windows.labelled_max_pool(x, _places(x), window)
    return [windows.pool(x, "maximum", window), positions]


@_pooling("max_pool{}d_with_indices_backward", "adaptive_max_pool{}d_backward")
def _max_pool_backward(gradient: Traced, x: Traced, *others: Any) -> Traced:
    updates = _flat(gradient).widened()
    zeros = x.tracer.full(_flat(x).shape, 0, updates.dtype)
    positions = _flat(others[-1])
    return indexing.put_along(zeros, positions, updates, 2, "add").reshape(x.shape)


@_pooling("avg_pool{}d")
def _average_pool(
    x: Traced, shape: Shape, strides: Shape, pads: Shape, rounds_up: bool, counts_padding: bool, divisor: int | None
) -> Traced:
    window = window_of(x, shape, strides or shape, pads, (1,))
    if divisor is None:
        return windows.average_pool(x, window, rounds_up, counts_padding)
    if rounds_up:
        window = window.rounding_up()
    return windows.pool(x.widened(), "add", window) / divisor


@_pooling("avg_pool{}d_backward")
def _average_pool_backward(
    gradient: Traced, x: Traced, shape: Shape, strides: Shape, pads: Shape, rounds_up: bool, *counting: Any
) -> Traced:
    """The transpose of average pooling: each window's share is dilated by the strides, and summed by windows."""
    # Pooling ones, as a mean and as a sum, tells what each window divides by.
    ones = x.tracer.full([1, 1, *x.shape[2:]], 1, gradient.widened().dtype)
    means = _average_pool(ones, shape, strides, pads, rounds_up, *counting)
    sums = _average_pool(ones, shape, strides, pads, rounds_up, False, 1)
    shares = gradient.widened() * (means / sums)

    window = window_of(x, shape, strides or shape, pads, (1,))
    window = covering(window, gradient.shape[2:], x.shape[2:])
    padding: list[tuple[Size, Size, int]] = [(0, 0, 0), (0, 0, 0)]
    for (low, high), span, stride in zip(window.pads, window.spans, window.strides, strict=True):
        padding.append((span - 1 - low, span - 1 - high, stride - 1))
    dilated = shares.primitive("pad", ones.like(0), padding=tuple(padding))
    return windows.pool(dilated, "add", window_of(x, shape, (1,), (0,), (1,)))


def _bounds(tracer: Tracer, extent: Size, count: Size) -> tuple[Traced, Traced]:
    """Where each adaptive window starts and ends, as columns."""
    numbers = tracer.iota([count, 1])
    return numbers * extent / count, ((numbers + 1) * extent + (count - 1)) / count


def _adaptive_parts(x: Traced, axis: int, count: Size) -> tuple[Traced, Traced]:
    """`x` with an axis split into the window and the position in it, and a mask of each window's positions."""
    extent = x.shape[axis]
    starts, ends = _bounds(x.tracer, extent, count)
    places = starts + x.tracer.iota([extent // count + 2])
    is_inside = (places < ends).reshape([*places.shape, *[1] * (x.rank - axis - 1)])
    return indexing.gather(x, [axis], [places.minimum(ends - 1)], axis), is_inside


@_pooling("_adaptive_avg_pool{}d")
def _adaptive_average_pool(x: Traced, shape: Shape) -> Traced:
    pairs = list(zip(x.shape[2:], shape, strict=True))
    if all(isinstance(extent, int) and extent % count == 0 for extent, count in pairs):
        lengths = tuple(extent // count for extent, count in pairs)
        return windows.average_pool(x, window_of(x, lengths, lengths, (0,), (1,)))
    x = x.widened()
    for axis, count in enumerate(shape, 2):
        parts, is_inside = _adaptive_parts(x, axis, count)
        x = select(is_inside, parts, 0).sum([axis + 1]) / is_inside.to(x.dtype).sum([1])
    return x


@_pooling("_adaptive_avg_pool{}d_backward")
def _adaptive_average_pool_backward(gradient: Traced, x: Traced) -> Traced:
    gradient = gradient.widened()
    for axis in range(2, x.rank):
        starts, ends = _bounds(x.tracer, x.shape[axis], gradient.shape[axis])
        places = x.tracer.iota([x.shape[axis]])
        is_inside = (starts <= places) & (places < ends)
        shares = gradient.move(axis, -1).unsqueeze(-1) / (ends - starts).to(gradient.dtype)
        gradient = select(is_inside, shares, 0).sum([-2]).move(-1, axis)
    return gradient


@_pooling("adaptive_max_pool{}d")
def _adaptive_max_pool(x: Traced, shape: Shape) -> list[Traced]:
    """The maxima and their positions. The last axis is pooled first, so that the first of equal elements wins."""
    places = _places(x).stretch(x.shape)
    for axis, count in reversed(list(enumerate(shape, 2))):
        x, places = (_adaptive_parts(values, axis, count)[0] for values in (x, places))
        best = reductions.checked_arg_extreme("maximum", x, axis + 1, keep=True)
        x, places = (indexing.take_along(values, best, axis + 1).squeeze(axis + 1) for values in (x, places))
    return [x, places]
