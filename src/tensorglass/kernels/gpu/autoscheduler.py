"""Choosing a schedule for a GPU. Above all, neighbouring threads must touch neighbouring memory."""

from collections.abc import Sequence
from dataclasses import replace

from tensorglass.ir.loops import WARP, Buffer, Mode, mask_of
from tensorglass.ir.nests import Algorithm, Axis, Nest, Role
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Size, next_power_of_two
from tensorglass.kernels.gpu.products import tile_product
from tensorglass.kernels.gpu.restating import by_owner, in_parts
from tensorglass.kernels.gpu.tiling import THREADS, Tiling, in_blocks_of_terms, merged, split
from tensorglass.kernels.schedule.scheduler import Axes, Scheduler, points
from tensorglass.kernels.schedule.schedules import KernelSchedule, Schedule, iterations
from tensorglass.kernels.schedule.steps import Bind
from tensorglass.primitives import OPS

_BUSY = 1 << 17
"""The threads that keep a large GPU busy."""
_FEWEST_TERMS = 32
"""For each thread, if a sum is to be cut into parts."""
_SYMBOLIC_TERMS = 1 << 20
"""What a symbolic length is taken to be, where all else is fixed: a short sum in parts loses little."""
_OWNERS = 127
"""A prime, so that no stride sends all updates to a few of them."""
_VECTOR_BYTES = 16
_MOST_UNROLLED_WORK = 200
_TILE = 32


def choose_schedule(algorithm: Algorithm) -> KernelSchedule:
    if row := algorithm.row:
        rows, threads = Scheduler(Schedule.of_rows(row)), _threads_for_rows(algorithm.nests, row)
        rows.do(Bind(row.name, "block"))
        return KernelSchedule(
            algorithm, tuple(_schedule(nest, row, threads) for nest in algorithm.nests), rows.schedule
        )
    schedules, temporaries = list[Schedule](), list[Buffer](algorithm.temporaries)
    for nest in algorithm.nests:
        nests, more = _with_more_threads(schedule := _schedule(nest))
        schedules += [schedule] if nests == [nest] else map(_schedule, nests)
        temporaries += more
    restated = replace(algorithm, nests=tuple(x.nest for x in schedules), temporaries=tuple(temporaries))
    return KernelSchedule(restated, tuple(schedules), original=algorithm)


def _threads_for_rows(nests: Sequence[Nest], row: Axis) -> int:
    longest = max(points([axis for axis in nest.axes if axis != row]) for nest in nests)
    is_fixed = all(isinstance(axis.extent, int) for nest in nests for axis in nest.axes if axis != row)
    return (
        max(WARP, min(THREADS if longest < 1 << 14 else 4 * THREADS, next_power_of_two(longest // 8)))
        if is_fixed
        else THREADS // 2
    )


def _with_more_threads(schedule: Schedule) -> tuple[list[Nest], list[Buffer]]:
    """Other nests that compute the same, if this one leaves most of the GPU idle."""
    nest, busy = schedule.nest, iterations([x for x in schedule.loops if x.mode in (Mode.BLOCK, Mode.THREAD)])
    waiting = [x for x in schedule.loops if x.axis.role is not Role.FREE and x.mode is Mode.SERIAL]
    is_open = [x.role is not Role.FREE for x in nest.axes if not isinstance(x.extent, int)]
    terms = _SYMBOLIC_TERMS // THREADS if is_open and all(is_open) else iterations(waiting)
    parts = min(_BUSY // max(1, busy), terms // _FEWEST_TERMS)
    if parts >= 4 and nest.fold and nest.fold.identity:
        return in_parts(nest, parts)
    return [by_owner(nest, _OWNERS) if parts >= 4 and not nest.fold else nest], []


def _schedule(nest: Nest, row: Axis | None = None, threads: int = THREADS) -> Schedule:
    scheduler = Scheduler(Schedule.of(nest, row))
    scheduler.normalise()
    if nest.fold:
        tiling = (None if row else tile_product(scheduler)) or _tile_fold(scheduler, threads, bool(row))
    else:
        tiling = (None if row else _tile_transpose(scheduler)) or _tile_map(scheduler, threads, bool(row))
    tiling.apply(scheduler, bool(row))
    return scheduler.schedule


def _loads(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.op == "load"]


def _work(nodes: Sequence[Node]) -> int:
    return sum(OPS[node.op].weight if node.op in OPS else 1 for node in nodes)


def _sectors(schedule: Schedule, indices: Sequence[Size], axis: Axis) -> float:
    """Roughly how many pieces of memory a warp along an axis asks for, for each of its threads that has work."""
    return sum(max(1, min(schedule.distance(index, axis), 8)) for index in indices) + WARP / points([axis]) / 4


def _in_order_of_stores(scheduler: Scheduler) -> Axes:
    index = scheduler.schedule.nest.writes[0].index
    return sorted(scheduler.axes(Role.FREE), key=lambda axis: -(scheduler.schedule.distance(index, axis) or 1 << 60))


def _vector_length(scheduler: Scheduler, nodes: Sequence[Node], stores: Sequence[Size], axis: Axis) -> int:
    """The elements that each thread takes at once, if all its accesses are whole and contiguous."""
    schedule, loads = scheduler.schedule, _loads(nodes)
    moving = [load for load in loads if axis.symbol in schedule.variables(load)]
    widths = [load.dtype.bytes for load in moving] + [x.value.dtype.bytes for x in schedule.nest.writes if stores]
    length = min(8, _VECTOR_BYTES // max(widths, default=_VECTOR_BYTES))
    is_plain = all(schedule.stride(x, axis) == 1 for x in [*stores, *(load.attributes["index"] for load in moving)])
    is_masked = any(map(mask_of, moving)) or any(write.guard for write in schedule.nest.writes) or schedule.limits
    is_cheap = _work(nodes) * length <= 4 * _MOST_UNROLLED_WORK
    return length if is_plain and is_cheap and not is_masked and axis.extent % length == 0 else 1


def _tile_map(scheduler: Scheduler, threads: int, is_in_rows: bool) -> Tiling:
    nest, free, ordered = scheduler.schedule.nest, _in_order_of_stores(scheduler), scheduler.axes(Role.ORDERED)
    is_large = bool(free) and not ordered and points(free) >= (4 * threads if is_in_rows else _BUSY // 8)
    is_large = is_large or (not ordered and not all(isinstance(axis.extent, int) for axis in free))
    stores = [write.index for write in nest.writes]
    length = _vector_length(scheduler, nest.final, stores, free[-1]) if is_large else 1
    last, vector = split(scheduler, free[-1:], length)
    # Enough loads must be under way to hide their latency.
    unrolls = is_large and not vector and not is_in_rows and 4 * _work(nest.final) <= _MOST_UNROLLED_WORK
    # With little else to do at once, small blocks at least reach more multiprocessors.
    outer, bound = split(scheduler, merged(scheduler, free[:-1] + last), 2 * WARP if ordered else threads)
    outer, unrolled = split(scheduler, outer, 4 if unrolls else 1)
    if is_in_rows:
        return Tiling(threads=bound, serial=outer + ordered, vector=vector)
    return Tiling(outer, threads=bound, serial=ordered, unrolled=unrolled, vector=vector)


def _tile_transpose(scheduler: Scheduler) -> Tiling | None:
    """Squares go through shared memory, so that both the loads and the stores run along rows."""
    schedule, free = scheduler.schedule, _in_order_of_stores(scheduler)
    if len(free) < 2 or scheduler.axes(Role.ORDERED) or points(free[-1:]) < _TILE // 2:
        return None
    written = {write.buffer for write in schedule.nest.writes}
    plain = {name: x for name, x in schedule.loads.items() if not x.operands and x.attributes["buffer"] not in written}
    far = {
        name: x.attributes["index"]
        for name, x in plain.items()
        if schedule.distance(x.attributes["index"], free[-1]) >= 8
    }
    for across in (axis for axis in free[:-1] if points([axis]) >= _TILE // 2):
        if staged := [name for name, index in far.items() if schedule.stride(index, across) == 1]:
            (columns, lanes), (rows, tile) = split(scheduler, free[-1:], _TILE), split(scheduler, [across], _TILE)
            unrolled, warps = split(scheduler, tile, THREADS // _TILE)
            others = [axis for axis in free[:-1] if axis != across]
            return Tiling(others + rows + columns, threads=warps + lanes, unrolled=unrolled, staged=staged)
    return None


def _tile_fold(scheduler: Scheduler, threads: int, is_in_rows: bool) -> Tiling:
    schedule, fold = scheduler.schedule, scheduler.schedule.nest.fold
    assert fold
    indices = [load.attributes["index"] for load in _loads(schedule.nest.repeated)]
    free, reduced = _in_order_of_stores(scheduler), scheduler.axes(Role.REDUCED)
    may_share = fold.identity and points(reduced) >= WARP // 2
    lanes = min(
        [*reversed(free), *(reversed(reduced) if may_share else ())],
        key=lambda x: _sectors(schedule, indices, x),
        default=None,
    )
    if lanes in reduced:
        return _tile_rows(scheduler, free, [*(x for x in reduced if x != lanes), lanes], threads, is_in_rows)
    free = merged(scheduler, [*(x for x in free if x != lanes), lanes] if lanes else [])
    if not (may_share and points(reduced) >= 2 * WARP and points(free) < (threads if is_in_rows else _BUSY)):
        blocks, bound = split(scheduler, free, threads)
        serial, accumulated = in_blocks_of_terms(scheduler, reduced)
        return Tiling(blocks, threads=bound, serial=serial, accumulated=accumulated)
    # By columns: each warp runs along the results, and the warps of a block share the terms.
    blocks, columns = split(scheduler, free, WARP)
    serial, sharers = split(
        scheduler, merged(scheduler, reduced), min(WARP, threads // next_power_of_two(points(columns)))
    )
    serial, accumulated = in_blocks_of_terms(scheduler, serial)
    return Tiling(blocks, threads=sharers + columns, serial=serial, accumulated=accumulated)


def _tile_rows(scheduler: Scheduler, free: Axes, reduced: Axes, threads: int, is_in_rows: bool) -> Tiling:
    """Threads run along the terms. A block takes several results if they have few terms."""
    count = points(reduced)
    length = _vector_length(scheduler, scheduler.schedule.nest.repeated, [], reduced[-1]) if count >= 4 * WARP else 1
    last, vector = split(scheduler, reduced[-1:], length)
    each = 1 if is_in_rows else 2 if points(free) < _BUSY // THREADS else 8
    sharers = min(
        threads, max(min(WARP, next_power_of_two(count) // 2), next_power_of_two(count // length // each + 1) // 2)
    )
    sharers = sharers if all(isinstance(axis.extent, int) for axis in reduced) or points(free) > threads else threads
    serial, lanes = split(scheduler, merged(scheduler, reduced[:-1] + last), sharers)
    blocks, results = split(scheduler, merged(scheduler, free), threads // sharers)
    serial, accumulated = in_blocks_of_terms(scheduler, serial)
    return Tiling(blocks, threads=results + lanes, serial=serial, vector=vector, accumulated=accumulated)
