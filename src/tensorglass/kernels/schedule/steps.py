"""The scheduling primitives, each with its legality check.

None changes what a nest computes, except for the order in which a sum is rounded. `StageLoad`, `PrefetchLoad`
and `Accumulate` leave the loops alone: they are only recorded here, and lowering carries them out.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorglass.formats.tg.spelling import name_text
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.errors import Refusal
from tensorglass.ir.loops import MOST_LANES, MOST_THREADS, Mode, nodes_in
from tensorglass.ir.nests import Axis, Nest
from tensorglass.ir.nodes import Node, post_order
from tensorglass.ir.sizes import Atom, Size, Symbol
from tensorglass.kernels.schedule.schedules import (
    NestSchedule,
    ScheduleStep,
    TailLimit,
    is_reorderable,
    iterations,
    sum_of_products,
)
from tensorglass.primitives.elementwise.dot_products import SATURATION_BOUND, field_for

_MOST_ITERATIONS = {Mode.UNROLLED: 64, Mode.VECTOR: MOST_LANES, Mode.THREAD: MOST_THREADS}


@dataclass(frozen=True)
class Split(ScheduleStep):
    """Split the loop `x` into an outer loop `xo` and an inner loop `xi` of `factor` iterations."""

    loop: str
    factor: int
    keyword = "split"
    only_reindexes = True

    @property
    def loops(self) -> Sequence[str]:
        return [self.loop]

    def apply(self, schedule: NestSchedule) -> NestSchedule | Refusal:
        axis = schedule.loop(self.loop).axis
        factor = self.factor
        if factor < 1:
            return Refusal("{loop} cannot be split by {factor}", loop=self.loop, factor=factor)
        outer = Symbol(f"{self.loop}o", sizes.ceiling_divide(axis.extent, factor))
        inner = Symbol(f"{self.loop}i", factor)
        new = [Axis(outer, axis.role), Axis(inner, axis.role)]
        split = schedule.replace_loops(self.loops, new, {axis.symbol: outer.size * factor + inner.size})
        if isinstance(split, Refusal) or axis.extent % factor == 0:
            return split
        tail = TailLimit(outer.size, factor, inner.size, axis.extent)
        return replace(split, limits=(*split.limits, tail))


@dataclass(frozen=True)
class MergeLoops(ScheduleStep):
    """Merge the loop `x` and the loop `y` just inside it into one loop `x_y`: Halide's `fuse`."""

    outer: str
    inner: str
    keyword = "merge"
    only_reindexes = True

    @property
    def loops(self) -> Sequence[str]:
        return [self.outer, self.inner]

    def apply(self, schedule: NestSchedule) -> NestSchedule | Refusal:
        outer, inner = (schedule.loop(name).axis for name in self.loops)
        if schedule.position[self.inner] != schedule.position[self.outer] + 1:
            return Refusal("{inner.name} is not just inside {outer.name}", inner=inner, outer=outer)
        if outer.role is not inner.role:
            return Refusal("{outer.name} is {outer.role}, but {inner.name} is {inner.role}", inner=inner, outer=outer)
        extents = [outer.extent, inner.extent]
        if not any(isinstance(extent, int) for extent in extents):
            # `Axis.longest` can bound a product only if it sees that no factor is negative.
            extents = [x.extent if x.extent == x.longest else sizes.maximum(x.extent, 0) for x in (outer, inner)]
        merged = Symbol(f"{self.outer}_{self.inner}", sizes.product(extents))
        values: dict[Atom, Size] = {
            outer.symbol: merged.size // inner.extent,
            inner.symbol: merged.size % inner.extent,
        }
        return schedule.replace_loops(self.loops, [Axis(merged, outer.role)], values)


@dataclass(frozen=True)
class Reorder(ScheduleStep):
    """Put these loops in this order, in the places that they now have between them."""

    order: tuple[str, ...]
    keyword = "reorder"
    only_reindexes = True

    def arguments(self) -> Sequence[str]:
        return self.order

    @property
    def loops(self) -> Sequence[str]:
        return self.order

    def apply(self, schedule: NestSchedule) -> NestSchedule | Refusal:
        if len(set(self.order)) < len(self.order):
            return Refusal("a loop is named twice in {order}", order=list(self.order))
        moved = map(schedule.loop, self.order)
        loops = tuple(next(moved) if loop.axis.name in self.order else loop for loop in schedule.loops)
        before = filter(schedule.runs_in_order, schedule.loops)
        after = filter(schedule.runs_in_order, loops)
        for was, now in zip(before, after, strict=True):
            if was != now:
                template = "{now.name} must stay inside {was.name}, since their iterations run in order"
                return Refusal(template, now=now.axis, was=was.axis)
        return replace(schedule, loops=loops)


@dataclass(frozen=True)
class _SetMode(ScheduleStep):
    """A step that gives a serial loop another mode."""

    loop: str

    @property
    @abstractmethod
    def mode(self) -> Mode: ...

    @property
    def loops(self) -> Sequence[str]:
        return [self.loop]

    def apply(self, schedule: NestSchedule) -> NestSchedule | Refusal:
        loop = schedule.loop(self.loop)
        longest = _MOST_ITERATIONS.get(self.mode)
        details = {"name": self.loop, "loop": loop, "mode": self.mode, "longest": longest}
        if loop.mode is not Mode.SERIAL:
            return Refusal("{name} is already {loop.mode}", **details)
        if self.mode is not Mode.UNROLLED and schedule.runs_in_order(loop):
            return Refusal("{name} cannot be {mode}, since its iterations run in order", **details)
        if longest and not (isinstance(loop.axis.extent, int) and loop.axis.extent <= longest):
            return Refusal("{name} has {loop.axis.extent} iterations, but {mode} takes up to {longest}", **details)
        loops = list(schedule.loops)
        loops[schedule.position[self.loop]] = replace(loop, mode=self.mode)
        return replace(schedule, loops=tuple(loops))


class Unroll(_SetMode):
    """Unroll a loop completely."""

    keyword = "unroll"
    mode = Mode.UNROLLED


class Tensorize(_SetMode):
    """Compute all the iterations of a short reduced loop as one dot-product instruction, such as x86's `pmaddwd`.

    The nest must sum products of narrow factors: two at a time of 16 bits, or four of 8. Integer sums stay exact.
    """

    keyword = "tensorize"
    mode = Mode.UNROLLED

    def apply(self, schedule: NestSchedule) -> NestSchedule | Refusal:
        loop = schedule.loop(self.loop)
        counts = [count for count in (2, 4) if narrow_factors(schedule.nest, count)]
        if not counts:
            template = "{name} is not part of a sum in s32 of products of 16-bit integers, or in f32 of bf16"
            return Refusal(template, name=self.loop)
        has_tail = any(loop.axis.symbol in limit.variables for limit in schedule.limits)
        if not loop.is_reduced or loop.axis.extent not in counts or has_tail:
            allowed = " or ".join(map(str, counts))
            return Refusal("{name} is not a reduced loop of just {allowed} iterations", name=self.loop, allowed=allowed)
        return super().apply(schedule)

    def check_position(self, schedule: NestSchedule) -> Refusal | None:
        inside = schedule.loops[schedule.position[self.loop] + 1 :]
        if any(loop.mode is not Mode.VECTOR for loop in inside):
            return Refusal("only a vector loop may be inside {name}", name=self.loop)
        names = {loop.axis.name for loop in inside}
        if any(isinstance(step, _OnLoad | Accumulate) and step.before in names for step in schedule.steps):
            return Refusal("nothing can come between {name} and the vector loop", name=self.loop)
        return None


class NarrowFactors(NamedTuple):
    """The two factors of a sum of products, before they are widened, as a dot-product instruction would take them."""

    left: Node
    right: Node
    lhs: str
    rhs: str
    saturates: bool
    """Whether the instruction may be one that saturates, since the factors are too small for it to."""


def narrow_factors(nest: Nest, count: int) -> NarrowFactors | None:
    """The factors of a nest, if `tensorize` applies to `count` of its terms."""
    fold = sum_of_products(nest)
    if not fold or any(factor.op != "convert" for factor in fold.term.operands):
        return None
    left, right = (factor.operands[0] for factor in fold.term.operands)
    lhs, rhs = field_for(left.dtype, count), field_for(right.dtype, count)
    total = dtypes.f32 if lhs == "bf16" else dtypes.s32
    if not lhs or not rhs or (lhs == "bf16") != (rhs == "bf16") or fold.term.dtype is not total:
        return None
    is_small = right.op == "assume-bounded" and right.attributes["bound"] <= SATURATION_BOUND
    return NarrowFactors(left, right, lhs, rhs, is_small and (lhs, rhs) == ("u8", "s8"))


class Vectorize(_SetMode):
    """Run the innermost loop as the lanes of a vector. A reduced loop gets an accumulator for each lane."""

    keyword = "vectorize"
    mode = Mode.VECTOR

    def check_position(self, schedule: NestSchedule) -> Refusal | None:
        if schedule.loops[-1].axis.name != self.loop:
            return Refusal("the vector loop {name} must be innermost", name=self.loop)
        return None


class Parallelize(_SetMode):
    """Run an outermost loop on CPU threads. A reduced loop gets an accumulator for each iteration."""

    keyword = "parallelize"
    mode = Mode.PARALLEL

    def check_position(self, schedule: NestSchedule) -> Refusal | None:
        return _check_outermost(schedule, self.loop)


@dataclass(frozen=True)
class Bind(_SetMode):
    """Bind a loop to a GPU's blocks or threads. A reduced loop gets an accumulator for each thread."""

    to: str
    keyword = "bind"

    @property
    def mode(self) -> Mode:
        return Mode(self.to)

    def apply(self, schedule: NestSchedule) -> NestSchedule | Refusal:
        if self.to not in (Mode.BLOCK, Mode.THREAD):
            return Refusal("{name} can be bound to block or thread, not to {to}", name=self.loop, to=self.to)
        if self.to == Mode.BLOCK and schedule.loop(self.loop).is_reduced:
            return Refusal("{name} is reduced, and blocks cannot combine their totals", name=self.loop)
        return super().apply(schedule)

    def check_position(self, schedule: NestSchedule) -> Refusal | None:
        if self.to == Mode.BLOCK:
            return _check_outermost(schedule, self.loop)
        threads = schedule.threads
        start = schedule.position[threads[0].axis.name]
        if schedule.loops[start : start + len(threads)] != threads:
            return Refusal("{name} is not next to the other loops that are bound to threads", name=self.loop)
        count = iterations(threads)
        if count > MOST_THREADS:
            template = "with {name} a block has {n} threads, over {most}"
            return Refusal(template, name=self.loop, n=count, most=MOST_THREADS)
        around = schedule.loops[: schedule.position[self.loop]]
        reduced_around = [loop for loop in around if loop.is_reduced]
        if reduced_around and schedule.loop(self.loop).is_reduced:
            template = "{name} must be outside {other.name}, which is also reduced"
            return Refusal(template, name=self.loop, other=reduced_around[0].axis)
        return None


def _check_outermost(schedule: NestSchedule, name: str) -> Refusal | None:
    """Refuse unless every loop around this one has its mode."""
    mode = schedule.loop(name).mode
    for outer in schedule.loops[: schedule.position[name]]:
        if outer.mode is not mode:
            template = "the {mode} loop {name} is inside {outer.name}, which is not {mode}"
            return Refusal(template, mode=mode, name=name, outer=outer.axis)
    return None


@dataclass(frozen=True)
class _OnLoad(ScheduleStep):
    """A step that acts on one load, just before one loop."""

    load: str
    before: str
    participle = ""

    def arguments(self) -> Sequence[str]:
        return [name_text(self.load), self.before]

    @property
    def loops(self) -> Sequence[str]:
        return [self.before]

    def apply(self, schedule: NestSchedule) -> NestSchedule | Refusal:
        choices = schedule.stageable if isinstance(self, StageLoad) else schedule.loads
        if self.load not in choices:
            return Refusal("there is no load {load}, only {loads}", load=self.load, loads=list(choices))
        if any(isinstance(step, type(self)) and step.load == self.load for step in schedule.steps):
            return Refusal("{load} is already {done}", load=self.load, done=self.participle)
        written = {write.buffer for write in schedule.nest.writes}
        for node in post_order([choices[self.load]]):
            if node.op == "total" or node.attributes.get("buffer") in written:
                return Refusal("{load} depends on what the nest itself computes", load=self.load)
        return schedule

    def check_position(self, schedule: NestSchedule) -> Refusal | None:
        return _check_room_before(schedule, self.before)


class StageLoad(_OnLoad):
    """Before a loop, copy what it will load into a buffer, in the order in which it is used.

    This is the packing of BLIS, and the `cache_read` of TVM. On a GPU, outside the thread loops, the
    threads of a block make the copy together, in shared memory. In place of a load, it takes a whole `factor` of a
    product, which is then computed only once.
    """

    keyword = "stage"
    participle = "staged"

    def check_position(self, schedule: NestSchedule) -> Refusal | None:
        if self.load not in schedule.loads and schedule.is_around_threads(schedule.position[self.before]):
            return Refusal("threads can stage only a load together, and {load} is none", load=self.load)
        return super().check_position(schedule)


class PrefetchLoad(_OnLoad):
    """While a loop runs, prefetch what its next run will load, a little in each iteration."""

    keyword = "prefetch"
    participle = "prefetched"

    def apply(self, schedule: NestSchedule) -> NestSchedule | Refusal:
        if self.load in schedule.loads and nodes_in(schedule.loads[self.load].attributes["index"]):
            return Refusal("where {load} reads depends on data", load=self.load)
        return super().apply(schedule)


@dataclass(frozen=True)
class Accumulate(ScheduleStep):
    """Sum a loop into fresh accumulators, and add those to the outer ones when it ends.

    This keeps a register tile in registers, and a long sum accurate.
    """

    before: str
    keyword = "accumulate"

    @property
    def loops(self) -> Sequence[str]:
        return [self.before]

    def apply(self, schedule: NestSchedule) -> NestSchedule | Refusal:
        if not is_reorderable(schedule.nest):
            return Refusal("{name} is not part of a fold that allows any order", name=self.before)
        return schedule

    def check_position(self, schedule: NestSchedule) -> Refusal | None:
        position = schedule.position[self.before]
        is_reduced = [loop.is_reduced for loop in schedule.loops]
        if not (any(is_reduced[:position]) and any(is_reduced[position:])):
            return Refusal("{name} does not lie between two reduced loops", name=self.before)
        return _check_room_before(schedule, self.before)


def _check_room_before(schedule: NestSchedule, name: str) -> Refusal | None:
    """Refuse if code before this loop would break up loops that run as one parallel grid."""
    position = schedule.position[name]
    mode = schedule.loop(name).mode
    if mode is Mode.BLOCK:
        return Refusal("nothing can come before the block loop {name}", name=name)
    if position and mode in (Mode.PARALLEL, Mode.THREAD) and schedule.loops[position - 1].mode is mode:
        return Refusal("nothing can come between the {mode} loop {name} and the one around it", mode=mode, name=name)
    return None
