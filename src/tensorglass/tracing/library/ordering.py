"""Sorting and choosing along an axis. Equal elements keep their order, and NaN is greater than every number."""

import math
from collections.abc import Sequence

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library import indexing
from tensorglass.tracing.library.control_flow import repeat, scalar_function
from tensorglass.tracing.tracer import Traced, select, stack


def exceeds(a: Traced, b: Traced) -> Traced:
    """`a > b` in the order where NaN is the greatest."""
    if not a.dtype.is_float:
        return a > b
    return (a > b) | (a.differs(a) & b.equals(b))


def sort(x: Traced, axis: int, descending: bool = False) -> tuple[Traced, Traced]:
    """The values in order, and the positions that they came from."""

    def precedes(a: Traced, b: Traced, *positions: Traced) -> Traced:
        return exceeds(a, b) if descending else exceeds(b, a)

    axis = x.axis(axis)
    comparator = scalar_function("precedes", x.tracer, [x.dtype, x.dtype, dtypes.s64, dtypes.s64], precedes)
    both = x.primitive("sort", x.tracer.iota(x.shape, axis), dimensions=(axis,), to_apply=comparator, is_stable=True)
    values, positions = both.unpack()
    return values, positions


def top_k(x: Traced, count: Size, axis: int, largest: bool = True) -> tuple[Traced, Traced]:
    """The first `count` values and positions of `sort`."""
    axis = x.axis(axis)
    fits = x.tracer.assume.fits
    if not (fits(0, count) and fits(count, x.shape[axis])):
        raise Error(f"{count} elements cannot be chosen from {x.shape[axis]}")
    if not isinstance(count, int) or count == 0:
        values, positions = sort(x, axis, largest)
        return values.slice(axis, 0, count), positions.slice(axis, 0, count)
    keys = x
    if x.dtype.is_float:
        keys = select(x.differs(x), math.nan, x + 0.0)  # the primitive tells the signs of NaN and of zero apart
    _, positions = keys.move(axis, -1).primitive("topk", k=count, largest=bool(largest)).unpack()
    positions = positions.move(-1, axis).to(dtypes.s64)
    return indexing.take_along(x, positions, axis), positions


def running_count(mask: Traced) -> Traced:
    """For each element of a vector, how many before it are true."""

    def step(position: Traced, flags: Traced, total: Traced, counts: Traced) -> list[Traced]:
        flag = indexing.dynamic_index(flags, position).to(dtypes.s64)
        return [flags, total + flag, indexing.dynamic_update(counts, total, position)]

    zero = mask.tracer.number(0)
    counts = zero.stretch(mask.shape)
    if not mask.tracer.assume.equal(mask.size, 0):
        _, _, counts = repeat(mask.tracer, mask.size, [mask, zero, counts], step)
    return counts


def true_positions(mask: Traced) -> Traced:
    """The positions at which a vector is true, in order. Their number depends on data, so this is a graph break."""
    tracer = mask.tracer
    (count,) = mask.to(dtypes.s64).sum().sizes()
    targets = select(mask, running_count(mask), count)  # a scatter drops what it aims past the end
    return indexing.scatter(tracer.full([count], 0, dtypes.s64), [0], [targets], tracer.iota(mask.shape))


def unravel(flat: Traced, shape: Sequence[Size]) -> list[Traced]:
    """Row-major positions as an index for each axis."""
    indices = []
    for axis, extent in enumerate(shape):
        stride = sizes.product(shape[axis + 1 :])
        indices.append((flat / stride).apply("remainder", extent))
    return indices


def nonzero(x: Traced, axis: int) -> Traced:
    """The indices of the elements that are not zero, as a matrix in which each index lies along `axis`."""
    flat = true_positions(x.differs(0).reshape([x.size]))
    if not x.rank:
        return x.tracer.full([flat.size, 0] if axis else [0, flat.size], 0, dtypes.s64)
    return stack(unravel(flat, x.shape), axis)
