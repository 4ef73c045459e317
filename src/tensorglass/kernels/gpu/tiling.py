"""The loop structure that all GPU schedules have, and the splits and merges that lead to it."""

from dataclasses import dataclass, field
from math import isqrt

from tensorglass.ir.dtypes import Kind
from tensorglass.ir.nests import Axis
from tensorglass.kernels.schedule.scheduler import Axes, Scheduler, are_static, points, without
from tensorglass.kernels.schedule.steps import Accumulate, Bind, StageLoad

THREADS = 256
"""The usual size of a block. Several such fit on each multiprocessor of any GPU."""
_LONGEST_PLAIN_SUM = 256
"""The most floats that a thread adds one after another. A longer sum is blocked, for accuracy."""


@dataclass
class GpuTiling:
    """The loops of a nest in bands, from the outermost to the innermost."""

    blocks: Axes = field(default_factory=list)
    rounds: Axes = field(default_factory=list)
    """Serial loops that all threads of a block go through together."""
    threads: Axes = field(default_factory=list)
    serial: Axes = field(default_factory=list)
    unrolled: Axes = field(default_factory=list)
    vector: Axes = field(default_factory=list)
    staged: list[str] = field(default_factory=list)
    """Loads to copy into shared memory in each round."""
    accumulated: Axis | None = None
    """The loop before which fresh accumulators start."""

    def apply(self, scheduler: Scheduler, is_in_rows: bool) -> None:
        """Take the steps that give these loops. In a kernel with a block for each row, `blocks` stay serial."""
        in_thread = self.serial + self.unrolled + self.vector
        scheduler.reorder(self.blocks + self.rounds + self.threads + in_thread)
        if not is_in_rows:
            for axis in self.blocks:
                scheduler.do(Bind(axis.name, "block"))
        for axis in self.threads:
            scheduler.do(Bind(axis.name, "thread"))
        scheduler.unroll_and_vectorize(self.unrolled, self.vector)
        for load in self.staged:
            scheduler.do(StageLoad(load, self.threads[0].name))
        if self.accumulated:
            scheduler.do(Accumulate(self.accumulated.name))


def merge_all(scheduler: Scheduler, axes: Axes) -> Axes:
    """Merge any loops into at most one. A GPU has threads to spare for the divisions that this may take."""
    if len(axes) < 2:
        return axes
    scheduler.reorder(axes + without(scheduler.axes(), axes))
    return [scheduler.merge(axes)]


def split(scheduler: Scheduler, axes: Axes, factor: int) -> tuple[Axes, Axes]:
    """Merge any loops into at most one, and split that into an outer and an inner loop."""
    if not axes:
        return [], []
    (axis,) = merge_all(scheduler, axes)
    return scheduler.split(axis, factor)


def block_long_sum(scheduler: Scheduler, reduced: Axes, terms: int = 1) -> tuple[Axes, Axis | None]:
    """Tile a long sum of floats, which has `terms` terms in each iteration of `reduced`, for accuracy.

    Returns the new loops, and the one before which to start fresh accumulators, if any.
    """
    fold = scheduler.schedule.nest.fold
    if not (fold and fold.identity and fold.term.dtype.kind in Kind.INEXACT):
        return reduced, None
    count = points(reduced)
    block_length = _LONGEST_PLAIN_SUM // terms
    if not are_static(reduced):
        block_length //= 2
    elif count * terms <= _LONGEST_PLAIN_SUM:
        return reduced, None
    outer, inner = scheduler.tile(reduced, max(block_length, isqrt(count)))
    accumulated = inner[0] if outer and inner else None
    return outer + inner, accumulated
