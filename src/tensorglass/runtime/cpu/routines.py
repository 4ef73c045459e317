"""Running one plan as native code: one arena, one frame and one call."""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorglass.codegen.cpu.frames import Word
from tensorglass.codegen.executables import Arena, Executable, RoutineABI
from tensorglass.codegen.llvm.toolchain import Library
from tensorglass.ir.dtypes import Array
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Sizes, value_of
from tensorglass.kernels.memory.arena import ALIGNMENT
from tensorglass.runtime.cpu.threads import MAIN_THREAD, borrow_team, give_back
from tensorglass.runtime.memory_check import check_memory
from tensorglass.runtime.outputs import output_allocator

Allocate = Callable[[Sequence[int], np.dtype[np.generic], int], Array]
_WORTH_ALIGNING = 4096
_TEAM, _SPREAD, _PROFILE, _FAULT = map(int, (Word.TEAM, Word.SPREAD, Word.PROFILE, Word.FAULT))  # enums are slow
_word_at, _DATA = ctypes.c_int64.from_address, object.__basicsize__


def address_of(array: Array) -> int:
    """In NumPy's C interface it is the first field of an array. `array.ctypes.data` takes ten times as long."""
    return _word_at(id(array) + _DATA).value


def empty(shape: Sequence[int], dtype: np.dtype[np.generic], length: int) -> Array:
    """An array of `length` bytes. A large one starts on a cache line, so that no vector straddles two."""
    if length < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    memory = np.empty(length + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % ALIGNMENT)


class Workspace:
    """The memory for calls with certain sizes, one call at a time."""

    def __init__(self, routine: RoutineABI, first: int, known: Sizes, threads: int, memory: Array | None) -> None:
        """It takes over the `memory` of an earlier one if that is not much too large, since fresh pages are slow."""
        self.known, arena = known, Arena(routine, known, threads)
        fits = memory is not None and arena.bytes <= memory.size <= 4 * arena.bytes
        made = (type for type in routine.outputs if not isinstance(type, int))
        shapes = [([value_of(size, known) for size in type.shape], type.dtype.numpy) for type in made]
        self.outputs = [(shape, dtype, math.prod(shape) * dtype.itemsize) for shape, dtype in shapes]
        check_memory(arena.bytes * (not fits) + sum(length for *_, length in self.outputs), routine.allocations, known)
        self.memory = memory if memory is not None and fits else empty([arena.bytes], np.dtype(np.uint8), arena.bytes)
        frame = self.frame = (ctypes.c_int64 * (first + routine.slots))()
        self.address, base = ctypes.addressof(frame), address_of(self.memory)
        frame[Word.SHARED], frame[Word.PRIVATE] = base + arena.shared_at, base + arena.private_at
        frame[Word.PRIVATE_BYTES] = arena.private
        frame[Word.MAIN_THREAD] = ctypes.addressof(MAIN_THREAD)
        for slot, offset in arena.offsets.items():
            frame[first + slot] = base + offset


class LoadedRoutine:
    def __init__(
        self,
        routine: RoutineABI,
        executable: Executable,
        library: Library,
        threads: int,
        constants: Mapping[int, Array],
    ) -> None:
        self._routine, self._executable, self._library, self._constants = routine, executable, library, constants
        self._threads = threads
        self._run = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(library.address(routine.name))  # releases the GIL
        self._first = len(Word) + len(executable.symbols)
        self._in_place = [(at, x) for at, x in enumerate(routine.outputs) if isinstance(x, int)]
        self._idle: list[Workspace] = []

    def run(
        self, inputs: Sequence[Array], known: Sizes, profile: Array | None = None, allocate: Allocate | None = None
    ) -> list[Array]:
        workspace = self.workspace(known)
        allocate = allocate or output_allocator.get() or empty
        outputs = [allocate(*output) for output in workspace.outputs]
        addresses: list[Any] = [*map(address_of, inputs), *map(address_of, outputs)]
        frame, first = workspace.frame, self._first
        frame[first : first + len(addresses)] = addresses
        frame[_PROFILE] = 0 if profile is None else address_of(profile)
        if not self._routine.is_parallel:
            is_interrupted = self._run(workspace.address)
        else:
            team = borrow_team(self._threads)
            frame[_TEAM], frame[_SPREAD] = team.address, team.spread
            try:
                is_interrupted = self._run(workspace.address)
            finally:
                give_back(team)
        if is_interrupted:
            _raise_interruption(frame)
        if number := frame[_FAULT]:
            fault = self._executable.faults[number - 1]
            raise Error(fault.message, fault.location)
        self._idle.append(workspace)
        for position, donated in self._in_place:
            outputs.insert(position, inputs[donated])
        return outputs

    def workspace(self, known: Sizes) -> Workspace:
        """One for other sizes is dropped, so a server that sees many shapes holds no arena for each."""
        try:
            if (workspace := self._idle.pop()).known is known or workspace.known == known:
                return workspace
            memory = workspace.memory
        except IndexError:
            memory = None
        workspace = Workspace(self._routine, self._first, known, self._threads, memory)
        workspace.frame[len(Word) : self._first] = [known[symbol] for symbol in self._executable.symbols]
        for slot, array in self._constants.items():
            workspace.frame[self._first + slot] = address_of(array)
        return workspace


def _raise_interruption(frame: ctypes.Array[ctypes.c_int64]) -> None:
    if not frame[Word.EXCEPTION]:
        raise Error("a signal handler forked during this call, and its threads stayed with the parent")
    exception = map(ctypes.c_void_p, frame[Word.EXCEPTION : len(Word)])
    ctypes.pythonapi.PyErr_Restore(*exception)  # ctypes finds the exception set, and raises it
