"""Keeping two invariants between passes: each node has an origin of its own, and a name that is unique in its function.

A pass need not think of either. A node that it copies or changes keeps its origin. A node that it builds afresh
becomes a part of the node that uses it, and is named after that one, as in `%softmax.exponential`.
"""

from dataclasses import replace

from tensorglass.ir.attributes import references_in
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Names, Node
from tensorglass.ir.origins import Origin
from tensorglass.primitives import OPS


def with_new_origins(module: Module) -> Module:
    """The input of a compilation: each node is its own origin, and has the name that it is printed with."""

    def stamp(function: Function) -> Function:
        # A literal stays without a name, so that it is still printed where it is used.
        names = {node: node.name if node.op == "literal" else name for node, name in function.names.items()}
        return _with(function, {node: Origin() for node in function.nodes}, names)

    return module.map_functions(stamp)


def complete_origins(module: Module, before: Module, cause: str) -> Module:
    """Restore the invariants after the pass `cause`, which was given the module `before`."""
    untouched = set(before.functions.values())
    if untouched.issuperset(module.functions.values()):
        return module
    kept = (function for function in module.functions.values() if function in untouched)
    taken = {node.origin for function in kept for node in function.nodes}

    def complete(function: Function) -> Function:
        if function in untouched:
            return function
        origins, wishes = _missing_origins(function, taken, cause)
        names = _missing_names(function, wishes, cause)
        return _with(function, origins, names) if origins or names else function

    return _attributed_to_callers(module, cause).map_functions(complete)


def _attributed_to_callers(module: Module, cause: str) -> Module:
    """A wholly new body of a loop or a branch becomes a part of the node that runs it, and gets the place of that."""
    functions = dict(module.functions)
    new = {name for name, function in functions.items() if all(node.origin is None for node in function.nodes)}
    if not new:
        return module

    def adopt_callees(function: Function) -> None:
        callers = (node for node in function.nodes if node.origin and node.op in OPS and OPS[node.op].runs_callees)
        for caller in callers:
            for name in references_in(caller.attributes):
                if name in new:
                    new.remove(name)
                    functions[name] = _as_part_of(caller, functions[name], cause)
                    adopt_callees(functions[name])

    for function in module.functions.values():
        adopt_callees(function)
    return replace(module, functions=functions)


def _as_part_of(caller: Node, function: Function, cause: str) -> Function:
    def attributed(node: Node) -> Node:
        origin = Origin(caller.origin, cause, is_value=False)
        return replace(node, origin=origin, location=node.location or caller.location)

    return function.mapped(attributed)


def _missing_origins(
    function: Function, taken: set[Origin | None], cause: str
) -> tuple[dict[Node, Origin], dict[Node, str]]:
    """Origins for copies and for new nodes, and the names that the new nodes should have. It adds to `taken`."""
    origins: dict[Node, Origin] = {}
    orphans = []
    for node in function.nodes:
        if node.origin is None:
            orphans.append(node)
        elif node.origin in taken:
            origins[node] = Origin(node.origin, cause, is_value=True)
        else:
            taken.add(node.origin)

    owners: dict[Node, Node | None] = {}
    wishes: dict[Node, str] = {}
    for node in reversed(orphans):  # users first
        neighbours = (owners.get(other, other) for other in (*function.users[node], *node.operands))
        owner = owners[node] = next((other for other in neighbours if other and other.origin), None)
        parent = origins.get(owner, owner.origin) if owner else None
        origins[node] = Origin(parent, cause, is_value=False)
        if owner and owner.name:
            wishes[node] = f"{owner.name}.{node.op}"
    return origins, wishes


def _missing_names(function: Function, wishes: dict[Node, str], cause: str) -> dict[Node, str]:
    """Names for the nodes that have none, or that have another's."""
    given = {node.name for node in function.nodes}
    if len(given) == len(function.nodes) and "" not in given:
        return {}

    def seniority(node: Node) -> int:
        is_new = node.origin is None or node.origin.cause == cause
        return 0 if node.op == "parameter" else 1 + is_new

    fresh = Names(reserved=given).fresh
    names = {}
    for node in sorted(function.nodes, key=seniority):
        if node.op == "literal" and not node.name:
            continue
        wish = node.name or wishes.get(node, "")
        if wish and not node.name and wish in given:
            wish += "_1"
        if (name := fresh(wish)) != node.name:
            names[node] = name
    return names


def _with(function: Function, origins: dict[Node, Origin], names: dict[Node, str]) -> Function:
    new: dict[Node, Node] = {}
    for node in function.nodes:
        operands = tuple([new[operand] for operand in node.operands])
        if node in origins or node in names:
            name, origin = names.get(node, node.name), origins.get(node, node.origin)
            new[node] = Node(node.op, operands, node.attributes, node.type, name, node.location, origin)
        else:
            new[node] = node.with_operands(operands)
    parameters = tuple(new[node] for node in function.parameters)
    return replace(function, parameters=parameters, nodes=tuple(new.values()), result=new[function.result])
