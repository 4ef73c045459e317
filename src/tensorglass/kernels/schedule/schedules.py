"""Schedules: the checked and recorded steps that lead from the axes of a nest to its loops."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from math import prod

from tensorglass.ir import sizes
from tensorglass.ir.caching import cached_property
from tensorglass.ir.errors import Refusal
from tensorglass.ir.loops import Mode, nodes_in
from tensorglass.ir.nests import Algorithm, Axis, Nest, Role
from tensorglass.ir.nodes import Names, Node, post_order
from tensorglass.ir.sizes import Atom, Size, Symbol, estimate, leaves, substitute

_FAR = 1 << 40
PLAIN_NEST, PLAIN_ROWS = "as it is", "rows as they are"
"""What the text of a schedule says where there are no steps."""


@dataclass(frozen=True)
class Loop:
    axis: Axis
    mode: Mode = Mode.SERIAL

    @property
    def is_reduced(self) -> bool:
        return self.axis.role is Role.REDUCED


def iterations(loops: Sequence[Loop]) -> int:
    """Of nested loops. It is an estimate if their extents are symbolic."""
    return prod(estimate(loop.axis.extent) for loop in loops)


@dataclass(frozen=True)
class Limit:
    """`outer * factor + inner < extent`, which a split must keep to if its factor does not divide."""

    outer: Size
    factor: int
    inner: Size
    extent: Size


@dataclass(frozen=True)
class Schedule:
    nest: Nest
    loops: tuple[Loop, ...]
    """The outermost first."""
    indices: Mapping[Size, Size]
    """Each index of the nest, in terms of the loops."""
    limits: tuple[Limit, ...] = ()
    steps: tuple[Step, ...] = ()

    @staticmethod
    def of(nest: Nest, row: Axis | None = None) -> Schedule:
        """One serial loop for each axis but the row, with the reduced axes innermost."""
        axes = sorted((axis for axis in nest.axes if axis != row), key=lambda axis: axis.role is Role.REDUCED)
        return Schedule(nest, tuple(map(Loop, axes)), {index: index for index in nest.indices()})

    @staticmethod
    def of_rows(row: Axis) -> Schedule:
        return Schedule(Nest((row,), ()), (Loop(row),), {row.symbol.size: row.symbol.size})

    def then(self, step: Step) -> Schedule | Refusal:
        for name in step.loops:
            if name not in self.position:
                return Refusal("there is no loop {name}, only {names}", name=name, names=list(self.position))
        changed = step.apply(self)
        if isinstance(changed, Refusal):
            return changed
        changed = replace(changed, steps=(*self.steps, step))
        for taken in changed.steps:  # it must not undo what made an earlier step legal
            if (refusal := taken.misplacement(changed)) is not None:
                return refusal
        return changed

    @cached_property
    def position(self) -> Mapping[str, int]:
        return {loop.axis.name: position for position, loop in enumerate(self.loops)}

    def loop(self, name: str) -> Loop:
        return self.loops[self.position[name]]

    @cached_property
    def threads(self) -> tuple[Loop, ...]:
        return tuple(loop for loop in self.loops if loop.mode is Mode.THREAD)

    def is_around_threads(self, position: int) -> bool:
        """Whether what comes before the loop at a position belongs to a whole block."""
        return any(loop.mode is Mode.THREAD for loop in self.loops[position:])

    @cached_property
    def loads(self) -> Mapping[str, Node]:
        """What can be staged: the loads of the nest, each named after its buffer."""
        fresh = Names().fresh
        nodes = dict.fromkeys(self.nest.repeated + self.nest.final)
        return {fresh(node.attributes["buffer"].name): node for node in nodes if node.op == "load"}

    def variables(self, *roots: Node) -> frozenset[Atom]:
        """The symbols that some nodes depend on."""
        indexed = (node for node in post_order(roots) if node.op in ("load", "index"))
        return frozenset().union(*(leaves(self.indices[node.attributes["index"]]) for node in indexed))

    def stride(self, index: Size, axis: Axis) -> Size | None:
        """How far one of the nest's indices moves along a loop, or None if it moves unevenly."""
        if axis.symbol in self.variables(*nodes_in(index)):
            return None
        return sizes.stride(self.indices[index], axis.symbol)

    def distance(self, index: Size, axis: Axis) -> int:
        """A guess at how far apart two iterations of a loop touch memory. A jump that data decides is far."""
        if axis.symbol in self.variables(*nodes_in(index)):
            return _FAR
        moved = self.indices[index]
        others = {x: 0 for x in leaves(moved) if not isinstance(x, Symbol) or x.extent is not None}
        first, second = (substitute(moved, {**others, axis.symbol: at}) for at in (0, 1))
        return abs(estimate(second - first))

    def runs_in_order(self, loop: Loop) -> bool:
        if loop.is_reduced:
            return not (self.nest.fold and self.nest.fold.identity)
        return loop.axis.role is Role.ORDERED

    def exchanged(self, old: Sequence[str], new: Sequence[Axis], values: Mapping[Atom, Size]) -> Schedule | Refusal:
        """With new loops in place of some adjacent ones, whose variables have these values."""
        for name in old:
            if any(name in step.loops and not step.only_renumbers for step in self.steps):
                return Refusal("{name} already has a part in the schedule; split and merge first", name=name)
        start = self.position[old[0]]
        loops = (*self.loops[:start], *map(Loop, new), *self.loops[start + len(old) :])
        indices = {root: substitute(index, values) for root, index in self.indices.items()}
        limits = [replace(x, outer=substitute(x.outer, values), inner=substitute(x.inner, values)) for x in self.limits]
        return replace(self, loops=loops, indices=indices, limits=tuple(limits))


@dataclass(frozen=True)
class KernelSchedule:
    algorithm: Algorithm
    nests: tuple[Schedule, ...]
    rows: Schedule | None = None
    """For the axis that the nests share, if there is one."""
    is_given: bool = False
    """Whether a user chose any of it."""
    original: Algorithm | None = None
    """If the back end has restated the algorithm, to give more threads work: what it was before."""

    def __str__(self) -> str:
        return schedule_text(self.rows.steps if self.rows else None, [nest.steps for nest in self.nests])


def schedule_text(rows: Sequence[Step] | None, nests: Sequence[Sequence[Step] | None]) -> str:
    """A section for the rows, if they are given, and then one for each nest. That of a nest not given is empty."""
    sections = [] if rows is None else [" ".join(map(str, rows)) or PLAIN_ROWS]
    sections += ["" if steps is None else " ".join(map(str, steps)) or PLAIN_NEST for steps in nests]
    return "; ".join(sections)


@dataclass(frozen=True)
class Step(ABC):
    only_renumbers = False

    def __str__(self) -> str:
        parts = (", ".join(part) if isinstance(part, tuple) else str(part) for part in astuple(self))
        return f"{type(self).__name__.lower()}({', '.join(parts)})"

    @property
    @abstractmethod
    def loops(self) -> Sequence[str]:
        """The names of the loops that it acts on."""

    def apply(self, schedule: Schedule) -> Schedule | Refusal:
        return schedule

    def misplacement(self, schedule: Schedule) -> Refusal | None:
        """What is wrong with where its loop stands, if anything."""
        return None
