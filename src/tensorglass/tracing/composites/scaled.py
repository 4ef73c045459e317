"""Products whose operands come with a scale for each block of elements."""

from tensorglass.ir import dtypes
from tensorglass.ir.nodes import Node
from tensorglass.primitives import OPS
from tensorglass.primitives.context import OpContext
from tensorglass.tracing import graph
from tensorglass.tracing.composites.definition import compound
from tensorglass.tracing.surface import convert, each


def _scaled(ctx: OpContext, x: Node, scales: Node) -> Node:
    x, scales = convert(x, dtypes.f32), convert(scales, dtypes.f32)
    if scales.tensor.size == 1:
        return each("multiply", x, graph.reshape(scales, ()))
    ctx.need(len(scales.shape) == len(x.shape) and 0 not in scales.shape, "scales of the rank of their operand")
    blocks = [size for count, extent in zip(scales.shape, x.shape, strict=True) for size in (count, extent // count)]
    return each("multiply", x, graph.reshape(graph.broadcast(scales, blocks, range(0, len(blocks), 2)), x.shape))


@compound("scaled-dot", "The dot of two operands, each times its scales.", arity=4, attributes=OPS["dot"].attributes)
def _scaled_dot(ctx: OpContext, a: Node, b: Node, a_scales: Node, b_scales: Node) -> Node:
    axes = {name: ctx[name] for name in ctx.op.attributes}
    return convert(graph.apply("dot", _scaled(ctx, a, a_scales), _scaled(ctx, b, b_scales), **axes), ctx.result.dtype)
