"""Rules that keep the factors of a product narrow in memory, for a back end that widens them in registers.

A `dot` or a `convolution` may have operands of any dtypes, and multiplies in that of its sum. So the conversions that
a model writes before a product can move into it, and a quantised product can be summed in integers, as in
`dot(u8, s8) -> s32`.
"""

from dataclasses import replace

import numpy as np

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.errors import Refusal
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.targets import Target
from tensorglass.matching.rules import Label, Rule, rule
from tensorglass.passes.rules.integer_products import integer_product, spread_over_result
from tensorglass.passes.rules.small_integers import Dequantised, as_dequantised, as_integers, converted
from tensorglass.passes.rules.views import before_widening, is_stored, source_of, under_views
from tensorglass.primitives.context import OpContext, pick
from tensorglass.primitives.products import summed_axes
from tensorglass.primitives.windows import WindowGeometry
from tensorglass.tracing import graph

_PRODUCT = "(dot | convolution)($x, $weights)"
_NOT_NARROW = Refusal("its weights are not stored in a narrower dtype")


def narrowing_rules(target: Target) -> list[Rule]:
    """The rules, for the dot-product instructions of a target."""

    @rule(_PRODUCT, Label.EXACT)
    def narrow_integer_factors(node: Node, module: Module, x: Node, weights: Node) -> Node | Refusal:
        """`dot(convert(x) - zero, convert(w)) -> dot(x, w) - ...`, in s32, where the factors' values fit 16 bits."""
        is_narrow_already = (x.dtype is dtypes.s16 and weights.dtype.bits <= 16) or weights.op == "assume-bounded"
        if node.dtype is not dtypes.s32 or is_narrow_already or {x.dtype.kind, weights.dtype.kind} - {*Kind.INTEGER}:
            return Refusal("it is not a sum of integers in s32, or is narrow already")
        left, right = as_integers(x), as_integers(weights)
        if not (left and right):
            return Refusal("its factors may not fit 16 bits")
        return integer_product(OpContext(node, module), left, right, target)

    @rule(_PRODUCT, Label.ROUNDING)
    def scale_after_summing(node: Node, module: Module, x: Node, weights: Node) -> Node | Refusal:
        """`dot(i * s, j * t) -> convert(dot(i, j)) * (s * t)`, for integers `i` and `j` and constant scales.

        That is how ONNX's QDQ format spells a quantised product. The sum in s32 is exact, so it rounds less.
        """
        ctx = OpContext(node, module)
        right = as_dequantised(weights) if _is_plain_f32(node) else None
        right_scales = right and spread_over_result(ctx, 1, right.scales)
        if not (right and right_scales):
            return _NOT_NARROW

        left = as_dequantised(x)
        left_scales = left and spread_over_result(ctx, 0, left.scales)
        if not (left and left_scales and _cannot_overflow(ctx, left, right)):
            return Refusal("its activations are not quantised, or their sum might overflow")
        if not _stay_in_range(left, right):
            return Refusal("its scales are too large or too small to be multiplied together")
        total = converted(integer_product(ctx, left.integers, right.integers, target), dtypes.f32)
        return graph.apply("multiply", total, graph.apply("multiply", left_scales, right_scales))

    @rule(_PRODUCT, Label.ROUNDING if target.has_dot("bf16", "bf16") else Label.EXACT)
    def widen_weights_in_registers(node: Node, x: Node, weights: Node) -> Node | Refusal:
        """`dot(x, convert(w)) -> dot(x, w)` in f32, for weights of f16 or bf16 that are constants or inputs."""
        narrow = under_views(weights, before_widening)
        if narrow is weights or not _is_plain_f32(node):
            return _NOT_NARROW
        if is_stored(narrow):
            narrow_x = under_views(x, before_widening)
            has_instruction = narrow_x.dtype is narrow.dtype is dtypes.bf16 and target.has_dot("bf16", "bf16")
            return replace(node, operands=(narrow_x if has_instruction else x, narrow))
        return replace(node, operands=(x, narrow)) if source_of(narrow).op == "parameter" else _NOT_NARROW

    return [narrow_integer_factors, scale_after_summing, widen_weights_in_registers]


def _cannot_overflow(ctx: OpContext, left: Dequantised, right: Dequantised) -> bool:
    terms = sizes.product(pick(ctx.tensors[1].shape, summed_axes(ctx)))
    return isinstance(terms, int) and terms * left.integers.magnitude * right.integers.magnitude < 2**31


def _stay_in_range(left: Dequantised, right: Dequantised) -> bool:
    """Whether both factors are finite, and the products of their scales neither overflow nor underflow in f32."""
    smallest, largest = float(np.finfo(np.float32).smallest_normal), float(np.finfo(np.float32).max)
    least_product = greatest_product = 1.0
    for factor in left, right:
        greatest = float(factor.magnitudes.max(initial=0))
        if greatest * factor.integers.magnitude > largest:
            return False
        greatest_product *= greatest
        least_product *= float(factor.magnitudes.min(initial=np.inf, where=factor.magnitudes != 0))
    return smallest <= least_product and greatest_product <= largest


def _is_plain_f32(product: Node) -> bool:
    """Whether a product is all in f32, and no transposed convolution, which gains more from `skip_the_holes`."""
    if any(node.dtype is not dtypes.f32 for node in (product, *product.operands)):
        return False
    return product.op == "dot" or not any(gap for _, _, gap in WindowGeometry(OpContext(product)).padding)
