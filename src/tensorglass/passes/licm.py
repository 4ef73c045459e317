"""Loop-invariant code motion: moving out of a loop the work that is the same in every round.

Its results join the loop's state.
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
    """None unless the state is a tuple that is only taken apart."""
    (state,) = function.parameters
    is_apart = state is not function.result and all(x.op == "get-tuple-element" for x in function.users[state])
    return function.users[state] if is_apart and isinstance(state.type, TupleType) else None


def unchanged(body: Function) -> dict[Node, int]:
    """The tensors of a loop's state that its body hands on as they are, with their sizes in bytes."""
    parts = (_parts_of_state(body) or ()) if body.result.op == "tuple" else ()
    kept = (x for x in parts if body.result.operands[x.attributes["index"]] is x and isinstance(x.type, TensorType))
    return {x: estimate(x.tensor.bytes) for x in kept}


def loop_bodies(module: Module) -> Iterator[Function]:
    loops = (node for function in module.functions.values() for node in function.nodes if node.op == "while")
    return (module.functions[loop.attributes["body"].name] for loop in loops)


def licm(module: Module, options: Options, trace: Trace) -> Module:
    """Hoist the invariant work of each `while` to just before it."""
    if not any(loop_bodies(module)):
        return module
    functions, fresh = dict(module.functions), module.fresh_names().fresh

    def hoisted(loop: Node) -> Node:
        if loop.op != "while":
            return loop
        condition, body = (functions[loop.attributes[role].name] for role in ("condition", "body"))
        if not (moved := _worth_moving(body)) or _parts_of_state(condition) is None:
            return loop
        longer = {
            "condition": _with_longer_state(condition, moved),
            "body": _with_longer_state(body, moved, is_body=True),
        }
        names = {role: fresh(function.name) for role, function in longer.items()}
        functions.update({names[role]: replace(function, name=names[role]) for role, function in longer.items()})
        (state,) = loop.operands
        start = state.operands if state.op == "tuple" else graph.unpack(state)
        state = graph.apply("tuple", *start, *_outside(moved, body, start))
        new = replace(
            loop, operands=(state,), attributes={role: Reference(name) for role, name in names.items()}, type=state.type
        )
        return graph.apply("tuple", *graph.unpack(new)[: len(start)])

    for function in module.callees_first([module.entry_name]):
        functions[function.name] = function.rebuilt(hoisted)
    return replace(module, functions=functions).pruned()


def _worth_moving(body: Function) -> list[Node]:
    """What depends on constants alone is computed ahead anyway."""
    given = unchanged(body)
    steady, constant = constant_bytes(body.nodes, dict(given)), constant_bytes(body.nodes, {})
    is_stored = (
        x for x in steady if x.op == "materialize" or (x not in given and is_worth_computing_ahead(x, body, steady))
    )
    return [node for node in is_stored if node not in constant]


def _outside(moved: Sequence[Node], body: Function, start: Sequence[Node]) -> list[Node]:
    new = {part: start[part.attributes["index"]] for part in unchanged(body)}
    for node in post_order(moved, set(new)):
        new[node] = replace(node, operands=tuple(new[operand] for operand in node.operands))
    return [new[node] for node in moved]


def _with_longer_state(function: Function, moved: Sequence[Node], is_body: bool = False) -> Function:
    (old,) = function.parameters
    state = parameter(0, TupleType((*old.type.parts, *(node.type for node in moved))), old.name, old.location)
    added = graph.unpack(state)[len(old.type.parts) :]
    new: dict[Node, Node] = {old: state, **dict(zip(moved, added, strict=True))}
    for node in function.nodes:
        new.setdefault(node, node.with_operands(new[operand] for operand in node.operands))
    result = graph.apply("tuple", *new[function.result].operands, *added) if is_body else new[function.result]
    return function.with_body([state], result, new.values())
