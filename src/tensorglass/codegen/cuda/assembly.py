"""A whole program for a GPU: one PTX module with all its kernels, and the steps that the host takes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from tensorglass.codegen.assembly import Assembly, NumberedPlan
from tensorglass.codegen.cuda import steps
from tensorglass.codegen.cuda.cublas import Product, product_in
from tensorglass.codegen.cuda.kernels import KernelCode
from tensorglass.codegen.executables import RoutineABI
from tensorglass.codegen.llvm.toolchain import assembly_text
from tensorglass.ir.loops import Kernel
from tensorglass.ir.modules import Module
from tensorglass.ir.sizes import Atom, Sizes
from tensorglass.ir.targets import Target
from tensorglass.kernels.memory.plans import Action, Choose, Copy, Launch, Repeat, Require, slots_of
from tensorglass.kernels.schedule.schedules import KernelSchedule


class DeviceAssembly(Assembly[KernelCode]):
    def __init__(self, module: Module, symbols: Sequence[Atom], schedules: Mapping[str, KernelSchedule]) -> None:
        ours = ((kernel, schedules[name]) for name, kernel in module.kernels.items() if name in schedules)
        self._products: dict[Kernel, Product | None] = {kernel: product_in(kernel, x) for kernel, x in ours}
        super().__init__(module, symbols, trusted=schedules)

    def write_kernel(self, name: str, kernel: Kernel) -> KernelCode:
        return KernelCode(name, kernel, self.symbols)

    def write_routine(self, numbered: NumberedPlan, abi: RoutineABI) -> RoutineABI:
        made = self._steps(numbered.plan.actions, numbered)
        return replace(abi, steps=made, shared=[self.kernel(kernel).scratch for kernel in numbered.kernels])

    def code(self, target: Target) -> bytes:
        return assembly_text(self.text, target).encode()

    def library_for(self, kernel: Kernel, known: Sizes | None = None) -> str | None:
        product = self._products.get(kernel)
        return "cuBLAS" if product and (known is None or product.suits(known)) else None

    def _steps(self, actions: Sequence[Action], numbered: NumberedPlan) -> list[steps.Step]:
        made: list[steps.Step] = []
        outside = len({*numbered.plan.inputs, *numbered.plan.outputs})
        for is_plain, group in groupby((self._step(action, numbered) for action in actions), _is_plain):
            own = list(group)
            launches = [step for step in own if is_plain and isinstance(step, steps.Launch)]
            slots = sorted({slot for launch in launches for slot in launch.slots if slot < outside})
            made += [steps.Stretch(launches, slots)] if len(launches) > 1 else own
        return made

    def _step(self, action: Action, numbered: NumberedPlan) -> steps.Step:
        slots = [numbered.numbers[slot] for slot in slots_of(action)]
        match action:
            case Launch(kernel=kernel):
                return steps.Launch(
                    self.launch_number(action), slots, self.kernel(kernel).entries, self._products.get(kernel)
                )
            case Copy():
                return steps.Launch(self.launch_number(action), slots, None)
            case Repeat(test, _, body):
                return steps.Repeat(self._steps(test, numbered), slots[0], self._steps(body, numbered))
            case Choose(_, branches):
                return steps.Choose(slots[0], [self._steps(branch, numbered) for branch in branches])
            case Require():
                return steps.Require(slots[0], self.fault_number(action))


def _is_plain(step: steps.Step) -> bool:
    return isinstance(step, steps.Launch) and not step.product
