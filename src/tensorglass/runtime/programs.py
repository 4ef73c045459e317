"""Compiled programs, as a caller sees them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tensorglass.codegen.executables import Allocation
from tensorglass.interpreter.graphs import Interpreter
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.sizes import value_of
from tensorglass.ir.types import TensorType, Type, is_generic
from tensorglass.ir.values import copied
from tensorglass.runtime.arguments import type_of
from tensorglass.runtime.memory_check import check_memory
from tensorglass.runtime.signature import Call, Signature, by_name

_MOST_SPECIALISATIONS = 32


class Program(ABC):
    """Call it with NumPy arrays, by position or by name. It returns an array, or a tuple of them.

    The inputs are never written, and the results are the caller's own. It can be pickled.
    """

    entry: Function
    _remake: Callable[[], "Program"]
    """`compile` sets it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return self._remake, ()

    def __repr__(self) -> str:
        inputs = ", ".join(f"%{self.entry.names[node]}: {node.type}" for node in self.entry.parameters)
        return f"<Program @{self.entry.name}({inputs}) -> {self.entry.result.type}>"

    @abstractmethod
    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any: ...


class TypedProgram(Program):
    def __init__(self, signature: Signature) -> None:
        self.signature, self.entry = signature, signature.entry

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        try:
            return self.run(self.signature.call(inputs, named_inputs))
        except MemoryError as error:
            raise Error(f"there is not enough memory: {error}", self.entry.location) from None

    @abstractmethod
    def run(self, call: Call) -> Any: ...


class InterpretedProgram(TypedProgram):
    def run(self, call: Call) -> Any:
        interpreter = Interpreter(self.signature.module, call.sizes)
        # It holds the largest tensor at the least. NumPy makes a broadcast without a copy.
        made = (
            x for x in self.entry.nodes if x.op not in ("parameter", "constant", "broadcast") or x is self.entry.result
        )
        allocations = [Allocation.of(node, node.type) for node in made if isinstance(node.type, TensorType)]
        check_memory(max((value_of(x.type.bytes, call.sizes) for x in allocations), default=0), allocations, call.sizes)
        return copied(interpreter.call(interpreter.module.entry, *call.arguments))


class GenericProgram(Program):
    """For an entry with open types. It is compiled for each set of types that it is called with."""

    def __init__(self, module: Module, bound: Mapping[str, Any], compile: Callable[[Module], Program]) -> None:
        entry, self._bound = module.entry, bound
        self._open = {entry.names[node]: node for node in entry.parameters if is_generic(node.type)}
        self.entry = replace(entry, parameters=tuple(x for x in entry.parameters if entry.names[x] not in bound))

        @lru_cache(_MOST_SPECIALISATIONS)
        def specialised(types: tuple[Type, ...]) -> Program:
            typed: dict[Node, Type] = dict(zip(self._open.values(), types, strict=True))
            function = entry.mapped(lambda node: replace(node, type=typed[node]) if node in typed else node)
            return compile(replace(module, functions={**module.functions, entry.name: function}))

        self._specialised = specialised

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        given = {**self._bound, **by_name(self.entry, inputs, named_inputs)}
        types = tuple(type_of(name, given[name], node.location) for name, node in self._open.items())
        return self._specialised(types)(*inputs, **named_inputs)
