"""`bitcast`, the one op whose result depends on layouts."""

import re

import numpy as np

from tensorglass.ir.nodes import Node
from tensorglass.ir.types import TensorType
from tensorglass.primitives.context import OpContext, pick
from tensorglass.tracing import graph
from tensorglass.tracing.composites.definition import compound


def _major_to_minor(ctx: OpContext, type: TensorType) -> tuple[int, ...]:
    if type.layout is None:
        return tuple(range(type.rank))
    ctx.need_axes(type.layout.minor_to_major, type.rank, "a layout")
    ctx.need_each(type.layout.minor_to_major, type.rank, "an entry of the layout")
    if re.search(r"[TDL]\(", type.layout.details):
        raise ctx.error(f"cannot be run on the tiled or padded layout {type.layout}")
    return type.layout.minor_to_major[::-1]


@compound(
    "bitcast", "The same memory, read with another shape, layout or dtype.", arity=1, infer=lambda ctx: ctx.declared
)
def _bitcast(ctx: OpContext, x: Node) -> Node:
    (source,), target = ctx.tensors, ctx.result
    ctx.need(source.size * source.dtype.bits == target.size * target.dtype.bits, "as many bits as it gives")
    x, order = graph.transpose(x, _major_to_minor(ctx, source)), _major_to_minor(ctx, target)
    if source.dtype is not target.dtype:
        parts = target.dtype.bits // source.dtype.bits
        x = graph.reshape(x, [target.size, parts]) if parts > 1 else x
        x = graph.apply("bitcast-convert", x, type=TensorType(target.dtype))
    return graph.transpose(graph.reshape(x, pick(target.shape, order)), np.argsort(order).tolist())
