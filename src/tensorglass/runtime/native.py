"""A program whose tensor work is all native. Most are one routine, and the driver leads the others."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Protocol

import numpy as np

from tensorglass.codegen.assembly import Assembly
from tensorglass.codegen.executables import Arena
from tensorglass.interpreter.driver import Driver
from tensorglass.ir.attributes import map_parts
from tensorglass.ir.dtypes import Array
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.sizes import Sizes
from tensorglass.ir.specialisation import specialise_node
from tensorglass.ir.types import TensorType
from tensorglass.ir.values import arrays_in, copied, plainly_laid_out
from tensorglass.kernels.memory.plans import Copy, Launch
from tensorglass.primitives import OPS
from tensorglass.primitives.context import OpContext
from tensorglass.primitives.op import Category
from tensorglass.runtime.loader import Loader, Routine
from tensorglass.runtime.programs import TypedProgram
from tensorglass.runtime.signature import Call, Signature, assemble


@dataclass(frozen=True)
class Timing:
    action: Launch | Copy | Node
    """A node is a library step."""
    calls: int
    seconds: float
    library: str | None = None
    """The one that did the work, if it was not our own code."""


class _NativeDriver(Driver):
    """For one call. Apart from library steps it only passes values around, and never computes an element."""

    def __init__(self, module: Module, routines: Mapping[str, Routine], known: Sizes, profile: Array | None) -> None:
        super().__init__()
        self.module, self.routines, self.known, self.profile = module, routines, known, profile
        self.library_times: defaultdict[Node, list[float]] = defaultdict(list)

    def evaluate(self, node: Node, *operands: Any) -> Any:
        ctx = OpContext(node, self.module)
        if ctx.op.category is Category.LIBRARY:
            return self._library_step(node, operands)
        assert ctx.op.category is Category.STRUCTURE, f"{node} was left out of native code"
        value = ctx.op.reference(ctx, *operands)
        return map_parts(value, plainly_laid_out) if node.op == "constant" else value

    def _library_step(self, node: Node, operands: Sequence[Array]) -> Array:
        start = time.perf_counter()
        with np.errstate(all="ignore"):
            result = plainly_laid_out(OPS[node.op].reference(OpContext(specialise_node(node, self.known)), *operands))
        if self.profile is not None:
            self.library_times[node].append(time.perf_counter() - start)
        return result

    def shortcut(self, function: Function) -> Callable[[Sequence[Any]], Any] | None:
        if function.name not in self.routines:
            return None

        def run(arguments: Sequence[Any]) -> Any:
            inputs = list(arrays_in(tuple(arguments)))
            return assemble(
                function.result.type, iter(self.routines[function.name].run(inputs, self.known, self.profile))
            )

        return run


class Details(Protocol):
    """A program from the cache is compiled again when these are asked for."""

    @property
    def fused(self) -> Module: ...

    @property
    def assembly(self) -> Assembly[Any]: ...


class NativeProgram(TypedProgram):
    def __init__(self, loader: Loader, signature: Signature, threads: int, details: Details) -> None:
        super().__init__(signature)
        self._loader, self.threads, self.details = loader, threads, details
        executable = self.executable = loader.executable
        self._routines = {name: self._loader.load(routine) for name, routine in executable.routines.items()}
        self._whole, self._result = self._routines.get(self.entry.name), executable.result
        self._takes_tensors = all(isinstance(node.type, TensorType) for node in self.entry.parameters)

    def run(self, call: Call) -> Any:
        if not self._whole:
            return copied(self._driven(call, None)[0])  # the driver may hand on an input or a constant
        inputs = call.arguments if self._takes_tensors else list(arrays_in(tuple(call.arguments)))
        outputs = self._whole.run(inputs, call.sizes)
        return outputs[0] if isinstance(self._result, TensorType) else assemble(self._result, iter(outputs))

    def _driven(self, call: Call, profile: Array | None) -> tuple[Any, _NativeDriver]:
        driver = _NativeDriver(module := self.details.assembly.module, self._routines, call.sizes, profile)
        return driver.call(module.entry, *call.arguments), driver

    def profile(self, call: Call, runs: int) -> list[Timing]:
        """The median over some runs of the time in each launch and each library step."""
        assembly = self.details.assembly
        records = np.zeros((runs, assembly.timed, 2), np.int64)
        drivers = [self._driven(call, record)[1] for record in records]
        each = zip(assembly.launches, np.median(records, axis=0), strict=False)
        timings = [
            Timing(
                x,
                int(calls),
                nanoseconds / 1e9,
                assembly.library_for(x.kernel, call.sizes) if isinstance(x, Launch) else None,
            )
            for x, (calls, nanoseconds) in each
        ]
        for node, times in drivers[0].library_times.items():
            seconds = median(sum(driver.library_times[node]) for driver in drivers)
            timings.append(Timing(node, len(times), seconds, "NumPy"))
        return timings

    def arena_bytes(self, known: Sizes) -> int:
        return sum(Arena(routine, known, self.threads).bytes for routine in self.executable.routines.values())
