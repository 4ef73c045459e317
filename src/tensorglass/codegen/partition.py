"""Dividing a program between native code and the driver.

Native code runs whatever is first order, loops and branches included. Recursion, closures,
algebraic data and library steps are left to the driver, which calls native code for the work between.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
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
    """Also returns the native functions that are called from outside native code."""
    native: set[str] = set()
    driven: list[Function] = []
    functions, names = dict(module.functions), module.fresh_names()
    for function in control_functions(module):
        if all(_is_native(node, native) for node in function.nodes):
            native.add(function.name)
        else:
            driven.append(function)
    if module.entry_name in native:
        return module, [module.entry]
    entered: list[str] = []
    for function in driven:
        *regions, rest = _outline_regions(function, native, names)
        functions.update({made.name: made for made in (*regions, rest)})
        entered += [region.name for region in regions] + [name for name in rest.references if name in native]
    working = (functions[name] for name in dict.fromkeys(entered))
    return replace(module, functions=functions), [x for x in working if any(node.op in STEPS for node in x.nodes)]


def _is_native(node: Node, native: Container[str]) -> bool:
    is_driven = node.op == "call" or node.op in OPS_BEYOND_HLO or OPS[node.op].category is Category.LIBRARY
    if is_driven or not all(is_plain(x.type) for x in (node, *node.operands)):
        return False
    return node.op == "launch" or all(name in native for name in references_in(node.attributes))


def _regions(function: Function, native: Container[str]) -> list[list[Node]]:
    """Each piece of work goes into the first region that comes after all the driver's steps that it needs."""
    earliest: dict[Node, int] = {}
    region_of: dict[Node, int] = {}
    regions: defaultdict[int, list[Node]] = defaultdict(list)
    for node in function.nodes:
        earliest[node] = max((earliest[operand] for operand in node.operands), default=0)
        carries_work = any(region_of.get(operand) == earliest[node] for operand in node.operands)
        if _is_native(node, native) and (node.op in STEPS or carries_work):
            region_of[node] = earliest[node]
            regions[earliest[node]].append(node)
        elif carries_work:
            earliest[node] += 1
    return [regions[number] for number in sorted(regions)]


def _outline_regions(function: Function, native: Container[str], names: Names) -> Iterator[Function]:
    """The function of each region, and last the function that calls them."""
    instead: dict[Node, Node] = {}
    for nodes in _regions(function, native):
        inside = set(nodes)
        results = [x for x in nodes if x is function.result or not inside.issuperset(function.users[x])]
        region, call = _region(names.fresh(f"{function.name}.region"), nodes, results)
        instead.update(zip(results, graph.unpack(call) if len(results) > 1 else [call], strict=True))
        yield region
    yield _with_replacements(function, instead)


def _region(name: str, nodes: Sequence[Node], results: Sequence[Node]) -> tuple[Function, Node]:
    result = graph.pack(results)
    constants = dict.fromkeys(x for node in nodes for x in node.operands if x.op == "constant")
    body = Body((), [*constants, *nodes, *[result] * (result not in nodes)], result, nodes[0].location)
    captured = tuple(dict.fromkeys(body.captures()))
    return body.function(name, captured, is_typed=True), Node(
        "call", captured, {"to_apply": Reference(name)}, result.type
    )


def _with_replacements(function: Function, instead: dict[Node, Node]) -> Function:
    """A call may need nodes that come after the first of those that it replaces, so the order is made anew."""
    new: dict[Node, Node] = {}
    stack = [function.result]
    while stack:
        node = instead.get(stack[-1], stack[-1])
        if missing := [operand for operand in node.operands if operand not in new]:
            stack += missing
        else:
            new.setdefault(stack.pop(), node.with_operands(new[operand] for operand in node.operands))
    return function.with_body(function.parameters, new[function.result], new.values())
