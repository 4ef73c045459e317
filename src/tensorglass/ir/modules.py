"""A whole program."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

import numpy as np

from tensorglass.ir.attributes import map_parts, parts_of
from tensorglass.ir.caching import cached_property
from tensorglass.ir.errors import Error
from tensorglass.ir.loops import Kernel
from tensorglass.ir.nodes import Function, Names, Node
from tensorglass.ir.printing import printed
from tensorglass.ir.types import DataType, Type, TypeDefinition
from tensorglass.ir.weights import StoredArray, read_together

_MOST_INSTANCES = 12


@dataclass(frozen=True, eq=False)
class Module:
    """Graph functions, loop kernels and data types by name. One function is the entry."""

    name: str
    functions: Mapping[str, Function]
    entry_name: str
    kernels: Mapping[str, Kernel] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    types: Mapping[str, TypeDefinition] = field(default_factory=dict)

    def __eq__(self, other: object) -> bool:
        """Modules are equal if their text is, constants included."""
        return isinstance(other, Module) and self.text(constants=True) == other.text(constants=True)

    def __hash__(self) -> int:
        return hash((self.name, self.entry_name))

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<Module {self.name} of {len(self.functions)} functions and {len(self.kernels)} kernels>"

    def _repr_svg_(self) -> str:
        """For notebooks."""
        return printed("svg", self)

    @property
    def entry(self) -> Function:
        return self.functions[self.entry_name]

    @cached_property
    def constructors(self) -> Mapping[str, TypeDefinition]:
        return {name: definition for definition in self.types.values() for name in definition.constructors}

    def types_within(self, type: Type) -> list[Type]:
        """The type itself, and all that a value of it may hold."""
        found = [type]
        for whole in found:
            parts = whole.parts
            if isinstance(whole, DataType):
                definition = self.types[whole.name]
                parts = tuple(x for name in definition.constructors for x in definition.fields(name, whole))
                if sum(isinstance(x, DataType) and x.name == whole.name for x in found) > _MOST_INSTANCES:
                    raise Error(f"{type} holds ever larger types", definition.location)
            found += [part for part in dict.fromkeys(parts) if part not in found]
        return found

    def text(self, *, constants: bool = False, annotate: Callable[[Node], str | None] | None = None) -> str:
        """The module as `.tg` text.

        Large constants are only referred to, unless `constants` is set. Whatever `annotate` returns
        for a node is written beside it as a comment.
        """
        return printed("module", self, constants, annotate)

    def hlo(self) -> str:
        """The module as HLO text."""
        return printed("hlo", self)

    def map_functions(self, change: Callable[[Function], Function]) -> Module:
        return replace(self, functions={name: change(function) for name, function in self.functions.items()})

    def cycles(self, roots: Iterable[str] | None = None) -> Iterator[list[Function]]:
        """The functions that `roots` reach (by default, all), in groups that reach one another.

        Each group comes after those that it refers to. This is Tarjan's algorithm.
        """
        open_functions: list[Function] = []
        lowest: dict[str, float] = {}
        stack = [("", 0, iter(self.functions if roots is None else roots))]
        while stack:
            name, position, callees = stack[-1]
            for callee in callees:
                if callee in self.functions and callee not in lowest:
                    lowest[callee] = len(open_functions)
                    stack.append((callee, len(open_functions), iter(self.functions[callee].references)))
                    open_functions.append(self.functions[callee])
                    break
            else:
                stack.pop()
                if not stack:
                    return
                reached = (lowest.get(callee, inf) for callee in self.functions[name].references)
                lowest[name] = min([position, *reached])
                if lowest[name] == position:
                    group, open_functions[position:] = open_functions[position:][::-1], []
                    lowest.update((function.name, inf) for function in group)
                    yield group

    def callees_first(self, roots: Iterable[str] | None = None) -> Iterator[Function]:
        """Each function after those that it refers to, as far as recursion allows."""
        return (function for group in self.cycles(roots) for function in group)

    def recursive_names(self) -> set[str]:
        groups = (group for group in self.cycles() if len(group) > 1 or group[0].name in group[0].references)
        return {function.name for group in groups for function in group}

    def pruned(self) -> Module:
        """Without the functions and kernels that the entry never reaches."""
        functions = {function.name: function for function in self.callees_first([self.entry_name])}
        used = {name for function in functions.values() for name in function.references}
        kernels = {name: kernel for name, kernel in self.kernels.items() if name in used}
        return replace(self, functions=functions, kernels=kernels)

    def with_weights_read(self) -> Module:
        """The same module with a private copy of each weight that still lies in a user's file."""
        nodes = (node for function in self.functions.values() for node in function.nodes)
        stored = [array for node in nodes for array in _stored_arrays(node)]
        if not stored:
            return self
        read_together(stored)

        def with_arrays(node: Node) -> Node:
            if not _stored_arrays(node):
                return node
            attributes = map_parts(node.attributes, lambda x: np.asarray(x) if isinstance(x, StoredArray) else x)
            return replace(node, attributes=attributes)

        return self.map_functions(lambda function: function.mapped(with_arrays))

    def fresh_names(self) -> Names:
        """For new functions and kernels."""
        return Names().take([*self.functions, *self.kernels])


def _stored_arrays(node: Node) -> list[StoredArray]:
    return [part for part in parts_of(node.attributes) if isinstance(part, StoredArray)]
