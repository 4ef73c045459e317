"""Inlining: flattening calls, and dropping what only XLA needs, which is layouts, copies and its own attributes."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

from tensorglass.formats.hlo.source_map import SourceMap
from tensorglass.ir.attributes import Reference, references_in
from tensorglass.ir.merges import Merging
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node, parameter
from tensorglass.ir.origins import as_part, as_value
from tensorglass.ir.types import TupleType, without_layouts
from tensorglass.passes.options import Options
from tensorglass.passes.trace import Trace
from tensorglass.primitives import OPS
from tensorglass.primitives.op import Category
from tensorglass.primitives.structure import CALLEE
from tensorglass.tracing import graph

_PASS = "inline"
_Copying = Generator[tuple[Function, Sequence[Node]], Node, Node]
"""A coroutine that copies one function. It yields each call that it meets, and is sent the result."""


def inline(module: Module, options: Options, trace: Trace) -> Module:
    """`call(x, to_apply=@f) -> f's body on x`, for every call that is not recursive.

    A node's location becomes the line of the user's program, if the dump names it.
    """
    inliner = _Inliner(module, trace)
    functions = list(module.callees_first([module.entry_name]))
    other_uses = (node for function in functions for node in function.nodes if node.op not in CALLEE)
    kept = {module.entry_name, *inliner.recursive}
    kept.update(name for node in other_uses for name in references_in(node.attributes))
    inliner.flattened = {function.name: inliner.function(function) for function in functions if function.name in kept}
    return replace(module, functions=inliner.flattened | inliner.branches(), attributes={}).pruned()


class _Inliner:
    """A copier of functions, which replaces each call by a copy of its callee."""

    def __init__(self, module: Module, trace: Trace) -> None:
        self.module = module
        self.trace = trace
        self.source_map = SourceMap(module)
        self.recursive = module.recursive_names()
        self.fresh = module.fresh_names().fresh
        self.flattened: dict[str, Function] = {}
        self._branch_names: dict[str, str] = {}

    def function(self, function: Function) -> Function:
        """A function with all its calls inlined."""
        self.order: list[Node] = []
        parameters = [self._stripped(parameter, ()) for parameter in function.parameters]
        result = self._copy(function, parameters)
        bare = Function(function.name, (), (), result, location=function.location, is_local=function.is_local)
        return bare.with_body(parameters, result, self.order)

    def _copy(self, function: Function, arguments: Sequence[Node]) -> Node:
        """Copy a function and return its result. Calls may nest to any depth, so the stack is explicit."""
        stack: list[_Copying] = [self._copying(function, arguments, is_callee=False)]
        result: Any = None
        while stack:
            try:
                callee, operands = stack[-1].send(result)
                stack.append(self._copying(callee, operands, is_callee=True))
                result = None
            except StopIteration as end:
                stack.pop()
                result = end.value
        assert isinstance(result, Node)
        return result

    def _copying(self, function: Function, arguments: Sequence[Node], is_callee: bool) -> _Copying:
        new = dict(zip(function.parameters, arguments, strict=True))
        for node in function.nodes:
            operands = [new[operand] for operand in node.operands]
            callee = node.attributes[CALLEE[node.op]].name if node.op in CALLEE else None
            if callee and callee not in self.recursive:
                new[node] = yield self.module.functions[callee], operands
                self.trace.merge(node, new[node], Merging.FORWARDED, "its function was inlined")
            elif node.op == "parameter":
                self.trace.merge(node, new[node], Merging.FORWARDED, "its function was inlined")
            elif forwarded := _forwarded(node, operands):
                new[node] = forwarded
                self.trace.merge(node, forwarded, Merging.FORWARDED, "it only passes that on")
            else:
                # A function may be inlined many times, and each copy of a node needs an origin of its own.
                own = replace(node, origin=as_value(node.origin, _PASS)) if is_callee else node
                new[node] = self._emit(own, operands)
        return new[function.result]

    def _emit(self, node: Node, operands: Sequence[Node]) -> Node:
        """Append a copy of a node to the function that is being built, and return what stands for its value."""
        if node.op in CALLEE:
            node = replace(node, op="call", attributes={"to_apply": node.attributes[CALLEE[node.op]]})
        if node.op == "if":
            node, operands = self._as_conditional(node, operands)
        stripped = self._stripped(node, operands)
        self.order.append(stripped)
        if not isinstance(node.type, TupleType) or OPS[node.op].category is Category.STRUCTURE:
            return stripped
        # Each result gets a node of its own, so that later passes can treat it like any tensor.
        parts = [
            replace(part, name=f"{node.name}.{number}", location=stripped.location, origin=as_part(node.origin, _PASS))
            for number, part in enumerate(graph.unpack(stripped))
        ]
        self.order += parts
        return replace(graph.apply("tuple", *parts), origin=as_part(node.origin, _PASS))

    def _as_conditional(self, node: Node, operands: Sequence[Node]) -> tuple[Node, Sequence[Node]]:
        """`if(c, x, y) -> conditional(c, (x, y), (x, y))`, since HLO's branches take one operand each."""
        attributes = {}
        for ours, theirs in ("then", "true_computation"), ("else", "false_computation"):
            name = node.attributes[ours].name
            if name not in self._branch_names:
                self._branch_names[name] = self.fresh(name)
            attributes[theirs] = Reference(self._branch_names[name])
        captured = graph.apply("tuple", *operands[1:])
        return replace(node, op="conditional", attributes=attributes), [operands[0], captured, captured]

    def branches(self) -> dict[str, Function]:
        """The functions that the new conditionals refer to, each of which takes its captures as one tuple."""
        return {new: self._on_tuple(new, self.flattened[old]) for old, new in self._branch_names.items()}

    def _on_tuple(self, name: str, function: Function) -> Function:
        captured = parameter(0, TupleType(function.type.parameters), "captured")
        parts = iter(graph.unpack(captured))
        new = {node: replace(next(parts), name=node.name, origin=node.origin) for node in function.parameters}
        for node in function.nodes:
            new.setdefault(node, node.with_operands(new[operand] for operand in node.operands))
        return replace(function, name=name, is_local=False).with_body([captured], new[function.result], new.values())

    def _stripped(self, node: Node, operands: Sequence[Node]) -> Node:
        """A copy of a node without layouts, and without the attributes that its op does not define."""
        known = OPS[node.op].attributes
        attributes = {name: value for name, value in node.attributes.items() if name in known}
        location = self.source_map.of(node) or node.location
        return Node(node.op, tuple(operands), attributes, without_layouts(node.type), node.name, location, node.origin)


def _forwarded(node: Node, operands: Sequence[Node]) -> Node | None:
    """The value that a node merely passes on, if that is all that it does."""
    if node.op in ("copy", "opt-barrier"):
        return operands[0]
    if node.op == "get-tuple-element" and operands[0].op == "tuple":
        return operands[0].operands[int(node.attributes["index"])]
    return None
