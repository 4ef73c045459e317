"""The shape that all GPU schedules have, and the limits that they are chosen by."""

from dataclasses import dataclass, field
from math import isqrt

from tensorglass.ir.dtypes import Kind
from tensorglass.ir.nests import Axis
from tensorglass.kernels.schedule.scheduler import Axes, Scheduler, points
from tensorglass.kernels.schedule.steps import Accumulate, Bind, Stage, Unroll, Vectorize

THREADS = 256
"""In a block. Several such fit on each multiprocessor of any GPU."""
_LONGEST_PLAIN_SUM = 256


@dataclass
class Tiling:
    """The loops of a nest in groups, from the outermost to the innermost."""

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

    def apply(self, scheduler: Scheduler, is_in_rows: bool) -> None:
        """In a kernel that has a block for each row, that block does the work of all."""
        scheduler.reorder(self.blocks + self.rounds + self.threads + self.serial + self.unrolled + self.vector)
        for to, axes in ("block", [] if is_in_rows else self.blocks), ("thread", self.threads):
            for axis in axes:
                scheduler.do(Bind(axis.name, to))
        for step, axes in (Unroll, self.unrolled), (Vectorize, self.vector):
            for axis in axes:
                scheduler.do(step(axis.name))
        for load in self.staged:
            scheduler.do(Stage(load, self.threads[0].name))
        if self.accumulated:
            scheduler.do(Accumulate(self.accumulated.name))


def merged(scheduler: Scheduler, axes: Axes) -> Axes:
    """As one loop, or none. A GPU has threads to spare for the divisions that this may take."""
    if len(axes) < 2:
        return axes
    others = [axis for axis in scheduler.axes() if axis not in axes]
    scheduler.reorder(axes + others)
    return [scheduler.merge(axes)]


def split(scheduler: Scheduler, axes: Axes, factor: int) -> tuple[Axes, Axes]:
    """Of one loop, or of none."""
    return scheduler.split(axes[0], factor) if axes else ([], [])


def in_blocks_of_terms(scheduler: Scheduler, reduced: Axes, terms: int = 1) -> tuple[Axes, Axis | None]:
    """For a long sum with so many `terms` in each iteration: loops with one before which to start fresh totals."""
    fold, count = scheduler.schedule.nest.fold, points(reduced)
    is_fixed = all(isinstance(axis.extent, int) for axis in reduced)
    if not (fold and fold.identity and fold.term.dtype.kind in Kind.INEXACT) or (
        is_fixed and count * terms <= _LONGEST_PLAIN_SUM
    ):
        return reduced, None
    outer, inner = scheduler.cut(reduced, max(_LONGEST_PLAIN_SUM // terms // (1 if is_fixed else 2), isqrt(count)))
    return outer + inner, inner[0] if outer and inner else None
