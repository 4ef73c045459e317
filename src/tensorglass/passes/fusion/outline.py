"""Turning each group of nodes into a `fusion` node and a function, which will become one kernel."""

from collections.abc import Iterator
from dataclasses import replace

from tensorglass.ir.attributes import Reference
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node, parameter
from tensorglass.ir.origins import as_part, as_value
from tensorglass.passes.control_flow import control_functions, separate_roles
from tensorglass.passes.fusion.decisions import Decision
from tensorglass.passes.fusion.grouping import Group, Grouping, KeepsAlone
from tensorglass.passes.fusion.roots import updated_operands
from tensorglass.primitives import OPS
from tensorglass.tracing import graph

_PASS = "fuse"


def outline_fusions(module: Module, keeps_alone: KeepsAlone) -> tuple[Module, list[Decision]]:
    """The module with a `fusion` for each group of nodes, and what was decided for each edge."""
    module = separate_roles(module)
    functions, fresh = dict(module.functions), module.fresh_names().fresh
    decisions: list[Decision] = []
    for original in control_functions(module):
        function = original.with_body(original.parameters, original.result, original.nodes)  # without dead code
        groups = Grouping(function, module, keeps_alone).groups
        names = {group: fresh(f"{group.roots[0].op}_kernel".replace("-", "_")) for group in groups if group.nests}
        functions.update({made.name: made for made in _outline(function, groups, names)})
        for group, name in names.items():
            decisions += [Decision(*edge, name, refusal) for edge, refusal in group.edges.items()]
    return replace(module, functions=functions), decisions


def _outline(function: Function, groups: list[Group], names: dict[Group, str]) -> Iterator[Function]:
    """The function of each group, and last the function that calls them."""
    new: dict[Node, Node] = {}
    order = []
    escaping = {x for group in groups for node in group.nodes for x in node.operands if x not in group.nodes}
    escaping.add(function.result)
    for group in groups:
        if not group.nests:
            new.update((node, node.with_operands(new[x] for x in node.operands)) for node in group.nodes)
            order += [new[node] for node in group.nodes]
            continue
        leader = group.roots[0]
        results = [leader] if OPS[leader.op].fill else [root for root in group.roots if root in escaping]
        callee, operands = _callee(names[group], group, results)
        order.append(_call(callee, [new[operand] for operand in operands], group))
        new.update(_taken_from(order[-1], results))
        new.update({x: x.with_operands([new[leader]]) for x in group.roots[1:] if OPS[leader.op].fill})
        yield callee
    yield function.with_body([new[p] for p in function.parameters], new[function.result], order)


def _callee(name: str, group: Group, results: list[Node]) -> tuple[Function, list[Node]]:
    """The function of a group, and the operand for each of its parameters."""
    operands: dict[Node, Node] = {}
    inner: dict[Node, Node] = {}

    def new_parameter(operand: Node) -> Node:
        made = parameter(len(operands), operand.type, operand.name, operand.location)
        made = replace(made, origin=as_value(operand.origin, _PASS))
        operands[made] = operand
        return made

    for node in group.nodes:
        # What is updated in place has a parameter to itself, so nothing else reads it as it changes.
        own = [new_parameter(operand) for operand in updated_operands(node)]
        for operand in node.operands[len(own) :]:
            if operand not in inner:
                inner[operand] = new_parameter(operand)
        inner[node] = node.with_operands(own + [inner[operand] for operand in node.operands[len(own) :]])
    result = graph.pack([inner[root] for root in results])
    empty = Function(name, (), (), result, location=group.roots[0].location)
    return empty.with_body(list(operands), result, inner.values()), list(operands.values())


def _call(callee: Function, operands: list[Node], group: Group) -> Node:
    present = {node.name for node in callee.nodes}
    nests = tuple(tuple(root.name for root in nest if root.name in present) for nest in group.nests)
    attributes = {"calls": Reference(callee.name), "nests": nests}
    if group.rows is not None:
        attributes["rows"] = (group.rows,)
    result = callee.result
    origin = as_value(result.origin, _PASS) or as_part(group.roots[0].origin, _PASS)  # a tuple of results has none
    return Node("fusion", tuple(operands), attributes, result.type, result.name or callee.name, callee.location, origin)


def _taken_from(call: Node, results: list[Node]) -> dict[Node, Node]:
    if len(results) == 1:
        return {results[0]: call}
    parts = zip(results, graph.unpack(call), strict=True)
    return {
        root: replace(part, name=root.name, location=root.location, origin=as_value(root.origin, _PASS))
        for root, part in parts
    }
