"""Choosing layouts across a whole graph. A convolution makes its features the last axis, and a transpose restores
the order that its users expect. Each transpose then sinks through its users, until the next convolution reads it as a
view. So the tensors in between keep the new layout, and none is copied for it.
"""

from collections.abc import Sequence
from typing import Any

from tensorglass.ir.errors import Refusal
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import estimate
from tensorglass.ir.types import TensorType
from tensorglass.matching.patterns import satisfies
from tensorglass.matching.rules import Label, rule
from tensorglass.primitives import OPS
from tensorglass.primitives.context import OpContext, other_axes, pick
from tensorglass.primitives.op import Category
from tensorglass.primitives.reduction import operator_of
from tensorglass.tracing import graph

_FEWEST_FEATURES = 8
_IN_ORDER = Refusal("its function must meet the elements in their order")
_FOR_EACH_AXIS = {"pad": "padding", "slice": "slice"}
_PASSES = (*_FOR_EACH_AXIS, "concatenate", "reverse", "reduce-window")


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _before_transposing(node: Node, order: Sequence[int], operands: Sequence[Node], **attributes: Any) -> Node:
    type = TensorType(node.dtype, pick(node.shape, _inverse(order)))
    return graph.transpose(Node(node.op, tuple(operands), {**node.attributes, **attributes}, type), order)


@rule("convolution", Label.EXACT)
def put_features_last(node: Node, module: Module) -> Node | Refusal:
    """Vectors then run along them, however small the image is and whatever its strides."""
    given, _, result = OpContext(node, module)["dim_labels"].partition("->")
    groups, features = node.attributes.get("feature_group_count", 1), estimate(node.shape[result.index("f")])
    if result.endswith("f") or (features // groups if groups < features else features) < _FEWEST_FEATURES:
        return Refusal("they are last already, or too few to fill vectors")
    labels = result.replace("f", "") + "f"
    return _before_transposing(node, list(map(labels.index, result)), node.operands, dim_labels=f"{given}->{labels}")


def _folds_in_order(node: Node, module: Module) -> bool:
    return "to_apply" in node.attributes and not operator_of(OpContext(node, module)["to_apply"])


def _is_elementwise(node: Node) -> bool:
    is_plain = node.op in OPS and node.op not in ("map", "bitcast-convert") and isinstance(node.type, TensorType)
    return is_plain and OPS[node.op].category is Category.ELEMENTWISE


def _may_pass(node: Node) -> bool:
    is_transposed = any(operand.op == "transpose" for operand in node.operands)
    return is_transposed and (_is_elementwise(node) or (node.op in _PASSES and isinstance(node.type, TensorType)))


@rule(satisfies(_may_pass, "an op on a transpose, that works alike in any order of axes"), Label.ROUNDING)
def sink_transpose(node: Node, module: Module) -> Node | Refusal:
    if _folds_in_order(node, module):
        return _IN_ORDER
    full = [x for x in node.operands if x.shape and x.op != "broadcast"]
    orders = {x.attributes["dimensions"] if x.op == "transpose" else None for x in full}
    if len(orders) != 1 or any(len(x.shape) != len(node.shape) for x in full):
        return Refusal("its operands are in different orders")
    order: Any = orders.pop()
    back = _inverse(order)

    def restored(x: Node) -> Node:
        if x.op == "broadcast" and x.shape:
            return graph.broadcast(x.operands[0], pick(x.shape, back), pick(order, OpContext(x)["dimensions"]))
        return x.operands[0] if x.shape else x

    return _before_transposing(node, order, list(map(restored, node.operands)), **_renumbered(node, order))


def _renumbered(node: Node, order: Sequence[int]) -> dict[str, Any]:
    back = _inverse(order)
    if node.op in _FOR_EACH_AXIS:
        return {_FOR_EACH_AXIS[node.op]: pick(node.attributes[_FOR_EACH_AXIS[node.op]], back)}
    if node.op == "reduce-window":
        return {"window": {name: pick(values, back) for name, values in node.attributes["window"].items()}}
    return {"dimensions": pick(order, node.attributes["dimensions"])} if "dimensions" in node.attributes else {}


def _is_elementwise_on_a_reshape(node: Node) -> bool:
    return _is_elementwise(node) and any(x.op == "reshape" and x.operands[0].op == "transpose" for x in node.operands)


@rule(satisfies(_is_elementwise_on_a_reshape, "elementwise, on a reshaped transpose"), Label.EXACT)
def sink_reshaped_transpose(node: Node) -> Node | Refusal:
    full = {x for x in node.operands if x.shape and not (x.op == "broadcast" and not x.operands[0].shape)}
    if len(full) > 1:
        return Refusal("its other operands are not scalars")
    source = full.pop().operands[0]
    operands = (
        x if not x.shape else source if x.op == "reshape" else graph.broadcast(x.operands[0], source.shape)
        for x in node.operands
    )
    return graph.reshape(
        Node(node.op, tuple(operands), node.attributes, TensorType(node.dtype, source.shape)), node.shape
    )


@rule("reduce($inner=transpose($x), $initial)", Label.ROUNDING)
def reduce_before_transposing(node: Node, module: Module, inner: Node, x: Node, initial: Node) -> Node | Refusal:
    if _folds_in_order(node, module):
        return _IN_ORDER
    order = inner.attributes["dimensions"]
    kept = pick(order, other_axes(len(order), node.attributes["dimensions"]))
    axes = tuple(sorted(pick(order, node.attributes["dimensions"])))
    return _before_transposing(node, [sorted(kept).index(axis) for axis in kept], [x, initial], dimensions=axes)


RULES = (put_features_last, sink_transpose, sink_reshaped_transpose, reduce_before_transposing)
