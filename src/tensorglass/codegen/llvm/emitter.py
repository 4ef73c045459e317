"""A block of a loop kernel as one LLVM function.

A vector loop is written once, on vectors. What does not depend on its variable stays scalar.
"""

from collections.abc import Sequence
from contextlib import nullcontext

from tensorglass.codegen.llvm.indices import Indices
from tensorglass.codegen.llvm.memory import Lanes, Memory, narrowed, stored_type
from tensorglass.codegen.llvm.operations import emit_operation
from tensorglass.codegen.llvm.writer import Value, Writer, element_type, vector
from tensorglass.ir import sizes
from tensorglass.ir.loops import (
    MOST_LANES,
    Block,
    Buffer,
    For,
    If,
    Local,
    Mode,
    Prefetch,
    Statement,
    Store,
    mask_of,
    stored_by,
)
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Atom, Size


def emit_block(name: str, block: Block, buffers: Sequence[Buffer], symbols: Sequence[Atom]) -> tuple[str, set[str]]:
    """A function of these buffers and symbols, and what it needs declared. Other buffers go on the stack."""
    emitter = Emitter()
    writer, written = emitter.writer, stored_by(block)
    parameters = []
    for buffer in buffers:
        pointer = Value(f"%{writer.name(buffer.name)}", "ptr")
        emitter.memory[buffer] = Memory(emitter.indices, buffer, pointer, changes=buffer in written)
        parameters.append(f"ptr noalias {pointer.text}")
    for symbol in symbols:
        emitter.indices.symbols[symbol] = Value(f"%{writer.name(str(symbol))}", "i64")
        parameters.append(str(emitter.indices.symbols[symbol]))
    emitter.block(block, Lanes())
    signature = f"internal void @{name}({', '.join(parameters)})"
    return writer.function(signature, "alwaysinline "), writer.declarations


class Emitter:
    def __init__(self, is_for_gpu: bool = False) -> None:
        self.writer = Writer(is_for_gpu)
        self.values: dict[Node, Value] = {}
        self.indices = Indices(self.writer, self.values)
        self.memory: dict[Buffer, Memory] = {}

    def block(self, block: Block, lanes: Lanes) -> None:
        declared = [x.buffer for x in block if isinstance(x, Local) and x.buffer not in self.memory]
        declared = [x for x in declared if isinstance(x.type.size, int)]  # the caller gives any other that is used
        for buffer in dict.fromkeys(declared):
            self.allocate(buffer, buffer.type.size)
        for statement in block:
            self.statement(statement, lanes)
        for buffer in set(declared):  # each version of a tile gets its own, so that each can be in registers
            del self.memory[buffer]

    def statement(self, statement: Statement, lanes: Lanes) -> None:
        match statement:
            case Node():
                self.values[statement] = self._node(statement, lanes)
            case Store(buffer, index, value):
                self.memory[buffer].store(self.position(buffer, index), self.values[value], lanes)
            case Prefetch(buffer, index) if not lanes.width:
                self.memory[buffer].prefetch(index)
            case If(condition, body) if self.values[condition].lanes:
                self._in_lanes(body, narrowed(self.writer, lanes, self.values[condition]))
            case If(condition, body):
                with self.writer.when(self.values[condition]):
                    self.block(body, lanes)
            case For(mode=mode):
                assert not lanes.width, "a vector loop is innermost"
                {Mode.VECTOR: self._vector, Mode.UNROLLED: self._unrolled}.get(mode, self._serial)(statement)

    def position(self, buffer: Buffer, index: Size) -> Size:
        """Where an element is in the memory that this thread has for a buffer."""
        return index

    def _in_lanes(self, block: Block, lanes: Lanes) -> None:
        """With no lane in use, not even what is the same in all of them may be loaded."""
        with self.writer.when(self.writer.pure("i1", 0, f"call i1 @llvm.vector.reduce.or({lanes.mask})")):
            self.block(block, lanes)

    def allocate(self, buffer: Buffer, length: Size) -> None:
        assert isinstance(length, int)
        pointer = self.writer.allocate(buffer.name, stored_type(buffer), length + MOST_LANES)
        self.memory[buffer] = Memory(self.indices, buffer, pointer, changes=True, on_stack=True, is_aligned=True)

    def _node(self, node: Node, lanes: Lanes) -> Value:
        if node.op == "index":
            return self.indices.value(node.attributes["index"], element_type(node.dtype))
        if node.op == "load":
            mask, buffer = mask_of(node), node.attributes["buffer"]
            condition = self.values[mask] if mask else None
            return self.memory[buffer].load(self.position(buffer, node.attributes["index"]), lanes, condition)
        return emit_operation(self.writer, node, [self.values[operand] for operand in node.operands])

    def _serial(self, loop: For) -> None:
        with self.writer.loop(loop.variable.name, self.indices.value(loop.extent)) as variable:
            self.indices.symbols[loop.variable] = variable
            self.block(loop.body, Lanes())
        del self.indices.symbols[loop.variable]

    def _most_iterations(self, loop: For) -> int:
        return max(0, int(sizes.interval(self.indices.settled(loop.extent))[1]))

    def _unrolled(self, loop: For) -> None:
        extent = self.indices.extents[loop.variable] = self.indices.settled(loop.extent)
        for iteration in range(self._most_iterations(loop)):
            is_certain = sizes.at_most(iteration + 1, extent)
            with nullcontext() if is_certain else self.writer.when(self._exceeds(extent, iteration)):
                self.indices.fixed[loop.variable] = iteration
                self.block(loop.body, Lanes())
        self.indices.fixed.pop(loop.variable, None)

    def _exceeds(self, extent: sizes.Size, number: int) -> Value:
        return self.writer.binary("icmp sgt", self.indices.value(extent), number)

    def _vector(self, loop: For) -> None:
        writer, extent, count = self.writer, self.indices.settled(loop.extent), self._most_iterations(loop)
        if count <= 1:
            return self._unrolled(loop)
        width = sizes.next_power_of_two(count)
        lane = self.indices.symbols[loop.variable] = vector(range(width))
        mask = None if extent == count else writer.binary("icmp slt", lane, self.indices.value(extent, "i32"))
        with nullcontext() if sizes.at_most(1, extent) else writer.when(self._exceeds(extent, 0)):
            self.block(loop.body, Lanes(loop.variable, width, count, mask))
        del self.indices.symbols[loop.variable]
        return None
