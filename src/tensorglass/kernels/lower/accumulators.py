"""The buffers that a schedule adds: staged copies, and the totals of a fold."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorglass.ir import sizes
from tensorglass.ir.dtypes import DType
from tensorglass.ir.indexing import flatten
from tensorglass.ir.loops import Block, Buffer, For, Local, Mode, Store, load
from tensorglass.ir.nests import Axis, Fold
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Atom, Size, Symbol, substitute
from tensorglass.ir.types import TensorType
from tensorglass.kernels.lower.tails import Context
from tensorglass.kernels.schedule.schedules import Loop


class Tile:
    """Buffers that each have one element for every point of some loops."""

    def __init__(self, name: str, dtypes: Sequence[DType], loops: Sequence[Loop]) -> None:
        self.loops = loops
        shape = tuple(map(_room_for, loops))
        self.buffers = [Buffer(name, TensorType(dtype, shape)) for dtype in dtypes]
        self.index = flatten([loop.axis.symbol.size for loop in loops], shape)

    def declare(self) -> Block:
        return tuple(map(Local, self.buffers))

    def load(self, at: Mapping[Atom, Size] | None = None) -> list[Node]:
        return [load(buffer, substitute(self.index, at or {})) for buffer in self.buffers]

    def store(self, values: Sequence[Node], at: Mapping[Atom, Size] | None = None) -> Block:
        index = substitute(self.index, at or {})
        return *values, *(Store(buffer, index, x) for buffer, x in zip(self.buffers, values, strict=True))


def _room_for(loop: Loop) -> Size:
    extent = loop.axis.extent
    if loop.mode is Mode.VECTOR and isinstance(extent, int):
        return sizes.next_power_of_two(extent)  # whole vectors can stay in registers
    return sizes.maximum(extent, 1) if loop.is_reduced and loop.mode is Mode.PARALLEL else extent


def rolled(loops: Sequence[Loop]) -> list[Loop]:
    return [replace(loop, mode=Mode.SERIAL) if loop.mode is Mode.UNROLLED else loop for loop in loops]


class Totals(Tile):
    """One level of running totals.

    There is a total for each point of the free loops inside. Reduced loops whose iterations run at
    the same time get a partial total for each iteration, and those are combined at the end.
    """

    def __init__(self, fold: Fold, inside: Sequence[Loop], own: Sequence[Loop]) -> None:
        """`own` are those of the loops `inside` that no further level of totals surrounds."""
        self.fold = fold
        self.partial = [x for x in own if x.is_reduced and x.mode in (Mode.VECTOR, Mode.PARALLEL, Mode.THREAD)]
        loops = [loop for loop in inside if not loop.is_reduced or loop in self.partial]
        self.in_registers = all(loop.mode in (Mode.UNROLLED, Mode.VECTOR, Mode.THREAD) for loop in loops)
        super().__init__("totals", [total.dtype for total in fold.totals], loops)
        self.free = [loop for loop in loops if not loop.is_reduced]

    def _visit(self, loops: Sequence[Loop]) -> Sequence[Loop]:
        return loops if self.in_registers else rolled(loops)

    def start(self, context: Context, values: Sequence[Node]) -> Block:
        # Every partial total is read in the end, even one that no term reaches.
        whole = [_with_extent(x, _room_for(x)) if x.mode is Mode.PARALLEL and x.is_reduced else x for x in self.loops]
        at: dict[Atom, Size] = {a.axis.symbol: b.axis.symbol.size for a, b in zip(self.loops, whole, strict=True)}
        everywhere = context.without_limits_on(self.partial)
        return self.declare() + everywhere.around(self._visit(whole), self.store(values, at))

    def combine(self, a: Node, b: Node) -> Node:
        return self.fold.updated[0].with_operands([a, b])

    def finish(self, context: Context) -> Block:
        """Combine the partial totals into the first of them."""
        context = context.without_limits_on(self.partial)
        block: Block = ()
        for number, loop in enumerate(self.partial):
            others = self._visit([x for x in self.loops if x not in self.partial[: number + 1]])
            gather = self._halve if loop.mode is Mode.VECTOR else self._in_turn
            block += gather(context, loop, others, {x.axis.symbol: 0 for x in self.partial[:number]})
        return block

    def result(self) -> list[Node]:
        return self.load({loop.axis.symbol: 0 for loop in self.partial})

    def _add(self, target: Mapping[Atom, Size], source: Mapping[Atom, Size]) -> Block:
        return self.store([self.combine(*self.load(target), *self.load(source))], target)

    def _halve(self, context: Context, loop: Loop, others: Sequence[Loop], done: dict[Atom, Size]) -> Block:
        variable, count = loop.axis.symbol, loop.axis.extent
        assert isinstance(count, int)
        halvings = []
        while half := count // 2:
            lane, count = Symbol(variable.name, half), count - half
            body = self._add({**done, variable: lane.size}, {**done, variable: lane.size + count})
            halvings.append(For(lane, half, Mode.VECTOR, body))
        return context.around(others, tuple(halvings))

    def _in_turn(self, context: Context, loop: Loop, others: Sequence[Loop], done: dict[Atom, Size]) -> Block:
        later, variable = (
            replace(_with_extent(loop, loop.axis.extent - 1), mode=Mode.SERIAL),
            loop.axis.symbol,
        )
        loops = sorted([later, *others], key=lambda x: x.mode is not Mode.PARALLEL)
        target, source = {**done, variable: 0}, {**done, variable: later.axis.symbol.size + 1}
        return context.around(loops, self._add(target, source))


def _with_extent(loop: Loop, extent: Size) -> Loop:
    return Loop(Axis(Symbol(loop.axis.name, extent), loop.axis.role), loop.mode)
