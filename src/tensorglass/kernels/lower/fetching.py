"""Packing and prefetching: the loops that fill a staged copy, and the addresses to prefetch."""

from collections.abc import Mapping, Sequence
from functools import reduce
from math import gcd

from tensorglass.ir import sizes
from tensorglass.ir.indexing import flatten, unflatten
from tensorglass.ir.loops import Mode, Prefetch
from tensorglass.ir.nests import Axis, Role
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Atom, Size, Symbol, estimate, leaves, substitute
from tensorglass.kernels.lower.tiles import point_at, rolled
from tensorglass.kernels.memory.arena import ALIGNMENT
from tensorglass.kernels.schedule.scheduler import ceil_div
from tensorglass.kernels.schedule.schedules import Loop, NestSchedule, iterations

_WIDEST_TRANSPOSE = 16
_LARGEST_WINDOW = 9
"""The elements in a convolution window that a transpose still keeps whole: 3 by 3."""
_MOST_PREFETCHES = 3
"""In one iteration. If more were needed, the loads would come as fast as any prefetch could."""
_FIXED_POINT = 1024


def packing_loops(schedule: NestSchedule, load: Node, loops: Sequence[Loop]) -> tuple[list[Loop], dict[Atom, Size]]:
    """Choose the loops that copy a load at each point of `loops`, and give the old variables in terms of them.

    If vectors would run across the rows of the source, a stretch of each row is unrolled around them.
    The emitter then loads whole rows, and transposes them in registers.
    """
    if load.op != "load":  # a factor that is computed, for which unrolled loops give constants
        return list(loops), {}
    strides = {loop: schedule.stride(load.attributes["index"], loop.axis) for loop in loops}
    row = _contiguous_loops(schedule, loops[:-1], strides)
    stretch_length = gcd(iterations(row), _WIDEST_TRANSPOSE)
    if stretch_length == 1 or loops[-1].mode is not Mode.VECTOR or strides[loops[-1]] == 1:
        return rolled(loops), {}

    # With whole windows in each stretch, the place of each element in the copy needs no division.
    vector = loops[-1]
    window = _odd_part(iterations(row[1:]))
    if 1 < window <= _LARGEST_WINDOW:
        stretch_length = gcd(stretch_length, estimate(vector.axis.extent)) * window

    stretch = Symbol("stretch", iterations(row) // stretch_length)
    along = Symbol("along", stretch_length)
    others = rolled([loop for loop in loops[:-1] if loop not in row])
    new_loops = [*others, Loop(Axis(stretch, Role.FREE)), Loop(Axis(along, Role.FREE), Mode.UNROLLED), vector]
    position = stretch.size * stretch_length + along.size
    return new_loops, point_at(position, [loop.axis for loop in row])


def _contiguous_loops(schedule: NestSchedule, loops: Sequence[Loop], strides: Mapping[Loop, Size | None]) -> list[Loop]:
    """The loops, outermost first, that together walk consecutive elements and have no tail."""
    with_tails = {variable for limit in schedule.limits for variable in limit.variables}
    found: list[Loop] = []
    for loop in sorted(loops, key=lambda loop: abs(estimate(strides[loop] or 0))):
        is_whole = isinstance(loop.axis.extent, int) and loop.axis.symbol not in with_tails
        if is_whole and strides[loop] == iterations(found):
            found.insert(0, loop)
    return found


def _odd_part(number: int) -> int:
    return number // gcd(number, 1 << 30)


def prefetches(schedule: NestSchedule, load: Node, position: int) -> list[Prefetch]:
    """The prefetches for one iteration of the serial loops from `position` inwards.

    The cache lines that the next run of those loops will load are dealt out evenly among the
    iterations of this run, so that the requests do not come in a burst.
    """
    index = schedule.indices[load.attributes["index"]]
    inside = [loop.axis for loop in schedule.loops[position:]]
    outside = [loop.axis for loop in schedule.loops[:position] if loop.axis.symbol in leaves(index)]
    next_run = point_at(_iteration_number(outside) + 1, outside)
    next_start = substitute(index, next_run | {axis.symbol: 0 for axis in inside})

    counts, strides = zip(*_cache_lines(index, inside, ALIGNMENT // load.dtype.bytes), strict=True)
    lines = sizes.product(counts)
    serial = [loop for loop in schedule.loops[position:] if loop.mode is Mode.SERIAL]
    lines_per_iteration = ceil_div(estimate(lines), max(1, iterations(serial)))
    if lines_per_iteration > _MOST_PREFETCHES:
        return []
    iteration = _iteration_number([loop.axis for loop in serial])
    count = sizes.product(_trip_count(schedule, loop) for loop in serial)
    if isinstance(count, int):
        iterations_per_line = iterations(serial) // max(1, estimate(lines))
        pace = 1 << max(iterations_per_line.bit_length() - 1, 0)  # a power of two, which is cheap to divide by
        first_line = sizes.minimum(iteration * lines_per_iteration // pace, lines)
    else:
        # Only a call can tell how many rows there are to deal the lines out among, so the pace is a fixed-point number.
        lines_per_iteration = max(lines_per_iteration, 2)
        step = sizes.minimum(sizes.ceiling_divide(lines * _FIXED_POINT, count), lines_per_iteration * _FIXED_POINT)
        first_line = iteration * step // _FIXED_POINT

    hints = []
    for line in range(lines_per_iteration):
        coordinates = unflatten(first_line + line, counts)
        offset = sizes.total(at * stride for at, stride in zip(coordinates, strides, strict=True))
        hints.append(Prefetch(load.attributes["buffer"], next_start + offset))
    return hints


def _trip_count(schedule: NestSchedule, loop: Loop) -> Size:
    """How often a loop runs. The inner loop of a split runs less often if the whole is shorter than one tile."""
    wholes = (limit.extent for limit in schedule.limits if limit.inner == loop.axis.symbol.size)
    return reduce(sizes.minimum, wholes, loop.axis.extent)


def _cache_lines(index: Size, axes: Sequence[Axis], line_length: int) -> list[tuple[Size, Size]]:
    """The cache lines that some loops touch, as the extents and strides of as few nested loops as can be."""
    moving = [(axis.extent, stride) for axis in axes if (stride := sizes.stride(index, axis.symbol))]
    runs: list[tuple[Size, Size]] = [(1, 1)]
    for extent, stride in sorted(moving, key=lambda pair: abs(estimate(pair[1]))):
        count, step = runs[-1]
        if stride == count * step:
            runs[-1] = count * extent, step
        else:
            runs.append((extent, stride))
    contiguous, _ = runs[0]
    # One more, since a run need not start where a line does.
    runs[0] = sizes.ceiling_divide(contiguous, line_length) + 1, line_length
    return runs[::-1]


def _iteration_number(axes: Sequence[Axis]) -> Size:
    return flatten([axis.symbol.size for axis in axes], [axis.extent for axis in axes])
