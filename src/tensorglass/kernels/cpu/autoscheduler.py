"""Choosing a schedule for the CPU."""

from math import isqrt

from tensorglass.ir.nests import Algorithm, Axis, Nest, Role
from tensorglass.ir.sizes import estimate, next_power_of_two
from tensorglass.ir.targets import Target
from tensorglass.kernels.cpu import costs
from tensorglass.kernels.cpu.products import best_tile, tile_product
from tensorglass.kernels.cpu.tiling import Tiling
from tensorglass.kernels.schedule.scheduler import Axes, Scheduler, points
from tensorglass.kernels.schedule.schedules import KernelSchedule, Schedule

_MOST_UNROLLED_WORK = 160
_SHORTEST_BLOCK = 32
_VECTORS_PER_BAND = 128
_WORK_PER_VISIT = 16
_TRANSPOSE_TILE = 16
_TILES_PER_BLOCK = 16


def choose_schedule(algorithm: Algorithm, target: Target, threads: int) -> KernelSchedule:
    row = algorithm.row
    schedulers = [Scheduler(Schedule.of(nest, row)) for nest in algorithm.nests]
    cost = sum(_schedule_nest(scheduler, target, None if row else threads) for scheduler in schedulers)
    nests = tuple(scheduler.schedule for scheduler in schedulers)
    if not row:
        return KernelSchedule(algorithm, nests)
    rows = Scheduler(Schedule.of_rows(row))
    Tiling([row]).apply(rows, cost * points([row]), threads)
    return KernelSchedule(algorithm, nests, rows.schedule)


def _schedule_nest(scheduler: Scheduler, target: Target, threads: int | None) -> float:
    """Returns an estimate of its cost."""
    scheduler.normalise()
    schedule, width = scheduler.schedule, costs.lanes(scheduler.schedule.nest, target)
    choices = [None, *(loop.axis for loop in reversed(schedule.loops) if not schedule.runs_in_order(loop))]
    cost_of = {axis: costs.plain_cost(schedule, axis, width, _unrolled(scheduler, axis)) for axis in choices}
    axis = min(choices, key=cost_of.__getitem__)
    tile = best_tile(scheduler, target)
    if tile and tile.cost < cost_of[axis]:
        tiling, cost = tile_product(scheduler, tile, target, threads or 1), tile.cost
    elif schedule.nest.fold:
        tiling, cost = _tile_fold(scheduler, axis, width), cost_of[axis]
    else:
        tiling, cost = _tile_map(scheduler, axis, width), cost_of[axis]
    tiling.apply(scheduler, cost, threads)
    return cost


def _unrolled(scheduler: Scheduler, axis: Axis | None) -> Axes:
    """The axes that are unrolled, at least in part, around vectors along one."""
    nest = scheduler.schedule.nest
    if axis is None or axis.role is Role.REDUCED:
        return []
    if not nest.fold:
        across = _transposed_axis(scheduler, axis)
        return [across] if across and costs.arithmetic(nest.final) * _TRANSPOSE_TILE <= _MOST_UNROLLED_WORK else []
    reduced = scheduler.axes(Role.REDUCED)
    is_fixed = all(isinstance(x.extent, int) for x in reduced)
    return reduced if is_fixed and points(reduced) <= min(_SHORTEST_BLOCK, _MOST_UNROLLED_WORK / _work(nest)) else []


def _work(nest: Nest) -> int:
    return max(1, costs.arithmetic(nest.repeated) + len(costs.loaded_at(nest.repeated)))


def _tile_map(scheduler: Scheduler, axis: Axis | None, width: int) -> Tiling:
    if axis is None:
        return Tiling(scheduler.axes())
    across, is_unrolled = _transposed_axis(scheduler, axis), bool(_unrolled(scheduler, axis))
    others = [other for other in scheduler.axes() if other not in (axis, across)]
    vectors, vector = scheduler.split(axis, width)
    if across is None:
        return Tiling([other for other in scheduler.axes() if other not in vector], vector=vector)
    # The lines of cache that one vector touches are used up by the next few. Unrolled, those share their loads.
    tiles, tile = scheduler.split(across, _TRANSPOSE_TILE)
    if not is_unrolled:
        return Tiling(others + tiles + vectors, middle=tile, vector=vector)
    (tile_blocks, tiles), (blocks, vectors) = (
        scheduler.cut(tiles, _TILES_PER_BLOCK),
        scheduler.cut(vectors, _TILES_PER_BLOCK),
    )
    return Tiling(others + tile_blocks + blocks, middle=vectors + tiles, unrolled=tile, vector=vector)


def _transposed_axis(scheduler: Scheduler, axis: Axis) -> Axis | None:
    """Another axis, along which an access that is scattered along this one is contiguous."""
    schedule = scheduler.schedule
    for index in costs.final_accesses(schedule.nest):
        if abs(estimate(schedule.stride(index, axis) or 0)) >= _TRANSPOSE_TILE:
            return next((x for x in scheduler.axes(Role.FREE) if schedule.stride(index, x) == 1), None)
    return None


def _tile_fold(scheduler: Scheduler, axis: Axis | None, width: int) -> Tiling:
    nest = scheduler.schedule.nest
    free, reduced = ([x for x in scheduler.axes(role) if x != axis] for role in (Role.FREE, Role.REDUCED))
    work = _work(nest)
    is_short = all(isinstance(x.extent, int) for x in reduced) and points(reduced) * work <= _MOST_UNROLLED_WORK
    is_short = is_short and points(reduced) <= _SHORTEST_BLOCK
    vectors: Axes = []
    vector: Axes = []
    if axis:
        vectors, vector = scheduler.split(axis, _lanes_of_totals(axis, width, work, is_short))
    if axis and axis.role is Role.REDUCED:
        reduced, vectors, is_short = reduced + vectors, [], False
    if is_short:
        return Tiling(free + vectors, unrolled=reduced, vector=vector)
    blocks: Axes = []
    if nest.fold and nest.fold.identity:
        blocks, reduced = scheduler.cut(reduced, max(_SHORTEST_BLOCK, isqrt(points(reduced))))
    if blocks and points(vectors) > 1:
        # Memory keeps up only along the rows, so go down the columns just far enough to repay fetching their totals.
        vectors, along = scheduler.cut(vectors, _VECTORS_PER_BAND)
        bands, down = scheduler.cut(reduced, _WORK_PER_VISIT / work)
        reduced = bands + along + down
    return Tiling(free + vectors, blocks, reduced=reduced, vector=vector)


def _lanes_of_totals(axis: Axis, width: int, work: int, is_short: bool) -> int:
    """Several registers of totals, so that one update need not wait for the last."""
    extent = points([axis])
    if axis.role is Role.REDUCED:
        extent //= 4  # each register has to be combined in the end, which only a long axis repays
    elif is_short:
        return width
    return max(width, min(width * (4 if work < 12 else 2), next_power_of_two(extent + 1) // 2))
