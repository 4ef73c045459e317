"""A whole program as code for one back end: a routine for each plan, and the code of each kernel."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any, Generic, Protocol, TypeVar

from tensorglass.codegen.executables import Allocation, ConstantInitializer, Executable, RoutineABI
from tensorglass.codegen.llvm.memory import ZEROS_DEFINITION
from tensorglass.codegen.llvm.writer import identifier
from tensorglass.codegen.partition import partition
from tensorglass.ir.dtypes import Array
from tensorglass.ir.errors import Error
from tensorglass.ir.loops import Kernel
from tensorglass.ir.modules import Module
from tensorglass.ir.sizes import Atom, Sizes
from tensorglass.ir.targets import Target
from tensorglass.ir.values import fold
from tensorglass.kernels.memory.arena import Lifetime, timeline
from tensorglass.kernels.memory.plans import Copy, Derived, Launch, Plan, Require, Slot, actions_in, plan, slots_of
from tensorglass.kernels.verify.bounds_checks import guard


class Code(Protocol):
    """That of one kernel."""

    name: str
    functions: list[str]
    declarations: set[str]


C = TypeVar("C", bound=Code)


class NumberedPlan:
    def __init__(self, name: str, plan: Plan) -> None:
        self.name, self.plan, actions = name, plan, list(actions_in(plan.actions))
        slots = dict.fromkeys([*plan.inputs, *plan.outputs, *(slot for x in actions for slot in slots_of(x))])
        self.numbers = {slot: number for number, slot in enumerate(slots)}
        self.kernels = list(dict.fromkeys(x.kernel for x in actions if isinstance(x, Launch)))


class Assembly(ABC, Generic[C]):
    def __init__(self, module: Module, symbols: Sequence[Atom], trusted: Container[str]) -> None:
        """The kernels that are not `trusted`, because we did not make them, get guards."""
        self.symbols, self._trusted = symbols, trusted
        self.module, functions = partition(module)
        self.launches: list[Launch | Copy] = []
        """In the order of their entries in a profile."""
        self.faults: list[Error] = []
        """What each number above 0 in `FAULT` means."""
        self.kernels: dict[Kernel, C] = {}
        self.definitions: list[str] = []
        """In LLVM's language, apart from the kernels."""
        self.plans = {
            function: NumberedPlan(f"run.{number}" if number else "run", plan(self.module, function, trusted))
            for number, function in enumerate(functions)
        }
        outlines = {function: self._outline(each) for function, each in self.plans.items()}
        self.timed = len(self.launches)
        """The later ones make constants."""
        self._makers: dict[Kernel, tuple[RoutineABI, str]] = {}
        self._recipes: dict[Derived, ConstantInitializer] = {}
        self.abis = {x: self._with_constants(outline, self.plans[x]) for x, outline in outlines.items()}

    @abstractmethod
    def write_kernel(self, name: str, kernel: Kernel) -> C: ...

    @abstractmethod
    def write_routine(self, numbered: NumberedPlan, abi: RoutineABI) -> RoutineABI:
        """Write what carries a plan out, and add to its abi what that needs."""

    @abstractmethod
    def code(self, target: Target) -> bytes: ...

    def library_for(self, kernel: Kernel, known: Sizes | None = None) -> str | None:
        """The library that does the work of a kernel in its place, if one does."""
        return None

    @property
    def text(self) -> str:
        declarations = sorted({line for code in self.kernels.values() for line in code.declarations})
        functions = [function for code in self.kernels.values() for function in code.functions]
        return "\n\n".join([*functions, *self.definitions, ZEROS_DEFINITION, *declarations]) + "\n"

    def executable(self, target: Target) -> Executable:
        routines = {function.name: abi for function, abi in self.abis.items()}
        exports = [x.name for x in (*routines.values(), *(maker for maker, _ in self._makers.values()))]
        return Executable(
            self.code(target), exports, routines, self.module.entry.result.type, self.symbols, self.faults
        )

    def kernel(self, kernel: Kernel) -> C:
        if kernel not in self.kernels:
            name, safe = f"k{len(self.kernels)}.{identifier(kernel.name)}", kernel
            if kernel.name not in self._trusted:
                guarded = guard(kernel, len(self.faults) + 1)
                safe, self.faults = guarded.kernel, self.faults + guarded.faults
            self.kernels[kernel] = self.write_kernel(name, safe)
        return self.kernels[kernel]

    def launch_number(self, action: Launch | Copy) -> int:
        self.launches.append(action)
        return len(self.launches) - 1

    def fault_number(self, action: Require) -> int:
        self.faults.append(Error(action.node.attributes["complaint"], action.node.location))
        return len(self.faults)

    def _outline(self, numbered: NumberedPlan) -> RoutineABI:
        """All of a abi but its constants."""
        plan, numbers = numbered.plan, numbered.numbers
        outputs = [
            plan.inputs.index(x) if x.origin.op == "parameter" and x in plan.inputs else x.type for x in plan.outputs
        ]
        spans, given = timeline(plan)[0], set(plan.inputs)
        temporaries = {numbers[slot]: Lifetime(slot.type.bytes, *span) for slot, span in spans.items()}
        made = (slot for action in actions_in(plan.actions) if isinstance(action, Launch) for slot in action.slots)
        origins = {slot.home: slot.origin for slot in made}  # an output is better known by what makes it
        allocations = [
            Allocation.of(origins.get(slot, slot.origin), slot.type)
            for slot in (*plan.outputs, *spans)
            if slot not in given
        ]
        return self.write_routine(numbered, RoutineABI(numbered.name, len(numbers), outputs, temporaries, allocations))

    def _with_constants(self, outline: RoutineABI, numbered: NumberedPlan) -> RoutineABI:
        each = ((number, slot.data) for slot, number in numbered.numbers.items() if slot.data is not None)
        return replace(outline, constants={number: fold(data, self._sources, self._recipe) for number, data in each})

    def _sources(self, data: Array | Derived) -> Sequence[Any]:
        return [x.data for x in data.launch.slots] if isinstance(data, Derived) and data not in self._recipes else ()

    def _recipe(
        self, data: Array | Derived, sources: Sequence[Array | ConstantInitializer]
    ) -> Array | ConstantInitializer:
        if not isinstance(data, Derived):
            return data
        if (kernel := data.launch.kernel) not in self._makers:
            slots, count = [Slot(x.type, data.launch.node) for x in kernel.buffers], len(kernel.inputs)
            alone = Plan(slots[:count], slots[count:], [replace(data.launch, slots=slots)])
            self._makers[kernel] = (
                self._outline(NumberedPlan(f"prepare.{len(self._makers)}", alone)),
                str(replace(kernel, name="")),
            )
        return self._recipes.setdefault(data, ConstantInitializer(*self._makers[kernel], sources, data.output))
