"""The kinds of device that run executables. Compiling needs none of them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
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
from tensorglass.runtime.programs import Program
from tensorglass.runtime.roofline import Roofline
from tensorglass.system import clock


class Device(ABC):
    """Something that loads executables and runs them. Making one raises an `Error` if this machine has none."""

    def __init__(self, threads: int) -> None:
        self.threads = threads

    @abstractmethod
    def load(self, executable: Executable) -> Loader: ...

    def for_callers(self, program: Program) -> Program:
        return program

    @abstractmethod
    def limits(self) -> Roofline:
        """The FLOPs and the bytes that the machine can do in a second, as measured now."""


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
        device.current()

    def load(self, executable: Executable) -> Loader:
        return DeviceLoader(executable)

    def for_callers(self, program: Program) -> Program:
        return DeviceProgram(program)

    def limits(self) -> Roofline:
        return gpu_limits.measure_roofline(self.threads)


DEVICES: Mapping[str, type[Device]] = {"cpu": Host, "cuda": Gpu}


class DeviceProgram(Program):
    """Its results stay on the GPU if any input was there, and are otherwise NumPy's."""

    def __init__(self, inner: Program) -> None:
        self.inner, self.entry, self._device = inner, inner.entry, device.current()
        self._loans = device.Loans()

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        if (current := device.current()) != self._device:
            raise Error(f"the program is on GPU {self._device}, but GPU {current} is current", self.entry.location)
        given = (*inputs, *named_inputs.values())
        values = map_arrays(given, device.adopted)
        result = self.inner(*values[: len(inputs)], **dict(zip(named_inputs, values[len(inputs) :], strict=True)))
        if any(isinstance(x, DeviceArray) for x in given):  # the caller is our own bridge to PyTorch
            return map_arrays(result, device.placed)
        if any(isinstance(x, DeviceArray) for x in arrays_in(values)):
            self._loans.keep(
                [
                    x
                    for x, ours in zip(everything_in(given), everything_in(values), strict=True)
                    if isinstance(ours, DeviceArray)
                ]
            )
            return map_arrays(result, lambda x: device.placed(x).for_cupy())
        return map_arrays(result, np.asarray)
