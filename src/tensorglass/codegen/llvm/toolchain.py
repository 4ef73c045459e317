"""Calling LLVM: from IR to assembly or object code, and linking that into this process.

llvmlite takes one lock around every call, so it would compile one module at a time. LLVM itself needs only that
threads share no context and no target machine, and here each module has its own. So the two calls that take the time,
to optimise and to emit code, go round that lock.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tensorglass.ir.targets import Target
from tensorglass.system.forking import fork_waits_for

_SEATS = [threading.RLock() for _ in range(16)]
"""A thread holds one of these while it compiles a module, so that a fork can wait until none is inside LLVM."""

# llvmlite's own lock comes last, since a thread with a seat takes it for each short call and for each destructor.
for _lock in (*_SEATS, llvm.ffi.lib._lock):
    fork_waits_for(_lock)


def assembly_text(text: str, target: Target) -> str:
    """Optimise a module of LLVM IR and compile it to assembly, which for a GPU is PTX."""
    return _compile(text, target, is_object=False).decode()


def object_code(text: str, target: Target) -> bytes:
    """Optimise a module of LLVM IR and compile it to an object file."""
    return _compile(text, target, is_object=True)


def object_files(texts: Sequence[str], target: Target, threads: int) -> list[bytes]:
    """Compile several modules to an object file each, on up to `threads` threads, of which the caller is one."""
    waiting = deque(sorted(texts, key=len, reverse=True))  # the short ones last, so that all threads end together
    done: dict[str, bytes] = {}

    def work(seat: int) -> None:
        while True:
            try:
                text = waiting.popleft()
            except IndexError:
                return
            done[text] = _compile(text, target, is_object=True, seat=seat)

    def assist(seat: int) -> None:
        with suppress(Exception):  # the caller compiles that module again, and so raises the error itself
            work(seat)

    assistants = []
    try:
        with suppress(RuntimeError):  # the system has no more threads to give
            for seat in range(1, min(threads, len(texts), len(_SEATS))):
                assistant = threading.Thread(target=assist, args=[seat], name="tensorglass-llvm")
                assistant.start()
                assistants.append(assistant)
        work(0)
    finally:
        waiting.clear()  # after Ctrl-C or an error, each thread only finishes the module that it has
        for assistant in assistants:
            assistant.join()
    # A module is also missing in a child that a signal handler has forked, since the assistants are not there.
    return [done.get(text) or object_code(text, target) for text in texts]


def _compile(text: str, target: Target, is_object: bool, seat: int = 0) -> bytes:
    with _SEATS[seat], _machine(target) as machine, _parsed(text, target, machine) as module:
        _optimise(module, machine)
        return _emit(module, machine, is_object)


def _without_lock(name: str) -> Any:
    """A function of llvmlite's C library, without the wrapper that takes the lock."""
    return getattr(llvm.ffi.lib, name)._cfn


def _machine(target: Target) -> Any:
    _initialise(target.triple)
    backend = llvm.Target.from_triple(target.triple)
    return backend.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


def _parsed(text: str, target: Target, machine: Any) -> Any:
    # A context of its own is freed with the module, and shares nothing with other threads.
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    return module


def _optimise(module: Any, machine: Any) -> None:
    options = llvm.PipelineTuningOptions(speed_level=2)
    # Vectorising and unrolling are the schedule's choices, so LLVM must not make them again.
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    manager = passes.getModulePassManager()
    _without_lock("LLVMPY_RunNewModulePassManager")(manager, module, passes)
    # In llvmlite 0.50 a base class hides the method that frees it, and each compilation would leak 80 KB.
    llvm.newpassmanagers.NewPassManager._dispose(manager)
    manager.detach()


def _emit(module: Any, machine: Any, is_object: bool) -> bytes:
    library = llvm.ffi.lib
    with llvm.ffi.OutputString() as complaint:
        buffer = _without_lock("LLVMPY_TargetMachineEmitToMemory")(machine, module, int(is_object), complaint)
        if not buffer:
            raise RuntimeError(str(complaint))
    try:
        return ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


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
    """Object files linked with each other and into this process. They are unloaded when this object is dropped."""

    def __init__(self, objects: Iterable[bytes], exports: Iterable[str]) -> None:
        _initialise(host().triple)
        # The older linker may put code and its constants too far apart to reach each other, and then aborts.
        self._engine = llvm.create_lljit_compiler(use_jit_link=True)
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name in exports:
            builder.export_symbol(name)
        self._linked = builder.link(self._engine, "tensorglass")

    def address(self, name: str) -> int:
        """The address of an exported symbol."""
        return int(self._linked[name])
