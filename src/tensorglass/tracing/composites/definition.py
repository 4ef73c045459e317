"""How a composite is defined: by its decomposition, which is its meaning and its fallback.

A composite is an op like any other, so `OPS` is their one registry. It stays whole until the pass `decompose`. If its
record also has loops of its own, and a category to go with them, a back end may keep it and schedule it whole.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tensorglass.ir.nodes import Function, Node, parameter
from tensorglass.ir.types import Type
from tensorglass.primitives.attributes import Attribute, Form
from tensorglass.primitives.context import Evaluation, OpContext
from tensorglass.primitives.op import Category, define
from tensorglass.tracing.tracer import Traced, Tracer

Decomposition = TypeVar("Decomposition", bound=Callable[..., Traced | Sequence[Traced]])
"""From an `OpContext` and the traced operands to the result. A sequence of results makes a tuple."""

WRITTEN = {"written": Attribute(Form.FUNCTION, None)}
"""The attribute of a composite that rules recognise: a function with the nodes that spelled it out."""


def composite(
    name: str, doc: str, category: Category = Category.COMPOSITE, **fields: Any
) -> Callable[[Decomposition], Decomposition]:
    """A decorator that defines an op by its decomposition, which is also its type rule unless `infer` is given."""

    def defined_by(decomposition: Decomposition) -> Decomposition:
        def decompose(ctx: OpContext, *operands: Node) -> Node:
            tracer = Tracer()
            return tracer.unwrap(decomposition(ctx, *(Traced(operand, tracer) for operand in operands)))

        def infer(ctx: OpContext) -> Type:
            ctx.need(all(ctx.tensors), "tensors")
            if "kinds" in fields:
                ctx.need_kind(ctx.tensors[0], fields["kinds"])
            return decompose(ctx, *ctx.node.operands).type

        def reference(ctx: Evaluation, *values: Any) -> Any:
            if "written" in ctx.node.attributes:
                return ctx.call(ctx["written"], *values)
            parameters = [parameter(number, type) for number, type in enumerate(ctx.types)]
            result = decompose(ctx, *parameters)
            return ctx.call(Function(name, (), (), result).with_body(parameters, result), *values)

        define(name, doc, category, **{"infer": infer, **fields}, decompose=decompose, reference=reference)
        return decomposition

    return defined_by
