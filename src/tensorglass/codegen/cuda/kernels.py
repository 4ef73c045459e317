"""A kernel as LLVM functions for a GPU: one entry point for each of its parts, which every thread runs."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeAlias

from tensorglass.codegen.llvm.capabilities import Capabilities
from tensorglass.codegen.llvm.emitter import Emitter
from tensorglass.codegen.llvm.lanes import Lanes
from tensorglass.codegen.llvm.memory import Memory
from tensorglass.codegen.llvm.writer import LLVMValue, bit_width, integer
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
from tensorglass.kernels.gpu.barriers import block_level_statements, block_size, private_lengths, threads_of
from tensorglass.kernels.lower.parts import KernelPart, lasting_buffers, parts_of
from tensorglass.kernels.memory.arena import aligned
from tensorglass.kernels.verify.bounds_checks import FAULT

GPU_CAPABILITIES = Capabilities(has_libm=False, has_masked_memory_ops=False, has_fast_64_bit_indices=False)
ALIGNMENT = 16
"""The alignment in bytes that kernels assume of every buffer, so as to load four numbers at once."""
_LARGEST_ON_STACK = 1 << 10
"""In bytes."""
_MOST_PARAMETERS = 512
"""A launch has 4 KiB for its parameters."""
_EVERY_LANE = "i32 -1"


class ScratchRange(NamedTuple):
    """A range of bytes in a kernel's scratch memory."""

    start: Size
    length: Size


BufferSource: TypeAlias = int | ScratchRange | None
"""Where a pointer argument comes from: a buffer of the kernel by position, scratch memory, or None for `FAULT`."""


class EntryPoint(NamedTuple):
    """One function of the PTX module, and how to launch it. It takes its buffers and then the symbolic sizes."""

    name: str
    blocks: Size
    threads: int
    buffers: Sequence[BufferSource]


class DeviceKernelCode:
    """The entry points of one kernel for a GPU, and the scratch memory that they need."""

    def __init__(self, name: str, kernel: Kernel, symbols: Sequence[Atom]) -> None:
        self.name = name
        self.kernel = kernel
        self.symbols = symbols
        self.scratch: Size = 0
        """In bytes."""
        self.functions: list[str] = []
        self.declarations: set[str] = set()
        self._lasting = {buffer: self._reserve(_padded_bytes(buffer)) for buffer in lasting_buffers(kernel.body)}
        prefix = name.replace(".", "_")  # PTX allows no dots in names
        parts = [part.with_condition_inside() for part in parts_of(kernel.body)]
        self.entry_points = [self._write_part(f"{prefix}_{number}", part) for number, part in enumerate(parts)]

    def _reserve(self, length: Size) -> ScratchRange:
        reserved = ScratchRange(self.scratch, length)
        self.scratch += length
        return reserved

    def _write_part(self, name: str, part: KernelPart) -> EntryPoint:
        emitter = _ThreadEmitter(name, part, self.symbols)
        sources: list[BufferSource] = []
        for buffer in part.buffers:
            if buffer is FAULT:
                sources.append(None)
                emitter.add_parameter(buffer)
            elif buffer in self.kernel.buffers:
                sources.append(self.kernel.buffers.index(buffer))
                emitter.add_parameter(buffer)
            elif buffer in self._lasting:
                sources.append(self._lasting[buffer])
                emitter.add_parameter(buffer)
            elif (copies := emitter.add_local(buffer)) is not None:
                sources.append(self._reserve(copies * _padded_bytes(buffer)))
        count = len(sources) + len(self.symbols)
        if count > _MOST_PARAMETERS:
            cause = f"cannot run @{self.kernel.name} on a GPU: it takes {count} buffers, over {_MOST_PARAMETERS}"
            raise Error(cause, self.kernel.location)
        self.functions.append(emitter.emit())
        self.declarations |= emitter.writer.declarations
        return EntryPoint(name, part.count, emitter.block_size, sources)


def _padded_bytes(buffer: Buffer) -> Size:
    return aligned(sizes.maximum(buffer.type.bytes, 0))


def _declarations(statements: Iterable[Statement]) -> dict[Buffer, Space]:
    return {statement.buffer: statement.space for statement in statements if isinstance(statement, Local)}


class _ThreadEmitter(Emitter):
    """Emits what one thread does in one part of a kernel.

    Outside the loops that are bound to threads, all threads of a block compute alike, and only the first stores.
    """

    def __init__(self, name: str, part: KernelPart, symbols: Sequence[Atom]) -> None:
        super().__init__(GPU_CAPABILITIES)
        self._name = name
        self._part = part
        self._symbols = symbols
        self._stored = stored_by(part.body)
        self._loaded = loaded_by(part.body)
        self._parameters: list[str] = []
        self._private_lengths = private_lengths(part.body)
        self._spaces = _declarations(statements_in(part.body))
        self._declared_per_thread = self._spaces.keys() - _declarations(block_level_statements(part.body))
        self._thread_variables: dict[Atom, Size] = {}
        """The variables of the enclosing loops over threads, each mapped to 0."""
        self.block_size = block_size(part.body)
        if any(isinstance(statement, Shuffle) for statement in statements_in(part.body)):
            self.block_size += -self.block_size % WARP  # every lane of a warp must take part
        for symbol in symbols:
            self.indices.symbols[symbol] = LLVMValue(f"%{self.writer.name(str(symbol))}", "i64")
        self._block_index = self._special_register("ctaid", "block", part.count)
        self._thread_index = self._special_register("tid", "thread", self.block_size)

    def _special_register(self, register: str, hint: str, extent: Size) -> Size:
        """Read the index of the block or of the thread, as a symbol whose range LLVM knows."""
        symbol = Symbol(hint, extent)
        _, highest = sizes.interval(extent)
        limit = int(min(max(1, highest), 2**31 - 1))
        value = self.writer.pure("i32", 0, f"call range(i32 0, {limit}) i32 @llvm.nvvm.read.ptx.sreg.{register}.x()")
        self.indices.symbols[symbol] = self.writer.cast("zext", value, "i64")
        return symbol.size

    def _bind(self, loops: Sequence[For], flat_index: Size) -> None:
        """Give the variables of a nest of loops the values that they have in one iteration."""
        extents = [loop.extent for loop in loops]
        for loop, index in zip(loops, unflatten(flat_index, extents), strict=True):
            self.indices.symbols[loop.variable] = self.indices.offset(index)

    # Memory

    def add_parameter(self, buffer: Buffer, copy: Size = 0) -> None:
        """Take a buffer as a parameter. If the memory holds several copies of it, use the one numbered `copy`."""
        if buffer not in self._stored:
            attributes = "noalias readonly "
        elif buffer not in self._loaded:
            attributes = "noalias "
        else:
            attributes = ""  # with `noalias`, LLVM would move what threads tell each other across barriers
        pointer = LLVMValue(f"%{self.writer.name(buffer.name)}", "ptr")
        self._parameters.append(f"ptr {attributes}align {ALIGNMENT} {pointer.text}")
        start = self.indices.value(copy * _padded_bytes(buffer))
        self._place(buffer, self.writer.offset(pointer, "i8", start))

    def add_local(self, buffer: Buffer) -> Size | None:
        """Place a buffer that the part declares. Returns how many copies it needs in scratch memory, if any."""
        space = self._spaces.get(buffer, Space.LOCAL)
        length = buffer.type.bytes
        if space is Space.SHARED:
            name = f"@{self._name}_shared_{len(self.memory)}"
            definition = f"{name} = internal addrspace(3) global [{length} x i8] undef, align {ALIGNMENT}"
            self.writer.declarations.add(definition)
            self._place(buffer, LLVMValue(f"addrspacecast (ptr addrspace(3) {name} to ptr)", "ptr"))
            return None
        if space is Space.PRIVATE:
            self.allocate(buffer, self._private_lengths[buffer] or 0)
            return None
        is_per_thread = self.block_size == 1 or buffer in self._declared_per_thread
        if not is_per_thread:
            self.add_parameter(buffer, self._block_index)
            return self._part.count
        if not (isinstance(length, int) and length <= _LARGEST_ON_STACK):
            self.add_parameter(buffer, self._block_index * self.block_size + self._thread_index)
            return self._part.count * self.block_size
        if buffer not in self._spaces:  # otherwise `block` allocates it where it is declared
            self.allocate(buffer, buffer.type.size)
        return None

    def _place(self, buffer: Buffer, pointer: LLVMValue) -> None:
        is_written = buffer in self._stored
        self.memory[buffer] = Memory(self.indices, buffer, pointer, is_written=is_written, is_aligned=True)

    def position(self, buffer: Buffer, index: Size) -> Size:
        """Where an element is in this thread's memory. A thread holds only its own part of a private buffer."""
        if self._spaces.get(buffer) is Space.PRIVATE:
            return substitute(index, self._thread_variables)
        return index

    # Statements

    def emit(self) -> str:
        """The definition of the entry point, once all its buffers have been added."""
        self._bind(self._part.loops, self._block_index)
        self.block(self._part.body, Lanes())
        symbols = [str(self.indices.symbols[symbol]) for symbol in self._symbols]
        parameters = ", ".join(self._parameters + symbols)
        attributes = f'convergent "nvvm.maxntid"="{self.block_size}" '
        return self.writer.function(f"ptx_kernel void @{self._name}({parameters})", attributes)

    def statement(self, statement: Statement, lanes: Lanes) -> None:
        match statement:
            case For(mode=Mode.THREAD):
                self._thread_loops(*threads_of(statement))
            case Store(buffer, _, value) if buffer is FAULT:  # several threads may fault, and any will do
                self.writer.do(f"store volatile {self.values[value]}, {self.memory[buffer].pointer}")
            case Store() if not self._thread_variables and self.block_size > 1:
                with self._in_first_threads(1):
                    super().statement(statement, lanes)
            case Barrier():
                self.writer.do("call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)")
            case Shuffle(target, source, distance):
                for position in range(self._private_lengths[source] or 0):
                    own = self.memory[source].load(position, lanes, None)
                    self.memory[target].store(position, self._butterfly_shuffle(own, distance), lanes)
            case Prefetch():
                pass  # other warps run while one waits
            case _:
                super().statement(statement, lanes)

    def _in_first_threads(self, count: int) -> AbstractContextManager[None]:
        is_among_them = self.writer.binary("icmp ult", self.indices.offset(self._thread_index), count)
        return self.writer.when(is_among_them) if count < self.block_size else nullcontext()

    def _thread_loops(self, loops: Sequence[For], body: Block) -> None:
        iterations = sizes.estimate(sizes.product(loop.extent for loop in loops))
        with self._in_first_threads(iterations):
            self._bind(loops, self._thread_index)
            self._thread_variables = {loop.variable: 0 for loop in loops}
            self.block(body, Lanes())
            self._thread_variables = {}

    def _butterfly_shuffle(self, value: LLVMValue, distance: int) -> LLVMValue:
        """The value of the thread whose lane in the warp is this one's xor `distance`, moved 32 bits at a time."""
        writer = self.writer
        bits = bit_width(value.element)
        wide = f"i{max(bits, 32)}"
        whole = writer.cast("zext", writer.cast("bitcast", value, f"i{bits}"), wide)
        result = integer(0, wide)
        for shift in range(0, bits, 32):
            sent = writer.cast("trunc", writer.binary("lshr", whole, shift), "i32")
            arguments = f"{_EVERY_LANE}, {sent}, i32 {distance}, i32 {WARP - 1}"
            received = writer.fresh("i32", 0, f"call i32 @llvm.nvvm.shfl.sync.bfly.i32({arguments})")
            shifted = writer.binary("shl", writer.cast("zext", received, wide), shift)
            result = writer.binary("or", result, shifted)
        return writer.cast("bitcast", writer.cast("trunc", result, f"i{bits}"), value.element)
