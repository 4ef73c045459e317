"""Parameters, constants, tuples, calls and control flow."""

from collections.abc import Sequence
from typing import Any

from tensorglass.ir import dtypes
from tensorglass.ir.attributes import Elided, parts_of
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Function
from tensorglass.ir.types import TensorType, TupleType, Type
from tensorglass.ir.weights import ARRAY
from tensorglass.primitives.attributes import FUNCTION, HINT, INTEGER, Attribute, Form
from tensorglass.primitives.op import Category, define
from tensorglass.primitives.site import Evaluation, Jump, Site, one_or_tuple


def _structure(name: str, doc: str, **fields: Any) -> None:
    define(name, doc, Category.STRUCTURE, **fields)


def _unbound(site: Evaluation) -> None:
    raise site.error("has a value only when its function is called")


_structure(
    "parameter",
    "An argument. A call may leave out one with a default, or a seed, and gives up one that is donated.",
    arity=0,
    attributes={"number": INTEGER, "default": Attribute(Form.LITERAL, None), "is_seed": HINT, "donated": HINT},
    infer=lambda site: site.declared,
    reference=_unbound,
)


def _type_of(value: Any) -> Type:
    if isinstance(value, ARRAY):
        return TensorType(dtypes.FROM_NUMPY[value.dtype], value.shape)
    return TupleType(tuple(map(_type_of, value)))


def is_elided(value: Any) -> bool:
    return any(isinstance(part, Elided) for part in parts_of(value))


_structure(
    "constant",
    "Data that is part of the program.",
    arity=0,
    attributes={"value": Attribute(Form.LITERAL)},
    infer=lambda site: site.declared if is_elided(site["value"]) else _type_of(site["value"]),
    reference=lambda site: site["value"],
)
_structure(
    "tuple",
    "Several values as one.",
    arity=None,
    infer=lambda site: TupleType(site.types),
    reference=lambda site, *values: values,
)


def _element_type(site: Site) -> Type:
    (operand,), index = site.types, int(site["index"])
    if not isinstance(operand, TupleType):
        raise site.error(f"needs a tuple, but is given {operand}")
    site.need(0 <= index < len(operand.elements), f"an index below {len(operand.elements)}, but has {index}")
    return operand.elements[index]


_structure(
    "get-tuple-element",
    "One value of a tuple.",
    arity=1,
    attributes={"index": INTEGER},
    infer=_element_type,
    inspects=1,
    reference=lambda site, values: values[site["index"]],
)


def _unchanged(name: str, doc: str) -> None:
    _structure(name, doc, arity=1, infer=lambda site: site.types[0], reference=lambda site, value: value)


_unchanged("copy", "The same value, perhaps in another layout.")
_unchanged("opt-barrier", "The same value. It holds back XLA's optimiser, but not ours.")


def _required_type(site: Site) -> Type:
    site.need_type(site.types[1], TensorType(dtypes.pred), "its condition")
    return site.tensors[0]


def _require(site: Evaluation, value: Any, holds: Any) -> Any:
    if not holds:
        raise Error(site["complaint"], site.node.location)
    return value


_structure(
    "require",
    "The first operand. Unless the second is true, the program stops with an error. HLO has no such op.",
    arity=2,
    attributes={"complaint": Attribute(Form.WORD)},
    infer=_required_type,
    inspects=2,
    reference=_require,
)

CALLEE = {"call": "to_apply", "fusion": "calls"}
"""For each op that just calls a function, the attribute that names it."""


def _call(name: str, doc: str, **attributes: Attribute) -> None:
    _structure(
        name,
        doc,
        arity=None,
        attributes={**attributes, CALLEE[name]: FUNCTION},
        infer=lambda site: site.need_arguments(site[CALLEE[name]], site.types),
        reference=lambda site, *values: Jump(site[CALLEE[name]], values),
    )


_call("call", "Call a function.")
_call(
    "fusion",
    "Call a function that is meant to become one kernel. Ours say which nodes lead its nests, and "
    "how many rows those share.",
    kind=Attribute(Form.WORD, "kLoop"),
    nests=Attribute(Form.NAME_LISTS, ()),
    rows=Attribute(Form.SIZES, ()),
)


def _launch_type(site: Site) -> Type:
    kernel = site["kernel"]
    site.need_operands(len(kernel.inputs), f" for @{kernel.name}")
    for operand, buffer in zip(site.types, kernel.inputs, strict=True):
        site.need_type(operand, buffer.type, f"the operand for %{buffer.name}")
    return one_or_tuple(buffer.type for buffer in kernel.outputs)


_structure(
    "launch",
    "Run a loop kernel. What it updates in place is copied first if it is still needed. HLO has no such op.",
    arity=None,
    attributes={"kernel": FUNCTION},
    infer=_launch_type,
    reference=lambda site, *values: site.launch(site["kernel"], *values),
)


def _while_type(site: Site) -> Type:
    (state,) = site.types
    site.need_signature(site["condition"], [state], TensorType(dtypes.pred))
    site.need_signature(site["body"], [state], state)
    return state


def _while(site: Evaluation, state: Any) -> Jump:
    def next_round(holds: Any) -> Any:
        return Jump(site["body"], [state], lambda following: _while(site, following)) if holds else state

    return Jump(site["condition"], [state], next_round)


_structure(
    "while",
    "Replace a state by the body's result for as long as the condition holds of it.",
    arity=1,
    attributes={"condition": FUNCTION, "body": FUNCTION},
    infer=_while_type,
    reference=_while,
)


def branches(site: Site) -> Sequence[Function]:
    """In the order of their operands. With a pred selector, the first is for true."""
    pair = [site[name] for name in ("true_computation", "false_computation") if site[name]]
    return site["branch_computations"] or pair


def _conditional_type(site: Site) -> Type:
    functions = branches(site)
    site.need(bool(functions), "at least one branch")
    site.need_operands(len(functions) + 1, ", a selector and one for each branch")
    selector, *arguments = site.types
    is_pred = isinstance(selector, TensorType) and selector.dtype is dtypes.pred
    site.need_type(selector, TensorType(dtypes.pred if is_pred else dtypes.s32), "the selector")
    site.need(not is_pred or len(functions) == 2, "two branches for a pred selector")
    result = site.need_arguments(functions[0], arguments[:1])
    for function, argument in zip(functions[1:], arguments[1:], strict=True):
        site.need_signature(function, [argument], result)
    return result


def _conditional(site: Evaluation, selector: Any, *arguments: Any) -> Any:
    chosen = int(not selector) if selector.dtype == bool else int(selector)
    if not 0 <= chosen < len(arguments):
        chosen = -1
    return Jump(branches(site)[chosen], [arguments[chosen]])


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
)
