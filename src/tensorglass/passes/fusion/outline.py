"""Turning each group of nodes into a `fusion` node and a function, which will become one kernel."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tensorglass.ir.attributes import Reference
from tensorglass.ir.errors import Refusal
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node, parameter
from tensorglass.passes.control_flow import control_functions, separate_roles
from tensorglass.passes.fusion.grouping import Group, Grouping, KeepsAlone
from tensorglass.passes.fusion.roots import updated_operands
from tensorglass.primitives import OPS
from tensorglass.tracing import graph


@dataclass(frozen=True)
class Decision:
    """What became of one edge. A consumer that is computed in several kernels has one in each."""

    producer: Node
    consumer: Node
    kernel: str
    """The consumer's."""
    refusal: Refusal | None
    """Why the producer is in another kernel, or None if the two were fused."""


def fuse(module: Module, keeps_alone: KeepsAlone = lambda node: None) -> tuple[Module, list[Decision]]:
    module = separate_roles(module)
    functions, decisions, names = dict(module.functions), list[Decision](), module.fresh_names()
    for function in map(_with_distinct_names, control_functions(module)):
        groups = Grouping(function, module, keeps_alone).groups
        named = {x: names.fresh(f"{x.roots[0].op}_kernel".replace("-", "_")) for x in groups if x.nests}
        functions.update({made.name: made for made in _outline(function, groups, named)})
        decisions += [Decision(*edge, named[x], refusal) for x in named for edge, refusal in x.edges.items()]
    return replace(module, functions=functions), decisions


def _with_distinct_names(function: Function) -> Function:
    names = iter([function.names[node] for node in function.nodes])
    return function.rebuilt(lambda node: replace(node, name=next(names)))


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
    name = callee.result.name or callee.name
    return Node("fusion", tuple(operands), attributes, callee.result.type, name, callee.location)


def _taken_from(call: Node, results: list[Node]) -> dict[Node, Node]:
    if len(results) == 1:
        return {results[0]: call}
    parts = zip(results, graph.unpack(call), strict=True)
    return {root: replace(part, name=root.name, location=root.location) for root, part in parts}
