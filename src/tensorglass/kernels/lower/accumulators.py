"""The accumulators of a reduction: initialising them, and combining partial results at the end."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorglass.ir.loops import Block, For, Mode
from tensorglass.ir.nests import Axis, Fold
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Atom, Size, Symbol
from tensorglass.kernels.lower.tails import LoopContext
from tensorglass.kernels.lower.tiles import Tile, padded_extent, rolled
from tensorglass.kernels.schedule.schedules import Loop

_CONCURRENT = Mode.VECTOR, Mode.PARALLEL, Mode.THREAD
_HELD_IN_REGISTERS = Mode.UNROLLED, Mode.VECTOR, Mode.THREAD


class Accumulators(Tile):
    """One level of a reduction's accumulators. Each `accumulate` step adds a level further in.

    There is an accumulator for each point of the free loops inside. A reduced loop whose iterations
    run at the same time gets a partial accumulator for each iteration, and `finish` combines those.
    """

    def __init__(self, fold: Fold, inside: Sequence[Loop], own: Sequence[Loop]) -> None:
        """`inside` are all the loops within this level, and `own` those outside the next level."""
        self.fold = fold
        self.partial = [loop for loop in own if loop.is_reduced and loop.mode in _CONCURRENT]
        self.free = [loop for loop in inside if not loop.is_reduced]
        loops = [loop for loop in inside if not loop.is_reduced or loop in self.partial]
        self.in_registers = all(loop.mode in _HELD_IN_REGISTERS for loop in loops)
        super().__init__("totals", [placeholder.dtype for placeholder in fold.totals], loops)

    def start(self, context: LoopContext, values: Sequence[Node]) -> Block:
        """Declare the accumulators, and set them all to `values`."""
        # Every partial accumulator is read in the end, even one that no term reaches.
        loops = []
        at: dict[Atom, Size] = {}
        for loop in self.loops:
            whole = loop
            if loop.mode is Mode.PARALLEL and loop.is_reduced:
                whole = _with_extent(loop, padded_extent(loop))
            loops.append(whole)
            at[loop.axis.symbol] = whole.axis.symbol.size
        everywhere = context.without_limits_on(self.partial)
        return self.declare() + everywhere.around(self._traversal(loops), self.store(values, at))

    def combine(self, a: Node, b: Node) -> Node:
        """Apply the reduction's operator."""
        return self.fold.updated[0].with_operands([a, b])

    def finish(self, context: LoopContext) -> Block:
        """Combine the partial accumulators into the first of them, along one reduced loop at a time."""
        context = context.without_limits_on(self.partial)
        block: Block = ()
        for number, loop in enumerate(self.partial):
            combined = self.partial[:number]
            done: dict[Atom, Size] = {earlier.axis.symbol: 0 for earlier in combined}
            others = self._traversal([other for other in self.loops if other not in (*combined, loop)])
            if loop.mode is Mode.VECTOR:
                block += self._tree_reduction(context, loop, others, done)
            else:
                block += self._serial_reduction(context, loop, others, done)
        return block

    def result(self) -> list[Node]:
        """The reduced values at the current point of the free loops, after `finish`."""
        return self.load({loop.axis.symbol: 0 for loop in self.partial})

    def _traversal(self, loops: Sequence[Loop]) -> Sequence[Loop]:
        """Loops over the accumulators. Only registers need the constant indices that unrolling gives."""
        return loops if self.in_registers else rolled(loops)

    def _combine_into(self, target: Mapping[Atom, Size], source: Mapping[Atom, Size]) -> Block:
        return self.store([self.combine(*self.load(target), *self.load(source))], target)

    def _tree_reduction(
        self, context: LoopContext, loop: Loop, others: Sequence[Loop], done: dict[Atom, Size]
    ) -> Block:
        """Fold the upper half of the lanes onto the lower half, until one lane is left."""
        variable = loop.axis.symbol
        count = loop.axis.extent
        assert isinstance(count, int)
        halvings = []
        while count > 1:
            half = count // 2
            count -= half
            lane = Symbol(variable.name, half)
            body = self._combine_into({**done, variable: lane.size}, {**done, variable: lane.size + count})
            halvings.append(For(lane, half, Mode.VECTOR, body))
        return context.around(others, tuple(halvings))

    def _serial_reduction(
        self, context: LoopContext, loop: Loop, others: Sequence[Loop], done: dict[Atom, Size]
    ) -> Block:
        """Fold each later accumulator into the first, in order."""
        variable = loop.axis.symbol
        later = replace(_with_extent(loop, loop.axis.extent - 1), mode=Mode.SERIAL)
        parallel_first = sorted([later, *others], key=lambda other: other.mode is not Mode.PARALLEL)
        target = {**done, variable: 0}
        source = {**done, variable: later.axis.symbol.size + 1}
        return context.around(parallel_first, self._combine_into(target, source))


def _with_extent(loop: Loop, extent: Size) -> Loop:
    return Loop(Axis(Symbol(loop.axis.name, extent), loop.axis.role), loop.mode)
