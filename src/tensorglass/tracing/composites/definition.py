"""How a compound op is defined."""

from collections.abc import Callable
from typing import Any

from tensorglass.ir.nodes import Node
from tensorglass.primitives.context import Evaluation, OpContext
from tensorglass.primitives.op import Category, define

Expand = Callable[..., Node]
"""From a `OpContext` and the operands."""


def compound(name: str, doc: str, **fields: Any) -> Callable[[Expand], Expand]:
    """Unless it brings a type rule, its type is that of its expansion."""

    def defined_by(expand: Expand) -> Expand:
        def infer(ctx: OpContext) -> Any:
            ctx.need(all(ctx.tensors), "tensors")
            return expand(ctx, *ctx.node.operands).type

        define(name, doc, Category.COMPOSITE, **{"infer": infer, **fields}, decompose=expand, reference=_unexpanded)
        return expand

    return defined_by


def _unexpanded(ctx: Evaluation, *values: Any) -> None:
    raise AssertionError(f"{ctx.op.name} is expanded before it is run")
