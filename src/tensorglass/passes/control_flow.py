"""Telling control functions, which run as programs and are fused, from combiners, which work on single elements."""

from dataclasses import replace

from tensorglass.ir.attributes import references_in, renaming
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.primitives import OPS
from tensorglass.primitives.op import Category


def _transfers_control(node: Node) -> bool:
    return OPS[node.op].category is Category.STRUCTURE and node.op not in ("fusion", "launch")


def control_functions(module: Module) -> list[Function]:
    """The entry and the functions that its calls, loops, branches and closures reach, callees first."""
    found: set[str] = set()
    worklist = [module.entry_name]
    while worklist:
        name = worklist.pop()
        if name in found:
            continue
        found.add(name)
        for node in filter(_transfers_control, module.functions[name].nodes):
            worklist += references_in(node.attributes)
    return [function for function in module.callees_first([module.entry_name]) if function.name in found]


def separate_roles(module: Module) -> Module:
    """Clone each function that is both a control function and a combiner, since only the first is to be fused."""
    control = control_functions(module)
    nodes = (node for function in control for node in function.nodes if not _transfers_control(node))
    combiners = {name for node in nodes for name in references_in(node.attributes)}
    shared = [function for function in control if function.name in combiners]
    if not shared:
        return module
    fresh = module.fresh_names().fresh
    copies = {function.name: replace(function, name=fresh(function.name)) for function in shared}

    def redirect(node: Node) -> Node:
        if _transfers_control(node):
            return node
        attributes = renaming(node.attributes, lambda callee: copies.get(callee.name, callee).name)
        return replace(node, attributes=attributes)

    module = module.map_functions(lambda function: function.mapped(redirect))
    return replace(module, functions={**module.functions, **{copy.name: copy for copy in copies.values()}})
