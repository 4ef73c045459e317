"""Dividing a program between native code and the driver.

Native code runs whatever is first order, loops and branches included. Recursion, closures,
algebraic data and library steps are left to the driver, which calls native code for the work between.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace

from tensorglass.ir.attributes import Reference, references_in
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Names, Node
from tensorglass.ir.scopes import Body
from tensorglass.ir.types import is_plain
from tensorglass.kernels.memory.plans import STEPS
from tensorglass.passes.control_flow import control_functions
from tensorglass.primitives import OPS
from tensorglass.primitives.language import OPS_BEYOND_HLO
from tensorglass.primitives.op import Category
from tensorglass.tracing import graph


def partition(module: Module) -> tuple[Module, list[Function]]:
    """Outline the native regions of the functions that the driver runs.

    Returns the new module, and the functions that need a routine: those by which native code is entered.
    """
    native: set[str] = set()
    driven: list[Function] = []
    for function in control_functions(module):
        if all(_is_native(node, native) for node in function.nodes):
            native.add(function.name)
        else:
            driven.append(function)
    if module.entry_name in native:
        return module, [module.entry]
    functions = dict(module.functions)
    names = module.fresh_names()
    entered: list[str] = []
    for function in driven:
        regions, caller = _outline_regions(function, native, names)
        functions.update({outlined.name: outlined for outlined in (*regions, caller)})
        entered += [region.name for region in regions]
        entered += [name for name in caller.references if name in native]
    entry_points = [functions[name] for name in dict.fromkeys(entered)]
    return replace(module, functions=functions), list(filter(_does_work, entry_points))


def _does_work(function: Function) -> bool:
    return any(node.op in STEPS for node in function.nodes)


def _is_native(node: Node, native: Container[str]) -> bool:
    """Whether native code can run a node, given the names of the functions that it can run."""
    if node.op == "call" or node.op in OPS_BEYOND_HLO or OPS[node.op].category is Category.LIBRARY:
        return False
    if not all(is_plain(value.type) for value in (node, *node.operands)):
        return False
    return node.op == "launch" or all(name in native for name in references_in(node.attributes))


def _regions(function: Function, native: Container[str]) -> list[list[Node]]:
    """Group the native nodes into regions. Each joins the first that follows all the driver's steps that it needs."""
    earliest: dict[Node, int] = {}
    region_of: dict[Node, int] = {}
    regions: defaultdict[int, list[Node]] = defaultdict(list)
    for node in function.nodes:
        earliest[node] = max((earliest[operand] for operand in node.operands), default=0)
        uses_region = any(region_of.get(operand) == earliest[node] for operand in node.operands)
        if _is_native(node, native) and (node.op in STEPS or uses_region):
            region_of[node] = earliest[node]
            regions[earliest[node]].append(node)
        elif uses_region:
            earliest[node] += 1  # the driver runs it after that region, so its users need a later one
    return [regions[number] for number in sorted(regions)]


def _outline_regions(function: Function, native: Container[str], names: Names) -> tuple[list[Function], Function]:
    """A function for each native region, and the original function with calls in their place."""
    outlined = []
    replacements: dict[Node, Node] = {}
    for nodes in _regions(function, native):
        inside = set(nodes)
        live_out = [node for node in nodes if node is function.result or not inside.issuperset(function.users[node])]
        region, call = _outline(names.fresh(f"{function.name}.region"), nodes, live_out)
        results = graph.unpack(call) if len(live_out) > 1 else [call]
        replacements.update(zip(live_out, results, strict=True))
        outlined.append(region)
    return outlined, _with_replacements(function, replacements)


def _outline(name: str, nodes: Sequence[Node], live_out: Sequence[Node]) -> tuple[Function, Node]:
    """Some nodes as a function of the values that they use, and a call of it. Constants move inside."""
    result = graph.pack(live_out)
    constants = dict.fromkeys(operand for node in nodes for operand in node.operands if operand.op == "constant")
    members = [*constants, *nodes]
    if result not in nodes:
        members.append(result)
    body = Body((), members, result, nodes[0].location)
    captured = tuple(dict.fromkeys(body.captures()))
    outlined = body.function(name, captured, is_typed=True)
    return outlined, Node("call", captured, {"to_apply": Reference(name)}, result.type)


def _with_replacements(function: Function, replacements: dict[Node, Node]) -> Function:
    """Replace nodes, and sort the function again, since a call may need nodes that came after those it replaces."""
    rebuilt: dict[Node, Node] = {}
    stack = [function.result]
    while stack:
        node = replacements.get(stack[-1], stack[-1])
        if missing := [operand for operand in node.operands if operand not in rebuilt]:
            stack += missing
        else:
            rebuilt.setdefault(stack.pop(), node.with_operands(rebuilt[operand] for operand in node.operands))
    return function.with_body(function.parameters, rebuilt[function.result], rebuilt.values())
