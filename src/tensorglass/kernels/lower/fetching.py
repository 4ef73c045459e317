"""Bringing data nearer before it is used: the loops that fill a staged copy, and the addresses to prefetch."""

from collections.abc import Sequence
from math import gcd

from tensorglass.ir import sizes
from tensorglass.ir.indexing import flatten, unflatten
from tensorglass.ir.loops import Mode, Prefetch
from tensorglass.ir.nests import Axis, Role
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Atom, Size, Symbol, estimate, leaves, substitute
from tensorglass.kernels.lower.accumulators import rolled
from tensorglass.kernels.memory.arena import ALIGNMENT
from tensorglass.kernels.schedule.schedules import Loop, Schedule, iterations

_WIDEST_TRANSPOSE = 16
_LARGEST_WINDOW = 9
_MOST_PREFETCHES = 3


def copying_loops(schedule: Schedule, load: Node, loops: Sequence[Loop]) -> tuple[list[Loop], dict[Atom, Size]]:
    """Loops that visit the points of `loops`, and the values of those in terms of them.

    If vectors would run across the rows of the source, a stretch of each row is unrolled around them.
    The emitter then loads whole rows, and transposes them in registers.
    """
    strides = {loop: schedule.stride(load.attributes["index"], loop.axis) for loop in loops}
    limited = {x for limit in schedule.limits for x in leaves(limit.outer) | leaves(limit.inner)}
    run: list[Loop] = []
    for loop in sorted(loops[:-1], key=lambda loop: abs(estimate(strides[loop] or 0))):
        is_whole = isinstance(loop.axis.extent, int) and loop.axis.symbol not in limited
        run = [loop, *run] if is_whole and strides[loop] == iterations(run) else run
    side = gcd(iterations(run), _WIDEST_TRANSPOSE)
    if side == 1 or loops[-1].mode is not Mode.VECTOR or strides[loops[-1]] == 1:
        return rolled(loops), {}
    # With whole windows in each stretch, the place of each element in the copy needs no division.
    odd = iterations(run[1:]) // gcd(iterations(run[1:]), 1 << 30)
    side = gcd(side, estimate(loops[-1].axis.extent)) * odd if 1 < odd <= _LARGEST_WINDOW else side
    outer, inner = Symbol("stretch", iterations(run) // side), Symbol("along", side)
    values = unflatten(outer.size * side + inner.size, [loop.axis.extent for loop in run])
    others = rolled([loop for loop in loops[:-1] if loop not in run])
    new = [*others, Loop(Axis(outer, Role.FREE)), Loop(Axis(inner, Role.FREE), Mode.UNROLLED), loops[-1]]
    return new, {loop.axis.symbol: value for loop, value in zip(run, values, strict=True)}


def prefetches(schedule: Schedule, load: Node, position: int) -> list[Prefetch]:
    """For each round of the serial loops from `position` inwards: its share of what their next run will load."""
    index, inside = schedule.indices[load.attributes["index"]], schedule.loops[position:]
    outer = [loop.axis for loop in schedule.loops[:position] if loop.axis.symbol in leaves(index)]
    start = substitute(index, _point(_number(outer) + 1, outer) | {loop.axis.symbol: 0 for loop in inside})
    counts, strides = zip(*_lines(index, [loop.axis for loop in inside], ALIGNMENT // load.dtype.bytes), strict=True)
    rounds, lines = [loop for loop in inside if loop.mode is Mode.SERIAL], sizes.product(counts)
    each, share = -(-estimate(lines) // max(1, iterations(rounds))), iterations(rounds) // max(1, estimate(lines))
    if each > _MOST_PREFETCHES:  # then the loads come as fast as any prefetch could
        return []
    first = sizes.minimum(
        _number([loop.axis for loop in rounds]) * each // (1 << max(share.bit_length() - 1, 0)), lines
    )
    places = (zip(unflatten(first + more, counts), strides, strict=True) for more in range(each))
    return [Prefetch(load.attributes["buffer"], start + sizes.total(a * b for a, b in place)) for place in places]


def _lines(index: Size, axes: Sequence[Axis], line: int) -> list[tuple[Size, Size]]:
    """The lines of cache that some loops touch, as the extents and strides of as few nested loops as can be."""
    moving = [(axis.extent, stride) for axis in axes if (stride := sizes.stride(index, axis.symbol))]
    runs: list[tuple[Size, Size]] = [(1, 1)]
    for extent, stride in sorted(moving, key=lambda pair: abs(estimate(pair[1]))):
        count, step = runs[-1]
        runs[-1:] = [(count * extent, step)] if stride == count * step else [runs[-1], (extent, stride)]
    runs[0] = sizes.ceiling_divide(runs[0][0], line) + 1, line  # a run need not start where a line does
    return runs[::-1]


def _number(axes: Sequence[Axis]) -> Size:
    return flatten([axis.symbol.size for axis in axes], [axis.extent for axis in axes])


def _point(number: Size, axes: Sequence[Axis]) -> dict[Atom, Size]:
    return dict(zip((axis.symbol for axis in axes), unflatten(number, [axis.extent for axis in axes]), strict=True))
