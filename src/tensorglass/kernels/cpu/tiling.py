"""The shape that all CPU schedules have, and how it is shared out among threads."""

from dataclasses import dataclass, field

from tensorglass.ir.nests import Role
from tensorglass.kernels.schedule.scheduler import Axes, Scheduler, points
from tensorglass.kernels.schedule.steps import Accumulate, Parallelize, Prefetch, Stage, Unroll, Vectorize

_SMALLEST_TASK = 12_000
"""In instructions. With less, handing a task to another core costs more than it saves."""
_LARGEST_TASK = 100_000_000
"""In instructions. Ctrl-C takes effect between tasks, so long work is divided even for one thread."""
_TASKS_PER_THREAD = 8
"""So that the others can take over from a thread that is held up."""


@dataclass
class Tiling:
    """The loops of a nest in groups, from the outermost to the innermost."""

    outer: Axes = field(default_factory=list)
    blocks: Axes = field(default_factory=list)
    """Reduced loops over blocks, each of which is summed on its own."""
    middle: Axes = field(default_factory=list)
    """Free loops over what one block is used for."""
    reduced: Axes = field(default_factory=list)
    """The loops over one block. A free one among them keeps its totals in memory."""
    unrolled: Axes = field(default_factory=list)
    vector: Axes = field(default_factory=list)
    staged: str | None = None
    """A load to copy once for each block."""
    prefetched: str | None = None
    """A load whose next block to fetch during each."""

    def apply(self, scheduler: Scheduler, cost: float, threads: int | None) -> None:
        """Take the steps. `threads` is None for a nest inside a kernel's loop over rows, which has the tasks."""
        parallel, outer, blocks = self._share_out(scheduler, cost, threads)
        inside = self.reduced + self.unrolled + self.vector
        scheduler.reorder(parallel + outer + blocks + self.middle + inside)
        for step, axes in (Parallelize, parallel), (Unroll, self.unrolled), (Vectorize, self.vector):
            for axis in axes:
                scheduler.do(step(axis.name))
        if self.staged:
            scheduler.do(Stage(self.staged, (self.middle + inside)[0].name))
        if self.prefetched and parallel + outer + blocks:
            scheduler.do(Prefetch(self.prefetched, (self.middle + inside)[0].name))
        if self.blocks:
            scheduler.do(Accumulate(inside[0].name))

    def _share_out(self, scheduler: Scheduler, cost: float, threads: int | None) -> tuple[Axes, Axes, Axes]:
        """The parallel loops, and what remains of the outer loops and of the blocks."""
        is_fixed = all(isinstance(axis.extent, int) for axis in scheduler.axes())
        if threads is None or (task := _task_size(cost if is_fixed else None, threads)) is None:
            return [], self.outer, self.blocks
        count = next((n for n, axis in enumerate(self.outer) if axis.role is not Role.FREE), len(self.outer))
        free, ordered = self.outer[:count], self.outer[count:]
        if self.blocks and points(free) < 3 * threads and points(free) % threads:
            parallel, blocks = scheduler.cut(self.blocks, points(free + self.blocks) * task / cost)
            return free + parallel, [], blocks
        parallel, outer = scheduler.cut(free, points(free) * task / cost)
        return parallel, outer + ordered, self.blocks


def _task_size(cost: float | None, threads: int) -> float | None:
    """The instructions in each task of a nest, or None if it is not worth dividing. A symbolic nest has no `cost`."""
    if cost is None:
        return 4 * _SMALLEST_TASK
    if threads == 1:
        return _LARGEST_TASK if cost > 2 * _LARGEST_TASK else None
    if cost < 2 * _SMALLEST_TASK:
        return None
    return min(max(cost / (threads * _TASKS_PER_THREAD), _SMALLEST_TASK), _LARGEST_TASK)


def tasks_wanted(threads: int) -> int:
    return 1 if threads == 1 else threads * _TASKS_PER_THREAD // 2
