"""Replacing composites by their decompositions.

A composite that an importer made is decomposed by its op's record. One that was recognised in a program carries the
nodes that spelled it out, in the function `written`, and gets those back: so recognising it changes no result, and
the user's names and source lines still lead to the kernels.
"""

from collections.abc import Callable
from dataclasses import replace

from tensorglass.ir.errors import Error
from tensorglass.ir.merges import Merging
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node, post_order
from tensorglass.ir.types import compatible
from tensorglass.passes.trace import Trace
from tensorglass.primitives import OPS
from tensorglass.primitives.context import OpContext
from tensorglass.tracing.templates import adopt_enclosed


def is_composite(node: Node) -> bool:
    return node.op in OPS and OPS[node.op].decompose is not None


def decompose_where(is_chosen: Callable[[Node], bool], module: Module, trace: Trace) -> Module:
    """Decompose the chosen composites, and the chosen ones among what they decompose to."""
    decomposer = _Decomposer(is_chosen, module, trace)
    functions = {name: decomposer.function(function) for name, function in module.functions.items()}
    if functions == module.functions:
        return module
    return adopt_enclosed(replace(module, functions=functions)).pruned()


class _Decomposer:
    def __init__(self, is_chosen: Callable[[Node], bool], module: Module, trace: Trace) -> None:
        self._is_chosen, self._module, self._trace = is_chosen, module, trace
        self._tuples: set[Node] = set()
        """The results of composites with several, whose elements can be used directly."""

    def function(self, function: Function) -> Function:
        if not any(is_composite(node) and self._is_chosen(node) for node in function.nodes):
            return function
        mapped = function.mapped(self._replacement)
        # Unused nodes stay, so that one with effects is refused rather than dropped.
        kept = [node for node in mapped.nodes if node not in self._tuples]
        return replace(mapped, nodes=tuple(post_order([*kept, mapped.result])))

    def _replacement(self, node: Node) -> Node:
        if node.op == "get-tuple-element" and node.operands[0] in self._tuples:
            element = node.operands[0].operands[node.attributes["index"]]
            if element.type == node.type:  # a later bitcast may depend on the layout
                return self._in_place_of(node, element)
        if not (is_composite(node) and self._is_chosen(node)):
            return node
        try:
            return self._restored(node) if "written" in node.attributes else self._decomposed(node)
        except Error as error:
            raise error.at(node.location) from None

    def _restored(self, node: Node) -> Node:
        written: Function = OpContext(node, self._module)["written"]
        new = dict(zip(written.parameters, node.operands, strict=True))
        for inner in post_order([written.result], set(new)):
            new[inner] = inner.with_operands(new[operand] for operand in inner.operands)
        self._trace.merge(node, new[written.result], Merging.FORWARDED, "it was written out again")
        return new[written.result]

    def _decomposed(self, node: Node) -> Node:
        decompose = OPS[node.op].decompose
        assert decompose
        result = decompose(OpContext(node, self._module), *node.operands)
        if not compatible(result.type, node.type):
            raise Error(f"{node.op} gives {result.type}, not {node.type}")
        if result in node.operands:
            return self._in_place_of(node, result)
        new = {operand: operand for operand in node.operands}
        for inner in post_order([result], set(new)):
            placed = replace(inner, operands=tuple(new[operand] for operand in inner.operands), location=node.location)
            if inner is result:
                placed = replace(placed, type=node.type, name=node.name, origin=node.origin)
            new[inner] = self._replacement(placed)
        if new[result].op == "tuple":
            self._tuples.add(new[result])
        return new[result]

    def _in_place_of(self, node: Node, value: Node) -> Node:
        """A value that is already there, as the result of `node`."""
        if value.origin is None and node.origin:
            return replace(value, name=node.name, origin=node.origin)
        if value.type != node.type:
            return replace(node, op="copy", operands=(value,), attributes={})
        self._trace.merge(node, value, Merging.FORWARDED, "it only passes that on")
        return value
