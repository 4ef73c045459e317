"""The CPU's schedule for a sum whose every term is a block of dot-product instructions, as `block-dot` has.

    for each band of panels, and block of rows:       parallel
        for each tile of rows, and panel in the band:
            for each block of terms:                  the micro-kernel
                accumulators[height] += scales * dot(broadcast words, vectors of words)

The unpacked words of a block take half of the registers, so a tile is one vector wide.
"""

from tensorglass.ir import dtypes
from tensorglass.ir.nests import Axis, Role
from tensorglass.ir.targets import Target
from tensorglass.kernels.cpu.tiling import CpuTiling
from tensorglass.kernels.schedule.scheduler import Scheduler, points, without

_COLUMNS_PER_BAND = 64
"""So that whole cache lines of each row of the result are written at a time."""
_ROWS_PER_BLOCK = 256


def tile_block_product(scheduler: Scheduler, target: Target) -> CpuTiling | None:
    """Tile such a sum, or return None if the nest is none, or its words are not packed side by side."""
    schedule = scheduler.schedule
    if not any(node.op == "dot-words" for node in schedule.nest.repeated):
        return None
    words = next(((name, load) for name, load in schedule.loads.items() if load.dtype is dtypes.u32), None)
    if words is None:
        return None
    name, load = words
    free = scheduler.axes(Role.FREE)
    columns: Axis | None = next((axis for axis in free if schedule.stride(load.attributes["index"], axis) == 1), None)
    if columns is None:
        return None

    rows = [axis for axis in free if axis.symbol not in schedule.variables(load)]
    panels = without(free, [*rows, columns])
    more_panels, vector = scheduler.split(columns, target.vector_bytes // 4)
    panels += more_panels
    reduced = scheduler.axes(Role.REDUCED)
    if not rows:
        return CpuTiling(panels, reduced=reduced, vector=vector, prefetched=name)

    height = target.registers // 4
    row_tiles, tile_rows = scheduler.split(rows[-1], height)
    row_blocks, rows = scheduler.tile(rows[:-1] + row_tiles, _ROWS_PER_BLOCK / height)
    bands, panels = scheduler.tile(panels, _COLUMNS_PER_BAND / points(vector))
    return CpuTiling(row_blocks + bands, middle=rows + panels, reduced=reduced, unrolled=tile_rows, vector=vector)
