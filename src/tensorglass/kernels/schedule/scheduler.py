"""What every automatic schedule does, whatever the machine: tidy the axes, and cut them into blocks."""

from collections.abc import Sequence
from itertools import pairwise

from tensorglass.ir import sizes
from tensorglass.ir.errors import CompilerBug, Refusal
from tensorglass.ir.nests import Axis, Role
from tensorglass.ir.sizes import Apply, Size, estimate
from tensorglass.kernels.schedule.schedules import Schedule, Step
from tensorglass.kernels.schedule.steps import Merge, Reorder, Split

Axes = list[Axis]


def points(axes: Sequence[Axis]) -> int:
    """An estimate of the iterations of some nested loops."""
    return max(1, estimate(sizes.product(axis.extent for axis in axes)))


class Scheduler:
    """A schedule in the making. It takes the same checked steps that a user can."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def do(self, step: Step) -> None:
        outcome = self.schedule.then(step)
        if isinstance(outcome, Refusal):
            raise CompilerBug("schedule", f"{step} was refused: {outcome}")
        self.schedule = outcome

    def axes(self, *roles: Role) -> Axes:
        return [loop.axis for loop in self.schedule.loops if loop.axis.role in (roles or Role)]

    def reorder(self, axes: Sequence[Axis]) -> None:
        if list(axes) != self.axes():
            self.do(Reorder(tuple(axis.name for axis in axes)))

    def split(self, axis: Axis, factor: int) -> tuple[Axes, Axes]:
        """The outer and the inner loop. One that would have a single iteration is left out."""
        if factor == 1:
            return [axis], []
        if isinstance(axis.extent, int) and axis.extent <= factor:
            return [], [axis]
        position = self.schedule.position[axis.name]
        self.do(Split(axis.name, factor))
        return [self.axes()[position]], [self.axes()[position + 1]]

    def merge(self, axes: Axes) -> Axis:
        """Of adjacent loops."""
        position = self.schedule.position[axes[0].name]
        for axis in axes[1:]:
            self.do(Merge(self.axes()[position].name, axis.name))
        return self.axes()[position]

    def cut(self, axes: Axes, size: float) -> tuple[Axes, Axes]:
        """Divide nested loops into outer and inner ones, so that the inner have about `size` iterations."""
        for position in reversed(range(len(axes))):
            axis, factor = axes[position], max(1, int(size / points(axes[position + 1 :])))
            if isinstance(axis.extent, int):
                if axis.extent <= factor:
                    continue
                factor = even_block(axis.extent, factor)
            elif position and points([axis]) <= factor:
                continue
            outer, inner = self.split(axis, factor)
            return axes[:position] + outer, inner + axes[position + 1 :]
        return [], axes

    def normalise(self) -> None:
        """Split axes until the indices need no division, then merge those that run on from one another."""
        while split := self._helpful_split():
            self.do(split)
        while merge := self._free_merge():
            self.do(merge)

    def _helpful_split(self) -> Split | None:
        for index in self.schedule.indices.values():
            for dividend, divisor in _divisions(index):
                for axis in self.axes():
                    step = sizes.stride(dividend, axis.symbol)
                    factor = divisor // abs(step) if isinstance(step, int) and step and divisor % step == 0 else 1
                    if factor > 1 and axis.extent != factor and self._splits_well(axis, factor):
                        return Split(axis.name, factor)
        return None

    def _splits_well(self, axis: Axis, factor: int) -> bool:
        """Beside the work of a fold, a last block that is shorter costs little. It is how packed weights end."""
        is_long = isinstance(axis.extent, int) and axis.extent > factor and not self.schedule.limits
        return axis.extent % factor == 0 or (is_long and axis.role is Role.FREE and bool(self.schedule.nest.fold))

    def _free_merge(self) -> Merge | None:
        for outer, inner in pairwise(self.axes()):
            if outer.role is inner.role and all(_runs_on(x, outer, inner) for x in self.schedule.indices.values()):
                return Merge(outer.name, inner.name)
        return None


def even_block(extent: int, most: int) -> int:
    """A size for blocks that are all equal if that takes few more of them, and otherwise nearly equal."""
    fewest = -(-extent // most)
    counts = range(fewest, min(fewest * 2, fewest + 64))
    return -(-extent // next((count for count in counts if extent % count == 0), fewest))


def _divisions(index: Size) -> list[tuple[Size, int]]:
    found = []
    for atom in sizes.atoms(index):
        if isinstance(atom, Apply):
            dividend, divisor = atom.arguments[0], atom.arguments[-1]
            found += _divisions(dividend)
            found += [(dividend, divisor)] if atom.function in ("//", "%") and isinstance(divisor, int) else []
    return found


def _runs_on(index: Size, outer: Axis, inner: Axis) -> bool:
    step = sizes.stride(index, inner.symbol)
    return step is not None and sizes.stride(index, outer.symbol) == step * inner.extent
