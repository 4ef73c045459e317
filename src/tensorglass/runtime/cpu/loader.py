"""Loading an executable into this process."""

from collections.abc import Mapping, Sequence

import numpy as np

from tensorglass.codegen.executables import Executable, RoutineABI
from tensorglass.codegen.llvm.toolchain import Library
from tensorglass.ir.dtypes import Array
from tensorglass.ir.sizes import Sizes
from tensorglass.ir.values import as_contiguous
from tensorglass.runtime.cpu.arrays import empty
from tensorglass.runtime.cpu.routines import LoadedRoutine
from tensorglass.runtime.loader import Loader, Routine
from tensorglass.system.memory import on_huge_pages


class HostLoader(Loader):
    """Links an executable's object code into this process. Its constants are NumPy arrays."""

    def __init__(self, executable: Executable, threads: int) -> None:
        super().__init__(executable, "host")
        self._library = Library(executable.code, executable.exports)
        self._threads = threads

    def bind(self, abi: RoutineABI, constants: Mapping[int, Array]) -> Routine:
        return LoadedRoutine(abi, self.executable, self._library, self._threads, constants)

    def to_device(self, array: Array) -> Array:
        return as_contiguous(array)

    def run_initializer(self, routine: Routine, sources: Sequence[Array], known: Sizes) -> list[Array]:
        assert isinstance(routine, LoadedRoutine)
        return routine.run(sources, known, allocate=_on_huge_pages)


def _on_huge_pages(shape: Sequence[int], dtype: np.dtype[np.generic], length: int) -> Array:
    """Allocate on huge pages if possible, since every call streams the weights and would miss in the TLB."""
    memory = on_huge_pages(length)
    return empty(shape, dtype, length) if memory is None else np.ndarray(shape, dtype, memory)
