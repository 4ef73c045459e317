"""Telling the functions that run as programs from those that combine or compare single elements."""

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
    found, frontier = set[str](), [module.entry_name]
    while frontier:
        if (name := frontier.pop()) not in found:
            found.add(name)
            nodes = filter(_transfers_control, module.functions[name].nodes)
            frontier += [callee for node in nodes for callee in references_in(node.attributes)]
    return [function for function in module.callees_first([module.entry_name]) if function.name in found]


def separate_roles(module: Module) -> Module:
    """A function that is used in both ways gets a copy, since only one of the two is to be fused."""
    control, fresh = control_functions(module), module.fresh_names().fresh
    nodes = (node for function in control for node in function.nodes if not _transfers_control(node))
    combiners = {name for node in nodes for name in references_in(node.attributes)}
    copies = {x.name: replace(x, name=fresh(x.name)) for x in control if x.name in combiners}

    def redirect(node: Node) -> Node:
        if _transfers_control(node):
            return node
        return replace(node, attributes=renaming(node.attributes, lambda x: copies.get(x.name, x).name))

    if not copies:
        return module
    module = module.map_functions(lambda function: function.mapped(redirect))
    return replace(module, functions={**module.functions, **{copy.name: copy for copy in copies.values()}})
