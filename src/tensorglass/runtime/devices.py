"""The kinds of device that run executables. Compiling needs none of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorglass.codegen.executables import Executable
from tensorglass.ir.errors import Error
from tensorglass.ir.values import arrays_in, everything_in, map_arrays
from tensorglass.runtime.cpu import limits as cpu_limits
from tensorglass.runtime.cpu.loader import HostLoader
from tensorglass.runtime.cuda import device
from tensorglass.runtime.cuda import limits as gpu_limits
from tensorglass.runtime.cuda.device import DeviceArray
from tensorglass.runtime.cuda.routines import DeviceLoader
from tensorglass.runtime.loader import Loader
from tensorglass.runtime.roofline import Roofline
from tensorglass.system import clock

Caller = Callable[[Sequence[Any], Mapping[str, Any]], Any]
"""A call of a program, with its inputs by position and by name."""


class Device(ABC):
    """Something that loads executables and runs them. Making one raises an `Error` if this machine has none."""

    def __init__(self, threads: int) -> None:
        self.threads = threads

    @abstractmethod
    def load(self, executable: Executable) -> Loader: ...

    def adopted(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """A caller's arrays in the form that this device's code takes."""
        return values

    def for_callers(self, call: Caller) -> Caller:
        """Wrap a call so that it converts between users' arrays and this device's, in both directions."""
        return call

    @abstractmethod
    def limits(self) -> Roofline:
        """Measure the device's peak FLOP rate and memory bandwidth."""


class Host(Device):
    """This machine's own processor."""

    def __init__(self, threads: int) -> None:
        if not clock.IS_AVAILABLE:
            raise Error("native code needs Linux or macOS", None, ['the back end "interpreter" runs anywhere'])
        super().__init__(threads)

    def load(self, executable: Executable) -> Loader:
        return HostLoader(executable, self.threads)

    def limits(self) -> Roofline:
        return cpu_limits.measure_roofline(self.threads)


class Gpu(Device):
    """The NVIDIA GPU that is current."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._number = device.current()
        self._loans = device.Loans()

    def load(self, executable: Executable) -> Loader:
        return DeviceLoader(executable)

    def adopted(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        if (current := device.current()) != self._number:
            raise Error(f"the program is on GPU {self._number}, but GPU {current} is current")
        return tuple(map_arrays(values, device.adopted))

    def for_callers(self, call: Caller) -> Caller:
        """Results stay on the GPU if any input was there, and are otherwise NumPy's."""

        def call_with_arrays(inputs: Sequence[Any], named: Mapping[str, Any]) -> Any:
            given = (*inputs, *named.values())
            values = self.adopted(given)
            by_position = values[: len(inputs)]
            by_name = dict(zip(named, values[len(inputs) :], strict=True))
            result = call(by_position, by_name)
            if any(isinstance(value, DeviceArray) for value in given):  # the caller is our own bridge to PyTorch
                return map_arrays(result, device.placed)
            if not any(isinstance(array, DeviceArray) for array in arrays_in(values)):
                return map_arrays(result, np.asarray)
            # Kernels run asynchronously, so the caller's GPU arrays must outlive this call.
            pairs = zip(everything_in(given), everything_in(values), strict=True)
            self._loans.keep([theirs for theirs, ours in pairs if isinstance(ours, DeviceArray)])
            return map_arrays(result, lambda array: device.placed(array).for_cupy())

        return call_with_arrays

    def limits(self) -> Roofline:
        return gpu_limits.measure_roofline(self.threads)


DEVICES: Mapping[str, type[Device]] = {"cpu": Host, "cuda": Gpu}
