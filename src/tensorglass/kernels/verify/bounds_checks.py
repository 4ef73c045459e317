"""Making a hand-written kernel safe to run natively.

Its outputs and local buffers start as zeros, and each access that cannot be proved in bounds is
tested when it happens. One that fails touches nothing, and leaves its number in `FAULT`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tensorglass.ir import dtypes
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.ir.loops import (
    Block,
    Buffer,
    For,
    If,
    Kernel,
    Local,
    Mode,
    Prefetch,
    Statement,
    Store,
    Substitution,
    index_value,
    load,
    mask_of,
)
from tensorglass.ir.nodes import Node, post_order
from tensorglass.ir.sizes import Size, Symbol
from tensorglass.ir.types import TensorType
from tensorglass.kernels.verify.modes import settle_modes
from tensorglass.kernels.verify.proofs import Facts
from tensorglass.primitives.scalar import Scalar, constant

FAULT = Buffer("fault", TensorType(dtypes.s64))


@dataclass(frozen=True)
class Guarded:
    kernel: Kernel
    faults: list[Error]
    """What each number that it may leave in `FAULT` means, from `first_fault` on."""
    notes: list[str]


def guard(kernel: Kernel, first_fault: int = 1) -> Guarded:
    body, notes = settle_modes(kernel)
    guard = _Guard(kernel, first_fault)
    cleared = (statement for buffer in kernel.outputs if buffer not in kernel.inputs for statement in _clear(buffer))
    guarded = replace(kernel, body=(*cleared, *guard.block(body, Facts())))
    return Guarded(guarded, guard.faults, notes + guard.notes)


def _clear(buffer: Buffer) -> Block:
    position, zero = Symbol("zeroed", buffer.type.size), constant(0, buffer.type.dtype).node
    return (For(position, buffer.type.size, Mode.SERIAL, (zero, Store(buffer, position.size, zero))),)


class _Guard:
    def __init__(self, kernel: Kernel, first_fault: int) -> None:
        self.kernel, self.first_fault = kernel, first_fault
        self.faults: list[Error] = []
        self.notes: list[str] = []
        self.new = Substitution({})

    def block(self, block: Block, facts: Facts) -> Block:
        return tuple(new for statement in block for new in self._statement(statement, facts))

    def _statement(self, statement: Statement, facts: Facts) -> Iterator[Statement]:
        match statement:
            case Node():
                yield from self._node(statement, facts)
            case Store(buffer, index, value):
                store = Store(buffer, self.new.index(index), self.new.node(value))
                if facts.within(index, buffer.type.size):
                    yield store
                else:
                    test, may = self._test("stores to", buffer, store.index, None, statement.location)
                    yield from (*test, If(may, (store,)))
            case Prefetch():
                yield statement
            case Local(buffer):
                yield from (statement, *_clear(buffer))
            case For(_, extent, _, body):
                yield replace(statement, extent=self.new.index(extent), body=self.block(body, facts.inside(statement)))
            case If(condition, body):
                yield If(self.new.node(condition), self.block(body, facts.inside(statement)))

    def _node(self, node: Node, facts: Facts) -> Iterator[Statement]:
        new = self.new.rewritten(node)
        if node.op == "load":
            buffer, index = node.attributes["buffer"], new.attributes["index"]
            if not facts.given(mask_of(node)).within(node.attributes["index"], buffer.type.size):
                test, may = self._test("loads from", buffer, index, mask_of(new), node.location)
                yield from test
                new = load(buffer, index, may)
        self.new.define(node, new)
        yield new

    def _test(
        self, verb: str, buffer: Buffer, index: Size, mask: Node | None, location: Location | None
    ) -> tuple[Block, Node]:
        """Statements that record a fault, and the condition under which the access may go ahead."""
        position, size = (Scalar(index_value(x, dtypes.s64)) for x in (index, buffer.type.size))
        inside = (position >= 0) & (position < size)
        may, fails = (inside & Scalar(mask), ~inside & Scalar(mask)) if mask else (inside, ~inside)
        number = constant(self.first_fault + len(self.faults), dtypes.s64).node
        location = location or self.kernel.location
        self.faults.append(Error(f"@{self.kernel.name} {verb} %{buffer.name} out of bounds", location))
        self.notes.append(f"where it {verb} %{buffer.name}, at {location}, the bounds are tested")
        nodes = post_order([may.node, fails.node, number], {*filter(None, [mask]), *position.node.operands})
        return (*nodes, If(fails.node, (Store(FAULT, 0, number),))), may.node
