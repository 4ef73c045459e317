"""Common subexpression elimination: equal nodes become one node, and equal functions one function."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from tensorglass.ir.attributes import frozen, renaming
from tensorglass.ir.merges import Merging
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.passes.options import Options
from tensorglass.passes.trace import Trace


def cse(module: Module, options: Options, trace: Trace) -> Module:
    """Number values within each function, and then merge the functions that have become equal."""
    if trace.is_own_output(module):
        return module
    first_with: dict[Hashable, str] = {}
    renamed: dict[str, str] = {}
    functions: dict[str, Function] = {}
    for original in module.callees_first([module.entry_name]):
        function = functions[original.name] = _merge_nodes(original, renamed, trace)
        if function.name == module.entry_name:
            continue
        survivor = renamed[function.name] = first_with.setdefault(structure_of(function), function.name)
        for node, twin in zip(function.nodes, functions[survivor].nodes, strict=True):
            trace.merge(node, twin, Merging.EQUAL, "an equal function has the same node")
    return replace(module, functions=functions).pruned()


def structure_of(function: Function) -> Hashable:
    """A key that is equal for functions that differ only in names and locations."""
    position = {node: number for number, node in enumerate(function.nodes)}
    nodes = tuple((*_meaning(node), tuple(position[operand] for operand in node.operands)) for node in function.nodes)
    return nodes, position[function.result], function.is_local


def _meaning(node: Node) -> tuple[Hashable, ...]:
    return node.op, node.type, frozen(dict(node.attributes)) if node.attributes else None


def _merge_nodes(function: Function, renamed: Mapping[str, str], trace: Trace) -> Function:
    first_with: dict[Hashable, Node] = {}
    has_merged_callee = any(renamed.get(name, name) != name for name in function.references)

    def first_like(node: Node) -> Node:
        if has_merged_callee:
            attributes = renaming(node.attributes, lambda reference: renamed.get(reference.name, reference.name))
            node = node if attributes is node.attributes else replace(node, attributes=attributes)
        first = first_with.setdefault((*_meaning(node), node.operands), node)
        if first is not node:
            trace.merge(node, first, Merging.EQUAL, "the two are equal")
        return first

    return function.rebuilt(first_like)
