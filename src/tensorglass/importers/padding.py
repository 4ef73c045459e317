"""What lies beyond the ends of an axis: its edge, its reflection, or the axis again."""

from collections.abc import Sequence

from tensorglass.importers import indexing
from tensorglass.importers.traced import Operand, Traced, select
from tensorglass.ir import sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size


def modulo(x: Traced, period: Size) -> Traced:
    rest = x.apply("remainder", period)
    return select(rest < 0, rest + period, rest)


def brought_inside(indices: Traced, extent: Size, mode: str) -> Traced:
    """By "edge", "wrap", "reflect", or "symmetric", which reflects and repeats the edge."""
    if mode == "edge":
        return indices.minimum(extent - 1).maximum(0)
    if mode == "wrap":
        return modulo(indices, extent)
    period, mirror = (2 * extent, 2 * extent - 1) if mode == "symmetric" else (sizes.maximum(2 * extent - 2, 1),) * 2
    phase = modulo(indices, period)
    return phase.minimum(phase.like(mirror) - phase)


def pad(x: Traced, widths: Sequence[tuple[Size, Size]], mode: str = "constant", filler: Operand = 0) -> Traced:
    """Before and after each axis. Negative widths cut, and what they cut is not seen by a reflection."""
    assume = x.context.assume
    if not all(indexing.fits(x.context, 0, n + sizes.total(pair)) for n, pair in zip(x.shape, widths, strict=True)):
        raise Error("it cuts more than there is")
    if mode == "constant":
        return x.pad(widths, filler) if any(pair != (0, 0) for pair in widths) else x
    for axis, (before, after) in enumerate(widths):
        start, stop = assume.maximum(-before, 0), x.shape[axis] - assume.maximum(-after, 0)
        length = x.shape[axis] + before + after
        if length != stop - start and not indexing.fits(x.context, start + 1, stop):
            raise Error(f"axis {axis} has no elements to repeat")
        x = x.slice(axis, start, stop)
        if length != stop - start:
            sources = brought_inside(x.context.iota([length]) - (before + start), stop - start, mode)
            x = indexing.gather(x, [axis], [sources], axis)
    return x
