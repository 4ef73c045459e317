"""Ops that order work or place it, which on one machine only pass values on. A token becomes an empty tuple."""

from functools import partial

from tensorglass.ir import dtypes
from tensorglass.ir.types import TensorType, Type
from tensorglass.primitives.attributes import AXES
from tensorglass.primitives.context import OpContext
from tensorglass.tracing.composites.definition import composite
from tensorglass.tracing.tracer import Traced, Tracer

_plumbing = partial(composite, decomposes_early=True)


def _type_of_first(ctx: OpContext) -> Type:
    return ctx.types[0]


@_plumbing("domain", "The same value, where its sharding changes.", arity=1, infer=_type_of_first)
@_plumbing("add-dependency", "The first operand, once the second is ready.", arity=2, infer=_type_of_first)
def _first(ctx: OpContext, first: Traced, *others: Traced) -> Traced:
    return first.primitive("copy")


@_plumbing("after-all", "A token that follows some others.", arity=None, infer=lambda ctx: TensorType(dtypes.token))
def _after_all(ctx: OpContext, *tokens: Traced) -> list[Traced]:
    return []


@_plumbing("partition-id", "The number of this partition: 0.", arity=0, infer=lambda ctx: ctx.result)
@_plumbing("replica-id", "The number of this replica: 0.", arity=0, infer=lambda ctx: ctx.result)
def _only_device(ctx: OpContext) -> Traced:
    assert ctx.module
    for name in "replica_count", "num_partitions":
        if getattr(ctx.module.attributes.get(name), "text", "1") != "1":
            raise ctx.error("cannot be run, since the module is for several devices")
    return Tracer().constant(0, ctx.result.dtype)


def _size_type(ctx: OpContext) -> Type:
    ctx.need(len(ctx["dimensions"]) == 1, "exactly one axis in dimensions")
    ctx.need_axes(ctx["dimensions"], ctx.tensors[0].rank, "dimensions")
    return TensorType(dtypes.s32)


@_plumbing("get-dimension-size", "The size of one axis.", arity=1, attributes={"dimensions": AXES}, infer=_size_type)
def _dimension_size(ctx: OpContext, x: Traced) -> Traced:
    (axis,) = ctx["dimensions"]
    return x.tracer.number(x.shape[axis]).to(dtypes.s32)
