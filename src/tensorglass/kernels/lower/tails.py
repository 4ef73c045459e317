"""Building loops that keep within the limits of their splits.

A serial loop just ends early. Vector and unrolled loops are made twice, for the full tiles and for
the last one, so that the full tiles test nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import isfinite

from tensorglass.ir import sizes
from tensorglass.ir.loops import Block, For, If, Mode
from tensorglass.ir.sizes import Atom, Size, Symbol, leaves, substitute
from tensorglass.kernels.schedule.schedules import Limit, Loop
from tensorglass.primitives import scalar

Build = Callable[["Context"], Block]


@dataclass(frozen=True)
class Context:
    """A place inside some loops."""

    limits: tuple[Limit, ...]
    bound: frozenset[Atom] = frozenset()
    unchecked: tuple[Limit, ...] = ()
    """The limits that the extents of the loops so far could not enforce."""
    is_in_thread: bool = False

    def around(self, loops: Sequence[Loop], body: Block) -> Block:
        def inside(context: Context) -> Block:
            return context.loop(loops[0], lambda inner: inner.around(loops[1:], body)) if loops else body

        return self.versions(loops, inside)

    def loop(self, loop: Loop, build: Build) -> Block:
        variable, extent = loop.axis.symbol, loop.axis.extent
        is_thread = loop.mode is Mode.THREAD
        inner = replace(self, bound=self.bound | {variable}, is_in_thread=is_thread)
        for limit in self.limits:
            if variable not in leaves(least := inner._least(limit)):
                continue
            step = sizes.stride(least, variable)
            if isinstance(step, int) and step > 0:
                room = sizes.ceiling_divide(limit.extent - substitute(least, {variable: 0}), step)
                # Parallel loops are run as one, so none may depend on another.
                if not (loop.mode.is_outermost or is_thread) or sizes.at_most(extent, room):
                    extent = sizes.minimum(extent, room)
                    continue
            inner = replace(inner, unchecked=(*inner.unchecked, limit))
        return (For(variable, extent, loop.mode, build(inner)),)

    def versions(self, loops: Sequence[Loop], build: Build) -> Block:
        """What `build` makes of `loops`, once for each kind of tile that can be told apart here."""
        if loops and (loops[0].mode.is_outermost or (loops[0].mode is Mode.THREAD and self.is_in_thread)):
            return build(self)
        if self.unchecked:
            body = replace(self, unchecked=()).versions(loops, build)
            inside = scalar.all_of(*(scalar.at_most(self._least(x) + 1, x.extent) for x in self.unchecked))
            return (If(inside.node, body),) if inside else body
        fixed = {loop.axis.symbol for loop in loops if loop.mode in (Mode.VECTOR, Mode.UNROLLED)}
        for limit in self.limits:
            if limit.outer != 0 and not self._unbound(limit.outer) and fixed & leaves(limit.inner):
                return self._full_and_last(limit, loops, build)
        return build(self)

    def _full_and_last(self, limit: Limit, loops: Sequence[Loop], build: Build) -> Block:
        count, rest = limit.extent // limit.factor, limit.extent % limit.factor
        others = tuple(other for other in self.limits if other is not limit)
        last = replace(self, limits=(*others, Limit(0, 1, limit.inner, rest))).versions(loops, build)
        if count == 0:
            return last
        beyond = scalar.index_scalar(limit.outer - count)
        full = replace(self, limits=others).versions(loops, build)
        return If((beyond < 0).node, full), If(beyond.equals(0).node, last)

    def _unbound(self, index: Size) -> list[Atom]:
        return [x for x in leaves(index) - self.bound if isinstance(x, Symbol) and x.extent is not None]

    def _least(self, limit: Limit) -> Size:
        """No iteration of the loops that are still to come has a lower position than this."""
        position = limit.outer * limit.factor + limit.inner
        unbound = self._unbound(position)
        # After a merge the position may wrap around, and then the first iteration need not have the lowest.
        uneven = {variable for variable in unbound if not _grows_evenly(position, variable)}
        wrapping = sizes.split_terms(position, lambda atoms, _: any(uneven & leaves(x.size) for x in atoms))[0]
        lowest = sizes.interval(wrapping)[0]
        return substitute(position - wrapping, dict.fromkeys(unbound, 0)) + int(lowest) if isfinite(lowest) else 0

    def inside_limits(self, point: Mapping[Atom, Size]) -> scalar.Scalar | None:
        """Whether the loops will come to a point of some of their variables."""
        there = replace(self, bound=self.bound | point.keys())
        each = ((there._least(x), x.extent) for x in self.limits)
        moving = ((least, extent) for least, extent in each if leaves(least) & point.keys())
        return scalar.all_of(*(scalar.at_most(substitute(least, point) + 1, extent) for least, extent in moving))

    def without_limits_on(self, loops: Sequence[Loop]) -> Context:
        variables = {loop.axis.symbol for loop in loops}
        kept = tuple(x for x in self.limits if not variables & (leaves(x.outer) | leaves(x.inner)))
        return replace(self, limits=kept)


def _grows_evenly(position: Size, variable: Atom) -> bool:
    step = sizes.stride(position, variable)
    return step is not None and sizes.at_most(0, step)
