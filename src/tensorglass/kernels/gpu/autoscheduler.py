"""The GPU's autoscheduler. Above all it coalesces: neighbouring threads must touch neighbouring memory.

A nest is tiled as a product, another reduction, a transpose or a map. If that leaves most of the GPU
idle, the nest is rewritten to expose more parallelism, and scheduled again.
"""

from collections.abc import Sequence
from dataclasses import replace

from tensorglass.ir.loops import WARP, Buffer, Mode, mask_of
from tensorglass.ir.nests import Algorithm, Axis, Nest, Role
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Size, next_power_of_two
from tensorglass.kernels.gpu.products import tile_product
from tensorglass.kernels.gpu.restating import partition_scatter, split_reduction
from tensorglass.kernels.gpu.tiling import THREADS, GpuTiling, block_long_sum, merge_all, split
from tensorglass.kernels.schedule.scheduler import (
    Axes,
    Scheduler,
    are_static,
    instruction_count,
    points,
    previous_power_of_two,
    without,
)
from tensorglass.kernels.schedule.schedules import KernelSchedule, NestSchedule, is_reorderable, iterations
from tensorglass.kernels.schedule.steps import Bind

_BUSY_THREADS = 1 << 17
"""The threads that keep a large GPU busy."""
_FEWEST_TERMS = 32
"""The fewest terms that splitting a reduction leaves to each thread."""
_FEWEST_PARTS = 4
"""A nest is rewritten only to give it at least this many times more threads."""
_SYMBOLIC_TERMS = 1 << 20
"""What a symbolic length is taken to be, where all else is static: a short sum loses little by a split."""
_OWNERS = 127
"""The partitions of a scatter. It is a prime, so that no stride sends all updates to a few of them."""
_VECTOR_BYTES = 16
"""The widest load of one thread."""
_UNCOALESCED = 8
"""The stride, in elements, from which each thread of a warp touches a memory sector of its own."""
_MOST_UNROLLED_WORK = 200
"""The most instructions in an unrolled loop body."""
_MAP_UNROLL = 4
"""How many elements each thread of a large map takes, so that enough loads are in flight."""
_TRANSPOSE_TILE = 32


def choose_schedule(algorithm: Algorithm) -> KernelSchedule:
    """Schedule every nest. If the kernel runs a row at a time, each row gets a block."""
    if algorithm.row:
        return _schedule_by_rows(algorithm, algorithm.row)
    schedules: list[NestSchedule] = []
    temporaries = list(algorithm.temporaries)
    for nest in algorithm.nests:
        schedule = _schedule_nest(nest)
        rewritten, buffers = _expose_parallelism(schedule)
        if rewritten == [nest]:
            schedules.append(schedule)
        else:
            schedules += map(_schedule_nest, rewritten)
        temporaries += buffers
    nests = tuple(schedule.nest for schedule in schedules)
    restated = replace(algorithm, nests=nests, temporaries=tuple(temporaries))
    return KernelSchedule(restated, tuple(schedules), original=algorithm)


def _schedule_by_rows(algorithm: Algorithm, row: Axis) -> KernelSchedule:
    rows = Scheduler(NestSchedule.of_rows(row))
    rows.do(Bind(row.name, "block"))
    threads = _threads_per_row(algorithm.nests, row)
    nests = tuple(_schedule_nest(nest, row, threads) for nest in algorithm.nests)
    return KernelSchedule(algorithm, nests, rows.schedule)


def _threads_per_row(nests: Sequence[Nest], row: Axis) -> int:
    """A block size that gives each thread about 8 elements of the longest row."""
    axes_in_row = [without(nest.axes, [row]) for nest in nests]
    if not all(map(are_static, axes_in_row)):
        return THREADS // 2
    longest = max(map(points, axes_in_row))
    most = THREADS if longest < 1 << 14 else 4 * THREADS
    return max(WARP, min(most, next_power_of_two(longest // 8)))


def _expose_parallelism(schedule: NestSchedule) -> tuple[list[Nest], list[Buffer]]:
    """Equivalent nests and their temporaries if a schedule leaves most of the GPU idle, or else its own nest."""
    nest = schedule.nest
    threads = iterations([loop for loop in schedule.loops if loop.mode in (Mode.BLOCK, Mode.THREAD)])
    parts = min(_BUSY_THREADS // max(1, threads), _terms_per_thread(schedule) // _FEWEST_TERMS)
    if parts >= _FEWEST_PARTS:
        if is_reorderable(nest):
            return split_reduction(nest, parts)
        if not nest.fold:
            return [partition_scatter(nest, _OWNERS)], []
    return [nest], []


def _terms_per_thread(schedule: NestSchedule) -> int:
    """Estimate the iterations of reduced and ordered loops that each thread runs one after another."""
    symbolic = [axis for axis in schedule.nest.axes if not isinstance(axis.extent, int)]
    if symbolic and all(axis.role is not Role.FREE for axis in symbolic):
        return _SYMBOLIC_TERMS // THREADS
    serial = [loop for loop in schedule.loops if loop.mode is Mode.SERIAL]
    return iterations([loop for loop in serial if loop.axis.role is not Role.FREE])


def _schedule_nest(nest: Nest, row: Axis | None = None, threads: int = THREADS) -> NestSchedule:
    scheduler = Scheduler(NestSchedule.of(nest, row))
    scheduler.normalise()
    is_in_rows = row is not None
    tiling = None
    if not is_in_rows:  # these tilings need blocks of their own
        tiling = tile_product(scheduler) if nest.fold else _tile_transpose(scheduler)
    if tiling is None:
        tile = _tile_reduction if nest.fold else _tile_map
        tiling = tile(scheduler, threads, is_in_rows)
    tiling.apply(scheduler, is_in_rows)
    return scheduler.schedule


def _loads(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.op == "load"]


def _in_order_of_stores(scheduler: Scheduler) -> Axes:
    """The free axes, by falling stride of the first store. Those that it does not move with come first."""
    schedule = scheduler.schedule
    index = schedule.nest.writes[0].index
    return sorted(scheduler.axes(Role.FREE), key=lambda axis: -(schedule.distance(index, axis) or 1 << 60))


def _vector_length(scheduler: Scheduler, nodes: Sequence[Node], stores: Sequence[Size], axis: Axis) -> int:
    """The elements that each thread takes at once: 1, unless all its accesses are whole and contiguous."""
    schedule = scheduler.schedule
    writes = schedule.nest.writes
    loads = [load for load in _loads(nodes) if axis.symbol in schedule.variables(load)]
    if schedule.limits or any(map(mask_of, loads)) or any(write.guard for write in writes):
        return 1
    indices = [*stores, *(load.attributes["index"] for load in loads)]
    if any(schedule.stride(index, axis) != 1 for index in indices):
        return 1
    widths = [load.dtype.bytes for load in loads]
    if stores:
        widths += [write.value.dtype.bytes for write in writes]
    length = min(8, _VECTOR_BYTES // max(widths, default=_VECTOR_BYTES))
    is_cheap = instruction_count(nodes) * length <= 4 * _MOST_UNROLLED_WORK
    return length if is_cheap and axis.extent % length == 0 else 1


# Nests without a reduction


def _tile_map(scheduler: Scheduler, threads: int, is_in_rows: bool) -> GpuTiling:
    """Give each thread one element or, in a large nest, a vector or a few unrolled elements."""
    nest = scheduler.schedule.nest
    free = _in_order_of_stores(scheduler)
    ordered = scheduler.axes(Role.ORDERED)
    enough = 4 * threads if is_in_rows else _BUSY_THREADS // 8
    is_large = bool(free) and not ordered and (points(free) >= enough or not are_static(free))

    length = 1
    if is_large:
        length = _vector_length(scheduler, nest.final, [write.index for write in nest.writes], free[-1])
    vectors, vector = split(scheduler, free[-1:], length)
    if ordered:
        threads = 2 * WARP  # with little else to do at once, small blocks reach more multiprocessors
    outer, bound = split(scheduler, free[:-1] + vectors, threads)
    if is_in_rows:
        return GpuTiling(threads=bound, serial=outer + ordered, vector=vector)

    unrolled: Axes = []
    if is_large and not vector and _MAP_UNROLL * instruction_count(nest.final) <= _MOST_UNROLLED_WORK:
        outer, unrolled = split(scheduler, outer, _MAP_UNROLL)
    return GpuTiling(outer, threads=bound, serial=ordered, unrolled=unrolled, vector=vector)


def _tile_transpose(scheduler: Scheduler) -> GpuTiling | None:
    """Pass squares through shared memory, so that both loads and stores coalesce. None if no load needs it."""
    schedule = scheduler.schedule
    free = _in_order_of_stores(scheduler)
    if len(free) < 2 or scheduler.axes(Role.ORDERED) or points(free[-1:]) < _TRANSPOSE_TILE // 2:
        return None
    *outer, columns = free
    written = {write.buffer for write in schedule.nest.writes}
    strided = {}
    for name, load in schedule.loads.items():
        index = load.attributes["index"]
        can_stage = not load.operands and load.attributes["buffer"] not in written
        if can_stage and schedule.distance(index, columns) >= _UNCOALESCED:
            strided[name] = index

    for rows in outer:
        staged = [name for name, index in strided.items() if schedule.stride(index, rows) == 1]
        if staged and points([rows]) >= _TRANSPOSE_TILE // 2:
            column_blocks, lanes = scheduler.split(columns, _TRANSPOSE_TILE)
            row_blocks, tile_rows = scheduler.split(rows, _TRANSPOSE_TILE)
            unrolled, warps = split(scheduler, tile_rows, THREADS // _TRANSPOSE_TILE)
            blocks = without(outer, [rows]) + row_blocks + column_blocks
            return GpuTiling(blocks, threads=warps + lanes, unrolled=unrolled, staged=staged)
    return None


# Reductions


def _tile_reduction(scheduler: Scheduler, threads: int, is_in_rows: bool) -> GpuTiling:
    """Run the lanes of a warp along whichever axis coalesces best, and tile the others to suit."""
    schedule = scheduler.schedule
    free = _in_order_of_stores(scheduler)
    reduced = scheduler.axes(Role.REDUCED)
    may_share_terms = is_reorderable(schedule.nest) and points(reduced) >= WARP // 2
    candidates = free[::-1]
    if may_share_terms:
        candidates += reduced[::-1]
    lanes = min(candidates, key=lambda axis: _sectors(schedule, axis), default=None)
    if lanes in reduced:
        return _tile_row_reduction(scheduler, free, [*without(reduced, [lanes]), lanes], threads, is_in_rows)
    if lanes:
        free = merge_all(scheduler, [*without(free, [lanes]), lanes])

    enough = threads if is_in_rows else _BUSY_THREADS
    if may_share_terms and points(reduced) >= 2 * WARP and points(free) < enough:
        # A column reduction: each warp runs along the results, and the warps of a block share the terms.
        blocks, columns = split(scheduler, free, WARP)
        sharers = min(WARP, threads // next_power_of_two(points(columns)))
        reduced, warps = split(scheduler, reduced, sharers)
        bound = warps + columns
    else:
        blocks, bound = split(scheduler, free, threads)  # each thread has a result to itself
    serial, accumulated = block_long_sum(scheduler, reduced)
    return GpuTiling(blocks, threads=bound, serial=serial, accumulated=accumulated)


def _sectors(schedule: NestSchedule, axis: Axis) -> float:
    """Roughly how many memory sectors a warp along an axis loads, for each of its threads that has work."""
    distances = [schedule.distance(load.attributes["index"], axis) for load in _loads(schedule.nest.repeated)]
    idle_lanes = WARP / points([axis]) / 4
    return sum(max(1, min(distance, _UNCOALESCED)) for distance in distances) + idle_lanes


def _tile_row_reduction(scheduler: Scheduler, free: Axes, reduced: Axes, threads: int, is_in_rows: bool) -> GpuTiling:
    """Run threads along the terms. A block takes several results if each has few terms."""
    terms = points(reduced)
    length = 1
    if terms >= 4 * WARP:
        length = _vector_length(scheduler, scheduler.schedule.nest.repeated, [], reduced[-1])
    vectors, vector = split(scheduler, reduced[-1:], length)

    if is_in_rows:
        loads_per_thread = 1
    elif points(free) < _BUSY_THREADS // THREADS:
        loads_per_thread = 2
    else:
        loads_per_thread = 8
    if are_static(reduced) or points(free) > threads:
        fewest = min(WARP, next_power_of_two(terms) // 2)
        wanted = previous_power_of_two(terms // length // loads_per_thread)
        threads_per_result = min(threads, max(fewest, wanted))
    else:
        threads_per_result = threads

    serial, lanes = split(scheduler, reduced[:-1] + vectors, threads_per_result)
    blocks, results = split(scheduler, free, threads // threads_per_result)
    serial, accumulated = block_long_sum(scheduler, serial)
    return GpuTiling(blocks, threads=results + lanes, serial=serial, vector=vector, accumulated=accumulated)
