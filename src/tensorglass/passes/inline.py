"""Flattening calls, and shedding what only XLA needs: layouts, copies and its own attributes."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

from tensorglass.formats.hlo.source_map import SourceMap
from tensorglass.ir.attributes import Reference, references_in
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node, parameter
from tensorglass.ir.types import TupleType, without_layouts
from tensorglass.passes.merges import Merged, ignore
from tensorglass.primitives import OPS
from tensorglass.primitives.op import Category
from tensorglass.primitives.structure import CALLEE
from tensorglass.tracing import graph

_Copying = Generator[tuple[Function, Sequence[Node]], Node, Node]
"""It yields each call, and is sent the result."""


def inline(module: Module, merged: Merged = ignore) -> Module:
    """Only recursive calls remain. A node's location becomes the line of the user's program, if the dump names it."""
    inliner = _Inliner(module, merged)
    functions = list(module.callees_first([module.entry_name]))
    uses = (node for function in functions for node in function.nodes if node.op not in CALLEE)
    kept = {module.entry_name, *inliner.recursive, *(name for node in uses for name in references_in(node.attributes))}
    inliner.flattened = {x.name: inliner.function(x) for x in functions if x.name in kept}
    return replace(module, functions=inliner.flattened | inliner.branches(), attributes={}).pruned()


class _Inliner:
    def __init__(self, module: Module, merged: Merged) -> None:
        self.module, self.merged = module, merged
        self.origins, self.recursive, self.fresh = (
            SourceMap(module),
            module.recursive_names(),
            module.fresh_names().fresh,
        )
        self.flattened: dict[str, Function] = {}
        self._branch_names: dict[str, str] = {}

    def function(self, function: Function) -> Function:
        self.order: list[Node] = []
        parameters = [self._plain(parameter, ()) for parameter in function.parameters]
        result = self._copy(function, parameters)
        bare = Function(function.name, (), (), result, location=function.location, is_local=function.is_local)
        return bare.with_body(parameters, result, self.order)

    def _copy(self, function: Function, arguments: Sequence[Node]) -> Node:
        """Calls may be nested to any depth, so they are followed on a stack of our own."""
        stack: list[_Copying] = [self._copying(function, arguments)]
        result: Any = None
        while stack:
            try:
                stack.append(self._copying(*stack[-1].send(result)))
                result = None
            except StopIteration as end:
                result = stack.pop() and end.value
        assert isinstance(result, Node)
        return result

    def _copying(self, function: Function, arguments: Sequence[Node]) -> _Copying:
        new = dict(zip(function.parameters, arguments, strict=True))
        for node in function.nodes:
            operands = [new[operand] for operand in node.operands]
            if node.op in CALLEE and (callee := node.attributes[CALLEE[node.op]].name) not in self.recursive:
                new[node] = yield self.module.functions[callee], operands
            elif node not in new:
                new[node] = self._node(node, operands)
            is_inlined = node.op in (*CALLEE, "parameter")
            self.merged(node, new[node], "its function was inlined" if is_inlined else "it only passes that on")
        return new[function.result]

    def _node(self, node: Node, operands: Sequence[Node]) -> Node:
        if node.op in CALLEE:
            node = replace(node, op="call", attributes={"to_apply": node.attributes[CALLEE[node.op]]})
        if node.op == "if":
            node, operands = self._as_conditional(node, operands)
        if node.op in ("copy", "opt-barrier"):
            return operands[0]
        if node.op == "get-tuple-element" and operands[0].op == "tuple":
            return operands[0].operands[int(node.attributes["index"])]
        plain = self._plain(node, operands)
        self.order.append(plain)
        if isinstance(node.type, TupleType) and OPS[node.op].category is not Category.STRUCTURE:
            # Each result gets a node of its own, so that later passes can treat it like any tensor.
            parts = [
                Node(part.op, part.operands, part.attributes, part.type, node.name, plain.location)
                for part in graph.unpack(plain)
            ]
            self.order += parts
            return graph.apply("tuple", *parts)
        return plain

    def _as_conditional(self, node: Node, operands: Sequence[Node]) -> tuple[Node, Sequence[Node]]:
        """HLO's branches take one operand, so the captured values go into a tuple."""
        attributes = {}
        for ours, theirs in ("then", "true_computation"), ("else", "false_computation"):
            name = node.attributes[ours].name
            if name not in self._branch_names:
                self._branch_names[name] = self.fresh(name)
            attributes[theirs] = Reference(self._branch_names[name])
        captured = graph.apply("tuple", *operands[1:])
        return replace(node, op="conditional", attributes=attributes), [operands[0], captured, captured]

    def branches(self) -> dict[str, Function]:
        return {new: self._on_tuple(new, self.flattened[old]) for old, new in self._branch_names.items()}

    def _on_tuple(self, name: str, function: Function) -> Function:
        captured = parameter(0, TupleType(function.type.parameters), "captured")
        parts = iter(graph.unpack(captured))
        new = {node: replace(next(parts), name=node.name) for node in function.parameters}
        for node in function.nodes:
            new.setdefault(node, node.with_operands(new[operand] for operand in node.operands))
        return replace(function, name=name, is_local=False).with_body([captured], new[function.result], new.values())

    def _plain(self, node: Node, operands: Sequence[Node]) -> Node:
        known = OPS[node.op].attributes
        attributes = {name: value for name, value in node.attributes.items() if name in known}
        location = self.origins.of(node) or node.location
        return Node(node.op, tuple(operands), attributes, without_layouts(node.type), node.name, location)
