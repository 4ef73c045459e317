"""Running a module with the interpreter, as the back end `interpreter` does."""

from typing import Any

from tensorglass.codegen.executables import Allocation
from tensorglass.compiler import Compilation
from tensorglass.interpreter.graphs import Interpreter
from tensorglass.ir.sizes import value_of
from tensorglass.ir.types import TensorType
from tensorglass.ir.values import copied
from tensorglass.runtime.growth import GrowingInputs
from tensorglass.runtime.memory_check import check_memory
from tensorglass.runtime.signature import Call

_NEED_NO_MEMORY = ("parameter", "constant", "broadcast")
"""NumPy makes a broadcast without a copy."""


class InterpretedCode:
    """A module as it was written, evaluated node by node with NumPy."""

    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self._module = compilation.stage("legal")
        self.growing = GrowingInputs((), self._module.entry.result.type)

    def run(self, call: Call) -> Any:
        self._check_memory(call)
        interpreter = Interpreter(self._module, call.sizes)
        return copied(interpreter.call(interpreter.module.entry, *call.arguments))

    def _check_memory(self, call: Call) -> None:
        """Refuse a call whose largest tensor does not fit into memory. That is a lower bound on what it needs."""
        entry = self._module.entry
        made = (node for node in entry.nodes if node.op not in _NEED_NO_MEMORY or node is entry.result)
        allocations = [Allocation.of(node, node.type) for node in made if isinstance(node.type, TensorType)]
        largest = max((value_of(allocation.type.bytes, call.sizes) for allocation in allocations), default=0)
        check_memory(largest, allocations, call.sizes)
