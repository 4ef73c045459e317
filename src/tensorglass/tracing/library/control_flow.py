"""Loops and branches whose bodies are Python functions, which may use any value from outside."""

from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

from tensorglass.ir import dtypes
from tensorglass.ir.attributes import Enclosed
from tensorglass.ir.dtypes import DType
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Function, Node, parameter
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import TensorType, TupleType
from tensorglass.primitives.context import OpContext
from tensorglass.tracing import graph
from tensorglass.tracing.tracer import Traced, Tracer

T = TypeVar("T")
State = Sequence[Any]
"""Values as `Tracer.wrap` gives them."""


class VaryingShapes(Error):
    """A loop or a branch cannot be one primitive, since its shapes are not the same each time."""


def scalar_function(name: str, tracer: Tracer, types: Sequence[DType], body: Callable[..., Any]) -> Enclosed:
    """A Python function of scalars, as the `to_apply` of a primitive."""
    parameters = [parameter(number, TensorType(dtype)) for number, dtype in enumerate(types)]
    result = tracer.unwrap(body(*map(tracer.wrap, parameters)))
    return Enclosed(name, tracer.function(name, parameters, result, {node: node for node in parameters}))


def loop(tracer: Tracer, initial: State, test: Callable[..., Traced], body: Callable[..., State]) -> State:
    """Replace a state by what `body` makes of it, for as long as `test` holds. Each takes it as its arguments."""
    start = [tracer.unwrap(value) for value in initial]
    outside = tracer.finished_nodes()
    carried = [parameter(number, node.type) for number, node in enumerate(start)]
    with tracer.inside_control_flow():
        holds = test(*map(tracer.wrap, carried)).reshape(()).node
        following = [tracer.unwrap(value) for value in body(*map(tracer.wrap, carried))]
    for before, after in zip(carried, following, strict=True):
        if before.type != after.type:
            raise VaryingShapes(f"a value that goes round the loop changes from {before.type} to {after.type}")

    # HLO's functions have no free variables, so what they capture goes round the loop too.
    captured = _captures([holds, *following], carried, outside)
    final = graph.apply(
        "while",
        graph.apply("tuple", *start, *captured),
        condition=_function_of_tuple("condition", tracer, carried + captured, holds),
        body=_function_of_tuple("body", tracer, carried + captured, graph.apply("tuple", *following, *captured)),
    )
    return [tracer.wrap(node) for node in graph.unpack(final)[: len(start)]]


def repeat(tracer: Tracer, count: Size, initial: State, body: Callable[..., State]) -> State:
    """A loop with a trip count. `body` takes the number of the iteration, and then the state."""

    def test(iteration: Traced, *state: Any) -> Traced:
        return iteration < count

    def step(iteration: Traced, *state: Any) -> State:
        return [iteration + 1, *body(iteration, *state)]

    return loop(tracer, [tracer.number(0), *initial], test, step)[1:]


def probe(tracer: Tracer, state: State, body: Callable[..., T]) -> T:
    """What the body of a loop gives for any state of these types, to be looked at but not used."""
    placeholders = [parameter(0, tracer.unwrap(value).type) for value in state]
    with tracer.inside_control_flow():
        return body(*map(tracer.wrap, placeholders))


def branch(condition: Traced, chosen: Callable[[], State], otherwise: Callable[[], State]) -> State:
    """The results of `chosen` if the condition holds, and else those of `otherwise`. Only one of them runs."""
    tracer = condition.tracer
    outside = tracer.finished_nodes()
    with tracer.inside_control_flow():
        if_true = tracer.unwrap(tuple(chosen()))
        if_false = tracer.unwrap(tuple(otherwise()))
    if if_true.type != if_false.type:
        raise VaryingShapes(f"one branch gives {if_true.type}, and the other {if_false.type}")

    captured = _captures([if_true, if_false], (), outside)
    true_branch = _function_of_tuple("then", tracer, captured, if_true)
    false_branch = _function_of_tuple("else", tracer, captured, if_false)
    if not tracer.is_only_typing and (_has_conditions(true_branch.function) or _has_conditions(false_branch.function)):
        raise VaryingShapes("a branch needs something of the sizes, which need not hold when it is not taken")

    predicate = condition.to(dtypes.pred).reshape(()).node
    arguments = graph.apply("tuple", *captured)
    conditional = graph.apply(
        "conditional", predicate, arguments, arguments, true_computation=true_branch, false_computation=false_branch
    )
    results: State = tracer.wrap(conditional)
    return results


def _captures(results: Sequence[Node], own_parameters: Sequence[Node], outside: Container[Node]) -> list[Node]:
    """The nodes from outside that some results use. Scalar constants and sizes are made again inside, as code."""

    def is_captured(node: Node) -> bool:
        if node.op in ("size", "omitted") or (node.op == "constant" and not node.shape):
            return False
        return (node in outside or node.op == "parameter") and node not in own_parameters

    captured = []
    seen = set(results)
    pending = list(dict.fromkeys(results))
    while pending:
        node = pending.pop()
        if is_captured(node):
            captured.append(node)
        else:
            pending += [operand for operand in dict.fromkeys(node.operands) if operand not in seen]
            seen.update(node.operands)
    return captured


def _function_of_tuple(name: str, tracer: Tracer, inputs: Sequence[Node], result: Node) -> Enclosed:
    state = parameter(0, TupleType(tuple(node.type for node in inputs)), "state")
    elements = dict(zip(inputs, graph.unpack(state), strict=True))
    return Enclosed(name, tracer.function(name, [state], result, elements))


def _has_conditions(function: Function) -> bool:
    """Whether the type rule of any node needs something of the sizes that only a call can test."""
    for node in function.nodes:
        ctx = OpContext(node)
        ctx.op.infer(ctx)
        if ctx.conditions:
            return True
    return False
