"""Rules that keep the factors of a product narrow in memory, for a back end that widens them in registers.

A `dot` or a `convolution` may have operands of any dtypes, and multiplies in that of its sum. So the conversions that
a model writes before a product can move into it, and a quantised product can be summed in integers, as in
`dot(s16, s8) -> s32`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import DType, Kind
from tensorglass.ir.errors import Refusal
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import TensorType
from tensorglass.matching.rules import Label, rule
from tensorglass.passes.rules.constant_folding import has_data
from tensorglass.primitives.context import OpContext, other_axes, pick
from tensorglass.primitives.elementwise.dot_products import fits_s16
from tensorglass.primitives.products import convolution_axes, summed_axes
from tensorglass.primitives.windows import WindowGeometry
from tensorglass.tracing import graph

_PRODUCT = "(dot | convolution)($x, $weights)"
_REARRANGING = ("reshape", "transpose")
_DEEPEST = 8
"""The longest chain of ops that is followed from a factor."""
_NOT_NARROW = Refusal("its weights are not stored in a narrower dtype")


# Integers, in whatever dtype they are held


@dataclass(frozen=True)
class _Integers:
    """A tensor whose values are small integers, rebuilt in s16, with bounds on them."""

    node: Node
    least: int
    greatest: int

    @property
    def magnitude(self) -> int:
        return max(-self.least, self.greatest)

    def narrowest(self) -> Node:
        """The values in 8 bits, if they fit."""
        holding = (dtype for dtype in (dtypes.s8, dtypes.u8) if _holds(dtype, self.least, self.greatest))
        return _converted(self.node, next(holding, dtypes.s16))


def _holds(dtype: DType, least: int, greatest: int) -> bool:
    low, high = dtype.range
    return low <= least and greatest <= high


def _converted(node: Node, dtype: DType) -> Node:
    """A conversion that is known to keep every value. It undoes a widening, rather than follow one."""
    if node.op == "convert" and node.operands[0].dtype is dtype and dtype.bits < node.dtype.bits:
        return node.operands[0]
    return node if node.dtype is dtype else graph.apply("convert", node, type=TensorType(dtype, node.shape))


def _as_integers(node: Node, depth: int = _DEEPEST) -> _Integers | None:
    """A tensor as integers that fit s16, if range analysis shows that it is such: `convert(u8) - zero_point`, say."""
    dtype = node.dtype
    if fits_s16(dtype):
        return _Integers(_converted(node, dtypes.s16), *dtype.range)
    if not depth or dtype not in (dtypes.s32, dtypes.f32):  # in which arithmetic on such integers is exact
        return None
    if has_data(node):
        return _constant_integers(node)
    if node.op not in ("convert", "add", "subtract", "broadcast", *_REARRANGING):
        return None
    parts = [part for operand in node.operands if (part := _as_integers(operand, depth - 1))]
    if len(parts) < len(node.operands):
        return None
    first, last = parts[0], parts[-1]
    if node.op == "convert":
        return first
    least, greatest = first.least, first.greatest
    if node.op == "add":
        least, greatest = least + last.least, greatest + last.greatest
    elif node.op == "subtract":
        least, greatest = least - last.greatest, greatest - last.least
    if not _holds(dtypes.s16, least, greatest):
        return None
    rebuilt = Node(node.op, tuple(part.node for part in parts), node.attributes, TensorType(dtypes.s16, node.shape))
    return _Integers(rebuilt, least, greatest)


def _constant_integers(node: Node) -> _Integers | None:
    value = node.attributes["value"]
    is_whole = value.size and np.isfinite(value).all() and (value == np.trunc(value)).all()
    if not is_whole or not _holds(dtypes.s16, value.min(), value.max()):
        return None
    return _Integers(graph.constant(value, dtypes.s16), int(value.min()), int(value.max()))


def _integer_product(node: Node, x: _Integers, weights: _Integers) -> Node:
    """The product in s32. Its first factor is broadcast from memory in pairs, so that one is widened beforehand."""
    operands = x.node, weights.narrowest()
    return Node(node.op, operands, node.attributes, TensorType(dtypes.s32, node.shape))


@rule(_PRODUCT, Label.EXACT)
def narrow_integer_factors(node: Node, x: Node, weights: Node) -> Node | Refusal:
    """`dot(convert(x) - zero, convert(w)) -> dot(s16, s8)`, in s32, where the factors' values fit those dtypes."""
    is_narrow_already = x.dtype is dtypes.s16 and weights.dtype.bits <= 16
    if node.dtype is not dtypes.s32 or is_narrow_already or {x.dtype.kind, weights.dtype.kind} - {*Kind.INTEGER}:
        return Refusal("it is not a sum of integers in s32, or is narrow already")
    left, right = _as_integers(x), _as_integers(weights)
    if not (left and right):
        return Refusal("its factors may not fit 16 bits")
    return _integer_product(node, left, right)


# Dequantised factors


@dataclass(frozen=True)
class _Dequantised:
    """A factor that is integers times constant scales: one for all, or one for each position along an axis."""

    integers: _Integers
    scales: Node
    axis: int | None


def _as_dequantised(node: Node, depth: int = _DEEPEST) -> _Dequantised | None:
    if node.op in _REARRANGING and depth:
        inner = _as_dequantised(node.operands[0], depth - 1)
        return inner and _rearranged(inner, node)
    if node.op != "multiply" or node.dtype is not dtypes.f32:
        return None
    for steps, spread in node.operands, node.operands[::-1]:
        if spread.op != "broadcast" or not has_data(spread.operands[0]):
            continue
        value = spread.operands[0].attributes["value"]
        axes = [axis for axis, extent in zip(OpContext(spread)["dimensions"], value.shape, strict=True) if extent != 1]
        # An infinite scale would make NaN of a single zero, and only infinity of a sum.
        if len(axes) <= 1 and np.isfinite(value).all() and (integers := _as_integers(steps)):
            return _Dequantised(integers, graph.constant(value.squeeze()), axes[0] if axes else None)
    return None


def _rearranged(factor: _Dequantised, view: Node) -> _Dequantised | None:
    axis = factor.axis
    if axis is not None:
        if view.op != "transpose":
            return None
        axis = view.attributes["dimensions"].index(axis)
    moved = Node(view.op, (factor.integers.node,), view.attributes, TensorType(dtypes.s16, view.shape))
    return _Dequantised(replace(factor.integers, node=moved), factor.scales, axis)


def _result_axes(ctx: OpContext, operand: int) -> dict[int, int]:
    """The axis of a product's result that each axis of an operand becomes, for those that are kept as they are."""
    if ctx.op.name == "convolution":
        _, (outputs, *_), (_, features, *_) = convolution_axes(ctx)
        return {outputs: features} if operand else {}
    sides = [(ctx[f"{side}_batch_dims"], ctx[f"{side}_contracting_dims"]) for side in ("lhs", "rhs")]
    free = [other_axes(tensor.rank, *side) for tensor, side in zip(ctx.tensors, sides, strict=True)]
    batch, _ = sides[operand]
    first_free = len(batch) + (len(free[0]) if operand else 0)
    kept = [*range(len(batch)), *range(first_free, first_free + len(free[operand]))]
    return dict(zip([*batch, *free[operand]], kept, strict=True))


def _scales_of_result(ctx: OpContext, operand: int, factor: _Dequantised) -> Node | None:
    """A factor's scales, spread over the result. None if they vary along an axis that is summed."""
    if factor.axis is None:
        return graph.broadcast(factor.scales, ctx.result.shape)
    axis = _result_axes(ctx, operand).get(factor.axis)
    return None if axis is None else graph.broadcast(factor.scales, ctx.result.shape, [axis])


def _sums_in_pairs(ctx: OpContext, x: _Integers, weights: _Integers) -> bool:
    """Whether a sum in s32 cannot overflow, and has whole pairs of terms for a dot-product instruction."""
    summed = pick(ctx.tensors[1].shape, summed_axes(ctx))
    terms = sizes.product(summed)
    if not summed or not isinstance(terms, int):
        return False
    return summed[-1] % 2 == 0 and terms * x.magnitude * weights.magnitude < 2**31


def _stay_in_range(left: _Dequantised, right: _Dequantised) -> bool:
    """Whether both factors are finite, and the products of their scales neither overflow nor underflow in f32."""
    smallest, largest = float(np.finfo(np.float32).smallest_normal), float(np.finfo(np.float32).max)
    least_product = greatest_product = 1.0
    for factor in left, right:
        scales = np.abs(factor.scales.attributes["value"])
        greatest = float(scales.max(initial=0))
        if greatest * factor.integers.magnitude > largest:
            return False
        greatest_product *= greatest
        least_product *= float(scales.min(initial=np.inf, where=scales != 0))
    return smallest <= least_product and greatest_product <= largest


@rule(_PRODUCT, Label.ROUNDING)
def scale_after_summing(node: Node, module: Module, x: Node, weights: Node) -> Node | Refusal:
    """`dot(i * s, j * t) -> convert(dot(i, j)) * (s * t)`, for integers `i` and `j` and constant scales.

    That is how ONNX's QDQ format spells a quantised product. The sum in s32 is exact, so it rounds less than before.
    """
    ctx = OpContext(node, module)
    if not _is_plain_f32(node):
        return _NOT_NARROW
    right = _as_dequantised(weights)
    right_scales = right and _scales_of_result(ctx, 1, right)
    if not (right and right_scales):
        return _NOT_NARROW

    left = _as_dequantised(x)
    left_scales = left and _scales_of_result(ctx, 0, left)
    if not (left and left_scales and _sums_in_pairs(ctx, left.integers, right.integers)):
        return Refusal("its activations are not quantised, or their sum might overflow")
    if not _stay_in_range(left, right):
        return Refusal("its scales are too large or too small to be multiplied together")
    total = _converted(_integer_product(node, left.integers, right.integers), dtypes.f32)
    return graph.apply("multiply", total, graph.apply("multiply", left_scales, right_scales))


# Narrow floats


@rule(_PRODUCT, Label.EXACT)
def widen_weights_in_registers(node: Node, x: Node, weights: Node) -> Node | Refusal:
    """`dot(x, convert(w)) -> dot(x, w)` in f32, for constant weights of f16 or bf16."""
    views = []
    source = weights
    while source.op in _REARRANGING:
        views.append(source)
        (source,) = source.operands
    if source.op != "convert" or not _is_plain_f32(node):
        return _NOT_NARROW
    (narrow,) = source.operands
    if narrow.dtype not in (dtypes.f16, dtypes.bf16) or not _is_stored(narrow):
        return _NOT_NARROW
    for view in reversed(views):
        narrow = Node(view.op, (narrow,), view.attributes, TensorType(narrow.dtype, view.shape))
    return replace(node, operands=(x, narrow))


def _is_plain_f32(product: Node) -> bool:
    """Whether a product is all in f32, and no transposed convolution, which gains more from `skip_the_holes`."""
    if any(node.dtype is not dtypes.f32 for node in (product, *product.operands)):
        return False
    return product.op == "dot" or not any(gap for _, _, gap in WindowGeometry(OpContext(product)).padding)


def _is_stored(node: Node) -> bool:
    """Whether a tensor is a constant, or follows from constants in a few steps."""
    level = [node]
    for _ in range(2 * _DEEPEST):
        if any(not each.operands and each.op != "constant" for each in level):
            return False
        level = list({operand for each in level for operand in each.operands})
    return not level


RULES = (narrow_integer_factors, scale_after_summing, widen_weights_in_registers)
