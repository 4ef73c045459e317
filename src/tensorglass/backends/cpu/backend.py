"""The back end for this machine's own processor."""

from collections.abc import Mapping, Sequence

from tensorglass.backends.backend import Backend
from tensorglass.backends.cpu import limits
from tensorglass.backends.cpu.assembly import HostAssembly
from tensorglass.backends.cpu.preparation import HostPreparation
from tensorglass.backends.cpu.schedules import choose_schedule
from tensorglass.backends.executables import Executable
from tensorglass.backends.llvm.targets import Target, host
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.ir.nests import Algorithm
from tensorglass.ir.sizes import Atom
from tensorglass.kernels.schedules import KernelSchedule
from tensorglass.kernels.steps import Parallelize
from tensorglass.matching.rewriting import Step
from tensorglass.passes.packing import pack_weights
from tensorglass.system import clock


class Cpu(Backend):
    spreads = Parallelize

    def usual_target(self) -> Target:
        return host()

    def adapt(self, module: Module) -> tuple[Module, list[Step]]:
        return pack_weights(module, self.target.panel_bytes)

    def schedule(self, algorithm: Algorithm) -> KernelSchedule:
        return choose_schedule(algorithm, self.target, self.threads)

    def assemble(
        self, module: Module, symbols: Sequence[Atom], schedules: Mapping[str, KernelSchedule]
    ) -> HostAssembly:
        return HostAssembly(module, symbols, trusted=schedules)

    def need_machine(self) -> None:
        if not clock.IS_AVAILABLE:
            raise Error("native code needs Linux or macOS", None, ['the back end "interpreter" runs anywhere'])

    def load(self, executable: Executable) -> HostPreparation:
        return HostPreparation(executable, self.threads)

    def limits(self) -> tuple[float, float]:
        peak = limits.Peak(self.threads)
        return max(peak.measure() for _ in range(3)), limits.bandwidth(self.threads)
