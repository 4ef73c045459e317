"""Ops that order work or place it, which on one machine only pass values on. A token becomes an empty tuple."""

from tensorglass.ir import dtypes
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import TensorType, Type
from tensorglass.primitives.attributes import AXES
from tensorglass.primitives.context import OpContext
from tensorglass.tracing import graph
from tensorglass.tracing.composites.definition import compound
from tensorglass.tracing.reductions import size_as_number
from tensorglass.tracing.surface import convert


def _first(ctx: OpContext, first: Node, *others: Node) -> Node:
    return graph.apply("copy", first)


def _type_of_first(ctx: OpContext) -> Type:
    return ctx.types[0]


compound("add-dependency", "The first operand, once the second is ready.", arity=2, infer=_type_of_first)(_first)
compound("domain", "The same value, where its sharding changes.", arity=1, infer=_type_of_first)(_first)


@compound("after-all", "A token that follows some others.", arity=None, infer=lambda ctx: TensorType(dtypes.token))
def _after_all(ctx: OpContext, *tokens: Node) -> Node:
    return graph.apply("tuple")


def _only_device(ctx: OpContext) -> Node:
    assert ctx.module
    for name in "replica_count", "num_partitions":
        if getattr(ctx.module.attributes.get(name), "text", "1") != "1":
            raise ctx.error("cannot be run, since the module is for several devices")
    return graph.constant(0, ctx.result.dtype)


for _name in "replica", "partition":
    compound(f"{_name}-id", f"The number of this {_name}: 0.", arity=0, infer=lambda ctx: ctx.result)(_only_device)


def _size_type(ctx: OpContext) -> Type:
    ctx.need(len(ctx["dimensions"]) == 1, "exactly one axis in dimensions")
    ctx.need_axes(ctx["dimensions"], ctx.tensors[0].rank, "dimensions")
    return TensorType(dtypes.s32)


@compound("get-dimension-size", "The size of one axis.", arity=1, attributes={"dimensions": AXES}, infer=_size_type)
def _dimension_size(ctx: OpContext, x: Node) -> Node:
    return convert(size_as_number(x.shape[ctx["dimensions"][0]]), dtypes.s32)
