"""A kernel as LLVM functions for the CPU: one for each parallel loop, and one for each stretch between."""

from collections.abc import Sequence

from tensorglass.codegen.cpu.frames import FRAME, Word, read_sizes, read_word
from tensorglass.codegen.llvm.emitter import emit_block
from tensorglass.codegen.llvm.indices import Indices
from tensorglass.codegen.llvm.writer import Value, Writer
from tensorglass.ir import sizes
from tensorglass.ir.indexing import unflatten
from tensorglass.ir.loops import Buffer, Kernel, Local, statements_in
from tensorglass.ir.sizes import Atom, Symbol
from tensorglass.kernels.lower.parts import Part, Scratch, is_outermost_loop, lasting_buffers, parts_of
from tensorglass.kernels.verify.bounds_checks import FAULT

_LARGEST_ON_STACK = 16 << 10
_MOST_ON_STACK = 64
_ARGUMENTS = Value("%arguments", "ptr")
"""For each of the kernel's buffers, the number of the word of the frame that has its address."""
LAUNCH_PARAMETERS = f"{FRAME}, {_ARGUMENTS}"


def argument(writer: Writer, number: int) -> Value:
    word = writer.pure("i32", 0, f"load i32, {writer.offset(_ARGUMENTS, 'i32', number)}")
    return read_word(writer, word)


class KernelCode:
    def __init__(self, name: str, kernel: Kernel, symbols: Sequence[Atom]) -> None:
        self.name, self.kernel, self.symbols = name, kernel, symbols
        self.is_parallel = any(map(is_outermost_loop, kernel.body))
        shared = lasting_buffers(kernel.body)
        local = [x.buffer for x in statements_in(kernel.body) if isinstance(x, Local) and x.buffer not in shared]
        self.shared, self.private = Scratch(shared), Scratch(_too_large_for_stack(local))
        self.declarations: set[str] = set()
        self.functions: list[str] = []
        self._write_kernel()

    def _write_kernel(self) -> None:
        """The function that runs the parts in order. It returns whether a signal interrupted it."""
        writer = Writer()
        indices = read_sizes(writer, self.symbols)
        for number, part in enumerate(parts_of(self.kernel.body)):
            task = f"{self.name}.{number}"
            self._write_task(task, part)
            if part.loops:
                count = indices.value(part.count)
                spread, team = read_word(writer, Word.SPREAD), read_word(writer, Word.TEAM)
                job = f"ptr @{task}, {LAUNCH_PARAMETERS}, {count}, ptr @poll"
                is_interrupted = writer.fresh("i1", 0, f"call i1 {spread.text}({team}, {job})")
                writer.return_if(is_interrupted, "i1 true")
            else:
                writer.do(f"call void @{task}({LAUNCH_PARAMETERS}, i64 0, i64 0)")
        signature = f"internal i1 @{self.name}({LAUNCH_PARAMETERS})"
        self.functions.append(writer.function(signature, "noinline ", result="i1 false"))

    def _write_task(self, name: str, part: Part) -> None:
        """Find the buffers and this task's point of the parallel loops, and run the block there."""
        writer, loops = Writer(), part.loops
        indices = read_sizes(writer, self.symbols)
        extents = [loop.extent for loop in loops]
        task = Symbol("task", sizes.product(extents))
        indices.symbols[task] = Value("%task", "i64")
        pointers = {buffer: self._pointer(buffer, indices) for buffer in part.buffers}
        pointers = {buffer: pointer for buffer, pointer in pointers.items() if pointer}
        numbers = {symbol: indices.symbols[symbol] for symbol in self.symbols}
        numbers |= {x.variable: indices.value(i) for x, i in zip(loops, unflatten(task.size, extents), strict=True)}
        body, declarations = emit_block(f"{name}.body", part.body, list(pointers), list(numbers))
        writer.do(f"call void @{name}.body({', '.join(map(str, [*pointers.values(), *numbers.values()]))})")
        self.functions += [
            body,
            writer.function(f"internal void @{name}({LAUNCH_PARAMETERS}, i64 %task, i64 %thread)"),
        ]
        self.declarations |= declarations

    def _pointer(self, buffer: Buffer, indices: Indices) -> Value | None:
        """None for a buffer that belongs on the stack."""
        writer = indices.writer
        if buffer is FAULT:
            return writer.offset(FRAME, "i64", Word.FAULT.value)
        if buffer in self.shared.offsets:
            return writer.offset(read_word(writer, Word.SHARED), "i8", indices.value(self.shared.offsets[buffer]))
        if buffer in self.private.offsets:
            distance = writer.binary("mul", read_word(writer, Word.PRIVATE_BYTES, "i64"), Value("%thread", "i64"))
            own = writer.offset(read_word(writer, Word.PRIVATE), "i8", distance)
            return writer.offset(own, "i8", indices.value(self.private.offsets[buffer]))
        return argument(writer, self.kernel.buffers.index(buffer)) if buffer in self.kernel.buffers else None


def _too_large_for_stack(buffers: Sequence[Buffer]) -> list[Buffer]:
    small = [x for x in buffers if isinstance(x.type.bytes, int) and x.type.bytes <= _LARGEST_ON_STACK]
    return [buffer for buffer in buffers if buffer not in small[:_MOST_ON_STACK]]
