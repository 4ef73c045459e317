"""The steps of a schedule. None changes what a nest computes, except for the order in which a sum is rounded."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorglass.formats.tg.spelling import name_text
from tensorglass.ir import sizes
from tensorglass.ir.errors import Refusal
from tensorglass.ir.loops import MOST_LANES, MOST_THREADS, Mode, nodes_in
from tensorglass.ir.nests import Axis
from tensorglass.ir.nodes import post_order
from tensorglass.ir.sizes import Atom, Size, Symbol
from tensorglass.kernels.schedule.schedules import Limit, Schedule, Step, iterations

_MOST_ITERATIONS = {Mode.UNROLLED: 64, Mode.VECTOR: MOST_LANES, Mode.THREAD: MOST_THREADS}


@dataclass(frozen=True)
class Split(Step):
    """Make of the loop `x` an outer loop `xo` and an inner loop `xi` of `factor` iterations."""

    loop: str
    factor: int
    only_renumbers = True

    @property
    def loops(self) -> Sequence[str]:
        return [self.loop]

    def apply(self, schedule: Schedule) -> Schedule | Refusal:
        axis, factor = schedule.loop(self.loop).axis, self.factor
        if factor < 1:
            return Refusal("{loop} cannot be split by {factor}", loop=self.loop, factor=factor)
        outer, inner = (
            Symbol(f"{self.loop}o", sizes.ceiling_divide(axis.extent, factor)),
            Symbol(f"{self.loop}i", factor),
        )
        new = [Axis(outer, axis.role), Axis(inner, axis.role)]
        split = schedule.exchanged(self.loops, new, {axis.symbol: outer.size * factor + inner.size})
        if isinstance(split, Refusal) or axis.extent % factor == 0:
            return split
        return replace(split, limits=(*split.limits, Limit(outer.size, factor, inner.size, axis.extent)))


@dataclass(frozen=True)
class Merge(Step):
    """Make one loop `x_y` of the loop `x` and the loop `y` just inside it."""

    outer: str
    inner: str
    only_renumbers = True

    @property
    def loops(self) -> Sequence[str]:
        return [self.outer, self.inner]

    def apply(self, schedule: Schedule) -> Schedule | Refusal:
        outer, inner = (schedule.loop(name).axis for name in self.loops)
        if schedule.position[self.inner] != schedule.position[self.outer] + 1:
            return Refusal("{inner.name} is not just inside {outer.name}", inner=inner, outer=outer)
        if outer.role is not inner.role:
            return Refusal("{outer.name} is {outer.role}, but {inner.name} is {inner.role}", inner=inner, outer=outer)
        merged = Symbol(f"{self.outer}_{self.inner}", outer.extent * inner.extent)
        values: dict[Atom, Size] = {
            outer.symbol: merged.size // inner.extent,
            inner.symbol: merged.size % inner.extent,
        }
        return schedule.exchanged(self.loops, [Axis(merged, outer.role)], values)


@dataclass(frozen=True)
class Reorder(Step):
    """Put these loops in this order, in the places that they now have between them."""

    order: tuple[str, ...]
    only_renumbers = True

    @property
    def loops(self) -> Sequence[str]:
        return self.order

    def apply(self, schedule: Schedule) -> Schedule | Refusal:
        if len(set(self.order)) < len(self.order):
            return Refusal("a loop is named twice in {order}", order=list(self.order))
        moved = map(schedule.loop, self.order)
        loops = tuple(next(moved) if loop.axis.name in self.order else loop for loop in schedule.loops)
        before, after = (filter(schedule.runs_in_order, each) for each in (schedule.loops, loops))
        for was, now in zip(before, after, strict=True):
            if was != now:
                template = "{now.name} must stay inside {was.name}, since their iterations run in order"
                return Refusal(template, now=now.axis, was=was.axis)
        return replace(schedule, loops=loops)


@dataclass(frozen=True)
class _SetMode(Step):
    loop: str

    @property
    @abstractmethod
    def mode(self) -> Mode: ...

    @property
    def loops(self) -> Sequence[str]:
        return [self.loop]

    def apply(self, schedule: Schedule) -> Schedule | Refusal:
        loop = schedule.loop(self.loop)
        longest = _MOST_ITERATIONS.get(self.mode)
        details = {"name": self.loop, "loop": loop, "mode": self.mode, "longest": longest}
        if loop.mode is not Mode.SERIAL:
            return Refusal("{name} is already {loop.mode}", **details)
        if self.mode is not Mode.UNROLLED and schedule.runs_in_order(loop):
            return Refusal("{name} cannot be {mode}, since its iterations run in order", **details)
        if longest and not (isinstance(loop.axis.extent, int) and loop.axis.extent <= longest):
            return Refusal("{name} has {loop.axis.extent} iterations, but {mode} takes up to {longest}", **details)
        return replace(schedule, loops=tuple(replace(x, mode=self.mode) if x is loop else x for x in schedule.loops))


class Unroll(_SetMode):
    mode = Mode.UNROLLED


class Vectorize(_SetMode):
    """A reduced loop gets one total for each lane."""

    mode = Mode.VECTOR

    def misplacement(self, schedule: Schedule) -> Refusal | None:
        is_innermost = schedule.loops[-1].axis.name == self.loop
        return None if is_innermost else Refusal("the vector loop {name} must be innermost", name=self.loop)


class Parallelize(_SetMode):
    """A reduced loop gets one total for each iteration."""

    mode = Mode.PARALLEL

    def misplacement(self, schedule: Schedule) -> Refusal | None:
        return _unless_outermost(schedule, self.loop)


@dataclass(frozen=True)
class Bind(_SetMode):
    """To the blocks of a GPU, or to the threads of each. A reduced loop gets one total for each thread."""

    to: str

    @property
    def mode(self) -> Mode:
        return Mode(self.to)

    def apply(self, schedule: Schedule) -> Schedule | Refusal:
        if self.to not in (Mode.BLOCK, Mode.THREAD):
            return Refusal("{name} can be bound to block or thread, not to {to}", name=self.loop, to=self.to)
        if self.to == Mode.BLOCK and schedule.loop(self.loop).is_reduced:
            return Refusal("{name} is reduced, and blocks cannot combine their totals", name=self.loop)
        return super().apply(schedule)

    def misplacement(self, schedule: Schedule) -> Refusal | None:
        if self.to == Mode.BLOCK:
            return _unless_outermost(schedule, self.loop)
        start, threads = schedule.position[schedule.threads[0].axis.name], schedule.threads
        if schedule.loops[start : start + len(threads)] != threads:
            return Refusal("{name} is not next to the other loops that are bound to threads", name=self.loop)
        if (count := iterations(threads)) > MOST_THREADS:
            return Refusal(
                "with {name} a block has {n} threads, over {most}", name=self.loop, n=count, most=MOST_THREADS
            )
        earlier = [x for x in schedule.loops[: schedule.position[self.loop]] if x.is_reduced]
        if earlier and schedule.loop(self.loop).is_reduced:
            return Refusal(
                "{name} must be outside {other.name}, which is also reduced", name=self.loop, other=earlier[0].axis
            )
        return None


def _unless_outermost(schedule: Schedule, name: str) -> Refusal | None:
    mode = schedule.loop(name).mode
    for outer in (x for x in schedule.loops[: schedule.position[name]] if x.mode is not mode):
        template = "the {mode} loop {name} is inside {outer.name}, which is not {mode}"
        return Refusal(template, mode=mode, name=name, outer=outer.axis)
    return None


@dataclass(frozen=True)
class _OnLoad(Step):
    load: str
    before: str
    done = ""

    def __str__(self) -> str:
        return f"{type(self).__name__.lower()}({name_text(self.load)}, {self.before})"

    @property
    def loops(self) -> Sequence[str]:
        return [self.before]

    def apply(self, schedule: Schedule) -> Schedule | Refusal:
        if self.load not in schedule.loads:
            return Refusal("there is no load {load}, only {loads}", load=self.load, loads=list(schedule.loads))
        if any(isinstance(step, type(self)) and step.load == self.load for step in schedule.steps):
            return Refusal("{load} is already {done}", load=self.load, done=self.done)
        written = {write.buffer for write in schedule.nest.writes}
        for node in post_order([schedule.loads[self.load]]):
            if node.op == "total" or node.attributes.get("buffer") in written:
                return Refusal("{load} depends on what the nest itself computes", load=self.load)
        return schedule

    def misplacement(self, schedule: Schedule) -> Refusal | None:
        return _among_parallel_loops(schedule, self.before)


class Stage(_OnLoad):
    """Before a loop, copy what it will load into a buffer, in the order in which it is used.

    Outside the loops that are bound to threads, those copy it together, into shared memory.
    """

    done = "staged"


class Prefetch(_OnLoad):
    """While a loop runs, ask the memory for what its next run will load, a little in each round."""

    done = "prefetched"

    def apply(self, schedule: Schedule) -> Schedule | Refusal:
        if self.load in schedule.loads and nodes_in(schedule.loads[self.load].attributes["index"]):
            return Refusal("where {load} reads depends on data", load=self.load)
        return super().apply(schedule)


@dataclass(frozen=True)
class Accumulate(Step):
    """Sum a loop into fresh totals, and add those to the outer ones when it ends.

    This keeps a tile in registers, and a long sum accurate.
    """

    before: str

    @property
    def loops(self) -> Sequence[str]:
        return [self.before]

    def apply(self, schedule: Schedule) -> Schedule | Refusal:
        if not (schedule.nest.fold and schedule.nest.fold.identity):
            return Refusal("{name} is not part of a fold that allows any order", name=self.before)
        return schedule

    def misplacement(self, schedule: Schedule) -> Refusal | None:
        position = schedule.position[self.before]
        if not all(any(x.is_reduced for x in part) for part in (schedule.loops[:position], schedule.loops[position:])):
            return Refusal("{name} does not lie between two reduced loops", name=self.before)
        return _among_parallel_loops(schedule, self.before)


def _among_parallel_loops(schedule: Schedule, name: str) -> Refusal | None:
    position, mode = schedule.position[name], schedule.loop(name).mode
    if mode is Mode.BLOCK:
        return Refusal("nothing can come before the block loop {name}", name=name)
    if position and mode in (Mode.PARALLEL, Mode.THREAD) and schedule.loops[position - 1].mode is mode:
        return Refusal("nothing can come between the {mode} loop {name} and the one around it", mode=mode, name=name)
    return None
