"""Calling a routine on the CPU: one arena, one frame and one native call.

A tiny call takes a few microseconds, most of them in `LoadedRoutine.run`, so measure any change to it.
"""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorglass.codegen.cpu.frames import Word
from tensorglass.codegen.executables import Arena, Executable, RoutineABI
from tensorglass.codegen.llvm.toolchain import Library
from tensorglass.ir.dtypes import Array
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Sizes
from tensorglass.kernels.memory.arena import ALIGNMENT
from tensorglass.runtime.cpu.threads import MAIN_THREAD, borrow_team, give_back
from tensorglass.runtime.memory_check import check_memory
from tensorglass.runtime.outputs import Allocator, output_allocator

_WORTH_ALIGNING = 4096
_MOST_OVERSIZE = 4
"""How many times larger than needed an arena may be and still be reused."""
_TEAM, _SPREAD, _PROFILE, _FAULT = map(int, (Word.TEAM, Word.SPREAD, Word.PROFILE, Word.FAULT))  # enums are slow
_DATA_POINTER = object.__basicsize__
"""The offset of an array's data pointer, which in NumPy's C interface is the first field after the header."""
_word_at = ctypes.c_int64.from_address


def address_of(array: Array) -> int:
    """The address of an array's data. `array.ctypes.data` takes ten times as long."""
    return _word_at(id(array) + _DATA_POINTER).value


def empty(shape: Sequence[int], dtype: np.dtype[np.generic], length: int) -> Array:
    """An uninitialised array of `length` bytes. A large one starts on a cache line, so that no vector straddles two."""
    if length < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    memory = np.empty(length + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % ALIGNMENT)


class Workspace:
    """The arena and the frame for calls with certain sizes, which serve one call at a time.

    It reuses the `spare` arena of an earlier workspace if that is about the right size, since fresh pages are slow.
    """

    def __init__(self, abi: RoutineABI, first_slot: int, known: Sizes, threads: int, spare: Array | None) -> None:
        self.known = known
        self.outputs = abi.new_outputs(known)
        arena = Arena(abi, known, threads)
        output_bytes = sum(length for _, _, length in self.outputs)
        if spare is not None and arena.bytes <= spare.size <= _MOST_OVERSIZE * arena.bytes:
            check_memory(output_bytes, abi.allocations, known)
            self.memory = spare
        else:
            check_memory(arena.bytes + output_bytes, abi.allocations, known)
            self.memory = empty([arena.bytes], np.dtype(np.uint8), arena.bytes)
        frame = self.frame = (ctypes.c_int64 * (first_slot + abi.slots))()
        self.address = ctypes.addressof(frame)
        base = address_of(self.memory)
        frame[Word.SHARED] = base + arena.shared_at
        frame[Word.PRIVATE] = base + arena.private_at
        frame[Word.PRIVATE_BYTES] = arena.private
        frame[Word.MAIN_THREAD] = ctypes.addressof(MAIN_THREAD)
        for slot, offset in arena.offsets.items():
            frame[first_slot + slot] = base + offset


class LoadedRoutine:
    """A routine in this process, with its constants and a pool of workspaces for concurrent calls."""

    def __init__(
        self,
        abi: RoutineABI,
        executable: Executable,
        library: Library,
        threads: int,
        constants: Mapping[int, Array],
    ) -> None:
        self._abi = abi
        self._executable = executable
        self._library = library  # which keeps the code loaded
        self._threads = threads
        self._constants = constants
        self._native = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(library.address(abi.name))  # releases the GIL
        self._first_slot = len(Word) + len(executable.symbols)
        """The word of the frame that has the address of slot 0."""
        self._donations = [(position, output) for position, output in enumerate(abi.outputs) if isinstance(output, int)]
        """The position of each output that is computed in place, with that of its input."""
        self._idle: list[Workspace] = []

    def run(
        self, inputs: Sequence[Array], known: Sizes, profile: Array | None = None, allocate: Allocator | None = None
    ) -> list[Array]:
        """Compute the outputs, in arrays from `allocate` if that is given. See `Routine.run`."""
        workspace = self.workspace(known)
        allocate = allocate or output_allocator.get() or empty
        outputs = [allocate(*output) for output in workspace.outputs]
        addresses: list[Any] = [*map(address_of, inputs), *map(address_of, outputs)]
        frame = workspace.frame
        first = self._first_slot
        frame[first : first + len(addresses)] = addresses
        frame[_PROFILE] = 0 if profile is None else address_of(profile)
        if not self._abi.is_parallel:
            is_interrupted = self._native(workspace.address)
        else:
            team = borrow_team(self._threads)
            frame[_TEAM], frame[_SPREAD] = team.address, team.spread
            try:
                is_interrupted = self._native(workspace.address)
            finally:
                give_back(team)
        if is_interrupted:
            _raise_interruption(frame)
        if fault := frame[_FAULT]:
            raise self._executable.error(fault)
        self._idle.append(workspace)  # only after a clean call, so its frame never needs resetting
        for position, donated in self._donations:
            outputs.insert(position, inputs[donated])
        return outputs

    def workspace(self, known: Sizes) -> Workspace:
        """Take an idle workspace, or make one. One for other sizes is replaced, so arenas do not pile up."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            spare = None
        else:
            if workspace.known is known or workspace.known == known:
                return workspace
            spare = workspace.memory
        workspace = Workspace(self._abi, self._first_slot, known, self._threads, spare)
        workspace.frame[len(Word) : self._first_slot] = [known[symbol] for symbol in self._executable.symbols]
        for slot, array in self._constants.items():
            workspace.frame[self._first_slot + slot] = address_of(array)
        return workspace


def _raise_interruption(frame: ctypes.Array[ctypes.c_int64]) -> None:
    """Raise the exception that a signal handler raised during the call, which native code left in the frame."""
    if not frame[Word.EXCEPTION]:
        raise Error("a signal handler forked during this call, and its threads stayed with the parent")
    exception = map(ctypes.c_void_p, frame[Word.EXCEPTION : len(Word)])
    ctypes.pythonapi.PyErr_Restore(*exception)  # ctypes finds the exception set, and raises it
