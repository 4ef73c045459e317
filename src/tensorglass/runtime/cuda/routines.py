"""Running one plan on a GPU. The host starts the kernels, and waits only where it must decide something."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from tensorglass.codegen.cuda.cublas import Product
from tensorglass.codegen.cuda.kernels import Function, Span
from tensorglass.codegen.cuda.steps import Choose, Launch, Repeat, Require, Step, Stretch
from tensorglass.codegen.executables import Arena, Executable, RoutineABI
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
"""For each stretch."""
_MOST_BLOCKS = 2**31 - 1
Kernels = Callable[[str], Any]


class DeviceLoader(Loader):
    def __init__(self, executable: Executable) -> None:
        super().__init__(executable, f"GPU {device.current()}")
        self._kernels = device.load_kernels(executable.code)

    def routine(self, abi: RoutineABI, constants: Mapping[int, DeviceArray]) -> Routine:
        device.stream().synchronize()  # since other streams may read the constants
        return DeviceRoutine(abi, self.executable, self._kernels, constants)

    def placed(self, array: Array) -> DeviceArray:
        return device.placed(array)


class DeviceRoutine:
    def __init__(
        self, abi: RoutineABI, executable: Executable, kernels: Kernels, constants: Mapping[int, DeviceArray]
    ) -> None:
        self.abi, self.executable, self.kernels, self.constants = abi, executable, kernels, constants
        self._idle: dict[Hashable, _Workspace] = {}

    def run(self, inputs: Sequence[Any], known: Sizes, profile: Array | None = None) -> list[DeviceArray]:
        # A call returns before its work is done, so only later work on the same stream may reuse its arena.
        key = device.stream().ptr, threading.get_ident()
        workspace = self._idle.pop(key, None)
        given = list(map(device.placed, inputs))
        try:
            if workspace is None or workspace.known != known:
                del workspace  # so that its memory can serve the next
                workspace = _Workspace(self, known)
            made = [_new_output(*output) for output in workspace.outputs]
        except MemoryError:  # a GPU grants no memory that it does not have
            outputs = sum(value_of(x.bytes, known) for x in self.abi.outputs if not isinstance(x, int))
            needed = Arena(self.abi, known, 1).bytes + outputs
            raise out_of_memory(needed, "the GPU has less", self.abi.allocations, known) from None
        workspace.run([array.memory for array in given + made], profile)
        if len(self._idle) >= _MOST_WORKSPACES:
            self._idle.clear()
        self._idle[key], new = workspace, iter(made)
        return [given[x] if isinstance(x, int) else next(new) for x in self.abi.outputs]


def _new_output(shape: Sequence[int], dtype: np.dtype[np.generic]) -> DeviceArray:
    allocate = output_allocator.get()
    if allocate is None:
        return DeviceArray.empty(shape, dtype)
    output: DeviceArray = allocate(shape, dtype, math.prod(shape) * dtype.itemsize)
    return output


class _Workspace:
    """The arena and the graphs for calls with certain sizes, one call at a time."""

    def __init__(self, routine: DeviceRoutine, known: Sizes) -> None:
        abi, self.known = routine.abi, known
        self._steps, self._kernels, self._faults = abi.steps, routine.kernels, routine.executable.faults
        self._symbols = [np.int64(known[symbol]) for symbol in routine.executable.symbols]
        arena = Arena(abi, known, 1)
        memory = device.allocate(arena.bytes)
        self._scratch = memory[arena.shared_at :]
        self._fault: DeviceArray | None = None
        self._slots: list[Memory] = [None] * abi.slots
        for slot, offset in arena.offsets.items():
            self._slots[slot] = memory[offset : offset + value_of(abi.temporaries[slot].bytes, known)]
        for slot, constant in routine.constants.items():
            self._slots[slot] = constant.memory
        types = (type for type in abi.outputs if not isinstance(type, int))
        self.outputs = [([value_of(size, known) for size in type.shape], type.dtype.numpy) for type in types]
        self._graphs: defaultdict[Stretch, dict[Hashable, Any]] = defaultdict(dict)
        self._starts: dict[Launch, list[Callable[[], None]]] = {}
        self._spans: defaultdict[int, list[Callable[[], float]]] | None = None

    def run(self, outside: Sequence[Memory], profile: Array | None) -> None:
        self._slots[: len(outside)], self._spans = outside, None if profile is None else defaultdict(list)
        self._take(self._steps)
        self._slots[: len(outside)] = [None] * len(outside)
        self._need_no_fault()
        for number, spans in (self._spans or {}).items():
            assert profile is not None
            profile[number] += len(spans), int(1e9 * sum(span() for span in spans))

    def _take(self, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case Launch():
                    self._launch(step)
                case Stretch():
                    self._stretch(step)
                case Repeat(test, condition, body):
                    while self._holds(test, condition):
                        self._take(body)
                case Choose(selector, branches):
                    value = device.download(self._slots[selector])
                    chosen = int(not value[0] if value.size == 1 else value.view(np.uint32)[0])
                    self._take(branches[min(chosen, len(branches) - 1)])
                case Require(condition, fault) if not self._holds((), condition):
                    raise self._error(fault)

    def _holds(self, test: Sequence[Step], condition: int) -> bool:
        self._take(test)
        self._need_no_fault()
        return bool(device.download(self._slots[condition])[0])

    def _need_no_fault(self) -> None:
        """Only written kernels with guards have any, so other programs never wait here."""
        if self._fault is not None and (number := int(self._fault)):
            raise self._error(number)

    def _error(self, number: int) -> Error:
        return Error(self._faults[number - 1].message, self._faults[number - 1].location)

    def _stretch(self, stretch: Stretch) -> None:
        """A graph holds addresses, so one is made for those that come a second time, as they do from a pool."""

        def launch_each() -> None:
            for launch in stretch.launches:
                self._launch(launch)

        graphs, key = self._graphs[stretch], tuple(self._slots[slot].data.ptr for slot in stretch.outside)
        if self._spans is None and key in graphs:
            graphs[key] = graphs.pop(key) or device.captured(launch_each)
            graphs[key].launch()
            return
        if len(graphs) >= _MOST_GRAPHS:
            del graphs[next(iter(graphs))]
        launch_each()
        graphs.setdefault(key)

    def _launch(self, launch: Launch) -> None:
        if launch not in self._starts:
            self._starts[launch] = self._prepared(launch)
        with nullcontext() if self._spans is None else device.timing(self._spans[launch.number]):
            for start in self._starts[launch]:
                start()

    def _prepared(self, launch: Launch) -> list[Callable[[], None]]:
        """With all worked out but the addresses of the slots. None refers to the workspace, which can then be freed."""
        slots, known, product = self._slots, self.known, launch.product
        if launch.functions is None:
            return [lambda: device.copy(slots[launch.slots[1]], slots[launch.slots[0]])]
        if product and product.suits(known):
            return [lambda: _call_cublas(product, [slots[slot] for slot in launch.slots], known)]
        # CuPy would start one block in place of none.
        return [self._start(x, launch) for x in launch.functions if value_of(x.blocks, known)]

    def _start(self, function: Function, launch: Launch) -> Callable[[], None]:
        kernel, blocks, slots = self._kernels(function.name), value_of(function.blocks, self.known), self._slots
        if blocks > _MOST_BLOCKS:
            raise Error(f"the kernel {function.name} would take {blocks:,} blocks, and a GPU has {_MOST_BLOCKS:,}")
        arguments = [
            launch.slots[x] if isinstance(x, int) else self._extra(x) for x in function.buffers
        ] + self._symbols
        return lambda: kernel((blocks,), (function.threads,), [slots[x] if type(x) is int else x for x in arguments])

    def _extra(self, span: Span | None) -> Memory:
        if span:
            start = value_of(span.start, self.known)
            return self._scratch[start : start + value_of(span.length, self.known)]
        if self._fault is None:
            self._fault = device.placed(np.zeros((), np.int64))
        return self._fault.memory


def _call_cublas(product: Product, buffers: Sequence[Memory], known: Sizes) -> None:
    matrices = [
        (buffers[x.buffer][value_of(x.start, known) :], x.dtype, value_of(x.leading, known), value_of(x.step, known))
        for x in product.matrices
    ]
    counts = [value_of(count, known) for count in product.counts]
    device.multiply(counts, [x.is_transposed for x in product.matrices[:2]], matrices)
