"""The GPU's schedule for sums of products: tiles of both factors in shared memory, and one of totals in each thread.

Like the CPU's, it is chosen from the indices alone, so it serves convolutions and their gradients too.
"""

from tensorglass.ir.nests import Role
from tensorglass.ir.nodes import post_order
from tensorglass.ir.sizes import next_power_of_two
from tensorglass.kernels.gpu.tiling import THREADS, Tiling, in_blocks_of_terms, merged, split
from tensorglass.kernels.schedule.scheduler import Axes, Scheduler, points

_DEPTH = 16
_SIDE = 16
"""In threads."""
_EACH = 4
"""The rows, and the columns, of the totals of one thread."""
_SHORTEST_SIDE = 8


def tile_product(scheduler: Scheduler) -> Tiling | None:
    schedule, fold = scheduler.schedule, scheduler.schedule.nest.fold
    if not (fold and fold.identity and fold.updated[0].op == "add" and fold.term.op == "multiply"):
        return None
    free, reduced, stored = scheduler.axes(Role.FREE), scheduler.axes(Role.REDUCED), schedule.nest.writes[0].index
    a, b = (schedule.variables(factor) for factor in fold.term.operands)
    sides = [[x for x in free if x.symbol in own and x.symbol not in other] for own, other in ((a, b), (b, a))]
    if min(map(points, [*sides, reduced])) < _SHORTEST_SIDE:
        return None
    # The columns are the side that the result is contiguous along.
    columns, rows = sorted(sides, key=lambda side: min(schedule.distance(stored, axis) for axis in side))
    batch = [axis for axis in free if axis not in rows + columns]
    across = min(_SIDE, next_power_of_two(points(columns)))
    column_blocks, own_columns, lanes = _side(scheduler, columns, across)
    row_blocks, own_rows, warps = _side(scheduler, rows, THREADS // across)
    rounds, depth = split(scheduler, merged(scheduler, reduced), _DEPTH)
    rounds, accumulated = in_blocks_of_terms(scheduler, rounds, _DEPTH) if rounds else (rounds, None)
    nested = {inner for load in schedule.loads.values() for inner in post_order(load.operands)}
    staged = [name for name, load in schedule.loads.items() if load in set(post_order([fold.term])) - nested]
    blocks = batch + row_blocks + column_blocks
    return Tiling(blocks, rounds, warps + lanes, depth, own_rows + own_columns, staged=staged, accumulated=accumulated)


def _side(scheduler: Scheduler, axes: Axes, threads: int) -> tuple[Axes, Axes, Axes]:
    """Its blocks, then what each thread takes, then the threads: so those are neighbours in memory."""
    outer, bound = split(scheduler, merged(scheduler, axes), threads)
    return *split(scheduler, outer, _EACH), bound
