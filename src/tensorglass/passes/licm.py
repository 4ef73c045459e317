"""Loop-invariant code motion (LICM): hoisting out of a loop the work that is the same in every iteration.

A loop's body is a closed function, so each hoisted value reaches it as one more element of the loop's state.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorglass.ir.attributes import Reference
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node, parameter, post_order
from tensorglass.ir.sizes import estimate
from tensorglass.ir.types import TensorType, TupleType
from tensorglass.passes.fusion.roots import constant_bytes, is_worth_computing_ahead
from tensorglass.passes.options import Options
from tensorglass.passes.trace import Trace
from tensorglass.tracing import graph


def _parts_of_state(function: Function) -> Sequence[Node] | None:
    """The nodes that take a loop's state apart, or None unless the state is a tuple that has no other use."""
    (state,) = function.parameters
    is_apart = state is not function.result and all(x.op == "get-tuple-element" for x in function.users[state])
    return function.users[state] if is_apart and isinstance(state.type, TupleType) else None


def invariant_state(body: Function) -> dict[Node, int]:
    """The loop-invariant tensors of a loop's state, which its body returns as they are, with their sizes in bytes."""
    if body.result.op != "tuple":
        return {}
    return {
        part: estimate(part.tensor.bytes)
        for part in _parts_of_state(body) or ()
        if body.result.operands[part.attributes["index"]] is part and isinstance(part.type, TensorType)
    }


def loop_bodies(module: Module) -> Iterator[Function]:
    """The body of each `while` in a module."""
    loops = (node for function in module.functions.values() for node in function.nodes if node.op == "while")
    return (module.functions[loop.attributes["body"].name] for loop in loops)


def licm(module: Module, options: Options, trace: Trace) -> Module:
    """`while(s, w) { s = g(s, f(w)) } -> t = f(w); while(s, w, t) { s = g(s, t) }`, inner loops first."""
    if not any(loop_bodies(module)):
        return module
    functions = dict(module.functions)
    fresh = module.fresh_names().fresh

    def add(function: Function) -> Reference:
        """Add a function under a new name, since other loops may share the old one."""
        name = fresh(function.name)
        functions[name] = replace(function, name=name)
        return Reference(name)

    def hoisted(loop: Node) -> Node:
        if loop.op != "while":
            return loop
        condition = functions[loop.attributes["condition"].name]
        body = functions[loop.attributes["body"].name]
        moved = _worth_hoisting(body)
        if not moved or _parts_of_state(condition) is None:
            return loop
        attributes = {
            "condition": add(_with_longer_state(condition, moved)),
            "body": add(_with_longer_state(body, moved, is_body=True)),
        }
        (state,) = loop.operands
        start = state.operands if state.op == "tuple" else graph.unpack(state)
        longer_state = graph.apply("tuple", *start, *_before_loop(moved, body, start))
        longer_loop = replace(loop, operands=(longer_state,), attributes=attributes, type=longer_state.type)
        return graph.apply("tuple", *graph.unpack(longer_loop)[: len(start)])

    for function in module.callees_first([module.entry_name]):
        functions[function.name] = function.rebuilt(hoisted)
    return replace(module, functions=functions).pruned()


def _worth_hoisting(body: Function) -> list[Node]:
    """The loop-invariant nodes that are worth storing. Work on constants alone stays, since it is done at load time."""
    state = invariant_state(body)
    invariant = constant_bytes(body.nodes, dict(state))
    constant = constant_bytes(body.nodes, {})

    def is_stored(node: Node) -> bool:
        return node.op == "materialize" or (node not in state and is_worth_computing_ahead(node, body, invariant))

    return [node for node in invariant if node not in constant and is_stored(node)]


def _before_loop(moved: Sequence[Node], body: Function, start: Sequence[Node]) -> list[Node]:
    """Copies of the hoisted nodes that are computed from the initial state, `start`."""
    new = {part: start[part.attributes["index"]] for part in invariant_state(body)}
    for node in post_order(moved, set(new)):
        new[node] = replace(node, operands=tuple(new[operand] for operand in node.operands))
    return [new[node] for node in moved]


def _with_longer_state(function: Function, moved: Sequence[Node], is_body: bool = False) -> Function:
    """A condition or body that finds the hoisted values at the end of its state. A body also returns them."""
    (old,) = function.parameters
    state = parameter(0, TupleType((*old.type.parts, *(node.type for node in moved))), old.name, old.location)
    added = graph.unpack(state)[len(old.type.parts) :]
    new: dict[Node, Node] = {old: state, **dict(zip(moved, added, strict=True))}
    for node in function.nodes:
        new.setdefault(node, node.with_operands(new[operand] for operand in node.operands))
    result = new[function.result]
    if is_body:
        result = graph.apply("tuple", *result.operands, *added)
    return function.with_body([state], result, new.values())
