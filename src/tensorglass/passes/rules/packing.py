"""Weights in the order in which a product reads them: in panels that are as wide as a tile of its result.

The product itself stays as it is. Its operand becomes a view of a packed copy, and since that copy
depends only on constants, it is made once: when the program is loaded, or before a loop.
"""

from dataclasses import replace

from tensorglass.ir.errors import Refusal
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node, post_order
from tensorglass.ir.sizes import estimate
from tensorglass.matching.rules import Label, Rule, rule
from tensorglass.passes.fusion.roots import MOST_GROWTH, constant_bytes
from tensorglass.passes.licm import loop_bodies, unchanged
from tensorglass.primitives.context import OpContext, other_axes
from tensorglass.primitives.products import convolution_axes
from tensorglass.tracing import graph

_FEWEST_ELEMENTS = 1024


def packing_rule(module: Module, panel_bytes: int) -> Rule:
    """The rule that packs the weights of this module, for register tiles of this width."""
    # For a loop, what it never changes is as good as a constant.
    constants = {node: size for body in loop_bodies(module) for node, size in unchanged(body).items()}
    seen: set[Node] = set()

    @rule("(dot | convolution)($x, $weights)", Label.EXACT)
    def pack_constant_weights(node: Node, module: Module, x: Node, weights: Node) -> Node | Refusal:
        seen.update(new := list(post_order(node.operands, seen)))
        constant_bytes(new, constants)
        if x in constants or not 0 < estimate(weights.tensor.bytes) <= MOST_GROWTH * constants.get(weights, 0):
            return Refusal("its second operand is not a stored constant, or both are")
        columns, *inside = _order_of_use(OpContext(node, module))
        width = panel_bytes // max(4, node.dtype.bytes)
        if (
            columns is None
            or estimate(weights.tensor.size) < _FEWEST_ELEMENTS
            or not _fills_panels(node, columns, width)
        ):
            return Refusal("its weights do not fill panels")
        return replace(node, operands=(x, _packed(weights, columns, inside, width)))

    return pack_constant_weights


def _order_of_use(ctx: OpContext) -> list[int | None]:
    """The axis of the weights that becomes the last of the result, if there is one. Then those that are summed."""
    if ctx.op.name == "dot":
        summed = ctx["rhs_contracting_dims"]
        return [max(other_axes(ctx.tensors[1].rank, ctx["rhs_batch_dims"], summed), default=None), *summed]
    _, (outputs, inputs, *taps), (_, features, *_) = convolution_axes(ctx)
    return [outputs if features == ctx.result.rank - 1 else None, *taps, inputs]


def _fills_panels(node: Node, columns: int, width: int) -> bool:
    extent = estimate(node.operands[1].shape[columns])
    groups = node.attributes.get("feature_group_count", 1) * node.attributes.get("batch_group_count", 1)
    return extent >= width // 4 and (groups in (1, extent) or extent // groups % width == 0 or extent // groups < width)


def _packed(weights: Node, columns: int, inside: list[int | None], width: int) -> Node:
    shape, extent = weights.shape, estimate(weights.shape[columns])
    width = min(width, extent)
    count, summed = -(-extent // width), [axis for axis in inside if axis is not None]
    padding = tuple((0, count * width - extent if axis == columns else 0, 0) for axis in range(len(shape)))
    whole = (
        graph.apply("pad", weights, graph.constant(0, weights.dtype), padding=padding) if extent % width else weights
    )
    split = graph.reshape(whole, [*shape[:columns], count, width, *shape[columns + 1 :]])
    outer = [*other_axes(len(shape), [columns], summed), columns, *summed]
    order = [axis + (axis > columns) for axis in outer] + [columns + 1]
    stored = graph.apply("materialize", graph.transpose(split, order))
    view = graph.reshape(graph.transpose(stored, sorted(range(len(order)), key=order.__getitem__)), whole.shape)
    return graph.apply("slice", view, slice=tuple((0, n, 1) for n in shape)) if extent % width else view
