"""Recognising attention, however it is written out: a product, elementwise work, a softmax and another product.

The elementwise work, such as scaling, masking and capping, becomes the function `score` of the op `attention`.
Reshapes and transposes may stand anywhere in between.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import inf

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.errors import Refusal
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node, parameter, post_order
from tensorglass.ir.sizes import estimate
from tensorglass.ir.types import TensorType
from tensorglass.matching.patterns import Users
from tensorglass.matching.rules import Label, rule
from tensorglass.passes.rules.attention.thin import (
    View,
    carried,
    reshaped,
    stretched,
    thinned,
    transposed,
)
from tensorglass.passes.rules.constant_folding import uniform_value
from tensorglass.passes.rules.views import REARRANGING
from tensorglass.primitives import OPS
from tensorglass.primitives.context import OpContext, inverse_order, other_axes, pick
from tensorglass.primitives.op import Category
from tensorglass.primitives.reduction import operator_of
from tensorglass.tracing import graph
from tensorglass.tracing.combiners import enclose
from tensorglass.tracing.tracer import traced

_FURTHEST = 24
"""The most nodes that are searched between a softmax and either product."""
_MOST_MASK_OPS = 12
"""How many cheap ops of a mask are computed for each score, so that the mask need not be in memory."""
_SLICING = (*REARRANGING, "slice")
_AFTER_WEIGHTS = (*_SLICING, "convert", "divide", "multiply", "select")
"""What normalises, rounds or masks weights. An exponential that goes through anything else is not taken for them."""
NO_SOFTMAX = Refusal("neither of its factors comes from a softmax")


@rule("dot", Label.ROUNDING)
def recognise_attention(node: Node, module: Module, users: Users) -> Node | Refusal:
    """`dot(softmax(f(dot(q, k), sides...)), v) -> attention(q, k, v, sides..., score=f)`."""
    return attention_ending_in(node, module, users)


def attention_ending_in(mixing: Node, module: Module, users: Users) -> Node | Refusal:
    """The op `attention`, with views around it, that gives the result of a product. Or else why there is none."""
    paths = [_path_back(operand, "softmax") for operand in mixing.operands]
    if not any(paths):
        return _why_no_softmax(mixing)
    side = 0 if paths[0] else 1
    softmax = paths[side][-1]
    weights = _Weights.between(paths[side], module)
    if isinstance(weights, Refusal):
        return weights

    from_scores = _path_back(softmax.operands[0], "dot")
    if not from_scores:
        return Refusal("the scores of %{node.name} do not come from a product by elementwise ops", node=softmax)
    scoring = from_scores[-1]
    if len(softmax.attributes["dimensions"]) != 1:
        return Refusal("%{node.name} is a softmax over several axes", node=softmax)
    if not all(node.dtype.is_float for product in (scoring, mixing) for node in (product, *product.operands)):
        return Refusal("its products are not on floats")
    if softmax.dtype is dtypes.f64 and mixing.dtype is not dtypes.f64:
        return Refusal("its softmax is in f64, but not its result")

    frame = _Frame.of(from_scores, softmax, mixing, side, weights.views)
    if isinstance(frame, Refusal):
        return frame
    score = _ScoreFunction(scoring, from_scores, frame)
    result = score.lifted(softmax.operands[0], ())
    inside = {*score.nodes, *weights.nodes, softmax, mixing}
    for node in (*score.nodes, softmax, *weights.nodes):
        if (other := next((user for user in users(node) if user not in inside), None)) is not None:
            return Refusal(
                "%{other.name} also needs %{node.name}, which would not be in memory", other=other, node=node
            )

    if weights.zeroed_rows:
        # Equal scores make such a row the mean of the values. That less itself is what weights of 0 give: 0 or NaN.
        result = graph.apply("select", score.lifted(weights.zeroed_rows, ()), graph.constant(0, result.dtype), result)
    function = enclose("score", [score.product, *score.sides.values()], result)
    attention = graph.apply("attention", *frame.operands, *score.sides, score=function, zeroes=weights.zeroes)
    if weights.zeroed_rows:
        is_zeroed = stretched(carried(thinned(weights.zeroed_rows), frame.to_op), attention.shape)
        attention = graph.apply("select", is_zeroed, graph.apply("subtract", attention, attention), attention)
    return frame.as_result(attention)


def _is_elementwise(node: Node) -> bool:
    is_plain = node.op in OPS and node.op != "map" and OPS[node.op].category is Category.ELEMENTWISE
    return is_plain and all(operand.shape == node.shape for operand in node.operands)


def _path_back(start: Node, end: str, views: Sequence[str] = REARRANGING) -> list[Node]:
    """The nodes from `start` back to the nearest with the op `end`, through elementwise ops and these views."""
    paths, seen = [[start]], {start}
    for path in paths:  # breadth first
        node = path[-1]
        if node.op == end:
            return path
        if len(paths) < 2 * _FURTHEST and (node.op in views or _is_elementwise(node)):
            paths += [
                [*path, operand] for operand in node.operands if operand.op != "broadcast" and operand not in seen
            ]
            seen.update(node.operands)
    return []


def _why_no_softmax(mixing: Node) -> Refusal:
    """What keeps a product from being an attention, if one of its factors at least looks like the weights of one."""
    for factor in mixing.operands:
        path = _path_back(factor, "softmax", _SLICING) or _path_back(factor, "exponential", _SLICING)
        if not path or any(step.op not in _AFTER_WEIGHTS for step in path[:-1]):  # as in a SiLU or an ELU
            continue
        if path[-1].op == "exponential":
            return Refusal(
                "its weights come from %{node.name}, which is not part of a recognised softmax", node=path[-1]
            )
        if part := next((step for step in path if step.op == "slice"), None):
            return Refusal("%{node.name} takes only some of the softmax's weights, as with attention sinks", node=part)
    return NO_SOFTMAX


def _views_along(path: Sequence[Node]) -> tuple[View, ...]:
    """The views on a path back, in the order in which they are applied."""
    return tuple(View.of(node) for node in reversed(path) if node.op in REARRANGING)


# Between the softmax and the second product


@dataclass
class _Weights:
    """What a program does to the result of a softmax, before it multiplies the values."""

    views: tuple[View, ...]
    zeroes: str = "none"
    zeroed_rows: Node | None = None
    """A condition on whole rows that get weights of 0, as ONNX's Attention derives from its mask alone."""
    nodes: list[Node] = field(default_factory=list)

    @staticmethod
    def between(path: Sequence[Node], module: Module) -> _Weights | Refusal:
        steps = path[:-1]
        weights = _Weights(_views_along(path), nodes=list(steps))
        for step, source in zip(steps, path[1:], strict=True):
            if step.op in REARRANGING or (step.op == "convert" and step.dtype.is_float and step.dtype.bits >= 16):
                continue
            is_first = weights.zeroes == "none" and not weights.zeroed_rows
            if not is_first or not weights._take_zeroing(step, path[path.index(source) :], module):
                return Refusal("the {step.op} %{step.name} changes the weights after the softmax", step=step)
        return weights

    def _take_zeroing(self, step: Node, path: Sequence[Node], module: Module) -> bool:
        """Accept `select(condition, 0, weights)` of whole rows. The path leads from these weights to the softmax."""
        source, softmax = path[0], path[-1]
        if step.op != "select" or step.operands[2] is not source or uniform_value(step.operands[1]) != 0:
            return False
        condition = step.operands[0]
        if _is_comparison(condition, "NE") and condition.operands == (source, source):
            self.zeroes = "nan"
        elif source is softmax and _tests_for_masked_rows(condition, softmax, module):
            self.zeroes = "masked"
        elif not _views_along(path) and {*pick(thinned(condition).shape, softmax.attributes["dimensions"])} == {1}:
            self.zeroed_rows = condition
            return True
        else:
            return False
        self.nodes += [node for node in post_order([condition], {source, *softmax.operands}) if _varies(node)]
        return True


def _varies(node: Node) -> bool:
    return uniform_value(node) is None


def _is_comparison(node: Node, direction: str) -> bool:
    return node.op == "compare" and node.attributes["direction"] == direction


def _equals(node: Node, number: float) -> bool:
    return _is_comparison(node, "EQ") and bool(uniform_value(node.operands[1]) == number)


def _tests_for_masked_rows(condition: Node, softmax: Node, module: Module) -> bool:
    """Whether a condition says that a whole row of scores is -inf: by its maximum, or by a test of each."""
    (scores,), (axis,) = softmax.operands, softmax.attributes["dimensions"][:1]
    steps: list[str] = []
    spreading: list[View] = []
    node = condition
    while node is not scores:
        if node.op in ("broadcast", "reshape") and not {"maximum", "and", "or"} & {*steps}:
            spreading.insert(0, View.of(node))
        elif node.op == "reduce" and tuple(node.attributes["dimensions"]) == (axis,):
            operator = operator_of(OpContext(node, module)["to_apply"])
            starts = {"maximum": -inf, "and": True, "or": False}
            if operator not in starts or uniform_value(node.operands[1]) != starts[operator]:
                return False
            if carried(node, spreading).shape != (*scores.shape[:axis], 1, *scores.shape[axis + 1 :]):
                return False
            if any(list(view.axes) != sorted(view.axes) for view in spreading):
                return False
            steps.append(operator)
        elif node.op == "not" or (_equals(node, 0) and node.operands[0].dtype is dtypes.pred):
            steps.append("not")
        elif _equals(node, -inf):
            steps.append("compare")
        else:
            return False
        node = node.operands[0]
    return steps in (["compare", "maximum"], ["and", "compare"], ["not", "or", "not", "compare"])


# Which axis is which


@dataclass(frozen=True)
class _Frame:
    """How the axes of a softmax map onto the op's [batch..., queries, keys], with the op's first three operands."""

    to_op: tuple[View, ...]
    operands: tuple[Node, Node, Node]
    mixing: Node
    side: int
    """Which operand of the second product is the weights."""
    to_weights: tuple[View, ...]

    @staticmethod
    def of(
        from_scores: Sequence[Node], softmax: Node, mixing: Node, side: int, after: tuple[View, ...]
    ) -> _Frame | Refusal:
        scoring, shape = from_scores[-1], softmax.shape
        (key_axis,) = softmax.attributes["dimensions"]
        if shape[key_axis] == 1:
            return Refusal("it has only one key")
        query, key = (carried(_thin_factor(scoring, number), _views_along(from_scores)) for number in (0, 1))
        if key.shape[key_axis] == 1:
            query, key = key, query
        if query.shape[key_axis] != 1:
            return Refusal("both factors of %{node.name} vary along the axis of the softmax", node=scoring)
        value = carried(_thin_values(mixing, side), [view.inverse() for view in reversed(after)])

        # The queries are the longest axis that neither keys nor values vary with. Without one, a new axis is.
        shared = [axis for axis in other_axes(len(shape), [key_axis]) if key.shape[axis] == value.shape[axis] == 1]
        query_axes = sorted(shared, key=lambda axis: estimate(shape[axis]))[-1:]
        batch_axes = other_axes(len(shape), query_axes, [key_axis])
        order = (*batch_axes, *query_axes, key_axis)
        batch, keys = pick(shape, batch_axes), shape[key_axis]
        queries = sizes.product(pick(shape, query_axes))
        reordered = pick(shape, order)
        to_op = View("transpose", shape, reordered, order), View("reshape", reordered, (*batch, queries, keys))

        def operand(thin: Node, positions: sizes.Size) -> Node:
            moved = carried(thin, to_op)
            *own_batch, down, across, features = moved.shape
            return stretched(reshaped(moved, [*own_batch, down * across, features]), [*batch, positions, features])

        operands = operand(query, queries), operand(key, keys), operand(value, keys)
        frame = _Frame(to_op, operands, mixing, side, (*(view.inverse() for view in reversed(to_op)), *after))
        if not frame._sums_over_keys():
            return Refusal("it does not sum over the axis of %{node.name}, and that alone", node=softmax)
        return frame

    def _in_frame_of_weights(self, result: Node) -> Node:
        *rows, features = result.shape
        return carried(reshaped(result, [*rows, 1, features]), self.to_weights)

    def _sums_over_keys(self) -> bool:
        _, _, summed = _axes_of(self.mixing, self.side)
        weights = self.mixing.operands[self.side].shape
        expected = tuple(1 if axis in summed else extent for axis, extent in enumerate(weights))
        return self._in_frame_of_weights(self.operands[0]).shape[:-1] == expected

    def as_result(self, attention: Node) -> Node:
        """The op's result, with the axes and the dtype that the second product had."""
        batch, free, summed = _axes_of(self.mixing, self.side)
        moved = self._in_frame_of_weights(attention)
        features = len(moved.shape) - 1
        others = [features, *free] if self.side else [*free, features]
        result = reshaped(transposed(moved, [*batch, *others, *summed]), self.mixing.shape)
        return traced(result).to(self.mixing.dtype).node


def _axes_of(dot: Node, number: int) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """The batch axes, the free axes and the summed axes of one factor of a dot."""
    ctx, side = OpContext(dot), ("lhs", "rhs")[number]
    batch, summed = ctx[f"{side}_batch_dims"], ctx[f"{side}_contracting_dims"]
    return batch, other_axes(len(dot.operands[number].shape), batch, summed), summed


def _thin_factor(dot: Node, number: int) -> Node:
    """A factor as a thin tensor for the dot's result, with one further axis for what is summed."""
    factor = dot.operands[number]
    batch, free, summed = _axes_of(dot, number)
    own = pick(factor.shape, free)
    others = (1,) * len(_axes_of(dot, 1 - number)[1])
    shape = [*pick(factor.shape, batch), *(others + own if number else own + others)]
    features = sizes.product(pick(factor.shape, summed))
    return reshaped(transposed(factor, [*batch, *free, *summed]), [*shape, features])


def _thin_values(mixing: Node, side: int) -> Node:
    """The values as a thin tensor for the weights, with one further axis for their features."""
    values = mixing.operands[1 - side]
    batch, free, summed = _axes_of(mixing, 1 - side)
    weights_batch, weights_free, weights_summed = _axes_of(mixing, side)
    shape = [
        *pick(values.shape, [*batch, *summed]),
        *(1 for _ in weights_free),
        sizes.product(pick(values.shape, free)),
    ]
    grouped = reshaped(transposed(values, [*batch, *summed, *free]), shape)
    order = inverse_order([*weights_batch, *weights_summed, *weights_free])
    return transposed(grouped, [*order, len(order)])


# Between the first product and the softmax


class _ScoreFunction:
    """Builds the function of scalars that leads from one element of the first product to its score."""

    def __init__(self, scoring: Node, path: Sequence[Node], frame: _Frame) -> None:
        is_f64 = any(operand.dtype is dtypes.f64 for operand in frame.operands)
        self.product = parameter(0, TensorType(dtypes.f64 if is_f64 else dtypes.f32), "product")
        self.sides: dict[Node, Node] = {}
        """Each thin tensor that it reads, with its parameter."""
        self.nodes: list[Node] = []
        """The nodes of the program that depend on the first product, and that it takes the place of."""
        self._scoring, self._path, self._frame = scoring, path, frame
        self._mask_ops_left = _MOST_MASK_OPS
        self._known: dict[tuple[Node, tuple[View, ...]], Node] = {}

    def lifted(self, node: Node, views: tuple[View, ...]) -> Node:
        """The scalar for one element of a node, from which `views` lead to the operand of the softmax."""
        if (node, views) not in self._known:
            self._known[node, views] = self._lifted(node, views)
        return self._known[node, views]

    def _lifted(self, node: Node, views: tuple[View, ...]) -> Node:
        is_on_path = node in self._path and views == _views_along(self._path[: self._path.index(node)])
        if is_on_path or self._follows_path(node):
            self.nodes.append(node)
        if is_on_path and node is self._scoring:
            return traced(self.product).to(node.dtype).node
        if (value := uniform_value(node)) is not None:
            return graph.constant(value, node.dtype)
        if node.op in (*REARRANGING, "broadcast"):
            return self.lifted(node.operands[0], (View.of(node), *views))
        side = carried(_thin_if_iota(node), (*views, *self._frame.to_op))
        if _is_elementwise(node) and (node in self.nodes or self._is_worth_recomputing(node, side)):
            operands = tuple(self.lifted(operand, views) for operand in node.operands)
            attributes = {name: value for name, value in node.attributes.items() if name in OPS[node.op].attributes}
            return Node(node.op, operands, attributes, TensorType(node.dtype))
        if side not in self.sides:  # different views may lead to the same tensor
            self.sides[side] = parameter(1 + len(self.sides), TensorType(side.dtype), "side")
        return self.sides[side]

    def _follows_path(self, node: Node) -> bool:
        """Whether a node is elementwise work beside the path, as the test is in `select(s > 0, s, 0)`."""
        return _is_elementwise(node) and any(operand in self._path for operand in node.operands)

    def _is_worth_recomputing(self, node: Node, side: Node) -> bool:
        """Whether a node is a cheap step towards a mask that has an element for each query and key."""
        is_worth = 1 not in side.shape[-2:] and OPS[node.op].weight <= 2 and self._mask_ops_left > 0
        self._mask_ops_left -= is_worth
        return is_worth


def _thin_if_iota(node: Node) -> Node:
    if node.op != "iota":
        return node
    axis = node.attributes["iota_dimension"]
    shape = tuple(extent if at == axis else 1 for at, extent in enumerate(node.shape))
    return graph.apply("iota", type=TensorType(node.dtype, shape), iota_dimension=axis)


def products_after(node: Node, users: Users) -> Iterator[Node]:
    """The dots that a node leads to through a softmax or after one, and so may end an attention that it is in."""
    found = [node]
    for current in found:
        if current.op == "dot":
            yield current
        is_passed = current is node or current.op in (*_SLICING, "concatenate", "softmax") or _is_elementwise(current)
        if is_passed and len(found) < 2 * _FURTHEST:
            found += [user for user in users(current) if user not in found]
