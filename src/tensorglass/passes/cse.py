"""Computing each thing once: equal nodes become one node, and equal functions one function."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from tensorglass.ir.attributes import frozen, renaming
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.passes.merges import Merged, ignore


def cse(module: Module, merged: Merged = ignore) -> Module:
    first_with: dict[Hashable, str] = {}
    renamed: dict[str, str] = {}
    functions: dict[str, Function] = {}
    for function in module.callees_first([module.entry_name]):
        function = functions[function.name] = _share_nodes(function, renamed, merged)
        if function.name != module.entry_name:
            renamed[function.name] = first_with.setdefault(structure_of(function), function.name)
            for pair in zip(function.nodes, functions[renamed[function.name]].nodes, strict=True):
                merged(*pair, "an equal function has the same node")
    return replace(module, functions=functions).pruned()


def structure_of(function: Function) -> Hashable:
    """A key that is equal for functions that differ only in names and locations."""
    number = {node: position for position, node in enumerate(function.nodes)}
    nodes = tuple((*_meaning(node), tuple(number[x] for x in node.operands)) for node in function.nodes)
    return nodes, number[function.result], function.is_local


def _meaning(node: Node) -> tuple[Hashable, ...]:
    return node.op, node.type, frozen(dict(node.attributes))


def _share_nodes(function: Function, renamed: Mapping[str, str], merged: Merged) -> Function:
    first_with: dict[Hashable, Node] = {}

    def first_like(node: Node) -> Node:
        attributes = renaming(node.attributes, lambda x: renamed.get(x.name, x.name))
        node = node if attributes is node.attributes else replace(node, attributes=attributes)
        first = first_with.setdefault((*_meaning(node), node.operands), node)
        merged(node, first, "the two are equal")
        return first

    return function.rebuilt(first_like)
