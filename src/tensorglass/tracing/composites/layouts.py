"""`bitcast`, the one op whose result depends on layouts."""

import re

import numpy as np

from tensorglass.ir.types import TensorType
from tensorglass.primitives.context import OpContext, pick
from tensorglass.tracing.composites.definition import composite
from tensorglass.tracing.tracer import Traced


def _major_to_minor(ctx: OpContext, type: TensorType) -> tuple[int, ...]:
    if type.layout is None:
        return tuple(range(type.rank))
    ctx.need_axes(type.layout.minor_to_major, type.rank, "a layout")
    ctx.need_each(type.layout.minor_to_major, type.rank, "an entry of the layout")
    if re.search(r"[TDL]\(", type.layout.details):
        raise ctx.error(f"cannot be run on the tiled or padded layout {type.layout}")
    return type.layout.minor_to_major[::-1]


@composite(
    "bitcast",
    "The same memory, read with another shape, layout or dtype.",
    arity=1,
    infer=lambda ctx: ctx.declared,
    decomposes_early=True,
)
def _bitcast(ctx: OpContext, x: Traced) -> Traced:
    (source,) = ctx.tensors
    target = ctx.result
    ctx.need(source.size * source.dtype.bits == target.size * target.dtype.bits, "as many bits as it gives")
    memory = x.transpose(_major_to_minor(ctx, source))
    target_order = _major_to_minor(ctx, target)
    if source.dtype is not target.dtype:
        parts_per_element = target.dtype.bits // source.dtype.bits
        if parts_per_element > 1:
            memory = memory.reshape([target.size, parts_per_element])
        memory = memory.primitive("bitcast-convert", type=TensorType(target.dtype))
    return memory.reshape(pick(target.shape, target_order)).transpose(np.argsort(target_order).tolist())
