"""Rules that recognise composites where a model or a dump spells them out in primitives.

Each replaces the nodes by one composite, which keeps them in its function `written`. So the rules are exact, whichever
way of rounding the program chose. Attention and quantised products, which are found elsewhere, may round otherwise.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorglass.ir import sizes
from tensorglass.ir.attributes import Enclosed
from tensorglass.ir.errors import Refusal
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node, parameter, post_order
from tensorglass.ir.sizes import Size
from tensorglass.matching.patterns import Users
from tensorglass.matching.rules import Label, rule
from tensorglass.passes.options import Options
from tensorglass.passes.rules.attention.recognition import recognise_attention
from tensorglass.passes.rules.block_recognition import recognise_quantised_weights
from tensorglass.passes.rules.constant_folding import uniform_value
from tensorglass.passes.trace import Trace
from tensorglass.primitives.context import OpContext, other_axes, pick
from tensorglass.primitives.reduction import operator_of

Axes = tuple[int, ...]
_STARTS = {"add": 0, "maximum": -np.inf}


def recognise_composites(module: Module, options: Options, trace: Trace) -> Module:
    return trace.rewrite(module, RULES, options, once=True)


@dataclass(frozen=True)
class _Statistic:
    """A value for each row of a tensor, seen through the broadcasts and reshapes that spread it over the rows."""

    node: Node
    axes: Axes
    """For each of its axes that is longer than 1, the axis of the whole tensor that it lies along."""

    @staticmethod
    def spread_as(node: Node) -> _Statistic:
        return _Statistic(node, _long_axes(node)).unspread()

    def unspread(self) -> _Statistic:
        node, axes = self.node, self.axes
        while node.op == "broadcast" or (node.op == "reshape" and _only_adds_unit_axes(node)):
            source = node.operands[0]
            if node.op == "broadcast":
                outer = dict(zip(_long_axes(node), axes, strict=True))
                targets = pick(node.attributes.get("dimensions", ()), _long_axes(source))
                axes = tuple(outer[target] for target in targets)
            node = source
        return _Statistic(node, axes)

    def operands_if(self, op: str) -> Sequence[_Statistic]:
        """The operands, if it is this elementwise op."""
        operands = self.node.operands if self.node.op == op else ()
        return [_Statistic(operand, self.axes).unspread() for operand in operands]

    def split_off_number(self, op: str) -> tuple[_Statistic, Node] | None:
        """The two operands, if it is `op` of a statistic and a scalar. The scalar comes last, unless `op` commutes."""
        operands = self.operands_if(op)
        orders = [operands] if op == "divide" else [operands, operands[::-1]]
        for statistic, number in filter(None, orders):
            if not number.node.shape:
                return statistic, number.node
        return None

    def reduction_by(self, op: str, module: Module) -> tuple[Node, Axes] | None:
        """The tensor and the axes, if it is a reduction by `op` that is spread back over the axes that it removed."""
        node = self.node
        if node.op != "reduce" or len(node.operands) != 2 or operator_of(OpContext(node, module)["to_apply"]) != op:
            return None
        tensor, start = node.operands
        reduced = tuple(sorted(node.attributes["dimensions"]))
        kept = tuple(axis for axis in other_axes(len(tensor.shape), reduced) if tensor.shape[axis] != 1)
        return (tensor, reduced) if kept == self.axes and uniform_value(start) == _STARTS[op] else None

    def mean(self, module: Module) -> tuple[Node, Axes] | None:
        """The tensor and the axes, if it is a sum that is divided by the number of its terms."""
        for op in "divide", "multiply":
            if (split := self.split_off_number(op)) and (summed := split[0].reduction_by("add", module)):
                tensor, axes = summed
                count = sizes.product(pick(tensor.shape, axes))
                if _is_count(split[1], count, is_inverted=op == "multiply"):
                    return summed
        return None


def _long_axes(node: Node) -> Axes:
    return tuple(axis for axis, extent in enumerate(node.shape) if extent != 1)


def _only_adds_unit_axes(reshape: Node) -> bool:
    source = reshape.operands[0]
    return pick(reshape.shape, _long_axes(reshape)) == pick(source.shape, _long_axes(source))


def _is_count(scalar: Node, count: Size, is_inverted: bool) -> bool:
    if not isinstance(count, int):
        size = scalar.operands[0] if scalar.op == "convert" else scalar
        return not is_inverted and size.op == "size" and size.attributes["value"] == count
    if not count:
        return False
    return bool(uniform_value(scalar) == np.array(1 / count if is_inverted else count, scalar.dtype.numpy))


def _centred(node: Node, by: str, module: Module) -> tuple[Node, Axes] | None:
    """The tensor and the axes, if the node is a tensor less its own "maximum" or "mean"."""
    if node.op != "subtract":
        return None
    tensor, centre = node.operands[0], _Statistic.spread_as(node.operands[1])
    found = centre.mean(module) if by == "mean" else centre.reduction_by(by, module)
    return found if found and found[0] is tensor else None


def _composite(op: str, root: Node, x: Node, users: Users, **attributes: Any) -> Node | Refusal:
    """The composite that stands for all the nodes between `x` and `root`, unless others need one of those."""
    if not x.dtype.is_float:
        return Refusal("it is not on floats")
    argument = parameter(0, x.type, x.name, x.location)
    inside, varying = {x: argument}, {x}
    nodes = list(post_order([root], {x}))
    for node in nodes:
        inside[node] = node.with_operands(inside[operand] for operand in node.operands)
        if not varying.isdisjoint(node.operands):
            varying.add(node)
    for node in nodes[:-1]:
        if node in varying and not all(user in inside for user in users(node)):
            return Refusal("%{node.name} is also used outside it", node=node)
    written = Function(op.replace("-", "_"), (argument,), tuple(inside.values()), inside[root], location=root.location)
    return Node(op, (x,), {**attributes, "written": Enclosed(written.name, written)}, root.type)


@rule("divide($weights=exponential($shifted=subtract), $total)", Label.EXACT)
def recognise_softmax(
    node: Node, module: Module, users: Users, weights: Node, shifted: Node, total: Node
) -> Node | Refusal:
    """exp(x - max(x)) / sum(exp(x - max(x)))"""
    if not (found := _centred(shifted, "maximum", module)):
        return Refusal("what is subtracted is not the maximum")
    x, axes = found
    if _Statistic.spread_as(total).reduction_by("add", module) != (weights, axes):
        return Refusal("the divisor is not the sum of the exponentials over the same axes")
    return _composite("softmax", node, x, users, dimensions=axes)


@rule("subtract($shifted=subtract, $logarithm=broadcast)", Label.EXACT)
def recognise_log_softmax(node: Node, module: Module, users: Users, shifted: Node, logarithm: Node) -> Node | Refusal:
    """x - max(x) - log(sum(exp(x - max(x))))"""
    if not (found := _centred(shifted, "maximum", module)):
        return Refusal("what is subtracted first is not the maximum")
    x, axes = found
    for total in _Statistic.spread_as(logarithm).operands_if("log"):
        weights, summed = total.reduction_by("add", module) or (x, None)
        if summed == axes and weights.op == "exponential" and weights.operands[0] is shifted:
            return _composite("log-softmax", node, x, users, dimensions=axes)
    return Refusal("what is subtracted next is not the logarithm of the sum of the exponentials")


@rule("divide($x, $scale=broadcast) | multiply($x, $scale=broadcast) | multiply($scale=broadcast, $x)", Label.EXACT)
def recognise_normalisation(node: Node, module: Module, users: Users, x: Node, scale: Node) -> Node | Refusal:
    """x / sqrt(mean(x * x) + epsilon), which is a layer norm if the mean has been subtracted from x."""
    radicand = _under_the_root(_Statistic.spread_as(scale), is_inverted=node.op == "multiply")
    split = radicand and radicand.split_off_number("add")
    epsilon = uniform_value(split[1]) if split else None
    if not split or epsilon is None or not node.dtype.is_float:
        return Refusal("it is not divided by the root of something plus a constant")
    squares, axes = split[0].mean(module) or (x, ())
    if squares.op != "multiply" or squares.operands != (x, x):
        return Refusal("that is not the mean of its squares")
    attributes = {"dimensions": axes, "epsilon": float(str(epsilon))}  # the short spelling of the same number
    centred = _centred(x, "mean", module)
    if centred and centred[1] == axes and (whole := _composite("layer-norm", node, centred[0], users, **attributes)):
        return whole
    return _composite("rms-norm", node, x, users, **attributes)


def _under_the_root(scale: _Statistic, is_inverted: bool) -> _Statistic | None:
    """The v of sqrt(v) or, if the scale is inverted, of rsqrt(v) or 1 / sqrt(v)."""
    quotient = scale.operands_if("divide")
    if is_inverted and quotient and uniform_value(quotient[0].node) == 1:
        scale, is_inverted = quotient[1], False
    return next(iter(scale.operands_if("rsqrt" if is_inverted else "sqrt")), None)


RULES = (
    recognise_softmax,
    recognise_log_softmax,
    recognise_normalisation,
    recognise_attention,
    recognise_quantised_weights,
)
