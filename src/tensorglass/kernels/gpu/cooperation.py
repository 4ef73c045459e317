"""What the threads of a block do together: combine their totals, and copy a tile into shared memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from tensorglass.ir import sizes
from tensorglass.ir.indexing import unflatten
from tensorglass.ir.loops import WARP, Block, For, If, Mode, Shuffle
from tensorglass.ir.nests import Axis, Fold, Role
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Atom, Size, Symbol, estimate
from tensorglass.ir.types import TensorType
from tensorglass.kernels.lower.accumulators import Tile, Totals
from tensorglass.kernels.lower.tails import Context
from tensorglass.kernels.schedule.schedules import Loop, Schedule, iterations
from tensorglass.primitives import scalar

_MOST_UNROLLED_ROUNDS = 8


class ThreadTotals(Totals):
    """With a partial total in each thread. Each warp combines its own by shuffles, and hands on one result."""

    def __init__(self, fold: Fold, inside: Sequence[Loop], own: Sequence[Loop]) -> None:
        super().__init__(fold, inside, own)
        (self._reduced,), threads = self.partial, [loop for loop in self.loops if loop.mode is Mode.THREAD]
        count, dtype = iterations([self._reduced]), fold.totals[0].dtype
        self._step = iterations(threads[threads.index(self._reduced) + 1 :])
        is_regular = self.in_registers and sizes.next_power_of_two(count * self._step) == count * self._step
        self._together = min(count, max(1, WARP // self._step)) if is_regular else 1
        """How many of the partial totals lie in one warp."""
        rows = TensorType(dtype, (iterations(threads), self.buffers[0].type.size // iterations(threads)))
        self.buffers = [replace(self.buffers[0], type=rows)]
        self._partners = Tile("partners", [dtype], self.loops)
        self._partners.buffers = [replace(self.buffers[0], name="partners")]
        self._warp = Symbol("warp", count // self._together)
        self._warps = Tile("warps", [dtype], [Loop(Axis(self._warp, Role.REDUCED)), *self.free])

    def finish(self, context: Context) -> Block:
        context, loops = context.without_limits_on(self.partial), self._visit(self.loops)
        block = self._partners.declare() if self._together > 1 else ()
        for bit in range(self._together.bit_length() - 1):
            block += (Shuffle(self._partners.buffers[0], self.buffers[0], self._step << bit),)
            block += context.around(loops, self.store([self.combine(*self.load(), *self._partners.load())]))
        lane = self._reduced.axis.symbol.size
        handed = self._warps.store(self.load(), {self._warp: lane // self._together})
        is_first = scalar.is_zero(lane % self._together)
        return (
            block + self._warps.declare() + context.around(loops, (If(is_first.node, handed),) if is_first else handed)
        )

    def result(self) -> list[Node]:
        parts = (self._warps.load({self._warp: warp})[0] for warp in range(estimate(self._warp.extent or 0)))
        return [reduce(self.combine, parts)]


class SharedTile(Tile):
    """It keeps the order of its source, so that neighbouring threads read neighbouring elements of that."""

    def __init__(self, name: str, schedule: Schedule, load: Node, loops: Sequence[Loop]) -> None:
        distance = {loop: schedule.distance(load.attributes["index"], loop.axis) for loop in loops}
        super().__init__(name, [load.dtype], sorted(loops, key=lambda loop: -distance[loop]))
        lanes = next((loop for loop in reversed(schedule.threads) if loop in loops), None)
        self._threads, self.index = iterations(schedule.threads), 0
        length: Size = 1
        for loop in reversed(self.loops):
            if loop == lanes and length % 2 == 0:
                length += 1  # or else the threads that read a column of it would all meet in one bank
            self.index, length = self.index + length * loop.axis.symbol.size, length * loop.axis.extent
        self.buffers = [replace(self.buffers[0], type=TensorType(load.dtype, (length,)))]

    def fill(self, context: Context, value_at: Callable[[Mapping[Atom, Size]], Node]) -> Block:
        extents = [loop.axis.extent for loop in self.loops]
        count = sizes.product(extents)
        rounds = sizes.ceiling_divide(count, self._threads)
        thread, turn = Symbol("copier", self._threads), Symbol("turn", rounds)
        number = turn.size * self._threads + thread.size
        point: dict[Atom, Size] = dict(
            zip((x.axis.symbol for x in self.loops), unflatten(number, extents), strict=True)
        )
        body = self.store([value_at(point)], point)
        if is_needed := scalar.all_of(scalar.at_most(number + 1, count), context.inside_limits(point)):
            body = (If(is_needed.node, body),)
        mode = Mode.UNROLLED if isinstance(rounds, int) and rounds <= _MOST_UNROLLED_ROUNDS else Mode.SERIAL
        return (For(thread, self._threads, Mode.THREAD, (For(turn, rounds, mode, body),)),)
