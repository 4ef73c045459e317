"""Mixed precision. In the last stages of compiling for a TPU, XLA lets bf16 and f32 stand for one another."""

from collections.abc import Iterator
from dataclasses import replace

from tensorglass.ir.dtypes import DType, bf16, f32
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import TensorType


def may_mix_precisions(module: Module) -> bool:
    """Whether a module was dumped late enough, after scheduling, to mix bf16 and f32."""
    return "is_scheduled" in module.attributes


def in_each_precision(node: Node) -> Iterator[Node]:
    """Copies of a node whose operands and result have one precision: first f32, and then bf16."""
    for dtype in f32, bf16:
        operands = tuple(converted(operand, dtype) for operand in node.operands)
        yield replace(_retyped(node, dtype), operands=operands)


def converted(node: Node, dtype: DType) -> Node:
    """A convert of an f32 or bf16 node to a dtype, or the node itself if it needs none."""
    type = _retyped(node, dtype).type
    if type == node.type:
        return node
    return Node("convert", (node,), {}, type, node.name, node.location)


def _retyped(node: Node, dtype: DType) -> Node:
    if isinstance(node.type, TensorType) and node.dtype in (f32, bf16):
        return replace(node, type=replace(node.tensor, dtype=dtype))
    return node
