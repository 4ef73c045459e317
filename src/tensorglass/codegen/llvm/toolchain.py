"""Calling LLVM: from IR to assembly or object code, and linking that into this process."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tensorglass.ir.targets import Target
from tensorglass.system.forking import fork_waits_for

# llvmlite takes this lock around each call of LLVM, those of its destructors included.
fork_waits_for(llvm.ffi.lib._lock)


def assembly_text(text: str, target: Target) -> str:
    """Optimise a module of LLVM IR and compile it to assembly, which for a GPU is PTX."""
    machine = _machine(target)
    return str(machine.emit_assembly(_optimised(text, target, machine)))


def object_code(text: str, target: Target) -> bytes:
    """Optimise a module of LLVM IR and compile it to an object file."""
    machine = _machine(target)
    return bytes(machine.emit_object(_optimised(text, target, machine)))


def _machine(target: Target) -> Any:
    _initialise(target.triple)
    backend = llvm.Target.from_triple(target.triple)
    return backend.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


def _optimised(text: str, target: Target, machine: Any) -> Any:
    # A context of its own is freed with the module, and shares nothing with other threads.
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    options = llvm.PipelineTuningOptions(speed_level=2)
    # Vectorising and unrolling are the schedule's choices, so LLVM must not make them again.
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
    if triple == host().triple:  # LLVM's other targets would page in 6 MiB
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


@cache
def host() -> Target:
    """The processor that this process runs on, with all its features."""
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def gpu() -> Target:
    """The oldest NVIDIA GPU that CUDA 13 supports. The driver compiles its PTX for whichever GPU there is."""
    return Target("nvptx64-nvidia-cuda", "sm_75", "+ptx70")


class Library:
    """Object code that is linked into this process. It is unloaded when this object is dropped."""

    def __init__(self, code: bytes, exports: Iterable[str]) -> None:
        _initialise(host().triple)
        # The older linker may put code and its constants too far apart to reach each other, and then aborts.
        self._engine = llvm.create_lljit_compiler(use_jit_link=True)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        self._linked = builder.link(self._engine, "tensorglass")

    def address(self, name: str) -> int:
        """The address of an exported symbol."""
        return int(self._linked[name])
