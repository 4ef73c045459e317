"""How a composite is defined."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tensorglass.ir.nodes import Node
from tensorglass.ir.types import Type
from tensorglass.primitives.context import Evaluation, OpContext
from tensorglass.primitives.op import Category, define
from tensorglass.tracing.tracer import Traced, Tracer

Decomposition = TypeVar("Decomposition", bound=Callable[..., Traced | Sequence[Traced]])
"""From an `OpContext` and the traced operands to the result. A sequence of results makes a tuple."""


def composite(name: str, doc: str, **fields: Any) -> Callable[[Decomposition], Decomposition]:
    """A decorator that defines an op by its decomposition, which is also its type rule unless `infer` is given."""

    def defined_by(decomposition: Decomposition) -> Decomposition:
        def decompose(ctx: OpContext, *operands: Node) -> Node:
            tracer = Tracer()
            return tracer.unwrap(decomposition(ctx, *(Traced(operand, tracer) for operand in operands)))

        def infer(ctx: OpContext) -> Type:
            ctx.need(all(ctx.tensors), "tensors")
            return decompose(ctx, *ctx.node.operands).type

        define(name, doc, Category.COMPOSITE, **{"infer": infer, **fields}, decompose=decompose, reference=_unexpanded)
        return decomposition

    return defined_by


def _unexpanded(ctx: Evaluation, *values: Any) -> None:
    raise AssertionError(f"{ctx.op.name} is expanded before it is run")
