"""Running a program one native kernel at a time, and holding each to the interpreter on the operands that it gets."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from tensorglass.compiler import Compilation, backend_for
from tensorglass.explore.verification import compare_all, complaint_of
from tensorglass.interpreter.graphs import Interpreter
from tensorglass.ir.attributes import Reference
from tensorglass.ir.loops import Kernel
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node, parameter
from tensorglass.ir.types import TupleType
from tensorglass.ir.values import as_contiguous
from tensorglass.runtime.devices import DEVICES
from tensorglass.runtime.signature import Call


class _WrongKernel(Exception):
    pass


class CheckedRun(Interpreter):
    """A run in which each launch is native, and is compared with the interpreter on the same operands.

    The run ends at the first wrong kernel, since all that follows is computed from its result.
    """

    def __init__(self, compilation: Compilation, call: Call, bound: float) -> None:
        super().__init__(compilation.stage("kernels"), call.sizes)
        self._compilation = compilation
        self._bound = bound
        self._fused = Interpreter(compilation.stage("fused"), call.sizes)
        self._native = cache(self._compile_alone)
        self.errors: dict[Kernel, float] = {}
        """The largest error of each kernel, over all its launches."""
        self.failure: tuple[Kernel, str] | None = None
        self.result: Any = None
        with suppress(_WrongKernel):
            self.result = self.call(self.module.entry, *call.arguments)

    def evaluate(self, node: Node, *operands: Any) -> Any:
        if node.op != "launch":
            return super().evaluate(node, *operands)
        kernel = self._compilation.stage("kernels").kernels[node.attributes["kernel"].name]
        if fusion := self._fused.module.functions.get(kernel.name):
            expected = self._fused.call(fusion, *operands)
        else:  # a user wrote the kernel, so its loops are all that defines it
            expected = super().evaluate(node, *operands)

        arrays = [as_contiguous(np.asarray(operand)) for operand in operands]
        outputs = tuple(map(np.asarray, self._native(kernel)(arrays)))
        actual = outputs if isinstance(expected, tuple) else outputs[0]
        if complaint := complaint_of(actual, expected, self._bound):
            self.failure = kernel, complaint
            raise _WrongKernel
        errors = [comparison.error for comparison in compare_all(actual, expected, np.inf)]
        self.errors[kernel] = max([self.errors.get(kernel, 0), *errors])
        return actual

    def _compile_alone(self, kernel: Kernel) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """Compile a program that does nothing but launch one kernel."""
        compilation = self._compilation
        types = [buffer.type for buffer in kernel.outputs]
        parameters = tuple(parameter(number, buffer.type) for number, buffer in enumerate(kernel.inputs))
        type = types[0] if len(types) == 1 else TupleType(tuple(types))
        launch = Node("launch", parameters, {"kernel": Reference(kernel.name)}, type)
        function = Function("alone", parameters, (*parameters, launch), launch)
        module = Module("alone", {function.name: function}, function.name, {kernel.name: kernel})

        backend = backend_for(compilation.options)
        assembly = backend.assemble(module, compilation.assembly.symbols, compilation.trace.schedules)
        executable = assembly.executable(backend.target)
        device = DEVICES[backend.device](backend.threads)
        routine = device.load(executable).load(executable.routines[function.name])
        return lambda operands: routine.run(operands, self.sizes)
