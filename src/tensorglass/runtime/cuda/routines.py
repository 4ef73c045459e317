"""Calling a routine on a GPU. The host enqueues the kernels, and synchronises only to branch on a result."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from tensorglass.codegen.cuda.cublas import Gemm
from tensorglass.codegen.cuda.kernels import BufferSource, EntryPoint
from tensorglass.codegen.cuda.steps import GraphLaunch, HostBranch, HostCheck, HostLaunch, HostLoop, HostStep
from tensorglass.codegen.executables import Arena, Executable, NewOutputs, RoutineABI
from tensorglass.ir.dtypes import Array
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Sizes, value_of
from tensorglass.runtime.cuda import device
from tensorglass.runtime.cuda.device import DeviceArray, Memory
from tensorglass.runtime.loader import Loader, Routine
from tensorglass.runtime.memory_check import out_of_memory
from tensorglass.runtime.outputs import output_allocator

_MOST_WORKSPACES = 8
_MOST_GRAPHS = 8
"""How many sets of addresses each `GraphLaunch` remembers."""
_MOST_BLOCKS = 2**31 - 1
KernelLookup = Callable[[str], Any]
"""A function from the name of an entry point to CuPy's callable for it."""
_Enqueue = Callable[[], None]


class DeviceLoader(Loader):
    """Loads an executable's PTX and constants onto the current GPU."""

    def __init__(self, executable: Executable) -> None:
        super().__init__(executable, f"GPU {device.current()}")
        (ptx,) = executable.code
        self._kernels = device.load_kernels(ptx)

    def bind(self, abi: RoutineABI, constants: Mapping[int, DeviceArray]) -> Routine:
        device.stream().synchronize()  # since other streams may read the constants
        return DeviceRoutine(abi, self.executable, self._kernels, constants)

    def to_device(self, array: Array) -> DeviceArray:
        return device.placed(array)


class DeviceRoutine:
    """A routine on a GPU, with its constants and a workspace for each stream and thread that calls it."""

    def __init__(
        self, abi: RoutineABI, executable: Executable, kernels: KernelLookup, constants: Mapping[int, DeviceArray]
    ) -> None:
        self.abi = abi
        self.executable = executable
        self.kernels = kernels
        self.constants = constants
        self.new_outputs = NewOutputs(abi)
        self._idle: dict[Hashable, _DeviceWorkspace] = {}

    def run(self, inputs: Sequence[Any], known: Sizes, profile: Array | None = None) -> list[DeviceArray]:
        """Enqueue the work on the current stream, and return its outputs. See `Routine.run`."""
        # A call returns before its work is done, so only later work on the same stream may reuse its arena.
        key = device.stream().ptr, threading.get_ident()
        workspace = self._idle.pop(key, None)
        arguments = list(map(device.placed, inputs))
        try:
            if workspace is None or workspace.known != known:
                del workspace  # so that its memory can serve the next
                workspace = _DeviceWorkspace(self, known)
            outputs = [_new_output(*output) for output in workspace.outputs]
        except MemoryError:  # a GPU does not overcommit, so there is no need to check beforehand
            raise self._out_of_memory(known) from None
        workspace.run([array.memory for array in arguments + outputs], profile)
        if len(self._idle) >= _MOST_WORKSPACES:
            self._idle.clear()
        self._idle[key] = workspace
        new = iter(outputs)
        return [arguments[output] if isinstance(output, int) else next(new) for output in self.abi.outputs]

    def _out_of_memory(self, known: Sizes) -> Error:
        _, output_bytes = self.new_outputs.at(known)
        needed = Arena(self.abi, known, 1).bytes + output_bytes
        return out_of_memory(needed, "the GPU has less", self.abi.allocations, known)


def _new_output(shape: Sequence[int], dtype: np.dtype[np.generic], length: int) -> DeviceArray:
    allocate = output_allocator.get()
    if allocate is None:
        return DeviceArray.empty(shape, dtype)
    output: DeviceArray = allocate(shape, dtype, length)
    return output


class _DeviceWorkspace:
    """The arena and the CUDA graphs for calls with certain sizes, which serve one call at a time."""

    def __init__(self, routine: DeviceRoutine, known: Sizes) -> None:
        abi = routine.abi
        self.known = known
        self.outputs, _ = routine.new_outputs.at(known)
        self._steps = abi.steps
        self._kernels = routine.kernels
        self._executable = routine.executable
        self._symbols = [np.int64(known[symbol]) for symbol in routine.executable.symbols]
        arena = Arena(abi, known, 1)
        memory = device.allocate(arena.bytes)
        self._scratch = memory[arena.shared_at :]
        self._fault: DeviceArray | None = None
        """The word for `FAULT`, once a kernel has needed it."""
        self._slots: list[Memory] = [None] * abi.slots
        for slot, offset in arena.offsets.items():
            length = value_of(abi.temporaries[slot].bytes, known)
            self._slots[slot] = memory[offset : offset + length]
        for slot, constant in routine.constants.items():
            self._slots[slot] = constant.memory
        self._graphs: defaultdict[GraphLaunch, dict[Hashable, Any]] = defaultdict(dict)
        """The graph for each set of external addresses, or None for a set that has been seen only once."""
        self._enqueuers: dict[HostLaunch, list[_Enqueue]] = {}
        self._timers: defaultdict[int, list[Callable[[], float]]] | None = None
        """During a profiled call, a timer for each run of each launch."""

    def run(self, external: Sequence[Memory], profile: Array | None) -> None:
        """Take the routine's steps, given the memory of its inputs and its new outputs."""
        self._timers = None if profile is None else defaultdict(list)
        self._slots[: len(external)] = external
        self._run_steps(self._steps)
        self._slots[: len(external)] = [None] * len(external)  # so as not to keep the caller's arrays alive
        self._check_fault()
        if profile is not None and self._timers:
            for number, timers in self._timers.items():
                seconds = sum(timer() for timer in timers)
                profile[number] += len(timers), int(1e9 * seconds)

    def _run_steps(self, steps: Sequence[HostStep]) -> None:
        for step in steps:
            match step:
                case HostLaunch():
                    self._launch(step)
                case GraphLaunch():
                    self._launch_graph(step)
                case HostLoop(test, condition, body):
                    self._run_steps(test)
                    while self._holds(condition):
                        self._run_steps(body)
                        self._run_steps(test)
                case HostBranch(selector, branches):
                    self._run_steps(branches[self._selected(selector, len(branches))])
                case HostCheck(condition, fault) if not self._holds(condition):
                    raise self._executable.error(fault)

    def _holds(self, condition: int) -> bool:
        self._check_fault()
        return bool(device.download(self._slots[condition])[0])

    def _selected(self, selector: int, count: int) -> int:
        """The number of the branch to take: the first for a true predicate, the last for an index out of range."""
        raw = device.download(self._slots[selector])
        is_predicate = raw.size == 1
        chosen = not raw[0] if is_predicate else raw.view(np.uint32)[0]
        return min(int(chosen), count - 1)

    def _check_fault(self) -> None:
        """Raise the error of a failed bounds check. Only users' kernels have any, so other programs never wait here."""
        if self._fault is not None and (fault := int(self._fault)):
            raise self._executable.error(fault)

    def _launch_graph(self, step: GraphLaunch) -> None:
        """Replay a CUDA graph, or else launch its kernels one by one.

        A graph has its addresses built in. So one is captured only when the same addresses come a
        second time, as they do from a memory pool. The least recently used is evicted.
        """

        def launch_each() -> None:
            for launch in step.launches:
                self._launch(launch)

        graphs = self._graphs[step]
        addresses = tuple(self._slots[slot].data.ptr for slot in step.external_slots)
        if self._timers is None and addresses in graphs:
            graph = graphs.pop(addresses) or device.capture(launch_each)
            graphs[addresses] = graph
            graph.launch()
            return
        if len(graphs) >= _MOST_GRAPHS:
            del graphs[next(iter(graphs))]
        launch_each()
        graphs.setdefault(addresses)

    def _launch(self, launch: HostLaunch) -> None:
        if launch not in self._enqueuers:
            self._enqueuers[launch] = self._make_enqueuers(launch)
        timing = nullcontext() if self._timers is None else device.timing(self._timers[launch.number])
        with timing:
            for enqueue in self._enqueuers[launch]:
                enqueue()

    def _make_enqueuers(self, launch: HostLaunch) -> list[_Enqueue]:
        """Closures that enqueue a launch, with all worked out but the addresses of the slots.

        None refers to `self`, since that cycle would delay freeing the arena.
        """
        slots = self._slots
        known = self.known
        gemm = launch.gemm
        if launch.entry_points is None:
            source, target = launch.slots
            return [lambda: device.copy(slots[target], slots[source])]
        if gemm and gemm.is_supported(known):
            return [lambda: _call_cublas(gemm, [slots[slot] for slot in launch.slots], known)]
        # Empty grids are left out, since CuPy would start one block in place of none.
        return [self._kernel_enqueuer(entry, launch) for entry in launch.entry_points if value_of(entry.blocks, known)]

    def _kernel_enqueuer(self, entry: EntryPoint, launch: HostLaunch) -> _Enqueue:
        kernel = self._kernels(entry.name)
        blocks = value_of(entry.blocks, self.known)
        if blocks > _MOST_BLOCKS:
            raise Error(f"the kernel {entry.name} would take {blocks:,} blocks, and a GPU has {_MOST_BLOCKS:,}")
        slots = self._slots
        template = [self._argument(source, launch) for source in entry.buffers] + self._symbols

        def enqueue() -> None:
            arguments = [slots[argument] if type(argument) is int else argument for argument in template]
            kernel((blocks,), (entry.threads,), arguments)

        return enqueue

    def _argument(self, source: BufferSource, launch: HostLaunch) -> int | Memory:
        """The memory for a pointer argument, or the number of the slot that will have it."""
        if isinstance(source, int):
            return launch.slots[source]
        if source is not None:
            start = value_of(source.start, self.known)
            return self._scratch[start : start + value_of(source.length, self.known)]
        if self._fault is None:
            self._fault = device.placed(np.zeros((), np.int64))
        return self._fault.memory


def _call_cublas(gemm: Gemm, buffers: Sequence[Memory], known: Sizes) -> None:
    matrices = []
    for matrix in gemm.matrices:
        memory = buffers[matrix.buffer][value_of(matrix.start, known) :]
        leading_dimension = value_of(matrix.leading_dimension, known)
        matrices.append((memory, matrix.dtype, leading_dimension, value_of(matrix.batch_stride, known)))
    extents = [value_of(extent, known) for extent in gemm.extents]
    device.multiply(extents, [matrix.is_transposed for matrix in gemm.matrices[:2]], matrices)
