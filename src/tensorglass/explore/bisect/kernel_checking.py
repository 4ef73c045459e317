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


class _Wrong(Exception):
    pass


class CheckedRun(Interpreter):
    """It ends at the first kernel that is wrong, since all after that is computed from its result."""

    def __init__(self, compilation: Compilation, call: Call, bound: float) -> None:
        super().__init__(compilation.stage("kernels"), call.sizes)
        self._compilation, self._bound = compilation, bound
        self._fused = Interpreter(compilation.stage("fused"), call.sizes)
        self._native = cache(self._alone)
        self.errors: dict[Kernel, float] = {}
        """The largest of each."""
        self.failure: tuple[Kernel, str] | None = None
        self.result: Any = None
        with suppress(_Wrong):
            self.result = self.call(self.module.entry, *call.arguments)

    def evaluate(self, node: Node, *operands: Any) -> Any:
        if node.op != "launch":
            return super().evaluate(node, *operands)
        kernel = self._compilation.stage("kernels").kernels[node.attributes["kernel"].name]
        function = self._fused.module.functions.get(kernel.name)
        expected = self._fused.call(function, *operands) if function else super().evaluate(node, *operands)
        outputs = tuple(map(np.asarray, self._native(kernel)([as_contiguous(np.asarray(x)) for x in operands])))
        actual = outputs if isinstance(expected, tuple) else outputs[0]
        if complaint := complaint_of(actual, expected, self._bound):
            self.failure = kernel, complaint
            raise _Wrong
        self.errors[kernel] = max(
            [self.errors.get(kernel, 0), *(x.error for x in compare_all(actual, expected, np.inf))]
        )
        return actual

    def _alone(self, kernel: Kernel) -> Callable[[Sequence[Any]], Sequence[Any]]:
        compilation, types = self._compilation, [buffer.type for buffer in kernel.outputs]
        parameters = tuple(parameter(number, buffer.type) for number, buffer in enumerate(kernel.inputs))
        type = types[0] if len(types) == 1 else TupleType(tuple(types))
        launch = Node("launch", parameters, {"kernel": Reference(kernel.name)}, type)
        function = Function("alone", parameters, (*parameters, launch), launch)
        module = Module("alone", {function.name: function}, function.name, {kernel.name: kernel})
        backend = backend_for(compilation.options)
        assembly = backend.assemble(module, compilation.assembly.symbols, compilation.trace.schedules)
        executable = assembly.executable(backend.target)
        routine = DEVICES[backend.device](backend.threads).load(executable).load(executable.routines[function.name])
        return lambda operands: routine.run(operands, self.sizes)
