"""A program with its inputs, and the ways to make it smaller."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tensorglass.formats.writing import Format, program_format, program_text, writing
from tensorglass.infer.arguments import type_of
from tensorglass.ir.attributes import map_parts
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node, parameter
from tensorglass.ir.types import UNKNOWN, TensorType, TupleType, Type, compatible, map_tensors, tensors_in
from tensorglass.ir.values import arrays_in
from tensorglass.tracing import graph

_OF_THE_WHOLE = ("entry_computation_layout", "input_output_alias", "buffer_donor", "allow_spmd", "control-predecessors")
"""Attributes that describe the entry's signature or name other nodes, and so go stale."""
_SPANS = ("slice", "slice_sizes", "dynamic_slice_sizes")


@dataclass(frozen=True, eq=False)
class Case:
    module: Module
    arguments: Sequence[Any]

    @property
    def size(self) -> int:
        return sum(len(function.nodes) for function in self.module.functions.values())

    @property
    def weight(self) -> tuple[int, int]:
        """It cannot fall for ever."""
        return self.size, sum(self.extents())

    def write(self, path: Path, inputs: Path | None) -> None:
        """`.tg` text holds the inputs itself, as the defaults of its parameters."""
        format = program_format(self.module, path, Format.HLO)
        text = program_text(self._with_defaults() if format is Format.TG else self.module, format)
        if inputs:
            with writing(inputs, Format.NPZ) as file:
                np.savez(file, *arrays_in(tuple(self.arguments)))
        with writing(path, format) as file:
            file.write(text.encode())

    def _with_defaults(self) -> Module:
        values = dict(zip(self.module.entry.parameters, self.arguments, strict=True))
        entry = self.module.entry.mapped(
            lambda x: replace(x, attributes={**x.attributes, "default": values[x]}) if x in values else x
        )
        return _with_function(self.module, entry)

    def only(self, kept: Container[Node], values: Mapping[Node, Any]) -> "Case":
        """Some nodes of the entry. What they need becomes an input, and what they make for no other a result."""
        entry, new, inputs = self.module.entry, dict[Node, Node](), dict[Node, Any]()
        nodes = [node for node in entry.nodes if node in kept and node.op != "parameter"]
        for node in nodes:
            for operand in (x for x in node.operands if x not in new):
                type = type_of("", values[operand], None) if operand.type is UNKNOWN else operand.type
                new[operand] = parameter(len(inputs), type, entry.names[operand], operand.location)
                inputs[new[operand]] = values[operand]
            new[node] = replace(node.with_operands(new[x] for x in node.operands), attributes=_lasting(node.attributes))
        result = graph.pack([new[x] for x in nodes if not any(user in kept for user in entry.users[x])])
        function = replace(entry.with_body(list(inputs), result, new.values()), attributes={})
        return Case(
            _with_function(replace(self.module, attributes=_lasting(self.module.attributes)), function),
            list(inputs.values()),
        )

    def bypassing(self, function: Function, skipped: Container[Node]) -> "Case":
        """Each of some nodes gives way to an operand of its type, if it has one."""

        def instead(node: Node, original: Node) -> Node:
            alike = (x for x in node.operands if original in skipped and compatible(x.type, node.type))
            return next(alike, replace(node, attributes=_lasting(node.attributes)) if node.operands else node)

        originals = iter(function.nodes)
        return Case(
            _with_function(self.module, function.rebuilt(lambda x: instead(x, next(originals)))), self.arguments
        )

    def inside(self, function: Function, arguments: Sequence[Any]) -> "Case":
        """With a function that it calls as the entry."""
        module = replace(self.module, entry_name=function.name, attributes=_lasting(self.module.attributes))
        return Case(_with_function(module, replace(function, is_local=False)), arguments)

    def flattened(self) -> "Case":
        """With a parameter for each element of those that are tuples."""
        entry, inputs = self.module.entry, dict[Node, Any]()

        def given(node: Node, type: Type, value: Any) -> Node:
            if isinstance(type, TupleType):
                return graph.apply("tuple", *(given(node, *pair) for pair in zip(type.elements, value, strict=True)))
            inputs[new := parameter(len(inputs), type, node.name, node.location)] = value
            return new

        new = {
            node: given(node, node.type, value) for node, value in zip(entry.parameters, self.arguments, strict=True)
        }
        for node in (node for node in entry.nodes if node not in new):
            operands = [new[x] for x in node.operands]
            is_known = node.op == "get-tuple-element" and operands[0].op == "tuple"
            new[node] = operands[0].operands[node.attributes["index"]] if is_known else node.with_operands(operands)
        function = entry.with_body(list(inputs), new[entry.result], new.values())
        return Case(
            _with_function(replace(self.module, attributes=_lasting(self.module.attributes)), function),
            list(inputs.values()),
        )

    def extents(self) -> set[int]:
        tensors = (x for f in self.module.functions.values() for node in f.nodes for x in tensors_in(node.type))
        shapes = [*(tensor.shape for tensor in tensors), *(x.shape for x in arrays_in(tuple(self.arguments)))]
        return {extent for shape in shapes for extent in shape if isinstance(extent, int)}

    def resized(self, old: int, new: int) -> "Case":
        """Each axis of one length is cut to another. The result need not be well typed."""

        def cut(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return value
            return value[(*(slice(new if extent == old else None) for extent in value.shape), ...)].copy()

        def tensor(type: TensorType) -> TensorType:
            return replace(type, shape=tuple(new if extent == old else extent for extent in type.shape))

        def node(each: Node) -> Node:
            spans = {
                name: map_parts(each.attributes[name], lambda x: new if x == old else x)
                for name in _SPANS
                if name in each.attributes
            }
            return replace(
                each, type=map_tensors(each.type, tensor), attributes={**map_parts(dict(each.attributes), cut), **spans}
            )

        module = replace(self.module, attributes=_lasting(self.module.attributes))
        module = module.map_functions(lambda function: replace(function.mapped(node), returns=UNKNOWN))
        return Case(module, map_parts(tuple(self.arguments), cut))

    def with_input(self, number: int, change: Callable[[Any], Any]) -> "Case":
        return Case(self.module, [map_parts(x, change) if at == number else x for at, x in enumerate(self.arguments)])


def _lasting(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not name.startswith(_OF_THE_WHOLE)}


def _with_function(module: Module, function: Function) -> Module:
    return replace(module, functions={**module.functions, function.name: function}).pruned()
