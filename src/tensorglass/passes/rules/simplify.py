"""The algebraic simplifier: named rules, none of which changes a NaN, an infinity or the sign of a zero."""

from collections.abc import Callable
from typing import Any

from tensorglass.ir import sizes
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.errors import Refusal
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import TensorType
from tensorglass.matching.node_patterns import op
from tensorglass.matching.patterns import Pattern, any_of, satisfies
from tensorglass.matching.rules import Label, rule
from tensorglass.passes.options import Options
from tensorglass.passes.rules import constant_folding
from tensorglass.passes.rules.constant_folding import uniform_value
from tensorglass.passes.trace import Trace
from tensorglass.primitives import OPS, scalar
from tensorglass.primitives.context import OpContext, pick
from tensorglass.primitives.elementwise.definition import computable
from tensorglass.primitives.op import Category
from tensorglass.tracing import graph


def _everywhere(description: str, wanted: Callable[[Node], Any]) -> Pattern:
    """A pattern for a splat of the wanted number. It is compared by bits, so the two zeros differ."""

    def test(node: Node) -> bool:
        value = uniform_value(node)
        if value is None:
            return False
        number = wanted(node)
        exact = scalar.constant(number, node.dtype).node.attributes["value"]
        return bool(value.tobytes() == exact.tobytes() and computable(exact) == number)

    return satisfies(test, f"{description} everywhere")


# Arithmetic


def _unless_complex(x: Node) -> Node | Refusal:
    return Refusal("an infinite part would turn the other to NaN") if x.dtype.kind is Kind.COMPLEX else x


def _with_identity(name: str, identity: Callable[..., Any]) -> Pattern:
    return op(name, "$x", _everywhere("the identity", lambda node: identity(node.dtype)), either_order=True)


@rule(any_of(*(_with_identity(name, record.identity) for name, record in OPS.items() if record.identity)), Label.EXACT)
def drop_identity_operand(x: Node) -> Node | Refusal:
    """`x + 0 -> x`, `x * 1 -> x` and so on. For floats the identity of addition is -0, since -0 + 0 is +0."""
    return _unless_complex(x)


@rule("subtract($x, 0) | divide($x, 1)", Label.EXACT)
def drop_right_identity(x: Node) -> Node | Refusal:
    """`x - 0 -> x` and `x / 1 -> x`."""
    return _unless_complex(x)


@rule("select($condition, $x, $y)", Label.EXACT)
def decide_select(condition: Node, x: Node, y: Node) -> Node | Refusal:
    """`select(true, x, y) -> x`, `select(false, x, y) -> y` and `select(c, x, x) -> x`."""
    value = uniform_value(condition)
    if value is None and x is not y:
        return Refusal("its condition is not known, and its choices differ")
    return y if value is None or not value else x


@rule("require($x, $holds)", Label.EXACT)
def drop_met_requirement(x: Node, holds: Node) -> Node | Refusal:
    """`require(x, true) -> x`."""
    return x if uniform_value(holds) else Refusal("it is not known to hold")


@rule("size", Label.EXACT)
def write_settled_size(node: Node) -> Node | Refusal:
    """`size(n) -> constant(n)`, once `n` is no longer symbolic."""
    value = node.attributes["value"]
    return graph.constant(value, node.dtype) if isinstance(value, int) else Refusal("it is symbolic")


@rule("(convert | bitcast-convert)($x)", Label.EXACT)
def drop_idle_conversion(node: Node, x: Node) -> Node | Refusal:
    """`convert(x) -> x`, where the dtype stays the same."""
    return x if x.dtype is node.dtype else Refusal("it changes the dtype")


def _is_elementwise_on_broadcasts(node: Node) -> bool:
    is_elementwise = node.op in OPS and node.op != "map" and OPS[node.op].category is Category.ELEMENTWISE
    return is_elementwise and all(x.op == "broadcast" and x.shape == node.shape for x in node.operands)


@rule(satisfies(_is_elementwise_on_broadcasts, "elementwise, on broadcasts alone"), Label.EXACT)
def compute_before_broadcasting(node: Node) -> Node | Refusal:
    """`op(broadcast(x), broadcast(y)) -> broadcast(op(x, y))`, for an elementwise op."""
    sources = [operand.operands[0] for operand in node.operands]
    # Each is the shape of a source and the axes that it becomes. A scalar suits any of them.
    ways = {(x.operands[0].shape, x.attributes.get("dimensions", ())) for x in node.operands} - {((), ())}
    if len(ways) > 1:
        return Refusal("its operands are broadcast in different ways")
    shape, axes = ways.pop() if ways else ((), ())
    if sizes.product(shape) == node.tensor.size and shape:
        return Refusal("the broadcasts repeat nothing")
    operands = tuple(x if x.shape == shape else graph.broadcast(x, shape) for x in sources)
    attributes = {name: value for name, value in node.attributes.items() if name in OPS[node.op].attributes}
    small = Node(node.op, operands, attributes, TensorType(node.dtype, shape))
    return graph.broadcast(small, node.shape, axes)


# Movement


@rule("(reshape | slice | concatenate)($x)", Label.EXACT)
def drop_idle_move(node: Node, x: Node) -> Node | Refusal:
    """`reshape(x) -> x`, and likewise `slice` and `concatenate`, where the shape stays the same."""
    return x if x.shape == node.shape else Refusal("it changes the shape")


@rule("pad($x, _)", Label.EXACT)
def drop_idle_pad(node: Node, x: Node) -> Node | Refusal:
    """`pad(x, value) -> x`, where all the padding is zero."""
    return x if all(amounts == (0, 0, 0) for amounts in OpContext(node)["padding"]) else Refusal("it pads")


@rule("(broadcast | transpose)($x)", Label.EXACT)
def reshape_where_order_stays(node: Node, x: Node) -> Node | Refusal:
    """`transpose(x) -> reshape(x)`, and likewise `broadcast`, where only axes of extent 1 move or appear."""
    if x.tensor.size != node.tensor.size or (x.op == "constant" and not x.shape and node.shape):
        return Refusal("it repeats elements")
    shape = x.shape if node.op == "broadcast" else node.shape
    axes = [axis for axis, extent in zip(OpContext(node)["dimensions"], shape, strict=True) if extent != 1]
    return graph.reshape(x, node.shape) if axes == sorted(axes) else Refusal("it reorders elements")


@rule("reshape(reshape($x))", Label.EXACT)
def merge_reshapes(node: Node, x: Node) -> Node:
    """`reshape(reshape(x)) -> reshape(x)`."""
    return graph.reshape(x, node.shape)


@rule("transpose($inner=transpose($x))", Label.EXACT)
def merge_transposes(node: Node, inner: Node, x: Node) -> Node:
    """`transpose(transpose(x)) -> transpose(x)`."""
    return graph.transpose(x, pick(inner.attributes["dimensions"], node.attributes["dimensions"]))


@rule("broadcast($inner=broadcast($x))", Label.EXACT)
def merge_broadcasts(node: Node, inner: Node, x: Node) -> Node:
    """`broadcast(broadcast(x)) -> broadcast(x)`."""
    return graph.broadcast(x, node.shape, pick(OpContext(node)["dimensions"], OpContext(inner)["dimensions"]))


@rule("(reshape | transpose | slice | reverse)(broadcast($x: scalar))", Label.EXACT)
def move_repeated_scalar(node: Node, x: Node) -> Node:
    """`view(broadcast(scalar)) -> broadcast(scalar)`."""
    return graph.broadcast(x, node.shape)


GENERAL_RULES = (
    *constant_folding.RULES,
    drop_identity_operand,
    drop_right_identity,
    decide_select,
    drop_met_requirement,
    write_settled_size,
    drop_idle_conversion,
    compute_before_broadcasting,
    drop_idle_move,
    drop_idle_pad,
    reshape_where_order_stays,
    merge_reshapes,
    merge_transposes,
    merge_broadcasts,
    move_repeated_scalar,
)
"""The rules that any compiler would want. `tensorglass.rewrite` applies these by default."""


def simplify(module: Module, options: Options, trace: Trace) -> Module:
    """Fold constants and apply algebraic identities, such as `x * 1 -> x`, until no rule fires."""
    return trace.rewrite(module, GENERAL_RULES, options)
