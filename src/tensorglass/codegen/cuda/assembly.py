"""A whole program for a GPU: one PTX module with all its kernels, and the steps that the host takes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TypeGuard

from tensorglass.codegen.assembly import Assembly, NumberedPlan
from tensorglass.codegen.cuda.cublas import product_in
from tensorglass.codegen.cuda.kernels import DeviceKernelCode
from tensorglass.codegen.cuda.steps import GraphLaunch, HostBranch, HostCheck, HostLaunch, HostLoop, HostStep
from tensorglass.codegen.executables import ObjectCache, RoutineABI
from tensorglass.codegen.llvm.toolchain import assembly_text
from tensorglass.ir.loops import Kernel
from tensorglass.ir.modules import Module
from tensorglass.ir.sizes import Atom, Sizes
from tensorglass.ir.targets import Target
from tensorglass.kernels.memory.plans import Action, Assertion, Copy, KernelLaunch, Switch, WhileLoop, slots_of
from tensorglass.kernels.schedule.schedules import KernelSchedule


class DeviceAssembly(Assembly[DeviceKernelCode]):
    """A program for a GPU. Only its kernels are code, and its routines are steps that the host interprets."""

    def __init__(self, module: Module, symbols: Sequence[Atom], schedules: Mapping[str, KernelSchedule]) -> None:
        self._gemms = {
            kernel: product_in(kernel, schedules[name]) for name, kernel in module.kernels.items() if name in schedules
        }
        super().__init__(module, symbols, trusted=schedules)

    def write_kernel(self, name: str, kernel: Kernel) -> DeviceKernelCode:
        return DeviceKernelCode(name, kernel, self.symbols)

    def write_routine(self, numbered: NumberedPlan, abi: RoutineABI) -> RoutineABI:
        steps = self._steps(numbered.plan.actions, numbered)
        scratch = [self.kernel(kernel).scratch for kernel in numbered.kernels]
        return replace(abi, steps=steps, shared=scratch)

    def code(self, target: Target, cache: ObjectCache | None = None) -> list[bytes]:
        return [assembly_text(self.text, target).encode()]

    def library_for(self, kernel: Kernel, known: Sizes | None = None) -> str | None:
        gemm = self._gemms.get(kernel)
        return "cuBLAS" if gemm and (known is None or gemm.is_supported(known)) else None

    def _steps(self, actions: Sequence[Action], numbered: NumberedPlan) -> list[HostStep]:
        """The host's steps for some actions, with consecutive launches grouped into CUDA graphs."""
        external_count = len({*numbered.plan.inputs, *numbered.plan.outputs})  # these slots are numbered first
        ungrouped = [self._step(action, numbered) for action in actions]
        steps: list[HostStep] = []
        for _, group in groupby(ungrouped, _is_capturable):
            members = list(group)
            launches = [step for step in members if _is_capturable(step)]
            if len(launches) > 1:
                touched = {slot for launch in launches for slot in launch.slots}
                steps.append(GraphLaunch(launches, sorted(slot for slot in touched if slot < external_count)))
            else:
                steps += members
        return steps

    def _step(self, action: Action, numbered: NumberedPlan) -> HostStep:
        slots = [numbered.numbers[slot] for slot in slots_of(action)]
        match action:
            case KernelLaunch(kernel=kernel):
                number = self.launch_number(action)
                return HostLaunch(number, slots, self.kernel(kernel).entry_points, self._gemms.get(kernel))
            case Copy():
                return HostLaunch(self.launch_number(action), slots, None)
            case WhileLoop(test, _, body):
                return HostLoop(self._steps(test, numbered), slots[0], self._steps(body, numbered))
            case Switch(_, branches):
                return HostBranch(slots[0], [self._steps(branch, numbered) for branch in branches])
            case Assertion():
                return HostCheck(slots[0], self.fault_number(action))


def _is_capturable(step: HostStep) -> TypeGuard[HostLaunch]:
    return isinstance(step, HostLaunch) and not step.gemm
