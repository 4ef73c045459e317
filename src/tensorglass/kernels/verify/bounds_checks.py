"""Inserting bounds checks, which make a hand-written kernel safe to run natively.

Its outputs and local buffers start as zeros, and each access that cannot be proved in bounds is
checked when it happens. One that fails touches nothing, and leaves its number in `FAULT`.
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
from tensorglass.kernels.verify.modes import serialise_unsafe_loops
from tensorglass.kernels.verify.proofs import Facts
from tensorglass.primitives.scalar import Scalar, constant

FAULT = Buffer("fault", TensorType(dtypes.s64))
"""Where a failed bounds check leaves its number."""


@dataclass(frozen=True)
class CheckedKernel:
    """A kernel with its bounds checks."""

    kernel: Kernel
    faults: list[Error]
    """The error for each number that it may leave in `FAULT`, from `first_fault` on."""
    notes: list[str]
    """A line for the user about each check, and about each loop that was made serial."""


def guard(kernel: Kernel, first_fault: int = 1) -> CheckedKernel:
    """Make a kernel free of races, of reads of uninitialised memory and of accesses out of bounds."""
    body, notes = serialise_unsafe_loops(kernel)
    zeroing: Block = ()
    for buffer in kernel.outputs:
        if buffer not in kernel.inputs:
            zeroing += _zero_fill(buffer)
    checker = _BoundsChecker(kernel, first_fault)
    checked = replace(kernel, body=zeroing + checker.block(body, Facts()))
    return CheckedKernel(checked, checker.faults, notes + checker.notes)


def _zero_fill(buffer: Buffer) -> Block:
    position = Symbol("zeroed", buffer.type.size)
    zero = constant(0, buffer.type.dtype).node
    store = Store(buffer, position.size, zero)
    return (For(position, buffer.type.size, Mode.SERIAL, (zero, store)),)


class _BoundsChecker:
    """Rebuilds a kernel's body. An unproved load gets a mask, and an unproved store gets an `if`."""

    def __init__(self, kernel: Kernel, first_fault: int) -> None:
        self.kernel = kernel
        self.first_fault = first_fault
        self.faults: list[Error] = []
        self.notes: list[str] = []
        self.substitution = Substitution({})
        """From old nodes to new. Proofs are about the old ones, which the facts refer to."""

    def block(self, block: Block, facts: Facts) -> Block:
        return tuple(new for statement in block for new in self._statement(statement, facts))

    def _statement(self, statement: Statement, facts: Facts) -> Iterator[Statement]:
        match statement:
            case Node():
                yield from self._node(statement, facts)
            case Store(buffer, index, value):
                store = Store(buffer, self.substitution.index(index), self.substitution.node(value))
                if facts.within(index, buffer.type.size):
                    yield store
                else:
                    check, may_access = self._check("stores to", buffer, store.index, None, statement.location)
                    yield from (*check, If(may_access, (store,)))
            case Prefetch():
                yield statement
            case Local(buffer):
                yield from (statement, *_zero_fill(buffer))
            case For(_, extent, _, body):
                extent = self.substitution.index(extent)
                yield replace(statement, extent=extent, body=self.block(body, facts.inside(statement)))
            case If(condition, body):
                condition = self.substitution.node(condition)
                yield If(condition, self.block(body, facts.inside(statement)))

    def _node(self, node: Node, facts: Facts) -> Iterator[Statement]:
        new = self.substitution.rewritten(node)
        if node.op == "load":
            buffer = node.attributes["buffer"]
            index = new.attributes["index"]
            if not facts.given(mask_of(node)).within(node.attributes["index"], buffer.type.size):
                check, may_access = self._check("loads from", buffer, index, mask_of(new), node.location)
                yield from check
                new = load(buffer, index, may_access)
        self.substitution.define(node, new)
        yield new

    def _check(
        self, verb: str, buffer: Buffer, index: Size, mask: Node | None, location: Location | None
    ) -> tuple[Block, Node]:
        """Statements that record a fault, and the condition under which the access may go ahead."""
        position = Scalar(index_value(index, dtypes.s64))
        size = Scalar(index_value(buffer.type.size, dtypes.s64))
        may_access = (position >= 0) & (position < size)
        fails = ~may_access
        already_computed = set(position.node.operands)
        if mask:
            may_access = may_access & Scalar(mask)
            fails = fails & Scalar(mask)
            already_computed.add(mask)

        number = constant(self.first_fault + len(self.faults), dtypes.s64).node
        location = location or self.kernel.location
        self.faults.append(Error(f"@{self.kernel.name} {verb} %{buffer.name} out of bounds", location))
        self.notes.append(f"where it {verb} %{buffer.name}, at {location}, the bounds are tested")

        nodes = post_order([may_access.node, fails.node, number], already_computed)
        record_fault = If(fails.node, (Store(FAULT, 0, number),))
        return (*nodes, record_fault), may_access.node
