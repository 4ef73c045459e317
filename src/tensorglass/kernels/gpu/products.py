"""The GPU's schedule for sums of products: both factors in shared memory, and a register tile in each thread.

Like the CPU's, it is chosen from the indices alone, so it serves convolutions and their gradients too.
"""

from tensorglass.ir.nests import Role
from tensorglass.ir.nodes import Node, post_order
from tensorglass.ir.sizes import next_power_of_two
from tensorglass.kernels.gpu.tiling import THREADS, GpuTiling, block_long_sum, split
from tensorglass.kernels.schedule.scheduler import Axes, Scheduler, points, without
from tensorglass.kernels.schedule.schedules import NestSchedule, sum_of_products

_TERMS_PER_ROUND = 16
"""The depth of the tiles in shared memory."""
_THREADS_ACROSS = 16
"""The most threads along the columns of a block."""
_REGISTER_TILE = 4
"""The rows, and the columns, of one thread's accumulators."""
_SHORTEST_SIDE = 8
"""With fewer rows, columns or terms, there is too little reuse to repay tiling."""


def tile_product(scheduler: Scheduler) -> GpuTiling | None:
    """Tile a sum of products, or return None if the nest is not one or is too thin."""
    schedule = scheduler.schedule
    fold = sum_of_products(schedule.nest)
    if not fold:
        return None
    free = scheduler.axes(Role.FREE)
    reduced = scheduler.axes(Role.REDUCED)
    left, right = (schedule.variables(factor) for factor in fold.term.operands)
    only_left = [axis for axis in free if axis.symbol in left - right]
    only_right = [axis for axis in free if axis.symbol in right - left]
    if min(points(only_left), points(only_right), points(reduced)) < _SHORTEST_SIDE:
        return None

    def store_stride(side: Axes) -> int:
        return min(schedule.distance(schedule.nest.writes[0].index, axis) for axis in side)

    # The columns are the side that the result is contiguous along, so that stores coalesce.
    columns, rows = sorted([only_left, only_right], key=store_stride)
    batch = without(free, rows + columns)
    across = min(_THREADS_ACROSS, next_power_of_two(points(columns)))
    column_blocks, tile_columns, column_threads = _tile_side(scheduler, columns, across)
    row_blocks, tile_rows, row_threads = _tile_side(scheduler, rows, THREADS // across)
    rounds, terms = split(scheduler, reduced, _TERMS_PER_ROUND)
    accumulated = None
    if rounds:
        rounds, accumulated = block_long_sum(scheduler, rounds, _TERMS_PER_ROUND)
    return GpuTiling(
        blocks=batch + row_blocks + column_blocks,
        rounds=rounds,
        threads=row_threads + column_threads,
        serial=terms,
        unrolled=tile_rows + tile_columns,
        staged=_loads_to_stage(schedule, fold.term),
        accumulated=accumulated,
    )


def _tile_side(scheduler: Scheduler, axes: Axes, thread_count: int) -> tuple[Axes, Axes, Axes]:
    """Split rows or columns into blocks, a register tile and threads. Threads are innermost, to coalesce."""
    outer, threads = split(scheduler, axes, thread_count)
    blocks, tile = split(scheduler, outer, _REGISTER_TILE)
    return blocks, tile, threads


def _loads_to_stage(schedule: NestSchedule, term: Node) -> list[str]:
    """The loads in a term, except those that give the address or the mask of another load."""
    indirect = {node for load in schedule.loads.values() for node in post_order(load.operands)}
    direct = set(post_order([term])) - indirect
    return [name for name, load in schedule.loads.items() if load in direct]
