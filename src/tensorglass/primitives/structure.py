"""Parameters, constants, tuples, calls and control flow."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorglass.ir import dtypes
from tensorglass.ir.attributes import Elided, parts_of
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Function
from tensorglass.ir.types import TensorType, TupleType, Type
from tensorglass.ir.weights import ARRAY
from tensorglass.primitives.attributes import FUNCTION, HINT, INTEGER, Attribute, Form
from tensorglass.primitives.context import Evaluation, Jump, OpContext, one_or_tuple
from tensorglass.primitives.costing import CostContext
from tensorglass.primitives.footprints import Footprint
from tensorglass.primitives.op import Category, define, same_positions


def _structure(name: str, doc: str, **fields: Any) -> None:
    define(name, doc, Category.STRUCTURE, **fields)


def _unbound(ctx: Evaluation) -> None:
    raise ctx.error("has a value only when its function is called")


_structure(
    "parameter",
    "An argument. A call may leave out one with a default, or a seed, and gives up one that is donated.",
    arity=0,
    attributes={"number": INTEGER, "default": Attribute(Form.LITERAL, None), "is_seed": HINT, "donated": HINT},
    infer=lambda ctx: ctx.declared,
    reference=_unbound,
)


def _type_of(value: Any) -> Type:
    if isinstance(value, ARRAY):
        return TensorType(dtypes.FROM_NUMPY[value.dtype], value.shape)
    return TupleType(tuple(map(_type_of, value)))


def is_elided(value: Any) -> bool:
    """Whether the dump left out some of a constant's data."""
    return any(isinstance(part, Elided) for part in parts_of(value))


_structure(
    "constant",
    "Data that is part of the program.",
    arity=0,
    attributes={"value": Attribute(Form.LITERAL)},
    infer=lambda ctx: ctx.declared if is_elided(ctx["value"]) else _type_of(ctx["value"]),
    reference=lambda ctx: ctx["value"],
)
_structure(
    "tuple",
    "Several values as one.",
    arity=None,
    infer=lambda ctx: TupleType(ctx.types),
    reference=lambda ctx, *values: values,
    aliases=True,
)


def _element_type(ctx: OpContext) -> Type:
    (operand,) = ctx.types
    index = int(ctx["index"])
    if not isinstance(operand, TupleType):
        raise ctx.error(f"needs a tuple, but is given {operand}")
    ctx.need(0 <= index < len(operand.elements), f"an index below {len(operand.elements)}, but has {index}")
    return operand.elements[index]


def _element_reads(ctx: CostContext, wanted: Footprint) -> list[Footprint | None]:
    """Results of one shape, such as those of an argmax, are computed together, position by position."""
    shapes = {part.shape if isinstance(part, TensorType) else None for part in ctx.types[0].parts}
    return [wanted if len(shapes) == 1 and None not in shapes else None]


_structure(
    "get-tuple-element",
    "One value of a tuple.",
    arity=1,
    attributes={"index": INTEGER},
    infer=_element_type,
    inspects=1,
    reference=lambda ctx, values: values[ctx["index"]],
    reads=_element_reads,
    aliases=True,
)


def _identity(name: str, doc: str, **fields: Any) -> None:
    _structure(
        name,
        doc,
        arity=1,
        infer=lambda ctx: ctx.types[0],
        reference=lambda ctx, value: value,
        reads=same_positions,
        **fields,
    )


_identity("copy", "The same value, perhaps in another layout.", moves_data=True)
_identity(
    "materialize",
    "The same value, kept in memory: its users are not fused with what computes it.",
    moves_data=True,
)
_identity("opt-barrier", "The same value. It holds back XLA's optimiser, but not ours.", aliases=True)


def _required_type(ctx: OpContext) -> Type:
    ctx.need_type(ctx.types[1], TensorType(dtypes.pred), "its condition")
    return ctx.tensors[0]


def _require(ctx: Evaluation, value: Any, holds: Any) -> Any:
    if not holds:
        raise Error(ctx["complaint"], ctx.node.location)
    return value


_structure(
    "require",
    "The first operand. Unless the second is true, the program stops with an error. HLO has no such op.",
    arity=2,
    attributes={"complaint": Attribute(Form.WORD)},
    infer=_required_type,
    inspects=2,
    reference=_require,
    moves_data=True,
)

CALLEE = {"call": "to_apply", "fusion": "calls"}
"""For each op that just calls a function, the attribute that names it."""


def _call(name: str, doc: str, attributes: Mapping[str, Attribute], **fields: Any) -> None:
    _structure(
        name,
        doc,
        arity=None,
        attributes={**attributes, CALLEE[name]: FUNCTION},
        infer=lambda ctx: ctx.need_arguments(ctx[CALLEE[name]], ctx.types),
        reference=lambda ctx, *values: Jump(ctx[CALLEE[name]], values),
        **fields,
    )


_call("call", "Call a function.", {}, runs_callees=True)
_call(
    "fusion",
    "Call a function that is meant to become one kernel. Ours say which nodes lead its nests, and "
    "how many rows those share.",
    {
        "kind": Attribute(Form.WORD, "kLoop"),
        "nests": Attribute(Form.NAME_LISTS, ()),
        "rows": Attribute(Form.SIZES, ()),
    },
    moves_data=True,
)


def _launch_type(ctx: OpContext) -> Type:
    kernel = ctx["kernel"]
    ctx.need_operands(len(kernel.inputs), f" for @{kernel.name}")
    for operand, buffer in zip(ctx.types, kernel.inputs, strict=True):
        ctx.need_type(operand, buffer.type, f"the operand for %{buffer.name}")
    return one_or_tuple(buffer.type for buffer in kernel.outputs)


_structure(
    "launch",
    "Run a loop kernel. What it updates in place is copied first if it is still needed. HLO has no such op.",
    arity=None,
    attributes={"kernel": FUNCTION},
    infer=_launch_type,
    reference=lambda ctx, *values: ctx.launch(ctx["kernel"], *values),
    flops=None,
    moves_data=True,
)


def _while_type(ctx: OpContext) -> Type:
    (state,) = ctx.types
    ctx.need_signature(ctx["condition"], [state], TensorType(dtypes.pred))
    ctx.need_signature(ctx["body"], [state], state)
    return state


def _while(ctx: Evaluation, state: Any) -> Jump:
    def next_round(holds: Any) -> Any:
        return Jump(ctx["body"], [state], lambda following: _while(ctx, following)) if holds else state

    return Jump(ctx["condition"], [state], next_round)


_structure(
    "while",
    "Replace a state by the body's result for as long as the condition holds of it.",
    arity=1,
    attributes={"condition": FUNCTION, "body": FUNCTION},
    infer=_while_type,
    reference=_while,
    runs_callees=True,
)


def branches(ctx: OpContext) -> Sequence[Function]:
    """The functions of a `conditional`, in the order of their operands. With a pred selector, the first is for true."""
    pair = [ctx[name] for name in ("true_computation", "false_computation") if ctx[name]]
    return ctx["branch_computations"] or pair


def _conditional_type(ctx: OpContext) -> Type:
    functions = branches(ctx)
    ctx.need(bool(functions), "at least one branch")
    ctx.need_operands(len(functions) + 1, ", a selector and one for each branch")
    selector, *arguments = ctx.types
    is_pred = isinstance(selector, TensorType) and selector.dtype is dtypes.pred
    ctx.need_type(selector, TensorType(dtypes.pred if is_pred else dtypes.s32), "the selector")
    ctx.need(not is_pred or len(functions) == 2, "two branches for a pred selector")
    result = ctx.need_arguments(functions[0], arguments[:1])
    for function, argument in zip(functions[1:], arguments[1:], strict=True):
        ctx.need_signature(function, [argument], result)
    return result


def _conditional(ctx: Evaluation, selector: Any, *arguments: Any) -> Any:
    chosen = int(not selector) if selector.dtype == bool else int(selector)
    if not 0 <= chosen < len(arguments):
        chosen = -1
    return Jump(branches(ctx)[chosen], [arguments[chosen]])


_structure(
    "conditional",
    "Call one of several functions, each on its own operand. A selector out of range chooses the last.",
    arity=None,
    attributes={
        "branch_computations": Attribute(Form.FUNCTIONS, ()),
        "true_computation": Attribute(Form.FUNCTION, None),
        "false_computation": Attribute(Form.FUNCTION, None),
    },
    infer=_conditional_type,
    inspects=1,
    reference=_conditional,
    runs_callees=True,
)
