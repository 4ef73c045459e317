"""Loops and branches in expansions. Their bodies are Python functions, which may use any value from outside."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tensorglass.importers.context import Context, Unsteady
from tensorglass.importers.traced import Traced
from tensorglass.ir import dtypes
from tensorglass.ir.attributes import Enclosed
from tensorglass.ir.nodes import Function, Node, parameter, post_order
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import TupleType
from tensorglass.primitives.context import OpContext
from tensorglass.tracing import graph

T = TypeVar("T")
State = Sequence[Any]
"""Values as `Context.wrap` gives them."""


def stamped(name: str, context: Context, parameters: Sequence[Node], result: Node, new: dict[Node, Node]) -> Function:
    """A function in which some nodes are replaced, and the others are stamped with their foreign nodes."""
    new = dict(new)
    for node in post_order([result], set(new)):
        operands = tuple(new[operand] for operand in node.operands)
        op = "tuple" if node.op == "omitted" else node.op
        new[node] = context.stamp(node, replace(node, op=op, operands=operands))
    return Function(name, (), (), new[result]).with_body(parameters, new[result])


def _captures(results: Sequence[Node], own: Sequence[Node], outside: Container[Node]) -> list[Node]:
    """Small constants are made again inside, where they can become part of the code."""

    def is_captured(node: Node) -> bool:
        is_outside = node in outside or node.op == "parameter"
        return is_outside and node not in own and node.op not in ("size", "omitted") and not is_scalar(node)

    def is_scalar(node: Node) -> bool:
        return node.op == "constant" and not node.shape

    found, seen, stack = [], set(results), list(dict.fromkeys(results))
    while stack:
        if is_captured(node := stack.pop()):
            found.append(node)
        else:
            stack += [x for x in dict.fromkeys(node.operands) if x not in seen]
            seen.update(node.operands)
    return found


def _on_tuple(name: str, context: Context, given: Sequence[Node], result: Node) -> Enclosed:
    whole = parameter(0, TupleType(tuple(node.type for node in given)), "state")
    return Enclosed(name, stamped(name, context, [whole], result, dict(zip(given, graph.unpack(whole), strict=True))))


def loop(context: Context, initial: State, test: Callable[..., Traced], body: Callable[..., State]) -> State:
    """Replace a state by what `body` makes of it, for as long as `test` holds. Each takes it as its arguments."""
    start, outside = [context.unwrap(value) for value in initial], set(context.origins)
    own = [parameter(number, node.type) for number, node in enumerate(start)]
    with context.sealed():
        holds = test(*map(context.wrap, own)).reshape(()).node
        following = [context.unwrap(value) for value in body(*map(context.wrap, own))]
    for before, after in zip(own, following, strict=True):
        if before.type != after.type:
            raise Unsteady(f"a value that goes round the loop changes from {before.type} to {after.type}")
    captured = _captures([holds, *following], own, outside)
    functions: dict[str, Any] = {
        "condition": _on_tuple("condition", context, own + captured, holds),
        "body": _on_tuple("body", context, own + captured, graph.apply("tuple", *following, *captured)),
    }
    final = graph.apply("while", graph.apply("tuple", *start, *captured), **functions)
    return [context.wrap(node) for node in graph.unpack(final)[: len(start)]]


def probe(context: Context, state: State, body: Callable[..., T]) -> T:
    """What the body of a loop gives for any state of these types, to be looked at but not used."""
    with context.sealed():
        return body(*(context.wrap(parameter(0, context.unwrap(value).type)) for value in state))


def repeat(context: Context, count: Size, initial: State, body: Callable[..., State]) -> State:
    """`body` takes the number of the round, and then the state."""
    start = [context.number(0), *initial]
    return loop(context, start, lambda at, *_: at < count, lambda at, *state: [at + 1, *body(at, *state)])[1:]


def branch(condition: Traced, chosen: Callable[[], State], otherwise: Callable[[], State]) -> State:
    context, outside = condition.context, set(condition.context.origins)
    with context.sealed():
        results = [context.unwrap(tuple(make())) for make in (chosen, otherwise)]
    if results[0].type != results[1].type:
        raise Unsteady(f"one branch gives {results[0].type}, and the other {results[1].type}")
    captured = _captures(results, (), outside)
    first, second = _on_tuple("then", context, captured, results[0]), _on_tuple("else", context, captured, results[1])
    if context.types is None and any(_has_conditions(x.function) for x in (first, second)):
        raise Unsteady("a branch needs something of the sizes, which need not hold when it is not taken")
    operands = [condition.to(dtypes.pred).reshape(()).node, *[graph.apply("tuple", *captured)] * 2]
    result: State = context.wrap(
        graph.apply("conditional", *operands, true_computation=first, false_computation=second)
    )
    return result


def _has_conditions(function: Function) -> bool:
    sites = [OpContext(node) for node in function.nodes]
    return any(ctx.op.infer(ctx) and ctx.conditions for ctx in sites)
