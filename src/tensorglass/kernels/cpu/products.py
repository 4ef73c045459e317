"""The schedule for sums of products: a tile of totals in registers, fed from a packed panel.

It is chosen from the indices alone, so it serves matrix products, convolutions and their
gradients alike. The columns of the tile are vectors along an axis that only one factor moves with.
Its rows lie along an axis that only the other moves with, whose elements are broadcast.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, permutations, product

from tensorglass.ir.loops import nodes_in
from tensorglass.ir.nests import Axis, Role
from tensorglass.ir.nodes import Node, post_order
from tensorglass.ir.sizes import Size, estimate
from tensorglass.ir.targets import Target
from tensorglass.kernels.cpu import costs
from tensorglass.kernels.cpu.tiling import Tiling, tasks_wanted
from tensorglass.kernels.schedule.scheduler import Axes, Scheduler, points

_PANEL_BYTES = 128 << 10
"""A panel stays in the second-level cache while the rows go by."""
_LONGEST_BLOCK = 1024
"""The most terms that are added one after another."""
_ROWS_PER_PANEL = 512
"""Enough rows to pay for packing a panel, yet few enough to stay in cache for the next."""
_SHORTEST_RUN = 256
"""In bytes. Narrower panels are staged together, since memory is slow to give a line here and a line there."""
_FEWEST_ROWS_TO_PACK = 24
_MOST_VECTORS = 4
_COST_OF_WRAPPING = 1.06
_BUSY = 8
"""The multiply-adds that must be under way to keep the machine busy."""
_UNROLLED_PRODUCTS = 96


@dataclass(frozen=True)
class RegisterTile:
    cost: float
    columns: Axis
    rows: Axes
    """All the axes that only the broadcast factor moves with. The tile lies along the last."""
    merged: int
    """How many of those last axes it lies along."""
    vectors: int
    height: int
    panel: str
    """The load that gives the vectors."""
    broadcast: Node


def best_tile(scheduler: Scheduler, target: Target) -> RegisterTile | None:
    return min(_tiles(scheduler, target), key=lambda tile: tile.cost, default=None)


def _tiles(scheduler: Scheduler, target: Target) -> Iterator[RegisterTile]:
    schedule, fold = scheduler.schedule, scheduler.schedule.nest.fold
    if not (fold and fold.identity and fold.updated[0].op == "add" and fold.term.op == "multiply"):
        return
    width, free = costs.lanes(schedule.nest, target), scheduler.axes(Role.FREE)
    for wide, narrow in permutations(fold.term.operands):
        rows = [axis for axis in free if axis.symbol not in schedule.variables(wide)]
        loads = {name: x for name, x in schedule.loads.items() if x in set(post_order([wide]))}
        for columns in (x for x in free if x not in rows and x.symbol not in schedule.variables(narrow)):
            moving = [name for name, node in loads.items() if columns.symbol in schedule.variables(node)]
            if len(moving) != 1 or not rows:
                continue
            around = _cost_around_tile(scheduler, columns, rows, moving[0], width)
            for along, vectors in product(_ways_down(scheduler, rows), range(1, _MOST_VECTORS + 1)):
                order = [axis for axis in rows if axis not in along] + along
                steps = points([axis for axis in scheduler.axes() if axis not in (columns, *along)])
                steps_cost = steps * (1 if len(along) == 1 else _COST_OF_WRAPPING)
                # Besides the totals, one register holds each vector of the panel, and two take the broadcasts by turns.
                for height in range(1, min(12 if vectors == 1 else 8, (target.registers - 2) // vectors - 1) + 1):
                    cost = steps_cost * _step_cost(-(-points([columns]) // width), vectors, points(along), height)
                    yield RegisterTile(cost + around, columns, order, len(along), vectors, height, moving[0], narrow)


def _ways_down(scheduler: Scheduler, rows: Axes) -> list[Axes]:
    """A tile lies along one axis or, as in a narrow image, goes on from the end of one line into the next."""
    pairs = (
        list(pair) for pair in pairwise(scheduler.axes()) if all(x in rows and isinstance(x.extent, int) for x in pair)
    )
    return [[axis] for axis in reversed(rows)] + list(pairs)


def _step_cost(all_vectors: int, vectors: int, all_rows: int, height: int) -> float:
    """For one term of every total in a plane of the result."""

    def tiles(extent: int, size: int) -> list[tuple[int, int]]:
        return [(extent // size, size), (1 if extent % size else 0, extent % size)]

    return sum(
        across * down * (max(wide * high, wide + high, _BUSY) + (wide + high + 2) / 16)
        for (across, wide), (down, high) in product(tiles(all_vectors, vectors), tiles(all_rows, height))
    )


def _cost_around_tile(scheduler: Scheduler, columns: Axis, rows: Axes, panel: str, width: int) -> float:
    """Of packing the panels and writing the results."""
    schedule = scheduler.schedule
    (index,) = costs.loaded_at([schedule.loads[panel]])
    packing = costs.point_cost(schedule, (), [index], columns, width)
    reduced = scheduler.axes(Role.REDUCED)
    if points(reduced) % 4 == 0 and any(schedule.stride(index, axis) == 1 for axis in reduced):
        packing = min(packing, costs.TRANSPOSED)
    packed = (
        0
        if _is_packed(scheduler, index, columns, width)
        else points(scheduler.axes()) / min(points(rows), 2 * _ROWS_PER_PANEL)
    )
    writing = costs.point_cost(schedule, schedule.nest.final, costs.final_accesses(schedule.nest), columns, width)
    return packing * packed + writing * points(scheduler.axes(Role.FREE))


def _is_packed(scheduler: Scheduler, index: Size, columns: Axis, width: int) -> bool:
    """Whether one term's vectors come soon after the last one's."""
    along, down = (scheduler.schedule.stride(index, axis) for axis in (columns, scheduler.axes(Role.REDUCED)[-1]))
    return along == 1 and down is not None and abs(estimate(down)) <= width * _MOST_VECTORS


def tile_product(scheduler: Scheduler, tile: RegisterTile, target: Target, threads: int) -> Tiling:
    schedule, width = scheduler.schedule, costs.lanes(scheduler.schedule.nest, target)
    load, all_rows = schedule.loads[tile.panel], points(tile.rows)
    index, panel_bytes = load.attributes["index"], target.vector_bytes * tile.vectors
    others = [axis for axis in scheduler.axes(Role.FREE) if axis != tile.columns and axis not in tile.rows]
    is_contiguous = schedule.stride(index, tile.columns) == 1
    is_packed = _is_packed(scheduler, index, tile.columns, width)
    packs = not is_packed and all_rows >= (_FEWEST_ROWS_TO_PACK if is_contiguous else tile.height + 1)
    is_far = estimate(load.attributes["buffer"].type.bytes) >= 2 * _PANEL_BYTES and not nodes_in(index)

    panels, (panel,) = scheduler.split(tile.columns, width * tile.vectors)
    vectors, vector = scheduler.split(panel, width)
    together = min(_SHORTEST_RUN // panel_bytes, points(panels) // tasks_wanted(threads))
    is_wide = packs and is_contiguous and is_far and together > 1
    panels, neighbours = scheduler.cut(panels, together) if is_wide else (panels, [])
    moving = [x for x in others if x.symbol not in schedule.variables(tile.broadcast)]
    others, panels = [x for x in others if x not in moving], moving + panels
    row_tiles, tile_rows = scheduler.split(scheduler.merge(tile.rows[-tile.merged :]), tile.height)
    blocks, reduced = _blocks(scheduler, index, min(_LONGEST_BLOCK, _PANEL_BYTES // (panel_bytes * points(neighbours))))
    reduced, steps = _unroll_terms(scheduler, reduced, _UNROLLED_PRODUCTS // points(tile_rows + vectors))

    rows, row_blocks_wanted = (
        tile.rows[: -tile.merged] + row_tiles,
        -(-tasks_wanted(threads) // points(others + panels)),
    )
    per_block = _ROWS_PER_PANEL * (1 if is_contiguous else 2) / tile.height
    if not blocks or points(rows) >= 4 * row_blocks_wanted:  # or else threads had better share the sum
        per_block = min(per_block, points(rows) / row_blocks_wanted)
    row_blocks, rows = scheduler.cut(rows, per_block)
    # Whichever factor is larger is the one that is read from memory only once.
    outer = row_blocks + panels if all_rows > points([tile.columns]) else panels + row_blocks
    loads = (tile.panel if is_wanted else None for is_wanted in (packs, is_far))
    return Tiling(others + outer, blocks, neighbours + rows, reduced, steps + tile_rows + vectors, vector, *loads)


def _blocks(scheduler: Scheduler, index: Size, depth: int) -> tuple[Axes, Axes]:
    """A block is a stretch of the panel as it lies in memory. Within it, the terms keep their order."""
    strides = {
        axis: abs(estimate(scheduler.schedule.stride(index, axis) or 0)) for axis in scheduler.axes(Role.REDUCED)
    }
    blocks, inside = scheduler.cut(sorted(strides, key=lambda axis: -strides[axis]), depth)
    return blocks, [axis for axis in scheduler.axes(Role.REDUCED) if axis in inside]


def _unroll_terms(scheduler: Scheduler, reduced: Axes, most: int) -> tuple[Axes, Axes]:
    extent = reduced[-1].extent
    factor = max((n for n in (4, 2, 3) if n <= most and extent % n == 0), default=1)
    if not isinstance(extent, int) or any(reduced[-1].symbol.size == x.inner for x in scheduler.schedule.limits):
        factor = 1  # a last, shorter round would be a second copy of the tile
    outer, inner = scheduler.split(reduced[-1], factor)
    return reduced[:-1] + outer, inner
