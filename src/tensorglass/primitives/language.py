"""What the language adds to HLO: branches on plain operands, functions as values, and algebraic data.

`if`, `match` and `closure` hand their last operands to their functions as the first arguments.
"""

from typing import Any

from tensorglass.ir import dtypes
from tensorglass.ir.errors import counted
from tensorglass.ir.scopes import ANY_CONSTRUCTOR
from tensorglass.ir.types import FunctionType, TensorType, Type, TypeDefinition
from tensorglass.ir.values import Closure, Data
from tensorglass.primitives.attributes import FUNCTION, Attribute, Form
from tensorglass.primitives.context import Evaluation, Jump, OpContext
from tensorglass.primitives.op import Category, define

OPS_BEYOND_HLO = ("if", "closure", "apply", "construct", "match")


def _first_and_rest(ctx: OpContext, what: str) -> tuple[Type, tuple[Type, ...]]:
    ctx.need(bool(ctx.types), what)
    return ctx.types[0], ctx.types[1:]


def _if_type(ctx: OpContext) -> Type:
    condition, captured = _first_and_rest(ctx, "a condition")
    ctx.need_type(condition, TensorType(dtypes.pred), "its condition")
    result = ctx.need_arguments(ctx["then"], captured)
    ctx.need_type(ctx.need_arguments(ctx["else"], captured), result, "its second branch")
    return result


define(
    "if",
    "Call one of two functions on the other operands, as the first operand says.",
    Category.STRUCTURE,
    arity=None,
    attributes={"then": FUNCTION, "else": FUNCTION},
    infer=_if_type,
    reference=lambda ctx, condition, *captured: Jump(ctx["then" if condition else "else"], captured),
    runs_callees=True,
)


def _closure_type(ctx: OpContext) -> Type:
    function = ctx["function"]
    count = len(ctx.types)
    whole = ctx.type_of(function)
    ctx.need(count <= len(whole.parameters), f"no more operands than @{function.name} has parameters")
    for position, (type, wanted) in enumerate(zip(ctx.types, whole.parameters, strict=False)):
        ctx.need_type(type, wanted, f"argument {position} of @{function.name}")
    return FunctionType(whole.parameters[count:], whole.result)


define(
    "closure",
    "A function as a value, with the operands as its first arguments.",
    Category.STRUCTURE,
    arity=None,
    attributes={"function": FUNCTION},
    infer=_closure_type,
    reference=lambda ctx, *captured: Closure(ctx["function"], captured),
    runs_callees=True,
)


def _apply_type(ctx: OpContext) -> Type:
    callee, arguments = _first_and_rest(ctx, "a function")
    function = ctx.as_function(callee, len(arguments))
    for position, pair in enumerate(zip(arguments, function.parameters, strict=True)):
        ctx.need_type(*pair, f"argument {position}")
    return function.result


define(
    "apply",
    "Call the function that the first operand is on the others.",
    Category.STRUCTURE,
    arity=None,
    infer=_apply_type,
    reference=lambda ctx, closure, *arguments: Jump(closure.function, closure.captured + arguments),
)


def _definition_of(ctx: OpContext, constructor: str) -> TypeDefinition:
    assert ctx.module
    if constructor not in ctx.module.constructors:
        raise ctx.error(f"refers to the constructor {constructor}, which is not defined")
    return ctx.module.constructors[constructor]


def _construct_type(ctx: OpContext) -> Type:
    name = ctx["constructor"]
    definition = _definition_of(ctx, name)
    data = ctx.as_data(ctx.declared, definition)
    fields = definition.fields(name, data)
    ctx.need_operands(len(fields), f" for {name}")
    for position, pair in enumerate(zip(ctx.types, fields, strict=True)):
        ctx.need_type(*pair, f"field {position} of {name}")
    return data


define(
    "construct",
    "A value of an algebraic data type, with the operands as its fields.",
    Category.STRUCTURE,
    arity=None,
    attributes={"constructor": Attribute(Form.WORD)},
    infer=_construct_type,
    reference=lambda ctx, *fields: Data(ctx["constructor"], *fields),
)


def _matched_definition(ctx: OpContext) -> TypeDefinition:
    """The data type that the cases of a `match` belong to, after checking that they are exhaustive."""
    named = [name for name in ctx["cases"] if name != ANY_CONSTRUCTOR]
    ctx.need(bool(named), "a case that names a constructor")
    definition = _definition_of(ctx, named[0])
    for name in named:
        other = _definition_of(ctx, name).name
        ctx.need(other == definition.name, f"cases of {definition.name}, but {name} belongs to {other}")
    missing = [name for name in definition.constructors if name not in named]
    if missing and ANY_CONSTRUCTOR not in ctx["cases"]:
        raise ctx.error(f"has no case for {', '.join(missing)}")
    return definition


def _match_type(ctx: OpContext) -> Type:
    subject, captured = _first_and_rest(ctx, "a subject")
    definition = _matched_definition(ctx)
    data = ctx.as_data(subject, definition)
    results = []
    for name, function in ctx["cases"].items():
        fields = () if name == ANY_CONSTRUCTOR else definition.fields(name, data)
        given = len(function.parameters) - len(captured)
        ctx.need(given == len(fields), f"{counted(len(fields), 'name')} in the case {name}, but has {given}")
        results.append(ctx.need_arguments(function, captured + fields))
        ctx.need_type(results[-1], results[0], f"the case {name}")
    return results[0]


def _match(ctx: Evaluation, subject: Data, *captured: Any) -> Jump:
    cases = ctx["cases"]
    if subject.constructor in cases:
        return Jump(cases[subject.constructor], captured + subject.fields)
    return Jump(cases[ANY_CONSTRUCTOR], captured)


define(
    "match",
    "Call the function for the constructor of the first operand, on the others and then its fields.",
    Category.STRUCTURE,
    arity=None,
    attributes={"cases": Attribute(Form.CASES)},
    infer=_match_type,
    reference=_match,
    runs_callees=True,
)
