"""Sorting and choosing along an axis. Equal elements keep their order, and NaN is greater than every number."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tensorglass.importers import indexing
from tensorglass.importers.context import Context
from tensorglass.importers.control import repeat, stamped
from tensorglass.importers.traced import Traced, select, stack
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.attributes import Enclosed
from tensorglass.ir.dtypes import DType
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import parameter
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import TensorType
from tensorglass.tracing import graph


def of_scalars(name: str, context: Context, types: Sequence[DType], body: Callable[..., Any]) -> Enclosed:
    """A Python function as the `to_apply` of a primitive."""
    own = [parameter(number, TensorType(dtype)) for number, dtype in enumerate(types)]
    result = context.unwrap(body(*map(context.wrap, own)))
    return Enclosed(name, stamped(name, context, own, result, {node: node for node in own}))


def several(op: str, *operands: Traced, **attributes: Any) -> list[Traced]:
    """The results of a primitive that has more than one."""
    results = graph.unpack(graph.apply(op, *(x.node for x in operands), **attributes))
    return [Traced(node, operands[0].context) for node in results]


def exceeds(a: Traced, b: Traced) -> Traced:
    return (a > b) | (a.differs(a) & b.equals(b)) if a.dtype.is_float else a > b


def sort(x: Traced, axis: int, descending: bool = False) -> tuple[Traced, Traced]:
    """The values in order, and the positions that they came from."""
    axis, types = x.axis(axis), [x.dtype, x.dtype, dtypes.s64, dtypes.s64]
    precedes = of_scalars("precedes", x.context, types, lambda a, b, *_: exceeds(a, b) if descending else exceeds(b, a))
    places = x.context.iota(x.shape, axis)
    values, origins = several("sort", x, places, dimensions=(axis,), to_apply=precedes, is_stable=True)
    return values, origins


def top(x: Traced, count: Size, axis: int, largest: bool = True) -> tuple[Traced, Traced]:
    """The first few of `sort`."""
    axis = x.axis(axis)
    if not (indexing.fits(x.context, 0, count) and indexing.fits(x.context, count, x.shape[axis])):
        raise Error(f"{count} elements cannot be chosen from {x.shape[axis]}")
    if isinstance(count, int) and count:
        keys = select(x.differs(x), math.nan, x + 0.0) if x.dtype.is_float else x  # topk tells their signs apart
        _, origins = x.context.wrap(keys.move(axis, -1).primitive("topk", k=count, largest=bool(largest)).node)
        origins = origins.move(-1, axis).to(dtypes.s64)
        return indexing.take_along(x, origins, axis), origins
    values, origins = sort(x, axis, largest)
    return values.slice(axis, 0, count), origins.slice(axis, 0, count)


def running_count(mask: Traced) -> Traced:
    """For each element of a vector, how many before it are true."""

    def step(at: Traced, flags: Traced, total: Traced, counts: Traced) -> list[Traced]:
        return [flags, total + indexing.part_at(flags, at).to(dtypes.s64), indexing.with_part_at(counts, total, at)]

    zero = mask.context.number(0)
    if mask.context.assume.equal(mask.size, 0):
        return zero.stretch(mask.shape)
    counts: Traced = repeat(mask.context, mask.size, [mask, zero, zero.stretch(mask.shape)], step)[2]
    return counts


def true_positions(mask: Traced) -> Traced:
    """Those of a vector, in order. How many there are depends on data, so this ends a region."""
    context, (count,) = mask.context, mask.to(dtypes.s64).sum().sizes()
    # A scatter drops what it aims past the end.
    targets = select(mask, running_count(mask), count)
    return indexing.scatter(context.full([count], 0, dtypes.s64), [0], [targets], context.iota(mask.shape))


def unravel(flat: Traced, shape: Sequence[Size]) -> list[Traced]:
    """The index on each axis of row-major positions."""
    return [(flat / sizes.product(shape[axis + 1 :])).apply("remainder", n) for axis, n in enumerate(shape)]


def nonzero(x: Traced, axis: int) -> Traced:
    """The indices of the elements that are not zero, as a matrix in which each index lies along `axis`."""
    flat = true_positions(x.differs(0).reshape([x.size]))
    if not x.rank:
        return x.context.full([flat.size, 0] if axis else [0, flat.size], 0, dtypes.s64)
    return stack(unravel(flat, x.shape), axis)
