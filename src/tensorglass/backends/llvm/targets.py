"""The machine to compile for, and LLVM's way from IR to code for it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tensorglass.system.forking import fork_waits_for

# llvmlite takes this lock around each call of LLVM, those of its destructors included.
fork_waits_for(llvm.ffi.lib._lock)


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    """As LLVM writes them, such as `+avx2,+fma`."""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512vl") else 32 if self.has("avx") else 16

    @property
    def panel_bytes(self) -> int:
        """The width of packed weights, and so of a register tile.

        Four vectors need the fewest loads for each product, if there are registers for six rows of them.
        Zen comes near its peak with two, and narrower panels are easier to share among threads.
        """
        return self.vector_bytes * (4 if self.registers > 16 and not self.cpu.startswith("znver") else 2)

    @property
    def registers(self) -> int:
        """How many vectors it can hold."""
        return 16 if self.is_x86 and not self.has("avx512vl") else 32

    def assembly(self, text: str) -> str:
        machine = self._machine()
        return str(machine.emit_assembly(self._optimised(text, machine)))

    def object_code(self, text: str) -> bytes:
        machine = self._machine()
        return bytes(machine.emit_object(self._optimised(text, machine)))

    def _machine(self) -> Any:
        _initialise(self.triple)
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, reloc="pic", codemodel="small")

    def _optimised(self, text: str, machine: Any) -> Any:
        # A context of its own is freed with the module, and shares nothing with other threads.
        module = llvm.parse_assembly(text, llvm.create_context())
        module.triple, module.data_layout = self.triple, str(machine.target_data)
        module.verify()
        options = llvm.PipelineTuningOptions(speed_level=2)
        # The schedule has made these choices.
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        passes = llvm.create_pass_builder(machine, options)
        manager = passes.getModulePassManager()
        manager.run(module, passes)
        # In llvmlite 0.50 a base class hides the method that frees it, and each compilation would leak 80 KB.
        llvm.newpassmanagers.NewPassManager._dispose(manager)
        manager.detach()
        return module


@cache
def _initialise(triple: str) -> None:
    if triple == host().triple:  # which spares the 6 MiB that the other back ends would page in
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


@cache
def host() -> Target:
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def gpu() -> Target:
    """The oldest that CUDA 13 supports. The driver compiles its PTX for whichever GPU there is."""
    return Target("nvptx64-nvidia-cuda", "sm_75", "+ptx70")


class Library:
    """Machine code in this process. It is unloaded when this object is dropped."""

    def __init__(self, code: bytes, exports: Iterable[str]) -> None:
        _initialise(host().triple)
        # The older linker may put code and its constants too far apart to reach each other, and then aborts.
        self._engine = llvm.create_lljit_compiler(use_jit_link=True)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        self._linked = builder.link(self._engine, "tensorglass")

    def address(self, name: str) -> int:
        return int(self._linked[name])
