"""Products whose operands come with a scale for each block of elements."""

from tensorglass.ir import dtypes
from tensorglass.ir.sizes import Size
from tensorglass.primitives import OPS
from tensorglass.primitives.context import OpContext
from tensorglass.tracing.composites.definition import composite
from tensorglass.tracing.tracer import Traced


def _scaled(ctx: OpContext, x: Traced, scales: Traced) -> Traced:
    x, scales = x.to(dtypes.f32), scales.to(dtypes.f32)
    if scales.size == 1:
        return x * scales.reshape(())
    ctx.need(scales.rank == x.rank and 0 not in scales.shape, "scales of the rank of their operand")
    # Each axis is split in two: the block, and the position in it.
    blocked_shape: list[Size] = []
    for blocks, extent in zip(scales.shape, x.shape, strict=True):
        blocked_shape += [blocks, extent // blocks]
    return x * scales.broadcast(blocked_shape, range(0, len(blocked_shape), 2)).reshape(x.shape)


@composite("scaled-dot", "The dot of two operands, each times its scales.", arity=4, attributes=OPS["dot"].attributes)
def _scaled_dot(ctx: OpContext, a: Traced, b: Traced, a_scales: Traced, b_scales: Traced) -> Traced:
    axes = {name: ctx[name] for name in ctx.op.attributes}
    product = _scaled(ctx, a, a_scales).primitive("dot", _scaled(ctx, b, b_scales), **axes)
    return product.to(ctx.result.dtype)
