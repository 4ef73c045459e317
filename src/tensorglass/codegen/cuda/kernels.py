"""A kernel as functions for the GPU: one for each of its parts. Each is what one thread does."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from tensorglass.codegen.llvm.emitter import Emitter
from tensorglass.codegen.llvm.memory import Lanes, Memory
from tensorglass.codegen.llvm.writer import Value, integer
from tensorglass.ir import sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.indexing import unflatten
from tensorglass.ir.loops import (
    WARP,
    Barrier,
    Block,
    Buffer,
    For,
    Kernel,
    Local,
    Mode,
    Prefetch,
    Shuffle,
    Space,
    Statement,
    Store,
    loaded_by,
    statements_in,
    stored_by,
)
from tensorglass.ir.sizes import Atom, Size, Symbol, substitute
from tensorglass.kernels.gpu.barriers import block_size, common_statements, part_of_each_thread, threads_of
from tensorglass.kernels.lower.parts import Part, lasting_buffers, parts_of
from tensorglass.kernels.memory.arena import aligned
from tensorglass.kernels.verify.bounds_checks import FAULT

ALIGNMENT = 16
"""Kernels count on it of every buffer, to load four numbers at once."""
_LARGEST_ON_STACK = 1 << 10
_MOST_PARAMETERS = 512
"""A launch has 4 KiB for them."""
_EVERY_LANE = "i32 -1"


class Span(NamedTuple):
    """Of the scratch memory."""

    start: Size
    length: Size


class Function(NamedTuple):
    name: str
    blocks: Size
    threads: int
    buffers: Sequence[int | Span | None]
    """Each is one of the kernel's own, by its position, or scratch memory, or `FAULT`. The symbols come after."""


class KernelCode:
    def __init__(self, name: str, kernel: Kernel, symbols: Sequence[Atom]) -> None:
        self.name, self.kernel, self.symbols = name, kernel, symbols
        self.scratch: Size = 0
        self.functions: list[str] = []
        self.declarations: set[str] = set()
        self._lasting = {buffer: self._span(_room_for(buffer)) for buffer in lasting_buffers(kernel.body)}
        self.entries = [self._write(f"{name.replace('.', '_')}_{n}", x) for n, x in enumerate(parts_of(kernel.body))]

    def _span(self, length: Size) -> Span:
        span, self.scratch = Span(self.scratch, length), self.scratch + length
        return span

    def _write(self, name: str, part: Part) -> Function:
        thread, sources = _Thread(name, part, self.symbols), list[int | Span | None]()
        for buffer in part.buffers:
            if buffer is FAULT or buffer in self.kernel.buffers:
                sources.append(None if buffer is FAULT else self.kernel.buffers.index(buffer))
                thread.take(buffer)
            elif buffer in self._lasting:
                sources.append(self._lasting[buffer])
                thread.take(buffer)
            elif (copies := thread.keep(buffer)) is not None:
                sources.append(self._span(copies * _room_for(buffer)))
        if (count := len(sources) + len(self.symbols)) > _MOST_PARAMETERS:
            cause = f"cannot run @{self.kernel.name} on a GPU: it takes {count} buffers, over {_MOST_PARAMETERS}"
            raise Error(cause, self.kernel.location)
        self.functions.append(thread.function())
        self.declarations |= thread.writer.declarations
        return Function(name, part.count, thread.count, sources)


def _room_for(buffer: Buffer) -> Size:
    return aligned(sizes.maximum(buffer.type.bytes, 0))


class _Thread(Emitter):
    """Outside the loops that are bound to threads, all threads compute alike, and only the first stores."""

    def __init__(self, name: str, part: Part, symbols: Sequence[Atom]) -> None:
        super().__init__(is_for_gpu=True)
        self._name, self._part, self._symbols = name, part, symbols
        self._stored, self._loaded = stored_by(part.body), loaded_by(part.body)
        self._parameters: list[str] = []
        self._own_lengths = part_of_each_thread(part.body)
        self._spaces = {x.buffer: x.space for x in statements_in(part.body) if isinstance(x, Local)}
        common = {x.buffer for x in common_statements(part.body) if isinstance(x, Local)}
        self._in_threads = self._spaces.keys() - common
        self._variables: dict[Atom, Size] = {}
        """Those of the loops over threads that the code is in."""
        self.count = block_size(part.body)
        if any(isinstance(x, Shuffle) for x in statements_in(part.body)):
            self.count = -(-self.count // WARP) * WARP  # every lane of a warp must take part
        for symbol in symbols:
            self.indices.symbols[symbol] = Value(f"%{self.writer.name(str(symbol))}", "i64")
        self._block, self._thread = (
            self._register("ctaid", "block", part.count),
            self._register("tid", "thread", self.count),
        )

    def _register(self, name: str, hint: str, extent: Size) -> Size:
        symbol, limit = Symbol(hint, extent), int(min(max(1, sizes.interval(extent)[1]), 2**31 - 1))
        value = self.writer.pure("i32", 0, f"call range(i32 0, {limit}) i32 @llvm.nvvm.read.ptx.sreg.{name}.x()")
        self.indices.symbols[symbol] = self.writer.cast("zext", value, "i64")
        return symbol.size

    def _bind(self, loops: Sequence[For], number: Size) -> None:
        for loop, index in zip(loops, unflatten(number, [loop.extent for loop in loops]), strict=True):
            self.indices.symbols[loop.variable] = self.indices.offset(index)

    # Memory

    def take(self, buffer: Buffer, copy: Size = 0) -> None:
        """As a parameter. With `noalias`, LLVM would move what threads tell each other across barriers."""
        pointer, is_stored = Value(f"%{self.writer.name(buffer.name)}", "ptr"), buffer in self._stored
        promises = "noalias readonly " if not is_stored else "noalias " * (buffer not in self._loaded)
        self._parameters.append(f"ptr {promises}align {ALIGNMENT} {pointer.text}")
        self._place(buffer, self.writer.offset(pointer, "i8", self.indices.value(copy * _room_for(buffer))))

    def keep(self, buffer: Buffer) -> Size | None:
        """For one that the kernel declares. If it must be in scratch memory, how many copies of it are there."""
        space, length = self._spaces.get(buffer, Space.LOCAL), buffer.type.bytes
        is_own = self.count == 1 or buffer in self._in_threads
        if space is Space.SHARED:
            name = f"@{self._name}_shared_{len(self.memory)}"
            definition = f"{name} = internal addrspace(3) global [{length} x i8] undef, align {ALIGNMENT}"
            self.writer.declarations.add(definition)
            self._place(buffer, Value(f"addrspacecast (ptr addrspace(3) {name} to ptr)", "ptr"))
        elif space is Space.PRIVATE:
            self.allocate(buffer, self._own_lengths[buffer] or 0)
        elif not (is_own and isinstance(length, int) and length <= _LARGEST_ON_STACK):
            self.take(buffer, self._block * self.count + self._thread if is_own else self._block)
            return self._part.count * (self.count if is_own else 1)
        elif buffer not in self._spaces:
            self.allocate(buffer, buffer.type.size)
        return None

    def _place(self, buffer: Buffer, pointer: Value) -> None:
        self.memory[buffer] = Memory(self.indices, buffer, pointer, changes=buffer in self._stored, is_aligned=True)

    def position(self, buffer: Buffer, index: Size) -> Size:
        return substitute(index, self._variables) if self._spaces.get(buffer) is Space.PRIVATE else index

    # Statements

    def function(self) -> str:
        self._bind(self._part.loops, self._block)
        self.block(self._part.body, Lanes())
        parameters = ", ".join([*self._parameters, *(str(self.indices.symbols[x]) for x in self._symbols)])
        bounds = f'convergent "nvvm.maxntid"="{self.count}" '
        return self.writer.function(f"ptx_kernel void @{self._name}({parameters})", bounds)

    def statement(self, statement: Statement, lanes: Lanes) -> None:
        match statement:
            case For(mode=Mode.THREAD):
                self._in_threads_of(*threads_of(statement))
            case Store(buffer, _, value) if buffer is FAULT:  # several threads may have one, and any will do
                self.writer.do(f"store volatile {self.values[value]}, {self.memory[buffer].pointer}")
            case Store() if not self._variables and self.count > 1:
                with self._among_first(1):
                    super().statement(statement, lanes)
            case Barrier():
                self.writer.do("call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)")
            case Shuffle(target, source, distance):
                for position in range(self._own_lengths[source] or 0):
                    own = self.memory[source].load(position, lanes, None)
                    self.memory[target].store(position, self._shuffled(own, distance), lanes)
            case Prefetch():
                pass  # other warps run while one waits
            case _:
                super().statement(statement, lanes)

    def _among_first(self, count: int) -> AbstractContextManager[None]:
        is_among = self.writer.binary("icmp ult", self.indices.offset(self._thread), count)
        return self.writer.when(is_among) if count < self.count else nullcontext()

    def _in_threads_of(self, loops: Sequence[For], body: Block) -> None:
        with self._among_first(sizes.estimate(sizes.product(loop.extent for loop in loops))):
            self._bind(loops, self._thread)
            self._variables = {loop.variable: 0 for loop in loops}
            self.block(body, Lanes())
            self._variables = {}

    def _shuffled(self, value: Value, distance: int) -> Value:
        """It moves 32 bits at a time."""
        writer, bits = self.writer, {"float": 32, "double": 64}.get(value.element) or int(value.element[1:])
        whole, wide = writer.cast("bitcast", value, f"i{bits}"), f"i{max(bits, 32)}"
        whole, result = writer.cast("zext", whole, wide), integer(0, wide)
        for shift in range(0, bits, 32):
            piece = writer.cast("trunc", writer.binary("lshr", whole, shift), "i32")
            arguments = f"{_EVERY_LANE}, {piece}, i32 {distance}, i32 {WARP - 1}"
            piece = writer.fresh("i32", 0, f"call i32 @llvm.nvvm.shfl.sync.bfly.i32({arguments})")
            result = writer.binary("or", result, writer.binary("shl", writer.cast("zext", piece, wide), shift))
        return writer.cast("bitcast", writer.cast("trunc", result, f"i{bits}"), value.element)
