"""What lies beyond the ends of an axis: a constant, its edge, its reflection, or the axis again."""

from collections.abc import Sequence

from tensorglass.ir import sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library import indexing
from tensorglass.tracing.tracer import Operand, Traced, select


def modulo(x: Traced, period: Size) -> Traced:
    """`x % period` for a positive period, which takes fewer steps than `maths.remainder`."""
    rest = x.apply("remainder", period)
    return select(rest < 0, rest + period, rest)


def source_indices(indices: Traced, extent: Size, mode: str) -> Traced:
    """For indices that may lie outside an axis, those of the elements that padding puts there.

    The mode is "edge", "wrap", "reflect", or "symmetric", which reflects and repeats the edge.
    """
    if mode == "edge":
        return indices.minimum(extent - 1).maximum(0)
    if mode == "wrap":
        return modulo(indices, extent)
    if mode == "symmetric":
        period = 2 * extent
        mirror = period - 1
    else:
        period = mirror = sizes.maximum(2 * extent - 2, 1)
    phase = modulo(indices, period)
    return phase.minimum(phase.like(mirror) - phase)


def pad(x: Traced, widths: Sequence[tuple[Size, Size]], mode: str = "constant", filler: Operand = 0) -> Traced:
    """Pad before and after each axis. Negative widths cut, and what they cut is not seen by a reflection."""
    for extent, (before, after) in zip(x.shape, widths, strict=True):
        if not x.tracer.assume.fits(0, extent + before + after):
            raise Error("it cuts more than there is")
    if mode == "constant":
        return x.pad(widths, filler) if any(pair != (0, 0) for pair in widths) else x
    for axis, (before, after) in enumerate(widths):
        x = _pad_from_itself(x, axis, before, after, mode)
    return x


def _pad_from_itself(x: Traced, axis: int, before: Size, after: Size, mode: str) -> Traced:
    assume = x.tracer.assume
    start = assume.maximum(-before, 0)
    stop = x.shape[axis] - assume.maximum(-after, 0)
    length = x.shape[axis] + before + after
    if length == stop - start:
        return x.slice(axis, start, stop)
    if not assume.fits(start + 1, stop):
        raise Error(f"axis {axis} has no elements to repeat")
    sources = source_indices(x.tracer.iota([length]) - (before + start), stop - start, mode)
    return indexing.gather(x.slice(axis, start, stop), [axis], [sources], axis)
