"""What the threads of a block do together: reduce their accumulators, and fill shared memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from tensorglass.ir import sizes
from tensorglass.ir.loops import WARP, Block, For, Mode, Shuffle
from tensorglass.ir.nests import Axis, Fold, Role
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Atom, Size, Symbol
from tensorglass.ir.types import TensorType
from tensorglass.kernels.lower.accumulators import Accumulators
from tensorglass.kernels.lower.tails import LoopContext, guarded
from tensorglass.kernels.lower.tiles import Tile, point_at
from tensorglass.kernels.schedule.schedules import Loop, NestSchedule, iterations
from tensorglass.primitives import scalar

_MOST_UNROLLED_ROUNDS = 8


class ThreadAccumulators(Accumulators):
    """A block-wide reduction, with a partial accumulator in each thread.

    Each warp reduces its own by a butterfly of shuffles, and its first lane stores the result in the
    buffer `warps`. Whoever needs the final value combines those few.
    """

    def __init__(self, fold: Fold, inside: Sequence[Loop], own: Sequence[Loop]) -> None:
        super().__init__(fold, inside, own)
        (self._reduced,) = self.partial
        threads = [loop for loop in self.loops if loop.mode is Mode.THREAD]
        partials = iterations([self._reduced])
        dtype = fold.totals[0].dtype

        # How many threads apart two partial accumulators of one result are, and how many lie in one warp.
        self._lane_stride = iterations(threads[threads.index(self._reduced) + 1 :])
        lanes = partials * self._lane_stride
        self._per_warp = 1
        if self.in_registers and sizes.next_power_of_two(lanes) == lanes:
            self._per_warp = min(partials, max(1, WARP // self._lane_stride))

        # A shuffle exchanges rows, so its buffers have a row for each thread.
        (buffer,) = self.buffers
        thread_count = iterations(threads)
        rows = TensorType(dtype, (thread_count, buffer.type.size // thread_count))
        self.buffers = [replace(buffer, type=rows)]
        self._partners = Tile("partners", [dtype], self.loops)
        self._partners.buffers = [replace(buffer, name="partners", type=rows)]

        self._warp_count = partials // self._per_warp
        self._warp = Symbol("warp", self._warp_count)
        self._warps = Tile("warps", [dtype], [Loop(Axis(self._warp, Role.REDUCED)), *self.free])

    def finish(self, context: LoopContext) -> Block:
        context = context.without_limits_on(self.partial)
        loops = self._traversal(self.loops)
        block = self._partners.declare() if self._per_warp > 1 else ()
        for bit in range(self._per_warp.bit_length() - 1):
            shuffle = Shuffle(self._partners.buffers[0], self.buffers[0], self._lane_stride << bit)
            combined = self.combine(*self.load(), *self._partners.load())
            block += (shuffle, *context.around(loops, self.store([combined])))
        lane = self._reduced.axis.symbol.size
        publish = self._warps.store(self.load(), {self._warp: lane // self._per_warp})
        is_first_lane = scalar.is_zero(lane % self._per_warp)
        return block + self._warps.declare() + context.around(loops, guarded(is_first_lane, publish))

    def result(self) -> list[Node]:
        of_each_warp = (self._warps.load({self._warp: warp})[0] for warp in range(self._warp_count))
        return [reduce(self.combine, of_each_warp)]


class SharedTile(Tile):
    """A staged copy in shared memory. It keeps the order of its source, so that filling it is coalesced."""

    def __init__(self, name: str, schedule: NestSchedule, load: Node, loops: Sequence[Loop]) -> None:
        distance = {loop: schedule.distance(load.attributes["index"], loop.axis) for loop in loops}
        super().__init__(name, [load.dtype], sorted(loops, key=lambda loop: -distance[loop]))
        self._thread_count = iterations(schedule.threads)
        lanes = next((loop for loop in reversed(schedule.threads) if loop in loops), None)
        self.index = 0
        length: Size = 1
        for loop in reversed(self.loops):
            if loop == lanes and length % 2 == 0:
                length += 1  # an odd stride avoids bank conflicts when the threads read a column
            self.index += length * loop.axis.symbol.size
            length *= loop.axis.extent
        self.buffers = [replace(self.buffers[0], type=TensorType(load.dtype, (length,)))]

    def fill(self, context: LoopContext, value_at: Callable[[Mapping[Atom, Size]], Node]) -> Block:
        """Copy the tile cooperatively: in each round, consecutive threads take consecutive elements."""
        axes = [loop.axis for loop in self.loops]
        count = sizes.product(axis.extent for axis in axes)
        rounds = sizes.ceiling_divide(count, self._thread_count)
        thread = Symbol("copier", self._thread_count)
        turn = Symbol("turn", rounds)
        element = turn.size * self._thread_count + thread.size
        point = point_at(element, axes)
        copy = self.store([value_at(point)], point)
        is_needed = scalar.all_of(scalar.at_most(element + 1, count), context.inside_limits(point))
        is_short = isinstance(rounds, int) and rounds <= _MOST_UNROLLED_ROUNDS
        turns = For(turn, rounds, Mode.UNROLLED if is_short else Mode.SERIAL, guarded(is_needed, copy))
        return (For(thread, self._thread_count, Mode.THREAD, (turns,)),)
