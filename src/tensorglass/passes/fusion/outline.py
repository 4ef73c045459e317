"""The last step of fusion: outlining each group as a function, which a `fusion` node calls as one kernel."""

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
    """`f(g(x)) -> fusion(x, calls=@kernel)` for each group of nodes, with the decision that was made for each edge."""
    module = separate_roles(module)
    functions = dict(module.functions)
    fresh = module.fresh_names().fresh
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
    escaping = {function.result}
    for group in groups:
        escaping.update(operand for node in group.nodes for operand in node.operands if operand not in group.nodes)
    for group in groups:
        if not group.nests:
            for node in group.nodes:
                new[node] = node.with_operands(new[operand] for operand in node.operands)
                order.append(new[node])
            continue
        leader, *others = group.roots
        builds_own_nests = OPS[leader.op].fill is not None
        results = [leader] if builds_own_nests else [root for root in group.roots if root in escaping]
        callee, operands = _callee(names[group], group, results)
        fusion = _fusion_node(callee, [new[operand] for operand in operands], group)
        order.append(fusion)
        new.update(_results_of(fusion, results))
        if builds_own_nests:  # the other roots only take its tuple apart, which they do outside the kernel
            new.update({part: part.with_operands([new[leader]]) for part in others})
        yield callee
    yield function.with_body([new[node] for node in function.parameters], new[function.result], order)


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
        only_read = node.operands[len(own) :]
        for operand in only_read:
            if operand not in inner:
                inner[operand] = new_parameter(operand)
        inner[node] = node.with_operands(own + [inner[operand] for operand in only_read])
    result = graph.pack([inner[root] for root in results])
    empty = Function(name, (), (), result, location=group.roots[0].location)
    return empty.with_body(list(operands), result, inner.values()), list(operands.values())


def _fusion_node(callee: Function, operands: list[Node], group: Group) -> Node:
    present = {node.name for node in callee.nodes}
    nests = tuple(tuple(root.name for root in nest if root.name in present) for nest in group.nests)
    attributes = {"calls": Reference(callee.name), "nests": nests}
    if group.rows is not None:
        attributes["rows"] = (group.rows,)
    result = callee.result
    origin = as_value(result.origin, _PASS) or as_part(group.roots[0].origin, _PASS)  # a tuple of results has none
    return Node("fusion", tuple(operands), attributes, result.type, result.name or callee.name, callee.location, origin)


def _results_of(fusion: Node, results: list[Node]) -> dict[Node, Node]:
    """The node that stands for each escaping root, outside its kernel."""
    if len(results) == 1:
        return {results[0]: fusion}
    return {
        root: replace(part, name=root.name, location=root.location, origin=as_value(root.origin, _PASS))
        for root, part in zip(results, graph.unpack(fusion), strict=True)
    }
