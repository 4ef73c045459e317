"""Rules that recognise composites where a model or a dump spells them out in primitives.

Each replaces the nodes by one composite, which keeps them in its function `written`. So the rules are exact, whichever
way of rounding the program chose. Attention and quantised products, which are found elsewhere, may round otherwise.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ml_dtypes import finfo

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
from tensorglass.passes.rules.views import before_widening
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

    def unrounded(self) -> _Statistic:
        """The same values, before they were rounded or widened."""
        statistic = self
        while (source := _unrounded(statistic.node)) is not statistic.node:
            statistic = _Statistic(source, statistic.axes).unspread()
        return statistic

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
        if node.op != "reduce" or len(node.operands) != 2 or _operator_of(node, module) != op:
            return None
        tensor, start = node.operands
        reduced = tuple(sorted(node.attributes["dimensions"]))
        kept = tuple(axis for axis in other_axes(len(tensor.shape), reduced) if tensor.shape[axis] != 1)
        return (tensor, reduced) if kept == self.axes and uniform_value(start) == _STARTS[op] else None

    def axes_reduced(self, x: Node, op: str, module: Module) -> Axes | None:
        """The axes, if it is a reduction of `x` by `op`. XLA may reduce `x` before that gets its axes of size 1."""
        if x.op == "reshape" and _only_adds_unit_axes(x) and self.node.operands[:1] == x.operands:
            inner, outer = _long_axes(x.operands[0]), _long_axes(x)
            kept = tuple(inner[outer.index(axis)] for axis in self.axes)
            found = _Statistic(self.node, kept).reduction_by(op, module)
            reduced = other_axes(len(x.shape), self.axes)
            return (tuple(axis for axis in reduced if axis in outer) or None) if found else None
        found = self.reduction_by(op, module)
        return found[1] if found and found[0] is x else None

    def mean(self, module: Module) -> tuple[Node, Axes] | None:
        """The tensor and the axes, if it is a sum that is divided by the number of its terms."""
        for op in "divide", "multiply":
            if (split := self.split_off_number(op)) and (summed := split[0].reduction_by("add", module)):
                tensor, axes = summed
                count = sizes.product(pick(tensor.shape, axes))
                if _is_count(split[1], count, is_inverted=op == "multiply"):
                    return summed
        return None


def _unrounded(node: Node) -> Node:
    while node.op in ("convert", "reduce-precision") and node.dtype.is_float and node.operands[0].dtype.is_float:
        node = node.operands[0]
    return node


def _operator_of(reduction: Node, module: Module) -> str | None:
    """The op that a reduction applies. XLA rounds each step of a maximum of halves to a half, which changes nothing."""
    combiner = OpContext(reduction, module)["to_apply"]
    narrow = before_widening(combiner.result)
    is_of_halves = narrow.op == "convert" and narrow.dtype is before_widening(reduction.operands[0]).dtype
    if is_of_halves and narrow.operands[0].op == "maximum":
        combiner = combiner.with_body(combiner.parameters, narrow.operands[0])
    return operator_of(combiner)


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
    if x.op == "reshape":  # some steps may read the same elements before it
        inside[x.operands[0]] = Node("reshape", (argument,), {}, x.operands[0].type)
        varying.add(x.operands[0])
    nodes = list(post_order([root], set(inside)))
    for node in nodes:
        inside[node] = node.with_operands(inside[operand] for operand in node.operands)
        if not varying.isdisjoint(node.operands):
            varying.add(node)
    for node in nodes[:-1]:
        if node in varying and not all(user in inside for user in users(node)):
            return Refusal("%{node.name} is also used outside it", node=node)
    needed = set(post_order([inside[root]]))
    body = tuple(node for node in inside.values() if node in needed)
    written = Function(op.replace("-", "_"), (argument,), body, inside[root], location=root.location)
    return Node(op, (x,), {**attributes, "written": Enclosed(written.name, written)}, root.type)


@rule(
    "divide($weights=(exponential | convert), $scale) | multiply($weights=(exponential | convert), $scale)", Label.EXACT
)
def recognise_softmax(node: Node, module: Module, users: Users, weights: Node, scale: Node) -> Node | Refusal:
    """exp(x - max(x)) / sum(exp(x - max(x))), also by a reciprocal, and with a half's steps done in f32."""
    exponentials = _unrounded(weights)
    shifted = _unrounded(exponentials.operands[0]) if exponentials.op == "exponential" else exponentials
    if shifted is exponentials or shifted.op != "subtract" or shifted.type != node.type:
        return Refusal("what is divided is not the exponential of a difference")
    x, peak = shifted.operands[0], _Statistic.spread_as(shifted.operands[1]).unrounded()
    axes = peak.axes_reduced(x, "maximum", module)
    if axes is None:
        return Refusal("what is subtracted is not the maximum")

    total = _Statistic.spread_as(scale).unrounded()
    if node.op == "multiply":
        quotient = total.operands_if("divide")
        if not quotient or uniform_value(quotient[0].node) != 1:
            return Refusal("the factor is not a reciprocal")
        total = quotient[1].unrounded()
    summed = total.reduction_by("add", module)
    if not summed or (_unrounded(summed[0]), summed[1]) != (exponentials, axes):
        return Refusal("the divisor is not the sum of the exponentials over the same axes")

    softmax = _composite("softmax", node, x, users, dimensions=axes)
    if isinstance(softmax, Node) and not _keeps_the_precision_of(x, softmax.attributes["written"].function):
        return Refusal("it rounds to a dtype that cannot hold %{node.name}", node=x)
    return softmax


def _keeps_the_precision_of(x: Node, written: Function) -> bool:
    """Whether every rounding is to a format that holds each element of `x`, and so its maximum."""
    needed = finfo(before_widening(x).dtype.numpy)
    for node in written.nodes:
        if node.op == "reduce-precision":
            exponent_bits, mantissa_bits = node.attributes["exponent_bits"], node.attributes["mantissa_bits"]
        elif node.op == "convert" and node.dtype.is_float:
            exponent_bits, mantissa_bits = finfo(node.dtype.numpy).nexp, finfo(node.dtype.numpy).nmant
        else:
            continue
        if exponent_bits < needed.nexp or mantissa_bits < needed.nmant:
            return False
    return True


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
