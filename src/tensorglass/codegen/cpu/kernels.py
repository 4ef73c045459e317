"""A kernel as LLVM functions for the CPU.

Each part of a kernel, which is a parallel loop or the serial code between two, becomes a task function
that finds its buffers in the frame, and a body that takes them as `noalias` parameters. The kernel's own
function runs the parts in order.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from tensorglass.codegen.cpu.frames import (
    LAUNCH_PARAMETERS,
    Word,
    read_argument,
    read_size_arguments,
    read_word,
    word_address,
)
from tensorglass.codegen.llvm.capabilities import Capabilities
from tensorglass.codegen.llvm.emitter import Emitter
from tensorglass.codegen.llvm.indices import Indices
from tensorglass.codegen.llvm.lanes import Lanes
from tensorglass.codegen.llvm.memory import Memory
from tensorglass.codegen.llvm.writer import LLVMValue, Writer
from tensorglass.ir import sizes
from tensorglass.ir.indexing import unflatten
from tensorglass.ir.loops import Block, Buffer, Kernel, Local, statements_in, stored_by
from tensorglass.ir.nodes import post_order
from tensorglass.ir.sizes import Atom, Symbol
from tensorglass.ir.targets import Target
from tensorglass.kernels.lower.parts import KernelPart, Scratch, lasting_buffers, parts_of
from tensorglass.kernels.verify.bounds_checks import FAULT

CPU_CAPABILITIES = Capabilities(has_libm=True, has_masked_memory_ops=True, has_fast_64_bit_indices=True)
_LARGEST_ON_STACK = 16 << 10
"""In bytes."""
_MOST_ON_STACK = 64
"""In buffers."""
_TASK = LLVMValue("%task", "i64")
_THREAD = LLVMValue("%thread", "i64")


def capabilities_of(target: Target) -> Capabilities:
    """What the emitter may use on one processor."""
    has_half_conversion = target.has("f16c") or target.triple.startswith(("aarch64", "arm64"))
    return replace(CPU_CAPABILITIES, has_half_conversion=has_half_conversion, dot_instructions=target.dot_instructions)


class HostKernelCode:
    """The LLVM functions of one kernel for the CPU, and the scratch memory that they need."""

    def __init__(self, name: str, kernel: Kernel, symbols: Sequence[Atom], capabilities: Capabilities) -> None:
        self.name = name
        self.capabilities = capabilities
        self.kernel = kernel
        self.symbols = symbols
        self.is_parallel = any(part.loops for part in parts_of(kernel.body))
        shared = lasting_buffers(kernel.body)
        declared = [statement.buffer for statement in statements_in(kernel.body) if isinstance(statement, Local)]
        private = [buffer for buffer in declared if buffer not in shared]
        self.shared = Scratch(shared)
        """The buffers that outlive one part, which all threads see."""
        self.private = Scratch(_too_large_for_stack(private))
        """The buffers of which each thread has a copy, apart from those on its stack."""
        self.declarations: set[str] = set()
        self.functions: list[str] = []
        self._write_kernel()

    def _write_kernel(self) -> None:
        """Write the function that runs the parts in order. It returns whether a signal interrupted it."""
        emitter = Emitter(self.capabilities)
        writer, indices = emitter.writer, emitter.indices
        indices.symbols.update(read_size_arguments(writer, self.symbols, len(self.kernel.buffers)).symbols)
        for number, part in enumerate(parts_of(self.kernel.body)):
            task = f"{self.name}.{number}"
            self._write_task(task, part)
            if part.condition:
                emitter.block(tuple(post_order([part.condition])), Lanes())
            with writer.when(emitter.values[part.condition]) if part.condition else nullcontext():
                _run_part(task, part, indices)
        signature = f"internal i1 @{self.name}({LAUNCH_PARAMETERS})"
        self.functions.append(writer.function(signature, "noinline ", result="i1 false"))

    def _write_task(self, name: str, part: KernelPart) -> None:
        """Write the function that runs one iteration of a part's parallel loops, given its flat number."""
        writer = Writer(CPU_CAPABILITIES)
        indices = read_size_arguments(writer, self.symbols, len(self.kernel.buffers))
        extents = [loop.extent for loop in part.loops]
        task = Symbol("task", sizes.product(extents))
        indices.symbols[task] = _TASK
        pointers = {buffer: pointer for buffer in part.buffers if (pointer := self._pointer(buffer, indices))}
        integers = {symbol: indices.symbols[symbol] for symbol in self.symbols}
        for loop, index in zip(part.loops, unflatten(task.size, extents), strict=True):
            integers[loop.variable] = indices.value(index)
        self._write_body(f"{name}.body", part.body, list(pointers), list(integers))
        arguments = ", ".join(map(str, [*pointers.values(), *integers.values()]))
        writer.do(f"call void @{name}.body({arguments})")
        self.functions.append(writer.function(f"internal void @{name}({LAUNCH_PARAMETERS}, {_TASK}, {_THREAD})"))

    def _write_body(self, name: str, block: Block, buffers: Sequence[Buffer], symbols: Sequence[Atom]) -> None:
        """Write a block as a function of these buffers and symbols. Its other buffers go on the stack."""
        emitter = Emitter(self.capabilities)
        writer = emitter.writer
        written = stored_by(block)
        parameters = []
        for buffer in buffers:
            pointer = LLVMValue(f"%{writer.name(buffer.name)}", "ptr")
            emitter.memory[buffer] = Memory(emitter.indices, buffer, pointer, is_written=buffer in written)
            parameters.append(f"ptr noalias {pointer.text}")
        for symbol in symbols:
            value = LLVMValue(f"%{writer.name(str(symbol))}", "i64")
            emitter.indices.symbols[symbol] = value
            parameters.append(str(value))
        emitter.block(block, Lanes())
        signature = f"internal void @{name}({', '.join(parameters)})"
        self.functions.append(writer.function(signature, "alwaysinline "))
        self.declarations |= writer.declarations

    def _pointer(self, buffer: Buffer, indices: Indices) -> LLVMValue | None:
        """The address of a buffer in a task, or None if it belongs on the stack."""
        writer = indices.writer
        if buffer is FAULT:
            return word_address(writer, Word.FAULT)
        if buffer in self.shared.offsets:
            scratch = read_word(writer, Word.SHARED)
            return writer.offset(scratch, "i8", indices.value(self.shared.offsets[buffer]))
        if buffer in self.private.offsets:
            distance = writer.binary("mul", read_word(writer, Word.PRIVATE_BYTES, "i64"), _THREAD)
            scratch = writer.offset(read_word(writer, Word.PRIVATE), "i8", distance)
            return writer.offset(scratch, "i8", indices.value(self.private.offsets[buffer]))
        if buffer in self.kernel.buffers:
            return read_argument(writer, self.kernel.buffers.index(buffer))
        return None


def _run_part(task: str, part: KernelPart, indices: Indices) -> None:
    """Write the call of a part's one task, or of the function that spreads its tasks over the threads."""
    writer = indices.writer
    if not part.loops:
        writer.do(f"call void @{task}({LAUNCH_PARAMETERS}, i64 0, i64 0)")
        return
    count = indices.value(part.count)
    spread = read_word(writer, Word.SPREAD)
    team = read_word(writer, Word.TEAM)
    job = f"ptr @{task}, {LAUNCH_PARAMETERS}, {count}, ptr @poll"
    is_interrupted = writer.fresh("i1", 0, f"call i1 {spread.text}({team}, {job})")
    writer.return_if(is_interrupted, "i1 true")


def _too_large_for_stack(buffers: Sequence[Buffer]) -> list[Buffer]:
    small = [
        buffer for buffer in buffers if isinstance(buffer.type.bytes, int) and buffer.type.bytes <= _LARGEST_ON_STACK
    ]
    on_stack = small[:_MOST_ON_STACK]
    return [buffer for buffer in buffers if buffer not in on_stack]
