"""The number of elements in `arange(start, stop, step)`."""

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.tracer import Traced, Tracer


def integer_range_length(tracer: Tracer, distance: Size, step: Size) -> Size:
    """The length of a range whose stop is `distance` past its start. Symbolic sizes stay symbolic."""
    assume = tracer.assume
    if assume.equal(step, 0):
        raise Error("a step cannot be 0")
    sign = 1 if assume.at_most(0, step) else -1
    return sizes.ceiling_divide(assume.maximum(sign * distance, 0), sign * step)


def float_range_length(start: Traced, stop: Traced, step: Traced) -> Size:
    """The length of a range of floats, computed in their dtype. It is a graph break unless they are known."""
    steps = ((stop - start) / step).apply("ceil")
    (length,) = steps.to(dtypes.s64).maximum(0).sizes()
    return length
