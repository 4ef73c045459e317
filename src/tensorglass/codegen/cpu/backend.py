"""The back end for this machine's own processor."""

from collections.abc import Mapping, Sequence

from tensorglass.codegen.backend import Backend
from tensorglass.codegen.cpu.assembly import HostAssembly
from tensorglass.codegen.cpu.kernels import capabilities_of
from tensorglass.codegen.llvm.toolchain import host
from tensorglass.ir.modules import Module
from tensorglass.ir.nests import Algorithm
from tensorglass.ir.sizes import Atom
from tensorglass.ir.targets import Target
from tensorglass.kernels.cpu.autoscheduler import choose_schedule
from tensorglass.kernels.schedule.schedules import KernelSchedule
from tensorglass.kernels.schedule.steps import Parallelize
from tensorglass.matching.rules import Rule
from tensorglass.passes.rules import narrow_products
from tensorglass.passes.rules.attention.tiling import attention_rule
from tensorglass.passes.rules.packing import packing_rule


class Cpu(Backend):
    device = "cpu"
    spreads = Parallelize

    @staticmethod
    def usual_target() -> Target:
        return host()

    def early_rules(self) -> Sequence[Rule]:
        return [*narrow_products.RULES, attention_rule(self.target)]

    def rules_for(self, module: Module) -> Sequence[Rule]:
        return [packing_rule(module, self.target)]

    def schedule(self, algorithm: Algorithm) -> KernelSchedule:
        return choose_schedule(algorithm, self.target, self.threads)

    def assemble(
        self, module: Module, symbols: Sequence[Atom], schedules: Mapping[str, KernelSchedule]
    ) -> HostAssembly:
        return HostAssembly(module, symbols, capabilities_of(self.target), trusted=schedules)
