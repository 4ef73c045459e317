"""A whole program as one LLVM module.

Each routine in it takes a frame, carries out one plan, and returns whether a signal interrupted it.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from math import prod

from tensorglass.codegen.assembly import Assembly, NumberedPlan
from tensorglass.codegen.cpu.frames import FRAME, Word, read_sizes, read_word
from tensorglass.codegen.cpu.kernels import LAUNCH_PARAMETERS, KernelCode, argument
from tensorglass.codegen.cpu.runtime_support import LAUNCH, POLL
from tensorglass.codegen.executables import RoutineABI
from tensorglass.codegen.llvm.toolchain import object_code
from tensorglass.codegen.llvm.writer import Value, Writer, integer
from tensorglass.ir import dtypes
from tensorglass.ir.loops import For, Kernel, statements_in, symbols_of
from tensorglass.ir.modules import Module
from tensorglass.ir.sizes import Atom, Size, estimate, total
from tensorglass.ir.targets import Target
from tensorglass.kernels.memory.plans import Action, Choose, Copy, Launch, Repeat, Require, Slot, actions_in, slots_of

_INTERRUPTED = "interrupted"
"""The label of the block that ends a routine early."""
_LARGEST_INLINED = 64
_ELEMENTS_PER_POLL = 1 << 18
"""Even reading the clock would slow a small loop down, so a loop counts the elements that it touches."""


def _written_by(action: Launch | Copy) -> Sequence[Slot]:
    """Apart from what a kernel only updates a part of."""
    return (
        [action.target] if isinstance(action, Copy) else action.slots[len(action.kernel.inputs) :] or action.slots[1:]
    )


def _touched_by(action: Action) -> Sequence[Slot]:
    """A kernel with few loops takes only a slice of its large operands, as those of a scan do."""
    if isinstance(action, Launch):
        extents = (estimate(x.extent) for x in statements_in(action.kernel.body) if isinstance(x, For))
        return () if not symbols_of(action.kernel) and prod(extents) <= _LARGEST_INLINED else action.slots
    return slots_of(action)


def _stop_if(writer: Writer, call: str) -> None:
    """Make a call that says whether a signal has interrupted the routine, and leave the routine if so."""
    is_interrupted, onward = writer.fresh("i1", 0, call), writer.name("onward")
    writer.do(f"br {is_interrupted}, label %{_INTERRUPTED}, label %{onward}")
    writer.begin(onward)


class HostAssembly(Assembly[KernelCode]):
    def __init__(self, module: Module, symbols: Sequence[Atom], trusted: Container[str]) -> None:
        self._copies: dict[Size, str] = {}
        super().__init__(module, symbols, trusted)
        self.definitions += LAUNCH, POLL

    def write_kernel(self, name: str, kernel: Kernel) -> KernelCode:
        return KernelCode(name, kernel, self.symbols)

    def write_routine(self, numbered: NumberedPlan, abi: RoutineABI) -> RoutineABI:
        self.definitions.append(_Routine(numbered, self).text)
        codes = list(map(self.kernel, numbered.kernels))
        shared, private = [code.shared.bytes for code in codes], [code.private.bytes for code in codes]
        return replace(abi, shared=shared, private=private, is_parallel=any(code.is_parallel for code in codes))

    def code(self, target: Target) -> bytes:
        return object_code(self.text, target)

    def launch(self, writer: Writer, action: Launch | Copy, words: Sequence[int], is_in_loop: bool) -> None:
        """For an action whose slots have their addresses in these words of the frame."""
        function = (
            self.kernel(action.kernel).name if isinstance(action, Launch) else self._copy(action.source.type.bytes)
        )
        number, table = self.launch_number(action), ", ".join(f"i32 {word}" for word in words)
        self.definitions.append(f"@arguments.{number} = private constant [{len(words)} x i32] [{table}]")
        # A loop polls by itself, once it has done enough work.
        launcher = "launch" if is_in_loop else "launch_and_poll"
        launch = f"call i1 @{launcher}(ptr @{function}, {FRAME}, ptr @arguments.{number}, i64 {number})"
        if not (is_in_loop and all(estimate(slot.type.size) <= _LARGEST_INLINED for slot in _written_by(action))):
            _stop_if(writer, launch)
            return
        # Beside so little work, the call would take most of the time.
        profile = read_word(writer, Word.PROFILE, "i64")
        with writer.when(writer.binary("icmp eq", profile, 0)):
            _stop_if(writer, f"call i1 @{function}({FRAME}, ptr @arguments.{number}) alwaysinline")
        with writer.when(writer.binary("icmp ne", profile, 0)):
            _stop_if(writer, launch)

    def _copy(self, length: Size) -> str:
        if length not in self._copies:
            name = self._copies[length] = f"copy.{len(self._copies)}"
            writer = Writer()
            source, target = argument(writer, 0), argument(writer, 1)
            count = read_sizes(writer, self.symbols).value(length)
            writer.do(f"call void @llvm.memcpy({target}, {source}, {count}, i1 false)")
            self.definitions.append(writer.function(f"internal i1 @{name}({LAUNCH_PARAMETERS})", result="i1 false"))
        return self._copies[length]


class _Routine:
    def __init__(self, numbered: NumberedPlan, assembly: HostAssembly) -> None:
        self._assembly, self._writer, self._depth = assembly, Writer(), 0
        self.words = {slot: len(Word) + len(assembly.symbols) + number for slot, number in numbered.numbers.items()}
        """Where in the frame the address of each slot is."""
        self._sizes, self._touched = (
            read_sizes(self._writer, assembly.symbols),
            self._writer.allocate("touched", "i64", 1),
        )
        self._writer.do(f"store i64 0, {self._touched}")
        self._writer.do(f"store i64 0, {self._writer.offset(FRAME, 'i64', Word.LAST_POLL.value)}")
        self._actions(numbered.plan.actions)
        self._writer.do("ret i8 0")
        self._writer.begin(_INTERRUPTED)
        self.text = self._writer.function(f"i8 @{numbered.name}({FRAME})", result="i8 1")

    def _actions(self, actions: Sequence[Action]) -> None:
        for action in actions:
            if isinstance(action, Repeat):
                self._depth += 1
                self._repeat(action)
                self._depth -= 1
            elif isinstance(action, Choose):
                self._choose(action)
            elif isinstance(action, Require):
                self._require(action)
            else:
                self._assembly.launch(self._writer, action, [self.words[x] for x in slots_of(action)], self._depth > 0)

    def _scalar(self, slot: Slot, element: str) -> Value:
        address = read_word(self._writer, self.words[slot.home])
        return self._writer.fresh(element, 0, f"load {element}, {address}, align 1")

    def _repeat(self, action: Repeat) -> None:
        writer, test = self._writer, self._writer.name("while")
        writer.do(f"br label %{test}")
        writer.begin(test)
        self._actions(action.test)
        holds = writer.binary("icmp ne", self._scalar(action.condition, "i8"), 0)
        fault = writer.fresh("i64", 0, f"load i64, {writer.offset(FRAME, 'i64', Word.FAULT.value)}")
        writer.return_if(writer.binary("icmp ne", fault, 0), "i8 0")
        with writer.when(holds):
            self._actions(action.body)
            self._poll_now_and_then(action)
            writer.do(f"br label %{test}")
            writer.begin(writer.name("unreachable"))

    def _poll_now_and_then(self, loop: Repeat) -> None:
        writer, slots = self._writer, (x for action in actions_in([loop]) for x in _touched_by(action))
        each_round = self._sizes.value(1 + total(slot.type.size for slot in slots))
        touched = writer.binary("add", writer.fresh("i64", 0, f"load i64, {self._touched}"), each_round)
        writer.do(f"store {touched}, {self._touched}")
        with writer.when(writer.binary("icmp ugt", touched, _ELEMENTS_PER_POLL)):
            writer.do(f"store i64 0, {self._touched}")
            _stop_if(writer, f"call i1 @poll({FRAME})")

    def _return(self) -> None:
        self._writer.do("ret i8 0")
        self._writer.begin(self._writer.name("unreachable"))

    def _require(self, action: Require) -> None:
        writer, number = self._writer, self._assembly.fault_number(action)
        with writer.when(writer.binary("icmp eq", self._scalar(action.condition, "i8"), 0)):
            writer.do(f"store i64 {number}, {writer.offset(FRAME, 'i64', Word.FAULT.value)}")
            self._return()

    def _choose(self, action: Choose) -> None:
        writer, last = self._writer, integer(len(action.branches) - 1, "i32")
        if action.selector.type.dtype is dtypes.pred:
            is_false = writer.binary("icmp eq", self._scalar(action.selector, "i8"), 0)
            chosen = writer.cast("zext", is_false, "i32")
        else:
            chosen = writer.call("llvm.umin", "i32", self._scalar(action.selector, "i32"), last)
        for number, branch in enumerate(action.branches):
            with writer.when(writer.binary("icmp eq", chosen, number)):
                self._actions(branch)
