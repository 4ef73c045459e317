"""Launching the kernels of a PTX module on this machine's processor."""

import ctypes
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from emulation import ptx
from tensorglass.codegen.llvm.toolchain import Library, host, object_code

GARBAGE = 0xD7
"""What memory holds before anything is stored in it."""
_ERRORS = {
    1: "is out of bounds",
    2: "is misaligned",
    3: "races with another thread of its block: a barrier is missing",
    4: "races with another block",
    5: "does not come to the same barrier or shuffle as the other threads",
}


class Fault(AssertionError):
    """A kernel did what would go wrong on a GPU."""


def garbage(length):
    """On a boundary of 256 bytes, as CUDA's memory is."""
    memory = np.full(length + 256, GARBAGE, np.uint8)
    return memory[-memory.ctypes.data % 256 :][:length]


@cache
def _runner():
    library = Library([object_code(Path(__file__).with_suffix(".ll").read_text(), host())], ["run"])
    return library, ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 3)(library.address("run"))


class Module:
    def __init__(self, text):
        _runner()
        self.entries = {entry.name: entry for entry in ptx.entries(text)}
        module = llvm.parse_assembly("\n".join(x.function for x in self.entries.values()), llvm.create_context())
        module.verify()
        # Without optimisation, which would take far longer than most kernels run.
        machine = llvm.Target.from_default_triple().create_target_machine(
            host().cpu, host().features, opt=0, reloc="pic", codemodel="small"
        )
        self._library = Library([machine.emit_object(module)], self.entries) if self.entries else None

    def launch(self, name, blocks, threads, arguments):
        """An argument is a number, or the address and the length of a buffer. No other memory may be touched."""
        entry = self.entries[name]
        assert len(arguments) == len(entry.parameters)
        assert 0 < blocks < 2**31 and 0 < threads <= entry.most_threads <= 1024
        assert sum(x.length for x in entry.variables.values() if x.space == "shared") <= 48 << 10
        assert threads % 32 == 0 or not any(line.startswith("shfl") for line in entry.lines)
        held = [_memory_of(variable, threads) for variable in entry.variables.values()]
        spans = [(*x, ptx.SPACES["global"]) for x in arguments if isinstance(x, tuple)]
        assert all(start % 16 == 0 for start, length, _ in spans if length), "the kernel counts on aligned buffers"
        spans += [
            (x.ctypes.data, x.size, ptx.SPACES[y.space]) for x, y in zip(held, entry.variables.values(), strict=True)
        ]
        stamps = [np.zeros(2 * length, np.int64) for _, length, _ in spans]
        regions = np.array([(*span, x.ctypes.data) for span, x in zip(spans, stamps, strict=True)], np.int64)
        passed = np.array(
            [x[0] if isinstance(x, tuple) else x for x in arguments] + [x.ctypes.data for x in held], np.int64
        )
        shuffled, registers = np.zeros((2, 1024), np.int64), garbage(8 * entry.registers * threads)
        launch = np.zeros(14, np.int64)
        launch[[2, 3, 4, 8, 9]] = *(x.ctypes.data for x in (passed, *shuffled, regions)), len(regions)
        _runner()[1](
            self._library.address(name), launch.ctypes.data, registers.ctypes.data, entry.registers, blocks, threads
        )
        if error := launch[10]:
            where = f"`{entry.lines[launch[12]]}` in " if launch[11] else ""
            raise Fault(f"{where}thread {launch[13]} of block {launch[0]} of {name} {_ERRORS[error]}")


def _memory_of(variable, threads):
    memory = garbage(-(-variable.length // 64) * 64 * threads if variable.space == "local" else variable.length)
    if variable.space == "global":
        memory[:] = list(variable.initial.ljust(variable.length, b"\0"))
    return memory
